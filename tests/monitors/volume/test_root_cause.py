"""Volume rules that group by root cause. The job `load` writes orders and refunds; totals reads orders."""

from datetime import timedelta

import pytest
from django.utils import timezone

from alerts import ingest
from alerts.timers import review_deletions, review_edits, send_due_notifications
from tests.support.driver import run_event
from tests.support.lineage import declare
from tests.support.volume import ORDERS, add_rule, add_warehouse, growth, push_size, run_now, size, work

REFUNDS, TOTALS = "shop:public.refunds", "shop:public.totals"
BY_CAUSE = {"grouping": {"mode": "root_cause"}}
MANUAL = {"type": "manual"}


@pytest.fixture
def lake(api, etl, hook, time_machine):
    time_machine.move_to(timezone.now())
    warehouse = add_warehouse(api)
    for table in (ORDERS, REFUNDS, TOTALS):
        push_size(api, warehouse, 1, table=table)
    declare(api, etl, "load", writes=[ORDERS, REFUNDS])
    declare(api, etl, "sum", reads=[ORDERS], writes=[TOTALS])
    api.monitor(etl, hook, **BY_CAUSE)
    return warehouse


def short_rule(api, lake, audience, *tables, monitor=BY_CAUSE):
    return add_rule(api, lake, size("LT", 5), audience, tables=tables, schedule=MANUAL, monitor=monitor)


def statuses(api):
    return sorted(alert["status"] for alert in api.list("alerts/"))


def last_tables(receiver):
    return [failure["table"].lower() for failure in receiver.bodies()[-1]["data"]["failures"]]


def test_one_failed_job_explains_the_tables_below_it(api, etl, lake, hook, receiver, admin_client):
    api.push_runs(etl, run_event("load"))
    rule = short_rule(api, lake, hook, ORDERS, REFUNDS, TOTALS)
    run_now(api, rule), run_now(api, rule)
    [alert] = api.list("alerts/")
    assert (alert["failure_count"], receiver.types()) == (4, ["alert.opened"])
    page = admin_client.get(f"/alerts/{alert['id']}/").text
    assert "has 1 row; expected at least 5" in page and "Jobs and tables" in page
    assert "No other tables, 1 job" in admin_client.get(f"/alerts/{alert['id']}/impact/").text
    assert "and 3 more<" in admin_client.get("/alerts/").text

    for table in (ORDERS, REFUNDS, TOTALS):
        push_size(api, lake, 9, table=table)
    api.push_runs(etl, run_event("load", "success"))
    assert api.get("status/")["inbox"] == 1
    work(api)
    assert (statuses(api), receiver.types()) == (["recovered"], ["alert.opened", "alert.closed"])
    assert api.get("status/")["inbox"] == 0


def test_an_audience_that_was_not_paged_for_the_cause_is_paged(api, etl, lake, receiver):
    api.push_runs(etl, run_event("load"))
    run_now(api, short_rule(api, lake, api.audience(f"{receiver.url}/tables"), ORDERS))
    assert (statuses(api), receiver.types("/tables")) == (["open"], ["alert.opened"])


@pytest.mark.parametrize("rows", [1, 2])
def test_a_table_that_is_still_short_pages_when_its_cause_recovers(api, etl, lake, hook, receiver, rows):
    api.push_runs(etl, run_event("load"))
    run_now(api, short_rule(api, lake, hook, ORDERS, REFUNDS))
    push_size(api, lake, 9), push_size(api, lake, rows, table=REFUNDS)
    api.push_runs(etl, run_event("load", "success"))
    work(api)
    assert (receiver.types(), last_tables(receiver)) == (["alert.opened", "alert.updated"], [REFUNDS])
    assert "That failure is no longer open" in receiver.bodies()[-1]["data"]["summary"]
    assert (statuses(api), work(api)) == (["open"], 0)


@pytest.mark.parametrize("is_measured", [True, False])
def test_a_table_that_cannot_be_judged_again_pages(api, etl, lake, hook, receiver, time_machine, is_measured):
    rule = add_rule(api, lake, growth("LT", 5, 60), hook, schedule=MANUAL, monitor=BY_CAUSE)
    time_machine.shift(timedelta(hours=1))
    push_size(api, lake, 1)
    api.push_runs(etl, run_event("load"))
    run_now(api, rule)
    time_machine.shift(timedelta(minutes=30))
    api.push_runs(etl, run_event("load", "success"))
    assert receiver.types() == ["alert.opened"]
    if is_measured:
        work(api)
    else:
        time_machine.shift(timedelta(minutes=10, seconds=1))
        send_due_notifications()
        api.settle()
    assert (receiver.types(), last_tables(receiver)) == (["alert.opened", "alert.updated"], [ORDERS])


def test_only_the_tables_that_were_explained_are_judged_again(api, etl, lake, hook):
    push_size(api, lake, 9, table=REFUNDS)
    api.push_runs(etl, run_event("load"))
    run_now(api, short_rule(api, lake, hook, ORDERS, REFUNDS))
    push_size(api, lake, 9), push_size(api, lake, 0, table=REFUNDS)  # emptied before its next load
    api.push_runs(etl, run_event("load", "success"))
    work(api)
    assert statuses(api) == ["recovered"]


def test_a_breach_finds_the_alert_of_a_table_above_it_among_many(api, lake, hook, receiver, monkeypatch):
    monkeypatch.setattr(ingest, "FEW_ALERTS", 0)
    for table in (ORDERS, TOTALS):
        run_now(api, short_rule(api, lake, hook, table))
    assert receiver.types() == ["alert.opened"]


def test_a_table_explains_the_table_below_it_in_one_run(api, lake, hook):
    run_now(api, short_rule(api, lake, hook, TOTALS, ORDERS, REFUNDS))
    assert sorted(alert["failure_count"] for alert in api.list("alerts/")) == [1, 2]


def test_two_rules_in_one_alert_recover_separately(api, lake, hook):
    lenient = short_rule(api, lake, hook, ORDERS)
    strict = add_rule(api, lake, size("LT", 50), hook, schedule=MANUAL, monitor=BY_CAUSE)
    run_now(api, lenient), run_now(api, strict)
    push_size(api, lake, 9)
    run_now(api, lenient)
    assert statuses(api) == ["open"]
    push_size(api, lake, 50)
    run_now(api, strict)
    assert statuses(api) == ["recovered"]


def test_a_table_that_is_still_short_does_not_hide_the_one_below_it(api, etl, lake, hook, receiver):
    finance = api.audience(f"{receiver.url}/finance")
    api.monitor(etl, finance, **BY_CAUSE)
    api.push_runs(etl, run_event("load"))
    for audience, table in ((hook, ORDERS), (finance, TOTALS)):
        run_now(api, short_rule(api, lake, audience, table))
    api.push_runs(etl, run_event("load", "success"))
    work(api)
    assert receiver.types("/") == receiver.types("/finance") == ["alert.opened", "alert.updated"]


def test_a_table_that_outlasts_the_table_above_it_is_not_called_new(api, lake, hook, receiver):
    rule = run_now(api, short_rule(api, lake, hook, ORDERS, TOTALS))
    push_size(api, lake, 9)
    run_now(api, rule)
    assert last_tables(receiver) == [TOTALS]
    assert "is no longer open, but this one is" in receiver.bodies()[-1]["data"]["summary"]


def test_a_rule_that_has_stopped_grouping_by_cause_pages_once(api, etl, lake, hook, receiver):
    api.push_runs(etl, run_event("load"))
    rule = run_now(api, short_rule(api, lake, hook, ORDERS))
    api.patch(f"monitors/{rule['id']}/", grouping={})
    api.push_runs(etl, run_event("load", "success"))
    work(api)
    assert (statuses(api), receiver.types()) == (["open"], ["alert.opened", "alert.updated"])


@pytest.mark.parametrize("is_silenced", [False, True])
def test_closing_the_jobs_alert_does_not_accept_a_drop_that_no_message_named(
    api, etl, lake, hook, time_machine, is_silenced
):
    audience = api.audience("finance@example.com") if is_silenced else hook
    rule = add_rule(api, lake, growth("LT", 0, 60), audience, schedule=MANUAL, monitor=BY_CAUSE)
    time_machine.shift(timedelta(hours=1))
    if is_silenced:
        api.create("silences/", monitor=rule["id"], reason="Noisy", ends_at="2100-01-01T00:00:00Z")
    push_size(api, lake, 0)
    api.push_runs(etl, run_event("load"))
    run_now(api, rule)
    api.patch(f"alerts/{api.list('alerts/')[0]['id']}/", status="expected")
    run_now(api, rule)
    assert statuses(api) == ["expected", "open"]
    api.patch(f"alerts/{api.list('alerts/?status=open')[0]['id']}/", status="expected")
    assert run_now(api, rule)["state"] == "passing"


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_closing_speaks_only_of_what_its_audience_was_sent(api, etl, lake, receiver, is_shared):
    api.push_runs(etl, run_event("load"))
    if is_shared:
        run_now(api, short_rule(api, lake, api.audience(f"{receiver.url}/tables"), ORDERS))
    api.push_runs(etl, run_event("load", "success"))
    closing = receiver.bodies()[-1]
    assert (closing["type"], statuses(api)) == ("alert.closed", ["open" if is_shared else "recovered"])
    assert closing["data"]["summary"].startswith("Everything that you were notified about has recovered, as")


@pytest.mark.parametrize("with_integration", [False, True])
def test_a_deleted_cause_is_not_said_to_be_over(api, etl, lake, hook, receiver, with_integration):
    [monitor] = api.list("monitors/")
    api.push_runs(etl, run_event("load"))
    run_now(api, short_rule(api, lake, hook, ORDERS))
    api.expect(204, "DELETE", f"monitors/{monitor['id']}/")
    if with_integration:
        api.expect(204, "DELETE", f"integrations/{etl['id']}/")
    review_edits(), review_deletions(), send_due_notifications()
    work(api)
    assert last_tables(receiver) == [ORDERS]
    assert receiver.bodies()[-1]["data"]["summary"].endswith("no longer open in this alert, but this one is.")
