"""Pushed query logs, as Monte Carlo's pycarlo sends them."""

from typing import Any

from pydantic import ConfigDict, Field

from jobs.formats.base import Shape
from jobs.formats.push import Envelope
from lineage.querylogs.scrubbing import Logged

MAX_EVENTS = 50_000


class PushedQuery(Shape):
    model_config = ConfigDict(extra="allow")

    query_text: str
    extra: dict[str, Any] | None = None

    def logged(self) -> Logged:
        """A warehouse's own columns come in `extra`, or beside the text."""
        columns = {
            name.lower(): value for name, value in {**(self.model_extra or {}), **(self.extra or {})}.items()
        }

        def first(*names: str) -> Any:
            return next((columns[name] for name in names if columns.get(name)), "")

        return Logged(
            self.query_text,
            first("query_tag", "query_tags", "labels", "query_label"),
            str(first("database", "database_name")),
            str(first("schema", "schema_name")),
        )


class PushedQueries(Envelope):
    events: list[PushedQuery] = Field(min_length=1, max_length=MAX_EVENTS)
