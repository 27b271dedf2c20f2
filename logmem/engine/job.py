"""What the long operations share: a task, a thread, the maintenance lock, and folding the log.

A job may be cancelled, or its handle closed, at any moment. `Job.run` never returns while its
thread is still at work, so the clean-ups that follow close nothing that is in use.
"""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeVar

from logmem.engine.engine import Engine
from logmem.engine.follower import Follower
from logmem.engine.options import Progress
from logmem.logs.base import scan
from logmem.logs.embedded.log import EmbeddedLog
from logmem.runtime.tasks import to_its_end, until_stopped
from logmem.runtime.timing import deadline_in, seconds_until
from logmem.runtime.worker import Worker
from logmem_projections.errors import Unavailable
from logmem_projections.fold.custom import Halted
from logmem_projections.fold.horizon import Outlived
from logmem_projections.fold.projector import Cursors, Projector
from logmem_projections.format.events import Batch
from logmem_projections.storage.database import discard
from logmem_projections.storage.files import STORAGE_ERRORS, explained
from logmem_projections.storage.generation import Generation

_T = TypeVar("_T")
Sift = Callable[[Batch], Batch]

# Once a draft is this few records behind, the live fold pauses so that the draft can finish.
_NEARLY_CAUGHT_UP = 2000
_CHASES = 20
_ATTEMPTS = 3


async def perform(
    engine: Engine,
    work: Callable[["Job"], Awaitable[_T]],
    progress: Progress | None = None,
    *,
    exclusive: bool = True,
) -> _T:
    """Run `work` as a job. A folder runs only one `exclusive` job at a time."""

    async def run() -> _T:
        # Another host's purge can remove tombstones that a slow fold still needs. The job then
        # starts again, with a fold that begins after that purge.
        for _ in range(_ATTEMPTS):
            with suppress(Outlived):
                return await attempt()
        raise Unavailable("purges on other hosts kept overtaking this; run it again between them")

    async def attempt() -> _T:
        job = Job(engine, progress)
        try:
            if exclusive:
                await job.lock_folder()
                # An exclusive job reads the whole log, so damage to any page is looked for first.
                if isinstance(engine.log, EmbeddedLog):
                    await job.run(engine.log.database.check_pages, engine.timeout)
            return await work(job)
        except STORAGE_ERRORS as error:
            raise explained(error, engine.folder.path) from None
        finally:
            await job.finish()

    return await engine.lifecycle.run_job(run())


class Job:
    def __init__(self, engine: Engine, progress: Progress | None) -> None:
        self.engine = engine
        self.events = 0
        self._progress = progress
        self._began = deadline_in(0)
        self._worker = Worker("logmem-admin")
        self._stop = threading.Event()
        self._cleanups = ExitStack()

    @property
    def seconds(self) -> float:
        return -seconds_until(self._began)

    async def run(self, work: Callable[..., _T], *args: Any) -> _T:
        return await to_its_end(self._worker.run(partial(work, *args)), self._stop.set)

    def stoppable(self, rows: Iterable[_T]) -> Iterator[_T]:
        """Wrap the rows of a long loop on the job's thread, so that a cancellation ends it."""
        return until_stopped(rows, self._stop)

    def at_end(self, cleanup: Callable[[], object]) -> None:
        self._cleanups.callback(cleanup)

    async def finish(self) -> None:
        await self.run(self._cleanups.close)
        await self._worker.close()

    async def lock_folder(self) -> None:
        self.engine.follower.database.check_in_place()
        lock = self.engine.folder.maintenance_lock()
        self.at_end(lock.close)
        deadline = deadline_in(self.engine.timeout)
        while not lock.try_exclusive():
            if seconds_until(deadline) <= 0:
                raise Unavailable(
                    "another replay, verify, purge or snapshot is running on "
                    f"{self.engine.folder.path}; try again when it has finished"
                )
            await asyncio.sleep(0.05)

    async def opened(self, make: Callable[[], Generation]) -> Generation:
        """A generation that is closed when the job ends, even if it ends while this is made."""

        def make_and_keep() -> Generation:
            generation = make()
            self.at_end(generation.close)
            return generation

        return await self.run(make_and_keep)

    async def scratch(self) -> Generation:
        return await self.opened(partial(Generation.scratch, self.engine.folder.projection))

    async def ends(self) -> Cursors:
        return await self.engine.log.ends(self.engine.lifecycle.deadline())

    async def batches(self, starts: Cursors, ends: Cursors) -> AsyncIterator[Batch]:
        engine = self.engine
        done = sum(map(min, starts, ends))
        async for batch in scan(engine.log, dict(enumerate(starts)), ends, engine.timeout):
            yield batch
            done += batch.end - batch.start
            if self._progress is not None:
                self._progress(done, sum(ends))

    async def fold(self, projector: Projector, ends: Cursors, sift: Sift | None = None) -> int:
        """Fold up to exactly `ends`, and return how many records that took."""

        def apply(batch: Batch) -> None:
            projector.apply([sift(batch) if sift else batch], 0)

        records = 0
        if not any(starts := await self.run(projector.apply, [], 0)):
            await self.run(projector.note_beginning, await self.ends(), 0)
        async for batch in self.batches(starts, ends):
            await self.engine.follower.skips.obeyed(projector, partial(self.run, apply, batch))
            records += len(batch.records)
        self.events += records
        return records

    async def rebuild(
        self, follower: Follower, draft: Generation, sift: Sift | None = None
    ) -> None:
        """Have `draft` catch up with the live generation, and switch to it."""
        database, projector = follower.database, follower.projector.beside(draft)
        locked = ExitStack()
        self.at_end(locked.close)
        try:
            # If a user's projection halts in the draft, the switch keeps what it has folded so far.
            with suppress(Halted):
                for _ in range(_CHASES):
                    if await self.fold(projector, await self.ends(), sift) < _NEARLY_CAUGHT_UP:
                        await self.run(draft.sync)
                        break
            await self.run(locked.enter_context, database.write_lock.held(self.engine.timeout))
            with suppress(Halted):
                await self.fold(projector, follower.refresh_cursors(), sift)
        except Exception:
            # The draft is deleted because the disk may be full. Only a job that was killed resumes.
            await self.run(discard, draft)
            raise
        await self.run(database.promote, draft)
        await self.run(locked.close)
        await self.run(database.remove_leftovers, self.engine.timeout)

    async def empty_other_databases(self, keep: Iterable[str] = ()) -> None:
        """Empty the indexes, other versions' rows, and any projection that this handle lacks."""
        own = [follower.database.folder.name for follower in self.engine.followers.values()]
        await self.run(self.engine.folder.empty_all_but, {*own, *keep})
