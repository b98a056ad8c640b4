"""Escalations, reminders and the ends of silences, through pauses, edits and deletions."""

from datetime import UTC, datetime, timedelta

import pytest

from alerts import timers
from audiences.models import Delivery
from tests.support.driver import run_event
from tests.support.lineage import declare


@pytest.fixture
def escalating(api, etl, receiver):
    first, lead = (api.audience(f"{receiver.url}/{name}", name=name) for name in ("first", "lead"))
    links = [{"audience": first["id"]}, {"audience": lead["id"], "escalate_after_minutes": 15}]
    return api.monitor(etl, audiences=links)


def pages_to(name):
    """The titles of the messages that paged the audience."""
    sent = (
        Delivery.objects.filter(recipient__audience__name=name)
        .order_by("sequence")
        .values_list("message", flat=True)
    )
    return [message["title"] for message in sent if message.get("action", "page").startswith("page")]


def silence(api, monitor, **length):
    ends_at = (datetime.now(UTC) + timedelta(**length)).isoformat()
    return api.create("silences/", monitor=monitor["id"], reason="Work", ends_at=ends_at)


def the_alert(api):
    (alert,) = api.list("alerts/")
    return f"alerts/{alert['id']}/"


def timeline(api):
    return [line["sentence"] for line in api.list(f"{the_alert(api)}timeline/") if line["kind"] != "failure"]


def test_an_escalation_says_that_it_is_one(api, etl, escalating, receiver, later, admin_client):
    api.push_runs(etl, run_event("load"))
    assert "unless someone acknowledges it first" in admin_client.get(f"/{the_alert(api)}").text
    later(minutes=16)
    assert pages_to("lead") == ["Escalated: load failed"]
    assert receiver.bodies("/lead")[0]["data"]["is_escalation"]
    assert timeline(api)[-1] == "Nobody acknowledged it, so it escalated."
    assert "unless someone acknowledges it first" not in admin_client.get(f"/{the_alert(api)}").text


def test_who_was_notified_names_a_pending_escalation(api, etl, hook, admin_client):
    api.monitor(etl, audiences=[{"audience": hook["id"], "escalate_after_minutes": 15}])
    api.push_runs(etl, run_event("load"))
    page = admin_client.get(f"/{the_alert(api)}").text
    assert "Nobody yet." in page and "It escalates at" in page and "no audience" not in page


def test_who_was_notified_says_when_the_monitor_has_no_audience(api, etl, admin_client):
    api.monitor(etl, audiences=[])
    api.push_runs(etl, run_event("load"))
    assert "No monitor of this alert has an audience." in admin_client.get(f"/{the_alert(api)}").text


def test_immediate_recipients_get_their_full_time_after_a_silence(api, etl, escalating, receiver, later):
    silence(api, escalating, hours=1)
    api.push_runs(etl, run_event("load"))
    later(minutes=61)
    later(minutes=14)
    assert (pages_to("first"), pages_to("lead")) == (["load failed"], [])
    later(minutes=2)
    assert len(pages_to("lead")) == 1


@pytest.mark.parametrize("minutes_to_acknowledge", [5, 20], ids=["in time", "once escalated"])
def test_immediate_recipients_get_their_full_time_after_a_new_failure(
    api, etl, escalating, receiver, later, minutes_to_acknowledge
):
    api.push_runs(etl, run_event("load", tasks={"a": "failed"}))
    later(minutes=minutes_to_acknowledge)
    api.patch(the_alert(api), status="acknowledged")
    later(hours=2)
    before = len(receiver.bodies("/lead"))
    api.push_runs(etl, run_event("load", tasks={"b": "failed"}))
    assert timeline(api)[-1] == "Something more needs attention, so the acknowledgement was undone."
    later(minutes=14)
    assert (len(pages_to("first")), len(receiver.bodies("/lead"))) == (2, before)
    later(minutes=2)
    assert pages_to("lead")[-1].startswith("Escalated: ")
    assert len(receiver.bodies("/lead")) == before + 1


def test_a_stream_of_new_failures_cannot_put_an_escalation_off_for_ever(
    api, etl, escalating, receiver, later
):
    for number in range(5):
        api.push_runs(etl, run_event("load", tasks={f"task-{number}": "failed"}))
        later(minutes=10)
    assert len(pages_to("lead")) == 1


@pytest.mark.parametrize("timer", ["escalation", "reminder", "silence", "held update"])
def test_a_timer_that_falls_due_while_disabled_fires_on_enabling(
    api, etl, escalating, receiver, later, timer
):
    path, line = f"monitors/{escalating['id']}/", "lead" if timer == "escalation" else "first"
    if timer == "reminder":
        api.patch(path, grouping={"mode": "group_into_open_alert", "renotify_every_hours": 1})
    if timer == "silence":
        silence(api, escalating, minutes=5)
    api.push_runs(etl, run_event("load", tasks={"a": "failed"}))
    if timer == "held update":
        api.push_runs(etl, run_event("load", "in_progress", tasks={"b": "failed"}))
    api.patch(path, status="disabled")
    before = len(receiver.bodies(f"/{line}"))
    later(hours=2)
    assert (len(receiver.bodies(f"/{line}")), api.get(the_alert(api))["status"]) == (before, "open")
    api.patch(path, status="enabled")
    later(seconds=1)
    later(seconds=1)
    assert len(receiver.bodies(f"/{line}")) == before + 1


@pytest.mark.parametrize(("status", "told"), [("open", ["Still failing: load failed"]), ("acknowledged", [])])
def test_a_silences_end_notifies_of_what_paged_before_it_and_is_unacknowledged(
    api, etl, hook, receiver, later, status, told
):
    monitor = api.monitor(etl, api.audience(receiver.url, name="first"))
    api.push_runs(etl, run_event("load"))
    api.patch(the_alert(api), status=status)
    silence(api, monitor, hours=1)
    later(minutes=1)
    api.push_runs(etl, run_event("load"))
    for _ in range(3):
        later(minutes=40)
    assert (pages_to("first")[1:], api.get(the_alert(api))["status"]) == (told, status)


@pytest.mark.parametrize("mode", [None, "no_grouping", "root_cause"])
def test_a_held_update_goes_out_when_its_run_ends_with_only_the_task_condition(
    api, etl, hook, receiver, mode
):
    api.monitor(etl, hook, conditions=["etl_task_failure"], grouping={"mode": mode})
    run = {"run": "r", "start_time": "2026-02-01T00:00:00Z"}
    for task in "ab":
        api.push_runs(etl, run_event("load", "in_progress", tasks={task: "failed"}, **run))
    assert receiver.types() == ["alert.opened"]
    api.push_runs(etl, run_event("load", **run))
    assert receiver.types() == ["alert.opened", "alert.updated"]


def test_an_audience_added_to_a_monitor_is_notified_of_its_open_alert(api, etl, hook, receiver, later):
    monitor = api.monitor(etl)
    api.push_runs(etl, run_event("load"))
    later(seconds=1)
    api.patch(f"monitors/{monitor['id']}/", audiences=[hook["id"]])
    later(seconds=1)
    assert receiver.types() == ["alert.opened"]


def test_deleting_its_monitor_closes_an_alert_with_the_true_reason(api, etl, hook, receiver, later):
    monitor = api.monitor(etl, hook)
    api.push_runs(etl, run_event("load"))
    api.expect(204, "DELETE", f"monitors/{monitor['id']}/")
    later(seconds=1)
    assert [body["data"]["alert"]["status"] for body in receiver.bodies()] == ["open", "no_action_needed"]
    assert timeline(api)[-1] == "A monitor of this alert was deleted. Tocsin closed the alert."
    assert "without a recovery" in Delivery.objects.get(message__type="alert.closed").message["summary"]


def test_deleting_one_integration_of_a_chain_lets_the_rest_recover(api, hook, receiver, later):
    sources = [api.integration(), api.integration()]
    monitors = [api.monitor(source, hook, grouping={"mode": "root_cause"}) for source in sources]
    api.push_runs(sources[0], run_event("child", triggered_by_run_source_id="p1"))
    api.push_runs(sources[1], run_event("parent", run="p1"))
    api.expect(204, "DELETE", f"monitors/{monitors[1]['id']}/")
    api.expect(204, "DELETE", f"integrations/{sources[1]['id']}/")
    api.settle()
    later(seconds=1)
    assert api.get(the_alert(api))["status"] == "open"
    api.push_runs(sources[0], run_event("child", "success"))
    assert receiver.types() == ["alert.opened", "alert.closed"]
    assert timeline(api)[-1] == "The rest recovered, and the alert closed."


def test_immediate_recipients_get_their_full_time_after_a_backlog(api, etl, escalating, later):
    api.expect(202, "POST", "/ingest/v1/etl/runs", {"events": [run_event("load")]}, key=etl["key"])
    later(minutes=20)
    later(minutes=14)
    assert (len(pages_to("first")), pages_to("lead")) == (1, [])
    later(minutes=2)
    assert len(pages_to("lead")) == 1


def test_setting_an_alert_back_to_open_starts_the_wait_again(api, etl, escalating, later):
    api.push_runs(etl, run_event("load"))
    api.patch(the_alert(api), status="acknowledged")
    later(hours=2)
    api.patch(the_alert(api), status="open")
    later(minutes=14)
    assert pages_to("lead") == []
    later(minutes=2)
    assert len(pages_to("lead")) == 1


def test_adding_an_audience_does_not_escalate_again(api, etl, escalating, hook, later):
    api.push_runs(etl, run_event("load"))
    later(minutes=16)
    api.patch(f"monitors/{escalating['id']}/", audiences=[*escalating["audiences"], {"audience": hook["id"]}])
    for _ in range(3):
        later(minutes=16)
    assert (len(pages_to(hook["name"])), len(pages_to("lead"))) == (1, 1)


def test_a_page_that_a_storm_folded_escalates_only_after_its_summary(
    api, etl, hook, receiver, mailbox, later
):
    first = api.audience("oncall@example.com")
    api.monitor(
        etl, audiences=[{"audience": first["id"]}, {"audience": hook["id"], "escalate_after_minutes": 3}]
    )
    api.push_runs(etl, *(run_event(f"job-{number}") for number in range(11)))
    api.push_runs(etl, run_event("late"))
    for minutes, count in ((4, 11), (3, 11), (2, 12)):
        later(minutes=minutes)
        assert len(receiver.bodies()) == count


def test_what_was_acknowledged_in_a_silence_waits_for_another_failure(api, etl, escalating, later):
    silence(api, escalating, hours=1)
    api.push_runs(etl, run_event("load"))
    api.patch(the_alert(api), status="acknowledged")
    later(hours=2)
    assert (pages_to("first"), api.get(the_alert(api))["status"]) == ([], "acknowledged")
    api.push_runs(etl, run_event("load"))
    assert pages_to("first") == ["load failed"]


def test_a_deferred_effect_neither_reopens_nor_escalates_an_acknowledged_alert(api, etl, escalating, later):
    other = api.integration()
    api.patch(f"monitors/{escalating['id']}/", grouping={"mode": "root_cause"})
    api.monitor(other, audiences=escalating["audiences"], grouping={"mode": "root_cause"})
    declare(api, etl, "load", writes=["d.s.raw"])
    declare(api, other, "report", ["d.s.raw"])
    api.push_runs(etl, run_event("load"))
    api.patch(the_alert(api), status="acknowledged")
    api.push_runs(other, run_event("report"))
    later(hours=1)
    assert (len(pages_to("first")), pages_to("lead"), api.get(the_alert(api))["status"]) == (
        1,
        [],
        "acknowledged",
    )


def test_a_closing_still_names_a_job_that_has_been_deleted(api, etl, hook, later):
    monitor = api.monitor(etl, hook, priority="P2")
    api.push_runs(etl, run_event("load"))
    for path in (f"monitors/{monitor['id']}/", f"integrations/{etl['id']}/"):
        api.expect(204, "DELETE", path)
    later(seconds=1)
    closing = Delivery.objects.get(message__type="alert.closed")
    assert closing.message["title"] == "[P2] No action needed: load failed"


def test_only_deleting_a_connection_makes_an_edit_look_for_lost_jobs(api, etl, hook, monkeypatch):
    monitor, reviews = api.monitor(etl, hook), []
    timers.review_edits()
    monkeypatch.setattr(timers, "review_deletions", lambda: reviews.append(True))
    api.expect(204, "DELETE", f"monitors/{monitor['id']}/")
    timers.review_edits()
    assert not reviews
    api.expect(204, "DELETE", f"integrations/{etl['id']}/")
    timers.review_edits()
    assert reviews
