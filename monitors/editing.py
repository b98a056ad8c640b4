"""Every change to a monitor, whoever asks for it."""

from collections.abc import Iterable, Sequence
from typing import Any

from django.core.exceptions import PermissionDenied, ValidationError
from django.db import transaction

from access.gate import guarded_write, may, require, set_related, visible
from access.scope import Scope
from access.validation import Conflict
from audiences.models import Audience
from jobs.models import Job
from monitors.models import Monitor, MonitorAudience


def save_monitor(
    user: Any,
    monitor: Monitor,
    audiences: Sequence[MonitorAudience] | None = None,
    failure_audiences: Iterable[Audience] | None = None,
    *,
    from_code: bool = False,
) -> Monitor:
    """Checks and saves. `monitor.version` is the one the editor saw; audiences left as None stay."""
    with guarded_write(user, monitor):
        stored = Monitor.objects.select_for_update().filter(pk=monitor.pk).first()
        if stored:
            _check_edit(user, stored, monitor, from_code)
        else:
            monitor.created_by = user
        _require_publisher(user, monitor)
        monitor.full_clean()
        _check_references(user, monitor, stored)
        monitor.version += 1
        monitor.save()
        if audiences is not None:
            _set_audiences(user, monitor, audiences)
        if failure_audiences is not None:
            set_related(user, monitor.failure_audiences, _usable(user, list(failure_audiences)))
    return monitor


def set_enabled(user: Any, monitor: Monitor, enabled: bool) -> None:
    """Pauses or resumes, which is allowed on a monitor that code owns too."""
    require(user, "change", monitor)
    if monitor.status == Monitor.Status.DRAFT:
        if enabled:
            monitor.status = Monitor.Status.ENABLED
            save_monitor(user, monitor)
        return
    _require_publisher(user, monitor)
    monitor.status = Monitor.Status.ENABLED if enabled else Monitor.Status.DISABLED
    monitor.version += 1
    monitor.save(update_fields=["status", "version", "updated_at"])


@transaction.atomic
def delete_monitor(user: Any, monitor: Monitor, *, from_code: bool = False) -> None:
    require(user, "delete", monitor)
    _require_publisher(user, monitor)
    _require_editable(monitor, from_code)
    # Letting go of these lets them be deleted later.
    monitor.status, monitor.integration = Monitor.Status.DELETED, None
    monitor.save()
    monitor.audience_links.all().delete()
    monitor.failure_audiences.clear()


def _check_edit(user: Any, stored: Monitor, monitor: Monitor, from_code: bool) -> None:
    _require_publisher(user, stored)
    _require_editable(stored, from_code)
    if stored.version != monitor.version:
        raise Conflict("Someone else changed this monitor while you were editing it.")
    if (stored.type, stored.integration_id) != (monitor.type, monitor.integration_id):
        raise ValidationError(
            {"integration": "A monitor keeps its integration. Add another monitor instead."}
        )


def _require_publisher(user: Any, monitor: Monitor) -> None:
    if monitor.status == Monitor.Status.DRAFT or may(user, "publish", Monitor):
        return
    if monitor._state.adding or not may(user, "publish", monitor):
        raise PermissionDenied("Your role lets you work on drafts only.")


def _require_editable(monitor: Monitor, from_code: bool) -> None:
    if monitor.namespace and not from_code:
        raise Conflict(
            f"This monitor is defined in code, in the namespace {monitor.namespace}. Change it there."
        )


def _check_references(user: Any, monitor: Monitor, stored: Monitor | None) -> None:
    if monitor.integration is None:
        return
    if stored is None and not may(user, "view", monitor.integration):
        raise ValidationError({"integration": "There is no such integration."})
    kept = (
        {ref.id for ref in stored.parsed_selection.jobs}
        if stored and stored.domain_id == monitor.domain_id
        else set()
    )
    picked = {ref.id for ref in monitor.parsed_selection.jobs if ref.id} - kept
    if picked:
        jobs = visible(user, Job).filter(pk__in=picked, integration=monitor.integration)
        if monitor.domain:
            jobs = jobs.filter(Job.reach(Scope.of_domains([monitor.domain]), "view"))
        if jobs.count() != len(picked):
            raise ValidationError(
                {"selection": "Every picked job must be in the monitor's integration and domain."}
            )


def _set_audiences(user: Any, monitor: Monitor, links: Sequence[MonitorAudience]) -> None:
    _usable(user, [link.audience for link in links])
    monitor.audience_links.filter(audience__in=visible(user, Audience)).delete()
    for link in links:
        link.monitor = monitor
        link.clean()
    MonitorAudience.objects.bulk_create(links)


def _usable(user: Any, audiences: list[Audience]) -> list[Audience]:
    ids = {audience.pk for audience in audiences}
    if ids and visible(user, Audience).filter(pk__in=ids).count() != len(ids):
        raise ValidationError({"audiences": "There is no such audience."})
    return audiences
