"""Each page and API list on a large site and on one a hundredth its size, as an admin and as a limited user."""

import sys
import time
from datetime import timedelta
from typing import Any

from benchmarks.harness import SMALL, admin_driver, load_django, print_table, seconds

JOBS, MONITORS, RUNS_A_JOB = (5000, 200, 10) if SMALL else (50_000, 2000, 100)
PATHS = [
    "/", "/alerts/", "/alerts/{alert}/", "/failures/", "/jobs/", "/jobs/?q=job-4", "/jobs/?coverage=uncovered", "/jobs/{job}/",
    "/monitors/", "/monitors/{monitor}/", "/monitors/{monitor}/edit/", "/monitors/add/job/", "/insights/", "/integrations/",
    "/integrations/{integration}/", "/audiences/", "/subscriptions/", "/silences/", "/owners/", "/api/v1/jobs/",
    "/api/v1/runs/", "/api/v1/failures/", "/api/v1/alerts/", "/api/v1/monitors/",
]  # fmt: skip


class Site:
    """Ten integrations, of which the limited user sees two; one job in ten fails, through the real drain."""

    def __init__(self) -> None:
        api = self.api = admin_driver()
        self.integrations = [api.integration() for _ in range(10)]
        self.domain = api.create(
            "domains/", name="finance", integrations=[i["id"] for i in self.integrations[:2]]
        )
        self.limited = api.user("editor", domains=[self.domain["id"]]).account["username"]
        self.jobs = self.monitors = 0

    def grow(self, jobs: int, monitors: int) -> None:
        from tests.support.driver import run_event

        self._add_monitors(monitors)
        for position, integration in enumerate(self.integrations):
            numbers = range(self.jobs + position, jobs, 10)
            for some in (numbers[start : start + 1000] for start in range(0, len(numbers), 1000)):
                assets = [
                    {
                        "etl_asset": {
                            "job_source_id": f"job-{n}",
                            "name": f"job-{n}",
                            "properties": [{"key": f"team:{n // 25 * 10 + n % 10}"}],
                        }
                    }
                    for n in some
                ]
                self.api.push(integration, "/ingest/v1/etl/metadata", {"events": assets})
                self.api.push_runs(
                    integration,
                    *(run_event(f"job-{n}", "success" if n // 10 % 10 else "failed", minute=0) for n in some),
                )
        self._add_history()
        self.jobs = jobs

    def _add_monitors(self, total: int) -> None:
        from monitors.models import Monitor

        Monitor.objects.bulk_create(
            Monitor(
                name=f"monitor-{n}",
                integration_id=self.integrations[n % 10]["id"],
                domain_id=self.domain["id"] if n % 10 < 2 else None,
                conditions=["etl_job_failure"],
                selection={"filters": [{"type": "JOB_TAG", "job_tags": [f"team:{n}"]}]},
            )
            for n in range(self.monitors, total)
        )
        Monitor.objects.first().save()
        self.monitors = total

    def _add_history(self) -> None:
        """Older green runs, written directly, since five million would take the drain twenty minutes."""
        from django.db import connection, transaction
        from django.utils import timezone

        from access.bulk import make, upsert
        from jobs.models import Job, Run

        new = [
            pk
            for pk, name in Job.objects.order_by("pk").values_list("pk", "name")
            if int(name[4:]) >= self.jobs
        ]
        for hours in range(RUNS_A_JOB - 1, 0, -1):
            first, gap = timezone.now() - timedelta(hours=hours), timedelta(hours=1) / len(new)
            starts = ((pk, first + gap * place) for place, pk in enumerate(new))
            with transaction.atomic():
                upsert(
                    [
                        make(
                            Run,
                            job_id=pk,
                            source_id=f"old-{hours}",
                            status="success",
                            started_at=at,
                            ended_at=at,
                        )
                        for pk, at in starts
                    ]
                )
        if connection.vendor == "postgresql":
            connection.cursor().execute("ANALYZE")

    def time_pages(self) -> dict[str, list[str]]:
        from django.test import Client

        from access.models import User
        from alerts.models import Alert
        from jobs.models import Job
        from monitors.models import Monitor

        job = Job.objects.get(name="job-0")
        ids = {
            "job": job.pk,
            "integration": job.integration_id,
            "alert": Alert.objects.get(origins__job=job).pk,
            "monitor": Monitor.objects.get(name="monitor-0").pk,
        }
        times: dict[str, list[str]] = {path: [] for path in PATHS}
        for name in ("admin", self.limited):
            client = Client()
            client.force_login(User.objects.get(username=name))
            for path in PATHS:
                times[path].append(_time(client, path.format(**ids)))
        return times


def _time(client: Any, path: str) -> str:
    status = client.get(path).status_code
    if "--explain" in sys.argv:
        _print_slow_queries(client, path)
    return f"{seconds(lambda: client.get(path), repeat=5) * 1000:.0f}" if status == 200 else f"HTTP {status}"


def _print_slow_queries(client: Any, path: str) -> None:
    from django.db import connection

    def timed(execute: Any, sql: str, params: Any, many: bool, context: Any) -> Any:
        start = time.perf_counter()
        result = execute(sql, params, many, context)
        if (spent := time.perf_counter() - start) > 0.02:
            print(f"{path}: {spent * 1000:.0f} ms: …{sql[sql.find(' FROM ') :][:600]}")
        return result

    with connection.execute_wrapper(timed):
        client.get(path)


def main() -> None:
    load_django()
    site = Site()
    site.grow(JOBS // 100, max(10, MONITORS // 100))
    small = site.time_pages()
    site.grow(JOBS, MONITORS)
    large = site.time_pages()
    print_table(
        (
            "Page, in ms",
            f"Admin, {JOBS // 100:,} jobs",
            f"Admin, {JOBS:,}",
            f"Limited, {JOBS // 100:,}",
            f"Limited, {JOBS:,}",
        ),
        [(f"`{path}`", small[path][0], large[path][0], small[path][1], large[path][1]) for path in PATHS],
    )


if __name__ == "__main__":
    main()
