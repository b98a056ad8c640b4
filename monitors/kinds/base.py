"""`MonitorKind`: everything that shared code needs to know about one kind of monitor.

Editing, pages, the API and monitors as code call these methods, and never ask which kind they have.
A kind that measures tables on a schedule extends `monitors.scheduled.kind.ScheduledKind`, which
implements most of them.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar
from uuid import UUID

from django.core.exceptions import ValidationError
from django.db.models import Model, Prefetch
from django.http import HttpRequest
from rest_framework import serializers

from access.gate import require
from access.models import AnyUser
from jobs.formats.base import shortened
from monitors.as_code.diagnostics import KeyPath
from monitors.as_code.lookup import NameLookup
from monitors.forms import MonitorForm
from monitors.models import Monitor
from monitors.spec import GROUPING_MODES, MAX_NAME_LENGTH, GroupingText, StrictModel


class MonitorKind(ABC):
    label: ClassVar[str]  # in menus and lists: "Volume"
    noun: ClassVar[str]  # in sentences: "volume rule"
    icon: ClassVar[str]
    purpose: ClassVar[str]  # one sentence under the heading of the form
    example: ClassVar[str] = ""  # a problem that it would catch, shown where a user chooses a kind
    # The kind's own keys and their limits. The YAML section and the JSON Schema are built from it.
    spec: ClassVar[type[StrictModel]]
    form: ClassVar[type[MonitorForm]]
    form_template: ClassVar[str]
    panel_template: ClassVar[str]  # the kind's part of a monitor's page
    grouping_modes: ClassVar[Mapping[str, GroupingText]] = GROUPING_MODES
    url_modules: ClassVar[Sequence[str]] = ()  # modules with `urlpatterns` that only this kind needs
    prefetch: ClassVar[Sequence[str | Prefetch]] = ()  # what its API fields and `write_entry` read

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def condition_choices(self) -> list[tuple[str, str]]:
        """The conditions that its failures can have, each with its label."""

    # Editing. `monitors.editing` calls the `before_` and `after_` methods inside its transaction.

    def new_monitor(self) -> Monitor:
        """An unsaved monitor with the kind's defaults."""
        return Monitor(type=self.name)

    @abstractmethod
    def clean(self, monitor: Monitor) -> None:
        """Checks and normalises the monitor's own fields, as part of `Monitor.clean`."""

    def audit_fields(self, monitor: Monitor) -> dict[str, str]:
        """What the audit log records of a new monitor, beside the fields that every monitor has."""
        return {}

    def before_save(
        self, user: AnyUser, monitors: Sequence[Monitor], stored: Mapping[UUID, Monitor], from_code: bool
    ) -> None:
        """Runs the checks that need the database. `stored` has the old row of each changed monitor."""
        return

    def after_save(self, user: AnyUser, monitors: Sequence[Monitor]) -> None:
        """Stores the rows that the kind keeps beside `Monitor`."""
        return

    def after_delete(self, monitors: Sequence[Monitor]) -> None:
        """Deletes the rows that the kind keeps beside `Monitor`."""
        return

    def request_run(self, user: AnyUser, monitor: Monitor) -> None:
        """Handles Run now."""
        require(user, "change", monitor)
        raise ValidationError(f"A {self.noun} has no schedule, so it cannot be run.")

    # Pages

    @abstractmethod
    def connection(self, monitor: Monitor) -> Model | None:
        """The integration or warehouse that the monitor watches."""

    def form_context(self, request: HttpRequest, form: Any) -> dict[str, Any]:
        """More variables for `form_template`."""
        return {}

    def panel_context(self, request: HttpRequest, monitor: Monitor) -> dict[str, Any]:
        """More variables for `panel_template`."""
        return {}

    def find_warnings(self, monitors: Sequence[Monitor]) -> list[list[str]]:
        """For each monitor, what it names that matches nothing."""
        return [[] for _ in monitors]

    def is_incomplete(self, monitor: Monitor) -> bool:
        """Whether a published monitor lacks settings that it needs, because its stored row was damaged."""
        return False

    # The API

    def api_fields(self) -> dict[str, serializers.Field]:
        """The fields that only this kind has in `monitors/`. They are null on monitors of other kinds."""
        return {}

    @abstractmethod
    def read_api_values(self, user: AnyUser, monitor: Monitor, values: Mapping[str, Any]) -> None:
        """Puts the kind's part of a request on the monitor, and saves nothing."""

    # Monitors as code. An entry is one item of the kind's YAML section: `spec` with the common keys.

    def default_name(self, entry: Any) -> str:
        """The name of an entry that has no name and no description. If it is empty, that is an error."""
        tables = getattr(entry, "table_names", ())
        return shortened(f"{self.label} of {', '.join(tables)}", MAX_NAME_LENGTH) if tables else ""

    def can_update(self, stored: Monitor, entry: Any, lookup: NameLookup) -> bool:
        """If not, applying the entry deletes the stored monitor of that name and creates another."""
        return True

    @abstractmethod
    def read_entry(self, entry: Any, monitor: Monitor, lookup: NameLookup) -> None:
        """Puts the kind's keys on the monitor, and saves nothing. Raises `ConfigError` for a mistake."""

    def sql_length(self, entry: Any) -> int:
        """The characters of SQL that `read_entry` would have to check."""
        return 0

    @abstractmethod
    def write_entry(self, monitor: Monitor, lookup: NameLookup) -> dict[str, Any]:
        """The kind's keys, as `read_entry` would read them."""

    @abstractmethod
    def entry_warnings(
        self, entries: Sequence[Any], monitors: Sequence[Monitor], lookup: NameLookup
    ) -> Iterator[list[tuple[KeyPath, str]]]:
        """Yields the warnings of each entry, with their paths inside the entry."""
