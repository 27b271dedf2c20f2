"""Operating a store. Each call takes the handle that `open` returned, and covers all namespaces."""

from logmem.admin.backups import BackedUp, backup
from logmem.admin.checkup import doctor
from logmem.admin.erasure import purge
from logmem.admin.findings import Finding
from logmem.admin.formats import Upgrade, upgrade
from logmem.admin.inspection import ProjectionStatus, Status, refresh_indexes, status
from logmem.admin.rebuild import Replayed, Verified, replay, verify
from logmem.admin.records import set_aside
from logmem.admin.resharding import Resharded, reshard
from logmem.admin.restoring import Restored, restore
from logmem.admin.snapshots import VerifiedSnapshot, snapshot, verify_snapshot
from logmem.admin.stores import shard_of
from logmem.admin.time_travel import replay_until
from logmem.engine.erasure import Purged
from logmem_projections.query.progress import SetAside

__all__ = [
    "BackedUp",
    "Finding",
    "ProjectionStatus",
    "Purged",
    "Replayed",
    "Resharded",
    "Restored",
    "SetAside",
    "Status",
    "Upgrade",
    "Verified",
    "VerifiedSnapshot",
    "backup",
    "doctor",
    "purge",
    "refresh_indexes",
    "replay",
    "replay_until",
    "reshard",
    "restore",
    "set_aside",
    "shard_of",
    "snapshot",
    "status",
    "upgrade",
    "verify",
    "verify_snapshot",
]
