"""The keys of a metric monitor in YAML and the API. They are Monte Carlo's."""

import re
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StringConstraints,
    WithJsonSchema,
    model_validator,
)

from common.baselines.values import Sensitivity
from common.time import TimeZone
from common.validation import Lower, Upper
from jobs.schedules import Schedule
from monitors.kinds.metric import columns
from monitors.kinds.metric.buckets import Buckets, Unit
from monitors.kinds.metric.metrics import METRICS, SYNONYMS, UNSUPPORTED, Metric
from monitors.scheduled.spec import RuleTarget, refuse
from monitors.scheduled.threshold import Threshold
from monitors.scheduled.timetable import Timetable
from monitors.scheduled.user_sql import DataSource, SqlDefinition, SqlPart, SqlText
from monitors.spec import Name, StrictModel, Unsupported

MAX_CONDITIONS = 200
MAX_FIELDS = 300
MAX_SEGMENT_FIELDS = 5
MAX_LAG_HOURS = 30 * 24
CUSTOM = "CUSTOM"  # in place of a metric's name


def _metric_name(name: Any) -> Any:
    if not isinstance(name, str):
        return name
    name = SYNONYMS.get(name.upper(), name.upper())
    if name in UNSUPPORTED:
        raise Unsupported(f"Tocsin does not have the metric {name}. Use {UNSUPPORTED[name]}")
    if name not in METRICS:
        similar = get_close_matches(name[:100], METRICS, 1)
        raise ValueError(
            f"There is no metric {name[:100]}" + (f". Did you mean {similar[0]}?" if similar else "")
        )
    return name


def _refused(advice: str) -> AfterValidator:
    """For a key of Monte Carlo's that Tocsin takes only when it is false or left out."""

    def check(value: Any) -> None:
        if value and str(value).lower() != "false":  # A YAML file's values arrive as text.
            raise Unsupported(f"Tocsin does not support this key. {advice}")

    return AfterValidator(check)


ColumnName = Annotated[str, StringConstraints(min_length=1, max_length=500, pattern=r"^[^\x00]*$")]
if TYPE_CHECKING:
    MetricName = str
else:
    MetricName = Annotated[
        Literal[*METRICS], BeforeValidator(_metric_name, json_schema_input_type=Literal[*METRICS, *SYNONYMS])
    ]
Off = Annotated[Any, WithJsonSchema({"enum": [False, None]})]
Sampling = Annotated[Off, _refused("To read fewer rows, use where_condition or aggregate_time_field")]
PartitionClause = Annotated[
    Off, _refused("Use the partition column in aggregate_time_field or where_condition")
]
ManySegments = Annotated[Off, _refused("Remove it. A monitor can have 1,000 segments without it")]
DriftKey = Annotated[Off, _refused("It belongs to the metrics PSI, KS_TEST and JS_DIVERGENCE")]


class FieldPattern(StrictModel):
    """Picks columns by name. A column that is added later joins, if the metric applies to its type."""

    operator: Annotated[Literal["CONTAINING", "ENDING_WITH", "MATCHING", "STARTING_WITH"], Upper]
    value: ColumnName = Field(description="With MATCHING, the whole name, in which * stands for any text.")
    case_sensitive: bool = False
    field_type: (
        Annotated[Literal["BOOLEAN", "DATE", "NUMERIC", "TEXT", "TIME", "TIME_OF_DAY"], Upper] | None
    ) = None

    @model_validator(mode="after")
    def is_no_regular_expression(self) -> Self:
        if self.operator == "MATCHING" and re.search(r"\.[*+]|[\\|\[]|^\^|\$$", self.value):
            refuse("This is not a regular expression. Write * for any text, as in amount_*", "value")
        return self

    def matches(self, name: str) -> bool:
        name, value = (name, self.value) if self.case_sensitive else (name.lower(), self.value.lower())
        if self.operator == "MATCHING":
            return fnmatchcase(name, value)
        found = {
            "CONTAINING": name.__contains__,
            "ENDING_WITH": name.endswith,
            "STARTING_WITH": name.startswith,
        }
        return found[self.operator](value)

    def describe(self) -> str:
        columns = f"{self.field_type.lower().replace('_', ' ')} columns" if self.field_type else "columns"
        if (self.operator, self.value) == ("MATCHING", "*"):
            return f"all {columns}"
        return f"{columns} {self.operator.lower().replace('_', ' ')} “{self.value}”"


class CustomMetric(StrictModel):
    display_name: Name
    sql_expression: SqlText = Field(description="An aggregate, such as SUM(amount) / COUNT(*).")
    uuid: Name | None = Field(default=None, description="Monte Carlo's id. Tocsin only keeps it.")


class MetricCondition(Threshold):
    """Describes a breach. For example, NULL_RATE, GT and 0.02 mean that over 2% of the rows are null."""

    metric: MetricName | None = None
    custom_metric: CustomMetric | None = None
    fields: list[ColumnName] = Field(default=[], max_length=MAX_FIELDS)
    field_pattern: FieldPattern | None = None
    type: Annotated[Literal["threshold", "noop"], Lower] = "threshold"
    id: Name | None = Field(default=None, description="Monte Carlo's id. Tocsin only keeps it.")
    baseline_trailing_days: DriftKey = None
    baseline_start: DriftKey = None
    baseline_end: DriftKey = None
    num_bins: DriftKey = None

    @model_validator(mode="after")
    def check_keys(self) -> Self:
        if bool(self.metric) == bool(self.custom_metric):
            refuse("Give either metric or custom_metric", "metric")
        self._check_operator()
        chosen = [key for key in ("fields", "field_pattern") if getattr(self, key)]
        if not self.measured.types and chosen:
            refuse(f"{self.metric or 'A custom metric'} takes no {chosen[0]}", chosen[0])
        if self.measured.types and len(chosen) != 1:
            refuse("Give either fields or field_pattern", "fields")
        wanted = self.field_pattern and self.field_pattern.field_type
        if wanted and wanted not in self.measured.types:
            refuse(f"{self.metric} does not apply to {wanted} columns", "field_pattern", "field_type")
        return self

    @cached_property
    def measured(self) -> Metric:
        if self.custom_metric:
            return Metric(self.custom_metric.display_name, "number", "custom", frozenset(), "custom")
        return METRICS[str(self.metric)]

    def picks(self, column: columns.Field) -> bool:
        """Whether it is a condition on this column. A metric of whole rows is on the column with no name."""
        if not (pattern := self.field_pattern):
            return column.name.lower() in map(str.lower, self.fields or [""])
        is_right_type = column.type in ({pattern.field_type} if pattern.field_type else self.measured.types)
        return is_right_type and pattern.matches(column.name)

    def _check_operator(self) -> None:
        if self.type == "noop" and self.operator not in (None, "NOOP"):
            refuse("A condition of the type noop never alerts, so it takes no operator", "operator")
        limits = {
            key: getattr(self, key) for key in ("threshold_value", "lower_threshold", "upper_threshold")
        }
        if self.operator is None and all(limit is None for limit in limits.values()):
            self.operator = "NOOP" if self.type == "noop" else "AUTO"
        self.check_limits()
        if self.measured.is_learned_only and not (self.is_auto or self.operator == "NOOP"):
            refuse(
                f"{self.metric} takes only AUTO. For a fixed limit, use ROW_COUNT or a volume rule",
                "operator",
            )
        for key, limit in limits.items():
            if limit is not None and self.measured.scale == "rate" and not 0 <= limit <= 1:
                refuse("A rate runs from 0 to 1. For example, write 0.02 for 2%", key)


class MetricDefinition(SqlDefinition):
    data_source: DataSource
    where_condition: SqlText | None = Field(default=None, description="Only the rows that meet it count.")
    aggregate_time_field: ColumnName | None = None
    aggregate_time_sql: SqlText | None = None
    aggregate_by: Annotated[Unit, Lower] = "day"
    aggregate_timezone: TimeZone = "UTC"
    collection_lag: int = Field(default=0, ge=0, le=MAX_LAG_HOURS, description="Hours to wait for late rows.")
    disable_look_back_bootstrap: bool = Field(
        default=False, description="The first run reads no past buckets."
    )
    segment_fields: list[ColumnName] = Field(default=[], max_length=MAX_SEGMENT_FIELDS)
    segment_sql: list[SqlText] = Field(default=[], max_length=MAX_SEGMENT_FIELDS)
    sensitivity: Annotated[Sensitivity, Lower] = "medium"
    alert_conditions: list[MetricCondition] = Field(min_length=1, max_length=MAX_CONDITIONS)
    skip_reset: bool = Field(default=False, description="Keep the learned history when the rows read change.")
    fail_on_reset: bool = Field(
        default=False, description="Refuse an edit that would discard learned history."
    )
    sampling_config: Sampling = None
    use_partition_clause: PartitionClause = None
    high_segment_count: ManySegments = None

    @model_validator(mode="after")
    def check_keys(self) -> Self:
        if self.aggregate_time_field and self.aggregate_time_sql:
            refuse("Give either aggregate_time_field or aggregate_time_sql", "aggregate_time_sql")
        for key in ("aggregate_by", "collection_lag"):
            if not self.buckets and getattr(self, key) != type(self).model_fields[key].default:
                refuse("This needs aggregate_time_field or aggregate_time_sql", key)
        if len(set(self.segment_names)) < len(self.segment_names):
            refuse("A segment is given twice", "segment_fields")
        for index, condition in enumerate(self.alert_conditions):
            if condition.metric == "RELATIVE_ROW_COUNT" and not self.segment_names:
                refuse(
                    "RELATIVE_ROW_COUNT needs segment_fields or segment_sql",
                    "alert_conditions",
                    index,
                    "metric",
                )
            if (custom := condition.custom_metric) and self.custom_sql[
                custom.display_name
            ] != custom.sql_expression:
                refuse("Another custom metric has this name", "alert_conditions", index, "custom_metric")
        return self

    @cached_property
    def buckets(self) -> Buckets | None:
        """None if each run reads the whole table."""
        has_time = self.aggregate_time_field or self.aggregate_time_sql
        return Buckets(self.aggregate_by, self.aggregate_timezone, self.collection_lag) if has_time else None

    @property
    def learns(self) -> bool:
        return any(condition.is_auto for condition in self.alert_conditions)

    @property
    def segment_names(self) -> list[str]:
        return self.segment_fields + self.segment_sql

    @cached_property
    def custom_sql(self) -> dict[str, str]:
        """The expression of each custom metric, by its name."""
        customs = filter(None, (condition.custom_metric for condition in self.alert_conditions))
        return {custom.display_name: custom.sql_expression for custom in customs}

    @property
    def default_interval_minutes(self) -> int:
        """Twice a day for a whole table, since each run reads all of it."""
        return 12 * 60

    @property
    def runs_after_each_bucket(self) -> bool:
        schedule = self.schedule
        is_given = schedule.type == "manual" or schedule.interval_minutes or schedule.interval_crontab
        return bool(self.buckets) and not is_given

    @cached_property
    def timetable(self) -> Timetable:
        given = self.schedule.timetable(self.default_interval_minutes)
        if not (self.buckets and self.runs_after_each_bucket):
            return given
        return Timetable((Schedule(self.buckets.cron, timezone=self.buckets.zone),), given.start)

    def sql_parts(self) -> list[SqlPart]:
        parts = [
            ("where_condition", self.where_condition),
            ("aggregate_time_sql", self.aggregate_time_sql),
            *(("segment_sql", text) for text in self.segment_sql),
            *(("alert_conditions", text) for text in self.custom_sql.values()),
        ]
        source = [SqlPart("data_source", self.data_source.sql, is_query=True)] if self.data_source.sql else []
        return source + [SqlPart(key, text) for key, text in parts if text]


class MetricSpec(MetricDefinition, RuleTarget):
    """A metric monitor."""

    tables_key: ClassVar[str] = "data_source"

    @property
    def table_names(self) -> list[str]:
        return [self.data_source.table] if self.data_source.table else []
