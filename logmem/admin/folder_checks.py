"""What `doctor` asks of the file system. Everything here blocks."""

import re
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path

from logmem.admin.findings import Finding
from logmem.engine.folder import NETWORKED
from logmem.shards.auto_purge import ROOM_TO_PURGE
from logmem_projections.storage import system
from logmem_projections.storage.files import size_of

# Some of these are a local disk seen from a virtual machine, so opening does not refuse them.
_PASSED_THROUGH = re.compile(r"9p|virtiofs|fuse\..*|macfuse")
_IN_MEMORY = ("tmpfs", "ramfs")
_LEAST_FREE_BYTES = 64 * 2**20


def findings_in(folder: Path, holds_log: bool) -> Iterator[Finding]:
    kind, quoted = system.file_system_of(folder), shlex.quote(str(folder))
    move = f"logmem snapshot COPY --path {quoted} && logmem restore COPY --path ON_A_LOCAL_DISK"
    if kind in NETWORKED or _PASSED_THROUGH.fullmatch(kind or ""):
        message = f"the folder is on {kind}, where LMDB's locks and memory maps are not safe"
        yield Finding("file system", "risk", message, move)
    elif holds_log and kind in _IN_MEMORY:
        yield Finding("file system", "risk", f"the log is on {kind}, which a reboot empties", move)
    elif holds_log and kind == "overlay":
        message = "the log is in a container's own layer, and goes when that is removed"
        yield Finding("file system", "warning", message, move)
    else:
        yield Finding("file system", "ok", f"the folder is on {kind or 'an unknown file system'}")

    size, free = size_of(folder), shutil.disk_usage(folder).free
    room = f"the folder takes {size / 2**20:,.1f} MiB, and {free / 2**20:,.0f} MiB are free"
    if free < max(ROOM_TO_PURGE * size, _LEAST_FREE_BYTES):
        message = f"{room}, which may be too little for a purge or a replay"
        yield Finding("disk", "warning", message, f"free some space, as shown by: df -h {quoted}")
    else:
        yield Finding("disk", "ok", room)
