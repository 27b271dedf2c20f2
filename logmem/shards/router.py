"""The `Backend` of a sharded log. Its life is that of the control log's engine."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any, Self, TypeVar, cast

from logmem.engine import opening
from logmem.engine.backend import Layer, Position, Stats, Stream, Watch, Write
from logmem.engine.engine import Engine
from logmem.engine.options import Consistency
from logmem.runtime.timing import one_deadline
from logmem.shards import control as control_log
from logmem.shards import topics, writes
from logmem.shards.control import CONTROL, Layout
from logmem.shards.housekeeping import Housekeeping
from logmem.shards.parts import Parts
from logmem.shards.reads import EXACT, Reads
from logmem.shards.shard_cache import ShardCache
from logmem.shards.watching import Watching
from logmem_projections.errors import LogMismatch
from logmem_projections.fold.projector import StuckAt
from logmem_projections.query.base import Read
from logmem_projections.query.changes import Decision
from logmem_projections.query.store_wide import StoreWide

_T = TypeVar("_T")


class Router(Layer):
    def __init__(self, control: Engine) -> None:
        super().__init__(control)
        self.control = control
        self.options, self.folder = control.options, control.folder
        self.header, self.partitions = control.header, control.partitions
        self.cache = cache = ShardCache(control)
        self.parts = Parts(cache)
        self.housekeeping = Housekeeping(cache)
        self._watching = Watching(self.parts)
        self.lifecycle.closes_first += [self.housekeeping.close, cache.close]

    @classmethod
    async def over(cls, control: Engine, copy_of: str | None = None) -> Self:
        """Put a router over the control log's engine, which is closed if that fails.

        Only a reshard gives `copy_of`, the id of the log that it copies.
        """
        try:
            router = cls(control)
            if control.options.fold:
                await _check_layout(control, copy_of)
            else:
                await _check_layout_unfolded(control)
            await router.housekeeping.start()
        except BaseException:
            await control.close()
            raise
        return router

    async def read(self, query: Read[_T], consistency: Consistency | None) -> _T:
        home = CONTROL if isinstance(query, StoreWide) else self.parts.home_of(query.scope)
        if type(query) in EXACT or home == CONTROL:
            return await self.parts.on(home, lambda shard: shard.read(query, consistency))
        if isinstance(query, Position):
            return cast(_T, await self._watching.position(query.scope))
        return cast(_T, await self._merged(query, consistency))

    def write(self, write: Write) -> Awaitable[Decision]:
        return writes.send(self.parts, write)

    def stream(
        self, stream: Stream[_T], turn: asyncio.Semaphore | None = None
    ) -> AsyncIterator[Any]:
        return self._watching.stream(stream) if isinstance(stream, Watch) else self._in_turn(stream)

    def stats(self) -> Stats:
        return self.cache.stats()

    async def _in_turn(self, stream: Stream[_T]) -> AsyncIterator[_T]:
        for number in self.parts.covered_by(stream.scope):
            async with self.parts.streaming(number) as shard:
                values = cast(AsyncGenerator[_T, None], shard.stream(stream))
                async with aclosing(values):
                    async for value in values:
                        yield value

    @one_deadline
    async def _merged(self, query: Read[Any], consistency: Consistency | None) -> Any:
        return await Reads(self.parts, consistency).answer(query)


async def _check_layout(control: Engine, copy_of: str | None) -> None:
    """Create the shards' topics, unless the layout has been logged.

    After that, a missing topic has been lost, and must not come back empty.
    """
    layout = await control_log.layout_of(control, "local")
    layout = layout if layout and layout.is_whole else await control_log.layout_of(control, "fresh")
    while layout is None:
        await topics.create_all(control)
        await control_log.set_layout(control, Layout(copy_of, copy_of is None), if_absent=True)
        layout = await control_log.layout_of(control, "fresh")
    location = control.log.location
    if copy_of is not None and layout.copy_of != copy_of:
        raise LogMismatch(f"{location} holds another log already; copy into a new name")
    if copy_of is None:
        layout.check_is_whole(location)


async def _check_layout_unfolded(control: Engine) -> None:
    """Check the layout for a handle that does not fold, in a temporary folder if need be."""
    layout = await control_log.layout_of(control, "local")
    if layout is None or not layout.is_whole:
        options = replace(control.options, path=None, fold=True, projections=(), sweeps=False)
        # An operator opens such a handle to set a stuck record aside, so that must not stop it.
        with suppress(StuckAt):
            throwaway = await opening.start(options, control.clock)
            try:
                await _check_layout(throwaway, None)
            finally:
                await throwaway.close()
