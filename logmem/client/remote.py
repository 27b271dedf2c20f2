"""The `Backend` whose store is behind a server."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing
from datetime import datetime
from functools import partial
from time import time_ns
from typing import Any, NoReturn, Self, TypeVar, cast

from msgspec import Raw
from msgspec.structs import replace

from logmem.client import protocol, streams
from logmem.client.endpoint import Endpoint
from logmem.client.transport import BROKEN, Transport
from logmem.client.writes import Writes
from logmem.engine.engine import Stats
from logmem.engine.lifecycle import Lifecycle
from logmem.engine.options import Consistency, check_consistency
from logmem.engine.writer import needs_upgrade
from logmem.runtime.timing import Clock, deadline_in, seconds_until
from logmem_projections.errors import InvalidInput, NotFound, Unavailable
from logmem_projections.fold.effects import Change
from logmem_projections.fold.outcomes import Outcome
from logmem_projections.format import codec
from logmem_projections.format.conversion import redacted
from logmem_projections.format.events import Event, Format, Scope, Set
from logmem_projections.format.values import MAX_EVENT_BYTES, check_json
from logmem_projections.query.base import Read
from logmem_projections.query.export import Content
from logmem_projections.query.filters import Filter
from logmem_projections.query.search import Search
from logmem_projections.query.store_items import SearchItems
from logmem_projections.query.views import ViewValue
from logmem_projections.rows.types import Entry, Item

_T = TypeVar("_T")

_POSITION = re.compile(r"start|\w+:[\w-]{22,}", re.ASCII)
_TOLERATED_SKEW = 1.0
_RECONNECT_SECONDS = 0.2


class Remote:
    def __init__(
        self, endpoint: Endpoint, transport: Transport, welcome: protocol.Welcome, skew: float
    ) -> None:
        self.endpoint, self.scope = endpoint, welcome.scope
        self.timeout = endpoint.timeout
        self.frozen_at = frozen_at = welcome.frozen_at
        # Leases and ttls are judged on the server, so times follow its clock.
        ahead = int(skew * 1e9)
        self.clock = Clock(lambda: time_ns() + ahead)
        self.now: Callable[[], datetime] = (lambda: frozen_at) if frozen_at else self.clock.now
        self.redact: Callable[[Any], Any] = (
            partial(redacted, redactor=endpoint.redactor) if endpoint.redactor else lambda it: it
        )
        self.closes_first: list[Callable[[], Awaitable[object]]] = []
        self._lifecycle = life = Lifecycle(endpoint.timeout)
        self.loop, self.check_open = life.loop, life.check_open
        self._transport = transport
        self._welcome = welcome
        self._writes = Writes(life, transport, welcome, lambda read: self._ask(read, None))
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
        await self._before_reading(consistency)
        return await self._ask(query, None)

    async def search(self, search: Search, consistency: Consistency | None) -> list[Item]:
        await self._before_reading(consistency)
        call = protocol.Rank(replace(search, query=search.query and _encodable(search.query)))
        return cast(list[Item], await self._call(call, search.scope, list[Item]))

    async def search_items(self, search: SearchItems) -> list[tuple[Entry, float]]:
        await self._before_reading(None)
        found = await self._call(ranking_items(search), search.scope, list[tuple[Entry, float]])
        return cast(list[tuple[Entry, float]], found)

    async def history(
        self, scope: Scope, key: str, limit: int | None, consistency: Consistency | None
    ) -> list[Change]:
        await self._before_reading(consistency)
        call = protocol.History(scope, key, limit)
        return cast(list[Change], await self._call(call, scope, list[Change]))

    def watch(self, scope: Scope, after: str | None, follow: bool) -> AsyncIterator[Change]:
        self._lifecycle.check_usable()
        if after is None:
            start = streams.begin_watch(self._call(protocol.Position(scope), scope, str))
            return self._changes(scope, start, follow)
        if not isinstance(after, str) or not _POSITION.fullmatch(after):
            raise InvalidInput(
                f'after must be "start" or a position that a server gave, not {after!r:.60}'
            )
        return self._changes(scope, after, follow)

    async def export(self, scope: Scope) -> AsyncIterator[Content]:
        body = codec.encode_json(protocol.Export(scope))
        response = await self._transport.stream(body, scope, self._lifecycle.deadline())
        try:
            async with aclosing(streams.values_in(response)) as values:
                async for value in values:
                    yield cast(Content, codec.decode(value))
        except BROKEN:
            self.check_open()
            raise Unavailable("the server went away during the export; run it again") from None

    def check_projection(self, name: str) -> None:
        if name not in self._welcome.projections:
            raise NotFound(f"there is no projection {name!r}; pass it to serve as --projection")

    async def read_projection(
        self, name: str, read: Read[_T], consistency: Consistency | None
    ) -> _T:
        await self._before_reading(consistency)
        if not isinstance(read, ViewValue):
            return await self._ask(read, name)
        # The default may be any object, so a text that no row holds travels in its place.
        absent = self.clock.nonce()
        found = await self._ask(replace(read, default=absent), name)
        return cast(_T, read.default if found == absent else found)

    async def append(
        self,
        events: Sequence[Event],
        result: _T,
        *,
        atomic: bool = False,
        limit: int = MAX_EVENT_BYTES,
    ) -> _T:
        await self._after_watches()
        if not events:
            return result
        return await self._writes.write(events, protocol.Write([], atomic), limit, lambda _: result)

    async def append_one(self, event: Event, result: _T) -> _T:
        return await self.append([event], result)

    async def decide(
        self,
        events: Sequence[Event],
        interpret: Callable[[Outcome, Any], _T],
        *,
        certain: bool = False,
    ) -> _T:
        await self._after_watches()
        how = protocol.Write([], atomic=True, decides=True, certain=certain)
        decision = protocol.unpacker(tuple[Outcome, Any])

        def finish(packed: bytes) -> _T:
            outcome, answer = decision(packed)
            if self._welcome.redacts and isinstance(events[0], Set):
                events[0].value = answer  # As the server's redactor left it.
            return interpret(outcome, answer)

        return await self._writes.write(events, how, MAX_EVENT_BYTES, finish)

    async def log_format(self) -> Format:
        if self._welcome.format == 1:
            welcome = await _greeted(self._transport, self._lifecycle.deadline())
            self._welcome.format = welcome.format
        return self._welcome.format

    async def require_format_2(self, feature: str) -> None:
        if await self.log_format() == 1:
            raise needs_upgrade(feature)

    def event_limit(self, limit: int) -> int:
        return min(limit, self._welcome.event_limit)

    def stats(self) -> Stats:
        return Stats(self._writes.events, self._writes.sent, 0, self._reads, 0, None)

    async def close(self) -> None:
        if self._lifecycle.is_closed:
            return
        self._lifecycle.check_usable()
        self._lifecycle.end()
        try:
            for close in self.closes_first:
                await close()
            await self._writes.finish(self.timeout)
        finally:
            await self._transport.close()

    async def _after_watches(self) -> None:
        await streams.watches_begun(seconds_until(self._lifecycle.deadline()) / 2)

    async def _before_reading(self, consistency: Consistency | None) -> None:
        """Every read is fresh, since the next may go to another host."""
        check_consistency("fresh" if consistency is None else consistency)
        self._reads += 1
        await self._after_watches()

    async def _ask(self, read: Read[_T], projection: str | None) -> _T:
        call = asked(read, projection)
        return cast(_T, await self._call(call, read.scope, protocol.answer_type(type(read))))

    async def _call(self, call: protocol.Call, scope: Scope, answer: Any) -> Any:
        deadline = self._lifecycle.loop.time() + self.timeout
        deadline = deadline if self._lifecycle.is_closed else self._lifecycle.deadline()
        body = codec.encode_json(call)
        return protocol.unpacker(answer)(await self._transport.call(body, scope, deadline))

    async def _changes(
        self, scope: Scope, start: "str | asyncio.Task[str]", follow: bool
    ) -> AsyncIterator[Change]:
        """A stream that is cut goes on from its last position. An outage is a longer wait."""
        after = start if isinstance(start, str) else await asyncio.shield(start)
        unpack, has_begun = protocol.unpacker(Change), False
        while True:
            self._lifecycle.check_usable()
            body, began = codec.encode_json(protocol.Watch(scope, after, follow)), after
            try:
                response = await self._transport.stream(body, scope, deadline_in(self.timeout))
                has_begun = True
                async with aclosing(streams.values_in(response)) as values:
                    async for value in values:
                        self.check_open()
                        after = (change := unpack(value)).position
                        yield change
                return
            except (*BROKEN, Unavailable) as error:
                self.check_open()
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


def asked(read: Read[Any], projection: str | None) -> protocol.Ask:
    wanted = getattr(read, "filter", None)
    if isinstance(wanted, Filter):
        if wanted.before or wanted.after:
            bounds = {"before": _bare(wanted.before), "after": _bare(wanted.after)}
            read = replace(read, filter=replace(wanted, **bounds))
    elif wanted is not None:
        check_json(wanted, "filter")
    return protocol.Ask(type(read).__name__, Raw(codec.encode_json(read)), projection)


def ranking_items(search: SearchItems) -> protocol.RankItems:
    check_json(search.filter, "filter")
    vector = None if search.vector is None else [*map(float, search.vector)]
    return protocol.RankItems(
        search.scope, search.prefix, search.namespace, search.filter, search.limit,
        _encodable(search.query), vector,
    )  # fmt: skip


def _bare(item: Item | None) -> Item | None:
    """A page's bound needs only its place."""
    return item and replace(item, content=None, metadata={}, passage=None)


def _encodable(query: str) -> str:
    return query.encode(errors="replace").decode()
