"""One LMDB environment. Users never see its map size, reader slots or errors."""

import os
import shutil
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Protocol, TypeVar

import lmdb

from logmem_projections.errors import LogmemError, closed
from logmem_projections.storage import readers, system
from logmem_projections.storage.files import STORAGE_ERRORS, explained, make_folder, sync
from logmem_projections.storage.scans import Transaction

_T = TypeVar("_T")

DATA_FILE = "data.mdb"
# Address space only: the file grows as it is filled. Growing the map interrupts this process's
# open reads, so it starts large.
_RESERVE = 64 * 2**30
# LMDB's lock file is a short header and 64 bytes for each reader slot: about 4,090 of them.
_LOCK_FILE_BYTES = 256 * 1024
_WRITES_BETWEEN_READER_CHECKS = 256
_ROWS_PER_COPY = 256
_CLOSING_SECONDS = 2.0

open_generations: "weakref.WeakSet[Generation]" = weakref.WeakSet()


class Transactional(Protocol):
    def read(self) -> Transaction: ...

    def write(self, work: Callable[[Transaction], _T], timeout: float) -> _T: ...


class Generation:
    """On its own, for one writer. `Database` adds the lock that lets processes share one."""

    def __init__(self, path: Path, *, durable: bool) -> None:
        self.path = path
        # The newest transaction in which this generation was seen to have no successor.
        self.checked = -1
        self._writes = 0
        self.is_closed = False
        self._growing = threading.Lock()
        is_new = not path.exists()
        try:
            make_folder(path)
            _allocate_lock_file(path)
            self.env = readers.join(path, partial(_open, path, durable))
            self.env.reader_check()
        except STORAGE_ERRORS as error:
            if is_new:
                shutil.rmtree(path, ignore_errors=True)
            raise explained(error, path.parent) from None
        open_generations.add(self)

    @classmethod
    def scratch(cls, parent: Path) -> "Generation":
        """One with no name on disk, so that not even a kill leaves its contents behind."""
        generation = cls(parent / f".scratch-{os.urandom(6).hex()}", durable=False)
        shutil.rmtree(generation.path, ignore_errors=True)
        return generation

    def read(self) -> Transaction:
        try:
            try:
                return self.env.begin()
            except lmdb.MapResizedError:
                self._grow()
            except lmdb.ReadersFullError:
                self.env.reader_check()
            except lmdb.InvalidParameterError:
                pass  # Another thread is growing the map.
            except lmdb.BadRslotError:
                pass  # The slot that was kept for reuse has this process's old reader id.
            with self._growing:
                return self.env.begin()
        except lmdb.Error as error:
            raise self._explained(error) from None

    def write(self, work: Callable[[Transaction], _T], timeout: float = 0) -> _T:
        """Commit what `work` does. It runs again if the map had to grow."""
        try:
            self._writes += 1
            if self._writes % _WRITES_BETWEEN_READER_CHECKS == 0:
                self.env.reader_check()  # A killed reader's slot would pin old pages for ever.
            while True:
                try:
                    with self.env.begin(write=True) as txn:
                        return work(txn)
                except (lmdb.MapFullError, lmdb.MapResizedError):
                    self._grow()
        except STORAGE_ERRORS as error:
            raise self._explained(error) from None

    def fill(self, rows: Iterable[tuple[bytes, bytes]]) -> None:
        """Write rows into fresh pages, which carry none of the source's deleted bytes."""
        rows = iter(rows)
        while chunk := list(islice(rows, _ROWS_PER_COPY)):
            self.write(lambda txn: txn.cursor().putmulti(chunk))

    def sync(self) -> None:
        try:
            self.env.sync(True)
            sync(self.path)
        except STORAGE_ERRORS as error:
            raise self._explained(error) from None

    def close(self) -> None:
        self.is_closed = True
        readers.leave(self.env)

    def _explained(self, error: Exception) -> LogmemError:
        return closed() if self.is_closed else explained(error, self.path.parent)

    def _grow(self) -> None:
        with self._growing:
            used = self.env.info()["map_size"]
            with suppress(FileNotFoundError):  # Scratch rows have no name, and no other user.
                used = max(used, (self.path / DATA_FILE).stat().st_size)
            self.env.set_mapsize(2 * used)


def _allocate_lock_file(path: Path) -> None:
    """LMDB would map a sparse file, and writing to a hole on a full disk raises SIGBUS."""
    descriptor = os.open(path / readers.LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        system.allocate(descriptor, _LOCK_FILE_BYTES)
    finally:
        os.close(descriptor)


def _open(path: Path, durable: bool) -> lmdb.Environment:
    """py-lmdb knows an open environment by its inodes, and forgets them just after closing it.

    In between, the file system may give the inode of a deleted file to a new lock file. py-lmdb
    then takes the new environment for the old one, until the closing thread has finished.
    """
    deadline = time.monotonic() + _CLOSING_SECONDS
    while True:
        try:
            return _open_once(path, durable)
        except lmdb.Error as error:
            if "already open" not in str(error) or time.monotonic() > deadline:
                raise
        time.sleep(0.001)


def _open_once(path: Path, durable: bool) -> lmdb.Environment:
    return lmdb.open(
        str(path),
        map_size=_reserve(),
        mode=0o600,
        sync=durable,
        metasync=durable,
        # LMDB uses every slot that the lock file has room for, and would grow it for any more.
        max_readers=1,
        max_spare_txns=4,
        create=False,
        # LMDB 0.9's file format, whatever LMDB_DEFAULT_LIB_VERSION says. integrity.py reads it.
        lib_version=0,
    )


def _reserve() -> int:
    limit = system.address_space()
    return _RESERVE if limit is None else min(_RESERVE, limit // 32 >> 16 << 16)
