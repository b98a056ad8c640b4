import pytest

from tests.support.driver import run_event


@pytest.fixture(autouse=True)
def monitor(api, etl, hook):
    return api.monitor(etl, hook)


def status(api):
    (alert,) = api.list("alerts/")
    return alert["status"]


@pytest.mark.parametrize(
    "success",
    [
        {"minute": 5},
        {"minute": 5, "event_time": "2026-03-01T05:00:00Z"},
        {"minute": 20, "trigger": "BACKFILL"},
        {"minute": 20, "group": {"source_id": "dev"}},
        {"minute": 20, "status": "cancelled"},
        {"minute": 20, "status": "something new"},
    ],
    ids=["older", "started earlier", "backfill", "another group", "cancelled", "unknown status"],
)
def test_these_recover_nothing(api, etl, success):
    api.push_runs(etl, run_event("load", minute=10, group={"source_id": "prod"}))
    api.push_runs(etl, run_event("load", **{"status": "success", **success}))
    assert status(api) == "open"


def test_a_later_attempt_of_the_same_run_recovers(api, etl):
    api.push_runs(etl, run_event("load", run="r"), run_event("load", "success", run="r", attempt_number=2))
    assert status(api) == "recovered"


def test_every_subject_must_succeed(api, etl):
    api.push_runs(etl, run_event("load", tasks={"a": "failed", "b": "failed"}))
    api.push_runs(etl, run_event("load", "success", tasks={"a": "success"}))
    assert status(api) == "open"
    api.push_runs(etl, run_event("load", "success", tasks={"b": "skipped"}))
    assert status(api) == "recovered"


def test_a_task_that_left_the_job_no_longer_holds_the_alert(api, etl):
    api.push_runs(etl, run_event("load", "success", tasks={"old": "failed"}))
    api.push_job(etl, "load", tasks=[{"task_source_id": "new", "name": "new"}])
    assert status(api) == "recovered"


def test_a_failure_that_arrives_after_its_recovery_is_reported_once_as_recovered(api, etl, receiver):
    failure = run_event("load", minute=1)
    api.push_runs(etl, run_event("load", "success", minute=2))
    api.push_runs(etl, failure)
    api.push_runs(etl, failure)
    assert status(api) == "recovered"
    assert [body["data"]["alert"]["status"] for body in receiver.bodies()] == ["recovered"]


def test_late_progress_does_not_undo_the_runs_final_word(api, etl):
    api.push_runs(
        etl, run_event("load", run="r", minute=1), run_event("load", "in_progress", run="r", minute=2)
    )
    assert [run["status"] for run in api.list("runs/")] == ["failed"]
