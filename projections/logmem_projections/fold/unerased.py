"""Since when this projection's file, and perhaps the log, has held data that is dead.

    UNERASED  partition          -> the offset of the last event that made something dead
    UNERASED  partition offset   -> the time of the first such event since a purge's mark

A folder drops these notes once it has erased what they stand for. A fold that never met the dead
records makes none.
"""

from datetime import UTC, datetime, timedelta

from logmem_projections.fold import outcomes
from logmem_projections.rows import keys
from logmem_projections.rows.keys import OFFSET, PARTITION
from logmem_projections.storage.scans import Transaction, rows_under

_YEAR_ONE = datetime.min.replace(tzinfo=UTC)
_LATEST = keys.micros(datetime.max.replace(tzinfo=UTC))


def note(txn: Transaction, partition: int, offset: int, time: datetime) -> None:
    here = keys.UNERASED + PARTITION.pack(partition)
    last = txn.replace(here, OFFSET.pack(offset))
    if last is None or outcomes.purged_since(txn, partition, OFFSET.unpack(last)[0]):
        txn.put(here + OFFSET.pack(offset), OFFSET.pack(min(max(keys.micros(time), 0), _LATEST)))


def notes(txn: Transaction) -> list[tuple[int, int, datetime]]:
    """Each as its partition, offset and time."""
    return [
        (partition, offset, _YEAR_ONE + timedelta(microseconds=int.from_bytes(row)))
        for key, row in rows_under(txn, keys.UNERASED)
        if len(key) > 1 + PARTITION.size
        for partition, offset in keys.POSITION.iter_unpack(key[1:])
    ]


def any_since(txn: Transaction, partition: int, offset: int) -> bool:
    """Whether a record has become dead since `offset`, or a purge may have hidden that."""
    last = txn.get(keys.UNERASED + PARTITION.pack(partition))
    has_died = last is not None and OFFSET.unpack(last)[0] >= offset
    return has_died or outcomes.purged_since(txn, partition, offset)


def drop_before(marks: tuple[int, ...], txn: Transaction) -> None:
    for partition, offset, _ in notes(txn):
        if offset < marks[partition]:
            txn.delete(keys.UNERASED + keys.POSITION.pack(partition, offset))
