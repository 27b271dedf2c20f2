"""One connection to a broker: signing in, sessions, throttles and silence.

It builds on aiokafka's private modules, as wire.py does and for the same reasons.
"""

import asyncio
import inspect
import logging
import socket
import weakref
from collections.abc import Callable
from typing import Any

from aiokafka import errors
from aiokafka.abc import AbstractTokenProvider
from aiokafka.conn import AIOKafkaConnection
from aiokafka.protocol.admin import SaslAuthenticateRequest

from logmem.logs.kafka.wire import Server

_CHUNK_BYTES = 64 * 1024
_SLOWEST_UPLOAD = 256 * 1024
_SESSION_SHARE = 0.8
# Seconds of silence before the first probe, between probes, and how many may go unanswered.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


def _without_payloads(record: logging.LogRecord) -> bool:
    """At DEBUG, aiokafka logs whole requests and responses: passwords and memories included."""
    if str(record.msg).startswith(("Request to", "Response from")) and record.args:
        *rest, message = record.args
        record.args = (*rest, type(message).__name__)
    return True


logging.getLogger("aiokafka.conn").addFilter(_without_payloads)


class Connection(AIOKafkaConnection):  # type: ignore[misc]
    """Gives up on a broker that falls silent, however long an answer that keeps coming takes."""

    def __init__(self, server: Server, patience: float, settings: dict[str, Any]) -> None:
        settings = {"client_id": "logmem", **settings}
        if provider := settings.get("sasl_oauth_token_provider"):
            settings["sasl_oauth_token_provider"] = _Tokens(provider)
        super().__init__(*server, request_timeout_ms=patience * 1000, **settings)
        # On the event loop's clock. A broker that throttles reads no request until `muted_until`.
        self.muted_until = 0.0
        self.expires_at = float("inf")
        self.is_receiving = False
        self._patience = self._silence = patience
        self._due = 0.0
        self._watchdog: asyncio.TimerHandle | None = None

    async def open(self) -> None:
        try:
            _, writer = await self.connect()
        except (errors.KafkaError, OSError, EOFError):
            raise
        except Exception as error:  # SCRAM and GSSAPI raise what they please.
            raise errors.SaslAuthenticationFailed(type(error).__name__) from error
        self._request_timeout = None
        link = writer.get_extra_info("socket")
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    async def ask(self, request: Any, *, held: float = 0, size: int = 0) -> Any:
        """The broker may keep the request for `held` seconds, and has `size` bytes to take in."""
        allowance = held + size / _SLOWEST_UPLOAD
        if not self._requests:
            self._silence, self._due = self._patience, self._loop.time() + self._patience
        self._silence = max(self._silence, self._patience + allowance)
        self._due += allowance
        answer = self.send(request)
        if self._watchdog is None:
            self._watchdog = self._loop.call_at(self._due, self._watch)
        response = await answer
        if throttle := getattr(response, "throttle_time_ms", 0):
            self.muted_until = self._loop.time() + throttle / 1000
            self._due += throttle / 1000
        return response

    def send(self, request: Any, expect_response: bool = True) -> Any:
        answer = super().send(request, expect_response)
        return self._signed_in(answer) if isinstance(request, SaslAuthenticateRequest) else answer

    def retire(self) -> None:
        """Close once the requests under way are answered."""
        self.expires_at = -1
        if not self._requests:
            self.close()

    def close(self, reason: Any = None, exc: Any = None) -> Any:
        self.is_receiving = False
        if self._watchdog is not None:
            self._watchdog.cancel()
        return super().close(reason, exc)

    async def _signed_in(self, answer: Any) -> Any:
        """A broker ends a connection that outlasts its session (KIP-368)."""
        response = await answer
        if self._sasl_mechanism == "OAUTHBEARER" and response.sasl_auth_bytes:
            raise errors.SaslAuthenticationFailed("the broker refused the token")
        if lifetime := getattr(response, "session_lifetime_ms", 0):
            self.expires_at = self._loop.time() + lifetime / 1000 * _SESSION_SHARE
        return response

    def _watch(self) -> None:
        self._watchdog = None
        if self._requests and self._loop.time() < self._due:
            self._watchdog = self._loop.call_at(self._due, self._watch)
        elif self._requests:
            self.close(exc=TimeoutError())

    @staticmethod
    async def _read(known: "weakref.ref[Connection]") -> None:
        """Holds the connection weakly while it waits, so that a leaked one can be collected."""
        reader = getattr(known(), "_reader", None)
        while reader is not None:
            left, chunks = int.from_bytes(await reader.readexactly(4)), []
            while left:
                chunks.append(await reader.readexactly(min(left, _CHUNK_BYTES)))
                left -= len(chunks[-1])
                if (connection := known()) is None:
                    return
                connection.hear(None if left else b"".join(chunks))
                del connection

    def hear(self, frame: bytes | None) -> None:
        self._due = self._loop.time() + self._silence
        self.is_receiving = frame is None
        if frame is not None:
            self._handle_frame(frame)
            if self.expires_at < 0:
                self.retire()


class _Tokens(AbstractTokenProvider):  # type: ignore[misc]
    """aiokafka takes only its own subclass. This takes any `token()`, or a function."""

    def __init__(self, provider: Any) -> None:
        self._token = getattr(provider, "token", provider)
        self._extensions: Callable[[], Any] = getattr(provider, "extensions", dict)

    async def token(self) -> Any:
        try:
            if inspect.iscoroutinefunction(self._token):
                return await self._token()
            token = await asyncio.to_thread(self._token)
            return await token if inspect.isawaitable(token) else token
        except Exception as error:
            cause = f"sasl_oauth_token_provider raised {type(error).__name__}"
            raise errors.SaslAuthenticationFailed(cause) from error

    def extensions(self) -> Any:
        return self._extensions()
