"""The HTTP endpoints. They run on threads of their own, so a busy fold delays no probe."""

import asyncio
import socket
import socketserver
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, TypeAlias

from logmem import Memory
from logmem.daemon.health import Health
from logmem.daemon.metrics import Metrics
from logmem_projections.errors import Unavailable

Pages: TypeAlias = Mapping[str, Callable[[], tuple[HTTPStatus, str]]]

_MOST_CONNECTIONS = 64
_CLIENT_SECONDS = 5


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = _MOST_CONNECTIONS

    def __init__(self, address: tuple[str, int], pages: Pages) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self.pages = pages
        self._slots = threading.BoundedSemaphore(_MOST_CONNECTIONS)
        super().__init__(address, _Handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._slots.acquire(blocking=False)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._slots.release()


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = _CLIENT_SECONDS

    def handle(self) -> None:
        try:
            super().handle()
        except ConnectionError:
            self.close_connection = True  # a probe that gave up is no event

    def do_GET(self) -> None:
        page = self.server.pages.get(self.path.partition("?")[0])
        missing = HTTPStatus.NOT_FOUND, f"try {', '.join(self.server.pages)}\n"
        status, text = page() if page else missing
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def version_string(self) -> str:
        return "logmem"

    def log_message(self, format: str, *args: Any) -> None:
        """Probes come every few seconds, and would drown the log."""


class Probes:
    """The daemon's front on the core install."""

    def __init__(self, address: tuple[str, int]) -> None:
        self._address = address

    @asynccontextmanager
    async def listening(self, health: Health, metrics: Metrics) -> AsyncIterator[str]:
        try:
            server = _Server(self._address, pages_of(health, metrics))
        except (OSError, UnicodeError) as error:
            raise cannot_listen(self._address, error) from None
        with server:
            threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
            try:
                yield spelt(self._address[0], server.server_address[1])
            finally:
                server.shutdown()

    async def attend(self, mem: Memory, sharded: object = None) -> None:
        await asyncio.Future()


def pages_of(health: Health, metrics: Metrics) -> Pages:
    return {"/healthz": health.liveness, "/readyz": health.readiness, "/metrics": metrics.page}


def cannot_listen(address: tuple[str, int], error: Exception) -> Unavailable:
    return Unavailable(
        f"cannot listen on {spelt(*address)} ({error}); choose another with --listen"
    )


def spelt(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
