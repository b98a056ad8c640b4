"""Tells subscribers of a rule's results, and its failure audiences when it cannot measure."""

from collections.abc import Mapping
from datetime import datetime

from access.links import absolute
from audiences.message import Item, Link, Message
from audiences.outbox import tell
from audiences.reports.checking import record_table_check
from monitors.models.volume import VolumeResult, VolumeRule, VolumeState

MAX_LISTED = 50
_CHECKS = {
    VolumeState.PASSING.value: "passed",
    VolumeState.BREACHED.value: "failed",
    VolumeState.COULD_NOT_MEASURE.value: "errored",
    VolumeState.NO_DATA.value: "errored",
}


def report_changes(
    rule: VolumeRule, results: list[VolumeResult], before: Mapping[VolumeResult, str], now: datetime
) -> None:
    """`before` has each result's earlier state. Only a change is news."""
    monitor = rule.monitor
    for result in results:
        if result.state != before[result] and result.state in _CHECKS:
            record_table_check(
                result.table,
                name=monitor.name,
                outcome=_CHECKS[result.state],
                occurrence=f"{monitor.pk} {now.isoformat()}",
                detail=result.sentence,
                url=monitor.get_absolute_url(),
            )
    failing = [result for result in results if result.state == VolumeState.COULD_NOT_MEASURE]
    failed = {result for result in results if before[result] == VolumeState.COULD_NOT_MEASURE}
    if set(failing) - failed or (failed and not failing):
        audiences = list(monitor.failure_audiences.all())
        if not audiences and rule.spec.notify_run_failure:
            audiences = [link.audience for link in monitor.audience_links.filter(escalate_after_minutes=None)]
        order = int((now - monitor.created_at).total_seconds())
        tell(audiences, _message(rule, failing), topic=f"measuring {monitor.pk}", sequence=order)


def _message(rule: VolumeRule, failing: list[VolumeResult]) -> Message:
    monitor, url = rule.monitor, absolute(rule.monitor.get_absolute_url())
    listed = failing[:MAX_LISTED]
    return Message(
        type="monitor.failed" if failing else "monitor.recovered",
        title=f"{monitor.name} {'could not measure' if failing else 'measures again'}",
        summary="Until it can, these tables are not watched." if failing else "",
        facts={"Warehouse": rule.warehouse.name},
        items=[Item(title=result.table.full_name, error=result.detail) for result in listed],
        omitted=len(failing) - len(listed),
        links=[Link(label="Open the rule", url=url)],
        severity="warning",
        action="page" if failing else "resolve",
        data={
            "monitor": {"id": monitor.pk, "name": monitor.name, "url": url},
            "tables": [{"table": result.table.full_name, "error": result.detail} for result in listed],
        },
    )
