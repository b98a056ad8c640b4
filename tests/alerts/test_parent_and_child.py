"""A run and the runs that it started are one incident, under any grouping."""

from datetime import timedelta
from itertools import count

import pytest
from django.utils import timezone

from tests.alerts.one_cause import actions, pages, sent, set_status, statuses
from tests.support.driver import run_event

MODES = [None, "root_cause", "no_grouping", "group_into_open_alert"]
ERROR = 'column "total" does not exist'


class Dag:
    """The Airflow DAG `elt`, whose tasks run the dbt job `models`. Each event is a second after the last."""

    def __init__(self, api, later):
        self.api, self.later, self.numbers = api, later, count(1)
        self.airflow, self.dbt = api.integration("airflow"), api.integration("dbt-core")
        self.next_run()

    def watch(self, airflow_audience, dbt_audience=None, modes=(None, None), priorities=("", ""), **fields):
        audiences = (airflow_audience, dbt_audience or airflow_audience)
        return [
            self.api.monitor(source, audience, grouping={"mode": mode}, priority=priority, **fields)
            for source, audience, mode, priority in zip(
                (self.airflow, self.dbt), audiences, modes, priorities, strict=True
            )
        ]

    def next_run(self):
        self.run, self.started = f"night-{next(self.numbers)}", self._now()

    def task(self, state, number=1, retries=0, task="dbt"):
        facet = {"task": {"task_id": task, "retries": retries}, "taskInstance": {"try_number": number}}
        self._lineage(state, f"elt.{task}", f"{self.run}-{task}-{number}", "airflow", facet)

    def end(self, state):
        self._lineage(state, "elt", self.run, "airflowDagRun", {})

    def models(self, will_retry=None, task="dbt", parent=None, status=None, job="models", **models):
        failed = "error" in models.values()
        event = run_event(
            job,
            status or ("failed" if failed else "success"),
            start_time=self._now(),
            event_time=self._now(),
            triggered_by_run_source_id=parent or f"airflow:elt/{self.run}/{task}",
            parent_will_retry=will_retry,
        )
        event["task_runs"] = [
            {
                "task_source_id": name,
                "status": state,
                **({"error": {"message": ERROR}} if state == "error" else {}),
            }
            for name, state in models.items()
        ]
        self.api.push_runs(self.dbt, event)

    def fail(self, **models):
        self.models(**(models or {"orders": "error"}))
        self.task("FAIL")
        self.end("FAIL")

    def succeed(self):
        self.next_run()
        self.models(orders="success")
        self.task("COMPLETE")
        self.end("COMPLETE")

    def _lineage(self, state, job, run_id, name, facet):
        facets = {
            name: {
                "dag": {"dag_id": "elt"},
                "dagRun": {"run_id": self.run, "start_date": self.started},
                **facet,
            }
        }
        if state == "FAIL" and name == "airflow":
            facets["errorMessage"] = {"message": "Bash command failed", "programmingLanguage": "python"}
        event = {"eventTime": self._now(), "eventType": state, "job": {"namespace": "airflow", "name": job}}
        self.api.push(self.airflow, "/api/v1/lineage", {**event, "run": {"runId": run_id, "facets": facets}})

    def _now(self):
        self.later(seconds=1)
        return (timezone.now() - timedelta(milliseconds=500)).isoformat()


@pytest.fixture
def dag(api, later):
    return Dag(api, later)


@pytest.fixture
def platform(api, receiver):
    return api.audience(f"{receiver.url}/platform")


def test_by_default_it_is_one_alert_one_page_and_one_closing(api, dag, hook, later):
    dag.watch(hook)
    dag.fail()
    [alert] = api.list("alerts/")
    assert (alert["title"], alert["job_names"]) == ("models: orders failed", ["elt", "models"])
    later(hours=30)
    dag.succeed()
    assert (actions(), statuses(api)) == (["page", "resolve"], ["recovered"])
    assert sent()[0]["items"][0]["error"] == ERROR


@pytest.mark.parametrize("modes", [(mode, mode) for mode in MODES[1:]] + [(None, MODES[2]), (MODES[3], None)])
def test_an_explicit_grouping_keeps_its_alert_and_only_the_messages_merge(api, dag, hook, modes):
    dag.watch(hook, modes=modes)
    dag.fail()
    assert len(api.list("alerts/")) == (1 if "root_cause" in modes else 2)
    dag.succeed()
    assert (actions(), set(statuses(api))) == (["page", "resolve"], {"recovered"})


@pytest.mark.parametrize("mode", MODES)
def test_a_child_that_is_reported_last_is_one_update(api, dag, hook, mode):
    dag.watch(hook, modes=(mode, mode))
    dag.task("FAIL")
    dag.end("FAIL")
    dag.models(orders="error", refunds="error")
    assert actions() == ["page", "update"]
    assert sent()[1]["title"] == "Cause found: models: orders failed, and 1 more"
    assert sent()[1]["items"][0]["error"] == ERROR


@pytest.mark.parametrize("mode", [None, "no_grouping"])
def test_the_parents_own_audience_gets_one_page_with_the_childs_error(dag, hook, platform, mode):
    dag.watch(platform, hook, modes=(mode, mode))
    dag.fail()
    assert pages(hook) == pages(platform) == ["models: orders failed"]
    assert [item["error"] for item in sent(platform)[0]["items"]] == [ERROR, "Bash command failed"]


def test_only_the_address_that_knows_is_quiet(api, dag, hook, platform):
    api.monitor(dag.dbt, hook)
    api.monitor(dag.airflow, hook, platform)
    dag.fail()
    assert actions(hook) == actions(platform) == ["page"]


def test_a_child_outside_the_parents_domain_is_only_an_upstream_problem(api, dag, hook, platform):
    domain = api.create("domains/", name="Platform", integrations=[dag.airflow["id"]])
    api.monitor(dag.dbt, hook)
    api.monitor(dag.airflow, platform, domain=domain["id"])
    dag.fail()
    assert pages(platform) == ["elt: dbt failed (likely cause: an upstream problem)"]
    assert "orders" not in str(sent(platform)) and "models" not in str(sent(platform))


@pytest.mark.parametrize(("priorities", "count"), [(("P1", "P3"), 1), (("P1", "P4"), 2), (("P5", "P4"), 1)])
def test_only_a_page_too_low_to_wake_anyone_does_not_stand_for_the_parent(dag, hook, priorities, count):
    dag.watch(hook, priorities=priorities)
    dag.fail()
    assert len(pages()) == count


@pytest.mark.parametrize("mode", [None, "no_grouping"])
def test_a_parent_that_outlasts_its_child_pages(api, dag, hook, later, mode):
    dag.watch(hook, modes=(mode, None))
    dag.fail()
    dag.models(orders="success", parent="by hand")
    assert len(pages()) == 1
    later(minutes=11)
    assert len(pages()) == 2 and "elt: dbt failed" in pages()[1]


def test_a_long_run_gets_time_to_finish_after_its_task_has_recovered(dag, hook, later):
    dag.watch(hook)
    dag.fail()
    dag.next_run()
    dag.models(orders="success")
    dag.task("COMPLETE")
    later(minutes=45)
    dag.end("COMPLETE")
    assert actions() == ["page", "resolve"]


def test_a_silenced_child_hides_nothing(api, dag, hook):
    _, of_dbt = dag.watch(hook)
    api.create("silences/", monitor=of_dbt["id"], reason="Noisy", ends_at="2100-01-01T00:00:00Z")
    dag.fail()
    assert pages() == ["models: orders failed"]


def test_a_shared_escalation_is_sent_once(api, dag, hook, platform, later):
    links = [hook["id"], {"audience": platform["id"], "escalate_after_minutes": 15}]
    dag.watch(hook, audiences=links)
    dag.fail()
    for _ in range(3):
        later(minutes=14, seconds=56)
    assert (actions(hook), actions(platform)) == (["page"], ["page"])


def test_a_parent_keeps_its_own_escalation(api, dag, hook, platform, later):
    api.monitor(dag.dbt, hook)
    api.monitor(
        dag.airflow, audiences=[hook["id"], {"audience": platform["id"], "escalate_after_minutes": 15}]
    )
    dag.fail()
    later(minutes=16)
    assert pages(platform) == ["Escalated: models: orders failed"]


# Retries


@pytest.mark.parametrize("known_from", ["the child", "the task", "the try"])
def test_a_try_that_passes_on_retry_sends_nothing(api, dag, hook, later, known_from):
    dag.watch(hook)
    for number, (status, state) in enumerate([("error", "FAIL"), ("success", "COMPLETE")], 1):
        if known_from != "the child":
            dag.task("START", number, retries=1)
        parent = f"{dag.run}-dbt-{number}" if known_from == "the try" else None
        dag.models(number == 1 if known_from == "the child" else None, parent=parent, orders=status)
        dag.task(state, number, retries=1)
        assert api.get("status/")["outbox"] == api.get("status/")["inbox"] == 0
        later(minutes=5)
    dag.end("COMPLETE")
    later(hours=1)
    assert (sent(), statuses(api)) == ([], ["recovered"])


@pytest.mark.parametrize("says", [False, None])
def test_the_last_try_pages_at_once(dag, hook, says):
    dag.watch(hook)
    dag.task("START", 1, retries=1)
    dag.models(orders="error")
    dag.task("FAIL", 1, retries=1)
    dag.task("START", 2, retries=1)
    assert sent() == []
    dag.models(says, orders="error")
    assert pages() == ["models: orders failed"]
    dag.task("FAIL", 2, retries=1)
    dag.end("FAIL")
    assert actions() == ["page"]


def test_a_last_try_that_fails_before_its_child_starts_has_its_own_error(api, dag, hook, platform):
    dag.watch(platform, hook)
    dag.task("START", 1, retries=1)
    dag.models(orders="error")
    dag.task("FAIL", 1, retries=1)
    dag.task("START", 2, retries=1)
    dag.task("FAIL", 2, retries=1)
    dag.end("FAIL")
    assert (pages(platform), pages(hook)) == (["elt: dbt failed"], ["models: orders failed"])
    assert [item["error"] for item in sent(platform)[0]["items"]] == ["Bash command failed"]
    dag.succeed()
    assert set(statuses(api)) == {"recovered"}


def test_a_parent_that_is_not_known_to_have_a_try_left_delays_nothing(dag, hook):
    dag.watch(hook)
    dag.models(orders="error")
    assert pages() == ["models: orders failed"]


def test_the_wait_ends_after_thirty_minutes_however_many_tries_fail(api, dag, hook, later):
    dag.watch(hook)
    for _ in range(2):
        dag.models(True, orders="error")
        later(minutes=14)
    assert sent() == []
    [alert] = api.list("alerts/")
    assert "has a try left" in api.list(f"alerts/{alert['id']}/timeline/")[1]["sentence"]
    later(minutes=2)
    assert pages() == ["models: orders failed"]


@pytest.mark.parametrize("is_watched", [True, False])
@pytest.mark.parametrize("ending", ["task succeeds", "task fails", "run succeeds", "run is cancelled"])
def test_it_pages_as_soon_as_no_retry_can_follow(api, dag, hook, ending, is_watched):
    api.monitor(dag.dbt, hook)
    if is_watched:
        api.monitor(dag.airflow, hook)
    dag.models(True, orders="error")
    dag.task("COMPLETE", task="sibling")
    dag.models(True, task="sibling", refunds="success")
    assert sent() == []
    what, outcome = ending.split(" ", 1)
    state = {"succeeds": "COMPLETE", "fails": "FAIL", "is cancelled": "ABORT"}[outcome]
    (dag.task if what == "task" else dag.end)(state)
    assert pages() == ["models: orders failed"]


def test_a_report_that_comes_after_its_parent_has_ended_does_not_wait(api, dag, hook):
    api.monitor(dag.dbt, hook)
    started = dag.started
    dag.task("COMPLETE", retries=1)
    event = run_event("models", tasks={"orders": "error"}, start_time=started, event_time=started)
    api.push_runs(
        dag.dbt,
        event | {"triggered_by_run_source_id": f"airflow:elt/{dag.run}/dbt", "parent_will_retry": True},
    )
    assert pages() == ["models: orders failed"]


def test_another_tasks_last_failure_does_not_end_the_wait(dag, hook):
    dag.watch(hook)
    dag.models(True, task="flaky", refunds="error")
    dag.models(False, orders="error")
    dag.task("FAIL")
    dag.models(False, task="flaky", refunds="success")
    assert [message["title"] for message in sent()] == ["models: orders failed"]


def test_a_warning_in_a_run_that_passes_does_not_wait(dag, hook):
    dag.watch(hook)
    dag.models(True, fresh="warn")
    assert len(sent()) == 1


def test_an_acknowledgement_during_the_wait_does_not_stop_the_page(api, dag, hook, later):
    dag.watch(hook)
    dag.models(True, orders="error")
    set_status(api, "acknowledged")
    later(minutes=31)
    assert (actions(), statuses(api)) == (["page"], ["open"])


def test_a_backtest_counts_what_was_sent(api, dag, hook, later):
    monitor = api.monitor(dag.dbt, hook)
    dag.models(True, orders="error")
    dag.models(False, orders="success")
    dag.next_run()
    dag.models(True, orders="error")
    dag.task("COMPLETE")
    later(minutes=5)
    dag.succeed()
    found = api.expect(200, "POST", "backtests/", {"id": monitor["id"]})
    assert (found["alerts"], found["messages"]) == (len(statuses(api)), len(sent())) == (2, 2)
