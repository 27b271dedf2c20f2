"""A thread for blocking work. Half the latency of an executor, and it runs jobs in order."""

import asyncio
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from logmem_projections.pacing import give_way_to

_T = TypeVar("_T")
_Job = tuple[Callable[[], Any], "asyncio.Future[Any]"]


class Worker:
    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: SimpleQueue[_Job | None] | None = None

    def run(self, job: Callable[[], _T]) -> "asyncio.Future[_T]":
        """A job whose future is done before its turn comes is skipped."""
        loop = asyncio.get_running_loop()
        if self._jobs is None:
            self._jobs = SimpleQueue()
            # No thread outlives its owner. But exit handlers still need theirs, to close stores.
            weakref.finalize(self, self._jobs.put, None).atexit = False
            threading.Thread(
                target=_serve, args=(self._jobs, loop), name=self._name, daemon=True
            ).start()
        future = loop.create_future()
        self._jobs.put((job, future))
        return future

    async def close(self, timeout: float | None = None) -> None:
        """Wait for the job under way, so that its files can be closed after it."""
        if (jobs := self._jobs) is not None:
            last = self.run(lambda: None)
            jobs.put(None)
            self._jobs = None
            await asyncio.wait([last], timeout=timeout)


def _serve(jobs: "SimpleQueue[_Job | None]", loop: asyncio.AbstractEventLoop) -> None:
    give_way_to(loop.call_soon_threadsafe)
    while (item := jobs.get()) is not None:
        _run(*item)
        del item  # An idle thread must not keep the last batch alive.


def _run(job: Callable[[], Any], future: "asyncio.Future[Any]") -> None:
    if future.done():
        return
    result, error = None, None
    try:
        result = job()
    except Exception as raised:
        error = raised
    with suppress(RuntimeError):  # The loop closed meanwhile, so nobody is waiting.
        future.get_loop().call_soon_threadsafe(settle, future, result, error)


def settle(future: "asyncio.Future[Any]", result: Any, error: BaseException | None = None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
