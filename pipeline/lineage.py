"""Finds the lineage in a batch and puts it in the slow queue. The drain can use it before it is stored."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import groupby
from uuid import UUID

from django.utils import timezone

from access.ids import derived_id
from common.db.bulk import fetch_by_id, make, upsert
from common.db.constant_queries import compile_rows
from jobs.events import RunEvent
from jobs.formats.base import Shape
from jobs.formats.openlineage.translation import OpenLineageEvent
from jobs.formats.push import JobAsset, PushedJobs, PushedRuns
from jobs.ingest import JobChange
from jobs.sources.base import EventList
from lineage.formats import built_tables, dbt, openlineage, push
from lineage.graph import store
from lineage.graph.edge_sets import EdgeSet
from lineage.graph.traversal import GraphReader
from lineage.models.graph import Receipt
from pipeline import inbox
from pipeline.inbox import register_kind
from pipeline.models import Entry, Queue

# An unchanged edge set is stored again only this often, so an edge's `seen_at` can be this far behind.
STORE_REPEATS_EVERY = timedelta(hours=1)
# The drain reads at most this much lineage that is still queued from earlier batches: about 400 kB.
MAX_WAITING_WEIGHT = 1000
MAX_WAITING_ENTRIES = 50


class QueuedEdgeSets(Shape):
    statements: list[EdgeSet]  # the name is stored in inbox entries


LINEAGE = register_kind(
    "lineage", QueuedEdgeSets, lambda entry, body: store.store_edge_sets(body.statements, entry.received_at)
)
EXPIRY = register_kind("lineage_expiry", Shape, lambda entry, _: store.delete_expired(entry.received_at))

_WAITING = Entry.objects.filter(lane=Queue.SLOW, kind=LINEAGE.name).order_by("-pk")
_newest_waiting_sizes = compile_rows(
    _WAITING.filter(weight__lte=MAX_WAITING_WEIGHT).values_list("pk", "weight")[:MAX_WAITING_ENTRIES]
)


def queue_edge_sets(edge_sets: list[EdgeSet]) -> None:
    if edge_sets:
        inbox.accept(
            LINEAGE, None, QueuedEdgeSets.model_construct(statements=edge_sets).model_dump_json().encode()
        )


def queue_batch_lineage(changes: list[JobChange]) -> GraphReader:
    """Queues a batch's new lineage as one entry. Costs no query when the batch has none."""
    found = list(_find_edge_sets(changes))
    new = _drop_repeats(found, timezone.now()) if found else []
    queue_edge_sets(new)
    return GraphReader(lambda: new + _queued_edge_sets())


def expire_edges() -> None:
    """A periodic task. It deletes through the slow queue, so that it never runs while edges are stored."""
    if store.expired_edges(timezone.now()).exists():
        inbox.accept(EXPIRY, None, b"{}")


def _find_edge_sets(changes: list[JobChange]) -> Iterator[EdgeSet]:
    # One payload can cause several changes, which are next to each other in the batch.
    for _, group in groupby(changes, lambda change: id(change.arrival.payload)):
        own_changes = list(group)
        payload, job = own_changes[0].arrival.payload, own_changes[0].job
        if isinstance(payload, OpenLineageEvent):
            if payload.inputs or payload.outputs:
                yield from openlineage.event_edge_sets(payload, own_changes[0].arrival.event, job.pk)
        elif isinstance(payload, PushedRuns):
            for run, change in zip(payload.events, own_changes, strict=True):
                if run.inputs or run.outputs or run.task_runs:
                    yield from push.run_edge_sets(run, change.job)
        elif isinstance(payload, PushedJobs):
            for event, change in zip(payload.events, own_changes, strict=True):
                yield from push.job_edge_sets(event.etl_asset, change.job)
        elif isinstance(payload, EventList) and (pushed := payload.pushed):
            yield from (
                push.job_edge_sets(pushed, job)
                if isinstance(pushed, JobAsset)
                else push.run_edge_sets(pushed, job)
            )
        elif isinstance(payload, EventList) and payload.tables is not None:
            yield built_tables.edge_set(payload.tables, job.pk, is_run=own_changes[0].run is not None)
        elif manifest := getattr(payload, "manifest", None):
            events = (change.arrival.event for change in own_changes)
            ran = {step.source_id for event in events if isinstance(event, RunEvent) for step in event.steps}
            yield from dbt.manifest_edge_sets(manifest, job.pk, ran)


def _drop_repeats(edge_sets: list[EdgeSet], now: datetime) -> list[EdgeSet]:
    """Drops repeated and outdated sets. It saves receipts, so call it in the transaction that queues them."""
    digests = [edge_set.digest() for edge_set in edge_sets]
    ids = [
        derived_id(edge_set.job_id, edge_set.origin, edge_set.subject or digest)
        for edge_set, digest in zip(edge_sets, digests, strict=True)
    ]
    receipts = fetch_by_id(Receipt, set(ids))
    to_store: list[EdgeSet] = []
    changed_receipts: dict[UUID, Receipt] = {}
    for edge_set, digest, pk in zip(edge_sets, digests, ids, strict=True):
        last = receipts.get(pk)
        if last and last.stated_at and edge_set.at and edge_set.at < last.stated_at:
            continue
        if last and last.digest == digest:
            edge_set.replaces = []
            if now - last.heard_at < STORE_REPEATS_EVERY:
                if last.stated_at != edge_set.at:
                    last.stated_at, changed_receipts[pk] = edge_set.at, last
                continue
        to_store.append(edge_set)
        receipts[pk] = changed_receipts[pk] = make(
            Receipt, id=pk, job_id=edge_set.job_id, digest=digest, stated_at=edge_set.at, heard_at=now
        )
    upsert(changed_receipts.values(), ["digest", "stated_at", "heard_at"])
    return to_store


def _queued_edge_sets() -> list[EdgeSet]:
    room = MAX_WAITING_WEIGHT
    ids = [pk for pk, weight in _newest_waiting_sizes() if (room := room - weight) >= 0]
    bodies = _WAITING.filter(pk__in=ids).values_list("body", flat=True) if ids else []
    return [
        edge_set for body in bodies for edge_set in QueuedEdgeSets.model_validate_json(bytes(body)).statements
    ]
