"""The server as the daemon's front: it listens first, serves once the store is open, and drains."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import aclosing, asynccontextmanager
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING

from logmem import Memory, OutcomeUnknown, Unavailable
from logmem.agents import Consolidator
from logmem.api.scoped import backend_of
from logmem.daemon.endpoints import Pages, pages_of
from logmem.daemon.health import Health
from logmem.daemon.metrics import Metrics
from logmem.engine.backend import Backend, Position
from logmem.server import tokens
from logmem.server.access import Gate, Limits
from logmem.server.app import App
from logmem.server.exchange import Grouped, Serving
from logmem.server.listener import Listener
from logmem.server.offset_cipher import OffsetCipher
from logmem.server.peers import Peers

if TYPE_CHECKING:
    from logmem.daemon.sharded import Sharded

_RETRY_SECONDS = 1
_NO_LIMITS = Limits(0, 2**62, 2**62, 2**62)


class Server:
    def __init__(
        self,
        address: tuple[str, int],
        *,
        limits: Limits = Limits(),  # noqa: B008
        origins: Collection[str] = (),
        consolidator_for: Callable[[Memory], Consolidator] | None = None,
    ) -> None:
        self.is_serving = asyncio.Event()
        self._address = address
        self._limits = limits
        self._origins = origins
        self._consolidator_for = consolidator_for
        self._health = Health()
        self._app: App
        self._listener: Listener

    @asynccontextmanager
    async def listening(self, health: Health, metrics: Metrics) -> AsyncIterator[str]:
        self._health = health

        def readiness() -> tuple[HTTPStatus, str]:
            if health.not_ready or self.is_serving.is_set():
                return health.readiness()
            return HTTPStatus.SERVICE_UNAVAILABLE, "starting or stopping\n"

        async with self.listening_with(
            {**pages_of(health, metrics), "/readyz": readiness}
        ) as address:
            metrics.add(self._app.traffic)
            yield address

    @asynccontextmanager
    async def listening_with(
        self, pages: Pages, redeem: Callable[[str], str | None] | None = None
    ) -> AsyncIterator[str]:
        self._app = App(pages, self._origins, redeem)
        self._listener = Listener(self._app, self._address)
        try:
            yield self._listener.address
        finally:
            await self._listener.drain()

    async def attend(self, mem: Memory, sharded: "Sharded | None" = None) -> None:
        store = backend_of(mem)
        while True:
            try:
                secret = await tokens.shared_secret(store)
                cipher = await cipher_of(store, secret)
                break
            except (Unavailable, OutcomeUnknown):
                await asyncio.sleep(_RETRY_SECONDS)
        grant_of = partial(tokens.grant_of, store)
        if sharded is None or sharded.group is None:
            return await self.serve(mem, cipher, grant_of)
        await sharded.group.wait_for_placement()
        async with aclosing(Peers(sharded.router, sharded.group, secret)) as peers:
            sharded.router.parts.elsewhere = peers.elsewhere
            self._app.traffic.forwarded = lambda: peers.forwarded
            grouped = Grouped(sharded.router, peers, Gate(grant_of, _NO_LIMITS), secret)
            return await self.serve(mem, cipher, grant_of, grouped)

    async def serve(
        self,
        mem: Memory,
        cipher: OffsetCipher,
        grant_of: Callable[[str], Awaitable[tokens.Grant | None]],
        grouped: Grouped | None = None,
    ) -> None:
        """Serve until cancelled, and then finish the requests that are under way."""
        store, gate = backend_of(mem), Gate(grant_of, self._limits)
        serving = Serving(
            store,
            store.local.header,
            cipher,
            gate,
            grouped=grouped,
            consolidator_for=self._consolidator_for,
            unconsolidated=lambda: self._health.unconsolidated,
        )
        async with self._app.mcp.running():
            self._app.serving = serving
            self.is_serving.set()
            try:
                await asyncio.Future()
            finally:
                self.is_serving.clear()
                serving.draining.set()
                await self._listener.drain()


async def cipher_of(store: Backend, secret: bytes) -> OffsetCipher:
    """Make the cipher for this log and epoch, whose names are the start of any position."""
    position = await store.read(Position(tokens.SCOPE), "fresh")
    return OffsetCipher(secret, position.rpartition(":")[0])
