"""Stores checks and tells their subscribers."""

from django.db import transaction
from django.utils import timezone

from access.bulk import upsert
from access.ids import derived_id
from access.links import absolute
from access.text import clean_error, one_line
from audiences.reports.notifying import Event, notify
from audiences.reports.records import CHECKS
from audiences.reports.subscribers import readerships
from jobs.models import Job
from lineage.models import Check, Edge, Table


def record_checks(checks: list[Check], events: list[Event]) -> None:
    """Call inside a transaction. A check that is stored already, or has no event, tells nobody."""
    known = set()
    if events and readerships(CHECKS.name):
        known = set(Check.objects.filter(pk__in=[e.record_id for e in events]).values_list("pk", flat=True))
    upsert(checks)
    notify(CHECKS, [event for event in events if event.record_id not in known])


@transaction.atomic
def record_table_check(
    table: Table, *, name: str, outcome: str, occurrence: str, detail: str = "", url: str = ""
) -> None:
    """A volume rule's result. `url` is a path on this server. One occurrence and outcome is told once."""
    now = timezone.now()
    check = Check(
        id=derived_id(table.pk, name, occurrence, outcome),
        measured_table_id=table.pk,
        source=Check.Source.VOLUME.value,
        name=one_line(name),
        outcome=str(outcome),
        dimension="count",
        table=table.full_name,
        detail=clean_error(detail),
        url=url and absolute(url),
        checked_at=now,
    )
    writing = Edge.objects.filter(target__table=table)
    writers = list(Job.objects.filter(pk__in=writing.values("source__job")))
    record_checks([check], [Event(check.pk, now, writers, table)])
