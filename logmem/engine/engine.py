"""One open store, shared by a handle and all of its scopes. This file only wires the parts.

A write goes from the writer to the appender, which commits it to the log with others. Each
projection has a follower, which folds the log into it, and a reader, which answers from it.
All of them live on one event loop, and hand whatever blocks to a thread of their own.

Closing ends the long jobs, finishes the writes under way, and only then closes files, each after
the threads that use it. If that outlasts the timeout, it goes on without the caller.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from msgspec import Struct

from logmem.engine import epochs, export
from logmem.engine.appender import Appender
from logmem.engine.folder import Folder
from logmem.engine.follower import Follower
from logmem.engine.history import History
from logmem.engine.lifecycle import Lifecycle
from logmem.engine.options import Consistency, Options, Progress
from logmem.engine.quotas import Limited, Quotas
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
from logmem_projections.errors import NotFound
from logmem_projections.fold.projector import Projector
from logmem_projections.format.conversion import redacted
from logmem_projections.format.events import Scope
from logmem_projections.query.base import Query
from logmem_projections.query.export import Content
from logmem_projections.rows.types import CORE
from logmem_projections.storage.database import Database

_T = TypeVar("_T")

# Closing may spend its whole timeout on writes, and still needs a moment to close files.
_CLOSING_GRACE = 1.0


class Stats(Struct):
    """Counts since this handle was opened, and why it cannot follow the log, if it cannot."""

    appended: int
    commits: int
    folded: int
    reads: int
    queued_bytes: int
    following_error: str | None


class Engine:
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
        self.options, self.folder, self.log = options, folder, log
        self.clock, self.worker = clock, worker
        self.timeout = timeout = options.timeout
        self.partitions = log.header.partitions
        self.frozen_at = frozen_at = log.header.frozen_at
        self.now: Callable[[], datetime] = (lambda: frozen_at) if frozen_at else clock.now
        self.redact: Callable[[Any], Any] = (
            partial(redacted, redactor=options.redactor) if options.redactor else lambda same: same
        )
        self.lifecycle = life = Lifecycle(timeout)
        self.loop = life.loop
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
        self._readers = {
            name: Reader(life, log, self.appender, follower, lanes, self.now, options.consistency)
            for name, follower in self.followers.items()
        }
        self.reader = reader = self._readers[CORE]
        history = History(life, log, reader, worker, folder.projection)
        self.writer = Writer(life, log, self.appender, self.follower, reader, history)
        self.sweeper = Sweeper(
            reader, self.writer, clock, runs=options.fold and options.sweeps and not frozen_at
        )
        self.indexes = Indexes(options, folder, self.follower, reader, self.now)
        reader.on_long_read = self.sweeper.hurry  # Expired rows may be what made it long.
        self.follower.recovery.before_rebuild = self._accept_loss
        self.closes_first: list[Callable[[], Awaitable[object]]] = []
        self._closing: asyncio.Task[None] | None = None

        # Bound here, so that a handle's call reaches its part with no frame in between.
        self.read = reader.read
        self.search = self.indexes.search
        self.search_items = self.indexes.search_items
        self.history = history.of_key
        self.watches = watches = Watches(life, log, self.appender, self.follower, reader, worker)
        self.watch, self.position = watches.stream, watches.position
        self.append = self.writer.append
        self.append_one = self.writer.append_one
        self.decide = self.writer.decide
        self.repeat = self.writer.repeat
        if options.quota is not None:
            limited = Limited(self.writer, Quotas(options.quota, reader, self.lifecycle.deadline))
            self.append, self.append_one = limited.append, limited.append_one
            self.decide, self.repeat = limited.decide, limited.repeat
        self.event_limit = self.writer.event_limit
        self.log_format = self.writer.log_format
        self.require_format_2 = self.writer.require_format_2
        self.check_open = life.check_open

    @property
    def local(self) -> "Engine":
        return self

    def check_projection(self, name: str) -> None:
        if not isinstance(name, str) or name == CORE or name not in self._readers:
            raise NotFound(f"there is no projection {name!r}; pass it to open as projections=")

    async def read_projection(
        self, name: str, read: Query[_T], consistency: Consistency | None
    ) -> _T:
        return await self._readers[name].read(read, consistency)

    def export(self, scope: Scope) -> AsyncIterator[Content]:
        return export.contents(self.reader, self.worker, self.folder.projection, scope)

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
            self._closing = keep(self.loop.create_task(self._close()))
        if not self._closing.done():
            await asyncio.wait([self._closing], timeout=self.timeout + _CLOSING_GRACE)
            if self._closing.done():
                self._closing.result()

    async def _accept_loss(self) -> None:
        """Before the core starts again. Other followers check for themselves."""
        await epochs.begin(self.writer, self.clock, [])
        own = {follower.database.folder.name for follower in self.followers.values()}
        await self.worker.run(partial(self.folder.empty_all_but, {*own, VECTORS}))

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
