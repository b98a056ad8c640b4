"""The keys that every scheduled kind has in YAML and the API: its tables, schedule and reminders.

A kind extends `RuleDefinition` with its condition. Its spec is that class together with `TableNames`, or
with `RuleTarget` if the definition itself says which tables it reads.
"""

from datetime import datetime, timedelta
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, NoReturn, Self
from zoneinfo import ZoneInfo

import pydantic
from django.core.exceptions import ValidationError
from pydantic import AliasChoices, Field, StringConstraints, model_validator

from common.time import TimeZone
from common.validation import Lower
from jobs.schedules import Schedule
from monitors.scheduled.timetable import Timetable
from monitors.spec import StrictModel

MAX_TABLES = 500
MAX_TEXT_LENGTH = 1600
MAX_MINUTES = 366 * 24 * 60
REMINDER_KEYS = ("notify_every_run", "event_rollup_count", "event_rollup_until_changed")
Minutes = Annotated[int, Field(ge=1, le=MAX_MINUTES)]
Text = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_TEXT_LENGTH, pattern=r"^[^\x00]*$"),
]


def refuse(message: str, *path: str | int) -> NoReturn:
    """Raises an error on one key, from a model validator. A `ValueError` would name the whole model."""
    error: Any = {"type": "value_error", "loc": path, "input": None, "ctx": {"error": message}}
    raise pydantic.ValidationError.from_exception_data("rule", [error])


class RuleSchedule(StrictModel):
    type: Annotated[Literal["fixed", "loose", "manual"], Lower] = "fixed"
    interval_minutes: Minutes | None = None
    interval_crontab: list[Text] = Field(default=[], max_length=10)
    interval_crontab_day_operator: Literal["OR"] = "OR"
    start_time: datetime | None = None
    timezone: TimeZone = "UTC"

    @model_validator(mode="after")
    def check_keys(self) -> Self:
        if self.start_time and not 1970 < self.start_time.year < 3000:
            refuse("The year must lie between 1970 and 3000", "start_time")
        if self.interval_minutes and self.interval_crontab:
            refuse("Give either an interval or cron expressions", "interval_crontab")
        if self.type == "manual" and (self.interval_minutes or self.interval_crontab):
            refuse("A manual schedule takes no interval and no cron expression", "type")
        for index, cron in enumerate(self.interval_crontab):
            try:
                Schedule(cron, timezone=self.timezone).check()
            except ValidationError as error:
                refuse(error.messages[0], "interval_crontab", index)
        return self

    def timetable(self, default_minutes: int) -> Timetable:
        if self.type == "manual":
            return Timetable()
        start = self.start_time
        if start and not start.tzinfo:
            start = start.replace(tzinfo=ZoneInfo(self.timezone))
        crons = tuple(Schedule(cron, timezone=self.timezone) for cron in self.interval_crontab)
        interval = timedelta(minutes=self.interval_minutes or default_minutes)
        return Timetable(crons or (Schedule("", interval, self.timezone, start),), start)


class BaseDefinition(StrictModel):
    """Everything about a rule except its warehouse and named tables. It is stored in `definition`."""

    notify_run_failure: bool = Field(
        default=True, validation_alias=AliasChoices("notify_run_failure", "notify_rule_run_failure")
    )

    def repeat(self, breaches: int) -> Literal["later", "now", "never"]:
        """Whether to notify again after this many breached runs in a row.

        "later" leaves it to the reminders that every alert has.
        """
        return "later"


class RuleDefinition(BaseDefinition):
    """The definition of a rule that has a schedule of its own."""

    schedule: RuleSchedule = RuleSchedule()
    notify_every_run: bool = False
    event_rollup_count: Annotated[int, Field(ge=2, le=10_000)] | None = None
    event_rollup_until_changed: bool = False

    @model_validator(mode="after")
    def has_one_reminder_key(self) -> Self:
        if len(chosen := [key for key in REMINDER_KEYS if getattr(self, key)]) > 1:
            refuse(f"Choose either this or {chosen[0]}", chosen[1])
        return self

    @property
    def default_interval_minutes(self) -> int:
        """How often the rule runs if its schedule has no interval and no cron expression."""
        return 60

    @cached_property
    def timetable(self) -> Timetable:
        return self.schedule.timetable(self.default_interval_minutes)

    def repeat(self, breaches: int) -> Literal["later", "now", "never"]:
        if self.event_rollup_until_changed:
            return "never"
        every = 1 if self.notify_every_run else self.event_rollup_count
        return "later" if every is None else "never" if (breaches - 1) % every else "now"

    def describe_reminders(self) -> str:
        if self.event_rollup_until_changed:
            return "None. It notifies again only if the breach gets worse or changes"
        if self.event_rollup_count:
            return f"Every {self.event_rollup_count:,} breached runs"
        return "Every breached run" if self.notify_every_run else "As for any alert"


class RuleTarget(StrictModel):
    """Where a rule measures. A kind whose definition names its tables overrides `table_names`."""

    warehouse: Text | None = Field(
        default=None, validation_alias=AliasChoices("warehouse", "resource"), description="A name or an id."
    )
    tables_key: ClassVar[str] = "tables"  # the key that gets errors and warnings about tables

    @property
    def table_names(self) -> list[str]:
        return []


class TableNames(RuleTarget):
    """The tables that a rule measures."""

    table: Text | None = None
    tables: list[Text] = Field(default=[], max_length=MAX_TABLES)

    @model_validator(mode="after")
    def has_table_or_tables(self) -> Self:
        if bool(self.table) == bool(self.tables):
            refuse("Give either table or tables", "table")
        return self

    @property
    def table_names(self) -> list[str]:
        return [self.table] if self.table else self.tables
