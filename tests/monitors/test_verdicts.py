import pytest

from tests.support.driver import run_event

GOLD = {"type": "JOB_TAG", "job_tags": ["tier:gold"]}
LOAD = {"type": "JOB_MCON", "jobs": [{"name": "load"}]}


@pytest.mark.parametrize(
    ("fields", "verdict"),
    [
        ({}, "opened"),
        ({"selection": {"filters": [GOLD]}}, "opened"),
        ({"selection": {"filters": [{**GOLD, "negated": True}]}}, "not_covered"),
        (
            {
                "selection": {
                    "filters": [{**GOLD, "job_tags": ["tier:gold", "pci"], "job_tags_operator": "HAS_ALL"}]
                }
            },
            "not_covered",
        ),
        (
            {"selection": {"filters": [{"type": "JOB_TAG_PAIR", "job_tag_pairs": [{"name": "tier"}]}]}},
            "not_covered",
        ),
        ({"selection": {"jobs": [{"name": "other"}]}}, "not_covered"),
        ({"selection": {"jobs": [{"name": "load"}], "exclusions": [LOAD]}}, "excluded"),
        ({"status": "disabled"}, "monitor_inactive"),
        ({"status": "draft"}, "monitor_inactive"),
        ({"conditions": ["etl_task_failure"]}, "condition_off"),
    ],
)
def test_each_failure_keeps_its_verdict(api, etl, fields, verdict):
    monitor = api.monitor(etl, **fields)
    api.push_job(etl, "load", properties=[{"key": "Tier", "value": "GOLD"}])
    api.push_runs(etl, run_event("load"))
    api.expect(204, "DELETE", f"monitors/{monitor['id']}/")
    assert [failure["verdict"] for failure in api.list("failures/")] == [verdict]
    assert len(api.list("alerts/")) == (verdict == "opened")


def test_coverage_is_worked_out_when_the_failure_arrives(api, etl):
    monitor = api.monitor(etl, selection={"filters": [GOLD]})
    api.push_runs(etl, run_event("load"))
    api.push_job(etl, "load", ["tier:gold"])
    api.push_job(etl, "load", description="Leaves the tags as they are")
    api.push_runs(etl, run_event("load"))
    assert [failure["verdict"] for failure in api.list("failures/")] == ["opened", "not_covered"]
    assert api.list("jobs/")[0]["monitors"] == [{"id": monitor["id"], "name": monitor["name"]}]


def test_a_monitor_covers_only_its_domain(api, etl):
    api.monitor(etl, domain=api.create("domains/", name="finance", tags=["team:finance"])["id"])
    api.push_job(etl, "billing", ["team:finance"])
    api.push_runs(etl, run_event("billing"), run_event("ads"))
    assert [alert["job_names"] for alert in api.list("alerts/")] == [["billing"]]


@pytest.mark.parametrize(
    ("selection", "failed", "alerting"),
    [
        ({"jobs": [{"name": "a", "group": "dag"}]}, "ab", {"a", ""}),
        ({"jobs": [{"name": "a", "group": "dag"}]}, "b", set()),
        ({"all_jobs": True, "exclusions": [{**LOAD, "jobs": [{"name": "a", "group": "dag"}]}]}, "a", set()),
        (
            {"all_jobs": True, "exclusions": [{**LOAD, "jobs": [{"name": "a", "group": "dag"}]}]},
            "ab",
            {"b", ""},
        ),
    ],
)
def test_on_airflow_a_name_and_group_name_a_task(api, selection, failed, alerting):
    airflow = api.integration("airflow")
    api.monitor(airflow, selection=selection)
    api.push_runs(airflow, run_event("dag", tasks=dict.fromkeys(failed, "failed")))
    assert {f["subject"] for f in api.list("failures/") if f["verdict"] in ("opened", "joined")} == alerting


def test_a_run_that_is_reported_before_its_picked_task_still_alerts(api):
    airflow = api.integration("airflow")
    api.monitor(airflow, selection={"jobs": [{"name": "a", "group": "dag"}]}, conditions=["etl_job_failure"])
    api.push_runs(airflow, run_event("dag", run="r"))
    for _ in range(2):
        api.push_runs(airflow, run_event("dag", run="r", task_source_id="a"))
    assert [alert["failure_count"] for alert in api.list("alerts/")] == [1]
