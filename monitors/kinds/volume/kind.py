"""Volume rules: they alert when a table's size or growth leaves fixed or learned limits.

`comparison` judges one window, `recovery` adds what earlier runs found, and `wording` describes the result.
`learned` does all three for the operator AUTO.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any, TypeVar

from django.http import HttpRequest
from django.utils import timezone
from pydantic import BaseModel

from common.baselines.values import HISTORY
from common.formatting import duration_in_words, format_utc
from common.time import from_epoch
from lineage.measurements import SizeColumn
from monitors.kinds.volume import recovery, wording
from monitors.kinds.volume.comparison import Comparison, Judgement
from monitors.kinds.volume.form import VolumeForm
from monitors.kinds.volume.learned import evaluate_learned, load_pasts, replay_learned
from monitors.kinds.volume.recovery import Breach, BreachSummary, JudgedSize
from monitors.kinds.volume.replay import DAYS_REPLAYED, draw_replay, draw_timeline, replay
from monitors.kinds.volume.spec import VolumeDefinition, VolumeSpec
from monitors.kinds.volume.updates import load_updates
from monitors.models import Monitor, ResultState, TableResult
from monitors.scheduled.history import TimeRange, load_series
from monitors.scheduled.run import Evaluation
from monitors.scheduled.sizes import SizeKind, TableRun
from monitors.scheduled.timetable import INSTANT
from ui.charts import Chart

# A run that reads more sizes than this loads its whole span, which is quicker than one query for each size.
MAX_RANGES = 100

Stored = TypeVar("Stored", bound=BaseModel)


class VolumeKind(SizeKind):
    label = "Volume"
    noun = "volume rule"
    purpose = "Alerts when a table's size or growth leaves the limits that you set, or that Tocsin learns."
    example = "the orders table grows by less than 1,000 rows in 6 hours."
    icon = "ruler-2"
    definition = VolumeDefinition
    spec = VolumeSpec
    form = VolumeForm
    form_template = "monitors/volume/form.html"
    panel_template = "monitors/volume/panel.html"
    url_modules = ("monitors.kinds.volume.form", "monitors.kinds.volume.replay")

    condition = "volume_breach"
    condition_label = "Volume breach"
    check_dimension = "count"
    replays_history = True

    def metric(self, definition: VolumeDefinition) -> SizeColumn:
        return definition.size_column

    def watches_writes(self, definition: VolumeDefinition) -> bool:
        return definition.comparison.kind == "unchanged"

    def load_extras(self, runs: Sequence[TableRun], now: datetime) -> dict[TableResult, Any]:
        """What a rule with learned limits learns from, and the writes for a rule on no change."""
        learned = [run.previous for run in runs if run.definition.comparison.kind == "learned"]
        extras: dict[TableResult, Any] = {**load_pasts(learned, now)} if learned else {}
        # Writes take long to find, and matter only if the size has stayed the same.
        unchanged = defaultdict[tuple[Comparison, SizeColumn], list[TableResult]](list)
        for run in runs:
            rule = run.definition.comparison
            if rule.kind == "unchanged" and rule.judge(run.series, run.now.timestamp()).state == "breached":
                unchanged[rule, run.definition.size_column].append(run.previous)
        for alike in unchanged.values():
            definition = alike[0].rule.spec
            since = now - timedelta(seconds=self.history_seconds(definition))
            updates = load_updates({result.measured for result in alike}, definition, since, now)
            extras |= {result: updates[result.measured.pk] for result in alike}
        return extras

    def evaluate(self, run: TableRun) -> Evaluation:
        if run.definition.comparison.kind == "learned":
            return evaluate_learned(run, run.extra)
        breach, judged_size, last_told = _read_memory(run.previous)
        if not (breach and not breach.ended and run.last_alert == "accepted"):
            return _evaluate(run, breach, judged_size, last_told if run.last_alert == "open" else None)
        if last_told and 0 < last_told.at < breach.at:
            # The rule has run since, while disabled. The person accepted only the size that the alert named.
            breach = breach.model_copy(update={"at": last_told.at, "size": last_told.size})
            judged_size = JudgedSize(run=breach.at, at=breach.at, size=breach.size, lower=breach.lower)
        return replace(_evaluate(run, breach.end("accepted"), judged_size, None), is_accepted=True)

    def expectation(self, definition: VolumeDefinition) -> str:
        return wording.describe_rule(definition.comparison, definition.unit)

    def history_seconds(self, definition: VolumeDefinition) -> float:
        rule = definition.comparison
        return HISTORY if rule.kind == "learned" else rule.span + rule.tolerance

    def history_ranges(
        self, definition: VolumeDefinition, earliest: datetime, latest: datetime
    ) -> tuple[TimeRange, ...]:
        return ranges_read(definition.comparison, earliest, latest)

    def steps_before_run(self, definition: VolumeDefinition) -> tuple[int, int]:
        return definition.comparison.steps

    def upgrade_result(self, result: TableResult) -> None:
        """Release 0.2.0 remembered nothing between runs, so this repeats the last run that it made."""
        definition = result.rule.spec
        rule, is_breached = definition.comparison, bool(result.alerted_at and result.breaches)
        if rule.kind == "size" and is_breached and not result.last_told and result.value is not None:
            judged = rule.compare(int(result.value), rule.lower, rule.upper)
            result.last_told = _dump(recovery.summarize_breach(rule, judged, None))
        at = result.alerted_at if is_breached else result.rule.last_run_at
        if not at or result.last_judged or not rule.judges_growth:
            return
        if is_breached or result.state == ResultState.PASSING:
            ranges = ranges_read(rule, at, at)
            [series] = load_series([result.measured.pk], definition.size_column, ranges, at).values()
            judged, breach = recovery.judge_with_last_breach(rule, series, at.timestamp(), None)
            result.last_judged = _dump(recovery.next_judged_size(rule, series, at.timestamp(), judged, None))
            if is_breached and (breach := _load(Breach, result.memory) or breach):
                result.memory = _dump(breach)
                result.last_told = _dump(recovery.summarize_growth_breach(rule, breach))

    def changes_condition(self, old: VolumeDefinition, new: VolumeDefinition) -> bool:
        # One condition can be written in several ways, so this compares what the keys mean.
        return (old.comparison, old.size_column) != (new.comparison, new.size_column)

    def keeps_values(self, old: VolumeDefinition, new: VolumeDefinition) -> bool:
        return old.unit == new.unit

    def reset_memory(self, result: TableResult, old: VolumeDefinition, new: VolumeDefinition) -> None:
        """After the condition was edited, keeps only the remembered sizes that can still be compared."""
        if "learned" in (kinds := {old.comparison.kind, new.comparison.kind}):
            # Forgetting when the rule began would accept a table that shrank over a week ago.
            memory = result.memory if len(kinds) == 1 and old.unit == new.unit else None
            super().reset_memory(result, old, new)
            result.memory = memory
            return
        breach, judged_size, last_told = _read_memory(result)
        result.memory = result.last_judged = None
        if breach and old.unit == new.unit:
            result.memory = _dump(breach.after_edit())
        if judged_size and old.size_column == new.size_column:
            result.last_judged = _dump(judged_size.model_copy(update={"lower": None}))
        if last_told and old.unit != new.unit:
            result.last_told = _dump(BreachSummary(kind=last_told.kind))

    def charts(self, result: TableResult, until: datetime, run_at: datetime | None) -> list[Chart]:
        definition = result.rule.spec
        if definition.comparison.kind == "learned":
            start = until - timedelta(days=DAYS_REPLAYED)
            return replay_learned(result.measured, definition, start, until, result).charts()
        past = replay(result.measured, definition, until, run_at)
        return draw_replay(past.with_earlier(result.rule), definition.unit).charts

    def panel_context(self, request: HttpRequest, monitor: Monitor) -> dict[str, Any]:
        comparison, timetable, now = monitor.rule.spec.comparison, monitor.rule.spec.timetable, timezone.now()
        return {
            **super().panel_context(request, monitor),
            "timeline": draw_timeline(comparison, timetable, now),
            "schedule_warnings": wording.schedule_warnings(comparison, timetable, now),
        }


def ranges_read(rule: Comparison, earliest: datetime, latest: datetime) -> tuple[TimeRange, ...]:
    """The times of the measurements that runs between `earliest` and `latest` may read."""
    (step, count), tolerance = rule.steps, timedelta(seconds=rule.tolerance)
    if rule.kind == "unchanged" or count > MAX_RANGES or step < rule.lookback:
        return ((earliest - timedelta(seconds=rule.span) - tolerance, latest),)
    leads = (timedelta(seconds=step * number) for number in range(count + 1))
    return tuple((earliest - lead - tolerance, latest - lead + tolerance) for lead in leads)


def _evaluate(
    run: TableRun, last_breach: Breach | None, judged_size: JudgedSize | None, last_told: BreachSummary | None
) -> Evaluation:
    rule, unit, series, now = run.definition.comparison, run.definition.unit, run.series, run.now.timestamp()
    judged, breach = recovery.judge_with_last_breach(rule, series, now, last_breach)
    judged = rule.allow_for_writes(judged, run.extra or (), now)
    if judged_size and series.sizes and series.sizes[-1] < judged_size.size:
        following = run.definition.timetable.next_run(from_epoch(judged_size.run))
        next_run = following.timestamp() if following else None
        drop = recovery.find_drop_in_gap(rule, series, now, judged, judged_size, last_breach, next_run)
        judged, breach = drop or (judged, breach)
    memory = _dump(breach)
    last_judged = _dump(recovery.next_judged_size(rule, series, now, judged, judged_size))
    if judged.value is None:
        return replace(_explain_no_judgement(run, judged), memory=memory, last_judged=last_judged)
    summary = recovery.summarize_breach(rule, judged, breach)
    return Evaluation(
        judged.state,
        wording.describe_result(rule, unit, judged),
        float(judged.value),
        wording.headline(rule, unit, judged),
        is_news=bool(summary and summary.is_news_after(last_told)),
        memory=memory,
        last_judged=last_judged,
        last_told=_dump(summary and summary.merged_with(last_told)),
    )


def _explain_no_judgement(run: TableRun, judged: Judgement) -> Evaluation:
    """Says whether the rule is still training or lacks a size."""
    rule, stored, no_data = run.definition.comparison, run.previous.rule, ResultState.NO_DATA.value
    if judged.why == "bucket_unseen":
        detail = "The bucket that breached is still in the lookback, and this run has no sizes at its ends."
        return Evaluation(no_data, detail)
    if not run.series.times:
        return Evaluation(no_data, f"No size in {run.definition.unit} has arrived for this table.")
    began = run.series.times[0]
    if stored.is_connected and judged.state != "training":
        # The table's older measurements do not fit this rule's windows, so it trains from its last edit.
        began = stored.monitor.updated_at.timestamp()
    ready = from_epoch(rule.trained_at(began))
    if run.now >= ready:
        return Evaluation(no_data, wording.describe_missing_size(rule))
    first = run.definition.timetable.next_run(ready - INSTANT) or ready
    detail = (
        f"It needs {duration_in_words(rule.span)} of measurements, and first judges at {format_utc(first)}."
    )
    return Evaluation(ResultState.TRAINING.value, detail, trains_until=first)


def _read_memory(result: TableResult) -> tuple[Breach | None, JudgedSize | None, BreachSummary | None]:
    return (
        _load(Breach, result.memory),
        _load(JudgedSize, result.last_judged),
        _load(BreachSummary, result.last_told),
    )


def _load(model: type[Stored], stored: dict[str, Any] | None) -> Stored | None:
    return model.model_validate(stored) if stored else None


def _dump(value: BaseModel | None) -> dict[str, Any] | None:
    return value.model_dump(mode="json", exclude_defaults=True) if value else None
