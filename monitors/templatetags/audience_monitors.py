from typing import Any

from django import template

from access.gate import visible
from audiences.models import Audience
from monitors.models import Monitor

register = template.Library()
MAX_LISTED = 50


@register.inclusion_tag("monitors/of_audience.html", takes_context=True)
def audience_monitors(context: template.Context, audience: Audience) -> dict[str, Any]:
    monitors = visible(context["user"], Monitor).filter(audiences=audience).order_by("name")
    count = monitors.count()
    return {"monitors": monitors[:MAX_LISTED], "more": max(0, count - MAX_LISTED), "perms": context["perms"]}
