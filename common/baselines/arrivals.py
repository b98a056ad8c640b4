"""Learns when something that repeats is due next, such as a job's run or a table's load.

To predict the wait after the latest arrival, it looks at the same moment in earlier weeks and days, and takes
the usual wait from there. So it needs no model of weekends or working hours. The deadline is later than the
prediction by a multiple of its own past delays.
"""

from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from common.baselines.calendar import DAY, HOUR, MINUTE, WEEK, Calendar, date_of, month_length
from common.baselines.values import LIMIT_WIDTH, Sensitivity, gaps_between, median

_DELAYS_KEPT = 60
_GAPS_FOR_PERIOD = 40


class Due(NamedTuple):
    usual: float  # when the next arrival usually comes
    deadline: float  # after this, it is late
    period: float  # the usual time between arrivals


def usual_period(times: Sequence[float]) -> float:
    """The usual gap between the latest times. A little above the median, so that reruns do not shorten it."""
    gaps = sorted(gaps_between(times[-_GAPS_FOR_PERIOD - 1 :]))
    return gaps[len(gaps) * 6 // 10] if gaps else 0.0


class Arrivals:
    """Give it the times in order, with `add`. `due` then says when the next one should come."""

    def __init__(self, calendar: Calendar, sensitivity: Sensitivity = "medium") -> None:
        self._calendar, self._width = calendar, LIMIT_WIDTH[sensitivity]
        self.period = 0.0
        self._all_times: list[float] = []
        self._times: list[float] = []  # without extra arrivals
        self._predicted = inf  # the next arrival, going by earlier weeks and days
        self._drifts: deque[float] = deque([0, 0, 0], maxlen=3)  # how much later than that the last few came
        self._usual = inf  # the prediction, corrected by what the latest arrivals show
        self._delays: deque[float] = deque(maxlen=_DELAYS_KEPT)
        self._windows: deque[float] = deque(
            maxlen=5
        )  # how long before they were seen the last few could come
        # Keyed by the days after a holiday (0 or 1), and by whether something arrived on that day.
        self._holidays: Counter[tuple[int, bool]] = Counter()

    def is_extra(self, at: float) -> bool:
        """Whether an arrival at this time only follows up the previous one, as a rerun does."""
        margin = self.period / 3
        return len(self._times) > 1 and at < self._times[-1] + margin and at < self._usual - margin

    def add(self, at: float, after: float | None = None, *, learn: bool = True) -> None:
        """`at` is when it was seen. If it is only known to have come since an earlier look, that is `after`.

        Pass `learn=False` if the delay says nothing about the future, for example after a confirmed outage.
        """
        all_times, times, windows = self._all_times, self._times, self._windows
        if all_times and at <= all_times[-1]:
            return
        is_extra = self.is_extra(at)
        all_times.append(at)
        if (count := len(all_times)) <= 16 or count % 8 == 0:
            self.period = usual_period(all_times)
        if is_extra:
            return
        if after is not None:
            # After a gap in the looks, it is unknown whether the arrival was late.
            window = at - after
            if learn and windows and window > 2.5 * windows[-1]:
                learn = window <= 2.5 * max(windows)
            windows.append(window)
        if learn and len(times) > 1:
            self._learn_delay(at)
        times.append(at)
        if len(times) > 1:
            self._predicted = at + self._usual_wait(at)
            self._usual = self._at_usual_hour(self._predicted + sorted(self._drifts)[1])

    @property
    def is_learning(self) -> bool:
        return self.learning_until is not None or not self.period

    @property
    def learning_until(self) -> float | None:
        """About when it will have learned enough. None once it has, and before the second arrival."""
        needed = (1 if self.period > 8 * DAY else 2 if self.period > 5 * DAY else 4) - len(self._delays)
        return self._times[-1] + needed * self.period if needed > 0 and self.period else None

    def may_be_late(self, at: float) -> bool:
        """A quick test. If it is false, no deadline has passed at this time."""
        return at > self._usual - max(self._windows, default=0) / 12

    def due(self) -> Due | None:
        """None while it is learning, and if the arrivals have no rhythm."""
        if self.is_learning:
            return None
        period, recent = self.period, list(self._delays)[-20:]
        on_time = max(period / 4, MINUTE)
        if sum([abs(delay) <= on_time for delay in recent]) < 0.65 * len(recent):
            return None
        usual = self._usual
        for _ in range(3):
            if self._rests_on_holiday(usual):
                usual += self._usual_wait(usual)
        grace = self._width * self._grace(usual - self._times[-1])
        if self._windows:
            # It came some time before it was seen. So if looks are rare, the usual look is already late.
            window = min(median(self._windows), period)
            never_skips = len(self._delays) >= 24 and max(self._delays) < period / 2
            if window > 3 * HOUR or (window > 0.75 * period and never_skips):
                # A look that is much earlier than those have ever been is not the usual look.
                early = min(window / 12, 5 * MINUTE + 2 * max(0, -min(self._delays)))
                grace = max(grace - window * 0.6, -early)
        return Due(usual, usual + grace, period)

    def _grace(self, wait: float) -> float:
        period, delays = self.period, self._delays
        # A change of the clocks moves a schedule by an hour.
        clock_change = 1.25 * HOUR if wait > 1.5 * HOUR else 0
        share = period / 12 if period > 8 * DAY else min(period / 12, 6 * HOUR)
        shortest = max(share, clock_change, min(period, HOUR / 2), 15 * MINUTE)
        skipped = [delay for delay in delays if delay >= 0.75 * period]
        if len(skipped) >= max(3, len(delays) / 10):
            # It often skips a turn, so only a much longer wait than before means something.
            return max(shortest, 1.5 * max(skipped) + period / 2)
        longest = max(period / 5, min(2 * period, 2 * HOUR), shortest)
        worst = max([delay for delay in delays if delay < 0.75 * period], default=0)
        grace = min(max(shortest, 2 * worst), longest)
        # If the last one was late, the schedule may have moved.
        return max(grace, delays[-1] + shortest) if delays[-1] < 0.75 * period else grace

    def _learn_delay(self, at: float) -> None:
        usual = self._usual
        offset = self._holiday_offset(usual)
        if offset is not None:
            has_arrived = at - usual < 0.75 * self.period
            self._holidays[offset, has_arrived] += 1
            if not has_arrived:
                return
        self._delays.append(at - usual)
        if abs(at - self._predicted) < 0.75 * self.period:
            self._drifts.append(at - self._predicted)

    def _at_usual_hour(self, predicted: float) -> float:
        """A daily arrival is not due before its usual hour, whatever a rerun or an old schedule suggests."""
        if not 0.9 * DAY < self.period < 1.1 * DAY:
            return predicted
        # After a weekend, an old schedule can mislead by more than half a day.
        latest = 0.75 * DAY if predicted - self._times[-1] > 1.5 * DAY else DAY / 2
        end = predicted + latest
        shifts = sorted([latest - (end - time) % DAY for time in self._times[-5:]])
        shift = shifts[len(shifts) // 2]
        return predicted + shift if shift > 0 else predicted

    def _usual_wait(self, after: float) -> float:
        if 28.5 * DAY < self.period < 32 * DAY:
            # From the end of one month, the wait is as long as the next month.
            return month_length(int(after // DAY) + 4)
        if self.period > 8 * DAY:
            return self.period
        wait = self._usual_earlier_wait(after, WEEK, 5)
        # The weekly waits know the weekends. If they are few or short, the daily ones are a better guide.
        if self.period < 1.5 * DAY and (wait < 0.9 * self.period or after - self._times[0] < 3 * WEEK):
            wait = max(wait, self._usual_earlier_wait(after, DAY, 7))
        return wait or self.period

    def _usual_earlier_wait(self, after: float, cycle: float, count: int) -> float:
        """The median wait from the same moment in the last `count` days or weeks. 0 if there is none."""
        times, margin, waits = self._times, self.period / 3, []
        first, last, longest = times[0] - margin, times[-1] - margin, WEEK + margin
        for _ in range(count):
            after -= cycle
            if first <= after < last:
                following = bisect_right(times, after + margin)
                # A gap of over a week was an outage, and no part of a weekly rhythm.
                if (time := times[following]) - times[following - 1] < longest:
                    waits.append(time - after)
        waits.sort()
        return waits[len(waits) // 2] if waits else 0

    def _holiday_offset(self, at: float) -> int | None:
        if not self._calendar.country or self.period > 1.5 * DAY:
            return None
        offset = self._calendar.days_after_holiday(int(at // DAY))
        return offset if offset in (0, 1) else None

    def _rests_on_holiday(self, at: float) -> bool:
        """What rests on weekends probably rests on holidays too, until a holiday shows otherwise."""
        offset = self._holiday_offset(at)
        if offset is None:
            return False
        arrived, rested = self._holidays[offset, True], self._holidays[offset, False]
        recent = self._times[bisect_right(self._times, at - 3 * WEEK) :]
        weekdays = {date_of(day).weekday() for day in {int(time // DAY) for time in recent}}
        if len(weekdays) < 7 and at - self._times[0] > WEEK:
            # If it rests on Sunday and Monday, it works on the previous day's data.
            return bool(rested) or (not arrived and offset == (0 if 0 in weekdays else 1))
        return rested > max(arrived, 1)
