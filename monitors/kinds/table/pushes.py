"""Decides what a pushed table's result says when its newest report is old. It reads no database and no clock.

Either the pushes have stopped, or a program is in the middle of sending the table's history.
"""

from bisect import bisect_left
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from math import ceil

from common.baselines.calendar import DAY, HOUR, WEEK
from common.baselines.values import gaps_between
from common.formatting import format_utc
from common.time import from_epoch
from lineage.looks.history import History
from lineage.models import Table
from monitors.kinds.table.anomalies import BREACHED, Previous
from monitors.models import ResultState
from monitors.scheduled.run import Evaluation

# A report that is this old when it arrives is probably followed by newer ones.
OLD_REPORT = timedelta(days=2)
WAIT_FOR_NEWER_REPORTS = timedelta(minutes=10)
_MIN_REPORTS, _COMPARED_TIME = 5, 5 * WEEK


def stopped(history: History) -> Evaluation:
    detail = f"Nothing newer than {format_utc(newest_report(history))} has been pushed about this table."
    return Evaluation(ResultState.COULD_NOT_MEASURE.value, detail)


def newest_report(history: History) -> datetime:
    """When it was measured, which may be long before it was pushed."""
    assert history.known_until
    return from_epoch(history.known_until)


def unless_more_may_come(
    breach: Evaluation, table: Table, history: History, previous: Previous, now: datetime
) -> Evaluation:
    """An odd point in a history must not page because it happens to end one request."""
    arrived_at = table.stored_at or now
    if previous.result.state == BREACHED or arrived_at - newest_report(history) < OLD_REPORT:
        return breach
    return _waiting(breach, history, previous, arrived_at + WAIT_FOR_NEWER_REPORTS, now) or breach


def unless_stopped(
    evaluation: Evaluation, table: Table, history: History, previous: Previous, now: datetime
) -> Evaluation:
    """For a table that was fine at its newest report. Each push has it judged again."""
    if (allowed := _longest_silence(history)) is None:
        return replace(evaluation, due_at=None)
    if now < (stops_at := _after(newest_report(history), allowed)):
        return replace(evaluation, due_at=stops_at)
    if previous.result.detail == stopped(history).detail:
        return stopped(history)
    # The notice counts from the report's arrival, because some programs always push late.
    notice_at = _after(table.stored_at or now, allowed)
    return _waiting(evaluation, history, previous, notice_at, now) or stopped(history)


def _waiting(
    evaluation: Evaluation, history: History, previous: Previous, until: datetime, now: datetime
) -> Evaluation | None:
    """None once the wait is over. Pushing the same report again does not extend it."""
    detail = f"The newest report about this table is from {format_utc(newest_report(history))}."
    if previous.result.detail == detail and previous.result.due_at:
        until = min(until, previous.result.due_at)
    if now >= until:
        return None
    return Evaluation(ResultState.NO_DATA.value, detail, memory=evaluation.memory, due_at=until)


def _longest_silence(history: History) -> float | None:
    """In seconds. None if the reports have been too few to tell how often they come."""
    times = [at for at, _ in history.sizes] or [write.latest for write in history.writes]
    if len(times) < _MIN_REPORTS or times[-1] - times[0] < WEEK:
        return None
    recent = times[min(bisect_left(times, times[-1] - _COMPARED_TIME), len(times) - _MIN_REPORTS) :]
    return max(1.5 * max(gaps_between(recent)), DAY)


def _after(time: datetime, seconds: float) -> datetime:
    """Rounded up, so that most pushes leave the result as it is."""
    step = 6 * HOUR
    return datetime.fromtimestamp(ceil((time.timestamp() + seconds) / step) * step, UTC)
