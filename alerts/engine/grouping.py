"""`apply` is the engine's entry point. It chooses each failure's alert, and decides whether to notify.

For each monitor that matched, a failure is one of these:

- *new*: it becomes pending, and is notified when its run ends;
- *deferred*: it is new, but the opening of a shared alert stands for it. It is notified later if it has not
  recovered by then;
- *awaiting a retry*: it is new, but the task that started its run will be tried again;
- *a repeat* of a failure that the alert already has: it may cause a reminder;
- *already recovered*: it is reported once, and does not keep the alert open.

A new failure may also be the effect of another. It is then quiet for the addresses that know the cause, which
is decided when it is due (`alerts.engine.earlier_pages`).
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from math import inf
from typing import Literal, NamedTuple
from uuid import UUID

from alerts.engine import linking
from alerts.engine.check_errors import is_only_about_checks
from alerts.engine.notifications import HOUR, reminder_period, triage_priority_of
from alerts.engine.open_alerts import MAX_HOLD, MAX_WAIT_FOR_RETRY, FailureLink, OpenAlerts
from alerts.engine.root_cause import UNRELATED, Entry, Related
from alerts.engine.shared_runs import release_recovered_parts
from alerts.engine.state import ActiveFailure, AlertState, MonitorState, Reason
from alerts.models import OPEN_STATUSES, Alert, Failure, overall_verdict
from common.db.bulk import make
from jobs.conditions import WARNING, Condition, severity
from jobs.events import task_of_check
from jobs.recovery import RecoveryEvidence, combine_failures, is_same_place
from monitors.config import AlertPolicy, monitor_of
from monitors.spec import FIRST_TRIAGE

# After a page about a silent integration, its other late jobs are deferred for this long.
MAX_SILENT_DEFERRAL = 24 * HOUR
# The start of the joining key of the alert that a silent integration's late jobs share.
SILENT_SOURCE = "silent:"
MAX_TASKS_REMEMBERED = 200
_JOB_FAILURE, _CHECK_FAILURE = Condition.JOB_FAILURE.value, Condition.CHECK_FAILURE.value
_JOB_LATE = Condition.JOB_LATE.value
_CAUSED_BY_CHECKS = (_JOB_FAILURE, Condition.TASK_FAILURE.value)
# A check explains the failure of its task, or with no task of its run, only if that ended this soon after it.
MAX_SECONDS_AFTER_CHECK = 15 * 60


class SilentSource(NamedTuple):
    """An integration from which nothing is heard."""

    key: str  # differs each time that it goes silent, so that an old alert cannot hide a new outage
    late_origins: Sequence[str]  # its jobs that may have alerted before the silence was known


@dataclass(slots=True)
class IncomingFailure:
    """A failure, with what the engine needs to know about it."""

    failure: Failure
    policies: Sequence[AlertPolicy]  # of the monitors that matched it
    is_recovered: bool = False  # a later success arrived before it did
    related: Related = UNRELATED
    is_linkable: bool = False  # a cause or a parent that arrives later must be able to find its alert
    # The task that started its run, if that task has a try left. The wait ends at `retry_ends_at`, if given.
    awaited_task: str = ""
    retry_ends_at: float = inf
    # If it is a repeat: send a reminder once the last notification is old ("later"), send one "now",
    # "never" send one, or treat it as a new failure ("news").
    repeat: Literal["later", "now", "never", "news"] = "later"
    group: str = ""  # for a table's failure: its joining key under the default grouping
    # For a run's failure: by monitor id, the alert in which a person has closed all of its failed tasks.
    closed_in: Mapping[str, Alert] | None = None
    # For a task that failed again in a later try: the alerts that have it already, and its verdicts then.
    linked_alert_ids: Collection[UUID] = ()
    earlier_verdicts: Mapping[str, str] | None = None
    silent_source: SilentSource | None = None  # for a late job
    # For a run whose failed tasks have different owners: by policy id, the tasks that went to that part.
    tasks_by_part: Mapping[str, list[str]] | None = None

    def seen_by(self, policy: AlertPolicy) -> "IncomingFailure":
        """Another team's failed task is no news for this part."""
        if not self.tasks_by_part or policy.id not in self.tasks_by_part:
            return self
        failure = copy(self.failure)
        failure.failed_tasks = self.tasks_by_part[policy.id]
        return replace(self, failure=failure)


@dataclass(slots=True)
class OriginEvent:
    """What one event from a source means for the alerts of its job or table."""

    origin: str
    at: datetime  # when it arrived
    failures: Sequence[IncomingFailure] = ()
    evidence: RecoveryEvidence | None = None
    run_is_over: bool = True
    ended_run_id: str | None = None  # set if this event is the one that ended the run


def apply(open_alerts: OpenAlerts, event: OriginEvent) -> None:
    """Also sets each failure's verdicts. Call `open_alerts.flush` after the last event of a batch."""
    for incoming in event.failures:
        _add_failure(open_alerts, incoming, event.at, event.run_is_over)
    if event.evidence:
        successes, task_list = event.evidence
        for subject, position in successes:
            open_alerts.apply_success(event.origin, subject, position, event.run_is_over)
        if task_list:
            open_alerts.set_tasks(event.origin, *task_list)
        if open_alerts.policies.routes_to_owners:
            release_recovered_parts(open_alerts, event.origin, successes)
    if event.ended_run_id:
        open_alerts.end_run(event.ended_run_id)
    open_alerts.flush(event.at, more_to_come=True)


def joining_key(policy: AlertPolicy, incoming: IncomingFailure) -> str:
    """Failures with the same key join the same open alert."""
    failure = incoming.failure
    match policy.grouping.mode:
        case "group_into_open_alert":
            return f"monitor:{policy.monitor_id}"
        case _ if incoming.silent_source:
            return f"{SILENT_SOURCE}{incoming.silent_source.key}"
        case "no_grouping":
            return f"run:{policy.monitor_id}:{failure.run_id or failure.pk}"
        case "root_cause":
            return f"cause:{failure.origin}"
    return (
        f"job:{failure.origin}"
        if failure.job_id
        else incoming.group or f"table:{policy.monitor_id}:{failure.origin}"
    )


def _add_failure(
    open_alerts: OpenAlerts, incoming: IncomingFailure, now: datetime, run_is_over: bool
) -> None:
    """Adds the failure to an alert for each monitor that matched it, and sets its verdicts."""
    failure, timestamp = incoming.failure, now.timestamp()
    links: dict[int, FailureLink] = {}
    for policy in incoming.policies:
        closed = incoming.closed_in.get(policy.id) if incoming.closed_in else None
        if closed and not closed.state.monitors[policy.id].closed_by_hand:
            closed = None  # another failure in this batch has opened the monitor's part again
        alert = closed or _find_or_open_alert(open_alerts, policy, incoming, now)
        if id(alert) not in links:
            links[id(alert)] = FailureLink(alert, failure, _is_counted(open_alerts, alert, incoming))
        is_silenced = bool(open_alerts.silenced_until(policy, failure.origin, timestamp))
        if closed:
            open_alerts.changed[id(alert)] = alert
        else:
            _Join(open_alerts, alert, policy, incoming.seen_by(policy), now).run(is_silenced, run_is_over)
        verdict = "joined" if alert.failure_count else "opened"
        failure.verdicts[policy.monitor_id] = "silenced" if is_silenced else verdict

    for link in links.values():
        link.alert.last_failure_at = max(link.alert.last_failure_at, now)
        if not incoming.linked_alert_ids or link.alert.pk not in incoming.linked_alert_ids:
            link.alert.failure_count += link.is_counted
            open_alerts.links.append(link)
    if incoming.earlier_verdicts:
        # A failure that opened an alert keeps that verdict, whatever its later tries do.
        for monitor_id, old in incoming.earlier_verdicts.items():
            failure.verdicts[monitor_id] = overall_verdict([old, failure.verdicts.get(monitor_id, old)])
    failure.verdict = overall_verdict(failure.verdicts.values())


def _find_or_open_alert(
    open_alerts: OpenAlerts, policy: AlertPolicy, incoming: IncomingFailure, now: datetime
) -> Alert:
    key, grouping = joining_key(policy, incoming), policy.grouping
    alert = open_alerts.by_joining_key.get(key)
    if alert and alert.window_ends_at and now >= alert.window_ends_at:
        open_alerts.stop_joining(alert)
        alert = None
    is_shared = key.startswith(SILENT_SOURCE)
    if grouping.mode in linking.SHARING_MODES:
        alert = _find_shared_alert(open_alerts, policy, incoming, alert, is_shared)
    if alert is None and is_shared:
        alert = _share_earlier_alert(open_alerts, incoming, key)
    if alert is None:
        alert = make(Alert, mode=grouping.mode or "", joining_key=key, opened_at=now, last_failure_at=now)
        alert.state = AlertState()
        if grouping.mode == "group_into_open_alert":
            alert.window_ends_at = now + timedelta(hours=grouping.max_hours)
        elif is_shared:
            alert.mode = "group_into_open_alert"
        open_alerts.by_joining_key[key] = alert
    return alert


def _share_earlier_alert(open_alerts: OpenAlerts, incoming: IncomingFailure, key: str) -> Alert | None:
    """One late job does not show that its integration is silent. Once more do, they join that job's alert."""
    for origin in incoming.silent_source.late_origins if incoming.silent_source else ():
        for alert in open_alerts.alerts_of(origin):
            failures = [own for monitor in alert.state.monitors.values() for own in monitor.failures.values()]
            is_only_late = bool(failures) and all(own.position.subset == _JOB_LATE for own in failures)
            if is_only_late and not alert.window_ends_at and not _is_shared(alert):
                open_alerts.stop_joining(alert)
                alert.joining_key, open_alerts.by_joining_key[key] = key, alert
                if alert.status != "open":
                    incoming.repeat = "news"  # whoever acknowledged it knew of one job only
                return alert
    return None


def _is_shared(alert: Alert) -> bool:
    return (alert.joining_key or "").startswith(SILENT_SOURCE)


def _find_shared_alert(
    open_alerts: OpenAlerts,
    policy: AlertPolicy,
    incoming: IncomingFailure,
    own: Alert | None,
    is_silent: bool,
) -> Alert | None:
    """Prefers an alert that has the job or result itself, then one with a cause, then one with an effect.

    `own` is the alert with the failure's joining key.
    """
    failure, related = incoming.failure, incoming.related
    if own and failure.job_id and not is_silent:
        return own
    if not (related is not UNRELATED or open_alerts.alerts_of(failure.origin)):
        return own
    # A failure upstream explains a late job better than its integration's silence does, and a table better
    # than the tables that went wrong with it.
    causes = related.children | related.upstream_for(policy.grouping.mode)
    return (
        ((not own or not is_silent or causes) and _find_earlier_alert(open_alerts, policy, incoming, own))
        or (causes and _oldest(linking.find_causes(open_alerts, causes), policy))
        or own
        or _oldest(linking.find_failed_parents(open_alerts, related), policy)
        or _oldest(linking.find_early_effects(open_alerts, related), policy)
    )


def _find_earlier_alert(
    open_alerts: OpenAlerts, policy: AlertPolicy, incoming: IncomingFailure, own: Alert | None
) -> Alert | None:
    """The alert that the job or result has joined before. That is not always the one with its own key."""
    failure = incoming.failure
    if failure.job_id or policy.grouping.mode == "root_cause":
        # A job that monitors group in both ways has two alerts.
        other_key = f"{'job' if policy.grouping.mode else 'cause'}:{failure.origin}"
        entries = [
            entry
            for entry in open_alerts.failures_of(failure.origin)
            if (entry.alert.is_linkable or entry.alert.mode == "root_cause")
            and entry.alert.joining_key != other_key
            and not _is_shared(entry.alert)
            and (failure.job_id or entry.alert.mode or entry.failure.causes)
        ]
        if alert := _oldest(entries, policy):
            return alert
    if failure.job_id:
        return None
    entries = [
        entry
        for entry in open_alerts.failures_of_subject(failure.origin, failure.subject)
        if monitor_of(entry.monitor_id) == policy.monitor_id
        and entry.alert.joining_key != f"cause:{failure.origin}"
        and (entry.alert is own or len(entry.alert.state.origins) > 1)
    ]
    return _oldest(entries, policy)


def _oldest(entries: Iterable[Entry], policy: AlertPolicy) -> Alert | None:
    """Among the alerts that can be shared, one that has the monitor already comes first."""
    alerts = [entry.alert for entry in entries if linking.can_be_shared(entry.alert)]
    return min(alerts, key=lambda own: (policy.id not in own.state.monitors, own.opened_at), default=None)


def _is_counted(open_alerts: OpenAlerts, alert: Alert, incoming: IncomingFailure) -> bool:
    """A run's failure and its first failed task count as one failure, whichever arrives first."""
    failure, monitors = incoming.failure, alert.state.monitors.values()
    if not (alert.failure_count and failure.run_id) or failure.condition == _CHECK_FAILURE:
        return True
    if failure.subject:
        is_first_task = False
        for monitor in monitors:
            for key in open_alerts.keys_of(monitor, failure.origin, ""):
                run = monitor.failures[key]
                if run.names_no_task and run.run_id == str(failure.run_id):
                    run.names_no_task, is_first_task = False, True
        return not is_first_task
    if not failure.failed_tasks:
        return True
    if incoming.closed_in and any(closed is alert for closed in incoming.closed_in.values()):
        return False
    recovered = {task.subject for _, task in open_alerts.mark_changed(alert).already_recovered}
    return not any(
        task in recovered or any(open_alerts.keys_of(monitor, failure.origin, task) for monitor in monitors)
        for task in failure.failed_tasks
    )


class _Join:
    """Adds one failure to one monitor's part of one alert."""

    __slots__ = (
        "active", "alert", "at", "incoming", "key", "monitor", "now", "open_alerts", "policy", "previous",
    )  # fmt: skip

    def __init__(
        self,
        open_alerts: OpenAlerts,
        alert: Alert,
        policy: AlertPolicy,
        incoming: IncomingFailure,
        at: datetime,
    ) -> None:
        self.open_alerts, self.alert, self.policy = open_alerts, alert, policy
        self.incoming, self.at, self.now = incoming, at, at.timestamp()
        self.monitor = self._attach_monitor()
        self.active = to_active_failure(incoming.failure)
        self.key = self._find_key()
        self.previous = self.monitor.failures.get(self.key)  # the subject's last failure, if still active

    def run(self, is_silenced: bool, run_is_over: bool) -> None:
        incoming, monitor, active, key = self.incoming, self.monitor, self.active, self.key
        changes = self.open_alerts.mark_changed(self.alert)
        self.open_alerts.add_origin(self.alert, active.origin)
        if incoming.is_recovered:
            # A try that failed before the retry passed is no news.
            if self.previous is None and not incoming.awaited_task:
                changes.already_recovered.append((self.policy.id, active))
            return

        is_new = self._merge_with_previous() or incoming.repeat == "news"
        if is_new and self._other_monitors_notify_of_its_tasks():
            is_new = False
            if not monitor.failures.keys() - {key}:
                self._copy_status_of_last_page()
        if active.checked_task is None and (self.open_alerts.has_checks or self._had_check_as_cause):
            is_new = self._is_new_despite_checks(is_new)
        elif active.checked_task is not None and is_new and self._explains_notified_failure():
            monitor.pending_reasons[key] = Reason.CAUSE_FOUND
        if incoming.related is not UNRELATED or self.open_alerts.has_causes:
            is_new = self._link_to_causes(is_new)
        self.alert.is_linkable |= incoming.is_linkable
        self.open_alerts.put_failure(self.alert, monitor, key, active)
        if is_silenced:
            monitor.silenced_origins.add(active.origin)

        repeat = incoming.repeat
        defer_until = 0 if repeat == "news" else self._deferral_end()
        if key in monitor.awaiting_retry:
            if not incoming.awaited_task:
                monitor.notify_now([key], Reason.NEW_FAILURE)
        elif defer_until and is_new:
            self._defer(defer_until)
        elif is_new and incoming.awaited_task and key not in monitor.pending and not active.causes:
            until = min(self.now + MAX_WAIT_FOR_RETRY, incoming.retry_ends_at)
            monitor.deferred.discard(key)
            self.open_alerts.await_retry(self.alert, monitor, key, until, self.at)
        elif is_new:
            monitor.deferred.discard(key)
            monitor.pending.setdefault(key, self.now + MAX_HOLD)
        elif not is_silenced and (repeat == "now" or (repeat == "later" and not defer_until)):
            changes.repeats.append((self.policy.id, active, repeat == "now"))
        active.awaited_task = incoming.awaited_task if key in monitor.awaiting_retry else ""

        if incoming.related is not UNRELATED:
            self._link_to_effects(is_new)
        if key in monitor.pending and (run_is_over or active.causes):
            monitor.pending[key] = 0
        elif key in monitor.pending:
            self.open_alerts.await_run(self.alert, active.run_id)

    def _attach_monitor(self) -> MonitorState:
        """Returns the monitor's open part of the alert. The alert takes its monitors' highest priority."""
        alert, policy, monitors = self.alert, self.policy, self.alert.state.monitors
        monitor = monitors.get(policy.id)
        if monitor is None or monitor.status not in OPEN_STATUSES:
            monitor = MonitorState(self.now, reminder_period(policy))
            if monitors and self._pages_at_own_priority():
                for other in monitors.values():
                    other.priority = alert.priority if other.priority is None else other.priority
                monitor.priority = policy.priority
            monitors[policy.id] = monitor
        if policy.priority and (not alert.priority or policy.priority < alert.priority):
            alert.priority = policy.priority
            if not alert.triaged_by_hand:
                alert.triage_priority = FIRST_TRIAGE[alert.priority].value
        if monitor.priority is not None:
            monitor.priority = min(filter(None, (monitor.priority, policy.priority)), default="")
        return monitor

    def _pages_at_own_priority(self) -> bool:
        """A cause and its effect share an alert, but one team's priority says nothing about the other's."""
        state = self.alert.state
        is_linked = (
            self.incoming.related is not UNRELATED and self.incoming.failure.origin not in state.origins
        )
        return is_linked or any(other.priority is not None for other in state.monitors.values())

    def _find_key(self) -> str:
        """One event may say where a task ran while another does not, and both must get the same key."""
        active, own_key = self.active, self.active.key
        keys = self.open_alerts.keys_of(self.monitor, active.origin, active.subject)
        for key in sorted(keys, key=lambda key: (key != own_key, key)) if len(keys) > 1 else keys:
            if is_same_place(self.monitor.failures[key].position, active.position):
                return key
        return own_key

    # Is it new?

    def _merge_with_previous(self) -> bool:
        """Carries over what the subject's last failure knew, and returns whether this one adds anything.

        It does if the subject was not failing, if it has got worse, or if a run names a new failed task.
        """
        active, previous, tasks = self.active, self.previous, self.incoming.failure.failed_tasks
        known_tasks = previous.failed_tasks if previous else ()
        if active.names_no_task and known_tasks:
            tasks = [""]  # the run used to fail because of its tasks, and now fails for another reason
        has_new_task = False
        if tasks or known_tasks:
            is_older = previous and active.position.ended < previous.position.ended
            remembered = dict.fromkeys([*tasks, *(known_tasks if is_older else ())])
            active.failed_tasks = list(remembered)[:MAX_TASKS_REMEMBERED]
            has_new_task = any(
                task not in known_tasks and not (task and self._is_failing(self.monitor, task))
                for task in tasks[:MAX_TASKS_REMEMBERED]
            )
        if previous is None:
            return has_new_task or not tasks
        # A job that stops running is news, even if its last run failed or was slow.
        is_worse = active.severity > previous.severity or self.incoming.failure.condition == _JOB_LATE
        active.severity = max(active.severity, previous.severity)
        active.position = combine_failures(previous.position, active.position)
        active.quiet_for = previous.quiet_for
        if previous.severity > WARNING:
            active.paged = previous.paged
        if active.checked_task is not None:
            active.failed_before_run = previous.failed_before_run or previous.run_id != active.run_id
        return is_worse or has_new_task

    def _other_monitors_notify_of_its_tasks(self) -> bool:
        """For a run's failure: whether other monitors send its failed tasks to all the same addresses."""
        if not self.incoming.failure.failed_tasks:
            return False
        addresses = set[str]()
        for monitor_id, monitor in self.alert.state.monitors.items():
            other = self.open_alerts.policies.get(monitor_id)
            is_notifying = other and other.is_active and not monitor.silenced_origins
            if other and is_notifying and other is not self.policy and self._has_all_its_tasks(monitor):
                addresses |= self._addresses(other)
        return bool(addresses) and self._addresses(self.policy) <= addresses

    def _addresses(self, policy: AlertPolicy) -> set[str]:
        """Those that a monitor of the alert notifies at once."""
        return policy.immediate_addresses(
            triage_priority_of(self.alert, self.alert.state.monitors[policy.id])
        )

    def _is_no_longer_explained(self) -> bool:
        """Whether the subject had a cause, and now fails without one."""
        if self.previous is None or self.active.causes:
            return False
        had_cause = bool(self.previous.causes) or self.monitor.has_lost_cause(self.key)
        return had_cause and not self._has_all_its_tasks(self.monitor)

    def _has_all_its_tasks(self, monitor: MonitorState) -> bool:
        tasks = self.incoming.failure.failed_tasks
        return bool(tasks) and all(self._is_failing(monitor, task) for task in tasks)

    def _is_failing(self, monitor: MonitorState, task: str) -> bool:
        return bool(self.open_alerts.keys_of(monitor, self.active.origin, task))

    # What explains it, and what does it explain?

    def _link_to_causes(self, is_new: bool) -> bool:
        """Returns whether the failure needs a notification, now that its causes are known."""
        monitor, key, active = self.monitor, self.key, self.active
        entry = Entry(self.alert, monitor, key, active)
        linking.link_to_causes(self.open_alerts, entry, self.previous, self.policy, self.incoming.related)
        if active.causes:
            if self.previous and not set(active.causes) <= set(self.previous.causes):
                active.paged = {}  # those pages did not name this cause, so they cannot stand for it
            self.alert.is_linkable = True
            self.open_alerts.mark_changed(self.alert, after_others=True)
        if not is_new and self._is_no_longer_explained():
            is_new = True
            if self.policy.is_scheduled:
                monitor.notify_now([key], Reason.CAUSE_RECOVERED)
        # A table that was measured again keeps its reason, because it has outlasted its cause.
        if monitor.has_lost_cause(key) and not self.policy.is_scheduled:
            if is_new or active.caused_by_child_run:
                monitor.cancel_pending(key)
            is_new = is_new or active.caused_by_child_run
        if is_new or key in monitor.pending:
            return is_new
        if self.previous is None:
            # It adds nothing to the other failures of its run, so it is quiet where they are.
            in_run = (own for own in monitor.failures.values() if own.run_id == active.run_id)
            active.quiet_for = {address for own in in_run for address in own.quiet_for}
        elif active.quiet_for and active.causes:
            # It may have another cause this time, for which other addresses were paged.
            monitor.notify_now([key], Reason.DEFERRAL_ENDED)
        return False

    def _link_to_effects(self, is_new: bool) -> None:
        monitor, key, active = self.monitor, self.key, self.active
        entry = Entry(self.alert, monitor, key, active)
        has_paged = linking.link_to_effects(self.open_alerts, entry, self.incoming.related, is_new)
        if len(self.alert.state.origins) > 1:
            self.alert.is_linkable = True
        if is_new and key in monitor.pending and (has_paged or self._shares_late_cause()):
            monitor.pending_reasons[key] = Reason.CAUSE_FOUND

    def _shares_late_cause(self) -> bool:
        """Whether it explains the same effects as a late cause that came in the same event."""
        effects = self.open_alerts.cause_index.effects_of_failure(self.active, self.alert)
        return any(self.open_alerts.is_newly_explained(effect) for effect in effects)

    # Did a check make its task or run fail?

    @property
    def _had_check_as_cause(self) -> bool:
        return bool(self.previous and self.previous.caused_by_check)

    def _is_new_despite_checks(self, is_new: bool) -> bool:
        """A check's page stands for the task and run that it made fail, until they fail without it."""
        if not (is_new or self._had_check_as_cause):
            return False
        active, failure = self.active, self.incoming.failure
        tasks = [active.subject] if active.subject else failure.failed_tasks or [""]
        # A check that has been failing for days did not stop the job then, so it explains nothing now.
        checks = [
            [check for check in self._notified_checks(task) if not (is_new and check.failed_before_run)]
            for task in (tasks if failure.condition in _CAUSED_BY_CHECKS else ())
        ]
        subjects = [check.subject for own in checks for check in own]
        active.caused_by_check = bool(checks) and all(checks) and is_only_about_checks(failure, subjects)
        if active.caused_by_check and is_new and not self.monitor.failures.keys() - {self.key}:
            self._copy_status_of_last_page()
        return not active.caused_by_check

    def _notified_checks(self, task: str) -> list[ActiveFailure]:
        """The failed checks of a task in this run, if all the monitor's addresses are told of them."""
        addresses, checks = set[str](), []
        for monitor_id, monitor in self.alert.state.monitors.items():
            policy = self.open_alerts.policies.get(monitor_id)
            if policy and policy.is_active and (monitor is self.monitor or not monitor.silenced_origins):
                found = self.open_alerts.checks_of(monitor, self.active.run_id, task)
                if found := [check for check in found if _could_explain(check, self.active)]:
                    addresses |= self._addresses(policy)
                    checks += found
        return checks if self._addresses(self.policy) <= addresses else []

    def _explains_notified_failure(self) -> bool:
        """For a check: whether its task or run was reported first, and has paged already."""
        check, monitor = self.active, self.monitor
        return any(
            failure.run_id == check.run_id
            and check.checked_task in failure.tasks
            and _could_explain(check, failure)
            and key not in monitor.pending
            and key not in monitor.deferred
            for subject in {"", check.checked_task or ""}
            for key in self.open_alerts.keys_of(monitor, check.origin, subject)
            for failure in [monitor.failures[key]]
        )

    # Can it wait?

    def _deferral_end(self) -> float:
        """Returns the time until which the failure may go without a notification, or 0 if it may not."""
        state = self.alert.state
        # An alert that has been quiet because of another alert has no page to stand for anything.
        if not self.monitor.paged_at or (state.linked_alert_ids and not state.recipients):
            return 0
        if self.alert.window_ends_at:
            end = self.alert.window_ends_at.timestamp()
            return min(end, self.now + MAX_SILENT_DEFERRAL) if self.incoming.silent_source else end
        return self.now + MAX_SILENT_DEFERRAL if self.incoming.silent_source and _is_shared(self.alert) else 0

    def _defer(self, until: float) -> None:
        if self.key not in self.monitor.pending:
            self.monitor.defer(self.key, until)

    def _copy_status_of_last_page(self) -> None:
        """Only from a monitor of the same job and addresses, because the alert may hold other teams."""
        policies, addresses = self.open_alerts.policies, self._addresses(self.policy)
        others = [
            monitor
            for monitor_id, monitor in self.alert.state.monitors.items()
            if (policy := policies.get(monitor_id))
            and (not addresses or addresses & self._addresses(policy))
            and any(own.origin == self.active.origin for own in monitor.failures.values())
        ]
        self.monitor.follow(others, self.now)


def _could_explain(check: ActiveFailure, failure: ActiveFailure) -> bool:
    """A run may go on long after its task has failed."""
    is_run_of_task = bool(check.checked_task) and not failure.subject
    return is_run_of_task or failure.position.ended - check.position.ended <= MAX_SECONDS_AFTER_CHECK


def to_active_failure(failure: Failure) -> ActiveFailure:
    return ActiveFailure(
        failure.origin,
        failure.subject,
        severity(failure.condition),
        failure.position,
        str(failure.id),
        str(failure.run_id or ""),
        names_tables=bool(failure.job_id and (failure.table or failure.reads)),
        checked_task=task_of_check(failure.subject) if failure.condition == _CHECK_FAILURE else None,
        names_no_task=failure.condition == _JOB_FAILURE and not failure.failed_tasks,
    )
