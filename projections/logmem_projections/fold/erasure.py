"""Which records a purge may remove, such that what is left folds to the same rows.

A record is dead if it carries content (a memory, feedback, a named value or a change to one) that
belongs to nothing alive. Clears carry none, and stay; so do tombstones, until they lapse.

Kafka removes records some time later, and not all at once, and on either log a projection that
lags has folded some of them. So a replica may meet any subset of the dead ones. Three rules
keep that harmless:

- A key needs an anchor after its last dead record: an event that gives it the same state whatever
  came before. An unconditional `unset` or a `cleared` is one. Failing that, purge logs `restated`.
- A dead memory waits while the log holds a repeat of its id with another kind, or with a key.
  Without the original the repeat would count: a clear of the original's kind would miss it, or it
  would leave a gap of its own. Of a revised memory, the revision that the repeat met waits, since
  an earlier purge may have taken the rest.
- A tombstone that has lapsed waits while the log holds a repeat of it, which would otherwise take
  effect in its place, after later writes.

All this is judged on a fresh fold, so a damaged projection cannot cost a live record. Notes are
kept beside its rows:

    FIRST      position   -> the offset at which a repeated intent was decided
    VOID       position   -> empty: a keyed intent that was too late, or a void `restated`
    SHADOWING  position   -> empty: a memory, revision or tombstone that waits for its repeat
    DEAD       position   -> Dead
    DIRTY      NAMED key  -> empty: the scan has passed a dead record of this key
    AGED       NAMED key  -> the key's first offset, if that life began before history's cut-off
    TO_TRIM    NAMED key  -> Unanchored, for an aged key that has changed since
    UNANCHORED  NAMED key  -> Unanchored
    GAP        VERSIONS key  -> the offset of the gap's last event; for a key, empty once restated
"""

from collections.abc import Callable, Iterator
from datetime import datetime
from itertools import takewhile

from msgspec import Struct

from logmem_projections.fold import (
    assertions,
    effects,
    gaps,
    horizon,
    index_feed,
    memories,
    named,
    outcomes,
    sources,
    unerased,
    versions,
)
from logmem_projections.fold.dispatch import CoreFold
from logmem_projections.fold.outcomes import Verdict
from logmem_projections.fold.projector import Cursors, Projector, events_in
from logmem_projections.format import codec
from logmem_projections.format.events import (
    Batch,
    Cited,
    Created,
    Event,
    Format,
    Gap,
    Horizon,
    Intent,
    Keyed,
    MemoryEvent,
    NamedEvent,
    Record,
    Remembered,
    Restated,
    Retired,
    Revised,
    Scope,
    Source,
    Unset,
)
from logmem_projections.format.subjects import format_needed
from logmem_projections.format.values import json_and_binary
from logmem_projections.rows import keys
from logmem_projections.rows.keys import OFFSET, POSITION
from logmem_projections.rows.types import pack, unpacker
from logmem_projections.storage.generation import Generation
from logmem_projections.storage.scans import Transaction, rows_under

_RESTATED_AT_ONCE = 200
_RESTATED_BYTES = 8 * 1024 * 1024

_FIRST = keys.PURGE_NOTES + b"f"
_VOID = keys.PURGE_NOTES + b"v"
_SHADOWING = keys.PURGE_NOTES + b"s"
_DEAD = keys.PURGE_NOTES + b"d"
_DIRTY = keys.PURGE_NOTES + b"k"
_AGED = keys.PURGE_NOTES + b"t"
_TO_TRIM = keys.PURGE_NOTES + b"r"
_UNANCHORED = keys.PURGE_NOTES + b"a"
_GAP = keys.PURGE_NOTES + b"g"


# The log's format, a time and a new intent.
Stamp = Callable[[], tuple[Format, datetime, str]]


class _Dead(Struct, array_like=True):
    record_key: bytes | None
    named_key: bytes | None
    # A tombstone, which is dead only once a horizon has passed it.
    lapses: bool = False
    # An intent decided after the purge's mark. It stays, or a retry of it would apply in its place.
    after_mark: bool = False


class _Unanchored(Struct, array_like=True):
    """A key with no anchor after its dead record at `offset`."""

    scope: Scope
    key: str
    partition: int
    offset: int


_unpack_dead = unpacker(_Dead)
_unpack_unanchored = unpacker(_Unanchored)


class _NotingFold(CoreFold):
    """Notes what can only be seen at the moment when an event is folded."""

    def __init__(self, trim_before: datetime | None) -> None:
        super().__init__()
        self._trim_before = trim_before

    def apply(self, txn: Transaction, event: Event, partition: int, offset: int) -> None:
        super().apply(txn, event, partition, offset)
        if isinstance(event, Intent) and horizon.can_lapse(event):
            original = outcomes.first_offset(txn, partition, event.intent)
            if original not in (None, offset):
                txn.put(_SHADOWING + POSITION.pack(partition, original), b"")
        if isinstance(event, Remembered | Retired):
            item = memories.by_exact_id(txn, event.scope, event.id)[1]
            if item is not None and (
                item.kind != event.kind or (event.key and item.offset != offset)
            ):
                held_at = assertions.written_at(txn, item)
                txn.put(_SHADOWING + POSITION.pack(partition, held_at), b"")
        elif isinstance(event, Gap) and gaps.stands(txn, event):
            txn.put(_GAP + gaps.place_of(event), OFFSET.pack(offset))
        elif isinstance(event, Keyed):
            if self._trim_before is not None:
                _note_age(txn, event, partition, offset, self._trim_before)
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


class Restatement(Struct):
    partition: int
    event: Restated
    raw: bytes


class Plan:
    """Fold the log with `projector`, then pass it to `mark_dead`, and the plan knows what goes."""

    def __init__(
        self,
        scratch: Generation,
        header: Created,
        location: str,
        trim_before: datetime | None = None,
    ) -> None:
        self.projector = Projector(scratch, _NotingFold(trim_before), header, location)
        self._rows = scratch
        self._partitions = header.partitions
        # No horizon may pass these offsets, since what a tombstone there ended is still in the log.
        self._needed = [2**63] * header.partitions
        self._in_use: dict[Source, bool] = {}

    def mark_dead(self, batch: Batch) -> list[Cited | Gap]:
        """Takes each partition's batches in order. Returns what to log before any is removed."""

        def mark(txn: Transaction) -> list[Cited | Gap]:
            links: list[Cited | Gap] = []
            for record, event in events_in(batch, self._partitions):
                position = POSITION.pack(batch.partition, record.offset)
                if isinstance(event, NamedEvent):
                    _mark_keyed(txn, event, batch.partition, record)
                elif _has_ended(txn, event, batch.partition, record.offset, self._in_use):
                    txn.put(_DEAD + position, pack(_Dead(record.key, None)))
                    links += _links_for(txn, event, batch.partition, record.offset, self._in_use)
                if (needed := _tombstone_needed(txn, event, position, record)) is not None:
                    self._needed[batch.partition] = min(self._needed[batch.partition], needed)
            return links

        return self._rows.write(mark)

    def standing(self) -> tuple[Cursors, datetime | None]:
        """Where each partition's last mark stands, and when the oldest dead record died."""
        with self._rows.read() as txn:
            marks = tuple(outcomes.last_purge(txn, each) for each in range(self._partitions))
            return marks, min((time for *_, time in unerased.notes(txn)), default=None)

    def horizons(self, time: datetime) -> list[tuple[int, Horizon]]:
        """After `mark_dead`: those that can now be logged, each with its partition, in order."""
        with self._rows.read() as txn:
            return [
                (partition, Horizon(2, time, before, tombstones))
                for partition, needed in enumerate(self._needed)
                for before, tombstones in horizon.intervals(txn, partition)
                if before <= needed and outcomes.purged_twice_since(txn, partition, before)
            ]

    def restatements(
        self, after: Restatement | None, stamp: Stamp, trimming: bool
    ) -> list[Restatement]:
        """The next few keys that have no anchor, or too long a history, each with its remedy."""
        table = _TO_TRIM if trimming else _UNANCHORED
        start = table + _named_key(after.event) + b"\x00" if after else None
        chunk, room = [], _RESTATED_BYTES
        with self._rows.read() as txn:
            cursors = self.projector.cursors(txn)
            for _, row in rows_under(txn, table, start):
                if _is_unanchored(txn, key := _unpack_unanchored(row)):
                    event = _restatement(txn, key, cursors[key.partition], *stamp())
                    if trimming:
                        event.born = event.as_of
                    chunk.append(Restatement(key.partition, event, codec.encode_json(event)))
                    room -= len(chunk[-1].raw)
                    if room <= 0 or len(chunk) == _RESTATED_AT_ONCE:
                        break
        return chunk

    def note_anchors(self, chunk: list[Restatement]) -> None:
        def note(txn: Transaction) -> None:
            for each in chunk:
                offset = outcomes.first_offset(txn, each.partition, each.event.intent)
                outcome = (
                    None if offset is None else outcomes.outcome_at(txn, each.partition, offset)
                )
                if outcome is not None and outcome.verdict == Verdict.APPLIED:
                    txn.delete(_UNANCHORED + _named_key(each.event))

        self._rows.write(note)

    def dead_records(self, at_once: bool) -> Iterator[tuple[int, Record, bool, bool]]:
        """Each with whether it is safe to remove, `at_once` or gradually, and is a tombstone."""
        with self._rows.read() as txn:
            for key, row in rows_under(txn, _DEAD):
                position, dead = key[len(_DEAD) :], _unpack_dead(row)
                partition, offset = POSITION.unpack(position)
                if not _is_dead(txn, row, partition, offset):
                    continue
                if dead.named_key is None:
                    safe = at_once or txn.get(_SHADOWING + position) is None
                else:
                    note = txn.get(_UNANCHORED + dead.named_key)
                    safe = note is None or not _is_unanchored(txn, _unpack_unanchored(note))
                yield partition, Record(offset, b"", dead.record_key), safe, dead.lapses

    def without_dead(self, batch: Batch) -> Batch:
        here = _DEAD + keys.PARTITION.pack(batch.partition)
        with self._rows.read() as txn:
            alive = [
                record
                for record in batch.records
                if not _is_dead(
                    txn, txn.get(here + OFFSET.pack(record.offset)), batch.partition, record.offset
                )
            ]
        return batch._replace(records=alive)

    def without_content(self, batch: Batch) -> Batch:
        """For a copy that nobody reads half made, in which no dead record has to wait."""
        here = _DEAD + keys.PARTITION.pack(batch.partition)
        with self._rows.read() as txn:
            notes = ((each, txn.get(here + OFFSET.pack(each.offset))) for each in batch.records)
            kept = [each for each, note in notes if note is None or _unpack_dead(note).lapses]
        return batch._replace(records=kept)

    def live_rows(self, ends: Cursors) -> Iterator[tuple[bytes, bytes]]:
        """The core projection as the fresh fold has it, with nothing of what was forgotten."""
        with self._rows.read() as txn:
            stored = takewhile((keys.PURGE_NOTES,).__gt__, txn.cursor().iternext())
            in_use: dict[Source, bool] = {}
            rows = (row for row in stored if _outlives_a_purge(txn, *row, in_use))
            yield from outcomes.without_old_answers(index_feed.blanked(rows), ends)


def _is_dead(txn: Transaction, note: bytes | None, partition: int, offset: int) -> bool:
    if note is None:
        return False
    dead = _unpack_dead(note)
    return offset < horizon.horizon_of(txn, partition) if dead.lapses else not dead.after_mark


def _tombstone_needed(
    txn: Transaction, event: Event, position: bytes, record: Record
) -> int | None:
    """The offset of a tombstone that must stay because of this record, or for its own sake."""
    is_dead = txn.get(_DEAD + position) is not None
    if not is_dead and horizon.can_lapse(event):
        if txn.get(_SHADOWING + position) is None:
            txn.put(_DEAD + position, pack(_Dead(record.key, None, lapses=True)))
        dirty = isinstance(event, Keyed) and txn.get(_DIRTY + _named_key(event)) is not None
        return record.offset if dirty else None
    if is_dead and isinstance(event, Keyed):
        txn.put(_DIRTY + _named_key(event), b"")
        # Whatever made a restatement void must outlast it.
        return event.as_of if isinstance(event, Restated) else None
    if is_dead and isinstance(event, MemoryEvent):
        barred = horizon.tombstone_at(txn, keys.tokens(event.scope).id_key(event.id))
        return barred[1] if barred else None
    return None


def _note_age(
    txn: Transaction, event: Keyed, partition: int, offset: int, cutoff: datetime
) -> None:
    key, row = named.row_for(txn, event.scope, event.key)
    born = None if row is None else OFFSET.pack(row.born)
    if txn.get(_AGED + key) != born or row is None:
        txn.delete(_TO_TRIM + key)
        if born and event.time < cutoff:
            txn.put(_AGED + key, born)
    elif row.version == offset + 1:
        txn.put(_TO_TRIM + key, pack(_Unanchored(event.scope, event.key, partition, offset)))


def _named_key(event: Keyed) -> bytes:
    return keys.named_key(keys.tokens(event.scope).named, event.key)


def _has_ended(
    txn: Transaction, event: Event, partition: int, offset: int, in_use: dict[Source, bool]
) -> bool:
    if isinstance(event, Gap) and txn.get(_GAP + gaps.place_of(event)) != OFFSET.pack(offset):
        return True
    if isinstance(event, Revised) and event.withdraws:
        # Until the sweeper has logged their tombstones, only this record withdraws them.
        revised = Source(event.scope, event.id, partition, event.target, event.kind)
        derived = (sources.stored(txn, each) for each in sources.descendants_of(txn, revised))
        if any(item and item.expires == versions.GAPPED for item in derived):
            return False
    return effects.is_forgotten(txn, event, partition, offset, None, in_use)


def _links_for(
    txn: Transaction, event: Event, partition: int, offset: int, in_use: dict[Source, bool]
) -> Iterator[Cited | Gap]:
    """A dead memory's record may be all that makes a gap, or that joins a chain of sources."""
    if isinstance(event, Remembered | Retired | Revised) and event.key:
        prefix = versions.prefix_for(event.scope, event.key)
        if txn.put(_GAP + prefix, b"", overwrite=False):
            yield from gaps.events_for(txn, prefix, event.time)
    if isinstance(event, Remembered | Revised) and event.sources:
        target = event.target if isinstance(event, Revised) else offset
        ended = Source(event.scope, event.id, partition, target, event.kind)
        if not sources.stored(txn, ended) and sources.is_in_use(txn, ended, in_use):
            link = Cited(2, event.time, event.scope, event.id, target, event.sources, event.kind)
            link.v = format_needed(link)
            yield link


def _outlives_a_purge(txn: Transaction, key: bytes, row: bytes, in_use: dict[Source, bool]) -> bool:
    table = key[:1]
    if table in (keys.CITATIONS, keys.CITED_IDS, keys.OUTDATED):
        return sources.is_needed(txn, key, row, in_use)
    return table != keys.ORPHANS and not horizon.is_lapsed_row(txn, key, row)


def _restatement(
    txn: Transaction, key: _Unanchored, as_of: int, v: Format, time: datetime, intent: str
) -> Restated:
    event = Restated(v, time, key.scope, key.key, as_of, intent=intent)
    if row := named.row_for(txn, key.scope, key.key)[1]:
        event.v, event.version, event.born = 1, row.version, row.born
        event.at, event.expires = row.at, row.expires
        event.value, event.binary = json_and_binary(row.value)
    return event


def _mark_keyed(txn: Transaction, event: NamedEvent, partition: int, record: Record) -> None:
    position = POSITION.pack(partition, record.offset)
    note = _UNANCHORED + _named_key(event)
    first, void = txn.get(_FIRST + position), txn.get(_VOID + position) is not None
    # A repeat goes with the event that it repeats, or it would take effect in its place.
    decided_at = record.offset if first is None else OFFSET.unpack(first)[0]
    if (void and not isinstance(event, Unset)) or effects.is_forgotten(
        txn, event, partition, decided_at, None
    ):
        after_mark = not outcomes.purged_since(txn, partition, decided_at)
        dead = _Dead(record.key, note[len(_UNANCHORED) :], after_mark=after_mark)
        txn.put(_DEAD + position, pack(dead))
        # A void `restated` may be all that voids another, which would apply without it.
        if not void or isinstance(event, Restated):
            txn.put(note, pack(_Unanchored(event.scope, event.key, partition, record.offset)))
    elif first is None and not void and _is_anchor(event, txn.get(note)):
        txn.delete(note)


def _is_anchor(event: Keyed, note: bytes | None) -> bool:
    """A dead repeat after `as_of` would apply once its original is gone, and void a `restated`."""
    if isinstance(event, Restated):
        return note is None or _unpack_unanchored(note).offset < event.as_of
    return isinstance(event, Unset) and event.if_version is None


def _is_unanchored(txn: Transaction, key: _Unanchored) -> bool:
    return not memories.cleared_since(txn, key.scope, None, key.partition, key.offset)
