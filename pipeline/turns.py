"""Chooses the drain's batches, so that one integration's backlog does not delay the others.

The events of one integration always keep their order. So do those of all integrations that have no backlog.
"""

import time
from collections.abc import Iterator
from uuid import UUID

from django.db import connection

from pipeline import inbox
from pipeline.models import Entry, Queue

# A new event waits for the batch in progress, so a paced batch is sized to take about this long.
BATCH_SECONDS = 0.5
# A larger batch costs less for each event. But on SQLite, intake waits while a batch is written.
MIN_WEIGHT, MAX_WEIGHT = 250, {"sqlite": 1500, "postgresql": 5000}
# An integration has a backlog if more than this waits, apart from its largest entry.
BACKLOG_WEIGHT = 500

# Hand-written, because the ORM cannot skip through an index. It reads few entries of each integration.
_NEXT_SOURCE = "SELECT source_id FROM pipeline_entry WHERE lane = 'fast' AND {} ORDER BY source_id LIMIT 1"
_WAITING_SOURCES = f"""
    WITH RECURSIVE sources(id) AS (
        SELECT ({_NEXT_SOURCE.format("source_id IS NOT NULL")})
        UNION ALL SELECT ({_NEXT_SOURCE.format("source_id > sources.id")}) FROM sources WHERE id IS NOT NULL
    )
    SELECT id, (
        SELECT sum(weight) - max(weight) > %s FROM (
            SELECT weight FROM pipeline_entry WHERE lane = 'fast' AND source_id = sources.id LIMIT %s
        ) some_entries
    ) FROM sources WHERE id IS NOT NULL
"""


class Turns:
    def __init__(self) -> None:
        # The weight of the next batch of each integration with a backlog, and under None of all the others.
        self._weights: dict[UUID | None, int] = {}
        self._last_served = UUID(int=0)

    def next_batches(self, is_paced: bool) -> Iterator[list[Entry]]:
        """A batch of the integrations that have no backlog, and then one of the next integration that has.

        Hold the drain's lock, and process each batch before you ask for the next.
        """
        has_backlog = _find_waiting_sources()
        behind = [source for source in has_backlog if has_backlog[source]]
        self._weights = {key: self._weights[key] for key in self._weights.keys() & {None, *behind}}
        if not behind:
            yield from self._batch(None, None, is_paced)
            return
        if others := [source for source in has_backlog if not has_backlog[source]]:
            yield from self._batch(None, others, is_paced)
        self._last_served = min(behind, key=lambda source: (source <= self._last_served, source))
        yield from self._batch(self._last_served, [self._last_served], is_paced)

    def _batch(self, key: UUID | None, sources: list[UUID] | None, is_paced: bool) -> Iterator[list[Entry]]:
        started, largest = time.perf_counter(), MAX_WEIGHT[connection.vendor]
        entries = inbox.take(Queue.FAST, self._weights.get(key, MIN_WEIGHT) if is_paced else largest, sources)
        yield entries
        rate = sum(entry.weight for entry in entries) / (time.perf_counter() - started)
        self._weights[key] = max(MIN_WEIGHT, min(int(rate * BATCH_SECONDS), largest))


def _find_waiting_sources() -> dict[UUID, bool]:
    """For each integration that has entries in the fast queue: whether they are a backlog."""
    with connection.cursor() as cursor:
        cursor.execute(_WAITING_SOURCES, [BACKLOG_WEIGHT, BACKLOG_WEIGHT + 2])
        return {UUID(str(source)): bool(has_backlog) for source, has_backlog in cursor.fetchall()}
