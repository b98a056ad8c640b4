"""Django's SQLite backend, with writers that queue on a file lock.

The lock passes to the next writer at once. SQLite's own wait sleeps and tries again, so it leaves a core
idle, and a writer can miss many turns while the drain has a backlog.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from django.db import OperationalError
from django.db.backends.sqlite3 import base

from common.file_lock import file_lock


class DatabaseWrapper(base.DatabaseWrapper):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._has_write_lock = False
        self._held_by_transaction = ExitStack()
        self.execute_wrappers.append(self._lock_single_write)

    @contextmanager
    def write_lock(self) -> Iterator[None]:
        """Every write takes this by itself. Take it earlier only to act between the wait and the write."""
        # A database in memory belongs to one process.
        if self._has_write_lock or self.is_in_memory_db():
            yield
            return
        with ExitStack() as held:
            try:
                held.enter_context(file_lock("write", timeout=self.settings_dict["OPTIONS"]["timeout"]))
            except BlockingIOError:
                raise OperationalError("database is locked") from None
            self._has_write_lock = True
            try:
                yield
            finally:
                self._has_write_lock = False

    def _lock_single_write(self, execute: Callable[..., Any], sql: str, *arguments: Any) -> Any:
        if self.in_atomic_block or not sql.startswith(("INSERT", "UPDATE", "DELETE")):
            return execute(sql, *arguments)
        with self.write_lock():
            return execute(sql, *arguments)

    def _start_transaction_under_autocommit(self) -> None:
        with ExitStack() as held:
            held.enter_context(self.write_lock())
            super()._start_transaction_under_autocommit()  # type: ignore[misc]
            self._held_by_transaction = held.pop_all()

    def _commit(self) -> None:
        # If this fails, the transaction stays open until Django rolls it back.
        super()._commit()  # type: ignore[misc]
        self._held_by_transaction.close()

    def _rollback(self) -> None:
        with self._held_by_transaction:
            super()._rollback()  # type: ignore[misc]

    def _close(self) -> None:
        with self._held_by_transaction:
            super()._close()  # type: ignore[misc]
