"""The base of the kinds that run SQL which users write: who may write it, and which tables it may read."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple, Self
from uuid import UUID

from django.core.exceptions import PermissionDenied, ValidationError
from django.db.models import QuerySet
from pydantic import AfterValidator, Field, StringConstraints, model_validator

from access.gate import in_domain, may, scope_of, sees_all, visible
from access.ids import derived_id
from access.models import AnyUser, Domain
from access.scope import Scope
from access.sql_settings import sql_settings
from lineage.models import SqlInput, Table, Warehouse
from lineage.names import CASE_SENSITIVE, QUOTES_KEEP_CASE, TableName
from lineage.tables import existing_tables
from lineage.warehouses.sql_lexer import MAX_SQL_LENGTH, UnsafeSql, ascii_lower
from lineage.warehouses.system_tables import is_system_table
from lineage.warehouses.user_sql import CheckedSql, SqlContext, check_sql
from monitors.as_code.diagnostics import KeyPath
from monitors.as_code.lookup import NameLookup
from monitors.models import Monitor, ScheduledRule, TableResult
from monitors.scheduled.kind import ScheduledKind
from monitors.scheduled.spec import RuleDefinition, RuleTarget, Text, refuse
from monitors.spec import StrictModel

MAX_TIMEOUT = 900
SAMPLING_KEY = "sampling_sql"  # its query is run only for sample rows
# Of all the SQL of one monitor, after its variables are filled in.
MAX_TOTAL_LENGTH = 500_000
SqlText = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_SQL_LENGTH),
    # A browser sends other line ends than a file has. That must not count as new SQL.
    AfterValidator(lambda text: text.replace("\r\n", "\n")),
]


class DataSource(StrictModel):
    """The rows to check: a table, or the result of a query."""

    table: Text | None = Field(default=None, description="Written as database:schema.table.")
    sql: SqlText | None = None

    @model_validator(mode="after")
    def has_table_or_sql(self) -> Self:
        if bool(self.table) == bool(self.sql):
            refuse("Give either table or sql", "table")
        return self


class SqlPart(NamedTuple):
    """One text that a user wrote."""

    key: str  # the key of the spec that gets its errors
    text: str
    is_query: bool = False  # a whole SELECT, and not an expression


class SqlDefinition(RuleDefinition):
    timeout: Annotated[int, Field(ge=1, le=MAX_TIMEOUT)] | None = Field(
        default=None, description="In seconds. The warehouse's own timeout applies if it is shorter."
    )

    def sql_parts(self) -> list[SqlPart]:
        """Every text of the definition that becomes SQL."""
        raise NotImplementedError


class SqlKind(ScheduledKind):
    """Its definition is a `SqlDefinition`. Its step gets the user's SQL from `checked_parts`."""

    needs_connection = True

    def named_tables(
        self, user: AnyUser, spec: Any, monitor: Monitor, warehouse: Warehouse | None
    ) -> list[TableName]:
        """The tables that results belong to. This also checks the permission, the SQL and the domains."""
        assert warehouse
        named, parts = super().named_tables(user, spec, monitor, warehouse), spec.sql_parts()
        old, old_names = _stored_definition(monitor, warehouse)
        if is_new := not set(parts) <= set(old.sql_parts() if old else ()):
            require_sql_permission(user)
        # A user who edits by a grant may keep SQL on tables that they cannot see, but not learn more from it.
        is_kept = old and not is_new and self.measured_keys(old) == self.measured_keys(spec)
        if self.sql_length(spec) > MAX_TOTAL_LENGTH:
            message = f"All the SQL of a monitor may have at most {MAX_TOTAL_LENGTH:,} characters."
            raise ValidationError({parts[0].key: message})
        context, key = parts and sql_context(warehouse), spec.tables_key
        try:
            for name in named:
                if is_system_table(name, warehouse.type):
                    raise UnsafeSql(f"{name} is a system table. Only SQL can read one.")
            added = [name for name in named if name.key not in old_names]
            _require_inside(warehouse, added, monitor, user, is_typed=True)
            checked: dict[SqlPart, CheckedSql] = {}
            for key in dict.fromkeys(part.key for part in parts):
                own = {
                    part: check_sql(part.text, context, part.is_query) for part in parts if part.key == key
                }
                _require_inside(warehouse, _tables_read(own.values()), monitor, None if is_kept else user)
                checked |= own
        except UnsafeSql as error:
            raise ValidationError({key: str(error)}) from None
        queries = [sql for part, sql in checked.items() if part.is_query and part.key != SAMPLING_KEY]
        return named or list(dict.fromkeys(filter(None, (first_table(sql, warehouse) for sql in queries))))

    def sql_length(self, entry: Any) -> int:
        return sum(len(part.text) for part in entry.sql_parts())

    def measured_keys(self, definition: Any) -> dict[str, Any]:
        """The keys besides SQL that decide what a run finds out about the rows, such as its columns."""
        return definition.model_dump(exclude={*SqlDefinition.model_fields, *RuleTarget.model_fields})

    def changes_condition(self, old: Any, new: Any) -> bool:
        return super().changes_condition(old.model_copy(update={"timeout": new.timeout}), new)

    def entry_warnings(
        self, entries: Sequence[Any], monitors: Sequence[Monitor], lookup: NameLookup
    ) -> Iterator[list[tuple[KeyPath, str]]]:
        for entry, warnings in zip(entries, super().entry_warnings(entries, monitors, lookup), strict=True):
            if getattr(entry, key := "exception_primary_key_column", None):
                warnings.append(((key,), "Tocsin does not track single rows, so this has no effect."))
            if "{{query_result:" in entry.notes:
                warnings.append((("notes",), "Tocsin puts no rows into notes, so {{query_result:…}} stays."))
            yield warnings

    def measuring_parts(self, result: TableResult) -> list[SqlPart]:
        """The SQL that the result's value comes from."""
        return [part for part in result.rule.spec.sql_parts() if part.key != SAMPLING_KEY]

    def bad_rows_query(self, result: TableResult) -> str | None:
        """A SELECT for the rows that make the result breach. It runs no query, and may raise `UnsafeSql`."""
        return None


def first_table(query: CheckedSql, warehouse: Warehouse) -> TableName | None:
    """The table that a query's results and alerts belong to."""
    return query.tables[0]._replace(warehouse_id=warehouse.pk) if query.tables else None


def store_sql_inputs(result: TableResult) -> UUID | None:
    """The `SqlInput.group` for the result's failure or check. None if it reads only its own table."""
    rule, table, warehouse = result.rule, result.table, result.rule.warehouse
    if not (isinstance(rule.kind, SqlKind) and table and warehouse):
        return None
    try:
        parts = rule.kind.measuring_parts(result)
        names = _tables_read(check_sql(part.text, sql_context(warehouse), part.is_query) for part in parts)
    except UnsafeSql:  # The error can name any table or function in the SQL.
        table_ids = {SqlInput.UNKNOWN_TABLE}
    else:
        others = [name for name in names if not _is_spelled_as(table, name, warehouse.type)]
        known = _known_tables(warehouse, others) if others else {}
        table_ids = {known[name].pk if name in known else SqlInput.UNKNOWN_TABLE for name in others}
    if not table_ids:
        return None
    owner = {"monitor_id": rule.monitor_id, "domain_id": rule.monitor.domain_id}
    group = derived_id(*owner.values(), *sorted(table_ids))
    rows = [SqlInput(id=derived_id(group, pk), group=group, table_id=pk, **owner) for pk in table_ids]
    SqlInput.objects.bulk_create(rows, ignore_conflicts=True)
    return group


def require_sql_permission(user: AnyUser) -> None:
    if not may(user, "write_sql", Monitor):
        raise PermissionDenied("Your role does not let you write SQL for a monitor.")


def require_readable(user: AnyUser | None, result: TableResult) -> None:
    """Raises `UnsafeSql` unless all that the rule reads is in its domain, and in the user's."""
    rule = result.rule
    assert rule.warehouse
    _require_inside(rule.warehouse, _tables_read(checked_parts(rule).values()), rule.monitor, user)
    if result.table:
        _require_inside(rule.warehouse, [result.table.spelling], rule.monitor, user)


def checked_parts(rule: ScheduledRule) -> dict[str, CheckedSql]:
    """The rule's SQL by its text, checked against the domain as that is now. Raises `UnsafeSql`."""
    if not (parts := rule.spec.sql_parts()):
        return {}
    assert rule.warehouse
    context = sql_context(rule.warehouse)
    checked = {part.text: check_sql(part.text, context, part.is_query) for part in parts}
    _require_inside(rule.warehouse, _tables_read(checked.values()), rule.monitor)
    return checked


def sql_context(warehouse: Warehouse) -> SqlContext:
    return SqlContext(warehouse.type, *warehouse.defaults, frozenset(sql_settings().sql_functions))


def has_changed_since_told(result: TableResult, value: float) -> bool:
    """With `event_rollup_until_changed`, an open alert pages again when the value changes."""
    told = (result.last_told or {}).get("value", value)
    return result.rule.spec.event_rollup_until_changed and told != value


def name_after(words: str, *definition: object) -> str:
    """A name for a YAML entry that has none. The hash keeps it apart from an entry with the same words."""
    return f"{words} ({derived_id(*definition).hex[:6]})"


def _stored_definition(monitor: Monitor, warehouse: Warehouse) -> tuple[SqlDefinition | None, set[Any]]:
    """The definition that the monitor already runs on this warehouse, and the keys of its tables."""
    rules = ScheduledRule.objects.filter(monitor=monitor.pk, warehouse=warehouse)
    if monitor._state.adding or not (rule := rules.first()):
        return None, set()
    rule.monitor = monitor
    return rule.spec, set(rule.results.values_list("table__key", flat=True))


def _tables_read(parts: Iterable[CheckedSql]) -> list[TableName]:
    return list(dict.fromkeys(name for sql in parts for name in (*sql.tables, *sql.system_tables)))


def _require_inside(
    warehouse: Warehouse,
    names: Collection[TableName],
    monitor: Monitor,
    user: AnyUser | None = None,
    is_typed: bool = False,
) -> None:
    """`is_typed` names come from a `table` key. Tocsin reads the stored table that each one matches."""
    limits = []
    if names and user and not sees_all(user, Table):
        scope = scope_of(user) if may(user, "view", Table) else Scope()
        limits.append((scope, visible(user, Table), "your domains"))
    if names and monitor.domain:
        limits.append((*_limit_of(monitor.domain), f"the domain {monitor.domain}"))
    for scope, tables, words in limits:
        for name in _outside(warehouse, names, scope, tables, is_typed):
            raise UnsafeSql(f"{name} is outside {words}.")


def _limit_of(domain: Domain) -> tuple[Scope, QuerySet[Table]]:
    return Scope.of_domains([domain]), in_domain(domain, Table.objects.all())


def _outside(
    warehouse: Warehouse,
    names: Collection[TableName],
    scope: Scope,
    tables: QuerySet[Table],
    is_typed: bool = False,
) -> Iterator[TableName]:
    known = _known_tables(warehouse, names, is_typed)
    inside = set(tables.filter(pk__in=[table.pk for table in known.values()]).values_list("pk", flat=True))
    for name in names:
        is_inside = known[name].pk in inside if name in known else _would_be_inside(warehouse, name, scope)
        if not is_inside or is_system_table(name, warehouse.type):
            yield name


def _known_tables(
    warehouse: Warehouse, names: Collection[TableName], is_typed: bool = False
) -> dict[TableName, Table]:
    as_given = {name._replace(warehouse_id=warehouse.pk): name for name in names}
    return {
        as_given[name]: table
        for name, table in existing_tables(as_given).items()
        if is_typed or _is_spelled_as(table, name, warehouse.type)
    }


def _is_spelled_as(table: Table, name: TableName, dialect: str) -> bool:
    """Tocsin matches names loosely, but to a warehouse `"Orders"` can be another table than `orders`."""
    if dialect in CASE_SENSITIVE | QUOTES_KEEP_CASE:
        return table.spelling.parts == name.parts
    return list(map(ascii_lower, table.spelling.parts)) == list(map(ascii_lower, name.parts))


def _would_be_inside(warehouse: Warehouse, name: TableName, scope: Scope) -> bool:
    """`Table.in_scope`, for a table that Tocsin has not listed yet."""
    return (
        ascii_lower(name.database) in map(ascii_lower, scope.databases)
        or ascii_lower(f"{name.database}:{name.schema}") in map(ascii_lower, scope.schemas)
        or warehouse.domains.filter(pk__in=scope.domain_ids).exists()
    )
