"""Replays the journal through the same matching and the same alert engine that the drain uses."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import count
from typing import NamedTuple
from uuid import UUID

from alerts.engine.grouping import IncomingFailure, OriginEvent, apply
from alerts.engine.open_alerts import OpenAlerts
from alerts.models import Alert
from alerts.root_cause import NODE_BUDGET, FailureGraph, groups_by_cause, link_causes, may_have_cause
from alerts.routing import OwnerRouter
from common.chunks import in_chunks
from jobs.conditions import Condition
from jobs.models import Job, Run
from jobs.parents import last_heard_of_ended
from jobs.statuses import SUCCEEDED
from lineage.graph.traversal import GraphReader
from monitors.config import AlertPolicy, MonitorConfig, Policies
from monitors.kinds.job.matching import MATCHED

# The live timer fires just after a notification is due, never exactly at that time.
TIMER_LAG = timedelta(milliseconds=1)
BATCHES_ROUTED_TOGETHER, FAILURES_ROUTED_TOGETHER = 500, 2000
_JOB_FAILURE = Condition.JOB_FAILURE.value


class MatchedFailure(NamedTuple):
    job_id: str
    at: datetime
    monitor_ids: list[str]


class Simulation:
    """What one monitor would have done if it had been the only one, and nobody had responded."""

    def __init__(self, policy: AlertPolicy, policies: Policies) -> None:
        """`policies` also has the monitor's parts, if it routes to owners."""
        self.policy = policy
        self.parts: dict[str, AlertPolicy] = {}  # those that got a failure, by id
        self.unrouted = 0  # the failures that no owner's audience got
        self.openings: list[tuple[str, datetime]] = []  # the job and the time of each alert
        self.messages: Counter[str] = Counter()  # by the address's fingerprint
        self._open_alerts = OpenAlerts(policies)
        self._timers: list[tuple[datetime, int, Alert]] = []  # a heap; the number breaks ties
        self._timer_of: dict[int, datetime] = {}  # each alert's latest timer, by `id()`
        self._numbers = count()

    def apply_batch(self, batch: list[OriginEvent], graph: FailureGraph | None) -> None:
        events: Sequence[OriginEvent] = [self._own_part(event) for event in batch]
        self.run_timers(events[0].at)
        if graph:
            events = link_causes(events, self._open_alerts, graph)
        for event in events:
            apply(self._open_alerts, event)
            for incoming in event.failures:
                if self.policy.routes_to_owners:
                    self.parts |= {part.id: part for part in incoming.policies}
                    self.unrouted += any(part is self.policy for part in incoming.policies)
                if incoming.failure.verdicts.pop(self.policy.id) == "opened":
                    self.openings.append((event.origin, event.at))
        self._flush(max(event.at for event in events))

    def run_timers(self, until: datetime) -> None:
        """Sends the reminders, escalations and held updates that are due by then."""
        while self._timers and self._timers[0][0] <= until:
            due_at, _, alert = heapq.heappop(self._timers)
            if self._timer_of.get(id(alert)) == due_at:
                del self._timer_of[id(alert)]
                if alert.due_at:
                    self._open_alerts.mark_changed(alert)
                    self._flush(due_at + TIMER_LAG)

    def _own_part(self, event: OriginEvent) -> OriginEvent:
        """Returns the event as it would be if no other monitor had matched its failures."""
        if all(item.policies == [self.policy] for item in event.failures):
            return event
        own = [
            replace(item, policies=parts)
            for item in event.failures
            if (parts := [policy for policy in item.policies if policy.monitor is self.policy])
        ]
        return OriginEvent(event.origin, event.at, own, event.evidence, event.run_is_over, event.ended_run_id)

    def _flush(self, now: datetime) -> None:
        """Counts and discards what the drain would save."""
        result = self._open_alerts
        result.flush(now)
        for notification in result.notifications:
            self.messages[notification.fingerprint] += 1
        for key, alert in result.changed.items():
            if alert.due_at and self._timer_of.get(key) != alert.due_at:
                self._timer_of[key] = alert.due_at
                heapq.heappush(self._timers, (alert.due_at, next(self._numbers), alert))
        for collected in (result.notifications, result.changed, result.links, result.timeline_notes):
            collected.clear()


def replay(
    batches: Iterable[list[OriginEvent]], simulations: Mapping[str, Simulation], now: datetime
) -> list[MatchedFailure]:
    """Runs the simulations, which are keyed by monitor id. Returns the failures that any monitor matched."""
    batches = list(batches)
    items = [item for batch in batches for event in batch for item in event.failures if item.policies]
    graph = _load_graph(items)
    _end_retry_waits([item for item in items if item.awaited_task])

    matched: list[MatchedFailure] = []
    # A job's events go only to the monitors that have matched a failure of it.
    monitors_of_job: dict[str, set[str]] = defaultdict(set)
    for batch in batches:
        by_monitor = defaultdict(list)
        for event in batch:
            for item in event.failures:
                if monitor_ids := list({policy.monitor_id: None for policy in item.policies}):
                    matched.append(MatchedFailure(event.origin, event.at, monitor_ids))
                    monitors_of_job[event.origin].update(monitor_ids)
            for monitor_id in monitors_of_job[event.origin]:
                by_monitor[monitor_id].append(event)
        for pk in by_monitor.keys() & simulations.keys():
            simulations[pk].apply_batch(by_monitor[pk], graph)
    for simulation in simulations.values():
        simulation.run_timers(now)
    return matched


def match_failures(
    batches: Iterable[list[OriginEvent]], jobs: Mapping[str, Job], config: MonitorConfig
) -> Iterator[list[OriginEvent]]:
    """Yields the batches again, with `policies` set on each failure."""
    # A run that no live monitor matched is in the journal again once more of its failed tasks are known.
    # It must not count twice for a monitor that matches it both times.
    matched_runs: dict[UUID | None, list[str]] = defaultdict(list)
    router = OwnerRouter(config, jobs)
    # Routing reads the database, so it takes many batches at a time.
    for chunk in in_chunks(batches, BATCHES_ROUTED_TOGETHER):
        items = [item for batch in chunk for event in batch for item in event.failures]
        for item in items:
            failure, job = item.failure, jobs[item.failure.origin]
            verdicts = config.matcher(job.integration_id).match(job, failure)
            earlier = matched_runs[failure.run_id] if failure.condition == _JOB_FAILURE else []
            monitor_ids = [pk for pk, verdict in verdicts.items() if verdict == MATCHED and pk not in earlier]
            earlier += monitor_ids
            item.policies = [config.policies[pk] for pk in monitor_ids]
        for some in in_chunks(items, FAILURES_ROUTED_TOGETHER):
            router.route(some)
        yield from chunk


def _end_retry_waits(waiting: list[IncomingFailure]) -> None:
    """The journal does not have the parents' events, so their stored runs say when each wait ended."""
    if not waiting:
        return
    ends = last_heard_of_ended({item.awaited_task for item in waiting})
    for run_ids in in_chunks({pk for item in waiting if (pk := item.failure.run_id)}):
        green = Run.objects.filter(pk__in=run_ids, status__in=SUCCEEDED)
        ends |= {str(pk): at for pk, at in green.values_list("pk", "heard_at") if at}
    for item in waiting:
        if at := ends.get(str(item.failure.run_id)) or ends.get(item.awaited_task):
            item.retry_ends_at = (at + TIMER_LAG).timestamp()


def _load_graph(items: list[IncomingFailure]) -> FailureGraph | None:
    """One graph serves the whole period, so its walks get more nodes than those of one live batch."""
    failures = [item.failure for item in items]
    if len({failure.job_id for failure in failures}) < 2:
        return None
    integrations = Job.objects.filter(pk=failures[0].origin).values("integration")
    children = Run.objects.exclude(parent="").filter(job__integration__in=integrations)
    if not (any(map(may_have_cause, items)) or children.exists()):
        return None
    graph = FailureGraph(
        GraphReader(),
        new=failures,
        recent=failures,
        node_budget=5 * NODE_BUDGET,
        only_symptoms=not any(map(groups_by_cause, items)),
    )
    # A child names its parent run by the source's id, which the journal does not keep.
    parent_runs = Run.objects.filter(job__in={parent.job_id for parent in graph.parents.values()})
    source_ids: dict[UUID | None, str] = dict(parent_runs.values_list("pk", "source_id"))
    for failure in failures:
        failure.run_source_id = source_ids.get(failure.run_id, "")
    return graph
