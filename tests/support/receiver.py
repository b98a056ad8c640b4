"""Real servers on loopback that take what Tocsin sends."""

import email
import email.policy
import json
import socket
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from aiosmtpd.controller import Controller


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@dataclass
class Received:
    method: str
    path: str
    headers: Any
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Receiver(ThreadingHTTPServer):
    """Keeps each request. Set `reply` to a function from a request to (status, body[, headers])."""

    request_queue_size = 256

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.requests = []
        self.reply = lambda request: (200, "ok")
        self.url = f"{'https://localhost' if tls else 'http://127.0.0.1'}:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def bodies(self, path=None):
        return [request.json for request in self.requests if path in (None, request.path)]

    def types(self, path=None):
        return [body["type"] for body in self.bodies(path)]

    def handle_error(self, request, client_address):
        """A killed sender breaks its connections, which is no error here."""

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        length = int(self.headers.get("content-length", 0))
        request = Received(self.command, self.path, self.headers, self.rfile.read(length))
        if len(request.body) < length:
            return
        self.server.requests.append(request)
        status, body, *rest = self.server.reply(request)
        headers = dict(rest[0]) if rest else {}
        if isinstance(body, dict | list):
            body, headers = json.dumps(body), {"Content-Type": "application/json", **headers}
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = handle_any

    def log_message(self, *_):
        pass


class Mailbox:
    """An SMTP server. `refusals` maps an address to the reply it gets."""

    def __init__(self, **options):
        self.mails, self.refusals = [], {}
        self.controller = Controller(
            self, hostname="127.0.0.1", port=free_port(), ready_timeout=30, **options
        )
        self.controller.start()
        self.port = self.controller.port
        self.url = f"smtp://127.0.0.1:{self.port}"

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address in self.refusals:
            return self.refusals[address]
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.mails.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"

    def to(self, address):
        return [mail for mail in self.mails if mail["To"] == address]

    def stop(self):
        self.controller.stop()
