"""The long fault run, on each database: 200 kills and other faults, over 100,000 events in all."""

import random
import tempfile
from contextlib import nullcontext
from pathlib import Path

from benchmarks.harness import SMALL, load_django, print_table

KILLS = {"kill_one": 88, "kill_everything": 8, "kill_supervisor": 4}
OTHERS = {"fill_disk": 3, "break_receiver": 4}
EVENTS = 50_000


def main() -> None:
    load_django(migrate=False)
    from tests.faults.campaign import Campaign
    from tests.support.postgres import Postgres
    from tests.support.receiver import Receiver
    from tests.support.server import Server

    rows = []
    for name in ("SQLite", "PostgreSQL"):
        counts = KILLS | OTHERS | ({"crash_database": 5} if name == "PostgreSQL" else {})
        faults = [fault for fault, count in counts.items() for _ in range(1 if SMALL else count)]
        random.Random(1).shuffle(faults)
        with (
            tempfile.TemporaryDirectory() as home,
            Postgres(fsync="on") if "crash_database" in counts else nullcontext() as postgres,
        ):
            server = Server(Path(home), postgres.url if postgres else "")
            try:
                campaign = Campaign(server.start(), Receiver(), postgres, seed=1)
                done = campaign.run(faults, events_a_fault=100 if SMALL else -(-EVENTS // len(faults)))
            finally:
                server.stop()
        kills = sum(done.faults[fault] for fault in KILLS)
        wrong = (done.lost, done.alerted_twice, done.never_delivered, done.sent_under_two_ids)
        rows.append(
            (name, f"{done.accepted:,}", kills, done.faults.total() - kills, *map(len, wrong), done.repeats)
        )
    print_table(
        (
            "Database",
            "Accepted",
            "Kills",
            "Other faults",
            "Lost",
            "Alerted twice",
            "Undelivered",
            "Sent under two ids",
            "Repeats, same id",
        ),
        rows,
    )


if __name__ == "__main__":
    main()
