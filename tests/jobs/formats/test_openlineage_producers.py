"""Where each producer puts its errors, what its success proves, and how it names a table."""

import json
from copy import deepcopy
from datetime import UTC, datetime, timedelta
from itertools import count

import pytest

from tests.support.samples import SAMPLES, read_json

_numbers = count(1)


def sample(name):
    return read_json(SAMPLES / "openlineage" / name)


def event(kind, job="load", run=None, namespace="prod", job_type=None, facets=None, **fields):
    """Each is later than the last."""
    number = next(_numbers)
    return {
        "eventType": kind,
        "eventTime": (datetime(2026, 3, 1, tzinfo=UTC) + timedelta(minutes=number)).isoformat(),
        "run": {"runId": run or f"run-{number}", "facets": facets or {}},
        "job": {"namespace": namespace, "name": job, "facets": {"jobType": job_type or {}}},
        **fields,
    }


def dag_ended(kind, tasks, run=None, namespace="prod", **dag_run):
    ended = event(kind, namespace=namespace)
    dag_run = {"run_id": run or ended["run"]["runId"], "start_date": ended["eventTime"], **dag_run}
    ended["run"]["facets"] = {
        "airflowDagRun": {"dag": {"dag_id": "load"}, "dagRun": dag_run},
        "airflowState": {"tasksState": tasks},
    }
    return ended


def task_event(kind, task, start, index=-1):
    """Of the run that the DAG event `start` began."""
    dag_run = start["run"]["facets"]["airflowDagRun"]
    instance = {"try_number": 1, "map_index": index}
    facet = {**dag_run, "task": {"task_id": task, "retries": 1}, "taskInstance": instance}
    error = {"errorMessage": {"message": "It broke."}} if kind == "FAIL" else {}
    return event(kind, f"load.{task}", facets={"airflow": facet, **error})


def statuses(api):
    return [alert["status"] for alert in api.list("alerts/")]


def errors(api):
    return [failure["error"] for failure in api.list("failures/")]


@pytest.fixture
def watched(api, etl, hook):
    api.monitor(etl, hook)
    return etl


@pytest.fixture
def airflow(api, hook):
    integration = api.integration("airflow")
    api.monitor(integration, hook, conditions=["etl_job_failure", "etl_task_failure"])
    return integration


@pytest.fixture
def dbt(api, hook):
    integration = api.integration("dbt-core")
    conditions = ["dbt_model_error", "dbt_test_failure", "dbt_test_warning", "dbt_run_error"]
    api.monitor(integration, hook, conditions=conditions)
    return integration


def test_a_dataset_with_an_empty_namespace_alerts(api, watched):
    api.push(watched, "lineage", *sample("empty-dataset-namespace.json"))
    assert (statuses(api), errors(api)) == (["open"], ["the disk is full"])


def test_sparks_error_reaches_the_alert(api, watched, receiver):
    api.push(watched, "lineage", *sample("spark-error-dropped.json"))
    assert receiver.bodies()[0]["data"]["failures"][0]["error"] == "Job aborted: the bucket refused the write"


@pytest.mark.parametrize("known_by", ["producer", "processing_engine"])
def test_an_old_spark_listeners_complete_does_not_undo_its_fail(api, watched, known_by):
    for each in sample("old-spark-complete-undoes-fail.json"):
        each.pop("producer") if known_by != "producer" else each["run"]["facets"].pop("processing_engine")
        api.push(watched, "lineage", each)
    assert (statuses(api), [run["status"] for run in api.list("runs/")]) == (["open"], ["failed"])


def test_the_root_cause_in_a_java_stack_trace_is_added_to_a_general_message(api, etl):
    trace = (
        "org.example.JobExecutionException: Job execution failed.\n\tat a.B.c(B.java:1)\n"
        "Caused by: org.example.JobException: Recovery is suppressed\n\tat a.B.d(B.java:2)\n"
        "Caused by: java.io.IOException: login refused, password=hunter2secret\n\t... 4 more\n"
    )
    facets = {"errorMessage": {"message": "Job execution failed.", "stackTrace": trace}}
    api.push(etl, "lineage", event("FAIL", facets=facets))
    assert errors(api) == [
        "Job execution failed.\nCaused by: java.io.IOException: login refused, password=***"
    ]


def test_a_fail_with_no_error_names_its_failed_assertions(api, etl):
    assertions = [
        {"assertion": "unique", "column": "id", "success": False},
        {"assertion": "a", "success": True},
    ]
    table = {
        "namespace": "n",
        "name": "shop.orders",
        "inputFacets": {"dataQualityAssertions": {"assertions": assertions}},
    }
    api.push(etl, "lineage", event("FAIL", inputs=[table]))
    [failure] = api.list("failures/?condition=etl_job_failure")
    assert failure["error"] == "The test unique on shop.orders (column id) did not pass."


@pytest.mark.parametrize(
    ("running", "status"),
    [
        ({"job_type": {"processingType": "STREAMING"}}, "recovered"),
        (
            {"producer": "https://github.com/OpenLineage/OpenLineage/tree/1.32.0/integration/flink"},
            "recovered",
        ),
        ({"job_type": {"processingType": "BATCH", "integration": "FLINK"}}, "open"),
        ({"job_type": {"processingType": "STREAMING"}, "namespace": "dev"}, "open"),
    ],
)
def test_only_a_stream_recovers_by_running(api, watched, running, status):
    api.push(watched, "lineage", event("FAIL"), event("START", run="again", **running))
    assert statuses(api) == ["open"]
    api.push(watched, "lineage", event("RUNNING", run="again", **running))
    assert statuses(api) == [status]


def test_a_checkpoint_that_flink_reports_after_the_failure_recovers_nothing(api, watched):
    stream = {"job_type": {"processingType": "STREAMING"}, "facets": {"checkpoints": {"completed": 7}}}
    api.push(watched, "lineage", event("FAIL", run="first"), event("RUNNING", run="first", **stream))
    assert statuses(api) == ["open"]
    api.push(watched, "lineage", event("RUNNING", run="second", **stream))
    assert statuses(api) == ["recovered"]


def test_an_unusable_tags_facet_takes_no_tag_from_the_job(api, etl):
    for tags in ([{"key": "tier", "value": "gold"}, {}], "junk", [{"key": "tier", "value": ["gold"]}]):
        failed = event("FAIL")
        failed["job"]["facets"]["tags"] = {"tags": tags}
        api.push(etl, "lineage", failed)
        assert api.list("jobs/")[0]["tags"] == ["tier:gold"]


def test_another_airflows_success_recovers_nothing(api, airflow):
    api.push(airflow, "lineage", dag_ended("FAIL", {"a": "failed"}))
    api.push(airflow, "lineage", dag_ended("COMPLETE", {"a": "success"}, namespace="staging"))
    assert statuses(api) == ["open"]
    api.push(airflow, "lineage", dag_ended("COMPLETE", {"a": "success"}))
    assert statuses(api) == ["recovered"]


def test_a_dag_run_that_is_marked_as_a_success_recovers_nothing(api, airflow):
    failed = dag_ended("FAIL", {"a": "failed"}, run="monday")
    marked = dag_ended("COMPLETE", {"a": "success"}, run="monday", start_date=failed["eventTime"])
    api.push(airflow, "lineage", failed, marked, dag_ended("COMPLETE", {"a": "skipped"}))
    assert statuses(api) == ["open"]
    api.push(airflow, "lineage", dag_ended("COMPLETE", {"branch": "success", "a": "skipped"}))
    assert statuses(api) == ["recovered"]


def test_a_task_that_is_marked_as_a_success_does_not_recover_when_those_after_it_run(api, airflow):
    api.push(airflow, "lineage", dag_ended("FAIL", {"a": "failed", "b": "upstream_failed"}, run="monday"))
    api.push(
        airflow, "lineage", dag_ended("COMPLETE", {"a": "success", "b": "success"}, "monday", clear_number=1)
    )
    assert statuses(api) == ["open"]


def tuesday(api, airflow, own_events, states):
    """Monday's run failed in both tasks. Returns the start of Tuesday's, which has ended as a success."""
    api.push(airflow, "lineage", dag_ended("FAIL", {"a": "failed", "b": "failed"}))
    start = dag_ended("START", {}, "tuesday")
    del start["run"]["facets"]["airflowState"]
    api.push(
        airflow, "lineage", start, *(task_event(kind, task, start, *at) for kind, task, *at in own_events)
    )
    api.push(airflow, "lineage", dag_ended("COMPLETE", states, "tuesday", start_date=start["eventTime"]))
    return start


@pytest.mark.parametrize(("last", "state"), [("START", "success"), ("FAIL", "skipped")])
def test_a_dag_run_that_is_marked_as_a_success_while_it_runs_does_not_recover(api, airflow, last, state):
    tuesday(api, airflow, [("COMPLETE", "a"), (last, "b")], {"a": "success", "b": state})
    assert statuses(api) == ["open"]


@pytest.mark.parametrize("together", [True, False])
def test_a_mapped_task_recovers_only_when_each_index_has_ended(api, airflow, together):
    started = [("START", "b", index) for index in range(4)]
    start = tuesday(api, airflow, [*started, ("COMPLETE", "b", 0)], {"a": "success", "b": "success"})
    assert statuses(api) == ["open"]
    ends = [task_event("COMPLETE", "b", start, index) for index in (1, 2)]
    for batch in [ends] if together else zip(ends):
        api.push(airflow, "lineage", *batch)
    assert statuses(api) == ["open"]
    api.push(airflow, "lineage", task_event("COMPLETE", "b", start, 3))
    assert statuses(api) == ["recovered"]


def test_a_dag_run_recovers_when_the_ends_of_its_tasks_arrive_after_its_own(api, airflow):
    start = tuesday(
        api, airflow, [("START", "a"), ("START", "c")], {"a": "success", "b": "skipped", "c": "success"}
    )
    api.push(airflow, "lineage", task_event("COMPLETE", "a", start))
    assert statuses(api) == ["open"]
    api.push(airflow, "lineage", task_event("COMPLETE", "c", start))
    assert statuses(api) == ["recovered"]


def test_an_airflow_task_that_fails_with_no_dag_run_named_alerts_on_its_dag(api, airflow):
    facets = {
        "parent": {"run": {"runId": "dag-run"}, "job": {"namespace": "prod", "name": "load"}},
        "processing_engine": {"version": "3.1.0"},
        "errorMessage": {"message": "The executor lost the task."},
    }
    kind = {"integration": "AIRFLOW", "jobType": "TASK"}
    api.push(airflow, "lineage", event("FAIL", "load.a", job_type=kind, facets=facets))
    assert [(f["job_name"], f["subject"]) for f in api.list("failures/")] == [("load", "a")]
    api.push(airflow, "lineage", dag_ended("COMPLETE", {"a": "success"}))
    assert statuses(api) == ["recovered"]


def test_dbt_ols_assertions_are_a_failure_and_a_warning_on_their_tables(api, hook, receiver):
    dbt, schema = api.integration("dbt-core"), {"type": "SCHEMA", "database": "prod", "schemas": ["main"]}
    api.monitor(
        dbt,
        hook,
        conditions=["dbt_test_failure", "dbt_test_warning"],
        selection={"all_jobs": True, "table_filters": [schema]},
    )
    api.push(dbt, "lineage", *sample("dbt-ol-tests-lose-table-and-words.json"))
    assert sorted((f["condition"], f["table"], f["error"], f["verdict"]) for f in api.list("failures/")) == [
        (
            "dbt_test_failure",
            "prod:main.parcels",
            "The test unique_parcels_id on prod:main.parcels (column id) got 1, and expected 0.",
            "opened",
        ),
        (
            "dbt_test_warning",
            "prod:main.vans",
            "The test not_null_vans_id on prod:main.vans (column id) got 1, and expected 0.",
            "joined",
        ),
    ]


def in_another_database(events):
    """The same build, as a laptop would send it."""
    moved = deepcopy(events)
    for each in moved:
        for named in (each["job"], *each["inputs"], *each["outputs"]):
            named["name"] = named["name"].replace("prod.", "dev.")
        each["job"]["facets"].get("dbt_node", {})["database"] = "dev"
        for run in (each["run"], each["run"]["facets"].get("parent", {}).get("run", {})):
            run["runId"] = f"dev-{run.get('runId')}"
    return moved


@pytest.mark.parametrize("mode", ["artifacts", "logs"])
def test_real_dbt_ol_builds_fail_with_tables_and_recover_only_in_place(api, dbt, mode):
    api.push(dbt, "lineage", *sample(f"dbt-ol-{mode}-broken.json.gz"))
    failures = api.list("failures/")
    assert sorted((f["condition"], f["table"] or "") for f in failures) == [
        ("dbt_model_error", "prod:main.routes"),
        ("dbt_test_failure", ""),
        ("dbt_test_failure", "prod:main.parcels"),
        # From artifacts, a skipped test looks like one that could not run.
        *([("dbt_test_failure", "prod:main.routes")] if mode == "artifacts" else []),
        ("dbt_test_warning", "prod:main.vans"),
    ]
    model = next(f for f in failures if f["subject"] == "model.depot.routes")
    assert ("Binder Error" in model["error"]) == (mode == "logs")
    assert all(f["error"] for f in failures if f is not model)
    assert [check["outcome"] for check in api.list("checks/") if check["name"] == "unique_parcels_id"] == [
        "failed"
    ]
    assert not any("audit" in table["full_name"] for table in api.list("tables/"))

    fixed = sample(f"dbt-ol-{mode}-fixed.json.gz")
    api.push(dbt, "lineage", *in_another_database(fixed))
    assert statuses(api) == ["open"]
    api.push(dbt, "lineage", *fixed)
    assert statuses(api) == ["recovered"]


def under_a_scheduler(events):
    for each in events:
        if parent := each["run"]["facets"].get("parent"):
            parent["root"] = {"job": {"namespace": "prod", "name": "load"}, "run": {"runId": "of-the-dag"}}
    return events


def renamed(events):
    return json.loads(json.dumps(events).replace("dbt-run-depot", "nightly"))


@pytest.mark.parametrize(
    ("mode", "change", "is_one_batch"),
    [
        ("artifacts", list, True),
        ("logs", list, True),
        ("logs", under_a_scheduler, False),
        ("logs", renamed, True),
    ],
)
@pytest.mark.parametrize(("limit", "status"), [("where false limit 0", "open"), ("limit 9", "recovered")])
def test_an_empty_dbt_ol_build_recovers_nothing(api, dbt, mode, change, is_one_batch, limit, status):
    events = change(sample(f"dbt-ol-{mode}-empty.json.gz"))
    failed = deepcopy(
        next(
            each for each in reversed(events) if each["job"]["name"].endswith(("build.run", "depot.parcels"))
        )
    )
    failed.update(eventType="FAIL", eventTime="2026-03-01T00:00:00Z")
    failed["run"]["facets"]["parent"]["run"]["runId"] = "earlier"
    failed["job"]["facets"].pop("sql", None)
    api.push(dbt, "lineage", failed)
    events = json.loads(json.dumps(events).replace("where false limit 0", limit))
    for batch in [events] if is_one_batch else [[each] for each in events]:
        api.push(dbt, "lineage", *batch)
    assert (statuses(api), len(api.list("jobs/"))) == ([status], 1)


def test_a_dbt_that_dies_under_dbt_ol_is_a_run_error(api, dbt):
    api.push(dbt, "lineage", event("ABORT", job_type={"integration": "DBT", "jobType": "JOB"}))
    assert [failure["condition"] for failure in api.list("failures/")] == ["dbt_run_error"]


def impact(api, name):
    job = next(job for job in api.list("jobs/") if job["name"] == name)
    return api.get(f"jobs/{job['id']}/impact/")


def test_a_glue_table_is_one_table_for_spark_athena_and_glue(api, etl):
    api.push(etl, "lineage", *sample("glue-table-splits-lineage.json"))
    found = impact(api, "spark_writer")
    assert sorted(found["jobs"]) == ["athena_reader", "glue_reader"]
    assert sorted(found["tables"]) == ["awsdatacatalog:depot.daily", "awsdatacatalog:depot.parcels"]


GLUE = "arn:aws:glue:eu-west-1:000000000000"
LOCATION_FIRST = [
    {"namespace": "s3://lake", "name": "other", "type": "LOCATION"},
    {"namespace": "hive://h:9083", "name": "spark_catalog.depot.vans", "type": "TABLE"},
]
SPELLINGS = [
    ((GLUE, "table/depot/a"), ("awsathena://athena.eu-west-1.amazonaws.com", "AwsDataCatalog.depot.a")),
    ((GLUE, "depot.b"), (GLUE, "table/depot/b")),
    (("s3a://lake", "/raw/c/"), ("s3://lake", "raw/c")),
    (("abfs://box@a.dfs.core.windows.net", "d"), ("abfss://box@a.dfs.core.windows.net", "/d")),
    (("file://", "/data/e"), ("file", "/data/e")),
    (("bigquery", "shop.sales.f$20260301"), ("bigquery", "shop:sales.f")),
    (("oracle://h:1521", r"db\.example\.com.sales.g"), ("oracle://h:1521", '"db.example.com".sales.g')),
    (("azurekusto://h.kusto.windows.net", "logs/h"), ("azurekusto://h.kusto.windows.net", "logs.h")),
    (("snowflake://org-a", "ERP.SAP./BIC/I"), ("snowflake://xy123.eu-west-1", "erp.sap./bic/i")),
    (("s3://lake", "vans", {"symlinks": {"identifiers": LOCATION_FIRST}}), ("hive://h:10000", "depot.vans")),
]


def test_each_spelling_of_a_dataset_is_one_node(api, etl):
    for number, pair in enumerate(SPELLINGS):
        written, read = (dict(zip(("namespace", "name", "facets"), each, strict=False)) for each in pair)
        events = (
            event("COMPLETE", f"w{number}", outputs=[written]),
            event("COMPLETE", f"r{number}", inputs=[read]),
        )
        api.push(etl, "lineage", *events)
    assert [impact(api, f"w{n}")["jobs"] for n in range(len(SPELLINGS))] == [
        [f"r{n}"] for n in range(len(SPELLINGS))
    ]
