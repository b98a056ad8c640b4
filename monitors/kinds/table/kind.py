"""Table monitors: they select tables, learn what is usual for each, and need no typed limit.

`selection` finds the tables, `step` looks at the warehouse, and `judge` hands each table to `freshness`,
`volume` and `schema`.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any
from uuid import UUID

from django.core.exceptions import PermissionDenied
from django.db.models import Count, Exists, F, OuterRef, QuerySet, Value
from django.db.models.functions import Coalesce
from django.http import HttpRequest
from django.utils import timezone

from access.gate import may, permitted, sees_all, visible
from access.models import AnyUser
from common.baselines.values import HISTORY
from lineage.charts import table_charts
from lineage.filters import TableSearch
from lineage.looks.schedule import next_look_at
from lineage.models import SchemaChange, Table, Warehouse
from lineage.names import TableName
from monitors.as_code.diagnostics import KeyPath
from monitors.as_code.lookup import NameLookup
from monitors.editing import edits_only_by_grant
from monitors.kinds.table.form import METRIC_LABELS, TableForm
from monitors.kinds.table.history import SCHEMA, history_for_rule
from monitors.kinds.table.judge import SUBJECTS
from monitors.kinds.table.selection import describe_filter, describe_places
from monitors.kinds.table.spec import AssetSelection, TableDefinition, TableSpec
from monitors.kinds.table.step import make_due_if_needed, tables_of, watch_tables
from monitors.models import Monitor, ResultState, ScheduledRule, TableResult, most_urgent
from monitors.scheduled.kind import ScheduledKind
from monitors.spec import GroupingText
from tocsin.shared.text import one_line
from ui.charts import Chart
from ui.forms import find_row
from ui.pagination import paginate

RESULTS_ON_A_PAGE, CHANGES_SHOWN = 25, 10
# Sorting more results than this by their table's name would make the page slow.
MAX_SORTED = 5000
# Checking the table of each of more results than this takes longer than checking every table.
MANY_RESULTS = 10_000
MATCHES_NOTHING = "Its selection matches no table yet."


class TableKind(ScheduledKind):
    label = "Table"
    noun = "table monitor"
    purpose = "Learns each table's usual updates and size, and watches its columns. It needs no limits."
    example = "a load brings half its usual rows, or a column is dropped."
    definition = TableDefinition
    spec = TableSpec
    form = TableForm
    form_template = "monitors/table/form.html"
    panel_template = "monitors/table/panel.html"
    url_modules = ("monitors.kinds.table.form",)
    grouping_modes = {
        **ScheduledKind.grouping_modes,
        "": GroupingText(
            "One alert for each problem",
            "Tables that go wrong together share an alert. A table that goes wrong later gets its own.",
        ),
    }
    selects_tables = True
    runs_together = True  # so that a table which several monitors select pages once
    error_is_outage = True  # it has no result to carry the error of a catalogue that cannot be read
    expects_pushes = True
    measure = staticmethod(watch_tables)

    def condition_choices(self) -> list[tuple[str, str]]:
        return [(subject.CONDITION, subject.CONDITION_LABEL) for subject in SUBJECTS.values()]

    def expectation(self, definition: TableDefinition) -> str:
        watched = {
            "late updates": "last_updated_on" in definition.metrics,
            "unusual volume": definition.watches_volume,
            "schema changes": definition.watches_schema,
        }
        *first, last = (name for name, is_watched in watched.items() if is_watched)
        return f"Watches for {', '.join(first)} and {last}" if first else f"Watches for {last}"

    def history_seconds(self, definition: TableDefinition) -> float:
        return HISTORY

    # Editing

    def named_tables(
        self, user: AnyUser, spec: Any, monitor: Monitor, warehouse: Warehouse | None
    ) -> list[TableName]:
        """It names none. But a grant must not be a way to be told of more tables."""
        old = None if monitor._state.adding else Monitor.objects.filter(pk=monitor.pk).first()
        is_changed = old and (old.rule.warehouse, old.rule.spec.asset_selection) != (
            warehouse,
            spec.asset_selection,
        )
        if old and is_changed and edits_only_by_grant(user, old):
            message = "This monitor is outside your domains, so a grant does not let you change its tables."
            raise PermissionDenied(message)
        return []

    def schedule_first(self, rule: ScheduledRule, old: ScheduledRule | None, now: datetime) -> None:
        """It judges at once. It also looks at once, unless the edit leaves its tables as they are."""
        if old and (old.warehouse_id, old.definition) == (rule.warehouse_id, rule.definition):
            rule.due_at, rule.scheduled_at = now, old.scheduled_at
        else:
            rule.due_at = rule.scheduled_at = now

    def schedule_next(self, rule: ScheduledRule, now: datetime) -> None:
        assert rule.warehouse
        rule.due_at = rule.scheduled_at = next_look_at(rule.warehouse, now)

    def reset_results(self, old: ScheduledRule, new: ScheduledRule) -> list[TableResult]:
        """The next run judges every table again. Passing under other limits is not a recovery."""
        if old.spec.sensitivity != new.spec.sensitivity or old.spec.metrics - new.spec.metrics:
            old.results.filter(state=ResultState.BREACHED).update(breaches=0)
        return []

    def find_warnings(self, monitors: Sequence[Monitor]) -> list[list[str]]:
        rules = ScheduledRule.objects.filter(monitor__in=monitors, last_run_at__isnull=False, error="")
        empty = set(rules.filter(state=ResultState.PENDING).values_list("monitor", flat=True))
        return [[MATCHES_NOTHING] if monitor.pk in empty else [] for monitor in monitors]

    def entry_warnings(
        self, entries: Sequence[Any], monitors: Sequence[Monitor], lookup: NameLookup
    ) -> Iterator[list[tuple[KeyPath, str]]]:
        for monitor in monitors:
            matched = tables_of(monitor.rule) & visible(lookup.user, Table).filter(dropped_at=None)
            yield [] if matched.exists() else [(("asset_selection",), MATCHES_NOTHING)]

    # Running

    def advance_rules(self, now: datetime) -> None:
        make_due_if_needed(now)

    def becomes_check(self, result: TableResult) -> bool:
        """Otherwise a new monitor would add several checks for each table of a warehouse."""
        return ResultState.BREACHED in (result.state, result.reported_state)

    def after_alert_closed(self, rule: ScheduledRule, table_ids: QuerySet[Any, Any]) -> None:
        """A run judges only the tables that have changed or are due, so these are made due."""
        now = timezone.now()
        rule.results.filter(state=ResultState.BREACHED, table__in=table_ids).update(due_at=now)
        ScheduledRule.objects.filter(pk=rule.pk).update(due_at=now, revision=F("revision") + 1)

    # Pages

    def result_url(self, result: TableResult) -> str:
        return f"{super().result_url(result)}?table={result.table_id}"

    def charts(self, result: TableResult, until: datetime, run_at: datetime | None) -> list[Chart] | None:
        judged = history_for_rule(result.rule, result.measured)
        return table_charts(result.measured, judged.judgements, judged.sizes, until) or None

    def shows_on_alert(self, result: TableResult) -> bool:
        return result.subject != SCHEMA

    def form_context(self, request: HttpRequest, form: Any) -> dict[str, Any]:
        return _selection_in_words(form.stored.asset_selection)

    def panel_context(self, request: HttpRequest, monitor: Monitor) -> dict[str, Any]:
        """It lists one page of the results in one state, or of the tables that a search finds."""
        rule, user, words = monitor.rule, request.user, one_line(request.GET.get("find", ""), 200)
        everything = sees_all(user, Table)
        results = (TableResult.objects if everything else visible(user, TableResult)).filter(rule=rule)
        counts = _count_states(user, rule, results)
        states = [(state, counts[state]) for state in ResultState if state in counts]
        asked = request.GET.get("state")
        state: str | None = asked if asked in counts else most_urgent(counts)
        table = find_row(visible(user, Table), request.GET.get("table"))
        if table or words:
            ids = [table.pk] if table else _find_tables(user, rule, words)
            listed, state = results.filter(TableResult.of_tables(ids)), None
        else:
            listed = results.filter(state=state)
        # Sorted by the column itself, PostgreSQL would walk the index of all tables' names.
        listed = listed.annotate(table_name=Coalesce("table__name", Value("")))
        order = ("table_name", "subject", "id") if counts.get(state or "", 0) <= MAX_SORTED else ("id",)
        page = paginate(request, listed.select_related("table"), order, RESULTS_ON_A_PAGE)
        shown = next((result for result in page if result.subject != SCHEMA), None) if table else None
        for result in page:
            result.rule = rule
        changes = visible(user, SchemaChange).filter(Exists(tables_of(rule).filter(pk=OuterRef("table"))))
        return {
            "rule": rule,
            "states": states,
            "state": state,
            "words": words,
            "table": table,
            "page": page,
            "charts": shown and self.charts(shown, timezone.now(), None),
            "sees_all": everything,
            "changes": changes.select_related("table").order_by("-pk")[:CHANGES_SHOWN],
            "metrics": [label for metric, label in METRIC_LABELS.items() if metric in rule.spec.metrics],
            **_selection_in_words(rule.spec.asset_selection),
        }


def _count_states(user: AnyUser, rule: ScheduledRule, results: QuerySet[TableResult]) -> dict[str, int]:
    """`results` are those of the rule that the user sees."""
    is_limited = may(user, "view", Table) and not sees_all(user, Table)
    if is_limited and rule.results.all()[MANY_RESULTS:].exists() and results.exists():
        # The user sees the rule's results, so only their tables need a check. One pass does them all.
        results = rule.results.filter(table__in=visible(user, Table))
    return dict(results.values_list("state").annotate(Count("state")).order_by())


def _find_tables(user: AnyUser, rule: ScheduledRule, words: str) -> list[UUID]:
    def first_found(tables: QuerySet[Table]) -> list[UUID]:
        return list(TableSearch().filter(tables, words).values_list("pk", flat=True)[:MAX_SORTED])

    ids = first_found(Table.objects.filter(warehouse=rule.warehouse_id))
    # If there are too many, the first may all be tables that have no result to show.
    return ids if len(ids) < MAX_SORTED else first_found(permitted(user, "view", tables_of(rule)))


def _selection_in_words(selection: AssetSelection) -> dict[str, list[str]]:
    return {
        "places": describe_places(selection),
        "filters": list(map(describe_filter, selection.filters)),
        "exclusions": list(map(describe_filter, selection.exclusions)),
    }
