import re
from datetime import UTC, datetime, timedelta

import pytest
from django.utils.html import strip_tags

from overview import coverage
from pipeline.deadlines.checker import check_jobs
from pipeline.scheduled_monitors import run_due_rules
from tests.support.driver import run_event
from tests.support.pages import browsing


def text_of(client, start, end="</section>"):
    part = client.get("/").text.partition(start)[2].partition(end)[0]
    return " ".join(strip_tags(part.replace("<", " <")).split())


def figure(client):
    return text_of(client, "<span>Coverage</span>", "</a>")


def push_tables(api, warehouse, *names):
    assets = [
        {"metadata": {"database": "shop", "schema": schema, "name": name}, "volume": {"row_count": 5}}
        for schema, name in (name.split(".") for name in names)
    ]
    api.push(warehouse, "/ingest/v1/metadata", {"events": [{"relational_asset": each} for each in assets]})


def watch_table(api, name, **fields):
    condition = {"type": "absolute_volume", "operator": "LT", "threshold_value": 1}
    volume = {"table": name, "alert_conditions": [condition], "schedule": {"interval_minutes": 60}}
    return api.create("monitors/", name=name, volume=volume, **fields)


def test_a_job_that_nothing_watches_for_lateness_is_not_covered(api, etl, admin_client):
    api.push_job(etl, "orders")
    monitor = api.monitor(etl, name="Failures", conditions=["etl_job_failure", "job_sla_miss"])
    assert figure(admin_client) == "50% 1 job not watched for lateness"
    assert "Failures does not alert on late or slow jobs" in text_of(admin_client, 'id="coverage"')

    sla = api.create("slas/", job=api.list("jobs/")[0]["id"], cron="0 6 * * *", finish_by="07:00")
    assert figure(admin_client).startswith("100%")
    api.expect(204, "DELETE", f"slas/{sla['id']}/")
    api.patch(f"monitors/{monitor['id']}/", conditions=["etl_job_failure", "job_late"])
    api.push_runs(etl, run_event("orders", "success"))
    check_jobs(seconds=60)
    assert figure(admin_client) == "100% 1 still learning"


@pytest.mark.parametrize("counted_live", [5000, 0])
def test_tables_count_in_coverage(api, etl, admin_client, monkeypatch, counted_live):
    monkeypatch.setattr(coverage, "MAX_TABLES_COUNTED_LIVE", counted_live)
    api.push_job(etl, "load", outputs=[{"fully_qualified_name": "shop:sales.orders"}])
    api.monitor(etl)
    assert figure(admin_client) == "66% 1 table with no monitor"
    assert "Add a warehouse" in text_of(admin_client, 'id="coverage"')

    lake = api.create("warehouses/", name="lake", type="snowflake")
    assert figure(admin_client) == "Partial A warehouse has no monitor"
    push_tables(api, lake, "sales.orders", "hr.staff", "hr.pay")
    watch_table(api, "shop:sales.orders")
    assert figure(admin_client) == "77% 2 tables with no monitor"
    assert "No table monitor watches lake" in text_of(admin_client, 'id="coverage"')

    sales = api.create("domains/", name="Sales", schemas=["shop:sales"])["id"]
    limited = browsing(api.user("editor", domains=[sales]))
    assert figure(limited).startswith("Unknown")
    watch_table(api, "shop:sales.orders", domain=sales)
    assert figure(limited) == "100% of tables in your view"
    assert "lake" not in text_of(limited, 'id="coverage"')


def test_cached_counts_follow_new_tables_and_a_monitors_first_run(api, admin_client, monkeypatch):
    monkeypatch.setattr(coverage, "MAX_TABLES_COUNTED_LIVE", 0)
    monkeypatch.setattr(coverage, "COUNTS_KEPT_SECONDS", 10**12)
    lake = api.create("warehouses/", name="lake", type="snowflake")
    push_tables(api, lake, "sales.orders")
    assert figure(admin_client) == "0% 1 table with no monitor"
    push_tables(api, lake, "hr.staff")
    assert figure(admin_client) == "0% 2 tables with no monitor"

    api.create("monitors/", name="All", table={"warehouse": "lake", "asset_selection": {}})
    figure(admin_client)
    run_due_rules(lake["id"])
    assert figure(admin_client).startswith("100%")


def test_cached_counts_follow_new_jobs_and_monitors(api, etl, admin_client, monkeypatch):
    monkeypatch.setattr(coverage, "MAX_TABLES_COUNTED_LIVE", 0)
    monkeypatch.setattr(coverage, "COUNTS_KEPT_SECONDS", 10**12)
    push_tables(api, api.create("warehouses/", name="lake", type="snowflake"), "sales.orders")
    api.push_job(etl, "load")
    assert "failures 0 of 1" in text_of(admin_client, 'id="coverage"')
    api.push_job(etl, "export")
    assert "failures 0 of 2" in text_of(admin_client, 'id="coverage"')
    api.monitor(etl)
    assert "failures 2 of 2" in text_of(admin_client, 'id="coverage"')


def test_an_old_link_to_add_a_monitor_opens_the_job_form(etl, admin_client):
    query = f"?integration={etl['id']}"
    assert admin_client.get(f"/monitors/add/{query}").url == f"/monitors/add/job/{query}"


def test_it_lists_silent_jobs_and_jobs_that_are_paused_for_long(api, etl, admin_client):
    api.monitor(etl)
    now = datetime.now(UTC)
    for job, last in (("stopped", 20), ("paused", 20), ("running", 0)):
        times = [(now - timedelta(days=last + day, minutes=5)).isoformat() for day in range(10)]
        fields = {"job_source_id": job, "status": "success"}
        api.push_runs(
            etl, *({**fields, "run_source_id": at, "start_time": at, "event_time": at} for at in times)
        )
    api.push_job(etl, "paused", is_paused=True)
    check_jobs(seconds=60)
    listed = [
        text_of(admin_client, title).partition("See all ")[2] for title in ("Silent jobs", "Paused for long")
    ]
    assert [re.findall(r"(\w+) Last ran", text) for text in listed] == [["stopped"], ["paused"]]
