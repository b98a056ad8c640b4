"""The admin pages for domains."""

from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.widgets import AutocompleteSelectMultiple
from django.core.exceptions import ValidationError
from django.http import HttpRequest

from access.gate import sees_all, visible
from access.models import Domain
from jobs.models import Integration, Job
from lineage.models import Table, Warehouse
from overview.domains import domain_warnings
from ui.admin import GatedAdmin, choice_labels
from ui.forms import ListField

MEMBERS = {"integrations", "warehouses", "picked_jobs", "picked_tables"}


class _MemberPicker(AutocompleteSelectMultiple):
    def optgroups(self, name: str, value: Any, attrs: Any = None) -> Any:
        """Django would fail on a malformed id while it shows the form with that id's error."""
        try:
            return super().optgroups(name, value, attrs)
        except ValidationError:
            return super().optgroups(name, [], attrs)


def _members_field(model: Any, help_text: str) -> forms.Field:
    link = model.domains.through._meta.get_field(model._meta.model_name)
    widget = _MemberPicker(link, admin.site)
    return forms.ModelMultipleChoiceField(
        model.objects.none(), required=False, widget=widget, help_text=help_text
    )


class DomainForm(forms.ModelForm):
    integrations = _members_field(Integration, "All of their jobs.")
    warehouses = _members_field(Warehouse, "All of their tables.")
    tags = ListField(required=False, help_text="Jobs with any of these tags, with commas between them.")
    databases = ListField(required=False, help_text="Tables in these databases.")
    schemas = ListField(required=False, help_text="Tables in these schemas, each written database:schema.")
    picked_jobs = _members_field(Job, "Single jobs.")
    picked_tables = _members_field(Table, "Single tables.")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name in MEMBERS:
            self.initial[name] = list(getattr(self.instance, name).values_list("pk", flat=True))


@admin.register(Domain)
class DomainAdmin(GatedAdmin):
    explanation = "A domain is a set of jobs and tables. Give it to a user or a team to let them see those."
    form = DomainForm
    editable = ("name", "description", *DomainForm.declared_fields)
    can_add = can_delete = True
    list_display = ("name", "description")
    ordering = search_fields = ("name",)

    def get_form(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        class FormForUser(super().get_form(request, *args, **kwargs)):  # type: ignore[misc]
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs)
                for name in MEMBERS & self.fields.keys():
                    field, chosen = self.fields[name], getattr(self.instance, name).all()
                    field.queryset = visible(request.user, chosen.model)
                    field.label_from_instance = choice_labels(request.user, chosen)

        return FormForUser

    def store(self, request: HttpRequest, obj: Any, form: Any) -> None:
        super().store(request, obj, form)
        for warning in domain_warnings([obj])[obj.pk] if sees_all(request.user, Job) else ():
            messages.warning(request, warning)

    def released_by(self, row: Domain) -> list[Any]:
        return [ended for rows in row.ended_rows() for ended in rows]
