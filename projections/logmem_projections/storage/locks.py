"""Locks across threads and processes, with a deadline. LMDB's own writer lock waits for ever."""

import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from random import SystemRandom

from logmem_projections.errors import Unavailable, closed
from logmem_projections.storage import system

_FIRST_PAUSE = 0.0004
# Polling any faster, a few hundred waiters would leave the holder no CPU to finish with.
_LONGEST_PAUSE = 0.1

_jitter = SystemRandom().uniform


class Busy(Unavailable):
    """Someone else holds the lock."""


class FileLock:
    """The kernel releases it when its holder dies, so there are no stale locks."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self.in_process = threading.Lock()
        self._close = weakref.finalize(self, os.close, self._descriptor)
        _open_locks.add(self)

    def acquire(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        if self.in_process.acquire(timeout=max(timeout, 0)):
            try:
                pause = _FIRST_PAUSE
                while not (locked := self.try_exclusive()) and time.monotonic() < deadline:
                    time.sleep(min(_jitter(0, pause), max(deadline - time.monotonic(), 0)))
                    pause = min(pause * 1.5, _LONGEST_PAUSE)
            except BaseException:
                self.in_process.release()
                raise
            if locked:
                return
            self.in_process.release()
        raise Busy(
            f"another process or handle still holds {self._path}; try again, and if this "
            "lasts, look for a process that is stopped or stuck"
        )

    def release(self) -> None:
        if self._close.alive:
            system.unlock(self._descriptor)
        self.in_process.release()

    @contextmanager
    def held(self, timeout: float) -> Iterator[None]:
        self.acquire(timeout)
        try:
            yield
        finally:
            self.release()

    def try_exclusive(self) -> bool:
        self._check_open()
        return system.try_flock(self._descriptor)

    def share(self) -> None:
        if not system.try_flock(self._descriptor, shared=True):
            raise Busy(f"another process holds {self._path} alone; try again")

    def is_deleted(self) -> bool:
        self._check_open()
        return not os.fstat(self._descriptor).st_nlink

    def is_in_place(self) -> bool:
        """Whether its path still leads to the file that was opened."""
        self._check_open()
        try:
            return os.path.samestat(os.fstat(self._descriptor), os.stat(self._path))
        except OSError:
            return False

    def close(self) -> None:
        self._close()

    def _check_open(self) -> None:
        if not self._close.alive:
            raise closed()


_open_locks: "weakref.WeakSet[FileLock]" = weakref.WeakSet()


def _close_inherited() -> None:
    """A child that kept these descriptors would keep its parent's locks alive past its death."""
    for lock in list(_open_locks):
        lock.close()


system.at_fork(after_in_child=_close_inherited)
