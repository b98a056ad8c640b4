from auditlog.models import LogEntry
from django.contrib import admin

from access.admin.base import GatedAdmin, RecordAdmin
from access.grants import KINDS
from access.history import changes_in, keep_history
from access.models import AccountSettings, Key

admin.site.register(AccountSettings, GatedAdmin)
for kind in KINDS:
    keep_history(kind)


@admin.register(Key)
class KeyAdmin(GatedAdmin):
    editable = ("name",)
    exclude = ("digest",)
    can_delete = True
    list_display = ("__str__", "user", "created_at", "revoked_at")
    list_select_related = ("user",)
    search_fields = ("name", "user__username")


@admin.register(LogEntry)
class HistoryAdmin(RecordAdmin):
    list_display = ("timestamp", "actor", "action", "content_type", "object_repr", "changed")
    list_filter = ("action",)
    list_select_related = ("actor", "content_type")
    search_fields = ("object_repr", "actor__username")

    def changed(self, entry: LogEntry) -> str:
        return ", ".join(change.field for change in changes_in(entry))
