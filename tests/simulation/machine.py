"""Simulated time, threads and crashes, under the real engine and real LMDB files.

Nothing here reads the wall clock or starts a thread, so a seed always gives the same run.
"""

import asyncio
import selectors
from collections import deque
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from unittest.mock import patch

from logmem.runtime.worker import Worker, settle
from logmem_projections.storage import generation, locks, registry

# The life of the process that is running: it has `dead` and `random`.
process = ContextVar("process")


class Stuck(Exception):
    """Every task waits, and none has a deadline."""


class _Skipper(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        if timeout is None:
            raise Stuck
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """Jumps to the next timer instead of waiting for it."""

    def __init__(self):
        self._skipper = _Skipper()
        super().__init__(self._skipper)

    def time(self):
        return self._skipper.now


def _run_later(worker, job):
    """A worker's jobs keep their order, and anything may happen between two of them."""
    life, loop = process.get(), asyncio.get_running_loop()
    queue = worker.__dict__.setdefault("queue", deque())
    future = loop.create_future()
    queue.append((job, future))

    def step():
        job, future = queue.popleft()
        if life.dead:
            future.cancel()
        elif not future.done():
            try:
                settle(future, job())
            except Exception as error:
                settle(future, None, error)

    loop.call_later(life.random.expovariate(500), step)
    return future


async def _close(worker, timeout=None):
    await asyncio.wait([worker.run(lambda: None)])


@contextmanager
def simulated_threads():
    acquire = locks.FileLock.acquire
    with ExitStack() as stack:
        stack.enter_context(patch.object(Worker, "run", _run_later))
        stack.enter_context(patch.object(Worker, "close", _close))
        # Waiting for a lock would stop the one thread that could release it.
        stack.enter_context(
            patch.object(locks.FileLock, "acquire", lambda lock, _: acquire(lock, 0))
        )
        # A crash of a process keeps the kernel's pages, so syncing would change nothing.
        stack.enter_context(patch("os.fsync", lambda _: None))
        stack.enter_context(patch.object(generation.Generation, "sync", lambda _: None))
        yield


def pull_the_plug(folder):
    """What the kernel does for a killed process: its files close as they are, and locks go."""
    for each in list(generation.open_generations):
        if each.path.is_relative_to(folder):
            each.close()
    for lock in list(locks._open_locks):
        if lock._path.is_relative_to(folder):
            lock.close()
    for key, store in list(registry._stores.items()):
        if store.folder.is_relative_to(folder):
            del registry._stores[key], registry._users[store]
