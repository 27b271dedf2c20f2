"""Running uvicorn inside the daemon's event loop, with bounds on what a stranger can send."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from logmem.daemon.endpoints import cannot_listen, spelt
from logmem.server.exchange import LIVE

MAX_HEAD_BYTES = 64 * 1024
REQUEST_SECONDS = 60
ANSWER_SECONDS = 60
DRAIN_SECONDS = 20
# This is longer than common proxies wait, so that the proxy closes an idle connection first.
_KEEP_ALIVE_SECONDS = 75
_HEAD_TOO_LARGE = b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-length: 0\r\n\r\n"


class _Bounded(HttpToolsProtocol):
    """uvicorn would wait for ever for a request or a reader, and gather any amount of headers."""

    _head_bytes: int | None = 0
    _is_whole = False
    _timer: asyncio.TimerHandle | None = None
    _answer_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._timer = self.loop.call_later(REQUEST_SECONDS, transport.close)

    def connection_lost(self, error: Exception | None) -> None:
        self._stop_timer()
        self._stop_answer_timer()
        super().connection_lost(error)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._answer_timer = self.loop.call_later(ANSWER_SECONDS, self._drop_unless_live)

    def resume_writing(self) -> None:
        self._stop_answer_timer()
        super().resume_writing()

    def data_received(self, data: bytes) -> None:
        self._is_whole = False
        super().data_received(data)
        if self._is_whole:
            return
        self._timer = self._timer or self.loop.call_later(REQUEST_SECONDS, self.transport.close)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
                self.transport.write(_HEAD_TOO_LARGE)
                self.transport.close()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes, self._is_whole = 0, True
        if self._timer is not None:
            self._stop_timer()
        super().on_message_complete()

    def _drop_unless_live(self) -> None:
        if self.cycle is not None and self.cycle.scope.get(LIVE):
            self._answer_timer = self.loop.call_later(ANSWER_SECONDS, self._drop_unless_live)
        else:
            self.transport.abort()  # Closing would wait for the client to read what is buffered.

    def _stop_answer_timer(self) -> None:
        if self._answer_timer is not None:
            self._answer_timer.cancel()
            self._answer_timer = None

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the daemon, which closes the store after the last request."""
        yield


class Listener:
    def __init__(self, app: Any, address: tuple[str, int]) -> None:
        family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        try:
            bound = socket.create_server(address, family=family, backlog=2048)
        except (OSError, UnicodeError) as error:
            raise cannot_listen(address, error) from None
        # Connections inherit TCP_NODELAY. Without it, a body waits for its head to be acknowledged.
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.address = spelt(address[0], bound.getsockname()[1])
        config = uvicorn.Config(
            app,
            interface="asgi3",
            http=_Bounded,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,  # Paths and queries hold tenants' names.
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        self._server = _Uvicorn(config)
        self._running = asyncio.create_task(self._server.serve([bound]), name="logmem-http")

    async def drain(self) -> None:
        """Take no more connections, and finish the requests under way."""
        self._server.should_exit = True
        await asyncio.shield(self._running)
