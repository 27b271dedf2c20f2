"""Getting one call answered, by whichever server will.

A call that was refused before it began is sent again as it is. One whose answer was lost is in
doubt: a read is simply repeated, and a write is sent again as a retry, which applies at most once.
"""

import asyncio
import io
import random
from collections.abc import Callable, Sequence
from urllib.parse import quote
from weakref import WeakSet

import aiohttp
import msgspec
from yarl import URL

from logmem.client import protocol
from logmem.client.errors import Lost, NotReady, Problem, RateLimited, TooLarge, error_of
from logmem.runtime.timing import deadline_in, seconds_until
from logmem_projections.errors import LogmemError, OutcomeUnknown, Unavailable, closed
from logmem_projections.format.events import Scope

BROKEN = (aiohttp.ClientError, asyncio.IncompleteReadError, OSError)

_CONNECTIONS = 64
# Below the server's own, so that it is rarely the server that closes a connection.
_KEEP_ALIVE_SECONDS = 30
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5
_LARGE_BODY = 2**16


class Transport:
    def __init__(self, urls: Sequence[str], token: str, timeout: float) -> None:
        self._urls = list(urls)
        self._current = 0
        self._timeout = timeout
        self._open_streams: WeakSet[aiohttp.ClientResponse] = WeakSet()
        # Streams stay open, so they must not use up the calls' connections.
        self._calls, self._streams = (
            aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=limit, keepalive_timeout=_KEEP_ALIVE_SECONDS),
                headers={"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
                timeout=aiohttp.ClientTimeout(sock_read=silence),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
            for limit, silence in ((_CONNECTIONS, None), (0, 3 * protocol.HEARTBEAT_SECONDS))
        )

    def learn(self, peers: Sequence[str]) -> None:
        """Only from one of them. Behind a proxy, the token must not go round it."""
        if self._urls[self._current] in peers:
            self._urls += [url for url in peers if url not in self._urls]

    async def call(
        self,
        body: bytes,
        scope: Scope | None,
        deadline: float,
        as_retry: Callable[[], bytes] | None = None,
    ) -> bytes:
        """A write comes with `as_retry`."""
        return (await self._send(self._calls, body, scope, deadline, as_retry))[1]

    async def stream(self, body: bytes, scope: Scope, deadline: float) -> aiohttp.ClientResponse:
        response, _ = await self._send(self._streams, body, scope, deadline, None)
        self._open_streams.add(response)
        return response

    async def close(self) -> None:
        for response in self._open_streams:
            response.close()  # Closing the session would not wake their readers.
        await self._streams.close()
        await self._calls.close()

    async def _send(
        self,
        session: aiohttp.ClientSession,
        body: bytes,
        scope: Scope | None,
        deadline: float,
        as_retry: Callable[[], bytes] | None,
    ) -> tuple[aiohttp.ClientResponse, bytes]:
        if len(body) > protocol.MAX_CALL_BYTES:
            raise TooLarge("the call is past the limit of 8 MiB; write it in smaller groups")
        pause, in_doubt, patience = _FIRST_PAUSE, False, self._timeout / 4
        failure: LogmemError
        while not session.closed:
            server = self._current
            # A server that is paused answers nothing, so the others must get their turn.
            until = min(deadline, deadline_in(patience)) if len(self._urls) > 1 else deadline
            try:
                async with asyncio.timeout_at(until):
                    return await self._attempt(session, self._urls[server], body, scope)
            except (NotReady, RateLimited) as error:
                failure = error
            except (*BROKEN, Lost) as error:
                reason = str(error) or "it did not answer in time"
                failure = Unavailable(
                    f"cannot reach {self._urls[server]} ({reason}); check that `logmem serve` "
                    "runs there, or raise timeout="
                )
                patience *= 2 if isinstance(error, TimeoutError) else 1
                if as_retry and not in_doubt and not was_never_sent(error):
                    body, in_doubt = as_retry(), True
            except LogmemError as error:
                # A failure that the server has no name for promises nothing.
                in_doubt |= as_retry is not None and type(error) is LogmemError
                if not in_doubt or isinstance(error, OutcomeUnknown):
                    raise
                failure = error
                break
            if self._current == server:
                self._current = (server + 1) % len(self._urls)
            if seconds_until(deadline) <= pause:
                break
            await asyncio.sleep(random.uniform(pause / 2, pause))
            pause = min(pause * 2, _LONGEST_PAUSE)
        else:
            failure = closed()
        if in_doubt:
            raise OutcomeUnknown(f"the write may or may not have landed: {failure}")
        raise failure

    async def _attempt(
        self, session: aiohttp.ClientSession, url: str, body: bytes, scope: Scope | None
    ) -> tuple[aiohttp.ClientResponse, bytes]:
        response = await session.post(
            URL(url + protocol.PATH + _query(scope), encoded=True),
            data=io.BytesIO(body) if len(body) > _LARGE_BODY else body,
            allow_redirects=False,
        )
        is_answer = response.status == 200 and response.content_type == "application/vnd.msgpack"
        if is_answer and session is self._streams:
            return response, b""
        async with response:
            answer = await response.read()
        if is_answer:
            return response, answer
        try:
            raise error_of(msgspec.json.decode(answer, type=Problem))
        except msgspec.MsgspecError:
            if response.status >= 500:
                raise Lost(f"status {response.status}") from None
        kind = {413: TooLarge, 429: RateLimited}.get(response.status, Unavailable)
        raise kind(
            f"{url} answered with status {response.status}, and not as logmem does; "
            "check the address, and any proxy on the way"
        )


def was_never_sent(error: Exception) -> bool:
    return isinstance(error, aiohttp.ClientConnectorError)


def _query(scope: Scope | None) -> str:
    """The scope goes in the URL too, so that a server can forward a call without decoding it."""
    if scope is None:
        return ""
    names = {"user": scope.user, "agent": scope.agent, "conversation": scope.conversation}
    return "?" + "&".join(f"{field}={quote(name, '')}" for field, name in names.items() if name)
