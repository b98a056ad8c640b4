"""Intake for tables and their sizes, columns and tags, as Monte Carlo's pycarlo sends them."""

from collections import Counter
from datetime import datetime
from itertools import islice
from typing import Annotated, Any

from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.urls import path
from pydantic import AfterValidator, Field, ValidationError, ValidatorFunctionWrapHandler, model_validator

from common.chunks import in_chunks
from common.validation import dotted_path
from jobs.events import tag_text
from jobs.formats.base import Id, Shape, Time
from jobs.formats.push import Envelope, Tag
from lineage.looks.pushed import Report, store_reports
from lineage.models import Warehouse
from lineage.names import TableName
from lineage.tables import get_or_create_tables
from lineage.warehouses.base import size_or_none
from lineage.warehouses.catalogue import Column, TableType, rebuilt_by_dbt
from pipeline.inbox import accept, register_kind
from pipeline.intake.endpoint import accepted, authenticate, intake, parse, read_body
from pipeline.intake.jobs import resource_id_of
from pipeline.models import Entry, Queue

MAX_TABLES = MAX_COLUMNS = 10_000
MAX_TAGS = 1000
MAX_WARNINGS = 20
DETAILS = ("type", "fields", "tags", "freshness")
Size = Annotated[int, Field(ge=-1, lt=2**63), AfterValidator(size_or_none)]


class Place(Shape):
    name: Id
    database: str
    schema_name: str = Field(alias="schema")


class Volume(Shape):
    row_count: Size | None = None
    byte_count: Size | None = None


class PushedColumn(Shape):
    name: Id
    type: str | None = Field(default=None, max_length=100_000)


class Freshness(Shape):
    last_update_time: Time | None = None


class Asset(Shape):
    metadata: Place
    type: str | None = None
    fields: list[PushedColumn] | None = Field(default=None, max_length=MAX_COLUMNS)
    tags: list[Tag] | None = Field(default=None, max_length=MAX_TAGS)
    volume: Volume | None = None
    freshness: Freshness | None = None
    _unusable: dict[str, str] = {}

    @model_validator(mode="wrap")
    @classmethod
    def without_unusable_details(cls, data: Any, read: ValidatorFunctionWrapHandler) -> Any:
        """A bad detail must not lose the row counts. A whole list is left out, as a gap looks like a drop."""
        try:
            return read(data)
        except ValidationError as error:
            faults = error.errors(include_input=False, include_url=False)
            if not all(fault["loc"] and fault["loc"][0] in DETAILS for fault in faults):
                raise
        unusable = {
            fault["loc"][0]: f"{dotted_path(fault['loc'])}: {fault['msg'].removeprefix('Value error, ')}"
            for fault in reversed(faults)
        }
        asset = read({name: value for name, value in data.items() if name not in unusable})
        asset._unusable = unusable
        return asset


class PushedTable(Shape):
    relational_asset: Asset
    measured_at: Time | None = None

    def report(self, arrived_at: datetime) -> Report:
        asset = self.relational_asset
        volume = asset.volume or Volume()
        return Report(
            at=self.measured_at or arrived_at,
            type=TableType.named(asset.type) if asset.type else None,
            columns=tuple(Column(field.name, field.type or "") for field in asset.fields or ()) or None,
            tags=None
            if asset.tags is None
            else frozenset(tag_text(tag.key, tag.value) for tag in asset.tags),
            rows=volume.row_count,
            bytes=volume.byte_count,
            written_at=asset.freshness.last_update_time if asset.freshness else None,
        )


class PushedTables(Envelope):
    events: list[PushedTable] = Field(min_length=1, max_length=MAX_TABLES)

    def warnings(self) -> list[str]:
        found = (
            f"events[{number}].relational_asset.{cause}. Tocsin ignored this event's `{name}`."
            for number, event in enumerate(self.events)
            for name, cause in event.relational_asset._unusable.items()
        )
        return list(islice(found, MAX_WARNINGS))


def store_pushed(entry: Entry, pushed: PushedTables) -> None:
    if not (warehouse := Warehouse.objects.filter(pk=str(entry.source_id)).first()):
        raise LookupError("Its warehouse has been deleted.")
    events = [
        event for event in pushed.events if rebuilt_by_dbt(event.relational_asset.metadata.name) is None
    ]
    places = [event.relational_asset.metadata for event in events]
    names = [
        warehouse.complete(TableName.of(place.database, place.schema_name, place.name)) for place in places
    ]
    # Tools spell one table in several cases, but a single request that does so means several tables.
    spellings = Counter(name.key for name in set(names))
    names = [name._replace(exact=True) if spellings[name.key] > 1 else name for name in names]
    tables = get_or_create_tables(names, reported=True)
    reports = [
        (tables[name].pk, event.report(entry.received_at)) for name, event in zip(names, events, strict=True)
    ]
    store_reports(warehouse, reports, entry.received_at)
    Warehouse.objects.filter(pk=warehouse.pk).update(last_push_at=entry.received_at)


TABLES = register_kind("tables", PushedTables, store_pushed)


def waiting_pushes() -> QuerySet[Entry]:
    return Entry.objects.filter(lane=Queue.SLOW, kind=TABLES.name)


def store_waiting_pushes(warehouse: Warehouse) -> None:
    """Stores them without waiting for the slow queue, so that a monitor sees every size pushed so far."""
    waiting = waiting_pushes().filter(source_id=warehouse.pk).order_by("pk")
    # Not `iterator`: SQLite refuses to write while a read is open that began before another's commit.
    for ids in in_chunks(list(waiting.values_list("pk", flat=True)), 20):
        for entry in waiting.filter(pk__in=ids):
            store_pushed(entry, PushedTables.model_validate_json(bytes(entry.body)))


@intake
def metadata(request: HttpRequest) -> HttpResponse:
    pusher, body = authenticate(request), read_body(request)
    pushed = parse(PushedTables, body)
    accept(TABLES, pusher.warehouse(resource_id_of(pushed)), body)
    return accepted(pushed.warnings())


urlpatterns = [path("ingest/v1/metadata", metadata)]
