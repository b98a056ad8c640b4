from django.contrib import admin

from access.admin.base import GatedAdmin, RecordAdmin
from alerts.models import (
    Alert,
    AlertEvent,
    AlertFailure,
    AlertMonitor,
    AlertOrigin,
    DbtGroup,
    Failure,
    FoldedAlert,
    OwnerPreference,
    Silence,
    Storm,
    UnownedFailure,
)


@admin.register(Alert)
class AlertAdmin(RecordAdmin):
    list_display = ("__str__", "status", "priority", "closed_at")
    list_filter = ("status", "priority")
    exclude = ("memory", "joining_key", "failure_count")


@admin.register(Failure)
class FailureAdmin(RecordAdmin):
    list_display = ("occurred_at", "job", "subject", "condition", "verdict")
    list_filter = ("verdict", "condition")
    list_select_related = ("job",)


admin.site.register(AlertEvent, RecordAdmin, list_display=("at", "kind"))
admin.site.register([AlertFailure, AlertMonitor, AlertOrigin], RecordAdmin, list_display=("id", "alert"))
admin.site.register(DbtGroup, RecordAdmin, list_display=("name", "job", "is_sound", "seen_at"))
admin.site.register(OwnerPreference, RecordAdmin, list_display=("address", "muted"))
admin.site.register(UnownedFailure, RecordAdmin, list_display=("subject", "job", "seen_at"))
admin.site.register(Silence, GatedAdmin, list_display=("reason", "starts_at", "ends_at"))
admin.site.register([Storm, FoldedAlert], RecordAdmin)
