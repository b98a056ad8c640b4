"""Works out what would make a namespace match a configuration. It writes nothing."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from django.core.exceptions import PermissionDenied, ValidationError

from access.gate import may
from audiences.models import Audience
from monitors.code.audience_entries import DeclaredAudience, read_audience
from monitors.code.changes import Change
from monitors.code.directory import Directory
from monitors.code.exporting import entry_of, load_monitors
from monitors.code.findings import Findings, Misfit, Path
from monitors.code.job_entries import read_job_keys, unreported
from monitors.code.monitor_entries import read_monitor
from monitors.code.spec import AudienceEntry, Config, JobEntry, MonitorEntry
from monitors.editing import Edit
from monitors.models import Monitor, Namespace


@dataclass
class Source:
    """One namespace's files, merged. `config` is what stands under `montecarlo:`."""

    namespace: str
    config: Any
    places: Mapping[str, str] = field(default_factory=dict)
    default_domain: str = ""
    default_resource: str = ""


@dataclass
class Pair:
    """A monitor as it is and as it would be."""

    before: Edit | None
    after: Edit | None
    change: Change | None = None


def find_namespace(user: Any, name: str) -> Namespace:
    """The stored namespace, or an unsaved one."""
    if not re.fullmatch(r"\w[\w .:/@+-]{0,199}", name):
        raise ValidationError({"namespace": "Name a namespace with up to 200 letters, digits and . : / _ -"})
    namespace = Namespace.objects.filter(name=name).first()
    if namespace and not may(user, "view", namespace):
        raise PermissionDenied(f"The namespace {name} belongs to a domain that is not yours.")
    return namespace or Namespace(name=name)


class Plan:
    def __init__(self, user: Any, source: Source) -> None:
        """Raises `Refused` with every problem found."""
        self.user, self.findings = user, Findings(source.places)
        self.namespace = find_namespace(user, source.namespace)
        self.directory = Directory(user, source.default_domain, source.default_resource)
        self.changes: list[Change] = []
        self.monitors: list[Pair] = []
        self.moved_files: dict[UUID, str] = {}
        self.audiences: list[DeclaredAudience] = []
        self.audiences_to_save: list[tuple[Path, DeclaredAudience]] = []
        self.audiences_to_delete: list[Audience] = []
        self._declared_at: dict[tuple[str, str], Path] = {}
        config = self.findings.parse(Config, source.config)
        if not config.model_fields_set:
            self.findings.refuse((), "Nothing is declared. To empty a namespace, delete it.")
        self._plan_audiences(config.audiences)
        self._plan_monitors(config)
        self.findings.stop_if_any()

    @property
    def deletions(self) -> set[str]:
        return {change.label for change in self.changes if change.action == "delete"}

    def _plan_audiences(self, entries: list[AudienceEntry]) -> None:
        known = self.directory.rows(Audience)
        owners = dict(Namespace.audiences.through.objects.values_list("audience__name", "namespace"))
        for index, entry in enumerate(entries):
            path = ("audiences", index)
            before = DeclaredAudience.stored(known[entry.name]) if entry.name in known else None
            with self.findings.reading(*path):
                self._claim("audience", entry.name, path)
                if before and owners.get(entry.name, self.namespace.pk) != self.namespace.pk:
                    raise Misfit("Another namespace declares this audience.", "name")
                self._plan_audience(before, read_audience(entry, before, self.directory), path)
            known.setdefault(entry.name, Audience(name=entry.name))
        for name in sorted(known.keys() - {entry.name for entry in entries}):
            if owners.get(name) == self.namespace.pk:
                self.audiences_to_delete.append(known[name])
                self.changes.append(
                    Change("audience", name, DeclaredAudience.stored(known[name]).entry, None)
                )

    def _plan_audience(self, before: DeclaredAudience | None, after: DeclaredAudience, path: Path) -> None:
        name = after.audience.name
        self.audiences.append(after)
        self.directory.rows(Audience)[name] = after.audience
        change = Change("audience", name, before.entry if before else None, after.entry)
        if before and change.before == change.after and before.addresses != after.addresses:
            change.after = {**after.entry, "secrets": "changed"}
        if before and not self.namespace.audiences.filter(name=name).exists():
            change.after = {**(change.after or {}), "namespace": self.namespace.name}
        if change.fields:
            self.changes.append(change)
            self.audiences_to_save.append((path, after))

    def _plan_monitors(self, config: Config) -> None:
        rows = Monitor.objects.filter(namespace=self.namespace.name)
        stored = {edit.monitor.name: edit for edit in load_monitors(self.directory, rows)}
        if len(stored) != rows.count():
            raise PermissionDenied(f"The namespace {self.namespace} holds monitors outside your domains.")
        wanted: list[tuple[MonitorEntry, Edit]] = []
        for index, entry in enumerate(config.job):
            with self.findings.reading("job", index):
                wanted.append((entry, self._read(entry, ("job", index))))
        # A name that stays keeps its monitor, so a uuid can only claim one whose name has gone.
        names = {edit.monitor.name for _, edit in wanted}
        renamed = {edit.monitor.pk: name for name, edit in stored.items() if name not in names}
        for entry, after in wanted:
            name = after.monitor.name
            self._pair(stored.pop(name if name in stored else renamed.get(entry.uuid, ""), None), after)  # type: ignore[arg-type]
        for before in stored.values():
            self._pair(before, None)

    def _read(self, entry: JobEntry, path: Path) -> Edit:
        edit = read_monitor(entry, self.directory)
        monitor = edit.monitor
        self._claim("monitor", monitor.name, path)
        monitor.namespace = self.namespace.name
        monitor.defined_in = self.findings.place(path).rpartition(":")[0][-1000:]
        for audience in [*(link.audience for link in edit.audiences or ()), *(edit.failure_audiences or ())]:
            if audience in self.audiences_to_delete:
                raise Misfit(
                    f"The audience {audience} is no longer declared, and would be deleted.", "audiences"
                )
        read_job_keys(entry, monitor, self.directory)
        assert monitor.integration
        for inside, message in unreported(entry, monitor.integration, self.directory):
            self.findings.warn((*path, *inside), message)
        edit.check()
        return edit

    def _pair(self, before: Edit | None, after: Edit | None) -> None:
        if before and after:
            old, new = before.monitor, after.monitor
            if (old.type, old.integration_id) != (new.type, new.integration_id):
                # A monitor keeps its integration, so another takes its place.
                self._pair(before, None)
                self._pair(None, after)
                return
            new.pk, new.version, new.created_at, new._state.adding = (
                old.pk,
                old.version,
                old.created_at,
                False,
            )
            for link in after.audiences or ():
                link.monitor = new
            if (old.status, new.status) == (Monitor.Status.DISABLED, Monitor.Status.ENABLED):
                new.status = old.status
            if new.defined_in not in ("", old.defined_in):
                self.moved_files[old.pk] = new.defined_in
        monitor = next(edit.monitor for edit in (after, before) if edit)
        entries = [entry_of(edit, self.directory) if edit else None for edit in (before, after)]
        change = Change(monitor.type, monitor.name, *entries) if entries[0] != entries[1] else None
        self.monitors.append(Pair(before, after, change))
        if change:
            self.changes.append(change)

    def _claim(self, noun: str, name: str, path: Path) -> None:
        first = self._declared_at.setdefault((noun, name), path)
        if first != path:
            where = self.findings.place(first) or f"{first[0]}[{first[1]}]"
            raise Misfit(f"The {noun} {name!r} is declared already, at {where}.", "name")
