"""Replays what real Prefect 3.10 answered for the flows in `samples/prefect`."""

import html
import re
from datetime import UTC, datetime, timedelta

import pytest

from jobs.models import Cue, Job, Run
from jobs.sources import prefect
from jobs.sources.base import RerunRefused
from jobs.vendors.api import Unconfirmed
from tests.jobs.sources.fakes.prefect import Replay
from tests.jobs.sources.test_real_prefect import ERRORS, documented_script

CLOUD = "https://api.prefect.cloud/api/accounts/a1/workspaces/w1"


@pytest.fixture
def source(connect):
    source = connect(Replay)
    source.fake.load()
    return source


def notify(source, run):
    delivery = source.fake.notification(run["id"], run["state"]["type"], source.integration)
    assert source.deliver(*delivery).status_code == 200
    source.wait(seconds=1)


def steps_of(job):
    run = Run.objects.filter(job__name=job).latest("started_at")
    return {step.source_id: (step.status, step.try_number) for step in run.steps.all()}


@pytest.mark.parametrize("routes", [["collect"], ["notify"], ["notify", "collect"], ["collect", "notify"]])
def test_each_route_finds_every_failure_once_with_its_own_error(source, api, receiver, routes):
    for route in routes:
        if route == "collect":
            source.collect()
            continue
        for run in sorted(source.fake.rows("flow_runs"), key=lambda run: run["end_time"] or ""):
            if run["end_time"]:
                notify(source, run)
    assert source.failures() == sorted(ERRORS) and source.state["problem"] == ""
    for failure in api.list("failures/"):
        assert ERRORS[failure["job_name"], failure["subject"]] in failure["error"]
        assert "encountered an exception" not in failure["error"] and "UnfinishedRun" not in failure["error"]
        assert failure["url"].startswith(f"{source.fake.url}/runs/")
    assert Run.objects.count() == 17


def test_deployments_are_jobs_with_tags_owners_and_schedules(source):
    source.collect()
    nightly, big = Job.objects.get(name="orders/nightly"), Job.objects.get(name="killed/big")
    assert (nightly.tags, nightly.owner, nightly.description) == (["owner:sales", "tier:gold"], "sales", "")
    assert nightly.schedule == {"cron": "0 3 29 2 *", "timezone": "Europe/Paris"} and not nightly.is_paused
    assert big.schedule == {"interval_seconds": 30 * 24 * 3600, "timezone": "UTC"}
    assert "killed" not in source.active_jobs() and "by-hand" in source.active_jobs()


@pytest.mark.parametrize(
    ("schedules", "is_paused", "cron"),
    [
        ([(False, {"cron": "0 3 * * *"})], True, None),
        ([(False, {"cron": "0 3 * * *"}), (True, {"cron": "@daily"})], False, "@daily"),
        ([(True, {"cron": "0 3 * * *"}), (True, {"cron": "0 9 * * *"})], False, None),
        ([(True, {"cron": "0 3 1-7 * MON", "day_or": False})], False, None),
        ([(True, {"cron": "0 3 1 * MON"})], False, "0 3 1 * MON"),
        ([(True, {"rrule": "FREQ=DAILY"})], False, None),
        ([(True, {"interval": "often"})], False, None),
        ([], False, None),
    ],
)
def test_a_schedule_is_declared_only_if_it_says_exactly_when_runs_are_due(
    connect, schedules, is_paused, cron
):
    source = connect(Replay, collected=False)
    source.fake.load()
    listed = [{"active": active, "schedule": schedule} for active, schedule in schedules]
    source.fake.rows("deployments")[0]["schedules"] = listed
    jobs = prefect.Prefect(source.fake.connection()).jobs()
    job = next(job for job in jobs if job.source_id.endswith(source.fake.rows("deployments")[0]["name"]))
    assert (job.is_paused, job.schedule.get("cron")) == (is_paused, cron)


def test_steps_show_tries_and_what_never_ran(source, api):
    source.fake.rewind(source.fake.runs_of("orders")[0], "Failed")
    source.collect()
    assert steps_of("flaky-task") == {"call_api": ("success", 3)}
    assert steps_of("flaky-flow") == {"Send report": ("up_for_retry", 2), "extract": ("success", 1)}
    assert steps_of("hopeless") == {"Send report": ("failed", 4)}
    assert steps_of("killed/big") == {"use_all_memory": ("interrupted", 1)}
    assert steps_of("orders/nightly")["publish"] == ("upstream_failed", 1)
    (crash,) = (failure for failure in api.list("failures/") if failure["job_name"] == "killed/big")
    assert crash["error"].startswith("Crashed.") and "use_all_memory" in crash["error"]


def test_a_flow_that_awaits_its_retry_alerts_only_when_the_last_try_fails(source, receiver):
    (run,) = source.fake.runs_of("hopeless")
    source.fake.rewind(run, "AwaitingRetry")
    notify(source, run)
    assert Run.objects.get().status == "in_progress" and source.failures() == []
    source.fake.load()
    notify(source, source.fake.runs_of("hopeless")[0])
    assert receiver.types() == ["alert.opened"] and Run.objects.count() == 1


def test_a_task_that_fails_for_good_alerts_while_its_run_goes_on(source):
    (run,) = source.fake.runs_of("regions")
    source.fake.rewind(run, "Running")
    notify(source, run)
    assert source.failures() == [("regions", "copy_region")]


def test_a_retry_by_hand_is_another_attempt_and_recovers(source, receiver):
    (run,) = source.fake.runs_of("orders")
    source.fake.rewind(run, "Failed")
    notify(source, run)
    assert receiver.types() == ["alert.opened"]
    source.fake.load()
    notify(source, source.fake.runs_of("orders")[0])
    assert receiver.types() == ["alert.opened", "alert.closed"]
    assert sorted(Run.objects.values_list("attempt", "status")) == [("", "failed"), ("retry 1", "success")]


def test_a_failure_is_found_although_its_retry_waits_for_a_worker(source):
    (run,) = source.fake.runs_of("orders")
    waiting = [state for state in source.fake.history(run["id"]) if state["type"] == "SCHEDULED"][-1]
    source.fake.rewind(run, "Failed")
    run.update(state=waiting, end_time=None)
    source.collect()
    assert ("orders/nightly", "load") in source.failures()
    assert Run.objects.get(job__name="orders/nightly", attempt="retry 1").status == "queued"


def test_a_failed_run_that_is_marked_as_completed_stays_failed(source, receiver):
    (run,) = source.fake.runs_of("by-hand")
    notify(source, run)
    run["state"] = {"type": "COMPLETED", "name": "Completed", "timestamp": datetime.now(UTC).isoformat()}
    source.fake.history(run["id"]).append(run["state"])
    notify(source, run)
    assert Run.objects.get().status == "failed" and receiver.types() == ["alert.opened"]


def test_an_older_server_gives_no_times_to_a_run_that_crashed_before_its_start(source):
    source.fake.runs_of("unloadable")[0].update(start_time=None, end_time=None)
    for _ in range(2):
        source.collect()
        assert source.failures() == sorted(ERRORS)


def test_a_run_keeps_its_job_when_its_deployment_is_deleted(source):
    source.collect()
    source.fake.tables["deployments"] = []
    source.fake.runs_of("killed")[0]["state"]["message"] += " Again."
    source.collect()
    assert source.failures() == sorted(ERRORS) and "killed/big" not in source.active_jobs()


def test_a_subflow_waits_for_the_retry_that_its_parent_has_just_begun(source, receiver):
    (parent,), (failed, _) = source.fake.runs_of("patient-parent"), source.fake.runs_of("flaky-child")
    last_try = [state for state in source.fake.history(parent["id"]) if state["type"] == "RUNNING"][-1]
    parent.update(state=last_try, end_time=None)
    (task,) = (task for task in source.fake.rows("task_runs") if task["id"] == failed["parent_task_run_id"])
    task["state"]["state_details"]["child_flow_run_id"] = failed["id"]
    notify(source, failed)
    assert source.failures() == [("flaky-child", "")] and receiver.requests == []
    source.fake.load()
    notify(source, parent)
    assert receiver.requests == [] and source.api.list("alerts/")[0]["status"] == "recovered"


def test_a_subflow_that_is_read_after_its_parent_has_mended_it_pages_nobody(source, receiver):
    notify(source, source.fake.runs_of("flaky-child")[0])
    assert source.failures() == [("flaky-child", "")] and receiver.requests == []


@pytest.mark.parametrize(("shown", "seconds_late"), [(0, 0), (1, 20)])
def test_a_task_that_prefect_records_late_is_in_the_first_message(source, receiver, shown, seconds_late):
    (run,) = source.fake.runs_of("regions")
    source.fake.load(ago=timedelta(0))
    source.clock.move_to(datetime.fromisoformat(source.fake.runs_of("regions")[0]["end_time"]))
    source.clock.shift(seconds_late)
    tasks = source.fake.rows("task_runs")
    running = [{**task, "state": {"type": "RUNNING"}} for task in tasks if task["flow_run_id"] == run["id"]]
    source.fake.tables["task_runs"] = running[:shown]
    notify(source, run)
    assert receiver.requests == []
    source.fake.tables["task_runs"] = tasks
    for _ in range(6):
        source.wait(seconds=15)
    assert receiver.types() == ["alert.opened"] and b"copy eu" in receiver.requests[0].body
    assert not Cue.objects.exists()


@pytest.mark.parametrize("path", ["task_runs", "flow_run_states"])
def test_a_detail_that_cannot_be_read_loses_no_run(source, path):
    source.fake.fault = lambda request: (500, {"detail": "Broken"}) if path in request.path else None
    source.collect()
    assert {("hopeless", ""), ("child", ""), ("killed/big", "")} <= set(source.failures())
    assert "Broken" in source.state["problem"]
    source.fake.fault = lambda request: None
    source.collect()
    assert source.failures() == sorted(ERRORS) and source.state["problem"] == ""


def test_no_run_is_missed_when_others_leave_the_listing_between_pages(source):
    fake, runs = source.fake, source.fake.rows("flow_runs")
    fake.page_size, leaving = 6, max((run for run in runs if run["end_time"]), key=lambda run: run["id"])

    def fault(request):
        if "flow_runs/filter" in request.path and request.json["offset"] and leaving in runs:
            runs.remove(leaving)

    fake.fault = fault
    source.collect()
    assert leaving not in runs and source.failures() == sorted(ERRORS)


def test_rerun_is_offered_only_for_the_runs_of_deployments(source):
    source.collect()
    assert "by-hand" in {job for job, _ in source.failures()}
    offered = {run["job"]["name"] for run in source.runs_to_rerun()}
    assert "killed/big" in offered and all("/" in job for job in offered)


def test_a_rerun_schedules_only_a_failed_run_of_a_deployment_and_is_never_repeated(source):
    fake = source.fake

    def rerun(flow):
        return prefect.Prefect(fake.connection()).rerun(flow, fake.runs_of(flow)[0]["id"])

    def sent():
        return [
            request.json["state"]["type"] for request in fake.server.requests if "set_state" in request.path
        ]

    for flow, reason in (("by-hand", "no deployment"), ("orders", "Completed")):
        with pytest.raises(RerunRefused, match=reason):
            rerun(flow)
    assert sent() == [] and "scheduled" in rerun("killed").summary
    fake.transition = {"status": "ABORT", "details": {"reason": "Not now."}}
    with pytest.raises(RerunRefused, match="Not now"):
        rerun("killed")
    fake.fault = lambda request: (503, {}) if "set_state" in request.path else None
    with pytest.raises(Unconfirmed):
        rerun("killed")
    assert sent() == ["SCHEDULED"] * 3


def test_the_connection_check_names_a_missing_permission(source, api):
    source.fake.fault = lambda request: (403, {"detail": "No"}) if "flow_runs" in request.path else None
    tested = api.expect(200, "POST", f"{source.path}test/")
    assert not tested["ok"] and "permission to see flow runs" in tested["detail"]


@pytest.mark.parametrize(
    ("given", "url", "ui"),
    [
        ({"url": "http://prefect:4200"}, "http://prefect:4200/api", "http://prefect:4200"),
        (
            {"url": "http://p/api/", "ui_url": "https://p.example.com"},
            "http://p/api",
            "https://p.example.com",
        ),
        ({"url": CLOUD, "api_key": "k"}, CLOUD, "https://app.prefect.cloud/account/a1/workspace/w1"),
    ],
)
def test_addresses(given, url, ui):
    connection = prefect.PrefectConnection(**given)
    assert (connection.url, connection.ui) == (url, ui)


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ({"url": CLOUD}, "api_key"),
        ({"url": "https://app.prefect.cloud/account/a1", "api_key": "k"}, "ACCOUNT_ID"),
        ({"url": "http://p/api", "auth_string": "password"}, "USER:PASSWORD"),
    ],
)
def test_settings_that_cannot_work_are_refused(given, advice):
    with pytest.raises(ValueError, match=advice):
        prefect.PrefectConnection(**given)


def test_the_set_up_page_gives_the_manuals_script(api, admin_client):
    integration = api.integration("prefect")
    page = admin_client.get(f"/integrations/{integration['id']}/").content.decode()
    script = html.unescape(re.search(r"<code>(from prefect.*?)</code>", page, re.DOTALL)[1])
    name = f"tocsin-{integration['id'][-8:]}"
    assert script == documented_script(f"{integration['webhook_url']}?token=TOKEN", name).strip()
