"""Warnings for a monitor that does less than it seems to.

There are three sorts: its stored row is damaged, it notifies nobody, or its kind finds that something
it names matches nothing.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any
from uuid import UUID

from django.db.models import Q, QuerySet

from access.config_cache import cached_config
from audiences.models import Recipient
from common.db.id_filters import with_ids
from jobs.models import Job
from monitors.config import build_monitor_config, current_monitor_config
from monitors.editing import group_by_kind
from monitors.models import Monitor, MonitorAudience
from monitors.spec import FIRST_TRIAGE, Triage

# Above either number, lists show the warnings that `review_monitors` stored, because finding them is slow.
LIVE_JOBS, LIVE_MONITORS = 2000, 100
UNOWNED_GO_NOWHERE = "If no audience answers for a failure's owner, this monitor notifies nobody."


def warnings_for(monitor: Monitor) -> list[str]:
    """The current warnings of one stored monitor. It reads no other monitor, so that a save stays fast."""
    row = Monitor.objects.filter(pk=monitor.pk)
    unreadable = build_monitor_config(row, []).unreadable if monitor.drop_unreadable().was_unreadable else {}
    return _combine([monitor], unreadable, _find_reasons_to_notify_nobody(row), use_stored=False)[monitor.pk]


def warnings_by_monitor(monitors: Sequence[Monitor]) -> dict[UUID, list[str]]:
    """The warnings of a page of monitors. In a large installation they can be a minute old."""
    unreadable = current_monitor_config().unreadable
    return _combine(monitors, unreadable, monitors_notifying_nobody(), is_large_installation())


def monitors_with_warnings(monitors: QuerySet[Monitor]) -> list[tuple[Monitor, list[str]]]:
    """The enabled monitors that have a warning, sorted by name."""
    enabled = monitors.filter(status=Monitor.Status.ENABLED).order_by("name", "id")
    unreadable, reasons = current_monitor_config().unreadable, monitors_notifying_nobody()
    if use_stored := is_large_installation():
        has_warning = with_ids({*reasons, *map(UUID, unreadable)}) | ~Q(stored_warnings=[])
        enabled = enabled.filter(has_warning).only("name", "stored_warnings")
    warnings = _combine(rows := list(enabled), unreadable, reasons, use_stored)
    return [(monitor, warnings[monitor.pk]) for monitor in rows if warnings[monitor.pk]]


def review_monitors() -> None:
    """A periodic task that keeps `Monitor.stored_warnings` up to date."""
    if is_large_installation():
        warnings = _ask_kinds(monitors := list(Monitor.objects.all()))
        for monitor in monitors:
            if warnings[monitor.pk] != monitor.stored_warnings:
                unedited = Monitor.objects.filter(pk=monitor.pk, version=monitor.version)
                unedited.update(stored_warnings=warnings[monitor.pk])


def is_large_installation() -> bool:
    return len(current_monitor_config().policies) > LIVE_MONITORS or Job.objects.all()[LIVE_JOBS:].exists()


@cached_config
def monitors_notifying_nobody() -> dict[UUID, str]:
    """The reason, by monitor id."""
    return _find_reasons_to_notify_nobody(Monitor.objects.all())


def audiences_with_recipients() -> set[UUID]:
    return set(Recipient.objects.exclude(audience=None).order_by().values_list("audience", flat=True))


def why_nobody_is_notified(
    priority: str, links: Sequence[Any], with_recipients: Collection[UUID], routes_to_owners: bool
) -> str:
    """Empty if somebody is notified. `with_recipients` has the ids of the audiences that are not empty."""
    reason = _why_own_audiences_hear_nothing(priority, links, with_recipients)
    return UNOWNED_GO_NOWHERE if reason and routes_to_owners else reason


def _why_own_audiences_hear_nothing(
    priority: str, links: Sequence[Any], with_recipients: Collection[UUID]
) -> str:
    if not links:
        return "It has no audience, so it notifies nobody."
    if not (usable := [link for link in links if link.audience_id in with_recipients]):
        return "None of its audiences has a recipient, so it notifies nobody."
    triage = FIRST_TRIAGE.get(priority, Triage.NOT_TRIAGED)
    if all(link.triage_priorities and triage not in link.triage_priorities for link in usable):
        return (
            f"No recipient accepts the first triage priority ({triage.label.lower()}) of its alerts, "
            "so it notifies nobody until someone changes an alert's triage priority."
        )
    return ""


def _combine(
    monitors: Sequence[Monitor], unreadable: Mapping[str, str], reasons: Mapping[UUID, str], use_stored: bool
) -> dict[UUID, list[str]]:
    of_kinds = (
        {monitor.pk: monitor.stored_warnings for monitor in monitors} if use_stored else _ask_kinds(monitors)
    )
    return {
        pk: list(filter(None, [unreadable.get(str(pk)), reasons.get(pk), *warnings]))
        for pk, warnings in of_kinds.items()
    }


def _ask_kinds(monitors: Sequence[Monitor]) -> dict[UUID, list[str]]:
    return {
        monitor.pk: warnings
        for kind, of_kind in group_by_kind(monitors).items()
        for monitor, warnings in zip(of_kind, kind.find_warnings(of_kind), strict=True)
    }


def _find_reasons_to_notify_nobody(monitors: QuerySet[Monitor]) -> dict[UUID, str]:
    links, with_recipients = defaultdict(list), audiences_with_recipients()
    for link in MonitorAudience.objects.filter(monitor__in=monitors).values_list(
        "monitor", "audience_id", "triage_priorities", named=True
    ):
        links[link.monitor].append(link)
    return {
        pk: reason
        for pk, priority, is_routed in monitors.values_list("pk", "priority", "route_to_owners")
        if (reason := why_nobody_is_notified(priority, links[pk], with_recipients, is_routed))
    }
