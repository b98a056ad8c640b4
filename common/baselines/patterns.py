"""Finds how a table is loaded, from the changes of its size."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from common.baselines.calendar import DAY, WEEK, Cycle
from common.baselines.values import Feedback, gaps_between


class Size(NamedTuple):
    """A table's size at one look."""

    at: float
    value: float
    feedback: Feedback | None = None  # what a person said as they closed the table's alert at this time


class Pattern(NamedTuple):
    is_appended: bool = True  # else it is rebuilt, or often has rows deleted
    cycle: Cycle = Cycle()

    def is_like(self, other: "Pattern") -> bool:
        """A small move of the usual time is not worth learning the history again."""
        length = min(self.cycle.period, DAY)
        moved = (self.cycle.usual_time - other.cycle.usual_time + length / 2) % length - length / 2
        is_same = (self.is_appended, self.cycle.period) == (other.is_appended, other.cycle.period)
        return is_same and abs(moved) <= length / 4


def find_pattern(changes: Sequence[tuple[Size, Size]]) -> Pattern:
    """Each change is the last look with one size, and the first look with the next."""
    since = changes[-1][1].at - 8 * WEEK
    changes = [change for change in changes[:-12] if change[1].at > since] + list(changes[-12:])
    drops = sum([after.value < before.value for before, after in changes])
    times = [after.at for _, after in changes]
    gap = usual_gap(times)
    starts = [later for earlier, later in pairwise(times[-50:]) if later - earlier > gap / 2]
    return Pattern(drops <= max(1, len(changes) / 5), Cycle.of(starts, gap))


def usual_gap(times: list[float]) -> float:
    """Half of all time passes in longer gaps than this. So the parts of one nightly load give a day."""
    gaps = sorted(gaps_between(times))
    # The longest gaps may be outages or weekends.
    gaps = gaps[: len(gaps) - min(len(gaps) // 3, 2)]
    half = sum(gaps) / 2
    return next((gap for gap, total in zip(gaps, accumulate(gaps), strict=True) if total >= half), 0)
