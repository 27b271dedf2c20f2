"""The embedded log's rows. A segment is what one commit added to one partition.

    HEADER                    -> the `created` event
    ENDS                      -> each partition's next offset
    LAP                       -> the journal's present lap, if there is a journal
    SEGMENT partition end     -> start, records

Every value begins with a checksum of its key and the rest of it. Each segment starts where the
one before it ends, so a changed or missing row is noticed, never skipped.
"""

from collections.abc import Iterable, Iterator, Mapping
from struct import Struct
from zlib import crc32

from logmem_projections.errors import Corrupt
from logmem_projections.fold.projector import Cursors
from logmem_projections.format import codec
from logmem_projections.format.events import Batch, Created, Record
from logmem_projections.rows.keys import PARTITION, POSITION
from logmem_projections.rows.types import pack, unpacker
from logmem_projections.storage.scans import Transaction, rows_under

_HEADER = b"h"
_ENDS = b"e"
_LAP = b"j"
_SEGMENT = b"s"
_CHECKSUM = Struct(">I")

REMEDY = (
    "first save what is folded with `logmem export`, and import that into a new folder. Only if "
    "that fails, restore it from a snapshot, which loses what was written since"
)

_unpack_ends = unpacker(tuple[int, ...])
_unpack_segment = unpacker(tuple[int, list[Record]])


def header(txn: Transaction) -> Created | None:
    row = txn.get(_HEADER)
    if row is None:
        if txn.stat()["entries"]:
            raise damaged("its header is missing")
        return None
    try:
        event = codec.decode(_checked(_HEADER, row))
    except codec.Undecodable:
        event = None
    if not isinstance(event, Created):
        raise damaged("its header cannot be read")
    return event


def begin(txn: Transaction, created: Created) -> Created:
    """Start the log, unless someone has. Returns the header that it has either way."""
    if existing := header(txn):
        return existing
    set_header(txn, created)
    _put(txn, _ENDS, pack((0,) * created.partitions))
    return created


def set_header(txn: Transaction, created: Created) -> None:
    _put(txn, _HEADER, codec.encode(created))


def lap(txn: Transaction) -> bytes | None:
    row = txn.get(_LAP)
    return None if row is None else _checked(_LAP, row)


def set_lap(txn: Transaction, packed: bytes | None) -> None:
    if packed is None:
        txn.delete(_LAP)
    else:
        _put(txn, _LAP, packed)


def ends(txn: Transaction) -> Cursors:
    return _unpack_ends(_checked(_ENDS, txn.get(_ENDS) or b""))


def append(txn: Transaction, batches: Mapping[int, list[bytes]]) -> None:
    offsets = list(ends(txn))
    for partition, values in batches.items():
        start = offsets[partition]
        end = offsets[partition] = start + len(values)
        segment = pack((start, list(enumerate(values, start))))
        _put(txn, _SEGMENT + POSITION.pack(partition, end), segment)
    _put(txn, _ENDS, pack(offsets))


def extend(txn: Transaction, batches: Iterable[Batch]) -> None:
    """Add records at the offsets that they had in another log."""
    offsets = list(ends(txn))
    for batch in batches:
        segment = pack((offsets[batch.partition], [(r.offset, r.value) for r in batch.records]))
        _put(txn, _SEGMENT + POSITION.pack(batch.partition, batch.end), segment)
        offsets[batch.partition] = batch.end
    _put(txn, _ENDS, pack(offsets))


def skip(txn: Transaction, offsets: int) -> None:
    """Leave so many offsets of each partition unused."""
    extend(txn, [Batch(p, end, end + offsets, []) for p, end in enumerate(ends(txn))])


def each(txn: Transaction, partition: int, offset: int, end: int) -> Iterator[tuple[Batch, int]]:
    """The segments from `offset` to the partition's `end`, each with its size in bytes."""
    prefix = _SEGMENT + PARTITION.pack(partition)
    for key, row in rows_under(txn, prefix, _SEGMENT + POSITION.pack(partition, offset + 1)):
        start, records = _unpack_segment(_checked(key, row))
        if start > offset:
            break
        if start < offset:
            records = [record for record in records if record.offset >= offset]
        _, after = POSITION.unpack(key[len(_SEGMENT) :])
        yield Batch(partition, offset, after, records), len(row)
        offset = after
    if offset != end:
        raise damaged(f"partition {partition} breaks off at offset {offset}, not {end}")


def read(txn: Transaction, partition: int, offset: int, end: int, max_bytes: int) -> Batch:
    records: list[Record] = []
    reached = offset
    for segment, size in each(txn, partition, offset, end):
        records += segment.records
        reached = segment.end
        max_bytes -= size
        if max_bytes <= 0:
            break
    return Batch(partition, offset, reached, records)


def _put(txn: Transaction, key: bytes, body: bytes) -> None:
    txn.put(key, _CHECKSUM.pack(crc32(body, crc32(key))) + body)


def _checked(key: bytes, row: bytes) -> bytes:
    body = row[_CHECKSUM.size :]
    if _CHECKSUM.pack(crc32(body, crc32(key))) != row[: _CHECKSUM.size]:
        raise damaged(f"row {key.hex()} fails its checksum")
    return body


def damaged(what: str) -> Corrupt:
    return Corrupt(f"the embedded log is damaged: {what}; {REMEDY}")
