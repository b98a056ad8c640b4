from django.contrib import admin

from access.admin.base import GatedAdmin
from audiences.models import Audience, Capability, Recipient, Report, Subscription
from audiences.reports.admin import ReportAdmin

admin.site.register(Audience, GatedAdmin, editable=("name", "description", "domain"), search_fields=("name",))
admin.site.register(
    Recipient, GatedAdmin, list_display=("label", "channel", "audience"), list_select_related=("audience",)
)
admin.site.register(Capability, GatedAdmin, editable=("name", "description"), can_add=True, can_delete=True)
admin.site.register(Report, ReportAdmin)
admin.site.register(
    Subscription,
    GatedAdmin,
    can_delete=True,
    list_display=("user", "report", "channels", "paused"),
    list_filter=("report", "paused"),
    list_select_related=("user", "report"),
)
