"""Posts numbered failures to real processes while things break, then checks them against the ledger."""

import itertools
import os
import random
import signal
import sqlite3
import subprocess
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass

import httpx
import psutil
import psycopg

from tests.faults.features import LONG_AGO, Digests, ScheduledMonitors, SlackButtons
from tests.support.driver import run_event
from tests.support.receiver import is_listening
from tests.support.server import eventually

JOBS = 200
# Leases are ended this often, also those of workers that are alive. Work must not be doubled even then.
SKIP_SECONDS = 10
LEASES = {
    "django_q_ormq": "lock",
    "lineage_warehouse": "busy_until",
    "jobs_sourcestate": "busy_until",
    "alerts_slackclick": "busy_until",
    "alerts_slackrefresh": "busy_until",
}


@dataclass
class Outcome:
    accepted: int
    faults: Counter
    lost: set
    alerted_twice: set
    never_delivered: set
    sent_under_two_ids: set
    repeats: int
    status: dict
    tally: dict  # how often each thing in `tests.faults.features` happened


class Campaign:
    """Each failure is its own run, under a monitor with no grouping: one alert and one message for each."""

    def __init__(self, server, receiver, fakes, rounds, postgres=None, seed=0):
        """Each of the first `rounds` faults also strikes monitors, a digest and clicks in Slack."""
        self.server, self.receiver, self.postgres = server, receiver, postgres
        self.random, self.faults = random.Random(seed), Counter()
        self.accepted, self.receiver_fault = set(), None
        self.etl = server.api.integration()
        server.api.monitor(self.etl, server.api.audience(receiver.url), grouping={"mode": "no_grouping"})
        self.taken = []
        receiver.reply = self._answer
        self.rounds, self.skipped_at = rounds, time.monotonic()
        with ThreadPoolExecutor() as pool:
            buttons = pool.submit(SlackButtons, self, rounds, fakes)
            monitors, self.digests = ScheduledMonitors(self, rounds), Digests(self, rounds)
            self.buttons = buttons.result()
        self.features = [monitors, self.digests, self.buttons]

    def run(self, faults, events_a_fault):
        """Posts `events_a_fault` events while each fault strikes."""
        numbers = itertools.count()
        with ThreadPoolExecutor(4) as posters, ThreadPoolExecutor(len(self.features)) as players:
            for number, fault in enumerate(faults):
                batches, left = [], events_a_fault
                while left:
                    size = min(left, self.random.choice([1, 1, 5, 40]))
                    batches.append([next(numbers) for _ in range(size)])
                    left -= size
                posting = [posters.submit(self._post, batch) for batch in batches]
                self.digests.make_due()
                if number < self.rounds:
                    posting += [players.submit(feature.play, number) for feature in self.features]
                time.sleep(self.random.uniform(0, 0.25))
                getattr(self, fault)()
                self.faults[fault] += 1
                for post in posting:
                    post.result()
                eventually(self._is_working, 120)
                self._skip_leases()
        self.skipped_at = 0
        eventually(lambda: self._is_settled() and self.digests.is_finished(), 1800)
        return self._outcome()

    def kill_one(self):
        with suppress(psutil.NoSuchProcess):
            self.random.choice(self._processes()[1:]).kill()

    def kill_everything(self):
        os.killpg(self.server.process.pid, signal.SIGKILL)
        self._start_again()

    def kill_supervisor(self):
        self.server.process.kill()
        self._start_again()

    def crash_database(self):
        self.postgres.restart("immediate")

    def fill_disk(self):
        """No file of the database's processes can be written to, as on a full disk."""
        postmaster = self.postgres and int((self.postgres.data / "postmaster.pid").read_text().split()[0])
        processes = _family(postmaster) if postmaster else self._processes()
        _limit_files(processes, 0, self.postgres and self.postgres.owner)
        probe = {"events": [run_event("probe", "success")]}
        eventually(lambda: self._send("/ingest/v1/etl/runs", probe, key=self.etl["key"]) == 503)
        time.sleep(1)
        if self.postgres:
            with suppress(AssertionError):
                self.postgres.stop("immediate")
            self.postgres.start()
        else:
            _limit_files(self._processes(), "unlimited")

    def break_receiver(self):
        self.receiver_fault = itertools.cycle(["down", "slow", "limited", "refusing"])
        time.sleep(1)
        self.receiver_fault = None

    def _answer(self, request):
        faults = self.receiver_fault
        match faults and next(faults):
            case "down":
                raise ConnectionError
            case "limited":
                return 429, "", {"Retry-After": 1}
            case "refusing":
                return 403, ""
            case "slow":
                threading.Event().wait(2)
        self.taken.append(request)
        return 200, ""

    def _post(self, numbers):
        events = [run_event(f"job-{n % JOBS}", run=f"run-{n}", minute=n) for n in numbers]
        self.post("/ingest/v1/etl/runs", {"events": events}, key=self.etl["key"])
        self.accepted.update(event["run_source_id"] for event in events)

    def post(self, path, body, accepted=(202,), **options):
        """Sends until accepted, as real clients do, so some requests arrive twice."""
        eventually(lambda: self._send(path, body, accepted, **options) in accepted, 180)

    def messages(self, path):
        """The bodies that the receiver took at this path, one for each id."""
        return list({own.headers["webhook-id"]: own.json for own in self.taken if own.path == path}.values())

    def _send(self, path, body, accepted=(202,), **options):
        with suppress(httpx.HTTPError):
            reply = self.server.api.request("POST", path, body, **options)
            assert reply.status_code in (*accepted, 503), (path, reply.status_code, reply.text)
            return reply.status_code
        return None

    def _start_again(self):
        self.server.process.wait()
        eventually(lambda: not is_listening(self.server.port))
        self.server.start()

    def _processes(self):
        return _family(self.server.process.pid)

    def _status(self):
        with suppress(httpx.HTTPError):
            reply = self.server.api.request("GET", "status/")
            return reply.json() if reply.status_code == 200 else None
        return None

    def _is_working(self):
        return self._status() and not self.query("SELECT id FROM pipeline_entry WHERE lane = 'fast' LIMIT 1")

    def _skip_leases(self):
        if is_due := time.monotonic() - self.skipped_at > SKIP_SECONDS:
            self.skipped_at = time.monotonic()
            for table, column in LEASES.items():
                # A worker may lock the same rows in another order. The next skip tries again.
                with suppress(psycopg.errors.DeadlockDetected):
                    self.query(f"UPDATE {table} SET {column} = {LONG_AGO} WHERE {column} IS NOT NULL")
        return is_due

    def _is_settled(self):
        if self._skip_leases():
            self.buttons.skip_waits()
        status = self._status()
        if (
            status
            and status["outbox"]
            and not self.query(
                "SELECT id FROM audiences_delivery WHERE state = 'pending' AND tries = 0 LIMIT 1"
            )
        ):
            # Skips the wait for leases and retries, as the clock jumping ahead would.
            self.query("UPDATE audiences_delivery SET next_try_at = created_at WHERE state = 'pending'")
        time.sleep(0.5)
        return status and not status["inbox"] and not status["outbox"]

    def query(self, sql):
        path = self.server.home / "tocsin.sqlite3"
        with closing(
            psycopg.connect(self.server.env["DATABASE_URL"]) if self.postgres else sqlite3.connect(path, 30)
        ) as database:
            cursor = database.execute(sql)
            rows = cursor.fetchall() if cursor.description else []
            database.commit()
            return rows

    def _outcome(self):
        alerts = Counter(
            run
            for (run,) in self.query(
                "SELECT run_source_id FROM alerts_failure"
                " JOIN alerts_alertfailure link ON link.failure_id = alerts_failure.id"
                " WHERE run_source_id LIKE 'run-%'"
            )
        )
        ids, taken = defaultdict(set), [request for request in self.taken if request.path == "/"]
        for request in taken:
            ids[request.json["data"]["failures"][0]["run"]].add(request.headers["webhook-id"])
        return Outcome(
            accepted=len(self.accepted),
            faults=self.faults,
            lost=self.accepted - alerts.keys(),
            alerted_twice={run for run, count in alerts.items() if count > 1},
            never_delivered=self.accepted - ids.keys(),
            sent_under_two_ids={run for run, sent in ids.items() if len(sent) > 1},
            repeats=len(taken) - len(ids),
            status=self._status(),
            tally={name: count for feature in self.features for name, count in feature.tally()},
        )


def _family(pid):
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def _limit_files(processes, size, owner=None):
    for process in processes:
        subprocess.run(
            ["prlimit", f"--pid={process.pid}", f"--fsize={size}:"], user=owner, capture_output=True
        )
