"""One table monitor with no typed number, on real PostgreSQL that real dbt loads for weeks.

dbt builds two copies of a project. One copy then has five incidents, and the other must stay quiet. To keep
the test short, dbt runs on the first day, in the middle and on the last days. On the other days the test
repeats dbt's statements: an insert for an incremental model, and a build and rename for a table.
"""

import os
import subprocess
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import pytest
import yaml

from tests.support.environments import environment
from tests.support.volume import work

pytestmark = [
    pytest.mark.vendor,
    pytest.mark.timeout(900),
    pytest.mark.parametrize("site", ["postgres"], indirect=True),
]
START, DAYS = datetime(2026, 3, 2, tzinfo=UTC), 28
COPIES = ("sales", "untouched")
INCREMENTAL = ("orders", "events")
TABLES = dict.fromkeys(("customers", "payments", "regions"), "id, day, id * 1.5 AS amount, 'a' AS note")


class Project:
    def __init__(self, folder, site):
        self.folder, self.site, url = folder, site, urlsplit(site.url)
        output = {"type": "postgres", "host": url.hostname, "port": url.port, "user": url.username}
        output |= {"password": url.password or "", "dbname": site.database, "schema": "sales", "threads": 2}
        self._write("profiles.yml", yaml.dump({"shop": {"target": "db", "outputs": {"db": output}}}))
        self._write("dbt_project.yml", yaml.dump({"name": "shop", "profile": "shop"}))
        macro = "{% macro generate_schema_name(name, node) %}{{ name }}{% endmacro %}"
        self._write("macros/schema.sql", macro)
        site.execute(
            "CREATE SCHEMA raw", "CREATE SCHEMA untouched", f"GRANT USAGE ON SCHEMA untouched TO {site.user}"
        )
        for copy in COPIES:
            site.execute(f"CREATE TABLE raw.{copy} (id serial, day integer)")
            for name in INCREMENTAL:
                newer = "{% if is_incremental() %} WHERE id > (SELECT max(id) FROM {{ this }}) {% endif %}"
                self.model(copy, name, f"SELECT * FROM raw.{copy} {newer}", "incremental")
            for name, columns in TABLES.items():
                self.model(copy, name, f"SELECT {columns} FROM raw.{copy}")

    def model(self, copy, name, sql, materialized="table"):
        config = f"config(schema='{copy}', alias='{name}', materialized='{materialized}')"
        self._write(f"models/{copy}_{name}.sql", f"{{{{ {config} }}}}\n{sql}")

    def deliver(self, day):
        """Raw rows arrive: about 1,000 on a weekday and 600 at the weekend."""
        rows = (600 if day % 7 > 4 else 1000) + day * 37 % 60 + (20_000 if day == 0 else 0)
        for copy in COPIES:
            self.site.execute(f"INSERT INTO raw.{copy} (day) SELECT {day} FROM generate_series(1, {rows})")

    def dbt(self, *arguments):
        dbt = environment("dbt-postgres", "dbt-core<1.12", "dbt-postgres") / "dbt"
        settings = {**os.environ, "DBT_SEND_ANONYMOUS_USAGE_STATS": "false"}
        done = subprocess.run(
            [dbt, "run", *arguments], cwd=self.folder, env=settings, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr

    def repeat_dbt(self):
        for copy in COPIES:
            for name in INCREMENTAL:
                newer = f"id > (SELECT max(id) FROM {copy}.{name})"
                self.site.execute(f"INSERT INTO {copy}.{name} SELECT * FROM raw.{copy} WHERE {newer}")
            for name, columns in TABLES.items():
                self.site.execute(
                    f"CREATE TABLE {copy}.{name}__dbt_tmp AS SELECT {columns} FROM raw.{copy}",
                    f"ALTER TABLE {copy}.{name} RENAME TO {name}__dbt_backup",
                    f"ALTER TABLE {copy}.{name}__dbt_tmp RENAME TO {name}",
                    f"DROP TABLE {copy}.{name}__dbt_backup",
                )

    def _write(self, name, text):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(text)


def test_one_monitor_catches_five_incidents_and_the_untouched_copy_stays_quiet(
    api, site, warehouse, hook, receiver, time_machine, tmp_path
):
    project = Project(tmp_path, site)

    def day_passes(day, load):
        """The load runs at 02:00. The hourly looks of the quiet afternoon are left out."""
        for hour in (0, 1, 2, 3, 4, 5, 6, 12, 23):
            time_machine.move_to(START + timedelta(days=day, hours=hour, minutes=30), tick=False)
            if hour == 2:
                project.deliver(day)
                load()
                site.report_writes()
            work(api)

    time_machine.move_to(START, tick=False)
    selection = {"databases": [{"name": site.database, "schemas": list(COPIES)}]}
    api.create("monitors/", name="Everything", audiences=[hook["id"]], table={"asset_selection": selection})
    for day in range(DAYS):
        day_passes(day, project.dbt if day in (0, 20) else project.repeat_dbt)
    assert receiver.types() == []

    def broken_load():
        half = "SELECT * FROM raw.sales WHERE id > (SELECT max(id) FROM {{ this }}) AND id % 2 = 0"
        project.model("sales", "orders", half, "incremental")
        project.model("sales", "customers", "SELECT id, day, id * 1.5 AS amount FROM raw.sales")
        project.model(
            "sales", "payments", "SELECT id, day, (id * 1.5)::text AS amount, 'a' AS note FROM raw.sales"
        )
        project.dbt("--exclude", "sales_events", "sales_regions")
        site.execute("DROP TABLE sales.regions")

    day_passes(DAYS, broken_load)
    assert receiver.types() == ["alert.opened"] * 5
    failures = [failure for body in receiver.bodies() for failure in body["data"]["failures"]]
    found = {
        failure["table"].partition(":")[2]: (failure["condition"], failure["error"]) for failure in failures
    }
    print(*(sentence for _, sentence in found.values()), sep="\n")
    expected = {
        "sales.events": ("table_freshness", "an update was due by 2026-03-30", "usually comes every day"),
        "sales.orders": ("table_volume", "added only 508 rows", "Mondays usually add"),
        "sales.customers": ("table_schema_change", "lost the column note (text)", "expected"),
        "sales.payments": ("table_schema_change", "column amount from numeric to text", "expected"),
        "sales.regions": ("table_schema_change", "was dropped", "expected"),
    }
    assert found.keys() == expected.keys()
    for table, (condition, happened, usual) in expected.items():
        assert found[table][0] == condition and happened in found[table][1] and usual in found[table][1]

    def mended_load():
        project.model(
            "sales", "orders", "SELECT * FROM raw.sales EXCEPT SELECT * FROM {{ this }}", "incremental"
        )
        for name, columns in TABLES.items():
            project.model("sales", name, f"SELECT {columns} FROM raw.sales")
        project.dbt()

    day_passes(DAYS + 1, mended_load)
    print(*(body["data"]["summary"] for body in receiver.bodies()[5:]), sep="\n")
    assert receiver.types()[5:] == ["alert.closed"] * 5
    assert {alert["status"] for alert in api.list("alerts/")} == {"recovered"}
