"""A traceback ends with its cause, which is the line that a hurried reader needs first."""

import re

from django import template

register = template.Library()

_CAUSE = re.compile(r"(?s).*Traceback \(most recent call last\):\n(?:[ \t][^\n]*\n)+(\S.*)")


@register.filter
def gist(error: str) -> str:
    found = _CAUSE.match(error)
    return found[1] if found else error


@register.inclusion_tag("jobs/parts/error.html")
def folded_error(error: str) -> dict[str, str]:
    return {"gist": gist(error), "error": error}
