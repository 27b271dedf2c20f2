"""The `Backend` whose store is behind a server."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import aclosing
from time import time_ns
from typing import Any, NoReturn, Self, TypeVar, cast

from logmem.client import protocol, streams
from logmem.client.endpoint import Endpoint
from logmem.client.transport import BROKEN, Transport
from logmem.client.writes import Writes
from logmem.engine.backend import LANDED, Backend, Export, Position, Stats, Stream, Watch, Write
from logmem.engine.lifecycle import Lifecycle
from logmem.engine.options import Consistency, check_consistency
from logmem.runtime.timing import Clock, deadline_in, seconds_until
from logmem_projections.errors import InvalidInput, Unavailable
from logmem_projections.fold.effects import Change
from logmem_projections.format import codec
from logmem_projections.format.events import Scope
from logmem_projections.query.base import Read
from logmem_projections.query.changes import Decision
from logmem_projections.query.export import Content

_T = TypeVar("_T")

_POSITION = re.compile(r"start|\w+:[\w-]{22,}", re.ASCII)
_TOLERATED_SKEW = 1.0
_RECONNECT_SECONDS = 0.2


class Remote(Backend):
    def __init__(
        self, endpoint: Endpoint, transport: Transport, welcome: protocol.Welcome, skew: float
    ) -> None:
        # Leases and ttls are judged on the server, so times follow its clock.
        ahead = int(skew * 1e9)
        life, clock = Lifecycle(endpoint.timeout), Clock(lambda: time_ns() + ahead)
        super().__init__(life, clock, endpoint.redactor, welcome.frozen_at, welcome.projections)
        self.endpoint, self.scope = endpoint, welcome.scope
        self._transport = transport
        self._welcome = welcome
        self._writes = Writes(life, transport, welcome, self._ask)
        self._reads = 0

    @classmethod
    async def connect(cls, endpoint: Endpoint) -> Self:
        transport = Transport(endpoint.urls, endpoint.token, endpoint.timeout)
        try:
            sent = time_ns() / 1e9
            welcome = await _greeted(transport, deadline_in(endpoint.timeout))
        except BaseException:
            await transport.close()
            raise
        # The server read its clock at some moment of the round trip.
        theirs, received = welcome.now.timestamp(), time_ns() / 1e9
        agrees = sent - _TOLERATED_SKEW <= theirs <= received + _TOLERATED_SKEW
        return cls(endpoint, transport, welcome, 0 if agrees else theirs - received)

    @property
    def local(self) -> NoReturn:
        raise InvalidInput(
            "this needs the store's own files, and this handle is from connect; "
            "do it on the server's host, with logmem.open or the logmem program"
        )

    async def read(self, query: Read[_T], consistency: Consistency | None) -> _T:
        """Every read is fresh, since the next may go to another host."""
        check_consistency("fresh" if consistency is None else consistency)
        self._reads += 1
        await self._after_watches()
        return await self._ask(query)

    async def write(self, write: Write) -> Decision:
        await self._after_watches()
        return await self._writes.write(write) if write.events or write.format > 1 else LANDED

    def stream(
        self, stream: Stream[_T], turn: asyncio.Semaphore | None = None
    ) -> AsyncIterator[Any]:
        self.lifecycle.check_usable()
        if not isinstance(stream, Watch):
            return self._export(stream.scope)
        if (after := stream.after) is None:
            start = streams.begin_watch(self._ask(Position(stream.scope)))
            return self._changes(stream.scope, start, stream.follow)
        if not isinstance(after, str) or not _POSITION.fullmatch(after):
            raise InvalidInput(
                f'after must be "start" or a position that a server gave, not {after!r:.60}'
            )
        return self._changes(stream.scope, after, stream.follow)

    def event_limit(self, limit: int) -> int:
        return min(limit, self._welcome.event_limit)

    def stats(self) -> Stats:
        return Stats(self._writes.events, self._writes.sent, 0, self._reads, 0, None)

    async def close(self) -> None:
        if self.lifecycle.is_closed:
            return
        self.lifecycle.check_usable()
        self.lifecycle.end()
        try:
            for close in self.lifecycle.closes_first:
                await close()
            await self._writes.finish(self.timeout)
        finally:
            await self._transport.close()

    async def _after_watches(self) -> None:
        await streams.watches_begun(seconds_until(self.lifecycle.deadline()) / 2)

    async def _ask(self, read: Read[_T]) -> _T:
        life = self.lifecycle
        # A write that is under way when the handle closes may still need its bookmark.
        deadline = life.loop.time() + self.timeout if life.is_closed else life.deadline()
        body = codec.encode_json(protocol.asking(read))
        answer = await self._transport.call(body, read.scope, deadline)
        return cast(_T, protocol.unpacker(protocol.answer_type(type(read)))(answer))

    async def _export(self, scope: Scope) -> AsyncIterator[Content]:
        body = codec.encode_json(protocol.Follow(Export(scope)))
        response = await self._transport.stream(body, scope, self.lifecycle.deadline())
        try:
            async with aclosing(streams.values_in(response)) as values:
                async for value in values:
                    yield cast(Content, codec.decode(value))
        except BROKEN:
            self.lifecycle.check_open()
            raise Unavailable("the server went away during the export; run it again") from None

    async def _changes(
        self, scope: Scope, start: "str | asyncio.Task[str]", follow: bool
    ) -> AsyncIterator[Change]:
        """A stream that is cut goes on from its last position. An outage is a longer wait."""
        after = start if isinstance(start, str) else await asyncio.shield(start)
        unpack, has_begun = protocol.unpacker(Change), False
        while True:
            self.lifecycle.check_usable()
            body, began = codec.encode_json(protocol.Follow(Watch(scope, after, follow))), after
            try:
                response = await self._transport.stream(body, scope, deadline_in(self.timeout))
                has_begun = True
                async with aclosing(streams.values_in(response)) as values:
                    async for value in values:
                        self.lifecycle.check_open()
                        after = (change := unpack(value)).position
                        yield change
                return
            except (*BROKEN, Unavailable) as error:
                self.lifecycle.check_open()
                if not (has_begun if follow else after != began):
                    if isinstance(error, Unavailable):
                        raise
                    raise Unavailable("the server went away; watch again") from None
            await asyncio.sleep(_RECONNECT_SECONDS)


async def _greeted(transport: Transport, deadline: float) -> protocol.Welcome:
    answer = await transport.call(
        codec.encode_json(protocol.Hello(protocol.VERSION)), None, deadline
    )
    welcome: protocol.Welcome = protocol.unpacker(protocol.Welcome)(answer)
    transport.learn(welcome.peers)
    return welcome
