"""Puts pushed and collected query logs in the slow queue, and turns them into lineage there."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from uuid import UUID

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone
from django_q.tasks import async_task

from common.chunks import in_chunks
from common.db.locks import claim_due, session_lock
from common.file_lock import file_lock
from common.wakeup import wake
from jobs.vendors.privileges import check_privileges
from lineage.looks.schedule import is_awake, is_waking_due
from lineage.models import QueryLog, Warehouse
from lineage.querylogs.readers import READERS, default_log, is_collectable, reading_wakes
from lineage.querylogs.resolver import can_list, list_tables
from lineage.querylogs.scrubber import Listing, LoggedQuery, ScrubbedQueries, ScrubbedQuery, scrub
from lineage.querylogs.sessions import Sessions
from lineage.warehouses.base import Session, WarehouseError
from pipeline import inbox
from pipeline.inbox import EntryKind, register_kind
from pipeline.models import Entry, Queue

EVERY = timedelta(hours=1)
QUERIES_PER_ENTRY = 1000
HELD_PER_LISTING, HELD_TOO_LONG = 50, timedelta(minutes=3)
SESSIONS = "/sessions"  # a key of `QueryLog.position` that no log file can have as its name


def _process_entry(entry: Entry, queries: ScrubbedQueries) -> None:
    from lineage.querylogs.edges import QueryBatch
    from pipeline.drain import drain_once

    # The jobs that the tags name may have been pushed just before the queries.
    while Entry.objects.filter(lane=Queue.FAST, pk__lt=entry.pk).exists():
        drain_once(is_paced=True)
    if warehouse := entry.source_id and Warehouse.objects.filter(pk=entry.source_id).first():
        batch = QueryBatch(warehouse, queries, entry.received_at, is_pushed=entry.route == "push")
        if queries.listing is None and (names := batch.names_to_list()):
            _hold(entry, queries.model_copy(update={"names_to_list": names}))
        else:
            batch.store()


def _hold(entry: Entry, queries: ScrubbedQueries) -> None:
    """A task asks the warehouse, so that a slow warehouse cannot delay the rest of the slow queue."""
    same = {name: getattr(entry, name) for name in ("kind", "source_id", "route", "weight", "received_at")}
    with transaction.atomic():
        is_first = not _held().filter(source_id=entry.source_id).exists()
        Entry.objects.create(lane=Queue.HELD, body=queries.model_dump_json().encode(), **same)
        Entry.objects.filter(pk=entry.pk).delete()
    if is_first:
        async_task(release_held, entry.source_id)


def release_held(warehouse_id: UUID) -> None:
    """Lists the tables that a warehouse's held queries name, and returns the queries to the slow queue."""
    held = _held().filter(source_id=warehouse_id).order_by("pk")
    with suppress(BlockingIOError), file_lock(f"held-queries-{warehouse_id}", timeout=0):
        while entries := list(held[:HELD_PER_LISTING]):
            bodies = {entry.pk: ScrubbedQueries.model_validate_json(bytes(entry.body)) for entry in entries}
            names = {name for queries in bodies.values() for name in queries.names_to_list}
            warehouse = Warehouse.objects.filter(pk=warehouse_id).first()
            listing = list_tables(warehouse, names) if warehouse and can_list(warehouse) else Listing()
            for pk, queries in bodies.items():
                body = queries.model_copy(update={"listing": listing}).model_dump_json().encode()
                held.filter(pk=pk).update(lane=Queue.SLOW, body=body)
            wake("slow_lane")


def _held() -> QuerySet[Entry]:
    return Entry.objects.filter(lane=Queue.HELD)


QUERIES = register_kind("queries", ScrubbedQueries, _process_entry)


def query_entries(
    queries: Iterable[LoggedQuery],
    warehouse_id: UUID,
    dialect: str,
    transport: str,
    sessions: Sessions | None = None,
) -> list[tuple[EntryKind, UUID | None, bytes, str]]:
    """Builds the entries for `inbox.accept_all`. Literals are removed first, so the inbox never has them."""
    counts: dict[ScrubbedQuery, int] = {}
    sessions = sessions or Sessions()
    for logged in queries:
        query = sessions.follow(logged, scrub(logged, dialect), dialect)
        counts[query] = counts.pop(query, 0) + 1  # A repeated query moves to the end.
    return [
        (QUERIES, warehouse_id, ScrubbedQueries(counted=chunk).model_dump_json().encode(), transport)
        for chunk in in_chunks(counts.items(), QUERIES_PER_ENTRY)
    ]


def collect_due() -> None:
    """A periodic task: starts a task for each connected warehouse whose log is due."""
    # Their task may have been lost in a crash.
    waiting = _held().filter(received_at__lt=timezone.now() - HELD_TOO_LONG).order_by()
    for warehouse_id in waiting.values_list("source_id", flat=True).distinct():
        async_task(release_held, warehouse_id)
    now, may_read, due_times = timezone.now(), [], dict(QueryLog.objects.values_list("warehouse", "due_at"))
    for warehouse in filter(is_collectable, Warehouse.objects.all()):
        if warehouse.pk not in due_times:
            QueryLog.objects.get_or_create(
                warehouse=warehouse, defaults={"is_enabled": default_log(warehouse).is_enabled}
            )
        # A log that was just turned on has no due time. After that read, it shares the warehouse's wakings.
        is_free = not reading_wakes(warehouse) or is_awake(warehouse, now)
        if is_free or is_waking_due(warehouse, now) or due_times.get(warehouse.pk) is None:
            may_read.append(warehouse.pk)
    logs = QueryLog.objects.filter(warehouse__in=may_read, is_enabled=True)
    claim_due(logs, "due_at", EVERY, on_claim=lambda lease: async_task(collect, lease.pk))


def collect(log_id: UUID) -> None:
    """Each page and the position after it are saved in one commit, so no page is lost or read twice."""
    with session_lock(f"query-log-{log_id}"):
        logs = QueryLog.objects.filter(pk=log_id)
        if (log := logs.select_related("warehouse").first()) is None:
            return
        try:
            with log.warehouse.connect() as session:
                problem = _read(session, log)
        except WarehouseError as error:
            problem = str(error)
        logs.update(error=problem, **({} if problem else {"collected_at": timezone.now()}))


def _read(session: Session, log: QueryLog) -> str:
    """Returns which privilege is missing, if that is why the log was refused, masked or empty."""
    warehouse, has_tags = log.warehouse, False
    sessions = Sessions(log.position.pop(SESSIONS, None))
    try:
        for queries, position in READERS[warehouse.type](session, warehouse, log.position):
            has_tags = has_tags or any("{" in f"{query.text}{query.tag}" for query in queries)
            entries = query_entries(queries, warehouse.pk, warehouse.type, "collection", sessions)
            with transaction.atomic():
                inbox.accept_all(entries)
                QueryLog.objects.filter(pk=log.pk).update(position=position | {SESSIONS: sessions.settings})
    except WarehouseError as error:
        if error.is_denial and (missing := check_privileges(session.log_probes()).detail):
            return missing
        raise
    return check_privileges(session.log_probes()).detail if session.log_hides_queries and not has_tags else ""
