"""Watches SLAs, and reports each miss through the inbox."""

from collections import defaultdict
from datetime import timedelta
from functools import reduce
from itertools import islice
from operator import or_
from uuid import UUID

from django.db import transaction
from django.db.models import DurationField, Exists, ExpressionWrapper, F, OuterRef, Q, Subquery, Value
from django.db.models.functions import Coalesce

from alerts.models import Failure
from jobs.conditions import Condition
from jobs.models import Job, Run
from jobs.models.sla import MINUTE, Sla
from jobs.records import ProblemReport, Report
from jobs.sla_misses import NOT_STARTED, Check, checks_until, overrun
from pipeline.clock.hearing import Hearing
from pipeline.intake.reports import accept_reports

CHUNK = 100
# How long after its limit a run that we hear of late is still reported.
LOOK_BACK = timedelta(days=1)
_WATCHED = Q(job__is_paused=False, job__is_active=True)


def watch_deadlines() -> None:
    hearing = Hearing()
    due = iter(Sla.objects.filter(check_at__lte=hearing.now).values_list("pk", flat=True))
    while ids := list(islice(due, CHUNK)):
        with transaction.atomic():
            _judge(
                list(Sla.objects.filter(pk__in=ids).select_related("job").select_for_update(of=["self"])),
                hearing,
            )


def watch_durations() -> None:
    hearing = Hearing()
    limits = Sla.objects.filter(_WATCHED).exclude(max_duration_minutes=None)
    allowed = ExpressionWrapper(F("job__sla__max_duration_minutes") * MINUTE, DurationField())
    longest = limits.order_by("-max_duration_minutes").first()
    if not (longest and longest.max_duration):
        return
    reported = Failure.objects.filter(
        job=OuterRef("job"),
        arrived_at__gte=OuterRef("started_at"),
        condition=Condition.SLA_MISS,
        run_source_id=OuterRef("source_id"),
    )
    runs = (
        Run.objects.filter(job__in=limits.values("job"))
        .filter(started_at__gte=hearing.now - LOOK_BACK - longest.max_duration)
        .alias(limit=F("started_at") + allowed, end=Coalesce("ended_at", Value(hearing.now)))
        .filter(end__gt=F("limit"), limit__gte=hearing.now - LOOK_BACK, end__gte=F("job__sla__saved_at"))
        .exclude(status__in=NOT_STARTED)
        .exclude(Exists(reported))
        .select_related("job__sla")
    )
    misses = []
    for run in runs:
        miss = overrun(run.job.sla, run)
        # A run that has ended needs nobody's word that it was late.
        if run.ended_at or hearing.is_sure(run.job.integration_id, run.started_at, miss.at):
            miss.error += (
                "" if run.ended_at else hearing.doubt(run.job.integration_id, run.started_at, miss.at)
            )
            misses.append((run.job, miss))
    _report(misses)


def _judge(slas: list[Sla], hearing: Hearing) -> None:
    checks: list[Check] = []
    moved = []
    for sla in slas:
        source, first = sla.job.integration_id, sla.check_at or hearing.now
        if sla.job.is_paused or not sla.job.is_active:
            sla.move_on(hearing.now)
        elif all(hearing.is_sure(source, check.opens, first) for check in checks_until(sla, hearing.now)):
            heard = hearing.until(source)
            checks += checks_until(sla, heard)
            sla.move_on(max(heard, sla.judged_until))
        else:
            continue
        moved.append(sla)
    runs, misses = _runs_for(checks), []
    for check in checks:
        if miss := check.miss(runs[check.sla.job_id]):
            source = check.sla.job.integration_id
            miss.error += hearing.doubt(source, check.opens, check.at)
            misses.append((check.sla.job, miss))
    _report(misses)
    Sla.objects.bulk_update(moved, ["judged_until", "check_at"])


def _runs_for(checks: list[Check]) -> dict[UUID, list[Run]]:
    runs = defaultdict(list)
    if checks:
        windows = (Q(job=check.sla.job_id, started_at__range=(check.opens, check.at)) for check in checks)
        for run in Run.objects.filter(reduce(or_, windows)).order_by("started_at").defer("error"):
            runs[run.job_id].append(run)
    return runs


def _report(misses: list[tuple[Job, ProblemReport]]) -> None:
    # Only a run on the same dbt target recovers a failure, so a miss takes its job's latest.
    newest = Run.objects.filter(job=OuterRef("pk")).order_by("-started_at").values("target")[:1]
    targets = dict(
        Job.objects.filter(pk__in={job.pk for job, _ in misses}).values_list("pk", Subquery(newest))
    )
    by_source: dict[UUID, list[Report]] = defaultdict(list)
    for job, miss in misses:
        miss.target = targets.get(job.pk) or ""
        by_source[job.integration_id].append(miss)
    for source, reports in by_source.items():
        accept_reports(source, reports)
