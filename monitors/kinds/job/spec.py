"""The settings of a job monitor: which jobs and tables it selects, and its keys in YAML."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self
from uuid import UUID

from django.core.exceptions import ValidationError
from pydantic import Field, model_validator

from common.validation import Upper, parse_json_field
from jobs.conditions import Condition
from jobs.events import tag_text
from monitors.spec import Name, StrictModel, TagPair, shorthand

MAX_RULES = 200  # and the tags or projects in one rule
MAX_PICKS = 5000  # and the table limits
Joiner = Annotated[Literal["OR", "AND"], Upper]


class JobRef(StrictModel):
    """A job by id or by name. A name also matches a job that has not reported yet."""

    id: UUID | None = None
    name: Name | None = None
    group: Name | None = None
    project: Name | None = None
    environment: Name | None = None

    def __str__(self) -> str:
        return "{" + ", ".join(f"{key}: {value}" for key, value in self.stored().items()) + "}"

    @classmethod
    def to(cls, job: Any) -> Self:
        """A reference to the job by its name."""
        return cls(**{key: getattr(job, key) or None for key in ("name", "group", "project", "environment")})

    @property
    def key(self) -> str:
        """The key in `Monitor.named_jobs`."""
        return "\n".join(part or "" for part in (self.name, self.group, self.project, self.environment))

    # Not a private attribute, which would double the time that 5,000 picks take to parse.
    @cached_property
    def ids_by_name(self) -> tuple[UUID, ...]:
        """The jobs that have had this name. The reference still matches them after they are renamed."""
        return ()

    @property
    def job_ids(self) -> tuple[UUID, ...]:
        return (self.id,) if self.id else self.ids_by_name

    @model_validator(mode="after")
    def names_a_job(self) -> Self:
        if not (self.id or self.name):
            raise ValueError("A job needs a name")
        return self


class JobSelector(StrictModel):
    """Selects jobs by tag, by project or by name. The form calls it a rule."""

    type: Annotated[Literal["JOB_TAG", "JOB_TAG_PAIR", "JOB_MCON", "DBT_PROJECT"], Upper]
    negated: bool = False
    job_tags: list[Name] = Field(default=[], max_length=MAX_RULES)
    job_tag_pairs: list[TagPair] = Field(default=[], max_length=MAX_RULES)
    job_tags_operator: Annotated[Literal["HAS_ANY", "HAS_ALL"], Upper] = "HAS_ANY"
    jobs: list[JobRef] = Field(default=[], max_length=MAX_PICKS)
    dbt_projects: list[Name] = Field(default=[], max_length=MAX_RULES)

    @model_validator(mode="after")
    def has_the_key_of_its_type(self) -> Self:
        keys = {
            "JOB_TAG": "job_tags",
            "JOB_TAG_PAIR": "job_tag_pairs",
            "JOB_MCON": "jobs",
            "DBT_PROJECT": "dbt_projects",
        }
        _require_key_of_type(self, keys)
        return self

    @property
    def tags(self) -> frozenset[str]:
        pairs = [tag_text(pair.name, pair.value) for pair in self.job_tag_pairs]
        return frozenset(tag.casefold() for tag in [*map(tag_text, self.job_tags), *pairs])


class TableSelector(StrictModel):
    """Selects tables by database, by schema or by name. The form calls it a limit."""

    type: Annotated[Literal["DATABASE", "SCHEMA", "DATABASE_OR_SCHEMA", "FULL_TABLE_ID"], Upper]
    negated: bool = False
    databases: list[Name] = []
    database: Name | None = None
    schemas: list[Name] = []
    names: list[Name] = []
    full_table_id: Name | None = None

    @classmethod
    def for_place(cls, typed: str) -> "TableSelector":
        """Reads `database:schema`, `database.schema`, or one name that may be a database or a schema."""
        separators = [found.start() for found in re.finditer("[.:]", _mask_quoted(typed))]
        if len(separators) > 1:
            raise ValidationError(f"{typed} looks like a table. Write a schema as database:schema.")
        position = separators[0] if separators else len(typed)
        database, schema = typed[:position].strip(), typed[position + 1 :].strip()
        keys: dict[str, Any]
        if not separators:
            keys = {"type": "DATABASE_OR_SCHEMA", "names": [database]}
        elif schema:
            keys = {"type": "SCHEMA", "database": database or None, "schemas": [schema]}
        else:
            keys = {"type": "DATABASE", "databases": [database]}
        return parse_json_field(cls, keys, "selection")

    @model_validator(mode="after")
    def has_the_key_of_its_type(self) -> Self:
        keys = {
            "DATABASE": "databases",
            "SCHEMA": "schemas",
            "DATABASE_OR_SCHEMA": "names",
            "FULL_TABLE_ID": "full_table_id",
        }
        _require_key_of_type(self, keys)
        if self.database and self.type != "SCHEMA":
            raise ValueError(f"A {self.type} filter takes no database")
        if self.full_table_id and not re.fullmatch(
            r"[^:]*[:.][^:]+\.[^:]+", _mask_quoted(self.full_table_id)
        ):
            raise ValueError("Write a table as database:schema.table")
        return self


class TableLimits(StrictModel):
    """Only failures on these tables alert."""

    table_filters: list[TableSelector] = Field(default=[], max_length=MAX_PICKS)
    table_filters_joiner: Joiner = "OR"
    table_exclusions: list[TableSelector] = Field(default=[], max_length=MAX_PICKS)
    table_exclusions_joiner: Joiner = "OR"


class AssetSelection(TableLimits):
    filters: list[JobSelector] = Field(default=[], max_length=MAX_RULES)
    filters_joiner: Joiner = "OR"
    exclusions: list[JobSelector] = Field(default=[], max_length=MAX_RULES)
    exclusions_joiner: Joiner = "OR"


class Selection(AssetSelection):
    """A job is covered if `all_jobs`, `filters` or `jobs` select it, and no exclusion does."""

    all_jobs: bool = False
    jobs: list[JobRef] = Field(default=[], max_length=MAX_PICKS)

    @property
    def is_empty(self) -> bool:
        return not (self.all_jobs or self.filters or self.jobs)

    @property
    def refs(self) -> list[JobRef]:
        return [*self.jobs, *(ref for selector in [*self.filters, *self.exclusions] for ref in selector.jobs)]

    def with_job_ids(self, named_jobs: Mapping[str, list[str]]) -> Self:
        """Gives each reference by name the ids that `Monitor.named_jobs` has for it."""
        for ref in self.refs if named_jobs else ():
            if not ref.id:
                ref.ids_by_name = tuple(map(UUID, named_jobs.get(ref.key, ())))
        return self


class IntegrationRef(StrictModel):
    type: Name | None = None
    name: Name


class ConditionRef(StrictModel):
    # Not a `Literal`, because the error for an unknown name depends on the type of integration.
    condition: Name = Field(json_schema_extra={"enum": [*Condition.values]})


class JobSpec(TableLimits):
    """A job monitor. With no `jobs` and no `filters` it covers all jobs."""

    integration: IntegrationRef
    jobs: list[JobRef] = Field(default=[], max_length=MAX_PICKS)
    asset_selection: AssetSelection = AssetSelection()
    alert_conditions: list[Annotated[ConditionRef, shorthand("condition", ConditionRef)]] = Field(
        default=[], min_length=1, description="If left out, every condition of the integration's type."
    )


def _mask_quoted(name: str) -> str:
    """Hides the dots and colons inside quotes. A path that is quoted whole, as in BigQuery, keeps them."""
    if re.fullmatch(r"`[^`]*`", name):
        return name
    return re.sub(r'"[^"]*"|`[^`]*`', lambda found: "x" * len(found[0]), name)


def _require_key_of_type(selector: JobSelector | TableSelector, key_by_type: Mapping[str, str]) -> None:
    for type_name, key in key_by_type.items():
        is_needed = type_name == selector.type
        if bool(getattr(selector, key)) != is_needed:
            raise ValueError(f"A {selector.type} filter {'needs' if is_needed else 'takes no'} {key}")
