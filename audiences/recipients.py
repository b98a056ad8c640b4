"""Turns addresses into recipients. Alerts, subscriptions, owner notices and system notices all use this."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import OuterRef, Prefetch, Q, Subquery
from pydantic import SecretStr

from access.ids import derived_id
from access.models import AnyUser
from audiences.channels import CHANNELS
from audiences.models import Delivery, Recipient
from common.formatting import absolute_url
from common.validation import parse_json_field
from tocsin.shared.masking import MASK

Address = tuple[str, str]  # channel and target
# The channels on which a user can have an address, in order of preference, with the `User` field for each.
PROFILE_FIELDS = {"email": "email", "slack": "slack_member_id", "sms": "phone"}


def build_recipient(channel: str, target: str, options: Mapping[str, Any] | None = None) -> Recipient:
    """Returns an unsaved recipient, or raises `ValidationError`."""
    if channel not in CHANNELS:
        raise ValidationError(f"There is no channel {channel!r}. Choose from {', '.join(CHANNELS)}.")
    if MASK in target:
        raise ValidationError("This target is masked, and matches no stored one. Give it in full.")
    cleaned_options = all_options(channel, options or {})
    target = CHANNELS[channel].clean(target.strip(), cleaned_options)
    return Recipient(
        channel=channel,
        target=target,
        options=cleaned_options,
        label=CHANNELS[channel].label(target)[:400],
        fingerprint=derived_id(channel, target).hex,
    )


def all_options(channel: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options with their secrets, and with the default of each one that is left out."""
    return {
        name: value.get_secret_value() if isinstance(value, SecretStr) else value
        for name, value in parse_json_field(CHANNELS[channel].options, options, "options")
    }


@lru_cache(10_000)
def valid_target(channel: str, target: str) -> str | None:
    """The target in its normal form, such as a lower-case email address. None if it is not valid."""
    try:
        return build_recipient(channel, target).target
    except ValidationError:
        return None


def own_addresses(user: AnyUser) -> dict[str, str]:
    """The addresses in a user's profile, by channel."""
    return {channel: target for channel, field in PROFILE_FIELDS.items() if (target := getattr(user, field))}


def personal_recipients(addresses: Iterable[Address]) -> dict[Address, Recipient]:
    """Gets or creates a recipient outside any audience for each address. Leaves out invalid addresses."""
    recipients = {}
    for address in set(addresses):
        with suppress(ValidationError):
            recipient = recipients[address] = build_recipient(*address)
            recipient.pk = derived_id("personal", recipient.fingerprint)
    by_id = {recipient.pk: recipient for recipient in recipients.values()}
    stored = set(Recipient.objects.filter(pk__in=by_id).values_list("pk", flat=True))
    Recipient.objects.bulk_create([by_id[pk] for pk in by_id.keys() - stored], ignore_conflicts=True)
    return recipients


def callback_url(recipient: Recipient) -> str:
    """The URL to which PagerDuty can post what people do with an incident. Empty for other channels."""
    return absolute_url(f"/hooks/pagerduty/{recipient.pk}") if recipient.channel == "pagerduty" else ""


def shown_options(recipient: Recipient) -> dict[str, Any]:
    """The recipient's options without its secrets."""
    parsed = CHANNELS[recipient.channel].options.model_validate(recipient.options)
    return {name: value for name, value in parsed if not isinstance(value, SecretStr | None)}


def recipients_with_last_delivery() -> Prefetch:
    """Prefetches audiences' recipients, with `last_state`, `last_error` and `last_at` of their last send."""
    has_result = Q(error__gt="") | Q(tries__gt=0, finished_at__isnull=False)
    tried = Delivery.objects.filter(has_result, recipient=OuterRef("pk"))
    newest = tried.order_by("-created_at")[:1]
    recipients = Recipient.objects.annotate(
        last_state=Subquery(newest.values("state")),
        last_error=Subquery(newest.values("error")),
        last_at=Subquery(newest.values("created_at")),
    )
    return Prefetch("recipients", recipients)
