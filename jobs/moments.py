"""Decides, by the source's clock alone, whether a success makes up for a failure."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

MAX_KEPT_PER_TARGET = 8
SOME_EARLIER_INTERVAL = datetime.fromtimestamp(0, UTC)


class Moment(NamedTuple):
    """When a subject succeeded or failed, in epoch seconds."""

    started: float  # its run's start
    ended: float
    interval: float | None = None  # the logical date that the run worked on
    target: str = ""  # dbt's target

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


def _redid_earlier_work(success: Moment, failure: Moment) -> bool:
    if success.interval is None:
        return False
    # A run with no logical date worked on the present, which only a declared backfill is sure to precede.
    return success.interval == 0 if failure.interval is None else success.interval < failure.interval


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
