"""What goes wrong during the week, and what people do about it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Incident:
    """Every run of `job` that ends between `since` and `until` hours ago fails at `step`."""

    job: str
    step: str
    since: float
    until: float
    error: str
    # Minutes after the first failure, who, and their change to the alert.
    responses: list[tuple[int, str, dict[str, Any]]] = field(default_factory=list)
    status: str = "failed"  # or one of dbt's, or `slow` for a step that succeeds an hour late


ACKNOWLEDGE = {"status": "acknowledged"}

INCIDENTS = [
    Incident(
        "orders_ingest", "extract_orders", 141, 139,
        'psycopg.OperationalError: connection to server at "shop-replica" failed: FATAL: '
        "the database system is in recovery mode",
        [
            (4, "platform-oncall", ACKNOWLEDGE),
            (12, "platform-oncall", {"comment": "The replica is restarting. The next runs should catch up."}),
        ],
    ),
    Incident(
        "customers_sync", "export_accounts", 118, 112,
        "requests.exceptions.HTTPError: 429 Client Error: Too Many Requests. The daily API quota is used up.",
        [(35, "platform-oncall",
          {"status": "expected", "comment": "A one-off CRM migration used the quota."})],
    ),
    Incident(
        "nightly_build", "fct_revenue", 120, 96,
        "Database Error in model fct_revenue (models/marts/fct_revenue.sql)\n  000904 (42000): "
        "SQL compilation error: invalid identifier 'P.CURRENCY_CODE'",
        [
            (22, "analytics-engineer", {"status": "in_progress"}),
            (
                95,
                "analytics-engineer",
                {"status": "fixed", "comment": "The column was renamed to currency. Model updated."},
            ),
        ],
        "error",
    ),
    Incident(
        "sessionize_events", "sessionize", 78, 72,
        "org.apache.spark.SparkException: Job aborted due to stage failure: "
        "ExecutorLostFailure (executor 7 exited). Reason: spot instance was reclaimed.",
        [(26, "platform-oncall", ACKNOWLEDGE)],
    ),
    Incident(
        "fx_rates", "fetch_rates", 72, 48,
        "httpx.ReadTimeout: the rates service did not answer within 30 seconds",
        [
            (
                50,
                "finance-oncall",
                {
                    "status": "no_action_needed",
                    "comment": "Yesterday's rates apply when today's are missing.",
                },
            )
        ],
    ),
    Incident(
        "orders_ingest", "validate", 50, 49,
        "ValidationError: 3 of 4,118 orders have a negative quantity",
    ),
    Incident("inventory_snapshot", "wait_for_files", 96, 72, "", status="slow"),
    Incident("legacy_ftp_export", "upload", 168, 0, "ftplib.error_perm: 530 Login incorrect."),
    Incident(
        "recommendations_refresh", "train", 24, 0,
        "java.lang.OutOfMemoryError: Java heap space\n"
        "\tat org.apache.spark.ml.recommendation.ALS.fit(ALS.scala:722)",
    ),
    Incident(
        "support_tickets_sync", "fetch_tickets", 12, 0,
        "requests.exceptions.HTTPError: 503 Server Error: Service Unavailable. "
        "The help desk is down for maintenance.",
    ),
    Incident(
        "nightly_build", "unique_fct_orders_order_id", 24, 0,
        "Got 37 results, configured to fail if != 0",
        [
            (
                5,
                "analytics-engineer",
                {
                    "status": "in_progress",
                    "assignee": "analytics-engineer",
                    "comment": "The duplicates are split shipments. Fixing the join.",
                },
            )
        ],
        "fail",
    ),
    Incident(
        "nightly_build", "not_null_dim_customers_email", 72, 0,
        "Got 12 results, configured to warn if != 0",
        status="warn",
    ),
    Incident(
        "payments_sync", "fetch_charges", 6, 0,
        'Traceback (most recent call last):\n  File "/opt/airflow/dags/payments_sync.py", line '
        "48, in fetch_charges\n"
        "    page = client.charges.list(created_after=cursor)\n"
        "AuthenticationError: 401 Unauthorized: the API key has expired",
        [(25, "finance-oncall", {"comment": "The provider's key expired. Its owner is making a new one."})],
    ),
    Incident(
        "ledger_reconcile", "check_totals", 4, 0,
        "AssertionError: 1,284 orders have no payment. Orders total 96,310.40 and payments 0.00.",
    ),
]  # fmt: skip
