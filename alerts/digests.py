"""Daily digests: an audience's low-priority alerts, in one message a day.

The alert engine does not notify a route that has a digest, so no message waits in the outbox. The digest is
written from the alerts when it is due. An alert that stops being low priority is paged like any other.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any
from uuid import UUID

from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from access.ids import new_id
from alerts.engine.notifications import triage_priority_of
from alerts.messages import headline
from alerts.models import OPEN_STATUSES, Alert, AlertFailure, AlertMonitor, Failure, Status, combined_status
from alerts.silences import ActiveSilences
from audiences.channels import CHANNELS
from audiences.message import Item, Link, Message
from audiences.models import Audience, Delivery, DigestProgress
from audiences.outbox.deliveries import build_delivery, enqueue
from common.chunks import in_chunks
from common.db.locks import ALERTS_LOCK, transaction_lock
from common.formatting import absolute_url, format_utc
from jobs.conditions import severity
from monitors.config import AlertPolicy, Route, current_monitor_config
from tocsin.shared.text import shorten

logger = logging.getLogger(__name__)

MAX_LISTED, MAX_ERROR = 100, 500
# Of each alert, a digest reads this many of the latest failures, and as many that have not recovered.
MAX_FAILURES_READ = 200
ALERTS_PER_READ = 25
# A failure's job, its table and its subject, as messages list them.
_Subject = tuple[str, str, str]


@dataclass
class _Entry:
    """One alert in a digest, with only the failures that are the audience's."""

    alert: Alert
    priority: str
    status: str
    failures: list[Failure]  # those that have not recovered come first
    is_new: bool  # something failed since the last digest
    part_ids: set[str]

    @property
    def is_open(self) -> bool:
        return self.status in OPEN_STATUSES


def send_due_digests() -> None:
    """A periodic task. After downtime, one digest covers the whole time."""
    errors = []
    for progress in DigestProgress.objects.select_related("audience"):
        digest = progress.audience.parsed_digest
        # A digest that was turned off is sent once more, at once, with what it was holding.
        if digest is None or progress.is_due(digest, timezone.now()):
            try:
                _send(progress)
            except Exception as error:
                logger.exception("The digest of the audience %s failed", progress.pk)
                errors.append(error)
    if errors:
        raise errors[0]  # Only now, so that one audience cannot hold up the others.


def digest_routes(alert: Alert, policies: Mapping[str, AlertPolicy]) -> Iterator[tuple[AlertPolicy, Route]]:
    """The routes that get an open alert only in their digest."""
    for part_id, part in alert.state.monitors.items():
        policy = policies.get(part_id)
        if policy and policy.is_active and part.status in OPEN_STATUSES:
            for route in policy.routes:
                is_waiting = route.digest_levels and route.fingerprint not in alert.state.recipients
                if is_waiting and route.accepts(triage_priority_of(alert, part)):
                    yield policy, route


def _send(progress: DigestProgress) -> None:
    audience = progress.audience
    # Failures are linked to alerts under this lock, so every link with a smaller id has been committed.
    with transaction_lock(ALERTS_LOCK):
        now, cursor = timezone.now(), new_id()
    entries, deliveries = _find_entries(progress), []
    for recipient in audience.recipients.all():
        is_reader = recipient.channel in CHANNELS and CHANNELS[recipient.channel].takes_digests
        if is_reader and (own := _not_yet_told(entries, recipient.fingerprint)):
            deliveries.append(build_delivery(recipient, _build_message(audience, own, progress, now)))
    with transaction.atomic():
        # Nothing is sent if another machine was first, or if the digest was edited in the meantime.
        row = DigestProgress.objects.filter(
            pk=progress.pk, cursor=progress.cursor, revision=progress.revision
        )
        if digest := audience.parsed_digest:
            is_ours = row.update(cursor=cursor, covered_until=now, priorities=list(digest.priorities))
        else:
            is_ours, _ = row.delete()
        if is_ours:
            enqueue(deliveries)


def _find_entries(progress: DigestProgress) -> list[_Entry]:
    policies, audience_id = current_monitor_config().policies, str(progress.pk)
    monitor_ids = [
        UUID(pk)
        for pk, policy in policies.items()
        if policy.routes_to_owners or any(route.audience_id == audience_id for route in policy.routes)
    ]
    recent = AlertFailure.objects.filter(pk__gt=progress.cursor)
    is_low = Q(monitor__priority__in=progress.priorities) | Q(alert__priority__in=progress.priorities)
    is_current = Q(status__in=OPEN_STATUSES) | Q(alert__in=recent.values("alert"))
    alert_ids = {
        pk
        for ids in in_chunks(monitor_ids, 5000)
        for pk in AlertMonitor.objects.filter(is_low, is_current, monitor__in=ids).values_list(
            "alert", flat=True
        )
    }
    entries: list[_Entry] = []
    for ids in in_chunks(sorted(alert_ids)):
        new_ids: dict[UUID, list[UUID]] = defaultdict(list)
        for alert_id, failure_id in (
            recent.filter(alert__in=ids).order_by("-pk").values_list("alert", "failure")
        ):
            if len(new_ids[alert_id]) < MAX_FAILURES_READ:
                new_ids[alert_id].append(failure_id)
        alerts = list(Alert.objects.filter(pk__in=ids))
        origins = {origin for alert in alerts for origin in alert.state.origins}
        # A recurring silence that covers the digest's time would hide an open failure from every digest.
        silences = ActiveSilences(timezone.now(), origins, with_recurring=False)
        own = {
            alert: {
                pk: policies[pk] for pk in alert.state.monitors if _is_for(progress, alert, policies.get(pk))
            }
            for alert in alerts
        }
        for chunk in in_chunks([alert for alert in alerts if own[alert]], ALERTS_PER_READ):
            active = {alert: _active_ids(alert, own[alert], audience_id, silences) for alert in chunk}
            wanted = {pk for alert in chunk for pk in (*active[alert], *new_ids[alert.pk])}
            rows = Failure.objects.select_related("job").in_bulk(wanted)
            built = (
                _build_entry(alert, own[alert], active[alert], new_ids[alert.pk], rows) for alert in chunk
            )
            entries += filter(None, built)
    return sorted(
        entries, key=lambda own: (not own.is_open, not own.is_new, own.priority, own.alert.opened_at)
    )


def _is_for(progress: DigestProgress, alert: Alert, policy: AlertPolicy | None) -> bool:
    """The alert's priority counts too, because its monitor's may have been raised after it recovered."""
    if not policy or not {policy.priority, alert.priority} & set(progress.priorities):
        return False
    triage_priority = triage_priority_of(alert, alert.state.monitors[policy.id])
    return any(
        route.audience_id == str(progress.pk) and not route.delay and route.accepts(triage_priority)
        for route in policy.routes
    )


def _active_ids(
    alert: Alert, policies: Mapping[str, AlertPolicy], audience_id: str, silences: ActiveSilences
) -> list[UUID]:
    """The failures that have not recovered. Silenced ones are left out."""
    waiting = {
        policy.id for policy, route in digest_routes(alert, policies) if route.audience_id == audience_id
    }
    return [
        UUID(active.failure_id)
        for part_id in sorted(waiting)
        for active in alert.state.monitors[part_id].failures.values()
        if not silences.until(policies[part_id], active.origin, timezone.now().timestamp())
    ][:MAX_FAILURES_READ]


def _build_entry(
    alert: Alert,
    policies: Mapping[str, AlertPolicy],
    active_ids: list[UUID],
    new_ids: list[UUID],
    rows: Mapping[UUID, Failure],
) -> _Entry | None:
    """It has what failed since the last digest, and what still fails."""
    parts = {pk: alert.state.monitors[pk] for pk in policies}
    new = [
        rows[pk]
        for pk in new_ids
        if pk in rows and any(rows[pk].verdict_of(part_id) in ("opened", "joined") for part_id in parts)
    ]
    latest: dict[_Subject, Failure] = {}
    for failure in [*(rows[pk] for pk in active_ids if pk in rows), *new]:
        latest.setdefault(_subject(failure.job_id, failure.table, failure.subject), failure)
    if not latest:
        return None
    priority = min(policy.priority or alert.priority for policy in policies.values())
    return _Entry(
        alert, priority, combined_status(parts.values()), list(latest.values()), bool(new), set(parts)
    )


def _subject(job_id: object, table: str | None, subject: str) -> _Subject:
    return (str(job_id), "", subject) if job_id else ("", table or "", subject)


def _not_yet_told(entries: list[_Entry], fingerprint: str) -> list[_Entry]:
    """Leaves out the failures that the address got in an alert's own messages."""
    told: dict[UUID | None, set[_Subject]] = defaultdict(set)
    for chunk in in_chunks(entry.alert.pk for entry in entries):
        sent = Delivery.objects.filter(alert_id__in=chunk, recipient__fingerprint=fingerprint)
        for alert_id, message in sent.values_list("alert_id", "message"):
            listed = message.get("data", {}).get("failures", ())
            told[alert_id].update(_subject(own["job"], own["table"], own["subject"]) for own in listed)
    found = []
    for entry in entries:
        notified = entry.alert.state.recipients.get(fingerprint)
        if notified and entry.part_ids <= set(notified.monitor_ids):
            continue
        own = told[entry.alert.pk]
        if failures := [f for f in entry.failures if _subject(f.job_id, f.table, f.subject) not in own]:
            found.append(replace(entry, failures=failures))
    return found


def _build_message(
    audience: Audience, entries: list[_Entry], progress: DigestProgress, now: datetime
) -> Message:
    counts = Counter(
        "open" if entry.is_open else "recovered" if entry.status == Status.RECOVERED else "closed"
        for entry in entries
    )
    totals = ", ".join(f"{counts[word]:,} {word}" for word in ("open", "recovered", "closed") if counts[word])
    listed = entries[:MAX_LISTED]
    return Message(
        type="digest",
        severity="info",
        title=f"Daily digest for {audience.name}: {totals}",
        summary="These low-priority alerts are still open, or had a failure since "
        f"{format_utc(progress.covered_until)}.",
        items=list(map(_item, listed)),
        omitted=len(entries) - len(listed),
        links=[Link(label="See all the alerts", url=absolute_url("/alerts/"))],
        data={
            "audience": {"id": audience.pk, "name": audience.name},
            "since": progress.covered_until,
            "until": now,
            "alert_count": len(entries),
            "alerts": list(map(_alert_data, listed)),
        },
    )


def _item(entry: _Entry) -> Item:
    worst = max(entry.failures, key=lambda failure: (severity(failure.condition), bool(failure.subject)))
    details = [Status(entry.status).label, f"opened {format_utc(entry.alert.opened_at)}"]
    return Item(
        title=f"[{entry.priority}] {headline(entry.failures)}",
        detail=" · ".join(details if entry.is_new else [*details, "no new failure"]),
        error=shorten(worst.error, MAX_ERROR) if entry.is_open else "",
        url=absolute_url(entry.alert.get_absolute_url()),
    )


def _alert_data(entry: _Entry) -> dict[str, Any]:
    return {
        "id": entry.alert.pk,
        "title": headline(entry.failures),
        "status": entry.status,
        "priority": entry.priority,
        "opened_at": entry.alert.opened_at,
        "url": absolute_url(entry.alert.get_absolute_url()),
    }
