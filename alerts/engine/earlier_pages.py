"""Says whether an address has been paged about the same incident already, and so needs no second page.

It reads only `ActiveFailure.paged`, the pages that were really sent. So a cause that was silenced, left for a
digest or sent to other people makes nothing quiet.
"""

from collections.abc import Iterable
from itertools import chain
from math import inf

from alerts.engine.root_cause import CauseIndex, Entry
from alerts.engine.state import ActiveFailure, MonitorState
from alerts.models import Alert
from jobs.conditions import WARNING

# After a page about a cause, its effects are quiet for this many seconds.
QUIET_PERIOD = 24 * 3600
# A page with no priority counts as higher than the two that PagerDuty treats as information only.
_RANKS = {"P1": 1, "P2": 2, "P3": 3, "": 4, "P4": 5, "P5": 6}

# By address and then by priority: the time of the latest page.
_Pages = dict[str, dict[str, float]]
# By address and then by `id()`: the monitors that paged it.
_Monitors = dict[str, dict[int, MonitorState]]


class EarlierPages:
    """For one alert at one moment."""

    def __init__(self, index: CauseIndex, alert: Alert, now: float) -> None:
        self.index, self.alert, self.now = index, alert, now
        self._by_causes: dict[tuple[str, ...], tuple[_Pages, _Monitors]] = {}
        self._by_child_runs: dict[tuple[str, ...], _Pages] = {}

    def quiet_until(self, failure: ActiveFailure, address: str, priority: str) -> float:
        """Returns until when an earlier page stands for the failure, or 0 if none does.

        For an effect, that is a page about its cause or about another effect of it, which named the cause.
        For a cause, it is a page about an effect that was reported first.
        """
        if failure.causes:
            # What lies upstream of a child run stands for its parent only as it does for any effect.
            of_runs = self._about_child_runs(failure) if failure.caused_by_child_run else {}
            return self._until(of_runs, address, priority, True) or self._until(
                self._about_causes(failure)[0], address, priority, False
            )
        effects = self.index.effects_of_failure(failure, self.alert)
        of_parents = _pages_of(own for own in effects if own.failure.caused_by_child_run)
        return self._until(of_parents, address, priority, True) or self._until(
            _pages_of(effects), address, priority, False
        )

    def monitors_that_paged(self, failure: ActiveFailure, address: str) -> list[MonitorState]:
        """The monitors whose pages to the address may stand for the failure."""
        if failure.causes:
            return list(self._about_causes(failure)[1].get(address, {}).values())
        effects = self.index.effects_of_failure(failure, self.alert)
        return [own.monitor for own in effects if address in own.failure.paged]

    def has_paged_anyone(self, failure: ActiveFailure) -> bool:
        """For a cause that is reported late: whether anyone has been paged about the same incident."""
        if failure.causes:
            return bool(self._about_causes(failure)[1])
        return any(own.failure.paged for own in self.index.effects_of_failure(failure, self.alert))

    def _about_child_runs(self, parent: ActiveFailure) -> _Pages:
        """The pages about the runs that it started, and about their other parents, such as its own run."""
        if (key := tuple(parent.causes)) not in self._by_child_runs:
            traced = self.index.trace(key, self.alert, only_runs=True)
            effects = (entry for name in traced for entry in self.index.effects_of(name, self.alert))
            parents = (own for own in effects if own.failure.caused_by_child_run)
            self._by_child_runs[key] = _pages_of(chain(*traced.values(), parents))
        return self._by_child_runs[key]

    def _about_causes(self, failure: ActiveFailure) -> tuple[_Pages, _Monitors]:
        if (key := tuple(failure.causes)) not in self._by_causes:
            traced = self.index.trace(key, self.alert)
            entries = [entry for causes in traced.values() for entry in causes]
            entries += [entry for name in traced for entry in self.index.effects_of(name, self.alert)]
            monitors: _Monitors = {}
            for entry in entries:
                for address in entry.failure.paged:
                    monitors.setdefault(address, {})[id(entry.monitor)] = entry.monitor
            self._by_causes[key] = _pages_of(entries), monitors
        return self._by_causes[key]

    def _until(self, pages: _Pages, address: str, priority: str, is_same_run: bool) -> float:
        # A run and its child are one failure. Only a page too low to wake anyone does not stand for both.
        lowest = max(_RANKS[priority], _RANKS[""]) if is_same_run else _RANKS[priority]
        times = [at for own, at in pages.get(address, {}).items() if _RANKS.get(own, inf) <= lowest]
        if times and is_same_run:
            return inf
        until = max(times) + QUIET_PERIOD if times else 0
        return until if until > self.now else 0


def _pages_of(entries: Iterable[Entry]) -> _Pages:
    found: _Pages = {}
    for entry in entries:
        if entry.failure.severity > WARNING:
            for address, (at, priority) in entry.failure.paged.items():
                latest = found.setdefault(address, {})
                latest[priority] = max(at, latest.get(priority, 0))
    return found
