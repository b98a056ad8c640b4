"""Holds open alerts in memory, takes failures out of them, and keeps their statuses up to date."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import datetime
from typing import NamedTuple

from alerts.engine.notifications import HOUR, Notification, PendingChanges, Planner, SilencedUntil
from alerts.engine.root_cause import CauseIndex, Entry
from alerts.engine.state import ActiveFailure, MonitorState, Reason
from alerts.models import OPEN_STATUSES, Alert, Failure, combined_status
from jobs.recovery import RunPosition, recovers, task_was_removed
from monitors.config import Policies, audience_of, monitor_of

# An update waits for its run to end, so that the run causes one notification. A run that hangs must not
# hide the update, so it waits no longer than this.
MAX_HOLD = 10 * 60
# A task cannot succeed until the run that it started has ended, which may be long after one node recovers.
MAX_WAIT_FOR_PARENT = 2 * HOUR
# The longest that a failure waits for the next try of the task that started its run.
MAX_WAIT_FOR_RETRY = 30 * 60
# A flush reads every pending failure of an alert. An alert with more than this is flushed once a batch.
MANY_PENDING = 50
MAX_RECOVERY_NOTES = 3

TASK_REMOVED = "A failed task or node is no longer part of its job."
AWAITS_RETRY = "The task that started the run has a try left, so Tocsin waits up to 30 minutes to page."
PARTLY_RESOLVED = "Someone resolved the incident in PagerDuty, but some failures had not been sent there yet."


class FailureLink(NamedTuple):
    """A failure that was added to an alert."""

    alert: Alert
    failure: Failure
    is_counted: bool


class TimelineNote(NamedTuple):
    """A line that Tocsin itself adds to an alert's timeline."""

    alert: Alert
    at: datetime
    kind: str
    sentence: str


# An alert, one of its monitors, and the keys under which that monitor holds one subject's failures.
_SubjectEntry = tuple[Alert, MonitorState, set[str]]


class OpenAlerts:
    """Methods record what happened. `flush` then sets the statuses and plans the notifications.

    The dicts are keyed by `id()` of an alert or monitor, which is much faster than hashing a model.
    """

    def __init__(
        self,
        policies: Policies,
        alerts: Iterable[Alert] = (),
        silenced_until: SilencedUntil = lambda policy, origin, now: None,
        sending_at: float = 0,
    ) -> None:
        """`sending_at` is when the notifications will be sent, if that is later than the events arrived."""
        self.policies, self.silenced_until, self.sending_at = policies, silenced_until, sending_at
        # Results, for the caller to store.
        self.changed: dict[int, Alert] = {}
        self.links: list[FailureLink] = []
        self.notifications: list[Notification] = []
        self.timeline_notes: list[TimelineNote] = []
        self.monitors_to_recheck: set[str] = set()  # scheduled monitors that should run now
        # Indexes.
        self.by_joining_key: dict[str, Alert] = {}
        self._by_origin: dict[str, dict[int, Alert]] = defaultdict(dict)
        self._by_subject: dict[tuple[str, str], dict[int, _SubjectEntry]] = defaultdict(dict)
        self._by_awaited_run: dict[str, dict[int, Alert]] = defaultdict(dict)
        self._subjects: dict[str, set[str]] = defaultdict(set)  # by origin: those that have failed
        self._awaiting_retry: dict[int, Alert] = {}
        self._cause_index: CauseIndex | None = None  # built when it is first needed
        self._check_keys: dict[tuple[str, str], set[str]] = {}  # by run and task
        # Work for the next flush.
        self._unflushed: dict[int, tuple[Alert, PendingChanges]] = {}
        self._maybe_lost_cause: dict[int, tuple[Alert, float]] = {}  # with how long a parent may wait
        self._recovering_origins: set[str] = set()  # a task has recovered in a run that is still going
        self._with_recovered_table: set[int] = set()
        self._with_many_pending: set[int] = set()
        for alert in alerts:
            if alert.is_open:
                self._index_alert(alert)
        if any(map(_is_linked, self._entries())):
            self._cause_index = CauseIndex(self._entries())

    # Looking up

    def keys_of(self, monitor: MonitorState, origin: str, subject: str) -> Collection[str]:
        """Returns the keys of the monitor's active failures of a subject. Empty if it is not failing."""
        entries = self._by_subject.get((origin, subject))
        if not entries or id(monitor) not in entries:
            return ()
        _, _, keys = entries[id(monitor)]
        return keys

    @property
    def has_checks(self) -> bool:
        return bool(self._check_keys)

    def checks_of(self, monitor: MonitorState, run_id: str, task: str) -> list[ActiveFailure]:
        """Returns the monitor's active checks whose latest failure is in this run and task."""
        checks = map(monitor.failures.get, self._check_keys.get((run_id, task), ()))
        return [check for check in checks if check and check.run_id == run_id]

    def alerts_of(self, origin: str) -> list[Alert]:
        return list(self._by_origin.get(origin, {}).values())

    def failures_of(self, origin: str) -> Iterator[Entry]:
        for subject in sorted(self._subjects.get(origin, ())):
            yield from self.failures_of_subject(origin, subject)

    def failures_of_subject(self, origin: str, subject: str) -> Iterator[Entry]:
        for alert, monitor, keys in self._by_subject.get((origin, subject), {}).values():
            for key in sorted(keys):
                yield Entry(alert, monitor, key, monitor.failures[key])

    def is_newly_explained(self, effect: Entry) -> bool:
        """Whether the next flush names the effect's cause to those who were paged without it."""
        unflushed = self._unflushed.get(id(effect.alert))
        return bool(unflushed and any(effect.failure is own for own in unflushed[1].explained))

    @property
    def has_causes(self) -> bool:
        """False if no failure has been linked to another, which saves the work of looking."""
        return self._cause_index is not None

    @property
    def cause_index(self) -> CauseIndex:
        if self._cause_index is None:
            self._cause_index = CauseIndex(self._entries())
        return self._cause_index

    # Adding failures. `alerts.engine.grouping` has the rules.

    def add_origin(self, alert: Alert, origin: str) -> None:
        alert.state.origins.add(origin)
        self._by_origin[origin][id(alert)] = alert

    def put_failure(self, alert: Alert, monitor: MonitorState, key: str, failure: ActiveFailure) -> None:
        if self._cause_index:
            if key in monitor.failures:
                self._cause_index.remove(monitor.failures[key])
            self._cause_index.add(Entry(alert, monitor, key, failure))
        monitor.failures[key] = failure
        self._subjects[failure.origin].add(failure.subject)
        entries = self._by_subject[failure.origin, failure.subject]
        _, _, keys = entries.setdefault(id(monitor), (alert, monitor, set()))
        keys.add(key)
        if failure.checked_task is not None:
            self._check_keys.setdefault((failure.run_id, failure.checked_task), set()).add(key)

    def await_run(self, alert: Alert, run_id: str) -> None:
        self._by_awaited_run[run_id][id(alert)] = alert

    def await_retry(self, alert: Alert, monitor: MonitorState, key: str, until: float, now: datetime) -> None:
        if not any(own.awaiting_retry for own in alert.state.monitors.values()):
            self.timeline_notes.append(TimelineNote(alert, now, "automatic", AWAITS_RETRY))
        monitor.awaiting_retry[key] = until
        self._awaiting_retry[id(alert)] = alert

    def link(self, first: Alert, second: Alert) -> None:
        if self.cause_index.link(first, second):
            self.changed[id(first)], self.changed[id(second)] = first, second

    def release(self, cause: Entry) -> None:
        """Stops holding a failure's notification, because one of its effects is known."""
        alert, monitor, key, _ = cause
        if key in monitor.awaiting_retry:
            monitor.notify_now([key], Reason.NEW_FAILURE)
        elif monitor.pending.get(key) and not monitor.has_lost_cause(key):
            monitor.pending[key] = 0
        else:
            return
        self.mark_changed(alert)

    def stop_joining(self, alert: Alert) -> None:
        """Makes the next failure with this alert's joining key open a new alert."""
        self.by_joining_key.pop(alert.joining_key or "", None)
        alert.joining_key = None
        self.changed[id(alert)] = alert

    # What sources report later

    def apply_success(self, origin: str, subject: str, success: RunPosition, run_is_over: bool) -> None:
        """Takes out the subject's failures that the success recovers."""
        parent_wait = MAX_HOLD if run_is_over else MAX_WAIT_FOR_PARENT
        for alert, monitor, keys in list(self._by_subject.get((origin, subject), {}).values()):
            for key in [key for key in keys if recovers(success, monitor.failures[key].position)]:
                failure = monitor.failures[key]
                self._take_out(alert, monitor, key, parent_wait)
                if failure.paged and subject and not run_is_over:
                    self._pass_pages_to_run(failure, monitor)
                if failure.caused_by_child_run and not run_is_over:
                    self._recovering_origins.add(origin)
                if failure.checked_task is not None:
                    self._notify_of_failures_after_pass(alert, failure, success)

    def _pass_pages_to_run(self, task: ActiveFailure, monitor: MonitorState) -> None:
        """A task's page also stood for its run, which goes on explaining its effects until it succeeds."""
        for key in self.keys_of(monitor, task.origin, ""):
            if task.subject in (run := monitor.failures[key]).failed_tasks:
                run.paged = task.paged | run.paged

    def _notify_of_failures_after_pass(self, alert: Alert, check: ActiveFailure, passed: RunPosition) -> None:
        """A task or run that failed after its checks had passed again has another cause, and needs a page."""
        monitors, task = alert.state.monitors.values(), check.checked_task or ""
        for monitor in monitors:
            for subject in {"", task}:
                for key in self.keys_of(monitor, check.origin, subject):
                    failure = monitor.failures[key]
                    if (
                        failure.caused_by_check
                        and failure.position.ended >= passed.ended
                        and task in failure.tasks
                        and not any(self.checks_of(other, failure.run_id, task) for other in monitors)
                    ):
                        failure.caused_by_check = False
                        monitor.notify_now([key], Reason.NEW_FAILURE)

    def set_place(self, failure: Failure) -> None:
        """Records where a known failure ran, so that a success in another place cannot recover it."""
        for alert, monitor, keys in self._by_subject.get((failure.origin, failure.subject), {}).values():
            for key in keys:
                active = monitor.failures[key]
                if active.failure_id == str(failure.pk):
                    active.position = active.position.placed_like(failure.position)
                    self.mark_changed(alert)

    def set_tasks(self, origin: str, tasks: Collection[str], as_of: RunPosition, run_succeeded: bool) -> None:
        """Removes the failures of tasks that the job no longer has.

        That counts as a recovery only if the list of tasks came from a successful run.
        """
        status = "recovered" if run_succeeded else "no_action_needed"
        for alert in self._by_origin.get(origin, {}).values():
            for monitor in alert.state.monitors.values():
                keys = [
                    key
                    for key, old in monitor.failures.items()
                    if old.origin == origin
                    and task_was_removed(old.subject, bool(old.run_id), old.position, tasks, as_of)
                ]
                self._remove(alert, monitor, keys, TASK_REMOVED, status)

    def end_run(self, run_id: str) -> None:
        """Releases the updates that were held until this run ended."""
        for alert in self._by_awaited_run.pop(run_id, {}).values():
            for monitor in alert.state.monitors.values():
                for key in monitor.pending:
                    if monitor.failures[key].run_id == run_id and not monitor.has_lost_cause(key):
                        monitor.pending[key] = 0
                        self.mark_changed(alert)

    def end_retry_waits(self, is_over: Callable[[ActiveFailure], bool]) -> None:
        """Notifies of the failures that no retry is going to recover. Call it after a batch's last event."""
        for alert in self._awaiting_retry.values():
            for monitor in alert.state.monitors.values():
                if keys := [key for key in monitor.awaiting_retry if is_over(monitor.failures[key])]:
                    monitor.notify_now(keys, Reason.NEW_FAILURE)
                    self.mark_changed(alert)

    # What scheduled monitors find

    def recover(self, alert: Alert, monitor_id: str, origin: str, subject: str, note: str = "") -> None:
        """Takes out one monitor's failure of a subject, as recovered. `note` goes into the closing."""
        monitor = alert.state.monitors[monitor_id]
        for key in list(self.keys_of(monitor, origin, subject)):
            self._take_out(alert, monitor, key)
        if (policy := self.policies.get(monitor_id)) and policy.is_scheduled:
            self._with_recovered_table.add(id(alert))
        if note and len(monitor.recovery_notes) < MAX_RECOVERY_NOTES:
            monitor.recovery_notes.append(note)

    def remove_subject(self, alert: Alert, monitor_id: str, origin: str, subject: str, reason: str) -> None:
        """Removes one monitor's failure of a subject, which has not recovered."""
        monitor = alert.state.monitors[monitor_id]
        self._remove(alert, monitor, list(self.keys_of(monitor, origin, subject)), reason, "no_action_needed")

    def end_recheck(self, alert: Alert, monitor_id: str, origin: str, subject: str) -> None:
        """Releases the held notification of a subject that was checked again and still fails."""
        monitor = alert.state.monitors[monitor_id]
        for key in filter(monitor.has_lost_cause, self.keys_of(monitor, origin, subject)):
            monitor.pending[key] = 0
            self.mark_changed(alert)

    # What people do

    def remove_failures(self, alert: Alert, monitor_id: str, origin: str | None, reason: str) -> None:
        """Removes failures that have not recovered: those of one origin, or with None all of the monitor's.

        `reason` is a sentence for the timeline and the closing notification.
        """
        monitor = alert.state.monitors[monitor_id]
        keys = list(monitor.failures) if origin is None else _keys_of_origin(monitor, origin)
        self._remove(alert, monitor, keys, reason, "no_action_needed")

    def set_status(
        self, alert: Alert, monitor_ids: Iterable[str], status: str, actor: str, now: float, *, by_pager: bool
    ) -> None:
        """`by_pager` means that the person acted in PagerDuty or Slack, and has seen only the messages."""
        for monitor_id in monitor_ids:
            monitor = alert.state.monitors[monitor_id]
            monitor.status_by, monitor.snoozed_until = actor, 0
            if status not in OPEN_STATUSES:
                self._close_by_hand(alert, monitor, status, by_pager)
                continue
            monitor.status = status
            if status == "open":
                # The wait for an escalation starts again.
                monitor.paged_at = monitor.unanswered_since = monitor.paged_at and now
            elif not by_pager:
                # The person has seen the silenced failures, so the end of the silence need not list them.
                for key in list(monitor.pending):
                    if monitor.failures[key].origin in monitor.silenced_origins:
                        monitor.cancel_pending(key)
        self.mark_changed(alert).actor = actor

    def _close_by_hand(self, alert: Alert, monitor: MonitorState, status: str, by_pager: bool) -> None:
        unnotified = {*monitor.pending, *monitor.deferred} if monitor.paged_at else set()
        unnotified.update(monitor.awaiting_retry)
        if by_pager and unnotified:
            # The person does not know of these failures, so they stay open and page now.
            notified = [key for key in monitor.failures if key not in unnotified]
            self._remove(alert, monitor, notified, PARTLY_RESOLVED, "open")
            monitor.notify_now(sorted(unnotified), Reason.DEFERRAL_ENDED)
            return
        monitor.status, monitor.closed_by_hand = status, True
        monitor.closed_unnotified = {monitor.failures[key].failure_id for key in unnotified}
        for key in list(monitor.failures):
            self._take_out(alert, monitor, key)

    # Flushing

    def mark_changed(self, alert: Alert, after_others: bool = False) -> PendingChanges:
        """Makes the next `flush` look at this alert. An effect's alert must come after its cause's."""
        if after_others and id(alert) in self._unflushed:
            self._unflushed[id(alert)] = self._unflushed.pop(id(alert))
        if id(alert) not in self._unflushed:
            self._unflushed[id(alert)] = (alert, PendingChanges())
        return self._unflushed[id(alert)][1]

    def flush(self, now: datetime, more_to_come: bool = False) -> None:
        """Sets the status of each marked alert and plans its notifications.

        Pass `more_to_come` between the events of a batch. The last flush of a batch must not pass it.
        """
        # This waits for the end of the batch, because an effect may recover just after its cause.
        if self._maybe_lost_cause and not more_to_come:
            self._review_effects(now.timestamp())
        named: set[tuple[str, str]] = set()
        for key, (alert, changes) in list(self._unflushed.items()):
            if more_to_come and key in self._with_many_pending and _has_many_pending(alert):
                continue
            del self._unflushed[key]
            self._flush_alert(alert, changes, now, named)
            self.changed[key] = alert
            if alert.due_at and _has_many_pending(alert):
                self._with_many_pending.add(key)

    def _review_effects(self, now: float) -> None:
        """Looks again at the alerts that have lost a failure, and at those linked to them."""
        while self._maybe_lost_cause:
            _, (alert, parent_wait) = self._maybe_lost_cause.popitem()
            for effect in self.cause_index.clear_ended_causes(alert):
                self._notify_of_remaining_effect(
                    effect, now, parent_wait, id(alert) in self._with_recovered_table
                )
            for linked in self.cause_index.linked_alerts(alert):
                if self.policies.routes_to_owners:
                    self._release_other_teams_parents(linked)
                for monitor in linked.state.monitors.values():
                    self._review_quiet_failures(linked, monitor, now)
        self._recovering_origins.clear()
        self._with_recovered_table.clear()

    def _release_other_teams_parents(self, alert: Alert) -> None:
        """One task may run the dbt nodes of several teams. A team whose own nodes have recovered is done."""
        for part_id, part in alert.state.monitors.items():
            for key, failure in list(part.failures.items()):
                if not (failure.caused_by_child_run and failure.quiet_for) or failure.paged:
                    continue
                children = (
                    own for name in failure.causes for own in self.cause_index.causes_named(name, alert)
                )
                teams = {audience_of(child.monitor_id) for child in children}
                if audience_of(part_id) not in teams and any(
                    monitor_of(other_id) == monitor_of(part_id) and audience_of(other_id) in teams
                    for other_id, other in alert.state.monitors.items()
                    if key in other.failures
                ):
                    self._take_out(alert, part, key)

    def _notify_of_remaining_effect(
        self, effect: Entry, now: float, parent_wait: float, was_table: bool
    ) -> None:
        """A failure that outlasts its cause needs a notification of its own."""
        alert, monitor, key, failure = effect
        self.mark_changed(alert)
        is_held_parent = failure.caused_by_child_run and monitor.has_lost_cause(key)
        if (key in monitor.pending and not is_held_parent) or key in monitor.awaiting_retry:
            return
        monitor.notify_now([key], Reason.CAUSE_RECOVERED)
        policy = self.policies.get(effect.monitor_id)
        if failure.caused_by_child_run:
            # A parent run ends after its child, so the parent's success may still be on its way.
            monitor.pending[key] = now + parent_wait
        elif policy and policy.is_scheduled:
            # The job that recovered has probably just reloaded the table, so measure it again first.
            monitor.pending[key] = now + MAX_HOLD
            self.monitors_to_recheck.add(policy.monitor_id)
        elif was_table:
            # Whoever repaired the table is probably running the job again, which may be why it was measured.
            monitor.pending[key] = now + MAX_HOLD

    def _review_quiet_failures(self, alert: Alert, monitor: MonitorState, now: float) -> None:
        for key, failure in monitor.failures.items():
            if (
                monitor.has_lost_cause(key)
                and not failure.subject
                and failure.origin in self._recovering_origins
            ):
                # The run that repeats it has got past the task, and may have many more to do.
                monitor.pending[key] = now + MAX_WAIT_FOR_PARENT
                self.mark_changed(alert)
            elif failure.quiet_for and key not in monitor.pending and not failure.caused_by_check:
                # The page that stood for it may have been about the failure that has gone.
                if times := self._times_of_children_without_cause(failure, alert):
                    # One message says that the child and its task have outlasted their cause.
                    monitor.notify_now([key], Reason.CAUSE_RECOVERED)
                    monitor.pending[key] = min(times)
                else:
                    monitor.notify_now([key], Reason.DEFERRAL_ENDED)
                self.mark_changed(alert)

    def _times_of_children_without_cause(self, parent: ActiveFailure, alert: Alert) -> list[float]:
        """When the alert will say that the failures of a run that the task started have lost their cause."""
        return [
            child.monitor.pending[child.key]
            for name in (parent.causes if parent.caused_by_child_run else ())
            for child in self.cause_index.causes_named(name, alert)
            if child.alert is alert and child.monitor.has_lost_cause(child.key)
        ]

    def _flush_alert(
        self, alert: Alert, changes: PendingChanges, now: datetime, named: set[tuple[str, str]]
    ) -> None:
        """`named` gathers the addresses and failure ids that this flush's messages name."""
        monitors, old_status, timestamp = alert.state.monitors.values(), alert.status, now.timestamp()
        for monitor in monitors:
            if not monitor.failures and monitor.status in OPEN_STATUSES:
                monitor.status = "recovered"
            if monitor.status not in OPEN_STATUSES:
                monitor.closed_at = monitor.closed_at or timestamp
        planner = Planner(
            alert, changes, self.silenced_until, timestamp, self.sending_at, self._cause_index, named
        )
        notifications = planner.plan(self.policies)
        self.notifications += notifications
        for sent in notifications if alert.state.linked_alert_ids else ():
            ids = (*sent.failure_ids, *sent.child_failure_ids, *sent.cause_ids)
            named.update((sent.fingerprint, failure_id) for failure_id in ids)
        alert.status = combined_status(monitors)
        if alert.status not in OPEN_STATUSES:
            self._close(alert, now)
        elif alert.status != "open":
            alert.acknowledged_at = alert.acknowledged_at or now

        sentences = changes.removal_reasons
        if changes.has_snooze_ended:
            sentences = [*sentences, "The snooze ended, so it is open again."]
        elif alert.status != old_status and alert.status != "recovered" and not changes.actor:
            # A recovery needs no note: the timeline shows it from the alert's own status.
            sentences = [*sentences, _explain_new_status(alert, bool(sentences))]
        if sentences:
            self.timeline_notes.append(TimelineNote(alert, now, "automatic", " ".join(sentences)))
        if notifications and any(notification.unanswered_for for notification in notifications):
            sentence = "Nobody acknowledged it, so it escalated."
            self.timeline_notes.append(TimelineNote(alert, now, "escalation", sentence))

    # Keeping the indexes

    def _entries(self) -> Iterator[Entry]:
        for origin, subject in self._by_subject:
            yield from self.failures_of_subject(origin, subject)

    def _index_alert(self, alert: Alert) -> None:
        if alert.joining_key:
            self.by_joining_key[alert.joining_key] = alert
        for origin in alert.state.origins:
            self._by_origin[origin][id(alert)] = alert
        for monitor in alert.state.monitors.values():
            for key, failure in monitor.failures.items():
                self.put_failure(alert, monitor, key, failure)
            for key in monitor.pending:
                self.await_run(alert, monitor.failures[key].run_id)
            if monitor.awaiting_retry:
                self._awaiting_retry[id(alert)] = alert

    def _remove(
        self, alert: Alert, monitor: MonitorState, keys: list[str], reason: str, status_if_empty: str
    ) -> None:
        if not keys:
            return
        for key in keys:
            self._take_out(alert, monitor, key)
        for reasons in (monitor.removal_reasons, self.mark_changed(alert).removal_reasons):
            if reason not in reasons:
                reasons.append(reason)
        if not monitor.failures:
            monitor.status = status_if_empty

    def _take_out(self, alert: Alert, monitor: MonitorState, key: str, parent_wait: float = MAX_HOLD) -> None:
        if self._cause_index:
            self._cause_index.remove(monitor.failures[key])
            self._maybe_lost_cause[id(alert)] = (alert, parent_wait)
        failure = monitor.failures.pop(key)
        entries = self._by_subject[failure.origin, failure.subject]
        _, _, keys = entries[id(monitor)]
        keys.remove(key)
        if not keys:
            del entries[id(monitor)]
        monitor.cancel_pending(key)
        monitor.deferred.discard(key)
        monitor.awaiting_retry.pop(key, None)
        self.mark_changed(alert)

    def _close(self, alert: Alert, now: datetime) -> None:
        alert.closed_at, alert.due_at = alert.closed_at or now, None
        self.stop_joining(alert)
        self._awaiting_retry.pop(id(alert), None)
        for origin in alert.state.origins:
            self._by_origin[origin].pop(id(alert), None)


def _keys_of_origin(monitor: MonitorState, origin: str) -> list[str]:
    return [key for key, failure in monitor.failures.items() if failure.origin == origin]


def _is_linked(entry: Entry) -> bool:
    """Whether the failure has a cause or an effect that must be followed, or has just lost its cause."""
    alert, monitor, key, failure = entry
    return bool(
        failure.causes or failure.quiet_for or alert.state.linked_alert_ids or monitor.has_lost_cause(key)
    )


def _has_many_pending(alert: Alert) -> bool:
    monitors = alert.state.monitors.values()
    return any(len(monitor.pending) + len(monitor.silenced_origins) > MANY_PENDING for monitor in monitors)


def _explain_new_status(alert: Alert, failures_were_removed: bool) -> str:
    if alert.status == "open":
        return "Something more needs attention, so the acknowledgement was undone."
    if not alert.is_open:
        return "Tocsin closed the alert."
    if failures_were_removed:
        return "What remains has been acknowledged."
    return "Part of it recovered, and the rest has been acknowledged."
