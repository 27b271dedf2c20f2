"""What is dead and still stored here, and what the log says of its last purge."""

from datetime import datetime

import msgspec
from msgspec import Struct

from logmem_projections.fold import named, outcomes, projector, unerased
from logmem_projections.fold.projector import Cursors
from logmem_projections.format.events import RESERVED, Time
from logmem_projections.query.base import Now, Query
from logmem_projections.query.store_wide import OWN
from logmem_projections.storage.generation import Transactional
from logmem_projections.storage.scans import Budget, Transaction

KEY = RESERVED + "last purge"


class LastPurge(Struct):
    """The value of a reserved key. A host sets `claimed` before it starts an automatic purge."""

    claimed: Time | None = None
    finished: Time | None = None
    # Where the purge's mark stands in each partition. It dealt with what was dead before that.
    marks: Cursors = ()
    # When the oldest of those records died, and the last offset that was removed in each partition.
    oldest: Time | None = None
    lasts: list[tuple[int, int]] = []
    deferred: int = 0


class Unerased(Struct):
    """`notes` are as fold/unerased.py gives them, and `version` is that of the key of `last`."""

    notes: list[tuple[int, int, datetime]]
    last: LastPurge
    version: int

    def is_purged(self, partition: int, offset: int) -> bool:
        return partition < len(self.last.marks) and offset < self.last.marks[partition]


def unerased_in(rows: Transactional) -> Unerased:
    """It reads the rows as they stand, so it answers while the log is down too."""
    with rows.read() as txn:
        row = named.row_for(txn, OWN, KEY)[1]
        try:
            last = msgspec.convert(row and row.value, LastPurge)
        except msgspec.ValidationError:
            last = LastPurge()
        return Unerased(unerased.notes(txn), last, row.version if row else 0)


class DiedSince(Query[tuple[bool, Cursors]]):
    """Whether any record may have become dead since `cursors`, and the present cursors."""

    cursors: Cursors

    def run(self, txn: Transaction, now: Now, budget: Budget) -> tuple[bool, Cursors]:
        has_died = any(unerased.any_since(txn, *place) for place in enumerate(self.cursors))
        return has_died, projector.stored_cursors(txn) or self.cursors


class PurgedSince(Query[bool]):
    cursors: Cursors

    def run(self, txn: Transaction, now: Now, budget: Budget) -> bool:
        return any(outcomes.purged_since(txn, *place) for place in enumerate(self.cursors))
