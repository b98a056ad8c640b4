"""Failures a second, counted once stored, matched and grouped, beside Alerta's stored alerts."""

import json
import re
import secrets
import sqlite3
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import httpx
import psycopg

from benchmarks.harness import SMALL, load_django, print_table, real_server
from tests.support.databases import create_database
from tests.support.postgres import Postgres
from tests.support.samples import SAMPLES, read_lines

SECONDS = 3 if SMALL else 10
ERROR = 'duplicate key value violates unique constraint "orders_pkey"'
FAILURE = {
    "job_source_id": "job-@JOB@",
    "run_source_id": "run-@N@",
    "status": "failed",
    "event_time": "2026-03-01T02:00:00Z",
    "error": {"message": ERROR},
}
ALERT = {
    "resource": "job-@JOB@",
    "event": "failed",
    "environment": "Production",
    "service": ["etl"],
    "severity": "major",
    "value": "run-@N@",
    "text": ERROR,
}


def post_for(
    seconds: int, url: str, event: Any, *, key: str = "", size: int = 1, wrap: bool = False, pause: float = 0
) -> int:
    """Posts over 16 connections, and returns the number of requests that succeeded."""
    with tempfile.NamedTemporaryFile("w") as template:
        head, tail = ('{"events": [', "]}") if wrap else ("", "")
        print(head, json.dumps(event), tail, sep="\n", file=template, flush=True)
        script, first = Path(__file__).with_name("load.lua"), time.time_ns() // 1000 % 10**12
        options = ["-t1", "-c16", f"-d{seconds}s", "--timeout=30s", "-s", str(script)]
        login = ["-H", f"Authorization: Bearer {key}"] if key else []
        command = ["wrk", *options, *login, url, "--", template.name, str(size), str(first), str(int(pause))]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    sent, refused = re.findall(r"(\d+) requests in", report), re.findall(r"3xx responses: (\d+)", report)
    return int(sent[0]) - sum(map(int, refused))


def alerta_rate(postgres_url: str) -> float:
    from benchmarks.peers import alerta

    with alerta(create_database(postgres_url)) as url:
        post_for(1, f"{url}/alert", ALERT)
        rate = post_for(SECONDS, f"{url}/alert", ALERT) / SECONDS
        assert httpx.get(f"{url}/alerts/count", trust_env=False).json()["total"]
        return rate


def require_password(postgres: Postgres) -> str:
    """As Debian's PostgreSQL does over TCP. It matters to Alerta, which connects for each request."""
    password = secrets.token_hex(16)
    with psycopg.connect(postgres.url) as database:
        database.execute(f"ALTER USER postgres PASSWORD '{password}'")
    (postgres.data / "pg_hba.conf").write_text("host all all 127.0.0.1/32 scram-sha-256\n")
    postgres.restart()
    return postgres.url.replace("@", f":{password}@")


def stored(server: Any, query: str) -> int:
    url = server.env["DATABASE_URL"]
    with closing(
        psycopg.connect(url) if url else sqlite3.connect(server.home / "tocsin.sqlite3")
    ) as database:
        return database.execute(query).fetchone()[0]


def tocsin_rate(
    server: Any, path: str, event: Any, key: str, seconds: int = SECONDS, **options: Any
) -> float:
    """The clock runs until the inbox is empty."""
    grouped = "SELECT count(*) FROM alerts_alertfailure"
    before, start = stored(server, grouped), time.perf_counter()
    post_for(seconds, server.url + path, event, key=key, **options)
    while server.api.get("status/")["inbox"]:
        time.sleep(0.1)
    elapsed = time.perf_counter() - start
    return (stored(server, grouped) - before) / elapsed


def airflow_failure() -> Any:
    events = read_lines(SAMPLES / "airflow" / "openlineage.jsonl")
    event = next(e for e in events if e["eventType"] == "FAIL" and e["job"]["name"].endswith("clean_charges"))
    airflow = event["run"]["facets"]["airflow"]
    airflow["dag"]["dag_id"], airflow["dagRun"]["run_id"] = "dag-@JOB@", "run-@N@"
    return event


def measure(database_url: str) -> dict[str, float]:
    with real_server(database_url) as server:
        api = server.api
        one, many, airflow = api.integration(), api.integration(), api.integration("airflow")
        for integration in (one, airflow):
            api.monitor(integration)
        jobs = [
            {
                "etl_asset": {
                    "job_source_id": f"job-{n}",
                    "name": f"job-{n}",
                    "properties": [{"key": f"team:{n}"}],
                }
            }
            for n in range(1000)
        ]
        for integration in (one, many):
            api.push(integration, "/ingest/v1/etl/metadata", {"events": jobs})

        def runs(integration: Any, **options: Any) -> float:
            return tocsin_rate(
                server, "/ingest/v1/etl/runs", FAILURE, integration["key"], wrap=True, **options
            )

        runs(one, seconds=1)
        rates = {"singly": runs(one), "batches": runs(one, size=100, seconds=2)}
        rates["openlineage"] = tocsin_rate(server, "/api/v1/lineage", airflow_failure(), airflow["key"])
        for n in range(0 if SMALL else 2000):
            api.monitor(many, selection={"filters": [{"type": "JOB_TAG", "job_tags": [f"team:{n}"]}]})
        runs(many, seconds=1)
        rates["monitors"] = runs(many)
        return rates


def main() -> None:
    load_django(migrate=False)
    with Postgres(fsync="on") as postgres:
        trusted_peer = alerta_rate(postgres.url)
        url = require_password(postgres)
        peer, results = alerta_rate(url), [measure(""), measure(create_database(url))]

    def row(label: str, name: str, target: str) -> list[str]:
        return [
            label,
            *(f"{rates[name]:,.0f}/s ({rates[name] / peer:.0f}×)" for rates in results),
            f"{peer:.0f}/s",
            target,
        ]

    shares = [f"{rates['monitors'] / rates['singly']:.0%} of the rate with one" for rates in results]
    print_table(
        ("Throughput", "SQLite", "PostgreSQL", "Alerta", "Target"),
        [
            row("Failures posted singly", "singly", "10×"),
            row("In batches of 100", "batches", "30× and 40×"),
            row("Airflow's OpenLineage failures, singly", "openlineage", ""),
            ["Singly, with 2,000 monitors on tag rules", *shares, "", "70%"],
            ["Alerta, if PostgreSQL asks it for no password", "", "", f"{trusted_peer:.0f}/s", ""],
        ],
    )


if __name__ == "__main__":
    main()
