from typing import Any

from django import template

from access.gate import scope_of
from jobs.models import Job
from monitors.seen_coverage import monitors_of

register = template.Library()


@register.inclusion_tag("monitors/job_monitors.html", takes_context=True)
def job_monitors(context: template.Context, job: Job) -> dict[str, Any]:
    user = context["user"]
    return {
        "job": job,
        "policies": monitors_of(user, [job])[job.pk],
        "sees_every_monitor": scope_of(user).all_domains,
        "perms": context["perms"],
    }
