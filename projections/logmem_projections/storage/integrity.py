"""Whether a data file can be trusted, judged before it is mapped: a bad one kills the process.

A store's `state` file says one of two things:

    closed SIZE MTIME   the last user synced the data file and left it like this
    open BOOT           it is in use, or its last user was killed, during that boot

Projections commit without syncing. That is safe against any process's death, since the kernel
holds the pages, but not against the machine's. So `open` from another boot means rebuild.

A bit that flips on the disk changes neither the size nor the time. So a store that cannot be
rebuilt has its pages walked even if it was closed, unless it is so large that this would be slow.
"""

import struct
from pathlib import Path
from typing import NamedTuple

from logmem_projections.storage import system

_MAGIC = 0xBEEFC0DE
# From the start of an LMDB meta page: its magic, page size, flags, number of rows and last page.
_META = struct.Struct("=16xI20xIH46xH26xQ8xQ")
# Of the free list, which has integer keys, and of the rows. Other flags make LMDB abort.
_FLAGS = [0x08, 0]
# The cost of a walk is counted in pages, and a row costs as much as four. This many take under a
# tenth of a second, and cover a log of about 350 MB.
QUICK_WALK_PAGES = 100_000
_PAGES_PER_ROW = 4


class _Header(NamedTuple):
    page_size: int
    rows: int
    pages: int


def open_state() -> str:
    return f"open {system.boot_id()}"


def closed_state(data_file: Path) -> str:
    stat = data_file.stat()
    return f"closed {stat.st_size} {stat.st_mtime_ns}"


def fault(data_file: Path, state: str | None, *, durable: bool) -> str | None:
    """Why the file cannot be trusted, or None. Nobody else may have it open."""
    if not data_file.is_file():
        return "its data file is missing"
    if (header := _header_of(data_file)) is None:
        return "its data file has no valid header"
    is_closed, was_killed = state == closed_state(data_file), state == open_state()
    if not durable and not was_killed:
        stopped = "it was changed from outside, or in use when the machine stopped"
        return None if is_closed else stopped
    pages = data_file.stat().st_size // header.page_size
    is_quick = pages + _PAGES_PER_ROW * header.rows <= QUICK_WALK_PAGES
    # LMDB may leave free pages at the end unwritten, so a short file is only a suspicion.
    is_suspect = not (is_closed or was_killed) or pages < header.pages
    return walk(data_file) if is_quick or is_suspect else None


def walk(data_file: Path) -> str | None:
    """The first fault in the file's pages, which are read without being mapped."""
    from lmdb import verify

    try:
        problems = verify.verify(str(data_file.parent))  # type: ignore[no-untyped-call]
    except verify.VerifyError as error:
        return str(error)
    return str(problems[0]) if problems else None


def _header_of(data_file: Path) -> _Header | None:
    """From both meta pages, so that damage to one of them never spares the file a walk."""
    with data_file.open("rb") as file:
        try:
            magic, page_size, *flags, rows, last = _META.unpack(file.read(_META.size))
            file.seek(page_size)
            other_magic, _, *other_flags, other_rows, other_last = _META.unpack(
                file.read(_META.size)
            )
        except struct.error:
            return None
    is_ours = magic == other_magic == _MAGIC and flags == other_flags == _FLAGS
    if not is_ours or not 512 <= page_size <= 65536:
        return None
    return _Header(page_size, min(rows, other_rows), max(last, other_last) + 1)
