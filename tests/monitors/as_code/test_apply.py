import pytest
import yaml
from django.db import connection
from django.test.utils import CaptureQueriesContext

from audiences.models import Recipient
from monitors.models import Monitor
from tests.support.driver import run_event
from tests.support.samples import ROOT

EXAMPLES = ROOT / "tests/samples/monitors"


@pytest.fixture
def examples(project, api, airflow, receiver):
    api.audience(receiver.url, name="data-platform-oncall")
    api.integration("dbt-cloud", "prod-dbt")
    for example in EXAMPLES.iterdir():
        project.write(example.read_bytes(), example.name)


def names(api):
    return sorted(monitor["name"] for monitor in api.list("monitors/"))


def test_the_airflow_example_covers_its_picks_and_rules_less_its_exclusions(project, api, airflow, examples):
    output = project.apply()
    assert "2 to create" in output
    assert "airflow.yml:9: job[0].jobs[0]: The job {name: load_orders, group: daily_dag} has not" in output
    assert "dbt.yml:11: job[1].asset_selection.filters[0].dbt_projects[0]: The project 'analytics'" in output

    api.push_job(airflow, "gold", ["tier:gold"])
    api.push_job(airflow, "legacy_load", ["tier:gold"], group={"source_id": "daily_dag"})
    api.push_runs(
        airflow,
        *map(run_event, ["gold", "legacy_load", "other"]),
        run_event("daily_dag", tasks={"load_orders": "failed"}),
    )
    assert sorted(name for alert in api.list("alerts/") for name in alert["job_names"]) == [
        "daily_dag",
        "gold",
    ]


def test_applying_twice_or_applying_an_export_changes_nothing(project, api, examples):
    project.apply()
    before = api.list("monitors/")
    assert "no changes" in project.apply()
    exported = project.export()
    written = [
        yaml.safe_load(path.read_text())["montecarlo"]["job"][0] for path in sorted(EXAMPLES.iterdir())
    ]
    del written[0]["asset_selection"]["filters"][0]["job_tags_operator"]
    assert yaml.safe_load(exported)["montecarlo"]["job"] == written[::-1]

    project.write(exported, "exported/all.yml")
    assert "no changes" in project.run("apply", "exported", "--namespace", "team")
    assert api.list("monitors/") == before


def test_an_option_that_a_channel_gained_after_the_last_apply_is_no_change(project, receiver):
    project.declare(audiences=[{"name": "a", "recipients": [{"channel": "webhook", "target": receiver.url}]}])
    project.apply()
    stored = Recipient.objects.get()
    stored.options = {name: stored.options[name] for name in ("include_errors", "secret")}
    stored.save()
    assert "no changes" in project.apply()


def test_every_key_survives_an_export(project, api):
    api.integration("dbt-core", "dbt")
    api.audience("a@example.com", name="oncall")
    api.create("domains/", name="finance")
    declared = {
        "name": "all keys",
        "description": "Ünïcode: yes",
        "integration": {"type": "dbt-core", "name": "dbt"},
        "jobs": [{"name": "nightly", "project": "shop", "environment": "prod"}],
        "asset_selection": {
            "filters": [
                {"type": "JOB_TAG_PAIR", "negated": True, "job_tag_pairs": [{"name": "a", "value": "b"}]}
            ],
            "filters_joiner": "AND",
        },
        "table_filters": [{"type": "SCHEMA", "database": "a", "schemas": ["b"]}],
        "table_exclusions": [{"type": "FULL_TABLE_ID", "full_table_id": "a:b.c"}],
        "alert_conditions": [{"condition": "dbt_model_error"}],
        "audiences": [{"audience": "oncall", "triage_priority": ["HIGH"], "escalate_after_minutes": 15}],
        "failure_audiences": ["oncall"],
        "alert_grouping": {"mode": "group_into_open_alert", "max_hours": 2, "renotify_every_hours": -1},
        "priority": "P2",
        "data_quality_dimension": "ACCURACY",
        "notes": "Line one\nLine two",
        "tags": [{"name": "team", "value": "finance"}, {"name": "007"}],
        "domains": ["finance"],
        "is_draft": True,
    }
    project.declare(job=[declared])
    project.apply()
    assert yaml.safe_load(project.export()) == {"montecarlo": {"job": [declared]}}
    project.write(project.export())
    assert "no changes" in project.apply()


def test_an_update_shows_its_fields_and_keeps_the_id_the_alerts_and_a_pause(project, api, airflow, entry):
    project.declare(job=[entry(priority="P3")])
    project.apply()
    api.push_runs(airflow, run_event("orders"))
    [monitor] = api.list("monitors/")
    api.expect(200, "POST", f"monitors/{monitor['id']}/disable/")

    project.declare(job=[entry(priority="P1")])
    assert '~ update job nightly\n    - priority: "P3"\n    + priority: "P1"\n' in project.apply("--dry-run")
    assert api.list("monitors/")[0]["priority"] == "P3"
    project.apply()
    [updated] = api.list("monitors/")
    assert (updated["id"], updated["priority"], updated["status"]) == (monitor["id"], "P1", "disabled")
    assert api.list("alerts/")[0]["monitors"][0]["id"] == monitor["id"]


def test_a_uuid_carries_a_monitor_through_a_rename(project, api, entry):
    project.declare(job=[entry("old")])
    project.apply()
    [monitor] = api.list("monitors/")
    project.declare(job=[entry("new", uuid=monitor["id"])])
    project.apply()
    assert [(each["id"], each["name"]) for each in api.list("monitors/")] == [(monitor["id"], "new")]


def test_code_owns_its_monitors_and_they_name_their_file(project, api, entry):
    project.declare(job=[entry()])
    project.apply()
    route = f"monitors/{api.list('monitors/')[0]['id']}/"
    assert "namespace team" in api.expect(409, "PATCH", route, {"priority": "P1"})["detail"]
    api.expect(409, "DELETE", route)
    (project.folder / "monitors.yml").rename("moved.yml")
    assert "no changes" in project.apply()
    assert Monitor.objects.get().defined_in == "moved.yml"


def test_deleting_needs_consent(project, api, entry, monkeypatch):
    project.declare(job=[entry("a"), entry("b"), entry("c")])
    project.apply()
    project.declare(job=[entry("a"), entry("b"), entry("new")])
    assert "add --yes" in project.apply(code=1)
    assert names(api) == ["a", "b", "c"]
    project.apply("--yes")
    assert names(api) == ["a", "b", "new"]

    monkeypatch.setattr("click.testing._NamedTextIOWrapper.isatty", lambda self: True, raising=False)
    project.declare(job=[entry("a")])
    assert "deleting 2?" in project.apply(input="n\n", code=1)
    assert names(api) == ["a", "b", "new"]
    project.apply(input="y\n")
    assert names(api) == ["a"]
    project.run("delete", "--namespace", "team", "--yes")
    assert names(api) == api.list("namespaces/") == []


def test_the_api_deletes_only_what_was_agreed_to(project, api, entry):
    project.declare(job=[entry("a"), entry("b")])
    project.apply()
    body = {"namespace": "team", "config": {"job": []}, "may_delete": ["job a"]}
    assert "job b" in api.expect(409, "POST", "namespaces/apply/", body)["detail"]
    api.expect(400, "POST", "namespaces/apply/", {**body, "config": {}})
    assert names(api) == ["a", "b"]


def test_errors_do_not_repeat_a_long_default_or_place(api, entry):
    body = {"namespace": "team", "config": {"job": [entry("a", color="red"), entry("b")]}}
    for key in ("default_domain", "default_resource"):
        refusal = api.expect(400, "POST", "namespaces/apply/", {**body, key: "x" * 201})
        assert refusal == {key: [f"Give a {key} of at most 200 characters."]}
    refusal = api.expect(400, "POST", "namespaces/apply/", {**body, "places": {"job": "x" * 9000 + ".yml:1"}})
    assert [problem["place"] for problem in refusal["problems"]] == ["x" * 994 + ".yml:1"]


def test_another_integration_replaces_the_monitor(project, api, entry):
    api.integration("airflow", "new-airflow")
    project.declare(job=[entry()])
    project.apply()
    project.declare(job=[entry(integration={"name": "new-airflow"})])
    assert "1 to create, 0 to update, 1 to delete" in project.apply("--yes")
    assert names(api) == ["nightly"]


def test_namespaces_and_browser_monitors_leave_each_other_alone(project, api, airflow, entry):
    api.monitor(airflow, name="nightly")
    project.declare(job=[entry()])
    project.apply(namespace="one")
    project.apply(namespace="two")
    project.run("delete", "--namespace", "one", "--yes")
    assert sorted(monitor["namespace"] for monitor in api.list("monitors/")) == ["", "two"]


def test_a_browser_monitor_is_adopted_and_released_unchanged(project, api, airflow, hook):
    api.push_job(airflow, "orders")
    picks = {"jobs": [{"id": api.list("jobs/")[0]["id"]}]}
    monitor = api.monitor(airflow, hook, selection=picks, notes="a \r\nb", tags=["x:y:z", "w:"])
    adopted = api.expect(200, "POST", "namespaces/adopt/", {"namespace": "team"})
    assert adopted["config"]["job"][0]["jobs"] == [{"name": "orders"}]
    project.write(adopted["yaml"])
    assert "no changes" in project.apply()

    api.expect(200, "POST", f"namespaces/{api.list('namespaces/')[0]['id']}/release/")
    assert api.patch(f"monitors/{monitor['id']}/", priority="P1")["selection"] == picks
    assert api.list("namespaces/") == []


def test_queries_do_not_grow_with_monitors(project, hook, entry):
    def queries(namespace, count, **keys):
        project.declare(job=[entry(f"m{n}", audiences=[hook["name"]], **keys) for n in range(count)])
        with CaptureQueriesContext(connection) as made:
            project.apply(namespace=namespace)
        return len(made)

    assert queries("few", 2) == queries("many", 40)
    assert queries("few", 2, priority="P1") == queries("many", 40, priority="P1")
