"""Every kind of inbox entry, and the functions that work it in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from pipeline.models import Entry


@dataclass(frozen=True)
class Kind:
    """A fast kind's payload gives reports for the drain. A slow kind has `work`, run in the slow lane.

    `work` makes its own short commits, and must be safe to run twice.
    """

    name: str
    payload: type[BaseModel]
    work: Callable[[Entry, Any], None] | None = None


KINDS: dict[str, Kind] = {}


def register(name: str, payload: type[BaseModel], work: Callable[[Entry, Any], None] | None = None) -> Kind:
    KINDS[name] = Kind(name, payload, work)
    return KINDS[name]
