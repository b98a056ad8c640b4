"""Jobs, with their tags and tasks, and which users may see them."""

from functools import lru_cache
from uuid import UUID

from django.db import models
from django.db.models import Q, QuerySet
from django.utils.functional import cached_property

from access.ids import derived_id
from access.models import Domain, Guarded
from access.scope import CompiledSQL, Scope, compile_if_small, scope_subquery, small_scope_subquery
from jobs.models.integration import Integration


class Job(Guarded):
    integration = models.ForeignKey(
        Integration, on_delete=models.CASCADE, related_name="jobs", db_index=False
    )
    source_id = models.TextField()
    name = models.CharField(max_length=500)
    group = models.CharField(max_length=500, blank=True)
    project = models.CharField(max_length=500, blank=True)
    environment = models.CharField(max_length=500, blank=True)
    tags = models.JSONField(default=list, blank=True)
    description = models.TextField(blank=True)
    url = models.TextField(blank=True)
    owner = models.CharField(max_length=500, blank=True)
    owner_names = models.TextField(blank=True, default="", db_default="")  # see `JobEvent`
    schedule = models.JSONField(default=dict, blank=True)
    is_active = models.BooleanField(default=True)
    is_paused = models.BooleanField(default=False)
    domains = models.ManyToManyField(Domain, blank=True, related_name="picked_jobs")
    described_at = models.DateTimeField(null=True, blank=True)
    last_run_at = models.DateTimeField(null=True, blank=True)
    # These two describe the latest run that has ended.
    last_status = models.CharField(max_length=40, blank=True)
    last_ended_at = models.DateTimeField(null=True, blank=True)
    # When it was last resumed or given another schedule. No run that was due earlier is missed.
    runs_owed_from = models.DateTimeField(null=True, editable=False)
    # The first change that `pipeline.deadlines.checker` has not seen yet, such as a new run.
    changed_at = models.DateTimeField(null=True, editable=False)
    # `jobs.recovery` explains these two.
    successes = models.JSONField(default=list, editable=False)
    unrecovered = models.JSONField(default=dict, editable=False)

    roles = {"view": "viewer", "rerun": "editor"}
    grant_actions = ("view", "change", "rerun")

    class Meta:
        permissions = [("rerun_job", "Can re-run job")]
        indexes = [
            models.Index(fields=["name", "id"]),
            models.Index(fields=["integration", "name", "id"]),
            models.Index(fields=["last_status"]),
            models.Index(fields=["changed_at"], condition=Q(changed_at__isnull=False), name="job_changed"),
        ]

    def __str__(self) -> str:
        return f"{self.name} ({self.environment})" if self.environment else self.name

    def get_absolute_url(self) -> str:
        return f"/jobs/{self.pk}/"

    @cached_property
    def origin(self) -> str:
        """The job's id as text, which is how an alert's state refers to it."""
        return str(self.pk)

    @staticmethod
    @lru_cache(2**16)
    def id_for(integration_id: UUID, source_id: str) -> UUID:
        return derived_id(integration_id, source_id)

    @classmethod
    def in_scope(cls, scope: Scope, action: str) -> Q:
        if few := cls.few_in(scope):
            return small_scope_subquery(few, "id")
        return _in_whole_integrations(scope) | cls.chosen_singly(scope)

    @classmethod
    def chosen_singly(cls, scope: Scope) -> Q:
        """The jobs that are in a scope through a tag, a pick or a grant."""
        picked, tagged = _picked_and_tagged(scope)
        return Q(pk__in=picked) | Q(pk__in=tagged) | Q(pk__in=scope.granted("jobs.view_job"))

    @classmethod
    def in_scope_via(cls, scope: Scope, path: str = "job") -> Q:
        """The filter for another model whose rows are visible with their job. `path` leads to the job."""
        few = cls.few_in(scope)
        return small_scope_subquery(few, path) if few else scope_subquery(cls, scope, path)

    @classmethod
    def few_in(cls, scope: Scope) -> CompiledSQL | None:
        """The query for a user's jobs, if they are few. A scope without a user is never counted."""
        if scope.user_id and "few jobs" not in scope.compiled:
            whole = cls.objects.filter(_in_whole_integrations(scope)).values("id")
            granted = cls.objects.filter(pk__in=scope.granted("jobs.view_job")).values("id")
            jobs = whole.union(granted, *_picked_and_tagged(scope), all=True)
            scope.compiled["few jobs"] = compile_if_small(scope, jobs)
        return scope.compiled.get("few jobs")


def _in_whole_integrations(scope: Scope) -> Q:
    links = Integration.domains.through.objects.filter(domain__in=scope.domain_ids)
    return Q(integration__in=links.values("integration"))


def _picked_and_tagged(scope: Scope) -> tuple[QuerySet, QuerySet]:
    picked = Job.domains.through.objects.filter(domain__in=scope.domain_ids)
    return picked.values("job"), JobTag.objects.filter(tag__in=scope.tags).values("job")


class OfJob(Guarded):
    """A row that is visible to whoever can see its job."""

    class Meta:
        abstract = True

    @classmethod
    def in_scope(cls, scope: Scope, action: str) -> Q:
        return Job.in_scope_via(scope)


class JobTag(OfJob):
    """A copy of `Job.tags`, case-folded and indexed, for queries."""

    job = models.ForeignKey(Job, on_delete=models.CASCADE, related_name="tag_rows")
    tag = models.CharField(max_length=600)

    class Meta:
        indexes = [models.Index(fields=["tag", "job"])]


class Task(OfJob):
    """A task or dbt node across runs. It keeps the latest successes after the runs have been deleted."""

    job = models.ForeignKey(Job, on_delete=models.CASCADE, related_name="tasks")
    source_id = models.TextField()
    successes = models.JSONField(default=list, editable=False)
    tables = models.JSONField(null=True, editable=False)  # see `jobs.task_tables`

    grant_parent = "job"

    def __str__(self) -> str:
        return self.source_id

    @staticmethod
    def id_for(job_id: UUID, source_id: str) -> UUID:
        return derived_id(job_id, "task", source_id)
