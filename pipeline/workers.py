"""The workers that run all the time. Each takes a step when it is woken, and at least once a second.

The drain and the slow queue's worker are django-q2 tasks (see `InboxBroker`). The sender and the scheduler
are plain child processes of the supervisor.
"""

import logging
import math
import time
from collections.abc import Callable, Iterable
from functools import cache
from multiprocessing.sharedctypes import RawValue

from django.db import connection

from audiences.outbox.sender import Sender
from common.wakeup import Wakeup, wake_now
from pipeline.drain import drain_once, process_slow_entry
from pipeline.heartbeats import BUSY, record_heartbeat

logger = logging.getLogger(__name__)

# For each worker, how many seconds one step may take before the supervisor restarts the worker.
STALL_SECONDS = {"drain": 180, "slow_lane": 1800, "sender": 90, "scheduler": 300, "slack": 300}
HEARTBEAT_SECONDS = 5
# An inbox task ends after this long, and its broker then queues it again.
TASK_SECONDS = 60
# Each batch has a fixed cost. So the larger a batch was, the longer the drain lets the next one grow.
SECONDS_PER_ENTRY, LONGEST_BATCH_PERIOD = 0.01, 0.15
# Lets SQLite's other writers in between two batches, even when there is a backlog.
SHORTEST_PAUSE = {"sqlite": 0.02, "postgresql": 0}

# Memory that is shared with the supervisor. It has no locks, because a killed process could leave one held.
stopping = RawValue("b", 0)
_step_started = {name: RawValue("d", 0) for name in STALL_SECONDS}


def run_drain() -> None:
    run_worker("drain", _drain_step, TASK_SECONDS)


def run_slow_queue() -> None:
    run_worker("slow_lane", process_slow_entry, TASK_SECONDS)


def run_sender() -> None:
    sender = Sender(on_finish=lambda: wake_now("sender"))
    run_worker("sender", sender.step)
    sender.finish(5)


def run_worker(name: str, step: Callable[[], bool], seconds: float = math.inf) -> None:
    """Repeats `step` for `seconds`, or until the server stops. `step` returns whether it found work."""
    wakeup, deadline = _wakeup_for(name), time.monotonic() + seconds
    last_heartbeat, was_busy = -math.inf, False
    while not stopping.value and time.monotonic() < deadline:
        reset_stall_timers([name])
        try:
            was_busy |= (is_busy := step())
            # Only after a step that did not raise, so that a worker which always fails shows as stalled.
            if time.monotonic() - last_heartbeat > HEARTBEAT_SECONDS:
                record_heartbeat(name)
                if was_busy:
                    record_heartbeat(BUSY + name)
                last_heartbeat, was_busy = time.monotonic(), False
            wakeup.wait(0 if is_busy else 1)
        except Exception:
            logger.exception("The worker %s raised, and will try again", name)
            connection.close()
            time.sleep(0.5)
    # The next task in this process may be another worker, which must not get this one's wakeups.
    connection.close()


def reset_stall_timers(names: Iterable[str]) -> None:
    for name in names:
        _step_started[name].value = time.monotonic()


def has_stalled(name: str) -> bool:
    return time.monotonic() - _step_started[name].value > STALL_SECONDS[name]


def _drain_step() -> bool:
    started = time.monotonic()
    count = drain_once(is_paced=True)
    if count > 1:
        next_start = started + min(count * SECONDS_PER_ENTRY, LONGEST_BATCH_PERIOD)
        time.sleep(max(next_start - time.monotonic(), SHORTEST_PAUSE[connection.vendor]))
    return count > 0


@cache
def _wakeup_for(name: str) -> Wakeup:
    return Wakeup(name)
