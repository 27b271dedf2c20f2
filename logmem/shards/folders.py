"""The shards' folders, under `projection/shards/`. Everything here blocks.

Processes may share them. Each takes a shard's lock in shared mode while it has that shard open,
so no other deletes it meanwhile.
"""

import os
import shutil
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path

from msgspec import MsgspecError, json

from logmem.engine.folder import names_in
from logmem.engine.follower import Follower
from logmem_projections.fold.marks import Mark
from logmem_projections.storage.files import (
    explained,
    make_folder,
    read_text,
    size_of,
    write_atomically,
)
from logmem_projections.storage.locks import FileLock

SHARDS = "shards"

_DROPPED = ".dropped-"
_ERASED = "erased"
_LOCK_ATTEMPTS = 1000


class Folders:
    def __init__(self, projection: Path) -> None:
        self._root = projection / SHARDS

    def path_of(self, number: int) -> Path:
        return self._root / str(number)

    def stored(self) -> list[int]:
        return sorted(int(name) for name in names_in(self._root) if name.isdecimal())

    def sizes(self) -> dict[int, int]:
        return {number: size_of(self.path_of(number)) for number in self.stored()}

    def claim(self, number: int) -> FileLock:
        """Take a shared lock that keeps other handles from deleting the shard.

        Close it to let go.
        """
        lock = self._lock(number)
        for _ in range(_LOCK_ATTEMPTS):
            try:
                lock.share()
                return lock
            except BlockingIOError as error:
                # Another process is deleting the shard, which takes it only one rename.
                busy = error
                time.sleep(0.002)
        lock.close()
        raise explained(busy, self._root)

    def drop(self, number: int, marks: list[Mark]) -> bool:
        """Delete a shard's folder, and leave any `marks` in its place.

        Returns False if another handle has the shard open.
        """
        try:
            with closing(self._lock(number)) as lock:
                if not lock.try_exclusive():
                    return False
                if self.path_of(number).exists():
                    if marks:
                        write_atomically(self._marks_of(number), json.encode(marks).decode())
                    self.path_of(number).rename(self._root / f"{_DROPPED}{os.urandom(6).hex()}")
        except OSError as error:
            raise explained(error, self._root) from None
        self.remove_leftovers()
        return True

    def marks_left(self, number: int) -> list[Mark]:
        with suppress(MsgspecError):
            return json.decode(read_text(self._marks_of(number)) or "[]", type=list[Mark])
        return []

    def forget_marks(self, number: int) -> None:
        try:
            self._marks_of(number).unlink(missing_ok=True)
        except OSError as error:
            raise explained(error, self._root) from None

    def remove_leftovers(self) -> None:
        for path in self._root.glob(f"{_DROPPED}*"):
            shutil.rmtree(path, ignore_errors=True)

    def _marks_of(self, number: int) -> Path:
        return self._root / f"{number}.marks"

    def _lock(self, number: int) -> FileLock:
        try:
            make_folder(self._root)
            return FileLock(self._root / f"{number}.lock")
        except OSError as error:
            raise explained(error, self._root) from None


def erased_as(purge: str, followers: Mapping[str, Follower]) -> set[str]:
    """What a folder notes once these projections have followed that purge."""
    return {f"{purge} {each.database.folder.name}" for each in followers.values()}


def erased_in(folder: Path) -> set[str]:
    """Return the purges that a shard's folder, or the control log's, has noted as followed."""
    return set((read_text(folder / "projection" / _ERASED) or "").splitlines())


def note_erased(folder: Path, erased: set[str]) -> None:
    try:
        write_atomically(folder / "projection" / _ERASED, "\n".join(sorted(erased)))
    except OSError as error:
        raise explained(error, folder) from None
