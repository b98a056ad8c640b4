"""Takes volume rules' breaches into alerts, and their recoveries out."""

from datetime import datetime

from access.ids import derived_id
from access.links import absolute
from alerts.grouping import Sighting
from alerts.judging import place
from alerts.ledger import Ledger
from alerts.models import Alert, AlertMonitor, Failure
from alerts.models.alert import OPEN_STATUSES
from jobs.conditions import Condition
from jobs.moments import Moment
from monitors.matching import MATCHED
from monitors.models.volume import VolumeResult, VolumeRule, VolumeState
from monitors.rulebook import current_rulebook


def place_results(runs: dict[VolumeRule, list[VolumeResult]], now: datetime) -> None:
    """Each rule comes with all of its tables. Call under the alerts lock."""
    sightings = [
        Sighting(_failure(rule, result, now), repeat=rule.spec.repeat(result.breaches))
        for rule, results in runs.items()
        for result in results
        if result.state == VolumeState.BREACHED and rule.is_enabled
    ]
    links = AlertMonitor.objects.filter(
        monitor__in=[rule.monitor_id for rule in runs], status__in=OPEN_STATUSES
    )
    alerts = list(Alert.objects.filter(pk__in=links.values("alert")))
    if not (sightings or alerts):
        return
    ledger = Ledger(current_rulebook(), alerts, now, {each.failure.origin for each in sightings})
    for sighting in sightings:
        ledger.failures[sighting.failure.pk] = sighting.failure
        place(ledger.board, sighting, now)
    # A table that could not be judged stays in its alert. One that left the rule no longer holds it open.
    held = {
        str(rule.monitor_id): {str(each.table_id) for each in results if each.state != VolumeState.PASSING}
        for rule, results in runs.items()
    }
    for alert in alerts:
        for monitor_id in alert.state.watches.keys() & held.keys():
            for origin in alert.state.origins - held[monitor_id]:
                ledger.board.succeed(origin, "", _moment(monitor_id, now))
    ledger.board.settle(now)
    ledger.save()


def _moment(monitor_id: str, now: datetime) -> Moment:
    # With the rule as its target, one rule's pass cannot recover another's breach of the same table.
    return Moment.at(now)._replace(target=monitor_id)


def _failure(rule: VolumeRule, result: VolumeResult, now: datetime) -> Failure:
    monitor_id = str(rule.monitor_id)
    return Failure(
        id=derived_id(result.pk, now),
        measured_table_id=result.table_id,
        table=result.table.full_name,
        condition=Condition.VOLUME_BREACH.value,
        error=result.sentence,
        url=absolute(rule.monitor.get_absolute_url()),
        occurred_at=now,
        arrived_at=now,
        source_moment=_moment(monitor_id, now),
        verdicts={monitor_id: MATCHED},
    )
