"""Embedding new memories in the background, so that a search finds their vectors ready.

It follows the log, as a projection does, and keeps its cursors beside the vectors. It is only ever
ahead of need: a search embeds whatever its scope still lacks. So it is free to fail or to stop.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import closing
from functools import partial

from logmem.engine.folder import Folder
from logmem.engine.follower import Follower
from logmem.engine.options import Options, Progress
from logmem.engine.search import Indexes
from logmem.logs.base import Log, scan
from logmem.runtime.worker import Worker
from logmem.search import vector_rows
from logmem.search.folders import KEYWORDS, VECTORS
from logmem.search.hooks import HookFailed, is_free
from logmem.search.lazy_store import LazyStore
from logmem_projections.errors import LogmemError
from logmem_projections.fold import memories
from logmem_projections.fold.projector import Cursors, events_in, mentioning, reached
from logmem_projections.format.events import Batch, Remembered, Revised, Scope
from logmem_projections.pacing import paced
from logmem_projections.rows.types import pack
from logmem_projections.storage.locks import FileLock

# A write waits one to two of these. Often its own search comes sooner, and embeds it anyway.
PAUSE_SECONDS = 1.0
_PAUSE_AFTER_FAILURE = 30.0
# A query waits for the batch ahead of it, so a local model is given small ones.
_LOCAL_BATCH, _HOSTED_BATCH = 8, 32
_BATCHES_PER_SAVE = 32
# The indexes of this many users, each with this many new memories, are loaded after a backlog.
_WARMED_USERS, _WARMED_FROM = 8, 256

logger = logging.getLogger("logmem.search")


class BackgroundEmbedding:
    """`activity` is a number that changes whenever the store is used."""

    def __init__(
        self,
        options: Options,
        folder: Folder,
        log: Log,
        follower: Follower,
        indexes: Indexes,
        activity: Callable[[], int],
    ) -> None:
        self._options, self._folder, self._log = options, folder, log
        self._follower, self._indexes, self._activity = follower, indexes, activity
        self._store = LazyStore(folder.projection / VECTORS, options.timeout, durable=True)
        self._worker = Worker("logmem-embed-ahead")
        self._is_free = is_free(options.embedder)
        self._new: Counter[Scope] = Counter()
        # Another embedder may cost money, so it is not given what was written before it came.
        self._start = (0,) * log.header.partitions if self._is_free else follower.cursors
        self._task = asyncio.create_task(self._run()) if options.embedder else None

    async def backlog(self) -> int | None:
        """How many events are still to be looked at, or None if nothing has embedded ahead here."""
        # A daemon asks each of its shards in turn, which must not start a thread for each.
        stored = await self._worker.run(self._stored) if self._store.folder.exists() else None
        if stored is None:
            return None
        return max(sum(self._follower.refresh_cursors()) - sum(stored.cursors), 0)

    async def catch_up(self, progress: Progress | None = None) -> None:
        """Embed all that is folded now, or wait while another process does."""
        ends, total = self._follower.refresh_cursors(), None
        while True:
            async for cursors in self._embed_up_to(ends):
                left = sum(ends) - sum(map(min, cursors, ends))
                total = total or left
                if progress is not None:
                    progress(total - left, total)
            if reached(await self._cursors(), ends):
                return
            await asyncio.sleep(PAUSE_SECONDS)

    async def close(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])
        if self._task is not None or self._store.is_open:
            await self._worker.run(self._store.close)
        await self._worker.close()

    async def _run(self) -> None:
        done = None
        while True:
            ends = self._follower.cursors
            await asyncio.sleep(PAUSE_SECONDS)
            try:
                if ends != done:
                    async for cursors in self._embed_up_to(ends):
                        done = ends if reached(cursors, ends) else None
                if done == self._follower.cursors:
                    await self._warm_up()
            except (HookFailed, LogmemError, OSError) as error:
                logger.info("new memories will be embedded later, or by a search: %s", error)
                await asyncio.sleep(_PAUSE_AFTER_FAILURE)

    async def _embed_up_to(self, ends: Cursors) -> AsyncIterator[Cursors]:
        """Gives the cursors as they move. It does no work while another process has the turn."""
        if not (self._is_free or (self._folder.projection / KEYWORDS).exists()):
            self._start = ends  # Nothing has been searched.
        with closing(FileLock(self._folder.projection / "embedding.lock")) as lock:
            has_turn = lock.try_exclusive()
            cursors = list(await self._cursors())
            yield tuple(cursors)
            starts = dict(enumerate(cursors)) if has_turn else {}
            size = _LOCAL_BATCH if self._is_free else _HOSTED_BATCH
            async for batch in scan(self._log, starts, ends, self._options.timeout):
                written = await self._worker.run(partial(_written_in, batch, len(ends)))
                for count, first in enumerate(range(0, len(written), size), 1):
                    await self._embed(written[first : first + size])
                    cursors[batch.partition] = written[first][0]
                    if count % _BATCHES_PER_SAVE == 0:
                        await self._worker.run(partial(self._save, tuple(cursors)))
                    yield tuple(cursors)
                cursors[batch.partition] = batch.end
                await self._worker.run(partial(self._save, tuple(cursors)))
                yield tuple(cursors)

    async def _embed(self, written: list[tuple[int, Scope, bytes]]) -> None:
        began, activity, searcher = time.monotonic(), self._activity(), self._indexes.searcher
        keys = [key for _, _, key in written]
        if self._is_free:
            self._new.update(Scope(scope.namespace, scope.user) for _, scope, _ in written)
        else:
            keys = await searcher.searched_among(keys)
        if keys:
            await searcher.embed_ahead(keys)
        if self._is_free and self._activity() != activity:
            # While the store is in use, this takes at most half of the time.
            await asyncio.sleep(time.monotonic() - began)

    async def _warm_up(self) -> None:
        new, self._new = self._new, Counter()
        for scope, count in new.most_common(_WARMED_USERS):
            if count >= _WARMED_FROM:
                await self._indexes.searcher.warm_up(scope)

    async def _cursors(self) -> Cursors:
        stored = await self._worker.run(self._stored)
        is_ours = stored and stored.embedder == vector_rows.name_of(self._options.embedder)
        # Cursors past the projection's are of records that the log has lost.
        if stored and is_ours and reached(self._follower.refresh_cursors(), stored.cursors):
            return stored.cursors
        return self._start

    def _stored(self) -> vector_rows.Progress | None:
        stored = self._store.open_if_present() and self._store.read(vector_rows.progress_in)
        return stored if stored and stored.log_id == self._log.header.id else None

    def _save(self, cursors: Cursors) -> None:
        name = vector_rows.name_of(self._options.embedder)
        row = pack(vector_rows.Progress(self._log.header.id, name, cursors))
        self._store.write(lambda txn: txn.put(vector_rows.PROGRESS, row))


def _written_in(batch: Batch, partitions: int) -> list[tuple[int, Scope, bytes]]:
    """For each event that gives a memory its text: its offset, and the memory's scope and key."""
    written = []
    events = events_in(mentioning(batch, "remembered", "revised"), partitions)
    for record, event in paced(events, 32):
        if isinstance(event, Remembered | Revised):
            first = event.target if isinstance(event, Revised) else record.offset
            key = memories.key_for(event.scope, event.kind, first)
            written.append((record.offset, event.scope, key))
    return written
