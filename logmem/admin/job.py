"""What the long operations share: a thread, the folder's maintenance lock, and folding the log."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from logmem.api.memory import Memory
from logmem.engine.engine import Engine
from logmem.engine.folder import CORE
from logmem.engine.follower import Follower
from logmem.engine.options import Progress
from logmem.logs.base import scan
from logmem.runtime.timing import deadline_in, seconds_until
from logmem.runtime.worker import Worker
from logmem_projections.errors import InvalidInput, ScopeError, Unavailable
from logmem_projections.fold import custom
from logmem_projections.fold.projector import Cursors, Projector
from logmem_projections.format.events import Batch
from logmem_projections.storage.database import Database, discard
from logmem_projections.storage.files import STORAGE_ERRORS, explained
from logmem_projections.storage.generation import Generation
from logmem_projections.storage.locks import FileLock

_T = TypeVar("_T")
Sift = Callable[[Batch], Batch]

# A draft this close behind is brought level while folding waits.
_NEARLY_LEVEL = 2000
_CHASES = 20


def engine_of(mem: Memory) -> Engine:
    if not isinstance(mem, Memory):
        raise InvalidInput(f"pass the handle that logmem.open gave, not {type(mem).__name__}")
    if not mem._is_whole_namespace():
        raise ScopeError("this covers the whole store; pass the handle that logmem.open gave")
    mem._engine.check_usable()
    return mem._engine


@asynccontextmanager
async def working(engine: Engine, progress: Progress | None = None) -> AsyncIterator["Job"]:
    job = Job(engine, progress)
    try:
        yield job
    except STORAGE_ERRORS as error:
        raise explained(error, engine.folder.path) from None
    finally:
        await job.finish()


@asynccontextmanager
async def maintaining(mem: Memory, progress: Progress | None = None) -> AsyncIterator["Job"]:
    """As `working`, and one at a time for each folder."""
    async with working(engine_of(mem), progress) as job:
        job.engine.store.check_in_place()
        lock = FileLock(job.engine.folder.projection / "maintenance.lock")
        job.at_end(lock.close)
        deadline = deadline_in(job.engine.timeout)
        while not lock.try_exclusive():
            if seconds_until(deadline) <= 0:
                raise Unavailable(
                    "another replay, verify, purge or snapshot is running on "
                    f"{job.engine.folder.path}; try again when it has finished"
                )
            await asyncio.sleep(0.05)
        yield job


class Job:
    def __init__(self, engine: Engine, progress: Progress | None) -> None:
        self.engine = engine
        self.events = 0
        self._progress = progress
        self._began = deadline_in(0)
        self._worker = Worker("logmem-admin")
        self._cleanups: list[Callable[[], object]] = []

    @property
    def seconds(self) -> float:
        return -seconds_until(self._began)

    async def run(self, work: Callable[..., _T], *args: Any) -> _T:
        return await self._worker.run(partial(work, *args))

    def at_end(self, cleanup: Callable[[], object]) -> None:
        self._cleanups.append(cleanup)

    async def finish(self) -> None:
        """On the job's own thread, so after whatever a cancellation left running there."""
        while self._cleanups:
            self._worker.run(self._cleanups.pop())
        await self._worker.close(self.engine.timeout)

    async def scratch(self) -> Generation:
        rows = await self.run(Generation.scratch, self.engine.folder.projection)
        self.at_end(rows.close)
        return rows

    async def ends(self) -> Cursors:
        self.engine.check_usable()
        return await self.engine.log.ends(deadline_in(self.engine.timeout))

    async def batches(self, starts: Cursors, ends: Cursors) -> AsyncIterator[Batch]:
        engine = self.engine
        done = sum(map(min, starts, ends))
        async for batch in scan(engine.log, dict(enumerate(starts)), ends, engine.timeout):
            yield batch
            engine.check_usable()
            done += batch.end - batch.start
            if self._progress is not None:
                self._progress(done, sum(ends))

    async def fold(self, projection: Projector, ends: Cursors, sift: Sift | None = None) -> int:
        """Fold up to exactly `ends`, and return how many records that took."""

        def apply(batch: Batch) -> None:
            projection.apply([sift(batch) if sift else batch], 0)

        records = 0
        async for batch in self.batches(await self.run(projection.apply, [], 0), ends):
            await self.run(apply, batch)
            records += len(batch.records)
        self.events += records
        return records

    async def rebuild(
        self, follower: Follower, draft: Generation, sift: Sift | None = None
    ) -> None:
        """Bring `draft` level with the live generation, and switch to it."""
        store, projection = follower.store, follower.projection.beside(draft)
        locked: list[Database] = []

        def lock() -> None:
            store.write_lock.acquire(self.engine.timeout)
            locked.append(store)

        def unlock() -> None:
            while locked:
                locked.pop().write_lock.release()

        self.at_end(draft.close)
        self.at_end(unlock)
        try:
            # A user's projection that halts in the draft is switched to as far as it got.
            with suppress(custom.Halted):
                for _ in range(_CHASES):
                    if await self.fold(projection, await self.ends(), sift) < _NEARLY_LEVEL:
                        await self.run(draft.sync)
                        break
            await self.run(lock)
            with suppress(custom.Halted):
                await self.fold(projection, follower.look(), sift)
        except Exception:
            await self.run(discard, draft)  # A full disk needs the room. Only a kill resumes.
            raise
        await self.run(store.promote, draft)
        await self.run(unlock)
        await self.run(store.remove_leftovers, self.engine.timeout)

    def empty_other_stores(self, keep: tuple[str, ...] = ()) -> None:
        """Indexes, and projections that this handle was not given. Their users rebuild them."""
        engine = self.engine
        own = {CORE, *keep, *map(custom.folder_name, engine.options.projections)}
        for name in engine.folder.derived_names():
            if name not in own:
                store = engine.folder.derived(name)
                store.read().abort()
                store.start_over(store.live, engine.timeout)
                store.remove_leftovers(engine.timeout)
