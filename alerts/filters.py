"""The filters that pages and the API share. Filtering by a hidden job or monitor finds nothing."""

from typing import Any, ClassVar
from uuid import UUID

from django import forms
from django.db.models import Exists, Manager, Model, OuterRef, Q, QuerySet
from django.utils import timezone
from django_filters import rest_framework as filters

from access.gate import permitted, visible
from access.models import AnyUser
from alerts.models import (
    OPEN_STATUSES,
    Alert,
    AlertFailure,
    AlertMonitor,
    AlertOrigin,
    Failure,
    Silence,
    Status,
    Verdict,
)
from alerts.table_alerts import alerts_of_table
from jobs.models import Integration, Job
from lineage.models import Table
from monitors.models import Monitor
from monitors.spec import Priority, Triage
from ui.filters import PageFilter, UtcDateTimeFilter

ALERTED = (Verdict.OPENED, Verdict.JOINED)
MANY_MATCHES = 1000


class ReaderFilter(filters.FilterSet):
    @property
    def user(self) -> AnyUser:
        return self.request.user


class SearchablePageFilter(PageFilter, ReaderFilter):
    search_hint: ClassVar[str]

    def get_form_class(self) -> Any:
        form = super().get_form_class()
        search = form.base_fields["search"]
        search.label, search.help_text = self.search_hint, ""
        search.widget = forms.SearchInput({"placeholder": self.search_hint})
        return form

    def narrowed_to(self) -> list[Model]:
        """Returns the job, table, integration or monitor that a link has limited the list to."""
        values = self.form.cleaned_data if self.is_valid() else {}
        models: list[type[Model]] = [Job, Table, Integration, Monitor]
        return [
            row
            for model in models
            if (pk := values.get(model.__name__.lower()))
            for row in visible(self.user, model).filter(pk=pk)
        ]


class AlertFilter(ReaderFilter):
    open = filters.BooleanFilter(method="by_openness")
    status = filters.MultipleChoiceFilter(choices=Status.choices, distinct=False)
    priority = filters.MultipleChoiceFilter(choices=Priority.choices, distinct=False)
    triage_priority = filters.MultipleChoiceFilter(choices=Triage.choices, distinct=False)
    job = filters.UUIDFilter(method="by_job")
    table = filters.UUIDFilter(method="by_table")
    integration = filters.UUIDFilter(method="by_integration")
    monitor = filters.UUIDFilter(method="by_monitor")
    assignee = filters.UUIDFilter()
    unassigned = filters.BooleanFilter("assignee", "isnull")
    since = UtcDateTimeFilter("opened_at", "gte")
    search = filters.CharFilter(method="by_name", help_text="Part of the name of a job, table or monitor.")

    def by_openness(self, alerts: QuerySet[Alert], _: str, is_open: bool) -> QuerySet[Alert]:
        condition = Q(status__in=OPEN_STATUSES)
        return alerts.filter(condition if is_open else ~condition)

    def by_job(self, alerts: QuerySet[Alert], _: str, pk: UUID) -> QuerySet[Alert]:
        return alerts.filter(pk__in=visible(self.user, AlertOrigin).filter(job=pk).values("alert"))

    def by_integration(self, alerts: QuerySet[Alert], _: str, pk: UUID) -> QuerySet[Alert]:
        origins = visible(self.user, AlertOrigin).filter(job__integration=pk).values("alert")
        if self._have_many_alerts(Job.objects.filter(integration=pk)):
            # With EXISTS or IN, PostgreSQL may compare each alert with every one of these origins.
            return alerts.alias(own=origins.filter(alert=OuterRef("pk"))[:1]).filter(own__isnull=False)
        return alerts.filter(pk__in=origins)

    def by_table(self, alerts: QuerySet[Alert], _: str, pk: UUID) -> QuerySet[Alert]:
        return alerts.filter(alerts_of_table(self.user, pk))

    def by_name(self, alerts: QuerySet[Alert], _: str, text: str) -> QuerySet[Alert]:
        links = visible(self.user, AlertMonitor).filter(monitor__in=_ids_by_name(Monitor.with_deleted, text))
        origins = visible(self.user, AlertOrigin).values("alert")
        jobs, tables = _ids_by_name(Job.objects, text), _ids_by_name(Table.objects, text)
        if self._have_many_alerts(jobs) and not links.exists():
            is_named = Exists(jobs.filter(pk=OuterRef("job"))) | Exists(tables.filter(pk=OuterRef("table")))
            return alerts.filter(Exists(origins.filter(is_named, alert=OuterRef("pk"))))
        found = links.values("alert").union(
            origins.filter(job__in=jobs), origins.filter(table__in=tables), all=True
        )
        return alerts.filter(pk__in=found)

    def by_monitor(self, alerts: QuerySet[Alert], _: str, pk: UUID) -> QuerySet[Alert]:
        return alerts.filter(pk__in=visible(self.user, AlertMonitor).filter(monitor=pk).values("alert"))

    def _have_many_alerts(self, jobs: QuerySet[Job]) -> bool:
        """If so, testing one alert after another fills a page sooner than finding every match."""
        return AlertOrigin.objects.filter(job__in=permitted(self.user, "view", jobs))[MANY_MATCHES:].exists()


class FailureFilter(ReaderFilter):
    job = filters.UUIDFilter()
    job_name = filters.CharFilter("job__name")
    integration = filters.UUIDFilter("job__integration")
    run = filters.CharFilter("run_source_id")
    alert = filters.UUIDFilter(method="by_alert")
    alerted = filters.BooleanFilter(method="by_outcome", help_text="Whether it opened or joined an alert.")
    since = UtcDateTimeFilter("arrived_at", "gte")
    search = filters.CharFilter(
        method="by_text", help_text="Part of its job's name, subject, table or error."
    )

    class Meta:
        model = Failure
        fields = ["condition", "verdict", "subject"]

    def by_alert(self, failures: QuerySet[Failure], _: str, pk: UUID) -> QuerySet[Failure]:
        return failures.filter(pk__in=AlertFailure.objects.filter(alert=pk).values("failure"))

    def by_outcome(self, failures: QuerySet[Failure], _: str, alerted: bool) -> QuerySet[Failure]:
        return failures.filter(verdict__in=ALERTED) if alerted else failures.exclude(verdict__in=ALERTED)

    def by_text(self, failures: QuerySet[Failure], _: str, text: str) -> QuerySet[Failure]:
        places = [(f"{name}__icontains", text) for name in ("subject", "table", "error")]
        return failures.filter(Q(*places, job__in=_ids_by_name(Job.objects, text), _connector=Q.OR))


class SilenceFilter(ReaderFilter):
    ended = filters.BooleanFilter(method="by_end")

    def by_end(self, silences: QuerySet[Silence], _: str, ended: bool) -> QuerySet[Silence]:
        is_over = Q(ends_at__lte=timezone.now())
        return silences.filter(is_over if ended else ~is_over)


def _ids_by_name(rows: Manager[Any], text: str) -> QuerySet:
    """A subquery, because a join would read each name again for every alert or failure."""
    return rows.filter(name__icontains=text).values("pk")
