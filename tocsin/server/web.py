import os
import socket

from django.urls import get_resolver
from granian import Granian
from granian.constants import Interfaces
from granian.log import LogLevels
from granian.server.mp import WorkerProcess


def load_site() -> None:
    """Done before forking, so that every web process shares it and answers its first request at once."""
    import config.wsgi  # noqa: F401

    get_resolver().url_patterns  # noqa: B018


def run_web(host: str, port: int) -> None:
    # Spawned workers would each load Django again, and would outlive a killed supervisor.
    WorkerProcess._spawn_method = "fork"
    Granian(
        "config.wsgi:application",
        address=host if ":" in host else socket.gethostbyname(host),
        port=port,
        interface=Interfaces.WSGI,
        workers=int(os.environ.get("TOCSIN_WEB_PROCESSES", 2)),
        blocking_threads=int(os.environ.get("TOCSIN_WEB_THREADS", 4)),
        websockets=False,
        workers_kill_timeout=5,
        log_level=LogLevels.error,
    ).serve()
