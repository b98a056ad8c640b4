"""Finds the failing jobs that may have caused a failure, for the `root_cause` mode."""

from uuid import UUID

from alerts.grouping import Kin
from alerts.models import Alert, Failure
from jobs.recording import Change


def kin_of(failures: list[tuple[Change, Failure]], open_chains: list[Alert]) -> dict[UUID, Kin]:
    """By failure id. Only jobs failing in `open_chains`, or in this same batch, need be named."""
    return {}
