"""One look at one job: its history, what earlier looks reported, and when to look again.

`lateness` and `slowness` compare the job with its two limits. Each limit comes from the job's SLA if that
sets it, and is otherwise learned. Times are epoch seconds.
"""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from math import inf
from typing import NamedTuple

from pydantic import TypeAdapter

from common.baselines.calendar import DAY, MINUTE, WEEK, Calendar
from common.time import from_epoch
from jobs.conditions import Condition
from jobs.events import SOME_EARLIER_INTERVAL, ClearedEvent, JobEvent, ProblemEvent, SourceEvent
from jobs.models import Job, Sla
from jobs.timing.history import JobHistory, Lesson
from jobs.timing.misses import Miss
from jobs.timing.runs import LoadedRuns, load_since
from monitors.config import MonitorConfig
from pipeline.deadlines.watermark import TRAVEL_TIME, IngestWatermark

TRAVEL = TRAVEL_TIME.total_seconds()
# A run that was reported this recently can alert through a monitor that is added now.
RECENT = timedelta(minutes=15)
# A job's history has arrived once no more of its runs have come for this long, plus the travel time.
HISTORY_PAUSE = 30
# How much of its history a busy job is compared with, before it is called late.
LONG_HISTORY, MAX_RUNS = 5 * WEEK + DAY, 20_000
FEW_RUNS = 25
RETRY_AFTER = 10
REPORT_DELAYS_KEPT = 9


class Surroundings(NamedTuple):
    watermark: IngestWatermark
    config: MonitorConfig
    calendar: Calendar


@dataclass
class Reported:
    """A miss that was sent to the inbox."""

    occurrence: str
    since: float
    at: float
    target: str = ""
    place: str = ""
    monitor_ids: list[str] = field(default_factory=list)  # those that it was sent for
    is_over: bool = False


@dataclass
class Memory:
    """What one review leaves for the next. It is stored as JSON, so the field names are stored names."""

    known_since: float = 0
    schedule_removed_at: float = 0
    # The number of runs that were read and the start of the latest, and when those last changed.
    run_count: int = 0
    last_start: float = 0
    runs_changed_at: float = 0
    report_delays: list[float] = field(default_factory=list)  # from a run's start until it was reported
    late: Reported | None = None
    slow: dict[str, Reported] = field(default_factory=dict)  # by the run's name
    has_alerted: bool = False


_MEMORY = TypeAdapter(Memory)


class Review:
    """Call `finish` after the checks. Then save `timing`, and put `events` in the inbox."""

    def __init__(
        self,
        job: Job,
        loaded: LoadedRuns,
        lessons: list[Lesson],
        changed_since: datetime | None,
        surroundings: Surroundings,
    ) -> None:
        self.job, self.timing, self.loaded = job, job.timing, loaded
        self.sla: Sla | None = getattr(job, "sla", None)
        self.watermark, self._config, self.calendar = surroundings
        self.source, self.now = job.integration_id, self.watermark.now.timestamp()
        # No earlier review has seen the events that arrived from this time on.
        self.news_since = min(self.watermark.now - RECENT, changed_since or self.watermark.now).timestamp()
        self.owed_from = job.runs_owed_from.timestamp() if job.runs_owed_from else 0
        self.is_watched = job.is_active and not job.is_paused
        self.events: list[SourceEvent] = []
        self.missing_runs: list[ProblemEvent] = []  # those of `events` that say that no run came
        self.withdrawal = ""  # why its alert for lateness must close, although it has not run
        self._check_at = inf
        self.timing.is_past_limit = self.timing.is_late = False

        self.memory = _MEMORY.validate_python(self.timing.memory)
        self.memory.known_since = self.memory.known_since or self.now
        self.history = JobHistory(job, loaded.runs, lessons)
        self.has_new_runs = self._note_new_runs()
        if len(self.history.regular) < FEW_RUNS:
            self.read_more()  # Other kinds of run may have pushed the regular ones out of the latest.

    def finish(self) -> None:
        timing = self.timing
        timing.sla_saved_at = self.sla.saved_at if self.sla else None
        timing.check_at = from_epoch(max(self._check_at, self.now + 1)) if self._check_at < inf else None
        timing.memory = _MEMORY.dump_python(self.memory, exclude_defaults=True)

    # Its history

    @property
    def last_heard(self) -> float:
        """When Tocsin last heard of the job's latest regular run, or else first saw the job."""
        return self.history.latest.heard if self.history.latest else self.memory.known_since

    def read_more(self) -> bool:
        """A busy job's latest runs may not include a weekend. Returns whether there were more to read."""
        runs, has_older = self.history.runs, self.loaded.has_older
        since = (runs[-1].started if runs else self.now) - LONG_HISTORY
        if not has_older or (runs and runs[0].started <= since):
            return False
        self.loaded.has_older = False
        runs = load_since(self.job.pk, from_epoch(since), MAX_RUNS)
        self.history = JobHistory(self.job, runs, self.history.lessons)
        return True

    def _note_new_runs(self) -> bool:
        memory, history = self.memory, self.history
        if (len(history.runs), history.last_start) == (memory.run_count, memory.last_start):
            return False
        first = next((run for run in history.regular if run.started > memory.last_start), None)
        # A run that was over before the previous report is history, and says nothing about delays.
        if first and memory.last_start and (first.ended or first.started) > memory.runs_changed_at - MINUTE:
            delays = [*memory.report_delays, round(max(first.heard - first.started, 0))]
            memory.report_delays = delays[-REPORT_DELAYS_KEPT:]
        memory.run_count, memory.last_start = len(history.runs), history.last_start
        memory.runs_changed_at = max((run.heard for run in history.runs), default=0)
        return True

    # Waiting. When one of these answers no, it also arranges another look.

    def look_at(self, moment: float) -> None:
        self._check_at = min(self._check_at, moment)

    def has_processed(self, moment: float) -> bool:
        """Whether Tocsin has stored the events that reached it up to that moment."""
        if not (is_done := self.watermark.has_processed(self.source, from_epoch(moment))):
            self.look_at(moment + TRAVEL if moment + TRAVEL > self.now else self.now + RETRY_AFTER)
        return is_done

    def has_history(self) -> bool:
        return self.has_processed(self.memory.runs_changed_at + HISTORY_PAUSE)

    def has_arrived(self, until: float, since: float | None = None) -> bool:
        """Whether the source's events up to then are stored. With `since`, it waits after a downtime."""
        start = from_epoch(since) if since else self.watermark.now
        if not (is_complete := self.watermark.is_complete(self.source, start, from_epoch(until))):
            self.look_at(self.now + RETRY_AFTER)
        return is_complete

    # Reporting

    def monitors(self, condition: Condition) -> set[str]:
        return self._config.matcher(self.source).alerting_on(self.job, condition)

    def report_sla_miss(self, miss: Miss, is_certain: bool = False, place: str = "") -> None:
        """Unlike the miss of a learned limit, this is a failure even if no monitor covers the job."""
        event = self._send(Condition.SLA_MISS, miss)
        event.place = place
        if not is_certain:
            event.error += self.watermark.caveat(self.source, from_epoch(miss.since), from_epoch(miss.at))

    def report(self, condition: Condition, miss: Miss, monitor_ids: set[str]) -> Reported:
        """A miss that is reported again reaches only the monitors that have not had it."""
        event, history = self._send(condition, miss), self.history
        # The subset lets `clear` end this failure, and no other failure of the job.
        event.subset, event.place, self.memory.has_alerted = condition.value, history.place, True
        was_down = self.watermark.downtimes_after(self.source, self.last_heard)
        since = from_epoch(self.last_heard) if was_down else self.watermark.now
        event.error += self.watermark.caveat(self.source, since, event.at)
        return Reported(miss.occurrence, miss.since, miss.at, event.target, event.place, sorted(monitor_ids))

    def clear(self, condition: Condition, earlier: Reported) -> None:
        """Recovers a miss that no success will: for example, a late job has started but not finished."""
        place = (earlier.target, earlier.place, condition.value)
        self.events.append(ClearedEvent(self._job_event(), "", from_epoch(earlier.at), *place))

    def _send(self, condition: Condition, miss: Miss) -> ProblemEvent:
        event = ProblemEvent(
            self._job_event(), condition.value, miss.occurrence, from_epoch(miss.at), miss.text
        )
        # Only a run on the same dbt target recovers a failure.
        event.since, event.target = from_epoch(miss.since), self.history.target
        self.events.append(event)
        if miss.is_missing:
            self.missing_runs.append(event)
        return event

    def _job_event(self) -> JobEvent:
        """Dated long ago, so that it does not make a job active again."""
        job = self.job
        return JobEvent(job.source_id, group=job.group, is_active=job.is_active, at=SOME_EARLIER_INTERVAL)
