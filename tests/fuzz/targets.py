"""Each target gives a function that raises on a fault, and samples for it as (route, document)."""

import json
import re
from contextlib import closing, suppress
from datetime import timedelta
from functools import cache
from itertools import count
from pathlib import Path
from uuid import UUID

import click
import duckdb
import yaml
from django.conf import settings
from django.core.exceptions import ValidationError
from django.test import Client
from django.utils import timezone

from access.keys import issue_key
from access.models import User
from alerts.digests import send_due_digests
from alerts.models import Alert
from alerts.timers import send_due_notifications
from audiences.models import DigestProgress, Report
from audiences.reports.records import KINDS
from audiences.reports.templates import validate_template
from jobs.formats.checks import PostedChecks
from jobs.formats.dbt.translation import DbtArtifacts, DbtProgress
from jobs.formats.openlineage.translation import OpenLineageEvent
from jobs.models import Job, Run
from jobs.schedules import Schedule
from lineage.formats.push import PushedBi
from lineage.models import Table
from lineage.names import TableName
from lineage.querylogs.parser import parse_table_usage
from lineage.querylogs.scrubber import LoggedQuery, scrub
from lineage.querylogs.tags import SkippedQuery
from lineage.warehouses.sql_lexer import UnsafeSql
from lineage.warehouses.user_sql import check_sql
from monitors.models import Monitor
from tests.lineage.test_query_parsing import STATEMENTS, TAG
from tests.lineage.warehouses import test_sql_guard
from tests.support.driver import Driver, run_event
from tests.support.metrics import condition, custom
from tests.support.samples import ROOT, SAMPLES, dbt_artifacts, read_json, read_lines
from tests.support.slack import SIGNING_SECRET, signed
from tests.support.sql_monitors import EXCESS, SHOP, column_test
from tests.support.table_monitors import PushedTable
from tests.support.volume import ORDERS, add_rule, add_warehouse, growth, push_size, size, work
from tocsin.client.dbt.artifacts import excerpt, read_artifact
from tocsin.client.dbt.invocation import UNKNOWN_SHAPE, Invocation
from tocsin.client.dbt.log import LiveLog
from tocsin.client.dbt.settings import Settings
from tocsin.client.monitor_files import read_project
from tocsin.server.scheduler import PERIODIC_TASKS
from tocsin.shared.text import MAX_ERROR_LENGTH, clean_error

RECORDED = [read_json(path) for path in sorted((SAMPLES / "montecarlo").iterdir())]
EDITED = ["alerts", "audiences", "domains", "jobs", "reports", "slas", "subscriptions", "users", "warehouses"]
SCRATCH = settings.TOCSIN_HOME


@cache
class Site:
    """Takes a request, works all that follows from it, and now and then opens the pages that show it."""

    def __init__(self):
        admin = User.objects.create_superuser("admin", "admin@example.com", all_domains=True)
        self.api = api = Driver(issue_key(admin)[1])
        self.browser, self.accepted = Client(), count()
        self.browser.force_login(admin)
        oncall = api.audience("oncall@example.com", name="data-platform-oncall")
        airflow, dbt = api.integration("airflow", "prod-airflow"), api.integration("dbt-cloud", "prod-dbt")
        warehouse = add_warehouse(api, name="prod")
        for integration in (dbt, airflow):
            monitor = api.monitor(integration, oncall, grouping={"mode": "root_cause"})
        for job in ("load_orders", "legacy_load", "orders_daily"):
            api.push_runs(airflow, run_event(job, group={"source_id": "daily_dag"}))
        for job in api.list("jobs/"):
            api.create("slas/", job=job["id"], max_duration_minutes=60)
            api.create("subscriptions/", report="fail", jobs=[job["id"]], channels=["email"])
        push_size(api, warehouse, 5)
        rule = add_rule(api, warehouse, size("LT", 10), oncall)
        api.patch("settings/", model_notifications=["success", "warning", "fails"])
        api.create("domains/", name="sales", tags=["team:sales"])
        api.user("editor", all_domains=True)  # for the samples: a new email would end the admin's session
        self.ids = {kind: str(api.list(f"{kind}/")[0]["id"]) for kind in EDITED}
        self.ids |= {"airflow": airflow["id"], "rule": rule["id"], "monitors": monitor["id"]}
        self.keys = {
            "/ingest/v1/dbt": dbt["key"],
            "/ingest/v1/(lineage|metadata|querylogs|bi)": warehouse["key"],
            "/ingest|/airflow|/api/v1/lineage": airflow["key"],
            "/": api.key,
        }

    def __call__(self, route, body):
        """Returns whether the request was accepted."""
        method, _, path = route.rpartition(" ")
        path, text = map(self.with_ids, (path, json.dumps(body)))
        reply = self.api.request(method or "POST", path, text.encode(), key=self.key_for(path))
        assert reply.status_code < 500, reply.content
        if reply.status_code >= 400:
            return False
        self.api.settle()
        if next(self.accepted) % 8 == 0:
            for task in PERIODIC_TASKS:
                task.function()
            send_due_notifications()
            self.api.settle()
            for page, rows in (("alerts", Alert), ("jobs", Job), ("runs", Run)):
                for pk in rows.objects.order_by("?").values_list("pk", flat=True)[:1]:
                    assert self.browser.get(f"/{page}/{pk}/").status_code == 200, page
        return True

    def key_for(self, path):
        return next(key for pattern, key in self.keys.items() if re.match(pattern, path))

    def open(self, *paths):
        for path in paths:
            assert self.browser.get(path).status_code < 500, path

    def with_ids(self, text):
        """Ids differ from run to run, so a sample says `<jobs>` for the first job's."""
        return re.sub(r"<(\w+)>", lambda found: self.ids.get(found[1], ""), text)


def intake():
    events = read_lines(SAMPLES / "airflow" / "openlineage.jsonl")
    check = {"name": "rows", "outcome": "failed", "table": "shop:public.orders", "observed": 1.5}
    asset = {
        "asset_source_id": "a",
        "name": "Sales",
        "inputs": [{"fully_qualified_name": "shop:public.orders"}],
    }
    return Site(), [
        *(("/api/v1/lineage", _read_of(OpenLineageEvent, event)) for event in events[::3]),
        *(
            (sent["path"], sent["body"] | {"resource": None})
            for sent in RECORDED
            if sent["path"].startswith(("/ingest", "/airflow"))
        ),
        ("/ingest/v1/checks", _read_of(PostedChecks, {"job": "orders_daily", "run": "1", "checks": [check]})),
        ("/ingest/v1/bi/metadata", _read_of(PushedBi, {"events": [asset]})),
    ]


def dbt():
    samples = []
    for run in sorted((SAMPLES / "dbt" / "runs").iterdir())[3:]:
        files = dbt_artifacts(run)
        files["run_results"]["results"] = results = [
            each for each in files["run_results"]["results"] if each["status"] not in ("success", "pass")
        ][:3]
        files["manifest"] = excerpt(files["manifest"], [each["unique_id"] for each in results])
        at = files["manifest"]["metadata"]["generated_at"]
        about = {"job": "nightly", "invocation": {"id": "1", "started_at": at, "at": at}}
        progress = {**about, "results": results, "excerpt": files["manifest"]}
        samples += [
            (
                "/ingest/v1/dbt/artifacts",
                _read_of(DbtArtifacts, {**about, **files, "ending": {"failed": True}}),
            ),
            ("/ingest/v1/dbt/progress", _read_of(DbtProgress, progress)),
        ]
    return Site(), samples


def monitors():
    site, documents = Site(), [yaml.safe_load(text) for text in _monitor_files()]
    rule = {"name": "grows", "warehouse": "prod", "table": "shop:public.orders"}
    documents.append({"montecarlo": {"volume": [{**rule, "alert_conditions": [growth("GT", 1, 60)]}]}})
    return site, [
        *(
            ("/api/v1/namespaces/apply/", {"namespace": "n", "config": each["montecarlo"]})
            for each in documents
        ),
        *((sent["path"], sent["body"]) for sent in RECORDED if sent["path"] == "/graphql"),
    ]


def api():
    site, at = Site(), "2030-03-01T06:00:00Z"
    fresh = {"name": "new", "slug": "new", "username": "new"}
    samples = [
        ("POST /api/v1/silences/", {"job": "<jobs>", "reason": "planned", "starts_at": at, "ends_at": at.replace("06", "07")}),
        ("POST /api/v1/backtests/", {"id": "<monitors>", "monitor": {"grouping": {"mode": "root_cause"}}, "days": 7}),
        ("PATCH /api/v1/alerts/<alerts>/", {"status": "fixed", "comment": "done", "assignee": "<users>"}),
        ("PATCH /api/v1/slas/<slas>/", {"interval_minutes": 60, "start": at, "finish_by": "06:00", "timezone": "Asia/Tokyo"}),
        ("PATCH /api/v1/integrations/<airflow>/", {"connection": {"url": "http://127.0.0.1:1", "token": "t"}, "every_minutes": 5}),
        ("POST /api/v1/warehouses/", {"name": "new", "type": "postgres", "url": "postgres://u:p@127.0.0.1:1/d?timeout_seconds=5"}),
    ]  # fmt: skip
    for row in [
        *(f"{kind}/<{kind}>/" for kind in [*EDITED, "monitors"] if kind != "jobs"),
        "monitors/<rule>/",
    ]:
        text = json.dumps(site.api.get(site.with_ids(row)))
        for name, pk in site.ids.items():
            text = text.replace(f'"{pk}"', f'"<{name}>"')
        shown, kind = json.loads(text), row.partition("/")[0]
        samples += [(f"PATCH /api/v1/{row}", shown), (f"POST /api/v1/{kind}/", shown | fresh)]
    return site, [*samples, ("POST /api/v1/volume-preview/", shown["volume"])]


def checks():
    """Monitors that run on a real DuckDB file. No sample has a URL or a path, so no change can name one."""
    site, file = Site(), SCRATCH / "shop.duckdb"
    with closing(duckdb.connect(file)) as shop:
        shop.execute(";".join(["CREATE SCHEMA sales", *SHOP]))
    add_warehouse(site.api, "duckdb", name="shop", settings={"path": str(file)})
    work(site.api)

    def run(route, body):
        known = list(Monitor.objects.values_list("pk", flat=True))
        if site(route, body):
            new = list(Monitor.objects.exclude(pk__in=known).exclude(type="job"))
            for monitor in new:
                site("/api/v1/monitors/run/", {"ids": [str(monitor.pk)]})
            work(site.api)
            for monitor in new:
                site.open(monitor.get_absolute_url(), f"{monitor.get_absolute_url()}edit/")
                site.open(*(f"/api/v1/monitors/{monitor.pk}/{part}" for part in ("", "results/")))
                for breach in site.api.get(f"monitors/{monitor.pk}/bad-rows/")["results"][:1]:
                    site(f"/api/v1/monitors/{monitor.pk}/sample-rows/", {"result": breach["result"]})

    table, source = "shop:sales.refunds", {"data_source": {"table": "shop:sales.refunds"}}
    nulls, mean = (
        condition("NULL_RATE", "email", "GT", 0.1),
        custom("mean", "SUM(amount) / COUNT(*)", "LT", 99),
    )
    by_day = {"aggregate_time_field": "issued_on", "aggregate_by": "day", "segment_fields": ["region"]}
    change = {"type": "change", "operator": "LT", "threshold_value": -10, "baseline_agg_function": "AVG"}
    tests = [column_test("order_id", "null"), column_test("amount", "between", "1", "9", negated=True)]
    tests += [column_test("email", "matches_regex", "^a"), {"sql": "paid < 0"}]
    selection = {
        "databases": [{"name": "shop", "schemas": ["sales"]}],
        "exclusions": [{"type": "TABLE_NAME", "table_name": "tmp_*"}],
    }
    definitions = [
        ("table", {"asset_selection": selection}),
        ("freshness", {"table": table, "freshness_threshold": 180, "schedule": {"interval_crontab": ["0 7 * * *"]}}),
        ("metric", {**source, "alert_conditions": [nulls, mean], "where_condition": "paid > 0"}),
        ("metric", {**source, **by_day, "alert_conditions": [condition("NULL_RATE", "email", "AUTO_HIGH")]}),
        ("custom_sql", {"sql": EXCESS + " AND region <> '{{r}}'", "variables": {"r": ["eu", "us"]}, "timeout": 5}),
        ("custom_sql", {"sql": EXCESS, "alert_conditions": [change | {"baseline_interval_minutes": 60}]}),
        ("validation", {**source, "alert_condition": {"operator": "OR", "conditions": tests}, "percentage_threshold": 5}),
    ]  # fmt: skip
    samples = []
    for kind, keys in definitions:
        own = {"warehouse": "shop", **keys}
        config = {kind: [{"name": "new", "audiences": ["data-platform-oncall"], **own}]}
        samples += [
            ("/api/v1/monitors/", {"name": "new", "audiences": ["<audiences>"], kind: own}),
            ("/api/v1/trials/", {kind: own}),
            ("/api/v1/namespaces/apply/", {"namespace": "n", "config": config}),
        ]
    return run, samples


def tables():
    site, now = Site(), timezone.now()
    for kind, keys in (
        ("table", {"asset_selection": {}}),
        ("freshness", {"table": ORDERS, "freshness_threshold": 60}),
    ):
        site.api.create(
            "monitors/", name=kind, audiences=[site.ids["audiences"]], **{kind: {"warehouse": "prod", **keys}}
        )
    orders = PushedTable("orders", "public", updated_at=now, tags=("owner:finance",))
    site("/ingest/v1/metadata", {"events": [orders.event(now)]})
    work(site.api)

    def run(route, body):
        if site(route, body) and route.startswith("/ingest"):
            for monitor in Monitor.objects.filter(type__in=["table", "freshness"]):
                site("/api/v1/monitors/run/", {"ids": [str(monitor.pk)]})
            work(site.api)
            site.open(*(table.get_absolute_url() for table in Table.objects.all()[:2]))

    days = [now - timedelta(days=back) for back in (2, 1, 0)]
    points = [[(now - timedelta(days=n)).isoformat(), 9000 - 100 * n] for n in range(20)]
    return run, [
        ("/ingest/v1/metadata", {"events": [orders.event(day + timedelta(seconds=1)) for day in days]}),
        ("/api/v1/series-preview/", {"points": points, "sensitivity": "medium"}),
        ("PATCH /api/v1/settings/", {"holidays": "FR"}),
        (
            "PATCH /api/v1/settings/sql/",
            site.api.get("settings/sql/") | {"sql_functions": ["f"], "masked_columns": ["a*"]},
        ),
    ]


def responses():
    """Digests, owners, recurring silences, Re-run, and the clicks that Slack signs."""
    site = Site()
    settings.TOCSIN_SLACK_SIGNING_SECRET, settings.TOCSIN_SLACK_BOT_TOKEN = SIGNING_SECRET, "a token"
    settings.TOCSIN_SLACK_URL = "http://127.0.0.1:1"

    def run(route, body):
        if route == "click":
            reply = site.api.send("POST", "/hooks/slack/clicks", *signed(body))
            assert reply.status_code < 500, reply.content
        elif site(route, body):
            site.api.push_runs({"key": site.key_for("/ingest")}, run_event("load_orders"))
            DigestProgress.objects.update(covered_until=timezone.now() - timedelta(days=2))
            send_due_digests()
            site.api.settle()
            site.open(
                "/silences/",
                *map(site.with_ids, ("/audiences/<audiences>/", "/api/v1/alerts/<alerts>/postmortem/")),
            )

    action = {
        "action_id": "snooze",
        "block_id": str(UUID(int=1)),
        "selected_option": {"value": "60"},
        "action_ts": "1700000000.1",
    }
    click = {
        "type": "block_actions",
        "user": {"id": "U001"},
        "container": {"channel_id": "C001"},
        "actions": [action],
    }
    weekly = {
        "repeat_on": ["mon", "fri"],
        "repeat_from": "22:00",
        "repeat_until": "07:00",
        "time_zone": "Europe/Paris",
    }
    times = {"starts_at": "2026-03-01T06:00:00Z", "ends_at": "2999-03-01T06:00:00Z"}
    digest = {"priorities": ["P3", "P4"], "at": "09:00", "timezone": "Europe/Paris"}
    return run, [
        ("click", click),
        ("/api/v1/silences/", {"job": "<jobs>", "reason": "nights", **weekly, **times}),
        ("PATCH /api/v1/audiences/<audiences>/", {"digest": digest, "owners": ["team:finance", "a@example.com"]}),
        ("PATCH /api/v1/monitors/<monitors>/", {"route_to_owners": True, "priority": "P4", "notes": "See the wiki"}),
        ("/api/v1/alerts/<alerts>/rerun/", {"failure": "<alerts>"}),
    ]  # fmt: skip


def files():
    def run(name, document):
        path = SCRATCH / name
        text = (
            "".join(f"{json.dumps(line)}\n" for line in document) if isinstance(document, list) else document
        )
        path.write_bytes((text if isinstance(text, str) else json.dumps(text)).encode(errors="replace"))
        with suppress(click.ClickException):
            if name == "monitors.yml":
                json.dumps([source.config for source in read_project(path, "n")])
            elif name == "dbt.log":
                options = Settings(("build", "--project-dir", str(SCRATCH)))
                invocation = Invocation(options)
                for event in LiveLog(path, options).new_entries():
                    with suppress(*UNKNOWN_SHAPE):
                        invocation.read_entry(event)
                invocation.take_results()
            else:
                read_artifact(path)

    artifacts = dbt_artifacts("11_mixed")
    failed = [each for each in artifacts["run_results"]["results"] if each["status"] == "fail"]
    log = read_lines(SAMPLES / "dbt" / "runs" / "11_mixed" / "log.jsonl")
    return run, [
        *(("monitors.yml", text) for text in _monitor_files()),
        ("manifest.json", excerpt(artifacts["manifest"], [failed[0]["unique_id"]])),
        ("run_results.json", artifacts["run_results"] | {"results": failed}),
        ("dbt.log", [event for event in log if failed[0]["unique_id"] in str(event)]),
    ]


def sql():
    def run(dialect, text):
        with suppress(SkippedQuery):
            parse_table_usage(
                scrub(LoggedQuery(str(text).encode(errors="replace").decode()), dialect).shape, dialect
            )

    return run, [(dialect, TAG + text) for dialect, text, *_ in STATEMENTS]


def user_sql():
    def run(dialect, text):
        context = test_sql_guard.CONTEXTS[dialect]
        for is_query in (True, False):
            with suppress(UnsafeSql):
                checked = check_sql(str(text), context, is_query)
                break
        else:
            return
        # Putting a schema before each table must not change which tables are read.
        with suppress(UnsafeSql):
            assert check_sql(checked.text, context, is_query).tables == checked.tables

    table = "sales.orders"
    ordinary = test_sql_guard.cases(test_sql_guard.ORDINARY)
    refused = [
        (dialect, text)
        for dialect, (text, _) in test_sql_guard.cases(test_sql_guard.REFUSED)
        if len(text) < 200
    ]
    return run, [(dialect, text.format(t=table)) for dialect, text in ordinary + refused]


def texts():
    def cron(text):
        schedule = Schedule(cron=text, timezone="Europe/Paris")
        schedule.check()
        assert schedule.at_or_before(now := timezone.now()) <= now < schedule.after(now)

    def error(text):
        assert len(cleaned := clean_error(text)) <= MAX_ERROR_LENGTH and b"\0" not in cleaned.encode()

    def table(text):
        assert b"\0" not in str(TableName.parse(text).folded("snowflake")).encode()

    def template(text):
        validate_template(text, KINDS["run"])

    def run(name, text):
        with suppress(ValidationError):
            {each.__name__: each for each in (cron, error, table, template)}[name](str(text))

    return run, [
        *(
            ("cron", text)
            for text in ("30 6 * * MON-FRI", "*/5 1-3 L 2 *", "0 0 LW * 5#2", "0 0 29 2 5L", "@daily")
        ),
        *(("table", text) for text in ('a:b."c""d"', "`a.b.c`", "a.b.c.d")),
        *(("template", text) for pair in Report.objects.values_list("subject", "body") for text in pair),
        (
            "template",
            "{% if count > 1 and not job %}{{ count|floatformat:2 }}{% else %}{{ job|join:', ' }}{% endif %}",
        ),
        (
            "error",
            "postgres://etl:pw@db/x password='pw' Authorization: Bearer abcdefghij -u a:b <token>x</token>",
        ),
        (
            "error",
            '\x1b[31m-----BEGIN PRIVATE KEY-----\neyJabcdefgh.abcdefgh.a --db-password x pwd={x} secret: "y"',
        ),
    ]


def _read_of(shape, body):
    """Just the fields that Tocsin reads, those left out too, so that no change is spent on another."""
    return shape.model_validate(body).model_dump(mode="json", by_alias=True)


def _monitor_files():
    documented = re.findall(
        r"```yaml\n(montecarlo:.*?)```", (ROOT / "docs" / "monitors-as-code.md").read_text(), re.DOTALL
    )
    return [*map(Path.read_text, sorted((SAMPLES / "monitors").iterdir())), *documented]


TARGETS = {
    target.__name__: target
    for target in (intake, dbt, monitors, api, checks, tables, responses, files, sql, user_sql, texts)
}
