from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.admin.widgets import AdminTextareaWidget
from django.http import HttpRequest

from audiences.editing import save_audience
from audiences.models import Audience, Capability, Recipient, Report, Subscription
from audiences.reports.messages import preview
from audiences.reports.records import KINDS, RecordKind
from audiences.reports.rules import OPERATORS
from audiences.reports.templates import FILTERS
from audiences.subscriptions import change_state
from ui.admin import GatedAdmin


@admin.register(Audience)
class AudienceAdmin(GatedAdmin):
    editable = ("name", "description", "domain")
    search_fields = ("name",)

    def store(self, request: HttpRequest, obj: Any, form: Any) -> None:
        save_audience(request.user, obj, form.cleaned_data)


admin.site.register(
    Recipient, GatedAdmin, list_display=("label", "channel", "audience"), list_select_related=("audience",)
)
admin.site.register(Capability, GatedAdmin, editable=("name", "description"), can_add=True, can_delete=True)


@admin.register(Subscription)
class SubscriptionAdmin(GatedAdmin):
    can_delete = True
    list_display = ("user", "report", "channels", "paused")
    list_filter = ("report", "paused")
    list_select_related = ("user", "report")

    def view_on_site(self, row: Subscription) -> None:
        """A subscription's page opens only for its own user."""

    def delete_model(self, request: HttpRequest, obj: Subscription) -> None:
        change_state([obj], "unsubscribe")


class ReportForm(forms.ModelForm):
    def is_valid(self) -> bool:
        """The Preview button validates the form and shows it again, without saving."""
        return super().is_valid() and "_preview" not in self.data


@admin.register(Report)
class ReportAdmin(GatedAdmin):
    form = ReportForm
    editable = Report.EDITABLE
    can_add = can_delete = True
    change_form_template = "admin/audiences/report.html"
    list_display = ("name", "capability", "kind", "is_enabled")

    def formfield_for_dbfield(self, db_field: Any, request: Any, **kwargs: Any) -> Any:
        if db_field.name in ("filters", "body"):
            kwargs["widget"] = AdminTextareaWidget({"rows": 3})
        return super().formfield_for_dbfield(db_field, request, **kwargs)

    def render_change_form(self, request: HttpRequest, context: Any, *args: Any, **kwargs: Any) -> Any:
        form = context["adminform"].form
        if form.instance.kind and not form.errors and (form.is_bound or context["original"]):
            context["previews"] = preview(request.user, form.instance)
        context["template_filters"] = FILTERS
        context["kinds"] = [(kind.title, _describe_fields(kind)) for kind in KINDS.values()]
        return super().render_change_form(request, context, *args, **kwargs)


def _describe_fields(kind: RecordKind) -> list[tuple[Any, ...]]:
    return [(name, OPERATORS.get(field.type, ()), field.choices) for name, field in kind.fields.items()]
