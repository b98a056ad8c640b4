"""Decides whether a table's size has stayed the same for too long."""

from collections import deque
from math import log

from common.baselines.arrivals import Arrivals, Due
from common.baselines.patterns import Pattern
from common.baselines.values import Baseline, Feedback, Options

# A pause is no fault if chance alone explains it more often than once in about 1,000 times.
_LEAST_SURPRISE = log(1000)


class Pauses:
    """Tell it when each load starts, with `add`."""

    def __init__(self, pattern: Pattern, baseline: Baseline, options: Options) -> None:
        self._pattern, self._period, self._baseline = pattern, pattern.cycle.period, baseline
        self._is_watched = options.direction != "high"
        self._arrivals = Arrivals(options.calendar, options.sensitivity)
        self._unlearned: list[tuple[float, float, bool]] = []  # most looks do not ask when a load is due
        self._accepted: dict[int, float] = {}  # the lengths of accepted pauses, by the slot that had no load
        self._last_load = 0.0
        self.steps: deque[float] = deque(maxlen=20)  # how much the last loads changed the size
        self.feedback: Feedback | None = None  # what a person said about the current pause

    def add(self, at: float, after: float, step: float | None) -> None:
        """A change of size that was no ordinary load has no `step`."""
        learn = step is not None
        if self.feedback:
            learn = learn and self.feedback != Feedback.FAULT
            if self.feedback == Feedback.EXPECTED and (due := self.due()):
                self._accepted[self._slot(due)] = at - self._last_load
        self._unlearned.append((at, after, learn))
        self._last_load, self.feedback = at, None
        if step is not None:
            self.steps.append(abs(step))

    def due(self) -> Due | None:
        return self._learned().due()

    def may_be_due(self, at: float) -> bool:
        return self._learned().may_be_late(at)

    def skipped_loads(self, at: float) -> int:
        """How many loads did not come before one that comes at this time."""
        if at - self._last_load < 1.5 * self._period or not self.may_be_due(at - self._period / 2):
            return 0
        due = self.due()
        return max(0, round((at - due.usual) / self._period)) if due else 0

    def overdue(self, at: float) -> Due | None:
        """The load that is missing, if a look at this time finds no change."""
        if not self._is_watched or self.feedback == Feedback.EXPECTED or not self.may_be_due(at):
            return None
        due = self.due()
        if due is None or at < due.deadline:
            return None
        was_accepted = at - self._last_load < 1.05 * self._accepted.get(self._slot(due), 0)
        return None if was_accepted or self._may_be_chance(at, due) else due

    def _may_be_chance(self, at: float, due: Due) -> bool:
        """A table that gets two rows a day sometimes gets none."""
        if len(set(self.steps)) < 2:
            return False  # The same number each time, such as one row for each day, is not left to chance.
        step, missed = sum(self.steps) / len(self.steps), 1 + max(0, round((at - due.usual) / due.period))
        if not self._pattern.is_appended:
            return missed * log(3 * step) < _LEAST_SURPRISE
        band = self._baseline.expect(due.usual)
        # Empty loads are not seen, which makes small loads look larger than they are.
        rows = min(step, band.expected if band else step) - 0.7
        return missed * rows < _LEAST_SURPRISE

    def _learned(self) -> Arrivals:
        for at, after, learn in self._unlearned:
            self._arrivals.add(at, after, learn=learn)
        self._unlearned.clear()
        return self._arrivals

    def _slot(self, due: Due) -> int:
        return self._pattern.cycle.place(due.usual)[0]
