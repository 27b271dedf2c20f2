"""A scope's live rows, as the events that would make them again, a page at a time.

Each page is a transaction of its own, so a slow consumer pins no old pages of the projection.
"""

from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from operator import attrgetter
from typing import TypeAlias

from logmem_projections.fold import memories, named
from logmem_projections.format.events import Improved, Remembered, Scope, Set
from logmem_projections.format.values import json_and_binary
from logmem_projections.query.base import Now, Query
from logmem_projections.rows import keys
from logmem_projections.rows.keys import OFFSET, POSITION
from logmem_projections.rows.types import Item, scope_of, unpack_feedback, unpack_item, unpack_named
from logmem_projections.storage.generation import Generation
from logmem_projections.storage.scans import Budget, Transaction, rows_matching, rows_under

Content: TypeAlias = Remembered | Improved | Set
Rows: TypeAlias = list[tuple[bytes, bytes]]

_PAGE_ROWS = 400
_PAGE_BYTES = 1024 * 1024


class MemoryPositions(Query[tuple[Rows, bytes | None]]):
    """A page of log positions with their MEMORIES keys, and where the next page starts."""

    scope: Scope
    after: bytes

    def run(self, txn: Transaction, now: Now, budget: Budget) -> tuple[Rows, bytes | None]:
        rows = rows_matching(txn, *memories.index_for(self.scope, None), self.after)
        page = list(islice(rows, _PAGE_ROWS))
        found = [(key[-POSITION.size :], row) for key, row in page]
        if self.scope.conversation is not None:
            # One partition holds a conversation, so its offsets alone give its order.
            found = [(key[-OFFSET.size :], key) for key, _ in page]
        return found, page[-1][0] if page else None


class MemoryEvents(Query[tuple[list[Content], int]]):
    """The events for the first of these MEMORIES keys, and how many keys that covers."""

    keys: list[bytes]

    def run(self, txn: Transaction, now: Now, budget: Budget) -> tuple[list[Content], int]:
        events: list[Content] = []
        room, done = _PAGE_BYTES, 0
        while done < len(self.keys) and room > 0:
            key, done = self.keys[done], done + 1
            if (row := txn.get(key)) and memories.is_alive(item := unpack_item(row), now()):
                events += _memory(txn, key, item)
                room -= len(row) + len(txn.get(keys.VECTORS + key, b""))
        return events, done


class NamedEvents(Query[tuple[list[Content], bytes | None]]):
    """A page of named values, and where the next page starts."""

    scope: Scope
    after: bytes

    def run(self, txn: Transaction, now: Now, budget: Budget) -> tuple[list[Content], bytes | None]:
        names = keys.tokens(self.scope)
        rows = rows_matching(txn, keys.NAMED + names.namespace, names.wanted(), self.after)
        events: list[Content] = []
        room, last = _PAGE_BYTES, None
        for key, packed in islice(rows, _PAGE_ROWS):
            last = key
            events += _named(packed, now())
            if (room := room - len(packed)) <= 0:
                break
        return events, last


def sorted_page(scratch: Generation, after: bytes) -> Rows:
    """The next of the positions that were gathered in `scratch`, in log order."""
    with scratch.read() as txn:
        return list(islice(rows_under(txn, b"", after + b"\x00" if after else b"\x00"), _PAGE_ROWS))


def _named(packed: bytes, now: datetime) -> Iterator[Content]:
    if row := named.alive(unpack_named(packed), now):
        value, binary = json_and_binary(row.value)
        yield Set(
            1, row.at, row.scope, row.key, value, binary, row.at,
            intent="export", expires=row.expires,
        )  # fmt: skip


def _memory(txn: Transaction, key: bytes, item: Item) -> Iterator[Content]:
    scope = scope_of(item)
    content, binary = json_and_binary(item.content)
    yield Remembered(
        1, item.at, scope, item.id, content, binary, item.kind, item.metadata or None, item.at,
        item.expires, memories.vector_at(txn, key),
    )  # fmt: skip
    given = [unpack_feedback(row) for _, row in rows_under(txn, keys.FEEDBACK + key)]
    # In their first order, so that the weights add up to the very same float.
    for each in sorted(given, key=attrgetter("offset")):
        yield Improved(1, each.at, scope, item.id, each.id, each.weight, each.note, each.at)
