"""An empty, migrated database that tests copy, because migrating takes each process many seconds.

It is built when a migration changes, and kept for later runs: as a file for SQLite, and on PostgreSQL as a
database named `tocsin_migrated_…`. Each copy is migrated again, which brings its roles up to date.
"""

import fcntl
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

import psycopg
from django.apps import apps

from tests.support.databases import create_database, database_exists, drop_database, rename_database, url_of
from tests.support.samples import ROOT

FOLDER = ROOT / ".migrated_cache"


def migrated_file():
    path = FOLDER / f"{_digest()}.sqlite3"
    with _one_process_at_a_time():
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
                _migrate(f"sqlite:///{scratch}/new")
                Path(scratch, "new").rename(path)
    return path


def migrated_database():
    """Its URL, or None when tests run on SQLite."""
    if not (server_url := os.environ.get("TEST_DATABASE_URL")):
        return None
    url = url_of(server_url, f"tocsin_migrated_{_digest()}")
    with _one_process_at_a_time():
        if not database_exists(url):
            scratch = create_database()
            try:
                _migrate(scratch)
                with suppress(psycopg.errors.DuplicateDatabase):  # Another checkout was quicker.
                    rename_database(scratch, url)
            finally:
                drop_database(scratch)
    return url


@cache
def _digest():
    files = (
        file for app in apps.get_app_configs() for file in sorted(Path(app.path).glob("migrations/*.py"))
    )
    return sha256(b"\0".join(file.name.encode() + file.read_bytes() for file in files)).hexdigest()[:16]


@contextmanager
def _one_process_at_a_time():
    FOLDER.mkdir(exist_ok=True)
    with (FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _migrate(url):
    command = [sys.executable, "-m", "django", "migrate", "-v0", "--skip-checks", "--settings=tests.settings"]
    subprocess.run(command, cwd=ROOT, env={**os.environ, "TEST_DATABASE_URL": url}, check=True)
