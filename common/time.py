"""Time zones, and times that users enter."""

from datetime import UTC, datetime
from functools import cache
from typing import Annotated
from zoneinfo import available_timezones

from django.core.exceptions import ValidationError
from pydantic import AfterValidator


def to_utc(time: datetime) -> datetime:
    """Use this on a time that a user entered, because PostgreSQL refuses an offset of 16 hours or more."""
    try:
        return time.astimezone(UTC)
    except OverflowError:
        raise ValidationError("This time is too far away.") from None


def from_epoch(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


@cache
def time_zones() -> list[str]:
    return sorted(available_timezones() - {"localtime", "Factory"})


def _known_zone(zone: str) -> str:
    if zone not in time_zones():
        raise ValueError("Name a time zone, such as UTC or Europe/Paris")
    return zone


TimeZone = Annotated[str, AfterValidator(_known_zone)]


def time_zone_choices() -> list[tuple[str, str]]:
    return [(name, name) for name in time_zones()]
