"""Run by the Python that has pycarlo: sends one kind of lineage, as its users would."""

import sys
from datetime import UTC, datetime

from pycarlo.core import Client, Session
from pycarlo.features.ingestion import AssetRef, EtlAsset, EtlRunEvent, IngestionService
from pycarlo.features.ingestion.models import LineageAssetRef, LineageEvent, QueryLogEntry

url, key, integration, warehouse, *steps = sys.argv[1:]
key_id, secret = key.split(":")
service = IngestionService(Client(Session(mcd_id=key_id, mcd_token=secret, scope="Ingestion", endpoint=url)))
now = datetime.now(UTC)
tables = {
    "inputs": [AssetRef(asset_type="TABLE", role="INPUT", fully_qualified_name="raw.billing.charges")],
    "outputs": [
        AssetRef(asset_type="TABLE", role="OUTPUT", fully_qualified_name="staging.billing.charges_clean")
    ],
}
QUERY = """-- {"mcd_job_id": "my-pipeline", "mcd_task_id": "my-task"}
INSERT INTO analytics.public.daily_revenue
SELECT day, sum(amount) FROM raw.billing.charges GROUP BY day;"""


def table(name):
    return LineageAssetRef(type="TABLE", database="analytics", schema="public", name=name)


for step in steps:
    match step:
        case "job" | "static":
            job = EtlAsset(
                job_source_id="my-pipeline", name="my-pipeline", **(tables if step == "static" else {})
            )
            service.send_etl_metadata(integration, "custom-etl-connector", [job])
        case "runtime":
            run = EtlRunEvent(
                job_source_id="my-pipeline",
                run_source_id="1",
                status="success",
                event_time=now.isoformat(),
                **tables,
            )
            service.send_etl_runs(integration, "custom-etl-connector", [run])
        case "query":
            service.send_query_logs(
                warehouse, "snowflake", [QueryLogEntry(start_time=now, end_time=now, query_text=QUERY)]
            )
        case "tables":
            service.send_lineage(
                warehouse,
                "snowflake",
                [LineageEvent(destination=table("board"), sources=[table("daily_revenue")])],
            )
