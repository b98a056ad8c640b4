"""An odd entry in a source's reply hides no failure, and a success recovers only the work that it redid."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from jobs.sources import databricks
from tests.jobs.sources.fakes.airflow import Airflow3
from tests.jobs.sources.fakes.base import TASK, iso, route
from tests.jobs.sources.fakes.custom import Custom
from tests.jobs.sources.fakes.data_cloud import DataCloud
from tests.jobs.sources.fakes.databricks import Databricks
from tests.jobs.sources.fakes.dataform import REPOSITORY, Dataform
from tests.jobs.sources.fakes.microsoft import DataFactory, PowerBi
from tests.jobs.sources.fakes.snowflake import Snowflake


def objects_in(value):
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(inner)


def rewrite(fake, change):
    """Passes every object in the fake's replies to `change`."""

    def reply(request):
        status, body = fake.answer(request)
        body = json.loads(json.dumps(body))
        for each in list(objects_in(body)):
            change(each)
        return status, body

    fake.server.reply = reply


def statuses(source):
    return [alert["status"] for alert in source.api.list("alerts/")]


def later(source, status, job="orders"):
    source.wait(minutes=5)
    return source.fake.run(job, status)


@pytest.mark.parametrize(
    ("kind", "field"),
    [
        (Airflow3, "logical_date"),
        (Custom, "start_time"),
        (DataCloud, "startTime"),
        (DataFactory, "runStart"),
        (Databricks, "run_page_url"),
        (Dataform, "startTime"),
        (PowerBi, "startTime"),
    ],
)
def test_an_unusable_detail_is_noted_and_the_failure_stands(connect, api, kind, field):
    source = connect(kind)
    source.fake.run("orders", "failed")
    rewrite(source.fake, lambda each: field in each and each.update({field: ["odd"]}))
    source.collect()
    assert source.failures() == source.failures_of("orders") and source.state["problem"] == ""
    assert f"{field} could not be used" in api.list("runs/")[0]["notes"]


@pytest.mark.parametrize(
    ("kind", "field"),
    [
        (Airflow3, "dag_run_id"),
        (DataFactory, "runId"),
        (Databricks, "run_id"),
        (Dataform, "name"),
        (PowerBi, "id"),
    ],
)
def test_a_run_with_no_usable_id_is_reported_and_hides_no_other_on_its_page(connect, kind, field):
    source = connect(kind)
    odd, *others = (source.fake.run("orders", "failed") for _ in range(3))
    rewrite(source.fake, lambda each: str(odd.id) in str(each.get(field)) and each.update({field: None}))
    source.collect()
    assert len(source.failures()) == len(others) * len(source.fake.subjects)
    assert f"{field}: Input should be" in source.state["problem"]

    rewrite(source.fake, lambda each: None)
    source.collect()
    assert len(source.failures()) == 3 * len(source.fake.subjects) and source.state["problem"] == ""


def test_a_job_that_cannot_be_read_stays_active_and_hides_no_failure(connect):
    source = connect(DataFactory)
    source.fake.run("billing", "failed")
    rewrite(source.fake, lambda each: each.get("name") == "orders" and each.update(name=None))
    source.collect()
    assert source.failures() == source.failures_of("billing")
    assert source.active_jobs() == ["billing", "orders"] and "value[0]" in source.state["problem"]


def test_an_unreadable_row_of_snowflakes_history_hides_no_other(connect, monkeypatch):
    source, rows = connect(Snowflake), Snowflake.rows
    for job in ("orders", "billing"):
        source.fake.run(job, "failed")

    def spoiled(fake, statement):
        return [
            {**row, "state": None} if row.get("name") == "billing" else row for row in rows(fake, statement)
        ]

    monkeypatch.setattr(Snowflake, "rows", spoiled)
    source.collect()
    assert (
        source.failures() == [("orders", "")] and "billing cannot be read: state" in source.state["problem"]
    )


@pytest.mark.parametrize(
    ("kind", "usual", "odd"),
    [
        (DataCloud, "FAILURE", "ERROR"),
        (DataFactory, "Failed", "TimedOut"),
        (PowerBi, "Failed", "PartiallySucceeded"),
    ],
)
def test_a_failing_word_that_the_vendor_does_not_document_is_a_failure(connect, api, kind, usual, odd):
    source = connect(kind)
    source.fake.run("orders", "failed")
    rewrite(source.fake, lambda each: each.get("status") == usual and each.update(status=odd))
    source.collect()
    assert source.failures() == source.failures_of("orders")
    assert all(failure["error"] for failure in api.list("failures/"))


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ({"state": {"life_cycle_state": "INTERNAL_ERROR", "state_message": "No capacity."}}, "No capacity."),
        (
            {"status": {"state": "TERMINATED", "termination_details": {"code": "CLOUD_FAILURE"}}},
            "CLOUD_FAILURE",
        ),
    ],
)
def test_databricks_failure_and_its_cause_are_read_from_either_field(ending, cause):
    progress = databricks.Progress.model_validate(ending)
    assert (progress.outcome, progress.cause) == ("failed", cause)


def test_a_data_cloud_failure_with_no_times_or_of_a_streaming_transform_is_kept(connect):
    source = connect(DataCloud)
    for job in ("orders", "live"):
        source.fake.run(job, "failed")

    def change(each):
        each.update(dict.fromkeys({"startTime", "endTime"} & each.keys()))
        each.update({"type": "STREAMING"} if each.get("name") == "live" else {})

    rewrite(source.fake, change)
    for _ in range(2):
        source.collect()
    assert source.failures() == source.failures_of("live", "orders")


def test_airflows_task_that_was_marked_as_a_success_recovers_nothing(connect):
    source = connect(Airflow3)
    run = source.fake.run("orders", "failed")
    source.collect()
    source.wait(minutes=5)
    dates, run.start = {"start_date": iso(run.start), "end_date": iso(run.end)}, datetime.now(UTC)
    run.finish("success")
    rewrite(source.fake, lambda each: "task_id" in each and each.update(dates))
    source.collect()
    assert statuses(source) == ["open"]

    rewrite(source.fake, lambda each: None)
    later(source, "success")
    source.collect()
    assert statuses(source) == ["recovered"]


@pytest.mark.parametrize("index", [-1, 0])
def test_airflows_run_that_was_marked_as_a_success_while_it_ran_recovers_nothing(connect, index):
    source = connect(Airflow3)
    later(source, "failed")
    source.collect()
    after_its_run = iso(later(source, "success").end + timedelta(seconds=1))
    rewrite(
        source.fake, lambda each: "task_id" in each and each.update(end_date=after_its_run, map_index=index)
    )
    source.collect()
    assert statuses(source) == ["open"]

    rewrite(source.fake, lambda each: None)
    later(source, "success")
    source.collect()
    assert statuses(source) == ["recovered"]


def test_repairing_an_older_databricks_run_does_not_recover_a_newer_one(connect):
    source = connect(Databricks)
    for run in [later(source, "failed"), later(source, "failed")]:
        source.collect()
        assert statuses(source) == ["open"]
        source.wait(minutes=1)
        source.fake.repair(run, "success")
    source.collect()
    assert statuses(source) == ["recovered"]


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_databricks_run_of_other_tasks_only_recovers_nothing(connect, is_listed):
    source = connect(Databricks)
    source.fake.run("orders", "failed")
    source.collect()
    partial = later(source, "success")
    unchosen = {
        "task_key": TASK,
        "run_id": 1,
        "state": {"life_cycle_state": "SKIPPED", "result_state": "DISABLED"},
    }

    def change(each):
        if "settings" in each:
            each["settings"]["tasks"] = [{"task_key": TASK}, {"task_key": "other"}]
        elif each.get("run_id") == partial.id:
            each["tasks"] = [{**each["tasks"][0], "task_key": "other"}, *[unchosen] * is_listed]
            each["trigger"] = "ONE_TIME"

    rewrite(source.fake, change)
    source.collect()
    assert statuses(source) == ["open"]
    later(source, "success")
    source.collect()
    assert statuses(source) == ["recovered"]


@pytest.mark.parametrize(
    ("repeats", "activity", "status"),
    [(1, "Succeeded", "recovered"), (1, "Skipped", "open"), (0, "Succeeded", "open")],
    ids=["the failed run", "from a later activity", "an older run"],
)
def test_a_data_factory_rerun_recovers_only_what_it_redid(connect, repeats, activity, status):
    source = connect(DataFactory)
    runs = [later(source, "failed"), later(source, "failed")]
    source.collect()
    rerun = later(source, "success")

    def change(each):
        if each.get("runId") == str(rerun.id):
            each["runGroupId"] = str(runs[repeats].id)
        elif "activityName" in each and each["status"] == "Succeeded":
            each["status"] = activity

    rewrite(source.fake, change)
    source.collect()
    assert statuses(source) == [status] and source.state["problem"] == ""


class WithCompilations(Dataform):
    selection = {"includedTags": ["nightly"]}

    @route("GET", rf"/v1/{REPOSITORY}/compilationResults/(\w+)")
    def compilation(self, query, name):
        return {"codeCompilationConfig": {"defaultDatabase": "p", "schemaSuffix": name.removeprefix("main")}}

    @route("GET", rf"/v1/{REPOSITORY}/workflowConfigs/(\w+)")
    def config(self, query, name):
        return {"name": name, "invocationConfig": self.selection}


BY_HAND = {"workflowConfig": None, "compilationResult": f"{REPOSITORY}/compilationResults/main"}


@pytest.mark.parametrize(
    ("regular", "other"),
    [
        (BY_HAND, {"compilationResult": f"{REPOSITORY}/compilationResults/dev"}),
        (BY_HAND, {"invocationConfig": {"includedTargets": [{"name": "other"}]}}),
        ({"invocationConfig": WithCompilations.selection}, {"invocationConfig": {"includedTags": ["other"]}}),
    ],
    ids=["schema suffix", "some actions", "not the configuration's actions"],
)
def test_a_dataform_run_elsewhere_or_of_other_actions_recovers_nothing(connect, regular, other):
    source, fields = connect(WithCompilations), {}

    def change(each):
        if "/workflowInvocations/" in each.get("name", ""):
            each.update(fields[int(each["name"].rpartition("/")[2])])
            if each["workflowConfig"] is None:
                del each["workflowConfig"]

    rewrite(source.fake, change)
    for status, extra, expected in (
        ("failed", {}, "open"),
        ("success", other, "open"),
        ("success", {}, "recovered"),
    ):
        fields[later(source, status).id] = regular | extra
        source.collect()
        assert statuses(source) == [expected]


def test_a_snowflake_task_that_its_condition_skipped_recovers_nothing(connect, monkeypatch):
    source, rows = connect(Snowflake), Snowflake.rows
    source.fake.run("orders", "failed", ago=timedelta(minutes=1))
    source.fake.run("orders", "success")

    def skipped(fake, statement):
        return [
            {**row, "state": "SKIPPED"} if row.get("state") == "SUCCEEDED" else row
            for row in rows(fake, statement)
        ]

    monkeypatch.setattr(Snowflake, "rows", skipped)
    source.collect()
    assert statuses(source) == ["open"]
