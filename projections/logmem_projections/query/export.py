"""A scope's live rows, as the events that would make them again, a page at a time.

Each page is a transaction of its own, so a slow consumer pins no old pages of the projection.
"""

from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from typing import TypeAlias

from msgspec import Struct

from logmem_projections.fold import feedback, memories, named, sources
from logmem_projections.format.events import (
    RESERVED,
    Improved,
    Remembered,
    Retired,
    Scope,
    Set,
    Source,
)
from logmem_projections.format.values import json_and_binary
from logmem_projections.query.base import Now, Query
from logmem_projections.query.facts import is_retirement
from logmem_projections.query.recall import Resume, walk
from logmem_projections.rows import keys
from logmem_projections.rows.keys import POSITION
from logmem_projections.rows.types import Item, scope_of, unpack_item, unpack_named
from logmem_projections.storage.generation import Generation
from logmem_projections.storage.scans import Budget, Transaction, rows_matching, rows_under

Content: TypeAlias = Remembered | Retired | Improved | Set
Rows: TypeAlias = list[tuple[bytes, bytes]]

_PAGE_ROWS = 100
_PAGE_BYTES = 1024 * 1024


class MemoryPositions(Query[tuple[Rows, Resume | None]]):
    """A page of log positions with their MEMORIES keys, and where the next page starts."""

    scope: Scope
    after: Resume

    def run(self, txn: Transaction, now: Now, budget: Budget) -> tuple[Rows, Resume | None]:
        page, resume = walk(txn, self.scope, self.after, _PAGE_ROWS)
        return [(POSITION.pack(i.partition, i.offset), memories.key_of(i)) for i in page], resume


class Page(Struct):
    """`reached` is the next offset to export. `waits_for` is a partition to go on with first."""

    events: list[Content]
    reached: int
    waits_for: int | None = None


class MemoryEvents(Query[Page]):
    """The events for the first of one partition's `positions`, each after those of its sources."""

    positions: Rows
    reached: dict[int, int]

    def run(self, txn: Transaction, now: Now, budget: Budget) -> Page:
        page, room = Page([], 0), _PAGE_BYTES
        for position, key in self.positions:
            partition, page.reached = POSITION.unpack(position)
            if room <= 0:
                return page
            if (row := txn.get(key)) and memories.is_alive(item := unpack_item(row), now()):
                cited = sources.sources_at(txn, key) if item.sources else []
                for source in cited:
                    ahead = source.offset >= self.reached.get(source.partition, source.offset + 1)
                    if ahead and source.partition != partition:
                        return Page(page.events, page.reached, source.partition)
                page.events += _memory(txn, key, item, cited)
                room -= len(row) + len(txn.get(keys.VECTORS + key, b""))
        page.reached += 1
        return page


class NamedEvents(Query[tuple[list[Content], bytes | None]]):
    """A page of named values, or of logmem's `own`, and where the next page starts."""

    scope: Scope
    after: bytes
    own: bool = False

    def run(self, txn: Transaction, now: Now, budget: Budget) -> tuple[list[Content], bytes | None]:
        names = keys.tokens(self.scope)
        rows = rows_matching(txn, keys.NAMED + names.namespace, names.wanted(), self.after)
        events: list[Content] = []
        room, last = _PAGE_BYTES, None
        for key, packed in islice(rows, _PAGE_ROWS):
            last = key
            events += _named(packed, now(), self.own)
            if (room := room - len(packed)) <= 0:
                break
        return events, last


def sorted_page(scratch: Generation, partition: int, offset: int) -> Rows:
    """The next of the positions that were gathered in `scratch`, in log order."""
    with scratch.read() as txn:
        rows = rows_under(txn, keys.PARTITION.pack(partition), POSITION.pack(partition, offset))
        return list(islice(rows, _PAGE_ROWS))


def _named(packed: bytes, now: datetime, own: bool) -> Iterator[Content]:
    if (row := named.alive(unpack_named(packed), now)) and row.key.startswith(RESERVED) == own:
        value, binary = json_and_binary(row.value)
        yield Set(
            1, row.at, row.scope, row.key, value, binary, row.at,
            intent="export", expires=row.expires,
        )  # fmt: skip


def _memory(txn: Transaction, key: bytes, item: Item, cited: list[Source]) -> Iterator[Content]:
    scope = scope_of(item)
    if item.key and is_retirement(txn, item):
        yield Retired(2, item.at, scope, item.id, item.key, item.kind, item.at, cited)
        return
    content, binary = json_and_binary(item.content)
    yield Remembered(
        2 if item.key or cited else 1, item.at, scope, item.id, content, binary, item.kind,
        item.metadata or None, item.at, item.expires, memories.vector_at(txn, key),
        key=item.key, sources=cited,
    )  # fmt: skip
    for each in feedback.on(txn, key):
        yield Improved(
            2 if each.giver else 1, each.at, scope, item.id, each.id, each.weight, each.note,
            each.at, giver=each.giver,
        )  # fmt: skip
