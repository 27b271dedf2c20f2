"""One admitted request, and the ways to answer it."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from starlette.types import Receive, Send

from logmem.api.backend import Backend, Served
from logmem.api.memory import Memory
from logmem.client.errors import NotReady, Problem, TooLarge
from logmem.client.protocol import HEARTBEAT_SECONDS
from logmem.runtime.timing import Clock
from logmem.server.access import Caller, Gate
from logmem.server.problems import problem_of
from logmem.server.seals import Seals
from logmem.server.tenant import Tenant
from logmem_projections.errors import InvalidInput

if TYPE_CHECKING:
    from logmem.server.peers import Peers
    from logmem.shards.router import Router

Headers = Sequence[tuple[bytes, bytes]]

_RECHECK_SECONDS = 1
_PRIVATE = (b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")


class Grouped(NamedTuple):
    """What a server of a group has besides. `gate` admits forwarded calls, and sets no limits."""

    router: "Router"
    peers: "Peers"
    gate: Gate
    secret: bytes


@dataclass
class Serving:
    """What all requests share while the store is open."""

    store: Served
    seals: Seals
    gate: Gate
    projections: list[str]
    redacts: bool
    draining: asyncio.Event = field(default_factory=asyncio.Event)
    grouped: Grouped | None = None


class Framing(NamedTuple):
    """How a stream looks on the wire."""

    media_type: bytes
    heartbeat: bytes
    ended: bytes
    failed: Callable[[Problem], bytes]


class Exchange:
    __slots__ = (
        *("asgi", "body", "caller", "clock", "headers", "held", "query"),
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
        # Set for a write with an `Idempotency-Key`, so that a repeat makes the same ids.
        self.clock: Clock | None = None

    @property
    def tenant(self) -> Tenant:
        return Tenant(self.serving.store, self.serving.seals, self.caller.grant, self.clock)

    @property
    def sealed(self) -> Memory:
        """A handle whose versions and positions may be shown."""
        return Memory(cast(Backend, self.tenant), self.scope)

    @property
    def mem(self) -> Memory:
        """A handle for a route that shows neither, and so need not pay for sealing them."""
        return self.sealed if self.clock else Memory(self.serving.store, self.scope)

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

        async def send(chunk: bytes, more: bool = True) -> None:
            await self.send({"type": "http.response.body", "body": chunk, "more_body": more})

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
            headers = [(b"content-type", framing.media_type), (b"x-accel-buffering", b"no")]
            await self.send(_start(200, [*headers, *_PRIVATE]))
            tasks = [asyncio.create_task(job()) for job in (pump, guard, beat, stopping, gone)]
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            caller.streams -= 1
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
    own = (b"content-type", media_type), (b"content-length", b"%d" % len(body))
    await send(_start(status, [*own, *_PRIVATE, *headers]))
    await send({"type": "http.response.body", "body": body})
    return status


def _start(status: int, headers: Headers) -> dict[str, Any]:
    return {"type": "http.response.start", "status": status, "headers": headers}
