"""Folding a clear in slices, so that forgetting a million memories holds up nobody.

    PENDING  partition offset   -> Pending
    NEWER    IDS key            -> offset of a tombstone that was folded while a clear was pending

A clear that does not fit in one slice stays pending. The rows that it covers are then *stale*:
reads see the projection through `Unswept`, which hides them, and the fold drops those that an event
is about before it applies that event. Any process drops the rest, a slice at a time. So the rows
end as they would have after one long transaction.
"""

from collections.abc import Iterator
from itertools import islice
from typing import cast

from msgspec import Struct

from logmem_projections.fold import (
    gaps,
    horizon,
    index_feed,
    memories,
    named,
    sources,
    tombstones,
    versions,
)
from logmem_projections.format.events import (
    WITHDRAWING,
    Cleared,
    Event,
    Forgotten,
    Gap,
    Remembered,
    Retired,
    Revised,
    Scope,
)
from logmem_projections.format.subjects import subject_of
from logmem_projections.rows import keys
from logmem_projections.rows.keys import OFFSET, PARTITION, POSITION, token, tokens
from logmem_projections.rows.types import pack, scope_of, unpack_item, unpack_named, unpacker
from logmem_projections.storage.scans import (
    Masked,
    Transaction,
    drop_under,
    rows_matching,
    rows_under,
)

SLICE_ROWS = 100
_TABLES = (keys.VERSIONS, keys.MEMORIES, keys.NAMED, keys.TOMBSTONES)


class Pending(Struct, array_like=True):
    """`table` and `after` say how far the dropping has got."""

    scope: Scope
    kind: str | None
    partition: int
    offset: int
    table: int = 0
    after: bytes = b""


_unpack = unpacker(Pending)


def pending_in(txn: Transaction) -> list[Pending]:
    return [_unpack(row) for _, row in rows_under(txn, keys.PENDING)]


def clear(
    txn: Transaction, event: Cleared, partition: int, offset: int, most: int, changed: list[bytes]
) -> None:
    """Drop at once what `most` rows of scanning find, and leave the rest pending."""
    names = tokens(event.scope)
    mark = names.namespace + names.owner + token(event.kind) + PARTITION.pack(partition)
    txn.put(keys.CLEARS + mark, OFFSET.pack(offset))
    pending = Pending(event.scope, event.kind, partition, offset)
    if event.gap and event.kind:
        _leave_gaps(txn, pending)
    if not _sweep(txn, pending, Stale(txn, [pending]), most, changed):
        changed.append(index_feed.whole_scope(event.scope))
    if event.cause in WITHDRAWING:
        txn.put(keys.FORGET_ALLS + mark, OFFSET.pack(offset))
        if event.gap:
            txn.put(keys.GAP_CLEARS + mark, OFFSET.pack(offset))
        sources.forget_all(txn, event, partition, offset, changed)


def sweep(txn: Transaction, most: int) -> bool:
    """Drop one slice of stale rows, and return whether any clear is still pending."""
    if pending := pending_in(txn):
        finished = _sweep(txn, pending[0], Stale(txn, pending), most, [])
        if not finished or len(pending) > 1:
            return True
        drop_under(txn, keys.NEWER)
    return False


def make_way(txn: Transaction, stale: "Stale", event: Event, partition: int, offset: int) -> None:
    """Drop the stale rows that `event` would otherwise meet."""
    if isinstance(event, Remembered | Retired | Revised | Gap) and event.key:
        for place, row in list(rows_under(txn, versions.prefix_for(event.scope, event.key))):
            _drop_if_stale(txn, stale, place, row, [])
    if (subject := subject_of(event)) is None:
        return
    names = tokens(subject.scope)
    if subject.type == "key":
        key = keys.named_key(names.named, subject.name)
        _drop_if_stale(txn, stale, key, txn.get(key), [])
        return
    id_key = names.id_key(subject.name)
    if (memory := memories.key_by_id(txn, id_key)) and stale.memory(memory):
        tombstones.drop_cleared(txn, memory, [])
    elif stale.tombstone(id_key):
        horizon.unbar(txn, id_key, partition)
    if isinstance(event, Forgotten):
        txn.put(keys.NEWER + id_key, OFFSET.pack(offset))


class Stale:
    """Tells the rows that pending clears cover."""

    def __init__(self, txn: Transaction, pending: list[Pending]) -> None:
        self._txn = txn
        self._pending = pending
        # For each exact scope and kind, the offset below which its memories are stale.
        self._cutoffs: dict[bytes, int] = {}

    def row(self, key: bytes, row: bytes) -> bool:
        table = key[:1]
        if table in (keys.BY_USER, keys.BY_AGENT, keys.BY_AGE, keys.FACTS):
            return self.memory(row)
        if table == keys.MEMORIES:
            return self.memory(key)
        if table == keys.IDS:
            return self.memory(memories.key_from(key, row)) if row else self.tombstone(key)
        if table == keys.NAMED:
            value = unpack_named(row)
            return value.version <= self._cutoff(value.scope, None, value.partition)
        if table == keys.VERSIONS:
            return self.memory(versions.unpack_assertion(row).memory)
        if table == keys.TOMBSTONES:
            return self.tombstone(row)
        if table == keys.EXPIRING:
            key = key[1 + OFFSET.size :]
            return self.row(key, self._txn.get(key, b""))
        return table == keys.REVISIONS and self.memory(memories.unpack_revision(row).memory)

    def memory(self, key: bytes) -> bool:
        stream = key[: -OFFSET.size]
        if (cutoff := self._cutoffs.get(stream)) is None:
            item = memories.item_at(self._txn, key)
            cutoff = self._cutoffs[stream] = self._cutoff(scope_of(item), item.kind, item.partition)
        return int.from_bytes(key[-OFFSET.size :]) < cutoff

    def tombstone(self, id_key: bytes) -> bool:
        newer = self._txn.get(keys.NEWER + id_key)
        folded_at = -1 if newer is None else OFFSET.unpack(newer)[0]
        namespace, _, *owner = keys.split_tokens(id_key)
        return any(
            each.kind is None
            and each.offset > folded_at
            and (names := tokens(each.scope)).namespace == namespace
            and all(map(_allows, names.wanted(), owner))
            and self._txn.get(horizon.tombstone_key(id_key, each.partition)) is not None
            for each in self._pending
        )

    def _cutoff(self, scope: Scope, kind: str | None, partition: int) -> int:
        covering = (
            each.offset
            for each in self._pending
            if each.partition == partition
            and each.kind in (None, kind)
            and each.scope.covers(scope)
        )
        return max(covering, default=0)


def unswept(txn: Transaction) -> Transaction:
    """The projection as reads must see it."""
    if pending := pending_in(txn):
        return cast(Transaction, Masked(txn, Stale(txn, pending).row))
    return txn


def _leave_gaps(txn: Transaction, clear: Pending) -> None:
    """This cannot wait for the slices, since reads stop seeing the versions at once."""
    names, earlier, own = tokens(clear.scope), Stale(txn, pending_in(txn)), Stale(txn, [clear])
    rows = rows_matching(txn, keys.VERSIONS + names.namespace, names.wanted())
    standing = (row for row in rows if not earlier.row(*row))
    for place, _ in list(gaps.covering(standing, lambda each: own.memory(each.memory))):
        gaps.leave(txn, place)


def _allows(wanted: bytes | None, name: bytes) -> bool:
    return wanted in (None, name)


def _sweep(
    txn: Transaction, pending: Pending, stale: Stale, most: int, changed: list[bytes]
) -> bool:
    """Returns whether the clear is finished. Otherwise its row says where to go on."""
    key = keys.PENDING + POSITION.pack(pending.partition, pending.offset)
    while pending.table < len(_TABLES):
        if most <= 0:
            txn.put(key, pack(pending))
            return False
        page = list(islice(_covered(txn, pending), min(most, 1000)))
        for place, _ in page:
            # Read again, since dropping one version lists and unlists others.
            _drop_if_stale(txn, stale, place, txn.get(place), changed)
        most -= len(page)
        pending.table, pending.after = (
            (pending.table, page[-1][0]) if page else (pending.table + 1, b"")
        )
    txn.delete(key)
    return True


def _covered(txn: Transaction, pending: Pending) -> Iterator[tuple[bytes, bytes]]:
    table, scope = _TABLES[pending.table], pending.scope
    if table == keys.MEMORIES:
        rows = memories.entries_in(txn, scope, pending.kind, pending.after)
        if scope.conversation is None:
            yield from rows
        # A conversation lies in one partition, and its first row says whether it is this one.
        elif (first := next(rows, None)) and unpack_item(first[1]).partition == pending.partition:
            yield first
            yield from rows
    elif scope.conversation is None if table == keys.VERSIONS else pending.kind is None:
        names = tokens(scope)
        yield from rows_matching(txn, table + names.namespace, names.wanted(), pending.after)


def _drop_if_stale(
    txn: Transaction, stale: Stale, key: bytes, row: bytes | None, changed: list[bytes]
) -> None:
    if row is None or not stale.row(key, row):
        return
    table = key[:1]
    if table == keys.NAMED:
        named.drop(txn, key, unpack_named(row))
        changed.append(key)
    elif table == keys.TOMBSTONES:
        horizon.unbar(txn, row, PARTITION.unpack_from(key, keys.past_tokens(key, 1, 4))[0])
    elif table == keys.VERSIONS:
        tombstones.drop_cleared(txn, versions.unpack_assertion(row).memory, changed)
    else:
        tombstones.drop_cleared(txn, key if table == keys.MEMORIES else row, changed)
