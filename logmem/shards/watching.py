"""One stream of changes from several shards. Each shard's come in that shard's own order."""

import asyncio
import contextvars
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from datetime import UTC, datetime
from functools import partial
from typing import cast

from logmem.engine.backend import Position, Watch
from logmem.logs.kafka.cluster import all_of
from logmem.runtime.tasks import keep
from logmem.runtime.timing import call_begun_at, deadline_in
from logmem.shards import topics
from logmem.shards.parts import Parts
from logmem.shards.positions import Place, Positions
from logmem_projections.fold.effects import Change
from logmem_projections.fold.projector import Cursors
from logmem_projections.format.events import Scope

_Places = dict[int, Place]


class Watching:
    def __init__(self, parts: Parts) -> None:
        control = parts.cache.control
        self._parts = parts
        self._lifecycle = control.lifecycle
        self._positions = Positions(control.log.header.id, parts.count, control.partitions)

    async def position(self, scope: Scope) -> str:
        numbers = self._parts.covered_by(scope)
        found = await self._parts.on_each(numbers, lambda _, part: part.read(Position(scope), None))
        return self._positions.joined(dict(zip(numbers, map(Place.of, found), strict=True)))

    def stream(self, watch: Watch) -> AsyncIterator[Change]:
        scope, after, follow = watch.scope, watch.after, watch.follow
        self._lifecycle.check_usable()
        numbers = [*self._parts.covered_by(scope)]
        if after is None:
            engines = self._parts.cache.engines()
            known = {n: engines[n].watches.known_cursors() for n in numbers if n in engines}
            finding = self._cursors_then(numbers, known, datetime.now(UTC))
            # The start is looked up now, since the stream's first step may come much later.
            found = keep(asyncio.create_task(finding, context=contextvars.Context()))
            return self._changes(scope, partial(self._places_at, scope, found), follow)
        if after == "start":
            return self._changes(scope, dict.fromkeys(numbers, self._positions.start), follow)
        return self._changes(scope, self._positions.split(after, numbers), follow)

    async def _cursors_then(
        self, numbers: list[int], known: dict[int, Cursors], then: datetime
    ) -> dict[int, Cursors]:
        """Ask the broker where a closed shard's log ended at a given time."""
        control = self._parts.cache.control

        async def cursors_of(number: int) -> Cursors:
            if number in known:
                return known[number]
            log = await topics.connect(control, number, control.options, None)
            try:
                ends = await log.ends(deadline := deadline_in(control.timeout))
                pairs = zip(ends, await log.offsets_since(then, deadline), strict=True)
            finally:
                await log.close(0)
            return tuple(end if first < 0 else min(end, first) for end, first in pairs)

        return dict(zip(numbers, await all_of([*map(cursors_of, numbers)]), strict=True))

    async def _places_at(self, scope: Scope, found: Awaitable[dict[int, Cursors]]) -> _Places:
        starts = await found

        async def place_of(number: int) -> Place:
            async with self._parts.streaming(number) as part:
                now = Place.of(await part.read(Position(scope), None))
                return now._replace(cursors=starts[number])

        return dict(zip(starts, await all_of([*map(place_of, starts)]), strict=True))

    async def _changes(
        self, scope: Scope, start: _Places | Callable[[], Awaitable[_Places]], follow: bool
    ) -> AsyncIterator[Change]:
        places = start if isinstance(start, dict) else await start()
        at_once = follow and len(places) > 1
        runs = (
            [self._merged(scope, dict(places))]
            if at_once
            else [self._of_one(scope, *each, follow, None) for each in places.items()]
        )
        for run in runs:
            async with aclosing(run):
                async for number, change in run:
                    places[number] = Place.of(str(change.position))
                    change.position = self._positions.joined(places)
                    yield change

    async def _of_one(
        self, scope: Scope, number: int, place: Place, follow: bool, turn: asyncio.Semaphore | None
    ) -> AsyncGenerator[tuple[int, Change], None]:
        async with self._parts.streaming(number) as part:
            changes = part.stream(Watch(scope, self._positions.within_shard(place), follow), turn)
            async with aclosing(cast(AsyncGenerator[Change, None], changes)) as each:
                async for change in each:
                    yield number, change

    async def _merged(
        self, scope: Scope, places: _Places
    ) -> AsyncGenerator[tuple[int, Change], None]:
        turn = asyncio.Semaphore(0)
        arrived: asyncio.Queue[tuple[int, Change] | Exception] = asyncio.Queue()

        async def pump(number: int, place: Place) -> None:
            try:
                with call_begun_at(None):
                    async with aclosing(self._of_one(scope, number, place, True, turn)) as run:
                        async for each in run:
                            arrived.put_nowait(each)
            except Exception as error:
                arrived.put_nowait(error)

        pumps = [asyncio.create_task(pump(*each), name="logmem-watch") for each in places.items()]
        try:
            while True:
                turn.release()
                if isinstance(found := await arrived.get(), Exception):
                    raise found
                yield found
        finally:
            for task in pumps:
                task.cancel()
