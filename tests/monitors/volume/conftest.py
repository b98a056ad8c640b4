from datetime import UTC, datetime, timedelta

import pytest

from tests.support.volume import add_rule, add_warehouse, push_size, run

MONDAY = datetime(2026, 3, 2, tzinfo=UTC)


class Watched:
    """A table whose size is pushed each hour, under one rule."""

    def __init__(self, api, clock, audiences):
        self.api, self.clock, self.audiences = api, clock, audiences
        clock.move_to(MONDAY, tick=False)
        self.warehouse = add_warehouse(api)

    def add(self, condition, **keys):
        keys = {"schedule": {"type": "manual"}, **keys}
        self.rule = add_rule(self.api, self.warehouse, condition, *self.audiences, **keys)
        self.path = f"monitors/{self.rule['id']}/"

    def has(self, *sizes, minutes=60):
        """Gives the alerts' statuses after the last."""
        for rows in sizes:
            self.clock.shift(timedelta(minutes=minutes))
            push_size(self.api, self.warehouse, rows)
            run(self.api, self.rule)
        self.rule = self.api.get(self.path)
        return self.statuses()

    def statuses(self):
        return sorted(alert["status"] for alert in self.api.list("alerts/"))

    def close(self, status="expected"):
        alert = max(self.api.list("alerts/?status=open"), key=lambda alert: alert["opened_at"])
        self.api.patch(f"alerts/{alert['id']}/", status=status)


@pytest.fixture
def orders(api, time_machine, hook):
    return Watched(api, time_machine, [hook, api.audience("data@example.com")])
