"""The jobs of one job monitor that one user may see, for the picker, the monitor's page and the API."""

from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any
from uuid import UUID

from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.utils import timezone

from access.gate import in_domain, may, scope_of, sees_all, visible
from access.models import AnyUser
from access.scope import NOTHING
from common.db.id_filters import ids_missing_from, with_ids
from common.formatting import format_count
from jobs.models import Job
from monitors.kinds.job.coverage import compile_monitor, covered_by_compiled
from monitors.kinds.job.matching import CompiledMonitor
from monitors.kinds.job.spec import Selection
from monitors.kinds.job.warnings import find_gaps, gap_messages
from monitors.models import Monitor
from tocsin.shared.text import one_line
from ui.filters import Search
from ui.pagination import Page, paginate

RECENT = timedelta(days=7)


@dataclass
class MonitorJobs:
    """The monitor may be unsaved."""

    user: AnyUser
    monitor: Any

    @cached_property
    def compiled(self) -> CompiledMonitor:
        return compile_monitor(self.monitor)

    @cached_property
    def in_domain(self) -> QuerySet[Job]:
        jobs = visible(self.user, Job).filter(integration=self.monitor.integration)
        return in_domain(self.monitor.domain, jobs)

    @property
    def available(self) -> QuerySet[Job]:
        """The jobs that the picker offers."""
        jobs = self.in_domain.filter(is_active=True)
        if self.monitor.integration.traits.offers_only_recent_jobs:
            return jobs.filter(last_run_at__gte=timezone.now() - RECENT)
        return jobs

    @cached_property
    def covered(self) -> QuerySet[Job]:
        """Inactive jobs are left out, unless they were picked."""
        jobs = self.in_domain.filter(self._coverage)
        if self._selects_only_by_id:
            return jobs
        picked = [pk for ref in self.monitor.parsed_selection.jobs for pk in ref.job_ids]
        return jobs.filter(Q(is_active=True) | with_ids(picked))

    @property
    def uncovered_picks(self) -> set[UUID]:
        """The picked ids that are not in `covered`."""
        if self._selects_only_by_id and self.count == len(self.picked_ids):
            return set()
        return ids_missing_from(self.covered, self.picked_ids)

    @cached_property
    def _selects_only_by_id(self) -> bool:
        selection = self.monitor.parsed_selection
        return not (selection.all_jobs or selection.filters) and all(ref.id for ref in selection.jobs)

    @cached_property
    def _coverage(self) -> Q:
        integration_id = self.monitor.integration_id
        return covered_by_compiled({integration_id: [self.compiled]}) if integration_id else NOTHING

    @cached_property
    def picked_ids(self) -> set[UUID]:
        return {ref.id for ref in self.monitor.parsed_selection.jobs if ref.id}

    @cached_property
    def count(self) -> int:
        return self.covered.count()

    @property
    def is_partial(self) -> bool:
        """Whether the monitor may cover jobs that the user cannot see, as when they only have a grant."""
        in_own_domain = self.monitor.domain_id in scope_of(self.user).domain_ids
        return not ((in_own_domain and may(self.user, "view", Job)) or sees_all(self.user, Job))

    @property
    def sentence(self) -> str:
        """Such as `All Airflow jobs`, `All Airflow jobs except 2` or `14 jobs`."""
        selection = self.monitor.parsed_selection
        if self.is_partial and (selection.exclusions or not selection.all_jobs):
            return f"{format_count(self.count, 'job')} that you can see"
        if not selection.all_jobs:
            return format_count(self.count, "job")
        all_jobs = f"All {self.monitor.integration.get_type_display()} jobs"
        active = self.in_domain.filter(is_active=True)
        excluded = selection.exclusions and active.exclude(self._coverage).count()
        return f"{all_jobs} except {excluded:,}" if excluded else all_jobs

    @cached_property
    def warnings(self) -> list[str]:
        """The parts of the selection that match nothing today."""
        if self.is_partial:
            return []  # They would reveal jobs that the user may not see.
        return gap_messages(find_gaps([self.monitor])[0])

    def page(self, request: HttpRequest, jobs: QuerySet[Job], search: str, *paging: Any) -> Page:
        """A page of the jobs that match the search. It sets `is_covered`, `is_by_rule` and `is_excluded`."""
        page = paginate(
            request, Search("name", "project").filter(jobs, one_line(search, 200)), ["name", "id"], *paging
        )
        for job in page:
            job.is_covered, job.is_by_rule = self.compiled.covers(job), self.compiled.selects_by_rule(job)
            job.is_excluded = not job.is_covered and (job.is_by_rule or job.pk in self.picked_ids)
        return page

    def with_selection(self, selection: Selection) -> "MonitorJobs":
        original = self.monitor
        monitor = Monitor(
            integration=original.integration, domain=original.domain, named_jobs=original.named_jobs
        )
        monitor.parsed_selection = selection.with_job_ids(original.named_jobs)
        return MonitorJobs(self.user, monitor)
