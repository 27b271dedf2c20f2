"""One `Database` for each folder in a process, however many handles use it, and across `fork`."""

import os
import threading
from collections import Counter
from pathlib import Path

from lmdb import _envid

from logmem_projections.errors import Unavailable
from logmem_projections.storage import system
from logmem_projections.storage.database import GATE_FILE, Database
from logmem_projections.storage.generation import Generation, open_generations

_FORK_WAIT = 2.0

_guard = threading.Lock()
# By the gate file's identity, not the path: a deleted and re-created folder is another store.
_stores: dict[tuple[int, int], Database] = {}
_users: Counter[Database] = Counter()
_inherited: list[Generation] = []
_held_for_fork: list[threading.Lock] = []


def attach(folder: Path, *, durable: bool, timeout: float) -> Database:
    if not _guard.acquire(timeout=timeout):
        raise Unavailable(f"cannot open {folder}: another thread is still opening a store")
    try:
        _close_inherited(timeout)
        store = _stores.get(_identity(folder))
        if store is None:
            store = Database(folder, durable=durable, timeout=timeout)
            _stores[_identity(folder)] = store
        _users[store] += 1
        return store
    finally:
        _guard.release()


def detach(store: Database, timeout: float, *, intact: bool = True) -> None:
    with _guard:
        if store not in _users:
            return  # It is the parent process's.
        _users[store] -= 1
        if _users[store] == 0:
            del _users[store]
            del _stores[next(key for key, known in _stores.items() if known is store)]
            store.close(timeout, intact)


def has_one_user(store: Database) -> bool:
    return _users[store] == 1


def _identity(folder: Path) -> tuple[int, int]:
    try:
        stat = (folder / GATE_FILE).stat()
    except OSError:
        return (0, 0)
    return stat.st_dev, stat.st_ino


def _close_inherited(timeout: float) -> None:
    """LMDB cannot be used across a fork, and py-lmdb will not reopen what it still has open."""
    closers = [threading.Thread(target=each.close, daemon=True) for each in _inherited]
    _inherited.clear()
    for closer in closers:
        closer.start()
    for closer in closers:
        closer.join(min(timeout / 2, _FORK_WAIT))
    if any(closer.is_alive() for closer in closers):
        # Closing waits for a read that another thread had under way, and that thread is gone. So
        # the copy stays open and unused for good, and this process's files go by other names.
        identities, process = _envid.env_keys, os.getpid()
        _envid.env_keys = lambda *path: tuple((process, each) for each in identities(*path))  # type: ignore[no-untyped-call]


def _before_fork() -> None:
    """Let writes under way finish, so that the child inherits no open write transaction."""
    if _guard.acquire(timeout=_FORK_WAIT):
        _held_for_fork.append(_guard)
    for store in list(_stores.values()):
        if store.write_lock.in_process.acquire(timeout=_FORK_WAIT):
            _held_for_fork.append(store.write_lock.in_process)


def _after_fork_in_parent() -> None:
    while _held_for_fork:
        _held_for_fork.pop().release()


def _after_fork_in_child() -> None:
    global _guard
    _after_fork_in_parent()
    _guard = threading.Lock()
    _inherited.extend(open_generations)
    _stores.clear()
    _users.clear()


system.at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
