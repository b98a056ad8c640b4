from datetime import timedelta

import pytest

from tests.monitors.volume.test_pages import as_shown
from tests.support.charts import charts_in
from tests.support.table_monitors import DAY, Shop
from tests.support.volume import add_rule, push_size, run_now

ORDERS = "shop:marts.orders"
AUTO = {"type": "dynamic_threshold"}


@pytest.fixture
def shop(api, time_machine, receiver, hook):
    return Shop(api, time_machine, receiver, hook)


def watch(shop, condition, days=30, **keys):
    shop.add("orders", days=days)
    keys = {"table": ORDERS, "schedule": {"type": "manual"}, **keys}
    shop.monitor = add_rule(shop.api, shop.warehouse, condition, shop.hook, **keys)


def load(shop, share):
    """Returns the types of the new messages."""
    before = len(shop.receiver.requests)
    shop.next_day(orders=share)
    shop.monitor = shop.run()
    return shop.receiver.types()[before:]


def test_auto_finds_odd_and_missing_loads_with_no_typed_number(shop, admin_client):
    watch(shop, {"type": "absolute_volume", "operator": "AUTO"})
    assert (load(shop, 1), load(shop, 0.3)) == ([], ["alert.opened"])
    [(condition, error)] = shop.last_failures()
    assert (
        condition == "volume_breach"
        and f"{ORDERS} added only 1,507 rows" in error
        and "; Wednesdays usually add " in error
    )
    [alert] = shop.api.list("alerts/")
    for path in (f"/monitors/{shop.monitor['id']}/", f"/alerts/{alert['id']}/"):
        page = admin_client.get(path).text
        assert "Expects about as many rows as usual" in page
        assert len(charts_in(page)["Rows added by each load"]["anomalies"]) == 1
    assert [load(shop, share) for share in (1.7, 0, 1)] == [
        ["alert.closed"],
        ["alert.opened"],
        ["alert.closed"],
    ]


@pytest.mark.parametrize(
    ("condition", "keys", "alerts_on"),
    [
        ({**AUTO, "operator": "AUTO_HIGH"}, {}, [4]),
        ({**AUTO, "operator": "AUTO_LOW"}, {}, [0.5, 0]),
        ({**AUTO, "threshold_sensitivity": "low"}, {}, [4, 0]),
        (AUTO, {"volume_metric": "total_row_count_last_changed_on"}, [0]),
    ],
)
def test_the_condition_chooses_what_alerts_and_survives_the_form(
    shop, admin_client, condition, keys, alerts_on
):
    watch(shop, condition, **keys)
    path = f"/monitors/{shop.monitor['id']}/edit/"
    assert (
        admin_client.post(
            path, as_shown(admin_client.get(path).context["form"]) | {"name": "New"}
        ).status_code
        == 302
    )
    assert [share for share in (4, 1, 0.5, 1, 0) if "alert.opened" in load(shop, share)] == alerts_on


def test_it_says_until_when_it_learns(shop):
    watch(shop, AUTO, days=2)
    [result] = shop.run()["results"]
    assert result["state"] == "training" and result["detail"].endswith("; learning until 14 Mar")


def test_a_load_that_was_closed_as_expected_teaches_it(shop):
    watch(shop, AUTO)
    load(shop, 0.4)
    shop.close("expected")
    assert shop.run()["state"] == "passing"
    assert [load(shop, share) for share in (1, 0.4, 0.1)] == [[], [], ["alert.opened"]]


def test_a_rule_can_change_between_fixed_and_learned_limits(shop, api):
    watch(
        shop,
        {"type": "growth_volume", "operator": "LT", "threshold_value": 0, "threshold_lookback_minutes": 1440},
    )
    assert load(shop, -20) == ["alert.opened"]
    fixed = {"type": "absolute_volume", "operator": "LT", "threshold_value": 5}
    for condition, state in ((AUTO, "breached"), (fixed, "passing")):
        api.patch(f"monitors/{shop.monitor['id']}/", volume={"alert_conditions": [condition]})
        assert shop.run()["state"] == state
    assert [alert["status"] for alert in api.list("alerts/")] == ["no_action_needed"]


def test_bytes_are_learned_too(shop, api, admin_client):
    rule = add_rule(api, shop.warehouse, AUTO, table=ORDERS, volume_metric="total_byte_count")
    for day in range(11):
        shop.wait(DAY)
        push_size(api, shop.warehouse, table=ORDERS, bytes=10**6 * (day + 4 * (day == 10)))
    shop.wait(timedelta(seconds=1))
    assert run_now(api, rule)["results"][0]["detail"].startswith(
        "added 5,000,000 bytes, far more than usual; "
    )
    assert "Bytes added by each load" in charts_in(admin_client.get(f"/monitors/{rule['id']}/").text)


def test_the_previews_show_what_it_would_have_found(shop, api, admin_client):
    shop.add("orders", days=30)
    shop.next_day(orders=0.3)
    typed = {"warehouse": shop.warehouse["id"], "tables": ORDERS, "kind": "learned"}
    page = admin_client.post("/monitors/volume/preview/", typed).text
    assert "It would have opened <strong>1 alert</strong>" in page and "Tuesdays usually add" in page
    runs = api.expect(200, "POST", "volume-preview/", {"table": ORDERS, "alert_conditions": [AUTO]})["runs"]
    assert [runs[0]["state"], runs[-2]["state"], runs[-1]["state"]] == ["training", "passing", "breached"]
