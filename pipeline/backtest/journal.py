"""The journal: failures, and the successes that may end them, in the order in which they arrived.

The drain writes one `JournalPage` for each integration in a batch, and backtests read them back. A page
stores each event, and each failure in it, as a JSON array, so never change the order of the values.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from datetime import UTC, datetime
from itertools import count
from typing import TYPE_CHECKING, Any
from uuid import UUID

from django.db.models import QuerySet
from pydantic_core import from_json, to_json

from alerts.engine.grouping import IncomingFailure, OriginEvent, SilentSource
from alerts.ingest import silent_source
from alerts.models import Failure
from common.db.bulk import make
from jobs.models import Job
from jobs.recovery import RecoveryEvidence, RunPosition, TaskList
from pipeline.models import JournalPage

if TYPE_CHECKING:
    from pipeline.batch import Batch

MAX_DAYS = 90
PAGES_PER_READ = 200
# Replaying an event takes about as long as skipping this many events of other jobs.
SKIPS_PER_REPLAY = 20


def write_journal(batch: "Batch") -> None:
    """A batch hook. `_parse_event` reads what it writes."""
    new = {(f.origin, f.run_id, f.run_source_id, f.subject, f.condition): f for f in batch.failures}
    pages: dict[tuple[UUID, datetime | None], list[Any]] = defaultdict(list)
    for change in batch.changes:
        if not (change.failures or change.evidence):
            continue
        job, run, at = change.job, change.run, change.arrival.at
        run_id, is_history = change.run_id, change.arrival.transport == "history"
        if is_history:
            # A first collection arrives all at once, so each run is placed at the time when it happened.
            at = min(at, (run and (run.ended_at or run.started_at)) or at)
        failures = []
        for detected in change.failures:
            key = (job.origin, run_id, change.occurrence, detected.subject, detected.condition)
            # The row has the details that later events in the batch added.
            if row := detected if is_history else new.pop(key, None):
                facts = (row.subject, row.condition, row.table, row.reads, row.failed_tasks)
                extras: list[Any] = [detected.task_owners] if detected.task_owners else []
                if isinstance(row, Failure) and row.awaited_task:
                    extras = [detected.task_owners or {}, row.awaited_task]
                is_recovered = row.subject in change.already_recovered
                failures.append((*facts, tuple(detected.position), is_recovered, *extras))
        if failures or (change.evidence and (change.just_ended or any(change.evidence))):
            run_state = (run_id, run is None or run.has_ended, change.just_ended)
            event = (job.origin, at.timestamp(), *run_state, failures, *(change.evidence or ((), None)))
            if run is None and (source := silent_source(change)):
                event = (*event, *source)
            pages[job.integration_id, at if is_history else None].append(event)
    # Not the batch's first arrival, which may be from the end of another integration's backlog.
    first_arrivals = {change.job.integration_id: change.arrival.at for change in reversed(batch.changes)}
    JournalPage.objects.bulk_create(
        JournalPage(
            integration_id=integration_id,
            at=happened_at or first_arrivals[integration_id],
            is_history=bool(happened_at),
            beats=to_json(events).decode(),
        )
        for (integration_id, happened_at), events in pages.items()
    )


def read_journal(
    integration_id: UUID, since: datetime, jobs: Mapping[str, Job]
) -> Iterator[list[OriginEvent]]:
    """Yields the given jobs' events, a batch at a time. No monitor has matched their failures yet.

    A failure that came with a first collection and was then pushed again is yielded only once.
    """
    in_history: set[tuple[Any, ...]] = set()
    failure_ids = count(1)  # the rows are never saved, and numbers are much faster than UUIDs
    pages = _pages(integration_id, since).order_by("at", "id").values_list("is_history", "beats")
    for is_history, text in pages.iterator(PAGES_PER_READ):
        events = [_parse_event(array, jobs, failure_ids) for array in from_json(text) if array[0] in jobs]
        if is_history or in_history:
            for event in events:
                by_identity = {_identity(item.failure): item for item in event.failures}
                event.failures = [item for key, item in by_identity.items() if key not in in_history]
                if is_history:
                    in_history.update(by_identity)
        if events:
            yield events


def limit_period(
    integration_id: UUID, since: datetime, job_ids: Container[str], max_events: int
) -> datetime | None:
    """Returns the start of the latest part of the journal that takes about `max_events` to replay.

    Returns None if the whole period fits. Batches are never split.
    """
    work, start = 0.0, None
    pages = _pages(integration_id, since).order_by("-at", "-id").values_list("at", "beats")
    for at, text in pages.iterator(PAGES_PER_READ):
        if work >= max_events and at != start:
            return start
        start = at
        for job_id, _, _, _, _, failures, *_ in from_json(text):
            work += max(1, len(failures)) if job_id in job_ids else 1 / SKIPS_PER_REPLAY
    return None


def _pages(integration_id: UUID, since: datetime) -> QuerySet[JournalPage]:
    return JournalPage.objects.filter(integration_id=integration_id, at__gte=since)


def _parse_event(array: list[Any], jobs: Mapping[str, Job], failure_ids: Iterator[int]) -> OriginEvent:
    job_id, at, run_id, run_is_over, run_just_ended, failures, successes, task_list, *silent = array
    incoming, source = [], SilentSource(*silent) if silent else None
    for subject, condition, table, reads, failed_tasks, position, is_recovered, *extras in failures:
        failure = make(
            Failure,
            id=next(failure_ids),
            job_id=jobs[job_id].pk,
            run_id=run_id and UUID(run_id),
            subject=subject,
            condition=condition,
            table=table,
            reads=reads,
            failed_tasks=failed_tasks,
            source_moment=position,
        )
        failure.origin = job_id
        incoming.append(item := IncomingFailure(failure, (), is_recovered, silent_source=source))
        if extras:
            failure.task_owners, *awaited = extras
            item.awaited_task = awaited[0] if awaited else ""
    evidence = RecoveryEvidence(
        [(subject, RunPosition(*position)) for subject, position in successes],
        TaskList(task_list[0], RunPosition(*task_list[1]), *task_list[2:]) if task_list else None,
    )
    ended_run_id = run_id if run_just_ended else None
    return OriginEvent(job_id, datetime.fromtimestamp(at, UTC), incoming, evidence, run_is_over, ended_run_id)


def _identity(failure: Failure) -> tuple[Any, ...]:
    return failure.run_id or (failure.origin, repr(failure.position)), failure.subject, failure.condition
