"""From a request to the end of its queued task, on a real server with each broker."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.harness import SMALL, load_django, print_table, real_server, seconds
from tests.support.databases import create_database
from tests.support.postgres import Postgres
from tests.support.redis_server import redis_server
from tests.support.waiting import eventually

REQUESTS = 3 if SMALL else 20


def time_tasks(tasks: list[Callable[[], object]]) -> str:
    times = []
    for task in tasks:
        time.sleep(1)  # A worker exits after each task, and its successor should be ready.
        times.append(1000 * seconds(task))
    return f"{statistics.median(times):.0f} ms, {max(times):.0f} ms"


def time_reruns(api: Any) -> str:
    from tests.faults.features import PatientAirflow

    airflow = PatientAirflow()
    airflow.add_job("dag_0")
    source = api.integration("airflow", connection=airflow.connection(), allows_rerun=True)
    path, monitor = f"integrations/{source['id']}/", api.monitor(source)
    eventually(lambda: api.get(path)["state"]["collected_until"])
    for number in range(REQUESTS):
        airflow.run(f"dag_{number}", "failed")
    api.expect(202, "POST", f"{path}collect/")
    list_alerts = partial(api.list, f"alerts/?monitor={monitor['id']}")
    eventually(lambda: len(list_alerts()) == REQUESTS)

    def rerun(alert: dict[str, Any]) -> None:
        api.expect(202, "POST", f"alerts/{alert['id']}/rerun/")
        eventually(lambda: airflow.cleared[alert["job_names"][0]], pause=0.01)

    return time_tasks([partial(rerun, alert) for alert in list_alerts()])


def time_runs(api: Any, warehouse_url: str) -> str:
    from tests.support.sql_monitors import add_check

    warehouse = api.create("warehouses/", name="Real", type="postgres", url=warehouse_url)
    path = f"monitors/{add_check(api, warehouse, 'SELECT 1 WHERE false')['id']}/"

    def run_now() -> None:
        before = api.get(path)["last_run_at"]
        api.expect(202, "POST", f"{path}run/")
        eventually(lambda: api.get(path)["last_run_at"] != before, pause=0.01)

    run_now()
    return time_tasks([run_now] * REQUESTS)


def main() -> None:
    load_django(migrate=False)
    rows = []
    with Postgres(fsync="on") as postgres, redis_server() as redis_url:
        sites = {
            "SQLite": ("", ""),
            "PostgreSQL": (create_database(postgres.url), ""),
            "PostgreSQL, with Redis": (create_database(postgres.url), redis_url),
        }
        for name, (database_url, broker_url) in sites.items():
            settings = {"TOCSIN_REDIS_URL": broker_url, "TOCSIN_ALLOWED_NETWORKS": "127.0.0.0/8"}
            with real_server(database_url, **settings) as server:
                rows.append([name, time_reruns(server.api), time_runs(server.api, postgres.url)])
    print_table(["Median and slowest", "Re-run, until the source has it", "Run now, until its result"], rows)


if __name__ == "__main__":
    main()
