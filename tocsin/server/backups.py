"""A backup is a zip of one SQLite file and the keys that decrypt it, for SQLite and PostgreSQL alike."""

import os
import subprocess
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
from django.apps import apps
from django.conf import settings
from django.core.management import call_command
from django.core.management.color import no_style
from django.db import DEFAULT_DB_ALIAS, connection, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper as Database

from access.models import User
from config.environment import replace_secret
from tocsin.server.startup import require_right_keys

DATABASE = "tocsin.sqlite3"
FILE_ALIAS = "file"
ROWS_AT_ONCE = 2000
Columns = dict[str, str | None]  # each column's type, by its quoted name
# SQL that converts a PostgreSQL value to the text that Django stores in SQLite.
AS_IN_SQLITE: dict[str | None, str] = {
    "uuid": "replace({}::text, '-', '')",
    "timestamp with time zone": "replace(to_char({}, 'YYYY-MM-DD HH24:MI:SS.US'), '.000000', '')",
    "time": "replace(to_char({}, 'HH24:MI:SS.US'), '.000000', '')",
}


def back_up(path: Path) -> None:
    if not _has_data():
        raise click.ClickException("This database is empty. Check TOCSIN_HOME and DATABASE_URL.")
    require_right_keys()
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        snapshot, draft = Path(folder, DATABASE), Path(folder, "backup.zip")
        if connection.vendor == "sqlite":
            connection.cursor().execute("VACUUM INTO %s", [str(snapshot)])
        else:
            with _open_sqlite_file(snapshot) as file:
                _copy_rows(DEFAULT_DB_ALIAS, file)
        with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.write(snapshot, DATABASE)
            for name, secret in _keys().items():
                archive.writestr(name, secret)
        draft.chmod(0o600)
        draft.replace(path)


def restore_from(path: Path) -> None:
    if _has_data():
        raise click.ClickException("This database is in use. Restore into a new TOCSIN_HOME or DATABASE_URL.")
    with tempfile.TemporaryDirectory(dir=settings.TOCSIN_HOME) as folder:
        try:
            with zipfile.ZipFile(path) as archive:
                snapshot = Path(archive.extract(DATABASE, folder))
                keys = {name: archive.read(name).decode() for name in _keys()}
        except (zipfile.BadZipFile, zlib.error, KeyError) as error:
            raise click.ClickException(f"{path} is not a whole Tocsin backup: {error}") from None
        _adopt_keys(keys)
        if connection.vendor != "sqlite":  # SQLite takes the whole file, with its tables.
            call_command("migrate", verbosity=0, skip_checks=True)
        with _open_sqlite_file(snapshot) as file:
            _copy_rows(file, DEFAULT_DB_ALIAS)


def _adopt_keys(keys: dict[str, str]) -> None:
    theirs, ours = keys["encryption.keys"].split(","), settings.TOCSIN_ENCRYPTION_KEYS
    if not os.environ.get("TOCSIN_ENCRYPTION_KEYS"):
        # This folder's own keys stay, since another database may still need them.
        replace_secret(settings.TOCSIN_HOME / "encryption.keys", ",".join(dict.fromkeys([*theirs, *ours])))
    elif not set(theirs) <= set(ours):
        raise click.ClickException(
            "TOCSIN_ENCRYPTION_KEYS would not open this backup's secrets. "
            "Add the keys in its file encryption.keys, or unset the variable."
        )
    replace_secret(settings.TOCSIN_HOME / "secret.key", keys["secret.key"])


def _keys() -> dict[str, str]:
    return {"secret.key": settings.SECRET_KEY, "encryption.keys": ",".join(settings.TOCSIN_ENCRYPTION_KEYS)}


def _has_data() -> bool:
    return User._meta.db_table in connection.introspection.table_names() and User.objects.exists()


@contextmanager
def _open_sqlite_file(path: Path) -> Iterator[str]:
    """Creates or migrates the file, and yields its database alias."""
    environment = {**os.environ, "DATABASE_URL": f"sqlite:///{path}"}
    subprocess.run([sys.executable, "-m", "tocsin", "manage", "migrate", "-v0"], env=environment, check=True)
    # A copy that fails is thrown away, so it needs no journal.
    options = {"init_command": "PRAGMA journal_mode=OFF; PRAGMA cache_size=-100000"}
    file = {"ENGINE": "django.db.backends.sqlite3", "NAME": path, "OPTIONS": options}
    connections.settings[FILE_ALIAS] = connections.configure_settings({DEFAULT_DB_ALIAS: file})[
        DEFAULT_DB_ALIAS
    ]
    try:
        yield FILE_ALIAS
    finally:
        connections[FILE_ALIAS].close()


def _copy_rows(source: str, target: str) -> None:
    """Replaces the target's rows with one snapshot of the source's.

    Values are copied as they are stored: secrets stay encrypted, and `auto_now` fields keep their times.
    """
    reader, writer = connections[source], connections[target]
    if reader.vendor == writer.vendor:
        reader.ensure_connection()
        writer.ensure_connection()
        reader.connection.backup(writer.connection)
        return
    models = [model for model in apps.get_models(include_auto_created=True) if not model._meta.proxy]
    copy_model = _to_sqlite if writer.vendor == "sqlite" else _to_postgresql
    with transaction.atomic(source), transaction.atomic(target), writer.cursor() as cursor:
        if reader.vendor == "postgresql":
            reader.cursor().execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        for statement in writer.ops.sql_flush(no_style(), [model._meta.db_table for model in models]):
            cursor.execute(statement)
        for model in models:
            columns = {f'"{field.column}"': field.db_type(reader) for field in model._meta.concrete_fields}
            copy_model(f'"{model._meta.db_table}"', columns, reader, writer)
            if model._meta.auto_field:
                _copy_counter(model._meta.db_table, model._meta.auto_field.column, reader, writer)


def _copy_counter(table: str, column: str | None, reader: Database, writer: Database) -> None:
    """The id of a deleted row must not be given out again. A table monitor would take it as seen."""
    sequence = "pg_get_serial_sequence(%s, %s)"
    with reader.cursor() as source, writer.cursor() as target:
        if reader.vendor == "sqlite":
            source.execute("SELECT max(seq) FROM sqlite_sequence WHERE name = %s", [table])
            if last := source.fetchone()[0]:
                target.execute(f"SELECT setval({sequence}, %s)", [table, column, last])
        else:
            source.execute(f"SELECT pg_sequence_last_value({sequence})", [table, column])
            if last := source.fetchone()[0]:
                target.execute("DELETE FROM sqlite_sequence WHERE name = %s", [table])
                target.execute("INSERT INTO sqlite_sequence (name, seq) VALUES (%s, %s)", [table, last])


def _to_sqlite(table: str, columns: Columns, reader: Database, writer: Database) -> None:
    values = [AS_IN_SQLITE.get(kind, "{}").format(name) for name, kind in columns.items()]
    with reader.chunked_cursor() as rows:
        rows.execute(f"SELECT {', '.join(values)} FROM {table}")
        while chunk := rows.fetchmany(ROWS_AT_ONCE):
            writer.cursor().executemany(
                f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join(['%s'] * len(columns))})",
                chunk,
            )


def _to_postgresql(table: str, columns: Columns, reader: Database, writer: Database) -> None:
    """PostgreSQL can parse each value as SQLite stores it. The plus sign stops Django from converting it."""
    rows = reader.cursor().execute(f"SELECT +{', +'.join(columns)} FROM {table}")
    with writer.cursor().copy(f"COPY {table} ({', '.join(columns)}) FROM STDIN") as copy:
        for row in rows:
            copy.write_row(row)
