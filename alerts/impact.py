"""What an alert's message says of the things downstream."""

from uuid import UUID

from alerts.models import Failure
from audiences.message import Message


def add_impact(messages: list[tuple[Message, list[Failure], set[UUID | None]]]) -> None:
    """Fills in each message's `impact` from its failures, naming only what lies in its monitors' domains.

    A domain of None is the whole account. Runs in the drain, once a batch.
    """
