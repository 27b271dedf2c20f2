"""A scope's live rows, as the events that would make them again."""

from collections.abc import Iterator
from datetime import datetime
from operator import attrgetter
from typing import Any, TypeAlias

from logmem_projections.fold import memories, named
from logmem_projections.format.events import Improved, Remembered, Scope, Set
from logmem_projections.query import recall
from logmem_projections.rows import keys
from logmem_projections.rows.keys import POSITION
from logmem_projections.rows.types import scope_of, unpack_feedback, unpack_named
from logmem_projections.storage.generation import Generation
from logmem_projections.storage.scans import Transaction, rows_under, streams

Content: TypeAlias = Remembered | Improved | Set


def of_scope(
    txn: Transaction, scope: Scope, now: datetime, scratch: Generation
) -> Iterator[Content]:
    """Memories are sorted by log position in `scratch`, so memory use does not grow with them."""
    items = ((memories.item_at(txn, key), key) for key in recall.memory_keys(txn, scope))
    scratch.fill(
        (POSITION.pack(item.partition, item.offset), key)
        for item, key in items
        if recall.is_alive(item, now)
    )
    with scratch.read() as order:
        for _, key in order.cursor().iternext():
            yield from _memory(txn, key)
    names = keys.tokens(scope)
    for stream in streams(txn.cursor(), keys.NAMED + names.namespace, names.wanted()):
        for _, packed in rows_under(txn, stream):
            if row := named.alive(unpack_named(packed), now):
                value, binary = _parts(row.value)
                yield Set(
                    1, row.at, row.scope, row.key, value, binary, row.at,
                    intent="export", expires=row.expires,
                )  # fmt: skip


def _memory(txn: Transaction, key: bytes) -> Iterator[Content]:
    item = memories.item_at(txn, key)
    scope = scope_of(item)
    content, binary = _parts(item.content)
    yield Remembered(
        1, item.at, scope, item.id, content, binary, item.kind, item.metadata or None, item.at,
        item.expires, memories.vector_at(txn, key),
    )  # fmt: skip
    given = [unpack_feedback(row) for _, row in rows_under(txn, keys.FEEDBACK + key)]
    # In their first order, so that the weights add up to the very same float.
    for each in sorted(given, key=attrgetter("offset")):
        yield Improved(1, each.at, scope, item.id, each.id, each.weight, each.note, each.at)


def _parts(value: Any) -> tuple[Any, bytes | None]:
    return (None, value) if isinstance(value, bytes) else (value, None)
