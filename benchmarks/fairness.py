"""From the post of a failure to its webhook, while another integration has 100,000 events waiting.

The waiting events are failures of 1,000 jobs, and are put in the inbox of a real server in one commit.
Failures of the other integration are then timed, one after another, until that backlog is gone.
"""

import json
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from uuid import UUID, uuid4

from benchmarks.harness import SMALL, load_django, print_table, real_server
from benchmarks.latency import RUNS, Stopwatch
from benchmarks.table_monitors import REAL_TABLES, create_tables, watch
from benchmarks.throughput import stored
from tests.support.databases import create_database
from tests.support.postgres import Postgres
from tests.support.receiver import Receiver
from tests.support.waiting import eventually

EVENTS, JOBS = (10_000, 100) if SMALL else (100_000, 1000)
ANY_WAITING = "SELECT EXISTS (SELECT 1 FROM pipeline_entry WHERE lane = 'fast')"


def fill_inbox(integration_id: str, count: int, jobs: int, size: int) -> None:
    """Runs in `tocsin manage shell`. Each entry has `size` events."""
    from django.db import transaction

    from common.chunks import in_chunks
    from pipeline.inbox import ENTRY_KINDS, accept_all
    from tests.support.driver import run_event

    events = [run_event(f"job-{number % jobs}", error="Duplicate key") for number in range(count)]
    bodies = [json.dumps({"events": chunk}).encode() for chunk in in_chunks(events, size)]
    with transaction.atomic():
        for chunk in in_chunks(bodies, 1000):
            accept_all([(ENTRY_KINDS["runs"], UUID(integration_id), body, "push") for body in chunk])


def time_during_backlog(server: Any, size: int, meanwhile: Callable[[], object] = list) -> list[str]:
    from tests.support.driver import run_event

    api, hook, times = server.api, Stopwatch(), list[float]()
    quiet, busy = api.integration(), api.integration()
    api.monitor(quiet, api.audience(hook.url))
    api.monitor(busy, api.audience(Receiver().url))

    def post() -> None:
        event = run_event(uuid4().hex, error="Out of memory")
        api.expect(202, "POST", RUNS, {"events": [event]}, key=quiet["key"])

    hook.time(post)
    fill = f"from benchmarks.fairness import fill_inbox; fill_inbox{busy['id'], EVENTS, JOBS, size}"
    server.run("manage", "shell", "--command", fill)
    started = time.perf_counter()
    while not times or stored(server, ANY_WAITING):
        meanwhile()
        time.sleep(random.uniform(0, 0.5))  # A failure may come at any point of a batch.
        times.append(hook.time(post))
    took = time.perf_counter() - started
    failures = "SELECT count(*) FROM alerts_failure WHERE error = 'Duplicate key'"
    assert stored(server, failures) % EVENTS == 0 and not api.get("status/")["set_aside"]
    return [str(len(times)), f"{statistics.median(times):.2f} s", f"{max(times):.2f} s", f"{took:.0f} s"]


def measure(name: str, database_url: str, warehouse_url: str) -> list[list[str]]:
    with real_server(database_url, TOCSIN_ALLOWED_NETWORKS="127.0.0.0/8") as server:
        api, vendor = server.api, Stopwatch()
        alone = time_during_backlog(server, size=1)

        warehouse = api.create("warehouses/", name="Real", type="postgres", url=warehouse_url)
        eventually(lambda: api.get(f"warehouses/{warehouse['id']}/")["discovered_at"], 300)
        api.integration("airflow", connection={"url": f"{vendor.url}/hang", "token": "a token"})
        eventually(lambda: vendor.requests)
        # Run now counts every table again, so asking all the time keeps the measuring going.
        run_now = partial(api.expect, 202, "POST", f"monitors/{watch(api, warehouse)['id']}/run/")
        crowded = time_during_backlog(server, size=100, meanwhile=run_now)
        measured = "SELECT count(DISTINCT table_id) FROM monitors_volumeresult"
        eventually(lambda: stored(server, measured) == REAL_TABLES, 300)
        vendor.over.set()
    return [
        [name, "Posted singly", *alone],
        [name, f"In batches of 100, while {REAL_TABLES:,} tables are measured and a source hangs", *crowded],
    ]


def main() -> None:
    load_django(migrate=False)
    with Postgres(fsync="on") as postgres, Postgres() as warehouse:
        create_tables(warehouse.url)
        databases = {"SQLite": "", "PostgreSQL": create_database(postgres.url)}
        rows = [row for name, url in databases.items() for row in measure(name, url, warehouse.url)]
    header = ["Failures timed", "Median", "Slowest (target 1 s)", "Backlog gone after"]
    print_table(["Database", f"{EVENTS:,} events waiting", *header], rows)


if __name__ == "__main__":
    main()
