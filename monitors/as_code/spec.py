"""The YAML format. It is Monte Carlo's, with the sections `audiences` and `sla` added.

Each monitor kind has a section of its name, whose entries are `MonitorEntry` with the kind's spec.
"""

import json
from datetime import datetime, time
from functools import cache
from typing import Annotated, Any, Literal, Self
from uuid import UUID

from pydantic import (
    BeforeValidator,
    Field,
    StringConstraints,
    create_model,
    model_validator,
)
from pydantic.alias_generators import to_pascal
from pydantic.json_schema import GenerateJsonSchema

from audiences.digest import Digest
from audiences.models import MAX_OWNERS
from common.time import TimeZone
from common.validation import Lower, Upper
from jobs.events import tag_text
from monitors import spec
from monitors.kinds import all_kinds
from monitors.kinds.job.spec import IntegrationRef, JobRef
from monitors.spec import Dimension, Grouping, Name, Priority, StrictModel, TagPair, Triage, shorthand

MAX_ENTRIES, MAX_AUDIENCES, MAX_TAGS = 5000, 500, 200
# Monte Carlo replaced `severity` with `priority`.
_PRIORITIES = {"SEV-0": "P1", "SEV-1": "P1", "SEV-2": "P2", "SEV-3": "P3", "SEV-4": "P4"}
Severity = Annotated[
    Literal["SEV-0", "SEV-1", "SEV-2", "SEV-3", "SEV-4"],
    BeforeValidator(lambda word: word.upper().replace("_", "-") if isinstance(word, str) else word),
]
Title = Annotated[str, StringConstraints(strip_whitespace=True, max_length=spec.MAX_NAME_LENGTH)]


class AudienceRef(StrictModel):
    audience: Name
    triage_priority: list[Annotated[Triage, Upper]] = []
    escalate_after_minutes: int | None = Field(default=None, ge=1, le=spec.MAX_ESCALATION_MINUTES)


Audiences = list[Annotated[AudienceRef, shorthand("audience", AudienceRef)]]


class MonitorEntry(StrictModel):
    """The keys that every kind of monitor has."""

    name: Title = Field(default="", description="Identifies the monitor. If left out, the description does.")
    uuid: UUID | None = Field(default=None, description="Keeps a monitor's history when its name changes.")
    description: Title = ""
    notes: str = Field(default="", max_length=spec.MAX_NOTES_LENGTH)
    priority: Annotated[Priority, Upper] | None = None
    data_quality_dimension: Annotated[Dimension, Upper] | None = None
    tags: list[Annotated[TagPair, shorthand("name", TagPair)]] = Field(default=[], max_length=MAX_TAGS)
    domains: list[Name] = Field(default=[], max_length=1)
    audiences: Audiences = []
    route_to_owners: bool = Field(default=False, description="Sends each failure to its owner's audiences.")
    failure_audiences: list[Name] = []
    alert_grouping: Grouping = Grouping()
    is_draft: bool = False
    # Monte Carlo's other spellings. An export writes the keys above instead.
    severity: Severity | None = Field(default=None, description="Sets the priority, if that is left out.")
    labels: Audiences = Field(default=[], description="More audiences.")
    metadata: dict[Name, Any] = Field(default={}, max_length=MAX_TAGS, description="More tags.")
    domain: list[Name] = Field(default=[], max_length=1, description="The same as `domains`.")
    domain_uuids: list[Name] = Field(default=[], max_length=1, description="The same as `domains`.")
    connection_name: Name | None = Field(default=None, description="Gives a warning, and has no effect.")

    @model_validator(mode="after")
    def has_one_domain_key(self) -> Self:
        if sum(map(bool, (self.domains, self.domain, self.domain_uuids))) > 1:
            raise ValueError("Give only one of domains, domain and domain_uuids")
        return self

    @property
    def title(self) -> str:
        return self.name or self.description

    @property
    def chosen_priority(self) -> str:
        return self.priority or _PRIORITIES.get(self.severity or "", "")

    @property
    def all_tags(self) -> list[str]:
        pairs = [(tag.name, tag.value) for tag in self.tags]
        for key, value in self.metadata.items():
            pairs.append((key, value if isinstance(value, str | None) else json.dumps(value)))
        return list(dict.fromkeys(filter(None, (tag_text(*pair) for pair in pairs))))

    @property
    def unused_keys(self) -> dict[str, str]:
        """A warning for each key that is accepted and has no effect."""
        warnings = {}
        if self.connection_name:
            warnings["connection_name"] = "A warehouse has one connection in Tocsin, and the monitor uses it."
        if self.severity and self.chosen_priority != _PRIORITIES[self.severity]:
            warnings["severity"] = f"The monitor also has the priority {self.priority}, which Tocsin uses."
        return warnings


class SlaTerms(StrictModel):
    cron: str = ""
    interval_minutes: int | None = None
    start: datetime | None = None
    timezone: TimeZone = "UTC"
    start_within_minutes: int | None = None
    finish_within_minutes: int | None = None
    finish_by: time | None = None
    max_duration_minutes: int | None = None


class SlaEntry(SlaTerms):
    """When one job's runs must start and end."""

    integration: IntegrationRef
    job: Annotated[JobRef, shorthand("name", JobRef)]


class RecipientEntry(StrictModel):
    channel: Name
    target: str = Field(max_length=2000, description="${NAME} is read from the environment.")
    options: dict[str, Any] = {}


class AudienceEntry(StrictModel):
    name: Name
    description: str = ""
    domains: list[Name] = Field(default=[], max_length=1)
    is_fallback: bool = False
    owners: list[Name] = Field(default=[], max_length=MAX_OWNERS, description="Those that it answers for.")
    digest: Digest | None = None
    recipients: list[RecipientEntry] = Field(default=[], max_length=500)


def entry_models() -> dict[str, Any]:
    """The pydantic model of an entry, for each section under `montecarlo:`."""
    return _build_entry_models(*all_kinds())


def json_schema() -> dict[str, Any]:
    """The JSON Schema of a whole file."""
    sections: dict[str, Any] = {
        name: (list[entry], Field(default=[], max_length=section_limit(name)))  # type: ignore[valid-type]
        for name, entry in entry_models().items()
    }
    return create_model(
        "MonitorFile",
        __doc__="Tocsin's monitors as code.",
        __config__={"extra": "allow"},
        namespace=(str | None, None),
        montecarlo=(create_model("Config", __base__=StrictModel, **sections), ...),
    ).model_json_schema(schema_generator=_LenientSchema)


def section_limit(section: str) -> int:
    return MAX_AUDIENCES if section == "audiences" else MAX_ENTRIES


class _LenientSchema(GenerateJsonSchema):
    """Makes an editor accept what Tocsin accepts: older spellings, any letter case, and empty keys."""

    def str_schema(self, schema: Any) -> dict[str, Any]:
        """YAML reads `2024` and `true` as a number and a boolean, but Tocsin takes them as they are typed."""
        return super().str_schema(schema) | {"type": ["string", "number", "boolean"]}

    def function_before_schema(self, schema: Any) -> dict[str, Any]:
        written = super().function_before_schema(schema)
        if schema["function"]["function"] not in (Upper.func, Lower.func):
            return written
        choices = self.resolve_ref_schema(written)
        # The pattern has no flag for letter case, because JSON Schema has none.
        words = "|".join(choices.get("enum") or [choices["const"]])
        any_case = "".join(f"[{each.upper()}{each.lower()}]" if each.isalpha() else each for each in words)
        return {"anyOf": [written, {"type": "string", "pattern": f"^({any_case})$"}]}

    def model_field_schema(self, schema: Any) -> dict[str, Any]:
        written = super().model_field_schema(schema)
        if schema["schema"]["type"] != "default" or written.get("default", "") is None:
            return written
        return {"anyOf": [written, {"type": "null"}]}

    def model_schema(self, schema: Any) -> dict[str, Any]:
        written = super().model_schema(schema)
        for field in schema["cls"].model_fields.values():
            first, *others = getattr(field.validation_alias, "choices", [""])
            for other in others:
                written["properties"][other] = {**written["properties"][first], "deprecated": True}
            if others and first in written.get("required", ()):
                written["required"].remove(first)
                one_of_them = {"anyOf": [{"required": [key]} for key in (first, *others)]}
                written.setdefault("allOf", []).append(one_of_them)
        return written


@cache
def _build_entry_models(*kinds: Any) -> dict[str, Any]:
    monitors = {
        kind.name: create_model(
            f"{to_pascal(kind.name)}Entry", __base__=(MonitorEntry, kind.spec), __doc__=kind.spec.__doc__
        )
        for kind in kinds
    }
    return {**monitors, "sla": SlaEntry, "audiences": AudienceEntry}
