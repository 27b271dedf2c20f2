"""Operating a store. Each call takes the handle that `open` returned, and covers all namespaces."""

from logmem.admin.erasure import Purged, purge
from logmem.admin.inspection import ProjectionStatus, SetAside, Status, refresh_indexes, status
from logmem.admin.rebuild import Replayed, Verified, replay, verify
from logmem.admin.snapshots import restore, snapshot
from logmem.admin.time_travel import replay_until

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
