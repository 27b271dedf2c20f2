"""Ending one memory.

Purge leans on one rule here: a tombstone or a clear has the same effect whether or not the
memory it ends was ever seen. Gaps are the exception, and gaps.py says how a purge keeps them.
"""

from logmem_projections.fold import feedback, gaps, horizon, memories, sources, versions
from logmem_projections.fold.outcomes import Verdict
from logmem_projections.format.events import WITHDRAWING, Forgotten, Source
from logmem_projections.rows.keys import tokens
from logmem_projections.rows.types import Item, scope_of
from logmem_projections.storage.scans import Transaction


def forget(
    txn: Transaction, event: Forgotten, partition: int, offset: int, changed: list[bytes]
) -> Verdict:
    key, item = memories.by_exact_id(txn, event.scope, event.id)
    if event.target is not None:
        if event.cause in WITHDRAWING:
            source = Source(event.scope, event.id, partition, event.target, event.kind)
            sources.forget(txn, source, event.gap, changed)
        if (item is None or item.offset != event.target) and memories.cleared_since(
            txn, event.scope, event.kind, partition, event.target
        ):
            return Verdict.NO_EFFECT
    if item is not None:
        if event.gap and item.key and event.target in (None, item.offset):
            gaps.leave(txn, versions.place_of(item))
        _drop(txn, key, changed)
    horizon.bar(txn, event, tokens(event.scope).id_key(event.id), partition, offset)
    if item is None:
        return Verdict.NO_EFFECT
    return Verdict.APPLIED if memories.is_alive(item, event.time) else Verdict.EXPIRED


def drop_cleared(txn: Transaction, key: bytes, changed: list[bytes]) -> None:
    """A clear also frees the id."""
    item = _drop(txn, key, changed)
    txn.delete(tokens(scope_of(item)).id_key(item.id))


def _drop(txn: Transaction, key: bytes, changed: list[bytes]) -> Item:
    item = memories.item_at(txn, key)
    memories.drop(txn, key, item)
    feedback.drop(txn, key, item)
    if item.key:
        gaps.drop_leading(txn, versions.prefix_for(scope_of(item), item.key))
    changed.append(key)
    return item
