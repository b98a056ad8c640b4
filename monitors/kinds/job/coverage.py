"""Which jobs are covered by monitors, as SQL filters for lists and counts.

The filters must agree with `CompiledMonitor.covers`, and a property test checks that they do. Tags,
projects and picked ids become SQL. The few jobs that a monitor names in any other way are loaded and
tested in Python.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, reduce
from operator import and_, or_
from typing import Any, NamedTuple
from uuid import UUID

from django.core.exceptions import EmptyResultSet
from django.db import connection
from django.db.models import BooleanField, Count, ExpressionWrapper, Q, QuerySet
from django.db.models.expressions import RawSQL

from access.config_cache import cached_config
from access.gate import may, permitted, scope_of
from access.models import AnyUser
from access.scope import NOTHING
from common.chunks import in_chunks
from common.db.id_filters import with_ids
from common.db.precompiled import precompiled
from jobs.models import Job, JobTag
from monitors.config import AlertPolicy, build_monitor_config, current_monitor_config
from monitors.kinds.job.matching import MATCHED_FIELDS, CompiledMonitor, DomainJobs, Matcher, tags_of
from monitors.kinds.job.spec import JobSelector
from monitors.models import Monitor

MonitorsByIntegration = Mapping[UUID, Sequence[CompiledMonitor]]
EVERYTHING = ~NOTHING
# SQLite refuses an expression that is 1,000 levels deep, and each OR in a chain adds a level.
MAX_TERMS_IN_A_CHAIN = 50
MAX_CACHED_PLANS = 32
# The first jobs usually show that the broad monitors cover something. Later queries leave those out.
JOBS_IN_EACH_ROUND = (200, 5000, None)


def covered(monitor_ids: Collection[str] | None = None) -> Q:
    """The jobs that an enabled monitor covers. With ids, only those monitors count."""
    return _filter_for(_cached_planner()(None if monitor_ids is None else frozenset(monitor_ids)))


def covered_for_user(user: AnyUser) -> Q:
    """The jobs covered by an enabled monitor that the user may see."""
    sees_all = scope_of(user).all_domains and may(user, "view", Monitor)
    return covered(None if sees_all else visible_monitor_ids(user, Monitor.objects.all()))


def covered_by(monitor: Monitor) -> Q:
    """The jobs that one job monitor covers when it is enabled. The monitor may be unsaved."""
    if not monitor.integration_id:
        return NOTHING
    return covered_by_compiled({monitor.integration_id: [compile_monitor(monitor)]})


def covered_by_compiled(monitors: MonitorsByIntegration) -> Q:
    return _filter_for(_make_plan(monitors))


def compile_monitor(monitor: Monitor) -> CompiledMonitor:
    """As if it were enabled."""
    (matcher,) = build_monitor_config([monitor], []).matchers.values()
    matcher.monitors[0].is_active = True
    return matcher.monitors[0]


def covering_monitors(user: AnyUser, jobs: Iterable[Job]) -> dict[UUID, list[AlertPolicy]]:
    """For each job, its enabled monitors that the user may see, highest priority first."""
    config = current_monitor_config()
    by_job = {job.pk: config.covering(job) for job in jobs}
    ids = {policy.id for policies in by_job.values() for policy in policies}
    allowed = visible_monitor_ids(user, Monitor.objects.filter(pk__in=ids))
    return {pk: [policy for policy in policies if policy.id in allowed] for pk, policies in by_job.items()}


def visible_monitor_ids(user: AnyUser, monitors: QuerySet[Monitor]) -> set[str]:
    return {str(pk) for pk in permitted(user, "view", monitors).values_list("pk", flat=True)}


def monitors_covering_no_job(
    matchers: Mapping[UUID, Matcher], monitor_ids: Collection[str], jobs: QuerySet[Job]
) -> set[str]:
    """Those of the monitors that cover no active job. It avoids loading every job."""
    remaining, active = set(monitor_ids), jobs.filter(is_active=True, integration__in=matchers)

    def drop_monitors_covering(rows: Iterable[Any]) -> None:
        for job in rows:
            for monitor in matchers[job.integration_id].candidates(job, tags_of(job)):
                if monitor.monitor_id in remaining and monitor.covers(job):
                    remaining.remove(monitor.monitor_id)

    def remaining_monitors() -> MonitorsByIntegration:
        return {
            integration_id: [monitor for monitor in matcher.monitors if monitor.monitor_id in remaining]
            for integration_id, matcher in matchers.items()
        }

    tags = {tag for own in remaining_monitors().values() for monitor in own for tag in monitor.filter_tags}
    examples = Job.objects.filter(with_ids(_one_job_for_each_tag(active, tags)))
    drop_monitors_covering(examples.values_list(*MATCHED_FIELDS, named=True))
    for limit in JOBS_IN_EACH_ROUND:
        covered_jobs = active.filter(covered_by_compiled(remaining_monitors()))
        drop_monitors_covering(rows := covered_jobs.values_list(*MATCHED_FIELDS, named=True)[:limit])
        if len(rows) != limit:
            break
    return remaining


def _one_job_for_each_tag(jobs: QuerySet[Job], tags: Collection[str]) -> set[UUID]:
    """One index lookup for each tag. It is SQL because the ORM cannot select from a list of values."""
    first = jobs.filter(tag_rows__tag=RawSQL("wanted.column1", [])).values("pk")[:1]
    ids = set()
    with suppress(EmptyResultSet), connection.cursor() as cursor:
        sql, parameters = first.query.sql_with_params()
        for chunk in in_chunks(tags):
            wanted = ", ".join(["(%s)"] * len(chunk))
            cursor.execute(f"SELECT ({sql}) FROM (VALUES {wanted}) wanted", [*parameters, *chunk])
            ids |= {UUID(str(pk)) for (pk,) in cursor.fetchall() if pk}
    return ids


class _CoveragePlan(NamedTuple):
    """What follows from the monitors alone. It does not depend on the jobs, so it can be cached."""

    matchers: dict[UUID, Matcher]
    named_jobs: Q  # the jobs to test in Python
    other_jobs_covered: Q  # correct for all the other jobs


class _Term(NamedTuple):
    """A `JobSelector` without its job references."""

    tags: frozenset[str]
    projects: frozenset[str] = frozenset()
    needs_all: bool = False
    negated: bool = False


class _JoinedTerms(NamedTuple):
    terms: frozenset[_Term]
    needs_all: bool = False


@cached_config
def _cached_planner() -> Callable[[frozenset[str] | None], _CoveragePlan]:
    matchers = current_monitor_config().matchers.items()

    @lru_cache(MAX_CACHED_PLANS)
    def plan_for(monitor_ids: frozenset[str] | None) -> _CoveragePlan:
        def counts(monitor: CompiledMonitor) -> bool:
            return monitor.is_active and (monitor_ids is None or monitor.monitor_id in monitor_ids)

        plan = _make_plan({pk: list(filter(counts, matcher.monitors)) for pk, matcher in matchers})
        return plan._replace(other_jobs_covered=precompiled(Job, plan.other_jobs_covered))

    return plan_for


def _make_plan(by_integration: MonitorsByIntegration) -> _CoveragePlan:
    groups = [(pk, monitors) for pk, monitors in by_integration.items() if monitors]
    return _CoveragePlan(
        {pk: Matcher(monitors) for pk, monitors in groups},
        _any_of(Q(integration=pk) & named for pk, monitors in groups if (named := _named_jobs(monitors))),
        _any_of(Q(integration=pk) & _covered_unless_named(pk, monitors) for pk, monitors in groups),
    )


def _filter_for(plan: _CoveragePlan) -> Q:
    named = Job.objects.filter(plan.named_jobs).values_list(*MATCHED_FIELDS, named=True)
    is_covered = {job.pk: bool(plan.matchers[job.integration_id].covering(job)) for job in named}
    uncovered = [pk for pk in is_covered if not is_covered[pk]]
    return plan.other_jobs_covered & ~with_ids(uncovered) | with_ids(is_covered.keys() - uncovered)


def _named_jobs(monitors: Sequence[CompiledMonitor]) -> Q | None:
    refs = []
    for selection in (monitor.selection for monitor in monitors):
        refs += [ref for ref in selection.jobs if not ref.id]
        refs += [ref for selector in [*selection.filters, *selection.exclusions] for ref in selector.jobs]
    if not refs:
        return None
    names = {ref.name for ref in refs if not ref.id}
    groups = {ref.group for ref in refs if ref.group}
    ids = {pk for ref in refs for pk in ref.job_ids}
    return with_ids(ids) | Q(name__in=names | groups) | Q(source_id__in=names)


def _covered_unless_named(integration_id: UUID, monitors: Sequence[CompiledMonitor]) -> Q:
    """Merges monitors that have the same domain and exclusions, so that a thousand make a short query."""
    alike = defaultdict(list)
    for monitor in monitors:
        has_whole_integration = monitor.domain is None or integration_id in monitor.domain.integration_ids
        exclusions = _join_terms(monitor.selection.exclusions, monitor.selection.exclusions_joiner)
        alike[None if has_whole_integration else monitor.domain, exclusions].append(monitor)
    return _any_of(
        _in_domain(domain) & _selected_by(group) & ~_matching_terms(exclusions)
        for (domain, exclusions), group in alike.items()
    )


def _selected_by(monitors: Sequence[CompiledMonitor]) -> Q:
    selections = [monitor.selection for monitor in monitors]
    if any(selection.all_jobs for selection in selections):
        return EVERYTHING
    filters = {_join_terms(selection.filters, selection.filters_joiner) for selection in selections}
    alternatives = frozenset(term for joined in filters if not joined.needs_all for term in joined.terms)
    picked = with_ids({ref.id for selection in selections for ref in selection.jobs if ref.id})
    conjunctions = (_matching_terms(joined) for joined in filters if joined.needs_all)
    return _any_of([picked, _matching_terms(_JoinedTerms(alternatives)), *conjunctions])


def _join_terms(selectors: Sequence[JobSelector], joiner: str) -> _JoinedTerms:
    needs_all = joiner == "AND" and len(selectors) > 1
    terms = (
        _Term(
            selector.tags,
            frozenset(selector.dbt_projects),
            selector.job_tags_operator == "HAS_ALL",
            selector.negated,
        )
        for selector in selectors
        if needs_all or selector.negated or not selector.jobs
    )
    return _JoinedTerms(frozenset(terms), needs_all)


def _matching_terms(joined: _JoinedTerms) -> Q:
    if joined.needs_all:
        return reduce(and_, map(_matching_term, joined.terms))
    simple = {term for term in joined.terms if not (term.negated or (term.needs_all and len(term.tags) > 1))}
    merged = _Term(
        frozenset(tag for term in simple for tag in term.tags),
        frozenset(project for term in simple for project in term.projects),
    )
    return _any_of(map(_matching_term, [merged, *(joined.terms - simple)]))


def _matching_term(term: _Term) -> Q:
    if term.needs_all and term.tags:
        rows = JobTag.objects.filter(tag__in=term.tags)
        counts = rows.values("job").annotate(count=Count("tag", distinct=True))
        matching = Q(pk__in=counts.filter(count=len(term.tags)).values("job"))
    else:
        matching = _tagged(term.tags) | Q(project__in=term.projects)
    return ~matching if term.negated else matching


def _in_domain(domain: DomainJobs | None) -> Q:
    return EVERYTHING if domain is None else with_ids(domain.job_ids) | _tagged(domain.tags)


def _tagged(tags: Collection[str]) -> Q:
    return Q(pk__in=JobTag.objects.filter(tag__in=tags).values("job")) if tags else NOTHING


def _any_of(filters: Iterable[Q]) -> Q:
    chain = list(filters)
    if len(chain) <= MAX_TERMS_IN_A_CHAIN:
        return reduce(or_, chain, NOTHING)
    chunks = in_chunks(chain, MAX_TERMS_IN_A_CHAIN)
    return _any_of(Q(ExpressionWrapper(_any_of(chunk), BooleanField())) for chunk in chunks)
