"""Chooses the drain's batches, so that one integration's backlog does not delay the others.

The events of one integration always keep their order. So do those of all integrations that have no backlog.
"""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from math import inf
from typing import Any
from uuid import UUID

from django.db import connection

from common.db.locks import sqlite_write_lock
from pipeline import inbox
from pipeline.models import Entry, Queue

# A new event waits for the batch in progress, so a paced batch is sized to take about this long.
BATCH_SECONDS = 0.5
# Batches of that size drain a sixth slower. So on PostgreSQL, an integration that has had the inbox to itself
# for ALONE_SECONDS gets long ones. A long batch is given up if another integration's event arrives.
LONG_BATCH_SECONDS, ALONE_SECONDS, CHECK_SECONDS = 1.5, 30, 0.1
# A larger batch costs less for each event. But on SQLite, intake waits while a batch is written.
MIN_WEIGHT, MAX_WEIGHT = 250, {"sqlite": 1500, "postgresql": 5000}
# An integration has a backlog if more than this waits, apart from its largest entry.
BACKLOG_WEIGHT = 500

# Hand-written, because the ORM cannot skip through an index. It reads few entries of each integration.
# With `=` in place of BETWEEN, PostgreSQL would search the whole backlog for each quiet integration.
_NEXT_SOURCE = "SELECT source_id FROM pipeline_entry WHERE lane = 'fast' AND {} ORDER BY source_id LIMIT 1"
_WAITING_SOURCES = f"""
    WITH RECURSIVE sources(id) AS (
        SELECT ({_NEXT_SOURCE.format("source_id IS NOT NULL")})
        UNION ALL SELECT ({_NEXT_SOURCE.format("source_id > sources.id")}) FROM sources WHERE id IS NOT NULL
    )
    SELECT id, (
        SELECT sum(weight) - max(weight) > %s FROM (
            SELECT weight FROM pipeline_entry
            WHERE lane = 'fast' AND source_id BETWEEN sources.id AND sources.id
            ORDER BY source_id, id LIMIT %s
        ) some_entries
    ) FROM sources WHERE id IS NOT NULL
"""


class GivenUp(BaseException):
    """Undoes a batch. It is no `Exception`, so that nothing takes it for the fault of an event."""


class Turns:
    def __init__(self, process: Callable[[list[Entry]], None]) -> None:
        self._process = process
        # The weight drained in a second, for each integration with a backlog, and under None for the others.
        self._rates: dict[UUID | None, float] = {}
        self._last_served, self._last_shared = UUID(int=0), -inf

    def take_turn(self, is_paced: bool) -> int:
        """Processes a batch of the integrations that have no backlog, then one of the next that has.

        Returns the number of entries that it took. Hold the drain's lock.
        """
        # Events that waited for the last batch to be written get in first, or they would wait for two.
        with sqlite_write_lock():
            has_backlog = _find_waiting_sources()
        behind = [source for source in has_backlog if has_backlog[source]]
        self._rates = {key: self._rates[key] for key in self._rates.keys() & {None, *behind}}
        seconds = BATCH_SECONDS if is_paced else None
        if not behind:
            return self._run_batch(None, None, seconds)
        others = [source for source in has_backlog if not has_backlog[source]]
        count = self._run_batch(None, others, seconds) if others else 0
        source = self._last_served = min(behind, key=lambda source: (source <= self._last_served, source))
        if len(has_backlog) > 1:
            self._last_shared = time.monotonic()
        is_alone = time.monotonic() - self._last_shared > ALONE_SECONDS
        if is_paced and is_alone and connection.vendor == "postgresql":
            seconds = LONG_BATCH_SECONDS
        elif is_paced and others and connection.vendor == "sqlite":
            # The others have waited for one batch already, and their messages may have to wait for this one.
            seconds = BATCH_SECONDS / 2
        return count + self._run_batch(source, [source], seconds)

    def _run_batch(self, key: UUID | None, sources: list[UUID] | None, seconds: float | None) -> int:
        started, weight = time.monotonic(), MAX_WEIGHT[connection.vendor]
        if seconds:
            weight = min(weight, max(MIN_WEIGHT, int(self._rates.get(key, 0) * seconds)))
        entries = inbox.take(Queue.FAST, weight, sources)
        taken, is_long = sum(entry.weight for entry in entries), seconds == LONG_BATCH_SECONDS
        # One entry cannot be made shorter, and neither can a batch of the least weight.
        may_give_up = is_long and len(entries) > 1 and weight > MIN_WEIGHT
        try:
            with _giving_way(key, started + taken / self._rates[key]) if may_give_up else nullcontext():
                self._process(entries)
        except GivenUp:
            inbox.put_back(entries)
            self._last_shared = time.monotonic()
        else:
            self._rates[key] = taken / (time.monotonic() - started)
        return len(entries)


def _giving_way(source: UUID | None, expected_end: float) -> AbstractContextManager[None]:
    """Raises `GivenUp` at a query if another integration waits, unless the batch should end soon anyway."""
    next_check = time.monotonic() + CHECK_SECONDS

    def check(execute: Callable[..., Any], sql: str, *arguments: Any) -> Any:
        nonlocal next_check
        now = time.monotonic()
        if next_check <= now < expected_end - BATCH_SECONDS and sql.startswith(("SELECT", "INSERT")):
            next_check = now + CHECK_SECONDS
            if _find_waiting_sources().keys() - {source}:
                raise GivenUp
        return execute(sql, *arguments)

    return connection.execute_wrapper(check)


def _find_waiting_sources() -> dict[UUID, bool]:
    """For each integration that has entries in the fast queue: whether they are a backlog."""
    with connection.cursor() as cursor:
        cursor.execute(_WAITING_SOURCES, [BACKLOG_WEIGHT, BACKLOG_WEIGHT + 2])
        return {UUID(str(source)): bool(has_backlog) for source, has_backlog in cursor.fetchall()}
