"""The Insights page and API: what is not monitored, what alerts most, and how fast people respond."""

import math
import statistics
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from django.db.models import Count, F, FloatField, Func, Max, Q, QuerySet
from django.urls import path
from django.utils import timezone
from django.views.generic import TemplateView
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from access.gate import sees_all, sees_any, visible
from access.models import AnyUser
from alerts.models import Alert, AlertMonitor, AlertOrigin, Failure, Status, Verdict
from common.db.id_filters import with_ids
from jobs.conditions import Condition
from jobs.models import Job
from monitors.config import current_monitor_config
from monitors.kinds.job.coverage import covered_for_user, monitors_covering_no_job
from monitors.models import Monitor
from monitors.warnings import monitors_notifying_nobody
from ui.api import Named, validated_input

PERIODS, DEFAULT_DAYS = (7, 30, 90), 30
MAX_LISTED, MAX_GAPS_LISTED = 10, 50
UNMONITORED = (Verdict.NOT_COVERED, Verdict.MONITOR_INACTIVE, Verdict.HISTORY)
RESOLVED = frozenset({Status.RECOVERED.value, Status.FIXED.value})
DISMISSED = (Status.FALSE_POSITIVE, Status.NO_ACTION_NEEDED, Status.EXPECTED)


class SecondsOpen(Func):
    """Seconds from an alert's opening to another of its times. Django's subtraction is slow on SQLite."""

    output_field = FloatField()
    template, arg_joiner = "EXTRACT(EPOCH FROM %(expressions)s)::float", " - "

    def __init__(self, until: str) -> None:
        super().__init__(until, "opened_at")

    def as_sqlite(self, compiler: Any, connection: Any, **_: Any) -> Any:
        template = "ROUND(86400 * (julianday(%(expressions)s)), 3)"
        return self.as_sql(compiler, connection, template=template, arg_joiner=") - julianday(")


def compute_insights(user: AnyUser, days: int) -> dict[str, Any]:
    """The result has the fields of `InsightsSerializer`."""
    now = timezone.now()
    since = now - timedelta(days=days)
    # Without the upper bound, SQLite would choose the index on jobs and read every failure.
    failures = visible(user, Failure).filter(arrived_at__range=(since, now))
    # When a run failed because of its tasks, only the tasks' failures are counted.
    failures = failures.filter(~Q(condition=Condition.JOB_FAILURE) | Q(failed_tasks=[]))
    alerts = visible(user, Alert).filter(opened_at__gte=since)
    if not sees_all(user, Alert):  # Several queries read these alerts, and the permission filter is slow.
        alerts = Alert.objects.filter(with_ids(list(alerts.values_list("pk", flat=True))))
    enabled = visible(user, Monitor).filter(status=Monitor.Status.ENABLED).order_by("name", "pk")
    monitors, notifying_nobody = list(enabled.values("id", "name", "type")), monitors_notifying_nobody()
    job_monitor_ids = [str(row["id"]) for row in monitors if row["type"] == "job"]
    covering_nothing = monitors_covering_no_job(
        current_monitor_config().matchers, job_monitor_ids, visible(user, Job)
    )
    times = list(alerts.values_list("status", SecondsOpen("acknowledged_at"), SecondsOpen("closed_at")))
    return {
        "days": days,
        "failures": failures.count(),
        "alerts": len(times),
        "time_to_acknowledge": _timing(seconds for _, seconds, _ in times),
        "time_to_recover": _timing(seconds for status, _, seconds in times if status in RESOLVED),
        "unmonitored_jobs": _unmonitored_jobs(user, failures),
        "monitors_covering_nothing": _listing(
            [row for row in monitors if str(row["id"]) in covering_nothing]
        ),
        "monitors_notifying_nobody": _listing([row for row in monitors if row["id"] in notifying_nobody]),
        "noisiest_jobs": _noisiest_jobs(user, alerts, failures),
        "noisiest_monitors": _noisiest_monitors(user, alerts),
    }


class InsightPeriod(serializers.Serializer):
    days = serializers.IntegerField(min_value=1, max_value=365, default=DEFAULT_DAYS)


class TimingSerializer(serializers.Serializer):
    alerts = serializers.IntegerField(help_text="How many alerts were measured.")
    median_seconds = serializers.FloatField(allow_null=True)
    p90_seconds = serializers.FloatField(allow_null=True)


class UnmonitoredJob(Named):
    failures = serializers.IntegerField()
    last_failure_at = serializers.DateTimeField()


class UnmonitoredJobs(serializers.Serializer):
    total = serializers.IntegerField()
    results = UnmonitoredJob(many=True)


class ListedMonitors(serializers.Serializer):
    total = serializers.IntegerField()
    results = Named(many=True)


class NoisyJobInsight(Named):
    alerts = serializers.IntegerField()
    failures = serializers.IntegerField()


class NoisyMonitor(Named):
    alerts = serializers.IntegerField()
    dismissed = serializers.IntegerField(help_text="Closed as expected, no action needed or false positive.")


class InsightsSerializer(InsightPeriod):
    failures = serializers.IntegerField()
    alerts = serializers.IntegerField()
    time_to_acknowledge = TimingSerializer()
    time_to_recover = TimingSerializer()
    unmonitored_jobs = UnmonitoredJobs()
    monitors_covering_nothing = ListedMonitors()
    monitors_notifying_nobody = ListedMonitors()
    noisiest_jobs = NoisyJobInsight(many=True)
    noisiest_monitors = NoisyMonitor(many=True)


class InsightsApi(APIView):
    @extend_schema(parameters=[InsightPeriod], responses=InsightsSerializer)
    def get(self, request: Request) -> Response:
        days = validated_input(InsightPeriod, request)["days"]
        return Response(InsightsSerializer(compute_insights(request.user, days)).data)


class InsightsPage(TemplateView):
    template_name = "overview/insights/page.html"

    def get_context_data(self, **kwargs: Any) -> dict[str, Any]:
        period = InsightPeriod(data=self.request.GET)
        days = period.validated_data["days"] if period.is_valid() else DEFAULT_DAYS
        user = self.request.user
        return super().get_context_data(
            insights=compute_insights(user, days),
            periods=PERIODS,
            sees_alerts=sees_any(user, Alert),
            in_view="" if sees_all(user, Monitor) and sees_all(user, Job) else " in your view",
            **kwargs,
        )


def _listing(rows: list[Any]) -> dict[str, Any]:
    return {"total": len(rows), "results": rows[:MAX_GAPS_LISTED]}


def _timing(times: Iterable[float | None]) -> dict[str, Any]:
    seconds = sorted(max(value, 0) for value in times if value is not None)
    median = statistics.median(seconds) if seconds else None
    p90 = seconds[math.ceil(len(seconds) * 9 / 10) - 1] if seconds else None
    return {"alerts": len(seconds), "median_seconds": median, "p90_seconds": p90}


def _unmonitored_jobs(user: AnyUser, failures: QuerySet[Failure]) -> dict[str, Any]:
    """Jobs that failed with no monitor, and still have none."""
    by_job = failures.filter(verdict__in=UNMONITORED).exclude(job=None).values("job")
    counted = by_job.annotate(failures=Count("pk"), last_failure_at=Max("arrived_at"))
    worst = list(counted.order_by("-failures", "job"))
    jobs = Job.objects.filter(with_ids([row["job"] for row in worst]), is_active=True)
    uncovered = set(jobs.filter(~covered_for_user(user)).values_list("pk", flat=True))
    rows = [row for row in worst if row["job"] in uncovered]
    return {"total": len(rows), "results": _with_job_names(rows[:MAX_GAPS_LISTED])}


def _noisiest_jobs(
    user: AnyUser, alerts: QuerySet[Alert], failures: QuerySet[Failure]
) -> list[dict[str, Any]]:
    by_job = visible(user, AlertOrigin).filter(alert__in=alerts).exclude(job=None).values("job")
    rows = _with_job_names(by_job.annotate(alerts=Count("pk")).order_by("-alerts", "job")[:MAX_LISTED])
    their_failures = failures.filter(job__in=[row["id"] for row in rows])
    counts = dict(their_failures.values_list("job").annotate(Count("pk")))
    return [{**row, "failures": counts.get(row["id"], 0)} for row in rows]


def _noisiest_monitors(user: AnyUser, alerts: QuerySet[Alert]) -> list[dict[str, Any]]:
    links = (
        visible(user, AlertMonitor).filter(alert__in=alerts).exclude(monitor__status=Monitor.Status.DELETED)
    )
    rows = links.values("monitor", name=F("monitor__name")).annotate(
        alerts=Count("pk"), dismissed=Count("pk", filter=Q(status__in=DISMISSED))
    )
    return [{**row, "id": row["monitor"]} for row in rows.order_by("-alerts", "name")[:MAX_LISTED]]


def _with_job_names(rows: Any) -> list[dict[str, Any]]:
    jobs = Job.objects.only("name", "environment", "integration").in_bulk([row["job"] for row in rows])
    pairs = [(row, jobs[row["job"]]) for row in rows]
    return [{**row, "id": job.pk, "name": str(job), "integration": job.integration_id} for row, job in pairs]


urlpatterns = [
    path("insights/", InsightsPage.as_view(), name="insights"),
    path("api/v1/insights/", InsightsApi.as_view(), name="api-insights"),
]
