"""Runs Django under granian so that no thread ever waits for a client.

A request gets a thread only when its whole body has arrived, and frees it as soon as its reply is buffered.
In granian's WSGI mode, a few stalled connections can hold every thread. In its asyncio mode, each event
costs 50% more. So this module uses the callbacks that both modes are built on.
"""

import io
import logging
import os
import re
import shutil
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from queue import SimpleQueue
from typing import IO, Any

from django.conf import settings
from django.core.exceptions import RequestDataTooBig
from django.core.handlers.exception import convert_exception_to_response
from django.core.handlers.wsgi import WSGIRequest
from django.db import Error as DatabaseError
from django.http import HttpResponse
from granian._interop import AppBuilder
from granian.rsgi import HTTPProtocol, RSGIProtocolClosed, Scope

from common.stack import with_large_stack
from overview import health
from pipeline.intake import MODULES
from pipeline.intake.endpoint import Rejected, database_unavailable, too_large
from pipeline.intake.middleware import ANONYMOUS_BYTES, allowed_bytes, intake_views
from tocsin.server.garbage import GarbageCounter

logger = logging.getLogger(__name__)

Environ = dict[str, Any]
Work = Callable[[], None]
# A longer body or streamed reply waits in a temporary file.
BYTES_IN_MEMORY = 2**18
# Temporary files leave this much disk space free for the database, or 5% of a small disk.
SPARE_DISK_BYTES = 100 * 2**20
# A client that sends or reads nothing for this long is dropped.
IDLE_SECONDS = 60
_UNPREFIXED_HEADERS = {"content-type": "CONTENT_TYPE", "content-length": "CONTENT_LENGTH"}


class Gateway(AppBuilder):
    """Receives granian's requests. Each web process has one."""

    def __init__(self, application: Callable[..., Any], *_: Any) -> None:
        self.application = application
        self.intake_views = {path: convert_exception_to_response(v) for path, v in intake_views().items()}
        self.threads = _Threads(int(os.environ.get("TOCSIN_WEB_THREADS", 4)))
        self.garbage = GarbageCounter()
        # Requests and replies that wait for a client, and since when. The thread that pops one handles it.
        self.waiting: dict[_Request | _Stream, float] = {}
        threading.Thread(target=self._drop_idle_clients, daemon=True).start()

    def on_request(self, protocol: HTTPProtocol, scope: Scope) -> None:
        _Request(self, protocol, _environ(scope)).advance()

    def on_websocket(self, protocol: Any, scope: Scope) -> None:
        protocol.close(404)

    def _drop_idle_clients(self) -> None:
        while True:
            time.sleep(IDLE_SECONDS / 10)
            for waiter, since in self.waiting.copy().items():
                if time.monotonic() - since > IDLE_SECONDS and self.waiting.pop(waiter, 0) > 0:
                    waiter.drop()


class _Threads:
    """A thread pool that reserves one thread for urgent requests: events and health checks."""

    def __init__(self, count: int) -> None:
        self._ready: SimpleQueue[tuple[Work, bool]] = SimpleQueue()
        self._held_back: deque[Work] = deque()
        self._free_slots, self._lock = max(count - 1, 1), threading.Lock()
        for _ in range(count):
            threading.Thread(target=with_large_stack, args=[self._serve], daemon=True).start()

    def run(self, work: Work, *, is_urgent: bool) -> None:
        if not is_urgent:
            with self._lock:
                if not self._free_slots:
                    self._held_back.append(work)
                    return
                self._free_slots -= 1
        self._ready.put((work, is_urgent))

    def _serve(self) -> None:
        while True:
            work, is_urgent = self._ready.get()
            try:
                work()
            except BaseException:
                logger.exception("A request raised")
            del work
            if not is_urgent:
                with self._lock:
                    if self._held_back:
                        self._ready.put((self._held_back.popleft(), False))
                    else:
                        self._free_slots += 1


class _RefusedBody(io.BytesIO):
    """Replaces a large body that came without a key. Most views refuse such a request before reading it."""

    def read(self, *_: Any) -> bytes:
        raise RequestDataTooBig("The body is too large for a request without a key.")

    readline = read


class _Request:
    def __init__(self, gateway: Gateway, protocol: HTTPProtocol, environ: Environ) -> None:
        self._gateway, self._protocol, self._environ = gateway, protocol, environ
        self._declared = int(environ.get("CONTENT_LENGTH") or 0)
        is_chunked = environ.pop("HTTP_TRANSFER_ENCODING", None) or environ["SERVER_PROTOCOL"] == "HTTP/2"
        self._reader = protocol.reader() if self._declared or is_chunked else None
        self._body: IO[bytes] = io.BytesIO()
        self._size, self._limit = 0, ANONYMOUS_BYTES
        self._status = 500
        self._headers: list[tuple[str, str]] = []

    def advance(self) -> None:
        """Checks the body's size, then reads more of it or queues the request for a thread."""
        if max(self._size, self._declared) > self._limit:
            if self._limit > ANONYMOUS_BYTES:
                self._refuse(too_large(self._limit))
            else:
                self._gateway.threads.run(self._raise_limit, is_urgent=True)
        elif self._reader:
            self._gateway.waiting[self] = time.monotonic()
            self._stop_reading = self._reader.read(self._on_chunk, self._on_disconnect)
        else:
            # A large upload is never urgent, because it may wait on its thread until others are parsed.
            is_urgent = self._size <= ANONYMOUS_BYTES and _urgent_paths().match(
                self._environ["PATH_INFO"][1:]
            )
            self._gateway.threads.run(self._answer, is_urgent=bool(is_urgent))

    def drop(self) -> None:
        self._stop_reading()
        self._refuse(Rejected(408, f"No more of the body came for {IDLE_SECONDS} seconds."))

    def _on_chunk(self, chunk: bytes, has_ended: bool) -> None:
        if not self._gateway.waiting.pop(self, None):
            return
        self._size += len(chunk)
        if has_ended and self._size < self._declared:
            self._refuse(Rejected(400, "The body ended before its Content-Length."))
            return
        if has_ended or self._size == self._declared > 0:
            self._reader = None
        try:
            if self._size <= BYTES_IN_MEMORY:
                self._body.write(chunk)
            else:
                if isinstance(self._body, io.BytesIO):
                    chunk, self._body = self._body.getvalue() + chunk, _temporary_file()
                _append(self._body, chunk)
        except OSError as error:
            detail = f"The body cannot be stored: {error.strerror}. Send it again."
            self._refuse(Rejected(503, detail, {"Retry-After": "30"}))
        else:
            self.advance()

    def _on_disconnect(self) -> None:
        if self._gateway.waiting.pop(self, None):
            self._refuse(Rejected(400, "The body broke off."))

    def _raise_limit(self) -> None:
        try:
            self._limit = allowed_bytes(self._environ)
        except DatabaseError:
            self._refuse(database_unavailable())
            return
        if self._limit > ANONYMOUS_BYTES:
            self.advance()
        else:
            self._body.close()
            self._body, self._size = _RefusedBody(), max(self._size, self._declared)
            self._gateway.threads.run(self._answer, is_urgent=False)

    def _refuse(self, rejection: Rejected) -> None:
        self._write(rejection.response)
        self._protocol.close()
        with suppress(OSError):
            self._body.close()

    def _write(self, response: Any) -> None:
        self._protocol.write_bytes(response.status_code, list(response.items()), response.content)

    def _answer(self) -> None:
        self._body.seek(0)
        self._environ["wsgi.input"], self._environ["CONTENT_LENGTH"] = self._body, str(self._size)
        stream = response = None
        try:
            if view := self._gateway.intake_views.get(self._environ["PATH_INFO"]):
                # Django's signals around a request would add a sixth to an event's cost.
                self._write(view(WSGIRequest(self._environ)))
                return
            response = self._gateway.application(self._environ, self._start)
            if isinstance(response, HttpResponse):
                self._protocol.write_bytes(self._status, self._headers, response.content)
            elif self._status == 200 and (file := getattr(response, "file_to_stream", None)):
                self._protocol.write_file(self._status, self._headers, file.name)
            else:
                held = bytearray()
                for chunk in response:
                    held += chunk
                    if len(held) > BYTES_IN_MEMORY:
                        stream = stream or _Stream(self._gateway, self._protocol, self._status, self._headers)
                        if not stream.add(held):
                            return
                        held.clear()
                if stream:
                    stream.add(held, is_last=True)
                else:
                    self._protocol.write_bytes(self._status, self._headers, bytes(held))
        except BaseException:
            if stream:
                stream.drop()
            raise
        finally:
            if not stream:
                # With no reply written, granian answers 500.
                self._protocol.close()
            self._body.close()
            if response is not None:
                response.close()
            self._gateway.garbage.add(self._size + len(getattr(response, "content", b"")))

    def _start(self, status: str, headers: list[tuple[str, str]]) -> None:
        # Django puts a space before each cookie.
        self._status, self._headers = int(status[:3]), [(name, text.strip()) for name, text in headers]


class _Stream:
    """A long reply. A thread appends it to a temporary file, and the client reads that at its own speed."""

    def __init__(self, gateway: Gateway, protocol: HTTPProtocol, status: int, headers: Any) -> None:
        self._waiting, self._protocol, self._file = gateway.waiting, protocol, _temporary_file()
        self._writer: Any = protocol.writer(status, headers)
        self._lock = threading.RLock()
        self._sent, self._is_sending, self._is_whole = 0, False, False

    def add(self, chunk: bytearray, *, is_last: bool = False) -> bool:
        """Returns False if the client has disconnected."""
        with self._lock:
            if self._file.closed:
                return False
            _append(self._file, chunk)
            self._is_whole = is_last
            if not self._is_sending:
                self._send()
            return True

    def drop(self) -> None:
        """Breaks the connection, so that the client cannot mistake half an export for a whole one."""
        with self._lock:
            if self._writer:
                self._writer.abort()
            self._end()

    def _send(self) -> None:
        with self._lock:
            self._is_sending = True
            while not self._file.closed and (chunk := os.pread(self._file.fileno(), 2**16, self._sent)):
                self._sent += len(chunk)
                self._waiting[self] = time.monotonic()
                try:
                    # It calls back only if it could not take the chunk at once.
                    if self._writer.write_bytes(chunk, self._send, self.drop) is not None:
                        return
                except RSGIProtocolClosed:
                    self.drop()
            self._waiting.pop(self, None)
            self._is_sending = False
            if self._is_whole:
                self._end()

    def _end(self) -> None:
        self._waiting.pop(self, None)
        # Granian ends the reply when its writer is freed, and may keep our callbacks for longer.
        self._writer = None
        self._protocol.close()
        with suppress(OSError):
            self._file.close()


@cache
def _urgent_paths() -> re.Pattern[str]:
    modules = [health, *map(import_module, MODULES)]
    routes = [route.pattern.regex.pattern for module in modules for route in module.urlpatterns]
    return re.compile("|".join(re.sub(r"\?P<\w+>", "", route) for route in routes))


def _environ(scope: Scope) -> Environ:
    host, _, port = scope.server.rpartition(":")
    environ: Environ = {
        "REQUEST_METHOD": scope.method,
        "SCRIPT_NAME": "",
        "PATH_INFO": scope.path.encode().decode("latin-1"),
        "QUERY_STRING": scope.query_string.encode().decode("latin-1"),
        "SERVER_NAME": host,
        "SERVER_PORT": port,
        "SERVER_PROTOCOL": f"HTTP/{scope.http_version}",
        "REMOTE_ADDR": scope.client.rpartition(":")[0].strip("[]"),
        "wsgi.url_scheme": scope.scheme,
        "wsgi.errors": sys.stderr,
    }
    for name, value in scope.headers.items():
        # WSGI turns dashes into underscores, so a name with an underscore could imitate a proxy's header.
        if "_" not in name:
            key = _UNPREFIXED_HEADERS.get(name) or f"HTTP_{name.upper().replace('-', '_')}"
            if key in environ and name not in _UNPREFIXED_HEADERS:
                value = f"{environ[key]}{'; ' if name == 'cookie' else ','}{value}"
            environ[key] = value
    if scope.authority:
        environ.setdefault("HTTP_HOST", scope.authority)
    return environ


def _temporary_file() -> IO[bytes]:
    return tempfile.TemporaryFile(dir=settings.TOCSIN_HOME)


def _append(file: IO[bytes], chunk: bytes | bytearray) -> None:
    disk = shutil.disk_usage(settings.TOCSIN_HOME)
    if disk.free < min(SPARE_DISK_BYTES, disk.total // 20):
        raise OSError(0, "the disk is nearly full")
    file.write(chunk)
    file.flush()
