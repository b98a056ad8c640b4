"""The keys by which a query names the job that ran it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from access.text import printable

_DBT_NODE = ("dbt_node_id", "model_id", "node_id")
_DBT_NAME = ("dbt_model", "dbt_model_name", "model_name", "node_name")
# By scheme: the keys of the job, of the task and of the connection. The first scheme that names a job wins.
KEYS: dict[str, tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]]] = {
    "job": (("mcd_job_id",), ("mcd_task_id",), ()),
    "dbt_cloud_job": (("dbt_cloud_job_id",), _DBT_NODE + _DBT_NAME, ()),
    "dbt_run": (("dbt_cloud_run_id", "dbt_invocation_id", "invocation_id"), _DBT_NODE + _DBT_NAME, ()),
    "airflow": (
        ("dag_id", "dag", "dag_name", "airflow_dag", "airflow_dag_id"),
        ("task_id", "task", "task_name", "airflow_task", "airflow_task_id"),
        ("airflow_env",),
    ),
    "data_factory": (("adf_pipeline_name",), ("adf_activity_name",), ("mc_integration_name",)),
    "dbt_node": (
        _DBT_NODE + _DBT_NAME,
        _DBT_NODE + _DBT_NAME,
        ("dbt_target", "dbt_target_name", "target_name"),
    ),
}


class Tag(NamedTuple):
    scheme: str  # a key of KEYS, or `malformed`
    job: str = ""
    task: str = ""
    connection: str = ""  # an integration's name, or dbt's target
    resource: str = ""  # an integration's id


def tag_from(fields: Mapping[str, Any]) -> Tag | None:
    """Keeps nothing but the keys that it knows, in any letter case."""
    told = {
        str(key).lower(): printable(str(value))[:2000]
        for key, value in fields.items()
        if isinstance(value, str | int) and value != ""
    }
    for scheme, keys in KEYS.items():
        job, task, connection = (next((told[key] for key in group if key in told), "") for group in keys)
        if job:
            return Tag(scheme, job, task, connection, told.get("mcd_resource_id", ""))
    return Tag("malformed") if "mcd_task_id" in told else None
