from datetime import UTC, datetime
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints

from jobs.records import Report


def _in_utc(moment: datetime) -> datetime:
    if not 1900 <= moment.year <= 9000:
        raise ValueError("The year must lie between 1900 and 9000")
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


Time = Annotated[datetime, AfterValidator(_in_utc)]
Id = Annotated[str, StringConstraints(min_length=1, max_length=2000)]
Count = Annotated[int, Field(ge=-1, lt=2**31)]


class Shape(BaseModel):
    """Part of a vendor's payload. Unknown fields are ignored, and a numeric id reads as text."""

    model_config = ConfigDict(coerce_numbers_to_str=True, populate_by_name=True, defer_build=True)


class Payload(Shape):
    """A whole body that the inbox can hold."""

    def reports(self) -> list[Report]:
        """Translates the body. A pure function."""
        return []
