"""The scheduler process: runs the alert timers in its own loop, and the periodic tasks on other threads.

django-q2's schedules cannot do this, because it reads them only every 30 seconds.
"""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

from django.db import close_old_connections, connection

from access.deletion import finish_deletions
from access.grants import delete_orphaned_grants
from accounts.sso import queue_due_users
from alerts.digests import send_due_digests
from alerts.reruns import review_reruns
from alerts.slack.refresh import queue_recent_alerts
from alerts.storms import send_due_summaries
from alerts.timers import review_deletions, review_edits, send_due_notifications
from audiences.outbox.deliveries import reschedule_after_clock_change
from audiences.outbox.sender import poll_delivery_status
from audiences.system_notices import notify_of_failed_deliveries
from common.db.locks import MACHINES_LOCK, hold_shared_lock
from lineage.discovery import queue_due_discoveries
from monitors.warnings import review_monitors
from overview.health import send_heartbeat
from pipeline.cluster_progress import frozen_clusters
from pipeline.collection.fetch_requests import queue_due_fetch_requests
from pipeline.collection.source_health import review_all_sources
from pipeline.deadlines.checker import check_jobs, check_sla_durations
from pipeline.deadlines.lost_runs import end_lost_runs
from pipeline.heartbeats import FAILING, record_heartbeat
from pipeline.lineage import expire_edges
from pipeline.querylogs import collect_due
from pipeline.retention import prune
from pipeline.run_requests import queue_rules_after_burst
from pipeline.set_aside import review_set_aside
from pipeline.workers import HEARTBEAT_SECONDS, run_worker

logger = logging.getLogger(__name__)

# Each thread holds a database connection.
THREADS = 3
# A task that has waited this long for one of them gets a spare thread, with a connection for that run only.
LONGEST_WAIT_SECONDS = 3
# A task counts as failing once it has raised every time for FAILING_SECONDS, or has run for STUCK_SECONDS.
FAILING_SECONDS, STUCK_SECONDS = 15, 300


@dataclass(frozen=True)
class PeriodicTask:
    """A function that should take seconds at most. For longer work, it queues a django-q2 task."""

    function: Callable[[], object]
    every_seconds: float
    # No alert depends on a housekeeping task, so `/readyz` ignores its failures.
    is_housekeeping: bool = False

    @property
    def name(self) -> str:
        return f"{self.function.__module__}.{self.function.__name__}"

    def run(self) -> bool:
        """Runs the function, unless another machine has just done so. Returns False if it raised."""
        try:
            # Replaces a connection that was cut. Otherwise a rare task would fail and lose its turn.
            close_old_connections()
            # Frequent tasks run on every machine, because a write each second would keep the disk awake.
            is_frequent = self.every_seconds < HEARTBEAT_SECONDS
            if is_frequent or record_heartbeat(self.name, self.every_seconds * 0.9):
                self.function()
        except Exception:
            logger.exception("The periodic task %s raised", self.name)
            connection.close()
            return False
        return True

    def run_and_disconnect(self) -> bool:
        with closing(connection):
            return self.run()


PERIODIC_TASKS = [
    PeriodicTask(finish_deletions, 3, is_housekeeping=True),
    PeriodicTask(delete_orphaned_grants, 60, is_housekeeping=True),
    PeriodicTask(queue_due_users, 15, is_housekeeping=True),
    PeriodicTask(review_deletions, 30),
    PeriodicTask(review_edits, 1),
    PeriodicTask(send_due_summaries, 4),
    PeriodicTask(send_due_digests, 20),
    PeriodicTask(review_reruns, 4),
    PeriodicTask(queue_recent_alerts, 60, is_housekeeping=True),
    PeriodicTask(poll_delivery_status, 2),
    PeriodicTask(notify_of_failed_deliveries, 4),
    PeriodicTask(reschedule_after_clock_change, 30),
    PeriodicTask(queue_due_discoveries, 60),
    PeriodicTask(review_monitors, 60, is_housekeeping=True),
    PeriodicTask(end_lost_runs, 30),
    PeriodicTask(check_jobs, 10),
    PeriodicTask(check_sla_durations, 1),
    PeriodicTask(review_all_sources, 120),
    PeriodicTask(queue_due_fetch_requests, 1),
    PeriodicTask(send_heartbeat, 60, is_housekeeping=True),
    PeriodicTask(expire_edges, 3600, is_housekeeping=True),
    PeriodicTask(collect_due, 10),
    PeriodicTask(prune, 300, is_housekeeping=True),
    PeriodicTask(review_set_aside, 4),
    # At each of the scheduler's steps: once a second, and when Run now wakes it.
    PeriodicTask(queue_rules_after_burst, 0),
]


def run_scheduler() -> None:
    run_worker("scheduler", Scheduler(PERIODIC_TASKS).step)


class Scheduler:
    def __init__(self, tasks: list[PeriodicTask]) -> None:
        self.tasks = tasks
        self.threads = ThreadPoolExecutor(THREADS, "periodic")
        self.spare_threads = ThreadPoolExecutor(len(tasks), "spare")
        self.last_runs: dict[PeriodicTask, tuple[float, Future[bool]]] = {}
        self.failing_since: dict[PeriodicTask, float] = {}
        self.started = self.failures_recorded = time.monotonic()

    def step(self) -> bool:
        """Never waits for a periodic task, so a slow one cannot delay a reminder or an escalation."""
        hold_shared_lock(MACHINES_LOCK)
        now = time.monotonic()
        for task in self.tasks:
            if self._is_due(task, now):
                self.last_runs[task] = (now, self.threads.submit(task.run))
        for task, (started, run) in self.last_runs.items():
            # `cancel` succeeds only if the run has not begun.
            if now - started > LONGEST_WAIT_SECONDS and run.cancel():
                self.last_runs[task] = (now, self.spare_threads.submit(task.run_and_disconnect))
        if now - self.failures_recorded > HEARTBEAT_SECONDS:
            self.failures_recorded = now
            for task in self.last_runs:
                if not task.is_housekeeping and self._is_failing(task, now):
                    record_heartbeat(FAILING + task.name)
            for title in frozen_clusters():
                record_heartbeat(FAILING + title)
        if had_timers := send_due_notifications():
            # More may be due at once. The pause lets the drain take the alerts' lock first.
            time.sleep(0.2)
        return had_timers

    def _is_due(self, task: PeriodicTask, now: float) -> bool:
        """Also notes how the last run ended. A task never runs twice at once."""
        if task not in self.last_runs:
            # `send_heartbeat` would send nothing before the workers have recorded their first heartbeats.
            return not task.is_housekeeping or now - self.started >= 2
        started, run = self.last_runs[task]
        if not run.done():
            return False
        if run.result():
            self.failing_since.pop(task, None)
        else:
            self.failing_since.setdefault(task, started)
        return now - started >= task.every_seconds * 0.95

    def _is_failing(self, task: PeriodicTask, now: float) -> bool:
        started, run = self.last_runs[task]
        if not run.done():
            if now - started > STUCK_SECONDS:
                return True
            # This run has not failed yet, so count only up to the one before it.
            started -= task.every_seconds
        return started - self.failing_since.get(task, now) >= FAILING_SECONDS
