"""Re-run: asks a source to run the failed part of a run again. The page, the API and Slack all call this.

A request is stored first, and a task sends it. The task marks the request as being sent, and commits that,
before it calls the source. So neither a crash nor a timeout can make Tocsin send it a second time.
"""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from uuid import UUID

from django.core.cache import cache
from django.core.exceptions import PermissionDenied, ValidationError
from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone
from django_q.brokers import get_broker
from django_q.tasks import async_task

from access.config_cache import cached_config
from access.gate import may, require, signed_in, visible
from access.models import AnyUser
from alerts.models import Alert, Failure, Rerun
from alerts.slack.refresh_queue import queue_refresh
from alerts.store import edit_alerts
from common.db.locks import transaction_lock
from common.file_lock import file_lock
from common.validation import Conflict
from jobs.collection import CLUSTER, new_fetch_request, save_fetch_requests
from jobs.conditions import ERROR
from jobs.integrations import source_of
from jobs.models import Integration, Job, Run, Step
from jobs.parents import parents_of
from jobs.sources.base import EVERYTHING, RerunRefused, Traits
from jobs.statuses import RUN_FAILED, STEP_FAILED, SUCCEEDED
from jobs.vendors.api import CredentialsRefused, Unconfirmed, VendorError
from tocsin.shared.text import clean_error, web_link

logger = logging.getLogger(__name__)

State = Rerun.State
MAX_FAILURES_READ, MAX_RUNS, MAX_ANCESTORS = 200, 10, 4
# A request that waits longer is dropped, because the person may have re-run the job by hand meanwhile.
GIVE_UP_AFTER = timedelta(minutes=5)
QUEUE_AGAIN_AFTER = timedelta(seconds=30)
# A source that pushes nothing would otherwise show the result only at its next scheduled collection.
COLLECT_AFTER_SECONDS = (60, 300, 900)
WATCH_FOR = timedelta(days=1)
NOTHING_TO_RERUN = (
    "This alert has no failed run that its source can start again, "
    "in an integration for which an admin has allowed Re-run."
)


@dataclass
class FailedRun:
    """A run that can be re-run, with those of an alert's failures that happened in it or in its children."""

    job: Job
    source_id: str
    failures: list[Failure] = field(default_factory=list)
    latest: Rerun | None = None  # the last request for this run, from any alert

    @property
    def failed_at(self) -> datetime:
        return max(failure.occurred_at for failure in self.failures)

    @property
    def effect(self) -> str:
        return self.job.integration.traits.rerun_effect

    @property
    def has_failed_again(self) -> bool:
        last = self.latest
        return bool(last and last.may_have_started and last.sent_at and self.failed_at > last.sent_at)

    @property
    def why_not_again(self) -> str:
        """Empty if the run can be re-run now. After a request was sent, the run must first fail again."""
        last = self.latest
        if last is None or last.state == State.REFUSED or self.has_failed_again:
            return ""
        if last.state in (State.WAITING, State.SENDING):
            return f"{last.actor} has already asked for a re-run, and Tocsin is sending it."
        if last.state == State.UNCONFIRMED:
            source = self.job.integration.get_type_display()
            return f"The re-run that {last.actor} asked for may have started. Look at the run in {source}."
        return f"{last.actor} has already re-run it, and it has not failed since."


def failed_runs(alert: Alert, user: AnyUser | None = None) -> list[FailedRun]:
    """The runs behind the alert's active failures, causes first. With a user, only those that they see."""
    if not (alert.is_open and (allowed := allowing_integrations())):
        return []
    monitors = alert.state.monitors.values()
    active = [own for monitor in monitors for own in monitor.failures.values() if own.severity == ERROR]
    active.sort(key=lambda own: (bool(own.causes), not own.subject))
    ids = [UUID(pk) for pk in dict.fromkeys(own.failure_id for own in active)][:MAX_FAILURES_READ]
    rows = visible(user, Failure) if user else Failure.objects.all()
    stored = rows.exclude(run=None).select_related("job").defer("error").in_bulk(ids)
    failures = [stored[pk] for pk in ids if pk in stored]
    targets = _runs_to_rerun({failure.run_id for failure in failures if failure.run_id}, allowed)
    all_jobs = visible(user, Job) if user else Job.objects.all()
    jobs = all_jobs.select_related("integration").in_bulk({job_id for job_id, _ in targets.values()})
    runs: dict[tuple[UUID, str], FailedRun] = {}
    for failure in failures:
        if failure.run_id and (key := targets.get(failure.run_id)) and key[0] in jobs:
            runs.setdefault(key, FailedRun(jobs[key[0]], key[1])).failures.append(failure)
    requests = Rerun.objects.filter(job__in=jobs, run_source_id__in={source_id for _, source_id in runs})
    for request in requests.order_by("requested_at", "pk"):
        if run := runs.get((request.job_id, request.run_source_id)):
            run.latest = request
    return list(runs.values())


def request_rerun(user: AnyUser, alert: Alert, failure_id: UUID | None = None) -> Rerun:
    """Re-runs the run behind one of the alert's failures. No failure is needed if there is only one run."""
    require(user, "view", alert)
    with transaction_lock("reruns"):
        run = _chosen_run(user, Alert.objects.get(pk=alert.pk), failure_id)
        if not may(user, "rerun", run.job):
            raise PermissionDenied(f"You do not have the permission to re-run {run.job}.")
        if reason := run.why_not_again:
            raise Conflict(reason)
        rerun = Rerun.objects.create(
            alert=alert,
            job=run.job,
            run_source_id=run.source_id,
            failure_ids=[str(failure.pk) for failure in run.failures],
            user=signed_in(user),
            actor=user.get_username(),
        )
        _queue(rerun)
        queue_refresh([alert.pk])
    return rerun


def send_rerun(pk: UUID) -> None:
    """The task. Queued tasks hold this function's path.

    An integration's requests are sent one at a time, so that a source that hangs cannot take all the workers.
    """
    if not (integration_id := _waiting().filter(pk=pk).values_list("job__integration", flat=True).first()):
        return
    try:
        with file_lock(f"source-{integration_id}-rerun", timeout=0):
            _send(pk)
    except BlockingIOError:
        return  # The task that holds the lock queues the next request when it ends.
    if following := _waiting().filter(job__integration=integration_id).order_by("requested_at").first():
        _queue(following)


def review_reruns() -> None:
    """The periodic task. Queues or ends the abandoned requests, and reports the re-runs that failed too."""
    now = timezone.now()
    for rerun in Rerun.objects.filter(is_watched=True).select_related("alert"):
        if rerun.state == State.WAITING and rerun.requested_at <= now - GIVE_UP_AFTER:
            _finish(rerun, State.REFUSED, "Tocsin's workers did not get to it in time.")
        elif rerun.state == State.WAITING and rerun.requested_at <= now - QUEUE_AGAIN_AFTER:
            # Its task may have died with its worker. A second task finds it sent, and does nothing.
            if cache.add(f"rerun-queued-{rerun.pk}", True, QUEUE_AGAIN_AFTER.total_seconds()):
                _queue(rerun)
        elif rerun.state == State.SENDING and rerun.sent_at and rerun.sent_at <= now - GIVE_UP_AFTER:
            _finish(rerun, State.UNCONFIRMED, "Tocsin stopped while it was sending the request.")
        elif rerun.may_have_started:
            if not rerun.alert.is_open or rerun.requested_at < now - WATCH_FOR:
                Rerun.objects.filter(pk=rerun.pk).update(is_watched=False)
            elif again := _failures_since(rerun):
                _report_new_failure(rerun, again)


@cached_config
def allowing_integrations() -> dict[UUID, Traits]:
    return {row.pk: row.traits for row in Integration.objects.filter(allows_rerun=True).only("type")}


def _runs_to_rerun(run_ids: Collection[UUID], allowed: dict[UUID, Traits]) -> dict[UUID, tuple[UUID, str]]:
    """For each run, the job and run to re-run: the outermost one that allows it and is held up by it.

    If an Airflow task started a dbt run, then only clearing that task lets the rest of the DAG go on.
    """
    has_failed = Q(status__in=RUN_FAILED) | Q(steps__status__in=STEP_FAILED)
    failed = Run.objects.filter(has_failed, pk__in=run_ids).select_related("job").distinct()
    targets, current = {}, {run.pk: run for run in failed}
    for _ in range(MAX_ANCESTORS):
        for pk, run in current.items():
            traits = allowed.get(run.job.integration_id)
            if traits and traits.can_rerun(run.job.source_id, run.trigger):
                targets[pk] = (run.job_id, run.source_id)
        parents = dict(_waiting_parents({run.pk for run in current.values() if run.parent}))
        current = {pk: parents[run.pk] for pk, run in current.items() if run.pk in parents}
    return targets


def _waiting_parents(run_ids: Collection[UUID]) -> Iterator[tuple[UUID, Run]]:
    """Leaves out a parent that succeeded anyway, such as a task that does not wait for the run it starts."""
    if not run_ids:
        return
    parents = parents_of(run_ids, Job.objects.values("pk"))  # type: ignore[arg-type]
    attempts = Run.objects.filter(
        job__in={parent.job_id for parent in parents.values()},
        source_id__in={parent.run_source_id for parent in parents.values()},
    )
    latest = {
        (run.job_id, run.source_id): run for run in attempts.select_related("job").order_by("started_at")
    }
    steps = Step.objects.filter(run__in=latest.values(), source_id__in={p.task for p in parents.values()})
    statuses: dict[tuple[UUID, str], set[str]] = {}
    for run_id, task, status in steps.values_list("run", "source_id", "status"):
        statuses.setdefault((run_id, task), set()).add(status)
    for pk, parent in parents.items():
        run = latest.get((parent.job_id, parent.run_source_id))
        if run and not statuses.get((run.pk, parent.task), {run.status}) <= SUCCEEDED:
            yield pk, run


def _chosen_run(user: AnyUser, alert: Alert, failure_id: UUID | None) -> FailedRun:
    if not alert.is_open:
        raise Conflict("This alert is closed, so there is nothing to re-run.")
    if not (runs := failed_runs(alert, user)):
        if failed_runs(alert):
            raise PermissionDenied("The run belongs to a job that you cannot see.")
        raise Conflict(NOTHING_TO_RERUN)
    if failure_id is None:
        if len(runs) > 1:
            raise ValidationError({"failure": "This alert has several failed runs. Name a failure of one."})
        return runs[0]
    for run in runs:
        if any(failure.pk == failure_id for failure in run.failures):
            return run
    raise ValidationError(
        {"failure": "That failure cannot be re-run from this alert. It may have recovered or failed again."}
    )


def _waiting() -> QuerySet[Rerun]:
    recent = timezone.now() - GIVE_UP_AFTER
    return Rerun.objects.filter(is_watched=True, state=State.WAITING, requested_at__gt=recent)


def _queue(rerun: Rerun) -> None:
    async_task(send_rerun, rerun.pk, broker=get_broker(CLUSTER))


def _send(pk: UUID) -> None:
    if not _waiting().filter(pk=pk).update(state=State.SENDING, sent_at=timezone.now()):
        return
    if rerun := Rerun.objects.select_related("job__integration").filter(pk=pk).first():
        _finish(rerun, *_call_source(rerun))


def _call_source(rerun: Rerun) -> tuple[str, str, str]:
    """Returns the request's new state, a sentence about it, and the link to a new run."""
    integration = rerun.job.integration
    try:
        if not (integration.allows_rerun and (source := source_of(integration))):
            raise RerunRefused("Re-run is no longer allowed for the integration.")
        started = source.rerun(rerun.job.source_id, rerun.run_source_id)
    except Unconfirmed as error:
        return State.UNCONFIRMED, str(error), ""
    except CredentialsRefused as error:
        return State.REFUSED, f"{str(error).rstrip('.')}. {integration.traits.rerun_needs}", ""
    except (RerunRefused, VendorError) as error:
        return State.REFUSED, str(error), ""
    except Exception:
        # Logged here, because django-q2 would store the traceback without masking its secrets.
        logger.exception("Re-run %s raised", rerun.pk)
        return State.UNCONFIRMED, "Tocsin met an unexpected error, which is in its log.", ""
    return State.STARTED, started.summary, web_link(started.url)


@transaction.atomic
def _finish(rerun: Rerun, state: str, detail: str, url: str = "") -> None:
    """Does nothing if another process has moved the request on since it was read."""
    may_run = state != State.REFUSED
    Rerun.objects.filter(pk=rerun.pk, state=rerun.state).update(
        state=state, detail=clean_error(detail), url=url, finished_at=timezone.now(), is_watched=may_run
    )
    queue_refresh([rerun.alert_id])
    if may_run and (integration := Integration.objects.filter(jobs=rerun.job_id).first()):
        save_fetch_requests([new_fetch_request(integration.pk, EVERYTHING, s) for s in COLLECT_AFTER_SECONDS])


def _failures_since(rerun: Rerun) -> list[Failure]:
    """The alert's active failures that repeat one that was re-run."""
    subjects = set(Failure.objects.filter(pk__in=rerun.failure_ids).values_list("job", "subject"))
    wanted = {(str(job_id), subject) for job_id, subject in subjects}
    active = (own for monitor in rerun.alert.state.monitors.values() for own in monitor.failures.values())
    ids = {own.failure_id for own in active if (own.origin, own.subject) in wanted}
    return list(Failure.objects.filter(pk__in=ids, occurred_at__gt=rerun.sent_at))


def _report_new_failure(rerun: Rerun, failures: list[Failure]) -> None:
    """A repeated failure is usually quiet for hours. But here somebody is waiting for the result."""
    ids, arrived = {str(failure.pk) for failure in failures}, min(own.arrived_at for own in failures)
    with edit_alerts(Q(pk=rerun.alert_id, closed_at=None)) as (open_alerts, loaded):
        watched = Rerun.objects.filter(pk=rerun.pk, is_watched=True)
        for alert in loaded if watched.update(is_watched=False, failed_again_at=arrived) else ():
            recipients = alert.state.recipients.values()
            if all(recipient.notified_at >= arrived.timestamp() for recipient in recipients):
                continue
            for monitor_id, monitor in alert.state.monitors.items():
                repeats = [own for own in monitor.failures.values() if own.failure_id in ids]
                open_alerts.mark_changed(alert).repeats += [
                    (monitor_id, own, True) for own in repeats if own.origin not in monitor.silenced_origins
                ]
