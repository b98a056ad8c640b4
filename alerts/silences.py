"""Saves and ends silences, and works out what they hold back."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from datetime import datetime
from typing import NamedTuple
from uuid import UUID

from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.utils import timezone

from access.gate import guarded_write, may, require, scope_of, signed_in, visible
from access.models import AnyUser
from alerts.models import Alert, Silence
from common.db.locks import ALERTS_LOCK, transaction_lock
from common.time import from_epoch
from common.wakeup import wake
from jobs.models import Job, JobTag
from monitors.config import AlertPolicy, MonitorConfig
from monitors.kinds.job.coverage import covered
from monitors.kinds.job.matching import tags_of
from monitors.models import Monitor, TableResult

# A silenced alert is looked at again this often, in case its silence was deleted in the admin.
RECHECK_SECONDS = 60


class SilenceEffect(NamedTuple):
    holds_back: bool
    warnings: list[str]  # about what it does not hold back


class ActiveSilences:
    """The silences that end after `since`, loaded so that the alert engine can ask without a query."""

    def __init__(self, since: datetime, origins: Collection[str], with_recurring: bool = True) -> None:
        lasting = Silence.objects.filter(Silence.lasts_beyond(since))
        self.silences = [silence for silence in lasting if with_recurring or not silence.repeat_on]
        self.tags = _load_tags(self.silences, origins)

    def until(self, policy: AlertPolicy, origin: str, now: float) -> float | None:
        """If this monitor's notifications about this job or table are held back: when to ask again."""
        monitor = policy.monitor
        for silence in self.silences:
            if silence.matches(monitor.id, monitor.domain_id, origin, self.tags[origin]):
                period = silence.period_from(from_epoch(now))
                if period and period.start <= from_epoch(now):
                    return min(period.end.timestamp(), now + RECHECK_SECONDS)
        return None


def silences_in_force(silences: QuerySet[Silence]) -> list[Silence]:
    now = timezone.now()
    started = silences.filter(Silence.lasts_beyond(now), starts_at__lte=now)
    return [silence for silence in started if silence.is_in_force]


def silences_on(user: AnyUser, origins: Collection[str], monitors: Collection[Monitor]) -> list[Silence]:
    """The silences that the user may see, and that now hold back one of the monitors on a job or table."""
    in_force = silences_in_force(visible(user, Silence).order_by("-ends_at"))
    tags = _load_tags(in_force, origins)
    return [
        silence
        for silence in in_force
        if any(
            silence.matches(str(monitor.pk), monitor.domain_id, origin, tags[origin])
            for monitor in monitors
            for origin in origins
        )
    ]


def effect_of(silence: Silence, config: MonitorConfig) -> SilenceEffect:
    """The warnings reveal nothing about monitors outside the silence's domain."""
    if silence.has_ended:
        return SilenceEffect(False, [])
    warnings, of_domain = [], f" of the domain {silence.domain}" if silence.domain else ""
    holds_back = _matches_an_enabled_monitor(silence, config)
    if not holds_back:
        warnings.append(f"{_why_nothing_matches(silence, of_domain)}, so this silence holds nothing back.")
    if silence.domain and not silence.monitor_id:
        warnings.append(
            f"It applies only to monitors{of_domain}. An account-wide monitor still notifies, "
            "unless someone with all domains silences it."
        )
    return SilenceEffect(holds_back, warnings)


def save_silence(user: AnyUser, silence: Silence) -> Silence:
    with guarded_write(user, silence):
        # A user who edits by a grant may be unable to see what the silence already names.
        stored = Silence.objects.filter(pk=silence.pk).values_list("job", "table", "monitor").first() or ()
        for named in (silence.job, silence.table, silence.monitor):
            if named and named.pk not in stored:
                require(user, "view", named)
        if silence._state.adding:
            silence.created_by = signed_in(user)
            silence.domain_id = silence.domain_id or _default_domain(user, silence)
        silence.full_clean()
        silence.save()
    _review_waiting_alerts()
    return silence


def end_silence(user: AnyUser, silence: Silence) -> None:
    """The right to change a silence is enough to end it, and so is the right to delete it."""
    require(user, "delete" if may(user, "delete", silence) else "change", silence)
    now = timezone.now()
    silence.ends_at = min(silence.ends_at or now, now)
    silence.save(update_fields=["ends_at"])
    _review_waiting_alerts()


def _load_tags(silences: Iterable[Silence], origins: Collection[str]) -> defaultdict[str, set[str]]:
    """By job id: those of its tags that one of the silences names."""
    tags = defaultdict(set)
    if named := {silence.tag.casefold() for silence in silences if silence.tag}:
        rows = JobTag.objects.filter(tag__in=named, job__in=[UUID(origin) for origin in origins])
        for tag, job_id in rows.values_list("tag", "job"):
            tags[str(job_id)].add(tag)
    return tags


def _matches_an_enabled_monitor(silence: Silence, config: MonitorConfig) -> bool:
    """Whether an enabled monitor fits the silence, and covers the job, tag or table that it names."""
    if job := silence.job:
        tags = tags_of(job) if silence.tag else ()
        return any(
            silence.matches(policy.id, policy.domain_id, str(job.pk), tags) for policy in config.covering(job)
        )
    policies: Iterable[AlertPolicy] = config.policies.values()
    if silence.table_id:
        covering = TableResult.objects.filter(table=silence.table_id).values_list("rule__monitor", flat=True)
        policies = filter(None, (config.policies.get(str(pk)) for pk in covering.distinct()))
    elif silence.monitor_id:
        policies = filter(None, [config.policies.get(str(silence.monitor_id))])
    monitor_ids = {
        policy.id
        for policy in policies
        if policy.is_active and silence.matches_monitor(policy.id, policy.domain_id)
    }
    if silence.tag and monitor_ids:
        return Job.objects.filter(covered(monitor_ids), tag_rows__tag=silence.tag.casefold()).exists()
    return bool(monitor_ids)


def _why_nothing_matches(silence: Silence, of_domain: str) -> str:
    if silence.tag:
        target = f"{'this' if silence.job_id else 'a'} job with the tag {silence.tag}"
    elif silence.job_id or silence.table_id:
        target = "this job" if silence.job_id else "this table"
    else:
        return "Its monitor is not enabled"
    if silence.monitor_id:
        return f"Its monitor is not enabled, or does not cover {target}"
    return f"No enabled monitor{of_domain} covers {target}"


def _default_domain(user: AnyUser, silence: Silence) -> UUID | None:
    """For a new silence that names no domain. Only a user with all domains makes an account-wide one."""
    scope = scope_of(user)
    if scope.all_domains:
        return None
    if silence.monitor:
        return silence.monitor.domain_id
    if len(scope.domain_ids) != 1:
        raise ValidationError({"domain": "Choose the domain whose monitors to hold back."})
    return next(iter(scope.domain_ids))


def _review_waiting_alerts() -> None:
    """Makes every alert that has a timer due now, since it may be waiting for the end of this silence."""
    with transaction_lock(ALERTS_LOCK):
        Alert.objects.filter(due_at__isnull=False).update(due_at=timezone.now())
        wake("drain")
