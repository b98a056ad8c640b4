"""Brings pydantic's findings to Django's forms and to API replies."""

from typing import Any, TypeVar

import pydantic
from django.core.exceptions import ValidationError

P = TypeVar("P", bound=pydantic.BaseModel)


class Conflict(Exception):
    """The row changed since the editor loaded it, or is still in use."""


def problems(error: pydantic.ValidationError) -> list[tuple[str, str]]:
    """Each finding as (`events[3].status`, message), never quoting the input, which may be a secret."""
    return [
        (
            "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in found["loc"]).lstrip(
                "."
            ),
            found["msg"].removeprefix("Value error, "),
        )
        for found in error.errors(include_input=False, include_url=False)[:20]
    ]


def sentences(error: pydantic.ValidationError) -> list[str]:
    return [f"{place}: {message}" if place else message for place, message in problems(error)]


def validated(shape: type[P], value: Any, field: str) -> P:
    """Parses a model's JSON field, or raises Django's error on that field."""
    try:
        return shape.model_validate(value)
    except pydantic.ValidationError as error:
        raise ValidationError({field: sentences(error)}) from None
