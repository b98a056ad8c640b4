"""The lineage panel, for the pages of jobs, tables and alerts. It costs its page no query."""

from typing import Any

from django import template
from django.urls import reverse

from alerts.lineage.subjects import MODELS

register = template.Library()
_PREFIXES = {model: prefix for prefix, model in MODELS.items()}


@register.inclusion_tag("lineage/panel.html")
def lineage_panel(row: Any) -> dict[str, Any]:
    prefix = _PREFIXES[type(row)]
    return {
        "noun": row._meta.verbose_name,
        "graph_url": reverse(f"api-{prefix}-graph", args=[row.pk]),
        "list_url": reverse(f"{prefix}-lineage", args=[row.pk]),
    }
