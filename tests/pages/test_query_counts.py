"""No page's query count grows with its rows. Pages are found by their links, so a new one is covered."""

from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.urls import get_resolver, reverse
from django.utils import timezone

from tests.support.driver import run_event
from tests.support.pages import browsing, crawl


class Platform:
    """Each growth adds one of everything, and more to the rows that are already there."""

    def __init__(self, api):
        self.api, self.size = api, 0
        self.etl, self.warehouse = (
            api.integration("airflow"),
            api.create("warehouses/", name="main", type="snowflake"),
        )
        self.domain = api.create("domains/", name="shop", tags=["shop"], warehouses=[self.warehouse["id"]])[
            "id"
        ]
        self.readers = {
            "admin": api.user("admin", all_domains=True),
            "editor": api.user("editor", domains=[self.domain]),
        }

    def grow(self):
        api, self.size = self.api, self.size + 1
        name, names = f"job_{self.size}", [f"job_{number + 1}" for number in range(self.size)]
        tables = [{"fully_qualified_name": f"db:shop.table_{self.size + step}"} for step in (0, 1)]
        api.integration(domains=[self.domain])
        api.create("warehouses/", name=name, type="postgres", domains=[self.domain])
        api.push_job(self.etl, name, ["shop", name], inputs=tables[:1], outputs=tables[1:])
        job = api.list(f"jobs/?name={name}")[0]["id"]
        audience = api.audience(f"{name}@example.com", domain=self.domain)
        monitor = api.monitor(self.etl, audience, domain=self.domain, notes=name)
        api.monitor(self.etl, audience, domain=self.domain, conditions=["job_sla_miss"])
        size = {"type": "absolute_volume", "operator": "GT", "threshold_value": 5}
        volume = {"warehouse": "main", "table": tables[0]["fully_qualified_name"], "alert_conditions": [size]}
        api.create("monitors/", name=name, domain=self.domain, audiences=[audience["id"]], volume=volume)
        for reader in self.readers.values():
            reader.create("subscriptions/", report="fail", jobs=[job], channels=["email"])
            reader.create("keys/", name=name)
        tasks = dict.fromkeys(names, "failed")
        api.push_runs(self.etl, *(run_event(each, tasks=tasks, error="Broke") for each in names))
        api.push_runs(self.etl, run_event(f"closed_{name}"))
        colleague = api.user("responder", domains=[self.domain])
        for alert in api.list("alerts/?open=true"):
            colleague.patch(f"alerts/{alert['id']}/", comment=name, assignee=colleague.account["id"])
        tomorrow = (timezone.now() + timedelta(days=1)).isoformat()
        colleague.create("silences/", job=job, monitor=monitor["id"], reason=name, ends_at=tomorrow)


def queries_for(client, path):
    client.get(path)  # fills what is cached until the next edit
    with CaptureQueriesContext(connection) as captured:
        reply = client.get(path)
        b"".join(reply)
    return len(captured)


@pytest.mark.parametrize("role", ["admin", "editor"])
def test_more_rows_take_no_more_queries(api, role):
    platform = Platform(api)
    platform.grow()
    platform.grow()
    client = browsing(platform.readers[role])
    names = [
        name
        for name in get_resolver().reverse_dict
        if str(name).startswith("api-") and name.endswith("-list")
    ]
    paths = [*crawl(client), *map(reverse, names)]
    assert len(paths) > 40
    before = {path: queries_for(client, path) for path in paths}
    platform.grow()
    platform.grow()
    after = {path: queries_for(client, path) for path in paths}
    assert {path: (before[path], count) for path, count in after.items() if count > before[path]} == {}
