"""Finds gaps in the coverage of job monitors.

A gap is a part of a selection that matches nothing today, or an SLA that no monitor alerts on. A
selection is tested within its monitor's domain, so anyone who may see the monitor may see the result.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import timedelta
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import Exists, OuterRef, Q, QuerySet, Subquery, prefetch_related_objects
from django.utils import timezone

from access.gate import in_domain, sees_all
from access.models import AnyUser
from common.chunks import in_chunks
from common.db.id_filters import ids_missing_from
from common.formatting import format_count
from jobs.conditions import Condition
from jobs.models import Job, JobTag, Run
from jobs.models.run import recent_runs
from lineage.models import Edge, Table
from lineage.names import TableName
from monitors.config import MonitorConfig, build_monitor_config, current_monitor_config
from monitors.kinds.job.coverage import covered_by_compiled, visible_monitor_ids
from monitors.kinds.job.matching import CompiledMonitor, JobIndex, matches_place, matches_table, plain_name
from monitors.kinds.job.named_jobs import index_named_jobs
from monitors.kinds.job.spec import JobRef, JobSelector, Selection, TableSelector
from monitors.kinds.job.wording import describe_ref
from monitors.models import Monitor

MAX_LISTED = 10
# A job counts as stopped after twice its longest recent pause between runs. These set that pause.
SHORTEST_PAUSE = timedelta(days=1)
PAUSE_AFTER_ONE_RUN = timedelta(days=4)


class CoverageGap(NamedTuple):
    path: tuple[str | int, ...]  # inside the selection
    text: str
    unreported: JobRef | str | None = None  # the job or project, so that YAML can suggest a similar name


def find_gaps(monitors: Sequence[Monitor]) -> list[list[CoverageGap]]:
    """The gaps of each job monitor, saved or not. Monitors of one integration and domain share queries."""
    # A form may have no integration yet.
    with_integration = [monitor for monitor in monitors if monitor.integration_id]
    prefetch_related_objects(with_integration, "integration", "domain")
    groups = defaultdict(list)
    for monitor in with_integration:
        groups[monitor.integration_id, monitor.domain_id].append(monitor)
    finders = {key: _GapFinder(group) for key, group in groups.items()}
    return [
        finders[monitor.integration_id, monitor.domain_id].gaps(monitor.parsed_selection)
        if monitor.integration_id
        else []
        for monitor in monitors
    ]


def gap_messages(gaps: list[CoverageGap]) -> list[str]:
    """Leaves out exclusions, because one that matches nothing loses no coverage."""
    texts = list(dict.fromkeys(gap.text for gap in gaps if gap.path[:1] != ("exclusions",)))
    more = len(texts) - MAX_LISTED
    return [*texts[:MAX_LISTED], *([f"And {more:,} more."] if more > 0 else [])]


class SlaWarnings:
    """Finds the jobs whose SLA miss would open no alert."""

    def __init__(self, user: AnyUser, replaced: Collection[str] = (), added: Sequence[Monitor] = ()) -> None:
        """A YAML plan passes the ids of the monitors that it replaces, and the monitors that it saves."""
        self.config = current_monitor_config()
        self.planned = build_monitor_config(added, []) if added else None
        if sees_all(user, Monitor):
            ids, subject, opens = set(self.config.policies), "No enabled monitor", "opens"
        else:
            ids = visible_monitor_ids(user, Monitor.objects.all())
            subject, opens = "No enabled monitor that you can see", "may open"
        self.monitor_ids = ids.difference(replaced)
        self.text = f"{subject} covers this job with the condition SLA miss, so a miss {opens} no alert."

    def for_job(self, job: Job) -> str:
        """The warning, or an empty text if a monitor would alert."""
        if self.planned and _monitors_alerting_on_miss(self.planned, job):
            return ""
        return "" if _monitors_alerting_on_miss(self.config, job) & self.monitor_ids else self.text


def _monitors_alerting_on_miss(config: MonitorConfig, job: Job) -> set[str]:
    return config.matcher(job.integration_id).alerting_on(job, Condition.SLA_MISS)


class _GapFinder:
    """For monitors of one integration and domain. It loads what their selections name once, when needed."""

    def __init__(self, monitors: list[Any]) -> None:
        self.integration, self.domain = monitors[0].integration, monitors[0].domain
        self.selections: list[Selection] = [monitor.parsed_selection for monitor in monitors]
        self.jobs = in_domain(self.domain, Job.objects.filter(integration=self.integration))
        self.active = self.jobs.filter(is_active=True)
        self.where = f" in the domain {self.domain}" if self.domain else ""
        self.traits, self.renames = self.integration.traits, _RenameFinder(self.active)

    def gaps(self, selection: Selection) -> list[CoverageGap]:
        gaps = [] if selection.all_jobs else list(self._ref_gaps(("jobs",), selection.jobs))
        for index, rule in enumerate(() if selection.all_jobs else selection.filters):
            gaps += self._rule_gaps(("filters", index), rule)
        if not gaps and self._covers_no_job(selection):
            gaps.append(CoverageGap((), f"It covers no active job{self.where}."))
        if self.traits.rename_makes_new_job and not selection.all_jobs:
            gaps += [CoverageGap(("jobs",), text) for text in self._rename_warnings(selection)]
        for index, rule in enumerate(selection.exclusions):
            gaps += [gap for gap in self._rule_gaps(("exclusions", index), rule) if gap.unreported]
        for index, limit in enumerate(selection.table_filters):
            gaps += [CoverageGap(("table_filters", index), text) for text in self._table_warnings(limit)]
        if not gaps and self._passes_no_table(selection):
            text = "No table can pass all of its table limits together."
            gaps.append(CoverageGap(("table_filters",), text))
        return gaps

    def _rule_gaps(self, path: tuple[str | int, ...], rule: JobSelector) -> Iterator[CoverageGap]:
        yield from self._ref_gaps((*path, "jobs"), rule.jobs)
        for index, project in enumerate(rule.dbt_projects):
            if project not in self._projects:
                text = f"No active job{self.where} is in the project {project}."
                yield CoverageGap((*path, "dbt_projects", index), text, project)
        for tag in sorted(() if rule.negated else rule.tags - self._tags):
            yield CoverageGap(path, f"No active job{self.where} has the tag {tag}.")

    def _ref_gaps(self, path: tuple[str | int, ...], refs: list[JobRef]) -> Iterator[CoverageGap]:
        gone = 0
        for index, ref in enumerate(refs):
            if self._is_active_pick(ref):
                continue
            jobs = self._named_jobs.find(ref)
            if not jobs and ref.job_ids:
                gone += 1
            elif not jobs:
                text = f"No job{self.where} is called {describe_ref(ref, {})}."
                yield CoverageGap((*path, index), text, ref)
            elif not any(job.is_active for job in jobs):
                text = f"The job {jobs[0].name} is no longer active at its source."
                yield CoverageGap((*path, index), text)
        if gone:
            verb, or_moved = "is" if gone == 1 else "are", f" or no longer{self.where}" if self.domain else ""
            yield CoverageGap(path, f"{format_count(gone, 'picked job')} {verb} gone{or_moved}.")

    def _covers_no_job(self, selection: Selection) -> bool:
        """Each part of the selection matches a job. Together they may still match none."""
        if selection.is_empty:
            return False  # It is a draft, or a form that is not filled in yet.
        if not self._has_active_jobs:
            return self._has_reported  # An integration that has never reported has a warning of its own.
        parts_can_conflict = selection.exclusions or (
            not (selection.all_jobs or selection.jobs)
            and (
                (selection.filters_joiner == "AND" and len(selection.filters) > 1)
                or all(rule.negated or rule.job_tags_operator == "HAS_ALL" for rule in selection.filters)
            )
        )
        if not parts_can_conflict:
            return False
        monitor = CompiledMonitor("", selection, has_task_refs=self.traits.has_task_refs)
        return not self.active.filter(covered_by_compiled({self.integration.pk: [monitor]})).exists()

    def _rename_warnings(self, selection: Selection) -> Iterator[str]:
        refs = selection.jobs + [ref for rule in selection.filters if not rule.negated for ref in rule.jobs]
        for ref in refs:
            for pk in [ref.id] if ref.id else [job.pk for job in self._named_jobs.find(ref)]:
                if text := self.renames.warning(pk, selection):
                    yield text

    def _table_warnings(self, limit: TableSelector) -> Iterator[str]:
        if limit.negated:
            return
        if limit.full_table_id and not any(
            matches_table(limit, table) for table in self._tables_named(limit)
        ):
            yield f"Its jobs are not known to build or read the table {limit.full_table_id}."
        for key, noun in (("databases", "database"), ("schemas", "schema"), ("names", "database or schema")):
            for name in getattr(limit, key):
                alone = limit.model_copy(update={key: [name]})
                if not any(
                    matches_place(alone, database, f"{schema}.") for database, schema in self._schemas
                ):
                    shown = f"{limit.database}:{name}" if limit.database else name
                    similar = [f"{db}:{schema}" for db, schema in self._schemas if schema == plain_name(name)]
                    hint = f" Did you mean the schema {min(similar)}?" if similar else ""
                    yield f"Its jobs are not known to build or read a table in the {noun} {shown}.{hint}"

    def _passes_no_table(self, selection: Selection) -> bool:
        """Tries a made-up table in each known schema, and each table that the limits name."""
        limits = selection.table_filters
        if not (selection.table_exclusions or (len(limits) > 1 and selection.table_filters_joiner == "AND")):
            return False
        tables = [f"{database}:{schema}.\0" for database, schema in self._schemas]
        tables += [table for limit in limits for table in self._tables_named(limit)]
        return bool(tables) and not any(map(CompiledMonitor("", selection).passes_table, tables))

    def _tables_named(self, limit: TableSelector) -> list[str]:
        return [table for key in _table_keys(limit) for table in self._tables_by_key.get(key, ())]

    def _is_active_pick(self, ref: JobRef) -> bool:
        return ref.id is not None and ref.id not in self._ids_without_active_job

    @cached_property
    def _has_active_jobs(self) -> bool:
        return self.active.exists()

    @cached_property
    def _has_reported(self) -> bool:
        return Job.objects.filter(integration=self.integration).exists()

    @cached_property
    def _ids_without_active_job(self) -> set[UUID]:
        ids = {ref.id for selection in self.selections for ref in selection.refs if ref.id}
        return ids_missing_from(self.active, ids)

    @cached_property
    def _named_jobs(self) -> JobIndex:
        """Leaves out the active jobs that are picked by id. They are no gap, and there can be thousands."""
        refs = [ref for own in self.selections for ref in own.refs if not self._is_active_pick(ref)]
        return index_named_jobs(self.jobs, refs, self.traits.has_task_refs)

    @cached_property
    def _projects(self) -> set[str]:
        return set(self.active.values_list("project", flat=True).distinct())

    @cached_property
    def _tags(self) -> set[str]:
        """The tags in the selections that an active job has."""
        wanted = {tag for selection in self.selections for rule in selection.filters for tag in rule.tags}
        rows = JobTag.objects.filter(Exists(self.active.filter(pk=OuterRef("job"))))
        if len(wanted) == 1:  # `exists` stops at the first job, while `distinct` reads them all.
            return wanted if rows.filter(tag__in=wanted).exists() else set()
        return {
            tag
            for chunk in in_chunks(wanted, 5000)
            for tag in rows.filter(tag__in=chunk).values_list("tag", flat=True).distinct()
        }

    @cached_property
    def _tables(self) -> QuerySet[Table]:
        """The tables that the jobs read or write."""
        edges = Edge.objects.filter(job__in=self.jobs)
        return Table.objects.filter(Q(node__in=edges.values("target")) | Q(node__in=edges.values("source")))

    @cached_property
    def _schemas(self) -> set[tuple[str, str]]:
        pairs = self._tables.values_list("database", "schema").distinct()
        return {(plain_name(database), plain_name(schema)) for database, schema in pairs}

    @cached_property
    def _tables_by_key(self) -> dict[Any, list[str]]:
        limits = (limit for selection in self.selections for limit in selection.table_filters)
        by_key = defaultdict(list)
        for chunk in in_chunks({key for limit in limits for key in _table_keys(limit)}, 5000):
            for table in self._tables.filter(key__in=chunk):
                by_key[table.key].append(plain_name(f"{table.database}:{table.schema}.{table.name}"))
        return by_key


def _table_keys(limit: TableSelector) -> set[Any]:
    """Gives both spellings, because a source may or may not quote a part that has a dot."""
    name = limit.full_table_id
    return {TableName.parse(spelling).key for spelling in (name, plain_name(name))} if name else set()


class _RenameFinder:
    """For sources such as dbt Core, where a rename looks like one job that stops and another that starts."""

    def __init__(self, jobs: QuerySet[Job]) -> None:
        self.jobs, self.now = jobs, timezone.now()

    def warning(self, job_id: UUID, selection: Selection) -> str:
        """Empty if the selection covers one of the newer jobs, since that may be the new name."""
        old = self._stopped_jobs.get(job_id)
        newer = self._started_after(old) if old else []
        if not old or not newer or any(map(CompiledMonitor("", selection).covers, newer)):
            return ""
        return (
            f"The job {old} has not run for {(self.now - old.last_run_at).days} days, and {newer[0]} has run "
            "since. If it was renamed, pick the new name."
        )

    def _started_after(self, old: Any) -> list[Job]:
        """The newer jobs of its project that have its environment or its name, oldest first."""
        return [
            job
            for job in self._jobs_in_same_projects
            if job.project == old.project
            and (job.environment == old.environment or job.name == old.name)
            and job.first_run_at > old.last_run_at
        ]

    @cached_property
    def _stopped_jobs(self) -> dict[UUID, Any]:
        quiet = self.jobs.filter(last_run_at__lt=self.now - 2 * SHORTEST_PAUSE)
        jobs: dict[UUID, Any] = {
            job.pk: job for job in quiet.only("name", "project", "environment", "last_run_at")
        }
        for pk, runs in recent_runs(jobs).items():
            pauses = (later.started_at - earlier.started_at for earlier, later in pairwise(runs))
            longest = max(SHORTEST_PAUSE, max(pauses, default=PAUSE_AFTER_ONE_RUN))
            if self.now - jobs[pk].last_run_at <= 2 * longest:
                del jobs[pk]
        return jobs

    @cached_property
    def _jobs_in_same_projects(self) -> list[Any]:
        first = Run.objects.filter(job=OuterRef("pk")).order_by("started_at").values("started_at")[:1]
        jobs = self.jobs.filter(project__in={job.project for job in self._stopped_jobs.values()})
        jobs = jobs.annotate(first_run_at=Subquery(first)).filter(first_run_at__isnull=False)
        return list(jobs.defer("successes", "unrecovered").order_by("first_run_at"))
