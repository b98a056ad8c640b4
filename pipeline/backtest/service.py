"""Runs backtests: works out what job monitors would have done with past events. Nothing is written."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from uuid import UUID

from django.utils import timezone
from pydantic import BaseModel, Field, computed_field

from access.gate import visible
from access.ids import new_id
from access.models import AnyUser
from audiences.models import Audience
from common.formatting import format_count
from jobs.conditions import LEARNED_CONDITIONS, Condition
from jobs.models import Integration, Job
from jobs.timing.listing import late_jobs
from monitors.as_code.lookup import matchable_jobs
from monitors.as_code.monitors import MonitorPair
from monitors.config import AudienceConfig, MonitorConfig, build_monitor_config
from monitors.editing import MonitorEdit
from monitors.kinds.job.matching import tags_of
from monitors.models import Monitor
from pipeline.backtest.journal import limit_period, read_journal
from pipeline.backtest.simulation import MatchedFailure, Simulation, match_failures, replay

DEFAULT_DAYS = 30
MAX_JOBS_LISTED = 5
OTHER_AUDIENCES = "audiences outside your domains"


@dataclass
class DayCount:
    date: date
    failures: int
    alerts: int


@dataclass
class JobCount:
    id: UUID
    name: str
    failures: int


@dataclass
class NoisyJob(JobCount):
    alerts: int


@dataclass
class CoverageChange:
    """The failures that an edit gains or loses, with the jobs that have the most of them."""

    failures: int = 0
    jobs: list[JobCount] = field(default_factory=list)


class MonitorBacktest(BaseModel):
    name: str
    failures: int
    alerts: int
    messages: int  # one for each address
    messages_by_audience: dict[str, int]
    unrouted_failures: int | None = Field(
        default=None, description="With `route_to_owners`: the failures that no audience answers for."
    )
    timeline: list[DayCount]
    noisiest: list[NoisyJob]
    # Both are None unless the monitor is an edit of a stored one.
    gained: CoverageChange | None = None
    lost: CoverageChange | None = None
    notes: list[str] = Field(default=[], description="What the replay cannot show.")
    replayed_from: datetime | None = Field(default=None, exclude=True)  # set if `max_events` was reached

    @property
    def totals(self) -> str:
        messages = [
            f"{format_count(n, 'message')} to {name}" for name, n in self.messages_by_audience.items()
        ]
        counts = [format_count(self.failures, "failure"), format_count(self.alerts, "alert")]
        if self.unrouted_failures:
            counts[0] += f" ({self.unrouted_failures:,} that no audience answers for)"
        return ", ".join(counts + (messages or ["no audience"]))

    @computed_field  # type: ignore[prop-decorator]
    @property
    def summary(self) -> str:
        days = len(self.timeline)
        return f"In the last {days} days: {self.totals}" if days > 1 else f"Today: {self.totals}"


class NamespaceBacktest(BaseModel):
    """`lost` and `uncovered_jobs` count what one of the monitors covers now, and none of them would."""

    namespace: str = ""
    monitors: list[MonitorBacktest] = []
    lost: CoverageChange = Field(default_factory=CoverageChange)
    uncovered_jobs: list[str] = []
    warnings: list[dict[str, str]] = Field(default=[], description="Each has `place`, `key` and `message`.")


def backtest_monitor(
    user: AnyUser, edit: MonitorEdit, days: int = DEFAULT_DAYS, max_events: int | None = None
) -> MonitorBacktest:
    """Backtests one validated edit. With `max_events`, it replays only about that many, the latest ones."""
    stored = Monitor.objects.filter(pk=edit.monitor.pk).first()
    pair = MonitorPair(MonitorEdit(stored) if stored else None, edit)
    return backtest(user, [pair], days, max_events).monitors[0]


def backtest(
    user: AnyUser,
    pairs: Sequence[MonitorPair],
    days: int,
    max_events: int | None = None,
    audiences: Sequence[AudienceConfig] = (),
) -> NamespaceBacktest:
    """`audiences` has those that would be added or changed together with the monitors."""
    since = timezone.make_aware(datetime.combine(timezone.localdate() - timedelta(days=days - 1), time.min))
    by_integration = defaultdict(list)
    for pair in pairs:
        if integration := next(edit.monitor.integration for edit in (pair.after, pair.before) if edit):
            by_integration[integration].append(_Versions(pair))
    result = NamespaceBacktest()
    for integration, monitors in by_integration.items():
        config = _build_config(monitors, audiences)
        _backtest_integration(user, integration, monitors, config, since, max_events, result)
    result.uncovered_jobs.sort()
    return result


class _Versions:
    """A monitor before and after an edit. Each version is an enabled copy with an id of its own."""

    def __init__(self, pair: MonitorPair) -> None:
        self.pair = pair
        self.before, self.after = _enabled_copy(pair.before), _enabled_copy(pair.after)
        self.before_id = str(self.before.monitor.pk) if self.before else ""
        self.after_id = str(self.after.monitor.pk) if self.after else ""


def _backtest_integration(
    user: AnyUser,
    integration: Integration,
    monitors: list[_Versions],
    config: MonitorConfig,
    since: datetime,
    max_events: int | None,
    result: NamespaceBacktest,
) -> None:
    matcher = config.matcher(integration.pk)
    jobs = {
        str(job.pk): job
        for job in matchable_jobs(user, integration, "owner", "owner_names")  # for routing
        if any(matcher.candidates(job, tags_of(job)))
    }
    replayed_from = limit_period(integration.pk, since, jobs, max_events) if max_events else None
    since = replayed_from or since
    simulations = {
        own.after_id: Simulation(config.policies[own.after_id], config.policies)
        for own in monitors
        if own.after
    }
    batches = match_failures(read_journal(integration.pk, since, jobs), jobs, config)
    matched = replay(batches, simulations, timezone.now())

    by_monitor = defaultdict(list)
    for failure in matched:
        for monitor_id in failure.monitor_ids:
            by_monitor[monitor_id].append(failure)
    for versions in monitors:
        old, new = versions.before_id, versions.after_id
        if versions.after:
            own = _count(versions.after, simulations[new], by_monitor[new], jobs, timezone.localdate(since))
            own.replayed_from = replayed_from
            own.notes = _notes(versions, integration, jobs, config)
            _count_by_audience(user, own, versions.after, simulations[new])
            if versions.before:
                own.gained = _coverage_change(by_monitor[new], {new}, {old}, jobs)
                own.lost = _coverage_change(by_monitor[old], {old}, {new}, jobs)
            result.monitors.append(own)

    enabled_before = {own.before_id for own in monitors if _is_enabled(own.pair.before)}
    enabled_after = {own.after_id for own in monitors if _is_enabled(own.pair.after)}
    lost = _coverage_change(matched, enabled_before, enabled_after, jobs)
    result.lost.failures += lost.failures
    result.lost.jobs += lost.jobs
    if any(own.pair.change and own.before for own in monitors):
        result.uncovered_jobs += [
            _job_name(job)
            for job in jobs.values()
            if _is_only_in(matcher.covering(job), enabled_before, enabled_after)
        ]


def _enabled_copy(edit: MonitorEdit | None) -> MonitorEdit | None:
    if edit is None:
        return None
    monitor = copy(edit.monitor)
    monitor.pk, monitor.status = new_id(), Monitor.Status.ENABLED
    links = [copy(link) for link in edit.audiences or ()]
    for link in links:
        link.monitor = monitor
    return MonitorEdit(monitor, links)


def _is_enabled(edit: MonitorEdit | None) -> bool:
    return edit is not None and edit.monitor.status == Monitor.Status.ENABLED


def _build_config(monitors: list[_Versions], audiences: Sequence[AudienceConfig]) -> MonitorConfig:
    edits = [edit for own in monitors for edit in (own.before, own.after) if edit]
    links = [link for own in monitors if own.after for link in own.after.audiences or ()]
    return build_monitor_config([edit.monitor for edit in edits], links, audiences)


def _count(
    edit: MonitorEdit,
    simulation: Simulation,
    failures: list[MatchedFailure],
    jobs: Mapping[str, Job],
    first_day: date,
) -> MonitorBacktest:
    zone = timezone.get_current_timezone()
    failures_on = Counter(failure.at.astimezone(zone).date() for failure in failures)
    alerts_on = Counter(at.astimezone(zone).date() for _, at in simulation.openings)
    days = [first_day + timedelta(days=n) for n in range((timezone.localdate() - first_day).days + 1)]
    failures_of = Counter(failure.job_id for failure in failures)
    alerts_of = Counter(job_id for job_id, _ in simulation.openings)
    noisiest = sorted(failures_of, key=lambda pk: (-alerts_of[pk], -failures_of[pk], jobs[pk].name))
    return MonitorBacktest(
        name=edit.monitor.name,
        failures=len(failures),
        alerts=len(simulation.openings),
        messages=simulation.messages.total(),
        messages_by_audience={},
        timeline=[DayCount(day, failures_on[day], alerts_on[day]) for day in days],
        noisiest=[
            NoisyJob(jobs[pk].pk, _job_name(jobs[pk]), failures_of[pk], alerts_of[pk])
            for pk in noisiest[:MAX_JOBS_LISTED]
        ],
    )


def _count_by_audience(
    user: AnyUser, result: MonitorBacktest, edit: MonitorEdit, simulation: Simulation
) -> None:
    policies = [simulation.policy, *simulation.parts.values()]
    routes = {(route.audience_id, route.fingerprint): route for own in policies for route in own.routes}
    hidden = Audience.objects.filter(pk__in={pk for pk, _ in routes}).exclude(pk__in=visible(user, Audience))
    hidden_ids = set(map(str, hidden.values_list("pk", flat=True)))
    messages, digested = {link.audience.name: 0 for link in edit.audiences or ()}, set()
    for route in sorted(routes.values(), key=lambda route: route.audience):
        name = OTHER_AUDIENCES if route.audience_id in hidden_ids else route.audience
        messages[name] = messages.get(name, 0) + simulation.messages[route.fingerprint]
        if route.digest_levels:
            digested.add(name)
    result.messages_by_audience = messages
    if digested:
        result.notes.append(f"Daily digests are not counted. They would go to {', '.join(sorted(digested))}.")
    if simulation.policy.routes_to_owners:
        result.unrouted_failures = simulation.unrouted


def _notes(
    versions: _Versions, integration: Integration, jobs: Mapping[str, Job], config: MonitorConfig
) -> list[str]:
    """The journal has a late job or a slow run only if some monitor alerted on it at the time."""
    assert versions.after
    if LEARNED_CONDITIONS.isdisjoint(versions.after.monitor.conditions):
        return []
    notes = [
        "Late jobs and slow runs count only for the time in which a monitor was already alerting on them."
    ]
    late_ids = map(str, late_jobs(integration.jobs.all()).values_list("pk", flat=True))
    matcher = config.matcher(integration.pk)
    told = {versions.before_id} if _is_enabled(versions.pair.before) else set()
    late = sum(
        _is_only_in(matcher.alerting_on(jobs[pk], Condition.JOB_LATE), {versions.after_id}, told)
        for pk in late_ids
        if pk in jobs
    )
    if late:
        verb = "is" if late == 1 else "are"
        notes.append(
            f"{format_count(late, 'job')} {verb} late now, and will alert once this is saved and enabled."
        )
    return notes


def _coverage_change(
    failures: list[MatchedFailure], matching: set[str], not_matching: set[str], jobs: Mapping[str, Job]
) -> CoverageChange:
    """Counts the failures that one of the monitors in `matching` matched, and none in `not_matching` did."""
    counts = Counter(f.job_id for f in failures if _is_only_in(f.monitor_ids, matching, not_matching))
    listed = [JobCount(jobs[pk].pk, _job_name(jobs[pk]), n) for pk, n in counts.most_common(MAX_JOBS_LISTED)]
    return CoverageChange(counts.total(), listed)


def _is_only_in(monitor_ids: Collection[str], first: set[str], second: set[str]) -> bool:
    return not first.isdisjoint(monitor_ids) and second.isdisjoint(monitor_ids)


def _job_name(job: Job) -> str:
    return f"{job.name} ({job.environment})" if job.environment else job.name
