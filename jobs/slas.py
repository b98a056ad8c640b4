"""SLAs: setting one, deciding whether it was missed, and proposing one from a job's history.

The pages, the API and monitors as code all call these. `pipeline.deadlines` decides when to look for misses.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import chain, islice, pairwise
from math import ceil
from statistics import median_low
from typing import Any
from zoneinfo import ZoneInfo

from django.core.exceptions import ValidationError
from django.utils import timezone

from access.gate import guarded_write, require
from access.models import AnyUser
from common.formatting import format_duration
from common.time import from_epoch
from jobs.formats.dbt.translation import RAN_NOTHING
from jobs.models import Job, Run, Sla
from jobs.models.sla import MINUTE, TERMS, Deadline
from jobs.statuses import RUN_FAILED, SUCCEEDED
from jobs.timing.history import JobHistory
from jobs.timing.misses import Miss, due_name
from jobs.timing.runs import PastRun

# A failed run has finished, and alerts as a failure instead. A cancelled or skipped run has not finished.
FINISHED = SUCCEEDED | RUN_FAILED | {"warn"}

RUNS_READ, RUNS_NEEDED = 30, 4
HEADROOM, LEAST_MINUTES = 1.5, 10
HOUR, DAY = 60, 1440


# Setting an SLA


def draft_sla(job: Job, **terms: Any) -> Sla:
    """Returns an unsaved SLA or raises a `ValidationError`. A term that is left out takes its default."""
    if unknown := terms.keys() - set(TERMS):
        raise ValidationError(f"An SLA has no {min(unknown)}. Choose from {', '.join(TERMS)}.")
    sla = Sla(job=job, **{name: value for name, value in terms.items() if value not in (None, "")})
    sla.clean_fields(exclude=["job", "saved_at"])
    sla.cron, sla.start = " ".join(sla.cron.split()), sla.start and sla.start.replace(microsecond=0)
    sla.clean()
    return sla


def set_sla(user: AnyUser, job: Job, **terms: Any) -> Sla:
    """Replaces every term. Deadlines that have already passed cannot be missed."""
    sla, stored = draft_sla(job, **terms), Sla.objects.filter(job=job).first()
    if stored:
        require(user, "change", stored)
        if stored.terms == sla.terms:
            return stored
        sla.pk, sla._state.adding = stored.pk, False
    with guarded_write(user, sla):
        sla.saved_at = timezone.now()
        sla.save()
    return sla


def remove_sla(user: AnyUser, job: Job) -> None:
    if sla := Sla.objects.filter(job=job).first():
        require(user, "delete", sla)
        sla.delete()


def upcoming(sla: Sla, count: int = 5) -> list[dict[str, Any]]:
    """The next due times. The latest past one is included while it has a deadline ahead."""
    if (schedule := sla.schedule) is None:
        return []
    now, deadlines = timezone.now(), {deadline.action: deadline for deadline in sla.deadlines}
    last = schedule.at_or_before(now)
    pending = [last] if any(deadline.of(last) > now for deadline in deadlines.values()) else []
    start, finish = deadlines.get("start"), deadlines.get("finish")
    return [
        {"due_at": due, "start_by": start and start.of(due), "finish_by": finish and finish.of(due)}
        for due in islice(chain(pending, schedule.times_after(now)), count)
    ]


# Misses


@dataclass
class PassedDeadline:
    """One deadline that has passed, for one due time."""

    sla: Sla
    deadline: Deadline
    due: datetime

    def __post_init__(self) -> None:
        schedule = self.deadline.schedule
        self.at = self.deadline.of(self.due)
        self.opens, self.closes = (
            schedule.opens(due).timestamp() for due in (self.due, schedule.after(self.due))
        )

    def miss(self, history: JobHistory) -> Miss | None:
        at = self.at.timestamp()
        in_time = [run for run in history.runs if self.opens <= run.started <= at]
        started = [
            run
            for run in in_time
            if run.ran_in(history.target, history.place)
            and not run.is_backfill
            and run.subset in ("", RAN_NOTHING)  # A selection may be empty on some days.
        ]
        # A run for a later due time counts only if this one had none. Otherwise it could hide a hung run.
        own = [run for run in started if run.started < self.closes] or started
        due, limit = _local_time(self.sla, self.due), _local_time(self.sla, self.at)
        if not own:
            text = f"No {'regular run' if in_time else 'run'} had started by {limit}. One was due at {due}."
        elif self.deadline.action == "start" or any(_has_finished(run, at) for run in own):
            return None
        else:
            text = f"The run {own[-1].source_id}, due at {due}, had not finished by {limit}."
        return Miss(due_name(self.due.timestamp()), self.opens, at, text, is_missing=not own)


def passed_deadlines(sla: Sla, after: datetime, until: datetime) -> list[PassedDeadline]:
    """Only the latest due time of each deadline, so that Tocsin's downtime causes at most one miss."""
    passed = [PassedDeadline(sla, deadline, deadline.last_passed(until)) for deadline in sla.deadlines]
    return [deadline for deadline in passed if deadline.at > after]


def describe_overrun(sla: Sla, run: PastRun) -> str:
    assert sla.max_duration
    return (
        f"The run {run.source_id} started at {_local_time(sla, from_epoch(run.started))} and had not "
        f"finished after {format_duration(sla.max_duration.total_seconds())}, its longest duration."
    )


def _has_finished(run: PastRun, by: float) -> bool:
    return run.status in FINISHED and run.ended is not None and run.ended <= by


def _local_time(sla: Sla, moment: datetime) -> str:
    return f"{moment.astimezone(ZoneInfo(sla.timezone)):%a %d %b %H:%M %Z}"


# Proposals


@dataclass
class Proposal:
    terms: dict[str, Any]
    reasons: list[str]


def propose(job: Job) -> Proposal:
    runs = list(job.runs.filter(status__in=SUCCEEDED | RUN_FAILED).order_by("-started_at")[:RUNS_READ])
    proposal, sla = Proposal({}, []), None
    for terms, reason in _schedules(job, [run.started_at for run in reversed(runs)]):
        with suppress(ValidationError):
            sla = draft_sla(job, **terms)
            proposal = Proposal({name: value for name, value in sla.terms.items() if value}, [reason])
            break
    successful = [run for run in runs if run.status in SUCCEEDED and run.duration]
    if (count := len(successful)) >= RUNS_NEEDED:
        proposal.terms["max_duration_minutes"] = _with_headroom(run.duration or MINUTE for run in successful)
        if sla:
            lateness = [_lateness(sla, run) for run in successful]
            proposal.terms["finish_within_minutes"] = _with_headroom(lateness)
        proposal.reasons.append(f"The limits are 1.5 times what its last {count} successful runs needed.")
    return proposal


def _schedules(job: Job, starts: list[datetime]) -> Iterator[tuple[dict[str, Any], str]]:
    """Possible schedules with their reasons, best first. The source's cron may be one that we cannot read."""
    zone = job.schedule.get("timezone")
    reason_from_source = "The schedule is the one that the job's source reports."
    if cron := job.schedule.get("cron"):
        yield {"cron": cron, "timezone": zone}, reason_from_source
    if seconds := job.schedule.get("interval_seconds"):
        yield _every(ceil(seconds / 60), starts, zone), reason_from_source
    if len(starts) >= RUNS_NEEDED:
        gaps = [(later - earlier) / MINUTE for earlier, later in pairwise(starts)]
        usual = median_low(gaps)
        step = DAY if usual > 0.9 * DAY else HOUR if usual > 0.9 * HOUR else 5 if usual > 9 else 1
        minutes = round(usual / step) * step
        # Extra runs between the regular ones do no harm, but a longer gap would be a miss.
        is_regular = sum(abs(gap - minutes) <= minutes / 10 for gap in gaps) >= 0.7 * len(gaps)
        if minutes and is_regular and sum(gap > 1.5 * minutes for gap in gaps) <= len(gaps) / 10:
            reason = f"The schedule follows the start times of its last {len(starts)} runs."
            yield _every(minutes, starts, zone), reason


def _every(minutes: int, starts: list[datetime], zone: str | None) -> dict[str, Any]:
    """An interval, counted from the median start so that a single manual run does not shift it."""
    period, start = minutes * MINUTE, None
    if starts:
        offsets = [(time - starts[-1] + period / 2) % period - period / 2 for time in starts]
        start = (starts[-1] + median_low(offsets)).replace(second=0, microsecond=0)
    return {"interval_minutes": minutes, "start": start, "timezone": zone}


def _lateness(sla: Sla, run: Run) -> timedelta:
    assert sla.schedule and run.ended_at
    return run.ended_at - sla.schedule.due_for(run.started_at)


def _with_headroom(lengths: Iterable[timedelta]) -> int:
    """In minutes. The slowest tenth is ignored, because those are the runs that an SLA should catch."""
    ordered = sorted(lengths)
    usual = ordered[(len(ordered) - 1) * 9 // 10]
    return max(LEAST_MINUTES, 5 * ceil(usual / MINUTE * HEADROOM / 5))
