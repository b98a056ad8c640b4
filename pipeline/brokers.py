"""Tocsin's django-q2 brokers. `Q_CLUSTER` in the settings says which cluster uses which."""

import logging
import time
from functools import cached_property
from multiprocessing import SimpleQueue

from django.conf import settings
from django.db import connection
from django_q.brokers import Broker
from django_q.brokers.orm import ORM
from django_q.tasks import async_task

from common.db.connections import OUTAGE_ERRORS
from common.db.locks import MACHINES_LOCK, count_holders
from common.wakeup import Wakeup, wake_everywhere, wake_now
from pipeline.cluster_progress import PROGRESS
from pipeline.workers import run_drain, run_slow_queue

logger = logging.getLogger(__name__)

# A machine pauses this long for each task that it runs, so that the least busy one takes the next.
PAUSE_PER_TASK = 0.05


class DatabaseBroker(ORM):
    """Keeps tasks in the database. While there are none, it blocks until it is woken, or for a second."""

    # The tasks that this cluster has taken. A task's row is deleted when the task ends.
    _taken: tuple[int, ...] = ()

    def enqueue(self, task: str) -> int:
        task_id = super().enqueue(task)
        wake_everywhere(self.list_key)
        return task_id

    def dequeue(self) -> list[tuple[int, str]] | None:
        PROGRESS[self.list_key].note_asked()
        try:
            if tasks := self._take():
                PROGRESS[self.list_key].note_taken()
                return tasks
            self._wakeup.wait(1)
        except OUTAGE_ERRORS as error:
            # If this raised, django-q2 would wait ten seconds before it asks again.
            logger.error("The queue %s cannot be read: %s", self.list_key, error)
            connection.close()
            time.sleep(1)
        return None

    def acknowledge(self, task_id: int) -> None:
        """Waits for an outage to end. An error here would restart the cluster, and kill its other tasks."""
        while True:
            try:
                super().acknowledge(task_id)
                wake_now(self.list_key)
                return
            except OUTAGE_ERRORS:
                connection.close()
                time.sleep(1)

    def _take(self) -> list[tuple[int, str]] | None:
        """Takes a task only for a free worker. django-q2 would take two more, which others could run."""
        if self._taken:
            self._taken = tuple(self.get_connection().filter(pk__in=self._taken).values_list("pk", flat=True))
        cluster = settings.Q_CLUSTER["ALT_CLUSTERS"].get(self.list_key, settings.Q_CLUSTER)
        if len(self._taken) >= cluster["workers"]:
            return None
        if self._taken and count_holders(MACHINES_LOCK) > 1:
            time.sleep(len(self._taken) * PAUSE_PER_TASK)
        # An empty list means that another machine was faster, and there may be more tasks.
        while (tasks := super().dequeue()) == []:
            pass
        self._taken += tuple(task_id for task_id, _ in tasks or ())
        return tasks

    @cached_property
    def _wakeup(self) -> Wakeup:
        return Wakeup(self.list_key)


class InboxBroker(Broker):
    """Keeps the two inbox tasks running, by queueing each one again when it ends.

    The inbox table holds the work, so this queue can stay in memory, and each cluster has its own. A task
    takes many batches, because passing each batch through the queue would delay every notification.
    """

    def __init__(self, list_key: str | None = None) -> None:
        super().__init__(list_key)
        self._tasks: SimpleQueue[str] = SimpleQueue()
        for function in (run_drain, run_slow_queue):
            async_task(function, broker=self)

    def enqueue(self, task: str) -> None:
        self._tasks.put(task)

    def dequeue(self) -> list[tuple[str, str]]:
        # The task serves as its own id, so that `acknowledge` gets it back.
        task = self._tasks.get()
        return [(task, task)]

    def acknowledge(self, task_id: str) -> None:
        self.enqueue(task_id)

    def ping(self) -> bool:
        return True
