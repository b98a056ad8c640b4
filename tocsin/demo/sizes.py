"""Tables that grow when their jobs succeed, and the volume rules that watch them."""

from datetime import datetime
from random import Random
from typing import Any

from pipeline.volume import run_due_rules
from tocsin.demo.catalogue import PIPELINES, WAREHOUSE
from tocsin.demo.dbt_project import DBT_TABLES
from tocsin.demo.stage import Stage

MEASURED_EVERY_HOURS = 6
# Rows at the start, and rows that a run adds.
TABLES = {
    "raw:shop.orders": (2_140_000, 330),
    "raw:shop.order_items": (5_620_000, 870),
    "raw:shop.inventory": (910_000, 12_400),
    "raw:billing.payments": (2_050_000, 640),
    "raw:crm.customers": (386_000, 210),
    "analytics:web.sessions": (48_300_000, 21_000),
}
BYTES_A_ROW = 180
OTHER_TABLES = [
    *(table for pipeline in PIPELINES for table in pipeline.writes.split() if table not in TABLES),
    *DBT_TABLES,
]


class Sizes:
    def __init__(self, stage: Stage, random: Random) -> None:
        self.stage, self.random = stage, random
        self.rows = {table: rows for table, (rows, _) in TABLES.items()}
        self.rows |= {table: random.randrange(5_000, 900_000) for table in OTHER_TABLES}

    def grow(self, tables: list[str]) -> None:
        for table in tables:
            usual = TABLES[table][1] if table in TABLES else self.rows[table] / 500
            self.rows[table] += round(usual * self.random.uniform(0.7, 1.3))

    def report(self) -> None:
        events = []
        for table, rows in self.rows.items():
            place = dict(zip(("database", "schema", "name"), table.replace(":", ".").split("."), strict=True))
            volume = {"row_count": rows, "byte_count": rows * BYTES_A_ROW}
            events.append({"relational_asset": {"metadata": place, "volume": volume}})
        self.stage.call(WAREHOUSE, "POST", "/ingest/v1/metadata", {"events": events})
        self.stage.settle()
        run_due_rules(self.stage.ids[WAREHOUSE])  # type: ignore[arg-type]
        self.stage.settle()


def add_volume_rules(stage: Stage, start: datetime) -> None:
    minutes = MEASURED_EVERY_HOURS * 60

    def add(name: str, table: str, audience: str, condition: dict[str, Any], **fields: Any) -> None:
        schedule = {"interval_minutes": minutes, "start_time": start.isoformat()}
        volume = {
            "warehouse": WAREHOUSE,
            "table": table,
            "alert_conditions": [condition],
            "schedule": schedule,
        }
        stage.create("monitors/", name=name, audiences=[stage.ids[audience]], volume=volume, **fields)

    growth = {"type": "growth_volume", "threshold_lookback_minutes": minutes}
    add(
        "Payments keep arriving", "raw:billing.payments", "Finance data",
        {**growth, "operator": "LT", "threshold_value": 500},
        priority="P2", domain=stage.ids["Finance"],
    )  # fmt: skip
    add(
        "Orders grow as usual", "raw:shop.orders", "Platform team",
        {
            **growth, "baseline_agg_function": "AVG", "number_of_agg_periods": 8,
            "min_buffer_value": 60, "min_buffer_modifier_type": "PERCENTAGE",
            "max_buffer_value": 60, "max_buffer_modifier_type": "PERCENTAGE",
        },
        priority="P3",
    )  # fmt: skip
    add(
        "Customers are all there", "raw:crm.customers", "Platform team",
        {"type": "absolute_volume", "operator": "LT", "threshold_value": 380_000},
        priority="P3",
    )  # fmt: skip
