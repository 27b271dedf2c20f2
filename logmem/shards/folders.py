"""The shards' folders, under `projection/shards/`. Everything here blocks.

Processes may share them. Each takes a shard's lock in shared mode while it has that shard open,
so no other deletes it meanwhile.
"""

import os
import shutil
import time
from contextlib import closing
from pathlib import Path

from logmem.engine.folder import names_in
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
        """Close it to let go."""
        lock = self._lock(number)
        for _ in range(_LOCK_ATTEMPTS):
            try:
                lock.share()
                return lock
            except BlockingIOError as error:  # Another process is dropping it, in one rename.
                busy = error
                time.sleep(0.002)
        lock.close()
        raise explained(busy, self._root)

    def drop(self, number: int) -> bool:
        """False if another handle has it open."""
        try:
            with closing(self._lock(number)) as lock:
                if not lock.try_exclusive():
                    return False
                if self.path_of(number).exists():
                    self.path_of(number).rename(self._root / f"{_DROPPED}{os.urandom(6).hex()}")
        except OSError as error:
            raise explained(error, self._root) from None
        self.remove_leftovers()
        return True

    def remove_leftovers(self) -> None:
        for path in self._root.glob(f"{_DROPPED}*"):
            shutil.rmtree(path, ignore_errors=True)

    def _lock(self, number: int) -> FileLock:
        try:
            make_folder(self._root)
            return FileLock(self._root / f"{number}.lock")
        except OSError as error:
            raise explained(error, self._root) from None


def erased_for(folder: Path) -> int:
    """The version of the last purge that a shard's folder, or the control log's, has followed."""
    text = read_text(folder / "projection" / _ERASED) or ""
    return int(text) if text.isdecimal() else 0


def note_erased(folder: Path, version: int) -> None:
    try:
        write_atomically(folder / "projection" / _ERASED, str(version))
    except OSError as error:
        raise explained(error, folder) from None
