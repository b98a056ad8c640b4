"""How each recipient's last message fared."""

from typing import Any

from django.db.models import OuterRef, Prefetch, QuerySet, Subquery

from audiences.models import Delivery, Recipient


def with_last_delivery(recipients: QuerySet[Recipient]) -> QuerySet[Any]:
    """Adds `last_state`, `last_error` and `last_at`, from the newest delivery that was tried."""
    tried = Delivery.objects.filter(recipient=OuterRef("pk")).exclude(finished_at=None, error="")
    newest = tried.filter(tries__gt=0).order_by("-created_at")[:1]
    return recipients.annotate(
        last_state=Subquery(newest.values("state")),
        last_error=Subquery(newest.values("error")),
        last_at=Subquery(newest.values("created_at")),
    )


def recipients_with_last_delivery() -> Prefetch:
    return Prefetch("recipients", with_last_delivery(Recipient.objects.all()))
