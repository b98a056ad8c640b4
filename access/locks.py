import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from zlib import crc32

from django.conf import settings
from django.db import Error, connection, transaction


@contextmanager
def exclusively(name: str) -> Iterator[None]:
    """A transaction that runs alone among those of its name. SQLite's write transactions always do."""
    with transaction.atomic():
        if connection.vendor == "postgresql":
            with connection.cursor() as cursor:
                cursor.execute("SELECT pg_advisory_xact_lock(%s)", [crc32(name.encode())])
        yield


@contextmanager
def one_at_a_time(name: str) -> Iterator[None]:
    """Runs alone among blocks of its name, in any process, across as many commits as it makes."""
    if connection.vendor != "postgresql":
        with (settings.TOCSIN_HOME / f"{name}.lock").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield
        return
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_lock(%s)", [crc32(name.encode())])
    try:
        yield
    finally:
        # A lost connection has let go already.
        with suppress(Error), connection.cursor() as cursor:
            cursor.execute("SELECT pg_advisory_unlock(%s)", [crc32(name.encode())])
