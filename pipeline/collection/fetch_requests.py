"""Runs the fetch requests that are due, as tasks on django-q2's `collection` cluster.

An integration has at most two tasks at a time: one for a full collection, and one for its single runs. So a
source that hangs cannot take all the workers.
"""

import logging
from contextlib import closing
from datetime import timedelta
from functools import cache
from uuid import UUID

from django.conf import settings
from django.db.models import F, QuerySet
from django.utils import timezone
from django_q.brokers import Broker, get_broker
from django_q.tasks import async_task

from access.config_cache import cached_config
from common.db.locks import MACHINES_LOCK, Lease, claim_due, count_holders
from common.file_lock import file_lock
from jobs.collection import (
    CLUSTER,
    new_fetch_request,
    request_collection,
    routine_request_id,
    save_fetch_requests,
)
from jobs.events import RunEvent
from jobs.integrations import source_of
from jobs.models import Cue, SourceState
from jobs.sources.base import NotReady
from jobs.statuses import STEP_FAILED
from jobs.vendors.api import VendorError
from pipeline.batch import Batch
from pipeline.collection.collector import EventBuffer, collect

logger = logging.getLogger(__name__)

# The waits between tries to fetch one run. After the last try, the next full collection finds the run.
RETRY_SECONDS = (1, 3, 10, 30, 60, 120, 300)
# How long a request, or a full collection, waits for another worker when its own has died.
LEASE = timedelta(minutes=3)
# Shorter, because new requests for the integration's single runs wait for it too.
SINGLE_RUNS_LEASE = timedelta(minutes=1)
# Full collections can take many minutes, so they leave this many workers a machine free for single runs.
RESERVED_WORKERS = 2


def queue_due_fetch_requests() -> None:
    # Raises while Redis is down. Then `/readyz` reports it, and no lease is taken for a task that is lost.
    _broker().ping()
    due = list(_due_requests().values_list("integration", "hint"))
    states = SourceState.objects.order_by(F("tried_at").asc(nulls_first=True))
    if single := {integration_id for integration_id, target in due if target}:
        claim_due(
            states.filter(integration__in=single), "fetching_until", SINGLE_RUNS_LEASE, on_claim=_queue_task
        )
    if full := {integration_id for integration_id, target in due if not target}:
        collecting = states.filter(busy_until__gt=timezone.now()).count()
        machines = max(count_holders(MACHINES_LOCK), 1)
        room = max(machines * (settings.TOCSIN_COLLECTION_WORKERS - RESERVED_WORKERS) - collecting, 0)
        claim_due(states.filter(integration__in=full), "busy_until", LEASE, on_claim=_queue_task, limit=room)


def run_fetch_requests(lease: Lease) -> None:
    """The task. `lease` is on an integration's `SourceState`: for its full collections or its single runs."""
    try:
        with file_lock(f"source-{lease.pk}-{lease.field}", timeout=0):
            _run_due_requests(lease)
    except BlockingIOError:
        # An earlier task has outlasted its lease, and still waits for the source. This lease is left to run
        # out, so that another task is not queued at once.
        return
    except Exception:
        # Logged here, because django-q2 would store the traceback without masking its secrets.
        logger.exception("A fetch request raised")
    lease.release()


def request_retry_status(batch: Batch) -> None:
    """Where an event does not say whether a failed try will be retried, asks the source's API."""
    targets = [
        (change.arrival.integration.pk, target_of(event, step))
        for change in batch.changes
        if (target_of := change.arrival.integration.traits.last_try_target)
        and isinstance(event := change.arrival.event, RunEvent)
        for step in event.steps
        if step.last_try != "yes" and step.status in STEP_FAILED and change.run and not change.run.has_ended
    ]
    connected = _connected_integrations() if targets else set()
    save_fetch_requests([new_fetch_request(pk, target) for pk, target in targets if pk in connected])


def _due_requests() -> QuerySet[Cue]:
    return Cue.objects.filter(due_at__lte=timezone.now())


@cache
def _broker() -> Broker:
    return get_broker(CLUSTER)


def _queue_task(lease: Lease) -> None:
    async_task(run_fetch_requests, lease, broker=_broker())


def _run_due_requests(lease: Lease) -> None:
    is_full = lease.field == "busy_until"
    due = _due_requests().filter(integration__state=lease.pk).order_by("due_at")
    for pk, target in list(due.values_list("pk", "hint")):
        # The lease may have run out while the task was queued. Another task then has the work.
        if is_full != bool(target) and lease.renew():
            for claim in claim_due(Cue.objects.filter(pk=pk), "due_at", LEASE):
                _run_request(claim, lease)


def _run_request(claim: Lease, integration_lease: Lease) -> None:
    """If the request is repeated meanwhile, the claim is lost. The request stays, to fetch newer data."""
    if (request := claim.row.first()) is None:
        return
    # Counted first, because the request may kill this process.
    claim.row.update(tries=request.tries + 1, is_waiting=True)
    if request.tries <= len(RETRY_SECONDS):
        if not request.hint:
            is_routine = request.pk == routine_request_id(request.integration_id)
            collect(request.integration_id, integration_lease.keep_alive, may_skip=is_routine)
        elif wait := _fetch_one(request):
            claim.release(timezone.now() + timedelta(seconds=wait), is_waiting=False)
            return
    claim.row.delete()


def _fetch_one(request: Cue) -> float | None:
    """Fetches one run or task. Returns the seconds to wait before the next try, if one is needed."""
    if not (source := source_of(request.integration)):
        return None
    try:
        with closing(EventBuffer(request.integration_id, lambda _: "push")) as buffer:
            for event in source.fetch(request.hint):
                buffer.add(event)
    except (NotReady, VendorError) as error:
        if request.tries < len(RETRY_SECONDS):
            return RETRY_SECONDS[request.tries]
        if isinstance(error, VendorError):
            # If the error lasts, a full collection shows it on the integration's page.
            request_collection(request.integration_id)
    return None


@cached_config
def _connected_integrations() -> set[UUID]:
    return set(SourceState.objects.filter(every_minutes__isnull=False).values_list("integration", flat=True))
