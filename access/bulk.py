"""Makes, reads and writes rows by the thousand.

The ORM builds an expression for every value and sets every field through a descriptor, which came to
more than half of the drain's time. Values pass as they are: no signals, `auto_now` or encrypted fields.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from operator import attrgetter, itemgetter
from typing import Any, TypeVar
from uuid import UUID

from django.db import connection
from django.db.models import Model
from django.db.models.base import ModelState
from pydantic import TypeAdapter
from pydantic_core import from_json, to_json
from typing_extensions import TypedDict

M = TypeVar("M", bound=Model)
Converters = list[tuple[int, Callable[[Any], Any]]]


def _sqlite_time(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat(" ")[:-6]


_TO_SQLITE: dict[str, Callable[[Any], Any]] = {
    "UUIDField": attrgetter("hex"),
    "DateTimeField": _sqlite_time,
    "JSONField": lambda value: to_json(value).decode(),
}
_FROM_SQLITE: dict[str, Callable[[Any], Any]] = {
    "UUIDField": TypeAdapter(UUID).validator.validate_python,
    "DateTimeField": lambda moment: moment.replace(tzinfo=UTC),
    "JSONField": from_json,
}
_FROM_JSON = {"UUIDField": UUID | None, "DateTimeField": datetime | None}


@dataclass(frozen=True)
class _Layout:
    table: str
    columns: list[str]
    column_list: str
    attributes: list[str]
    constants: dict[str, Any]
    factories: list[tuple[str, Callable[[], Any]]]
    writers: Converters
    readers: Converters
    json_rows: TypeAdapter[list[Any]]


def make(model: type[M], **values: Any) -> M:
    """An unsaved row. Foreign keys are given as ids."""
    layout = _layout(model)
    for name, factory in layout.factories:
        if name not in values:
            values[name] = factory()
    return _instance(model, layout.constants | values)


def fetch(model: type[M], values: Collection[UUID] | Collection[str], where: str = "id {among}") -> list[M]:
    """The rows that meet an SQL condition, in which `{among}` tests for being one of the values."""
    if not values:
        return []
    layout, are_ids = _layout(model), isinstance(next(iter(values)), UUID)
    query, listed = (
        f"SELECT {layout.column_list} FROM {layout.table} WHERE {where}",
        [to_json(list(values)).decode()],
    )
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            among = f"= ANY(ARRAY(SELECT json_array_elements_text(%s::json){'::uuid' if are_ids else ''}))"
            cursor.execute(f"SELECT json_agg(found)::text FROM ({query.format(among=among)}) found", listed)
            found = layout.json_rows.validate_json(cursor.fetchone()[0] or "[]")
        else:
            among = f"""IN (SELECT {"replace(value, '-', '')" if are_ids else "value"} FROM json_each(%s))"""
            rows = cursor.execute(query.format(among=among), listed).fetchall()
            found = [
                dict(zip(layout.attributes, _converted(row, layout.readers), strict=True)) for row in rows
            ]
    database = connection.alias
    return [_instance(model, row, database) for row in found]


def fetch_by_id(model: type[M], ids: Collection[UUID]) -> dict[UUID, M]:
    return {row.pk: row for row in fetch(model, ids)}


def upsert(rows: Collection[Model], update: Iterable[str] = ()) -> None:
    """Inserts rows of one model. Where the id is taken, sets the `update` fields, or leaves the row."""
    if not rows:
        return
    meta, quote = next(iter(rows))._meta, connection.ops.quote_name
    layout = _layout(meta.model)
    table, columns = layout.table, layout.column_list
    changed = [quote(meta.get_field(name).column) for name in update]  # type: ignore[union-attr,arg-type]
    changes = ", ".join(f"{column} = excluded.{column}" for column in changed)
    conflict = (
        f"ON CONFLICT ({quote(str(meta.pk.column))}) DO {f'UPDATE SET {changes}' if changes else 'NOTHING'}"
    )
    values = map(itemgetter(*layout.attributes), map(vars, rows))
    if len(layout.attributes) == 1:
        values = zip(values, strict=True)  # type: ignore[assignment]
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            cursor.execute(
                f"INSERT INTO {table} ({columns}) SELECT {columns} "
                f"FROM json_populate_recordset(NULL::{table}, %s::json) {conflict}",
                [to_json([dict(zip(layout.columns, row, strict=True)) for row in values]).decode()],
            )
        else:
            cursor.executemany(
                f"INSERT INTO {table} ({columns}) VALUES ({', '.join(['%s'] * len(layout.columns))}) {conflict}",
                [_converted(row, layout.writers) for row in values],
            )


def _instance(model: type[M], values: dict[str, Any], database: str | None = None) -> M:
    row = model.__new__(model)
    state = values["_state"] = ModelState()
    if database:
        state.adding, state.db = False, database
    row.__dict__ = values
    return row


def _converted(row: Iterable[Any], converters: Converters) -> list[Any]:
    values = list(row)
    for index, convert in converters:
        if values[index] is not None:
            values[index] = convert(values[index])
    return values


@cache
def _layout(model: type[Model]) -> _Layout:
    fields, quote = model._meta.concrete_fields, connection.ops.quote_name
    kinds = [getattr(field, "target_field", field).get_internal_type() for field in fields]
    writers, readers = (
        [(index, known[kind]) for index, kind in enumerate(kinds) if kind in known]
        for known in (_TO_SQLITE, _FROM_SQLITE)
    )
    types = {field.attname: _FROM_JSON.get(kind, Any) for field, kind in zip(fields, kinds, strict=True)}
    made_afresh = [field for field in fields if field.has_default() and callable(field.default)]
    return _Layout(
        table=quote(model._meta.db_table),
        columns=[str(field.column) for field in fields],
        column_list=", ".join(quote(str(field.column)) for field in fields),
        attributes=[field.attname for field in fields],
        constants={field.attname: field.get_default() for field in fields if field not in made_afresh},
        factories=[(field.attname, field.default) for field in made_afresh],
        writers=writers,
        readers=readers,
        json_rows=TypeAdapter(list[TypedDict("Row", types)]),  # type: ignore[arg-type,misc,operator]
    )
