"""Slack's buttons, against a fake workspace: what a click does, who may click, and updates in place."""

import time

import pytest

from access.models import User
from alerts.models import SlackRefresh
from alerts.slack.refresh import queue_recent_alerts
from pipeline.slack_worker import SlackWorker
from tests.jobs.sources.fakes.airflow import Airflow3
from tests.support.driver import run_event
from tests.support.slack import SIGNING_SECRET, Workspace, buttons_of, click, signed, text_of

ALL_BUTTONS = ["Acknowledge", "Snooze", "Close"]


class Slack(Workspace):
    """Sends clicks by signed HTTP, and does the worker's part."""

    def __init__(self, api):
        super().__init__()
        self.api, self.admin = api, self.add_member("Admin@example.com")

    def audience(self, channel="#data", options=None, **fields):
        recipient = {"channel": "slack", "target": channel, "options": options or {}}
        return self.api.create("audiences/", name=channel, recipients=[recipient], **fields)

    def work(self):
        for _ in range(2):
            self.api.settle()
            while SlackWorker().step():
                pass

    def post(self, body, headers):
        reply = self.api.send("POST", "/hooks/slack/clicks", body, headers)
        self.work()
        return reply

    def press(self, label, choice=None, member=None, message=None):
        """Returns what the member was told privately."""
        before, payload = (
            len(self.private),
            click(message or self.messages[0], member or self.admin, label, choice),
        )
        assert self.post(*signed(payload)).status_code == 200
        return " ".join(text for _, text in self.private[before:])


@pytest.fixture
def slack(api, settings, later):
    workspace = Slack(api)
    for name, value in {**workspace.settings, "TOCSIN_SLACK_SIGNING_SECRET": SIGNING_SECRET}.items():
        setattr(settings, name, value)
    yield workspace
    workspace.stop()


@pytest.fixture
def alert(api, etl, slack):
    """The path of an alert that was posted to #data."""
    api.monitor(etl, slack.audience())
    api.push_runs(etl, run_event("load", error="disk full", tasks={"copy": "failed"}))
    slack.work()
    return f"alerts/{api.list('alerts/')[0]['id']}/"


def test_each_button_acts_as_the_user_and_updates_the_message(api, slack, alert, later):
    ana = api.user("responder", username="ana", email="ana@example.com", all_domains=True)
    member, [message] = slack.add_member("ana@example.com"), slack.messages
    assert list(buttons_of(message)) == ALL_BUTTONS and slack.updates == 0

    assert slack.press("Acknowledge", member=member) == ""
    assert "Acknowledged by ana." in text_of(message) and list(buttons_of(message)) == ["Snooze", "Close"]
    slack.press("Snooze", "For 4 hours", member)
    assert "Snoozed by ana until" in text_of(message)
    slack.press("Close", "Expected", member)
    assert "ana closed this alert as expected" in text_of(message) and "disk full" in text_of(message)
    assert [buttons_of(own) for own in slack.messages] == [{}, {}]
    assert [line["sentence"] for line in ana.list(f"{alert}timeline/") if line["actor"]] == [
        "ana acknowledged it.",
        "ana snoozed it for 4 hours.",
        "ana closed it as expected.",
    ]
    later(seconds=1)
    slack.work()
    assert not SlackRefresh.objects.exists()


def test_clicks_that_wait_together_are_carried_out_in_one_step_and_in_order(api, slack, alert):
    [message], stranger = slack.messages, slack.add_member("nobody@example.com")
    presses = [
        (stranger, "Acknowledge", None),
        (slack.admin, "Acknowledge", None),
        (slack.admin, "Close", "Expected"),
        (slack.admin, "Snooze", "For 4 hours"),
    ]
    for number, press in enumerate(presses):
        payload = click(message, *press, at=time.time() + number)
        assert api.send("POST", "/hooks/slack/clicks", *signed(payload)).status_code == 200
    SlackWorker().step()
    assert [line["sentence"] for line in api.list(f"{alert}timeline/") if line["actor"]] == [
        "admin acknowledged it.",
        "admin closed it as expected.",
    ]
    assert [member for member, _ in slack.private] == [stranger, slack.admin]
    assert slack.private[1][1] == "Nothing was changed. This alert is already closed."


def test_a_change_from_anywhere_updates_the_first_and_the_latest_page(api, etl, slack, alert, later):
    api.patch(alert, status="in_progress")
    slack.work()
    assert "Work was started by admin." in text_of(slack.messages[0])
    for task in ("export", "publish"):
        api.push_runs(etl, run_event("load", tasks={"copy": "failed", task: "failed"}))
        slack.work()
    assert [list(buttons_of(own)) for own in slack.messages] == [ALL_BUTTONS, [], ALL_BUTTONS]
    assert "Work was started" not in text_of(slack.messages[0])

    api.push_runs(
        etl, run_event("load", "success", tasks=dict.fromkeys(["copy", "export", "publish"], "success"))
    )
    slack.work()
    assert not any(map(buttons_of, slack.messages))
    assert "has recovered" in text_of(slack.messages[0]) and ":white_check_mark:" in text_of(
        slack.messages[0]
    )


def test_an_update_keeps_errors_out_if_the_recipient_wants_none(api, etl, slack):
    api.monitor(etl, slack.audience(options={"include_errors": False}))
    api.push_runs(etl, run_event("load", error="card 4111"))
    slack.press("Acknowledge")
    assert slack.updates == 1 and "4111" not in str(slack.messages)


def test_a_click_answers_only_for_the_channel_that_it_was_made_in(api, etl, slack):
    for channel in ("#finance", "#platform"):
        api.monitor(etl, slack.audience(channel))
    api.push_runs(etl, run_event("load"))
    one, other = slack.messages
    stale = dict(one)
    slack.press("Close", "Fixed", message=one)
    assert buttons_of(one) == {} and list(buttons_of(other)) == ALL_BUTTONS
    assert [own["status"] for own in api.list("alerts/")] == ["open"]
    assert "already closed" in slack.press("Acknowledge", message=stale)


def test_a_click_answers_only_for_the_owner_whose_channel_it_was_made_in(api, etl, slack):
    for team in ("finance", "growth"):
        slack.audience(f"#{team}", owners=[team])
        api.push_job(etl, team, [f"team:{team}"])
    api.monitor(etl, route_to_owners=True, grouping={"mode": "group_into_open_alert"})
    api.push_runs(etl, run_event("finance"), run_event("growth"))
    one, other = slack.messages
    assert slack.press("Acknowledge", message=one) == ""
    assert "Acknowledged by admin." in text_of(one) and list(buttons_of(other)) == ALL_BUTTONS
    slack.press("Close", "Fixed", message=other)
    assert list(buttons_of(one)) == ["Snooze", "Close"] and buttons_of(other) == {}
    assert [own["status"] for own in api.list("alerts/")] == ["acknowledged"]


def test_closing_leaves_open_what_no_message_has_listed(api, etl, slack):
    api.monitor(etl, slack.audience(), grouping={"mode": "group_into_open_alert"})
    api.push_runs(etl, run_event("load"))
    api.push_runs(etl, run_event("export"))
    slack.press("Close", "Fixed")
    assert "export failed" in slack.messages[-1]["text"] and api.list("alerts/")[0]["status"] == "open"


def test_a_member_who_is_not_a_permitted_user_changes_nothing_and_is_told_why(
    api, slack, alert, admin_client
):
    api.user("viewer", email="viewer@example.com", all_domains=True)
    api.user("editor", email="other@example.com", domains=[api.create("domains/", name="other")["id"]])
    api.user("editor", email="left@example.com", all_domains=True, is_active=False)
    for _ in range(2):
        api.user("editor", email="shared@example.com", all_domains=True)
    reasons = {
        slack.add_member("stranger@example.com"): "No active Tocsin user has your address",
        slack.add_member("left@example.com"): "No active Tocsin user has your address",
        slack.add_member("viewer@example.com"): "Your role does not let you",
        slack.add_member("other@example.com"): "may not see this alert",
        slack.add_member("shared@example.com"): "Several Tocsin users",
        slack.add_member("admin@example.com", team_id="T0000000002"): "Only members of the workspace",
        slack.add_member("admin@example.com", is_bot=True): "Only members of the workspace",
        slack.add_member("admin@example.com", is_email_confirmed=False): "Confirm your address",
        slack.add_member(""): "users:read.email",
        "U9999999999": "user_not_found",
    }
    for member, reason in reasons.items():
        # The member ID in a profile is no proof.
        User.objects.filter(username="admin").update(slack_member_id=member)
        told = slack.press("Close", "Fixed", member)
        assert told.startswith("Nothing was changed.") and reason in told
    assert api.get(alert)["status"] == "open"
    assert admin_client.get("/settings/slack/").text.count(">Refused<") == len(reasons)


def test_the_member_id_chooses_between_users_with_the_same_address(api, slack, alert):
    twin = api.user("responder", username="twin", email="admin@example.com", all_domains=True)
    User.objects.filter(pk=twin.account["id"]).update(slack_member_id=slack.admin)
    slack.press("Acknowledge")
    assert "Acknowledged by twin." in text_of(slack.messages[0])


def test_a_forged_or_replayed_click_changes_nothing(api, slack, alert, settings):
    payload = click(slack.messages[0], slack.admin, "Acknowledge")
    body, headers = signed(payload)
    for request in (
        signed(payload, "another secret"),
        signed(payload, at=time.time() - 301),
        (body.replace(b"acknowledge", b"close"), headers),
        (body, {}),
        (b"\xff", headers),
        (body, headers | {"X-Slack-Request-Timestamp": "9" * 5000}),
        (body, headers | {"X-Slack-Request-Timestamp": "soon"}),
        (body, headers | {"X-Slack-Signature": "v0=é"}),
    ):
        reply = slack.post(*request)
        assert reply.status_code == 401 and "signature" in reply.json()["detail"]
    slack.post(*signed(click(slack.messages[0], slack.admin, "Acknowledge", at=time.time() - 301)))
    assert "five minutes old" in slack.private[0][1] and api.get(alert)["status"] == "open"

    assert slack.post(body, headers).status_code == 200
    api.patch(alert, status="open")
    reply = slack.post(body, headers)
    assert reply.status_code == 409 and "already received" in reply.json()["detail"]
    assert api.get(alert)["status"] == "open"
    settings.TOCSIN_SLACK_SIGNING_SECRET = ""
    assert slack.post(*signed(payload, "")).status_code == 404


def test_a_signed_click_that_makes_no_sense_changes_nothing(api, slack, alert):
    def changed(**fields):
        payload = click(slack.messages[0], slack.admin, "Acknowledge")
        payload["actions"][0] |= fields
        return slack.post(*signed(payload)).status_code

    assert [slack.post(*signed(payload)).status_code for payload in ([], {"type": "shortcut"})] == [400, 400]
    odd = [{"block_id": 7}, {"action_id": "delete"}, {"action_ts": "1e99"}, {"value": "\0"}]
    assert [changed(**fields) for fields in odd] == [400] * 4
    changed(block_id="0" * 32)
    for action, value in (("close", "open"), ("snooze", "never"), ("snooze", "9" * 30), ("rerun", "x")):
        changed(action_id=action, value=value)
    assert len(slack.private) == 5 and "unexpected" not in str(slack.private)
    assert api.get(alert)["status"] == "open"


def test_a_click_and_an_update_wait_while_slack_is_down(api, slack, alert, later):
    slack.fault = lambda method: (503, "down")
    slack.press("Acknowledge")
    assert api.get(alert)["status"] == "open" and api.get("status/")["inbox"] == 1
    slack.fault = lambda method: method == "chat.update" and (429, "", {"Retry-After": "20"})
    later(seconds=6)
    slack.work()
    assert api.get(alert)["status"] == "acknowledged"
    slack.fault = lambda method: None
    for seconds, updates in ((10, 0), (11, 1)):
        later(seconds=seconds)
        slack.work()
        assert slack.updates == updates


def test_a_message_that_was_posted_late_is_brought_up_to_date(api, etl, slack, later):
    api.monitor(etl, slack.audience())
    slack.fault = lambda method: (503, "down")
    api.push_runs(etl, run_event("load"))
    api.patch(f"alerts/{api.list('alerts/')[0]['id']}/", status="acknowledged")
    slack.work()
    slack.fault = lambda method: None
    later(seconds=10)
    slack.work()
    assert "Acknowledged by admin." in text_of(slack.messages[0])


def test_a_deleted_message_is_given_up_on(api, slack, alert):
    slack.messages.clear()
    api.patch(alert, status="acknowledged")
    slack.work()
    assert not SlackRefresh.objects.exists()


def test_without_a_way_to_hear_clicks_there_are_no_buttons(api, etl, slack, settings, admin_client):
    settings.TOCSIN_SLACK_SIGNING_SECRET = ""
    api.monitor(etl, slack.audience())
    api.push_runs(etl, run_event("load"))
    assert buttons_of(slack.messages[0]) == {} and not SlackRefresh.objects.exists()
    pages = [admin_client.get(f"/settings/slack/?mode={mode}").text for mode in ("socket", "http")]
    assert ["/hooks/slack/clicks" in page for page in pages] == [False, True]


def test_rerun_from_the_message(api, slack, rerunnable):
    source = rerunnable(Airflow3, slack.audience())
    api.patch(source.path, allows_rerun=False)
    run, _ = source.fail()
    slack.work()
    [message] = slack.messages
    assert "Re-run" not in buttons_of(message)
    api.patch(source.path, allows_rerun=True)
    queue_recent_alerts()
    slack.work()

    api.user("responder", email="ana@example.com", all_domains=True)
    assert "permission to re-run" in slack.press("Re-run", member=slack.add_member("ana@example.com"))
    stale = dict(message)
    assert slack.press("Re-run") == ""
    assert "already asked" in slack.press("Re-run", message=stale)
    source.work()
    slack.work()
    assert "The re-run started. Airflow cleared 1 task." in text_of(message)
    assert len(source.starts) == 1 and "Re-run" not in buttons_of(message)

    run.finish("failed")
    source.work(60)
    slack.work()
    assert slack.messages[-1]["text"] == "Still failing: orders: load failed"
    assert "It failed again." in text_of(message) and "Re-run" in buttons_of(message)
