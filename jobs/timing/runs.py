"""Loads a job's latest runs, and picks out the regular ones: not backfills, and not runs on a laptop."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any
from uuid import UUID

from django.db.models import Q

from common.baselines.calendar import DAY
from jobs.events import PARTITION, SOME_EARLIER_INTERVAL
from jobs.formats.dbt.translation import RAN_NOTHING, is_place_of_own_work
from jobs.models import Run
from jobs.models.run import latest_runs
from jobs.statuses import NOT_STARTED, SUCCEEDED

# How sources name a run that a person started. Databricks says `one_time`, and Power BI `ondemand`.
MANUAL_TRIGGERS = frozenset({"manual", "one_time", "ondemand", "script"})
# These subsets describe how a regular run turned out, and not a different kind of run.
_OUTCOME_SUBSETS = frozenset({RAN_NOTHING, "no tasks", "unreadable details"})
_PRODUCTION = re.compile(r"(?i)prod|prd")
_DEVELOPMENT = re.compile(r"(?i)dev|local|laptop|sandbox|\bci\b|pull request")
# A new target or place replaces one that has stopped, after it has had runs on this many days.
_DAYS_TO_REPLACE = 5
_FIELDS = (
    "source_id", "attempt", "status", "started_at", "ended_at", "heard_at", "source_started_at",
    "source_ended_at", "interval", "trigger", "target", "place", "subset",
)  # fmt: skip

# A dbt target, a place and a subset.
RunKind = tuple[str, str, str]


@dataclass(slots=True)
class PastRun:
    """A run that has started."""

    source_id: str
    status: str
    started: float
    ended: float | None = None
    duration: float | None = None
    heard: float = 0  # when its latest event arrived
    trigger: str = ""
    target: str = ""
    place: str = ""
    subset: str = ""
    attempt: str = ""
    is_backfill: bool = False
    is_retry: bool = False
    name: str = ""  # its `source_id`, with its attempt if the source uses one id for many runs

    @property
    def has_succeeded(self) -> bool:
        return self.status in SUCCEEDED or self.status == "warn"

    @property
    def kind(self) -> RunKind:
        return self.target, self.place, "" if self.subset in _OUTCOME_SUBSETS else self.subset

    def ran_in(self, target: str, place: str) -> bool:
        """Not every event says where its run worked, and a run that fails early may not know its target."""
        is_on_target = self.target == target or not (self.target or self.has_succeeded)
        return is_on_target and (self.place == place or not (self.place and place))


@dataclass(slots=True)
class LoadedRuns:
    runs: list[PastRun]  # oldest first
    has_older: bool  # whether the limit may have left out some
    long_runs: list[PastRun] = field(default_factory=list)  # see `load_long_runs`


def load_latest(job_ids: Collection[UUID], count: int) -> dict[UUID, LoadedRuns]:
    found = latest_runs(job_ids, count, _FIELDS)
    return {pk: LoadedRuns(_past_runs(rows), len(rows) >= count) for pk, rows in found.items()}


def load_since(job_id: UUID, since: datetime, count: int) -> list[PastRun]:
    """At most the latest `count`."""
    runs = Run.objects.filter(job=job_id, started_at__gte=since).order_by("-started_at")
    return _past_runs(runs.values_list(*_FIELDS)[:count])


def load_long_runs(
    job_ids: Collection[UUID], since: datetime, ended_since: datetime
) -> dict[UUID, list[PastRun]]:
    """Runs that are still going or have just ended. On a busy job, they may not be among the latest."""
    runs = Run.objects.filter(
        Q(ended_at=None) | Q(ended_at__gte=ended_since), job__in=job_ids, started_at__gte=since
    )
    rows = defaultdict(list)
    for pk, *values in runs.values_list("job", *_FIELDS):
        rows[pk].append(values)
    return {pk: _past_runs(own) for pk, own in rows.items()}


def regular_runs(runs: list[PastRun]) -> tuple[RunKind, list[PastRun]]:
    """The job's regular kind of run, with the runs of that kind. Manual runs and retries are among them."""
    runs = [run for run in runs if not run.is_backfill]
    by_kind: dict[RunKind, list[PastRun]] = defaultdict(list)
    for run in runs:
        by_kind[run.kind].append(run)
    if len(by_kind) < 2:
        return next(iter(by_kind), ("", "", "")), runs
    days = {kind: len({run.started // DAY for run in own}) for kind, own in by_kind.items()}
    ranked = sorted(
        by_kind,
        key=lambda kind: (_rank(kind), is_place_of_own_work(kind[1]), -days[kind], -len(by_kind[kind])),
    )
    best = ranked[0]
    for kind in ranked[1:]:
        is_established = days[kind] >= _DAYS_TO_REPLACE and _rank(kind) < 2
        if is_established and by_kind[kind][0].started > by_kind[best][-1].started:
            best = kind
    return best, [run for run in runs if run.ran_in(*best[:2]) and run.kind[2] == best[2]]


def scheduled_runs(regular: list[PastRun]) -> list[PastRun]:
    """The runs to learn from. A job that another tool starts through an API has only manual runs."""
    first_tries = [run for run in regular if not run.is_retry]
    automatic = [run for run in first_tries if run.trigger not in MANUAL_TRIGGERS]
    return automatic if 10 * len(automatic) >= len(first_tries) else first_tries


def _rank(kind: RunKind) -> int:
    target, _, subset = kind
    if subset:
        return 3
    return 0 if _PRODUCTION.match(target) else 2 if _DEVELOPMENT.search(target) else 1


def _past_runs(rows: Iterable[Any]) -> list[PastRun]:
    runs = []
    for source_id, attempt, status, start, end, heard, stated_start, stated_end, interval, *rest in rows:
        if status in NOT_STARTED:
            continue
        length = stated_end - stated_start if stated_start and stated_end else end and end - start
        times = (start.timestamp(), end and end.timestamp(), length.total_seconds() if end else None)
        run = PastRun(source_id, status, *times, (heard or end or start).timestamp(), *rest)
        run.attempt, run.is_backfill = attempt, interval == SOME_EARLIER_INTERVAL or run.trigger == "backfill"
        run.place = "" if run.place.startswith(PARTITION) else run.place
        runs.append(run)
    runs.sort(key=lambda run: run.started)
    previous: dict[str, PastRun] = {}
    for run in runs:
        earlier = previous.get(run.source_id)
        run.is_retry = run.trigger == "retry" or bool(earlier and not earlier.has_succeeded)
        if earlier is None:
            run.name = run.source_id
        else:
            run.name = earlier.name if run.is_retry else f"{run.source_id} ({run.attempt})"
        previous[run.source_id] = run
    return runs
