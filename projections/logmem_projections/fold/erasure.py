"""Which records a purge may remove, such that what is left folds to the same rows.

A record is dead if it carries content (a memory, feedback, a named value or a change to one) that
belongs to nothing alive. Tombstones and clears carry none, and stay.

Kafka removes records some time later, and not all at once, so a replica may fold any subset of
the dead ones. Two rules keep that harmless:

- A key needs an anchor after its last dead record: an event that gives it the same state whatever
  came before. An unconditional `unset` or a `cleared` is one. Failing that, purge logs `restated`.
- A dead memory waits while the log holds a repeat of its id with another kind. Without the
  original the repeat would count, and a clear of the original's kind would miss it.

All this is judged on a fresh fold, so a damaged projection cannot cost a live record. Notes are
kept beside its rows:

    FIRST      position   -> the offset at which a repeated intent was decided
    VOID       position   -> empty: a keyed intent that was too late, or a void `restated`
    SHADOWING  position   -> empty: a memory whose id was repeated with another kind
    DEAD       position   -> Dead
    ADRIFT     NAMED key  -> Adrift
"""

from collections.abc import Iterator
from datetime import datetime

from msgspec import Struct

from logmem_projections.fold import effects, memories, named, outcomes
from logmem_projections.fold.dispatch import CoreFold
from logmem_projections.fold.outcomes import Verdict
from logmem_projections.fold.projector import events_in
from logmem_projections.format.events import (
    Batch,
    Event,
    Keyed,
    Record,
    Remembered,
    Restated,
    Scope,
    Unset,
)
from logmem_projections.rows import keys
from logmem_projections.rows.keys import OFFSET, POSITION
from logmem_projections.rows.types import pack, unpacker
from logmem_projections.storage.scans import Transaction, rows_under

_FIRST = b"zf"
_VOID = b"zv"
_SHADOWING = b"zs"
_DEAD = b"zd"
_ADRIFT = b"za"


class _Dead(Struct, array_like=True):
    record_key: bytes | None
    named_key: bytes | None


class Adrift(Struct, array_like=True):
    """A key with no anchor after its dead record at `offset`."""

    scope: Scope
    key: str
    partition: int
    offset: int


_unpack_dead = unpacker(_Dead)
_unpack_adrift = unpacker(Adrift)


class NotingFold(CoreFold):
    """Notes what can only be seen at the moment when an event is folded."""

    def apply(self, txn: Transaction, event: Event, partition: int, offset: int) -> None:
        super().apply(txn, event, partition, offset)
        if isinstance(event, Remembered):
            item = memories.by_exact_id(txn, event.scope, event.id)[1]
            if item is not None and item.kind != event.kind:
                txn.put(_SHADOWING + POSITION.pack(partition, item.offset), b"")
        elif isinstance(event, Keyed):
            position = POSITION.pack(partition, offset)
            outcome = outcomes.outcome_at(txn, partition, offset)
            if outcome is None:
                first = outcomes.first_offset(txn, partition, event.intent)
                txn.put(_FIRST + position, OFFSET.pack(first))
                if txn.get(_VOID + POSITION.pack(partition, first)) is not None:
                    txn.put(_VOID + position, b"")
            elif outcome.verdict == Verdict.TOO_LATE or (
                isinstance(event, Restated) and outcome.verdict != Verdict.APPLIED
            ):
                txn.put(_VOID + position, b"")


def mark_dead(txn: Transaction, batch: Batch, partitions: int) -> None:
    """Takes each partition's batches in order, once the fold has passed them all."""
    for record, event in events_in(batch, partitions):
        position = POSITION.pack(batch.partition, record.offset)
        if isinstance(event, Keyed):
            _mark_keyed(txn, event, batch.partition, record)
        elif effects.is_forgotten(txn, event, record.offset, None):
            txn.put(_DEAD + position, pack(_Dead(record.key, None)))


def adrift(txn: Transaction, after: Adrift | None) -> Iterator[Adrift]:
    start = None if after is None else _adrift_key(after.scope, after.key) + b"\x00"
    for _, row in rows_under(txn, _ADRIFT, start):
        if _is_adrift(txn, found := _unpack_adrift(row)):
            yield found


def restatement(txn: Transaction, key: Adrift, as_of: int, time: datetime, intent: str) -> Restated:
    event = Restated(1, time, key.scope, key.key, as_of, intent=intent)
    if row := named.row_for(txn, key.scope, key.key)[1]:
        event.version, event.born, event.at, event.expires = (
            row.version,
            row.born,
            row.at,
            row.expires,
        )
        if isinstance(row.value, bytes):
            event.binary = row.value
        else:
            event.value = row.value
    return event


def note_if_anchored(txn: Transaction, event: Restated, partition: int) -> None:
    offset = outcomes.first_offset(txn, partition, event.intent)
    outcome = None if offset is None else outcomes.outcome_at(txn, partition, offset)
    if outcome is not None and outcome.verdict == Verdict.APPLIED:
        txn.delete(_adrift_key(event.scope, event.key))


def dead_records(txn: Transaction) -> Iterator[tuple[int, Record, bool]]:
    """Each with whether it is safe to remove from a log that removes gradually."""
    for key, row in rows_under(txn, _DEAD):
        position, dead = key[len(_DEAD) :], _unpack_dead(row)
        partition, offset = POSITION.unpack(position)
        if dead.named_key is None:
            safe = txn.get(_SHADOWING + position) is None
        else:
            note = txn.get(_ADRIFT + dead.named_key)
            safe = note is None or not _is_adrift(txn, _unpack_adrift(note))
        yield partition, Record(offset, b"", dead.record_key), safe


def without_dead(txn: Transaction, batch: Batch) -> Batch:
    here = _DEAD + keys.PARTITION.pack(batch.partition)
    alive = [r for r in batch.records if txn.get(here + OFFSET.pack(r.offset)) is None]
    return batch._replace(records=alive)


def _mark_keyed(txn: Transaction, event: Keyed, partition: int, record: Record) -> None:
    position = POSITION.pack(partition, record.offset)
    note = _adrift_key(event.scope, event.key)
    first, void = txn.get(_FIRST + position), txn.get(_VOID + position) is not None
    # A repeat goes with the event that it repeats, or it would take effect in its place.
    decided_at = record.offset if first is None else OFFSET.unpack(first)[0]
    if void and not isinstance(event, Unset):
        txn.put(_DEAD + position, pack(_Dead(record.key, note[len(_ADRIFT) :])))
    elif effects.is_forgotten(txn, event, decided_at, None):
        txn.put(_DEAD + position, pack(_Dead(record.key, note[len(_ADRIFT) :])))
        txn.put(note, pack(Adrift(event.scope, event.key, partition, record.offset)))
    elif first is None and not void and _is_anchor(event):
        txn.delete(note)


def _is_anchor(event: Keyed) -> bool:
    return isinstance(event, Restated) or (isinstance(event, Unset) and event.if_version is None)


def _is_adrift(txn: Transaction, key: Adrift) -> bool:
    return not memories.cleared_since(txn, key.scope, None, key.partition, key.offset)


def _adrift_key(scope: Scope, key: str) -> bytes:
    return _ADRIFT + keys.named_key(keys.tokens(scope).named, key)
