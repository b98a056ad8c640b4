"""Set RECORD=1 to also write `samples/prefect/recorded.json`, which the quick tests replay."""

import json
import os
import re
from datetime import UTC, datetime

import pytest

from tests.support.prefect import AUTH_STRING, FLOWS, Prefect
from tests.support.routes import assert_becomes, routes  # noqa: F401
from tests.support.samples import ROOT

pytestmark = [pytest.mark.vendor, pytest.mark.timeout(1800)]

BY_HAND = [
    "flaky_task", "flaky_flow", "hopeless", "regions", "tolerant", "slow", "called_off", "parent",
    "patient_parent", "by_hand",
]  # fmt: skip
STATUSES = {"Completed": "success", "TimedOut": "timed_out", "Crashed": "failed"}
ERRORS = {
    ("by-hand", ""): "KeyError: 'customer_id'",
    ("child", ""): "The mailbox is locked",
    ("child", "Send report"): "PermissionError: The mailbox is locked",
    ("flaky-child", ""): "The first call always fails",
    ("hopeless", ""): "The mailbox is locked",
    ("hopeless", "Send report"): "PermissionError: The mailbox is locked",
    ("killed/big", ""): "SIGKILL",
    ("orders/nightly", ""): "orders.csv is missing",
    ("orders/nightly", "load"): "FileNotFoundError: orders.csv is missing",
    ("parent", ""): "The mailbox is locked",
    ("parent", "child"): "The mailbox is locked",
    ("regions", ""): "region eu",
    ("regions", "copy_region"): "copy eu: ValueError: No export file for region eu",
    ("slow", ""): "exceeded timeout",
    ("tolerant", "Send report"): "PermissionError: The mailbox is locked",
    ("unloadable/moved", ""): "Crashed",
}


def documented_script(url, name):
    script = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "prefect.md").read_text(), re.DOTALL)[1]
    return re.sub(r'URL = ".*"', f'URL = "{url}"', script).replace('"tocsin"', f'"{name}"')


def assert_agrees(api, prefect, attempts):
    final = {
        run["id"]: STATUSES.get(run["state_name"], run["state_name"].lower()) for run in prefect.ended_runs()
    }

    def statuses():
        runs = sorted(api.list("runs/"), key=lambda run: run["attempt"])
        return {run["source_id"]: run["status"] for run in runs}, len(runs)

    assert_becomes(statuses, (final, len(final) + attempts))
    assert_becomes(
        lambda: sorted((f["job_name"], f["subject"]) for f in api.list("failures/")), sorted(ERRORS)
    )
    failures = api.list("failures/")
    assert {failure["run"] for failure in failures if not failure["subject"]} >= {
        run for run, status in final.items() if status in ("failed", "timed_out")
    }
    for failure in failures:
        assert ERRORS[failure["job_name"], failure["subject"]] in failure["error"]
        assert failure["url"].startswith(prefect.url.replace("/api", "/runs/"))


def test_every_route_agrees_with_prefects_own_final_states(routes, tmp_path):  # noqa: F811
    (_, quick, both), prefect = routes, Prefect(tmp_path)

    def assert_open(jobs, reruns=0):
        prefect.ended_runs()
        for route in routes:
            route.catch_up()
            assert_agrees(route.api, prefect, reruns)
            assert_becomes(route.open_jobs, jobs)
            # Its parent's retry mends it.
            route.assert_paged_once_for_each_alert(except_for="flaky-child")
            assert ["child", "parent"] in [sorted(own["job_names"]) for own in route.api.list("alerts/")]

    try:
        prefect.start()
        for route in routes:
            route.add_integration("prefect")
            detail = route.connect(url=prefect.url, auth_string=AUTH_STRING)
            assert detail.startswith("Connected, and found 3 jobs.")
        for route in (quick, both, both):
            prefect.run("python", "-c", documented_script(route.webhook_url, route.name))
        assert len(prefect.list("automations")) == 2

        for deployment in ("nightly", "big", "moved"):
            prefect.trigger(deployment)
        prefect.run("python", FLOWS, *BY_HAND)
        failing = {job for job, _ in ERRORS} - {"flaky-child"}
        assert_open(failing)

        (tmp_path / "fixed").touch()
        for number, job in enumerate(["orders/nightly", "killed/big"], start=1):
            request = both.rerun(job)
            assert request["state"] == "started", request["detail"]
            failing.remove(job)
            assert_open(failing, reruns=number)
            if number == 1 and os.environ.get("RECORD"):
                recorded = json.dumps(prefect.record(datetime.now(UTC)), separators=(",", ":"))
                without_paths = re.sub(r'"(storage_key|entrypoint)":"[^"]*"', r'"\1":""', recorded)
                (FLOWS.parent / "recorded.json").write_text(f"{without_paths}\n")
    finally:
        prefect.stop()
