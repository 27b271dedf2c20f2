"""Private, durable files and folders, and the errors that the file system and LMDB give."""

import errno
import os
import shutil
from contextlib import suppress
from pathlib import Path

import lmdb

from logmem_projections.errors import Damaged, LogmemError, Unavailable
from logmem_projections.storage import system

STORAGE_ERRORS = (lmdb.Error, OSError)

_LINE_BYTES = 128
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NEARLY_NO_BYTES = 2**20
_DAMAGE = (
    lmdb.CorruptedError,
    lmdb.InvalidError,
    lmdb.PageNotFoundError,
    lmdb.VersionMismatchError,
    lmdb.IncompatibleError,
    lmdb.CursorFullError,
    lmdb.BadTxnError,
)


class DiskFull(Unavailable):
    """The disk had no room for a write, so none of that write was committed."""


class DiskFault(Unavailable):
    """The disk failed in a way that leaves a commit under way unknown."""


def store_name(folder: Path) -> str:
    """A database's name, without the version of its rows that follows a dot."""
    return folder.name.partition(".")[0]


def explained(error: Exception, path: Path) -> LogmemError:
    if isinstance(error, _DAMAGE):
        return Damaged(f"{path} is damaged ({type(error).__name__})", store_name(path))
    code = getattr(error, "errno", None) or getattr(error, "code", None)
    cause = f"cannot use {path} ({error})"
    if isinstance(error, lmdb.DiskError) or code in _NO_ROOM or _is_short_write(error, path):
        return DiskFull(f"{cause}: the disk is full; free some space and try again")
    if isinstance(error, lmdb.ReadonlyError) or code in (errno.EACCES, errno.EPERM, errno.EROFS):
        return Unavailable(
            f"{cause}: logmem must be able to write there, even to read; fix its owner or "
            "permissions"
        )
    if code in (errno.EMFILE, errno.ENFILE):
        return DiskFault(f"{cause}: allow more open files, with `ulimit -n`")
    return DiskFault(f"{cause}: check that the disk is healthy and not full")


def _is_short_write(error: Exception, path: Path) -> bool:
    """LMDB reports a write that only partly fitted as an I/O error, so the disk is asked."""
    if isinstance(error, lmdb.Error) and os.strerror(errno.EIO) in str(error):
        with suppress(OSError):
            return shutil.disk_usage(path).free < _NEARLY_NO_BYTES
    return False


def make_folder(path: Path) -> None:
    """Create `path` for its owner alone, in a way that survives power loss."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
        sync(path.parent)


def write_atomically(path: Path, text: str) -> None:
    """The caller holds a lock that covers `path`."""
    draft = path.with_suffix(".draft")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(text)
        file.flush()
        system.flush(file.fileno())
    os.replace(draft, path)
    sync(path.parent)


def overwrite(path: Path, text: str) -> None:
    """Durably replace one short line in place, which needs no free space.

    The line is padded, so that one write replaces all of it. A power cut may still tear it, so its
    reader must be safe with any text.
    """
    is_new = not path.exists()
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        os.pwrite(descriptor, text.ljust(_LINE_BYTES).encode(), 0)
        system.flush(descriptor)
    finally:
        os.close(descriptor)
    if is_new:
        sync(path.parent)


def read_text(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace").rstrip(" ")
    except FileNotFoundError:
        return None


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        system.flush(descriptor)
    finally:
        os.close(descriptor)


def size_of(folder: Path, *, but: Path | None = None) -> int:
    total = 0
    for parent, below, names in os.walk(folder):
        if but is not None and parent == str(but.parent) and but.name in below:
            below.remove(but.name)
        for name in names:
            try:
                total += os.stat(os.path.join(parent, name)).st_size
            except FileNotFoundError:
                continue  # A replay or purge removed it meanwhile.
    return total
