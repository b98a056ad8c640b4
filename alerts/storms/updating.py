from django.utils import timezone

from access.locks import exclusively
from alerts.ledger import LOCK
from alerts.models.storm import Storm
from alerts.storms.summarising import summarise
from audiences.outbox import enqueue


def update_storms() -> None:
    """Sends the summaries whose time has come."""
    now = timezone.now()
    due = Storm.objects.filter(due_at__lte=now)
    if due.exists():
        with exclusively(LOCK):
            enqueue(summarise(list(due), now))
