"""Decides whose events intake refuses while the inbox holds more than TOCSIN_MAX_BACKLOG entries."""

import time
from typing import NamedTuple
from uuid import UUID

from django.conf import settings
from django.db.models import Count

from pipeline.models import Entry, Queue

# An integration or warehouse with no more than this share of the limit did not fill the inbox.
SMALL_SHARE = 0.01


class Refusals(NamedTuple):
    # The integrations and warehouses that have filled the inbox. None stands for lineage, which has neither.
    sources: frozenset[UUID | None] = frozenset()
    everyone: bool = False  # the inbox would be full even without their entries


_last_check = (0.0, Refusals())


def current_refusals() -> Refusals:
    """Looked up once a second."""
    global _last_check
    if time.monotonic() - _last_check[0] > 1:
        # The time is set first, so that the requests that arrive meanwhile do not count the inbox too.
        _last_check = (time.monotonic(), _last_check[1])
        _last_check = (time.monotonic(), _find_refusals(settings.TOCSIN_MAX_BACKLOG))
    return _last_check[1]


def _find_refusals(limit: int) -> Refusals:
    waiting = Entry.objects.filter(lane__in=[Queue.FAST, Queue.SLOW])
    if not waiting.values("pk")[limit:].exists():
        return Refusals()
    counts = dict(waiting.values_list("source_id").annotate(count=Count("*")))
    large = frozenset(source for source in counts if counts[source] > limit * SMALL_SHARE)
    # Waiting lineage never gets a job's failure refused.
    counts.pop(None, None)
    if sum(counts.values()) <= limit:
        return Refusals(large & {None})
    return Refusals(large, everyone=sum(counts[source] for source in counts.keys() - large) > limit)
