"""Finds the owners of jobs and tables that no audience answers for. Their failures cannot be routed."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import Count, Exists, OuterRef, Q, QuerySet

from access.gate import may, scope_of, visible
from access.models import AnyUser, Domain
from access.scope import Scope
from audiences.models import Audience
from common.chunks import in_chunks
from jobs.models import Job, JobTag
from jobs.owners import (
    OWNER_PREFIXES,
    declared_owners,
    distinct_owners,
    owner_key,
    split_owners,
    tagged_owners,
    without_default,
)
from lineage.models import Node, Table, TableTag
from monitors.config import current_monitor_config
from monitors.models import Monitor


@dataclass
class UnansweredOwner:
    name: str
    other_names: list[str]  # an audience may list any of its names
    jobs: int = 0
    tables: int = 0
    is_outside_domain: bool = False  # an audience lists it, but may not hear of these jobs and tables


class _Source(NamedTuple):
    """One place in which owners are written."""

    rows: QuerySet
    columns: tuple[str, ...]
    read: Callable[..., list[list[str]]]  # takes the columns, and returns each owner as a list of its names
    counts: str  # "jobs" or "tables"
    in_scope: Callable[[Scope], Q]


def unanswered_owners(user: AnyUser) -> list[UnansweredOwner]:
    """Among what the user can see. The owners with the most jobs and tables come first."""
    found: dict[str, UnansweredOwner] = {}
    for source in _sources(user):
        for names, count, is_outside_domain in _find_unanswered(source):
            owner = found.setdefault(owner_key(names[0]), UnansweredOwner(names[0], []))
            owner.other_names = distinct_owners([owner.name, *owner.other_names, *names])[1:]
            owner.is_outside_domain |= is_outside_domain
            setattr(owner, source.counts, getattr(owner, source.counts) + count)
    return sorted(found.values(), key=lambda owner: (-owner.jobs - owner.tables, owner.name.casefold()))


def monitors_not_routing(user: AnyUser) -> QuerySet[Monitor]:
    """Enabled monitors that skip the owners' audiences. Empty if there are no such audiences."""
    monitors = visible(user, Monitor).filter(status=Monitor.Status.ENABLED, route_to_owners=False)
    has_owners = visible(user, Audience).exclude(owners=[]).exists()
    return monitors.order_by("name", "pk") if has_owners else monitors.none()


def _find_unanswered(source: _Source) -> Iterator[tuple[list[str], int, bool]]:
    answering = current_monitor_config().owners
    # The owners that only domains' audiences answer for, by those domains and by the columns' values.
    bounded: dict[frozenset[UUID | None], dict[Any, list[list[str]]]] = defaultdict(lambda: defaultdict(list))
    for values, count in _count(source.rows, source.columns):
        for names in source.read(*values):
            keys = set(map(owner_key, names))
            domain_ids = frozenset(audience.domain_id for key in keys for audience in answering.get(key, ()))
            if not domain_ids and without_default(names):
                yield names, count, False
            elif domain_ids and None not in domain_ids:
                bounded[domain_ids][values].append(names)
    for domain_ids, owners in bounded.items():
        scope = Scope.of_domains(Domain.objects.filter(pk__in=filter(None, domain_ids)))
        for chunk in in_chunks({values[0] for values in owners}):
            outside = source.rows.filter(**{f"{source.columns[0]}__in": chunk}).exclude(
                source.in_scope(scope)
            )
            for values, count in _count(outside, source.columns):
                yield from ((names, count, True) for names in owners.get(values, ()))


def _count(rows: QuerySet, columns: tuple[str, ...]) -> list[tuple[tuple[str, ...], int]]:
    counted = rows.order_by().values_list(*columns).annotate(count=Count("*"))
    return sorted((tuple(values), count) for *values, count in counted)


def _sources(user: AnyUser) -> list[_Source]:
    jobs, tables = visible(user, Job).filter(is_active=True), visible(user, Table)
    job_tags = visible(user, JobTag).filter(_names_owner("tag__startswith"))
    if scope_of(user).all_domains:  # Few jobs are inactive, so this saves looking up each tag's job.
        job_tags = job_tags.exclude(job__in=Job.objects.filter(is_active=False))
    else:
        job_tags = job_tags.filter(job__in=jobs)
    # dbt's tags are among its nodes' `owner_names`.
    table_tags = TableTag.objects.filter(_names_owner("name__istartswith"), origin=TableTag.Origin.PUSHED)
    nodes = Node.objects.exclude(table=None).exclude(owners="", owner_names="")
    if not (scope_of(user).all_domains and may(user, "view", Table)):
        # With IN, SQLite would test every table, though most have no owner.
        sees_table = Exists(tables.filter(pk=OuterRef("table")))
        table_tags, nodes = table_tags.filter(sees_table), nodes.filter(sees_table)
    named_jobs = jobs.exclude(owner="", owner_names="")
    return [
        _Source(
            named_jobs, ("owner", "owner_names"), _of_job, "jobs", lambda scope: Job.in_scope(scope, "view")
        ),
        _Source(job_tags, ("tag",), _of_tag, "jobs", Job.in_scope_via),
        _Source(nodes, ("owner_names", "owners"), _of_node, "tables", Table.in_scope_via),
        _Source(table_tags, ("name",), _of_tag, "tables", Table.in_scope_via),
    ]


def _names_owner(lookup: str) -> Q:
    return reduce(or_, (Q((lookup, prefix)) for prefix in OWNER_PREFIXES))


def _of_job(owner: str, other_names: str) -> list[list[str]]:
    """With other names it is one owner. Without them, it may list the owners of the job's tasks."""
    if other_names:
        return [names] if (names := declared_owners(owner, other_names)) else []
    return [[name] for name in split_owners(owner)]


def _of_node(other_names: str, owners: str) -> list[list[str]]:
    return [names] if (names := distinct_owners(f"{other_names}\n{owners}".splitlines())) else []


def _of_tag(tag: str) -> list[list[str]]:
    return [[name] for name in tagged_owners([tag])]
