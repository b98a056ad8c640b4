"""Set RECORD=1 to also write `samples/dagster/recorded.json.gz`, which a quick test replays."""

import gzip
import json
import os
from datetime import UTC, datetime, timedelta

import httpx
import pytest

from jobs.sources.base import Window
from jobs.sources.dagster import Dagster as DagsterSource
from tests.jobs.sources.fakes.dagster import RECORDED, request_key
from tests.support.dagster import FAILURES, Dagster
from tests.support.receiver import Receiver
from tests.support.routes import assert_becomes, routes  # noqa: F401

pytestmark = [pytest.mark.vendor, pytest.mark.timeout(3600)]

STATUSES = {"SUCCESS": "success", "FAILURE": "failed", "CANCELED": "cancelled"}


def assert_agrees(api, final):
    # Dagster shows a run that took too long as failed or as cancelled, whichever came last.
    statuses = {
        pk: "timed_out" if run["jobName"] == "too_long" else STATUSES[run["status"]]
        for pk, run in final.items()
    }
    assert_becomes(
        lambda: sorted((run["source_id"], run["status"]) for run in api.list("runs/")),
        sorted(statuses.items()),
    )
    alerting = [
        pk
        for pk, run in final.items()
        if statuses[pk] in ("failed", "timed_out") and run["tags"].get("dagster/will_retry") != "true"
    ]
    wanted = [(pk, "") for pk in alerting] + [
        (pk, step["stepKey"].partition("[")[0])
        for pk in alerting
        for step in final[pk]["stepStats"]
        if step["status"] in ("FAILURE", "IN_PROGRESS")
    ]
    failures = api.list("failures/")
    of_runs = [(own["run"], own["subject"]) for own in failures if own["condition"] != "check_failure"]
    assert sorted(of_runs) == sorted(wanted) and len(failures) - len(of_runs) == 2
    assert_has_own_errors(failures)


def assert_has_own_errors(failures):
    # On a busy machine, the time limit can pass before the step starts.
    failures = [own for own in failures if own["subject"] != "wait"]
    assert {(own["job_name"], own["subject"]) for own in failures} == FAILURES.keys()
    for own in failures:
        assert FAILURES[own["job_name"], own["subject"]] in own["error"]
        assert f"/runs/{own['run']}" in own["url"]


def record(dagster):
    source, replies, now = DagsterSource({"url": dagster.url}), {}, datetime.now(UTC)
    send = source.api.send

    def send_and_keep(method, path, **options):
        reply = send(method, path, **options)
        replies[request_key(options["json"])] = reply.json()
        return reply

    source.api.send = send_and_keep
    assert [*source.jobs(), *source.runs(Window(now - timedelta(days=1), now))]
    assert not source.health_problem()
    text = json.dumps({"at": now.timestamp(), "replies": replies})
    for folder in (dagster.bin.resolve().parent, dagster.bin.parent, dagster.home):
        text = text.replace(str(folder), "/opt/dagster")
    RECORDED.write_bytes(gzip.compress(text.encode(), mtime=0))


def test_every_route_agrees_with_dagsters_own_final_states(routes, tmp_path):  # noqa: F811
    collected, quick, both = routes
    for route in routes:
        route.add_integration("dagster")

    def pass_on(request):
        """One sensor serves two servers."""
        replies = [
            httpx.post(own.webhook_url, content=request.body, trust_env=False) for own in (quick, both)
        ]
        return max(reply.status_code for reply in replies), ""

    def assert_open(jobs):
        final = dagster.final_runs()
        for route in routes:
            route.catch_up()
            assert_agrees(route.api, final)
            assert_becomes(route.open_jobs, jobs)
            route.assert_paged_once_for_each_alert()

    relay = Receiver()
    relay.reply, dagster = pass_on, Dagster(tmp_path, TOCSIN_WEBHOOK_URL=relay.url)
    try:
        dagster.start()
        assert all(
            route.connect(url=dagster.url).startswith("Connected, and found 15 jobs.") for route in routes
        )
        dagster.run_everything()
        failing = {job for job, _ in FAILURES}
        assert_open(failing)
        if os.environ.get("RECORD"):
            record(dagster)

        # Re-run: of an op, of a run that failed before its first step, of an asset, of a check, of a crash.
        (tmp_path / "fixed").touch()
        mended = {"billing_export", "bad_resource", "finance", "inventory", "killed_run"}
        for job in sorted(mended):
            request = both.rerun(job)
            assert request["state"] == "started", request["detail"]
        dagster.launch("ingest")
        assert_open(failing - mended - {"ingest"})

        # A code location that breaks keeps its jobs.
        for is_broken in (True, False):
            (tmp_path / "broken").touch() if is_broken else (tmp_path / "broken").unlink()
            dagster.reload("marketing")
            collected.catch_up()
            assert ("Code location marketing" in collected.open_jobs()) == is_broken
            assert sum(job["is_active"] for job in collected.api.list("jobs/")) == 15 + is_broken
        (failure,) = collected.api.list("failures/?condition=etl_import_error")
        assert "No module named 'ads_sdk'" in failure["error"]
    finally:
        dagster.stop()
        relay.stop()
