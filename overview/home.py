"""The home page: open alerts, failing jobs, gaps in coverage, Tocsin's health, and the first steps."""

import time
from datetime import timedelta
from typing import Any
from uuid import UUID

from django.conf import settings
from django.db.models import Count, F, Q, Value, Window
from django.db.models.functions import Coalesce, NullIf
from django.urls import path, reverse
from django.utils import timezone
from django.views.generic import TemplateView

from access.config_cache import cached_config
from access.gate import may, scope_of, sees_all, sees_any, visible
from access.models import AnyUser, Domain
from alerts.filters import ALERTED
from alerts.models import OPEN_STATUSES, Alert, Failure, Status
from alerts.summaries import summarize_alerts
from jobs.models import Integration, Job
from jobs.statuses import RUN_FAILED
from jobs.timing.listing import long_paused_jobs, silent_jobs
from lineage.models import Table
from monitors.models import Monitor, ResultState
from monitors.warnings import is_large_installation, monitors_with_warnings
from overview.coverage import measure_coverage, unwatched_connections
from overview.domains import domain_warnings
from overview.health import count_backlog, oldest_waiting_event, stalled_workers, why_not_storing
from overview.jobs import job_rows
from overview.setup_guide import first_steps, next_step
from overview.watch_all import kind_for, may_watch_all, watch_all_url
from pipeline.heartbeats import DOWNTIME
from pipeline.models import Entry, Queue

MAX_LISTED, MAX_QUIET = 8, 5
BEHIND_AFTER = timedelta(minutes=2)


class Home(TemplateView):
    template_name = "overview/home/page.html"

    def get_context_data(self, **kwargs: Any) -> dict[str, Any]:
        user = self.request.user
        shown_models = (Alert, Failure, Job, Monitor, Table)
        sees = {model._meta.model_name: sees_any(user, model) for model in shown_models}
        if not any(sees.values()):
            return super().get_context_data(has_grants=bool(scope_of(user).grants))
        steps = first_steps(user)
        return super().get_context_data(
            sees=sees,
            sees_every_monitor=sees_all(user, Monitor),
            steps=steps,
            next_step=next_step(steps),
            **_alerts(user),
            **_jobs(user),
            **_coverage(user),
            **_gaps(user),
            **_health(user),
        )


def _alerts(user: AnyUser) -> dict[str, Any]:
    alerts = visible(user, Alert).filter(status__in=OPEN_STATUSES)
    urgent_first = alerts.order_by(Coalesce(NullIf("priority", Value("")), Value("P9")), "-pk")
    # One query counts the alerts and picks ids. Sorting whole rows would load every alert's `memory`.
    counts = Window(Count("pk")), Window(Count("pk", filter=Q(status=Status.OPEN)))
    first = list(urgent_first.values_list("pk", *counts)[:MAX_LISTED])
    _, open_count, unacknowledged = first[0] if first else (None, 0, 0)
    listed = Alert.objects.prefetch_related("assignee").in_bulk([pk for pk, *_ in first])
    recent_failures = visible(user, Failure).filter(arrived_at__gte=timezone.now() - timedelta(days=1))
    return {
        "open_count": open_count,
        "unacknowledged": unacknowledged,
        "alert_summaries": summarize_alerts(user, [listed[pk] for pk, *_ in first if pk in listed]),
        "not_alerted_count": recent_failures.exclude(verdict__in=ALERTED).count(),
    }


def _jobs(user: AnyUser) -> dict[str, Any]:
    jobs = visible(user, Job).filter(is_active=True)
    failing = jobs.filter(last_status__in=RUN_FAILED)
    latest = failing.order_by("-last_ended_at")[:MAX_LISTED]
    return {
        "silent": list(silent_jobs(jobs).order_by("-last_run_at")[:MAX_QUIET]),
        "long_paused": list(long_paused_jobs(jobs).order_by("-last_run_at")[:MAX_QUIET]),
        "failing_count": failing.count(),
        "failing": job_rows(user, list(latest.prefetch_related("integration"))),
    }


def _coverage(user: AnyUser) -> dict[str, Any]:
    coverage = measure_coverage(user)
    # A user who cannot see every monitor cannot tell that a connection has none.
    unwatched = unwatched_connections(user, MAX_LISTED) if sees_all(user, Monitor) else []
    return {
        "coverage": coverage,
        "unwatched": [{"row": row, "noun": kind_for(row), "url": watch_all_url(row)} for row in unwatched],
        "may_watch_all": may_watch_all(user),
    }


def _gaps(user: AnyUser) -> dict[str, Any]:
    """Monitors and domains that have warnings, such as a monitor that covers no job."""
    monitors = visible(user, Monitor)
    found: dict[Any, list[str]] = dict(monitors_with_warnings(monitors))
    unmeasured = monitors.filter(status=Monitor.Status.ENABLED, rule__state=ResultState.COULD_NOT_MEASURE)
    for monitor in unmeasured.only("name"):
        found.setdefault(monitor, []).append("It cannot measure, so its tables are not watched.")
    rows = [(monitor.name, monitor.get_absolute_url(), texts) for monitor, texts in found.items()]
    if may(user, "change", Domain) and sees_all(user, Job) and sees_all(user, Table):
        domains = list(visible(user, Domain))
        period = int(time.time() // 600)
        warnings = _cached_domain_warnings(period) if is_large_installation() else domain_warnings(domains)
        rows += [
            (f"Domain {domain}", reverse("admin:access_domain_change", args=[domain.pk]), warnings[domain.pk])
            for domain in domains
            if warnings.get(domain.pk)
        ]
    return {"gaps": rows[:MAX_LISTED], "more_gaps": len(rows[MAX_LISTED:])}


@cached_config
def _cached_domain_warnings(period: int) -> dict[UUID, list[str]]:
    """Reads every table, so the result is cached until `period` changes or someone edits the settings."""
    return domain_warnings(list(Domain.objects.all()))


def _health(user: AnyUser) -> dict[str, Any]:
    """Everyone sees whether alerting works. Only admins see the counts, which include every domain."""
    integrations = visible(user, Integration).select_related("state").defer("settings", "state__memory")
    worst_first = integrations.order_by(
        F("state__blind_since").asc(nulls_last=True),
        F("state__problems_in_a_row").desc(nulls_last=True),
        "name",
    )
    listed = list(worst_first[: MAX_LISTED + 1])
    unreachable = [row for row in listed if hasattr(row, "state") and row.state.blind_since]
    waiting = oldest_waiting_event()
    workers_alive = not stalled_workers(DOWNTIME)
    is_behind = bool(waiting and timezone.now() - waiting > BEHIND_AFTER)
    found: dict[str, Any] = {
        "workers_alive": workers_alive,
        "is_behind": is_behind,
        "oldest_waiting": waiting,
        "unreachable": unreachable[:MAX_LISTED],
        "more_unreachable": len(unreachable) > MAX_LISTED,
        "integrations": listed[:MAX_LISTED],
        "more_integrations": len(listed) > MAX_LISTED,
    }
    if may(user, "view", Entry):
        found |= {"backlog": count_backlog(), "sends_mail": settings.TOCSIN_SENDS_MAIL}
    # Workers also look stopped when the database refuses writes. That test can block, so it runs only then.
    found["cannot_store"] = not workers_alive and bool(why_not_storing())
    cannot_collect = any(row.state.problem for row in listed if hasattr(row, "state"))
    has_set_aside = Entry.objects.filter(lane=Queue.SET_ASIDE).exists()
    problems = (unreachable, cannot_collect, is_behind, has_set_aside, not workers_alive)
    return {**found, "may_miss_failures": any(problems)}


urlpatterns = [path("", Home.as_view(), name="home")]
