"""Tocsin's own health, for the programs that watch it.

`/healthz` says whether Tocsin can store events, and `/readyz` whether it can alert. `/api/v1/status/` and
`/metrics` give the backlog. `send_heartbeat` tells an outside service that all is well.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from types import SimpleNamespace

import httpx
from django.conf import settings
from django.contrib.auth.decorators import login_not_required
from django.db import Error, connection, transaction
from django.db.models import Count, Min, Q, QuerySet
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.urls import path
from django.utils import timezone
from drf_spectacular.utils import extend_schema
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from rest_framework.negotiation import DefaultContentNegotiation
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from access.gate import require, visible
from alerts.models import OPEN_STATUSES, Alert
from audiences.models import Delivery
from common import http
from jobs.models import Integration
from monitors.models import ScheduledRule
from pipeline import heartbeats
from pipeline.backlog import current_refusals
from pipeline.models import Entry, Pulse, Queue
from pipeline.workers import STALL_SECONDS

logger = logging.getLogger(__name__)

STALLED_AFTER = timedelta(seconds=30)
EVENTS_STUCK_AFTER = timedelta(minutes=1)
# Twice as long as it takes to notify the fallback audience of a stuck message.
MESSAGES_STUCK_AFTER = timedelta(minutes=10)
# If this many entries in a row are set aside within this time, the fault is probably Tocsin's.
SET_ASIDE_IN_A_ROW, SET_ASIDE_WITHIN = 5, timedelta(minutes=10)
# Anyone may call `/healthz`, so a successful trial write is reused for this long.
TRIAL_SECONDS = 0.25
# Larger than most events, so that it fails on a nearly full disk whenever they would.
_TRIAL_BODY = os.urandom(2**14)
_trial_lock, _last_trial = threading.Lock(), float("-inf")
DESCRIPTIONS = {
    "inbox": "Work waiting or in progress",
    "outbox": "Messages not yet sent",
    "set_aside": "Inbox entries that could not be processed",
    "undeliverable": "Messages given up on",
    "inbox_oldest_seconds": "Age of the oldest event",
    "outbox_oldest_seconds": "Age of the oldest unsent message",
}


def why_not_storing() -> str:
    """Stores an entry and deletes it again, in one commit. Returns the problem, or an empty string."""
    global _last_trial
    with _trial_lock:
        if time.monotonic() - _last_trial >= TRIAL_SECONDS:
            try:
                with transaction.atomic():
                    Entry.objects.create(kind="trial", lane=Queue.FAST, body=_TRIAL_BODY).delete()
            except (Error, OSError) as error:
                logger.error("Events cannot be stored: %s", error)
                # A new connection may find a database that has since become writable.
                if not connection.in_atomic_block:
                    connection.close()
                return "The database cannot be written to."
            _last_trial = time.monotonic()
        return ""


def why_not_alerting() -> str:
    """Returns what would stop a failure from being stored, processed and sent, or an empty string."""
    return why_not_storing() or " ".join(_alerting_problems(timezone.now()))


def stalled_workers(after: timedelta = STALLED_AFTER) -> list[str]:
    """The workers that have not finished a step for a while: stopped, stuck, or failing each time."""
    return sorted({"drain", "scheduler", "sender"}.difference(_heartbeats_since(timezone.now() - after)))


def oldest_waiting_event() -> datetime | None:
    """When the oldest event that is not processed yet arrived."""
    return Entry.objects.filter(lane=Queue.FAST).order_by("pk").values_list("received_at", flat=True).first()


def send_heartbeat() -> None:
    """Sends nothing while Tocsin cannot alert. The outside service pages when the heartbeats stop."""
    if settings.TOCSIN_HEARTBEAT_URL and not why_not_alerting():
        try:
            reply = http.request("GET", settings.TOCSIN_HEARTBEAT_URL, private=True)
        except (httpx.HTTPError, http.AddressRefused) as error:
            logger.warning("The heartbeat was not sent: %s", type(error).__name__)
            return
        if not reply.is_success:
            logger.warning("The heartbeat was answered with HTTP %s", reply.status_code)


@login_not_required
def healthz(request: HttpRequest) -> HttpResponse:
    return _answer(lambda: why_not_storing() or ("The inbox is full." if current_refusals().everyone else ""))


@login_not_required
def readyz(request: HttpRequest) -> HttpResponse:
    return _answer(why_not_alerting)


def count_backlog() -> dict[str, int]:
    """Uses one SQL statement, so that work moving from the inbox to the outbox is counted exactly once."""
    counts = {
        "inbox": "SELECT (SELECT count(*) FROM pipeline_entry WHERE lane <> 'set_aside')"
        " + (SELECT count(*) FROM jobs_cue WHERE is_waiting)"
        " + (SELECT count(*) FROM access_deletion)"
        " + (SELECT count(*) FROM alerts_rerun WHERE is_watched AND finished_at IS NULL)"
        " + (SELECT count(*) FROM alerts_slackclick WHERE finished_at IS NULL)"
        # A collection task is already counted by its fetch request, in `jobs_cue`.
        " + (SELECT count(*) FROM django_q_ormq WHERE key <> 'collection')"
        f" + (SELECT count(*) FROM {ScheduledRule._meta.db_table} WHERE requested_at IS NOT NULL)"
        # Each warehouse that has a due rule is about to get a task.
        f" + (SELECT count(DISTINCT warehouse_id) FROM {ScheduledRule._meta.db_table}"
        " JOIN monitors_monitor m ON m.id = monitor_id"
        " WHERE due_at <= %s AND requested_at IS NULL AND m.status = 'enabled')",
        "outbox": "SELECT count(*) FROM audiences_delivery WHERE state = 'pending'",
        "set_aside": "SELECT count(*) FROM pipeline_entry WHERE lane = 'set_aside'",
        "undeliverable": "SELECT count(*) FROM audiences_delivery WHERE state = 'undeliverable'",
    }
    with connection.cursor() as cursor:
        now = connection.ops.adapt_datetimefield_value(timezone.now())
        cursor.execute("SELECT " + ", ".join(f"({query})" for query in counts.values()), [now])
        return dict(zip(counts, cursor.fetchone(), strict=True))


def _gauges(alerts: QuerySet[Alert]) -> Iterator[Metric]:
    """Reads from the database, so that any web process can give the figures of the whole site."""
    unsent = Delivery.objects.filter(state=Delivery.State.PENDING).aggregate(at=Min("created_at"))
    ages = {"inbox_oldest_seconds": _age(oldest_waiting_event()), "outbox_oldest_seconds": _age(unsent["at"])}
    for name, value in {**count_backlog(), **ages}.items():
        yield GaugeMetricFamily(f"tocsin_{name}", DESCRIPTIONS[name], value)
    idle = GaugeMetricFamily(
        "tocsin_worker_idle_seconds", "Time since a worker's last heartbeat", labels=["worker"]
    )
    for heartbeat in Pulse.objects.filter(name__in=STALL_SECONDS):
        idle.add_metric([heartbeat.name], _age(heartbeat.at))
    yield idle
    by_status = GaugeMetricFamily("tocsin_open_alerts", "Alerts that are not closed", labels=["status"])
    counts = dict(alerts.filter(status__in=OPEN_STATUSES).values_list("status").annotate(Count("pk")))
    for status in sorted(OPEN_STATUSES):
        by_status.add_metric([status], counts.get(status, 0))
    yield by_status


class Status(APIView):
    @extend_schema(responses=dict[str, int])
    def get(self, request: Request) -> Response:
        require(request.user, "view", Entry)
        return Response(count_backlog())


class _AnyAccept(DefaultContentNegotiation):
    def get_accept_list(self, request: Request) -> list[str]:
        return ["*/*"]


@extend_schema(exclude=True)
class Metrics(APIView):
    content_negotiation_class = _AnyAccept

    def get(self, request: Request) -> HttpResponse:
        require(request.user, "view", Entry)
        collector = SimpleNamespace(collect=lambda: _gauges(visible(request.user, Alert)))
        return HttpResponse(generate_latest(collector), content_type=CONTENT_TYPE_LATEST)


def _heartbeats_since(moment: datetime) -> list[str]:
    return list(Pulse.objects.filter(at__gte=moment).order_by("name").values_list("name", flat=True))


def _alerting_problems(now: datetime) -> Iterator[str]:
    if stalled := stalled_workers():
        yield f"Not running: {', '.join(stalled)}."
        return
    fresh = _heartbeats_since(now - STALLED_AFTER)
    prefix = heartbeats.FAILING
    if failing := [name.removeprefix(prefix) for name in fresh if name.startswith(prefix)]:
        yield f"Failing: {', '.join(failing)}."
    oldest = oldest_waiting_event()
    if oldest and now - oldest > EVENTS_STUCK_AFTER and f"{heartbeats.BUSY}drain" not in fresh:
        yield "Events are waiting, and none is being processed."
    arrivals = Entry.objects.filter(lane=Queue.SET_ASIDE).values_list("received_at", flat=True)
    aside = list(arrivals.order_by("-pk")[SET_ASIDE_IN_A_ROW - 1 :][:1])
    # `last_push_at` moves in steps of ten seconds.
    if aside and now - aside[0] < SET_ASIDE_WITHIN:
        processed = Integration.objects.filter(last_push_at__gte=aside[0] - timedelta(seconds=10))
        if not processed.exists():
            yield "The latest events have all been set aside."
    before = now - MESSAGES_STUCK_AFTER
    stuck = Delivery.objects.filter(
        Q(tries__gt=0) | Q(next_try_at__lt=before), state=Delivery.State.PENDING, created_at__lt=before
    )
    since = stuck.order_by("created_at").values_list("created_at", flat=True).first()
    if since and not Delivery.objects.filter(state=Delivery.State.SENT, finished_at__gte=since).exists():
        yield "Messages are waiting, and none is getting through."


def _answer(find_problem: Callable[[], str]) -> HttpResponse:
    try:
        problem = find_problem()
    except Error:
        problem = "The database is unavailable."
    return JsonResponse({"status": problem or "ok"}, status=503 if problem else 200)


def _age(at: datetime | None) -> float:
    return (timezone.now() - at).total_seconds() if at else 0


urlpatterns = [
    path("healthz", healthz),
    path("readyz", readyz),
    path("api/v1/status/", Status.as_view()),
    path("metrics", Metrics.as_view()),
]
