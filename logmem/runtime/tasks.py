"""Cancelling without leaving work half undone.

A caller may be cancelled again and again: anyio does so at every `await`. So clean-up that must
finish runs in a task of its own, which is cancelled once.
"""

import asyncio
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from logmem.runtime.worker import Worker

_T = TypeVar("_T")

# The event loop keeps only weak references to its tasks.
_unwinding: set[asyncio.Task[Any]] = set()


def keep(task: "asyncio.Task[_T]") -> "asyncio.Task[_T]":
    """Let `task` finish though nobody awaits it."""
    _unwinding.add(task)
    task.add_done_callback(_forget)
    return task


async def in_own_task(task: "asyncio.Task[_T]", timeout: float) -> _T:
    """Await `task`. Cancelled, pass that on once, and give it `timeout` to clean up."""
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        keep(task).cancel()
        await asyncio.wait([task], timeout=timeout)
        raise
    return task.result()


async def to_its_end(work: "asyncio.Future[_T]", stop: Callable[[], object]) -> _T:
    """Await work on a thread. Cancelled, ask it to `stop`, and still wait until it has.

    So whatever the thread uses can be closed as soon as this returns or raises.
    """
    cancelled = None
    while not work.done():
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError as error:
            cancelled = error
            stop()
    if cancelled is not None:
        _forget(work)
        raise cancelled
    return work.result()


def _forget(done: "asyncio.Future[Any]") -> None:
    _unwinding.discard(done)
    if not done.cancelled():
        done.exception()  # Seen, so that asyncio does not log it.


async def on_own_thread(work: Callable[[], _T], stop: Callable[[], object] = lambda: None) -> _T:
    """As `asyncio.to_thread`, but with the promise of `to_its_end`."""
    return await to_its_end(Worker("logmem-job").run(work), stop)


def until_stopped(rows: Iterable[_T], stop: threading.Event) -> Iterator[_T]:
    for row in rows:
        if stop.is_set():
            raise InterruptedError
        yield row
