"""The settings of an audience's daily digest. `alerts.digests` writes and sends it."""

from datetime import UTC, datetime, time, timedelta
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo

from pydantic import BaseModel, Field, field_serializer, field_validator

from common.time import TimeZone
from common.validation import Upper

DIGEST_PRIORITIES = ("P3", "P4", "P5")


class Digest(BaseModel, extra="forbid", frozen=True):
    """Alerts of monitors with these priorities are sent together, once a day."""

    priorities: tuple[Annotated[Literal["P3", "P4", "P5"], Upper], ...] = Field(("P4", "P5"), min_length=1)
    at: time = Field(time(9), description='The time of day, such as "09:00".')
    timezone: TimeZone = "UTC"

    @field_validator("priorities")
    @classmethod
    def each_once(cls, priorities: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted(set(priorities)))

    @field_validator("at", mode="before")
    @classmethod
    def is_text(cls, at: Any) -> Any:
        if not isinstance(at, str | time):
            raise ValueError('Give a time of day in quotes, such as "09:00"')
        return at.zfill(5) if isinstance(at, str) else at

    @field_validator("at")
    @classmethod
    def is_hours_and_minutes(cls, at: time) -> time:
        if at.tzinfo or at.second or at.microsecond:
            raise ValueError('Give only hours and minutes, such as "09:00"')
        return at

    @field_serializer("at")
    def write_time(self, at: time) -> str:
        return f"{at:%H:%M}"

    def __str__(self) -> str:
        return f"{', '.join(self.priorities)} at {self.at:%H:%M} ({self.timezone})"

    @classmethod
    def from_stored(cls, stored: Any) -> "Digest | None":
        """Damaged settings count as no digest, so that alerts are sent at once."""
        try:
            return cls.model_validate(stored) if stored is not None else None
        except ValueError:
            return None

    def next_after(self, moment: datetime) -> datetime:
        """A time that the clocks skip comes later that day. One that they repeat counts the first time."""
        zone = ZoneInfo(self.timezone)
        days = (moment.astimezone(zone).date() + timedelta(days=offset) for offset in range(-1, 3))
        times = (datetime.combine(day, self.at, zone).astimezone(UTC) for day in days)
        return next(at for at in times if at > moment)
