"""Drives Tocsin through its HTTP API, in this process or against a real server."""

import json
from datetime import UTC, datetime, timedelta
from itertools import count
from pydoc import locate

from django.test import Client
from django.test.client import ClientHandler
from django_q.models import OrmQ
from django_q.signing import SignedPackage

from access.keys import issue_key
from access.models import User
from audiences.outbox.sender import send_due
from pipeline.drain import drain_once, process_slow_entry

START = datetime(2026, 3, 1, tzinfo=UTC)
_numbers = count(1)


def run_event(job, status="failed", *, minute=None, run=None, error=None, tasks=None, **fields):
    """A pushed run. Each is later than the last, unless `minute` places it. `tasks` maps ids to statuses."""
    number = next(_numbers)
    start = START + timedelta(minutes=number if minute is None else minute)
    event = {
        "job_source_id": job,
        "run_source_id": run or f"run-{number}",
        "status": status,
        "start_time": start.isoformat(),
        "event_time": (start + timedelta(seconds=30)).isoformat(),
        **fields,
    }
    if error:
        event["error"] = {"message": error}
    if tasks:
        event["task_runs"] = [{"task_source_id": task, "status": state} for task, state in tasks.items()]
    return event


def create_admin():
    return User.objects.create_superuser(
        "admin", "admin@example.com", "a password for tests", all_domains=True
    )


def run_queued_tasks(cluster):
    """Runs in this process what waits for a django-q2 cluster. Returns the number of tasks."""
    queued = list(OrmQ.objects.filter(key=cluster).order_by("pk"))
    for row in queued:
        task = SignedPackage.loads(row.payload)
        function = task["func"] if callable(task["func"]) else locate(task["func"])
        function(*task["args"])
        row.delete()
    return len(queued)


class Driver:
    """Calls the API with one key. Pushes return once they are worked and their messages sent."""

    def __init__(self, key):
        self.key = key
        self.handler = ClientHandler(enforce_csrf_checks=False)

    def send(self, method, path, body, headers):
        client = Client()
        client.handler = self.handler  # A new one would load the middleware again.
        return client.generic(method, path, body, "application/json", headers=headers)

    def settle(self):
        while drain_once() or process_slow_entry():
            pass
        send_due()

    def with_key(self, key):
        return Driver(key)

    def request(self, method, path, body=None, key=None, **headers):
        """A path without a leading slash is under /api/v1/."""
        path = path if path.startswith(("/", "http")) else f"/api/v1/{path}"
        data = body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return self.send(method, path, data, {"Authorization": f"Bearer {key or self.key}", **headers})

    def expect(self, status, method, path, body=None, **options):
        reply = self.request(method, path, body, **options)
        assert reply.status_code == status, reply.content
        return reply.json() if reply.content else None

    def get(self, path):
        return self.expect(200, "GET", path)

    def list(self, path):
        page = self.get(path)
        return page["results"] + (self.list(page["next"]) if page["next"] else [])

    def create(self, path, **fields):
        return self.expect(201, "POST", path, fields)

    def patch(self, path, **fields):
        changed = self.expect(200, "PATCH", path, fields)
        self.settle()
        return changed

    def integration(self, type="custom-etl-connector", name=None, **fields):
        return self.create("integrations/", name=name or f"{type}-{next(_numbers)}", type=type, **fields)

    def audience(self, *targets, name=None, **fields):
        """Each target is a mail address or a webhook's URL."""
        recipients = [{"channel": "webhook" if "://" in t else "email", "target": t} for t in targets]
        return self.create(
            "audiences/", name=name or f"audience-{next(_numbers)}", recipients=recipients, **fields
        )

    def monitor(self, integration, *audiences, name=None, **fields):
        fields.setdefault("audiences", [audience["id"] for audience in audiences])
        return self.create(
            "monitors/", name=name or f"monitor-{next(_numbers)}", integration=integration["id"], **fields
        )

    def user(self, role, **fields):
        """A driver for a new user, whose API object is its `account`."""
        name = f"{role}-{next(_numbers)}"
        account = self.create(
            "users/", **{"username": name, "email": f"{name}@example.com", "role": role, **fields}
        )
        driver = self.with_key(issue_key(User.objects.get(pk=account["id"]))[1])
        driver.account = account
        return driver

    def push(self, source, path, *bodies):
        for body in bodies:
            self.expect(202, "POST", path, body, key=source["key"])
        self.settle()

    def push_runs(self, integration, *events):
        self.push(integration, "/ingest/v1/etl/runs", {"events": events})

    def push_job(self, integration, name, tags=None, **fields):
        if tags is not None:
            fields["properties"] = [{"key": tag} for tag in tags]
        asset = {"job_source_id": name, "name": name, **fields}
        self.push(integration, "/ingest/v1/etl/metadata", {"events": [{"etl_asset": asset}]})

    def push_dbt(self, integration, artifacts, job="nightly", **fields):
        self.push(integration, "/ingest/v1/dbt/artifacts", {"job": job, **artifacts, **fields})
