"""One alert holds a finance job and a job that finance may not see."""

import json
from types import SimpleNamespace

import pytest

from alerts import filters
from tests.support.driver import run_event
from tests.support.pages import browsing


@pytest.fixture
def world(api, etl, receiver):
    finance = api.create("domains/", name="finance", tags=["finance"])
    api.push_job(etl, "ledger", ["finance"])
    receiver.reply = lambda request: (410, "no hidden-hook here")
    audience = api.audience(f"{receiver.url}/hidden-hook", name="hidden-audience")
    monitor = api.monitor(etl, audience, name="hidden-monitor", grouping={"mode": "group_into_open_alert"})
    for job in ("hidden-job", "ledger", "hidden-job"):
        api.push_runs(etl, run_event(job, error=f"{job} broke"))
    [alert] = api.list("alerts/")
    reader = api.user("responder", domains=[finance["id"]])
    return SimpleNamespace(alert=alert, monitor=monitor, reader=reader, finance=finance)


def test_counts_and_titles_are_the_readers_own(world):
    [seen] = world.reader.list("alerts/")
    assert (world.alert["failure_count"], seen["failure_count"]) == (3, 1)
    assert (seen["title"], seen["job_names"], seen["monitors"]) == ("ledger failed", ["ledger"], [])
    assert seen["last_failure_at"] < world.alert["last_failure_at"]


def test_a_delivery_to_a_hidden_audience_shows_only_its_state(world):
    [fate] = world.reader.list(f"alerts/{world.alert['id']}/deliveries/")
    assert (fate["channel"], fate["state"]) == ("webhook", "undeliverable")
    assert [fate[name] for name in ("audience", "target", "error", "title")] == [None] * 4


def test_nothing_hidden_is_named(world):
    own = f"alerts/{world.alert['id']}/"
    for path in (own, f"{own}timeline/", f"{own}deliveries/", "failures/"):
        assert "hidden-" not in json.dumps(world.reader.get(path)), path


def test_a_filter_on_something_hidden_finds_nothing(world):
    hidden_job = next(job["id"] for job in world.alert["jobs"] if job["name"] == "hidden-job")
    for query in (f"job={hidden_job}", f"monitor={world.monitor['id']}", "search=hidden"):
        assert world.reader.list(f"alerts/?{query}") == []


@pytest.mark.parametrize("many", [1000, 0])
def test_filters_find_the_same_with_few_or_many_matches(api, etl, world, monkeypatch, many):
    monkeypatch.setattr(filters, "MANY_MATCHES", many)
    other = api.integration()
    api.monitor(other, name="Elsewhere")
    api.push_job(other, "hidden-ledger")
    api.push_runs(other, run_event("hidden-ledger"), run_event("payments"))
    assert len(api.list("alerts/?search=LEDGER")) == 2
    assert [alert["id"] for alert in world.reader.list("alerts/?search=LEDGER")] == [world.alert["id"]]
    assert len(api.list("alerts/?search=e")) == len(api.list("alerts/")) == 3
    assert len(api.list(f"alerts/?integration={other['id']}")) == 2
    assert world.reader.list(f"alerts/?integration={other['id']}") == []
    assert [own["id"] for own in world.reader.list(f"alerts/?integration={etl['id']}")] == [world.alert["id"]]


def test_one_team_closing_leaves_the_other_paged(api, etl):
    teams = []
    for name in ("finance", "platform"):
        domain = api.create("domains/", name=name, integrations=[etl["id"]])
        api.monitor(etl, domain=domain["id"])
        teams.append(api.user("responder", domains=[domain["id"]]))
    api.push_runs(etl, run_event("orders"))
    path = f"alerts/{api.list('alerts/')[0]['id']}/"
    closed = teams[0].patch(path, status="fixed")
    assert (closed["status"], [monitor["status"] for monitor in closed["monitors"]]) == ("open", ["fixed"])
    assert teams[1].patch(path, status="fixed")["status"] == "fixed"


def test_the_page_shows_the_readers_part_and_says_why_they_cannot_close_it(api, world):
    client, page = browsing(world.reader), f"/alerts/{world.alert['id']}/"
    reply = client.post(f"{page}respond/", {"status": "fixed"}, follow=True)
    assert (
        "ledger broke" in reply.text
        and "1 failure in all" in reply.text
        and "hidden-" not in reply.text.replace("visually-hidden", "")
    )
    assert [message.level_tag for message in reply.context["messages"]] == ["error"]
    assert api.get(page[1:])["status"] == "open"
