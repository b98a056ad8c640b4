"""Turns the judgement of a table's newest size into an evaluation. It reads no database and no clock."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from itertools import starmap
from math import inf
from typing import NamedTuple

from common.baselines.calendar import HOUR, Calendar
from common.baselines.sizes import Judgement, Size, State, is_news, judge_newest, with_feedback
from common.baselines.values import Direction, Feedback, Sensitivity
from common.baselines.wording import describe_size, size_headline
from common.time import from_epoch
from lineage.looks.history import History
from monitors.kinds.table.anomalies import BREACHED, PASSING, Anomaly, Previous, as_breach, as_time
from monitors.kinds.table.freshness import STALE
from monitors.models import ResultState
from monitors.scheduled.history import PastValue
from monitors.scheduled.run import Evaluation

CONDITION, CONDITION_LABEL, DIMENSION = "table_volume", "Unusual volume", "count"
# Tables that have problems of one group at the same look share an alert.
_GROUPS = {
    State.SMALL_LOAD: "too few rows",
    State.SHRANK: "too few rows",
    State.LARGE_LOAD: "too many rows",
    State.GREW: "too many rows",
    State.UNCHANGED: STALE,
}


class VolumeLimits(NamedTuple):
    """What a table monitor, or a volume rule with learned limits, alerts on."""

    sensitivity: Sensitivity
    direction: Direction = "both"
    unit: str = "rows"
    watches_size: bool = True
    watches_unchanged: bool = True

    def watches(self, judged: Judgement) -> bool:
        return self.watches_unchanged if judged.state == State.UNCHANGED else self.watches_size


def sizes_of(history: History, feedback: Sequence[tuple[float, Feedback]]) -> list[Size]:
    sizes = list(starmap(Size, history.sizes))
    return with_feedback(sizes, feedback) if feedback else sizes


def judge_volume(
    sizes: Sequence[Size], limits: VolumeLimits, calendar: Calendar, previous: Previous, now: datetime
) -> tuple[Judgement, Evaluation | None]:
    """The evaluation is None if the result stays as it is."""
    memory = {"watched_since": previous.memory.get("watched_since", round(now.timestamp()))}
    judged, next_at = judge_newest(
        sizes, calendar, limits.sensitivity, limits.direction, memory["watched_since"]
    )
    detail, headline = describe_size(judged, limits.unit), size_headline(judged, limits.unit)
    normal = Evaluation(PASSING, detail, judged.value, memory=memory, due_at=as_time(next_at), closing=detail)
    # A table that lost most of its rows alerts even while learning, and only a pass ends that alert.
    if judged.state == State.LEARNING and not previous.result.alerted_at:
        until = as_time(judged.learning_until)
        return judged, replace(normal, state=ResultState.TRAINING.value, trains_until=until)
    if not judged.is_anomaly:
        return judged, normal
    is_unchanged = judged.state == State.UNCHANGED
    if not limits.watches(judged):
        # No rows at all is not the end of a small load.
        return judged, None if is_unchanged and previous.is_open else replace(
            normal, detail=headline, closing=headline
        )
    wait = max(judged.due.period, HOUR) if judged.due else 0 if judged.state == State.SHRANK else inf
    anomaly = Anomaly(judged.state.value, judged.loaded_at or judged.at, judged.at, wait)
    lower, upper = judged.band.finite() if judged.band else (None, None)
    breach = replace(
        normal,
        state=BREACHED,
        headline=headline,
        is_news=previous.is_open and is_news(previous.told.get("problem", ""), judged.state),
        values=[PastValue(from_epoch(judged.at), judged.value, lower, upper, is_breach=True)],
        group=_GROUPS[judged.state],
    )
    return judged, as_breach(breach, anomaly, previous, now)
