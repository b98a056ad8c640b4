"""What the benchmarks share. They run on SQLite, or on the PostgreSQL server in TEST_DATABASE_URL.

Call `load_django` before importing any model.
"""

import atexit
import gc
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from tests.support.databases import create_database, drop_database

SMALL = "--small" in sys.argv

Answer = TypeVar("Answer")


def load_django(*, migrate: bool = True) -> None:
    """Loads Django on an empty database that is removed at exit."""
    import django
    from django.core.management import call_command

    if migrate and (url := create_database()):
        os.environ["TEST_DATABASE_URL"] = url
        atexit.register(drop_database, url)
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    django.setup()
    if migrate:
        in_own_process(lambda: call_command("migrate", verbosity=0, skip_checks=True))
    # As the server does for its workers.
    gc.freeze()


def in_own_process(work: Callable[[], Answer]) -> Answer:
    """As a worker runs a task, so that the peak of memory is that of this work alone."""
    from django.db import connection

    connection.close()
    context = multiprocessing.get_context("fork")
    answer, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(work()))
    child.start()
    sender.close()
    result: Answer = answer.recv()
    child.join()
    return result


def admin_driver() -> Any:
    """A `tests.support.driver.Driver` for a new admin, in this process."""
    from access.keys import issue_key
    from access.models import User
    from tests.support.driver import Driver

    return Driver(issue_key(User.objects.create_superuser("admin", all_domains=True))[1])


@contextmanager
def real_server(database_url: str | None = None, **settings: str) -> Iterator[Any]:
    """A `tests.support.server.Server`: `tocsin serve` with its defaults, on a database of its own."""
    from tests.support.server import Server

    with tempfile.TemporaryDirectory() as home:
        server = Server(Path(home), database_url, **settings)
        try:
            yield server.start()
        finally:
            server.discard()


def seconds(work: Callable[[], object], repeat: int = 1) -> float:
    """The median time of `repeat` calls."""
    times = []
    for _ in range(repeat):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def peak_megabytes() -> float:
    """The most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
