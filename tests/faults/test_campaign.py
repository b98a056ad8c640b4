import os
from contextlib import nullcontext

import pytest

from tests.faults.campaign import Campaign
from tests.support.postgres import Postgres
from tests.support.server import Server

pytestmark = pytest.mark.system


def test_nothing_accepted_is_lost_or_alerts_twice(tmp_path, receiver):
    faults = [*["kill_one"] * 8, "kill_everything", "fill_disk", "break_receiver", "kill_supervisor"]
    with Postgres() if os.environ.get("TEST_DATABASE_URL") else nullcontext() as postgres:
        server = Server(tmp_path, postgres.url if postgres else "")
        try:
            campaign = Campaign(server.start(), receiver, postgres)
            outcome = campaign.run([*faults, "crash_database"] if postgres else faults, events_a_fault=100)
        finally:
            server.stop()
    assert outcome.accepted == 100 * outcome.faults.total()
    assert (
        outcome.lost
        == outcome.alerted_twice
        == outcome.never_delivered
        == outcome.sent_under_two_ids
        == set()
    )
    assert outcome.status == {"inbox": 0, "outbox": 0, "set_aside": 0, "undeliverable": 0}
