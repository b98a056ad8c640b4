"""Copies every row between the configured database and an SQLite file."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from django.apps import apps
from django.core.management.color import no_style
from django.db import DEFAULT_DB_ALIAS, connections, transaction
from django.db.models import Model, TextField
from django.db.models.functions import Cast

from access.chunks import in_chunks
from access.encryption import EncryptedJSONField

FILE = "file"
ROWS_AT_ONCE = 2000


@contextmanager
def opened(path: Path) -> Iterator[str]:
    """Creates or upgrades the file, and gives its database alias."""
    environment = {**os.environ, "DATABASE_URL": f"sqlite:///{path}"}
    subprocess.run([sys.executable, "-m", "tocsin", "manage", "migrate", "-v0"], env=environment, check=True)
    file = {"ENGINE": "django.db.backends.sqlite3", "NAME": path}
    connections.settings[FILE] = connections.configure_settings({DEFAULT_DB_ALIAS: file})[DEFAULT_DB_ALIAS]
    try:
        yield FILE
    finally:
        connections[FILE].close()


def copy_rows(source: str, target: str) -> None:
    """Replaces the target's rows with one snapshot of the source's."""
    models = [model for model in apps.get_models(include_auto_created=True) if not model._meta.proxy]
    database = connections[target]
    with transaction.atomic(source), transaction.atomic(target), database.cursor() as cursor:
        if connections[source].vendor == "postgresql":
            connections[source].cursor().execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        for statement in database.ops.sql_flush(no_style(), [model._meta.db_table for model in models]):
            cursor.execute(statement)
        for model in models:
            _copy_model(model, source, target)
        for statement in database.ops.sequence_reset_sql(no_style(), models):
            cursor.execute(statement)


def _copy_model(model: type[Model], source: str, target: str) -> None:
    """In SQL, since the ORM would restamp `auto_now` fields. Secrets stay encrypted on the way."""
    database, fields = connections[target], model._meta.concrete_fields
    secret = [isinstance(field, EncryptedJSONField) for field in fields]
    read = [
        Cast(f.attname, TextField()) if hidden else f.attname
        for f, hidden in zip(fields, secret, strict=True)
    ]
    rows = (
        [
            value if hidden else field.get_db_prep_save(value, database)
            for field, hidden, value in zip(fields, secret, row, strict=True)
        ]
        for row in model._base_manager.using(source).order_by().values_list(*read).iterator(ROWS_AT_ONCE)
    )
    quote = database.ops.quote_name
    columns, marks = ", ".join(quote(str(field.column)) for field in fields), ", ".join(["%s"] * len(fields))
    for some in in_chunks(rows, ROWS_AT_ONCE):
        database.cursor().executemany(
            f"INSERT INTO {quote(model._meta.db_table)} ({columns}) VALUES ({marks})", some
        )
