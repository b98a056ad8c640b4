"""Turns a batch of job changes into failures, verdicts, alerts and notifications.

The number of queries does not depend on the batch's size, except for one insert for each 1,000 failures.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from uuid import UUID

from access.ids import derived_id
from alerts import root_cause
from alerts.engine.grouping import IncomingFailure, OriginEvent, SilentSource, apply, joining_key
from alerts.models import IN_ALERT, Alert, AlertFailure, Failure, PrunedFailure, Verdict
from alerts.retries import RetryWaits
from alerts.routing import OwnerRouter
from alerts.store import FAILURE_DETAILS, AlertStore, find_open_alerts
from common.db.bulk import fetch, fetch_by_id, make
from common.db.constant_queries import compile_exists
from jobs.conditions import LEARNED_CONDITIONS, Condition
from jobs.events import ProblemEvent
from jobs.failures import DetectedFailure, has_timed_out
from jobs.ingest import JobChange
from jobs.recovery import DAY, RunPosition
from lineage.graph.traversal import GraphReader
from monitors.config import MonitorConfig, current_monitor_config
from monitors.kinds.job.matching import MATCHED

FAILURES_PER_INSERT = 1000
# Up to this many open alerts, loading them all is faster than searching for the nearby ones.
FEW_ALERTS = 50

_any_alert_is_linkable = compile_exists(Alert.objects.filter(is_linkable=True, joining_key__isnull=False))


def process_changes(changes: list[JobChange], graph: GraphReader) -> list[Failure]:
    """Returns the new failures, except those from a first collection. Call it under the alerts lock."""
    if not changes:
        return []
    batch = _BatchFailures(changes)
    # After the line above, because on PostgreSQL any query waits for the runs that are being written.
    config = current_monitor_config()
    events = [_to_event(change, new, config) for change, new in zip(changes, batch.new, strict=True)]
    waits = RetryWaits(changes, events)
    _merge_silent_sources(changes, events)
    earlier = _EarlierFailures(changes, batch)
    alerts = [*waits.alerts, *_find_alerts_that_may_change(changes, batch.newly_placed), *earlier.alerts]
    store = load_alerts(events, config, graph, min(event.at for event in events), also=alerts)
    store.failures.update(batch.to_save)
    earlier.annotate(events, store.alerts)
    for failure in batch.newly_placed:
        store.open_alerts.set_place(failure)
    apply_events(store, events, graph, max(event.at for event in events), waits)
    return [failure for new in batch.new for failure in new if failure.id not in batch.retried]


def load_alerts(
    events: Sequence[OriginEvent],
    config: MonitorConfig,
    graph: GraphReader,
    since: datetime,
    also: Iterable[Alert] = (),
) -> AlertStore:
    """Loads the open alerts that the events' failures may join. `since` is the earliest event's time."""
    incoming = [item for event in events for item in event.failures]
    OwnerRouter(config).route(incoming)
    keys = {joining_key(policy, item) for item in incoming for policy in item.policies}
    late = {origin for item in incoming if item.silent_source for origin in item.silent_source.late_origins}
    alerts = find_open_alerts(joining_keys=keys, job_ids=list(map(UUID, late)))
    if may_link := _may_link(matched := root_cause.matched_failures(events), graph):
        alerts += _find_nearby_alerts([item.failure for item in matched], graph)
    # `also` comes last, so that its objects are the ones that the store keeps.
    store = AlertStore(config, [*alerts, *also], since, {item.failure.origin for item in incoming})
    store.failures = {item.failure.id: item.failure for item in incoming}
    store.may_link = may_link
    return store


def apply_events(
    store: AlertStore,
    events: Sequence[OriginEvent],
    graph: GraphReader,
    now: datetime,
    waits: RetryWaits | None = None,
) -> None:
    """Runs the events through the engine, and saves the failures, alerts and notifications."""
    matched = root_cause.matched_failures(events) if store.may_link else []
    if matched and (
        links := root_cause.load_failure_graph(matched, store.alerts.values(), graph, events[0].at)
    ):
        events = root_cause.link_causes(events, store.open_alerts, links)
    unsaved: list[Failure] = []
    for event in events:
        apply(store.open_alerts, event)
        unsaved += [item.failure for item in event.failures]
        if len(unsaved) >= FAILURES_PER_INSERT:
            store.save_failures_early(unsaved)
            unsaved = []
    if waits:
        store.open_alerts.end_retry_waits(waits.is_over)
    store.open_alerts.flush(now)
    store.save(graph)
    root_cause.fetch_upstream_sources(
        [item.failure for item in matched if root_cause.may_have_cause(item)], graph
    )


def _to_event(change: JobChange, failures: list[Failure], config: MonitorConfig) -> OriginEvent:
    """Also matches the failures against the monitors."""
    job, run, incoming = change.job, change.run, []
    for failure in failures:
        verdicts = failure.verdicts = config.matcher(job.integration_id).match(job, failure, change.tags)
        policies = [config.policies[pk] for pk, verdict in verdicts.items() if verdict == MATCHED]
        incoming.append(IncomingFailure(failure, policies, failure.subject in change.already_recovered))
    return OriginEvent(
        job.origin,
        change.arrival.at,
        incoming,
        change.evidence,
        run_is_over=run is None or run.has_ended,
        ended_run_id=str(run.id) if run and change.just_ended else None,
    )


def silent_source(change: JobChange) -> SilentSource | None:
    """Set if the event is a late job of an integration that has gone silent."""
    event = change.arrival.event
    if type(event) is not ProblemEvent or not event.silent_since:
        return None
    key = f"{change.job.integration_id}:{event.silent_since.timestamp():.0f}"
    return SilentSource(key, event.late_job_ids or ())


def _merge_silent_sources(changes: list[JobChange], events: list[OriginEvent]) -> None:
    """Moves a silent integration's late jobs into one event, so that the first page lists them all."""
    merged: dict[str, list[IncomingFailure]] = {}
    for change, event in zip(changes, events, strict=True):
        if change.run is None and (source := silent_source(change)):
            late = [replace(incoming, silent_source=source) for incoming in event.failures]
            event.failures = () if source.key in merged else merged.setdefault(source.key, [])
            merged[source.key] += late


def _may_link(matched: Sequence[IncomingFailure], graph: GraphReader) -> bool:
    """Whether a failure could be a cause or an effect. Most batches end here, after one query."""
    for item in matched:
        item.is_linkable = item.is_linkable or root_cause.may_have_cause(item)
    return bool(matched) and (any(item.is_linkable for item in matched) or _any_alert_is_linkable())


def _find_nearby_alerts(failures: Sequence[Failure], graph: GraphReader) -> list[Alert]:
    """Loads the open alerts that may hold these failures' causes or effects."""
    joinable = Alert.objects.filter(joining_key__isnull=False)
    if len(ids := list(joinable.values_list("pk", flat=True)[: FEW_ALERTS + 1])) <= FEW_ALERTS:
        return fetch(Alert, ids)
    job_ids, table_ids = root_cause.find_nearby_origins(failures, graph)
    return [alert for alert in find_open_alerts(job_ids=job_ids, table_ids=table_ids) if alert.joining_key]


def _find_alerts_that_may_change(changes: list[JobChange], newly_placed: list[Failure]) -> list[Alert]:
    """Loads the alerts in which something may recover, and those that hold an update for a run that ended."""
    recovering = {change.job.id for change in changes if change.evidence and any(change.evidence)}
    recovering.update(failure.job_id for failure in newly_placed if failure.job_id)
    ended = {change.job.id for change in changes if change.just_ended and change.run and change.run.has_steps}
    return find_open_alerts(job_ids=recovering, awaiting_job_ids=ended - recovering)


class _BatchFailures:
    """Separates a batch's new failures from those that are reported again, which may only add details."""

    def __init__(self, changes: list[JobChange]) -> None:
        self.new: list[list[Failure]] = [[] for _ in changes]  # for each change: those to match and group
        self.to_save: dict[UUID, Failure] = {}
        self.retried: dict[UUID, Failure] = {}  # the stored rows of tasks that failed again in a later try
        self.newly_placed: list[Failure] = []  # stored failures for which this batch says where they ran
        self._known: dict[UUID, Failure] = {}
        self._pruned: dict[UUID, PrunedFailure] = {}
        rows = [[_to_failure(change, detected) for detected in change.failures] for change in changes]
        self._load_known([failure for failures in rows for failure in failures])
        for change, failures, new in zip(changes, rows, self.new, strict=True):
            transport = change.arrival.transport
            for detected, failure in zip(change.failures, failures, strict=True):
                if failure.id not in self._pruned and self._accept(failure, detected, transport):
                    new.append(failure)

    def _load_known(self, failures: list[Failure]) -> None:
        """Also gives a new id to each failure whose id belongs to an unrelated old failure."""
        while failures:
            ids = [failure.id for failure in failures]
            self._known |= fetch_by_id(Failure, ids)
            self._pruned |= fetch_by_id(PrunedFailure, ids)
            failures = [failure for failure in failures if self._reuses_old_id(failure)]
            for failure in failures:
                failure.id = derived_id(failure.id, "again")

    def _reuses_old_id(self, failure: Failure) -> bool:
        """A source may use a run id again after retention has deleted the first run with that id."""
        if not failure.run_id:
            return False
        if pruned := self._pruned.get(failure.id):
            return failure.position.started > pruned.pruned_at.timestamp()
        stored = self._known.get(failure.id)
        return bool(stored and failure.position.started > stored.arrived_at.timestamp() + DAY)

    def _accept(self, failure: Failure, detected: DetectedFailure, transport: str) -> bool:
        """Records what must be saved, and returns whether the failure must be matched and grouped."""
        stored = self._known.get(failure.id)
        # A late job or a slow run is reported again when another monitor starts to cover it.
        if stored and (
            failure.condition in LEARNED_CONDITIONS or _failed_in_later_try(stored, failure, detected)
        ):
            self.retried.setdefault(failure.id, stored)
        elif stored and not _needs_matching_again(stored, failure, transport):
            self._add_details(stored, failure)
            return False
        self._known[failure.id] = self.to_save[failure.id] = failure
        if transport == "history":
            failure.verdict = Verdict.HISTORY.value
        return transport != "history"

    def _add_details(self, stored: Failure, repeat: Failure) -> None:
        if _has_place(repeat.position) and not _has_place(stored.position):
            stored.source_moment = stored.position.placed_like(repeat.position)
            self.to_save[stored.id] = stored
            self.newly_placed.append(stored)
        for name in FAILURE_DETAILS:
            if (value := getattr(repeat, name)) and value != getattr(stored, name):
                setattr(stored, name, value)
                self.to_save[stored.id] = stored


class _EarlierFailures:
    """The alerts of the earlier failures in the same runs. Makes no query if there can be none."""

    def __init__(self, changes: list[JobChange], batch: _BatchFailures) -> None:
        self.retried = batch.retried
        # By the id of a run's failure: the ids of its tasks' failures. A timeout is a failure of its own.
        self.task_ids = {
            failure.id: _task_failure_ids(failure)
            for change, new in zip(changes, batch.new, strict=True)
            for failure in new
            if failure.failed_tasks and change.run and not has_timed_out(change.run)
        }
        task_ids = {pk for ids in self.task_ids.values() for pk in ids}
        earlier_ids = task_ids and task_ids.difference(failure.id for new in batch.new for failure in new)
        self.alert_ids: dict[UUID, set[UUID]] = defaultdict(set)  # by failure id
        for link in fetch(AlertFailure, earlier_ids | self.retried.keys(), "failure_id {among}"):
            self.alert_ids[link.failure_id].add(link.alert_id)
        self.tasks = fetch_by_id(Failure, self.alert_ids.keys() & task_ids)
        self.alerts = fetch(Alert, {pk for task_id in self.tasks for pk in self.alert_ids[task_id]})

    def annotate(self, events: list[OriginEvent], alerts: Mapping[UUID, Alert]) -> None:
        if not (self.retried or self.tasks):
            return
        for incoming in (item for event in events for item in event.failures):
            failure_id = incoming.failure.id
            if stored := self.retried.get(failure_id):
                incoming.linked_alert_ids = self.alert_ids[failure_id]
                incoming.earlier_verdicts = stored.verdicts
                if stored.condition in LEARNED_CONDITIONS:
                    told = {pk: verdict for pk, verdict in stored.verdicts.items() if verdict in IN_ALERT}
                    incoming.policies = [
                        policy for policy in incoming.policies if policy.monitor_id not in told
                    ]
                    incoming.failure.verdicts.update(told)
            elif failure_id in self.task_ids:
                first, *others = (self._closed_by_hand(pk, alerts) for pk in self.task_ids[failure_id])
                incoming.closed_in = {
                    pk: alert for pk, alert in first.items() if all(pk in other for other in others)
                }

    def _closed_by_hand(self, task_id: UUID, alerts: Mapping[UUID, Alert]) -> dict[str, Alert]:
        """Returns, by monitor id, the alert that a person closed knowing of this task's failure."""
        if not (task := self.tasks.get(task_id)):
            return {}
        return {
            monitor_id: alerts[alert_id]
            for alert_id in self.alert_ids[task_id] & alerts.keys()
            for monitor_id, monitor in alerts[alert_id].state.monitors.items()
            if task.verdict_of(monitor_id) in IN_ALERT
            and monitor.closed_by_hand
            and str(task_id) not in monitor.closed_unnotified
        }


def _to_failure(change: JobChange, detected: DetectedFailure) -> Failure:
    job, run_id = change.job, change.run_id
    # Posted checks have only a guess at their run's id, and that guess can change.
    run = run_id if change.run else f"{job.id}/{change.occurrence}"
    identity = (run, detected.subject, detected.condition + detected.execution)
    failure = make(
        Failure,
        id=derived_id(*identity, detected.reruns) if detected.reruns else derived_id(*identity),
        try_number=detected.try_number if detected.is_last_try else 0,
        job_id=job.id,
        run_id=run_id,
        run_source_id=change.occurrence,
        subject=detected.subject,
        subject_name=detected.name,
        condition=detected.condition,
        table=detected.table,
        reads=detected.reads,
        failed_tasks=detected.failed_tasks,
        error=detected.error,
        url=detected.url or job.url,
        occurred_at=detected.at,
        arrived_at=change.arrival.at,
        source_moment=detected.position,
        last_success=detected.last_success,
    )
    Failure.job.field.set_cached_value(failure, job)
    failure.origin = job.origin
    if detected.task_owners:
        failure.task_owners = detected.task_owners
    return failure


def _task_failure_ids(failure: Failure) -> Collection[UUID]:
    return [derived_id(failure.run_id, task, Condition.TASK_FAILURE.value) for task in failure.failed_tasks]


def _has_place(position: RunPosition) -> bool:
    return bool(position.run_place or position.step_place)


def _failed_in_later_try(stored: Failure, failure: Failure, detected: DetectedFailure) -> bool:
    """Whether a task that had used up its retries was run again, and failed. People may think it is fixed."""
    if not (detected.try_number and stored.try_number and failure.position.ended > stored.position.ended):
        return False
    if detected.try_started_at:
        return detected.try_started_at.timestamp() > stored.position.ended
    return detected.try_number > stored.try_number


def _needs_matching_again(stored: Failure, failure: Failure, transport: str) -> bool:
    if stored.verdict == Verdict.HISTORY:
        return transport == "push"
    # A monitor that picks or excludes single tasks could not match a run before its tasks were known.
    was_skipped = stored.verdict in (Verdict.NOT_COVERED, Verdict.EXCLUDED)
    return was_skipped and not set(failure.failed_tasks) <= set(stored.failed_tasks)
