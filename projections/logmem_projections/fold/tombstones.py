"""Folding the events that end memories.

Purge leans on one rule here: a tombstone or a clear has the same effect whether or not the
memory it ends was ever seen.
"""

from collections.abc import Iterator

from logmem_projections.fold import feedback, memories, sources
from logmem_projections.fold.outcomes import Verdict
from logmem_projections.format.events import WITHDRAWING, Cleared, Forgotten, Scope, Source
from logmem_projections.rows import keys
from logmem_projections.rows.keys import OFFSET, PARTITION, POSITION, token, tokens
from logmem_projections.rows.types import Item, scope_of, unpack_item
from logmem_projections.storage.scans import Transaction, drop_under, rows_under, streams


def forget(txn: Transaction, event: Forgotten, partition: int, changed: list[bytes]) -> Verdict:
    key, item = memories.by_exact_id(txn, event.scope, event.id)
    if event.target is not None:
        if event.cause in WITHDRAWING:
            source = Source(event.scope, event.id, partition, event.target, event.kind)
            sources.forget(txn, source, changed)
        if (item is None or item.offset != event.target) and memories.cleared_since(
            txn, event.scope, event.kind, partition, event.target
        ):
            return Verdict.NO_EFFECT
    if item is not None:
        _drop(txn, key, changed)
    names = tokens(event.scope)
    id_key = names.id_key(event.id)
    txn.put(id_key, memories.BARRED)
    tail = PARTITION.pack(partition) + token(event.id)
    txn.put(keys.TOMBSTONES + names.namespace + names.owner + tail, id_key)
    if item is None:
        return Verdict.NO_EFFECT
    return Verdict.APPLIED if memories.is_alive(item, event.time) else Verdict.EXPIRED


def clear(
    txn: Transaction, event: Cleared, partition: int, offset: int, changed: list[bytes]
) -> None:
    names = tokens(event.scope)
    for key in _owned_keys(txn, event.scope, event.kind, partition):
        item = _drop(txn, key, changed)
        txn.delete(tokens(scope_of(item)).id_key(item.id))
    here = PARTITION.pack(partition)
    if event.kind is None:
        for stream in streams(txn.cursor(), keys.TOMBSTONES + names.namespace, names.wanted()):
            for _, id_key in rows_under(txn, stream + here):
                txn.delete(id_key)
            drop_under(txn, stream + here)
    mark = names.namespace + names.owner + token(event.kind) + here
    txn.put(keys.CLEARS + mark, OFFSET.pack(offset))
    if event.cause in WITHDRAWING:
        txn.put(keys.FORGET_ALLS + mark, OFFSET.pack(offset))
        sources.forget_all(txn, event, partition, offset, changed)


def _drop(txn: Transaction, key: bytes, changed: list[bytes]) -> Item:
    item = memories.item_at(txn, key)
    memories.drop(txn, key, item)
    feedback.drop(txn, key)
    changed.append(key)
    return item


def _owned_keys(
    txn: Transaction, scope: Scope, kind: str | None, partition: int
) -> Iterator[bytes]:
    """Seeks afresh for each row, because the caller deletes as it goes."""
    place = b""
    while found := next(memories.assertions_in(txn, scope, place), None):
        place, key = found
        item = memories.item_at(txn, key)
        if item.partition == partition and kind in (None, item.kind):
            yield key
    cursor = txn.cursor()
    for stream in streams(txn.cursor(), *memories.index_for(scope, kind)):
        seek = stream
        while cursor.set_range(seek) and (key := cursor.key()).startswith(stream):
            seek = key + b"\x00"
            if scope.conversation is None:
                if POSITION.unpack(key[-POSITION.size :])[0] == partition:
                    yield cursor.value()
            elif unpack_item(cursor.value()).partition == partition:
                yield key
            else:
                return  # A conversation lies in one partition, and it is not this one.
