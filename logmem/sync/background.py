"""The process's one background event loop, and waiting for a loop from outside it."""

import asyncio
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from logmem_projections import errors
from logmem_projections.errors import InvalidInput, Unavailable
from logmem_projections.storage import system

_T = TypeVar("_T")
Job: TypeAlias = Callable[[], Awaitable[_T]]

_loop: asyncio.AbstractEventLoop | None = None
_starting = threading.Lock()
# Collecting what a fork left behind would close files that the parent still uses.
inherited: list[object] = []


class OutcomeUnknown(errors.OutcomeUnknown):
    """From a blocking call, so `retry()` blocks too."""

    if TYPE_CHECKING:

        def retry(self) -> Any: ...


class Threads(ThreadPoolExecutor):
    """A thread for each job. A pool takes none once the main thread has ended."""

    def submit(self, job: Callable[..., _T], /, *arguments: Any, **options: Any) -> Future[_T]:
        future: Future[_T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job(*arguments, **options))
                except BaseException as error:
                    future.set_exception(error)

        threading.Thread(target=run, name="logmem-job", daemon=True).start()
        return future


def loop() -> asyncio.AbstractEventLoop:
    global _loop
    if sys.is_finalizing():
        raise Unavailable("Python is shutting down; make this call earlier, as from atexit")
    if _loop is None:
        with _starting:
            if _loop is None:
                new = asyncio.new_event_loop()
                new.set_default_executor(Threads())
                threading.Thread(target=_serve, args=(new,), name="logmem", daemon=True).start()
                _loop = new
    return _loop


def is_running_here(loop: asyncio.AbstractEventLoop) -> bool:
    return asyncio._get_running_loop() is loop  # noqa: SLF001


def start(job: Job[_T], on: asyncio.AbstractEventLoop) -> Future[_T]:
    async def run() -> _T:
        return await job()

    if is_running_here(on):
        raise InvalidInput(
            "a blocking call was made from a function that logmem itself is running, and would "
            "wait for ever; make the call before or after, and pass its result in"
        )
    return asyncio.run_coroutine_threadsafe(run(), on)


def block(
    job: Job[_T], on: asyncio.AbstractEventLoop | None = None, start_within: float | None = None
) -> _T:
    """Run `job` on a loop, by default the background one. Ctrl-C cancels it.

    A user's loop may itself be waiting for this thread, so it has `start_within` seconds to begin.
    """
    begun = threading.Lock()

    async def unless_given_up() -> _T:
        if not begun.acquire(blocking=False):
            raise asyncio.CancelledError
        return await job()

    future = start(unless_given_up, on or loop())
    try:
        if start_within and wait([future], start_within).not_done and begun.acquire(blocking=False):
            raise Unavailable(
                f"the handle's event loop was blocked for {start_within:g} s, perhaps waiting for "
                "this thread; use the async method, or a handle from logmem.sync.open"
            )
        return future.result()
    except errors.OutcomeUnknown as unknown:
        message = str(unknown).replace("await error.retry()", "error.retry()")
        resume: Any = unknown.resume and partial(block, unknown.resume, on, start_within)
        raise OutcomeUnknown(message, resume) from None
    finally:
        future.cancel()


async def visit(job: Job[_T], on: asyncio.AbstractEventLoop) -> _T:
    """Run `job` on another thread's loop, without blocking this one."""
    try:
        return await asyncio.wrap_future(start(job, on))
    except errors.OutcomeUnknown as unknown:
        unknown.resume = unknown.resume and partial(visit, unknown.resume, on)
        raise


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # A user's function may raise these. Its caller gets them, and other callers go on.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


def _leave_inherited() -> None:
    global _loop, _starting
    inherited.append(_loop)
    _loop, _starting = None, threading.Lock()


system.at_fork(after_in_child=_leave_inherited)
