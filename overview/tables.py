"""The list of tables with their monitors, and a table's own page. The list is in the API too."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import cached_property
from math import ceil
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import Case, Count, Exists, OuterRef, QuerySet, When, Window
from django.db.models.functions import RowNumber
from django.shortcuts import get_object_or_404
from django.urls import path
from django.utils import timezone
from django.utils.dates import WEEKDAYS_ABBR
from django_filters.rest_framework import ChoiceFilter, DjangoFilterBackend, FilterSet, UUIDFilter
from drf_spectacular.utils import extend_schema, extend_schema_field
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from access.gate import sees_all, visible
from access.models import AnyUser
from alerts.models import Alert
from alerts.summaries import summarize_alerts
from alerts.table_alerts import alerts_of_table
from common.baselines.arrivals import Arrivals
from common.baselines.calendar import HOUR, WEEK
from common.baselines.wording import describe_period
from common.time import from_epoch
from lineage.charts import other_size_charts, table_charts
from lineage.discovery import is_count_pending, may_request_count, request_count
from lineage.filters import TableSearch
from lineage.looks.history import Write
from lineage.measurements import attach_latest_measurements
from lineage.models import SchemaChange, Table, Warehouse
from monitors.kinds.table.history import judged_history
from monitors.models import Monitor, ResultState, TableResult, most_urgent
from overview.coverage import enabled_results
from ui.api import GatedSerializer, Named, ReadViewSet, api_routes
from ui.filters import PageFilter, VisibleChoice
from ui.pages import ActionPage, DetailPage, ListPage

CHART_DAYS = (7, 30, 90)
MAX_ALERTS, MAX_CHANGES, MAX_RESULTS = 6, 20, 6
WEEKS_IN_GRID, GRID_SHADES = 4, 3


class Watch(NamedTuple):
    """A table's enabled monitors, and the most urgent state among their results."""

    monitors: list[Monitor]
    state: str


def watches_of(user: AnyUser, tables: Iterable[Table]) -> dict[UUID, Watch]:
    """Leaves out the tables that have no enabled monitor."""
    results = enabled_results(user).filter(TableResult.of_tables([table.pk for table in tables]))
    monitors: dict[UUID, dict[UUID, Monitor]] = defaultdict(dict)
    states = defaultdict(set)
    rows = results.values_list("table", "state", "rule__monitor", "rule__monitor__name")
    for table_id, state, monitor_id, name in rows.distinct().order_by("rule__monitor__name"):
        monitors[table_id].setdefault(monitor_id, Monitor(pk=monitor_id, name=name))
        states[table_id].add(state)
    return {pk: Watch(list(monitors[pk].values()), most_urgent(states[pk])) for pk in monitors}


# The list


class TableFilter(FilterSet):
    search = TableSearch()
    q = TableSearch()  # the page's name for `search`
    warehouse = UUIDFilter()
    coverage = ChoiceFilter(
        label="Coverage",
        empty_label="Any coverage",
        choices=[("uncovered", "No monitors"), ("covered", "With monitors")],
        method="by_coverage",
        help_text="`uncovered` leaves out dropped tables and partitions.",
    )
    state = ChoiceFilter(
        label="State",
        empty_label="Any state",
        choices=[*ResultState.choices, ("dropped", "Dropped")],
        method="by_state",
        help_text="The table was dropped, or an enabled monitor has a result in this state for it.",
    )

    class Meta:
        model = Table
        fields = ["database", "schema", "name"]

    def by_coverage(self, tables: QuerySet[Table], _: str, coverage: str) -> QuerySet[Table]:
        is_watched = Exists(enabled_results(self.request.user).filter(table=OuterRef("pk")))
        if coverage == "covered":
            return tables.filter(is_watched)
        return tables.filter(~is_watched, dropped_at=None).exclude(type="partition")

    def by_state(self, tables: QuerySet[Table], _: str, state: str) -> QuerySet[Table]:
        if state == "dropped":
            return tables.exclude(dropped_at=None)
        results = enabled_results(self.request.user).filter(state=state)
        # Many results fill a page soon when tested one by one. A few are quicker to look up.
        if results[2000:].exists():
            return tables.filter(Exists(results.filter(table=OuterRef("pk"))))
        return tables.filter(pk__in=results.values("table"))


class TablePageFilter(PageFilter, TableFilter):
    shown = ("q", "warehouse", "coverage", "state")
    warehouse = VisibleChoice(Warehouse)


class TableList(ListPage):
    model = Table
    filterset_class = TablePageFilter
    ordering = ("name", "id")
    template_name = "overview/tables/list.html"

    def get_queryset(self) -> QuerySet:
        return super().get_queryset().prefetch_related("warehouse")

    def get_context_data(self, **kwargs: Any) -> dict[str, Any]:
        context, user = super().get_context_data(**kwargs), self.request.user
        attach_latest_measurements(tables := context["page"].rows)
        watches = watches_of(user, tables)
        rows = [(table, watches.get(table.pk)) for table in tables]
        return {**context, "rows": rows, "sees_every_monitor": sees_all(user, Monitor)}


# A table's page


class MonitorResults(NamedTuple):
    monitor: Monitor
    results: list[TableResult]  # the most urgent first
    more: int


class TablePage(DetailPage):
    model = Table
    template_name = "overview/tables/page.html"

    def get_context_data(self, **kwargs: Any) -> dict[str, Any]:
        user, table, now = self.request.user, self.object, timezone.now()
        days = next((days for days in CHART_DAYS if str(days) == self.request.GET.get("days")), 30)
        attach_latest_measurements([table])
        history = judged_history(user, table)
        charts = table_charts(table, history.judgements, history.sizes, now, days)
        open_alerts = visible(user, Alert).filter(alerts_of_table(user, table.pk), closed_at=None)
        listed = open_alerts.prefetch_related("assignee").order_by("-pk")[:MAX_ALERTS]
        return super().get_context_data(
            charts=[*charts, *other_size_charts(table, now, days, has_rows=bool(charts))],
            days=days,
            ranges=CHART_DAYS,
            alert_summaries=summarize_alerts(user, list(listed)),
            monitors=_results_by_monitor(user, table),
            sees_every_monitor=sees_all(user, Monitor),
            updates=_describe_updates(history.arrivals, now),
            grid=_update_grid(history.writes, now),
            changes=visible(user, SchemaChange).filter(table=table).order_by("-pk")[:MAX_CHANGES],
            tags=sorted(set(table.tags.values_list("name", flat=True))),
            may_measure=may_request_count(user, table),
            is_measuring=is_count_pending(table),
            **kwargs,
        )


class MeasureTable(ActionPage):
    model = Table
    action = "view"

    def act(self) -> Table:
        request_count(self.request.user, self.object)
        return self.object


def _results_by_monitor(user: AnyUser, table: Table) -> list[MonitorResults]:
    """A monitor with segments can have thousands of results for one table, so only the first are loaded."""
    urgency = Case(*(When(state=state, then=place) for place, state in enumerate(ResultState.values)))
    results = visible(user, TableResult).filter(table=table)
    first = results.annotate(
        place=Window(RowNumber(), partition_by="rule", order_by=[urgency, "label"]),
        count=Window(Count("pk"), partition_by="rule"),
    ).filter(place__lte=MAX_RESULTS)
    rows = list(first.order_by("place").values_list("pk", "count"))
    loaded = results.select_related("rule__monitor").in_bulk([pk for pk, _ in rows])
    by_monitor: dict[Monitor, MonitorResults] = {}
    for pk, count in rows:
        if result := loaded.get(pk):
            monitor = result.rule.monitor
            own = by_monitor.setdefault(monitor, MonitorResults(monitor, [], max(0, count - MAX_RESULTS)))
            own.results.append(result)
    return sorted(by_monitor.values(), key=lambda own: own.monitor.name)


def _describe_updates(arrivals: Arrivals, now: datetime) -> dict[str, Any]:
    if due := arrivals.due():
        usual, deadline = (from_epoch(at) for at in (due.usual, due.deadline))
        return {"period": describe_period(due.period), "usual": usual, "deadline": deadline, "now": now}
    return {"is_learning": arrivals.is_learning}


def _update_grid(writes: Sequence[Write], now: datetime) -> list[tuple[str, list[int]]]:
    """For each weekday, a shade for each local hour: how often an update came then in the last weeks."""
    recent = [each for each in writes if each.is_certain and each.at > now.timestamp() - WEEKS_IN_GRID * WEEK]
    timed = [each for each in recent if each.latest - each.earliest <= 2.5 * HOUR]
    if len(timed) < max(3, len(recent) / 2):
        return []  # The looks were too far apart to tell the hour.
    times = (datetime.fromtimestamp(each.at, timezone.get_current_timezone()) for each in timed)
    counts = Counter((day.weekday(), hour) for day, hour in {(at.date(), at.hour) for at in times})
    most = max(counts.values())
    return [
        (str(name), [ceil(GRID_SHADES * counts[day, hour] / most) for hour in range(24)])
        for day, name in WEEKDAYS_ABBR.items()
    ]


# The API


class LatestSizeSerializer(serializers.Serializer):
    table = serializers.UUIDField(source="table.pk")
    at = serializers.DateTimeField()
    rows = serializers.IntegerField(allow_null=True, help_text="The newest exact count.")
    rows_at = serializers.DateTimeField(
        allow_null=True, help_text="When that count was last known to be right."
    )
    is_outdated = serializers.BooleanField(help_text="The table may have been written since that count.")
    estimated_rows = serializers.IntegerField(
        allow_null=True, help_text="The warehouse's own estimate, whose age is unknown."
    )
    bytes = serializers.IntegerField(allow_null=True)


class ColumnSerializer(serializers.Serializer):
    name = serializers.CharField()
    type = serializers.CharField()


class TableSerializer(GatedSerializer):
    full_name = serializers.CharField()
    latest = LatestSizeSerializer(allow_null=True)
    monitors = serializers.SerializerMethodField(help_text="The enabled ones.")
    state = serializers.SerializerMethodField(help_text="The most urgent among those monitors' results.")

    class Meta:
        model = Table
        fields = [
            "id", "full_name", "warehouse", "database", "schema", "name", "type", "is_reported",
            "is_ambiguous", "latest", "changed_at", "looked_at", "dropped_at", "problem", "monitors", "state",
        ]  # fmt: skip

    @cached_property
    def watches(self) -> dict[UUID, Watch]:
        """Looked up once for all of the tables in the reply."""
        tables: Any = self.parent.instance if self.parent else [self.instance]
        return watches_of(self.user, tables)

    @extend_schema_field(Named(many=True))
    def get_monitors(self, table: Table) -> list[dict[str, Any]]:
        watch = self.watches.get(table.pk)
        return [{"id": monitor.pk, "name": monitor.name} for monitor in (watch.monitors if watch else ())]

    def get_state(self, table: Table) -> str | None:
        return self.watches[table.pk].state if table.pk in self.watches else None


class TableWithColumnsSerializer(TableSerializer):
    columns = ColumnSerializer(many=True, allow_null=True, help_text="Null if they are unknown.")

    class Meta(TableSerializer.Meta):
        fields = [*TableSerializer.Meta.fields, "columns"]


class TableViewSet(ReadViewSet):
    queryset = Table.objects.all()
    filter_backends = [DjangoFilterBackend]
    filterset_class = TableFilter

    def get_serializer_class(self) -> type[TableSerializer]:
        return TableSerializer if self.action == "list" else TableWithColumnsSerializer

    def get_serializer(self, *args: Any, **kwargs: Any) -> Any:
        if args:
            attach_latest_measurements(args[0] if kwargs.get("many") else args[:1])
        return super().get_serializer(*args, **kwargs)

    @extend_schema(request=None, responses={202: None})
    @action(detail=True, methods=["post"])
    def measure(self, request: Request, pk: UUID) -> Response:
        """Counts the table's rows and reads its columns, in the background."""
        request_count(request.user, get_object_or_404(self.get_queryset(), pk=pk))
        return Response({}, status=202)


urlpatterns = [
    path("tables/", TableList.as_view(), name="tables"),
    path("tables/<uuid:pk>/", TablePage.as_view(), name="table"),
    path("tables/<uuid:pk>/measure/", MeasureTable.as_view(), name="table-measure"),
    *api_routes({"tables": TableViewSet}),
]
