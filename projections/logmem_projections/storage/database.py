"""A folder of generations that many processes share, one of them live.

Replay and purge build the next generation beside the live one, then switch. The switch is a
commit to the old generation that names its successor. Every read and write looks for that row,
so nobody can use an old generation once it has one. The `current` file is only a shortcut.
"""

import logging
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import lmdb

from logmem_projections.errors import Corrupt, LogmemError, Unavailable
from logmem_projections.rows.keys import OWN
from logmem_projections.storage import integrity, system
from logmem_projections.storage.files import (
    STORAGE_ERRORS,
    explained,
    make_folder,
    overwrite,
    read_text,
    sync,
    write_atomically,
)
from logmem_projections.storage.generation import DATA_FILE, Generation
from logmem_projections.storage.locks import FileLock
from logmem_projections.storage.scans import Transaction

_T = TypeVar("_T")

SUCCESSOR = OWN + b">"
GATE_FILE = "open.lock"
_CURRENT = "current"
_STATE = "state"
_WRITING = "writing"
_FOLLOW_ATTEMPTS = 8
# A dying process lets go of its locks one by one, and may look like an older release meanwhile.
_DYING_SECONDS = 0.5
# Elsewhere LMDB's writer lock is a semaphore, which its holder's death does not release.
ROBUST_LOCKS = sys.platform == "linux"

logger = logging.getLogger("logmem.storage")


class Database:
    """Get one from `registry.attach`: LMDB allows each environment once in a process.

    A `durable` store syncs every commit and raises `Corrupt` when damaged. Any other is derived,
    and starts again empty.
    """

    def __init__(self, folder: Path, *, durable: bool, timeout: float) -> None:
        self.folder = folder
        self.durable = durable
        self._syncs = durable or system.boot_id() is None
        self._view: Callable[[Transaction], Transaction] = lambda txn: txn
        self._following = threading.RLock()
        try:
            make_folder(folder)
            self._gate = FileLock(folder / GATE_FILE)
            self._users = FileLock(folder / "users.lock")
            self._peers = FileLock(folder / "peers.lock")
            self.write_lock = FileLock(folder / "write.lock")
            with self._gate.held(timeout):
                try:
                    if self._is_first_user():
                        self._inspect()
                    self._users.share()
                    self._peers.share()
                    self.live = self._open_current()
                except BaseException:
                    self._users.close()
                    self._peers.close()
                    raise
        except STORAGE_ERRORS as error:
            raise explained(error, folder) from None

    def read(self) -> Transaction:
        live = self.live
        try:
            txn = live.env.begin()
            if txn.id() == live.checked:
                return txn
            txn.abort()
        except lmdb.Error:
            pass  # Looking again either cures it or explains it.
        return self._read_checked()

    def write(self, work: Callable[[Transaction], _T], timeout: float) -> _T:
        self.write_lock.acquire(timeout)
        try:
            return self.write_locked(work)
        finally:
            self.write_lock.release()

    def write_locked(self, work: Callable[[Transaction], _T]) -> _T:
        """For a caller that holds the write lock."""
        if self.durable:
            self.check_not_deleted()
        self.read().abort()
        return self.live.write(work) if ROBUST_LOCKS else self._write_marked(work)

    def check_not_deleted(self) -> None:
        if self._gate.is_deleted():
            raise self._gone()

    @contextmanager
    def gate(self, timeout: float) -> Iterator[bool]:
        """Holds off whoever would open or close it. Gives whether no other process has it open."""
        with self._gate.held(timeout):
            try:
                yield self._users.try_exclusive()
            finally:
                self._users.share()

    def show(self, view: Callable[[Transaction], Transaction]) -> None:
        """From now on, reads go through `view`, which is asked again after each commit."""
        self._view, self.live.checked = view, -1

    def check_pages(self, timeout: float) -> None:
        """Walk the whole file, however large. LMDB may abort the process on a damaged page."""
        with self.read():  # An open read keeps writers from reusing the pages that are walked.
            is_suspect = integrity.walk(self.live.path / DATA_FILE)
        if is_suspect:  # A commit at the start of the walk can look like damage.
            with self.write_lock.held(timeout):
                if fault := integrity.walk(self.live.path / DATA_FILE):
                    raise self._damaged(fault)

    def rows(self) -> Iterator[tuple[bytes, bytes]]:
        """All of them, as of one moment."""
        with self.read() as txn:
            yield from txn.cursor().iternext()

    def empty(self, timeout: float) -> None:
        """Leave no byte of a derived database. Its users fold the log again."""
        self.read().abort()
        self.start_over(self.live, timeout)
        self.remove_leftovers(timeout)

    def check_in_place(self) -> None:
        """Comes before any use of `folder`, which after a move may name another store."""
        if not self._gate.is_in_place():
            raise self._gone()

    def draft(self, purpose: str, *, resume: bool = False) -> Generation:
        """A generation to build beside the live one. One process at a time may draft a store."""
        self.check_in_place()
        self.read().abort()
        for path in self.folder.glob(f"{purpose}-*"):
            if resume and path != self.live.path and self._can_resume(path):
                return Generation(path, durable=False)
        path = self.folder / f"{purpose}-{os.urandom(6).hex()}"
        draft = Generation(path, durable=False)
        try:
            write_atomically(path / _STATE, f"{integrity.open_state()} {self.live.path.name}")
        except OSError as error:
            discard(draft)
            raise explained(error, path) from None
        return draft

    def switch(self, draft: Generation, finish: Callable[[], object], timeout: float) -> None:
        """Make `draft` live. `finish` catches it up, while writers wait."""
        draft.sync()  # The long sync, before anyone has to wait for it.
        with self.write_lock.held(timeout):
            finish()
            self.promote(draft)

    def promote(self, draft: Generation) -> None:
        """The last step of a switch. The caller holds the write lock."""
        self.check_in_place()
        with suppress(Corrupt):
            self.read().abort()
        draft.sync()
        draft.close()
        self._succeed(draft.path)

    def start_over(self, damaged: Generation, timeout: float, purpose: str = "start") -> None:
        """Replace a derived store's generation with an empty one, unless someone already has."""
        with self.write_lock.held(timeout):
            self.check_in_place()
            if self._current_path() != damaged.path:
                with self._following:
                    if self.live is damaged:
                        self.live = self._open_current()
                return
            self._succeed(self._create(purpose))

    def remove_leftovers(self, timeout: float) -> None:
        """Delete old generations and abandoned drafts. Only for the one process that may draft."""
        with self.write_lock.held(timeout):
            self.check_in_place()
            self.read().abort()
            self._point_at(self.live.path)
            for path in self.folder.iterdir():
                if path.is_dir() and path != self.live.path:
                    shutil.rmtree(path, ignore_errors=True)

    def close(self, timeout: float, intact: bool) -> None:
        """The last to close an `intact` store seals it, which spares the next opener a check."""
        try:
            with suppress(LogmemError, *STORAGE_ERRORS), self._gate.held(timeout):
                if intact and self._gate.is_in_place() and self._users.try_exclusive():
                    self.read().abort()
                    self.live.sync()
                    self._point_at(self.live.path)
                    sealed = integrity.closed_state(self.live.path / DATA_FILE)
                    overwrite(self.folder / _STATE, sealed)
                self._users.close()
        finally:
            self.live.close()
            for lock in (self._users, self._peers, self._gate, self.write_lock):
                lock.close()

    def _write_marked(self, work: Callable[[Transaction], _T]) -> _T:
        """A mark that a killed writer left means that LMDB's lock would never be granted."""
        mark = self.folder / _WRITING
        try:
            mark.touch(0o600, exist_ok=False)
        except FileExistsError:
            raise Unavailable(
                f"a process was killed while it wrote to {self.folder}, and on this system it "
                "still holds LMDB's lock; close every handle on the folder, then open it again"
            ) from None
        except OSError as error:
            raise explained(error, self.folder) from None
        try:
            return self.live.write(work)
        finally:
            mark.unlink(missing_ok=True)

    def _is_first_user(self) -> bool:
        """Refuses to join an older release, which holds `users.lock` and not `peers.lock`."""
        deadline = time.monotonic() + _DYING_SECONDS
        while not self._users.try_exclusive():
            if not self._peers.try_exclusive():
                return False
            if time.monotonic() > deadline:
                raise Unavailable(
                    f"an older release of logmem has {self.folder} open, and releases cannot share "
                    "a folder; stop its workers and its daemon, or use another folder"
                )
            time.sleep(0.01)
        return True

    def _damaged(self, fault: str) -> Corrupt:
        return Corrupt(f"{self.folder} is damaged: {fault}; restore it from a snapshot")

    def _gone(self) -> Unavailable:
        return Unavailable(
            f"{self.folder} was moved or deleted while in use; close every handle on it in this "
            "process, and open the store where it is now"
        )

    def _inspect(self) -> None:
        """Run by the first to open the folder, so nothing is changing it."""
        (self.folder / _WRITING).unlink(missing_ok=True)
        path = self._current_path()
        state = read_text(self.folder / _STATE)
        if path is None and state is None:
            self._point_at(self._create())
        elif fault := self._fault(path, state):
            if self.durable:
                raise self._damaged(fault)
            logger.warning("%s will be rebuilt from the log: %s", self.folder, fault)
            for old in self.folder.iterdir():
                if old.is_dir():
                    shutil.rmtree(old)
            self._point_at(self._create())
        overwrite(self.folder / _STATE, integrity.open_state())

    def _fault(self, path: Path | None, state: str | None) -> str | None:
        if path is None:
            return "the file that names its live generation is missing"
        # No state yet: its creator was killed before any use.
        return integrity.fault(
            path / DATA_FILE, state or integrity.open_state(), durable=self._syncs
        )

    def _create(self, purpose: str = "start") -> Path:
        first = Generation(self.folder / f"{purpose}-{os.urandom(6).hex()}", durable=self._syncs)
        first.sync()
        first.close()
        return first.path

    def _can_resume(self, draft: Path) -> bool:
        """A draft is good for the boot, and beside the generation, that it was begun in."""
        state = integrity.open_state()
        return (
            read_text(draft / _STATE) == f"{state} {self.live.path.name}"
            and integrity.fault(draft / DATA_FILE, state, durable=False) is None
        )

    def _succeed(self, successor: Path) -> None:
        with self._following:
            old = self.live
            try:
                write = old.write if ROBUST_LOCKS else self._write_marked
                write(lambda txn: txn.put(SUCCESSOR, successor.name.encode()))
            except Corrupt:
                if self.durable:
                    raise
            self.live = Generation(successor, durable=self._syncs)
        self._point_at(successor)
        shutil.rmtree(old.path, ignore_errors=True)

    def _read_checked(self) -> Transaction:
        for _ in range(_FOLLOW_ATTEMPTS):
            live = self.live
            txn = live.read()
            try:
                successor = txn.get(SUCCESSOR)
            except lmdb.Error as error:
                raise explained(error, self.folder) from None
            if successor is None:
                if (viewed := self._view(txn)) is txn:
                    live.checked = txn.id()
                return viewed
            txn.abort()
            self.check_in_place()
            with self._following:
                # The old one is not closed: it lasts until its open reads are done.
                if self.live is live:
                    self.live = self._open(self.folder / successor.decode()) or self._open_current()
        raise Unavailable(f"{self.folder} keeps changing generation; try again")

    def _open_current(self) -> Generation:
        for _ in range(_FOLLOW_ATTEMPTS):
            if (path := self._current_path()) and (generation := self._open(path)):
                return generation
        raise Corrupt(f"{self.folder} lost its data file while in use; stop its users and reopen")

    def _open(self, path: Path) -> Generation | None:
        """None if a later switch has removed it."""
        # A generation is deleted only after `current` has moved on, but that may happen while we
        # open it, and LMDB would then make an empty one. So see that it is still the same file.
        try:
            with (path / DATA_FILE).open("rb") as before:
                generation = Generation(path, durable=self._syncs)
                if os.fstat(before.fileno()).st_nlink:
                    return generation
        except FileNotFoundError:
            return None
        except LogmemError:
            if (path / DATA_FILE).exists():
                raise
            return None
        discard(generation)
        return None

    def _current_path(self) -> Path | None:
        name = read_text(self.folder / _CURRENT)
        return self.folder / name if name and name.replace("-", "").isalnum() else None

    def _point_at(self, path: Path) -> None:
        try:
            if self._current_path() != path:
                write_atomically(self.folder / _CURRENT, path.name)
        except OSError as error:
            raise explained(error, self.folder) from None


def discard(draft: Generation) -> None:
    draft.close()
    shutil.rmtree(draft.path, ignore_errors=True)


def plant(data_file: Path, folder: Path) -> None:
    """Make a new store in `folder` from a copy of `data_file`."""
    copy = folder / "restored" / DATA_FILE
    make_folder(copy.parent)
    copy.touch(0o600)
    shutil.copyfile(data_file, copy)
    sync(copy)
    sync(copy.parent)
    write_atomically(folder / _CURRENT, copy.parent.name)
    write_atomically(folder / _STATE, integrity.closed_state(copy))
