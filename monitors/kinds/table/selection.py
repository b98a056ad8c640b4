"""Finds the tables that a table monitor selects, and describes the selection. Names match in any case."""

from collections.abc import Iterable, Iterator
from functools import reduce
from operator import or_
from typing import Any

from django.db.models import Count, F, Lookup, Q, QuerySet, Value
from django.db.models.functions import Lower
from django.db.models.lookups import Exact, In

from access.gate import in_domain
from access.models import Domain
from jobs.events import tag_text
from lineage.models import Table, TableTag, Warehouse
from lineage.names import TableName
from lineage.warehouses.catalogue import TableType
from monitors.kinds.table.spec import AssetSelection, TableFilter

TYPE_LABELS = {
    "TABLE": "Tables",
    "VIEW": "Views",
    "MATERIALIZED_VIEW": "Materialized views",
    "EXTERNAL": "External tables",
}
_PATTERNS = {"STARTS_WITH": "{}*", "ENDS_WITH": "*{}", "CONTAINS": "*{}*", "MATCH_PATTERN": "{}"}


def selected_tables(
    warehouse: Warehouse, selection: AssetSelection, domain: Domain | None
) -> QuerySet[Table]:
    """Dropped tables are included. Partitions are not, because their parent table covers them."""
    tables = Table.objects.filter(warehouse=warehouse, is_reported=True).exclude(type=TableType.PARTITION)
    if selection.databases:
        tables = tables.filter(_any(_places(warehouse, selection)))
    if selection.filters:
        tables = tables.filter(_any(_matches(warehouse, each) for each in selection.filters))
    if selection.exclusions:
        tables = tables.exclude(_any(_matches(warehouse, each) for each in selection.exclusions))
    return in_domain(domain, tables)


def selected_schemas(selection: AssetSelection) -> list[tuple[str, str]]:
    """The (database, schema) pairs that a look must read. An empty part means all."""
    return [
        (database.name, schema)
        for database in selection.databases
        for schema in [*database.schemas, *database.tables] or [""]
    ] or [("", "")]


def name_pattern(name_filter: TableFilter) -> str:
    return _PATTERNS[name_filter.table_name_operator].format(name_filter.table_name)


def tags_of(tag_filter: TableFilter) -> list[str]:
    return [tag_text(tag.name, tag.value) for tag in tag_filter.table_tags]


def describe_places(selection: AssetSelection) -> list[str]:
    """Such as `shop`, `shop:marts` and `shop:raw.orders`."""
    places = []
    for database in selection.databases:
        parts = [
            *database.schemas,
            *(f"{schema}.{n}" for schema, own in database.tables.items() for n in own),
        ]
        places += [f"{database.name}:{part}" for part in parts] or [database.name]
    return places


def describe_filter(each: TableFilter) -> str:
    """Such as `name like fct_*`."""
    if each.type == "TABLE_NAME":
        text = f"name like {name_pattern(each)}"
    elif each.type == "TABLE_TAG":
        text = f"tag {(' and ' if each.table_tags_operator == 'HAS_ALL' else ' or ').join(tags_of(each))}"
    else:
        text = each.full_table_id or TYPE_LABELS[each.table_type or "TABLE"].lower()
    return f"not ({text})" if each.negated else text


def _places(warehouse: Warehouse, selection: AssetSelection) -> Iterator[Q]:
    for database in selection.databases:
        for schema in database.schemas or ([] if database.tables else [""]):
            yield _is_in(warehouse, database.name, schema)
        for schema, names in database.tables.items():
            yield _is_in(warehouse, database.name, schema) & Q(_is_one_of("name", names))


def _is_in(warehouse: Warehouse, database: str, schema: str) -> Q:
    # MySQL has no level above its schemas, so there a database's name means a schema.
    place = warehouse.platform.complete(TableName(database, schema, ""), "", "")
    parts = {"database": place.database, "schema": place.schema}
    return Q(*(_equals(field, name) for field, name in parts.items() if name))


def _matches(warehouse: Warehouse, each: TableFilter) -> Q:
    if each.type == "TABLE_NAME":
        condition = Q(_Like(Lower("name"), Lower(Value(_like_pattern(each)))))
    elif each.type == "TABLE_TAG":
        condition = Q(pk__in=_tagged_tables(each))
    elif each.table_type:
        # A table whose type is unknown counts as a plain table.
        condition = Q(type__in=[each.table_type.lower(), *([""] if each.table_type == "TABLE" else [])])
    else:
        condition = Q(key=warehouse.complete(TableName.parse(each.full_table_id or "")).key)
    return ~condition if each.negated else condition


def _tagged_tables(tag_filter: TableFilter) -> QuerySet[Any]:
    """One subquery for all of the filter's tags, because each subquery reads every stored tag."""
    tags = tags_of(tag_filter)
    tables = TableTag.objects.filter(_is_one_of("name", tags)).values("table")
    if tag_filter.table_tags_operator == "HAS_ANY":
        return tables
    counts = {f"tag_{index}": Count("pk", filter=Q(_equals("name", tag))) for index, tag in enumerate(tags)}
    return tables.alias(**counts).filter(**{f"{name}__gt": 0 for name in counts})


def _like_pattern(each: TableFilter) -> str:
    text = (each.table_name or "").replace("!", "!!").replace("_", "!_")
    if each.table_name_operator == "MATCH_PATTERN":
        return text.replace("*", "%")
    return _PATTERNS[each.table_name_operator].replace("*", "%").format(text.replace("%", "!%"))


def _any(conditions: Iterable[Q]) -> Q:
    return reduce(or_, conditions)


def _equals(field: str, text: str) -> Exact:
    # The database lowers both sides, because Python and SQLite lower non-ASCII letters differently.
    return Exact(Lower(F(field)), Lower(Value(text)))


def _is_one_of(field: str, texts: Iterable[str]) -> In:
    return In(Lower(F(field)), [Lower(Value(text)) for text in texts])


class _Like(Lookup):
    """Django's own lookups escape every wildcard, and a regular expression could take very long."""

    def as_sql(self, compiler: Any, connection: Any) -> tuple[str, tuple[Any, ...]]:
        (text, text_values), (pattern, values) = compiler.compile(self.lhs), compiler.compile(self.rhs)
        return f"{text} LIKE {pattern} ESCAPE '!'", (*text_values, *values)
