"""One table monitor on a large warehouse: a look at real PostgreSQL, and judging months of history.

It judges a tenth of the 100,000 tables of the target, unless it is given `--whole`.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any

import psycopg

from benchmarks.harness import (
    SMALL,
    admin_driver,
    in_own_process,
    load_django,
    peak_megabytes,
    print_table,
    seconds,
)
from tests.support.databases import create_database, drop_database
from tests.support.postgres import Postgres

REAL_TABLES, CHANGED, SCHEMAS = (200, 10, 2) if SMALL else (10_000, 100, 20)
JUDGED = 200 if SMALL else 100_000 if "--whole" in sys.argv else 10_000
STALE, DAYS = min(1000, JUDGED // 10), 120
DAY, HOUR = timedelta(days=1), timedelta(hours=1)


def run(what: str, warehouse: dict[str, Any], at: datetime) -> list[object]:
    """Times the task that a worker would run at this time."""
    import time_machine
    from django.db.models import Sum

    from audiences.models import Delivery
    from lineage.models import WarehouseUsage
    from monitors.models import TableResult
    from pipeline import scheduled_monitors

    def totals() -> tuple[int, int]:
        return WarehouseUsage.objects.aggregate(n=Sum("queries"))["n"] or 0, Delivery.objects.count()

    def timed() -> list[object]:
        before, commit, commits = totals(), scheduled_monitors.store_findings, [0.0]

        def timed_commit(*arguments: Any) -> Any:
            began = time.perf_counter()
            outdated = commit(*arguments)
            commits.append(time.perf_counter() - began)
            return outdated

        scheduled_monitors.store_findings = timed_commit  # type: ignore[assignment]
        with time_machine.travel(at):
            wall, cpu = time.perf_counter(), time.process_time()
            scheduled_monitors.run_due_rules(warehouse["id"])
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        queries, messages = (now - then for now, then in zip(totals(), before, strict=True))
        written = TableResult.objects.filter(rule__warehouse=warehouse["id"], judged_at__gte=at).count()
        figures = [f"{wall:.1f}", f"{cpu:.1f}", f"{max(commits):.2f}", f"{peak_megabytes():.0f}"]
        return [what, *figures, f"{queries:,}", f"{written:,}", messages]

    return in_own_process(timed)


def watch(api: Any, warehouse: dict[str, Any]) -> dict[str, Any]:
    keys = {"warehouse": warehouse["id"], "asset_selection": {}}
    audience = api.audience("team@example.com")
    return api.create("monitors/", name=warehouse["name"], audiences=[audience["id"]], table=keys)


@contextmanager
def postgres_database() -> Iterator[str]:
    if server := os.environ.get("TEST_DATABASE_URL"):
        url = create_database(server)
        yield url
        drop_database(url)
    else:
        with Postgres() as own:
            yield create_database(own.url)


def execute(url: str, statements: list[str]) -> None:
    # A connection reports its writes to the statistics when it closes.
    with psycopg.connect(url, autocommit=True) as connection:
        for start in range(0, len(statements), 200):
            connection.execute("; ".join(statements[start : start + 200]))


def create_tables(url: str) -> list[str]:
    names = [f"s{number % SCHEMAS}.t{number}" for number in range(REAL_TABLES)]
    columns = ", ".join(f"n AS c{number}" for number in range(10))
    execute(url, [f"CREATE SCHEMA s{number}" for number in range(SCHEMAS)])
    execute(url, [f"CREATE TABLE {name} AS SELECT {columns} FROM generate_series(1, 20) n" for name in names])
    return names


def look_at_postgres(api: Any) -> Iterator[list[object]]:
    from django.utils import timezone

    with postgres_database() as url:
        names = create_tables(url)
        warehouse = api.create("warehouses/", name="Real", type="postgres", url=url)
        watch(api, warehouse)
        now = timezone.now()
        yield run(f"First look at {REAL_TABLES:,} PostgreSQL tables, counting all", warehouse, now)
        execute(url, [f"INSERT INTO {name} SELECT * FROM {name}" for name in names[:CHANGED]])
        yield run(f"Next look, {CHANGED} of them changed", warehouse, now + 2 * HOUR)
        yield run("Next look, none changed", warehouse, now + 4 * HOUR)


def fill_history(warehouse_id: str, last_load: datetime) -> list[object]:
    """Each table has had one load a day, as hourly looks would have stored it."""
    from django.db import connection, transaction

    from lineage.models import Table, TableState, Warehouse
    from lineage.names import TableName
    from lineage.tables import get_or_create_tables

    pk, adapt = Warehouse.objects.get(pk=warehouse_id).pk, connection.ops.adapt_datetimefield_value
    get_or_create_tables([TableName("shop", "marts", f"t{n}", pk) for n in range(JUDGED)], reported=True)
    tables, days, rows = Table.objects.filter(warehouse=pk), [], 10**6
    tables.update(type="table", sees_writes=True, looked_at=last_load + HOUR, stored_at=last_load)
    Warehouse.objects.filter(pk=pk).update(stored_at=last_load)
    states = (
        TableState(table_id=each, columns=[["id", "integer"]]) for each in tables.values_list("pk", flat=True)
    )
    TableState.objects.bulk_create(states, batch_size=2000)
    for at in (last_load - back * DAY for back in reversed(range(DAYS))):
        rows += (3000 if at.weekday() > 4 else 5000) + at.toordinal() * 7919 % 400
        days.append((adapt(at), adapt(at - HOUR), rows))
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute(
            "CREATE TEMPORARY TABLE days AS SELECT at, since, bytes AS size FROM lineage_measurement LIMIT 0"
        )
        cursor.executemany("INSERT INTO days VALUES (%s, %s, %s)", days)
        # Day by day, as they would have arrived, so that one table's rows lie far apart.
        cursor.execute(
            'INSERT INTO lineage_measurement (table_id, at, since, "rows", "change") '
            "SELECT t.id, d.at, d.since, d.size, 'write' FROM days d CROSS JOIN lineage_table t "
            "WHERE t.database = 'shop'"
        )
        cursor.execute("ANALYZE")
    return []


def judge_history(api: Any, pages: list[list[object]]) -> Iterator[list[object]]:
    from django.test import Client
    from django.utils import timezone

    from access.models import User
    from alerts.models import Alert
    from lineage.looks.records import note_stored
    from lineage.models import Table

    warehouse = api.create("warehouses/", name="Large", type="snowflake")
    monitor, now = watch(api, warehouse), timezone.now()
    in_own_process(lambda: fill_history(warehouse["id"], now - HOUR))
    yield run(f"Judging {JUDGED:,} tables with {DAYS} days of history", warehouse, now)
    yield run("Next run, none changed", warehouse, now + 2 * HOUR)
    tables = Table.objects.filter(warehouse=warehouse["id"])
    stale = list(tables.values_list("pk", flat=True)[:STALE])
    tables.filter(pk__in=stale).update(looked_at=now + DAY + 5 * HOUR)
    note_stored(warehouse["id"], stale)
    yield run(f"Next run, {STALE:,} of them stale", warehouse, now + DAY + 5 * HOUR)
    alert, client = Alert.objects.get(), Client()
    assert alert.failure_count == STALE, alert.failure_count
    client.force_login(User.objects.get())
    for name, path in {
        "The monitor's page": f"/monitors/{monitor['id']}/",
        "Its passing results": f"/monitors/{monitor['id']}/?state=passing",
        f"The alert of {STALE:,} tables": alert.get_absolute_url(),
    }.items():
        assert client.get(path).status_code == 200
        pages.append([name, f"{1000 * seconds(lambda path=path: client.get(path), 5):.0f}"])  # type: ignore[misc]
    for path in ("monitors/", f"monitors/{monitor['id']}/", f"monitors/{monitor['id']}/results/"):
        took = seconds(lambda path=path: api.get(path), 5)  # type: ignore[misc]
        pages.append([f"GET {path.replace(monitor['id'], '{id}')}", f"{1000 * took:.0f}"])


def main() -> None:
    load_django()
    api, pages = admin_driver(), list[list[object]]()
    header = [
        "Work", "Seconds", "CPU seconds", "Longest commit, s", "Peak MB", "Warehouse queries",
        "Results written", "Messages",
    ]  # fmt: skip
    print_table(header, [*look_at_postgres(api), *judge_history(api, pages)])
    print_table([f"Page, with {JUDGED:,} tables", "Milliseconds"], pages)


if __name__ == "__main__":
    main()
