"""A scope is what one user, or one domain, has access to.

This module also has the SQL filters for rows that belong to a job or table in a scope, such as runs.
There are two filters, and they select the same rows:

- `scope_subquery` tests one row after another. With many jobs in the scope most rows pass, so a page of
  the newest rows is soon full.
- `small_scope_subquery` starts from the jobs in the scope. With few jobs, the first filter would read
  most of a table to fill one page.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from django.core.exceptions import EmptyResultSet
from django.db import connection
from django.db.models import BooleanField, F, Func, Q, QuerySet

NOTHING = Q(pk__in=[])
MAX_SMALL_SCOPE = 300
MAX_SCOPES_KEPT = 200
CompiledSQL = tuple[str, tuple[Any, ...]]


@dataclass(frozen=True)
class Scope:
    user_id: UUID | None = None
    all_domains: bool = False
    domain_ids: frozenset[UUID] = frozenset()
    # The rules of those domains.
    tags: frozenset[str] = frozenset()
    databases: frozenset[str] = frozenset()
    schemas: frozenset[str] = frozenset()
    # What the user's roles allow, such as "jobs.view_job".
    permissions: frozenset[str] = frozenset()
    # For each permission, the ids of the objects on which the user has it through a grant.
    grants: dict[str, list[str]] = field(default_factory=dict)
    # This scope's filters and subqueries. They follow from the fields above, and from `is_small`.
    compiled: dict[Any, Any] = field(default_factory=dict, init=False, compare=False)
    # What `compile_if_small` found, for each query.
    is_small: dict[CompiledSQL, bool] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def of_domains(cls, domains: Iterable[Any], **rest: Any) -> "Scope":
        domains = list(domains)
        return cls(
            domain_ids=frozenset(domain.pk for domain in domains),
            tags=frozenset(tag.casefold() for domain in domains for tag in domain.tags),
            databases=frozenset(name for domain in domains for name in domain.databases),
            schemas=frozenset(name for domain in domains for name in domain.schemas),
            **rest,
        )

    def granted(self, permission: str) -> list[str]:
        return self.grants.get(permission, [])


_last_scopes: dict[UUID | None, Scope] = {}


def reuse_scope(scope: Scope) -> Scope:
    """The user's previous scope if it is equal to this one, because its filters are already compiled."""
    last = _last_scopes.get(scope.user_id)
    if last and last == scope and all(_is_small(ids) == was for ids, was in last.is_small.copy().items()):
        return last
    if len(_last_scopes) >= MAX_SCOPES_KEPT:
        _last_scopes.clear()
    _last_scopes[scope.user_id] = scope
    return scope


def scope_subquery(model: Any, scope: Scope, path: str) -> Q:
    """Selects the rows whose foreign key `path` points to a row of `model` that is in the scope."""
    # The SQL is compiled once for each scope. Nesting the queryset took half of the time of a page.
    if model not in scope.compiled:
        ids = model._base_manager.filter(model.in_scope(scope, "view")).order_by().values("id")
        scope.compiled[model] = _compile(ids)
    return Q(_ExistsIn(path, scope.compiled[model])) if scope.compiled[model] else NOTHING


def small_scope_subquery(ids: CompiledSQL, path: str) -> Q:
    """Selects the rows whose field `path` is one of the ids. Get `ids` from `compile_if_small`."""
    return Q(_IndexedIn(path, ids))


def compile_if_small(scope: Scope, ids: QuerySet) -> CompiledSQL | None:
    """The SQL of a query, or None if it returns more than `MAX_SMALL_SCOPE` rows.

    We keep the SQL instead of the ids, so that a cached scope also covers jobs that are added later.
    """
    if not (compiled := _compile(ids)):
        return None
    scope.is_small[compiled] = _is_small(compiled)
    return compiled if scope.is_small[compiled] else None


def _is_small(ids: CompiledSQL) -> bool:
    with connection.cursor() as cursor:
        cursor.execute(f"{ids[0]} LIMIT 1 OFFSET {MAX_SMALL_SCOPE}", ids[1])
        return not cursor.fetchone()


def _compile(ids: QuerySet) -> CompiledSQL | None:
    try:
        return ids.query.sql_with_params()
    except EmptyResultSet:
        return None


class _ExistsIn(Func):
    """Tests whether a column is among the ids that a compiled query returns."""

    output_field = BooleanField()
    test = "EXISTS(SELECT 1 FROM ({ids}) in_scope WHERE in_scope.id = {column})"

    def __init__(self, path: str, ids: CompiledSQL) -> None:
        super().__init__(F(path))
        self.ids = ids

    def as_sqlite(self, compiler: Any, *_: Any, **__: Any) -> tuple[str, Any]:
        # Inside an OR, SQLite uses an index for `> ''`, but not for IS NOT NULL.
        return self._render(compiler, self.test, not_null="> ''")

    def as_postgresql(self, compiler: Any, *_: Any, **__: Any) -> tuple[str, Any]:
        return self._render(compiler, self.test, not_null="IS NOT NULL")

    def _render(self, compiler: Any, test: str, not_null: str = "") -> tuple[str, Any]:
        source: Any = self.get_source_expressions()[0]
        column = compiler.compile(source)[0]
        sql = test.format(column=column, ids=self.ids[0])
        # A failure has either a job or a table. Checking for null first skips one of its two subqueries.
        return f"({column} {not_null} AND {sql})" if not_null and source.target.null else sql, self.ids[1]


class _IndexedIn(_ExistsIn):
    """The same test, written so that the database looks up each id in the column's index."""

    def as_sqlite(self, compiler: Any, *_: Any, **__: Any) -> tuple[str, Any]:
        return self._render(compiler, "{column} IN ({ids})")

    def as_postgresql(self, compiler: Any, *_: Any, **__: Any) -> tuple[str, Any]:
        # Unlike IN, this can use an index inside an OR.
        return self._render(compiler, "{column} = ANY(ARRAY({ids}))")
