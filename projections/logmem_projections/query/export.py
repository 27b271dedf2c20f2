"""A scope's live rows, as the events that would make them again, a page at a time.

Each page is a transaction of its own, so a slow consumer pins no old pages of the projection. A gap
is given as a retirement, which needs no offsets of this log.
"""

from collections.abc import Iterator
from datetime import datetime
from hashlib import blake2b
from itertools import groupby, islice
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from logmem_projections.fold import feedback, memories, named, sources, versions
from logmem_projections.format.events import (
    RESERVED,
    Cited,
    Improved,
    Remembered,
    Retired,
    Scope,
    Set,
    Source,
)
from logmem_projections.format.values import json_and_binary
from logmem_projections.query.base import Now, Query
from logmem_projections.query.facts import Timeline, is_retirement
from logmem_projections.query.recall import Resume, walk
from logmem_projections.query.transcripts import order_of
from logmem_projections.rows import keys
from logmem_projections.rows.keys import POSITION
from logmem_projections.rows.types import Item, scope_of, unpack_item, unpack_named
from logmem_projections.storage.generation import Generation
from logmem_projections.storage.scans import Budget, Transaction, rows_matching, rows_under

Content: TypeAlias = Remembered | Retired | Improved | Set | Cited
Rows: TypeAlias = list[tuple[bytes, bytes]]

_PAGE_ROWS = 100
# It comes after the two tables that `walk` goes through.
_GAPS_TABLE = 2
_PAGE_BYTES = 1024 * 1024


class MemoryPositions(Query[tuple[Rows, Resume | None]]):
    """A page of log positions with their MEMORIES or GAPS keys, and where the next page starts.

    A message that a session shows ahead of an earlier one has that one's position.
    """

    scope: Scope
    after: Resume

    def run(self, txn: Transaction, now: Now, budget: Budget) -> tuple[Rows, Resume | None]:
        if self.after[0] == _GAPS_TABLE:
            return self._gaps(txn)
        page, resume = walk(txn, self.scope, self.after, _PAGE_ROWS)
        rows = []
        for item in page:
            key = memories.key_of(item)
            order = order_of(memories.before_at(txn, key), item.offset)
            rows.append((keys.PARTITION.pack(item.partition) + order, key))
        return rows, resume or (_GAPS_TABLE, b"")

    def _gaps(self, txn: Transaction) -> tuple[Rows, Resume | None]:
        names, rows, last = keys.tokens(self.scope), [], None
        found = rows_matching(txn, keys.GAPS + names.namespace, names.wanted(), self.after[1])
        for last, _ in islice(found, _PAGE_ROWS):
            prefix = versions.prefix_of(keys.VERSIONS + last[1:])
            if first := next(rows_under(txn, prefix), None):
                item = memories.item_at(txn, versions.unpack_assertion(first[1]).memory)
                order = order_of([], versions.offset_in(last))
                rows.append((keys.PARTITION.pack(item.partition) + order, last))
        return rows, None if last is None else (_GAPS_TABLE, last)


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
        for position, rows in groupby(self.positions, lambda row: row[0][: POSITION.size]):
            partition, page.reached = POSITION.unpack(position)
            if room <= 0:
                return page
            events: list[Content] = []
            for _, key in rows:
                if key.startswith(keys.GAPS):
                    events += _gap(txn, keys.VERSIONS + key[1:], now(), budget)
                elif (row := txn.get(key)) and memories.is_alive(item := unpack_item(row), now()):
                    cited = _without_revisions(sources.sources_at(txn, key) if item.sources else [])
                    for source in cited:
                        ahead = source.offset >= self.reached.get(
                            source.partition, source.offset + 1
                        )
                        if ahead and source.partition != partition and sources.stored(txn, source):
                            return Page(page.events, page.reached, source.partition)
                    events += _memory(txn, key, item, cited)
                    room -= len(row) + len(txn.get(keys.VECTORS + key, b""))
                elif row and item.key:
                    events += _gap(txn, versions.place_of(item), now(), budget)
            page.events += events
        page.reached += 1
        return page


class EndedLinks(Query[tuple[list[Content], bytes | None]]):
    """A page of the ended memories that a chain of sources runs through, each with a source."""

    scope: Scope
    after: bytes

    def run(self, txn: Transaction, now: Now, budget: Budget) -> tuple[list[Content], bytes | None]:
        links: list[Content] = []
        in_use: dict[Source, bool] = {}
        key = None
        for key, link in islice(sources.citations_in(txn, self.scope, self.after), _PAGE_ROWS):
            item = sources.stored(txn, link)
            has_ended = item is None or not memories.is_alive(item, now())
            if (
                has_ended
                and self.scope.covers(link.scope)
                and not sources.is_forgotten(txn, link)
                and sources.is_in_use(txn, link, in_use)
            ):
                cited = [sources.source_in(txn, key)]
                links.append(Cited(2, now(), link.scope, link.id, 0, cited, link.kind))
        return links, key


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
        # The messages that share a position must be on one page.
        positions = groupby(rows, lambda row: row[0][: POSITION.size])
        return [row for _, shared in islice(positions, _PAGE_ROWS) for row in shared]


def _without_revisions(cited: list[Source]) -> list[Source]:
    """In another log, every memory begins at revision 0."""
    return [replace(source, revision=0) for source in cited]


def _gap(txn: Transaction, place: bytes, now: datetime, budget: Budget) -> Iterator[Content]:
    if found := Timeline(txn, versions.prefix_of(place), now, budget).ended_by(place):
        gap, item = found[0], memories.item_at(txn, found[1].memory)
        # The id is the same in each export, so a second import adds nothing.
        name = (
            "gap-"
            + blake2b(repr((item.id, keys.micros(gap.at))).encode(), digest_size=12).hexdigest()
        )
        yield Retired(
            3 if gap.expires else 2, gap.at, scope_of(item), name, str(item.key), None, gap.at,
            expires=gap.expires,
        )  # fmt: skip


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
        yield Retired(
            3 if item.expires else 2, item.at, scope, item.id, item.key, item.kind, item.at, cited,
            expires=item.expires,
        )  # fmt: skip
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
