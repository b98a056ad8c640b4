"""Deletes old rows in small steps, so that intake never waits for long."""

import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from auditlog.context import disable_auditlog
from auditlog.models import LogEntry
from django.conf import settings
from django.contrib.admin.models import LogEntry as AdminLogEntry
from django.contrib.sessions.models import Session
from django.db import connection
from django.db.models import Exists, OuterRef, QuerySet
from django.utils import timezone
from django_q.models import Task

from alerts.models import Alert, AlertFailure, Failure, FoldedAlert, PrunedFailure, Silence, SlackClick, Storm
from audiences.models import Delivery, Recipient
from common.chunks import in_chunks
from common.db.locks import ALERTS_LOCK, transaction_lock
from jobs.models import CodeChange, GuessedAttempts, Run, Step, TaskCode
from lineage.models import Check, Edge, SchemaChange, SqlInput, Table, WarehouseUsage
from lineage.models.table import has_edge
from monitors.scheduled.bad_rows import expired_samples
from monitors.scheduled.history import expired_measurements, expired_values
from pipeline.backtest.journal import MAX_DAYS
from pipeline.models import HANDOFF_LIFETIME, Downtime, Entry, Handoff, JournalPage, Pulse, Queue

ROWS_PER_STEP = 300
# A search for expired rows may read the whole table, so each search finds enough rows for many steps.
ROWS_PER_SEARCH = 30_000
SECONDS_PER_TURN = 20


def prune() -> None:
    """Deletes for at most `SECONDS_PER_TURN`. The next call deletes the rest."""
    deadline = time.monotonic() + SECONDS_PER_TURN
    _date_retired_recipients()
    for rows in _expired(timezone.now()):
        for ids in _in_steps(rows):
            if (started := time.monotonic()) > deadline:
                return
            # Under the drain's lock, so that the drain cannot use a row that is being deleted.
            with transaction_lock(ALERTS_LOCK), disable_auditlog():
                expired = rows.filter(pk__in=ids)
                if rows.model is Failure:
                    markers = [PrunedFailure(id=pk) for pk in expired.values_list("pk", flat=True)]
                    PrunedFailure.objects.bulk_create(markers, ignore_conflicts=True)
                elif rows.model is Recipient:
                    # Locks the rows, because a user may be adding one to its audience again.
                    expired = rows.filter(
                        pk__in=list(expired.select_for_update().values_list("pk", flat=True))
                    )
                expired.delete()
            time.sleep(time.monotonic() - started)
    _prune_cache()


def _date_retired_recipients() -> None:
    """Here, because the database also takes recipients out of an audience, when that is deleted."""
    undated = Recipient.objects.filter(audience=None, retired_at=None)
    if undated.exists():
        undated.update(retired_at=timezone.now())


def _prune_cache() -> None:
    """Django drops an expired row only when it is read again, or when the table is full."""
    expired = f"SELECT cache_key FROM access_cache WHERE expires < %s LIMIT {10 * ROWS_PER_STEP}"
    with connection.cursor() as cursor:
        now = connection.ops.adapt_datetimefield_value(timezone.now())
        cursor.execute(f"DELETE FROM access_cache WHERE cache_key IN ({expired})", [now])


def _in_steps(rows: QuerySet[Any]) -> Iterator[list[Any]]:
    """Yields lists of ids until no row is left. The caller must delete the rows of each list."""
    while ids := list(rows.values_list("pk", flat=True)[:ROWS_PER_SEARCH]):
        yield from in_chunks(ids, ROWS_PER_STEP)


def _expired(now: datetime) -> Iterator[QuerySet[Any]]:
    """Each query runs again under the drain's lock, so none may have a subquery that reads a whole table."""

    def before(kind: str) -> datetime:
        return now - timedelta(days=settings.TOCSIN_KEEP_DAYS[kind])

    # These hold values from users' tables, so they do not wait behind a backlog of old runs.
    yield expired_samples(now)
    yield Handoff.objects.filter(left_at__lt=now - HANDOFF_LIFETIME)
    open_alerts = Alert.objects.filter(closed_at=None)
    in_open_alerts = AlertFailure.objects.filter(alert__closed_at=None, failure__run__isnull=False)
    runs = Run.objects.filter(started_at__lt=before("runs")).exclude(ended_at__gte=before("runs"))
    runs = runs.exclude(heard_at__gte=before("runs"))
    # A run cannot join an alert without a new event, which moves `heard_at`. So open alerts are tested once.
    # Steps are deleted first and separately, because one run may have thousands.
    for ids in _in_steps(runs.exclude(pk__in=in_open_alerts.values("failure__run"))):
        yield Step.objects.filter(run__in=runs.filter(pk__in=ids))
        yield runs.filter(pk__in=ids)
    alerts = Alert.objects.filter(closed_at__lt=before("alerts"))
    for ids in _in_steps(alerts):
        yield AlertFailure.objects.filter(alert__in=alerts.filter(pk__in=ids))
        yield alerts.filter(pk__in=ids)
    yield Failure.objects.filter(
        ~Exists(AlertFailure.objects.filter(failure=OuterRef("pk"))), arrived_at__lt=before("alerts")
    )
    yield Delivery.objects.filter(
        ~Exists(open_alerts.filter(pk=OuterRef("alert_id"))),
        finished_at__lt=before("deliveries"),
    )
    yield SlackClick.objects.filter(received_at__lt=before("deliveries"))
    yield Entry.objects.filter(lane=Queue.SET_ASIDE, received_at__lt=before("set_aside"))
    yield Silence.objects.filter(ends_at__lt=before("alerts"))
    yield Check.objects.filter(checked_at__lt=before("runs"))
    yield SqlInput.objects.filter(
        *(~Exists(model.objects.filter(sql_inputs=OuterRef("group"))) for model in (Failure, Check))
    )
    yield Storm.objects.filter(
        ~Exists(FoldedAlert.objects.filter(storm=OuterRef("pk"))), last_folded_at__lt=before("alerts")
    )
    # An open alert keeps its deliveries, so its recipients stay for the closing message.
    yield Recipient.objects.filter(
        *(~Exists(model.objects.filter(recipient=OuterRef("pk"))) for model in (Delivery, Storm)),
        audience=None,
        retired_at__lt=before("deliveries"),
    )
    yield GuessedAttempts.objects.filter(changed_at__lt=before("runs"))
    yield JournalPage.objects.filter(at__lt=max(before("alerts"), now - timedelta(days=MAX_DAYS)))
    yield from expired_measurements(now, settings.TOCSIN_KEEP_DAYS["measurements"])
    yield CodeChange.objects.filter(at__lt=before("alerts"))
    yield TaskCode.objects.filter(ran_at__lt=before("alerts"))
    yield SchemaChange.objects.filter(at__lt=before("alerts"))
    yield WarehouseUsage.objects.filter(day__lt=before("alerts").date())
    yield Table.objects.filter(
        ~has_edge(Edge.objects.all(), "table"),
        ~Exists(Failure.objects.filter(measured_table=OuterRef("pk"))),
        dropped_at__lt=before("alerts"),
        rule_results=None,
        domains=None,
    )
    yield from expired_values(now, settings.TOCSIN_KEEP_DAYS["measurements"])
    yield Downtime.objects.filter(ended_at__lt=before("runs"))
    yield LogEntry.objects.filter(timestamp__lt=before("history"))
    yield AdminLogEntry.objects.filter(action_time__lt=before("history"))
    # django-q2 stores each task that failed, with its arguments and traceback.
    yield Task.objects.filter(stopped__lt=before("set_aside"))
    # The heartbeats of periodic tasks that were renamed or removed.
    yield Pulse.objects.filter(at__lt=now - timedelta(days=30))
    yield Session.objects.filter(expire_date__lt=now)
