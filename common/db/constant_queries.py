"""Runs a query that never changes without building its SQL again, which takes longer than running it."""

from collections.abc import Callable
from functools import cache
from typing import Any

from django.db import connection
from django.db.models import QuerySet


def compile_rows(query: QuerySet[Any, Any]) -> Callable[[], list[tuple[Any, ...]]]:
    """For a `values_list`. The values come as the database driver gives them."""
    sql_with_params = cache(query.query.sql_with_params)

    def rows() -> list[tuple[Any, ...]]:
        with connection.cursor() as cursor:
            cursor.execute(*sql_with_params())
            return cursor.fetchall()

    return rows


def compile_exists(query: QuerySet[Any]) -> Callable[[], bool]:
    rows = compile_rows(query.order_by().values_list("pk")[:1])
    return lambda: bool(rows())
