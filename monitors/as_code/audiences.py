"""The `audiences` section: reads it, plans its changes and writes it. A secret is never written out."""

import re
from copy import copy
from dataclasses import dataclass
from operator import attrgetter
from typing import Any
from uuid import UUID

from django.core.exceptions import ValidationError
from django.db.models import ProtectedError

from access.deletion import describe_protected
from audiences.channels import CHANNELS
from audiences.editing import delete_audience, save_audience
from audiences.models import Audience, Recipient
from audiences.recipients import all_options, build_recipient, shown_options
from common.validation import Conflict
from monitors.as_code.diagnostics import ConfigError, Diagnostics, KeyPath, PlannedChange, suggestion
from monitors.as_code.lookup import NameLookup
from monitors.as_code.sections import Sections
from monitors.as_code.spec import AudienceEntry, RecipientEntry
from monitors.config import AudienceConfig, describe_audience
from monitors.models import Namespace
from monitors.spec import drop_empty
from monitors.warnings import audiences_with_recipients


@dataclass
class DeclaredAudience:
    audience: Audience
    recipients: list[Recipient]

    @classmethod
    def from_stored(cls, audience: Audience) -> "DeclaredAudience":
        return cls(audience, list(audience.recipients.all()))

    @property
    def values(self) -> dict[str, Any]:
        """What `save_audience` takes."""
        keys = ("name", "description", "domain", "is_fallback", "owners", "digest")
        return {key: getattr(self.audience, key) for key in keys} | {"recipients": self.addresses}

    @property
    def addresses(self) -> list[dict[str, Any]]:
        """The recipients, secrets included. A stored one may be older than some of its channel's options."""
        return [
            {"channel": own.channel, "target": own.target, "options": all_options(own.channel, own.options)}
            for own in self._sorted_recipients
        ]

    @property
    def entry(self) -> dict[str, Any]:
        """The YAML entry, with secrets masked."""
        return drop_empty(
            name=self.audience.name,
            description=self.audience.description,
            domains=[self.audience.domain.name] if self.audience.domain else [],
            is_fallback=self.audience.is_fallback,
            owners=self.audience.owners,
            digest=self.audience.digest,
            recipients=[
                drop_empty(
                    channel=recipient.channel, target=recipient.label, options=shown_options(recipient)
                )
                for recipient in self._sorted_recipients
            ],
        )

    @property
    def _sorted_recipients(self) -> list[Recipient]:
        return sorted(self.recipients, key=attrgetter("channel", "label", "fingerprint"))


class AudiencePlan:
    def __init__(
        self, namespace: Namespace, lookup: NameLookup, diagnostics: Diagnostics, sections: Sections
    ) -> None:
        """Adds the declared audiences to `lookup`, so that monitors can name them before they are saved."""
        self.namespace, self.lookup, self.diagnostics = namespace, lookup, diagnostics
        self.changes: list[PlannedChange] = []
        self.to_save: list[tuple[KeyPath, DeclaredAudience]] = []
        self.owners = dict(Namespace.audiences.through.objects.values_list("audience__name", "namespace"))
        known, declared = lookup.by_name(Audience), sections.audience_names
        for index, entry in sections.entries["audiences"].items():
            with diagnostics.reading("audiences", index):
                self._plan_entry(entry, ("audiences", index))
        # An entry with an error is added too, or each monitor that names it would get an error.
        known.update({name: Audience(name=name) for name in declared - known.keys()})
        self.declared_ids = {known[name].pk for name in declared}
        undeclared = sorted(known.keys() - declared)
        self.to_delete = [known[name] for name in undeclared if self._owns(name)]
        for audience in self.to_delete:
            entry_before = DeclaredAudience.from_stored(audience).entry
            self.changes.append(PlannedChange("audience", audience.name, entry_before, None))

    @property
    def with_recipients(self) -> set[UUID]:
        """The ids of the audiences that will have a recipient once the plan is applied."""
        has_recipients = {declared.audience.pk: bool(declared.recipients) for _, declared in self.to_save}
        return {pk for pk in {*audiences_with_recipients(), *has_recipients} if has_recipients.get(pk, True)}

    @property
    def planned(self) -> list[AudienceConfig]:
        """For a backtest: the audiences that the plan changes, as they would be.

        The client sends no recipients, so the stored ones count. A new audience counts as one address.
        """
        planned = [describe_audience(audience, []) for audience in self.to_delete]
        for _, declared in self.to_save:
            audience = declared.audience
            recipients = declared.recipients or Recipient.objects.filter(audience=audience.pk)
            addresses = [(str(own.pk), own.channel, own.fingerprint) for own in recipients]
            stand_in = [(str(audience.pk), "email", audience.pk.hex)] if audience._state.adding else []
            planned.append(describe_audience(audience, addresses or stand_in))
        return planned

    def save(self) -> None:
        for path, declared in self.to_save:
            with self.diagnostics.reading(*path):
                save_audience(self.lookup.user, declared.audience, declared.values)
                self.namespace.audiences.add(declared.audience)

    def delete(self) -> None:
        for audience in self.to_delete:
            try:
                delete_audience(self.lookup.user, audience)
            except ProtectedError as error:
                used_by = describe_protected(error, self.lookup.user)
                message = f"The audience {audience} is still used outside this namespace. {used_by}"
                raise Conflict(message) from None

    def _plan_entry(self, entry: AudienceEntry, path: KeyPath) -> None:
        name, known = entry.name, self.lookup.by_name(Audience)
        self.diagnostics.require_unique("audience", name, path)
        before = DeclaredAudience.from_stored(known[name]) if name in known else None
        if before and name in self.owners and not self._owns(name):
            raise ConfigError("Another namespace declares this audience.", "name")
        after = _read_audience(entry, before, self.lookup)
        known[name], shown = after.audience, after.entry
        # These two changes would not show in the entry itself.
        if before and before.entry == shown and before.addresses != after.addresses:
            shown["secrets"] = "changed"
        if before and not self._owns(name):
            shown["namespace"] = self.namespace.name
        change = PlannedChange("audience", name, before.entry if before else None, shown)
        if change.fields:
            self.changes.append(change)
            self.to_save.append((path, after))

    def _owns(self, name: str) -> bool:
        return self.owners.get(name) == self.namespace.pk


def _read_audience(
    entry: AudienceEntry, before: DeclaredAudience | None, lookup: NameLookup
) -> DeclaredAudience:
    audience = copy(before.audience) if before else Audience(name=entry.name)
    audience.description, audience.is_fallback = entry.description, entry.is_fallback
    audience.owners, audience.digest = entry.owners, entry.digest and entry.digest.model_dump(mode="json")
    audience.domain = lookup.domain(entry.domains)
    audience.full_clean(["domain"], validate_unique=before is None)
    unmatched = list(before.recipients) if before else []
    recipients = [_read_recipient(given, unmatched, index) for index, given in enumerate(entry.recipients)]
    return DeclaredAudience(audience, recipients)


def _read_recipient(entry: RecipientEntry, unmatched: list[Recipient], index: int) -> Recipient:
    """A masked target from an export means the stored target. Secret options that are left out stay."""
    path, channel = ("recipients", index), entry.channel.lower()
    if channel not in CHANNELS:
        message = f"There is no channel {channel!r}.{suggestion(channel, CHANNELS)}"
        raise ConfigError(message, *path, "channel")
    offered = CHANNELS[channel].options.model_fields
    for key in entry.options.keys() - offered:
        message = f"{channel} has no option {key!r}.{suggestion(key, offered)}"
        raise ConfigError(message, *path, "options", key)
    if variable := re.search(r"\$\{\w+\}", f"{entry.target} {entry.options}"):
        raise ConfigError(f"Only `tocsin monitors apply` reads {variable[0]} from the environment.", *path)
    target, secrets = entry.target, {}
    for stored in unmatched:
        if stored.channel == channel and target in (stored.target, stored.label):
            unmatched.remove(stored)
            target = stored.target
            secrets = {key: stored.options[key] for key in stored.options.keys() - shown_options(stored)}
            break
    try:
        return build_recipient(channel, target, {**secrets, **entry.options})
    except ValidationError as error:
        raise ConfigError(" ".join(error.messages), *path) from None
