"""A thread for blocking work. Half the latency of an executor, and it runs jobs in order."""

import asyncio
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from logmem_projections.pacing import give_way_to

IDLE_SECONDS = 5.0

_T = TypeVar("_T")
_Job = tuple[Callable[[], Any], "asyncio.Future[Any]"]


class Worker:
    """Its thread ends when idle, so that many open shards cost few, unless it is `lasting`."""

    def __init__(self, name: str, *, lasting: bool = False) -> None:
        self._name = name
        self._idle_seconds = None if lasting else IDLE_SECONDS
        self._queue: _Queue | None = None

    def run(self, job: Callable[[], _T]) -> "asyncio.Future[_T]":
        """A job whose future is done before its turn comes is skipped."""
        loop = asyncio.get_running_loop()
        if (queue := self._queue) is None:
            queue = self._queue = _Queue()
            # No thread outlives its owner. But exit handlers still need theirs, to close stores.
            weakref.finalize(self, queue.jobs.put, None).atexit = False
        future = loop.create_future()
        with queue.lock:
            if not queue.has_thread:
                serving = partial(_serve, queue, loop, self._idle_seconds)
                threading.Thread(target=serving, name=self._name, daemon=True).start()
                queue.has_thread = True
            queue.jobs.put((job, future))
        return future

    async def close(self, timeout: float | None = None) -> None:
        """Wait for the job under way, so that its files can be closed after it."""
        if (queue := self._queue) is not None and queue.has_thread:
            last = self.run(lambda: None)
            queue.jobs.put(None)
            self._queue = None
            await asyncio.wait([last], timeout=timeout)


class _Queue:
    def __init__(self) -> None:
        self.jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self.lock = threading.Lock()
        self.has_thread = False


def _serve(queue: _Queue, loop: asyncio.AbstractEventLoop, idle_seconds: float | None) -> None:
    give_way_to(loop.call_soon_threadsafe)
    while True:
        try:
            if (item := queue.jobs.get(timeout=idle_seconds)) is None:
                return
        except Empty:
            with queue.lock:
                if queue.jobs.empty():
                    queue.has_thread = False
                    return
        else:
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
