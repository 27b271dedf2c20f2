"""The core fold: every event type, and what it does.

It is pure (no clock, randomness or network), and an event is decided only by rows that its
partition owns. So any batch size and any interleaving of partitions give the same projection. An
intent is decided here, once, in log order, and its outcome is recorded for its writer to read.
"""

import threading
from typing import Any, assert_never

from logmem_projections.fold import (
    assertions,
    clears,
    feedback,
    gaps,
    horizon,
    index_feed,
    memories,
    named,
    outcomes,
    sources,
    tombstones,
    unerased,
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
    Gap,
    Horizon,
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

_ENDINGS = (Forgotten, Cleared, Unset, Revised, Retracted)
_ADDITIONS = (Remembered, Retired, Revised, Improved)


class CoreFold(threading.local):
    """Local to each thread, because a replay may be in the middle of another batch.

    With `slices`, a large clear is left pending, for whoever runs `clears.sweep`.
    """

    # Of the rows. Each version has folders of its own: see migration.py.
    version = 4

    def __init__(self, *, slices: bool = False) -> None:
        self._slices = slices
        self._changed: list[bytes] = []
        self._additions = memories.Additions(self._changed)
        self._stale: clears.Stale | None = None

    def begin(self, txn: Transaction) -> None:
        self._changed.clear()
        self._additions = memories.Additions(self._changed)
        self._look_for_pending(txn)

    def apply(self, txn: Transaction, event: Event, partition: int, offset: int) -> None:
        additions = self._additions
        if self._stale is not None:
            clears.make_way(txn, self._stale, event, partition, offset)
            additions.active.clear()
        if type(event) is Remembered and event.v == 1:
            if not additions.add(txn, event, partition, offset):
                unerased.note(txn, partition, offset, event.time)
            return
        additions.active.clear()
        changed = self._changed
        touched = len(changed)
        match event:
            case Remembered() | Retired():
                assertions.add(txn, event, partition, offset, changed)
            case Revised():
                assertions.revise(txn, event, partition, offset, changed)
            case Improved() | Retracted():
                feedback.give(txn, event, partition, offset, changed)
            case Cited():
                ended = Source(event.scope, event.id, partition, event.target, event.kind)
                sources.cite(txn, ended, event.sources, changed)
            case Gap():
                gaps.restate(txn, event, partition)
            case Purging():
                outcomes.note_purge(txn, partition, offset)
                horizon.close_interval(txn, partition, offset)
            case Horizon():
                horizon.advance(txn, event, partition, offset)
            case Upgraded():
                # Format 2's mark is empty, and no mark takes the place of a later format's.
                mark = bytes([event.v]) * (event.v > 2)
                key = keys.UPGRADES + keys.PARTITION.pack(partition)
                txn.put(key, max(mark, txn.get(key, b"")))
            case Created() | Skipped():
                pass
            case _:
                if horizon.can_lapse(event):
                    horizon.count(txn, partition)
                if not outcomes.is_repeat(txn, event, partition, offset):
                    outcome, answer = self._decide(txn, event, partition, offset)
                    outcomes.record(txn, event, partition, offset, outcome, answer)
        # An ending makes records dead if it changed a row, and an addition is dead if it did not.
        if isinstance(event, _ENDINGS if len(changed) > touched else _ADDITIONS):
            unerased.note(txn, partition, offset, event.time)

    def finish(self, txn: Transaction, partition: int, cursor: int) -> None:
        outcomes.trim(txn, partition, cursor)
        self._additions.count(txn)
        if self._changed:
            index_feed.record(txn, partition, cursor, self._changed)
            self._changed.clear()

    def _decide(
        self, txn: Transaction, event: Forgotten | Cleared | NamedEvent, partition: int, offset: int
    ) -> tuple[Outcome, Any]:
        changed = self._changed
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
                return Outcome(tombstones.forget(txn, event, partition, offset, changed)), MISSING
            case Cleared():
                most = clears.SLICE_ROWS if self._slices else 2**62
                clears.clear(txn, event, partition, offset, most, changed)
                self._look_for_pending(txn)
                return Outcome(Verdict.APPLIED), MISSING
            case _:
                assert_never(event)

    def _look_for_pending(self, txn: Transaction) -> None:
        pending = clears.pending_in(txn)
        self._stale = clears.Stale(txn, pending) if pending else None
