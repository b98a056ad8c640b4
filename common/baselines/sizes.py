"""Judges each look at a table's size against the table's own history.

A table that is appended to is judged by the rows that each load adds. A table that is rebuilt, or that often
has rows deleted, is judged by its total size. Both are also judged by whether their size changes when it
usually does.

Of several looks in a row that saw the same size, only the first and the last matter for later judgements.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from itertools import groupby, islice, pairwise
from math import ceil, inf
from typing import NamedTuple

from common.baselines.arrivals import Due
from common.baselines.calendar import DAY, WEEK, Calendar, Cycle
from common.baselines.loads import Load, Loads
from common.baselines.patterns import Pattern, Size, find_pattern
from common.baselines.pauses import Pauses
from common.baselines.scales import CountScale
from common.baselines.values import (
    HISTORY,
    LIMIT_WIDTH,
    Band,
    Baseline,
    Direction,
    Feedback,
    Options,
    Sensitivity,
    Tolerance,
)

LEARNING_TIME = 14 * DAY
_MIN_HISTORY = 5 * DAY  # before this, even a large drop may be how the table works
# The size of a load varies a lot from day to day, and a busy week soon ends.
_LOAD = Tolerance(narrowest=0.57, widening=0, level_weight=0.8, carryover=0.35)
_TOTAL = Tolerance(narrowest=0.14, widening=12, level_weight=1)


class State(StrEnum):
    LEARNING = "learning"
    NORMAL = "normal"
    SMALL_LOAD = "small_load"
    LARGE_LOAD = "large_load"
    UNCHANGED = "unchanged"
    SHRANK = "shrank"
    GREW = "grew"


# For the code that runs for every size: an enum's member takes five times as long to look up.
_NORMAL, _SHRANK = State.NORMAL, State.SHRANK
_QUIET = (State.LEARNING, State.NORMAL)
_LACKS_ROWS = (State.SMALL_LOAD, State.UNCHANGED)


class Judgement(NamedTuple):
    """The table's state after one look. A look that finds nothing new repeats the previous finding."""

    at: float
    state: State
    value: float
    is_load: bool = False  # whether `value` and `band` are the rows that a load added, or else the total size
    band: Band | None = None
    loaded_at: float | None = None  # the look that first saw this load or total
    slot: tuple[Cycle, float] | None = None  # if `band` is for a slot such as Tuesdays: a time in that slot
    # On the first normal load after a small or missing one: whether it included the missing rows.
    missing_rows_came: bool | None = None
    due: Due | None = None  # for UNCHANGED: when the change was due
    learning_until: float | None = None

    @property
    def is_anomaly(self) -> bool:
        return self.state not in _QUIET


class AlertPeriod(NamedTuple):
    opened_at: float
    closed_at: float | None


def judge_sizes(
    sizes: Sequence[Size],
    calendar: Calendar,
    sensitivity: Sensitivity = "medium",
    direction: Direction = "both",
    watched_since: float = -inf,
) -> list[Judgement]:
    """One judgement for each size, from that size and the earlier ones. The sizes must be in time order.

    A table that shrank over a week before `watched_since` is taken as it is, because nobody was asked.
    """
    judges = _follow(sizes, Options(calendar, sensitivity, direction), watched_since)
    return [judge.judgement_at(size) for size, judge in zip(sizes, judges, strict=False)]


def judge_newest(
    sizes: Sequence[Size],
    calendar: Calendar,
    sensitivity: Sensitivity = "medium",
    direction: Direction = "both",
    watched_since: float = -inf,
) -> tuple[Judgement, float | None]:
    """The last of `judge_sizes`, and the earliest time at which the same size could be judged otherwise."""
    *_, judge = _follow(sizes, Options(calendar, sensitivity, direction), watched_since, skim=True)
    return judge.judgement_at(sizes[-1]), judge.next_review()


def _follow(
    sizes: Sequence[Size], options: Options, watched_since: float, *, skim: bool = False
) -> Iterator["_Judge"]:
    """Yields the judge after each size. When the table's pattern changes, a new judge takes over.

    With `skim`, only the judgements of the last few loads are complete, which is quicker.
    """
    if not sizes:
        return
    latest_changes = (
        sizes[i].at for i in range(len(sizes) - 1, 0, -1) if sizes[i].value != sizes[i - 1].value
    )
    skim_before = next(islice(latest_changes, 1, None), -inf) if skim else -inf
    judge = _Judge(sizes[0], Pattern(), options, watched_since, skim_before)
    changes: list[tuple[Size, Size]] = []
    next_review = 3
    yield judge
    for index, (previous, size) in enumerate(pairwise(sizes), 1):
        if size.value != previous.value:
            # The pattern is found without the newest size, so that a fault cannot change how it is judged.
            if len(changes) >= next_review and judge.judgement.state != State.SHRANK:
                next_review = len(changes) + min(len(changes) // 2 + 1, max(40, WEEK // judge.period))
                if not judge.pattern.is_like(pattern := find_pattern(changes[-2000:])):
                    first = bisect_right(sizes, previous.at - HISTORY, hi=index, key=lambda size: size.at)
                    first = max(0, first - 1)
                    judge = judge.with_pattern(pattern, sizes[first:index])
            changes.append((previous, size))
        judge.add(previous, size)
        yield judge


def with_feedback(sizes: Sequence[Size], closings: Iterable[tuple[float, Feedback]]) -> list[Size]:
    """Adds a size for each time that a person closed the table's alert, with what they said."""
    sizes = list(sizes)
    for at, feedback in closings:
        index = bisect_right(sizes, at, key=lambda size: size.at)
        if index:
            last = sizes[index - 1]
            # Unless the next look saw the same size, the size is known only at the last look.
            is_known = index < len(sizes) and sizes[index].value == last.value
            sizes.insert(index, Size(at if is_known else last.at, last.value, feedback))
    return sizes


def alert_periods(judgements: Iterable[Judgement]) -> list[AlertPeriod]:
    """A table has an open alert exactly while its latest judgement is an anomaly."""
    periods: list[AlertPeriod] = []
    for is_anomaly, group in groupby(judgements, key=lambda judgement: judgement.is_anomaly):
        if is_anomaly:
            periods.append(AlertPeriod(next(group).at, None))
        elif periods:
            periods[-1] = periods[-1]._replace(closed_at=next(group).at)
    return periods


def is_news(earlier: str, state: str) -> bool:
    """Whether an open alert pages again, because the table now has another kind of problem."""
    return state != earlier and not (earlier in _LACKS_ROWS and state in _LACKS_ROWS)


class _Judge:
    """Judges sizes one by one, for a table whose pattern is known."""

    def __init__(
        self, first: Size, pattern: Pattern, options: Options, watched_since: float, skim_before: float
    ) -> None:
        self.pattern, self.period, self._is_appended = pattern, pattern.cycle.period, pattern.is_appended
        self._options, self._watched_since, self._skim_before = options, watched_since, skim_before
        self._skims_until = skim_before - 2 * self.period
        self._baseline = Baseline(
            pattern.cycle, CountScale(), _LOAD if self._is_appended else _TOTAL, options
        )
        self._loads, self._pauses = Loads(pattern, self._baseline), Pauses(pattern, self._baseline, options)
        self._first_at = self._last_change = first.at
        self._usual_drops: deque[float] = deque([0, 0], maxlen=6)  # as shares of the size
        self._last_drop = first, first  # the looks before and after the table last shrank
        self.judgement = self._without_band(first)

    def with_pattern(self, pattern: Pattern, sizes: Sequence[Size]) -> "_Judge":
        """A judge that has learned from the same sizes with another pattern."""
        judge = _Judge(sizes[0], pattern, self._options, self._watched_since, self._skim_before)
        for previous, size in pairwise(sizes):
            judge.add(previous, size)
        # The past must not raise an alert that it did not raise at the time, or end one.
        if judge.judgement.state == State.SHRANK:
            judge._accept_size(sizes[-1])
        judge.judgement = self.judgement
        return judge

    def add(self, previous: Size, size: Size) -> None:
        value, earlier = size.value, previous.value
        if self.judgement.state is _SHRANK:
            self._follow_drop(previous, size)
        elif value == earlier:
            self._no_change(size)
        elif value < earlier and self._is_appended:
            self._drop(previous, size)
        else:
            self._change(previous, size)
        if value != earlier:
            self._last_change = size.at
        if size.feedback:
            self._take_feedback(size)

    def judgement_at(self, size: Size) -> Judgement:
        return self.judgement if self.judgement.at == size.at else Judgement(size.at, *self.judgement[1:])

    def next_review(self) -> float | None:
        """The earliest time at which a look that finds no change could alter the state."""
        if self.judgement.state == State.SHRANK:
            accepted_at = self._last_drop[1].at + WEEK
            return accepted_at if accepted_at < self._watched_since else None
        load, times = self._loads.current, [self.judgement.learning_until]
        if load and load.band and not load.is_judged:
            times.append(load.complete_at)
        if self.judgement.state != State.UNCHANGED and (due := self._pauses.due()):
            times.append(due.deadline)
        return min((time for time in times if time is not None), default=None)

    def _skims(self, size: Size) -> bool:
        """Whether this look is so old that only what it teaches matters, and not how it is judged."""
        return size.at < self._skims_until and not size.feedback

    # Loads

    def _change(self, previous: Size, size: Size) -> None:
        if not self._loads.continues(previous, size):
            if self._is_stray(previous, size):
                return
            self._loads.start(previous, size, self._pauses.skipped_loads(size.at), roughly=self._skims(size))
            self._pauses.add(size.at, previous.at, size.value - previous.value)
        load = self._loads.add_part(previous, size)
        self._judge_load(load, size, load.is_judged or load.fills_period or size.at >= load.complete_at)

    def _is_stray(self, previous: Size, size: Size) -> bool:
        """A few rows that come when no load is due, such as a correction by hand, are not a load."""
        load = self._loads.current
        if not (self._is_appended and load and size.value - previous.value < load.value / 10):
            return False
        was_idle = previous.at > self._last_change
        return bool(
            was_idle and self._pauses.due() and not self._pauses.may_be_due(size.at + self.period / 24)
        )

    def _no_change(self, size: Size) -> None:
        load = self._loads.current
        if load and not load.is_judged and load.band and size.at >= load.complete_at:
            self._judge_load(load, size, is_complete=True)
        if self._skims(size) or self.judgement.state in (State.UNCHANGED, State.SHRANK):
            return
        if due := self._pauses.overdue(size.at):
            self.judgement = Judgement(
                size.at, State.UNCHANGED, size.value, loaded_at=self._last_change, due=due
            )
        elif self.judgement.state == State.LEARNING:
            self.judgement = self._without_band(size)

    def _judge_load(self, load: Load, size: Size, is_complete: bool) -> None:
        if load.band is None:
            self._judge_without_band(load.before, size)
            return
        was, came, (low, high) = self.judgement, None, self._loads.limits(load, load.band)
        if load.value > high:
            state = State.LARGE_LOAD if self._is_appended else State.GREW
        elif not is_complete and (load.value < low or was.state in (State.LARGE_LOAD, State.GREW)):
            return  # More parts may come, so the state stays as it is.
        elif load.value < low:
            state = State.SMALL_LOAD if self._is_appended else State.SHRANK
        else:
            state = _NORMAL
            # After a gap in the looks, it is unknown which loads the new rows belong to.
            if was.state in _LACKS_ROWS and self._is_appended and load.periods == 1:
                came = load.is_judged or load.brought_missing_rows  # if it was judged, this is a rerun
            elif was.loaded_at == load.first_seen and was.missing_rows_came is not None:
                came = was.missing_rows_came or load.brought_missing_rows
        if state is _SHRANK:
            self._last_drop, self._loads.current = (load.before, size), None
        load.is_judged = is_complete
        slot = (self.pattern.cycle, load.at) if load.periods == 1 else None
        self.judgement = Judgement(
            size.at, state, load.value, self._is_appended, load.band, load.first_seen, slot, came
        )

    def _judge_without_band(self, before: Size, size: Size) -> None:
        """With no usual load or size, a table still should not lose most of its rows, or suddenly double."""
        if self._judge_drop(before, size, allowed=0.6):
            return
        earlier_steps, limit = list(self._pauses.steps)[:-1], 1.9 * before.value
        is_sudden = size.value > limit >= 200 and size.value - before.value > 3 * max(
            earlier_steps, default=0
        )
        if is_sudden and size.at - self._first_at >= LEARNING_TIME and self._options.direction != "low":
            band = Band(-inf, before.value, before.value, before.value, limit)
            self.judgement = Judgement(size.at, State.GREW, size.value, band=band, loaded_at=size.at)
        else:
            self.judgement = self._without_band(size)

    def _without_band(self, size: Size) -> Judgement:
        load, until = self._loads.current, self._first_at + LEARNING_TIME
        if self.period >= WEEK and load and not load.band:
            until = max(until, self._baseline.ready_at(load.first_seen))
        if size.at < until:
            return Judgement(size.at, State.LEARNING, size.value, learning_until=until)
        return Judgement(size.at, State.NORMAL, size.value)

    # Lost rows

    def _drop(self, previous: Size, size: Size) -> None:
        """A table that is appended to has lost rows."""
        self._pauses.add(size.at, previous.at, None)
        load, is_learning = self._loads.current, size.at - self._first_at < LEARNING_TIME
        if load and self.judgement.state in (State.LARGE_LOAD, State.GREW):
            # The surplus rows are being removed, so only a loss beyond them is a drop.
            previous, self._loads.current = load.before, None
            self.judgement = Judgement(size.at, State.NORMAL, size.value)
        allowed = 0.35 if is_learning else 0.1
        if load and load.band and not is_learning:
            # In a large table, 1% can be many days of loads. So the limit is the loads of two days.
            two_days = 2 * load.band.expected * max(1, DAY / self.period)
            allowed = min(allowed, max(two_days / max(previous.value, 1), 0.001))
        if self._judge_drop(previous, size, allowed):
            return
        if size.value < previous.value:
            self._usual_drops.append(1 - size.value / previous.value)
        if not self.judgement.band:
            self.judgement = self._without_band(size)

    def _judge_drop(self, before: Size, size: Size, allowed: float) -> bool:
        """If the table lost more than the `allowed` share, and more than it often does, it has shrunk."""
        if size.at - self._first_at < _MIN_HISTORY or self._options.direction == "high":
            return False
        usual = sorted(self._usual_drops)[-2]
        allowed = max(allowed * LIMIT_WIDTH[self._options.sensitivity], 1.2 * usual)
        # A few rows mean nothing. An empty table does, unless it is often emptied.
        low = max(min(ceil(before.value * (1 - allowed)), before.value - 5), min(before.value, usual < 1))
        if size.value >= low:
            return False
        band = Band(low, before.value, before.value, before.value, inf)
        self.judgement = Judgement(size.at, State.SHRANK, size.value, band=band, loaded_at=size.at)
        self._last_drop = before, size
        return True

    def _follow_drop(self, previous: Size, size: Size) -> None:
        """A table that shrank stays that way until its size returns, or someone accepts it."""
        was, (before, after) = self.judgement, self._last_drop
        assert was.band
        if size.value != previous.value:
            self._pauses.add(size.at, previous.at, None)
            band = (was.slot and self._baseline.expect(size.at)) or was.band
            # A holiday's lower limit does not show that the rows are back.
            if size.value >= max(band.low, min(was.band.low, band.expected / 2)):
                if self._is_appended and size.value - previous.value < (before.value - after.value) / 2:
                    # Ordinary loads refilled it, as after a regular purge.
                    self._usual_drops.append(1 - after.value / before.value)
                self._loads.current = None
                self.judgement = Judgement(size.at, State.NORMAL, size.value, False, band, size.at, was.slot)
                return
            self.judgement = was._replace(value=size.value)
        if after.at + WEEK < min(size.at, self._watched_since):
            self._accept_size(size)

    # What people said

    def _take_feedback(self, size: Size) -> None:
        state, is_accepted = self.judgement.state, size.feedback == Feedback.EXPECTED
        if is_accepted and state in (State.SHRANK, State.GREW):
            self._accept_size(size)
        elif state == State.UNCHANGED:
            self._pauses.feedback = size.feedback
            if is_accepted:
                self.judgement = Judgement(size.at, State.NORMAL, size.value)
        elif self._loads.current and state in (State.SMALL_LOAD, State.LARGE_LOAD, State.GREW):
            # An odd load is in the past, so once someone has dealt with it, it must not page again.
            self._loads.current.feedback = size.feedback
            self.judgement = Judgement(size.at, State.NORMAL, size.value)

    def _accept_size(self, size: Size) -> None:
        before, after = self._last_drop
        if self.judgement.state == State.SHRANK and after.value < before.value:
            self._usual_drops.extend([1 - after.value / before.value] * 2)  # Twice makes it usual.
        if not self._is_appended:
            self._baseline.accept_level(size.at, size.value)
        self.judgement, self._loads.current = Judgement(size.at, State.NORMAL, size.value), None
