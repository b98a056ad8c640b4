"""Decides, by the source's clock alone, whether a success makes up for a failure."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

DAY = 24 * 3600
MAX_KEPT_PER_TARGET = 8
SOME_EARLIER_INTERVAL = datetime.fromtimestamp(0, UTC)


class Moment(NamedTuple):
    """When a subject succeeded or failed, in epoch seconds."""

    started: float  # its run's start
    ended: float
    interval: float | None = None  # the logical date that the run worked on
    target: str = ""  # dbt's target
    is_backfill: bool = False

    @classmethod
    def at(cls, moment: datetime) -> "Moment":
        return cls(moment.timestamp(), moment.timestamp())


def recovers(success: Moment, failure: Moment) -> bool:
    """Overlapping runs prove nothing, so the success must start no sooner and end later."""
    return (
        success.target == failure.target
        and success.started >= failure.started
        and success.ended >= failure.ended
        and success[:2] != failure[:2]
        and not _redid_earlier_work(success, failure)
    )


def is_over_on_arrival(failure: Moment, successes: Iterable[Sequence[Any]], arrived_at: datetime) -> bool:
    """One success with a date far in the future must not hide every failure until that date."""
    for stored in successes:
        success = Moment(*stored)
        if recovers(success, failure) and not failure.ended < arrived_at.timestamp() + DAY < success.ended:
            return True
    return False


def supersedes(definition: Moment, failure: Moment) -> bool:
    """Whether a list of the job's tasks is newer than the failure. An old interval may rerun old code."""
    return (
        definition.target == failure.target
        and definition.started > failure.ended
        and not _redid_earlier_work(definition, failure)
    )


def _redid_earlier_work(success: Moment, failure: Moment) -> bool:
    if success.interval is None:
        return False
    if failure.interval is None:
        # A run with no logical date worked on the present, which only a declared backfill is sure to precede.
        return success.is_backfill or success.interval == 0
    return success.interval < failure.interval


def latest(first: Moment, second: Moment) -> Moment:
    """A moment that is recovered only when both are."""
    intervals = [moment.interval for moment in (first, second) if moment.interval]
    return Moment(
        max(first.started, second.started),
        max(first.ended, second.ended),
        max(intervals, default=0 if first.interval == second.interval == 0 else None),
        first.target,
    )


def with_success(stored: Iterable[Sequence[Any]], new: Moment) -> list[Moment]:
    """The successes worth keeping: each could recover some failure that the others could not."""
    known = [Moment(*moment) for moment in stored]
    if any(moment == new or recovers(moment, new) for moment in known):
        return known
    kept = [moment for moment in known if not recovers(new, moment)] + [new]
    same = sorted((moment for moment in kept if moment.target == new.target), key=lambda moment: moment[:2])
    if len(same) > MAX_KEPT_PER_TARGET:
        # A backfill piles these up. The first is the regular schedule's; the last are the newest.
        kept.remove(same[1])
    return kept
