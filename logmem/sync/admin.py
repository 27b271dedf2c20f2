"""`logmem.admin` without `await`. Written by scripts/sync-api."""

from logmem import admin
from logmem.sync.wrappers import function, standalone

BackedUp = admin.BackedUp
Finding = admin.Finding
ProjectionStatus = admin.ProjectionStatus
Purged = admin.Purged
Replayed = admin.Replayed
Resharded = admin.Resharded
Restored = admin.Restored
SetAside = admin.SetAside
Status = admin.Status
Upgrade = admin.Upgrade
Verified = admin.Verified
VerifiedSnapshot = admin.VerifiedSnapshot
backup = function(admin.backup)
doctor = function(admin.doctor)
purge = function(admin.purge)
refresh_indexes = function(admin.refresh_indexes)
replay = function(admin.replay)
replay_until = function(admin.replay_until)
reshard = standalone(admin.reshard)
restore = standalone(admin.restore)
set_aside = function(admin.set_aside)
shard_of = admin.shard_of
snapshot = function(admin.snapshot)
status = function(admin.status)
upgrade = function(admin.upgrade)
verify = function(admin.verify)
verify_snapshot = standalone(admin.verify_snapshot)
__all__ = admin.__all__
