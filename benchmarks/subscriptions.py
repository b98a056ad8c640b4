"""What subscriptions cost the drain, when they don't match and when they do. `--profile` shows where."""

import cProfile
import json
import pstats
import sys
import time
from uuid import UUID

from benchmarks.harness import SMALL, admin_driver, load_django, print_table

SUBSCRIPTIONS, RUNS_A_BATCH, BATCHES = (2000, 250, 2) if SMALL else (10_000, 500, 10)
EACH_USER = 10


def main() -> None:
    load_django()
    from audiences.models import Delivery
    from pipeline.drain import drain_once
    from pipeline.inbox import accept
    from pipeline.intake.jobs import RUNS
    from tests.support.recent import recent_run

    etl = UUID(admin_driver().integration()["id"])
    profile = cProfile.Profile()

    def drain(prefix: str, count: int = RUNS_A_BATCH) -> float:
        events = [recent_run(f"{prefix}-{n}") for n in range(count)]
        accept(RUNS, etl, json.dumps({"events": events}).encode())
        started = time.process_time()
        profile.runcall(drain_once) if "--profile" in sys.argv and prefix == "watched" else drain_once()
        return time.process_time() - started

    def measure(name: str, prefix: str) -> tuple[str, ...]:
        drain(prefix)
        before = Delivery.objects.count()
        spent = sum(drain(prefix) for _ in range(BATCHES))
        messages = Delivery.objects.count() - before
        each_message = f"{spent / messages * 1e6:,.0f} µs" if messages else ""
        return name, f"{spent / BATCHES / RUNS_A_BATCH * 1e6:,.0f} µs", f"{messages:,}", each_message

    drain("watched")
    rows = [measure("No subscriptions", "other")]
    subscribe(etl)
    rows.append(("Loading them, once after an edit", f"{drain('other', 1) * 1000:,.0f} ms", "", ""))
    rows.append(measure(f"{SUBSCRIPTIONS:,} subscriptions to other jobs", "other"))
    rows.append(measure(f"{SUBSCRIPTIONS:,} subscriptions to these jobs", "watched"))
    print_table(("Drain", "CPU time for a failed run", "Messages", "CPU time for a message"), rows)
    if "--profile" in sys.argv:
        pstats.Stats(profile).sort_stats("cumulative").print_stats(40)


def subscribe(integration_id: UUID) -> None:
    from django.contrib.auth.models import Group

    from access.models import User
    from audiences.models import Report, Subscription
    from jobs.models import Job

    users = User.objects.bulk_create(
        User(username=f"user-{n}", email=f"user-{n}@example.com", all_domains=True)
        for n in range(SUBSCRIPTIONS // EACH_USER)
    )
    report = Report.objects.get(slug="fail")
    subscriptions = Subscription.objects.bulk_create(
        Subscription(user=users[n // EACH_USER], report=report, channels=["email"])
        for n in range(SUBSCRIPTIONS)
    )
    Subscription.jobs.through.objects.bulk_create(
        Subscription.jobs.through(
            subscription=row, job_id=Job.id_for(integration_id, f"watched-{n % RUNS_A_BATCH}")
        )
        for n, row in enumerate(subscriptions)
    )
    Group.objects.get(name="viewer").user_set.add(*users)


if __name__ == "__main__":
    main()
