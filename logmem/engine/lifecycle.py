"""Whether an engine may be used here and now, and the long jobs that closing must end first."""

import asyncio
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from threading import get_ident
from typing import Any, TypeVar

from logmem.runtime.tasks import in_own_task
from logmem.runtime.timing import call_began
from logmem_projections.errors import InvalidInput, Unavailable, closed
from logmem_projections.storage import system

_T = TypeVar("_T")


class Lifecycle:
    def __init__(self, timeout: float) -> None:
        self.loop = asyncio.get_running_loop()
        self._thread = get_ident()
        self.timeout = timeout
        self.is_closed = False
        self.is_inherited = False
        # Called once the engine can no longer be used, so that no fast path skips the check.
        self.on_end: list[Callable[[], None]] = []
        # Awaited when closing begins, while the store's own parts are still there.
        self.closes_first: list[Callable[[], Awaitable[object]]] = []
        self._jobs: set[asyncio.Task[Any]] = set()
        _lifecycles.add(self)

    def check_open(self) -> None:
        if self.is_inherited:
            raise Unavailable(
                "this handle was opened before a fork; open the store in this process"
            )
        if self.is_closed:
            raise closed()

    def check_usable(self) -> None:
        if self.is_closed or self.is_inherited:
            self.check_open()
        if asyncio.get_running_loop() is not self.loop:
            raise InvalidInput(
                "this handle belongs to another event loop; open one in each loop, "
                "or use logmem.sync, which any thread may share"
            )

    def deadline(self) -> float:
        """Return the time by which the current call must end."""
        loop = self.loop
        # Asking asyncio for the running loop costs a system call, and every write comes here.
        if self.is_closed or get_ident() != self._thread or not loop.is_running():
            self.check_usable()
        return call_began(loop) + self.timeout

    async def run_job(self, job: Coroutine[Any, Any, _T]) -> _T:
        """Run a long job, which closing cancels and waits for before it closes any file."""
        task = self.loop.create_task(job, name="logmem-job")
        self._jobs.add(task)
        task.add_done_callback(self._jobs.discard)
        try:
            return await in_own_task(task, self.timeout)
        except asyncio.CancelledError:
            caller = asyncio.current_task()
            if self.is_closed and caller and not caller.cancelling():
                raise closed() from None
            raise

    def end(self, *, inherited: bool = False) -> None:
        self.is_closed, self.is_inherited = True, inherited
        for callback in self.on_end:
            callback()

    async def stop_jobs(self) -> None:
        for job in self._jobs:
            job.cancel()
        if self._jobs:
            await asyncio.wait(self._jobs)


_lifecycles: "weakref.WeakSet[Lifecycle]" = weakref.WeakSet()


def _disown_inherited() -> None:
    for lifecycle in list(_lifecycles):
        lifecycle.end(inherited=True)


system.at_fork(after_in_child=_disown_inherited)
