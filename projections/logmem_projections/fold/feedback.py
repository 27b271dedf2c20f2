"""Folding feedback, and its withdrawal.

    FEEDBACK  MEMORIES key | feedback id   -> Feedback
    ORPHANS   IDS key | offset             -> the event, for a memory that was not there

A purge removes a revised memory's first record, so a later fold meets its feedback before the
revision that brings the memory. Such feedback waits as an orphan, and a purge drops what is left.
"""

from operator import attrgetter

from logmem_projections.fold import memories, usage
from logmem_projections.fold.outcomes import record_no_effect
from logmem_projections.format.codec import in_utc
from logmem_projections.format.events import Improved, Retracted, Scope
from logmem_projections.rows import keys
from logmem_projections.rows.types import (
    Item,
    StoredFeedback,
    pack,
    scope_of,
    unpack_feedback,
    unpacker,
)
from logmem_projections.storage.scans import Transaction, drop_under, rows_under

_unpack_orphan = unpacker(tuple[int | None, StoredFeedback])


def give(
    txn: Transaction, event: Improved | Retracted, partition: int, offset: int, changed: list[bytes]
) -> None:
    if isinstance(event, Improved):
        at = in_utc(event.at or event.time)
        given = StoredFeedback(event.feedback_id, event.weight, event.note, at, offset, event.giver)
    else:
        # It keeps the id's place, so that a retry cannot give the feedback again.
        given = StoredFeedback(event.feedback_id, 0.0, None, in_utc(event.time), offset, None, True)
    key, item = memories.by_exact_id(txn, event.scope, event.id)
    if item is None or event.target not in (None, item.offset):
        _keep_orphan(txn, event.scope, event.id, event.target, given)
        record_no_effect(txn, partition, offset)
    elif _add(txn, key, item, given):
        memories.store_feedback(txn, key, item)
        changed.append(key)
    else:
        record_no_effect(txn, partition, offset)


def on(txn: Transaction, key: bytes) -> list[StoredFeedback]:
    """In their first order, so that the weights add up to the very same float."""
    given = (unpack_feedback(row) for _, row in rows_under(txn, keys.FEEDBACK + key))
    return sorted((each for each in given if not each.retracted), key=attrgetter("offset"))


def find(txn: Transaction, key: bytes, feedback_id: str) -> StoredFeedback | None:
    row = txn.get(_key(key, feedback_id))
    return None if row is None else unpack_feedback(row)


def size_on(txn: Transaction, key: bytes) -> int:
    return sum(_size_of(row) for _, row in rows_under(txn, keys.FEEDBACK + key))


def _size_of(row: bytes | None) -> int:
    return len(row) - usage.width_of(unpack_feedback(row).offset) if row else 0


def drop(txn: Transaction, key: bytes, item: Item) -> None:
    if size := size_on(txn, key):
        usage.add(txn, scope_of(item), 0, -size)
        drop_under(txn, keys.FEEDBACK + key)


def orphan(txn: Transaction, scope: Scope, key: bytes, item: Item) -> None:
    """Free the feedback of a repeat that stood in for the purged original."""
    for _, row in list(rows_under(txn, keys.FEEDBACK + key)):
        _keep_orphan(txn, scope, item.id, None, unpack_feedback(row))
    drop(txn, key, item)


def adopt(txn: Transaction, scope: Scope, key: bytes, item: Item) -> None:
    """Give `item` the feedback that has waited for it. The caller stores the item."""
    prefix = _orphans_of(scope, item.id)
    for _, row in list(rows_under(txn, prefix, prefix + keys.OFFSET.pack(item.offset))):
        target, given = _unpack_orphan(row)
        if target in (None, item.offset):
            _add(txn, key, item, given)
    drop_under(txn, prefix)


def _add(txn: Transaction, key: bytes, item: Item, given: StoredFeedback) -> bool:
    held = find(txn, key, given.id)
    if held is not None and (held.retracted or not given.retracted):
        return False
    old = txn.replace(_key(key, given.id), packed := pack(given))
    usage.add(txn, scope_of(item), 0, _size_of(packed) - _size_of(old))
    if given.retracted:
        item.feedback = 0.0
        for each in on(txn, key):
            item.feedback += each.weight
    else:
        item.feedback += given.weight
    return True


def _keep_orphan(
    txn: Transaction, scope: Scope, memory_id: str, target: int | None, given: StoredFeedback
) -> None:
    txn.put(_orphans_of(scope, memory_id) + keys.OFFSET.pack(given.offset), pack((target, given)))


def _orphans_of(scope: Scope, memory_id: str) -> bytes:
    return keys.ORPHANS + keys.tokens(scope).id_key(memory_id)


def _key(key: bytes, feedback_id: str) -> bytes:
    return keys.FEEDBACK + key + keys.token(feedback_id)
