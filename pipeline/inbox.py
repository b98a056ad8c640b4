"""The inbox: stores accepted requests, gives them to workers in order, and sets aside those that fail."""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from uuid import UUID

from django.db import connection
from django.db.models import F, QuerySet
from django.utils import timezone
from pydantic import BaseModel

from common.db.connections import OUTAGE_ERRORS, is_outage
from common.db.locks import sqlite_write_lock
from common.wakeup import wake
from pipeline.models import Entry, Queue
from tocsin.shared.text import clean_error

logger = logging.getLogger(__name__)

BYTES_PER_WEIGHT = 400
# A larger body gets a commit of its own, so that it cannot delay other requests or make them fail.
MAX_SHARED_BYTES = 2**18
# Only a crash leaves a try counted. The limit is high enough that unrelated restarts do not reach it.
MAX_TRIES, ALONE_AFTER_TRIES = 6, 3


@dataclass(frozen=True)
class EntryKind:
    """A kind of inbox entry.

    A kind without `work` goes to the fast queue, and its payload gives events to the drain. A kind with
    `work` goes to the slow queue. `work` makes its own short commits, and must be safe to run twice.
    """

    name: str
    payload: type[BaseModel]
    work: Callable[[Entry, Any], None] | None = None

    @property
    def queue(self) -> Queue:
        return Queue.SLOW if self.work else Queue.FAST


ENTRY_KINDS: dict[str, EntryKind] = {}
# A kind, the id of its integration or warehouse, the body and the transport.
NewEntry = tuple[EntryKind, UUID | None, bytes, str]
Row = TypeVar("Row")


def register_kind(
    name: str, payload: type[BaseModel], work: Callable[[Entry, Any], None] | None = None
) -> EntryKind:
    ENTRY_KINDS[name] = EntryKind(name, payload, work)
    return ENTRY_KINDS[name]


def accept(kind: EntryKind, source_id: UUID | None, body: bytes, transport: str = "push") -> None:
    """Stores a body that `kind.payload` can parse. Commits at once, unless a transaction is open."""
    accept_all([(kind, source_id, body, transport)])


def accept_parsed(kind: EntryKind, source_id: UUID | None, payload: BaseModel) -> None:
    """Stores only the fields that Tocsin reads: a small part of a manifest or an OpenLineage event."""
    accept(kind, source_id, payload.model_dump_json(exclude_defaults=True).encode())


def accept_all(entries: list[NewEntry]) -> None:
    if not entries:
        return
    is_small = len(entries) == 1 and len(entries[0][2]) <= MAX_SHARED_BYTES
    if is_small and not connection.in_atomic_block:
        _shared_commits.add(entries)
    else:
        _insert(entries)


def _insert(entries: list[NewEntry]) -> None:
    now = connection.ops.adapt_datetimefield_value(timezone.now())
    values: list[Any] = []
    for kind, source_id, body, transport in entries:
        weight = 1 + len(body) // BYTES_PER_WEIGHT
        values += [kind.name, source_id and source_id.hex, transport, kind.queue.value, body, weight, now]
    # Plain SQL, because the ORM's insert would be a third of intake's time for each event.
    with connection.cursor() as cursor:
        cursor.execute(
            "INSERT INTO pipeline_entry "
            "(kind, source_id, route, lane, body, weight, received_at, tries, error) VALUES "
            + ", ".join(["(%s, %s, %s, %s, %s, %s, %s, 0, '')"] * len(entries)),
            values,
        )
    for worker in {"slow_lane" if kind.work else "drain" for kind, *_ in entries}:
        wake(worker)


def take(queue: Queue, max_weight: int, sources: list[UUID] | None = None) -> list[Entry]:
    """Returns the oldest entries, and counts a try for each. After each crash, the batch is smaller."""
    waiting = Entry.objects.filter(lane=queue).order_by("pk")
    if sources:
        waiting = waiting.filter(source_id__in=sources)
    ids: list[int] = []
    total, room = 0, max_weight
    for pk, weight, tries in waiting.values_list("pk", "weight", "tries")[:max_weight]:
        if tries >= MAX_TRIES:
            set_aside(pk, f"The worker died {tries} times while it held this entry.")
            continue
        room = min(room, max_weight // 10**tries if tries < ALONE_AFTER_TRIES else 0)
        if ids and total + weight > room:
            break
        ids.append(pk)
        total += weight
    taken = Entry.objects.filter(pk__in=ids).order_by("pk")
    taken.update(tries=F("tries") + 1)
    return list(taken)


def put_back(entries: list[Entry]) -> None:
    """Undoes `take`, for entries that were not at fault."""
    Entry.objects.filter(pk__in=[entry.pk for entry in entries]).update(tries=F("tries") - 1)


@contextmanager
def attempt(entries: list[Entry]) -> Iterator[None]:
    """If the block raises, a single entry is set aside. A database outage does not count as a try."""
    try:
        yield
    except Exception as error:
        if is_outage(error):
            with suppress(*OUTAGE_ERRORS):
                put_back(entries)
            raise
        record_error(entries, error)


def set_aside(entry_id: int, cause: str) -> None:
    logger.error("Inbox entry %s was set aside: %s", entry_id, cause)
    Entry.objects.filter(pk=entry_id).update(
        lane=Queue.SET_ASIDE, error=clean_error(cause), is_reviewed=False
    )


def replay(entries: QuerySet[Entry]) -> int:
    """Puts entries that were set aside back in their queues."""
    aside, count = entries.filter(lane=Queue.SET_ASIDE), 0
    for kind in ENTRY_KINDS.values():
        count += aside.filter(kind=kind.name).update(lane=kind.queue, tries=0, error="")
    wake("drain")
    return count


def record_error(entries: list[Entry], error: Exception) -> None:
    """Sets a single entry aside. Several entries stay in the inbox, to be tried in smaller batches."""
    logger.error("Processing %s inbox entries raised", len(entries), exc_info=error)
    if len(entries) == 1:
        set_aside(entries[0].pk, f"{type(error).__name__}: {error}")


class GroupCommit(Generic[Row]):
    """Lets the requests that arrive during a commit share the next commit."""

    def __init__(self, write: Callable[[list[Row]], None]) -> None:
        self._write = write
        self._changed = threading.Condition()
        self._is_writing = False
        self._rows: list[Row] = []
        self._outcome: Future[None] = Future()

    def add(self, rows: list[Row]) -> None:
        """Waits until the rows are stored, or raises the group's error. Call it outside a transaction."""
        with self._changed:
            self._rows += rows
            outcome = self._outcome
            self._changed.wait_for(lambda: outcome.done() or not self._is_writing)
            leads = not outcome.done()
            self._is_writing |= leads
        if leads:
            self._lead(outcome)
        outcome.result()

    def _lead(self, outcome: Future[None]) -> None:
        try:
            # More rows can join the group while it waits for SQLite's write lock.
            with sqlite_write_lock():
                self._write(self._close_group())
            outcome.set_result(None)
        except BaseException as error:
            if self._outcome is outcome:
                self._close_group()
            outcome.set_exception(error)
        with self._changed:
            self._is_writing = False
            self._changed.notify_all()

    def _close_group(self) -> list[Row]:
        with self._changed:
            rows, self._rows, self._outcome = self._rows, [], Future()
        return rows


_shared_commits = GroupCommit(_insert)
