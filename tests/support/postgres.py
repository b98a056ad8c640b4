"""A PostgreSQL server of the tests' own, on loopback, from Debian's binaries."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.receiver import free_port, is_listening
from tests.support.waiting import eventually


class Postgres:
    """Keywords are server settings. Use it in a `with`, or call `start` and in the end `discard`."""

    def __init__(self, **settings):
        self.binaries = max(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda p: float(p.parent.name))
        # Not pytest's folder, which only its owner may enter: PostgreSQL refuses to run as root.
        self.folder = Path(tempfile.mkdtemp(prefix="tocsin-postgres-"))
        self.owner = "postgres" if os.getuid() == 0 else None
        if self.owner:
            shutil.chown(self.folder, self.owner)
        self.data, self.log_path, self.port = self.folder / "data", self.folder / "server.log", free_port()
        self.url = f"postgres://postgres@127.0.0.1:{self.port}/postgres"
        self._run("initdb", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-sync")
        own = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": self.folder}
        self.configure(**{**own, "fsync": "off", **settings})

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.discard()

    def copy_database(self, url):
        """Fills this server's database from another, which is much quicker than migrating."""
        dump = subprocess.check_output([self.binaries / "pg_dump", "--no-owner", url])
        psql = [self.binaries / "psql", "--quiet", "--single-transaction", "--set=ON_ERROR_STOP=1", self.url]
        subprocess.run(psql, input=dump, check=True, capture_output=True)

    def configure(self, **settings):
        """Takes effect at the next start."""
        with (self.data / "postgresql.conf").open("a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in settings.items())

    def start(self):
        self._run("pg_ctl", "start", "--wait", "--log", self.log_path)
        return self

    def stop(self, mode="fast"):
        """The mode `immediate` is a crash."""
        if (self.data / "postmaster.pid").exists():
            self._run("pg_ctl", "stop", "--wait", "--mode", mode)

    def restart(self, mode="fast"):
        self.stop(mode)
        return self.start()

    def discard(self):
        self.stop("immediate")
        shutil.rmtree(self.folder)

    def _run(self, program, *arguments):
        command = [self.binaries / program, "--pgdata", self.data, *arguments]
        done = subprocess.run(command, user=self.owner, cwd=self.folder, capture_output=True, text=True)
        log = self.log_path.read_text() if self.log_path.exists() else ""
        assert done.returncode == 0, done.stdout + done.stderr + log


@contextmanager
def pgbouncer(postgres):
    """Debian's PgBouncer with its defaults. Gives a function from a pool mode to a URL."""
    port, modes = free_port(), ("session", "transaction")
    target = f"host=127.0.0.1 port={postgres.port} dbname=postgres user=postgres"
    settings = postgres.folder / "pgbouncer.ini"
    settings.write_text(
        "[databases]\n"
        + "".join(f"{mode} = {target} pool_mode={mode}\n" for mode in modes)
        + f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nauth_type = any\nunix_socket_dir =\n"
    )
    program = shutil.which("pgbouncer") or "/usr/sbin/pgbouncer"
    with subprocess.Popen([program, settings], user=postgres.owner, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: is_listening(port))
            yield lambda mode: f"postgres://postgres@127.0.0.1:{port}/{mode}"
        finally:
            process.kill()
