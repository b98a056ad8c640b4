"""From the post of a failure to the arrival of its webhook, beside Alertmanager."""

import json
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import httpx

from benchmarks.harness import SMALL, load_django, print_table, real_server
from benchmarks.throughput import FAILURE, post_for, tocsin_rate
from tests.support.databases import create_database
from tests.support.postgres import Postgres
from tests.support.receiver import Receiver

SAMPLES = 10 if SMALL else 100
RUNS = "/ingest/v1/etl/runs"


class Stopwatch(Receiver):
    """Notes when each request arrives. `/hang` never answers."""

    def __init__(self) -> None:
        super().__init__()
        self.arrived, self.over = threading.Semaphore(0), threading.Event()
        self.reply = self._note

    def _note(self, request: Any) -> tuple[int, str]:
        if request.path.startswith("/hang"):
            self.over.wait()
        else:
            self.last_at = time.perf_counter()
            self.arrived.release()
        return 200, ""

    def time(self, post: Callable[[], object], expected: int = 1) -> float:
        start = time.perf_counter()
        post()
        for _ in range(expected):
            assert self.arrived.acquire(timeout=120), "A webhook never arrived"
        return self.last_at - start

    def sample(self, post: Callable[[int], object]) -> list[float]:
        times = []
        for number in range(SAMPLES + 1):
            times.append(self.time(lambda: post(number)))  # noqa: B023
            time.sleep(0.07)
        return times[1:]


def alertmanager_delay() -> float:
    from benchmarks.peers import alertmanager

    watch = Stopwatch()
    with alertmanager(watch.url) as url, httpx.Client(trust_env=False) as http:
        times = watch.sample(
            lambda n: http.post(f"{url}/api/v2/alerts", json=[{"labels": {"alertname": f"job-{n}"}}])
        )
    return statistics.median(times)


@contextmanager
def steady_load(server: Any, key: str, rate: float) -> Iterator[None]:
    with ThreadPoolExecutor(1) as pool:
        seconds = 3 + SAMPLES // 4
        # Each of wrk's 16 connections pauses between requests.
        load = pool.submit(
            post_for, seconds, server.url + RUNS, FAILURE, key=key, wrap=True, pause=16_000 / rate
        )
        time.sleep(1)
        yield
        load.result()


def measure(database_url: str) -> tuple[float, float, float]:
    from tests.support.driver import run_event

    watch = Stopwatch()
    with real_server(database_url) as server:
        api = server.api
        timed, busy, hanging = api.integration(), api.integration(), api.integration()
        api.monitor(timed, api.audience(watch.url))
        api.monitor(hanging, api.audience(f"{watch.url}/hang"))
        api.monitor(busy)

        def post(integration: Any, *jobs: str) -> None:
            body = json.dumps({"events": [run_event(job, error="Duplicate key") for job in jobs]}).encode()
            api.expect(202, "POST", RUNS, body, key=integration["key"])

        idle = statistics.median(watch.sample(lambda n: post(timed, f"idle-{n}")))
        storm = watch.time(
            lambda: [
                post(timed, *(f"storm-{n}" for n in range(first, first + 100)))
                for first in range(0, 1000, 100)
            ],
            1000,
        )
        peak = tocsin_rate(server, RUNS, FAILURE, busy["key"], seconds=4, wrap=True)
        post(hanging, *(f"hang-{n}" for n in range(100)))
        with steady_load(server, busy["key"], peak / 2):
            loaded = watch.sample(lambda n: post(timed, f"loaded-{n}"))
        watch.over.set()
        return idle, statistics.quantiles(loaded, n=100, method="inclusive")[-1], storm


def main() -> None:
    load_django(migrate=False)
    peer = alertmanager_delay()
    with Postgres(fsync="on") as postgres:
        idle, loaded, storm = zip(measure(""), measure(create_database(postgres.url)), strict=True)
    print_table(
        ("From post to webhook", "SQLite", "PostgreSQL", "Alertmanager", "Target"),
        [
            (
                "Median, idle",
                *(f"{t * 1000:.0f} ms ({t / peer:.0f}×)" for t in idle),
                f"{peer * 1000:.1f} ms",
                "15×",
            ),
            (
                "99th percentile, at half the peak rate with one receiver hanging",
                *(f"{t * 1000:.0f} ms" for t in loaded),
                "",
                "1 s",
            ),
            ("1,000 jobs failing at once, to the last webhook", *(f"{t:.1f} s" for t in storm), "", "5 s"),
        ],
    )


if __name__ == "__main__":
    main()
