"""Checks and stores recipients, for audiences and for people's own addresses."""

from collections.abc import Iterable, Mapping
from typing import Any

from django.core.exceptions import ValidationError
from pydantic import SecretStr

from access.ids import derived_id
from access.validation import validated
from audiences.channels import CHANNELS
from audiences.models import Audience, Recipient


def build_recipient(channel: str, target: str, options: Mapping[str, Any] | None = None) -> Recipient:
    """An unsaved recipient, or a `ValidationError`."""
    if channel not in CHANNELS:
        raise ValidationError(f"There is no channel {channel!r}. Choose from {', '.join(CHANNELS)}.")
    kind = CHANNELS[channel]
    settings = {
        name: value.get_secret_value() if isinstance(value, SecretStr) else value
        for name, value in validated(kind.options, options or {}, "options")
    }
    target = kind.clean(target.strip(), settings)
    return Recipient(
        channel=channel,
        target=target,
        options=settings,
        label=kind.label(target)[:400],
        fingerprint=derived_id(channel, target).hex,
    )


def set_recipients(audience: Audience, wanted: Iterable[Mapping[str, Any]]) -> list[Recipient]:
    """Makes the audience's recipients those listed as `{channel, target, options}`, and returns the new ones.

    A target given as it is shown, with its secret masked, means the stored one. Options left out stay.
    """
    unmatched, added = list(audience.recipients.all()), []
    for number, entry in enumerate(wanted, 1):
        channel, target = entry["channel"], entry["target"]
        old = next((r for r in unmatched if r.channel == channel and target in (r.target, r.label)), None)
        options = {**(old.options if old else {}), **(entry.get("options") or {})}
        try:
            new = build_recipient(channel, old.target if old else target, options)
        except ValidationError as error:
            raise ValidationError(
                {"recipients": [f"Recipient {number}: {m}" for m in error.messages]}
            ) from None
        new.audience = audience
        if old:
            unmatched.remove(old)
            new.pk, new._state.adding = old.pk, False
        else:
            added.append(new)
        new.save()
    for old in unmatched:
        old.audience = None
        old.save(update_fields=["audience"])
    return added


def shown_options(recipient: Recipient) -> dict[str, Any]:
    parsed = CHANNELS[recipient.channel].options.model_validate(recipient.options)
    return {name: value for name, value in parsed if not isinstance(value, SecretStr | None)}


def personal_recipients(addresses: Iterable[tuple[str, str]]) -> dict[tuple[str, str], Recipient]:
    """Stored recipients for (channel, address) pairs that belong to no audience. Bad addresses are left out."""
    found = {}
    for channel, address in set(addresses):
        try:
            recipient = found[channel, address] = build_recipient(channel, address)
        except ValidationError:
            continue
        recipient.pk = derived_id("personal", recipient.fingerprint)
    known = set(Recipient.objects.filter(pk__in=[r.pk for r in found.values()]).values_list("pk", flat=True))
    Recipient.objects.bulk_create([r for r in found.values() if r.pk not in known], ignore_conflicts=True)
    return found
