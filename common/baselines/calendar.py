"""The times at which data is expected to differ: hours, weekdays and public holidays.

A day is a number here: the days since 1 January 1970, in UTC.
"""

import re
from calendar import monthrange
from collections import Counter
from collections.abc import Sequence
from datetime import date
from functools import cache, lru_cache
from typing import NamedTuple

MINUTE = 60
HOUR = 60 * MINUTE
DAY = 24 * HOUR
WEEK = 7 * DAY
MONTH = 30 * DAY

_FIRST_DAY = date(1970, 1, 1).toordinal()
_PERIODS = (HOUR, 2 * HOUR, 3 * HOUR, 4 * HOUR, 6 * HOUR, 8 * HOUR, 12 * HOUR, DAY, 2 * DAY, WEEK, MONTH)


class Calendar(NamedTuple):
    country: str = ""  # such as "US". Without one, there are no holidays

    def days_after_holiday(self, day: int) -> int | None:
        """0 on a holiday, 1 on the day after one, and otherwise None."""
        return _days_after_holiday(self.country, day) if self.country else None

    def is_holiday(self, day: int) -> bool:
        return self.days_after_holiday(day) == 0

    def is_day_off(self, day: int) -> bool:
        """Whether it is a holiday, or a day that many people take off because of one."""
        return bool(self.country) and _is_day_off(self.country, day)


class Cycle(NamedTuple):
    """Divides the week into slots, so that a value is compared with others from the same time of the week."""

    period: int = DAY  # the usual time between values
    usual_time: float = DAY / 2  # how far into a slot's hour or day the values usually come

    @classmethod
    def of(cls, times: Sequence[float], gap: float) -> "Cycle":
        """The cycle of values that came at these times, usually `gap` seconds apart."""
        period = _nearest_period(gap) if gap else DAY
        length = min(period, DAY)
        quarters = Counter(at % length * 4 // length for at in times[-15:])
        return cls(period, (max(quarters, key=quarters.__getitem__, default=0) + 0.5) * length / 4)

    def place(self, at: float) -> tuple[int, int]:
        """The slot and the day. A load that comes at about midnight always counts for the same day."""
        period, usual_time = self
        length = min(DAY, period)
        number = round((at - usual_time) / length)
        return number % (WEEK // length) if period < WEEK else 0, number * length // DAY


@lru_cache(maxsize=1024)
def _nearest_period(gap: float) -> int:
    return min(_PERIODS, key=lambda period: max(period / gap, gap / period))


def date_of(day: int) -> date:
    return date.fromordinal(min(max(_FIRST_DAY + day, 1), date.max.toordinal()))


def month_length(day: int) -> int:
    today = date_of(day)
    return monthrange(today.year, today.month)[1] * DAY


@cache
def countries() -> dict[str, str]:
    """The name of each country whose holidays are known, by its two-letter code."""
    from holidays.registry import COUNTRIES

    # The library has only the names of its classes, such as DRCongo and TrinidadAndTobago.
    words = re.compile(r"(?<=[a-z])(?<!Mc)(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
    names = {
        code: re.sub(r" (And|Of|The)(?= )", lambda word: word[0].lower(), words.sub(" ", name))
        for name, code, *_ in COUNTRIES.values()
    }
    return dict(sorted(names.items(), key=lambda item: item[1]))


@lru_cache(maxsize=4096)
def _days_after_holiday(country: str, day: int) -> int | None:
    return next((offset for offset in (0, 1) if _is_holiday(country, day - offset)), None)


@lru_cache(maxsize=4096)
def _is_day_off(country: str, day: int) -> bool:
    holidays = [offset for offset in range(-7, 9) if _is_holiday(country, day + offset)]
    # A Monday or a Friday between a holiday and the weekend
    is_bridge = {0: 1, 4: -1}.get(date_of(day).weekday()) in holidays
    # From the eve of one holiday until another that follows within a week, as at the end of the year
    is_between = any(
        first <= 1 and last >= 0 and 3 < last - first <= 7 for first in holidays for last in holidays
    )
    return 0 in holidays or is_bridge or is_between


def _is_holiday(country: str, day: int) -> bool:
    today = date_of(day)
    return today in _holidays(country, today.year)


@lru_cache(maxsize=64)
def _holidays(country: str, year: int) -> frozenset[date]:
    import holidays  # slow to import, and most processes never need it

    return frozenset(holidays.country_holidays(country, years=year))
