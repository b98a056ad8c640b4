"""Writes many rows in one statement.

`bulk_create` builds an SQL expression for every value, which costs more than all the rest of the drain.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import UTC
from functools import cache
from operator import attrgetter
from typing import Any

from django.db import connection
from django.db.models import Field, Model
from pydantic_core import to_json

_FOR_SQLITE: dict[str, Callable[[Any], Any]] = {
    "UUIDField": attrgetter("hex"),
    "DateTimeField": lambda moment: str(moment.astimezone(UTC).replace(tzinfo=None)),
    "JSONField": lambda value: to_json(value).decode(),
}


def upsert(rows: Collection[Model], update: Iterable[str] = ()) -> None:
    """Inserts rows of one model. Where the id is taken, sets the `update` fields, or leaves the row.

    Values go in as they are: no signals, `auto_now` or encrypted fields.
    """
    if not rows:
        return
    meta, quote = next(iter(rows))._meta, connection.ops.quote_name
    fields: Sequence[Field] = meta.concrete_fields
    table, columns = quote(meta.db_table), ", ".join(quote(str(field.column)) for field in fields)
    changed = [quote(meta.get_field(name).column) for name in update]  # type: ignore[union-attr,arg-type]
    changes = ", ".join(f"{column} = excluded.{column}" for column in changed)
    conflict = f"ON CONFLICT ({quote(str(meta.pk.column))}) DO " + (
        f"UPDATE SET {changes}" if changes else "NOTHING"
    )
    values = map(attrgetter(*(field.attname for field in fields)), rows)
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            names = [field.column for field in fields]
            cursor.execute(
                f"INSERT INTO {table} ({columns}) SELECT {columns} "
                f"FROM json_populate_recordset(NULL::{table}, %s::json) {conflict}",
                [to_json([dict(zip(names, row, strict=True)) for row in values]).decode()],
            )
        else:
            marks = ", ".join(["%s"] * len(fields))
            cursor.executemany(
                f"INSERT INTO {table} ({columns}) VALUES ({marks}) {conflict}",
                [_for_sqlite(list(row), _converters(meta.model)) for row in values],
            )


@cache
def _converters(model: type[Model]) -> list[tuple[int, Callable[[Any], Any]]]:
    kinds = [
        getattr(field, "target_field", field).get_internal_type() for field in model._meta.concrete_fields
    ]
    return [(index, _FOR_SQLITE[kind]) for index, kind in enumerate(kinds) if kind in _FOR_SQLITE]


def _for_sqlite(row: list[Any], converters: list[tuple[int, Callable[[Any], Any]]]) -> list[Any]:
    for index, convert in converters:
        if row[index] is not None:
            row[index] = convert(row[index])
    return row
