"""Folds batches of the log into one projection's rows, and keeps its cursors.

Cursors and rows commit together, in one transaction that first re-reads the cursors. So any
process may fold, and a crash neither skips nor repeats an event. A record that is no valid event
is set aside, alike on every host. One of a newer format stops the fold, since passing over it
would lose a write.
"""

from collections.abc import Iterator, Sequence
from typing import Protocol

from msgspec import Struct

from logmem_projections.errors import LogMismatch
from logmem_projections.fold import horizon, marks
from logmem_projections.format import codec
from logmem_projections.format.events import Batch, Created, Event, Position, Record
from logmem_projections.format.routing import may_stand_in, owner
from logmem_projections.rows import keys
from logmem_projections.rows.types import pack, unpack_any, unpacker
from logmem_projections.storage.generation import Transactional
from logmem_projections.storage.scans import Transaction, rows_under

Cursors = tuple[int, ...]

_SOURCE = keys.OWN + b"l"
_CURSORS = keys.OWN + b"c"
_SET_ASIDE_COUNT = keys.OWN + b"n"


class Fold(Protocol):
    @property
    def version(self) -> int: ...

    def begin(self, txn: Transaction) -> None:
        """Start a transaction, and forget any that failed."""

    def apply(self, txn: Transaction, event: Event, partition: int, offset: int) -> None:
        """Fold one event."""

    def finish(self, txn: Transaction, partition: int, cursor: int) -> None:
        """Tidy up after a batch."""


class Source(Struct):
    """The log that a projection follows, and the version of the fold that made its rows."""

    header: Created
    location: str
    version: int


class StuckAt(LogMismatch):
    """The fold met a record of a newer format."""

    position: Position


_unpack_source = unpacker(Source)
_unpack_cursors = unpacker(tuple[int, ...])


def source_of(txn: Transaction) -> Source | None:
    row = txn.get(_SOURCE)
    return None if row is None else _unpack_source(row)


def stored_cursors(txn: Transaction) -> Cursors | None:
    row = txn.get(_CURSORS)
    return None if row is None else _unpack_cursors(row)


def set_aside_count(txn: Transaction) -> int:
    row = txn.get(_SET_ASIDE_COUNT)
    return 0 if row is None else int(unpack_any(row))


def set_aside_records(txn: Transaction) -> Iterator[tuple[Position, str]]:
    for key, reason in rows_under(txn, keys.SET_ASIDE):
        yield Position(*keys.POSITION.unpack(key[len(keys.SET_ASIDE) :])), reason.decode()


def reached(cursors: Cursors, target: Cursors) -> bool:
    return cursors == target or all(map(int.__ge__, cursors, target))


def event_in(raw: bytes, partition: int, partitions: int) -> Event:
    """Decode a record as every fold does. Raises `Undecodable` for one to be set aside."""
    event = codec.decode(raw)
    if (home := owner(event, partitions)) != partition and home is not None:
        raise codec.Undecodable(f"written to the wrong partition; it belongs in {home}")
    return event


def events_in(batch: Batch, partitions: int) -> Iterator[tuple[Record, Event]]:
    """A batch's events, without the records that a fold sets aside or stops at."""
    for record in batch.records:
        try:
            event = event_in(record.value, batch.partition, partitions)
        except (codec.Undecodable, codec.NewerFormat):
            continue
        yield record, event


def mentioning(batch: Batch, *names: str) -> Batch:
    """Without the records that surely hold none of `names`, which is far quicker than decoding."""
    # Another program may have spelt any character as an escape.
    kept: set[int] = set()
    for needle in (b"\\u", b"\\/", *map(codec.encode_json, names)):
        kept.update([record.offset for record in batch.records if needle in record.value])
    return batch._replace(records=[record for record in batch.records if record.offset in kept])


class Projector:
    def __init__(self, rows: Transactional, fold: Fold, header: Created, location: str) -> None:
        self.rows = rows
        self.fold = fold
        self.source = Source(header, location, fold.version)
        self.skipped: set[Position] = set()
        self._start = (0,) * header.partitions

    def beside(self, rows: Transactional) -> "Projector":
        """The same fold of the same log, in other rows."""
        return type(self)(rows, self.fold, self.source.header, self.source.location)

    def cursors(self, txn: Transaction) -> Cursors:
        return stored_cursors(txn) or self._start

    def read_cursors(self) -> Cursors:
        with self.rows.read() as txn:
            return self.cursors(txn)

    def note_beginning(self, ends: Cursors, timeout: float) -> None:
        """Call before the log is read for an empty projection, with its present `ends`."""

        def note(txn: Transaction) -> None:
            if not any(self.cursors(txn)):
                horizon.note_beginning(txn, ends)

        self.rows.write(note, timeout)

    def source_row(self) -> tuple[bytes, bytes]:
        return _SOURCE, pack(self.source)

    def check_source(self, stored: Source | None) -> bool:
        """Whether this fold made the rows. Raises `LogMismatch` if they are of another log."""
        if stored is not None and stored.header.id != self.source.header.id:
            raise LogMismatch(
                f"this folder follows log {stored.header.id} ({stored.location}), but was opened "
                f"on log {self.source.header.id} ({self.source.location}), which is another log "
                "or a re-created one; use a new folder, or delete its projection/ to start over"
            )
        return stored is None or stored.version == self.source.version

    def apply(self, batches: Sequence[Batch], timeout: float) -> Cursors:
        """Fold what is new in `batches`, and return the cursors."""
        return self.rows.write(lambda txn: self._apply(txn, batches), timeout)

    def _apply(self, txn: Transaction, batches: Sequence[Batch]) -> Cursors:
        before = self.cursors(txn)
        if before is self._start:
            txn.put(*self.source_row())
        self.fold.begin(txn)
        cursors = list(before)
        for batch in batches:
            partition = batch.partition
            if batch.start <= cursors[partition] < batch.end:
                self._fold_batch(txn, batch, cursors[partition])
                cursors[partition] = batch.end
                marks.note(txn, batch)
                self.fold.finish(txn, partition, batch.end)
        after = tuple(cursors)
        if after != before or before is self._start:
            txn.put(_CURSORS, pack(after))
        return after

    def _fold_batch(self, txn: Transaction, batch: Batch, cursor: int) -> None:
        partition, partitions, apply = batch.partition, len(self._start), self.fold.apply
        if self.source.header.shard is not None:
            apply = self._apply_in_shard
        for record in batch.records:
            if record.offset >= cursor:
                try:
                    apply(
                        txn, event_in(record.value, partition, partitions), partition, record.offset
                    )
                except (codec.Undecodable, codec.NewerFormat) as error:
                    self._set_aside(txn, Position(partition, record.offset), error)

    def _apply_in_shard(self, txn: Transaction, event: Event, partition: int, offset: int) -> None:
        """In another shard, its user could neither read it nor forget it."""
        header = self.source.header
        if not may_stand_in(event, header.shard or 0, header.shards or 1):
            raise codec.Undecodable("written to the wrong shard")
        self.fold.apply(txn, event, partition, offset)

    def _set_aside(self, txn: Transaction, position: Position, error: Exception) -> None:
        reason = str(error)
        if isinstance(error, codec.NewerFormat):
            if position not in self.skipped:
                shard = self.source.header.shard
                stuck = StuckAt(
                    f"{error}. If no logmem wrote that record, run: logmem set-aside "
                    f"{position.partition} {position.offset}"
                    + ("" if shard is None else f" --shard {shard}")
                )
                stuck.position = position
                raise stuck from None
            reason = "an operator set it aside"
        txn.put(keys.SET_ASIDE + keys.POSITION.pack(*position), reason.encode())
        txn.put(_SET_ASIDE_COUNT, pack(set_aside_count(txn) + 1))
