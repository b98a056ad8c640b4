"""Processes the inbox.

The drain takes the fast queue in batches. In one transaction it records a batch's events, groups the failures
into alerts and fills the outbox. A second worker takes the slow queue, one entry at a time.
"""

from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import cast
from uuid import UUID

from django.db import transaction
from django.db.models import Q

from access.config_cache import cached_config
from alerts.ingest import process_changes
from common.db.bulk import pipelined_inserts
from common.db.connections import is_outage
from common.db.constant_queries import compile_exists
from common.db.locks import ALERTS_LOCK, session_lock, transaction_lock
from jobs.events import Transport
from jobs.formats.base import Payload
from jobs.ingest import Arrival, record
from jobs.models import Integration
from pipeline import inbox
from pipeline.batch import Batch, Payloads
from pipeline.batch_hooks import BATCH_HOOKS
from pipeline.checks import date_repeated_checks
from pipeline.inbox import ENTRY_KINDS
from pipeline.lineage import queue_batch_lineage
from pipeline.models import Entry, Queue
from pipeline.turns import Turns

MAX_SALVAGE_TRIES = 60
LAST_PUSH_STEP = timedelta(seconds=10)

Integrations = dict[UUID | None, Integration]
_any_event_waits = compile_exists(Entry.objects.filter(lane=Queue.FAST))
_any_slow_entry_waits = compile_exists(Entry.objects.filter(lane=Queue.SLOW))


def drain_once(is_paced: bool = False) -> int:
    """Processes the next batches of the fast queue, two at most, and returns the number of their entries.

    A running server passes `is_paced`, which keeps each batch short.
    """
    if not _any_event_waits():
        return 0
    with session_lock("drain"):
        return _turns.take_turn(is_paced)


def process_slow_entry() -> bool:
    """Processes the oldest entry of the slow queue, such as a manifest. Returns False if there was none."""
    if not _any_slow_entry_waits():
        return False
    with session_lock("slow_lane"):
        for entry in inbox.take(Queue.SLOW, 1):
            with inbox.attempt([entry]):
                kind = ENTRY_KINDS[entry.kind]
                assert kind.work
                kind.work(entry, kind.payload.model_validate_json(bytes(entry.body)))
                entry.delete()
    return True


def _process_batch(entries: list[Entry]) -> None:
    with inbox.attempt(entries):
        integrations = _integrations()
        # The entries of a deleted integration are deleted, like the rest of its data.
        deleted = {entry.source_id for entry in entries if entry.source_id} - integrations.keys()
        if deleted:
            Entry.objects.filter(source_id__in=deleted, pk__in=[entry.pk for entry in entries]).delete()
        if live := [entry for entry in entries if entry.source_id not in deleted]:
            _process(live, integrations)


def _process(entries: list[Entry], integrations: Integrations) -> None:
    """If the batch raises, halves it until the bad entry is found. The others are stored in their order."""
    try:
        _commit(*_translate(entries, integrations))
    except Exception as error:
        if is_outage(error):
            raise
        if len(entries) > 1:
            _process(entries[: len(entries) // 2], integrations)
            _process(entries[len(entries) // 2 :], integrations)
        else:
            _salvage(entries[0], integrations)
            inbox.record_error(entries, error)


def _salvage(entry: Entry, integrations: Integrations) -> None:
    """Stores the good events of a bad entry. A later replay adds the other events and the lineage."""
    parts = [slice(None)]
    for _ in range(MAX_SALVAGE_TRIES):
        if not parts:
            return
        part, arrivals = parts.pop(), []
        try:
            # Translated again for each try, because recording modifies the events.
            arrivals = _translate([entry], integrations)[1][part]
            _commit([], [replace(arrival, payload=None) for arrival in arrivals])
        except Exception as error:
            if is_outage(error):
                raise
            if len(arrivals) > 1:
                start = part.start or 0
                middle = start + len(arrivals) // 2
                parts += [slice(middle, start + len(arrivals)), slice(start, middle)]


def _translate(entries: list[Entry], integrations: Integrations) -> tuple[Payloads, list[Arrival]]:
    payloads, arrivals = [], []
    for entry in entries:
        payload = cast(Payload, ENTRY_KINDS[entry.kind].payload.model_validate_json(bytes(entry.body)))
        integration, transport = integrations[entry.source_id], cast(Transport, entry.route)
        arrivals += [
            Arrival(integration, event, transport, entry.received_at, payload)
            for event in payload.translate()
        ]
        payloads.append((entry, integration, payload))
    return payloads, arrivals


def _commit(payloads: Payloads, arrivals: list[Arrival]) -> None:
    with transaction_lock(ALERTS_LOCK), pipelined_inserts():
        date_repeated_checks(arrivals)
        changes = record(arrivals)
        batch = Batch(payloads, changes, process_changes(changes, queue_batch_lineage(changes)))
        for hook in BATCH_HOOKS:
            hook(batch)
        _update_last_push(payloads)
        Entry.objects.filter(pk__in=[entry.pk for entry, _, _ in payloads]).delete()


def _update_last_push(payloads: Payloads) -> None:
    """Makes one query for each integration, at most once in `LAST_PUSH_STEP`."""
    latest = {integration: entry.received_at for entry, integration, _ in payloads if entry.route == "push"}
    for integration, at in latest.items():
        if not integration.last_push_at or integration.last_push_at < at - LAST_PUSH_STEP:
            is_older = Q(last_push_at=None) | Q(last_push_at__lt=at)
            Integration.objects.filter(is_older, pk=integration.pk).update(last_push_at=at)
            transaction.on_commit(partial(setattr, integration, "last_push_at", at))


@cached_config
def _integrations() -> Integrations:
    return {integration.pk: integration for integration in Integration.objects.defer("settings")}


_turns = Turns(_process_batch)
