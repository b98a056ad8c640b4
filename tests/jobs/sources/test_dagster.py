"""What is particular to Dagster."""

import html
import time
from datetime import timedelta

import pytest
from django.utils import timezone

from jobs.conditions import Condition
from jobs.models import Job, Run, SourceState
from jobs.sources.base import RerunRefused
from jobs.sources.dagster import Dagster as DagsterSource
from jobs.sources.dagster.source import MAX_TRIES
from jobs.timing.runs import load_latest, regular_runs
from jobs.vendors.api import Unconfirmed
from lineage.models import Check, Edge
from tests.jobs.sources.fakes.base import ERROR, TASK
from tests.jobs.sources.fakes.dagster import Dagster, query_name, result
from tests.jobs.sources.test_real_dagster import assert_has_own_errors
from tests.support.dagster import documented_sensor

WILL_RETRY = {"dagster/will_retry": "true"}


@pytest.fixture
def source(connect):
    return connect(Dagster)


def run(source, status, tags=None, job="orders", **details):
    source.clock.shift(10)
    new = source.fake.run(job, status)
    source.fake.tags[new.id].update(tags or {})
    source.fake.details[new.id].update(details)
    return new


def report(source, run):
    """As the sensor does."""
    source.deliver(*source.fake.webhook(run, source.integration))
    source.wait(seconds=1)


def fail_query(source, name, reply=(500, {"errors": [{"message": "The event log is down"}]})):
    source.fake.fault = lambda request: reply if query_name(request.json) == name else None


def asset(name, *sources):
    keys = [{"path": [source]} for source in sources]
    return {"assetKey": {"path": [name]}, "dependencyKeys": keys, "jobNames": ["orders"], "opNames": [name]}


def table_edges():
    direct = Edge.objects.exclude(source__table=None).exclude(target__table=None)
    return sorted(set(direct.values_list("source__table__name", "target__table__name")))


def test_the_page_gives_the_documented_sensor(admin_client):
    page = admin_client.post("/integrations/add/dagster/", {"name": "prod"}, follow=True).text
    assert documented_sensor().strip() in html.unescape(page) and "?token=TOKEN" not in page


def test_real_dagsters_replies_give_each_failure_its_error_and_each_asset_its_lineage(source, api):
    source.clock.move_to(source.fake.replay())
    SourceState.objects.update(cursor=timezone.now() - timedelta(hours=1), memory={})
    source.collect()
    assert source.state["problem"] == "" and not Run.objects.exclude(notes="").exists()
    assert_has_own_errors(api.list("failures/"))
    export = Job.objects.get(name="billing_export", group="shop")
    assert (export.tags, export.owner) == (["tier:gold"], "billing, ana@example.com")
    assert (export.schedule["cron"], export.schedule["timezone"]) == ("30 6 29 2 *", "Europe/Paris")
    assert Job.objects.get(name="inventory").is_paused
    assert table_edges() == [
        ("app/events", "orders"),
        ("forecast", "board_report"),
        ("orders", "revenue"),
        ("revenue", "forecast"),
    ]
    checks = sorted(Check.objects.values_list("name", "outcome"))
    assert checks == [("has_no_nulls", "failed"), ("is_large", "warned"), ("is_positive", "failed")]


@pytest.mark.parametrize("ending", ["success", "failed", "cancelled", "never started"])
def test_a_run_that_will_be_retried_alerts_only_if_the_retry_does_not_mend_it(source, receiver, api, ending):
    first = run(source, "failed", WILL_RETRY)
    report(source, first)
    source.collect()
    assert Run.objects.get().status == "failed" and source.failures() == []
    if ending != "never started":
        retry = source.fake.retry(first)
    source.wait(hours=1)
    source.collect()
    if ending != "never started":
        assert source.failures() == []
        retry.finish("success" if ending == "success" else "failed")
        if ending == "cancelled":
            source.fake.fields[retry.id]["status"], source.fake.details[retry.id]["stepStats"] = (
                "CANCELED",
                [],
            )
        report(source, retry)
    assert receiver.types() == ([] if ending == "success" else ["alert.opened"])
    source.collect()
    alerting = {"success": [], "failed": [str(first.id + 10)] * 2}.get(ending, [str(first.id)] * 2)
    assert [failure["run"] for failure in api.list("failures/")] == alerting


def test_it_waits_for_the_tag_that_follows_a_failure(source, monkeypatch):
    failed = run(source, "failed", {"dagster/will_retry": ""})
    monkeypatch.setattr(time, "sleep", lambda seconds: source.fake.tags[failed.id].update(WILL_RETRY))
    source.clock.move_to(failed.end, tick=False)
    source.collect()
    assert Run.objects.get().status == "failed" and source.failures() == []


@pytest.mark.parametrize(
    ("failed", "unrelated", "mending"),
    [("eu", "us", "eu"), ("2026-03-14|eu", "2026-03-13|eu", "2026-03-15|eu")],
)
@pytest.mark.parametrize("fault", ["step", "launch", "check"])
def test_another_partition_recovers_nothing(source, receiver, fault, failed, unrelated, mending):
    for status, partition in (("failed", failed), ("success", unrelated), ("success", mending)):
        assert "alert.closed" not in receiver.types()
        tags = {"dagster/partition": partition}
        if fault == "check":
            evaluation = {"checkName": "is_full", "assetKey": ["taxes"], "success": status == "success"}
            checked = run(source, "success", tags, assetChecks=[{}])
            source.fake.logs[checked.id] = [{"__typename": "Evaluated", "evaluation": evaluation}]
        else:
            run(source, status, tags, **{"stepStats": []} if (fault, status) == ("launch", "failed") else {})
        source.collect()
    assert receiver.types() == ["alert.opened", "alert.closed"]


def test_every_partition_counts_as_a_regular_run(source):
    for partition in ("eu", "eu", "us", "asia"):
        run(source, "success", {"dagster/partition": partition})
    source.collect()
    (loaded,) = load_latest([Job.objects.get().pk], 10).values()
    assert len(regular_runs(loaded.runs)[1]) == 4


def test_a_failed_run_of_assets_is_recovered_by_its_own_assets_only(source, receiver, api):
    def materialize(name, status):
        step = {"stepKey": name, "status": "SUCCESS" if status == "success" else "FAILURE"}
        run(source, status, job="__ASSET_JOB", stepStats=[step])
        source.collect()
        return receiver.types()

    api.patch(f"monitors/{api.list('monitors/')[0]['id']}/", conditions=[Condition.JOB_FAILURE.value])
    materialize("taxes", "failed")
    assert materialize("stock", "success") == ["alert.opened"]
    assert materialize("taxes", "success") == ["alert.opened", "alert.closed"]


def test_a_part_of_a_job_does_not_recover_the_job(source, receiver):
    source.fake.assets = [asset("raw"), asset("clean", "raw")]
    run(source, "failed")
    for names in (["raw"], ["raw", "clean"]):
        source.collect()
        assert receiver.types() == ["alert.opened"]
        run(source, "success", assetSelection=[{"path": [name]} for name in names])
    source.collect()
    assert receiver.types() == ["alert.opened", "alert.closed"]


def test_lineage_follows_the_definitions(source):
    def edges():
        source.collect()
        return table_edges()

    source.fake.assets = [asset("clean", "raw.csv"), asset("report", "clean")]
    assert edges() == [("clean", "report"), ("raw.csv", "clean")]
    source.fake.load_error = "SyntaxError"
    assert len(edges()) == 2
    source.fake.load_error, source.fake.assets = None, []
    assert edges() == []


@pytest.mark.parametrize("has_started", [True, False])
def test_a_failed_run_affects_only_the_assets_that_it_did_not_build(source, receiver, has_started):
    source.fake.assets = [asset("taxes"), asset("stock"), asset("report", "taxes")]
    failed = run(source, "failed", **{} if has_started else {"stepStats": []})
    error = {"message": ERROR}
    source.fake.logs[failed.id] = [
        {"__typename": "AssetMaterializationPlannedEvent", "stepKey": TASK, "assetKey": ["taxes"]},
        {"__typename": "ExecutionStepFailureEvent", "stepKey": TASK, "error": error}
        if has_started
        else {"__typename": "RunFailureEvent", "error": error},
    ]
    source.collect()
    (message,) = receiver.requests
    assert b"report" in message.body and b"stock" not in message.body


def test_a_broken_code_location_alerts_once_and_keeps_its_jobs(source, receiver):
    source.fake.load_error = "ModuleNotFoundError: No module named 'ads'"
    for _ in range(2):
        source.collect()
        source.wait(minutes=5)
    assert source.active_jobs() == ["Code location shop", "orders"] and source.state["problem"] == ""
    source.fake.load_error = None
    source.collect()
    assert source.active_jobs() == ["orders"] and receiver.types() == ["alert.opened", "alert.closed"]


def test_a_job_that_leaves_one_of_two_locations_stays_active_in_the_other(source):
    repository = {"name": "__repository__", "pipelines": [{"name": "orders"}]}
    source.fake.other_locations = [{"name": "eu", "locationOrLoadError": {"repositories": [repository]}}]
    source.collect()
    source.fake.other_locations = []
    source.collect()
    assert dict(Job.objects.values_list("group", "is_active")) == {"shop": True, "eu": False}


def test_a_schedule_that_raises_alerts_until_it_works(source, receiver, api):
    ticks = [{"status": "FAILURE", "timestamp": 1, "error": {"message": "KeyError: 'date'"}}]
    state = {"status": "RUNNING", "ticks": ticks}
    source.fake.schedules = [
        {"name": "daily", "pipelineName": "orders", "cronSchedule": "@daily", "state": state}
    ]
    for _ in range(2):
        source.collect()
        source.wait(minutes=5)
    assert [(own["subject"], own["error"]) for own in api.list("failures/")] == [
        ("schedule daily", "KeyError: 'date'")
    ]
    assert "run since" not in receiver.requests[0].body.decode()
    ticks.insert(0, {"status": "SUCCESS", "timestamp": 2})
    source.collect()
    assert receiver.types() == ["alert.opened", "alert.closed"] and source.active_jobs() == ["orders"]


def test_only_a_daemon_that_once_ran_is_missed(source, api):
    for heartbeat in (None, 1e9):
        daemon = {"daemonType": "SCHEDULER", "required": True, "healthy": False}
        source.fake.daemons = [{**daemon, "lastHeartbeatTime": heartbeat}]
        tested = api.expect(200, "POST", f"{source.path}test/")
        assert tested["ok"] == (heartbeat is None)
    assert "stopped: scheduler" in tested["detail"]


def test_an_unreadable_log_loses_no_failure_and_does_not_block_collection_for_ever(source, api, receiver):
    run(source, "failed")
    fail_query(source, "Log")
    source.collect()
    assert source.failures() == source.failures_of("orders") and receiver.types() == ["alert.opened"]
    assert "The event log is down" in source.state["problem"]
    for _ in range(MAX_TRIES - 1):
        source.collect()
    assert source.state["problem"] == "" and "could not be read" in Run.objects.get().notes


def test_a_new_job_has_its_tags_at_its_first_failure(source, api):
    report(source, run(source, "failed", job="billing"))
    assert Job.objects.get(name="billing").tags == ["tier:gold"]
    assert ERROR in api.list(f"failures/?subject={TASK}")[0]["error"]


def test_a_run_that_is_deleted_while_it_runs_ends(source):
    running = run(source, "running")
    source.collect()
    del source.fake.runs[running.id]
    source.collect()
    assert Run.objects.get().status == "cancelled"


def test_a_version_without_owners_on_jobs_works(source):
    refusal = 400, {"errors": [{"message": "Cannot query field 'owners' on type 'Pipeline'."}]}
    source.fake.fault = lambda request: refusal if b"DefinitionOwner" in request.body else None
    source.fake.add_job("billing")
    source.collect()
    assert source.active_jobs() == ["billing", "orders"]


@pytest.mark.parametrize(("fields", "offered"), [({}, 1), ({"repositoryOrigin": None}, 0)])
def test_rerun_is_not_offered_for_a_run_that_a_script_started(source, fields, offered):
    source.fake.fields[run(source, "failed").id].update(fields)
    source.collect()
    assert source.failures() and len(source.runs_to_rerun()) == offered


def test_rerun_launches_once_and_refuses_what_needs_none():
    fake = Dagster()
    source = DagsterSource(fake.connection())
    failed, retried, green, scripted = (fake.run("orders", "failed") for _ in range(4))
    fake.tags[retried.id].update(WILL_RETRY)
    green.finish("success")
    fake.fields[scripted.id]["repositoryOrigin"] = None
    try:
        assert source.rerun("orders", str(failed.id)).url == f"{fake.url}/runs/{scripted.id + 10}"
        refusals = {failed.id: "again already", retried.id: "again already", green.id: "succeeded"}
        for run_id, reason in {**refusals, scripted.id: "a script", 1: "no longer has"}.items():
            with pytest.raises(RerunRefused, match=reason):
                source.rerun("orders", str(run_id))
        assert fake.launches == [(str(failed.id), "FROM_FAILURE")]

        other = str(fake.run("orders", "failed").id)
        fake.on_reexecute = lambda **_: result("UnauthorizedError", message="Not a launcher")
        with pytest.raises(RerunRefused, match="Not a launcher"):
            source.rerun("orders", other)
        fake.on_reexecute = lambda **_: result("PythonError", message="The launcher is down")
        with pytest.raises(Unconfirmed, match="launcher is down"):
            source.rerun("orders", other)
    finally:
        fake.server.stop()
