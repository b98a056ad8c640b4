import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext

import pytest
import redis

from tests.lineage.warehouses.real import DuckDB
from tests.support.driver import run_event
from tests.support.migrated import migrated_database
from tests.support.postgres import Postgres
from tests.support.receiver import free_port, is_listening
from tests.support.redis_server import redis_server
from tests.support.server import TOCSIN, RemoteDriver, Server, eventually
from tests.support.volume import add_rule, size

pytestmark = pytest.mark.system

# Each cluster's scheduler ticks every 30 seconds. These are three ticks at one moment, without the wait.
# The task whose transaction is rolled back must never reach the queue.
EVERYTHING_FALLS_DUE = """
from concurrent.futures import ThreadPoolExecutor
from django.db import transaction
from django.utils import timezone
from django_q.models import Schedule
from django_q.scheduler import scheduler
from django_q.tasks import async_task
from monitors.models import ScheduledRule
with transaction.atomic():
    async_task("math.floor", 1)
    transaction.set_rollback(True)
ScheduledRule.objects.update(due_at=timezone.now())
Schedule.objects.update(next_run=timezone.now())
list(ThreadPoolExecutor(3).map(scheduler, [None] * 3))
"""


def launch(stack, command, env=None):
    process = subprocess.Popen(list(map(str, command)), env=env, stdout=subprocess.DEVNULL)
    stack.callback(process.wait)
    stack.callback(process.terminate)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Three webs and three workers.

    On PostgreSQL each has its own data folder, as on separate machines, and Redis is the broker.
    """
    on_postgres, folder = bool(os.environ.get("TEST_DATABASE_URL")), tmp_path_factory.mktemp("site")
    with Postgres(max_connections=200) if on_postgres else nullcontext() as postgres, ExitStack() as stack:
        (home := folder / "first").mkdir()
        if postgres:
            postgres.copy_database(migrated_database())
        site = Server(
            home,
            postgres.url if postgres else "",
            migrated=True,
            TOCSIN_WEB_PROCESSES="1",
            TOCSIN_TASK_WORKERS="1",
        )
        site.redis = None
        if postgres:
            site.env["TOCSIN_REDIS_URL"] = url = stack.enter_context(redis_server())
            site.redis = stack.enter_context(redis.Redis.from_url(url))
        ports = [free_port() for _ in range(3)]
        for number, arguments in enumerate([*(["web", "--port", port] for port in ports), *[["worker"]] * 3]):
            own = shutil.copytree(home, folder / str(number)) if postgres else home
            launch(stack, [*TOCSIN, *arguments], {**site.env, "TOCSIN_HOME": str(own)})
        eventually(lambda: all(map(is_listening, ports)), 120)
        # Each worker waits on two queues: the default one and collection's.
        eventually(lambda: not site.redis or site.redis.info("clients")["blocked_clients"] == 6, 120)
        site.webs = [RemoteDriver(f"http://127.0.0.1:{port}", site.api.key) for port in ports]
        yield site


def test_racing_on_the_same_jobs_alerts_as_one_process_would(site, receiver):
    api = site.webs[0]
    etl = api.integration()
    api.monitor(etl, api.audience(receiver.url))

    def post_everywhere(events):
        with ThreadPoolExecutor(6) as pool:
            bodies = [{"events": [event]} for event in events]
            list(pool.map(lambda web: web.push(etl, "/ingest/v1/etl/runs", *bodies), site.webs * 2))

    post_everywhere([run_event(f"job-{n % 10}") for n in range(50)])
    post_everywhere([run_event(f"job-{n}", "success") for n in range(10)])
    assert [(alert["status"], alert["failure_count"]) for alert in api.list("alerts/")] == [
        ("recovered", 5)
    ] * 10
    assert sorted(receiver.types()) == ["alert.closed"] * 10 + ["alert.opened"] * 10
    assert not any(api.get("status/").values())


def test_a_queued_task_runs_and_each_schedule_fires_once(site, receiver, tmp_path):
    api, shop = site.webs[0], DuckDB(tmp_path)
    shop.create_view("orders", 7)
    warehouse = api.create("warehouses/", name="Shop", **shop.fields)
    eventually(lambda: api.list("tables/"))

    add_rule(
        api, warehouse, size("LT", 1), table="sales.orders", schedule={"interval_crontab": ["0 0 29 2 *"]}
    )
    nothing = {"dags": [], "dag_runs": [], "import_errors": [], "total_entries": 0}
    receiver.reply = lambda request: (200, nothing)
    api.integration("airflow", connection={"url": receiver.url, "token": "a token"})

    def measured_and_collected():
        api.settle()
        listings = [request for request in receiver.requests if request.path.startswith("/api/v2/dags?")]
        return len(api.list("measurements/")), len(listings)

    eventually(lambda: measured_and_collected() == (1, 1))
    site.run("manage", "shell", "--command", EVERYTHING_FALLS_DUE, Q_CLUSTER_NAME="collection")
    eventually(lambda: min(measured_and_collected()) > 1)
    assert measured_and_collected() == (2, 2)
    if site.redis:
        queued = site.redis.info("commandstats")["cmdstat_rpush"]["calls"]
        assert queued == 6, "the listing of tables, the rule twice, the schedule, and two collections"
