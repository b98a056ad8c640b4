"""What a table monitor pages for, how its alerts end, and what people teach it."""

from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from alerts.timers import review_edits, send_due_notifications
from monitors.kinds.table import step
from monitors.models import TableResult
from tests.support.charts import charts_in
from tests.support.table_monitors import DAY

OPENED, UPDATED, CLOSED = "alert.opened", "alert.updated", "alert.closed"
ORDERS = "shop:marts.orders"


@pytest.fixture
def watched(shop):
    shop.add("orders", "users", days=35)
    shop.watch()
    return shop


def test_a_half_load_pages_and_the_closing_says_whether_the_rows_came(watched, admin_client):
    assert watched.states("orders") == dict.fromkeys(["freshness", "volume", "schema"], "passing")
    assert watched.next_day() == []
    assert watched.next_day(orders=0.3) == [OPENED]
    [(condition, sentence)] = watched.last_failures()
    assert condition == "table_volume"
    assert sentence.startswith(f"{ORDERS} added only 1,") and "; Wednesdays usually add " in sentence
    page = admin_client.get(watched.last_message()["alert"]["url"]).text
    assert sentence in page and charts_in(page)

    assert watched.next_day(orders=1.7) == [CLOSED]
    assert watched.last_message()["summary"].endswith("the missing rows came.")
    assert watched.next_day(orders=0.3) + watched.next_day() == [OPENED, CLOSED]
    assert watched.last_message()["summary"].endswith("the missing rows did not come.")


@pytest.mark.parametrize(("gives_times", "condition"), [(True, "table_freshness"), (False, "table_volume")])
def test_a_stale_table_is_one_alert_with_a_daily_reminder(shop, gives_times, condition):
    shop.gives_times = gives_times
    shop.add("orders", days=35)
    shop.watch()
    assert shop.next_day(orders=0) == [OPENED]
    [(found, sentence)] = shop.last_failures()
    assert (found, "was due by 2026-03-03" in sentence, "every day" in sentence) == (condition, True, True)
    shop.wait(timedelta(hours=7))
    assert shop.push() == []
    shop.wait(timedelta(hours=-7))
    assert shop.next_day(orders=0) == [UPDATED]
    assert shop.next_day(orders=3) == [CLOSED]
    assert len(shop.api.list("alerts/")) == 1


def test_a_table_that_is_reported_just_after_its_load_is_stale_at_the_first_report_without_one(shop):
    shop.wait(timedelta(hours=-3, minutes=-40))
    shop.add("orders", days=35)
    shop.watch()
    assert shop.next_day(orders=0) == [OPENED]
    assert [condition for condition, _ in shop.last_failures()] == ["table_freshness"]
    assert shop.next_day(orders=0) + shop.next_day(orders=3) == [UPDATED, CLOSED]
    assert len(shop.api.list("alerts/")) == 1


def test_a_table_that_gets_a_few_rows_a_day_is_not_stale_after_one_day_without(shop):
    shop.load_hour = 5
    shop.add("orders")
    shop.watch()
    for rows in [1, 2, 1, 3] * 4:
        shop.next_day(orders=rows / 5000)
    assert shop.next_day(orders=0) == shop.receiver.types() == []
    while not shop.next_day(orders=0):
        assert shop.now.month == 3
    assert shop.last_failures()[0][0] == "table_freshness"


def test_a_table_that_is_updated_in_place_goes_stale(shop):
    shop.add("orders")
    shop.watch()
    for _ in range(8):
        assert shop.next_day(orders=1e-9) == []
    assert shop.next_day(orders=0) + shop.next_day(orders=1e-9) == [OPENED, CLOSED]
    assert shop.last_message()["summary"].endswith("was last updated at 2026-03-12 02:00 UTC.")


def test_a_stale_table_whose_next_load_is_short_stays_in_its_alert(watched):
    assert watched.next_day(orders=0) + watched.next_day(orders=0.2) == [OPENED, UPDATED]
    assert watched.next_day() == [CLOSED]


def test_a_stale_table_that_is_accepted_stays_quiet_and_one_called_fixed_does_not(watched):
    watched.next_day(orders=0)
    assert watched.close("expected") == []
    assert set(watched.states("orders").values()) == {"passing"}
    assert watched.next_day(orders=0) + watched.next_day(orders=0) == []

    assert watched.next_day(orders=0, users=0) == [OPENED]
    assert watched.close("fixed") + watched.push() == []
    assert watched.next_day(orders=0, users=0) == [OPENED]


def test_a_shrunk_table_stays_open_until_its_size_returns_or_someone_accepts_it(watched):
    watched["orders"].rows -= 150_000
    assert watched.push() == [OPENED]
    assert CLOSED not in watched.next_day() + watched.next_day()
    watched["orders"].rows += 150_000
    assert watched.push() == [CLOSED]

    watched["users"].rows -= 150_000
    assert watched.push() == [OPENED]
    watched.close("fixed")
    assert watched.push() == [OPENED]
    watched.close("expected")
    assert watched.next_day() + watched.next_day() == []
    assert watched.states("users")["volume"] == "passing"


@pytest.mark.parametrize(("status", "pages_again"), [("expected", False), ("fixed", True)])
def test_closing_teaches_it_what_is_usual(watched, status, pages_again):
    for _ in range(3):
        if OPENED in watched.next_day(orders=4):
            assert watched.close(status) + watched.push() == []
    assert (OPENED in watched.next_day(orders=4)) == pages_again


def test_it_learns_quietly_but_schema_changes_page_from_the_first_day(shop):
    shop.add("orders")
    del shop["orders"].columns["id"]
    shop.push()
    shop.wait(timedelta(seconds=1))
    shop.watch()
    volume = shop.results()["orders", "volume"]
    assert (volume["state"], volume["detail"].endswith("learning until 16 Mar")) == ("training", True)
    shop["orders"].columns["coupon"] = "text"
    assert shop.next_day(orders=0.3) == shop.receiver.types() == []
    assert shop.results()["orders", "schema"]["detail"] == "gained the column coupon (text)"

    shop["orders"].columns["total"] = "text"
    assert shop.push() == [OPENED]
    expected = (
        f"{ORDERS} changed the column total from numeric to text; its columns were expected to stay the same"
    )
    assert shop.last_failures() == [("table_schema_change", expected)]
    assert shop.next_day() == []
    del shop["orders"].columns["note"]
    assert shop.push() == [UPDATED]
    shop["orders"].columns |= {"total": "NUMERIC", "note": "text"}
    assert shop.push() == [CLOSED]


def test_a_closed_schema_change_pages_neither_again_nor_when_it_is_undone(shop):
    shop.add("orders")
    shop.watch()
    shop["orders"].columns["total"] = "text"
    shop.push()
    assert shop.close("fixed") + shop.push() == []
    shop["orders"].columns["total"] = "numeric"
    assert shop.push() == []
    shop["orders"].columns["total"] = "text"
    assert shop.push() == [OPENED]


def test_a_dropped_column_that_returns_with_another_type_pages(shop):
    shop.add("orders")
    shop.watch()
    del shop["orders"].columns["note"]
    shop.push()
    shop.close("fixed")
    shop["orders"].columns["note"] = "integer"
    assert shop.push() == [OPENED]
    assert "changed the column note from text to integer" in shop.last_failures()[0][1]


def test_closing_an_alert_does_not_accept_a_table_that_no_message_listed(shop):
    shop.add("orders", "users")
    shop.watch(monitor={"grouping": {"mode": "group_into_open_alert"}})
    del shop["orders"].columns["note"]
    assert shop.push() == [OPENED]
    del shop["users"].columns["note"]
    assert shop.push() == []
    assert shop.close("expected")[-1] == OPENED
    assert [failure["table"] for failure in shop.last_message()["failures"]] == ["shop:marts.users"]


def test_many_tables_with_a_new_problem_do_not_join_their_older_alert(shop, monkeypatch):
    monkeypatch.setattr(step, "MANY_TABLES", 2)
    shop.add("orders", "users", days=21)
    shop.watch()
    for table in shop.tables.values():
        del table.columns["note"]
    assert shop.push() + shop.next_day(orders=0.2, users=0.2) == [OPENED, OPENED]


def test_added_columns_page_only_when_asked_for(shop):
    shop.add("orders")
    shop.watch(alert_conditions=[{"metric": "schema_fields_added"}])
    shop["orders"].columns = {"id": "integer", "coupon": "text"}
    assert shop.push() == [OPENED]
    assert "gained the column coupon (text);" in shop.last_failures()[0][1]
    assert set(shop.results()) == {("orders", "schema")}


def test_tables_that_go_wrong_together_are_one_message_and_a_later_one_is_its_own(shop, monkeypatch):
    monkeypatch.setattr(step, "TABLES_AT_ONCE", 25)
    names = [f"t{number}" for number in range(60)]
    shop.add(*names, "later")
    shop.watch()
    for name in names:
        del shop[name].columns["note"]
    assert shop.push() == [OPENED]
    assert (shop.last_message()["alert"]["failure_count"], len(shop.last_failures())) == (60, 50)
    del shop["later"].columns["note"]
    assert shop.push() == [OPENED]
    for name in names[:59]:
        shop[name].columns["note"] = "text"
    assert shop.push() == []
    shop.api.patch(
        shop.path, table={"asset_selection": {"filters": [{"type": "TABLE_NAME", "tableName": "later"}]}}
    )
    assert shop.work() == [CLOSED]
    assert "no longer watches one or more of these tables" in shop.last_message()["summary"]
    assert len(shop.api.list("alerts/?status=open")) == 1


def test_two_monitors_of_a_table_page_an_address_once(watched):
    watched.watch(monitor={"name": "Marts", "priority": "P1"})
    assert watched.next_day(orders=0.3) == [OPENED]
    message = watched.last_message()
    assert (len(message["failures"]), len(message["alert"]["monitors"])) == (1, 2)
    assert watched.next_day() == [CLOSED]


def test_a_gap_in_the_pushes_is_one_notice_and_no_alert(watched):
    assert watched.work(DAY) + watched.work(DAY) + watched.work(DAY) == ["monitor.failed"]
    assert watched.states("orders")["freshness"] == "could_not_measure"
    assert OPENED not in watched.next_day(orders=4, users=4)
    assert (watched.api.list("alerts/"), watched.receiver.types()[-1]) == ([], "monitor.recovered")


def test_a_paused_monitor_pages_when_it_is_enabled_and_deleting_it_closes_its_alerts(watched):
    watched.api.patch(watched.path, status="disabled")
    del watched["orders"].columns["note"]
    assert watched.push() == []
    assert watched.run()["state"] == "breached"
    assert watched.api.list("alerts/") == []
    watched.api.patch(watched.path, status="enabled")
    assert watched.work(timedelta(hours=1)) == [OPENED]
    watched.api.expect(204, "DELETE", watched.path)
    assert not TableResult.objects.exists()
    review_edits()
    send_due_notifications()
    assert watched.work() == [CLOSED]


def test_its_volume_alerts_are_those_of_the_preview(shop):
    shop.gives_times, points = False, []
    shop.add("orders")
    shop.watch()
    points.append([shop.now.isoformat(), shop["orders"].rows])
    for share in [1] * 22 + [0.3, 1, 0, 0, 3, 1, 5, 1]:
        shop.next_day(orders=share)
        points.append([(shop.now - timedelta(seconds=30)).isoformat(), shop["orders"].rows])
    preview = shop.api.expect(200, "POST", "series-preview/", {"points": points})["alerts"]
    live = sorted((alert["opened_at"][:10], alert["closed_at"][:10]) for alert in shop.api.list("alerts/"))
    assert live == [(alert["opened_at"][:10], alert["closed_at"][:10]) for alert in preview]
    assert len(live) == 3


def test_a_run_reads_and_writes_no_result_of_an_unchanged_table(watched):
    with CaptureQueriesContext(connection) as captured:
        watched.work(timedelta(hours=1))
    statements = [query["sql"] for query in captured]
    assert any('INTO "monitors_volumerule"' in sql for sql in statements)
    assert not [
        sql for sql in statements if "lineage_measurement" in sql or 'INTO "monitors_volumeresult"' in sql
    ]
