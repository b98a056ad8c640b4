"""Compiles a filter to SQL once, for use in many queries.

Django resolves and compiles every subquery of a filter again each time the filter is used. For a permission
filter, that takes longer than running it.
"""

import re
from typing import Any

from django.core.exceptions import EmptyResultSet, FullResultSet
from django.db import connection
from django.db.models import BooleanField, F, Func, Model, Q
from django.db.models.sql import Query

# Both match only what Django wrote. Values are not in the SQL's text, but in its parameters.
_OUTER_COLUMN = re.compile(r'(outer\d+\."\w+")')
_SUBQUERY_ALIAS = re.compile(r"\b[A-Z]{1,2}\d+\b")


def precompiled(model: type[Model], condition: Q) -> Q:
    """Selects the same rows of the model. The condition's joins must follow foreign keys forwards."""
    query = Query(model)
    query.add_q(condition)
    query.change_aliases({alias: f"outer{number}" for number, alias in enumerate(query.alias_map)})
    try:
        sql, parameters = query.get_compiler(connection=connection).compile(query.where)
    except EmptyResultSet:
        return Q(pk__in=[])
    except FullResultSet:
        return ~Q(pk__in=[])
    # A query that uses this filter has aliases such as U0 too, and the filter's own would hide them.
    pieces = _OUTER_COLUMN.split(_SUBQUERY_ALIAS.sub(r"inner_\g<0>", sql))
    return Q(_CompiledFilter(pieces, tuple(parameters), _field_paths(query)))


def _field_paths(query: Query) -> dict[str, str]:
    """For each column that the query's SQL can name, the path that leads to it from the query's model."""
    paths: dict[str, str] = {}
    prefixes: dict[str, str] = {}
    for alias, source in query.alias_map.items():
        key: Any = getattr(source, "join_field", None)
        model: Any = key.related_model if key else query.model
        prefixes[alias] = f"{prefixes[str(source.parent_alias)]}{key.name}__" if key else ""
        for field in model._meta.concrete_fields:
            paths[f'{alias}."{field.column}"'] = prefixes[alias] + field.name
    return paths


class _CompiledFilter(Func):
    """Every second piece of the SQL is a column, which each query spells with its own aliases."""

    output_field = BooleanField()

    def __init__(self, pieces: list[str], parameters: tuple[Any, ...], paths: dict[str, str]) -> None:
        self.pieces, self.parameters, self.columns = pieces, parameters, sorted(set(pieces[1::2]))
        super().__init__(*(F(paths[column]) for column in self.columns))

    def as_sql(self, compiler: Any, *_: Any, **__: Any) -> tuple[str, Any]:
        spellings = (compiler.compile(column)[0] for column in self.get_source_expressions())
        spelled = dict(zip(self.columns, spellings, strict=True))
        return f"({''.join(spelled.get(piece, piece) for piece in self.pieces)})", self.parameters
