"""Phrases that pages and messages share."""

from django.template.defaultfilters import pluralize


def counted(number: int, noun: str) -> str:
    """`1 job` or `1,200 jobs`."""
    return f"{number:,} {noun}{pluralize(number)}"
