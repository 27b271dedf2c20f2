"""Forwarding a step of a request to a server that holds its shard.

It goes with the caller's own token, which that server checks for itself. Offsets travel in the
clear, so it also carries a proof that only a server of this log can make. `forwarded` answers it
from its own shards or refuses, so nothing is forwarded twice.
"""

import asyncio
import hmac
import io
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import aiohttp
import msgspec

from logmem.client import protocol, streams
from logmem.client.errors import Lost, NotReady, Problem, TooLateToRetry, error_of
from logmem.client.transport import BROKEN, was_never_sent
from logmem.engine.backend import Store, Stream, Write
from logmem.runtime.timing import deadline_in, seconds_until
from logmem.shards.group import Group
from logmem.shards.router import Router
from logmem_projections.errors import OutcomeUnknown, Unavailable
from logmem_projections.format import codec
from logmem_projections.query.base import Read
from logmem_projections.query.changes import Decision

_T = TypeVar("_T")

PATH = "/v1/shards/{number}"
PROOF = "logmem-proof"

# The token of the request under way, which a forwarded call is sent with.
caller_token: ContextVar[str] = ContextVar("logmem_caller_token")

# The share of the timeout to wait for one peer. A client waits a quarter for one server, so with
# less than that it is this server, and not the client, that tries the next copy.
_PATIENCE = 0.2
_SUSPECTED_SECONDS = 10
_KEEP_ALIVE_SECONDS = 30
_UNREACHABLE = "%s does not answer (%s); if that server is up, check its --advertise"

logger = logging.getLogger("logmem.shards")


def proof_for(secret: bytes, token: str) -> str:
    return hmac.digest(secret, b"forwarded " + token.encode(), "sha256").hex()


class Peers:
    def __init__(self, router: Router, group: Group, secret: bytes) -> None:
        self.forwarded = 0
        self.lifecycle = router.lifecycle
        self.event_limit = router.event_limit
        self._cache = router.cache
        self._group = group
        self._secret = secret
        # Until when each server that failed to answer is tried last.
        self._suspected: dict[str, float] = {}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(sock_read=3 * protocol.HEARTBEAT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    def urls(self) -> list[str]:
        return self._group.placement.staying if self._group.placement else []

    def elsewhere(self, number: int) -> Store | None:
        return None if self.answers_here(number) else _Elsewhere(self, number)

    def answers_here(self, number: int) -> bool:
        """Whether to answer for a shard here.

        One that is catching up is used only if no peer has it.
        """
        return self._cache.is_warm(number) or self._group.url in self._answering(number)

    async def aclose(self) -> None:
        await self._session.close()

    async def send(
        self, number: int, call: protocol.Call, *, is_stream: bool = False
    ) -> tuple[aiohttp.ClientResponse, bytes]:
        """A read that fails goes on to the next holder, and a write only if it cannot land."""
        body, timeout = codec.encode_json(call), self.lifecycle.timeout
        deadline = deadline_in(timeout) if is_stream else self.lifecycle.deadline()
        urls = sorted(self._answering(number), key=self._is_suspected)
        self.forwarded += 1
        for url in urls:
            is_last = url == urls[-1]
            until = deadline if is_last else min(deadline, deadline_in(timeout * _PATIENCE))
            try:
                async with asyncio.timeout_at(until):
                    return await self._attempt(url, number, body, is_stream)
            except NotReady:
                continue
            except TooLateToRetry:
                raise
            except (*BROKEN, OutcomeUnknown) as error:
                if not self._is_suspected(url):
                    logger.warning(_UNREACHABLE, url, type(error).__name__)
                self._suspected[url] = deadline_in(_SUSPECTED_SECONDS)
                if isinstance(call, protocol.Send) and not was_never_sent(error):
                    raise Lost(
                        "the server that holds the shard did not answer, and the write may have "
                        "landed; retry with the same Idempotency-Key"
                    ) from None
        raise NotReady("no server that holds the shard answers yet; try again in a moment")

    def _answering(self, number: int) -> list[str]:
        return self._group.placement.answering[number] if self._group.placement else []

    def _is_suspected(self, url: str) -> bool:
        return url in self._suspected and seconds_until(self._suspected[url]) > 0

    async def _attempt(
        self, url: str, number: int, body: bytes, is_stream: bool
    ) -> tuple[aiohttp.ClientResponse, bytes]:
        if (token := caller_token.get(None)) is None:
            raise Unavailable(f"shard {number} has moved to another server")
        response = await self._session.post(
            url + PATH.format(number=number),
            data=io.BytesIO(body) if len(body) > 2**16 else body,
            headers={"Authorization": f"Bearer {token}", PROOF: proof_for(self._secret, token)},
            allow_redirects=False,
        )
        is_answer = response.status == 200 and response.content_type == "application/vnd.msgpack"
        if is_answer and is_stream:
            return response, b""
        async with response:
            answer = await response.read()
        if is_answer:
            return response, answer
        try:
            raise error_of(msgspec.json.decode(answer, type=Problem))
        except msgspec.MsgspecError:
            raise Lost(f"{url} answered with status {response.status}") from None


class _Elsewhere:
    """The `Store` for a shard that other servers hold. Their reads are always fresh."""

    def __init__(self, peers: Peers, number: int) -> None:
        self._peers = peers
        self._number = number

    async def read(self, query: Read[_T], consistency: object) -> _T:
        _, answer = await self._peers.send(self._number, protocol.asking(query))
        return cast(_T, protocol.unpacker(protocol.answer_type(type(query)))(answer))

    async def write(self, write: Write) -> Decision:
        call = protocol.sending(write, self._peers.event_limit(write.limit))
        return protocol.unpack_decision((await self._peers.send(self._number, call))[1])

    async def stream(
        self, stream: Stream[_T], turn: asyncio.Semaphore | None = None
    ) -> AsyncIterator[_T]:
        call, decode = protocol.Follow(cast(Any, stream)), protocol.stream_codec(stream)[1]
        response, _ = await self._peers.send(self._number, call, is_stream=True)
        try:
            async with aclosing(streams.values_in(response)) as values:
                async for value in values:
                    if turn is not None:
                        await turn.acquire()
                    yield decode(value)
        except BROKEN:
            raise NotReady("the shard's server went away; resume from the last position") from None
