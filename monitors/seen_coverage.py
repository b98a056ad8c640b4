"""Coverage as one reader sees it: a monitor that they may not see covers nothing."""

from collections.abc import Iterable
from typing import Any
from uuid import UUID

from django.db.models import Q

from access.gate import visible
from jobs.models import Job
from monitors.coverage import covered
from monitors.models import Monitor
from monitors.rulebook import Policy, current_rulebook


def covered_for(user: Any) -> Q:
    return covered(_seen(user))


def monitors_of(user: Any, jobs: Iterable[Job]) -> dict[UUID, list[Policy]]:
    """Highest priority first."""
    rulebook, seen = current_rulebook(), _seen(user)
    return {job.pk: [policy for policy in rulebook.covering(job) if policy.id in seen] for job in jobs}


def _seen(user: Any) -> set[str]:
    return {str(pk) for pk in visible(user, Monitor).values_list("pk", flat=True)}
