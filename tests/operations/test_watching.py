from datetime import UTC, datetime, timedelta

import pytest

from pipeline import pulses
from pipeline.health import send_heartbeat
from pipeline.intake import backlog
from tests.support.driver import run_event
from tests.support.samples import SAMPLES, read_json


@pytest.fixture
def running(db, time_machine):
    time_machine.move_to(datetime.now(UTC))
    pulses.beat("drain")
    pulses.beat("sender")


def test_readiness_and_the_heartbeat_notice_a_stalled_worker(
    client, running, time_machine, receiver, settings
):
    settings.TOCSIN_HEARTBEAT_URL = receiver.url
    send_heartbeat()
    assert (client.get("/readyz").status_code, len(receiver.requests)) == (200, 1)

    time_machine.shift(timedelta(minutes=1))
    pulses.beat("sender")
    send_heartbeat()
    assert (client.get("/readyz").json(), len(receiver.requests)) == ({"status": "Not running: drain."}, 1)
    assert client.get("/healthz").status_code == 200


def test_a_duty_falls_to_one_machine_and_survives_the_clock_going_back(running, time_machine):
    assert [pulses.beat("duty", 60), pulses.beat("duty", 60)] == [True, False]
    time_machine.shift(timedelta(days=-1))
    assert pulses.beat("duty", 60)


def test_metrics_need_an_admins_key(api, etl, client):
    api.monitor(etl)
    api.push_runs(etl, run_event("load"))
    reply = api.request("GET", "/metrics", Accept="application/openmetrics-text")
    assert 'tocsin_open_alerts{status="open"} 1.0' in reply.text
    assert client.get("/metrics").status_code == 401
    assert api.user("editor", all_domains=True).request("GET", "/metrics").status_code == 403


def test_a_full_inbox_asks_senders_to_come_back(api, etl, settings, monkeypatch):
    def post():
        monkeypatch.setattr(backlog, "_last_look", (0.0, False))
        return api.request("POST", "/ingest/v1/etl/runs", {"events": [run_event("load")]}, key=etl["key"])

    settings.TOCSIN_MAX_BACKLOG = 1
    assert [post().status_code for _ in range(3)] == [202, 202, 503]
    assert post()["Retry-After"] == "10"
    callback = read_json(SAMPLES / "montecarlo" / "airflow-task-failed.json")
    assert (
        api.request(
            "POST", callback["path"], callback["body"], key=api.integration("airflow")["key"]
        ).status_code
        < 300
    )
    api.settle()
    assert post().status_code == 202
