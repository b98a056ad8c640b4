"""Finds the rows that YAML names, among those that one user may see. Each model is loaded once."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, TypeVar
from uuid import UUID

from django.db.models import Model

from access.gate import scope_of, visible
from access.models import AnyUser, Domain
from jobs.models import Integration, Job
from monitors.as_code.diagnostics import ConfigError, suggestion
from monitors.config import load_domain_jobs
from monitors.kinds.job.matching import MATCHED_FIELDS, DomainJobs, JobIndex, tags_of
from monitors.kinds.job.spec import IntegrationRef, JobRef

M = TypeVar("M", bound=Model)
# Finding a similar name among many jobs is slow, so only the first few unknown names get a hint.
MAX_JOB_HINTS, MAX_JOBS_COMPARED = 10, 5000
MAX_NAME_HINTS = 50


class NameLookup:
    def __init__(self, user: AnyUser, default_domain: str = "", default_warehouse: str = "") -> None:
        self.user, self.default_domain, self.default_warehouse = user, default_domain, default_warehouse
        self._rows: dict[type[Model], dict[str, Any]] = {}
        self._jobs: dict[UUID, IntegrationJobs] = {}
        self._hints_left = MAX_NAME_HINTS

    def by_name(self, model: type[M]) -> dict[str, M]:
        if model not in self._rows:
            self._rows[model] = {row.name: row for row in visible(self.user, model)}  # type: ignore[attr-defined]
        return self._rows[model]

    def find(self, model: type[M], name_or_id: str, *path: str | int) -> M:
        """Raises a `ConfigError` at `path` if there is no such row."""
        rows = self.by_name(model)
        row = rows.get(name_or_id) or next((row for row in rows.values() if str(row.pk) == name_or_id), None)
        if row is None:
            self._hints_left -= 1
            hint = suggestion(name_or_id, rows) if self._hints_left >= 0 else ""
            raise ConfigError(f"There is no {model._meta.verbose_name} {name_or_id!r}.{hint}", *path)
        return row

    def integration(self, ref: IntegrationRef) -> Integration:
        integration = self.find(Integration, ref.name, "integration", "name")
        if ref.type and ref.type.lower().replace("_", "-") != integration.type:
            message = f"The type of {integration.name} is {integration.type!r}, not {ref.type!r}."
            raise ConfigError(message, "integration", "type")
        return integration

    def domain(self, names: Iterable[str]) -> Domain | None:
        """The named domain, else the project's default, else the user's only domain."""
        for name in filter(None, [*names, self.default_domain]):
            return self.find(Domain, name, "domains")
        domains = [] if scope_of(self.user).all_domains else list(self.by_name(Domain).values())
        if len(domains) > 1:
            raise ConfigError(f"Name one of your domains: {', '.join(map(str, domains))}.", "domains")
        return domains[0] if domains else None

    def jobs(self, integration: Integration) -> "IntegrationJobs":
        if integration.pk not in self._jobs:
            self._jobs[integration.pk] = IntegrationJobs(self.user, integration)
        return self._jobs[integration.pk]

    def is_in_domain(self, domain: Domain, job: Any) -> bool:
        return self._domain_jobs[domain.pk].contains(job, tags_of(job))

    @cached_property
    def _domain_jobs(self) -> dict[UUID, DomainJobs]:
        return load_domain_jobs()


class IntegrationJobs(JobIndex):
    """All jobs of one integration that the user may see."""

    def __init__(self, user: AnyUser, integration: Integration) -> None:
        jobs = matchable_jobs(user, integration)
        super().__init__(jobs, integration.traits.has_task_refs)
        self.projects = {job.project for job in jobs} - {""}
        self._names, self._hints_left = [job.name for job in jobs[:MAX_JOBS_COMPARED]], MAX_JOB_HINTS

    def hint(self, ref: JobRef) -> str:
        """A sentence that offers a similar job, for a reference that matches none."""
        if same_name := self.with_key(ref.name):
            return f" There is {JobRef.to(same_name[0])}."
        self._hints_left -= 1
        return suggestion(ref.name, self._names) if ref.name and self._hints_left >= 0 else ""

    def write_ref(self, ref: dict[str, str]) -> dict[str, str]:
        """Replaces a job's id with its name, if no other job has that name."""
        for job in self.with_key(UUID(ref["id"])) if "id" in ref else ():
            if self.find(JobRef.to(job)) == [job]:
                return JobRef.to(job).stored()
        return ref


def matchable_jobs(user: AnyUser, integration: Integration, *more_fields: str) -> list[Any]:
    """The fields that matching reads, latest run first. Named tuples load much faster than models."""
    jobs = visible(user, Job).filter(integration=integration).order_by("-last_run_at")
    return list(jobs.values_list(*MATCHED_FIELDS, *more_fields, named=True))
