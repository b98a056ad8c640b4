"""Entries of `montecarlo.audiences`, from YAML and back. Secrets go in and never come out."""

import re
from copy import copy
from dataclasses import dataclass
from typing import Any

from django.core.exceptions import ValidationError

from audiences.channels import CHANNELS
from audiences.models import Audience, Recipient
from audiences.recipients import build_recipient, shown_options
from monitors.code.directory import Directory
from monitors.code.findings import Misfit, suggestion
from monitors.code.monitor_entries import without_defaults
from monitors.code.spec import AudienceEntry, RecipientEntry


@dataclass
class DeclaredAudience:
    audience: Audience
    recipients: list[Recipient]

    @classmethod
    def stored(cls, audience: Audience) -> "DeclaredAudience":
        return cls(audience, list(audience.recipients.all()))

    @property
    def values(self) -> dict[str, Any]:
        """As `save_audience` takes them."""
        own = {key: getattr(self.audience, key) for key in ("name", "description", "domain", "is_fallback")}
        return {**own, "recipients": self.addresses}

    @property
    def addresses(self) -> list[dict[str, Any]]:
        return [{"channel": r.channel, "target": r.target, "options": r.options} for r in self._in_order]

    @property
    def entry(self) -> dict[str, Any]:
        return without_defaults(
            name=self.audience.name,
            description=self.audience.description,
            domains=[self.audience.domain.name] if self.audience.domain else [],
            is_fallback=self.audience.is_fallback,
            recipients=[
                without_defaults(channel=r.channel, target=r.label, options=shown_options(r))
                for r in self._in_order
            ],
        )

    @property
    def _in_order(self) -> list[Recipient]:
        return sorted(self.recipients, key=lambda r: (r.channel, r.label, r.fingerprint))


def read_audience(
    entry: AudienceEntry, before: DeclaredAudience | None, directory: Directory
) -> DeclaredAudience:
    audience = copy(before.audience) if before else Audience(name=entry.name)
    audience.description, audience.is_fallback = entry.description, entry.is_fallback
    audience.domain = directory.domain(entry.domains)
    audience.full_clean(["domain"], validate_unique=before is None)
    unmatched = list(before.recipients) if before else []
    recipients = [_read_recipient(each, unmatched, index) for index, each in enumerate(entry.recipients)]
    return DeclaredAudience(audience, recipients)


def _read_recipient(entry: RecipientEntry, unmatched: list[Recipient], index: int) -> Recipient:
    """A target written as exports mask it means the stored one, and secrets left out stay."""
    path, channel = ("recipients", index), entry.channel.lower()
    if channel not in CHANNELS:
        raise Misfit(f"There is no channel {channel!r}.{suggestion(channel, CHANNELS)}", *path, "channel")
    offered = CHANNELS[channel].options.model_fields
    for key in entry.options.keys() - offered:
        raise Misfit(f"{channel} has no option {key!r}.{suggestion(key, offered)}", *path, "options", key)
    if variable := re.search(r"\$\{\w+\}", f"{entry.target} {entry.options}"):
        raise Misfit(f"Only `tocsin monitors apply` reads {variable[0]} from the environment.", *path)
    old = next((r for r in unmatched if r.channel == channel and entry.target in (r.target, r.label)), None)
    secrets = {}
    if old:
        unmatched.remove(old)
        secrets = {key: old.options[key] for key in old.options.keys() - shown_options(old)}
    try:
        return build_recipient(channel, old.target if old else entry.target, {**secrets, **entry.options})
    except ValidationError as error:
        raise Misfit(" ".join(error.messages), *path) from None
