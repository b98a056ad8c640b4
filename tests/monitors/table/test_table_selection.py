"""Choosing a table monitor's tables, in the API, the form and YAML."""

import pytest
import yaml

from tests.support.forms import open_form
from tests.support.pages import browsing


def name(text, operator="MATCH_PATTERN", **keys):
    return {"type": "TABLE_NAME", "tableName": text, "tableNameOperator": operator, **keys}


def tags(*names, operator="HAS_ANY"):
    return {"type": "TABLE_TAG", "table_tags": list(names), "table_tags_operator": operator}


def names_of(shop):
    return " ".join(sorted({table for table, _ in shop.results()}))


@pytest.fixture
def stocked(shop):
    shop.add("fct_orders", tags=("tier:gold", "pii"))
    shop.add("fctxusers", tags=("tier:gold",))
    shop.add("Dim_Days", schema="RAW")
    shop.add("v_100%", database="lake", type="VIEW", rows=None)
    return shop


def test_a_selection_picks_by_place_name_type_and_tag(stocked):
    assert stocked.watch() and names_of(stocked) == "Dim_Days fct_orders fctxusers v_100%"
    for selection, expected in [
        ({"databases": [{"name": "SHOP", "schemas": ["raw"]}, {"name": "lake"}]}, "Dim_Days v_100%"),
        ({"databases": [{"name": "shop", "tables": {"marts": ["FCT_ORDERS"]}}]}, "fct_orders"),
        ({"filters": [name("fct_", "STARTS_WITH"), name("0%", "ENDS_WITH")]}, "fct_orders v_100%"),
        ({"filters": [name("d*_%S"), name("%", "CONTAINS")]}, "Dim_Days v_100%"),
        ({"filters": [name("fct*", negated=True)], "exclusions": [name("v*")]}, "Dim_Days"),
        ({"filters": [tags("TIER:gold", "other")]}, "fct_orders fctxusers"),
        ({"filters": [tags({"name": "tier", "value": "gold"}, "pii", operator="HAS_ALL")]}, "fct_orders"),
        ({"exclusions": [tags("pii"), {"type": "TABLE_TYPE", "tableType": "view"}]}, "Dim_Days fctxusers"),
        ({"filters": [{"type": "FULL_TABLE_ID", "fullTableId": "shop:raw.dim_days"}]}, "Dim_Days"),
        ({"databases": [{"name": "nothing"}]}, ""),
    ]:
        stocked.api.patch(stocked.path, table={"asset_selection": selection})
        stocked.work()
        assert names_of(stocked) == expected, selection
    assert stocked.api.get(stocked.path)["warnings"] == ["Its selection matches no table yet."]


def test_tables_join_and_leave_by_themselves_and_bring_no_earlier_change(stocked):
    stocked.watch({"filters": [tags("pii")]})
    del stocked["fctxusers"].columns["note"]
    stocked.push()
    stocked.add("new", tags=("pii",))
    stocked["fctxusers"].tags, stocked["fct_orders"].tags = ("pii",), ()
    assert (stocked.push(), names_of(stocked)) == ([], "fctxusers new")


def test_it_watches_only_the_tables_of_its_domain(stocked, api):
    lake = api.create("domains/", name="Lake", databases=["lake"])
    editor = api.user("editor", domains=[lake["id"]])
    monitor = editor.create("monitors/", name="All", domain=lake["id"], table={"asset_selection": {}})
    stocked.path = f"monitors/{monitor['id']}/"
    stocked.work()
    assert names_of(stocked) == "v_100%"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"schedule": {"type": "manual"}}, "schedule: A table monitor takes no schedule"),
        ({"alert_conditions": [{"metric": "schema", "operator": "GT"}]}, "use a volume or freshness rule"),
        ({"alert_conditions": ["null_rate"]}, "'last_updated_on'"),
        ({"asset_selection": {"filters": [{"type": "ACTIVITY_READ", "days": 3}]}}, "no filter ACTIVITY_READ"),
        ({"asset_selection": {"filters": [{"type": "TABLE_TAG"}]}}, "table_tags: A filter of the type"),
        ({"asset_selection": {"exclusions": [name("a", tableType="VIEW")]}}, "does not take this"),
        ({"asset_selection": None}, "asset_selection: Field required"),
    ],
)
def test_what_it_cannot_do_is_refused(shop, api, keys, message):
    body = {"name": "Tables", "table": {"asset_selection": {}, **keys}}
    assert message in str(api.expect(400, "POST", "monitors/", body))


def test_the_form_shows_what_matches_and_keeps_what_it_cannot_show(stocked, api, admin_client):
    add = open_form(admin_client, f"/monitors/add/table/?warehouse={stocked.warehouse['id']}")
    typed = {"places": "shop:marts, lake", "excluded_names": "*users", "excluded_types": ["VIEW"]}
    matches = admin_client.post("/monitors/table/matches/", {**add.values, **typed}).text
    assert "1 table</strong> matches" in matches and "shop:marts.fct_orders" in matches
    page = add.press(admin_client, **typed).url
    assert "It has not run yet." in admin_client.get(page).text
    stocked.work()
    assert "shop:marts.fct_orders" in admin_client.get(page).text
    assert "no result for such a table" in admin_client.get(f"{page}?find=users").text
    assert open_form(admin_client, f"{page}edit/").values["places"] == ["shop:marts, lake"]

    [listed] = api.list("monitors/")
    assert (listed["results"], len(api.get(f"monitors/{listed['id']}/")["results"])) == (None, 3)
    selection = {"filters": [{"type": "TABLE_NAME", "negated": True, "table_name": "a"}]}
    api.patch(f"monitors/{listed['id']}/", table={"asset_selection": selection})
    open_form(admin_client, f"{page}edit/").press(
        admin_client, sensitivity="high", metrics=["last_updated_on"]
    )
    assert api.list("monitors/")[0]["table"] == {
        "warehouse": "prod",
        "asset_selection": selection,
        "alert_conditions": [{"metric": "last_updated_on"}],
        "sensitivity": "high",
    }


def test_both_kinds_are_applied_and_exported_as_yaml(stocked, project, api):
    project.declare(
        table=[
            {
                "description": "Marts",
                "asset_selection": {"databases": [{"name": "shop"}], "filters": [name("f*")]},
            },
            {
                "name": "none",
                "asset_selection": {"databases": [{"name": "x"}]},
                "alert_conditions": ["schema"],
            },
        ],
        freshness=[{"table": "shop:marts.fct_orders", "freshness_threshold": 180, "is_paused": True}],
    )
    output = project.apply()
    assert "3 to create" in output and output.count("matches no table") == 1
    assert [monitor["status"] for monitor in api.list("monitors/?type=freshness")] == ["disabled"]
    exported = project.export()
    assert (
        yaml.safe_load(exported)["montecarlo"]["table"][0]["asset_selection"]["filters"][0]["table_name"]
        == "f*"
    )
    project.write(exported)
    assert "no changes" in project.apply()


def test_a_search_that_matches_many_other_tables_still_finds_the_monitors_own(
    stocked, admin_client, monkeypatch
):
    monkeypatch.setattr("monitors.kinds.table.kind.MAX_SORTED", 1)
    for table in ("fct_orders", "fctxusers"):
        monitor = stocked.watch({"filters": [name(table)]})
        page = admin_client.get(f"/monitors/{monitor['id']}/?find=fct").context["page"]
        assert {result.table.name for result in page} == {table}


@pytest.mark.parametrize("many", [0, 100])
def test_the_counts_leave_out_tables_that_have_left_the_readers_domain(stocked, api, monkeypatch, many):
    monkeypatch.setattr("monitors.kinds.table.kind.MANY_RESULTS", many)
    domain = api.create("domains/", name="Shop", databases=["shop"])
    monitor = stocked.watch(monitor={"domain": domain["id"], "audiences": []})
    reader = browsing(api.user("viewer", domains=[domain["id"]]))
    api.patch(f"domains/{domain['id']}/", databases=[], schemas=["shop:marts"])
    states = reader.get(f"/monitors/{monitor['id']}/").context["states"]
    own = [table for table, _ in stocked.results() if table != "Dim_Days"]
    assert 0 < sum(count for _, count in states) == len(own) < len(stocked.results())
