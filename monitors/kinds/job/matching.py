"""Decides which job monitors cover a job and alert on a failure. It reads no database and no clock."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from types import SimpleNamespace
from typing import Any
from uuid import UUID

from jobs.conditions import LEARNED_CONDITIONS, Condition
from jobs.events import task_of_check
from jobs.models import Job
from monitors.kinds.job.spec import JobRef, JobSelector, Selection, TableSelector

MATCHED = "matched"
_CHECK_FAILURE = Condition.CHECK_FAILURE.value
# The fields of a job that matching reads. A named tuple of these can stand in for a `Job`.
MATCHED_FIELDS = ("pk", "integration_id", "source_id", "name", "group", "project", "environment", "tags")
_NO_QUOTES = str.maketrans("", "", '"`[]')


@dataclass(frozen=True)
class DomainJobs:
    """The jobs of one domain."""

    integration_ids: frozenset[UUID] = frozenset()
    tags: frozenset[str] = frozenset()
    job_ids: frozenset[UUID] = frozenset()

    def contains(self, job: Job, tags: frozenset[str]) -> bool:
        return (
            job.integration_id in self.integration_ids
            or job.pk in self.job_ids
            or not self.tags.isdisjoint(tags)
        )


@dataclass
class CompiledMonitor:
    """One job monitor, prepared for fast matching."""

    monitor_id: str
    selection: Selection
    conditions: Collection[str] = ()
    is_active: bool = True
    has_task_refs: bool = False
    domain: DomainJobs | None = None
    _picks: "_CompiledRefs" = field(init=False)

    def __post_init__(self) -> None:
        selection, has_task_refs = self.selection, self.has_task_refs
        # An SLA replaces the job's learned limits, so its miss must reach whoever asked for those.
        if not LEARNED_CONDITIONS.isdisjoint(self.conditions):
            self.conditions = {*self.conditions, Condition.SLA_MISS.value}
        self._picks = _CompiledRefs(selection.jobs, has_task_refs)
        self._filters = [_CompiledSelector(selector, has_task_refs) for selector in selection.filters]
        self._exclusions = [_CompiledSelector(selector, has_task_refs) for selector in selection.exclusions]

    @property
    def filter_tags(self) -> list[str]:
        return [tag for selector in self._filters for tag in selector.tags]

    def covers(self, job: Job) -> bool:
        """Whether it covers the job or one of its tasks. It ignores whether the monitor is enabled."""
        tags = tags_of(job)
        tasks = {
            task
            for refs in (self._picks, *(selector.refs for selector in self._filters))
            for task in refs.tasks_by_job.get(job.name, ())
        }
        return self._is_in_domain(job, tags) and any(
            self._selects(job, tags, task) and not self._excludes(job, tags, task) for task in ("", *tasks)
        )

    def selects_by_rule(self, job: Job) -> bool:
        """Whether `all_jobs` or the filters select the job, so that it needs no pick."""
        return self._selects_by_rule(job, tags_of(job), "")

    def refs_naming(self, job: Job) -> list[JobRef]:
        """The references, in picks, filters and exclusions, that match the job's current name."""
        lists = (self._picks, *(selector.refs for selector in (*self._filters, *self._exclusions)))
        return [ref for refs in lists for ref in refs.matching_name(job)]

    def verdict(self, job: Job, tags: frozenset[str], failure: Any) -> str | None:
        """`matched`, or the first reason why the failure does not alert. None if the job is not selected."""
        tasks = [failure.subject] if failure.subject else failure.failed_tasks or [""]
        if failure.condition == _CHECK_FAILURE:
            tasks = [task_of_check(failure.subject) or ""]
        selected = [task for task in tasks if self._selects(job, tags, task)]
        if not selected or not self._is_in_domain(job, tags):
            return None
        if self._exclusions and all(self._excludes(job, tags, task) for task in selected):
            return "excluded"
        if not self.is_active:
            return "monitor_inactive"
        if failure.condition not in self.conditions:
            return "condition_off"
        return MATCHED if self._passes_table_limits(failure) else "table_filtered"

    def passes_table(self, table: str) -> bool:
        selection = self.selection
        return (
            not selection.table_filters
            or _selects_table(table, selection.table_filters, selection.table_filters_joiner)
        ) and not _selects_table(table, selection.table_exclusions, selection.table_exclusions_joiner)

    def index_keys(self) -> list[object] | None:
        """Every job that it selects has one of these as its id, name, project or tag.

        None means that it could select any job.
        """
        if self.selection.all_jobs or any(selector.negated for selector in self._filters):
            return None
        keys = list(self._picks.keys)
        for selector in self._filters:
            keys += [*selector.tags, *selector.projects, *selector.refs.keys]
        return keys

    def _is_in_domain(self, job: Job, tags: frozenset[str]) -> bool:
        return self.domain is None or self.domain.contains(job, tags)

    def _selects(self, job: Job, tags: frozenset[str], task: str) -> bool:
        return self._selects_by_rule(job, tags, task) or self._picks.matches(job, task)

    def _selects_by_rule(self, job: Job, tags: frozenset[str], task: str) -> bool:
        return self.selection.all_jobs or _join(
            [selector.matches(job, tags, task) for selector in self._filters], self.selection.filters_joiner
        )

    def _excludes(self, job: Job, tags: frozenset[str], task: str) -> bool:
        results = [selector.matches(job, tags, task) for selector in self._exclusions]
        return _join(results, self.selection.exclusions_joiner)

    def _passes_table_limits(self, failure: Any) -> bool:
        selection = self.selection
        if not (selection.table_filters or selection.table_exclusions):
            return True
        tables = [failure.table] if failure.table else failure.reads
        # A failure of the whole run, or one with no manifest, has no table. It is safer to alert.
        return not tables or any(map(self.passes_table, tables))


class Matcher:
    """The job monitors of one integration, indexed so that a job is tested against few of them."""

    def __init__(self, monitors: Iterable[CompiledMonitor]) -> None:
        self.monitors = list(monitors)

    @cached_property
    def _index(self) -> tuple[list[int], dict[object, list[int]]]:
        """The positions of the monitors that could select any job, and those of the others by key."""
        always, by_key = [], defaultdict(list)
        for position, monitor in enumerate(self.monitors):
            keys = monitor.index_keys()
            if keys is None:
                always.append(position)
            for key in keys or ():
                by_key[key].append(position)
        return always, by_key

    def match(self, job: Job, failure: Any, tagged: list[str] | None = None) -> dict[str, str]:
        """The verdict of each monitor that selects the job, by monitor id.

        `failure` needs the fields `subject`, `condition`, `table`, `reads` and `failed_tasks`.
        `tagged` replaces the job's tags with those that it had when the failure arrived.
        """
        tags = tags_of(job) if tagged is None else frozenset(map(str.casefold, tagged))
        return {
            monitor.monitor_id: verdict
            for monitor in self.candidates(job, tags)
            if (verdict := monitor.verdict(job, tags, failure))
        }

    def alerting_on(self, job: Job, condition: str) -> set[str]:
        """The ids of the monitors that would alert if the job as a whole met the condition."""
        failure = SimpleNamespace(subject="", condition=condition, table="", reads=(), failed_tasks=())
        return {pk for pk, verdict in self.match(job, failure).items() if verdict == MATCHED}

    def covering(self, job: Job) -> list[str]:
        """The ids of the enabled monitors that cover the job."""
        candidates = self.candidates(job, tags_of(job))
        return [monitor.monitor_id for monitor in candidates if monitor.is_active and monitor.covers(job)]

    def candidates(self, job: Job, tags: frozenset[str]) -> Iterator[CompiledMonitor]:
        """The monitors that the index cannot rule out."""
        always, by_key = self._index
        positions = set(always)
        for key in (job.pk, job.name, job.source_id, job.project, *tags) if by_key else ():
            positions.update(by_key.get(key, ()))
        return (self.monitors[position] for position in sorted(positions))


class JobIndex:
    """Some jobs of one integration, indexed to find those that a `JobRef` means."""

    def __init__(self, jobs: Iterable[Any], has_task_refs: bool = False) -> None:
        self.has_task_refs = has_task_refs
        self._by_key: dict[Any, dict[UUID, Any]] = defaultdict(dict)
        for job in jobs:
            for key in (job.pk, job.name, job.source_id):
                self._by_key[key][job.pk] = job

    def with_key(self, key: object) -> list[Any]:
        """The jobs that have this id, name or source id."""
        return list(self._by_key.get(key, {}).values())

    def find(self, ref: JobRef) -> list[Any]:
        if ref.id:
            return self.with_key(ref.id)
        refs = _CompiledRefs([ref], self.has_task_refs)
        candidates = {job.pk: job for key in refs.keys for job in self.with_key(key)}
        return [job for job in candidates.values() if job.name in refs.tasks_by_job or refs.matches(job, "")]


def tags_of(job: Job) -> frozenset[str]:
    return frozenset(tag.casefold() for tag in job.tags)


@lru_cache(maxsize=20_000)
def plain_name(name: str) -> str:
    """In lower case and without quotes, since a selector and a source may write these differently."""
    return name.casefold().translate(_NO_QUOTES)


def matches_table(selector: TableSelector, table: str) -> bool:
    """`table` comes from `plain_name`. This ignores `negated`."""
    database, _, rest = table.partition(":")
    if selector.full_table_id:
        return plain_name(selector.full_table_id) in (table, f"{database}.{rest}")
    return matches_place(selector, database, rest)


def matches_place(selector: TableSelector, database: str, schema_and_table: str) -> bool:
    """Whether a table is in one of the selector's databases or schemas. The names come from `plain_name`."""
    if database in map(plain_name, [*selector.databases, *selector.names]):
        return True
    if selector.database is not None and plain_name(selector.database) != database:
        return False
    # A schema may be written with its database in front.
    return any(
        schema_and_table.startswith(f"{spelling}.")
        for schema in map(plain_name, [*selector.schemas, *selector.names])
        for spelling in (schema, schema.removeprefix(f"{database}:"), schema.removeprefix(f"{database}."))
    )


class _CompiledRefs:
    """With `has_task_refs`, `{name, group}` also means the task `name` of the job `group`."""

    def __init__(self, refs: Iterable[JobRef], has_task_refs: bool) -> None:
        self.ids: set[UUID] = set()
        self.by_name: dict[str, list[JobRef]] = defaultdict(list)
        self.tasks_by_job: dict[str, set[str]] = defaultdict(set)
        for ref in refs:
            self.ids.update(ref.job_ids)
            if ref.name and not ref.id:
                self.by_name[ref.name].append(ref)
                if has_task_refs and ref.group:
                    self.tasks_by_job[ref.group].add(ref.name)

    def matches(self, job: Job, task: str) -> bool:
        return (
            job.pk in self.ids or task in self.tasks_by_job.get(job.name, ()) or any(self.matching_name(job))
        )

    def matching_name(self, job: Job) -> Iterator[JobRef]:
        for name in (job.name, job.source_id):
            for ref in self.by_name.get(name, ()):
                if (
                    ref.group in (None, job.group)
                    and ref.project in (None, job.project)
                    and ref.environment in (None, job.environment)
                ):
                    yield ref

    @property
    def keys(self) -> list[object]:
        return [*self.ids, *self.by_name, *self.tasks_by_job]


class _CompiledSelector:
    def __init__(self, selector: JobSelector, has_task_refs: bool) -> None:
        self.negated, self.needs_all = selector.negated, selector.job_tags_operator == "HAS_ALL"
        self.tags, self.projects = selector.tags, frozenset(selector.dbt_projects)
        self.refs = _CompiledRefs(selector.jobs, has_task_refs)

    def matches(self, job: Job, tags: frozenset[str], task: str) -> bool:
        if self.tags:
            found = self.tags <= tags if self.needs_all else not self.tags.isdisjoint(tags)
        else:
            found = job.project in self.projects or self.refs.matches(job, task)
        return found != self.negated


def _join(results: list[bool], joiner: str) -> bool:
    return bool(results) and (all(results) if joiner == "AND" else any(results))


def _selects_table(table: str, selectors: Sequence[TableSelector], joiner: str) -> bool:
    table = plain_name(table)
    return _join([matches_table(selector, table) != selector.negated for selector in selectors], joiner)
