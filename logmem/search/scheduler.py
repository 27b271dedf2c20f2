"""Running `Steps` so that no search holds up another.

The first step runs on the event loop, and for most searches it is the only one. Each later step
joins the back of a thread's queue. Work that takes many steps moves to a second thread, so that a
small scope's steps do not wait behind a large one's. A corpus runs one thing at a time, so it never
has more than one step in a queue, however large it is and however many searches wait for it.
"""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any, TypeVar

from logmem.runtime.worker import Worker
from logmem_projections.errors import Unavailable, closed
from logmem_projections.search.following import Steps
from logmem_projections.storage.files import STORAGE_ERRORS, explained

_T = TypeVar("_T")

# Enough to load, catch up and store a small scope's index.
_FEW_STEPS = 8


class Scheduler:
    def __init__(self, core_folder: Path) -> None:
        self._core_folder = core_folder
        self._worker = Worker("logmem-search")
        self._long_worker = Worker("logmem-search-long")
        self._tasks: set[asyncio.Task[Any]] = set()
        self._closed = False

    async def run(
        self, lock: asyncio.Lock, steps: Steps[_T], deadline: float | None, *, finish: bool = False
    ) -> _T:
        """If the caller stops waiting, the steps stop too, unless they are to `finish`."""
        self.check_open()
        wanted = True

        async def rest() -> _T:
            workers = chain(repeat(self._worker, _FEW_STEPS), repeat(self._long_worker))
            try:
                while finish or wanted:
                    self.check_open()
                    for result in await next(workers).run(partial(self._advance, steps)):
                        return result
                raise asyncio.CancelledError
            finally:
                lock.release()

        try:
            if lock.locked():
                async with asyncio.timeout_at(deadline):
                    await lock.acquire()
            else:
                await lock.acquire()
            try:
                self.check_open()
                done = self._advance(steps)
            except BaseException:
                lock.release()
                raise
            if done:
                lock.release()
                return done[0]
            async with asyncio.timeout_at(deadline):
                return await asyncio.shield(self.start(rest()))
        except TimeoutError:
            raise Unavailable(
                "the search did not finish within the timeout; a large scope's index takes a "
                "while to build, and that goes on, so try again or open with a longer timeout"
            ) from None
        finally:
            wanted = False

    def start(self, work: Coroutine[Any, Any, _T]) -> "asyncio.Task[_T]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    async def on_thread(self, job: Callable[[], _T]) -> _T:
        self.check_open()
        return await self._worker.run(job)

    def check_open(self) -> None:
        if self._closed:
            raise closed()

    async def close(self) -> None:
        """Waits for the steps under way, so that what they use can be closed."""
        self._closed = True
        await self._worker.close()
        await self._long_worker.close()

    def _advance(self, steps: Steps[_T]) -> list[_T]:
        """The result, if that was the last step."""
        try:
            next(steps)
        except StopIteration as end:
            return [end.value]
        except STORAGE_ERRORS as error:
            # Search's own stores explain their errors themselves.
            raise explained(error, self._core_folder) from None
        return []

    def _forget(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # Its caller may have gone, and the next one will meet it again.
