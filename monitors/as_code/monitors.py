"""The monitor sections: reads them, plans their changes and writes them.

The keys that all monitors share are handled here, and the rest by each monitor's kind.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.db.models import QuerySet

from access.gate import permitted
from audiences.models import Audience
from jobs.events import tag_text
from monitors.as_code.diagnostics import ConfigError, Diagnostics, PlannedChange
from monitors.as_code.lookup import NameLookup
from monitors.as_code.sections import Sections
from monitors.as_code.spec import MonitorEntry
from monitors.editing import FailureAudience, MonitorEdit, delete_monitors, store_edits
from monitors.kinds import get_kind, kind_prefetches
from monitors.models import Monitor, MonitorAudience, Namespace
from monitors.spec import drop_empty
from monitors.warnings import why_nobody_is_notified


@dataclass
class MonitorPair:
    """A monitor as it is stored and as it would be. `change` is None if they are the same."""

    before: MonitorEdit | None
    after: MonitorEdit | None
    change: PlannedChange | None = None


class MonitorPlan:
    def __init__(
        self,
        namespace: Namespace,
        lookup: NameLookup,
        diagnostics: Diagnostics,
        sections: Sections,
        deleted_audiences: list[Audience],
    ) -> None:
        self.namespace, self.lookup, self.diagnostics = namespace, lookup, diagnostics
        self.sections, self.deleted_audiences = sections, deleted_audiences
        self.pairs: list[MonitorPair] = []
        self._edits: dict[str, dict[int, MonitorEdit]] = defaultdict(dict)  # by section and position
        self._moved_to_file: dict[str, list[UUID]] = defaultdict(list)
        rows = Monitor.objects.filter(namespace=namespace.name)
        self._unpaired = {edit.monitor.name: edit for edit in load_monitors(lookup, rows)}
        if len(self._unpaired) != rows.count():
            raise PermissionDenied(f"The namespace {namespace} holds monitors outside your domains.")
        names = {
            (section, index): entry.title or get_kind(section).default_name(entry)
            for section, entries in sections.monitors.items()
            for index, entry in entries.items()
        }
        # An entry's name wins over its uuid, so a uuid can only mean a monitor whose name no entry has.
        unused = self._unpaired.keys() - {*names.values(), *(entry.name for entry in sections.left_out)}
        self._old_names: dict[UUID | None, str] = {self._unpaired[name].monitor.pk: name for name in unused}
        for (section, index), name in names.items():
            with diagnostics.reading(section, index):
                if name:
                    diagnostics.require_unique("monitor", name, (section, index))
                self._plan_entry(section, index, name)
        planned = {edit.monitor.name for edits in self._edits.values() for edit in edits.values()}
        for entry in sections.left_out:
            entry.is_stored = any(entry.names(edit.monitor) for edit in self._unpaired.values())
        for before in self._unpaired.values():
            if not self._keep_for_left_out(before, before.monitor.name in planned):
                self._add_pair(before, None)

    @property
    def changes(self) -> list[PlannedChange]:
        return [pair.change for pair in self.pairs if pair.change]

    def add_warnings(self, with_recipients: Collection[UUID]) -> None:
        """For a plan with no errors. `with_recipients` has the audiences that will not be empty."""
        for section, edits in self._edits.items():
            entries = [self.sections.entries[section][index] for index in edits]
            monitors = [edit.monitor for edit in edits.values()]
            of_kind = get_kind(section).entry_warnings(entries, monitors, self.lookup)
            for (index, edit), entry, warnings in zip(edits.items(), entries, of_kind, strict=True):
                for path, message in warnings:
                    self.diagnostics.add_warning((section, index, *path), message)
                for key, message in entry.unused_keys.items():
                    self.diagnostics.add_warning((section, index, key), message)
                links = edit.audiences or ()
                if reason := why_nobody_is_notified(
                    edit.monitor.priority, links, with_recipients, edit.monitor.route_to_owners
                ):
                    self.diagnostics.add_warning((section, index, "audiences"), reason)

    def save(self) -> None:
        changed = [pair for pair in self.pairs if pair.change]
        deleted = [pair.before.monitor for pair in changed if pair.before and not pair.after]
        delete_monitors(self.lookup.user, deleted, from_code=True)
        store_edits(self.lookup.user, [pair.after for pair in changed if pair.after], from_code=True)

    def save_file_names(self) -> None:
        """Records the monitors that moved to another file. A plan does not count that as a change."""
        if self._moved_to_file:
            with transaction.atomic():
                for file, ids in self._moved_to_file.items():
                    Monitor.objects.filter(pk__in=ids).update(defined_in=file)

    def _plan_entry(self, section: str, index: int, name: str) -> None:
        """If it raises, the plan is as it was."""
        entry = self.sections.entries[section][index]
        after = _read_monitor(entry, section, name, self.lookup)
        monitor = after.monitor
        monitor.namespace = self.namespace.name
        monitor.defined_in = self.diagnostics.place((section, index)).rpartition(":")[0]
        if audience := self._deleted_audience(after):
            message = f"The audience {audience} is no longer declared, and would be deleted."
            raise ConfigError(message, "audiences")
        before = self._adopt_stored(monitor, entry)
        monitor.kind.read_entry(entry, monitor, self.lookup)
        after.check()
        self._add_pair(before, after)
        self._edits[section][index] = after
        if before:
            del self._unpaired[before.monitor.name]
            if monitor.defined_in not in ("", before.monitor.defined_in):
                self._moved_to_file[monitor.defined_in].append(monitor.pk)

    def _keep_for_left_out(self, stored: MonitorEdit, is_name_taken: bool) -> bool:
        """A stored monitor stays as it is while an entry that was left out may be meant as that monitor."""
        monitor = stored.monitor
        entries = [entry for entry in self.sections.left_out if entry.could_be(monitor)]
        own = [entry for entry in entries if entry.names(monitor)]
        if not entries or (is_name_taken and not own):
            return False
        if is_name_taken:
            message = f"The monitor {monitor.name!r} is declared twice."
            self.diagnostics.add_error((), message)
        elif audience := self._deleted_audience(stored):
            message = (
                f"The audience {audience} is no longer declared, but the stored monitor {monitor} uses it."
            )
            self.diagnostics.add_error(("audiences",), message)
        elif not own:
            message = f"The monitor {monitor} is not deleted, since a left-out entry may be its new version."
            self.diagnostics.add_warning((), message)
        return True

    def _deleted_audience(self, edit: MonitorEdit) -> Audience | None:
        return next((row for row in self.deleted_audiences if row.pk in edit.audience_ids), None)

    def _adopt_stored(self, new: Monitor, entry: MonitorEntry) -> MonitorEdit | None:
        """If the entry means a stored monitor, turns `new` into an edit of it, and returns the stored one."""
        name = new.name if new.name in self._unpaired else self._old_names.get(entry.uuid, "")
        old = self._unpaired[name].monitor if name in self._unpaired else None
        if old is None or old.type != new.type or not new.kind.can_update(old, entry, self.lookup):
            return None
        new.pk, new.version, new.created_at, new._state.adding = old.pk, old.version, old.created_at, False
        new.named_jobs = old.named_jobs
        if (old.status, new.status) == (Monitor.Status.DISABLED, Monitor.Status.ENABLED):
            new.status = old.status  # It was paused in the browser.
        return self._unpaired[name]

    def _add_pair(self, before: MonitorEdit | None, after: MonitorEdit | None) -> None:
        monitor = next(edit.monitor for edit in (after, before) if edit)
        old, new = (write_monitor(edit, self.lookup) if edit else None for edit in (before, after))
        if before and old and (before.monitor.was_unreadable or monitor.kind.is_incomplete(before.monitor)):
            # A damaged row can export exactly like its entry. This key makes the plan repair it.
            old["stored_settings"] = "unreadable"
        change = PlannedChange(monitor.type, monitor.name, old, new) if old != new else None
        self.pairs.append(MonitorPair(before, after, change))


def load_monitors(lookup: NameLookup, monitors: QuerySet[Monitor]) -> list[MonitorEdit]:
    """The monitors that the user may see, each with the audiences that the user may see."""
    monitors = permitted(lookup.user, "view", monitors)
    audiences = {audience.pk: audience for audience in lookup.by_name(Audience).values()}
    links, failure_audiences = defaultdict(list), defaultdict(list)
    for link in MonitorAudience.objects.filter(monitor__in=monitors, audience__in=audiences):
        link.audience = audiences[link.audience_id]
        links[link.monitor_id].append(link)
    failure_links = FailureAudience.objects.filter(monitor__in=monitors, audience__in=audiences)
    for monitor_id, audience_id in failure_links.values_list("monitor", "audience"):
        failure_audiences[monitor_id].append(audiences[audience_id])
    prefetches = kind_prefetches()
    return [
        MonitorEdit(monitor.drop_unreadable(), links[monitor.pk], failure_audiences[monitor.pk])
        for monitor in monitors.order_by("name", "pk").prefetch_related("integration", "domain", *prefetches)
    ]


def write_monitor(edit: MonitorEdit, lookup: NameLookup) -> dict[str, Any]:
    """The entry that would create this monitor."""
    monitor = edit.monitor
    return {
        **drop_empty(name=monitor.name, description=monitor.description),
        **monitor.kind.write_entry(monitor, lookup),
        **drop_empty(
            audiences=[_write_link(link) for link in edit.audiences or ()],
            route_to_owners=monitor.route_to_owners,
            failure_audiences=sorted({audience.name for audience in edit.failure_audiences or ()}),
            alert_grouping=monitor.grouping,
            priority=monitor.priority,
            data_quality_dimension=monitor.data_quality_dimension,
            notes=_tidy_lines(monitor.notes),
            tags=[_write_tag(tag) for tag in monitor.tags],
            domains=[monitor.domain.name] if monitor.domain else [],
            is_draft=monitor.status == Monitor.Status.DRAFT,
        ),
    }


def _read_monitor(entry: MonitorEntry, section: str, name: str, lookup: NameLookup) -> MonitorEdit:
    if not name:
        raise ConfigError("Give the monitor a name.", "name")
    monitor = Monitor(
        type=section,
        name=name,
        description=entry.description,
        status=(Monitor.Status.DRAFT if entry.is_draft else Monitor.Status.ENABLED).value,
        priority=entry.chosen_priority,
        data_quality_dimension=entry.data_quality_dimension or "",
        notes=_tidy_lines(entry.notes),
        tags=entry.all_tags,
        route_to_owners=entry.route_to_owners,
        grouping=entry.alert_grouping.stored(),
        domain=lookup.domain(entry.domains or entry.domain or entry.domain_uuids),
    )
    links = [
        MonitorAudience(
            audience=lookup.find(Audience, ref.audience, key, index),
            triage_priorities=ref.triage_priority,
            escalate_after_minutes=ref.escalate_after_minutes,
        )
        for key, refs in (("audiences", entry.audiences), ("labels", entry.labels))
        for index, ref in enumerate(refs)
        if key == "audiences" or ref not in entry.audiences
    ]
    failure_audiences = [
        lookup.find(Audience, name, "failure_audiences", index)
        for index, name in enumerate(entry.failure_audiences)
    ]
    return MonitorEdit(monitor, links, failure_audiences)


def _tidy_lines(text: str) -> str:
    """Browsers, editors and YAML blocks end lines differently. A plan must not count that as a change."""
    return "\n".join(line.rstrip() for line in text.strip().splitlines())


def _write_link(link: MonitorAudience) -> str | dict[str, Any]:
    limits = drop_empty(
        triage_priority=link.triage_priorities, escalate_after_minutes=link.escalate_after_minutes
    )
    return {"audience": link.audience.name, **limits} if limits else link.audience.name


def _write_tag(tag: str) -> dict[str, str]:
    """Splits the tag only if reading the two parts would give the same tag again."""
    name, _, value = tag.partition(":")
    can_split = name and value and tag_text(name, value) == tag
    return {"name": name, "value": value} if can_split else {"name": tag}
