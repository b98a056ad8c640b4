"""10,000 volume rules, each on its own table with 90 days of hourly measurements, all due at once."""

import time
from datetime import datetime, timedelta
from functools import partial
from itertools import cycle
from typing import Any

from benchmarks.harness import SMALL, admin_driver, in_own_process, load_django, peak_megabytes, print_table

RULES, HOURS = (500 if SMALL else 10_000), 90 * 24


def conditions() -> list[dict[str, Any]]:
    """Tables grow by 10 rows an hour, so one kind in ten breaches."""
    from tests.support.volume import growth, size

    baseline = {"type": "growth_volume", "threshold_lookback_minutes": 1440, "min_buffer_value": 20}
    return [
        size("GT", 10**6),
        size("LT", 100),
        growth("EQ", 0, 1440),
        growth("LT", 61, 360),
        growth("GT", 10**6, 89 * 1440),
        growth("LT", 5, 7 * 1440, baseline_agg_function="AVG"),
        growth("LT", 5, 1440, baseline_agg_function="MIN"),
        growth("GT", 50, 7 * 1440, baseline_agg_function="MAX"),
        {**baseline, "baseline_agg_function": "AVG", "number_of_agg_periods": 7},
        {**baseline, "baseline_agg_function": "MIN", "number_of_agg_periods": 88},
    ]


def fill() -> None:
    from django.db import connection, transaction
    from django.utils import timezone

    from access.models import User
    from common.chunks import in_chunks
    from lineage.models import Warehouse
    from monitors.kinds.volume.spec import VolumeSpec
    from monitors.models import Monitor, MonitorAudience
    from monitors.scheduled.editing import build_rule, store_rules
    from tests.support.volume import add_warehouse

    api = admin_driver()
    add_warehouse(api)
    user, audience, warehouse = User.objects.get(), api.audience("team@example.com"), Warehouse.objects.get()
    monitors = Monitor.objects.bulk_create(Monitor(type="volume", name=f"rule {n}") for n in range(RULES))
    MonitorAudience.objects.bulk_create(
        MonitorAudience(monitor=m, audience_id=audience["id"]) for m in monitors
    )
    rules = [
        build_rule(user, VolumeSpec(table=f"shop:sales.t{number}", alert_conditions=[condition]), monitor)
        for number, (monitor, condition) in enumerate(zip(monitors, cycle(conditions())))
    ]
    for chunk in in_chunks(rules):
        store_rules(user, chunk)
    start = timezone.now() - timedelta(hours=HOURS - 1)
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("CREATE TEMPORARY TABLE hours AS SELECT at, bytes AS size FROM lineage_measurement")
        cursor.executemany(
            "INSERT INTO hours VALUES (%s, %s)",
            [
                (connection.ops.adapt_datetimefield_value(start + timedelta(hours=n)), 1000 + 10 * n)
                for n in range(HOURS)
            ],
        )
        # Hour by hour, as they would have arrived, so that one table's rows lie far apart.
        cursor.execute(
            'INSERT INTO lineage_measurement (table_id, at, "rows") '
            "SELECT t.id, h.at, h.size FROM hours h CROSS JOIN lineage_table t"
        )
        cursor.execute("ANALYZE")
    connection.close()
    assert warehouse.scheduled_rules.count() == RULES


def run(newest: datetime) -> list[object]:
    import time_machine

    from lineage.models import Warehouse
    from monitors.models import ScheduledRule
    from pipeline.scheduled_monitors import run_due_rules

    # Filling takes minutes, which must not make the newest measurement too old.
    with time_machine.travel(newest):
        ScheduledRule.objects.update(requested_at=newest)
        start = time.perf_counter()
        run_due_rules(Warehouse.objects.get().pk)
        elapsed = time.perf_counter() - start
    counts = [ScheduledRule.objects.filter(state=state).count() for state in ("passing", "breached")]
    assert counts == [RULES * 9 // 10, RULES // 10], counts
    return [f"{RULES:,}", f"{RULES * HOURS:,}", f"{counts[1]:,}", f"{elapsed:.1f}", f"{peak_megabytes():.0f}"]


def main() -> None:
    load_django()
    from lineage.models import Measurement

    in_own_process(fill)
    newest = Measurement.objects.latest("pk").at + timedelta(seconds=1)
    runs = {"First": newest, "Next": newest + timedelta(minutes=1)}
    header = ["Run", "Rules", "Measurements", "Breached", "Seconds", "Peak MB"]
    print_table(header, [[name, *in_own_process(partial(run, at))] for name, at in runs.items()])


if __name__ == "__main__":
    main()
