"""Stores the clicks on Slack's buttons, and carries them out.

Slack waits only three seconds for an answer, so a click is stored first. It is marked as finished in the
transaction that carries it out, and its id is a hash of what identifies it. So it never acts twice.
"""

import logging
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Any, Literal
from uuid import UUID

from django.core.exceptions import PermissionDenied, ValidationError
from django.db import transaction
from django.utils import timezone
from pydantic import AliasChoices, AliasPath, BaseModel, BeforeValidator, Field

from access.gate import visible
from access.ids import derived_id
from access.models import User
from alerts.actions import respond
from alerts.models import Alert, SlackClick
from alerts.reruns import request_rerun
from alerts.slack.identity import user_of
from alerts.slack.refresh_queue import WORKER, queue_refresh
from audiences.channels import slack_buttons as buttons
from audiences.channels.base import Refused, SendFailed
from audiences.channels.slack import tell_privately
from audiences.models import Delivery
from common.db.connections import is_outage
from common.db.locks import ALERTS_LOCK, Lease, claim_due, transaction_lock
from common.time import from_epoch
from common.validation import Conflict
from common.wakeup import wake

logger = logging.getLogger(__name__)

MAX_AGE = timedelta(minutes=5)  # the same as Slack allows for a signature
LEASE = timedelta(minutes=1)
RETRY_SECONDS = 5
CLICKS_AT_ONCE, GATHER_SECONDS = 10, 2
TOO_OLD = "The click is more than five minutes old, or the clock of Tocsin's server is wrong."
REPLAYED = "Tocsin has already received this click, and does not act on it twice."
SlackId = Annotated[str, Field(pattern=r"^[A-Z0-9]{3,32}$")]


class Action(BaseModel):
    name: Literal["acknowledge", "snooze", "close", "rerun"] = Field(alias="action_id")
    delivery_id: Annotated[UUID, BeforeValidator(lambda text: buttons.delivery_of(str(text)))] = Field(
        alias="block_id"
    )
    value: str = Field(
        pattern=r"^[a-z0-9_-]{1,40}$",
        validation_alias=AliasChoices("value", AliasPath("selected_option", "value")),
    )
    at: str = Field(alias="action_ts", pattern=r"^[0-9]{1,10}(\.[0-9]{1,9})?$")


class ClickPayload(BaseModel):
    type: Literal["block_actions"]
    member: SlackId = Field(validation_alias=AliasPath("user", "id"))
    channel: SlackId = Field(
        validation_alias=AliasChoices(AliasPath("container", "channel_id"), AliasPath("channel", "id"))
    )
    action: Action = Field(validation_alias=AliasPath("actions", 0))


def store_click(payload: ClickPayload) -> bool:
    """For a payload that is known to come from Slack. Returns False if the click was stored before."""
    action = payload.action
    fields = {
        "member": payload.member,
        "channel": payload.channel,
        "delivery_id": action.delivery_id,
        "action": action.name,
        "value": action.value,
        "clicked_at": from_epoch(float(action.at)),
    }
    pk = derived_id("slack click", payload.member, action.delivery_id, action.name, action.at)
    is_new = SlackClick.objects.get_or_create(pk=pk, defaults=fields)[1]
    wake(WORKER)
    return is_new


@dataclass
class _ClaimedClick:
    click: SlackClick
    lease: Lease
    user: User | None = None
    refusal: str = ""


def handle_clicks() -> bool:
    """Carries out the oldest clicks. Returns False if none is waiting.

    They share one wait for the alerts lock. On a busy site, a wait for each lets later ones grow too old.
    """
    waiting = SlackClick.objects.filter(finished_at=None).order_by("clicked_at")
    batch, deadline = list[_ClaimedClick | None](), time.monotonic() + GATHER_SECONDS
    while len(batch) < CLICKS_AT_ONCE and (leases := claim_due(waiting, "busy_until", LEASE, limit=1)):
        batch.append(_identify(leases[0]))
        if time.monotonic() > deadline:
            break
    if identified := list(filter(None, batch)):
        with transaction_lock(ALERTS_LOCK):
            finished = [claimed for claimed in identified if _finish(claimed)]
        for claimed in finished:
            if claimed.refusal:
                _tell_of_refusal(claimed.click, claimed.refusal)
    return bool(batch)


def _identify(lease: Lease) -> _ClaimedClick | None:
    """Asks Slack who clicked. None if the click must wait."""
    if (click := lease.row.first()) is None:
        return None
    try:
        if abs(timezone.now() - click.clicked_at) > MAX_AGE:
            raise PermissionDenied(TOO_OLD)
        return _ClaimedClick(click, lease, user_of(click.member))
    except SendFailed as error:
        logger.warning("Slack did not say who clicked, and will be asked again: %s", error)
        wait = min(timedelta(seconds=error.wait or RETRY_SECONDS), MAX_AGE)
        lease.release(timezone.now() + wait)
        return None
    except Refused as error:
        refusal = f"Tocsin cannot find out who you are. {error} Ask an admin to check the Slack app's scopes."
    except PermissionDenied as error:
        refusal = str(error)
    return _ClaimedClick(click, lease, refusal=refusal)


def _finish(claimed: _ClaimedClick) -> bool:
    """Returns False if another worker has taken the click meanwhile."""
    if not claimed.lease.row.filter(finished_at=None).update(finished_at=timezone.now(), user=claimed.user):
        return False
    if claimed.user:
        claimed.refusal = _try_to_act(claimed.user, claimed.click)
    claimed.lease.release(refusal=claimed.refusal)
    return True


def _tell_of_refusal(click: SlackClick, refusal: str) -> None:
    try:
        tell_privately(click.channel, click.member, f"Nothing was changed. {refusal}")
    except (SendFailed, Refused) as error:
        logger.warning("A Slack member was not told why their click was refused: %s", error)


def _try_to_act(user: User, click: SlackClick) -> str:
    """Returns why nothing was changed, or an empty string."""
    delivery = Delivery.objects.select_related("recipient").filter(pk=click.delivery_id).first()
    if not (delivery and delivery.alert_id and Alert.objects.filter(pk=delivery.alert_id).exists()):
        return "This Tocsin has no record of this message. It may be old, or from another installation."
    if (alert := visible(user, Alert).filter(pk=delivery.alert_id).first()) is None:
        return f"Your Tocsin user, {user.get_username()}, may not see this alert."
    # If the click is refused, the message may have been out of date.
    queue_refresh([alert.pk])
    try:
        with transaction.atomic():
            return _act(user, alert, delivery.recipient.fingerprint, click)
    except ValidationError as error:
        return " ".join(error.messages)
    except (PermissionDenied, Conflict) as error:
        return str(error)
    except Exception as error:
        if is_outage(error):
            raise
        logger.exception("Slack click %s raised", click.pk)
        return "Tocsin met an unexpected error, which is in its log."


def _act(user: User, alert: Alert, fingerprint: str, click: SlackClick) -> str:
    notified = alert.state.recipients.get(fingerprint)
    if not (alert.is_open and notified):
        return "This alert is already closed."
    if click.action == buttons.RERUN:
        request_rerun(user, alert, _failure_id(click.value))
        return ""
    # Only for the monitors that paged this channel, even if the user may answer for other teams too.
    changes = _changes(click) | {"monitors": notified.monitor_ids}
    is_unchanged = respond(user, [alert], changes, from_message=True)
    return "Somebody is already dealing with this alert." if is_unchanged else ""


def _changes(click: SlackClick) -> dict[str, Any]:
    if click.action == buttons.ACKNOWLEDGE:
        return {"status": "acknowledged"}
    if click.action == buttons.SNOOZE and click.value.isdecimal():
        return {"snooze_minutes": int(click.value)}
    if click.action == buttons.CLOSE and click.value in buttons.CLOSINGS:
        return {"status": click.value}
    raise ValidationError("Tocsin does not offer that choice.")


def _failure_id(value: str) -> UUID:
    try:
        return UUID(value)
    except ValueError:
        raise ValidationError("Tocsin does not offer that choice.") from None
