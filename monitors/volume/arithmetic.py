"""Judges a table's sizes against a rule. Pure, and exact: times are epoch seconds, numbers are fractions."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import Literal, NamedTuple

Number = Fraction | int
Operator = Literal["EQ", "NEQ", "GT", "GTE", "LT", "LTE", "OUTSIDE_RANGE"]
Aggregate = Literal["AVG", "MIN", "MAX"]
# A scheduled measurement is taken a little late, which must not cost a whole further period of training.
GRACE = 5 * 60


class Series(NamedTuple):
    """Measurements, oldest first."""

    times: Sequence[float]
    sizes: Sequence[int]

    def until(self, now: float) -> "Series":
        end = bisect_right(self.times, now)
        return self if end == len(self.times) else Series(self.times[:end], self.sizes[:end])

    def nearest(self, moment: float, tolerance: float) -> int | None:
        """The index of the nearest measurement; of two as near, the earlier."""
        times = self.times
        index = bisect_left(times, moment)
        if index == len(times) or (index and moment - times[index - 1] <= times[index] - moment):
            index -= 1
        return index if abs(times[index] - moment) <= tolerance else None

    def growths(self, now: float, step: int, count: int, tolerance: float) -> list[int | None]:
        """The growth in each of `count` steps back from now, latest first. None where an end is missing."""
        edges = [self.nearest(now - number * step, tolerance) for number in range(count + 1)]
        return [
            None if end is None or start is None else self.sizes[end] - self.sizes[start]
            for end, start in pairwise(edges)
        ]


class Buffer(NamedTuple):
    amount: Number
    is_percentage: bool = False

    def around(self, baseline: Number) -> Number:
        return Fraction(self.amount * max(baseline, -baseline), 100) if self.is_percentage else self.amount


class Judgement(NamedTuple):
    state: Literal["passing", "breached", "training", "no_data"]
    value: Number | None = None
    lower: Number | None = None
    upper: Number | None = None
    baseline: Number | None = None
    missing: int = 0  # buckets or periods that lack a measurement at an end


TRAINING, NO_DATA = Judgement("training"), Judgement("no_data")


@dataclass(frozen=True)
class Comparison:
    """What a rule computes. The operator says when it breaches."""

    kind: Literal["size", "unchanged", "growth", "baseline"]
    operator: Operator = "EQ"
    lower: Number | None = None
    upper: Number | None = None
    lookback: int = 0
    aggregate: Aggregate | None = None
    bucket: int = 0
    periods: int = 0
    below: Buffer | None = None
    above: Buffer | None = None
    is_relative: bool = False  # the limits are percentages of the size at the lookback's start

    @property
    def grid(self) -> tuple[int, int]:
        """It reads sizes a step apart, this many steps back from a run."""
        if self.kind == "growth" and self.aggregate in ("MIN", "MAX"):
            return self.bucket, self.lookback // self.bucket
        return self.lookback, (self.periods + 1 if self.lookback else 0)

    @property
    def span(self) -> int:
        return self.lookback * (self.periods + 1)

    @property
    def tolerance(self) -> float:
        return self.lookback / 10

    def trained_at(self, first_measured: float) -> float:
        return first_measured + self.span - min(GRACE, self.tolerance)

    def judge(self, series: Series, now: float) -> Judgement:
        series = series.until(now)
        if not series.times:
            return NO_DATA
        if self.kind == "size":
            return self._compare(series.sizes[-1], self.lower, self.upper)
        if now < self.trained_at(series.times[0]):
            return TRAINING
        start, end = (series.nearest(moment, self.tolerance) for moment in (now - self.lookback, now))
        if self.kind == "unchanged":
            return self._judge_changes(series, now, start, end)
        if start is None or end is None:
            return NO_DATA
        total = series.sizes[end] - series.sizes[start]
        if self.kind == "baseline":
            return self._judge_against_baseline(series, now, total)
        if self.aggregate == "AVG":
            return self._compare(Fraction(total * self.bucket, self.lookback), self.lower, self.upper)
        if self.aggregate:
            return self._judge_buckets(series, now)
        scale = Fraction(series.sizes[start], 100) if self.is_relative else 1
        return self._compare(total, *(None if x is None else x * scale for x in (self.lower, self.upper)))

    def _judge_changes(self, series: Series, now: float, start: int | None, end: int | None) -> Judgement:
        inside = bisect_left(series.times, now - self.lookback)
        sizes = series.sizes[inside if start is None else min(start, inside) :]
        if sizes and (spread := max(sizes) - min(sizes)):
            return Judgement("passing", spread)
        return NO_DATA if start is None or end is None else Judgement("breached", 0)

    def _judge_buckets(self, series: Series, now: float) -> Judgement:
        # Narrower than the lookback's tolerance, or one measurement could be both ends of a bucket.
        growths = series.growths(now, *self.grid, min(self.tolerance, self.bucket / 4))
        known = _most_of(growths)
        if not known:
            return NO_DATA
        value = min(known) if self.aggregate == "MIN" else max(known)
        result = self._compare(value, self.lower, self.upper)._replace(missing=len(growths) - len(known))
        if result.missing and result.state == "breached":
            # A missing bucket can only lower a minimum or raise a maximum, which might undo the breach.
            extreme = float("-inf") if self.aggregate == "MIN" else float("inf")
            limit = self.lower if self.aggregate == "MIN" else self.upper
            if (
                limit is None
                or self.operator == "EQ"
                or not min(limit, extreme) <= value <= max(limit, extreme)
            ):
                return NO_DATA
        return result

    def _judge_against_baseline(self, series: Series, now: float, total: int) -> Judgement:
        known = _most_of(series.growths(now, *self.grid, self.tolerance)[1:])
        if not known:
            return NO_DATA
        baseline: Number = Fraction(sum(known), len(known))
        if self.aggregate != "AVG":
            baseline = min(known) if self.aggregate == "MIN" else max(known)
        lower = baseline - self.below.around(baseline) if self.below else None
        upper = baseline + self.above.around(baseline) if self.above else None
        result = self._compare(total, lower, upper)
        return result._replace(baseline=baseline, missing=self.periods - len(known))

    def _compare(self, value: Number, lower: Number | None, upper: Number | None) -> Judgement:
        is_outside = (lower is not None and value < lower) or (upper is not None and value > upper)
        if self.operator == "EQ":
            is_breach = not is_outside
        else:
            is_breach = is_outside or (self.operator in ("GTE", "LTE") and value in (lower, upper))
        return Judgement("breached" if is_breach else "passing", value, lower, upper)


def _most_of(growths: list[int | None]) -> list[int]:
    """The known growths, provided that they are at least half."""
    known = [growth for growth in growths if growth is not None]
    return known if 2 * len(known) >= len(growths) else []
