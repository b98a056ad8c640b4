import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from tests.support.forms import form_values, open_form
from tests.support.looks import look, table
from tests.support.metrics import condition, custom
from tests.support.pages import browsing

FIELDS = "/monitors/metric/fields/"


@pytest.fixture
def page(shop):
    look(shop.warehouse)
    return f"/monitors/add/metric/?table={table('orders').pk}"


def stored_keys(api):
    [monitor] = api.list("monitors/")
    return monitor["metric"]


def test_a_newcomer_picks_columns_and_types_a_percentage(api, admin_client, page):
    form = open_form(admin_client, page, "")
    redrawn = admin_client.post(FIELDS, form.values | {"add_row": "1", "operator_0": "GT"})
    assert "Limit (%)" in redrawn.text and "is-invalid" not in redrawn.text
    values = form_values(redrawn) | {"fields_0": ["email", "country"], "threshold_value_0": "0.7"}
    values |= {"metric_1": "ZERO_COUNT", "columns_1": "all", "aggregate_time_field": "created"}

    assert form.press(admin_client, **values).status_code == 302
    assert stored_keys(api) == {
        "warehouse": "Shop",
        "data_source": {"table": "shop:sales.orders"},
        "aggregate_time_field": "created",
        "alert_conditions": [
            {
                "metric": "NULL_RATE",
                "fields": ["email", "country"],
                "operator": "GT",
                "threshold_value": 0.007,
            },
            {
                "metric": "ZERO_COUNT",
                "field_pattern": {"operator": "MATCHING", "value": "*"},
                "operator": "AUTO_HIGH",
            },
        ],
    }


def test_only_the_columns_that_fit_the_metric_are_offered(admin_client, page):
    values = open_form(admin_client, page).values
    redrawn = admin_client.post(FIELDS, values | {"metric_0": "NUMERIC_MEAN"}).text
    assert 'name="fields_0" value="amount"' in redrawn and 'name="fields_0" value="email"' not in redrawn


def test_names_are_typed_while_the_columns_are_unknown(api, admin_client, page):
    form = open_form(admin_client, page)
    query = {"source": "sql", "sql": "SELECT * FROM sales.orders", "fields_0": ["id", "email"]}
    values = form_values(admin_client.post(FIELDS, form.values | query))
    assert values["fields_0"] == ["id, email"]
    assert form.press(admin_client, **query | values).status_code == 302
    assert stored_keys(api)["alert_conditions"][0]["fields"] == ["id", "email"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "Pick at least one column."),
        ({"fields_0": "id", "table": ""}, "Choose a table."),
        ({"fields_0": "id", "operator_0": "GT", "threshold_value_0": "101"}, "less than or equal to 100"),
        ({"columns_0": "MATCHING", "pattern_0": ".*_id"}, "not a regular expression"),
        ({"metric_0": "RELATIVE_ROW_COUNT"}, "needs segment_fields"),
        (
            {"metric_0": "CUSTOM", "display_name_0": "x", "sql_expression_0": "1; DROP TABLE x"},
            "error-summary",
        ),
        ({"metric_0": "", "rows": "x,-1"}, "This field is required."),
    ],
)
def test_mistakes_are_named(admin_client, page, values, message):
    assert message in open_form(admin_client, page).press(admin_client, **values).text


def test_an_edit_changes_only_what_was_edited(api, admin_client, shop, page):
    pattern = {"operator": "ENDING_WITH", "value": "ID", "case_sensitive": True, "field_type": "NUMERIC"}
    conditions = [
        condition("NULL_RATE", "email dropped", "GT", 0.07),
        {"metric": "UNIQUE_COUNT", "field_pattern": pattern, "operator": "AUTO"},
        custom("Average", "AVG(amount)", "LT", 100),
    ]
    keys = {
        "aggregate_time_field": "created",
        "aggregate_by": "week",
        "collection_lag": 3,
        "segment_fields": ["country"],
    }
    before = shop.add(*conditions, where_condition="amount > 0", sensitivity="low", **keys)["metric"]
    form = open_form(admin_client, f"/monitors/{shop.monitor['id']}/edit/")

    assert form.press(admin_client, rows="0,1").status_code == 302
    assert stored_keys(api) == before | {"alert_conditions": before["alert_conditions"][:2]}


def test_the_page_shows_each_result_and_the_chart_of_the_breach(api, shop):
    shop.load(*range(2, 12))
    shop.load(1, nulls=5)
    shop.add(condition("NULL_RATE", "email id", "AUTO"), aggregate_time_field="created")
    shop.run()
    text = browsing(api.user("viewer", all_domains=True)).get(f"/monitors/{shop.monitor['id']}/").text
    assert "Has 50% nulls in email on 9 Mar 2026; it is usually 0%" in text
    assert "Nulls (%) in id" in text and "1 value out of range" in text
    assert "MetricCondition" not in text


def test_the_form_reads_no_row_for_each_result(shop, admin_client):
    monitor = shop.add(condition("NULL_RATE", "email", "GT", 0.5), segment_fields=["id"])
    counts = []
    for rows in (2, 2, 20):  # The first visit fills the caches.
        shop.load(1, rows=rows)
        shop.run()
        with CaptureQueriesContext(connection) as queries:
            assert "sales.orders" in admin_client.get(f"/monitors/{monitor['id']}/edit/").text
        counts.append(len(queries))
    assert counts[1] == counts[2]
