from datetime import timedelta

import duckdb
import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from pipeline.scheduled_monitors import run_due_rules
from tests.support.table_monitors import Shop
from tests.support.volume import add_rule, add_warehouse, growth, run_now

MANUAL = {"type": "manual"}
WRITTEN_WITHOUT_NEW_ROWS = 0.00001


@pytest.fixture
def shop(api, time_machine, receiver, hook):
    return Shop(api, time_machine, receiver, hook)


def add_stopped_changing_rule(shop):
    keys = {"table": "shop:marts.orders", "schedule": MANUAL}
    shop.monitor = add_rule(shop.api, shop.warehouse, growth("EQ", 0, 1440), shop.hook, **keys)


def test_a_pushed_update_time_shows_that_a_table_has_not_stopped_changing(shop):
    shop.add("orders")
    add_stopped_changing_rule(shop)
    # A rare new row does not make it a table that is appended to.
    for share in [WRITTEN_WITHOUT_NEW_ROWS] * 3 + [0.001, WRITTEN_WITHOUT_NEW_ROWS]:
        shop.next_day(orders=share)
    [result] = shop.run()["results"]
    assert (result["state"], result["detail"]) == (
        "passing",
        "had no change in rows in 24 hours, but was updated",
    )
    shop.next_day(orders=0)
    assert shop.run()["state"] == "breached"


def test_rules_that_run_together_share_their_queries_and_each_get_their_own_writes(shop):
    def run_together(names):
        shop.next_day(a=WRITTEN_WITHOUT_NEW_ROWS, b=0, c=WRITTEN_WITHOUT_NEW_ROWS, d=0)
        for name in names:
            shop.api.expect(202, "POST", f"monitors/{rules[name]['id']}/run/")
        with CaptureQueriesContext(connection) as queries:
            run_due_rules(shop.warehouse["id"])
        count = sum('FROM "lineage_measurement"' in query["sql"] for query in queries)
        return [shop.api.get(f"monitors/{rules[name]['id']}/")["state"] for name in names], count

    rules = {}
    for name in "abcd":
        shop.add(name)
        keys = {"table": f"shop:marts.{name}", "schedule": MANUAL}
        rules[name] = add_rule(shop.api, shop.warehouse, growth("EQ", 0, 1440), **keys)
    shop.next_day(**dict.fromkeys(rules, WRITTEN_WITHOUT_NEW_ROWS))
    states, queries = run_together("ab")
    assert states == ["passing", "breached"] and queries
    assert run_together("abcd") == (states * 2, queries)


def test_a_loader_that_runs_and_adds_nothing_breaches_until_rows_come(shop):
    shop.add("orders", days=2)
    add_stopped_changing_rule(shop)
    for _ in range(5):
        shop.next_day(orders=WRITTEN_WITHOUT_NEW_ROWS)
        assert shop.run()["state"] == "breached"
    shop.next_day()
    assert shop.run()["state"] == "passing"


def test_a_table_that_is_updated_in_place_has_not_stopped_changing(api, time_machine, tmp_path):
    def execute(sql):
        with duckdb.connect(tmp_path / "shop.duckdb") as connection:
            connection.execute(sql)

    def state_in_an_hour():
        time_machine.shift(timedelta(hours=1))
        return run_now(api, rule)["state"]

    time_machine.move_to("2026-03-02T06:00Z", tick=True)
    execute("CREATE TABLE stock AS SELECT range AS id, 5 AS amount FROM range(9)")
    warehouse = add_warehouse(api, "duckdb", url=f"duckdb://{tmp_path / 'shop.duckdb'}")
    rule = add_rule(api, warehouse, growth("EQ", 0, 60), table="shop:main.stock", schedule=MANUAL)
    run_now(api, rule)
    execute("UPDATE stock SET amount = 4")
    assert [state_in_an_hour(), state_in_an_hour()] == ["passing", "breached"]
