"""Explains judgements. Each text follows the name of its subject, such as a table."""

from collections.abc import Callable
from datetime import UTC, datetime, time, timedelta
from math import floor, isfinite, log10

from common.baselines.arrivals import Due
from common.baselines.calendar import DAY, HOUR, MINUTE, WEEK, Cycle, date_of
from common.baselines.metrics import ValueJudgement
from common.baselines.sizes import Judgement, State
from common.baselines.values import Band
from common.formatting import format_quantity, format_utc, period_in_words

_MISSING_ROWS = {True: "the missing {} came", False: "the missing {} did not come"}


def size_headline(judged: Judgement, unit: str = "rows") -> str:
    """Says what is wrong without the usual range, such as `added only 1,480 rows`."""
    amount = format_quantity(round(judged.value), unit)
    if judged.state == State.SMALL_LOAD:
        return f"added only {amount}"
    if judged.state == State.LARGE_LOAD:
        return f"added {amount}, far more than usual"
    if judged.state == State.UNCHANGED and judged.loaded_at is not None:
        return f"has had {amount} since {_time(judged.loaded_at)}"
    if judged.state in (State.SHRANK, State.GREW) and judged.band:
        return f"{'shrank' if judged.state == State.SHRANK else 'grew'} to {amount}"
    return f"{'added' if judged.is_load else 'has'} {amount}"


def describe_size(judged: Judgement, unit: str = "rows") -> str:
    """Such as `added only 1,480 rows; Tuesdays usually add 4,700 to 5,300`."""
    return "; ".join(filter(None, (size_headline(judged, unit), describe_expected_size(judged, unit))))


def describe_expected_size(judged: Judgement, unit: str = "rows") -> str:
    """Such as `Tuesdays usually add 4,700 to 5,300`. Empty if nothing was expected."""
    parts = []
    if judged.learning_until is not None:
        parts.append(describe_learning(judged.learning_until))
    elif judged.due:
        period, deadline = describe_period(judged.due.period), _time(judged.due.deadline)
        parts.append(f"it usually changes every {period}, and was due by {deadline}")
    elif judged.band:
        parts.append(_usual_size(judged, judged.band))
    if judged.missing_rows_came is not None:
        parts.append(_MISSING_ROWS[judged.missing_rows_came].format(unit))
    return "; ".join(parts)


def describe_expected(judged: ValueJudgement, format: Callable[[float], str] | None = None) -> str:
    """Such as `it is usually 0.1 to 0.2`."""
    if judged.band is None:
        return describe_learning(judged.learning_until)
    return f"it is usually {_usual_range(judged.band, format or _format_number)}"


def describe_due(due: Due, what: str = "it") -> str:
    """Such as `it was due by 2027-01-03 02:10 UTC, and usually comes every day`."""
    return f"{what} was due by {_time(due.deadline)}, and usually comes every {describe_period(due.period)}"


def describe_learning(until: float | None) -> str:
    if until is None:
        return "still learning"
    day = date_of(int(until // DAY))
    return f"learning until {day.day} {day:%b}"


def describe_period(seconds: float) -> str:
    """The words after "every", rounded as a person would: `day` for 23 hours and 50 minutes."""
    if 27 * DAY <= seconds <= 32 * DAY:
        return "month"
    step = DAY if seconds > 0.9 * DAY else HOUR if seconds > 0.9 * HOUR else MINUTE
    rounded = max(1, round(seconds / step)) * step
    return "week" if rounded == WEEK else period_in_words(rounded)


def _usual_size(judged: Judgement, band: Band) -> str:
    if judged.slot:
        usual = _usual_range(band, lambda count: f"{round(count):,}")
        if judged.is_load:
            return f"{_comparable_loads(*judged.slot)} usually add {usual}"
        return f"it usually has {usual}"
    if not judged.is_load:
        return f"it had {round(band.expected):,} before"
    low, high = (f"{round(_round(limit)):,}" for limit in (band.low, band.high))
    expected = (
        f"{low} to {high}"
        if band.finite() == (band.low, band.high)
        else (f"at least {low}" if isfinite(band.low) else f"at most {high}")
    )
    return f"expected {expected} in the time since the previous measurement"


def _comparable_loads(cycle: Cycle, at: float) -> str:
    if cycle.period >= WEEK:
        return "its loads"
    weekdays = f"{date_of(cycle.place(at)[1]):%A}s"
    return weekdays if cycle.period >= DAY else f"{weekdays} at this time"


def _usual_range(band: Band, format: Callable[[float], str]) -> str:
    """Rounded to about a tenth of the range's width, so that the digits mean something."""
    width = band.usual_high - band.usual_low
    if width <= abs(band.expected) * 1e-9:
        return format(float(f"{band.expected:.12g}"))
    digits = -floor(log10(width / 2))
    low, high = (format(round(end, digits) + 0.0) for end in (band.usual_low, band.usual_high))
    return low if low == high else f"{low} to {high}"


def _round(number: float) -> float:
    """To two significant digits."""
    return float(f"{number:.2g}") if isfinite(number) else 0


def _format_number(number: float) -> str:
    return f"{number:,.10g}" if abs(number) < 1e10 else f"{number:,.0f}"


def _time(at: float) -> str:
    return format_utc(
        datetime.combine(date_of(int(at // DAY)), time(), UTC) + timedelta(seconds=int(at % DAY))
    )
