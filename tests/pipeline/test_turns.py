"""One integration's backlog does not delay the others, and changes nothing in what is alerted."""

from contextlib import nullcontext
from datetime import timedelta
from itertools import count
from types import SimpleNamespace
from uuid import UUID

import pytest
from django.db import connection
from django.utils import timezone

from audiences.outbox.sender import send_due
from pipeline import drain, inbox, turns
from pipeline.deadlines.watermark import IngestWatermark
from pipeline.drain import drain_once
from tests.pipeline.test_drain import post
from tests.support.driver import run_event
from tests.support.lineage import declare


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    """Each entry here weighs 1. A batch has two, and four are a backlog."""
    monkeypatch.setattr(turns, "MAX_WEIGHT", {"sqlite": 2, "postgresql": 2})
    monkeypatch.setattr(turns, "BACKLOG_WEIGHT", 2)


def flood(api, integration, entries=8):
    for _ in range(entries):
        post(api, integration, run_event(integration["name"], "success"))


def failed_jobs(api):
    return sorted(failure["job_name"] for failure in api.list("failures/"))


def test_a_failure_does_not_wait_for_another_integrations_backlog(api, etl, hook, receiver):
    api.monitor(etl, hook)
    flood(api, api.integration())
    post(api, etl, run_event("load"))
    assert drain_once() == 3
    send_due()
    assert receiver.types() == ["alert.opened"]


def test_a_failure_that_waited_for_the_write_lock_is_in_the_next_turn(api, etl, monkeypatch):
    def after_the_waiting_writer():
        post(api, etl, run_event("load"))
        return nullcontext()

    flood(api, api.integration())
    monkeypatch.setattr(turns, "sqlite_write_lock", after_the_waiting_writer)
    drain_once()
    assert failed_jobs(api) == ["load"]


def test_backlogs_take_turns_however_busy_the_others_are(api, etl):
    for name in ("first", "second"):
        integration = api.integration()
        for _ in range(8):
            post(api, integration, run_event(name))
    for _ in range(4):
        flood(api, etl, 2)
        drain_once()
    assert failed_jobs(api) == ["first"] * 4 + ["second"] * 4


def test_without_a_backlog_integrations_keep_the_order_of_arrival(api):
    for name in "cba":
        post(api, api.integration(), run_event(name))
    drain_once()
    assert failed_jobs(api) == ["b", "c"]


def test_a_recovery_follows_its_failure_also_in_a_backtest(api, etl, hook, receiver):
    monitor = api.monitor(etl, hook)
    flood(api, api.integration(), 5)
    post(api, etl, run_event("load"))
    drain_once()
    # The end of the backlog, which arrived before the failure, now shares a batch with the recovery.
    drain_once()
    post(api, etl, run_event("load", "success"))
    api.settle()
    assert receiver.types() == ["alert.opened", "alert.closed"]
    assert api.expect(200, "POST", "backtests/", {"id": monitor["id"]})["messages"] == 2


def test_only_the_integration_with_the_backlog_holds_back_its_late_jobs(api, etl, time_machine):
    busy, sent_at = api.integration(), timezone.now()
    flood(api, busy)
    time_machine.move_to(sent_at + timedelta(minutes=5))
    post(api, etl, run_event("load", "success"))
    drain_once()
    watermark = IngestWatermark()
    assert watermark.has_processed(UUID(etl["id"]), sent_at + timedelta(minutes=4))
    assert not watermark.has_processed(UUID(busy["id"]), sent_at)


def test_a_paced_batch_gives_way_and_loses_nothing(api, etl, monkeypatch):
    """Only PostgreSQL has long batches. On SQLite, the failure is next after a short one."""
    monkeypatch.setattr(turns, "MAX_WEIGHT", {"sqlite": 8, "postgresql": 8})
    for name, value in {"MIN_WEIGHT": 2, "BATCH_SECONDS": 1e-9, "LONG_BATCH_SECONDS": 1e9}.items():
        monkeypatch.setattr(turns, name, value)
    monkeypatch.setattr(turns, "CHECK_SECONDS", 0)
    monkeypatch.setattr(turns, "time", SimpleNamespace(monotonic=count(1).__next__))
    monkeypatch.setattr(drain, "_turns", turns.Turns(drain._process_batch))
    busy, take = api.integration(), inbox.take
    for _ in range(12):
        post(api, busy, run_event("busy"))
    drain_once(is_paced=True)

    with monkeypatch.context() as patch:
        patch.setattr(inbox, "take", lambda *given: (take(*given), post(api, etl, run_event("load")))[0])
        drain_once(is_paced=True)
    drain_once(is_paced=True)
    assert failed_jobs(api) == ["busy"] * (4 if connection.vendor == "postgresql" else 6) + ["load"]
    api.settle()
    assert failed_jobs(api) == ["busy"] * 12 + ["load"]


class TestACauseInABacklog:
    @pytest.fixture
    def loaders(self, api, etl, hook):
        loaders = api.integration()
        declare(api, loaders, "load", writes=["shop:public.orders"])
        declare(api, etl, "sum", reads=["shop:public.orders"])
        for integration in (loaders, etl):
            api.monitor(integration, hook, grouping={"mode": "root_cause"})
        return loaders

    def test_joins_the_alert_of_the_effect_that_overtook_it(self, api, etl, loaders, receiver):
        flood(api, loaders)
        post(api, loaders, run_event("load"))
        post(api, etl, run_event("sum"))
        drain_once()
        [paged] = api.list("alerts/")
        api.settle()
        [alert] = api.list("alerts/")
        assert (alert["failure_count"], alert["last_failure_at"]) == (2, paged["last_failure_at"])
        assert receiver.types().count("alert.opened") == 1

    def test_that_has_recovered_does_not_hide_a_later_failure(self, api, etl, loaders, receiver):
        api.push_runs(loaders, run_event("load"))
        flood(api, loaders)
        post(api, loaders, run_event("load", "success"))
        post(api, etl, run_event("sum", error="Division by zero"))
        api.settle()
        assert "Division by zero" in str(receiver.bodies()[1:])
        assert [alert["status"] for alert in api.list("alerts/")] == ["open"]
