"""Fills an empty database with a large, uneven site, or with a share of one. Load Django first.

Today's jobs, failures and lineage go through the real drain. History is written directly, since it
would take the drain half an hour.
"""

from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

from django.db import connection, transaction
from django.db.models import Model
from django.utils import timezone
from uuid_utils.compat import uuid7

from access.models import User
from alerts.models import Alert, AlertFailure, AlertMonitor, AlertOrigin, Failure, Silence
from audiences.models import Delivery
from benchmarks.harness import admin_driver
from common.chunks import in_chunks
from common.db.bulk import make, upsert
from jobs.models import Job, Run, Sla, Step
from lineage.models import Check, Measurement, Table
from monitors.kinds.table.judge import SUBJECTS
from monitors.kinds.volume.spec import VolumeSpec
from monitors.models import Monitor, MonitorAudience, TableResult
from monitors.scheduled.editing import build_rule, store_rules
from tests.support.driver import START, run_event
from tests.support.lineage import touching
from tests.support.volume import size, sizes_body

INTEGRATIONS, JOBS_IN_A_TEAM, RUNS_A_JOB, TABLES_IN_A_SCHEMA = 10, 25, 100, 20
# The first sees two integrations, which is a fifth of the jobs. The second sees one team's, by their tag.
LIMITED, NARROW = "limited", "narrow"
# All three are of the first team, which every reader sees.
BUSY_JOB, STUCK_JOB, WIDE_JOB = "job-0", "job-10", "job-20"


class Site:
    def __init__(self, share: float) -> None:
        self.share, self.now, self.api = share, timezone.now(), admin_driver()
        self.minute = (self.now - START) / timedelta(minutes=1)
        self.jobs = range(self.scaled(50_000))
        self.teams = range(len(self.jobs) // JOBS_IN_A_TEAM)

    def scaled(self, count: int) -> int:
        return round(count * self.share)

    def fill(self) -> None:
        self._set_up()
        self._monitors()
        self._todays_runs()
        self._uneven_shapes()
        self._volume_rules()
        self._table_monitor()
        self._closed_alerts()
        self._other_history()
        self._older_runs()
        if connection.vendor == "postgresql":
            connection.cursor().execute("VACUUM ANALYZE")  # as autovacuum would have

    def job_id(self, number: int) -> Any:
        return Job.id_for(self.integrations[number % INTEGRATIONS]["id"], f"job-{number}")

    def _set_up(self) -> None:
        api = self.api
        self.integrations = [api.integration() for _ in range(INTEGRATIONS)]
        self.warehouse = api.create("warehouses/", name="lake", type="snowflake")
        two = [integration["id"] for integration in self.integrations[:2]]
        self.domains = [
            api.create("domains/", name=NARROW, tags=["team:0"], schemas=["lake0:schema0"])["id"],
            api.create("domains/", name=LIMITED, integrations=two, databases=["lake0"])["id"],
        ]
        api.user("editor", username=NARROW, domains=self.domains[:1])
        api.user("editor", username=LIMITED, domains=self.domains)
        self.audiences = [api.audience(f"team-{n}@example.com")["id"] for n in range(self.scaled(200))]

    def _monitors(self) -> None:
        """One for each team. A seventh of them name a tag that no job has."""
        self.monitors = Monitor.objects.bulk_create(
            Monitor(
                name=f"monitor-{n}",
                integration_id=self.integrations[n % INTEGRATIONS]["id"],
                domain_id=self.domains[bool(n)] if n % INTEGRATIONS < 2 else None,
                priority=f"P{n % 4 + 2}",
                conditions=["etl_job_failure", "etl_task_failure"],
                selection={
                    "filters": [{"type": "JOB_TAG", "job_tags": [f"{'gone' if n % 7 == 6 else 'team'}:{n}"]}]
                },
            )
            for n in self.teams
        )
        MonitorAudience.objects.bulk_create(
            MonitorAudience(monitor=monitor, audience_id=self.audiences[n % len(self.audiences)])
            for n, monitor in enumerate(self.monitors)
        )
        self.monitors[0].save()

    def _todays_runs(self) -> None:
        """One job in ten fails. One in five writes a table, from an earlier table of its schema."""
        tables = (sizes_body(1000, _table(n))["events"][0] for n in range(self.scaled(100_000)))
        for some in in_chunks(tables, 1000):
            self.api.push(self.warehouse, "/ingest/v1/metadata", {"event_type": "METADATA", "events": some})
        for numbers in in_chunks(self.jobs, 500 * INTEGRATIONS):
            for place, integration in enumerate(self.integrations):
                own = numbers[place::INTEGRATIONS]
                self.api.push(integration, "/ingest/v1/etl/metadata", {"events": [_asset(n) for n in own]})
                self.api.push_runs(
                    integration,
                    *(
                        run_event(f"job-{n}", "success" if n // 10 % 10 else "failed", minute=self.minute)
                        for n in own
                    ),
                )

    def _uneven_shapes(self) -> None:
        first = self.integrations[0]
        for numbers in in_chunks(range(1, self.scaled(10_000)), 1000):
            self.api.push_runs(
                first,
                *(run_event(STUCK_JOB, minute=self.minute + n / 10_000, error="Timed out") for n in numbers),
            )
        tasks = {f"task-{n}": "success" if n % 2 else "failed" for n in range(self.scaled(2000))}
        self.api.push_runs(first, run_event(WIDE_JOB, run="wide", minute=self.minute + 1, tasks=tasks))
        picks = [{"id": str(self.job_id(n))} for n in self.jobs[::INTEGRATIONS]]
        self.api.monitor(first, name="picks", selection={"jobs": picks}, domain=self.domains[1])
        _write(
            make(
                Run,
                job_id=self.job_id(0),
                source_id=f"busy-{n}",
                status="success",
                started_at=at,
                ended_at=at,
            )
            for n, at in self._moments(100_000, days=90)
        )

    def _volume_rules(self) -> None:
        admin, numbers = User.objects.get(username="admin"), range(self.scaled(500))
        monitors = Monitor.objects.bulk_create(
            Monitor(type="volume", name=f"rule-{n}", domain_id=None if n else self.domains[0])
            for n in numbers
        )
        specs = [VolumeSpec(table=_table(n), alert_conditions=[size("LT", 100)]) for n in numbers]
        store_rules(admin, [build_rule(admin, *pair) for pair in zip(specs, monitors, strict=True)])
        tables = list(Table.objects.filter(rule_results__isnull=False).values_list("pk", flat=True))
        Measurement.objects.bulk_create(
            Measurement(table_id=pk, at=self.now - timedelta(hours=hours), rows=1000 - hours)
            for hours in range(7 * 24, 0, -1)
            for pk in tables
        )

    def _table_monitor(self) -> None:
        """It watches the fifth of the tables that are in the larger domain."""
        keys = {"warehouse": self.warehouse["id"], "asset_selection": {}}
        monitor = Monitor(type="table", name="tables", domain_id=self.domains[1])
        admin = User.objects.get(username="admin")
        rule = build_rule(admin, monitor.kind.spec(**keys), monitor)
        monitor.save()
        store_rules(admin, [rule])
        _write(
            make(TableResult, id=TableResult.id_for(monitor.rule, table, subject), rule_id=monitor.rule.pk,
                 table_id=table.pk, subject=subject, state="passing")
            for table in Table.objects.filter(database="lake0").only("pk")
            for subject in SUBJECTS
        )  # fmt: skip

    def _closed_alerts(self) -> None:
        """A year's, each of one failure and one message."""
        failure = Failure.objects.get(job=self.job_id(0))
        sent = Delivery.objects.get(alert_id=failure.alert_links.get().alert_id)
        for some in in_chunks(self._moments(100_000, days=365), 10_000):
            rows: list[tuple[Model, ...]] = []
            for n, at in some:
                number, pk = n * 7 % len(self.jobs), uuid7(nanoseconds=int(at.timestamp() * 1e9))
                job, monitor = self.job_id(number), self.monitors[_team(number)].pk
                times = {"opened_at": at, "last_failure_at": at, "closed_at": at + timedelta(minutes=n % 90)}
                seen = at + timedelta(minutes=n % 30) if n % 2 else None
                rows.append((
                    make(Alert, id=pk, status="recovered", failure_count=1, acknowledged_at=seen, **times),
                    _like(failure, id=pk, job_id=job, occurred_at=at, arrived_at=at,
                          verdicts={str(monitor): "opened"}),
                    make(AlertFailure, id=pk, alert_id=pk, failure_id=pk),
                    make(AlertOrigin, id=pk, alert_id=pk, job_id=job),
                    make(AlertMonitor, id=pk, alert_id=pk, monitor_id=monitor, status="recovered"),
                    _like(sent, id=pk, alert_id=pk, thread=str(pk), created_at=at, next_try_at=at),
                ))  # fmt: skip
            for of_one_model in zip(*rows, strict=True):
                _write(of_one_model)

    def _other_history(self) -> None:
        now, count = self.now, len(self.jobs)
        runs = Run.objects.filter(source_id__startswith="run-").values_list("pk", flat=True)
        _write(
            make(Step, run_id=pk, source_id=f"task-{n}", status="success") for pk in runs for n in range(2)
        )
        _write(
            make(Check, job_id=self.job_id(n % count), source="api", name=f"check-{n}",
                 outcome="passed", checked_at=at)
            for n, at in self._moments(100_000, days=90)
        )  # fmt: skip
        _write(
            make(Sla, job_id=self.job_id(n), cron=f"{n % 60} 6 * * *", saved_at=now)
            for n in self.jobs
            if n // 10 % 5 == 0
        )
        Silence.objects.bulk_create(
            Silence(job_id=self.job_id(n * 7 % count), reason="Backfill",
                    starts_at=at, ends_at=at + timedelta(days=9))
            for n, at in self._moments(5000, days=365)
        )  # fmt: skip

    def _older_runs(self) -> None:
        """In SQL, with the indexes built afterwards, which is several times quicker."""
        _write(
            make(Run, job_id=self.job_id(n), source_id="old", status="success", started_at=at, ended_at=at)
            for n, at in self._moments(50_000, days=1 / 24)
        )
        earlier = {
            "sqlite": "strftime('%Y-%m-%d %H:%M:%f001', started_at, -hours || ' hours')",
            "postgresql": "started_at - hours * interval '1 hour'",
        }[connection.vendor]
        new_id = {
            "sqlite": "printf('%016x%016x', hours, jobs_run.rowid)",
            "postgresql": "(lpad(to_hex(hours), 4, '0') || right(replace(id::text, '-', ''), 28))::uuid",
        }[connection.vendor]
        columns = {f'"{field.column}"': f'"{field.column}"' for field in Run._meta.concrete_fields}
        columns |= {
            '"id"': new_id,
            '"source_id"': "'old-' || hours",
            '"started_at"': earlier,
            '"ended_at"': earlier,
        }
        with connection.schema_editor(atomic=False) as editor:
            for index in Run._meta.indexes:
                editor.remove_index(Run, index)
            connection.cursor().execute(
                f"WITH RECURSIVE past(hours) AS (SELECT {RUNS_A_JOB - 2} "
                "UNION SELECT hours - 1 FROM past WHERE hours > 1) "
                f"INSERT INTO jobs_run ({', '.join(columns)}) SELECT {', '.join(columns.values())} "
                "FROM past CROSS JOIN jobs_run WHERE source_id = 'old'"
            )
            for index in Run._meta.indexes:
                editor.add_index(Run, index)

    def _moments(self, count: int, days: float) -> Iterator[tuple[int, Any]]:
        """Numbered, and evenly spread over the last days."""
        numbers = range(self.scaled(count))
        return ((n, self.now - timedelta(days=days) * (1 - n / len(numbers))) for n in numbers)


def _team(job: int) -> int:
    return job // (JOBS_IN_A_TEAM * INTEGRATIONS) * INTEGRATIONS + job % INTEGRATIONS


def _table(number: int) -> str:
    schema = number // TABLES_IN_A_SCHEMA
    return f"lake{schema % 5}:schema{schema}.table{number}"


def _asset(job: int) -> dict[str, Any]:
    asset = {
        "job_source_id": f"job-{job}",
        "name": f"job-{job}",
        "properties": [{"key": f"team:{_team(job)}"}],
    }
    if job % 5 == 0:
        place = job // 5 % TABLES_IN_A_SCHEMA
        source = job // 5 - place + (place - 1) // 2
        asset |= touching([_table(source)] if place else [], [_table(job // 5)])
    return {"etl_asset": asset}


def _like(row: Model, **changes: Any) -> Model:
    values = {field.attname: getattr(row, field.attname) for field in row._meta.concrete_fields}
    return make(type(row), **values | changes)


def _write(rows: Iterable[Model]) -> None:
    for some in in_chunks(rows, 10_000):
        with transaction.atomic():
            upsert(some)
