"""Lets the failure of a run wait while the task that started the run has a try left."""

from collections.abc import Sequence

from alerts.engine.grouping import OriginEvent
from alerts.engine.state import ActiveFailure
from alerts.models import Alert
from common.db.constant_queries import compile_exists
from jobs.ingest import JobChange
from jobs.parents import find_retried_tasks, is_among, names_of_ended
from jobs.statuses import RUN_FAILED, SUCCEEDED

_MAY_WAIT = Alert.objects.filter(holds_update=True, is_linkable=True).exclude(joining_key=None)
_any_may_wait = compile_exists(_MAY_WAIT)


class RetryWaits:
    """The waits that one batch starts and ends. One query, unless a run with a parent has failed."""

    def __init__(self, changes: Sequence[JobChange], events: Sequence[OriginEvent]) -> None:
        """Also sets `awaited_task` on the events' failures."""
        self._ended_tasks: set[str] = set()
        self._green_run_ids: set[str] = set()
        failed = [
            (change.run, event)
            for change, event in zip(changes, events, strict=True)
            if event.failures and change.run and change.run.parent
        ]
        tasks = find_retried_tasks({run for run, _ in failed})
        for run, event in failed:
            for incoming in event.failures:
                incoming.is_linkable = True
                if task := tasks.get(run.pk):
                    incoming.awaited_task = incoming.failure.awaited_task = task.name
        # Such a failure still waits for the end of the batch, which may have the retry's success.
        self._ended_tasks.update(task.name for task in tasks.values() if task.has_ended)
        self.alerts = [alert for alert in _MAY_WAIT.all() if _waits(alert)] if _any_may_wait() else []
        if self.alerts or tasks:
            self._find_ends(changes)
            self.alerts = [alert for alert in self.alerts if any(map(self.is_over, _waits(alert)))]

    def is_over(self, failure: ActiveFailure) -> bool:
        """Whether no retry is going to follow the failure."""
        return failure.run_id in self._green_run_ids or is_among(failure.awaited_task, self._ended_tasks)

    def _find_ends(self, changes: Sequence[JobChange]) -> None:
        for change in changes:
            if not (run := change.run):
                continue
            self._ended_tasks.update(names_of_ended(change.job, run, change.just_ended, change.moved_steps))
            if run.status in SUCCEEDED:
                self._green_run_ids.add(str(run.pk))  # it only warned, and so fails no task
            elif run.status in RUN_FAILED and run.parent_will_retry is False:
                self._ended_tasks.add(run.parent)


def _waits(alert: Alert) -> list[ActiveFailure]:
    monitors = alert.state.monitors.values()
    return [own.failures[key] for own in monitors for key in own.awaiting_retry if key in own.failures]
