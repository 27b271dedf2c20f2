"""Folding memories, their feedback and their tombstones.

Purge leans on one rule here: a tombstone or a clear has the same effect whether or not the
memory it ends was ever seen.

Each fold appends the keys of the memories that it touches to `changed`: see changes.py.
"""

from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from itertools import product

from logmem_projections.fold.outcomes import Verdict, record_no_effect
from logmem_projections.format.codec import in_utc
from logmem_projections.format.events import Cleared, Forgotten, Improved, Remembered, Scope
from logmem_projections.rows import keys
from logmem_projections.rows.keys import OFFSET, PARTITION, POSITION, TIMED_POSITION, token, tokens
from logmem_projections.rows.types import (
    Feedback,
    Item,
    pack,
    pack_item,
    scope_of,
    unpack_any,
    unpack_item,
)
from logmem_projections.storage.scans import Transaction, drop_under, rows_under, settled, streams

# What IDS holds for a forgotten id.
BARRED = b""


def add(
    txn: Transaction, event: Remembered, partition: int, offset: int, changed: list[bytes]
) -> None:
    scope = event.scope
    at = in_utc(event.at or event.time)
    expires = event.expires and in_utc(event.expires)
    stream, by_user, by_agent, id_head, owner = _prefixes(scope, event.kind)
    key = stream + OFFSET.pack(offset)
    if not txn.put(id_head + token(event.id) + owner, key, overwrite=False):
        record_no_effect(txn, partition, offset)
        return
    content = event.content if event.binary is None else event.binary
    # A tuple in the order of Item's fields packs to the same bytes, and faster.
    row = (
        event.id, content, event.kind, event.metadata or {}, at, scope.user, scope.agent,
        scope.conversation, 0.0, expires, scope.namespace, partition, offset, None, None,
    )  # fmt: skip
    txn.put(key, pack(row))
    changed.append(key)
    place = TIMED_POSITION.pack(keys.micros(at), partition, offset)
    txn.put(by_agent + place, key)
    if by_user:
        txn.put(by_user + place, key)
    if expires:
        txn.put(keys.EXPIRING + keys.time_key(expires) + key, b"")
    if event.vector:
        txn.put(keys.VECTORS + key, pack(event.vector))


def improve(
    txn: Transaction, event: Improved, partition: int, offset: int, changed: list[bytes]
) -> None:
    at = in_utc(event.at or event.time)
    key, item = by_exact_id(txn, event.scope, event.id)
    if item is None or event.target not in (None, item.offset):
        record_no_effect(txn, partition, offset)
        return
    feedback = Feedback(event.feedback_id, event.weight, event.note, at, offset)
    if not txn.put(feedback_key(key, event.feedback_id), pack(feedback), overwrite=False):
        record_no_effect(txn, partition, offset)
        return
    item.feedback += event.weight
    txn.put(key, pack_item(item))
    changed.append(key)


def forget(txn: Transaction, event: Forgotten, partition: int, changed: list[bytes]) -> Verdict:
    key, item = by_exact_id(txn, event.scope, event.id)
    if (
        event.target is not None
        and (item is None or item.offset != event.target)
        and cleared_since(txn, event.scope, event.kind, partition, event.target)
    ):
        return Verdict.NO_EFFECT
    if item is not None:
        _drop(txn, key, item)
        changed.append(key)
    names = tokens(event.scope)
    id_key = names.id_key(event.id)
    txn.put(id_key, BARRED)
    tail = PARTITION.pack(partition) + token(event.id)
    txn.put(keys.TOMBSTONES + names.namespace + names.owner + tail, id_key)
    if item is None:
        return Verdict.NO_EFFECT
    return Verdict.EXPIRED if item.expires and item.expires <= event.time else Verdict.APPLIED


def clear(
    txn: Transaction, event: Cleared, partition: int, offset: int, changed: list[bytes]
) -> None:
    names = tokens(event.scope)
    for key in _owned_keys(txn, event.scope, event.kind, partition):
        item = item_at(txn, key)
        _drop(txn, key, item)
        changed.append(key)
        txn.delete(tokens(scope_of(item)).id_key(item.id))
    here = PARTITION.pack(partition)
    if event.kind is None:
        for stream in streams(txn.cursor(), keys.TOMBSTONES + names.namespace, names.wanted()):
            for _, id_key in rows_under(txn, stream + here):
                txn.delete(id_key)
            drop_under(txn, stream + here)
    mark = keys.CLEARS + names.namespace + names.owner + token(event.kind) + here
    txn.put(mark, OFFSET.pack(offset))


def cleared_since(
    txn: Transaction, scope: Scope, kind: str | None, partition: int, offset: int
) -> bool:
    """Whether a clear at or after `offset` covered this exact scope and kind."""
    names = tokens(scope)
    choices = [{keys.ABSENT, name} for name in (*names[1:4], token(kind))]
    for wider in product(*choices):
        mark = txn.get(keys.CLEARS + names.namespace + b"".join(wider) + PARTITION.pack(partition))
        if mark is not None and OFFSET.unpack(mark)[0] >= offset:
            return True
    return False


def by_exact_id(txn: Transaction, scope: Scope, memory_id: str) -> tuple[bytes, Item | None]:
    key = txn.get(tokens(scope).id_key(memory_id))
    return (key, item_at(txn, key)) if key else (b"", None)


def is_alive(item: Item, now: datetime) -> bool:
    return item.expires is None or item.expires > now


def item_at(txn: Transaction, key: bytes) -> Item:
    """The memory that an index points to. A missing row fails to decode, which reads as damage."""
    return unpack_item(txn.get(key, b""))


def key_of(item: Item) -> bytes:
    return _prefixes(scope_of(item), item.kind)[0] + OFFSET.pack(item.offset)


def feedback_key(key: bytes, feedback_id: str) -> bytes:
    return keys.FEEDBACK + key + token(feedback_id)


def vector_at(txn: Transaction, key: bytes) -> list[float] | None:
    row = txn.get(keys.VECTORS + key)
    return None if row is None else unpack_any(row)


def index_for(scope: Scope, kind: str | None) -> tuple[bytes, keys.Pattern]:
    """The prefix and pattern of the streams that hold a scope's memories, each in order."""
    names = tokens(scope)
    user, agent, conversation = names.wanted()
    wanted_kind = None if kind is None else token(kind)
    if conversation:
        return settled(keys.MEMORIES + names.namespace + conversation, (user, agent, wanted_kind))
    if user:
        return settled(keys.BY_USER + names.namespace + user, (agent, wanted_kind))
    return settled(keys.BY_AGENT + names.namespace, (agent, wanted_kind))


@lru_cache(maxsize=16384)
def _prefixes(scope: Scope, kind: str | None) -> tuple[bytes, bytes, bytes, bytes, bytes]:
    namespace, user, agent, conversation, owner, _ = tokens(scope)
    tail = agent + token(kind)
    return (
        keys.MEMORIES + namespace + conversation + user + tail,
        b"" if scope.user is None else keys.BY_USER + namespace + user + tail,
        keys.BY_AGENT + namespace + tail,
        keys.IDS + namespace,
        owner,
    )


def _drop(txn: Transaction, key: bytes, item: Item) -> None:
    _, by_user, by_agent, _, _ = _prefixes(scope_of(item), item.kind)
    place = TIMED_POSITION.pack(keys.micros(item.at), item.partition, item.offset)
    txn.delete(key)
    txn.delete(by_agent + place)
    if by_user:
        txn.delete(by_user + place)
    if item.expires:
        txn.delete(keys.EXPIRING + keys.time_key(item.expires) + key)
    txn.delete(keys.VECTORS + key)
    drop_under(txn, keys.FEEDBACK + key)


def _owned_keys(
    txn: Transaction, scope: Scope, kind: str | None, partition: int
) -> Iterator[bytes]:
    """Seeks afresh for each row, because the caller deletes as it goes."""
    cursor = txn.cursor()
    for stream in streams(txn.cursor(), *index_for(scope, kind)):
        seek = stream
        while cursor.set_range(seek) and (found := cursor.key()).startswith(stream):
            seek = found + b"\x00"
            if scope.conversation is None:
                if POSITION.unpack(found[-POSITION.size :])[0] == partition:
                    yield cursor.value()
            elif unpack_item(cursor.value()).partition == partition:
                yield found
            else:
                return  # A conversation lies in one partition, and it is not this one.
