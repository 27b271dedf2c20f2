# Written by scripts/sync-stubs. Do not edit.
import os
from datetime import datetime
from typing import Unpack

from logmem.admin.erasure import Purged
from logmem.admin.inspection import ProjectionStatus, SetAside, Status
from logmem.admin.rebuild import Replayed, Verified
from logmem.engine.options import Progress
from logmem.logs.address import KafkaSecurity
from logmem.sync import Memory

__all__ = [
    "ProjectionStatus",
    "Purged",
    "Replayed",
    "SetAside",
    "Status",
    "Verified",
    "purge",
    "refresh_indexes",
    "replay",
    "replay_until",
    "restore",
    "snapshot",
    "status",
    "verify",
]

def purge(mem: Memory, *, progress: Progress | None = None) -> Purged: ...
def refresh_indexes(mem: Memory) -> None: ...
def replay(mem: Memory, *, progress: Progress | None = None) -> Replayed: ...
def replay_until(
    mem: Memory, until: datetime, into: str | os.PathLike[str], *, progress: Progress | None = None
) -> Replayed: ...
def restore(
    snapshot: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    log: str | None = None,
    timeout: float = 10.0,
    **security: Unpack[KafkaSecurity],
) -> None: ...
def snapshot(mem: Memory, into: str | os.PathLike[str]) -> None: ...
def status(mem: Memory) -> Status: ...
def verify(mem: Memory, *, progress: Progress | None = None) -> Verified: ...
