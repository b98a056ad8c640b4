"""Has a job's run come in time? Its SLA's deadlines decide, or else its schedule, or else its rhythm."""

from common.baselines.calendar import HOUR, MINUTE
from common.baselines.wording import describe_period
from common.formatting import format_utc
from common.time import from_epoch
from jobs.conditions import Condition
from jobs.models import Sla
from jobs.models.timing import Basis
from jobs.slas import passed_deadlines
from jobs.timing.misses import MOMENT, Miss, due_name
from jobs.timing.next_run import Excuse, NextRun, long_pause_after, period_of, silent_after
from pipeline.deadlines.review import TRAVEL, Review

# A job that no monitor covers does not ask its source for a collection. It waits for the next one.
RETRY_UNCOVERED_AFTER = 5 * MINUTE
# A downtime excuses nothing if it starts more than this long after the first missing run's deadline.
# Otherwise a restart at the same time each night would hide for ever that a job has stopped.
LATEST_EXCUSE = 12 * HOUR


def check_lateness(review: Review) -> None:
    if review.sla and review.sla.schedule:
        _end_lateness(review, None)
        _check_sla(review, review.sla)
    else:
        _check_next_run(review)


def _check_sla(review: Review, sla: Sla) -> None:
    timing, watermark, schedule = review.timing, review.watermark, sla.schedule
    assert schedule
    due = schedule.after(watermark.now).timestamp()
    period = period_of(schedule, due)
    silent_at = silent_after(review.history.last_start or review.memory.known_since, period)
    _store(review, Basis.SLA, period, due, silent_at=silent_at)
    if not review.is_watched:
        return
    checked = max(filter(None, (sla.saved_at, timing.sla_checked_until, review.job.runs_owed_from)))
    first = sla.next_deadline(checked)
    if first.timestamp() + TRAVEL <= review.now:
        horizon = max(watermark.until(review.source), first)
        passed = passed_deadlines(sla, checked, horizon)
        if not all(review.has_arrived(first.timestamp(), deadline.opens) for deadline in passed):
            return
        for deadline in passed:
            if review.history.runs and review.history.runs[0].started > deadline.opens:
                review.read_more()
            if miss := deadline.miss(review.history):
                review.report_sla_miss(miss, place=review.history.place)
        timing.sla_checked_until, first = horizon, sla.next_deadline(horizon)
    review.look_at(first.timestamp() + TRAVEL)


def _check_next_run(review: Review) -> None:
    timing = review.timing
    if timing.basis == Basis.SCHEDULE and not review.job.schedule:
        # Switching a schedule off is how people pause a job in some tools, so its old rhythm is over.
        review.memory.schedule_removed_at = review.now
    found = _next_run(review)
    if overdue := _if_overdue(review, found):
        stored = timing.late_at.timestamp() if timing.late_at and not review.has_new_runs else 0
        if stored > review.now and review.loaded.has_older and not review.memory.late:
            review.look_at(stored + TRAVEL)  # Its longer history has explained this wait before.
            return
        if _has_waited_enough(review, overdue) and review.read_more():
            overdue = _if_overdue(review, found := _next_run(review))
    _end_lateness(review, overdue)
    if isinstance(found, Basis):
        _store(review, found)
        return
    _store(review, found.basis, found.period, found.usual, found.deadline, found.silent_at)
    if overdue:
        timing.is_past_limit, timing.is_late = True, _has_waited_enough(review, overdue)
        if timing.is_late:
            _report(review, overdue)
    elif review.is_watched and found.deadline > review.now:
        review.look_at(found.deadline + TRAVEL)


def _next_run(review: Review) -> NextRun | Basis:
    memory = review.memory
    known = (review.calendar, memory.known_since, memory.schedule_removed_at, memory.report_delays)
    found = review.history.next_run(*known, [])
    if isinstance(found, Basis):
        return found
    downtimes = review.watermark.downtimes_after(review.source, review.last_heard)
    excuses = [Excuse(start, end) for start, end in downtimes if start < found.deadline + LATEST_EXCUSE]
    return review.history.next_run(*known, excuses) if excuses else found


def _if_overdue(review: Review, found: NextRun | Basis) -> NextRun | None:
    if isinstance(found, Basis) or not review.is_watched:
        return None
    return found if found.deadline <= review.now < found.silent_at else None


def _has_waited_enough(review: Review, overdue: NextRun) -> bool:
    """Whether the run would have been stored by now, if there had been one."""
    history, late = review.history, review.memory.late
    if late and late.since > history.last_start:
        return True
    # Many schedulers start no run while the previous one is still going.
    latest, usual = history.latest, history.usual
    busy_until = latest.started + usual.limit if latest and usual and not latest.ended else 0
    if not (review.has_processed(max(overdue.deadline, busy_until)) and review.has_history()):
        return False
    if review.monitors(Condition.JOB_LATE):
        return review.has_arrived(overdue.deadline)
    if not (has_arrived := from_epoch(overdue.deadline) <= review.watermark.until(review.source)):
        review.look_at(review.now + RETRY_UNCOVERED_AFTER)
    return has_arrived


def _report(review: Review, overdue: NextRun) -> None:
    memory, latest, monitor_ids = review.memory, review.history.latest, review.monitors(Condition.JOB_LATE)
    # Whoever was paged for a run that hangs knows that the job has stopped, unless they closed that alert.
    hung = memory.slow.get(latest.name) if latest and not latest.ended else None
    if hung and any(
        lesson.occurrence == hung.occurrence and lesson.closed_at < overdue.usual
        for lesson in review.history.lessons
    ):
        hung = None
    if monitor_ids <= {pk for earlier in (memory.late, hung) if earlier for pk in earlier.monitor_ids}:
        return
    if known := memory.late:
        identity = known.occurrence, known.since, known.at
        monitor_ids |= set(known.monitor_ids)
    else:
        since = (review.history.last_start or overdue.since) + MOMENT
        identity = due_name(overdue.usual), since, overdue.deadline
    miss = Miss(*identity, _describe(review, overdue), is_missing=True)
    memory.late = review.report(Condition.JOB_LATE, miss, monitor_ids)


def _describe(review: Review, overdue: NextRun) -> str:
    history, expected = review.history, format_utc(from_epoch(overdue.usual))
    run = "regular run" if history.runs and history.runs[-1] is not history.latest else "run"
    if history.latest:
        what = f"No {run} has been reported since the one of {format_utc(from_epoch(history.last_start))}"
    else:
        what = f"No recent {run} has been reported"
    if overdue.basis == Basis.SCHEDULE:
        return f"{what}, but by the job's schedule one was expected at {expected}."
    period = describe_period(overdue.period)
    return f"{what}, but the job usually runs every {period} and was expected at about {expected}."


def _end_lateness(review: Review, overdue: NextRun | None) -> None:
    if not (late := review.memory.late):
        return
    if review.history.last_start >= late.since:
        if overdue and due_name(overdue.usual) == late.occurrence:
            return  # An earlier run has arrived, and the one that was due is still missing.
        review.clear(Condition.JOB_LATE, late)
    elif not review.is_watched:
        review.withdrawal = f"The job was {'paused' if review.job.is_active else 'removed at its source'}."
    elif review.owed_from > late.at:
        review.withdrawal = "The job was paused or given a new schedule, so the run is no longer due."
    else:
        return
    review.memory.late = None


def _store(
    review: Review,
    basis: Basis,
    period: float | None = None,
    expected: float | None = None,
    deadline: float | None = None,
    silent_at: float | None = None,
) -> None:
    timing, last_run = review.timing, review.job.last_run_at
    if not review.is_watched:
        silent_at = long_pause_after(last_run.timestamp(), period) if last_run else None
        expected = deadline = None
    timing.basis, timing.period_seconds = basis.value, period
    timing.expected_at, timing.late_at, timing.silent_at = (
        from_epoch(moment) if moment else None for moment in (expected, deadline, silent_at)
    )
