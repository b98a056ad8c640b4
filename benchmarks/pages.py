"""Pages and API lists on a large site and on one a hundredth its size, for three readers.

Each cell shows the address of its row that is furthest from the target. `--each` gives every address a row.
"""

import html
import re
import sys
import time
from collections import defaultdict
from contextlib import closing
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

from benchmarks.harness import SMALL, load_django, print_table, seconds
from common.stack import with_large_stack

MOST_MS, MOST_GROWTH = 100, 2
READERS = ("admin", "limited", "narrow")
# Follows a list's own link to its next page, as far as this many times.
DEEP, DEPTH = "#deep", 10


def filtered(path: str, *queries: str) -> list[str]:
    return [f"{path}?{query}" for query in queries]


PAGES = {
    "Home": ["/"],
    "Insights": ["/insights/", "/api/v1/insights/"],
    "Alerts": ["/alerts/", "/alerts/?status=all", f"/alerts/?status=all{DEEP}", "/api/v1/alerts/"],
    "Alerts, filtered": [
        *filtered("/alerts/", "status=closed", "status=fixed", "priority=P2", "triage_priority=LOW", "assigned=me"),
        *filtered("/alerts/", "job={job}", "integration={integration}", "monitor={monitor}", "table={table}"),
        *filtered("/api/v1/alerts/", "open=true", "priority=P1", "since={yesterday}", "integration={integration}"),
    ],
    "Failures": ["/failures/", f"/failures/{DEEP}", "/failures/{failure}/", "/api/v1/failures/"],
    "Failures, filtered": [
        *filtered("/failures/", "verdict=quiet", "verdict=silenced", "condition=etl_task_failure", "job={job}"),
        *filtered("/api/v1/failures/", "integration={integration}", "alert={alert}", "job_name=job-0", "run=wide"),
    ],
    "An alert": [
        "/alerts/{alert}/", "/api/v1/alerts/{alert}/", "/api/v1/alerts/{alert}/timeline/",
        "/api/v1/alerts/{alert}/deliveries/", "/alerts/{alert}/changes/", "/alerts/{alert}/postmortem.md",
        "/api/v1/alerts/{alert}/causes/", "/api/v1/alerts/{alert}/owners/", "/api/v1/alerts/{alert}/failed-runs/",
        "/api/v1/alerts/{alert}/changes/", "/api/v1/alerts/{alert}/postmortem/", "/alerts/{alert}/reruns/",
    ],
    "An alert of 10,000 failures, or 1,000 tasks": [
        "/alerts/{long_alert}/", "/alerts/{wide_alert}/", "/failures/?alert={long_alert}",
        "/alerts/{long_alert}/changes/", "/alerts/{wide_alert}/changes/", "/api/v1/alerts/{long_alert}/causes/",
        "/api/v1/alerts/{wide_alert}/owners/", "/api/v1/alerts/{long_alert}/failed-runs/",
    ],
    "Jobs": ["/jobs/", f"/jobs/{DEEP}", "/api/v1/jobs/"],
    "Jobs, filtered": [
        *filtered("/jobs/", "coverage=uncovered", "coverage=covered", "status=failing", "status=inactive"),
        *filtered("/jobs/", "tag=team:0", "integration={integration}", "status=healthy", "status=late"),
        *filtered("/jobs/", "status=silent", "status=long_paused", "status=learning"),
        *filtered("/api/v1/jobs/", "last_status=failed", "project=none"),
    ],
    "A job of 100,000 runs, or 2,000 tasks": [
        "/jobs/{job}/", "/jobs/{job}/?runs=failed", "/jobs/{wide_job}/", "/jobs/{stuck_job}/", "/runs/{wide_run}/",
        "/jobs/{job}/sla/", "/api/v1/jobs/{job}/sla-proposal/", "/api/v1/jobs/{job}/", "/api/v1/runs/{wide_run}/",
    ],
    "Runs, steps, checks and SLAs": [
        "/api/v1/runs/", f"/api/v1/runs/{DEEP}", "/api/v1/steps/", "/api/v1/checks/", "/api/v1/slas/",
        *filtered("/api/v1/runs/", "job={job}", "since={yesterday}"), "/api/v1/steps/?run={wide_run}",
    ],
    "Runs, steps and checks, by a rare value": [
        *filtered("/api/v1/runs/", "status=failed", "source_id=wide"), "/api/v1/steps/?status=failed",
        "/api/v1/checks/?outcome=failed",
    ],
    "Monitors": [
        "/monitors/", "/api/v1/monitors/", *filtered("/monitors/", "type=volume", "no_audience=on", "priority=P2"),
    ],
    "A monitor, its form and picker": [
        "/monitors/{monitor}/", "/monitors/{monitor}/alerts/", "/monitors/{monitor}/activity/",
        "/monitors/{monitor}/edit/", "/monitors/add/job/?integration={integration}", "/api/v1/monitors/{monitor}/jobs/",
        "/monitors/picker/suggestions/?kind=new_tags&integration={integration}&typed=team",
        "/monitors/picker/suggestions/?kind=new_projects&integration={integration}&typed=a",
        "/monitors/picker/suggestions/?kind=new_schemas&integration={integration}&typed=schema1",
        "/api/v1/monitors/{monitor}/", "/api/v1/monitors/{monitor}/coverage/", "/monitors/add/",
    ],
    "A monitor of 5,000 picks": [
        "/monitors/{picks}/", "/monitors/{picks}/edit/", "/monitors/{picks}/alerts/", "/monitors/{picks}/activity/",
        "/api/v1/monitors/{picks}/", "/api/v1/monitors/{picks}/jobs/", "/api/v1/monitors/{picks}/coverage/",
    ],
    "Tables and volume rules": [
        "/tables/", "/tables/{table}/", "/api/v1/tables/", "/api/v1/measurements/", "/api/v1/measurements/?table={table}",
        "/monitors/{rule}/", "/monitors/{rule}/edit/", "/monitors/add/volume/", "/warehouses/",
        "/warehouses/{warehouse}/", "/queries/", "/monitors/add/table/", "/monitors/add/metric/",
        "/api/v1/schema-changes/", "/api/v1/tables/{table}/", "/tables/{table}/profile/",
        "/api/v1/monitors/{rule}/results/", "/monitors/add/freshness/", "/monitors/add/custom_sql/",
        "/monitors/add/validation/", "/api/v1/warehouses/", "/api/v1/warehouses/{warehouse}/usage/",
        "/api/v1/query-tallies/", "/api/v1/dbt-links/",
        *filtered("/tables/", "coverage=covered", "coverage=uncovered", "state=breached", "state=dropped"),
    ],
    "A monitor of 20,000 tables": [
        "/monitors/{tables}/", "/monitors/{tables}/?find=table77", "/monitors/{tables}/edit/",
        "/api/v1/monitors/{tables}/", "/api/v1/monitors/{tables}/results/",
    ],
    "Lineage and impact": [
        "/jobs/{job}/lineage/", "/tables/{table}/lineage/", "/alerts/{alert}/impact/", "/api/v1/jobs/{job}/impact/",
        "/api/v1/jobs/{job}/graph/", "/api/v1/edges/", "/api/v1/edges/?job={job}", "/jobs/{job}/graph/",
        "/alerts/{alert}/affected/", "/alerts/{alert}/lineage/", "/jobs/{job}/affected/", "/tables/{table}/affected/",
        "/api/v1/jobs/{job}/graph/?full=true", "/api/v1/jobs/{job}/downstream/", "/api/v1/tables/{table}/graph/",
        "/api/v1/tables/{table}/impact/", "/api/v1/tables/{table}/upstream/", "/api/v1/alerts/{alert}/graph/",
        "/api/v1/alerts/{alert}/impact/", "/api/v1/neighbours/?node={job}&direction=downstream",
        "/alerts/{long_alert}/impact/", "/alerts/{wide_alert}/lineage/",
    ],
    "Searches": [
        "/jobs/?q=job-4", "/jobs/?q=absent", "/alerts/?search=job-4", "/alerts/?search=absent&status=all",
        "/failures/?search=absent", "/monitors/?q=monitor-1", "/tables/?q=absent", "/monitors/tables/?warehouse={warehouse}&find=table1",
        "/tables/?q=table4", "/failures/?search=job-4", "/silences/add/?search=absent&table_search=absent",
        "/monitors/table-names/?warehouse={warehouse}&table=table1",
    ],
    "Set-up pages": [
        "/integrations/", "/integrations/{integration}/", "/audiences/", "/audiences/{audience}/", "/subscriptions/",
        "/subscriptions/add/", "/silences/", "/silences/add/", "/owners/", "/api/v1/integrations/", "/api/v1/audiences/",
        "/api/v1/silences/", "/api/v1/domains/", "/api/v1/status/", "/api/v1/unanswered-owners/",
        "/api/v1/reruns/", "/integrations/{integration}/status/", "/integrations/{integration}/edit/",
        "/integrations/{integration}/watch/", "/warehouses/{warehouse}/watch/", "/warehouses/{warehouse}/edit/",
        "/audiences/{audience}/edit/", "/notifications/", "/owners/statuses/", "/subscriptions/interfaces/",
        "/api/v1/subscriptions/", "/api/v1/capabilities/", "/api/v1/reports/", "/api/v1/namespaces/",
        "/api/v1/dbt-groups/", "/api/v1/unowned-failures/",
    ],
    "Settings and accounts": [
        "/settings/", "/settings/guide/", "/settings/sql/", "/settings/slack/", "/profile/",
        "/api/v1/users/", "/api/v1/teams/", "/api/v1/keys/", "/metrics",
    ],
    "CSV exports, to row 500": ["/alerts/export.csv", "/failures/export.csv", "/monitors/export.csv"],
}  # fmt: skip


class Visit(NamedTuple):
    ms: float
    length: int


class Timing(NamedTuple):
    path: str
    small: Visit
    large: Visit

    @property
    def miss(self) -> float:
        """Above 1 where it misses a target."""
        return max(self.large.ms / MOST_MS, self.large.ms / self.small.ms / MOST_GROWTH)

    def __str__(self) -> str:
        text = f"{self.small.ms:.0f} → {self.large.ms:.0f}"
        shows_more = self.large.length > MOST_GROWTH * self.small.length
        return f"**{text}**{'†' * shows_more}" if self.miss > 1 else text


def examples() -> dict[str, Any]:
    """What the addresses name."""
    from datetime import timedelta

    from django.utils import timezone

    from alerts.models import Alert
    from benchmarks.sites import BUSY_JOB, STUCK_JOB, WIDE_JOB
    from jobs.models import Job
    from lineage.models import Table
    from monitors.models import Monitor

    jobs = [Job.objects.get(name=name) for name in (BUSY_JOB, STUCK_JOB, WIDE_JOB)]
    alerts = [Alert.objects.get(origins__job=job, closed_at=None).pk for job in jobs]
    names = {"monitor": "monitor-0", "picks": "picks", "rule": "rule-0", "tables": "tables"}
    monitors = {key: Monitor.objects.get(name=name) for key, name in names.items()}
    table = Table.objects.get(name="table0")
    return {
        **dict(zip(("job", "stuck_job", "wide_job"), (job.pk for job in jobs), strict=True)),
        **dict(zip(("alert", "long_alert", "wide_alert"), alerts, strict=True)),
        **{key: monitor.pk for key, monitor in monitors.items()},
        "integration": jobs[0].integration_id,
        "failure": jobs[0].failures.latest("arrived_at").pk,
        "wide_run": jobs[2].runs.get(source_id="wide").pk,
        "audience": monitors["monitor"].audiences.get().pk,
        "table": table.pk,
        "warehouse": table.warehouse_id,
        "yesterday": f"{timezone.now() - timedelta(days=1):%Y-%m-%dT%H:%MZ}",
    }


def admin_pages() -> tuple[dict[str, list[str]], dict[str, Any]]:
    """Each model's list, its search and the form of its first row, with the ids that those name."""
    from django.contrib import admin

    paths, ids = [], {}
    for model in admin.site._registry:
        app, name = model._meta.app_label, model._meta.model_name
        paths.append(f"/admin/{app}/{name}/")
        if admin.site.get_model_admin(model).search_fields:
            paths.append(f"/admin/{app}/{name}/?q=absent")
        if first := model._default_manager.order_by("pk").first():
            paths.append(f"/admin/{app}/{name}/{{first_{name}}}/change/")
            ids[f"first_{name}"] = first.pk
    return {"Django admin": paths}, ids


def signed_in(name: str) -> Any:
    from django.test import Client

    from access.models import User

    client = Client()
    client.force_login(User.objects.get(username=name))
    return client


def address(client: Any, path: str) -> str:
    for _ in range(DEPTH if path.endswith(DEEP) else 0):
        if link := re.search(r'"next":"([^"]+)"|rel="next" href="([^"]+)"', client.get(path).text):
            path = html.unescape(link[1] or link[2])
    return path


def fetch(client: Any, path: str) -> bytes:
    """Empty if the page is not for this reader."""
    reply = client.get(path)
    assert reply.status_code in (200, 302, 403, 404), (path, reply.status_code)
    if reply.status_code != 200:
        return b""
    # Closed as a server would, or the collector closes an export's cursor in the middle of another query.
    with closing(reply):
        return b"".join(islice(reply.streaming_content, 501)) if reply.streaming else reply.content


def visit(client: Any, path: str) -> Visit | None:
    start = time.perf_counter()
    if not (body := fetch(client, path)):
        return None
    repeat = 3 if time.perf_counter() - start < 0.5 else 1
    return Visit(1000 * seconds(lambda: fetch(client, path), repeat), len(body))


def visit_site(share: float) -> dict[tuple[str, str, str], Visit]:
    """By row, address and reader."""
    from django.core.management import call_command

    from benchmarks.sites import Site

    call_command("flush", interactive=False)
    Site(share).fill()
    visits, (pages, ids) = {}, admin_pages()
    ids |= examples()
    for reader in READERS:
        client = signed_in(reader)
        for row, paths in (PAGES | pages).items():
            for path in paths:
                if found := visit(client, address(client, path.format(**ids))):
                    visits[row, path, reader] = found
    return visits


def main() -> None:
    load_django()
    from django.db import connection

    # The server's threads call through this too.
    small, large = (with_large_stack(visit_site, share) for share in (0.01, 0.05 if SMALL else 1))
    rows: dict[str, dict[str, list[Timing]]] = defaultdict(lambda: defaultdict(list))
    for key in filter(small.__contains__, large):
        row, path, reader = key
        rows[f"`{path}`" if "--each" in sys.argv else row][reader].append(
            Timing(path, small[key], large[key])
        )
    print_table(
        [f"On {connection.display_name}, in ms", "Admin", "A fifth of the jobs", "25 jobs", "Furthest off"],
        [_line(row, timings) for row, timings in rows.items()],
    )
    print(f"Bold is over {MOST_MS} ms, or over {MOST_GROWTH} times the small site's time.")
    print(
        f"† The large site's reply is over {MOST_GROWTH} times as long: the small one cannot fill the page.\n"
    )


def _line(row: str, timings: dict[str, list[Timing]]) -> list[object]:
    worst = {reader: max(own, key=attrgetter("miss")) for reader, own in timings.items()}
    furthest = max(worst.values(), key=attrgetter("miss"))
    return [
        row,
        *(worst.get(reader, "") for reader in READERS),
        f"`{furthest.path}`" if furthest.miss > 1 else "",
    ]


if __name__ == "__main__":
    main()
