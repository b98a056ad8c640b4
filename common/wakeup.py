"""Wakes a sleeping worker as soon as it has work.

A worker on this machine is woken through a named pipe. PostgreSQL's NOTIFY is used only to reach
other machines, because NOTIFY makes all commits queue behind one lock. A lost wakeup only delays
the work: a worker also looks for work each time that its wait ends.
"""

import os
import select
from contextlib import suppress
from typing import Any

import psycopg
from django.conf import settings
from django.db import DatabaseError, connection, transaction


def wake(worker: str) -> None:
    """Wakes the named worker after the current transaction commits."""
    transaction.on_commit(lambda: wake_now(worker))


def wake_everywhere(worker: str) -> None:
    """The same on every machine, for work that they should share."""
    wake(worker)
    transaction.on_commit(lambda: _notify(worker))


def wake_now(worker: str) -> None:
    try:
        pipe = os.open(_pipe_path(worker), os.O_WRONLY | os.O_NONBLOCK)
    except OSError:  # No process on this machine reads the pipe.
        _notify(worker)
        return
    with suppress(OSError):
        os.write(pipe, b".")
    os.close(pipe)


class Wakeup:
    """The worker's side: `wait` sleeps until another process calls `wake`, or until the time is up."""

    def __init__(self, worker: str) -> None:
        self.worker = worker
        with suppress(FileExistsError):
            os.mkfifo(_pipe_path(worker), 0o600)
        # Also opened for writing, so that a read never reports the end of the file.
        self.pipe = os.open(_pipe_path(worker), os.O_RDWR | os.O_NONBLOCK)
        # The connection that has run LISTEN. It is the worker's usual one, to spare a pooler's limit.
        self.listener: psycopg.Connection[Any] | None = None

    def wait(self, seconds: float) -> None:
        if connection.vendor != "postgresql":
            select.select([self.pipe], [], [], seconds)
        else:
            connection.ensure_connection()
            try:
                self._wait_for_pipe_or_notify(connection.connection, seconds)
            except psycopg.Error:
                connection.close()
        with suppress(BlockingIOError):
            os.read(self.pipe, 2**16)

    def _wait_for_pipe_or_notify(self, database: psycopg.Connection[Any], seconds: float) -> None:
        if database is not self.listener:
            database.execute(f"LISTEN tocsin_{self.worker}")
            self.listener = database
        # A NOTIFY may already have arrived, together with the result of one of the worker's queries.
        if not list(database.notifies(timeout=0)):
            sources: list[Any] = [self.pipe, database]
            if database in select.select(sources, [], [], seconds)[0]:
                list(database.notifies(timeout=0))
                # A server that ends the session first sends a message. Only a second read raises the error.
                database.pgconn.consume_input()


def _notify(worker: str) -> None:
    if connection.vendor == "postgresql":
        with suppress(DatabaseError), connection.cursor() as cursor:
            cursor.execute(f"NOTIFY tocsin_{worker}")


def _pipe_path(worker: str) -> str:
    return f"{settings.TOCSIN_HOME}/{worker}.wake"
