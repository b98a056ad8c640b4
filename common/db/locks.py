"""Locks that work across processes.

A named lock is an advisory lock on PostgreSQL, and a file lock on SQLite. A lease lets one worker of many
claim a row whose work is due.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any
from zlib import crc32

from django.db import Error, connection, transaction
from django.db.models import Model, Q, QuerySet
from django.utils import timezone

from common.file_lock import file_lock

# All code that writes runs, failures or alerts holds the transaction lock with this name.
ALERTS_LOCK = "alerts"
# Each `tocsin worker` or `tocsin serve` holds the shared lock with this name once.
MACHINES_LOCK = "machines"


@contextmanager
def transaction_lock(name: str) -> Iterator[None]:
    """Opens a transaction that holds the named lock until it ends.

    On SQLite the name does not matter, because only one write transaction can run at a time.
    """
    with transaction.atomic():
        if connection.vendor == "postgresql":
            _advisory("pg_advisory_xact_lock", name)
        yield


@contextmanager
def session_lock(name: str) -> Iterator[None]:
    """Holds the named lock for the whole block, however many transactions the block commits."""
    if connection.vendor != "postgresql":
        with file_lock(name):
            yield
        return
    _advisory("pg_advisory_lock", name)
    try:
        yield
    finally:
        # If the connection was lost, the server has released the lock already.
        with suppress(Error):
            _advisory("pg_advisory_unlock", name)


def hold_shared_lock(name: str) -> None:
    """Holds the lock until the connection ends, only so that `count_holders` counts this process."""
    if connection.vendor == "postgresql":
        _advisory("pg_advisory_lock_shared", name)


def count_holders(name: str) -> int:
    """0 on SQLite."""
    if connection.vendor != "postgresql":
        return 0
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT count(*) FROM pg_locks JOIN pg_database ON oid = database "
            "WHERE locktype = 'advisory' AND objid::bigint = %s AND datname = current_database()",
            [crc32(name.encode())],
        )
        return cursor.fetchone()[0]


def sqlite_write_lock() -> AbstractContextManager[None]:
    """Waits behind the other writers, and keeps them out for the block. On PostgreSQL it does nothing."""
    return getattr(connection, "write_lock", nullcontext)()


@dataclass
class Lease:
    """A claim on one row. It can be passed to a django-q2 task.

    The row's time `field` means "leave this row alone until then", and a claim moves it into the future.
    If the worker dies, the time passes and the row is claimed again.
    """

    model: type[Model]
    pk: Any
    field: str
    duration: timedelta
    until: datetime | None

    @property
    def row(self) -> QuerySet[Any]:
        """The row, or nothing once someone else has claimed it or changed its time."""
        return self.model._base_manager.filter(pk=self.pk, **{self.field: self.until})

    def renew(self) -> bool:
        """Extends the lease to its full duration. Returns False if the lease was lost."""
        until = timezone.now() + self.duration
        if is_held := bool(self.row.update(**{self.field: until})):
            self.until = until
        return is_held

    def keep_alive(self) -> None:
        """Call this often during long work. It writes only after a sixth of the lease has passed."""
        if self.until and self.until - timezone.now() < self.duration * 5 / 6:
            self.renew()

    def release(self, due_at: datetime | None = None, **changes: Any) -> None:
        """Ends the lease, and stores when the row is next due. Does nothing if the lease was lost."""
        self.row.update(**{self.field: due_at}, **changes)


def claim_due(
    rows: QuerySet[Any],
    field: str,
    duration: timedelta,
    *,
    on_claim: Callable[[Lease], object] | None = None,
    limit: int | None = None,
) -> list[Lease]:
    """Claims those of `rows` whose `field` is empty or in the past.

    `on_claim` runs in the same transaction as each claim. Use it to queue a task, so that a crash cannot
    leave a claimed row without its task.
    """
    due = rows.filter(Q(**{field: None}) | Q(**{f"{field}__lte": timezone.now()}))
    leases = []
    for pk, until in list(due.values_list("pk", field)[:limit]):
        lease = Lease(rows.model, pk, field, duration, until)
        with transaction.atomic():
            if lease.renew():
                leases.append(lease)
                if on_claim:
                    on_claim(lease)
    return leases


def _advisory(function: str, name: str) -> None:
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT {function}(%s)", [crc32(name.encode())])
