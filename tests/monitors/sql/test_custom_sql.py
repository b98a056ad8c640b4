from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest
import yaml

from monitors.kinds.custom_sql.spec import SqlCondition
from monitors.models import ResultValue
from tests.support.charts import charts_in
from tests.support.forms import open_form
from tests.support.pages import browsing
from tests.support.sql_monitors import EXCESS, add_check, body, only_result
from tests.support.volume import run_now, work

TOTAL = "SELECT sum(paid) FROM sales.refunds"
NUMBER = {"query_result_type": "SINGLE_NUMERIC"}
# The first is written as most public files are.
FILE = """
custom_sql:
  - description: Refunds by region
    resource: Shop
    sql: |
      select id from sales.refunds
      where region = '{{region}}' and amount > {{ floor }};
    variables: {region: [eu, us], floor: [0]}
    comparisons: [{type: threshold, operator: GT, threshold_value: 0}]
    labels: [data]
    severity: SEV-2
    schedule: {type: fixed, interval_minutes: 720, start_time: "2021-07-27T19:00:00"}
  - sql: SELECT COUNT(*) FROM sales.refunds
  - name: excess_refunds
    sql: SELECT id FROM sales.refunds WHERE amount > paid
    query_result_type: ROW_COUNT
    schedule: {interval_minutes: 60}
    alert_conditions: [{operator: GT, threshold_value: 0}]
validation:
  - name: refund_has_order
    data_source: {table: "shop:sales.refunds"}
    schedule: {interval_minutes: 360}
    alert_condition:
      type: GROUP
      conditions:
        - {type: UNARY, predicate: {name: "null"}, value: [{type: FIELD, field: order_id}]}
  - data_source: {sql: SELECT * FROM sales.refunds}
    alert_condition: {conditions: [{type: UNARY, predicate: {name: null}, value: [{field: amount}]}]}
"""


def test_a_breach_alerts_in_one_sentence_and_recovers(api, site, shop, hook, receiver):
    check = add_check(api, shop, EXCESS, monitor={"name": "Excess", "audiences": [hook["id"]]})
    assert only_result(api, check)["state"] == "breached"
    [failure] = api.list("failures/")
    assert (failure["condition"], failure["table"]) == ("sql_breach", "shop:sales.refunds")
    assert failure["error"] == "shop:sales.refunds gave 1 row in the check “Excess”; expected none"

    site.execute("ALTER TABLE sales.refunds RENAME paid TO total")
    result = only_result(api, check)
    assert result["state"] == "could_not_measure" and '"paid" not found' in result["detail"]
    assert api.list("alerts/")[0]["status"] == "open"

    site.execute("ALTER TABLE sales.refunds RENAME total TO paid", "DELETE FROM sales.refunds WHERE id = 2")
    assert only_result(api, check)["state"] == "passing"
    assert api.list("alerts/")[0]["status"] == "recovered"
    assert {check["outcome"] for check in api.list("checks/")} == {"failed", "errored", "passed"}
    charts = charts_in(browsing(api.user("admin", all_domains=True)).get(f"/monitors/{check['id']}/").text)
    assert charts["Rows returned"]["values"] == [1, 0]


def test_anything_but_one_number_could_not_be_measured(api, shop):
    found = {
        "SELECT max(amount) FROM sales.refunds WHERE false": "null",
        "SELECT id FROM sales.refunds WHERE false": "no row",
        "SELECT id FROM sales.refunds": "several rows",
        "SELECT 1 AS a, 2 AS a": "2 columns",
        "SELECT max(email) FROM sales.refunds": "text",
        "SELECT true": "a value of type bool",
        "SELECT 'nan'::double": "NaN or infinity",
    }
    check = add_check(api, shop, "{{query}}", {"type": "noop"}, variables={"query": [*found]}, **NUMBER)
    results = {result["label"]: result for result in run_now(api, check)["results"]}
    for sql, words in found.items():
        result = results[f"query = {sql}"]
        assert result["state"] == "could_not_measure"
        assert result["detail"].startswith(f"The query returned {words}, but the check needs one number.")


def test_a_query_that_reads_no_table_alerts_under_the_monitors_name(api, shop):
    limits = {"operator": "OUTSIDE_RANGE", "lower_threshold": 0, "upper_threshold": 0.1}
    run_now(api, add_check(api, shop, "SELECT 0.1000001", limits, monitor={"name": "Rate"}, **NUMBER))
    [failure] = api.list("failures/")
    assert (failure["table"], failure["error"]) == (None, "Rate gave 0.1000001; expected from 0 to 0.1")


def test_each_combination_of_variables_breaches_and_ends_by_itself(api, shop):
    variables = {"table": ["sales.refunds", "hr.salaries"], "floor": [2, 1_000_000]}
    check = add_check(api, shop, "SELECT 1 FROM {{table}} WHERE amount > {{ floor }}", variables=variables)
    results = {own["label"]: (own["table_name"], own["value"]) for own in run_now(api, check)["results"]}
    assert results == {
        "floor = 2, table = sales.refunds": ("shop:sales.refunds", 2),
        "floor = 2, table = hr.salaries": ("shop:hr.salaries", 1),
        "floor = 1000000, table = sales.refunds": ("shop:sales.refunds", 0),
        "floor = 1000000, table = hr.salaries": ("shop:hr.salaries", 0),
    }
    api.patch(f"monitors/{check['id']}/", custom_sql={"variables": variables | {"floor": [1_000_000]}})
    assert len(run_now(api, check)["results"]) == 2
    assert not [alert for alert in api.list("alerts/") if alert["status"] in ("open", "recovered")]


def test_each_operator_describes_the_breach():
    one, two = {"threshold_value": 2}, {"lower_threshold": 2, "upper_threshold": 3}
    for operator, limits, expected in [
        ("EQ", one, [2]),
        ("NEQ", one, [1, 3, 4]),
        ("GT", one, [3, 4]),
        ("GTE", one, [2, 3, 4]),
        ("LT", one, [1]),
        ("LTE", one, [1, 2]),
        ("INSIDE_RANGE", two, [2, 3]),
        ("OUTSIDE_RANGE", two, [1, 4]),
        ("NOOP", {}, []),
    ]:
        condition = SqlCondition(operator=operator, **limits)
        assert [value for value in (1, 2, 3, 4) if condition.is_breach(value)] == expected


def test_mistakes_are_named(api, shop):
    for keys, words in [
        ({"sql": "SELECT {{a}}"}, "{{a}}, which is not in variables"),
        ({"sql": "SELECT {{a}}", "variables": {"a": ["1", "1; DROP TABLE t"]}}, "one statement"),
        (
            {"sql": "SELECT {{a}}{{b}}", "variables": {"a": [*range(15)], "b": [*range(15)]}},
            "225 combinations",
        ),
        ({"sql": "SELECT " + "{{a}}" * 9000, "variables": {"a": "1" * 1000}}, "500,000 characters"),
        (NUMBER, "needs a condition"),
        ({"alert_conditions": [{"operator": "GT"}]}, "The operator GT needs this"),
        ({"alert_conditions": [{"type": "change", "operator": "GT", "threshold_value": 1}]}, "change needs"),
        ({"sampling_sql": "DELETE FROM sales.refunds"}, "only read"),
    ]:
        reply = api.expect(400, "POST", "monitors/", body("custom_sql", shop, **{"sql": EXCESS, **keys}))
        assert words in str(reply)


def test_a_change_is_judged_against_earlier_runs(api, site, shop, time_machine):
    baseline = {
        "baseline_agg_function": "AVG",
        "baseline_interval_minutes": 120,
        "is_threshold_relative": True,
    }
    condition = {"type": "change", "operator": "LT", "threshold_value": -10, **baseline}
    check, found = add_check(api, shop, TOTAL, condition, **NUMBER), []
    for hour, paid in [(0, 25), (1, 25), (2, 22.5), (3, 20), (50, 10)]:
        time_machine.move_to(datetime(2030, 1, 1, tzinfo=UTC) + timedelta(hours=hour, seconds=hour))
        site.execute(f"UPDATE sales.refunds SET paid = {paid}")
        found.append(only_result(api, check))
    assert [own["state"] for own in found] == ["training", "passing", "passing", "breached", "breached"]
    assert found[3]["detail"].endswith(
        "a change of -15.7895% from 95, the average of the last 2 hours; expected at least -10%"
    )
    assert "-50% from 80, the last value" in found[4]["detail"]


def test_learned_limits_wait_for_history_and_an_edit_can_reset_it(api, site, shop, time_machine):
    check = add_check(api, shop, TOTAL, {"type": "dynamic_threshold"}, **NUMBER)
    assert only_result(api, check)["state"] == "training"
    first = ResultValue.objects.get()
    for days in range(1, 15):
        ResultValue.objects.create(id=uuid4(), result=first.result, at=first.at - timedelta(days), value=80)
    time_machine.move_to(first.at + timedelta(days=1))
    assert only_result(api, check)["state"] == "passing"
    time_machine.move_to(first.at + timedelta(days=2))
    site.execute("UPDATE sales.refunds SET paid = 2000")
    assert only_result(api, check)["state"] == "breached"

    path, other = f"monitors/{check['id']}/", f"{TOTAL} WHERE id > 0"
    assert "fail_on_reset" in str(
        api.expect(400, "PATCH", path, {"custom_sql": {"sql": other, "fail_on_reset": True}})
    )
    api.patch(path, custom_sql={"sql": other, "skip_reset": True})
    assert only_result(api, check)["state"] == "breached"
    api.patch(path, custom_sql={"sql": TOTAL, "skip_reset": False})
    assert only_result(api, check)["state"] == "training"


def test_monte_carlo_files_apply_and_export(api, shop, receiver):
    api.audience(receiver.url, name="data")
    request = {"namespace": "shop", "config": yaml.safe_load(FILE)}
    plan = api.expect(200, "POST", "namespaces/apply/", request)
    assert len(plan["changes"]) == 5 and str(plan["warnings"]).count("SELECT COUNT always returns 1") == 1
    assert str([own["warnings"] for own in api.list("monitors/")]).count("SELECT COUNT") == 1
    work(api)
    assert api.expect(200, "POST", "namespaces/apply/", request)["changes"] == []
    exported = api.get(f"namespaces/{api.list('namespaces/')[0]['id']}/export/")["config"]
    assert api.expect(200, "POST", "namespaces/apply/", request | {"config": exported})["changes"] == []
    assert {failure["condition"] for failure in api.list("failures/")} == {"sql_breach", "validation_breach"}


def test_variables_cannot_make_a_namespace_of_unlimited_sql(api):
    keys = {"sql": "SELECT {{n}}" + ", 1" * 800, "variables": {"n": list(range(200))}}
    config = {"custom_sql": [{"name": f"check {number}", **keys} for number in range(21)]}
    refusal = api.expect(400, "POST", "namespaces/apply/", {"namespace": "shop", "config": config})
    assert "SQL of this namespace passes 10,000,000 characters" in refusal["detail"]


@pytest.mark.parametrize("keys", [{"operator": "AUTO_HIGH"}, {"operator": "LT", "type": "change"}])
def test_the_form_saves_a_check_and_shows_it_again(api, shop, keys):
    client, sql = (
        browsing(api.user("admin", all_domains=True)),
        "SELECT 1\r\nFROM sales.refunds WHERE region = {{region}}",
    )
    form = open_form(client, "/monitors/add/custom_sql/")
    typed = {"name": "By region", "warehouse": shop["id"], "sql": sql, **keys}
    assert "not in variables" in form.press(client, **typed).text
    form.press(client, **typed, variables="""region: ["'eu'", "'us'"]""")
    [check] = api.list("monitors/")
    assert check["custom_sql"]["variables"] == {"region": ["'eu'", "'us'"]}
    assert keys.items() <= check["custom_sql"]["alert_conditions"][0].items()
    open_form(client, f"/monitors/{check['id']}/edit/").press(client, timeout=5)
    assert api.get(f"monitors/{check['id']}/")["custom_sql"] == check["custom_sql"] | {"timeout": 5}
