"""A Redis server of the tests' own, on loopback, from Debian's binary."""

import subprocess
import tempfile
from contextlib import contextmanager

from tests.support.receiver import free_port, is_listening
from tests.support.waiting import eventually


@contextmanager
def redis_server():
    """Gives its URL."""
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process,
    ):
        try:
            eventually(lambda: is_listening(port))
            yield f"redis://127.0.0.1:{port}"
        finally:
            process.terminate()
