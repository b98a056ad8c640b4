from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import pytest
import time_machine

from jobs.vendors import api as vendor_api
from pipeline.collection.collector import collect
from pipeline.collection.fetch_requests import queue_due_fetch_requests
from tests.support.driver import run_queued_tasks


class Connected:
    """An integration with a monitor, whose first collection from `fake` is still to come."""

    def __init__(self, api, hook, clock, fake, **connection):
        self.api, self.clock, self.fake = api, clock, fake
        self.integration = api.integration(fake.type, connection={**fake.connection(), **connection})
        self.path = f"integrations/{self.integration['id']}/"
        api.monitor(self.integration, hook)

    def wait(self, **time):
        """Lets time pass, and follows the cues that fall due."""
        self.clock.shift(timedelta(**time))
        queue_due_fetch_requests()
        run_queued_tasks("collection")
        self.api.settle()

    def collect(self):
        """As the schedule does."""
        collect(self.integration["id"])
        self.api.settle()

    def deliver(self, url, body, headers):
        parts = urlsplit(url)
        return self.api.request(
            "POST", f"{parts.path}?{parts.query}", body, **{"Authorization": "", **headers}
        )

    @property
    def state(self):
        return self.api.get(self.path)["state"]

    def failures(self):
        return sorted((failure["job_name"], failure["subject"]) for failure in self.api.list("failures/"))

    def failures_of(self, *jobs):
        return sorted((job, subject) for job in jobs for subject in self.fake.subjects)

    def runs_to_rerun(self):
        """Allows Re-run, and returns what the open alerts then offer."""
        self.api.patch(self.path, allows_rerun=True)
        paths = [f"alerts/{alert['id']}/failed-runs/" for alert in self.api.list("alerts/")]
        return [run for path in paths for run in self.api.get(path)["results"]]

    def active_jobs(self):
        return sorted(job["name"] for job in self.api.list("jobs/") if job["is_active"])


@pytest.fixture
def clock():
    with time_machine.travel(datetime.now(UTC)) as traveller:
        yield traveller


@pytest.fixture
def connect(api, hook, clock, monkeypatch):
    """Takes a fake's class. Unless `collected` is false, the first collection is over."""
    monkeypatch.setattr(vendor_api, "RETRY_WAITS", (0, 0, 0))
    fakes = []

    def start(kind, collected=True, **connection):
        fakes.append(kind())
        fakes[-1].add_job("orders")
        source = Connected(api, hook, clock, fakes[-1], **connection)
        if collected:
            source.wait(seconds=1)
            source.wait(minutes=20)
        return source

    yield start
    for fake in fakes:
        fake.server.stop()
