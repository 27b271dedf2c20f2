"""One open store, shared by a handle and all of its scopes: its parts, its reads, its closing."""

import asyncio
import os
import weakref
from collections.abc import Awaitable, Callable
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from logmem.engine.appender import Appender
from logmem.engine.folder import CORE, Folder
from logmem.engine.follower import Follower
from logmem.engine.options import Consistency, Options, Progress, check_consistency
from logmem.engine.sweeper import Sweeper
from logmem.engine.writer import Writer
from logmem.logs.base import Log
from logmem.runtime.timing import Clock, deadline_in, seconds_until
from logmem.runtime.worker import Worker
from logmem_projections.errors import Corrupt, InvalidInput, Unavailable
from logmem_projections.fold.projector import Cursors, Projector, reached
from logmem_projections.storage.database import Database
from logmem_projections.storage.files import STORAGE_ERRORS, explained
from logmem_projections.storage.generation import Generation
from logmem_projections.storage.scans import Budget, OverBudget, Transaction

if TYPE_CHECKING:
    from logmem.search.searcher import Searcher

_T = TypeVar("_T")
Query = Callable[[Transaction, Budget], _T]

_ROWS_ON_THE_LOOP = 2000
_ANY_NUMBER = 2**62
# Reads need not wait, so a loop that polls would never let the writer's task run.
_READS_BETWEEN_YIELDS = 256


class Engine:
    def __init__(
        self,
        options: Options,
        folder: Folder,
        log: Log,
        projections: dict[str, tuple[Projector, Database]],
        clock: Clock,
        worker: Worker,
    ) -> None:
        self.options = options
        self.timeout = options.timeout
        self.folder = folder
        self.log = log
        self.partitions = log.header.partitions
        self.clock = clock
        frozen_at = log.header.frozen_at
        self.now: Callable[[], datetime] = (lambda: frozen_at) if frozen_at else clock.now
        self.loop = asyncio.get_running_loop()
        self.worker = worker
        self.followers = {
            name: Follower(projection, store, log, folds=options.fold, timeout=self.timeout)
            for name, (projection, store) in projections.items()
        }
        self.follower = self.followers[CORE]
        self.core, self.store = projections[CORE]
        self.appender = Appender(log, self.timeout, self.follower.offer)
        self.writer = Writer(self)
        self.sweeper = Sweeper(self, runs=options.fold and not frozen_at)
        self.reads = 0
        self.closes_first: list[Callable[[], Awaitable[object]]] = []
        self._searcher: Searcher | None = None
        self._closing: asyncio.Task[None] | None = None
        self._inherited = False
        # What the last slow read found: `_level_in` has `_floor`, `_level_ends` and `_level_own`.
        self._floor: Cursors = self.appender.acknowledged
        self._level_in: Generation | None = None
        self._level_ends: Cursors = ()
        self._level_own: Cursors = ()
        _engines.add(self)

    async def read(self, query: Query[_T], consistency: Consistency | None) -> _T:
        """Run `query` on the core projection: on the event loop, unless it proves long."""
        self.reads += 1
        try:
            wanted = self.options.consistency if consistency is None else consistency
            txn = self._begin_if_level(wanted)
            if txn is None:
                txn = await self._begin(consistency)
            try:
                return query(txn, Budget(_ROWS_ON_THE_LOOP))
            finally:
                txn.abort()
                del txn  # It keeps its reader slot for as long as it is referred to.
        except (OverBudget, *STORAGE_ERRORS):
            pass
        except Corrupt as error:
            if str(self.store.folder) not in str(error):
                raise
        return await self._read_with_care(query, consistency)

    async def level(self, consistency: Consistency | None) -> None:
        """Wait until the core projection is as new as `consistency` asks."""
        await self.read(lambda txn, budget: None, consistency)

    async def target(self, consistency: Consistency | None, deadline: float) -> Cursors:
        self.check_usable()
        if consistency is None:
            consistency = self.options.consistency
        check_consistency(consistency)
        # The floor keeps this handle's reads from going back in time while a store is rebuilt.
        own = tuple(map(max, self._floor, self.appender.acknowledged))
        if consistency == "local":
            return own
        return tuple(map(max, own, await self.log.ends(deadline)))

    async def catch_up(self, progress: Progress | None) -> None:
        """However long that takes, for as long as the cursors keep moving."""
        begun = self.follower.look()
        ends = await self.log.ends(deadline_in(self.timeout))
        if not reached(ends, begun):
            await self.log.read(dict(enumerate(begun)), deadline_in(self.timeout))  # Says why.
        if not self.options.fold:
            return
        total = sum(ends) - sum(map(min, begun, ends))
        cursors, moved_at = begun, deadline_in(0)
        while not reached(cursors, ends):
            try:
                await self.follower.reach(ends, deadline_in(min(self.timeout, 0.2)))
            except Unavailable:
                idle = self.follower.cursors == cursors and not self.follower.is_folding
                if idle and seconds_until(moved_at + self.timeout) <= 0:
                    raise
            if self.follower.cursors != cursors:
                cursors, moved_at = self.follower.cursors, deadline_in(0)
            if progress is not None:
                progress(total - sum(ends) + sum(map(min, cursors, ends)), total)

    @property
    def searcher(self) -> "Searcher":
        if self._searcher is None:
            from logmem.search.searcher import Searcher

            self._searcher = Searcher(
                self.core,
                self.folder.projection,
                timeout=self.timeout,
                now=self.now,
                embedder=self.options.embedder,
                reranker=self.options.reranker,
            )
        return self._searcher

    def check_usable(self) -> None:
        if self._inherited:
            raise Unavailable(
                "this handle was opened before a fork; open the store in this process"
            )
        if self._closing is not None:
            raise Unavailable("this handle is closed; open the store again")
        if asyncio.get_running_loop() is not self.loop:
            raise InvalidInput(
                "this handle belongs to another event loop; open one in each loop, "
                "or use logmem.sync, which any thread may share"
            )

    async def close(self) -> None:
        if self._inherited:
            return
        if self._closing is None:
            self.check_usable()
            self._level_in = None
            self._closing = self.loop.create_task(self._close())
        if not self._closing.done():
            await asyncio.shield(self._closing)

    def _begin_if_level(self, consistency: Any) -> Transaction | None:
        """The usual case, with nothing to wait for."""
        if self._level_in is None or not self.reads % _READS_BETWEEN_YIELDS:
            return None
        if consistency == "fresh":
            if self.log.known_ends() is not self._level_ends:
                return None
        elif consistency != "local" or self.appender.acknowledged is not self._level_own:
            return None
        txn = self.store.read()
        if self.store.live is self._level_in:
            return txn
        txn.abort()
        return None

    async def _begin(self, consistency: Consistency | None) -> Transaction:
        if not self.reads % _READS_BETWEEN_YIELDS:
            await asyncio.sleep(0)
        self.check_usable()
        deadline = self.loop.time() + self.timeout
        own, ends = self.appender.acknowledged, self.log.known_ends()
        target = await self.target(consistency, deadline)
        while True:
            self.check_usable()
            live, txn = self.store.live, self.store.read()
            cursors = self.core.cursors(txn)
            if reached(cursors, target):
                self._floor, self._level_in, self._level_own = cursors, live, own
                self._level_ends = ends if ends and reached(cursors, ends) else ()
                return txn
            txn.abort()
            del txn
            self.follower.look()
            await self.follower.reach(target, deadline)

    async def _read_with_care(self, query: Query[_T], consistency: Consistency | None) -> _T:
        """A long read goes to a thread. One that meets damage has the projection rebuilt."""
        self.sweeper.hurry()  # Expired rows may be what made it long.
        repaired = False
        while True:
            try:
                (await self._begin(consistency)).abort()
                floor = self._floor
                for result in await self.worker.run(partial(self._read_past, floor, query)):
                    return result
            except (Corrupt, *STORAGE_ERRORS) as raised:
                error = (
                    raised if isinstance(raised, Corrupt) else explained(raised, self.store.folder)
                )
                ours = isinstance(error, Corrupt) and str(self.store.folder) in str(error)
                if repaired or not ours:
                    raise error from None
                await self.follower.start_over()
                repaired = True

    def _read_past(self, floor: Cursors, query: Query[_T]) -> list[_T]:
        """Nothing, if the store has been emptied since it was level."""
        with self.store.read() as txn:
            level = reached(self.core.cursors(txn), floor)
            return [query(txn, Budget(_ANY_NUMBER))] if level else []

    async def _close(self) -> None:
        deadline = deadline_in(self.timeout)

        def left() -> float:
            return max(seconds_until(deadline), 0.2)

        try:
            for close in self.closes_first:
                await close()
            await self.sweeper.close()
            await self.appender.close(left())
            await self.writer.wait_for_calls(left())
            if self._searcher is not None:
                await self._searcher.close()
        finally:
            for follower in self.followers.values():
                await follower.close(left())
            await self.log.close(left())
            # Sealing syncs the projection. If that is slow it goes on without us.
            await asyncio.wait([self.worker.run(self.folder.release)], timeout=left())
            await self.worker.close(0)


_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


def _disown_inherited() -> None:
    for engine in list(_engines):
        engine._inherited, engine._level_in = True, None


os.register_at_fork(after_in_child=_disown_inherited)
