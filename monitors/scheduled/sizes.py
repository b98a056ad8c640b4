"""`SizeKind`: the base of the kinds that judge the sizes of the tables that a rule names."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any, NamedTuple, cast
from uuid import UUID

from django.utils import timezone

from common.chunks import in_chunks
from lineage.looks.look import Watched, take_look
from lineage.measurements import SizeColumn, measure, store_measurements
from lineage.models import Measurement, Table
from lineage.warehouses.base import WarehouseError
from monitors.models import ResultState, ScheduledRule, TableResult
from monitors.scheduled.history import Series, TimeRange, load_series
from monitors.scheduled.kind import ScheduledKind
from monitors.scheduled.run import Evaluation, Findings, LastAlert, Run
from monitors.scheduled.timetable import next_measurement

RULES_AT_ONCE = 100


@dataclass(frozen=True)
class TableRun:
    """All that a kind needs to evaluate one table."""

    definition: Any  # an instance of the kind's `definition`
    series: Series
    now: datetime  # when the table was measured
    previous: TableResult  # as the last run left it
    last_alert: LastAlert
    extra: Any = None  # from the kind's `load_extras`


class Reading(NamedTuple):
    """When a table was measured, and the error for each metric that could not be read."""

    at: datetime
    errors: Mapping[SizeColumn, str]
    unstored: Measurement | None = None  # a trial's measurement, which the history does not have


def measure_sizes(run: Run, rules: list[ScheduledRule]) -> Iterator[Findings]:
    """Measures each table once, however many rules name it."""
    readings = _read_sizes(run, [result for rule in rules for result in run.results(rule)])
    for chunk in in_chunks(rules, RULES_AT_ONCE):
        results = [result for rule in chunk for result in run.results(rule)]
        evaluations = evaluate(results, readings, run.last_alerts(results))
        for rule in chunk:
            yield Findings(rule, {result: evaluations[result] for result in run.results(rule)})


class SizeKind(ScheduledKind):
    """A subclass says which size to measure and how to judge it. Sizes may also be pushed."""

    measure = staticmethod(measure_sizes)
    measures_between_runs = True

    @abstractmethod
    def metric(self, definition: Any) -> SizeColumn:
        """What to measure."""

    @abstractmethod
    def evaluate(self, run: TableRun) -> Evaluation:
        """Judges one table. It must not use the database or the clock, or change `run.previous`."""

    def history_ranges(self, definition: Any, earliest: datetime, latest: datetime) -> tuple[TimeRange, ...]:
        """The times to load for runs between `earliest` and `latest`. Override it to load less.

        `evaluate` always gets the table's first and latest measurement too.
        """
        return ((earliest - timedelta(seconds=self.history_seconds(definition)), latest),)

    def steps_before_run(self, definition: Any) -> tuple[int, int]:
        """Extra measurements that a run needs. (3600, 2) asks for them one and two hours before each run."""
        return 0, 0

    def watches_writes(self, definition: Any) -> bool:
        """Whether a run must also look for writes that left the size the same."""
        return False

    def load_extras(self, runs: Sequence[TableRun], now: datetime) -> Mapping[TableResult, Any]:
        """Loads what `evaluate` needs besides the series, for many runs at once."""
        return {}

    def upgrade_result(self, result: TableResult) -> None:
        """Fills in what an earlier release did not store. It is called before `evaluate`."""

    def schedule_first(self, rule: ScheduledRule, old: ScheduledRule | None, now: datetime) -> None:
        """The first measurement is taken at once, so that the rule starts to collect history."""
        rule.due_at, rule.scheduled_at = now, rule.spec.timetable.next_run(now)
        if old and old.spec.timetable == rule.spec.timetable:
            rule.scheduled_at = old.scheduled_at  # A run that is already due stays due.

    def schedule_next(self, rule: ScheduledRule, now: datetime) -> None:
        super().schedule_next(rule, now)
        step, count = self.steps_before_run(rule.spec)
        rule.due_at = next_measurement(rule.spec.timetable, step, count if rule.is_connected else 0, now)


def evaluate(
    results: Sequence[TableResult],
    readings: Mapping[UUID, Reading],
    last_alerts: Mapping[TableResult, LastAlert],
) -> dict[TableResult, Evaluation]:
    """Has each result's kind evaluate it. Rules that read the same history share its queries."""
    if not results:
        return {}
    times = [readings[result.measured.pk].at for result in results]
    earliest, latest, groups = min(times), max(times), defaultdict(list)
    for result in results:
        kind, definition = _kind(result), result.rule.spec
        ranges = kind.history_ranges(definition, earliest, latest)
        groups[kind, kind.metric(definition), ranges].append(result)
    evaluations = {}
    for (kind, metric, ranges), group in groups.items():
        history, runs = load_series({result.measured.pk for result in group}, metric, ranges, latest), []
        for result in group:
            measured_at, errors, unstored = readings[result.measured.pk]
            if metric in errors:
                evaluations[result] = Evaluation(ResultState.COULD_NOT_MEASURE.value, errors[metric])
                continue
            kind.upgrade_result(result)
            series = history[result.measured.pk].until(measured_at.timestamp())
            if unstored and (size := _size_of(unstored, metric)) is not None:
                series = Series([*series.times, measured_at.timestamp()], [*series.sizes, size])
            runs.append(TableRun(result.rule.spec, series, measured_at, result, last_alerts[result]))
        extras = kind.load_extras(runs, latest)
        for run in runs:
            evaluations[run.previous] = kind.evaluate(replace(run, extra=extras.get(run.previous)))
    return evaluations


def _read_sizes(run: Run, results: list[TableResult]) -> dict[UUID, Reading]:
    """By table id. If the warehouse is fed by push, there is nothing to do but note the time."""
    wanted: dict[Table, set[SizeColumn]] = defaultdict(set)
    for result in results:
        wanted[result.measured].add(_kind(result).metric(result.rule.spec))
    if not (run.warehouse.is_connected and wanted):
        return dict.fromkeys((table.pk for table in wanted), Reading(timezone.now(), {}))
    readings, measurements, is_trial = {}, [], results[0].rule._state.adding
    if not is_trial:
        _look_for_writes(run, {r.measured for r in results if _kind(r).watches_writes(r.rule.spec)})
    for measurement, errors in measure(run.warehouse, wanted, run.session):
        readings[measurement.table_id] = Reading(measurement.at, errors, measurement if is_trial else None)
        measurements.append(measurement)
        run.keep_alive()
    if not is_trial:
        store_measurements(measurements)
    return readings


def _look_for_writes(run: Run, tables: set[Table]) -> None:
    if not tables:
        return
    with suppress(WarehouseError):  # If the warehouse cannot be read, measuring reports that for each table.
        take_look(
            run.warehouse,
            run.session(),
            schemas={(table.database, table.schema) for table in tables},
            names={table.name for table in tables},
            watched=lambda: Watched({table.pk for table in tables}),
            afresh=True,
            keep_alive=run.keep_alive,
        )


def _size_of(measurement: Measurement, metric: SizeColumn) -> int | None:
    """As in `measurements_with`, a row count replaces a missing estimate."""
    size = getattr(measurement, metric)
    return measurement.rows if size is None and metric == "estimated_rows" else size


def _kind(result: TableResult) -> SizeKind:
    return cast(SizeKind, result.rule.kind)
