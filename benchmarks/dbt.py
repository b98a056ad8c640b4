"""What a large dbt project costs: owner notices in the drain, a 100 MB manifest, and the wrapper itself."""

import json
import os
import subprocess
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from uuid import uuid4

import psutil

from benchmarks.harness import SMALL, admin_driver, load_django, print_table, real_server, seconds
from tests.support.samples import SAMPLES, dbt_artifacts, read_lines
from tocsin.client.dbt.artifacts import FILES, excerpt, read_artifact

NODES, OWNERS, MANIFEST_MB = (1000, 100, 20) if SMALL else (5000, 100, 100)
RESULTS_A_REPORT = 25


def write_project(folder: Path, nodes: int) -> None:
    """The sample project's artifacts, with one of its models copied, documented and chained `nodes` times."""
    artifacts = dbt_artifacts("01_all_green")
    manifest, results = artifacts["manifest"], artifacts["run_results"]["results"]
    model = manifest["nodes"]["model.shop.orders"]
    result = next(each for each in results if each["unique_id"] == model["unique_id"])
    column = next(iter(model["columns"].values())) | {"description": "What this column holds. " * 4}
    sql = "select id, amount from somewhere\n" * 60
    columns = (MANIFEST_MB * 2**20 // nodes - len(json.dumps(model)) - 2 * len(sql)) // len(
        json.dumps(column)
    )
    model.update(columns={f"c{n}": column for n in range(columns)}, raw_code=sql, compiled_code=sql)
    for n in range(OWNERS):
        manifest["groups"][f"group.shop.g{n}"] = {"name": f"g{n}", "owner": {"email": f"g{n}@example.com"}}
    for n in range(nodes):
        named = {
            "unique_id": f"model.shop.m{n}",
            "name": f"m{n}",
            "alias": f"m{n}",
            "group": f"g{n % OWNERS}",
        }
        parents = {"nodes": [f"model.shop.m{n // 2}"] if n else []}
        manifest["nodes"][named["unique_id"]] = {**model, **named, "depends_on": parents}
        results.append({**result, "unique_id": named["unique_id"]})
    for field, artifact in artifacts.items():
        (folder / FILES[field]).write_text(json.dumps(artifact))


def drain_rows(folder: Path) -> list[tuple[str, str, int]]:
    from audiences.models import Delivery
    from pipeline.drain import drain_once

    api = admin_driver()
    key = api.integration("dbt-core")["key"]
    manifest, run_results = (read_artifact(folder / FILES[field]) for field in ("manifest", "run_results"))

    def drained(path: str, invocation: dict[str, str], **fields: Any) -> float:
        told = {"job": "nightly", "project": "shop", **fields}
        told["invocation"] = {**invocation, "at": datetime.now(UTC).isoformat()}
        api.expect(202, "POST", f"/ingest/v1/dbt/{path}", told, key=key)
        started = time.process_time()
        drain_once()
        return time.process_time() - started

    def run(statuses: list[str]) -> tuple[str, str, int]:
        api.expect(200, "PATCH", "settings/", {"model_notifications": statuses})
        invocation, spent = {"id": str(uuid4()), "started_at": datetime.now(UTC).isoformat()}, 0.0
        Delivery.objects.all().delete()
        for start in range(0, len(run_results["results"]), RESULTS_A_REPORT):
            results = run_results["results"][start : start + RESULTS_A_REPORT]
            part = excerpt(manifest, [result["unique_id"] for result in results])
            spent += drained("progress", invocation, results=results, excerpt=part)
        ending = {"manifest": manifest, "run_results": run_results, "ending": {"failed": False}}
        spent += drained("artifacts", invocation, **ending)
        return ", ".join(statuses) or "off", f"{spent:.2f} s", Delivery.objects.count()

    run([])
    return [run([]), run(["fails"]), run(["success", "fails"])]


def client_rows(folder: Path) -> list[tuple[str, str]]:
    from tests.support.server import TOCSIN

    program = folder / "dbt"
    first = read_lines(SAMPLES / "dbt" / "runs" / "01_all_green" / "log.jsonl")[0]
    log = json.dumps({"info": first["info"] | {"invocation_id": "ID"}})
    program.write_text(
        f"#!/bin/sh\necho '{log}' | sed s/ID/$$/ > \"${{DBT_LOG_PATH:-.}}/dbt.log\"\nsleep 1\n"
    )
    program.chmod(0o755)
    (folder / "dbt_project.yml").write_text("name: shop\n")
    with real_server() as server:
        key = server.api.integration("dbt-core")["key"]
        path = f"{folder}{os.pathsep}{os.environ['PATH']}"
        env = {**server.env, "TOCSIN_KEY": key, "TOCSIN_SPOOL": str(folder / "spool"), "PATH": path}

        def timed(*command: str, repeat: int = 5) -> float:
            return seconds(
                lambda: subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True), repeat
            )

        added = timed(*TOCSIN, "dbt", "--job", "wrapped", "--", "build") - timed(str(program))
        upload = timed(*TOCSIN, "import-dbt", ".", "--job", "imported", repeat=1)
        recorded = upload + seconds(server.api.settle)
        assert len(server.api.list("runs/")) == 6
        family = psutil.Process(server.process.pid).children(recursive=True)
        statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in family]
        peak = max(int(status.split("VmHWM:")[1].split()[0]) for status in statuses) / 2**10
    size = (folder / FILES["manifest"]).stat().st_size / 2**20
    return [
        ("`tocsin dbt`: time added around dbt", f"{added:.2f} s"),
        (
            f"`tocsin import-dbt`, {size:.0f} MB manifest of {4 * NODES:,} nodes: the command",
            f"{upload:.1f} s",
        ),
        ("The same, until its run and lineage are stored", f"{recorded:.1f} s"),
        ("The server's largest process, at its peak", f"{peak:.0f} MB"),
    ]


def main() -> None:
    load_django()
    with tempfile.TemporaryDirectory() as name:
        write_project(folder := Path(name), NODES)
        header = (f"Notices, {NODES:,} green nodes and {OWNERS} owners", "Drain's CPU time", "Mails")
        print_table(header, drain_rows(folder))
        write_project(folder, 4 * NODES)
        print_table(("Client", "Time"), client_rows(folder))


if __name__ == "__main__":
    main()
