"""Joins the changes of a table's size into loads, and learns what each load should bring."""

from collections import deque
from dataclasses import dataclass
from math import inf

from common.baselines.calendar import DAY, WEEK
from common.baselines.patterns import Pattern, Size
from common.baselines.values import Band, Baseline, Feedback, median


@dataclass(slots=True)
class Load:
    """One change of size, or several that belong together."""

    before: Size  # the last look before it
    first_seen: float
    at: float  # the time that decides its slot
    complete_at: float  # after this, no more parts are expected
    periods: int  # more than 1 after a gap in the looks, which may hold several loads
    band: Band | None
    is_rough: bool  # the band is from `expect_roughly`
    missing_before: float  # rows that earlier loads lacked, which this one may bring
    value: float = 0  # the rows that it added. For a table that is rebuilt, the total size
    last_seen: float = 0  # the look that saw its latest part
    fills_period: bool = False  # from the look before it to its latest part, a whole period has passed
    is_judged: bool = False
    feedback: Feedback | None = None

    @property
    def brought_missing_rows(self) -> bool:
        return bool(self.band and 0 < self.missing_before < 2 * (self.value - self.band.expected))


class Loads:
    """A load is learned from only when the next one starts, because more parts or feedback may come."""

    def __init__(self, pattern: Pattern, baseline: Baseline) -> None:
        self._is_appended, self._period, self._baseline = pattern.is_appended, pattern.cycle.period, baseline
        self.current: Load | None = None
        self._durations: deque[float] = deque([0, 0], maxlen=20)  # from the first part to the last
        self._windows: deque[float] = deque(maxlen=5)  # between the looks before and after a load's start
        self._missing, self._missing_until = 0.0, -inf

    def continues(self, previous: Size, size: Size) -> bool:
        """Whether a change is a later part of the current load, or a rerun, and not the next load."""
        load, period = self.current, self._period
        if load is None:
            return False
        if size.at - load.first_seen <= period / 4:
            return True
        if load.fills_period or size.at - previous.at > 0.8 * period:
            return False
        if previous.at == load.last_seen:
            return (previous.at + size.at) / 2 - load.before.at < period
        return size.at - load.first_seen < 0.6 * period

    def start(self, previous: Size, size: Size, skipped: int, *, roughly: bool) -> None:
        """`skipped` is the number of loads that did not come before this one."""
        # The longest duration may have been a rerun.
        complete_at = size.at + (sorted(self._durations)[-2] if any(self._durations) else 0)
        at = size.at
        if earlier := self.current:
            self._learn(earlier)
            if earlier.fills_period and earlier.last_seen == previous.at:
                # The table may grow all the time, so an early look sees only a part.
                at = max(at, previous.at + 0.9 * self._period)
                complete_at = max(complete_at, at)
        periods = self._periods(size.at - previous.at)
        band = self._baseline.expect_roughly(at) if roughly and periods == 1 else None
        is_rough = band is not None
        band = band or self._baseline.expect(at, periods=periods)
        if periods > 1:
            band = band or self._expect_after_gap(size.at, periods)
        elif band and skipped and self._is_appended:
            self._add_missing(skipped * band.expected, size.at)
        missing = self._missing if size.at <= self._missing_until else 0
        self.current = Load(previous, size.at, at, complete_at, periods, band, is_rough, missing)

    def add_part(self, previous: Size, size: Size) -> Load:
        load = self.current
        assert load
        load.value = load.value + size.value - previous.value if self._is_appended else size.value
        load.last_seen = size.at
        # The next look would be further from the end of the period than this one is.
        load.fills_period = size.at - load.before.at + (size.at - previous.at) / 2 >= self._period
        if load.is_rough and load.band and not load.band.low < load.value < load.band.high:
            load.band, load.is_rough = self._baseline.expect(load.at), False
        return load

    def limits(self, load: Load, band: Band) -> tuple[float, float]:
        low, high = band.low, band.high
        if load.missing_before:
            high *= 1 + load.missing_before / max(band.expected, 1)
        if self._period < DAY and self._is_appended and load.fills_period and load.periods == 1:
            # A table that grows all the time adds more between looks that are further apart.
            share = (load.last_seen - load.before.at) / self._period
            low, high = low * min(share, 1), high * max(share, 1)
        return low, high

    def _periods(self, window: float) -> int:
        """How many loads may have come in the time between two looks."""
        periods = window / self._period
        # A short gap matters too, if looks are usually frequent: it may hide two loads, or a load's day.
        is_gap = periods >= 1.5 or (periods > 0.4 and self._windows and window > 2.5 * median(self._windows))
        self._windows.append(window)
        return max(2, round(periods)) if is_gap and self._is_appended else 1

    def _expect_after_gap(self, at: float, periods: int) -> Band | None:
        """A gap in the looks holds an unknown number of loads: at least one, and perhaps all."""
        slots = min(periods + 1, max(1, WEEK // self._period))
        bands = [band for back in range(slots) if (band := self._baseline.expect(at - back * self._period))]
        if not bands:
            return None
        expected = sum(band.expected for band in bands) / len(bands) * periods
        highest = max(band.high for band in bands) * (periods + 1)
        return Band(min(band.low for band in bands), expected, expected, expected, highest)

    def _learn(self, load: Load) -> None:
        self._durations.append(load.last_seen - load.first_seen)
        if load.missing_before and load.brought_missing_rows:
            self._missing = 0
            return
        if load.band and self._is_appended and load.value < load.band.low:
            self._add_missing(load.band.expected - load.value, load.last_seen)
        is_short_gap = load.periods > 1 and load.first_seen - load.before.at < 1.5 * self._period
        if not (is_short_gap or (load.feedback and load.feedback == Feedback.FAULT)):
            self._baseline.add(load.at, load.value, periods=load.periods, accepted=bool(load.feedback))

    def _add_missing(self, rows: float, at: float) -> None:
        """Missing rows may come with one of the next few loads, which is then not too large."""
        self._missing = rows + (self._missing if at <= self._missing_until else 0)
        self._missing_until = at + 3.5 * self._period
