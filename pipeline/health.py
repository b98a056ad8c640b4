"""Who watches Tocsin: liveness, readiness, and a heartbeat for an outside watcher."""

import logging
from datetime import timedelta

import httpx
from django.conf import settings
from django.contrib.auth.decorators import login_not_required
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.urls import path
from django.utils import timezone

from access import http
from pipeline.inbox import OUTAGE
from pipeline.models import Entry, Pulse

logger = logging.getLogger(__name__)

STALLED_AFTER = timedelta(seconds=30)
NO_DATABASE = "The database is unavailable."


def stalled_workers(after: timedelta = STALLED_AFTER) -> list[str]:
    fresh = Pulse.objects.filter(at__gte=timezone.now() - after).values_list("name", flat=True)
    return sorted({"drain", "sender"}.difference(fresh))


def send_heartbeat() -> None:
    """Goes quiet when Tocsin cannot alert, which is what the outside watcher pages on."""
    if settings.TOCSIN_HEARTBEAT_URL and not stalled_workers():
        try:
            reply = http.request("GET", settings.TOCSIN_HEARTBEAT_URL, private=True)
        except (httpx.HTTPError, http.AddressRefused) as error:
            logger.warning("The heartbeat was not sent: %s", type(error).__name__)
            return
        if not reply.is_success:
            logger.warning("The heartbeat was answered with HTTP %s", reply.status_code)


@login_not_required
def healthz(request: HttpRequest) -> HttpResponse:
    try:
        Entry.objects.exists()
    except OUTAGE:
        return _answer(NO_DATABASE)
    return _answer("")


@login_not_required
def readyz(request: HttpRequest) -> HttpResponse:
    try:
        stalled = stalled_workers()
    except OUTAGE:
        return _answer(NO_DATABASE)
    return _answer(f"Not running: {', '.join(stalled)}." if stalled else "")


def _answer(problem: str) -> HttpResponse:
    return JsonResponse({"status": problem or "ok"}, status=503 if problem else 200)


urlpatterns = [path("healthz", healthz), path("readyz", readyz)]
