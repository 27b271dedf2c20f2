"""The core fold: every event type, and what it does.

It is pure (no clock, randomness or network), and an event changes only rows that its partition
owns. So any batch size and any interleaving of partitions give the same projection. An intent is
decided here, once, in log order, and its outcome is recorded for its writer to read.
"""

import threading
from typing import Any, assert_never

from logmem_projections.fold import (
    assertions,
    feedback,
    index_feed,
    memories,
    named,
    outcomes,
    sources,
    tombstones,
)
from logmem_projections.fold.outcomes import Outcome, Verdict
from logmem_projections.format.edits import MISSING
from logmem_projections.format.events import (
    Cited,
    Cleared,
    Created,
    Edited,
    Event,
    Forgotten,
    Improved,
    NamedEvent,
    Patched,
    Purging,
    Remembered,
    Restated,
    Retired,
    Retracted,
    Revised,
    Set,
    Skipped,
    Source,
    Unset,
    Upgraded,
)
from logmem_projections.rows import keys
from logmem_projections.storage.scans import Transaction


class CoreFold(threading.local):
    """Local to each thread, because a replay may be in the middle of another batch."""

    # Of the rows. Each version has folders of its own: see migration.py.
    version = 2

    def __init__(self) -> None:
        self._changed: list[bytes] = []

    def apply(self, txn: Transaction, event: Event, partition: int, offset: int) -> None:
        match event:
            case Remembered() if event.v == 1:
                memories.add(txn, event, partition, offset, self._changed)
            case Remembered() | Retired():
                assertions.add(txn, event, partition, offset, self._changed)
            case Revised():
                assertions.revise(txn, event, partition, offset, self._changed)
            case Improved() | Retracted():
                feedback.give(txn, event, partition, offset, self._changed)
            case Cited():
                ended = Source(event.scope, event.id, partition, event.target, event.kind)
                sources.cite(txn, ended, event.sources, self._changed)
            case Upgraded():
                txn.put(keys.UPGRADES + keys.PARTITION.pack(partition), b"")
            case Purging():
                outcomes.note_purge(txn, partition, offset)
            case Created() | Skipped():
                pass
            case _ if not outcomes.is_repeat(txn, event, partition, offset):
                outcome, answer = _decide(txn, event, partition, offset, self._changed)
                outcomes.record(txn, event, partition, offset, outcome, answer)

    def finish(self, txn: Transaction, partition: int, cursor: int) -> None:
        outcomes.trim(txn, partition, cursor)
        if self._changed:
            index_feed.record(txn, partition, cursor, self._changed)
            self._changed.clear()


def _decide(
    txn: Transaction,
    event: Forgotten | Cleared | NamedEvent,
    partition: int,
    offset: int,
    changed: list[bytes],
) -> tuple[Outcome, Any]:
    if outcomes.is_too_late(txn, event, partition, offset):
        return Outcome(Verdict.TOO_LATE), MISSING
    match event:
        case Set() | Patched() | Edited():
            return named.change(txn, event, partition, offset, changed)
        case Unset():
            return named.unset(txn, event, changed), MISSING
        case Restated():
            return named.restate(txn, event, partition, offset, changed), MISSING
        case Forgotten():
            return Outcome(tombstones.forget(txn, event, partition, changed)), MISSING
        case Cleared():
            tombstones.clear(txn, event, partition, offset, changed)
            if event.kind is None:
                named.clear(txn, event, partition, changed)
            return Outcome(Verdict.APPLIED), MISSING
        case _:
            assert_never(event)
