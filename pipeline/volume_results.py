"""Stores what volume rules found, with the alerts, checks and messages that follow, in one commit."""

from datetime import datetime

from django.utils import timezone

from access.bulk import upsert
from access.locks import exclusively
from alerts.breaches import place_results
from alerts.ledger import LOCK
from monitors.models.volume import VolumeResult, VolumeRule, VolumeState, most_pressing
from monitors.volume.evaluating import Outcome
from monitors.volume.reporting import report_changes
from monitors.volume.timetable import next_measurement

Runs = dict[VolumeRule, list[VolumeResult]]
_RULE_FIELDS = ["state", "last_run_at", "scheduled_at", "due_at", "requested_at", "told_of_trouble"]
_RESULT_FIELDS = ["state", "reported_state", "since", "detail", "value", "trains_until", "breaches"]


def commit_results(runs: Runs, outcomes: dict[VolumeResult, Outcome], started: datetime) -> None:
    with exclusively(LOCK):
        now, ran = timezone.now(), {}
        current = VolumeRule.objects.select_for_update().filter(pk__in=[rule.pk for rule in runs])
        marks = {pk: rest for pk, *rest in current.values_list("pk", "requested_at", "due_at", "last_run_at")}
        # A rule that was edited, deleted or run meanwhile is left as it now is.
        runs = {r: runs[r] for r in runs if marks.get(r.pk, [])[1:] == [r.due_at, r.last_run_at]}
        for rule, results in runs.items():
            served = rule.requested_at if rule.requested_at and rule.requested_at <= started else None
            rule.requested_at = None if marks[rule.pk][0] == served else marks[rule.pk][0]
            if served or (rule.scheduled_at and rule.scheduled_at <= started):
                rule.last_run_at, ran[rule] = now, results
            for result in results:
                # A measurement between runs judges nothing, but shows a new rule when it will.
                is_new = result.state == VolumeState.PENDING
                if rule in ran or (is_new and outcomes[result].state == VolumeState.TRAINING):
                    _apply(result, outcomes[result], now)
            rule.state = most_pressing(result.state for result in results)
            _plan(rule, started)
        report_changes({rule: results for rule, results in ran.items() if rule.is_enabled}, now)
        upsert(list(runs), _RULE_FIELDS)
        upsert([result for results in runs.values() for result in results], _RESULT_FIELDS)
        place_results(ran, now)


def _apply(result: VolumeResult, outcome: Outcome, now: datetime) -> None:
    if result.state != outcome.state:
        result.state, result.since = outcome.state, now
    result.detail, result.value, result.trains_until = outcome.detail, outcome.value, outcome.trains_until
    if outcome.state == VolumeState.BREACHED and result.rule.is_enabled:
        result.breaches += 1
    elif outcome.state == VolumeState.PASSING:
        result.breaches = 0


def _plan(rule: VolumeRule, now: datetime) -> None:
    """Missed runs are not made up for: a size cannot be measured afterwards."""
    timetable, (step, count) = rule.spec.timetable, rule.spec.comparison.grid
    is_connected = rule.warehouse and rule.warehouse.is_connected
    rule.scheduled_at = next_measurement(timetable, 0, 0, now)
    rule.due_at = next_measurement(timetable, step, count if is_connected else 0, now)
