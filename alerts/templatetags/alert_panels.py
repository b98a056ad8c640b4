"""What alerts add to the pages of jobs, runs, tables and monitors."""

from typing import Any

from django import template

from access.gate import visible
from alerts.explanations import explanations_of
from alerts.messages import headline
from alerts.models import Alert, AlertMonitor, AlertOrigin, Failure
from alerts.silences import silences_on
from alerts.summaries import next_escalation, summarize_alerts
from alerts.verdicts import explain
from jobs.models import Job, Run
from lineage.models import Table
from monitors.config import current_monitor_config
from monitors.models import Monitor
from ui.pagination import paginate

register = template.Library()
register.simple_tag(next_escalation)

MAX_LISTED = 6


@register.filter
def after_title(error: str, title: str) -> str:
    """A table's failure reads "TITLE; what was expected". This gives the second part, or else nothing."""
    start = f"{title}; "
    return error.removeprefix(start) if error.startswith(start) else ""


@register.filter
def has_no_audience(alert: Alert) -> bool:
    policies = [current_monitor_config().policies.get(key) for key in alert.state.monitors]
    return bool(policies) and all(own and own.is_active and not own.routes for own in policies)


@register.filter
def failure_headline(failure: Failure) -> str:
    return headline([failure])


@register.inclusion_tag("alerts/parts/causes.html", takes_context=True)
def causes_and_effects(context: template.Context, alert: Alert) -> dict[str, Any]:
    return {"alert": alert, "explanations": explanations_of(context["user"], alert)}


@register.inclusion_tag("alerts/parts/job_alerts.html", takes_context=True)
def job_alerts(context: template.Context, job: Job) -> dict[str, Any]:
    user = context["user"]
    own = AlertOrigin.objects.filter(job=job).values("alert")
    alerts = visible(user, Alert).filter(pk__in=own, closed_at=None).prefetch_related("assignee")
    covering = Monitor.objects.filter(pk__in=[policy.id for policy in current_monitor_config().covering(job)])
    return {
        "alert_summaries": summarize_alerts(user, list(alerts.order_by("-pk")[:MAX_LISTED])),
        "silences": silences_on(user, [str(job.pk)], covering.only("domain")),
    }


@register.inclusion_tag("alerts/parts/silenced.html", takes_context=True)
def table_silences(context: template.Context, table: Table) -> dict[str, Any]:
    covering = Monitor.objects.filter(rule__results__table=table).only("domain")
    return {"silences": silences_on(context["user"], [str(table.pk)], covering)}


@register.inclusion_tag("alerts/parts/job_failures.html", takes_context=True)
def job_failures(context: template.Context, job: Job, run: Run | None = None) -> dict[str, Any]:
    user = context["user"]
    failures = visible(user, Failure).filter(job=job, **{"run": run} if run else {}).prefetch_related("job")
    latest = list(failures.order_by("-arrived_at", "-id")[:MAX_LISTED])
    return {"job": job, "run": run, "explained": explain(user, latest)}


@register.inclusion_tag("alerts/parts/monitor_alerts.html", takes_context=True)
def alerts_of(context: template.RequestContext, monitor: Monitor) -> dict[str, Any]:
    user, own = context["user"], AlertMonitor.objects.filter(monitor=monitor).values("alert")
    page = paginate(
        context.request, visible(user, Alert).filter(pk__in=own).prefetch_related("assignee"), ["-id"]
    )
    return {"page": page, "alert_summaries": summarize_alerts(user, page.rows)}
