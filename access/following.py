"""The test for rows that are seen by whoever sees their job or table."""

from typing import Any

from django.core.exceptions import EmptyResultSet
from django.db.models import BooleanField, F, Func, Q

from access.models.base import NOTHING, Guarded
from access.scope import Scope


class _Among(Func):
    """Correlated, so that a page of the newest rows stops early, without listing every job first."""

    output_field = BooleanField()

    def __init__(self, path: str, ids: tuple[str, tuple[Any, ...]]) -> None:
        super().__init__(F(path))
        self.ids = ids

    def as_sql(self, compiler: Any, *_: Any, **__: Any) -> tuple[str, Any]:
        column, own = compiler.compile(self.get_source_expressions()[0])
        return f"EXISTS(SELECT 1 FROM ({self.ids[0]}) reached WHERE reached.id = {column})", [
            *self.ids[1],
            *own,
        ]


def follows(model: type[Guarded], scope: Scope, path: str) -> Q:
    """The rows whose `path` leads to a row of `model` that the scope reaches."""
    # Compiled once a request. Nesting the queryset itself was half the time of a limited user's page.
    if model not in scope.compiled:
        reached = model._base_manager.filter(model.reach(scope, "view")).order_by().values("id")
        try:
            scope.compiled[model] = reached.query.sql_with_params()
        except EmptyResultSet:
            scope.compiled[model] = None
    return Q(_Among(path, scope.compiled[model])) if scope.compiled[model] else NOTHING
