"""Takes deliveries from the outbox, sends them concurrently, and records each one's fate."""

import logging
import random
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from datetime import datetime, timedelta
from typing import Any

from django.db.models import Exists, F, OuterRef
from django.utils import timezone

from access.bulk import upsert
from access.locks import exclusively
from access.text import clean_error
from audiences.channels import CHANNELS
from audiences.channels.base import Envelope, Refused, SendFailed
from audiences.message import Message
from audiences.models import Delivery, Recipient

logger = logging.getLogger(__name__)

LEASE = timedelta(seconds=60)
GIVE_UP_AFTER = timedelta(days=3)
FIRST_WAIT, LONGEST_WAIT = 5, 15 * 60
MAX_IN_FLIGHT = 256
PENDING = Delivery.State.PENDING
Receipt = dict[str, Any]


class Sender:
    """Only `step` touches the database. The threads only send."""

    def __init__(self, on_finish: Callable[[], None] = lambda: None) -> None:
        self.on_finish = on_finish
        self.threads = ThreadPoolExecutor(MAX_IN_FLIGHT, "send")
        self.in_flight: dict[Future[Receipt], Delivery] = {}

    def step(self, *, claim: bool = True) -> bool:
        """Records finished sends and starts due ones. Returns whether it did anything."""
        now = timezone.now()
        finished = [future for future in self.in_flight if future.done()]
        if not finished and not (
            claim and Delivery.objects.filter(state=PENDING, next_try_at__lte=now).exists()
        ):
            return False
        with exclusively("outbox"):
            self._record(finished, now)
            busy = Counter(
                delivery.lane for future, delivery in self.in_flight.items() if future not in finished
            )
            claimed = self._claim(busy, now) if claim else []
            recipients = Recipient.objects.in_bulk({delivery.recipient_id for delivery in claimed})
            receipts = _first_receipts(claimed)
        # Only now, so that a failed commit leaves them to be recorded by the next step.
        for future in finished:
            del self.in_flight[future]
        for delivery in claimed:
            future = self.threads.submit(
                send_one, delivery, recipients[delivery.recipient_id], receipts.get(delivery.thread, {})
            )
            self.in_flight[future] = delivery
            future.add_done_callback(lambda _: self.on_finish())
        return bool(finished or claimed)

    def finish(self, seconds: float) -> None:
        """Lets sends under way end, so that a clean stop repeats no message."""
        wait(self.in_flight, seconds)
        self.step(claim=False)

    def _claim(self, busy: Counter[str], now: datetime) -> list[Delivery]:
        earlier = Delivery.objects.filter(
            thread=OuterRef("thread"), sequence__lt=OuterRef("sequence"), state=PENDING
        )
        due = (
            Delivery.objects.filter(~Exists(earlier), state=PENDING, next_try_at__lte=now)
            .exclude(lane__in=[lane for lane, count in busy.items() if count >= _concurrency(lane)])
            .order_by("next_try_at")
        )
        sending = {delivery.pk for future, delivery in self.in_flight.items() if not future.done()}
        chosen = []
        for pk, lane in due.values_list("pk", "lane")[: min(64, MAX_IN_FLIGHT - busy.total())]:
            if busy[lane] < _concurrency(lane) and pk not in sending:
                busy[lane] += 1
                chosen.append(pk)
        claimed = Delivery.objects.filter(pk__in=chosen)
        claimed.update(next_try_at=now + LEASE, tries=F("tries") + 1)
        return list(claimed)

    def _record(self, finished: list[Future[Receipt]], now: datetime) -> None:
        for future in finished:
            delivery, error = self.in_flight[future], future.exception()
            if error is None:
                delivery.state, delivery.receipt, delivery.error = (
                    Delivery.State.SENT.value,
                    future.result(),
                    "",
                )
            else:
                delivery.error = clean_error(str(error))
                delivery.next_try_at = now + retry_wait(delivery.tries, getattr(error, "wait", None))
                if isinstance(error, Refused) or (
                    now - delivery.created_at > GIVE_UP_AFTER and delivery.tries > 1
                ):
                    delivery.state = Delivery.State.UNDELIVERABLE.value
            delivery.finished_at = None if delivery.state == PENDING else now
        upsert(
            [self.in_flight[future] for future in finished],
            ["state", "receipt", "error", "next_try_at", "finished_at"],
        )


def send_due() -> None:
    """Sends everything that is due, and returns when each send has ended."""
    sender = Sender()
    while sender.step() or sender.in_flight:
        wait(sender.in_flight)
    sender.threads.shutdown()


def retry_wait(tries: int, asked: float | None) -> timedelta:
    backoff = min(FIRST_WAIT * 2 ** min(tries - 1, 10) * random.uniform(1, 1.2), LONGEST_WAIT)
    return timedelta(seconds=backoff if asked is None else min(max(asked, 1), GIVE_UP_AFTER.total_seconds()))


def _concurrency(lane: str) -> int:
    return CHANNELS[lane.partition(":")[0]].concurrency


def _first_receipts(deliveries: list[Delivery]) -> dict[str, Receipt]:
    threads = {delivery.thread for delivery in deliveries if delivery.thread and delivery.sequence}
    sent = Delivery.objects.filter(thread__in=threads, state=Delivery.State.SENT).order_by("-sequence")
    return {thread: receipt for thread, receipt in sent.values_list("thread", "receipt") if receipt}


def send_one(delivery: Delivery, recipient: Recipient, first_receipt: Receipt) -> Receipt:
    try:
        message = Message.model_validate(delivery.message)
        if not recipient.options.get("include_errors", True):
            for item in message.items:
                item.error = ""
            message.data = _without_errors(message.data)
        envelope = Envelope(
            delivery.pk,
            delivery.created_at,
            recipient.target,
            recipient.options,
            message,
            delivery.thread,
            first_receipt,
        )
        return CHANNELS[recipient.channel].send(envelope)
    except (SendFailed, Refused):
        raise
    except Exception as error:
        logger.exception("Sending delivery %s raised", delivery.pk)
        raise SendFailed(f"{type(error).__name__}: {error}") from error


def _without_errors(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: "" if key == "error" else _without_errors(value) for key, value in data.items()}
    return [_without_errors(value) for value in data] if isinstance(data, list) else data
