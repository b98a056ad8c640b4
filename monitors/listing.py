"""The list of monitors, for the Monitors page and the API: its filters, its columns and its CSV file."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from django import forms
from django.db.models import Model, Prefetch, QuerySet
from django.http import HttpRequest, StreamingHttpResponse
from django_filters import rest_framework as filters
from drf_spectacular.utils import extend_schema_field

from access.gate import visible
from access.models import AnyUser, Domain
from audiences.models import Audience
from common.chunks import CHUNK_SIZE
from common.db.id_filters import with_ids
from jobs.models import Integration
from monitors.kinds import kind_choices
from monitors.models import Monitor
from monitors.spec import Priority
from monitors.warnings import monitors_notifying_nobody
from tocsin.shared.monitor_kinds import KINDS
from ui.csv import csv_response
from ui.filters import Search

CSV_HEADER = [
    "monitor_id", "monitor_name", "monitor_type", "description", "status", "connection_name", "domain",
    "priority", "data_quality_dimension", "alert_conditions", "audiences", "tags", "namespace",
    "last_run_at", "next_run_at", "created_at", "updated_at",
]  # fmt: skip


class MonitorFilter(filters.FilterSet):
    """An id that the user cannot see matches nothing, and is no error."""

    q = Search("name", "description", "tags", "namespace", label="Search monitors")
    type = extend_schema_field({"type": "string", "enum": list(KINDS)})(
        filters.ChoiceFilter(label="Type", choices=kind_choices, empty_label="Any type")
    )
    status = filters.ChoiceFilter(label="Status", choices=Monitor.Status.choices, empty_label="Any status")
    priority = filters.ChoiceFilter(label="Priority", choices=Priority.choices, empty_label="Any priority")
    integration = filters.UUIDFilter(label="Integration")
    domain = filters.UUIDFilter(label="Domain")
    no_audience = filters.BooleanFilter(
        label="Notifies nobody", widget=forms.CheckboxInput, method="by_notifying_nobody"
    )
    name = filters.CharFilter(widget=forms.HiddenInput)
    namespace = filters.CharFilter(widget=forms.HiddenInput)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        fields = self.form.fields
        fields["status"].widget.choices = [
            choice for choice in fields["status"].choices if choice[0] != Monitor.Status.DELETED
        ]
        for name, model in (("integration", Integration), ("domain", Domain)):
            choices: Any = partial(_visible_choices, self.request, model)  # Only a page evaluates them.
            fields[name].widget = forms.Select(choices=choices)

    def by_notifying_nobody(self, monitors: QuerySet[Monitor], _: str, is_checked: bool) -> QuerySet[Monitor]:
        return monitors.filter(with_ids(monitors_notifying_nobody().keys())) if is_checked else monitors


def monitors_csv(user: AnyUser, monitors: QuerySet[Monitor]) -> StreamingHttpResponse:
    rows = _csv_rows(with_list_columns(user, monitors).order_by("name", "id"))
    return csv_response("monitors.csv", CSV_HEADER, rows)


def with_list_columns(user: AnyUser, monitors: QuerySet[Monitor]) -> QuerySet[Monitor]:
    """Loads what the file and the Monitors page show, and sets `visible_audiences` on each monitor."""
    audiences = Prefetch("audiences", visible(user, Audience), to_attr="visible_audiences")
    return (
        monitors.prefetch_related(None)
        .select_related("domain", "integration", "rule__warehouse")
        .prefetch_related(audiences)
        .defer("selection")
    )


def _visible_choices(request: HttpRequest, model: type[Model]) -> list[tuple[Any, str]]:
    rows = visible(request.user, model)
    return [("", f"Any {model._meta.verbose_name}"), *((row.pk, str(row)) for row in rows)]


def _csv_rows(monitors: QuerySet[Any]) -> Iterator[list[Any]]:
    for monitor in monitors.iterator(CHUNK_SIZE):
        rule = getattr(monitor, "rule", None)  # Only a scheduled monitor has one.
        yield [
            monitor.pk,
            monitor.name,
            monitor.kind.label,
            monitor.description,
            monitor.get_status_display(),
            monitor.connection,
            monitor.domain,
            monitor.priority,
            monitor.data_quality_dimension,
            ", ".join(monitor.drop_unreadable().conditions),
            ", ".join(audience.name for audience in monitor.visible_audiences),
            ", ".join(monitor.tags),
            monitor.namespace,
            rule and rule.last_run_at,
            rule and rule.next_run_at,
            monitor.created_at,
            monitor.updated_at,
        ]
