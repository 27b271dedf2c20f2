"""Folding what format 2 says of a memory: a key, sources, a retirement or a revision.

    REVISIONS  partition offset   -> Revision, for the memory first written there

A revision has the same effect whether or not the memory's earlier records were seen, and of two
revisions the greater wins in either order. So a purge may remove every record but the winner.
"""

from logmem_projections.fold import feedback, gaps, horizon, memories, sources, versions
from logmem_projections.fold.memories import Revision, unpack_revision
from logmem_projections.fold.outcomes import record_no_effect
from logmem_projections.format.events import Remembered, Retired, Revised, Source
from logmem_projections.rows import keys
from logmem_projections.rows.types import Item, pack
from logmem_projections.storage.scans import Transaction


def add(
    txn: Transaction, event: Remembered | Retired, partition: int, offset: int, changed: list[bytes]
) -> None:
    item, since = memories.item_from(event, partition, offset), event.retry_since
    id_key = keys.tokens(event.scope).id_key(event.id)
    taken = txn.get(id_key) is not None and not horizon.unbar_if_lapsed(txn, id_key, partition)
    if taken or (
        since is not None and memories.cleared_since(txn, event.scope, event.kind, partition, since)
    ):
        record_no_effect(txn, partition, offset)
    else:
        _store(txn, item, event, changed)


def revise(
    txn: Transaction, event: Revised, partition: int, offset: int, changed: list[bytes]
) -> None:
    item = memories.item_from(event, partition, event.target)
    item.revision, key = event.revision, memories.key_of(item)
    horizon.unbar_if_lapsed(txn, keys.tokens(event.scope).id_key(event.id), partition)
    held_key, held = memories.by_exact_id(txn, event.scope, event.id)
    if event.withdraws:
        revised = Source(event.scope, event.id, partition, event.target, event.kind, event.revision)
        sources.outdate(txn, revised, changed)
    if not _applies(txn, event, partition, offset, held if held_key == key else None):
        record_no_effect(txn, partition, offset)
        return
    if held is not None:
        memories.drop(txn, held_key, held)
        if held_key == key:
            item.feedback = held.feedback
        else:
            feedback.orphan(txn, event.scope, held_key, held)
            changed.append(held_key)
    feedback.adopt(txn, event.scope, key, item)
    revision = Revision(key, event.revision_id, offset)
    txn.put(memories.revision_key(partition, event.target), pack(revision))
    _store(txn, item, event, changed)
    if held is not None and item.key:
        gaps.follow_revision(txn, versions.place_of(item), versions.digest_of(held.content))


def revision_of(txn: Transaction, item: Item) -> Revision | None:
    row = txn.get(memories.revision_key(item.partition, item.offset)) if item.revision else None
    return None if row is None else unpack_revision(row)


def written_at(txn: Transaction, item: Item) -> int:
    """The offset of the record that gave this memory its present content."""
    revision = revision_of(txn, item)
    return item.offset if revision is None else revision.offset


def _applies(
    txn: Transaction, event: Revised, partition: int, offset: int, held: Item | None
) -> bool:
    if held is not None:
        last = revision_of(txn, held)
        return last is None or (event.revision, event.revision_id) > (held.revision, last.id)
    return (
        event.target <= offset
        and txn.get(keys.tokens(event.scope).id_key(event.id)) != memories.BARRED
        and not memories.cleared_since(txn, event.scope, event.kind, partition, event.target)
        # Another memory's place, which only a faulty writer would name.
        and txn.get(memories.key_for(event.scope, event.kind, event.target)) is None
        and txn.get(memories.revision_key(partition, event.target)) is None
    )


def _store(
    txn: Transaction, item: Item, event: Remembered | Retired | Revised, changed: list[bytes]
) -> None:
    changed.append(key := memories.put(txn, item, event))
    if event.sources:
        txn.put(keys.SOURCES + key, pack(event.sources))
        sources.cite(txn, sources.reference_to(item), event.sources, changed)
