"""Alerts and failures as streamed CSV. Each export takes the filters of its page or API route."""

from collections.abc import Iterator
from typing import Any

from django.db.models import QuerySet
from django.http import StreamingHttpResponse

from access.models import AnyUser
from alerts.models import Alert, Failure
from alerts.summaries import summarize_alerts
from common.chunks import in_chunks
from common.formatting import absolute_url
from ui.csv import csv_response
from ui.pagination import stream_in_order

ALERT_COLUMNS = (
    "id", "title", "status", "priority", "triage_priority", "jobs", "monitors", "failure_count", "assignee",
    "opened_at", "acknowledged_at", "closed_at", "url",
)  # fmt: skip
FAILURE_COLUMNS = {
    "id": "id",
    "integration": "job__integration__name",
    "job": "job__name",
    "environment": "job__environment",
    "run": "run_source_id",
    "subject": "subject",
    "condition": "condition",
    "table": "table",
    "verdict": "verdict",
    "occurred_at": "occurred_at",
    "arrived_at": "arrived_at",
    "error": "error",
    "url": "url",
}


def alerts_csv(user: AnyUser, alerts: QuerySet[Alert]) -> StreamingHttpResponse:
    return csv_response("alerts.csv", ALERT_COLUMNS, _alert_rows(user, alerts))


def failures_csv(failures: QuerySet[Failure]) -> StreamingHttpResponse:
    rows = failures.prefetch_related(None).values_list(*FAILURE_COLUMNS.values(), named=True)
    return csv_response("failures.csv", list(FAILURE_COLUMNS), stream_in_order(rows, ["-arrived_at", "-id"]))


def _alert_rows(user: AnyUser, alerts: QuerySet[Alert]) -> Iterator[tuple[Any, ...]]:
    for chunk in in_chunks(stream_in_order(alerts.prefetch_related("assignee"), ["-id"])):
        for summary in summarize_alerts(user, chunk):
            alert = summary.alert
            yield (
                alert.pk,
                summary.title,
                alert.status,
                alert.priority,
                alert.triage_priority,
                ", ".join(map(str, summary.jobs)),
                ", ".join(link.monitor.name for link in summary.monitor_links),
                summary.failure_count,
                alert.assignee,
                alert.opened_at,
                alert.acknowledged_at,
                alert.closed_at,
                absolute_url(alert.get_absolute_url()),
            )
