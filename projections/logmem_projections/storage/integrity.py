"""Whether a data file can be trusted, judged before it is mapped: a bad one kills the process.

A store's `state` file says one of two things:

    closed SIZE MTIME   the last user synced the data file and left it like this
    open BOOT           it is in use, or its last user was killed, during that boot

Projections commit without syncing. That is safe against any process's death, since the kernel
holds the pages, but not against the machine's. So `open` from another boot means rebuild.
"""

import struct
import subprocess
from functools import cache
from pathlib import Path

from logmem_projections.storage.files import read_text

_MAGIC = 0xBEEFC0DE
# From the start of an LMDB meta page: its magic, page size and last page.
_META = struct.Struct("=16xI20xI92xQ")
# Walking a file is slow, so after a mere kill only small ones get it.
_WALK_AFTER_KILL_BYTES = 8 * 2**20


@cache
def boot_id() -> str | None:
    if linux := read_text(Path("/proc/sys/kernel/random/boot_id")):
        return linux.strip()
    try:
        command = ["sysctl", "-n", "kern.bootsessionuuid"]
        return subprocess.check_output(command, text=True, timeout=5).strip() or None
    except (OSError, subprocess.SubprocessError):
        return None


def open_state() -> str:
    return f"open {boot_id()}"


def closed_state(data_file: Path) -> str:
    stat = data_file.stat()
    return f"closed {stat.st_size} {stat.st_mtime_ns}"


def fault(data_file: Path, state: str | None, *, durable: bool) -> str | None:
    """Why the file cannot be trusted, or None. Nobody else may have it open."""
    if not data_file.is_file():
        return "its data file is missing"
    size = data_file.stat().st_size
    expected = _expected_size(data_file)
    if expected is None:
        return "its data file has no valid header"
    if state == closed_state(data_file):
        return None
    killed = state == open_state()
    if not killed and not durable:
        return "it was changed from outside, or in use when the machine stopped"
    # LMDB may leave free pages at the end unwritten, so a short file is only a suspicion.
    if not killed or size < expected or size <= _WALK_AFTER_KILL_BYTES:
        return _walk(data_file)
    return None


def _expected_size(data_file: Path) -> int | None:
    with data_file.open("rb") as file:
        try:
            magic, page_size, last_page = _META.unpack(file.read(_META.size))
            file.seek(page_size)
            second_magic, _, second_last_page = _META.unpack(file.read(_META.size))
        except struct.error:
            return None
    if magic != _MAGIC or second_magic != _MAGIC or not 512 <= page_size <= 65536:
        return None
    return int((max(last_page, second_last_page) + 1) * page_size)


def _walk(data_file: Path) -> str | None:
    from lmdb import verify

    try:
        problems = verify.verify(str(data_file.parent))  # type: ignore[no-untyped-call]
    except verify.VerifyError as error:
        return str(error)
    return str(problems[0]) if problems else None
