"""The server as the daemon's front: it listens first, serves once the store is open, and drains."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from functools import partial
from http import HTTPStatus
from typing import Any, cast

from logmem import Memory, OutcomeUnknown, Unavailable
from logmem.api.backend import Served
from logmem.api.scoped import backend_of
from logmem.daemon.endpoints import Pages, pages_of
from logmem.daemon.health import Health
from logmem.daemon.metrics import Metrics
from logmem.server import tokens
from logmem.server.access import Gate, Limits
from logmem.server.app import App
from logmem.server.exchange import Serving
from logmem.server.listener import Listener
from logmem.server.seals import Seals

_RETRY_SECONDS = 1


class Server:
    def __init__(
        self,
        address: tuple[str, int],
        options: Mapping[str, Any],
        *,
        limits: Limits = Limits(),  # noqa: B008
        origins: Collection[str] = (),
    ) -> None:
        """`options` are those that the store is opened with."""
        self.is_serving = asyncio.Event()
        self._address = address
        self._projections = [each.name for each in options.get("projections", ())]
        self._redacts = options.get("redactor") is not None
        self._limits = limits
        self._origins = origins
        self._app: App
        self._listener: Listener

    @asynccontextmanager
    async def listening(self, health: Health, metrics: Metrics) -> AsyncIterator[str]:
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

    async def attend(self, mem: Memory) -> None:
        store = cast(Served, backend_of(mem))
        while True:
            try:
                seals = await seals_of(store, await tokens.shared_secret(store))
                break
            except (Unavailable, OutcomeUnknown):
                await asyncio.sleep(_RETRY_SECONDS)
        await self.serve(mem, seals, partial(tokens.grant_of, store))

    async def serve(
        self, mem: Memory, seals: Seals, grant_of: Callable[[str], Awaitable[tokens.Grant | None]]
    ) -> None:
        """Until it is cancelled, and then until the requests under way are answered."""
        store, gate = cast(Served, backend_of(mem)), Gate(grant_of, self._limits)
        serving = Serving(store, seals, gate, self._projections, self._redacts)
        async with self._app.mcp.running():
            self._app.serving = serving
            self.is_serving.set()
            try:
                await asyncio.Future()
            finally:
                self.is_serving.clear()
                serving.draining.set()
                await self._listener.drain()


async def seals_of(store: Served, secret: bytes) -> Seals:
    """A position begins with its log's identity and epoch."""
    return Seals(secret, (await store.position(tokens.SCOPE)).rpartition(":")[0])
