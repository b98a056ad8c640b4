"""What a plan shows the user: its changes, and the errors and warnings with their file, line and key."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, TypeVar, get_args

import pydantic
from django.core.exceptions import ValidationError
from pydantic_core import ErrorDetails

from common.validation import dotted_path
from monitors.as_code.unsupported import choices_in, is_unsupported

P = TypeVar("P", bound=pydantic.BaseModel)
KeyPath = tuple[str | int, ...]  # such as ("job", 0, "audiences")
MAX_ERRORS, MAX_ERRORS_IN_ENTRY = 10_000, 50
MAX_CHOICES_LISTED = 12
MAX_PLACE_LENGTH = 1000
# The fields of `Monitor` that have another name in YAML.
_YAML_KEYS = {"conditions": "alert_conditions", "selection": "asset_selection", "grouping": "alert_grouping"}
_PYDANTIC_MESSAGES = {
    "missing": "This key is required.",
    "model_type": "Give keys and values here.",
    "dict_type": "Give keys and values here.",
    "list_type": "Give a list here.",
    "float_parsing": "Write a plain number, such as 1200 or 0.02.",
    "int_parsing": "Write a whole number, such as 1200.",
    "datetime_from_date_parsing": "Write the time as 2026-01-31T06:00:00.",
    "string_type": "Give a single value here.",
}


@dataclass
class PlannedChange:
    """A thing to create, update or delete. `before` and `after` are exported entries, with no secrets."""

    kind: str  # a monitor's type, "audience" or "sla"
    name: str
    before: dict[str, Any] | None
    after: dict[str, Any] | None

    @property
    def action(self) -> str:
        return "create" if self.before is None else "delete" if self.after is None else "update"

    @property
    def label(self) -> str:
        return f"{self.kind} {self.name}"

    @property
    def fields(self) -> list[dict[str, Any]]:
        before, after = dict(_flatten(self.before or {})), dict(_flatten(self.after or {}))
        return [
            {"field": key, "before": before.get(key), "after": after.get(key)}
            for key in {**after, **before}
            if before.get(key) != after.get(key)
        ]

    @property
    def diff(self) -> str:
        return "\n".join(
            f"{sign} {field['field']}: {json.dumps(field[side], ensure_ascii=False)}"
            for field in self.fields
            for sign, side in (("-", "before"), ("+", "after"))
            if field[side] is not None
        )


@dataclass(frozen=True)
class Diagnostic:
    place: str  # `file:line`, if known
    key: str
    message: str
    is_unsupported: bool = False  # Monte Carlo would take it, so it is no mistake

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.place, self.key, self.message)))


class InvalidConfig(Exception):
    """The configuration has errors, so nothing was applied."""

    def __init__(self, errors: list[Diagnostic], can_skip: bool = False) -> None:
        """`can_skip` means that the rest could be applied, if the unsupported monitors were left out."""
        super().__init__("\n".join(map(str, errors)))
        self.errors, self.can_skip = errors, can_skip


class ConfigError(Exception):
    """One mistake in an entry. Its path starts inside the entry, and `Diagnostics.reading` completes it."""

    def __init__(self, message: str, *path: str | int, is_unsupported: bool = False) -> None:
        self.message, self.path, self.is_unsupported = message, path, is_unsupported


class _InvalidEntry(Exception):
    """All the mistakes in one entry's keys."""

    def __init__(self, errors: list[ConfigError]) -> None:
        self.errors = errors


class Diagnostics:
    """Collects the diagnostics of one namespace, so that the user sees all of them at once."""

    def __init__(self, places: Mapping[str, str]) -> None:
        """`places` gives `file:line` for paths such as `job.0.audiences.1`."""
        self.places = places
        self.errors: list[Diagnostic] = []
        self.warnings: list[Diagnostic] = []
        self._declared_at: dict[tuple[str, str], KeyPath] = {}

    def place(self, path: KeyPath) -> str:
        """The file and line of the key, or else of its nearest parent."""
        parents = (".".join(map(str, path[:length])) for length in range(len(path), 0, -1))
        place = next((self.places[parent] for parent in parents if parent in self.places), "")
        return place[-MAX_PLACE_LENGTH:]  # Thousands of errors may repeat it.

    def add_warning(self, path: KeyPath, message: str) -> None:
        self.warnings.append(Diagnostic(self.place(path), dotted_path(path), message))

    def add_error(self, path: KeyPath, message: str, is_unsupported: bool = False) -> Diagnostic:
        if len(self.errors) >= MAX_ERRORS:
            last = Diagnostic("", "", f"Tocsin stopped reading after {MAX_ERRORS:,} errors.")
            raise InvalidConfig([*self.errors, last])
        self.errors.append(Diagnostic(self.place(path), dotted_path(path), message, is_unsupported))
        return self.errors[-1]

    def raise_errors(self) -> None:
        if self.errors:
            raise InvalidConfig(self.errors)

    def require_unique(self, noun: str, name: str, path: KeyPath) -> None:
        """Raises if an earlier entry has declared the same thing."""
        first = self._declared_at.setdefault((noun, name), path)
        if first != path:
            where = self.place(first) or dotted_path(first)
            raise ConfigError(f"The {noun} {name!r} is declared already, at {where}.")

    @contextmanager
    def reading(self, *path: str | int) -> Iterator[list[Diagnostic]]:
        """Records the errors that the block raises, so that the caller can go on to the next entry.

        After the block, the list that it gives has those errors.
        """
        problems: list[Diagnostic] = []
        errors: list[ConfigError] = []
        try:
            yield problems
        except _InvalidEntry as invalid:
            errors = invalid.errors
        except ConfigError as error:
            errors = [error]
        except ValidationError as error:
            for field, messages in getattr(error, "message_dict", {"__all__": error.messages}).items():
                inside = () if field == "__all__" else (_YAML_KEYS.get(field, field),)
                errors.append(ConfigError(" ".join(messages), *inside))
        problems += [
            self.add_error((*path, *each.path), each.message, each.is_unsupported) for each in errors
        ]

    @staticmethod
    def parse(model: type[P], given: object) -> P:
        """Call it inside `reading`, which records every mistake."""
        try:
            return model.model_validate(given)
        except pydantic.ValidationError as invalid:
            errors = invalid.errors(include_url=False)
        # A misspelt key is both unknown and missing. Reporting it as unknown is enough.
        with_unknown_key = {error["loc"][:-1] for error in errors if error["type"] == "extra_forbidden"}
        errors = [e for e in errors if e["type"] != "missing" or e["loc"][:-1] not in with_unknown_key]
        found = [
            ConfigError(
                _describe_error(model, error),
                *_written_path(given, error["loc"]),
                is_unsupported=is_unsupported(error),
            )
            for error in errors[:MAX_ERRORS_IN_ENTRY]
        ]
        if more := len(errors) - len(found):
            found.append(ConfigError(f"This entry has {more:,} more errors."))
        raise _InvalidEntry(found)


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the most similar known name, or all of them if they are few. May be empty."""
    by_folded = {choice.casefold(): choice for choice in sorted(known)}
    are_few = len(by_folded) <= MAX_CHOICES_LISTED
    if similar := get_close_matches(name.casefold()[:200], by_folded, 1, 0.6 if are_few else 0.3):
        return f" Did you mean {by_folded[similar[0]]!r}?"
    return f" Choose from {', '.join(by_folded.values())}." if by_folded and are_few else ""


def _describe_error(model: type[pydantic.BaseModel], error: ErrorDetails) -> str:
    *parents, key = error["loc"] or ("",)
    context = error.get("ctx", {})
    if error["type"] == "extra_forbidden" and is_unsupported(error):
        return f"Tocsin has no key {key!r}. Only Monte Carlo has it."
    if error["type"] == "extra_forbidden":
        return f"Tocsin has no key {key!r}.{suggestion(str(key), _keys_at(model, parents))}"
    if error["type"] in ("literal_error", "enum", "union_tag_invalid"):
        given = str(context.get("tag", error["input"]))[:100]
        return f"{given!r} is not offered.{suggestion(given, choices_in(error))}"
    message = error["msg"].removeprefix("Value error, ").rstrip(".")
    return _PYDANTIC_MESSAGES.get(error["type"], f"{message}.")


def _written_path(given: Any, path: KeyPath) -> KeyPath:
    """Removes the names that pydantic gives to the members of a union, since the file has no such keys."""
    kept = []
    for part in path[:-1]:
        if isinstance(given, dict) and part not in given:
            continue
        kept.append(part)
        with suppress(LookupError, TypeError):
            given = given[part]
    return (*kept, *path[-1:])


def _keys_at(model: type[pydantic.BaseModel], path: list[str | int]) -> Iterable[str]:
    models = [model]
    for part in path:
        inner = [
            found
            for model in models
            for name, field in model.model_fields.items()
            if part in getattr(field.validation_alias, "choices", [name])
            for found in _models_in(field.annotation)
        ]
        models = inner or models
    return {name for model in models for name in model.model_fields}


def _models_in(annotation: Any) -> Iterator[type[pydantic.BaseModel]]:
    if hasattr(annotation, "model_fields") and isinstance(annotation, type):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)


def _flatten(entry: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in entry.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
