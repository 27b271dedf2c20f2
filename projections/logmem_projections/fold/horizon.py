"""Letting go of old tombstones, so that a store with steady data stays steady.

    LAPSES     IDS key             -> position of the tombstone that bars a generated id
    HORIZONS   partition           -> the offset before which tombstones have lapsed
    INTERVALS  partition offset    -> how many that can lapse lie before the purge at that offset

Nobody writes a generated id again, except by a retry. So once a purge has seen that what a
tombstone ended has left the log, it logs a `horizon`, and the tombstone may go too.

A projection that folded a memory, and then slept until its tombstone had gone, would keep it for
good. So a horizon says how many tombstones it covers. A projection that counted fewer is rebuilt,
unless it began after that horizon was logged, when the memories were no longer there to be folded.
"""

import re

from logmem_projections.errors import Damaged
from logmem_projections.format.events import Event, Forgotten, Horizon, Restated, Unset
from logmem_projections.rows import keys
from logmem_projections.rows.keys import OFFSET, PARTITION, POSITION
from logmem_projections.rows.types import CORE, pack, unpacker
from logmem_projections.storage.scans import Transaction, rows_under

_BEGAN = keys.OWN + b"b"
# 28 hexadecimal digits, of which the first 14 are microseconds since 1970: here 2005 to 2112.
_GENERATED = re.compile(r"0[4-9a-f][0-9a-f]{26}")
_unpack_cursors = unpacker(tuple[int, ...])


class Outlived(Damaged):
    """Tombstones left the log before this projection had folded them."""


def is_generated(memory_id: str) -> bool:
    return _GENERATED.fullmatch(memory_id) is not None


def can_lapse(event: Event) -> bool:
    if event.v == 1:
        return False
    if isinstance(event, Forgotten):
        return is_generated(event.id)
    return isinstance(event, Unset) or (isinstance(event, Restated) and not event.version)


def count(txn: Transaction, partition: int) -> None:
    key = _running_count(partition)
    txn.put(key, OFFSET.pack(_number(txn, key) + 1))


def close_interval(txn: Transaction, partition: int, offset: int) -> None:
    if counted := txn.pop(_running_count(partition)):
        txn.put(keys.INTERVALS + POSITION.pack(partition, offset), counted)


def intervals(txn: Transaction, partition: int) -> list[tuple[int, int]]:
    """The purges that no horizon has reached yet, each with the tombstones since the last."""
    prefix = keys.INTERVALS + PARTITION.pack(partition)
    return [
        (OFFSET.unpack_from(key, len(prefix))[0], OFFSET.unpack(row)[0])
        for key, row in rows_under(txn, prefix)
        if key != _running_count(partition)
    ]


def advance(txn: Transaction, event: Horizon, partition: int, offset: int) -> None:
    if not horizon_of(txn, partition) < event.before <= offset:
        return
    interval, began = keys.INTERVALS + POSITION.pack(partition, event.before), txn.get(_BEGAN)
    began_later = began is not None and _unpack_cursors(began)[partition] > offset
    if _number(txn, interval) != event.tombstones and not began_later:
        raise Outlived("it is older than tombstones that have since been purged", CORE)
    for before, _ in intervals(txn, partition):
        if before <= event.before:
            txn.delete(keys.INTERVALS + POSITION.pack(partition, before))
    txn.put(keys.HORIZONS + PARTITION.pack(partition), OFFSET.pack(event.before))


def horizon_of(txn: Transaction, partition: int) -> int:
    return _number(txn, keys.HORIZONS + PARTITION.pack(partition))


def note_beginning(txn: Transaction, ends: tuple[int, ...]) -> None:
    """For an empty projection: where the log ended before anything was read for it."""
    txn.put(_BEGAN, pack(ends), overwrite=False)


def bar(txn: Transaction, event: Forgotten, id_key: bytes, partition: int, offset: int) -> None:
    for_good = txn.get(id_key) == b"" and txn.get(keys.LAPSES + id_key) is None
    txn.put(id_key, b"")
    txn.put(tombstone_key(id_key, partition), id_key)
    if can_lapse(event) and not for_good:
        txn.put(keys.LAPSES + id_key, POSITION.pack(partition, offset))
    else:
        txn.delete(keys.LAPSES + id_key)


def unbar(txn: Transaction, id_key: bytes, partition: int) -> None:
    for key in (id_key, tombstone_key(id_key, partition), keys.LAPSES + id_key):
        txn.delete(key)


def unbar_if_lapsed(txn: Transaction, id_key: bytes, partition: int) -> bool:
    if lapsed := has_lapsed(txn, id_key):
        unbar(txn, id_key, partition)
    return lapsed


def tombstone_at(txn: Transaction, id_key: bytes) -> tuple[int, ...] | None:
    """The position of the tombstone that bars this id, if it is one that can lapse."""
    row = txn.get(keys.LAPSES + id_key)
    return None if row is None else POSITION.unpack(row)


def has_lapsed(txn: Transaction, id_key: bytes) -> bool:
    position = tombstone_at(txn, id_key)
    return position is not None and position[1] < horizon_of(txn, position[0])


def is_lapsed_row(txn: Transaction, key: bytes, row: bytes) -> bool:
    """Such rows mean nothing, and stay only until a purge copies the rest."""
    table = key[:1]
    if table == keys.IDS:
        return not row and has_lapsed(txn, key)
    if table == keys.TOMBSTONES:
        return has_lapsed(txn, row)
    return table == keys.LAPSES and has_lapsed(txn, key[1:])


def tombstone_key(id_key: bytes, partition: int) -> bytes:
    start = keys.past_tokens(id_key, 1, 1)
    end = keys.past_tokens(id_key, start, 1)
    owner = id_key[1:start] + id_key[end:]
    return keys.TOMBSTONES + owner + PARTITION.pack(partition) + id_key[start:end]


def _running_count(partition: int) -> bytes:
    return keys.INTERVALS + PARTITION.pack(partition) + keys.PAST


def _number(txn: Transaction, key: bytes) -> int:
    row = txn.get(key)
    return 0 if row is None else int(OFFSET.unpack(row)[0])
