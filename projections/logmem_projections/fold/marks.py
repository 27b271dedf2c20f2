"""What a projection last folded from each partition, by which it can tell that the log has changed.

    MARK  partition  -> Mark
    LOST             -> what the log was last found to have lost

A cursor alone cannot tell: a log that lost its end and grew again has every offset once more.
"""

from struct import Struct
from typing import NamedTuple
from zlib import crc32

from logmem_projections.format.events import Batch
from logmem_projections.rows.keys import OWN, PARTITION
from logmem_projections.storage.scans import Transaction

_MARK = OWN + b"m"
_LOST = OWN + b"d"
_PACKED = Struct(">qiqI")


class Mark(NamedTuple):
    """The log reached `end` in leader `epoch`, and had a record with `checksum` at `offset`.

    An epoch or an offset of -1 is unknown.
    """

    end: int
    epoch: int = -1
    offset: int = -1
    checksum: int = 0


def note(txn: Transaction, batch: Batch) -> None:
    if batch.records:
        last = batch.records[-1].offset, crc32(batch.records[-1].value)
    else:
        last = mark_of(txn, batch.partition)[2:]
    txn.put(_MARK + PARTITION.pack(batch.partition), _PACKED.pack(batch.end, batch.epoch, *last))


def mark_of(txn: Transaction, partition: int) -> Mark:
    row = txn.get(_MARK + PARTITION.pack(partition))
    return Mark(*_PACKED.unpack(row)) if row and len(row) == _PACKED.size else Mark(0)


def known_loss(txn: Transaction) -> str | None:
    row = txn.get(_LOST)
    return None if row is None else row.decode(errors="replace")


def note_loss(loss: str | None, txn: Transaction) -> None:
    if loss is None:
        txn.delete(_LOST)
    else:
        txn.put(_LOST, loss.encode())
