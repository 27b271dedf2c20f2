"""Connections to a cluster's brokers, which all the topics of one handle share."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, TypeVar

from logmem.logs.kafka.connection import Connection
from logmem.logs.kafka.wire import Server
from logmem.runtime.timing import seconds_until
from logmem_projections.errors import closed

_T = TypeVar("_T")


class Cluster:
    def __init__(
        self, servers: tuple[Server, ...], security: dict[str, Any], timeout: float
    ) -> None:
        self.servers = servers
        self.timeout = timeout
        self.brokers: list[Server] = []
        # Short enough to leave time for another broker when one hangs.
        self.request_timeout = min(max(timeout / 3, 2.0), 10.0)
        # Told of a broker that had to be connected to again, and so may have restarted.
        self.on_reconnect: list[Callable[[Server], None]] = []
        self._security = security
        self._connections: dict[tuple[Hashable, Server], Connection] = {}
        self._turn = 0
        self._closed = False

    async def send(self, lane: Hashable, server: Server, request: Any, held: float = 0) -> Any:
        """A broker answers one connection's requests in turn, so each use has its own `lane`."""
        return await (await self.connection(lane, server)).ask(request, held=held)

    async def connection(self, lane: Hashable, server: Server) -> Connection:
        """One that may be used at once: it is open, signed in, and no longer throttled."""
        known = self._connections.get((lane, server))
        if known is not None and known.muted_until and seconds_until(known.muted_until) > 0:
            await asyncio.sleep(seconds_until(known.muted_until))
        if known is not None and _is_usable(known):
            return known
        made = Connection(server, self.request_timeout, self._security)
        await made.open()
        known = self._connections.get((lane, server))
        if self._closed:
            made.close()
            raise closed()
        if known is not None and _is_usable(known):
            made.close()  # Another task connected meanwhile.
            return known
        self._connections[lane, server] = made
        if known is not None:
            if known.connected():
                known.retire()
            else:
                known.close()
                for tell in self.on_reconnect:
                    tell(server)
        return made

    async def ask_any(self, request: Any, patience: float | None = None) -> Any:
        """Ask one broker, and a different one next time if it fails."""
        servers, turn = list(dict.fromkeys([*self.servers, *self.brokers])), self._turn
        try:
            async with asyncio.timeout(patience):
                return await self.send("control", servers[turn % len(servers)], request)
        except BaseException:
            self._turn = turn + 1
            raise

    def try_another(self) -> None:
        self._turn += 1

    def is_receiving(self) -> bool:
        return any(connection.is_receiving for connection in self._connections.values())

    def is_throttled(self) -> bool:
        return any(seconds_until(each.muted_until) > 0 for each in self._connections.values())

    def close_lane(self, lane: Hashable) -> None:
        for key in [key for key in self._connections if key[0] == lane]:
            self._connections.pop(key).close()

    def close(self) -> None:
        self._closed = True
        while self._connections:
            self._connections.popitem()[1].close()


def _is_usable(connection: Connection) -> bool:
    return connection.connected() and seconds_until(connection.expires_at) > 0


async def all_of(requests: list[Awaitable[_T]]) -> list[_T]:
    """As gather, but no request outlives a failure, and a lone one needs no task."""
    if len(requests) == 1:
        return [await requests[0]]
    results = await asyncio.gather(*requests, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results  # type: ignore[return-value]
