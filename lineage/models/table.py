from collections.abc import Collection
from typing import Any
from uuid import UUID

from django.db import models
from django.db.models import Exists, F, OuterRef, Q, Value
from django.db.models.functions import Concat, Lower
from django.db.models.lookups import In

from access.models import Domain, Guarded
from access.scope import Scope, scope_subquery
from common.formatting import format_utc
from jobs.models import Job, Run
from lineage.models.warehouse import Warehouse
from lineage.names import MAX_PART_LENGTH, TableName
from lineage.warehouses.catalogue import Column


class Table(Guarded):
    """Create these through `lineage.tables`. A table that only jobs have named has no warehouse."""

    warehouse = models.ForeignKey(
        Warehouse, null=True, blank=True, on_delete=models.CASCADE, related_name="tables"
    )
    database = models.CharField(max_length=MAX_PART_LENGTH, blank=True)
    schema = models.CharField(max_length=MAX_PART_LENGTH, blank=True)
    name = models.CharField(max_length=MAX_PART_LENGTH)
    key = models.UUIDField(db_index=True, editable=False)
    is_reported = models.BooleanField(default=False, help_text="Its warehouse has listed it.")
    is_ambiguous = models.BooleanField(default=False, help_text="Several warehouses hold this name.")
    domains = models.ManyToManyField(Domain, blank=True, related_name="picked_tables")
    # A `TableType`, or empty if it is unknown.
    type = models.CharField(max_length=20, blank=True, db_default="", default="")
    # The last time at which Tocsin knew whether the table's data had changed.
    looked_at = models.DateTimeField(null=True, blank=True)
    changed_at = models.DateTimeField(null=True, blank=True)
    dropped_at = models.DateTimeField(null=True, blank=True)
    # When anything new was last stored about it, whatever time that news was about.
    stored_at = models.DateTimeField(null=True, blank=True)
    # False if Tocsin sees only the writes that change the table's size.
    sees_writes = models.BooleanField(db_default=False, default=False)
    # Why the last look could not tell the table's writes or size, as a sentence.
    problem = models.TextField(blank=True, db_default="", default="")

    grant_actions = ("view",)

    class Meta:
        indexes = [models.Index(fields=["name", "id"])]

    def __str__(self) -> str:
        return self.full_name

    def save(self, *args: Any, **kwargs: Any) -> None:
        self.key = self.spelling.key
        super().save(*args, **kwargs)

    def get_absolute_url(self) -> str:
        return f"/tables/{self.pk}/"

    @property
    def spelling(self) -> TableName:
        return TableName(self.database, self.schema, self.name, self.warehouse_id)

    @property
    def full_name(self) -> str:
        return str(self.spelling)

    @property
    def columns(self) -> list[Column] | None:
        """In the table's order. None if they are unknown. For many tables, use `select_related("state")`."""
        state = getattr(self, "state", None)
        return None if state is None or state.columns is None else [Column(*pair) for pair in state.columns]

    @classmethod
    def in_scope(cls, scope: Scope, action: str) -> Q:
        from lineage.models.graph import Edge

        # A table without a warehouse is visible to whoever sees a job that reads or writes it.
        is_named = has_edge(Edge.objects.filter(Job.in_scope_via(scope)), "table")
        return cls.directly_in_scope(scope) | Q(warehouse=None) & is_named

    @classmethod
    def directly_in_scope(cls, scope: Scope) -> Q:
        """Selects the tables that a domain's rules or a grant cover."""
        whole = Warehouse.domains.through.objects.filter(domain__in=scope.domain_ids).values("warehouse")
        picked = cls.domains.through.objects.filter(domain__in=scope.domain_ids).values("table")
        condition = Q(warehouse__in=whole) | Q(pk__in=picked) | Q(pk__in=scope.granted("lineage.view_table"))
        schemas = {name if ":" in name else f"{name}:" for name in scope.schemas}
        condition |= _is_one_of(F("database"), scope.databases)
        return condition | _is_one_of(Concat("database", Value(":"), "schema"), schemas)

    @classmethod
    def in_scope_via(cls, scope: Scope, path: str = "table") -> Q:
        """For rows that are visible whenever their table is."""
        return scope_subquery(cls, scope, path)


class Measurement(Guarded):
    """A table's size at one time, and whether it had been written. Null means unknown, not zero.

    A look stores one only if something has changed. `lineage.looks.history` reads them back.
    """

    class Change(models.TextChoices):
        WRITE = "write"
        UNKNOWN = "unknown"  # it may have been written, but the evidence was lost

    # An integer is smaller than the usual UUID. There are millions of these rows, and nothing links to one.
    id = models.BigAutoField(primary_key=True)  # type: ignore[assignment]
    table = models.ForeignKey(Table, on_delete=models.CASCADE, related_name="measurements", db_index=False)
    at = models.DateTimeField()
    rows = models.BigIntegerField(null=True, blank=True)
    estimated_rows = models.BigIntegerField(null=True, blank=True)
    bytes = models.BigIntegerField(null=True, blank=True)
    # The previous look, until which the table had stayed as it was in its previous measurement.
    since = models.DateTimeField(null=True, blank=True)
    change = models.CharField(max_length=10, choices=Change.choices, blank=True, db_default="", default="")
    # The time of the write, where the warehouse gives it. Otherwise it lies between `since` and `at`.
    written_at = models.DateTimeField(null=True, blank=True)
    # True if it was worked out later, from a history of loads or from a time column.
    is_derived = models.BooleanField(db_default=False, default=False)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["table", "at"], name="one_size_at_a_time")]

    def __str__(self) -> str:
        return f"Measurement of {format_utc(self.at)}"

    @classmethod
    def in_scope(cls, scope: Scope, action: str) -> Q:
        return Table.in_scope_via(scope)


# The monitors app adds the name of each scheduled kind, such as "volume", when it starts.
CHECK_SOURCES = {
    "dbt": "dbt test",
    "openlineage": "OpenLineage assertion",
    "api": "Posted",
    "asset": "Asset check",
}


def source_choices() -> list[tuple[str, str]]:
    """A migration names this function, so it must stay in this module."""
    return list(CHECK_SOURCES.items())


class CheckOutcome(models.TextChoices):
    PASSED = "passed"
    WARNED = "warned"
    FAILED = "failed"
    ERRORED = "errored", "Could not run"


class SqlInput(models.Model):
    """One of the tables behind a value that a monitor's SQL computed from several tables.

    A failure or check names a `group` of these rows. A group never changes, so an edit of the monitor does
    not change who sees its old values. The ids are not foreign keys, so deleting a table reveals nothing.
    """

    UNKNOWN_TABLE = UUID(int=0)  # a system table, or one that Tocsin has not listed. It is in no domain.

    id = models.UUIDField(primary_key=True)  # a hash of `group` and `table_id`
    group = models.UUIDField(db_index=True)
    table_id = models.UUIDField()
    monitor_id = models.UUIDField()
    domain_id = models.UUIDField(null=True, blank=True)  # the monitor's

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"Input of the monitor {self.monitor_id}"

    @classmethod
    def allows(cls, scope: Scope, path: str = "sql_inputs") -> Q:
        """Selects the rows that have no group, or whose monitor or all of whose tables are in the scope."""
        inputs = cls.objects.filter(group=OuterRef(path))
        sees_monitor = Q(domain_id__in=scope.domain_ids) | Q(
            monitor_id__in=scope.granted("monitors.view_monitor")
        )
        # These tables have a warehouse. `Table.in_scope` would nest too deeply for SQLite's parser.
        seen = Table.objects.filter(Table.directly_in_scope(scope), pk=OuterRef("table_id"))
        hidden = inputs.filter(~Exists(seen))
        sees_tables = Q(Exists(inputs), ~Exists(hidden))
        return Q((path, None)) | Q(Exists(inputs.filter(sees_monitor))) | sees_tables


class Check(Guarded):
    """One result of one data quality check. Its id is a hash, so a repeated result is stored once."""

    job = models.ForeignKey(Job, null=True, blank=True, on_delete=models.CASCADE, related_name="checks")
    # A scheduled monitor's result has this in place of a job.
    measured_table = models.ForeignKey(
        Table, null=True, blank=True, on_delete=models.CASCADE, related_name="checks", db_index=False
    )
    # No database constraint, so that old runs can be deleted without touching their checks.
    run = models.ForeignKey(
        Run,
        null=True,
        blank=True,
        on_delete=models.DO_NOTHING,
        related_name="+",
        db_constraint=False,
        db_index=False,
    )
    source = models.CharField(max_length=20, choices=source_choices)
    name = models.CharField(max_length=500)
    outcome = models.CharField(max_length=20, choices=CheckOutcome.choices)
    dimension = models.CharField(max_length=100, blank=True, help_text="Such as count, nulls or duplicates.")
    table = models.TextField(blank=True)
    column = models.CharField(max_length=500, blank=True)
    observed = models.FloatField(null=True, blank=True)
    expected = models.CharField(max_length=500, blank=True)
    detail = models.TextField(blank=True)
    url = models.TextField(blank=True)
    checked_at = models.DateTimeField(db_index=True)
    sql_inputs = models.UUIDField(null=True, blank=True, editable=False)  # a `SqlInput.group`

    class Meta:
        indexes = [
            models.Index(
                fields=["measured_table"], condition=Q(measured_table__isnull=False), name="check_table"
            ),
            models.Index(fields=["sql_inputs"], condition=Q(sql_inputs__isnull=False), name="check_inputs"),
        ]

    def __str__(self) -> str:
        return self.name

    @classmethod
    def in_scope(cls, scope: Scope, action: str) -> Q:
        return Job.in_scope_via(scope) | Table.in_scope_via(scope, "measured_table") & SqlInput.allows(scope)


def has_edge(edges: models.QuerySet, node_field: str = "pk") -> Q:
    """A filter for the nodes at either end of one of these edges. To filter tables, pass "table"."""
    is_source = Exists(edges.filter(**{f"source__{node_field}": OuterRef("pk")}))
    return is_source | Exists(edges.filter(**{f"target__{node_field}": OuterRef("pk")}))


def _is_one_of(stored: F | Concat, names: Collection[str]) -> Q:
    """Ignores case. Non-ASCII names also match exactly, as the database may lower them unlike Python."""
    lowered, beyond_ascii = {name.lower() for name in names}, {name for name in names if not name.isascii()}
    return Q(In(Lower(stored), lowered)) | Q(In(stored, beyond_ascii))
