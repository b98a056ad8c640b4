import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext

import pytest

from tests.faults.campaign import is_listening
from tests.support.driver import run_event
from tests.support.postgres import Postgres
from tests.support.receiver import free_port
from tests.support.server import TOCSIN, RemoteDriver, Server, eventually

pytestmark = pytest.mark.system


def launch(stack, command, env=None):
    process = subprocess.Popen(list(map(str, command)), env=env, stdout=subprocess.DEVNULL)
    stack.callback(process.wait)
    stack.callback(process.terminate)


def test_three_webs_and_three_workers_racing_on_the_same_jobs_alert_as_one_would(tmp_path, receiver):
    """On PostgreSQL each has its own data folder, as on separate machines, and Redis is the broker."""
    on_postgres = bool(os.environ.get("TEST_DATABASE_URL"))
    with Postgres(max_connections=200) if on_postgres else nullcontext() as postgres, ExitStack() as stack:
        (home := tmp_path / "first").mkdir()
        site = Server(
            home, postgres.url if postgres else "", TOCSIN_WEB_PROCESSES="1", TOCSIN_TASK_WORKERS="1"
        )
        if postgres:
            port = free_port()
            launch(
                stack,
                ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", tmp_path],
            )
            eventually(lambda: is_listening(port))
            site.env["TOCSIN_REDIS_URL"] = f"redis://127.0.0.1:{port}"
        ports = [free_port() for _ in range(3)]
        for number, arguments in enumerate([*(["web", "--port", port] for port in ports), *[["worker"]] * 3]):
            own = shutil.copytree(home, tmp_path / str(number)) if postgres else home
            launch(stack, [*TOCSIN, *arguments], {**site.env, "TOCSIN_HOME": str(own)})
        eventually(lambda: all(map(is_listening, ports)), 120)
        webs = [RemoteDriver(f"http://127.0.0.1:{port}", site.api.key) for port in ports]
        api = webs[0]
        etl = api.integration()
        api.monitor(etl, api.audience(receiver.url))

        def post_everywhere(events):
            with ThreadPoolExecutor(6) as pool:
                bodies = [{"events": [event]} for event in events]
                list(pool.map(lambda web: web.push(etl, "/ingest/v1/etl/runs", *bodies), webs * 2))

        post_everywhere([run_event(f"job-{n % 10}") for n in range(50)])
        post_everywhere([run_event(f"job-{n}", "success") for n in range(10)])
        assert [(alert["status"], alert["failure_count"]) for alert in api.list("alerts/")] == [
            ("recovered", 5)
        ] * 10
        assert sorted(receiver.types()) == ["alert.closed"] * 10 + ["alert.opened"] * 10
        assert not any(api.get("status/").values())
