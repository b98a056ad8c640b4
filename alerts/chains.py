"""Tells causes from effects among the troubles of a `root_cause` alert. Pure: no database, no clock."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from alerts.models import Alert
from alerts.state import Trouble, Watch
from jobs.conditions import WARNING


@dataclass(frozen=True)
class Kin:
    """The jobs whose open alert a failure joins in the `root_cause` mode."""

    upstream: frozenset[str] = frozenset()
    same_chain: frozenset[str] = frozenset()  # whose run started, or was started by, the failed run
    downstream: frozenset[str] = frozenset()  # which failed after this did, and reported sooner


NO_KIN = Kin()


def chain_to_join(
    origin: str, kin: Kin, watches_of: Callable[[str], Iterable[tuple[Alert, Watch]]]
) -> Alert | None:
    """The oldest alert in which the origin itself is failing, or else a cause of it, or else an effect."""
    for relatives in ({origin}, kin.same_chain | kin.upstream, kin.downstream):
        candidates = [
            alert
            for relative in relatives
            for alert, watch in watches_of(relative)
            if alert.mode == "root_cause"
            and any(
                trouble.origin == relative and (relative == origin or trouble.severity > WARNING)
                for trouble in watch.troubles.values()
            )
        ]
        if candidates:
            return min(candidates, key=lambda alert: alert.opened_at)
    return None


def place_in_chain(alert: Alert, seen: Trouble, known: Trouble | None, kin: Kin) -> bool:
    """Notes the trouble's causes, or that it is the cause of others. Returns whether it speaks for itself."""
    if known and not known.is_effect:
        return True
    troubles, relatives = _troubles(alert), kin.upstream | kin.same_chain
    blamed = {root for each in troubles if each.origin in relatives for root in (each.origin, *each.causes)}
    seen.causes = sorted(blamed.union(known.causes if known else ()) & _roots(alert) - {seen.origin})
    seen.shares_run = bool(kin.same_chain or (known and known.shares_run))
    if seen.causes:
        return False
    effects = [each for each in troubles if not kin.downstream.isdisjoint([each.origin, *each.causes])]
    for effect in effects:
        effect.causes = [seen.origin]
    return not effects


def unexplained_effects(alert: Alert) -> list[tuple[Watch, str, Trouble]]:
    """The effects whose causes have all recovered, each with its watch and its key there."""
    roots = _roots(alert)
    return [
        (watch, key, trouble)
        for watch in alert.state.watches.values()
        for key, trouble in watch.troubles.items()
        if trouble.causes and roots.isdisjoint(trouble.causes)
    ]


def _troubles(alert: Alert) -> list[Trouble]:
    return [trouble for watch in alert.state.watches.values() for trouble in watch.troubles.values()]


def _roots(alert: Alert) -> set[str]:
    """The origins that fail on their own account. A warning breaks nothing, so it explains nothing."""
    return {each.origin for each in _troubles(alert) if each.severity > WARNING and not each.is_effect}
