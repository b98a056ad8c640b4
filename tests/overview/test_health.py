from concurrent.futures import wait
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from overview.health import send_heartbeat, stalled_workers
from pipeline import backlog, cluster_progress, heartbeats, inbox, workers
from pipeline.models import Entry
from tests.support.driver import run_event
from tests.support.lineage import table_edges
from tests.support.samples import SAMPLES, read_json
from tests.support.volume import add_warehouse
from tests.support.waiting import eventually
from tocsin.server import scheduler
from tocsin.server.scheduler import PeriodicTask, Scheduler


@pytest.fixture
def running(db, time_machine):
    time_machine.move_to(datetime.now(UTC))
    heartbeats.record_heartbeat("drain")
    heartbeats.record_heartbeat("scheduler")
    heartbeats.record_heartbeat("sender")


def test_readiness_and_the_heartbeat_notice_a_stalled_worker(
    client, running, time_machine, receiver, settings
):
    settings.TOCSIN_HEARTBEAT_URL = receiver.url
    send_heartbeat()
    assert (client.get("/readyz").status_code, len(receiver.requests)) == (200, 1)

    time_machine.shift(timedelta(minutes=1))
    heartbeats.record_heartbeat("scheduler")
    heartbeats.record_heartbeat("sender")
    send_heartbeat()
    assert (client.get("/readyz").json(), len(receiver.requests)) == ({"status": "Not running: drain."}, 1)
    assert client.get("/healthz").status_code == 200


def readiness(client):
    for name in ("drain", "scheduler", "sender"):
        heartbeats.record_heartbeat(name)
    return client.get("/readyz").json()["status"]


def test_a_worker_that_loops_on_an_error_has_no_heartbeat(db, monkeypatch):
    def step(is_paced):
        workers.stopping.value = 1
        raise RuntimeError("Broken")

    monkeypatch.setattr(workers, "stopping", SimpleNamespace(value=0))
    monkeypatch.setattr(workers, "connection", Mock())
    monkeypatch.setattr(workers, "drain_once", step)
    workers.run_drain()
    assert "drain" in stalled_workers()


def test_readiness_notices_a_periodic_task_that_keeps_failing(client, running, monkeypatch):
    def always():
        raise RuntimeError("Broken")

    def once():
        assert now > 0

    now = 0
    monkeypatch.setattr(scheduler, "time", SimpleNamespace(monotonic=lambda: now))
    housekeeping = PeriodicTask(lambda: always(), 1, is_housekeeping=True)
    loop = Scheduler([PeriodicTask(always, 1), PeriodicTask(once, 1), housekeeping])
    while now < 30:
        loop.step()
        wait([run for _, run in loop.last_runs.values()])
        now += 1
    assert readiness(client) == f"Failing: {__name__}.always."


@pytest.mark.parametrize(
    ("once", "each_second", "status"),
    [
        ([], ["reset"], "ok"),  # stopped for lack of work
        ([], ["note_asked"], "ok"),
        (["note_taken", "start_task", "end_task"], ["note_asked"], "ok"),
        (["note_taken", "start_task", "note_taken"], [], "ok"),  # A task waits for a long one.
        ([], [], "Failing: collection cluster."),
        (["note_taken", "start_task", "end_task"], [], "Failing: collection cluster."),
        (["note_taken"], ["note_asked"], "Failing: collection cluster."),  # Only its workers are frozen.
    ],
)
def test_readiness_tells_a_frozen_cluster_from_an_idle_or_busy_one(
    client, running, monkeypatch, once, each_second, status
):
    now, progress = 1, cluster_progress.ClusterProgress("collection cluster")
    for module in (scheduler, cluster_progress):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(cluster_progress, "TICK_SECONDS", 0.01)
    monkeypatch.setitem(cluster_progress.PROGRESS, "collection", progress)
    loop = Scheduler([PeriodicTask(lambda: None, 1, is_housekeeping=True)])
    progress.reset()
    for name in once:
        now += 1
        getattr(progress, name)()
    for _ in range(40):
        now += 1
        for name in each_second:
            getattr(progress, name)()
    eventually(lambda: (progress.frozen_seconds == 0) == (status == "ok"))
    loop.step()
    progress.end_task()
    assert readiness(client) == status


def test_readiness_notices_events_that_do_not_move(api, etl, client, running, time_machine):
    api.expect(202, "POST", "/ingest/v1/etl/runs", {"events": [run_event("load")]}, key=etl["key"])
    assert readiness(client) == "ok"
    time_machine.shift(timedelta(minutes=2))
    assert readiness(client) == "Events are waiting, and none is being processed."
    heartbeats.record_heartbeat(heartbeats.BUSY + "drain")
    assert readiness(client) == "ok"


def test_readiness_notices_that_every_event_is_set_aside(api, etl, client, running):
    answers = []
    for _ in range(5):
        api.expect(202, "POST", "/ingest/v1/etl/runs", {"events": [run_event("load")]}, key=etl["key"])
        inbox.set_aside(Entry.objects.latest("pk").pk, "It broke")
        answers.append(readiness(client))
    assert answers == ["ok"] * 4 + ["The latest events have all been set aside."]
    api.push_runs(etl, run_event("load"))
    assert readiness(client) == "ok"


def test_readiness_notices_that_no_message_gets_through(
    api, etl, hook, receiver, client, running, time_machine
):
    receiver.reply = lambda request: (200 if request.path == "/other" else 503, "")
    api.monitor(etl, hook)
    api.push_runs(etl, run_event("load"))
    assert readiness(client) == "ok"
    time_machine.shift(timedelta(minutes=11))
    assert readiness(client) == "Messages are waiting, and none is getting through."
    other = api.integration()
    api.monitor(other, api.audience(f"{receiver.url}/other"))
    api.push_runs(other, run_event("load"))
    assert readiness(client) == "ok"


def test_a_periodic_task_falls_to_one_machine_and_survives_the_clock_going_back(running, time_machine):
    assert [heartbeats.record_heartbeat("task", 60), heartbeats.record_heartbeat("task", 60)] == [True, False]
    time_machine.shift(timedelta(days=-1))
    assert heartbeats.record_heartbeat("task", 60)


def test_metrics_need_an_admins_key(api, etl, client):
    api.monitor(etl)
    api.push_runs(etl, run_event("load"))
    reply = api.request("GET", "/metrics", Accept="application/openmetrics-text")
    assert 'tocsin_open_alerts{status="open"} 1.0' in reply.text
    assert client.get("/metrics").status_code == 401
    assert api.user("editor", all_domains=True).request("GET", "/metrics").status_code == 403


def test_a_flood_of_lineage_refuses_only_more_lineage(api, etl, settings, monkeypatch):
    def post(path, events, sender):
        monkeypatch.setattr(backlog, "_last_check", (0.0, backlog.Refusals()))
        return api.request("POST", f"/ingest/v1/{path}", {"events": events}, key=sender["key"]).status_code

    warehouse, settings.TOCSIN_MAX_BACKLOG = add_warehouse(api), 1
    edges = [table_edges("d.s.b", "d.s.a")]
    assert [post("lineage", edges, warehouse) for _ in range(3)] == [202, 202, 503]
    assert post("bi/metadata", [{"asset_source_id": "1", "name": "Sales"}], warehouse) == 503
    assert [post("etl/runs", [run_event("load")], etl) for _ in range(3)] == [202, 202, 503]
    assert api.request("GET", "/healthz").status_code == 200


def test_a_full_inbox_asks_those_who_filled_it_to_come_back(api, etl, settings, monkeypatch):
    def post(integration=etl, key=None):
        monkeypatch.setattr(backlog, "_last_check", (0.0, backlog.Refusals()))
        body = {"events": [run_event("load")], "resource": {"uuid": integration["id"]}}
        return api.request("POST", "/ingest/v1/etl/runs", body, key=key or integration["key"])

    settings.TOCSIN_MAX_BACKLOG = 1
    assert [post().status_code for _ in range(3)] == [202, 202, 503]
    assert post()["Retry-After"] == "10"
    assert post(key=api.key).status_code == 503
    assert post(api.integration()).status_code == post(api.integration(), api.key).status_code == 202
    assert api.request("GET", "/healthz").status_code == 200
    # Nobody has a large share, but together they fill it.
    monkeypatch.setattr(backlog, "SMALL_SHARE", 100)
    assert post(api.integration()).status_code == 503
    assert api.request("GET", "/healthz").json() == {"status": "The inbox is full."}
    callback = read_json(SAMPLES / "montecarlo" / "airflow-task-failed.json")
    assert (
        api.request(
            "POST", callback["path"], callback["body"], key=api.integration("airflow")["key"]
        ).status_code
        < 300
    )
    api.settle()
    assert post().status_code == 202
