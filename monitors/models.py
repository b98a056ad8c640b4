"""Monitors with their audiences and namespaces, and the rules and results of scheduled monitors."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from copy import copy
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast
from uuid import UUID

from django.core.exceptions import ValidationError
from django.db import models
from django.db.models import Exists, OuterRef, Q
from django.utils import timezone

from access.encryption import EncryptedJSONField
from access.ids import derived_id
from access.models import DomainOwned, Guarded, User
from access.models.domain import validate_names
from access.scope import Scope, scope_subquery
from audiences.models import Audience
from common.formatting import format_utc
from common.validation import parse_json_field
from jobs.conditions import Condition
from jobs.models import Integration, Job
from lineage.models import Table, Warehouse
from lineage.names import TableName
from monitors import spec
from monitors.kinds import DEFAULT_KIND, get_kind, kind_choices
from monitors.kinds.job.spec import Selection

if TYPE_CHECKING:
    from lineage.graph.traversal import Visibility
    from monitors.kinds.base import MonitorKind
    from monitors.scheduled.kind import ScheduledKind


class LiveMonitors(models.Manager["Monitor"]):
    def get_queryset(self) -> models.QuerySet["Monitor"]:
        return super().get_queryset().exclude(status=Monitor.Status.DELETED)


class Monitor(DomainOwned):
    """A monitor of any kind. Deleting one only changes its status, because its alerts still name it."""

    class Status(models.TextChoices):
        ENABLED = "enabled"
        DISABLED = "disabled"
        DRAFT = "draft"
        DELETED = "deleted"

    type = models.CharField(max_length=30, choices=kind_choices, default=DEFAULT_KIND)
    name = models.CharField(max_length=spec.MAX_NAME_LENGTH)
    description = models.CharField(max_length=spec.MAX_NAME_LENGTH, blank=True)
    status = models.CharField(max_length=10, choices=Status.choices, default=Status.ENABLED.value)
    priority = models.CharField(max_length=2, choices=spec.Priority.choices, blank=True)
    data_quality_dimension = models.CharField(max_length=20, choices=spec.Dimension.choices, blank=True)
    notes = models.TextField(blank=True, max_length=spec.MAX_NOTES_LENGTH)
    tags = models.JSONField(default=list, blank=True)
    grouping = models.JSONField(default=dict, blank=True)
    audiences = models.ManyToManyField(Audience, through="MonitorAudience", related_name="monitors")
    route_to_owners = models.BooleanField(
        default=False,
        help_text="Sends each failure to the audiences that answer for its owner. "
        "The monitor's own audiences get the other failures, and escalations.",
    )
    failure_audiences = models.ManyToManyField(
        Audience,
        blank=True,
        related_name="+",
        help_text="They get a system notice when the monitor cannot work. If empty, its audiences get it.",
    )

    # Only job monitors use these four fields.
    integration = models.ForeignKey(
        Integration, null=True, blank=True, on_delete=models.PROTECT, related_name="monitors"
    )
    selection = models.JSONField(default=dict, blank=True)
    conditions = models.JSONField(default=list, blank=True, validators=[validate_names])
    # For each name in the selection, the ids of the jobs that have had it. See `kinds/job/named_jobs.py`.
    named_jobs = models.JSONField(default=dict, blank=True, editable=False)

    # A cache for large installations, which `monitors.warnings.review_monitors` fills.
    stored_warnings = models.JSONField(default=list, blank=True, editable=False)
    namespace = models.CharField(
        max_length=200, blank=True, db_index=True, help_text="Set when the monitor is defined in code."
    )
    defined_in = models.CharField(max_length=1000, blank=True, editable=False)
    version = models.PositiveIntegerField(default=0, editable=False)
    created_by = models.ForeignKey(
        User, null=True, blank=True, editable=False, on_delete=models.SET_NULL, related_name="+"
    )
    created_at = models.DateTimeField(auto_now_add=True)
    updated_at = models.DateTimeField(auto_now=True)

    objects = LiveMonitors()
    with_deleted = models.Manager["Monitor"]()

    roles = {
        "view": "viewer",
        **dict.fromkeys(["add", "change", "delete"], "responder"),
        **dict.fromkeys(["publish", "write_sql"], "editor"),
    }
    is_config = True
    grant_actions = ("view", "change", "publish", "delete")
    was_unreadable = False  # set by `drop_unreadable`

    class Meta:
        permissions = [
            ("publish_monitor", "Can publish a monitor, and edit a published one"),
            ("write_sql_monitor", "Can write the SQL of a monitor, which runs on a warehouse"),
            ("sample_rows_monitor", "Can fetch sample rows of a breach"),
        ]
        constraints = [
            models.UniqueConstraint(
                fields=["namespace", "name"],
                condition=~Q(namespace="") & ~Q(status="deleted"),
                name="one_name_in_a_namespace",
            )
        ]

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return f"/monitors/{self.pk}/"

    def clean(self) -> None:
        self.__dict__.pop("parsed_selection", None)
        self.grouping = parse_json_field(spec.Grouping, self.grouping or {}, "grouping").stored()
        if (mode := self.grouping.get("mode", "")) not in self.kind.grouping_modes:
            raise ValidationError({"grouping": f"A {self.kind.noun} cannot use the mode {mode}."})
        self.kind.clean(self)

    @property
    def kind(self) -> "MonitorKind":
        return get_kind(self.type)

    @property
    def connection(self) -> models.Model | None:
        return self.kind.connection(self)

    @property
    def rule_with_named_tables(self) -> "ScheduledRule | None":
        """Its rule, if that lists its tables and has a result for each. Others have too many to prefetch."""
        rule = getattr(self, "rule", None)
        return rule if rule and "tables" in rule.kind.spec.model_fields else None

    @cached_property
    def parsed_selection(self) -> Selection:
        return Selection.model_validate(self.selection).with_job_ids(self.named_jobs)

    def drop_unreadable(self) -> Self:
        """Empties each damaged JSON field in memory, so that the monitor can still be shown and edited."""
        if not (
            isinstance(self.conditions, list) and all(name in Condition.values for name in self.conditions)
        ):
            self.conditions, self.was_unreadable = [], True
        try:
            spec.Grouping.model_validate(self.grouping)
        except ValueError:
            self.grouping, self.was_unreadable = {}, True
        try:
            if "selection" not in self.get_deferred_fields():
                _ = self.parsed_selection
        except ValueError:
            self.selection, self.was_unreadable = {}, True
        return self

    @classmethod
    def ended(cls) -> Q:
        return Q(status=cls.Status.DELETED)

    @staticmethod
    def in_scope_via(scope: Scope) -> Q:
        """A filter for rows with a `monitor` field, which are visible when their monitor is."""
        return scope_subquery(Monitor, scope, "monitor") | Q(
            monitor__in=scope.granted("monitors.view_monitor")
        )


class MonitorAudience(Guarded):
    monitor = models.ForeignKey(Monitor, on_delete=models.CASCADE, related_name="audience_links")
    audience = models.ForeignKey(Audience, on_delete=models.PROTECT, related_name="+")
    triage_priorities = models.JSONField(default=list, blank=True, help_text="Empty means every priority.")
    escalate_after_minutes = models.PositiveIntegerField(
        null=True, blank=True, help_text="Notified only if nobody has acknowledged the alert in this time."
    )

    is_config = True

    class Meta:
        ordering = ["id"]

    def clean(self) -> None:
        priorities = self.triage_priorities
        if not isinstance(priorities, list) or any(
            priority not in spec.Triage.values for priority in priorities
        ):
            raise ValidationError({"triage_priorities": f"Choose from {', '.join(spec.Triage.values)}."})

    @classmethod
    def in_scope(cls, scope: Scope, action: str) -> Q:
        return Q(monitor__domain__in=scope.domain_ids, audience__domain__in=scope.domain_ids)


class Namespace(DomainOwned):
    """What one set of YAML files owns. Its domain is the one that all its monitors and audiences share."""

    name = models.CharField(max_length=200, unique=True)
    audiences = models.ManyToManyField(Audience, blank=True, related_name="namespaces")
    sla_jobs = models.ManyToManyField(Job, blank=True, editable=False, related_name="+")
    updated_at = models.DateTimeField(auto_now=True)

    roles = {"view": "viewer", **dict.fromkeys(["add", "change", "delete"], "responder")}

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name


class ResultState(models.TextChoices):
    """The most urgent comes first. A rule shows the most urgent state among its tables."""

    BREACHED = "breached"
    COULD_NOT_MEASURE = "could_not_measure", "Could not measure"
    NO_DATA = "no_data", "No data"
    TRAINING = "training", "Learning"
    PENDING = "pending", "Not run yet"
    PASSING = "passing"


_BY_URGENCY = ResultState.values


def most_urgent(states: Iterable[str]) -> str:
    return min(states, key=_BY_URGENCY.index, default=ResultState.PENDING.value)


class VolumeRule(Guarded):
    """What a scheduled monitor of any kind compares, and when. Import it as `ScheduledRule`."""

    monitor = models.OneToOneField(Monitor, on_delete=models.CASCADE, related_name="rule")
    # If the rule names no warehouse, this is null until one reports the rule's tables.
    warehouse = models.ForeignKey(
        Warehouse, null=True, blank=True, on_delete=models.PROTECT, related_name="scheduled_rules"
    )
    definition = models.JSONField()
    # For a kind that `replays_history`: [epoch seconds, the definition until then], oldest first.
    earlier_definitions = models.JSONField(default=list, blank=True, editable=False)
    history_days = models.PositiveIntegerField(default=0, help_text="How far back a run reads.")
    state = models.CharField(max_length=20, choices=ResultState.choices, default=ResultState.PENDING.value)
    last_run_at = models.DateTimeField(null=True, blank=True)
    scheduled_at = models.DateTimeField(null=True, blank=True)
    # The next measurement. It is earlier than the next run if that run needs an earlier value.
    due_at = models.DateTimeField(null=True, blank=True, db_index=True)
    requested_at = models.DateTimeField(null=True, blank=True, db_index=True, help_text="By Run now.")
    told_of_trouble = models.BooleanField(
        default=False, help_text="Its notice that it could not measure is still open."
    )
    told_of_outage = models.BooleanField(
        default=False, help_text="Its audiences have the open notice that its warehouse cannot be reached."
    )
    error = models.TextField(blank=True, help_text="Why its last run could measure nothing.")
    # Each edit and each store adds one. A run that finds another number than it read stores nothing.
    revision = models.PositiveBigIntegerField(default=0, editable=False)
    memory = models.JSONField(null=True, blank=True, editable=False)  # Only the kind reads it.

    def __str__(self) -> str:
        return str(self.monitor)

    @cached_property
    def kind(self) -> "ScheduledKind":
        return cast("ScheduledKind", self.monitor.kind)

    @cached_property
    def spec(self) -> Any:
        """`definition`, parsed by the kind's own class."""
        return self.kind.definition.model_validate(self.definition)

    def earlier_specs(self) -> list[tuple[float, Any]]:
        return [(until, self.kind.definition.model_validate(old)) for until, old in self.earlier_definitions]

    def as_of(self, time: datetime) -> Self:
        """The rule with the condition that it had at this time. Do not save it."""
        for index, (until, definition) in enumerate(self.earlier_definitions):
            if time.timestamp() < until:
                rule = copy(self)
                vars(rule).pop("spec", None)
                rule.definition, rule.earlier_definitions = definition, self.earlier_definitions[:index]
                return rule
        return self

    @cached_property
    def names(self) -> list[TableName]:
        if self.kind.selects_tables:
            return []
        if "results" in getattr(self, "_prefetched_objects_cache", ()):
            tables = {result.table for result in self.results.all() if result.table}
        else:  # A metric monitor can have 10,000 results, all of one table.
            tables = set(Table.objects.filter(pk__in=self.results.values("table")))
        return sorted({table.spelling for table in tables}, key=str)

    @property
    def expectation(self) -> str:
        return self.kind.expectation(self.spec)

    @property
    def is_enabled(self) -> bool:
        return self.monitor.status == Monitor.Status.ENABLED

    @property
    def is_connected(self) -> bool:
        """Whether Tocsin measures the tables itself. Otherwise their measurements are pushed."""
        return bool(self.warehouse and self.warehouse.is_connected)

    @property
    def next_run_at(self) -> datetime | None:
        return self.scheduled_at if self.is_enabled else None

    @property
    def is_about_to_run(self) -> bool:
        """A run was requested, or the first run since it was saved is due. Its page waits for the result."""
        is_due = self.is_enabled and self.scheduled_at is not None and self.scheduled_at <= timezone.now()
        has_run = self.last_run_at is not None and self.last_run_at >= self.monitor.updated_at
        return bool(self.requested_at) or (is_due and not has_run)

    @classmethod
    def in_scope(cls, scope: Scope, action: str) -> Q:
        return Monitor.in_scope_via(scope)


class VolumeResult(Guarded):
    """One subject of one table of a rule, and what the latest run found. Import it as `TableResult`."""

    rule = models.ForeignKey(VolumeRule, on_delete=models.CASCADE, related_name="results", db_index=False)
    # Null if the rule's SQL reads no table.
    table = models.ForeignKey(
        Table, null=True, blank=True, on_delete=models.CASCADE, related_name="rule_results"
    )
    subject = models.TextField(blank=True, help_text="What is judged, if the rule judges several things.")
    label = models.TextField(blank=True, help_text="The subject in words.")
    state = models.CharField(max_length=20, choices=ResultState.choices, default=ResultState.PENDING.value)
    reported_state = models.CharField(
        max_length=20, blank=True, help_text="The last state that checks and notices were made for."
    )
    since = models.DateTimeField(null=True, blank=True, help_text="When it came into this state.")
    detail = models.TextField(blank=True)
    value = models.FloatField(null=True, blank=True)
    trains_until = models.DateTimeField(null=True, blank=True, help_text="The first run that can judge.")
    breaches = models.PositiveIntegerField(
        default=0, help_text="Breached runs since it last passed, or since the rule's condition changed."
    )
    judged_at = models.DateTimeField(null=True, blank=True, help_text="The run that gave this result.")
    alerted_at = models.DateTimeField(null=True, blank=True, help_text="The last run that made a failure.")
    due_at = models.DateTimeField(
        null=True, blank=True, help_text="When to judge it again, even if its table has not changed."
    )
    # Only the kind reads these three. They describe the current breach, the last judged measurement, and
    # what the latest failure said. The last one changes only when the rule alerts or passes.
    memory = models.JSONField(null=True, blank=True, editable=False)
    last_judged = models.JSONField(null=True, blank=True, editable=False)
    last_told = models.JSONField(null=True, blank=True, editable=False)

    class Meta:
        indexes = [
            # The ids are hashes, so reading all of a rule's results through the next index is much slower.
            models.Index(fields=["rule"], name="results_in_stored_order"),
            models.Index(fields=["rule", "id"], name="results_of_rule"),
            models.Index(fields=["rule", "state", "id"], name="results_by_state"),
        ]

    @staticmethod
    def id_for(rule: VolumeRule, table: Table | None, subject: str = "") -> UUID:
        return derived_id(rule.pk, table and table.pk, *([subject] if subject else []))

    @classmethod
    def new(cls, rule: VolumeRule, table: Table | None, subject: str = "") -> Self:
        return cls(id=cls.id_for(rule, table, subject), rule=rule, table=table, subject=subject)

    @classmethod
    def of_tables(cls, table_ids: Collection[UUID]) -> Q:
        """With a plain filter SQLite would use the index on the rule, which can have 300,000 results."""
        return Q(pk__in=cls.objects.filter(table__in=table_ids).values("pk"))

    @property
    def measured(self) -> Table:
        """`table`, for the kinds whose results always have one."""
        return cast(Table, self.table)

    @property
    def name(self) -> str:
        """The table's full name, or the monitor's name if there is no table."""
        return self.table.full_name if self.table else self.rule.monitor.name

    @property
    def sentence(self) -> str:
        """The detail as a whole sentence: "shop:public.orders has 9 rows; expected at least 10"."""
        return self.detail if self.value is None else f"{self.name} {self.detail}"

    @classmethod
    def in_scope(cls, scope: Scope, action: str) -> Q:
        rules = ScheduledRule.objects.filter(ScheduledRule.in_scope(scope, action))
        return Q(rule__in=rules) & (Q(table=None) | Table.in_scope_via(scope))


class ResultValue(models.Model):
    """A past value of a result. Users see it only through its result, on charts."""

    class Feedback(models.TextChoices):
        """What a person said of a breach, by the way in which they closed its alert."""

        EXPECTED = "expected"
        FAULT = "fault"

    id = models.UUIDField(primary_key=True)  # a hash of the result's id and `at`
    result = models.ForeignKey(VolumeResult, on_delete=models.CASCADE, related_name="values", db_index=False)
    at = models.DateTimeField(help_text="When it was measured, or the start of its time bucket.")
    value = models.FloatField(null=True, blank=True)
    lower = models.FloatField(null=True, blank=True)
    upper = models.FloatField(null=True, blank=True)
    is_breach = models.BooleanField(default=False)
    # Not a foreign key, because failures belong to an app above this one, and are deleted sooner.
    failure_id = models.UUIDField(null=True, blank=True)
    feedback = models.CharField(max_length=10, choices=Feedback.choices, blank=True)

    class Meta:
        default_permissions = ()
        indexes = [
            models.Index(fields=["result", "at"], name="value_of_result"),
            models.Index(fields=["failure_id"], condition=Q(failure_id__isnull=False), name="value_failure"),
        ]

    def __str__(self) -> str:
        return f"Value of {format_utc(self.at)}"


class StoredSample(models.Model):
    """Some of the rows behind a breach. It is stored only if an admin has turned that on."""

    # No database constraint, because a new result is stored after its sample.
    result = models.OneToOneField(
        VolumeResult, primary_key=True, on_delete=models.CASCADE, related_name="+", db_constraint=False
    )
    content = EncryptedJSONField()
    fetched_at = models.DateTimeField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"Sample of {format_utc(self.fetched_at)}"


# Volume was the first scheduled kind. The classes keep their names, because the names of database tables,
# permissions and admin pages come from them. All other code uses these names.
ScheduledRule = VolumeRule
TableResult = VolumeResult


class MonitorName(NamedTuple):
    id: UUID
    name: str


def monitors_by_node(visibility: "Visibility", nodes: Any) -> dict[int, list[MonitorName]]:
    """The visible, enabled monitors of the tables at these lineage nodes, given as ids or as a subquery."""
    # With a join, SQLite would start from a domain's monitors, and read all of their results.
    monitor = visibility(Monitor).filter(pk=OuterRef("rule__monitor"), status=Monitor.Status.ENABLED)
    results = TableResult.objects.filter(Exists(monitor), table__node__in=nodes)
    found = defaultdict(list)
    for node, pk, name in results.values_list(
        "table__node", "rule__monitor", "rule__monitor__name"
    ).distinct():
        found[node].append(MonitorName(pk, name))
    return found


def monitors_of(nodes: Iterable[int], by_node: Mapping[int, list[MonitorName]]) -> list[MonitorName]:
    """The monitors of any of the nodes, each once."""
    return list({monitor: None for node in nodes if node in by_node for monitor in by_node[node]})
