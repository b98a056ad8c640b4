"""Routing by owner as people see it: owners without an audience, the parts of an alert, and backtests."""

import re

from tests.support.driver import run_event
from tests.support.forms import buttons_on, form_values


def unanswered(api):
    return {row["name"]: (row["jobs"], row["tables"]) for row in api.list("unanswered-owners/")}


def test_an_owner_is_listed_until_an_audience_answers_for_one_of_its_names(
    api, etl, dbt, teams, mixed, admin_client
):
    teams.edit(teams.marketing, recipients=[])
    api.push_dbt(dbt, mixed)
    api.push_job(etl, "ledger", ["team:Finance", "owner:<b>hr"])
    api.push_job(etl, "pay", owner={"primary_email": "jo@example.com", "team": "payroll"})
    api.push_job(etl, "dag", owner={"primary_email": "airflow, ana"})
    jobs = {"<b>hr": (1, 0), "ana": (1, 0)}
    assert unanswered(api) == {"marketing": (0, 6), "jo@example.com": (1, 0), **jobs}

    page = admin_client.get("/owners/").text
    assert "&lt;b&gt;hr" in page
    link = re.search(r'href="(/audiences/add/\?owner=marketing)"', page)[1]
    assert form_values(admin_client.get(link))["owners"] == ["marketing"]
    teams.edit(teams.platform, owners=["Marketing Team", "PAYROLL"])
    assert unanswered(api) == jobs


def test_monitors_that_skip_the_owners_are_named_once_an_audience_has_owners(api, etl, teams, admin_client):
    def named():
        return [monitor.name for monitor in admin_client.get("/owners/").context["not_routing"]]

    teams.monitor(etl, name="Routes")
    api.monitor(etl, name="Draft", status="draft")
    api.monitor(etl, name="Older")
    assert named() == ["Older"]
    for audience in (teams.finance, teams.marketing):
        teams.edit(audience, owners=[])
    assert named() == []


def test_the_list_respects_the_domains_of_audiences_and_of_its_reader(api, etl, teams):
    domain = api.create("domains/", name="Money", tags=["money"])
    teams.edit(teams.finance, domain=domain["id"])
    api.push_job(etl, "ledger", ["team:finance", "money"])
    api.push_job(etl, "salaries", ["team:finance", "team:hr"])
    rows = api.list("unanswered-owners/")
    assert [(row["name"], row["jobs"], row["is_outside_domain"]) for row in rows] == [
        ("finance", 1, True),
        ("hr", 1, False),
    ]
    assert unanswered(api.user("viewer", domains=[domain["id"]])) == {}


def test_each_part_of_an_alert_is_answered_by_itself(api, dbt, teams, mixed, admin_client):
    teams.edit(teams.marketing, owners=[])
    teams.monitor(dbt)
    api.push_dbt(dbt, mixed)
    path = f"alerts/{api.list('alerts/')[0]['id']}/"
    finance, rest = api.list(f"{path}owners/")
    assert (finance["audience"]["name"], finance["failing"], rest["audience"]) == ("finance", 3, None)

    page = admin_client.get(f"/{path}")
    assert "Acknowledge for all" in page.text
    wanted = {"parts": rest["parts"], "status": ["fixed"]}
    next(own for own in buttons_on(page) if wanted.items() <= own.values.items()).press(admin_client)
    assert [part["status"] for part in api.list(f"{path}owners/")] == ["open", "fixed"]
    assert api.patch(path, status="acknowledged", parts=finance["parts"])["status"] == "acknowledged"


def test_an_alert_says_which_digest_will_have_it(api, etl, teams, admin_client):
    teams.edit(teams.platform, digest={})
    api.monitor(etl, teams.platform, priority="P5")
    api.push_runs(etl, run_event("load"))
    assert (
        "platform gets it in a daily digest"
        in admin_client.get(f"/alerts/{api.list('alerts/')[0]['id']}/").text
    )


def test_a_backtest_counts_the_messages_that_each_owner_got(api, dbt, teams, mixed):
    teams.edit(teams.marketing, owners=[])
    monitor = teams.monitor(dbt)
    api.push_dbt(dbt, mixed)
    result = api.expect(200, "POST", "backtests/", {"id": monitor["id"]})
    assert result["messages_by_audience"] == {name: len(titles) for name, titles in teams.titles().items()}
    assert (result["failures"], result["alerts"], result["unrouted_failures"]) == (5, 1, 2)


def test_a_backtest_routes_a_failure_with_no_owner_of_its_own_by_its_job(api, etl, teams):
    monitor = teams.monitor(etl)
    api.push_job(etl, "load", ["team:finance"])
    api.push_runs(etl, run_event("load"), run_event("nobodys"))
    result = api.expect(200, "POST", "backtests/", {"id": monitor["id"]})
    assert result["messages_by_audience"] == {"finance": 1, "platform": 1}


def test_a_backtest_of_files_uses_the_owners_in_those_files(api, dbt, mixed, project):
    api.push_dbt(dbt, mixed)
    recipients = [{"channel": "email", "target": "money@example.com"}]
    project.declare(
        audiences=[{"name": "money", "owners": ["finance"], "recipients": recipients}],
        job=[{"name": "all", "integration": {"name": dbt["name"]}, "route_to_owners": True}],
    )
    assert "5 failures (2 that no audience answers for), 1 alert, 1 message to money" in project.run(
        "backtest", "."
    )
