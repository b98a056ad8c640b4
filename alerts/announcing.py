"""Decides who must hear what about one alert, and when to look again. Pure: no database, no clock."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

from alerts.models import Alert
from alerts.models.alert import OPEN_STATUSES, most_open
from alerts.state import Listener, Trouble, Watch
from audiences.channels import CHANNELS
from monitors.rulebook import Policy, Route

HOUR = 3600
REPEAT_AFTER, REPEAT_AFTER_ACKNOWLEDGED = 6 * HOUR, 24 * HOUR
MAX_REMEMBERED = 20

SilencedUntil = Callable[[Policy, str, float], float | None]
# Weakest first. One message to one address takes the strongest of its reasons.
Reason = Literal["status", "late", "reminder", "news", "opened", "closed"]
_STRENGTH = ("status", "late", "reminder", "news", "opened", "closed")


@dataclass(slots=True)
class Cues:
    """What just happened that the alert's state does not keep, each with its monitor's id."""

    repeats: list[tuple[str, Trouble, bool]] = field(default_factory=list)  # true if it must go out
    late: list[tuple[str, Trouble]] = field(default_factory=list)  # arrived after their own recovery


@dataclass(slots=True)
class Notice:
    """One message for one address, with the alert as it stood."""

    alert: Alert
    fingerprint: str
    listener: Listener
    reason: Reason
    at: float
    failures: dict[str, None] = field(default_factory=dict)
    monitors: list[str] = field(default_factory=list)
    status: str = ""
    priority: str = ""
    failure_count: int = 0
    sequence: int = 0
    is_first: bool = False


def announce(
    alert: Alert, cues: Cues, policies: Mapping[str, Policy], silenced_until: SilencedUntil, now: float
) -> list[Notice]:
    round_ = _Round(alert, silenced_until, now)
    for monitor_id, watch in alert.state.watches.items():
        policy = policies.get(monitor_id)
        if policy and policy.is_active:
            round_.hear(policy, watch, cues)
        else:
            watch.news.clear()
    round_.follow_statuses()
    alert.due_at = datetime.fromtimestamp(min(round_.due), UTC) if round_.due else None
    return round_.finish()


class _Round:
    def __init__(self, alert: Alert, silenced_until: SilencedUntil, now: float) -> None:
        self.alert, self.state, self.silenced_until, self.now = alert, alert.state, silenced_until, now
        self.notices: dict[str, Notice] = {}
        self.due: list[float] = []

    def hear(self, policy: Policy, watch: Watch, cues: Cues) -> None:
        news = self._take_news(policy, watch)
        if news:
            watch.status = "open"
        late = self._audible(policy, [trouble for pk, trouble in cues.late if pk == policy.id])
        if watch.status not in OPEN_STATUSES and not late:
            return
        for route in policy.routes:
            listener = self.state.listeners.get(route.fingerprint)
            if listener and policy.id in listener.monitors:
                self._update(route, listener, policy, watch, news, late, cues)
            elif self._is_due(route, watch):
                self._introduce(route, listener, policy, watch, news, late)

    def follow_statuses(self) -> None:
        for fingerprint, listener in list(self.state.listeners.items()):
            status = most_open(self.state.watches[pk].status for pk in listener.monitors)
            if status not in OPEN_STATUSES:
                notice = self._notice(fingerprint, listener, "closed")
                notice.failures.update(dict.fromkeys(listener.failures))
                del self.state.listeners[fingerprint]
            elif status != listener.status and CHANNELS[listener.channel].follows_status:
                self._notice(fingerprint, listener, "status")
            listener.status = status

    def finish(self) -> list[Notice]:
        for notice in self.notices.values():
            listener = notice.listener
            if notice.reason != "status":
                listener.told_at = self.now
                listener.failures = list(dict.fromkeys([*notice.failures, *listener.failures]))[
                    :MAX_REMEMBERED
                ]
            notice.failures = notice.failures or dict.fromkeys(listener.failures)
            notice.monitors, notice.status = list(listener.monitors), listener.status
            notice.priority, notice.failure_count = self.alert.priority, self.alert.failure_count
            notice.sequence = self.state.sequence
        self.state.sequence += bool(self.notices)
        return list(self.notices.values())

    def _introduce(
        self,
        route: Route,
        listener: Listener | None,
        policy: Policy,
        watch: Watch,
        news: list[Trouble],
        late: list[Trouble],
    ) -> None:
        """The first that this address hears from this monitor."""
        troubles = self._audible(policy, watch.troubles.values()) + late
        if not troubles:
            return
        if listener is None:
            listener = Listener(route.recipient_id, route.channel, [], self.now, [])
            self.state.listeners[route.fingerprint] = listener
            self._notice(route.fingerprint, listener, "opened").is_first = True
        listener.monitors.append(policy.id)
        if route.fingerprint in self.notices:
            self._notice(route.fingerprint, listener, "news", troubles)
        elif news:
            self._notice(route.fingerprint, listener, "news", news)
        self._plan_reminder(watch, self.now)

    def _update(
        self,
        route: Route,
        listener: Listener,
        policy: Policy,
        watch: Watch,
        news: list[Trouble],
        late: list[Trouble],
        cues: Cues,
    ) -> None:
        quiet_for = self.now - listener.told_at
        is_time = quiet_for >= (REPEAT_AFTER if watch.status == "open" else REPEAT_AFTER_ACKNOWLEDGED)
        repeats = [trouble for pk, trouble, forced in cues.repeats if pk == policy.id and (forced or is_time)]
        if 0 < watch.remind_every <= quiet_for:
            repeats = self._audible(policy, watch.troubles.values())
            if repeats:
                self._plan_reminder(watch, self.now)
        else:
            self._plan_reminder(watch, listener.told_at)
        told: tuple[tuple[Reason, list[Trouble]], ...] = (
            ("news", news),
            ("reminder", repeats),
            ("late", late),
        )
        for reason, troubles in told:
            if troubles and (reason != "late" or not self.alert.mode):
                self._notice(route.fingerprint, listener, reason, troubles)

    def _is_due(self, route: Route, watch: Watch) -> bool:
        if route.triage_priorities and self.alert.triage_priority not in route.triage_priorities:
            return False
        if not route.delay:
            return True
        if watch.status == "open" and self.now < watch.opened_at + route.delay:
            self.due.append(watch.opened_at + route.delay)
            return False
        return watch.status == "open"

    def _take_news(self, policy: Policy, watch: Watch) -> list[Trouble]:
        taken = []
        for key, held_until in list(watch.news.items()):
            trouble = watch.troubles[key]
            if not self._audible(policy, [trouble]):
                continue
            # With nobody told yet there is no update to hold: the opening carries it.
            if held_until > self.now and any(
                policy.id in told.monitors for told in self.state.listeners.values()
            ):
                self.due.append(held_until)
            else:
                taken.append(trouble)
                del watch.news[key]
        return taken

    def _audible(self, policy: Policy, troubles: Iterable[Trouble]) -> list[Trouble]:
        audible = []
        for trouble in troubles:
            if until := self.silenced_until(policy, trouble.origin, self.now):
                self.due.append(until)
            else:
                audible.append(trouble)
        return audible

    def _plan_reminder(self, watch: Watch, told_at: float) -> None:
        if watch.remind_every:
            self.due.append(told_at + watch.remind_every)

    def _notice(
        self, fingerprint: str, listener: Listener, reason: Reason, troubles: Iterable[Trouble] = ()
    ) -> Notice:
        notice = self.notices.get(fingerprint)
        if notice is None:
            notice = self.notices[fingerprint] = Notice(self.alert, fingerprint, listener, reason, self.now)
        notice.reason = max(notice.reason, reason, key=_STRENGTH.index)
        notice.failures.update(dict.fromkeys(trouble.failure for trouble in troubles))
        return notice


def reminder_period(policy: Policy) -> float:
    grouping = policy.grouping
    if grouping.mode == "group_into_open_alert" and grouping.renotify_every_hours > 0:
        return grouping.renotify_every_hours * HOUR
    return 0
