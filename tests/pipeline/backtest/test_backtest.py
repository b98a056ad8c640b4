import json
from datetime import timedelta
from uuid import UUID

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from alerts.models import Alert, Failure
from audiences.models import Delivery
from pipeline.backtest import views
from pipeline.inbox import accept
from pipeline.intake.jobs import RUNS
from pipeline.models import JournalPage
from tests.support.driver import run_event
from tests.support.lineage import declare
from tests.support.samples import dbt_artifacts


def backtest(api, **body):
    return api.expect(200, "POST", "backtests/", body)


def live():
    alerted = Failure.objects.filter(verdict__in=["opened", "joined"])
    return {
        "failures": alerted.count(),
        "alerts": Alert.objects.count(),
        "messages": Delivery.objects.count(),
    }


def test_recorded_dbt_runs_replay_as_they_alerted(api, hook):
    dbt = api.integration("dbt-core")
    selection = {"all_jobs": True, "table_exclusions": [{"type": "SCHEMA", "schemas": ["marketing"]}]}
    monitor = api.monitor(dbt, hook, selection=selection)
    for run in (
        "01_all_green",
        "03_model_error",
        "05_test_failure",
        "06_test_warning",
        "11_mixed",
        "12_retry",
    ):
        api.push_dbt(dbt, dbt_artifacts(run))
    found = backtest(api, id=monitor["id"])
    assert 0 < found["failures"] < Failure.objects.count()
    assert {name: found[name] for name in ("failures", "alerts", "messages")} == live()


def test_a_run_joins_the_alert_of_the_run_that_started_it(api, etl, hook):
    monitor = api.monitor(etl, hook, grouping={"mode": "root_cause"})
    api.push_runs(etl, run_event("child", triggered_by_run_source_id="nightly-1"), run_event("other"))
    api.push_runs(etl, run_event("parent", run="nightly-1"))
    found = backtest(api, id=monitor["id"])
    assert {name: found[name] for name in ("failures", "alerts", "messages")} == live()
    assert found["alerts"] == 2


@pytest.fixture
def history(api, airflow):
    api.audience("oncall@example.com", name="data-oncall")
    api.push_job(airflow, "orders", ["tier:gold"])
    api.push_job(airflow, "quiet")
    orders = [run_event("orders", status) for status in ("failed", "failed", "success", "failed")]
    api.push_runs(airflow, *orders, run_event("clicks"))


def test_it_sums_up_a_monitor_that_never_existed_and_writes_nothing(api, airflow, history):
    fields = {"integration": airflow["id"], "audiences": [api.list("audiences/")[0]["id"]]}
    with CaptureQueriesContext(connection) as queries:
        found = backtest(api, monitor=fields)
    assert found["summary"] == "In the last 30 days: 4 failures, 3 alerts, 4 messages to data-oncall"
    assert [(job["name"], job["failures"], job["alerts"]) for job in found["noisiest"]] == [
        ("orders", 3, 2),
        ("clicks", 1, 1),
    ]
    assert found["timeline"][-1] == {"date": str(timezone.localdate()), "failures": 4, "alerts": 3}
    assert not [query for query in queries if query["sql"].startswith(("INSERT", "UPDATE", "DELETE"))]


def test_an_edit_says_what_it_gains_and_loses(api, airflow, history):
    monitor = api.monitor(airflow, selection={"jobs": [{"name": "orders"}]})
    found = backtest(api, id=monitor["id"], monitor={"selection": {"jobs": [{"name": "clicks"}]}})
    assert (found["gained"]["failures"], found["gained"]["jobs"][0]["name"]) == (1, "clicks")
    assert (found["lost"]["failures"], found["lost"]["jobs"][0]["name"]) == (3, "orders")


def test_it_replays_only_the_jobs_that_the_user_may_see(api, airflow, history):
    domain = api.create("domains/", name="gold", tags=["tier:gold"])
    viewer = api.user("viewer", domains=[domain["id"]])
    found = backtest(viewer, monitor={"integration": airflow["id"]})
    assert (found["failures"], [job["name"] for job in found["noisiest"]]) == (3, ["orders"])
    viewer.expect(404, "POST", "backtests/", {"id": api.monitor(airflow)["id"]})
    viewer.expect(400, "POST", "backtests/", {"monitor": {"integration": api.integration()["id"]}})


def test_a_first_collection_counts_once_and_where_it_happened(api, etl):
    then = timezone.now() - timedelta(days=3)
    event = run_event("orders", start_time=then.isoformat(), event_time=then.isoformat())
    accept(RUNS, UUID(etl["id"]), json.dumps({"events": [event]}).encode(), "history")
    api.settle()
    api.push_runs(etl, event)
    found = backtest(api, monitor={"integration": etl["id"]})
    assert (found["failures"], found["timeline"][-4]["failures"]) == (1, 1)


def test_runs_of_a_healthy_job_are_not_journalled(api, etl):
    api.push_runs(etl, run_event("orders"), run_event("orders", "success"))
    api.push_runs(etl, run_event("orders", "success"))
    assert JournalPage.objects.count() == 1


def test_the_command_reports_and_can_fail_on_lost_coverage(project, history, entry):
    project.declare(job=[entry(audiences=["data-oncall"])])
    assert "4 failures, 3 alerts, 4 messages to data-oncall" in project.run(
        "backtest", ".", "--fail-on-lost-coverage"
    )
    project.apply()
    project.declare(job=[entry(jobs=[{"name": "orders"}])])
    output = project.run("backtest", ".", "--fail-on-lost-coverage", code=3)
    assert "- Failures that would no longer alert: 1, in clicks (1)" in output
    assert "- Jobs no longer covered: clicks, quiet" in output
    assert project.run("backtest", ".") == output

    project.declare(job=[entry(jobs=[{"name": "orders"}]), entry("the rest")])
    assert "team would lose no coverage" in project.run("backtest", ".", "--fail-on-lost-coverage")


def test_the_command_needs_no_secrets_for_a_declared_audience(project, history, entry):
    audience = {"name": "new", "recipients": [{"channel": "slack", "target": "${UNSET_HOOK}"}]}
    project.declare(job=[entry(audiences=["new"])], audiences=[audience])
    output = project.run("backtest", "monitors.yml")
    assert "4 messages to new" in output and "notifies nobody" not in output


def test_the_form_shows_it_and_waits_for_a_complete_selection(admin_client, airflow, history):
    assert "/monitors/backtest/" in admin_client.get("/monitors/add/job/").text
    assert "Once the form is filled in" in admin_client.post("/monitors/backtest/").text
    form = {"integration": airflow["id"], "selection": '{"all_jobs": true}', "conditions": "etl_job_failure"}
    assert "4 failures, 3 alerts, no audience" in admin_client.post("/monitors/backtest/", form).text


def test_the_form_replays_only_the_latest_events_and_says_so(
    api, admin_client, etl, time_machine, monkeypatch
):
    time_machine.move_to(timezone.now() - timedelta(days=5))
    api.push_runs(etl, run_event("old"))
    time_machine.shift(timedelta(days=5))
    api.push_runs(etl, run_event("a"), run_event("b"))
    form = {"integration": etl["id"], "selection": '{"all_jobs": true}', "conditions": "etl_job_failure"}

    monkeypatch.setattr(views, "MAX_PREVIEW_EVENTS", 3)
    whole = admin_client.post("/monitors/backtest/", form).text
    assert "In the last 30 days: 3 failures" in whole and "leaves out" not in whole
    monkeypatch.setattr(views, "MAX_PREVIEW_EVENTS", 1)
    part = admin_client.post("/monitors/backtest/", form).text
    assert "2 failures, 2 alerts" in part and "leaves out the earlier part" in part
    assert "In the last 30 days" not in part
    assert backtest(api, monitor={"integration": etl["id"]})["failures"] == 3


def test_an_effect_before_its_cause_in_one_batch_is_one_alert(api, etl, hook):
    monitor = api.monitor(etl, hook, grouping={"mode": "root_cause"})
    declare(api, etl, "load", writes=["d.s.raw"])
    declare(api, etl, "report", ["d.s.raw"])
    api.push_runs(etl, run_event("report"), run_event("load"))
    found = backtest(api, id=monitor["id"])
    assert {name: found[name] for name in live()} == live() == {"failures": 2, "alerts": 1, "messages": 1}
