"""Where alerting has gaps and noise, and how fast people respond, as far as one reader may see."""

import statistics
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.db.models import Count, F, Max, Q, QuerySet
from django.utils import timezone

from access.gate import visible
from alerts.models import Alert, AlertMonitor, AlertOrigin, Failure, Status, Verdict
from jobs.models import Job
from monitors.code.directory import MATCHED_FIELDS
from monitors.coverage import covered
from monitors.models import Monitor
from monitors.rulebook import current_rulebook
from monitors.seen_coverage import covered_for

MAX_LISTED, MAX_GAPS_LISTED, MAX_TIMED = 10, 50, 10_000
UNWATCHED = (Verdict.NOT_COVERED, Verdict.MONITOR_INACTIVE, Verdict.HISTORY)
DISMISSED = (Status.FALSE_POSITIVE, Status.NO_ACTION_NEEDED, Status.EXPECTED)
# A few jobs clear the broad monitors, and each later query asks only about those that are left.
JOBS_IN_EACH_ROUND = (200, 5000, None)


@dataclass
class Listing:
    total: int
    rows: list[dict[str, Any]]


@dataclass
class Timing:
    """In seconds, over the latest alerts that got that far."""

    alerts: int
    median: float | None = None
    p90: float | None = None


@dataclass
class Insights:
    days: int
    failures: int
    alerts: int
    time_to_acknowledge: Timing
    time_to_recover: Timing
    unmonitored_jobs: Listing
    monitors_covering_nothing: Listing
    monitors_notifying_nobody: Listing
    noisiest_jobs: list[dict[str, Any]]
    noisiest_monitors: list[dict[str, Any]]


def measure(user: Any, days: int) -> Insights:
    since = timezone.now() - timedelta(days=days)
    failures = visible(user, Failure).filter(arrived_at__gte=since)
    alerts = visible(user, Alert).filter(opened_at__gte=since)
    enabled = visible(user, Monitor).filter(status=Monitor.Status.ENABLED).order_by("name", "pk")
    monitors, policies = list(enabled.values("id", "name", "type")), current_rulebook().policies
    return Insights(
        days=days,
        failures=failures.count(),
        alerts=alerts.count(),
        time_to_acknowledge=_timing(alerts, "acknowledged_at"),
        time_to_recover=_timing(alerts.filter(status__in=(Status.RECOVERED, Status.FIXED)), "closed_at"),
        unmonitored_jobs=_unmonitored(user, failures),
        monitors_covering_nothing=_listing(_covering_nothing(user, monitors)),
        monitors_notifying_nobody=_listing([row for row in monitors if not policies[str(row["id"])].routes]),
        noisiest_jobs=_noisiest_jobs(user, since, failures),
        noisiest_monitors=_noisiest_monitors(user, alerts),
    )


def _listing(rows: list[Any]) -> Listing:
    return Listing(len(rows), rows[:MAX_GAPS_LISTED])


def _timing(alerts: QuerySet[Alert], field: str) -> Timing:
    pairs = alerts.exclude(**{field: None}).order_by("-id").values_list("opened_at", field)[:MAX_TIMED]
    seconds = sorted(max((then - opened).total_seconds(), 0) for opened, then in pairs)
    if not seconds:
        return Timing(0)
    return Timing(len(seconds), statistics.median(seconds), seconds[-(-len(seconds) * 9 // 10) - 1])


def _unmonitored(user: Any, failures: QuerySet[Failure]) -> Listing:
    """Jobs that failed with no monitor, and still have none."""
    failed = failures.filter(verdict__in=UNWATCHED)
    uncovered = Job.objects.filter(~covered_for(user), is_active=True, pk__in=failed.values("job"))
    by_job = failed.filter(job__in=uncovered).values("job")
    worst = by_job.annotate(failures=Count("pk"), last_failure_at=Max("arrived_at"))
    rows = list(worst.order_by("-failures", "job"))
    return Listing(len(rows), _named(rows[:MAX_GAPS_LISTED]))


def _covering_nothing(user: Any, monitors: list[Any]) -> list[Any]:
    rulebook = current_rulebook()
    idle = {str(row["id"]): row for row in monitors if row["type"] == Monitor.Type.JOB}
    for limit in JOBS_IN_EACH_ROUND:
        jobs = list(
            visible(user, Job)
            .filter(covered(idle), is_active=True)
            .values_list(*MATCHED_FIELDS, named=True)[:limit]
        )
        for job in jobs:
            for pk in rulebook.matcher(job.integration_id).covering(job):
                idle.pop(pk, None)
        if len(jobs) != limit or not idle:
            break
    return list(idle.values())


def _noisiest_jobs(user: Any, since: datetime, failures: QuerySet[Failure]) -> list[dict[str, Any]]:
    origins = visible(user, AlertOrigin).filter(alert__opened_at__gte=since, job__isnull=False)
    rows = _named(origins.values("job").annotate(alerts=Count("pk")).order_by("-alerts", "job")[:MAX_LISTED])
    counts = dict(
        failures.filter(job__in=[row["id"] for row in rows]).values_list("job").annotate(Count("pk"))
    )
    return [{**row, "failures": counts.get(row["id"], 0)} for row in rows]


def _noisiest_monitors(user: Any, alerts: QuerySet[Alert]) -> list[dict[str, Any]]:
    links = (
        visible(user, AlertMonitor).filter(alert__in=alerts).exclude(monitor__status=Monitor.Status.DELETED)
    )
    rows = links.values("monitor", name=F("monitor__name")).annotate(
        alerts=Count("pk"), dismissed=Count("pk", filter=Q(status__in=DISMISSED))
    )
    return [{**row, "id": row["monitor"]} for row in rows.order_by("-alerts", "name")[:MAX_LISTED]]


def _named(rows: Any) -> list[dict[str, Any]]:
    jobs = Job.objects.only("name", "environment", "integration").in_bulk([row["job"] for row in rows])
    return [
        {
            **row,
            "id": row["job"],
            "name": str(jobs[row["job"]]),
            "integration": jobs[row["job"]].integration_id,
        }
        for row in rows
    ]
