"""One admitted request, and the ways to answer it."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from starlette.types import Receive, Send

from logmem.agents import Consolidator
from logmem.api import calls
from logmem.api.memory import Memory
from logmem.client.errors import NotReady, Problem, TooLarge
from logmem.client.protocol import HEARTBEAT_SECONDS
from logmem.engine.backend import Backend
from logmem.server import idempotency
from logmem.server.access import Caller, Gate
from logmem.server.offset_cipher import OffsetCipher
from logmem.server.offset_mask import OffsetMask
from logmem.server.problems import problem_of
from logmem.server.tenant import Tenant
from logmem_projections.errors import InvalidInput
from logmem_projections.format.events import Created, Scope

if TYPE_CHECKING:
    from logmem.server.peers import Peers
    from logmem.shards.router import Router

Headers = Sequence[tuple[bytes, bytes]]

_T = TypeVar("_T")

# Marks a request whose client may rightly stop reading for as long as it likes.
LIVE = "logmem.live"

_RECHECK_SECONDS = 1
_CHUNK_BYTES = 64 * 1024
_CONDITIONS = (b"if-match", b"if-none-match")
_PRIVATE = (b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")


class Grouped(NamedTuple):
    """The extra parts of a server in a group. `gate` admits forwarded calls, with no limits."""

    router: "Router"
    peers: "Peers"
    gate: Gate
    secret: bytes


@dataclass
class Serving:
    """What all requests share while the store is open."""

    store: Backend
    header: Created
    cipher: OffsetCipher
    gate: Gate
    draining: asyncio.Event = field(default_factory=asyncio.Event)
    grouped: Grouped | None = None
    # Set if the server has a model.
    consolidator_for: Callable[[Memory], Consolidator] | None = None
    unconsolidated: Callable[[], int] = int

    def __post_init__(self) -> None:
        self.mask = OffsetMask(self.cipher, self.header.partitions)


class Framing(NamedTuple):
    """How a stream looks on the wire."""

    media_type: bytes
    heartbeat: bytes
    ended: bytes
    failed: Callable[[Problem], bytes]


class Exchange:
    __slots__ = (
        *("asgi", "body", "attempt", "caller", "headers", "held", "query"),
        *("receive", "scope", "send", "serving"),
    )

    def __init__(
        self,
        serving: Serving,
        caller: Caller,
        asgi: Any,
        headers: dict[bytes, bytes],
        receive: Receive,
        send: Send,
    ) -> None:
        self.serving, self.caller, self.asgi, self.headers = serving, caller, asgi, headers
        self.receive, self.send = receive, send
        self.scope, self.query = caller.parsed(asgi["query_string"])
        self.body = b""
        self.held = 0
        # Set while a write with an `Idempotency-Key` is under way.
        self.attempt: idempotency.Attempt | None = None

    @property
    def store(self) -> Backend:
        return self.attempt or self.serving.store

    @property
    def tenant(self) -> Tenant:
        return Tenant(self.store, self.serving.mask, self.caller.grant)

    @property
    def sealed(self) -> Memory:
        """A handle whose versions and positions are encrypted, and so may be shown to a tenant."""
        return Memory(self.tenant, self.scope)

    @property
    def mem(self) -> Memory:
        """A faster handle, for a route that shows no version or position."""
        return self.sealed if self.attempt else Memory(self.serving.store, self.scope)

    def once(self, call: Callable[[], Awaitable[_T]], scope: Scope | None = None) -> Awaitable[_T]:
        """Make one call that writes, and at most once if the request has an `Idempotency-Key`.

        The call must take its handle from this exchange each time. `scope` is for a call that
        writes outside the request's own scope. Only the token that sent it can repeat such a call.
        """
        if (given := self.headers.get(b"idempotency-key")) is None:
            return call()
        idempotency.check_key(given)
        sender = scope and self.caller.grant.id
        key = idempotency.digest(self.scope, sender, self.asgi["method"], self.asgi["path"], given)
        # The key itself is in this hash and not in the log, so no guess at the body can be tested.
        conditions = [*map(self.headers.get, _CONDITIONS)]
        request = idempotency.digest(key, given, sorted(self.query.items()), conditions, self.body)

        def attempted(attempt: idempotency.Attempt) -> Awaitable[_T]:
            self.attempt = attempt
            return call()

        store, header = self.serving.store, self.serving.header
        return idempotency.once(store, header, scope or self.scope, key, request, attempted)

    def new_id(self) -> str:
        """An id that cannot be guessed, and that is the same for each repeat of the request."""
        given = self.headers.get(b"idempotency-key")
        return self.serving.cipher.digest(self.scope, given) if given else calls.new_id(self.mem)

    async def respond(
        self, media_type: bytes, body: bytes, headers: Headers = (), *, wrote: bool = False
    ) -> int:
        """A large answer counts against its token's limit until the client has read it."""
        if len(body) <= _CHUNK_BYTES:
            return await respond(self.send, 200, media_type, body, headers)
        if not wrote:  # A refusal would claim that nothing was written.
            self.caller.check_room_for_answer(len(body))
        await self.send(_start(200, [*_describing(media_type, body), *_PRIVATE, *headers]))
        await self.send_body(body)
        return 200

    async def send_body(self, body: bytes, *, more: bool = False) -> None:
        """In chunks, or the transport would take all of it at once and hide it from the limit."""
        self.caller.answer_bytes += len(body)
        try:
            for start in range(0, max(len(body), 1), _CHUNK_BYTES):
                end = start + _CHUNK_BYTES
                chunk, follows = body[start:end], more or end < len(body)
                await self.send({"type": "http.response.body", "body": chunk, "more_body": follows})
        finally:
            self.caller.answer_bytes -= len(body)

    async def read_body(self, limit: int) -> None:
        parts, message = [], {"more_body": True}
        while message.get("more_body"):
            message = cast(Any, await self.receive())
            if "body" not in message:
                raise InvalidInput("the connection closed before the body was whole")
            parts.append(part := cast(bytes, message["body"]))
            self.held += len(part)
            self.caller.hold(len(part))
            if self.held > limit:
                raise too_large()
        self.body = b"".join(parts)

    async def stream(self, framing: Framing, chunks: AsyncGenerator[bytes, None]) -> int:
        """Send until the chunks end, the client goes, the token ends or the server stops."""
        caller, gate = self.caller, self.serving.gate
        caller.check_room_for_stream()

        headers = [(b"content-type", framing.media_type), (b"x-accel-buffering", b"no"), *_PRIVATE]
        if self.asgi["method"] == "HEAD":
            await chunks.aclose()
            await self.send(_start(200, headers))
            await self.send_body(b"")
            return 200
        # A heartbeat must not come between the chunks of a large change.
        sending = asyncio.Lock()

        async def send(chunk: bytes, more: bool = True) -> None:
            if len(chunk) > _CHUNK_BYTES:
                caller.check_room_for_answer(len(chunk))
            async with sending:
                await self.send_body(chunk, more=more)

        async def pump() -> None:
            async with aclosing(chunks):
                async for chunk in chunks:
                    await gate.check(caller)
                    await send(chunk)

        async def guard() -> None:
            while True:
                await asyncio.sleep(_RECHECK_SECONDS)
                await gate.check(caller)

        async def beat() -> None:
            while True:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                await send(framing.heartbeat)

        async def stopping() -> None:
            await self.serving.draining.wait()
            raise NotReady("the server is stopping; resume from the last position")

        async def gone() -> None:
            while (await self.receive())["type"] != "http.disconnect":
                pass

        caller.streams += 1
        tasks: list[asyncio.Task[None]] = []
        try:
            self.asgi[LIVE] = True
            await self.send(_start(200, headers))
            tasks = [asyncio.create_task(job()) for job in (pump, guard, beat, stopping, gone)]
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            caller.streams -= 1
            self.asgi[LIVE] = False
            for task in tasks:
                task.cancel()
        errors = [error for task in done if isinstance(error := task.exception(), Exception)]
        with suppress(TimeoutError):  # A client that reads nothing must not hold the stream open.
            async with asyncio.timeout(_RECHECK_SECONDS):
                last = framing.failed(problem_of(errors[0], "stream")) if errors else framing.ended
                await send(last, more=False)
        return 200


def too_large() -> TooLarge:
    return TooLarge("the body is past the limit of 8 MiB; split it, or store a reference")


async def respond(
    send: Send, status: int, media_type: bytes, body: bytes, headers: Headers = ()
) -> int:
    await send(_start(status, [*_describing(media_type, body), *_PRIVATE, *headers]))
    await send({"type": "http.response.body", "body": body})
    return status


def _describing(media_type: bytes, body: bytes) -> Headers:
    return (b"content-type", media_type), (b"content-length", b"%d" % len(body))


def _start(status: int, headers: Headers) -> dict[str, Any]:
    return {"type": "http.response.start", "status": status, "headers": headers}
