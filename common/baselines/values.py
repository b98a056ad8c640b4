"""Learns the usual range of a number that is measured again and again, such as the rows in a nightly load.

The expected value is the middle of the last values in the same slot, for example the last eight Tuesdays.
It is then moved towards the level of the last few values. The limits are a multiple of the method's own past
errors, so a noisy series gets wide limits. All of this happens on a `Scale`, which is usually a logarithm.
"""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from enum import StrEnum
from math import copysign, inf, isfinite
from operator import sub
from typing import Literal, NamedTuple

from common.baselines.calendar import DAY, WEEK, Calendar, Cycle
from common.baselines.months import MonthlyErrors
from common.baselines.scales import Scale

HISTORY = 120 * DAY  # how much of the past a caller should pass

Sensitivity = Literal["low", "medium", "high"]
# Multiplies the distance from the expected value to each limit.
LIMIT_WIDTH: dict[Sensitivity, float] = {"low": 1.5, "medium": 1.0, "high": 0.6}
Direction = Literal["both", "high", "low"]  # which side of the usual range alerts
DIRECTIONS: dict[str, Direction] = {"AUTO": "both", "AUTO_HIGH": "high", "AUTO_LOW": "low"}

_VALUES_PER_SLOT = 8
_VALUES_FOR_LEVEL = 7
_SATURDAY_AND_MONDAY = 2.5 * DAY, 4.5 * DAY  # noon on 3 and 5 January 1970
# On a logarithm, half or double the expected value is 0.69 away. These limits catch that with room for noise.
_WIDE_BELOW, _WIDE_ABOVE = 0.54, 0.5


class Feedback(StrEnum):
    """What a person said when they closed the alert that a value belongs to."""

    EXPECTED = "expected"
    FAULT = "fault"


class Band(NamedTuple):
    """A value below `low` or above `high` is unusual. About nine in ten values are in the usual range."""

    low: float
    usual_low: float
    expected: float
    usual_high: float
    high: float

    def finite(self) -> tuple[float | None, float | None]:
        """The two limits, with None for a side that has none."""
        return self.low if isfinite(self.low) else None, self.high if isfinite(self.high) else None


class Tolerance(NamedTuple):
    """How close the limits may come to the expected value."""

    narrowest: float  # for a series with no noise at all
    # Real series have rare large errors, such as on a stormy day. So limits widen this quickly with a
    # series' ordinary errors, until they are wide.
    widening: float
    level_weight: float  # how much of a recent change of level is expected to last
    carryover: float = 0  # how much of the last value's error is expected again in the next one


class Options(NamedTuple):
    calendar: Calendar
    sensitivity: Sensitivity = "medium"
    direction: Direction = "both"


def median(values: Iterable[float]) -> float:
    """Twice as fast as `statistics.median`, which matters for 100,000 tables."""
    ordered = sorted(values)
    return (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2


def gaps_between(times: Sequence[float]) -> Iterator[float]:
    return map(sub, times[1:], times)


def _limit(error: float, multiple: float) -> float:
    """A series that is too noisy to show a half or double value gains nothing from tight limits."""
    return multiple * error + (8 * (error - 0.2) if error > 0.2 else 0)


class _Slot:
    """The last values from one time of the week."""

    __slots__ = ("middle", "ordered", "values")

    def __init__(self) -> None:
        self.values: deque[float] = deque(maxlen=_VALUES_PER_SLOT)

    def add(self, value: float) -> None:
        self.values.append(value)
        ordered = self.ordered = sorted(self.values)
        # The mean of the middle half is as safe from outliers as the median, and less noisy.
        quarter = (len(ordered) + 1) // 4
        self.middle = sum(ordered[quarter : len(ordered) - quarter]) / (len(ordered) - 2 * quarter)


class _Errors:
    """How far the last values were from what was expected."""

    def __init__(self, count: int) -> None:
        self._in_time_order: deque[float] = deque(maxlen=count)
        self._latest: deque[float] = deque([0.0] * 5, maxlen=5)
        self.ordered: list[float] = []

    def add(self, error: float) -> None:
        if len(self.ordered) == self._in_time_order.maxlen:
            del self.ordered[bisect_left(self.ordered, self._in_time_order[0])]
        self._in_time_order.append(error)
        insort(self.ordered, error)
        self._latest.append(abs(error))

    def large(self) -> tuple[float, float]:
        """Below and above. 15% of the errors on each side are larger, so a few faults do not move these."""
        rank = len(self.ordered) * 15 // 100
        if rank > 2:
            return -self.ordered[rank], self.ordered[-1 - rank]
        # There are too few errors to tell the sides apart.
        return (sorted(map(abs, self.ordered))[len(self.ordered) * 3 // 4],) * 2

    def is_large(self, error: float) -> bool:
        return len(self.ordered) < 5 or abs(error) > 2 * max(self.large())

    def recent(self) -> float:
        return sorted(self._latest)[2]


class Baseline:
    """Give it the values in time order. Call `expect` for a value before you `add` it."""

    def __init__(self, cycle: Cycle, scale: Scale, tolerance: Tolerance, options: Options) -> None:
        self._cycle, self._scale, self._tolerance = cycle, scale, tolerance
        self._calendar, self._direction = options.calendar, options.direction
        self._width = LIMIT_WIDTH[options.sensitivity]
        self._closest = 0.99 * self._width * min(tolerance.narrowest, _WIDE_ABOVE)
        self._slots_per_day = max(1, DAY // cycle.period)
        is_frequent = self._is_frequent = self._slots_per_day > 2
        # Frequent values have more chances to be unusual. So an odd one must be extreme, or must last.
        self._error_multiples = (12, 6) if is_frequent else (3, 3)
        self._memory = 400 if is_frequent else 90  # how many errors count
        self._errors = _Errors(self._memory)
        # The number and error of each value that began a run of large errors.
        self._outliers: deque[tuple[int, float]] = deque(maxlen=30)
        self._run = 0  # how many large errors in a row there have been. Negative if they were below
        self._min_errors = 24 if is_frequent else 2 if cycle.period >= WEEK else 5
        self._slots: dict[Hashable, _Slot] = {}
        self._latest: deque[float] = deque(maxlen=max(7, self._slots_per_day))
        self._deviations: deque[float] = deque(maxlen=_VALUES_FOR_LEVEL)  # from the middles of their slots
        # When the latest values were last close together: their number, and the lowest, median and highest.
        self._steady: tuple[int, float, float, float] | None = None
        self._level = 0.0
        self._carried = 0.0  # from the last error. It moves the limits, but not what is called usual
        self._shift = 0.0  # the sum of the lasting changes of level. The values are kept without it
        self._monthly = MonthlyErrors()
        self._accepted_errors: deque[float] = deque(maxlen=10)
        self._count = 0

    def ready_at(self, now: float) -> float:
        """About when it will have enough history, if values keep coming."""
        slots = WEEK // self._cycle.period if self._cycle.period < WEEK else 1
        return now + max(1, slots + self._min_errors - self._count) * self._cycle.period

    def expect(self, at: float, *, periods: int = 1, rows: float | None = None) -> Band | None:
        """None means that there is not enough history yet.

        A value that covers several `periods` is compared only with others that did. `rows` is the number of
        rows behind a rate.
        """
        number, day = self._cycle.place(at)
        slot, errors = self._slots.get(number if periods == 1 else (number, periods)), self._errors.ordered
        if slot is None or len(errors) < self._min_errors:
            return self._expect_without_slot(number, day, rows) if periods == 1 else None
        if periods > 1 and len(slot.ordered) < 3:
            return None  # Only a gap that is regular, such as a weekend, has a usual size.
        center = slot.middle + self._level
        large = self._errors.large()
        below, above = self._distances(center, *large, rows)
        forecast = center + self._carried
        low, high = forecast - below, forecast + above
        if len(slot.ordered) > 3:
            # A value that this slot has had twice is not unusual. For example, Saturdays may vary more.
            low, high = min(low, slot.ordered[1] - below / 4), max(high, slot.ordered[-2] + above / 4)
        elif len(slot.ordered) == 2:
            # Either of the two may have been a fault.
            low, high = min(low, slot.ordered[0] - below / 2), max(high, slot.ordered[1] + above / 2)
        if len(self._outliers) > 2:
            # Outliers that keep coming are part of the series, such as a shop's busy days.
            outliers = sorted(
                [error for count, error in self._outliers if count > self._count - self._memory]
            )
            if len(outliers) > 2:
                low, high = min(low, forecast + 1.3 * outliers[2]), max(high, forecast + 1.3 * outliers[-3])
        if self._slots_per_day > 12:
            low, high = self._allow_clock_change(number, low, high, below / 2, above / 2)
        if self._monthly:
            less, change, more = self._monthly.change(day, number % self._slots_per_day)
            low, center, high = low + less, center + change, high + more
        # In a short history the tail may be a fault, which must not be called usual.
        tail, most = len(errors) // 20, 2 * max(large)
        less, more = max(errors[tail], -most), min(errors[-1 - tail], most)
        return self._band(low, less, center, more, high, number, day)

    def expect_roughly(self, at: float) -> Band | None:
        """A quick band that lies within the one from `expect`. None if only `expect` can tell."""
        number, day = self._cycle.place(at)
        slot = self._slots.get(number)
        if slot is None or len(self._errors.ordered) < self._min_errors:
            return None
        if self._monthly and any(self._monthly.change(day, number % self._slots_per_day)):
            return None
        center, back = slot.middle + self._level + self._shift, self._scale.back
        expected, center = back(center), center + self._carried
        return Band(back(center - self._closest), expected, expected, expected, back(center + self._closest))

    def add(self, at: float, value: float, *, periods: int = 1, accepted: bool = False) -> None:
        """`accepted` means that a person said the value is fine. The limits then include such values."""
        number, day = self._cycle.place(at)
        key, scaled = number if periods == 1 else (number, periods), self._scale.to(value) - self._shift
        slot = self._slots.get(key)
        self._count += 1
        if periods == 1:
            self._latest.append(scaled)
            is_needed = slot is None or len(self._errors.ordered) <= self._min_errors
            if is_needed and len(self._latest) == self._latest.maxlen:
                lowest, highest = min(self._latest), max(self._latest)
                if highest - lowest <= 0.4:
                    self._steady = self._count, lowest, median(self._latest), highest
        if slot is None:
            slot = self._slots[key] = _Slot()
        else:
            deviation = scaled - slot.middle
            error = deviation - self._level - self._carried
            if (
                self._calendar.country
                and len(slot.values) > 1
                and self._is_affected(day, self._calendar.is_day_off)
            ):
                return
            if accepted:
                self._accepted_errors.append(error)
            self._learn_error(day, number, error)
            # A few odd hours are a fault or a storm. They are a new level only once they have lasted a day.
            if not (self._is_frequent and 0 < abs(self._run) <= self._slots_per_day):
                self._learn_level(deviation)
        slot.add(scaled)

    def accept_level(self, at: float, value: float) -> None:
        """Moves all history to the level of `value`, because a person said that the change will last."""
        if slot := self._slots.get(self._cycle.place(at)[0]):
            self._shift = self._scale.to(value) - slot.middle - self._level
        elif self._latest:
            self._shift = self._scale.to(value) - median(self._latest)

    def _is_affected(self, day: int, is_off: Callable[[int], bool]) -> bool:
        """Whether the values of this day may differ because people were off."""
        if not self._calendar.country or self._cycle.period >= WEEK:
            return False
        is_today = is_off(day)
        if not (is_today or is_off(day - 1)):
            return False
        middles = [slot.middle for slot in self._slots.values()]
        is_steady = len(self._errors.ordered) > 20 and max(self._errors.large()) < 0.05
        if is_steady and len(middles) == 7 * self._slots_per_day and max(middles) - min(middles) < 0.08:
            return False  # What does not even follow the week does not depend on people.
        # A load often holds the previous day's data. It does not if Saturdays are quieter than Mondays.
        saturday, monday = (self._slots.get(self._cycle.place(noon)[0]) for noon in _SATURDAY_AND_MONDAY)
        return is_today or not (saturday and monday and saturday.middle < monday.middle - 0.1)

    def _allow_day_off(
        self, number: int, day: int, low: float, center: float, high: float
    ) -> tuple[float, float]:
        """A day off may be like any day of the week. On the holiday itself, it may be almost empty."""
        per_day = self._slots_per_day
        slots = (self._slots.get(number % per_day + weekday * per_day) for weekday in range(7))
        centers = [slot.middle + self._level for slot in slots if slot] or [center]
        may_be_empty = len(centers) < 7 or self._is_affected(day, self._calendar.is_holiday)
        lowest = center - 5 if may_be_empty else low + min(centers) - center
        return min(low, lowest), max(high, (high - center) * 0.75 + max(centers))

    def _learn_error(self, day: int, number: int, error: float) -> None:
        narrowest, run = self._tolerance.narrowest, self._run
        is_large = abs(error) > 0.7 * narrowest and self._errors.is_large(error)
        self._run = 0 if not is_large else max(run, 0) + 1 if error > 0 else min(run, 0) - 1
        if is_large and not run and not self._monthly.change(day, number % self._slots_per_day).high:
            self._outliers.append((self._count, error))
        if (is_large or self._monthly) and self._cycle.period < WEEK:
            self._monthly.add(day, number % self._slots_per_day, error if is_large else 0)
        if is_large and abs(self._run) > 1 and len(self._errors.ordered) >= 5:
            # Several large errors to one side are one fault, or a new level, so they count for little.
            error = copysign(min(abs(error), max(0.55 * narrowest, *self._errors.large())), error)
        self._errors.add(error)

    def _learn_level(self, deviation: float) -> None:
        self._deviations.append(deviation)
        ordered = sorted(self._deviations)
        middle = ordered[len(ordered) // 2]
        narrowest, _, level_weight, carryover = self._tolerance
        self._level = middle * level_weight
        # A busy day is often followed by another. But a large error may have been a fault.
        error, cap = 0 if self._run else deviation - self._level, narrowest / 2
        self._carried = carryover * (cap if error > cap else max(error, -cap))
        if len(ordered) == _VALUES_FOR_LEVEL and (ordered[0] > _WIDE_ABOVE or ordered[-1] < -_WIDE_ABOVE):
            # The change is large and has lasted, so all history moves with it.
            self._shift += middle
            self._deviations.clear()
            self._level = self._carried = 0.0

    def _distances(
        self, center: float, below: float, above: float, rows: float | None
    ) -> tuple[float, float]:
        """From the expected value to each limit, given a large error on each side."""
        narrowest, widening = self._tolerance.narrowest, self._tolerance.widening
        least_below = min(max(narrowest, widening * below), _WIDE_BELOW)
        least_above = min(max(narrowest, widening * above), _WIDE_ABOVE)
        chance = self._scale.chance(center + self._shift, rows)
        # In an unsettled week, the limits widen with the latest errors, but not towards a fault that goes on.
        recent = _limit(self._errors.recent(), 3)
        recent_below, recent_above = recent * (self._run > -3), recent * (self._run < 3)
        single, lasting = self._error_multiples
        below = _limit(below, lasting if self._run <= -2 else single)
        above = _limit(above, lasting if self._run >= 2 else single)
        return (
            self._width * max(least_below, chance, recent_below, below),
            self._width * max(least_above, chance, recent_above, above),
        )

    def _allow_clock_change(
        self, number: int, low: float, high: float, below: float, above: float
    ) -> tuple[float, float]:
        """When the clocks change, the morning's rise comes an hour earlier or later."""
        for neighbour in (number - 1, number + 1):
            if slot := self._slots.get(neighbour % (7 * self._slots_per_day)):
                center = slot.middle + self._level + self._carried
                low, high = min(low, center - below), max(high, center + above)
        return low, high

    def _expect_without_slot(self, number: int, day: int, rows: float | None) -> Band | None:
        """A series that has been steady needs no history for the slot."""
        if self._steady is None or self._count > self._steady[0] + len(self._latest):
            return None
        _, lowest, center, highest = self._steady
        spread = (highest - lowest) / 2.2
        below, above = self._distances(center, spread, spread, rows)
        return self._band(
            center - below, lowest - center, center, highest - center, center + above, number, day
        )

    def _band(
        self, low: float, less: float, center: float, more: float, high: float, number: int, day: int
    ) -> Band:
        """`less` and `more` are the errors at the ends of the usual range."""
        for error in self._accepted_errors:
            margin = abs(error) / 8
            low, high = min(low, center + error - margin), max(high, center + error + margin)
        usual_low = max(low, center + less) if less < 0 else center
        usual_high = min(high, center + more) if more > 0 else center
        if self._is_affected(day, self._calendar.is_day_off):
            low, high = self._allow_day_off(number, day, low, center, high)
        back, shift = self._scale.back, self._shift
        return Band(
            -inf if self._direction == "high" else back(low + shift),
            back(usual_low + shift),
            back(center + shift),
            back(usual_high + shift),
            inf if self._direction == "low" else back(high + shift),
        )
