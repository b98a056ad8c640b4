"""A real `tocsin serve`, on the database that the tests run on."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import httpx

from tests.support.databases import create_database, drop_database
from tests.support.driver import Driver
from tests.support.migrated import migrated_database, migrated_file
from tests.support.receiver import free_port
from tests.support.samples import ROOT
from tests.support.waiting import eventually

TOCSIN = [sys.executable, "-m", "tocsin"]
ADMIN_PASSWORD = "a password for tests"


class RemoteDriver(Driver):
    def __init__(self, url, key):
        super().__init__(key)
        self.http = httpx.Client(base_url=url, timeout=60, trust_env=False)

    def send(self, method, path, body, headers):
        return self.http.request(
            method, path, content=body, headers={"Content-Type": "application/json", **headers}
        )

    def settle(self):
        eventually(lambda: not any(self.get("status/")[name] for name in ("inbox", "outbox")))


class Server:
    def __init__(self, home, database_url=None, copy_of=None, migrated=False, **settings):
        """`copy_of` is a server that has never started. That, or `migrated`, saves migrating again."""
        self.home, self.port, self.process = home, free_port(), None
        self.url = f"http://127.0.0.1:{self.port}"
        template = copy_of.own_database if copy_of else migrated and migrated_database()
        self.own_database = database_url is None and create_database(copy_of=template)
        if migrated and not (database_url or self.own_database):
            shutil.copy(migrated_file(), home / "tocsin.sqlite3")
        if copy_of:
            shutil.copytree(copy_of.home, home, dirs_exist_ok=True)
        self.env = {
            **os.environ,
            "PYTHONPATH": str(ROOT),
            "TOCSIN_HOME": str(home),
            "TOCSIN_URL": self.url,
            "TOCSIN_ADMIN_PASSWORD": ADMIN_PASSWORD,
            "DATABASE_URL": database_url or self.own_database or "",
            "EMAIL_URL": "",
            **settings,
        }
        self.env["TOCSIN_KEY"] = copy_of.api.key if copy_of else self.run("key", "admin").stdout.strip()
        self.api = RemoteDriver(self.url, self.env["TOCSIN_KEY"])

    def run(self, *arguments, check=True, cwd=None, **settings):
        """Runs a `tocsin` command against this server."""
        command, env = [*TOCSIN, *map(str, arguments)], {**self.env, **settings}
        done = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    def start(self):
        with (self.home / "server.log").open("a") as log:
            command = [*TOCSIN, "serve", "--port", str(self.port)]
            self.process = subprocess.Popen(
                command, env=self.env, stdout=log, stderr=log, start_new_session=True
            )
        eventually(self.is_up)
        return self

    def is_up(self):
        assert self.process.poll() is None, self.log
        with suppress(httpx.HTTPError):
            return self.api.http.get("/healthz").is_success
        return False

    @property
    def log(self):
        return (self.home / "server.log").read_text()

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.terminate()
            try:
                self.process.wait(30)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(self.process.pid, signal.SIGKILL)

    def discard(self):
        self.stop()
        if self.own_database:
            drop_database(self.own_database)
