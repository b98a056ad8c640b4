"""Starts Alerta and Alertmanager on loopback."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tests.support.receiver import free_port
from tests.support.samples import ROOT
from tests.support.server import eventually

ALERTMANAGER_CONFIG = """
route: {receiver: hook, group_by: ['...'], group_wait: 0s}
receivers: [{name: hook, webhook_configs: [{url: '%s'}]}]
"""


@contextmanager
def alerta(database_url: str) -> Iterator[str]:
    """With gunicorn's advised two workers a core, plus one; no authentication and no plugins' work."""
    address = f"127.0.0.1:{free_port()}"
    workers = str(2 * (os.cpu_count() or 1) + 1)
    command = [
        str(ROOT / ".tools/alerta/bin/gunicorn"),
        "-w",
        workers,
        "--preload",
        "-b",
        address,
        "alerta.app:create_app()",
    ]
    with _running(command, f"http://{address}/management/gtg", DATABASE_URL=database_url):
        yield f"http://{address}"


@contextmanager
def alertmanager(webhook_url: str) -> Iterator[str]:
    address = f"127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "alertmanager.yml")
        config.write_text(ALERTMANAGER_CONFIG % webhook_url)
        flags = [f"--config.file={config}", f"--storage.path={folder}", f"--web.listen-address={address}"]
        with _running(
            ["prometheus-alertmanager", *flags, "--cluster.listen-address="], f"http://{address}/-/ready"
        ):
            yield f"http://{address}"


@contextmanager
def _running(command: list[str], ready_url: str, **settings: str) -> Iterator[None]:
    def is_ready() -> bool:
        assert process.poll() is None, f"{command[0]} ended"
        with suppress(httpx.HTTPError):
            return httpx.get(ready_url, trust_env=False).is_success
        return False

    quiet = subprocess.DEVNULL
    process = subprocess.Popen(command, env={**os.environ, **settings}, stdout=quiet, stderr=quiet)
    try:
        eventually(is_ready)
        yield
    finally:
        process.terminate()
        process.wait()
