"""The `Backend` of a sharded log. Its life is that of the control log's engine."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any, Self, TypeVar, cast

from logmem.engine import opening
from logmem.engine.engine import Engine
from logmem.engine.options import Consistency
from logmem.runtime.timing import one_deadline
from logmem.shards import control as control_log
from logmem.shards import recalling, topics, views, writes
from logmem.shards.control import CONTROL, Layout
from logmem.shards.holdings import Holdings
from logmem.shards.parts import Part, Parts
from logmem.shards.purging import Purging
from logmem.shards.reads import EXACT, Reads, shards_for
from logmem.shards.upkeep import Upkeep
from logmem.shards.watching import Watching
from logmem_projections.errors import LogMismatch
from logmem_projections.fold.effects import Change
from logmem_projections.fold.outcomes import Outcome
from logmem_projections.fold.projector import Cursors, StuckAt
from logmem_projections.format.codec import MAX_RECORD_BYTES
from logmem_projections.format.events import Event, Scope
from logmem_projections.format.values import MAX_EVENT_BYTES
from logmem_projections.query.base import Read
from logmem_projections.query.changes import Decision
from logmem_projections.query.export import Content
from logmem_projections.query.search import Search
from logmem_projections.query.store_items import SearchItems
from logmem_projections.rows.types import Entry, Item

_T = TypeVar("_T")


class Router:
    def __init__(self, control: Engine) -> None:
        self.control = control
        self.holdings = holdings = Holdings(control)
        self.parts = Parts(holdings)
        self.purging = Purging(holdings)
        self.upkeep = Upkeep(holdings, self.purging)
        self._watching = Watching(self.parts)
        self.closes_first = control.closes_first
        self.closes_first += [self.upkeep.close, holdings.close]

        self.options, self.folder, self.lifecycle = (
            control.options,
            control.folder,
            control.lifecycle,
        )
        self.clock, self.loop, self.timeout = control.clock, control.loop, control.timeout
        self.now, self.frozen_at, self.redact = control.now, control.frozen_at, control.redact
        self.partitions = control.partitions
        self.check_open, self.check_projection = control.check_open, control.check_projection
        self.log_format, self.require_format_2 = control.log_format, control.require_format_2
        self.event_limit, self.close = control.event_limit, control.close
        self.stats, self.watch = holdings.stats, self._watching.stream

    @classmethod
    async def over(cls, control: Engine, copy_of: str | None = None) -> Self:
        """Closes `control` if it fails. Only a reshard, from the log `copy_of`, gives that."""
        try:
            router = cls(control)
            if control.options.fold:
                await _check_layout(control, copy_of)
            else:
                await _check_layout_unfolded(control)
            await router.upkeep.start()
        except BaseException:
            await control.close()
            raise
        return router

    @property
    def local(self) -> Self:
        return self

    async def read(self, query: Read[_T], consistency: Consistency | None) -> _T:
        if type(query) in EXACT:
            home = self.parts.home_of(query.scope)
            return await self.parts.on(home, lambda part: part.read(query, consistency))
        return cast(_T, await self._merged(query, consistency))

    async def search(self, search: Search, consistency: Consistency | None) -> list[Item]:
        numbers = shards_for(self.parts, search.scope, search.shared)
        if len(numbers) == 1:
            return await self.parts.on(numbers[0], lambda part: part.search(search, consistency))
        return await recalling.ranked(self.parts, numbers, search, consistency)

    async def search_items(self, search: SearchItems) -> list[tuple[Entry, float]]:
        home = self.parts.home_of(search.scope)
        return await self.parts.on(home, lambda part: part.search_items(search))

    async def history(
        self, scope: Scope, key: str, limit: int | None, consistency: Consistency | None
    ) -> list[Change]:
        home = self.parts.home_of(scope)
        return await self.parts.on(home, lambda part: part.history(scope, key, limit, consistency))

    async def position(self, scope: Scope) -> str:
        if self.parts.home_of(scope) == CONTROL:
            return await self.control.position(scope)
        return await self._watching.position(scope)

    async def export(self, scope: Scope) -> AsyncIterator[Content]:
        for number in self.parts.covered_by(scope):
            async with self.parts.streaming(number) as part:
                events = cast(AsyncGenerator[Content, None], part.export(scope))
                async with aclosing(events):
                    async for event in events:
                        yield event

    async def read_projection(
        self, name: str, read: Read[_T], consistency: Consistency | None
    ) -> _T:
        return cast(_T, await views.read(self.parts, name, read, consistency))

    async def append(
        self,
        events: Sequence[Event],
        result: _T,
        *,
        atomic: bool = False,
        limit: int = MAX_EVENT_BYTES,
    ) -> _T:
        def send(_: int, part: Part, own: list[Event]) -> Awaitable[_T]:
            return part.append(own, result, atomic=atomic, limit=limit)

        if not events:
            return await self.control.append(events, result)
        return cast(_T, await writes.send_all(self.parts, events, self.event_limit(limit), send))

    async def append_one(self, event: Event, result: _T) -> _T:
        home = writes.home_of(self.parts, event)
        return await self.parts.on(home, lambda part: part.append_one(event, result))

    async def decide(
        self,
        events: Sequence[Event],
        interpret: Callable[[Outcome, Any], _T],
        *,
        certain: bool = False,
    ) -> _T:
        def send(_: int, part: Part, own: list[Event]) -> Awaitable[Any]:
            if own[0] is events[0]:
                return part.decide(own, interpret, certain=certain)
            return part.append(own, None, atomic=True)

        limit = self.event_limit(MAX_EVENT_BYTES)
        return cast(_T, await writes.send_all(self.parts, events, limit, send))

    async def repeat(
        self, events: Sequence[Event], since: Cursors, *, atomic: bool, decides: bool
    ) -> Decision | None:
        home = writes.home_of(self.parts, events[0])

        async def send(number: int, part: Part, own: list[Event]) -> Decision | None:
            began = writes.bookmark_for(self.parts, number, since, home)
            is_intent = decides and own[0] is events[0]
            return await part.repeat(own, began, atomic=atomic, decides=is_intent)

        decision: Decision | None = await writes.send_all(
            self.parts, events, MAX_RECORD_BYTES, send
        )
        return decision

    @one_deadline
    async def _merged(self, query: Read[Any], consistency: Consistency | None) -> Any:
        return await Reads(self.parts, consistency).answer(query)


async def _check_layout(control: Engine, copy_of: str | None) -> None:
    """Only until the layout is logged may a missing shard be created, since later it was lost."""
    layout = await control_log.layout_of(control, "local")
    layout = layout if layout and layout.is_whole else await control_log.layout_of(control, "fresh")
    while layout is None:
        await topics.create_all(control)
        await control_log.set_layout(control, Layout(copy_of, copy_of is None), if_absent=True)
        layout = await control_log.layout_of(control, "fresh")
    location = control.log.location
    if copy_of is not None and layout.copy_of != copy_of:
        raise LogMismatch(f"{location} holds another log already; reshard into a new name")
    if copy_of is None and not layout.is_whole:
        raise LogMismatch(f"{location} is a reshard that is unfinished; run `logmem reshard` again")


async def _check_layout_unfolded(control: Engine) -> None:
    """If the folder does not show it whole, a throwaway folds the control log to see."""
    layout = await control_log.layout_of(control, "local")
    if layout is None or not layout.is_whole:
        options = replace(control.options, path=None, fold=True, projections=(), sweeps=False)
        with suppress(StuckAt):  # A handle that folds nothing is how such a record is set aside.
            throwaway = await opening.start(options, control.clock)
            try:
                await _check_layout(throwaway, None)
            finally:
                await throwaway.close()
