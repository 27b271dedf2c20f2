"""One open store, shared by a handle and all of its scopes. This file only wires the parts.

A write goes from the writer to the appender, which commits it to the log with others. Each
projection has a follower, which folds the log into it, and a reader, which answers from it.
All of them live on one event loop, and hand whatever blocks to a thread of their own.

Closing ends the long jobs, finishes the writes under way, and only then closes files, each after
the threads that use it. If that outlasts the timeout, it goes on without the caller.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from logmem.engine import epochs, export
from logmem.engine.appender import Appender
from logmem.engine.backend import (
    Backend,
    History,
    Position,
    Stats,
    Stream,
    Watch,
    Write,
    no_such_projection,
)
from logmem.engine.embedding import BackgroundEmbedding
from logmem.engine.folder import Folder
from logmem.engine.follower import Follower
from logmem.engine.history import KeyHistories
from logmem.engine.lifecycle import Lifecycle
from logmem.engine.options import Consistency, Options, Progress
from logmem.engine.quotas import Quotas
from logmem.engine.reader import LANE_ROWS, Reader
from logmem.engine.search import Indexes
from logmem.engine.sweeper import Sweeper
from logmem.engine.watch import Watches
from logmem.engine.writer import Writer
from logmem.logs.base import Log
from logmem.runtime.fair_queue import FairQueue
from logmem.runtime.tasks import keep
from logmem.runtime.timing import Clock, deadline_in, seconds_until
from logmem.runtime.worker import Worker
from logmem.search.folders import VECTORS
from logmem_projections.fold.projector import Projector
from logmem_projections.query.base import Query
from logmem_projections.query.changes import Decision
from logmem_projections.query.search import Search
from logmem_projections.query.store_items import SearchItems
from logmem_projections.query.views import ViewItems, ViewRead, ViewValue
from logmem_projections.rows.types import CORE
from logmem_projections.storage.database import Database

_T = TypeVar("_T")

# Closing may spend its whole timeout on writes, and still needs a moment to close files.
_CLOSING_GRACE = 1.0


class Engine(Backend):
    """The `Backend` that has its log and its projections in this process."""

    def __init__(
        self,
        options: Options,
        folder: Folder,
        log: Log,
        projections: dict[str, tuple[Projector, Database]],
        clock: Clock,
        worker: Worker,
    ) -> None:
        timeout, frozen_at = options.timeout, log.header.frozen_at
        life = Lifecycle(timeout)
        super().__init__(life, clock, options.redactor, frozen_at, projections.keys() - {CORE})
        self.options, self.folder, self.log, self.worker = options, folder, log, worker
        self.header, self.partitions = log.header, log.header.partitions
        self.followers = {
            name: Follower(
                projector,
                database,
                log,
                folds=options.fold,
                timeout=timeout,
                on_divergence=options.on_divergence,
            )
            for name, (projector, database) in projections.items()
        }
        self.follower = self.followers[CORE]
        self.appender = Appender(log, timeout, self.follower.offer)
        self._lanes = lanes = [FairQueue("logmem-read") for _ in LANE_ROWS]
        self.readers = {
            name: Reader(life, log, self.appender, follower, lanes, self.now, options.consistency)
            for name, follower in self.followers.items()
        }
        self.reader = reader = self.readers[CORE]
        histories = KeyHistories(life, log, reader, worker, folder.projection)
        quotas = None if options.quota is None else Quotas(options.quota, reader, life.deadline)
        self.writer = Writer(
            life, clock, log, self.appender, self.follower, reader, histories, quotas
        )
        self.sweeper = Sweeper(
            reader, self.writer, clock, runs=options.fold and options.sweeps and not frozen_at
        )
        self.indexes = Indexes(options, folder, self.follower, reader, self.now)
        self.embedding = BackgroundEmbedding(
            options, folder, log, self.follower, self.indexes, self._activity
        )
        # A read may be long because it walks over expired rows, so a long read prompts a sweep.
        reader.on_long_read = self.sweeper.hurry
        self.follower.recovery.before_rebuild = self._accept_loss
        self.watches = Watches(life, log, self.appender, self.follower, reader, worker)
        # The reads that the core projection cannot answer by itself.
        self._answerers: dict[type, Callable[[Any, Consistency | None], Awaitable[Any]]] = {
            Search: self.indexes.search,
            SearchItems: self.indexes.search,
            History: histories.of_key,
            Position: self.watches.position,
            ViewValue: self._read_view,
            ViewItems: self._read_view,
        }
        self._closing: asyncio.Task[None] | None = None

    def read(self, query: Query[_T], consistency: Consistency | None) -> Awaitable[_T]:
        if (answerer := self._answerers.get(type(query))) is None:
            return self.reader.read(query, consistency)
        return answerer(query, consistency)

    def write(self, write: Write) -> Awaitable[Decision]:
        return self.writer.write(write)

    def stream(
        self, stream: Stream[_T], turn: asyncio.Semaphore | None = None
    ) -> AsyncIterator[Any]:
        if isinstance(stream, Watch):
            return self.watches.stream(stream, turn)
        return export.contents(self.reader, self.worker, self.folder.projection, stream.scope)

    def event_limit(self, limit: int) -> int:
        return self.writer.event_limit(limit)

    def stats(self) -> Stats:
        appender, error = self.appender, self.follower.error
        return Stats(
            appended=appender.appended,
            commits=appender.commits,
            folded=self.follower.folded,
            reads=self.reader.reads,
            queued_bytes=appender.queued_bytes,
            following_error=None if error is None else str(error),
        )

    async def catch_up(self, progress: Progress | None = None) -> None:
        await self.follower.catch_up(progress)

    async def close(self) -> None:
        if self.lifecycle.is_inherited:
            return
        if self._closing is None:
            self.lifecycle.check_usable()
            self.lifecycle.end()
            self._closing = keep(asyncio.create_task(self._close()))
        if not self._closing.done():
            await asyncio.wait([self._closing], timeout=self.timeout + _CLOSING_GRACE)
            if self._closing.done():
                self._closing.result()

    def _activity(self) -> int:
        return self.reader.reads + self.follower.folded

    async def _read_view(self, read: ViewRead, consistency: Consistency | None) -> Any:
        if read.projection not in self.projections:
            raise no_such_projection(read.projection)
        return await self.readers[read.projection].read(read, consistency)

    async def _accept_loss(self) -> None:
        """Prepare for the core's rebuild after a loss. Other followers check for themselves."""
        await epochs.begin(self.writer, self.clock, [])
        own = {follower.database.folder.name for follower in self.followers.values()}
        await self.worker.run(partial(self.folder.empty_all_but, {*own, VECTORS}))

    async def _close(self) -> None:
        deadline = deadline_in(self.timeout)

        def left() -> float:
            return max(seconds_until(deadline), 0.2)

        try:
            for close in self.lifecycle.closes_first:
                await close()
            await self.sweeper.close()
            await self.embedding.close()
            await self.appender.close(left())
            await self.writer.wait_for_calls(left())
            await self.lifecycle.stop_jobs()
            await self.indexes.close()
        finally:
            for lane in self._lanes:
                await lane.close()
            for follower in self.followers.values():
                await follower.close()
            await self.log.close(left())
            self.worker.run(self.folder.release)
            await self.worker.close()
