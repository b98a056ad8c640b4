from django.contrib import admin

from access.admin.base import GatedAdmin
from audiences.models import Audience, Recipient

admin.site.register(Audience, GatedAdmin, editable=("name", "description", "domain"), search_fields=("name",))
admin.site.register(
    Recipient, GatedAdmin, list_display=("label", "channel", "audience"), list_select_related=("audience",)
)
