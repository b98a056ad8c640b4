"""Runs the web server and the workers as child processes, and restarts any that dies or stalls."""

import gc
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing import connection as pipes
from multiprocessing import get_context

import click
import psutil
from django.conf import settings
from django.db import connections

from audiences.channels.slack_buttons import has_buttons
from common.stack import with_large_stack
from common.wakeup import wake_now
from pipeline.cluster_progress import PROGRESS, RESTART_AFTER_SECONDS, ClusterProgress
from pipeline.slack_worker import run_slack
from pipeline.workers import has_stalled, reset_stall_timers, run_sender, stopping
from tocsin.server.clusters import run_cluster
from tocsin.server.scheduler import run_scheduler
from tocsin.server.web import load_site, run_web

logger = logging.getLogger(__name__)

STOP_SECONDS = 8
_lifelines: set[int] = set()


def supervise(address: tuple[str, int] | None, workers: bool) -> None:
    """Runs until SIGTERM or SIGINT. Children are forked, so they share the memory of the loaded code."""
    if address:
        require_free(*address)
        load_site()
    connections.close_all()
    # Otherwise the garbage collector writes to the shared pages, and each child gets its own copy.
    gc.freeze()
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    children = [Child("web server", lambda: run_web(*address))] if address else []
    if workers:
        children += [
            Child("inbox cluster", lambda: run_cluster("inbox"), workers=["drain", "slow_lane"]),
            Child("sender", run_sender, workers=["sender"], stops_by_itself=True),
            Child("scheduler", run_scheduler, workers=["scheduler"], stops_by_itself=True),
            *(Child(own.title, partial(run_cluster, name), progress=own) for name, own in PROGRESS.items()),
        ]
        if has_buttons():
            children.append(Child("Slack worker", run_slack, workers=["slack"], stops_by_itself=True))
    click.echo(
        f"Tocsin is at {settings.TOCSIN_URL}" if address else "Tocsin's workers are running.", err=True
    )
    while not stop.is_set():
        pipes.wait([child.process.sentinel for child in children], 0.5)
        for child in children:
            # The pause is for a stop signal that reached the child before it reached the supervisor.
            if child.needs_restart() and not stop.wait(0.2):
                logger.error("Restarting the %s", child.name)
                child.kill()
                child.start()
    _stop(children)


def require_free(host: str, port: int) -> None:
    """Granian's processes share their port, so they would not notice another Tocsin on the same port."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise click.ClickException(f"Cannot listen on {host}:{port}: {error.strerror}") from None


class Child:
    """A child process and all that it forks. They all read a pipe, the lifeline, and exit when it closes."""

    def __init__(
        self,
        name: str,
        run: Callable[[], None],
        workers: Sequence[str] = (),
        stops_by_itself: bool = False,
        progress: ClusterProgress | None = None,
    ) -> None:
        """A child that `stops_by_itself` watches the `stopping` flag. The others get SIGTERM."""
        self.name, self.run, self.workers, self.stops_by_itself = name, run, workers, stops_by_itself
        self.progress = progress
        self.start()

    def start(self) -> None:
        if self.progress:
            self.progress.reset()
        reset_stall_timers(self.workers)
        watched, self.lifeline = os.pipe()
        _lifelines.add(self.lifeline)
        self.process = get_context("fork").Process(target=self._main, args=(watched,), name=self.name)
        self.process.start()
        os.close(watched)

    def needs_restart(self) -> bool:
        is_frozen = self.progress is not None and self.progress.frozen_seconds > RESTART_AFTER_SECONDS
        return is_frozen or not self.process.is_alive() or any(map(has_stalled, self.workers))

    def kill(self) -> None:
        with suppress(psutil.Error):
            if self.process.is_alive():
                for descendant in psutil.Process(self.process.pid).children(recursive=True):
                    descendant.kill()
        self.process.kill()
        self.process.join()
        _lifelines.remove(self.lifeline)
        os.close(self.lifeline)

    def _main(self, watched: int) -> None:
        def die_with_supervisor() -> None:
            threading.Thread(target=lambda: (os.read(watched, 1), os._exit(1)), daemon=True).start()

        for lifeline in _lifelines:
            os.close(lifeline)
        die_with_supervisor()
        os.register_at_fork(after_in_child=die_with_supervisor)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with_large_stack(self.run)


def _stop(children: list[Child]) -> None:
    for child in children:
        if not child.stops_by_itself:
            child.process.terminate()
    stopping.value = 1
    for child in children:
        for name in child.workers:
            wake_now(name)
    deadline = time.monotonic() + STOP_SECONDS
    for child in children:
        while child.process.is_alive() and time.monotonic() < deadline:
            time.sleep(0.05)
        child.kill()
