from typing import Annotated

from pydantic import Field

from jobs.formats.base import Payload
from jobs.formats.dbt_manifest import Manifest
from jobs.records import Report


class Reports(Payload):
    """Reports that Tocsin made itself, on their way through the inbox."""

    items: list[Annotated[Report, Field(discriminator="type")]]
    manifest: Manifest | None = None  # of the one dbt run in `items`, for lineage

    def reports(self) -> list[Report]:
        return self.items
