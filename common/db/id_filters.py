"""Queries that name thousands of UUIDs, which are slow to compile as one parameter each."""

import json
from collections.abc import Collection
from typing import Any
from uuid import UUID

from django.core.exceptions import EmptyResultSet
from django.db import connection
from django.db.models import BooleanField, Func, Q, QuerySet
from django.db.models.expressions import RawSQL


def with_ids(ids: Collection[UUID]) -> Q:
    """Like `Q(pk__in=ids)`, which takes ten times as long to compile for a monitor's 5,000 picks."""
    return Q(_AmongIds(ids)) if ids else Q(pk__in=[])


def ids_missing_from(rows: QuerySet, ids: Collection[UUID]) -> set[UUID]:
    """Those of the ids that none of the rows has. Of 5,000 picks few are missing, so this loads little."""
    if not ids:
        return set()
    try:
        sql, parameters = rows.filter(pk=RawSQL("wanted.value", [])).values("pk").query.sql_with_params()
    except EmptyResultSet:
        return set(ids)
    if connection.vendor == "postgresql":
        wanted, listed = "unnest(%s::uuid[]) wanted(value)", "{" + ",".join(pk.hex for pk in ids) + "}"
    else:
        wanted, listed = "json_each(%s) wanted", json.dumps([pk.hex for pk in ids])
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT value FROM {wanted} WHERE NOT EXISTS ({sql})", [listed, *parameters])
        return {UUID(str(pk)) for (pk,) in cursor.fetchall()}


class _AmongIds(Func):
    output_field = BooleanField()

    def __init__(self, ids: Collection[UUID]) -> None:
        super().__init__("pk")
        self.ids = [pk.hex for pk in ids]

    def as_sqlite(self, compiler: Any, connection: Any, **_: Any) -> Any:
        template = "%(expressions)s IN ('" + "','".join(self.ids) + "')"
        return self.as_sql(compiler, connection, template=template)

    def as_postgresql(self, compiler: Any, connection: Any, **_: Any) -> Any:
        # PostgreSQL parses one array much faster than a list of as many values.
        template = "%(expressions)s = ANY('{" + ",".join(self.ids) + "}'::uuid[])"
        return self.as_sql(compiler, connection, template=template)
