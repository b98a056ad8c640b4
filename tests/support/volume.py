"""Makes warehouses and volume rules through the API, and runs them in this process."""

from itertools import count

from pipeline.scheduled_monitors import queue_due_rules
from tests.support.driver import run_queued_tasks

ORDERS = "shop:public.orders"
_numbers = count(1)


def size(operator, value):
    return {"type": "absolute_volume", "operator": operator, "threshold_value": value}


def growth(operator, value, minutes, **keys):
    given = {"operator": operator, "threshold_value": value, "threshold_lookback_minutes": minutes}
    return {"type": "growth_volume", **given, **keys}


def add_warehouse(api, type="snowflake", **fields):
    return api.create("warehouses/", **{"name": f"{type}-{next(_numbers)}", "type": type, **fields})


def add_rule(api, warehouse, condition, *audiences, monitor=None, **keys):
    """`monitor` has the fields that every monitor has; the other keywords are the rule's own."""
    volume = {"warehouse": warehouse["id"], "alert_conditions": [condition], **keys}
    fields = {"name": f"rule-{next(_numbers)}", "audiences": [a["id"] for a in audiences], **(monitor or {})}
    return api.create(
        "monitors/", volume=volume if "tables" in keys else {"table": ORDERS, **volume}, **fields
    )


def sizes_body(rows=None, table=ORDERS, bytes=None):
    database, _, rest = table.partition(":")
    schema, _, name = rest.partition(".")
    asset = {
        "type": "TABLE",
        "metadata": {"database": database, "schema": schema, "name": name},
        "volume": {"row_count": rows, "byte_count": bytes},
    }
    return {"event_type": "METADATA", "events": [{"relational_asset": asset}]}


def push_size(api, warehouse, rows=None, **options):
    api.push(warehouse, "/ingest/v1/metadata", sizes_body(rows, **options))


def work(api):
    """What the workers would do at this moment. Returns the number of tasks."""
    queue_due_rules()
    tasks = run_queued_tasks("tocsin")
    api.settle()
    return tasks


def run(api, rule):
    api.expect(202, "POST", f"monitors/{rule['id']}/run/")
    work(api)


def run_now(api, rule):
    """Returns the rule after its run."""
    run(api, rule)
    return api.get(f"monitors/{rule['id']}/")
