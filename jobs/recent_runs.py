"""The last few runs of each job in a list."""

from collections import defaultdict
from collections.abc import Collection
from uuid import UUID

from django.db.models import OuterRef, Q, Subquery

from jobs.models import Job, Run

STRIP_LENGTH = 14


def recent_runs(job_ids: Collection[UUID]) -> dict[UUID, list[Run]]:
    """Oldest first. Two index walks, where ranking would read every run that the jobs ever had."""
    starts = Run.objects.filter(job=OuterRef("pk")).order_by("-started_at").values("started_at")
    oldest = Job.objects.filter(pk__in=job_ids).annotate(
        since=Subquery(starts[STRIP_LENGTH - 1 : STRIP_LENGTH])
    )
    wanted = Q(pk__in=[])
    for pk, since in oldest.values_list("pk", "since"):
        wanted |= Q(job=pk, started_at__gte=since) if since else Q(job=pk)
    found = defaultdict(list)
    runs = Run.objects.filter(wanted).only("job", "status", "started_at", "ended_at")
    for run in sorted(runs, key=lambda run: run.started_at):
        found[run.job_id].append(run)
    return {pk: found[pk][-STRIP_LENGTH:] for pk in job_ids}
