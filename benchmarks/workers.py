"""Three `tocsin worker`s on one PostgreSQL: which of them measures each warehouse and collects each source.

Each worker has a data folder of its own, as on separate machines. Every task is asked for at the same moment,
and waits two seconds for its warehouse or source. A warehouse logs each query, with the PGOPTIONS of its
worker. A source finds the worker that holds the connection.
"""

import re
import shutil
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil
import psycopg

from benchmarks.harness import SMALL, load_django, print_table, seconds
from tests.jobs.sources.fakes.airflow import Airflow3
from tests.support.databases import create_database
from tests.support.postgres import Postgres
from tests.support.waiting import eventually

WORKERS, TASK_SECONDS = 3, 2
WAREHOUSES, SOURCES = (6, 6) if SMALL else (27, 48)
SLOW_VIEW = f"""
    CREATE FUNCTION note() RETURNS integer LANGUAGE plpgsql AS $$ BEGIN
        RAISE LOG 'measured % on %', current_user, current_setting('benchmark.worker');
        PERFORM pg_sleep({TASK_SECONDS});
        RETURN 0;
    END $$;
    CREATE VIEW slow AS SELECT note() AS n
"""

Workers = list[psutil.Process]


def worker_connected_to(port: int, workers: Workers) -> int:
    [pid] = {
        own.pid for own in psutil.net_connections("tcp4") if own.pid and own.raddr and own.raddr.port == port
    }
    return next(workers.index(parent) for parent in psutil.Process(pid).parents() if parent in workers)


def summary(name: str, count: int, done: list[tuple[object, int]], took: float) -> list[object]:
    """`done` has a task and its worker, for each time that a task ran."""
    by_task, by_worker = Counter(task for task, _ in done), Counter(worker for _, worker in done)
    shares = ", ".join(str(by_worker[number]) for number in range(WORKERS))
    return [name, count, shares, count - len(by_task), len(done) - len(by_task), f"{took:.1f} s"]


def measure_warehouses(api: Any, postgres: Postgres) -> list[object]:
    from tests.support.sql_monitors import add_check

    url, ids = create_database(postgres.url), []
    with psycopg.connect(url, autocommit=True) as database:
        database.execute(SLOW_VIEW)
        for number in range(WAREHOUSES):
            database.execute(f"CREATE USER shop{number} IN ROLE pg_read_all_data")
            own_url = url.replace("postgres@", f"shop{number}@")
            warehouse = api.create("warehouses/", name=f"shop-{number}", type="postgres", url=own_url)
            ids.append(add_check(api, warehouse, "SELECT n FROM public.slow WHERE n > 0")["id"])
    eventually(lambda: not api.get("status/")["inbox"], 300)

    def run() -> None:
        api.expect(202, "POST", "monitors/run/", {"ids": ids})
        eventually(lambda: not api.get("status/")["inbox"], 300)

    took = seconds(run)
    assert {api.get(f"monitors/{pk}/")["state"] for pk in ids} == {"passing"}
    logged = re.findall(r"measured (shop\d+) on (\d+)", postgres.log_path.read_text())
    return summary("Measuring", WAREHOUSES, [(user, int(worker)) for user, worker in logged], took)


def collect_sources(api: Any, workers: Workers) -> list[object]:
    done: list[tuple[object, int]] = []

    def add_source() -> None:
        fake = Airflow3()
        port = fake.server.server_port

        def note(request: Any) -> None:
            if request.path.startswith("/api/v2/dags?"):
                until = time.monotonic() + TASK_SECONDS
                done.append((port, worker_connected_to(port, workers)))
                time.sleep(max(until - time.monotonic(), 0))

        fake.run("load", "success")
        fake.fault = note
        api.integration("airflow", connection=fake.connection())

    def run() -> None:
        for _ in range(SOURCES):
            add_source()
        eventually(lambda: not api.get("status/")["inbox"], 300)

    took = seconds(run)
    assert len(api.list("jobs/")) == SOURCES
    return summary("Collection", SOURCES, done, took)


def main() -> None:
    load_django(migrate=False)
    from tests.support.server import TOCSIN, Server

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        postgres = stack.enter_context(Postgres(fsync="on", max_connections=200))
        (home := folder / "first").mkdir()
        site = Server(home, postgres.url, TOCSIN_ALLOWED_NETWORKS="127.0.0.0/8")

        def launch(name: str, *arguments: str) -> psutil.Process:
            env = {**site.env, "TOCSIN_HOME": str(shutil.copytree(home, folder / name))}
            env["PGOPTIONS"] = f"-c benchmark.worker={name}"
            process = stack.enter_context(psutil.Popen([*TOCSIN, *arguments], env=env, stderr=log))
            stack.callback(process.terminate)
            return process

        log = stack.enter_context((home / "server.log").open("w"))
        site.process = launch("web", "web", "--port", str(site.port))
        workers = [launch(str(number), "worker") for number in range(WORKERS)]
        eventually(site.is_up)
        eventually(lambda: site.api.http.get("/readyz").is_success)
        rows = [
            measure_warehouses(site.api, postgres),
            collect_sources(site.api, workers),
        ]
    print_table([f"{WORKERS} workers", "Tasks", "Run by each worker", "Not run", "Run again", "Time"], rows)


if __name__ == "__main__":
    main()
