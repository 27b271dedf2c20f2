"""Reading memories. Filters apply before the limit, and expiry is judged as of `now`."""

from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from heapq import merge
from itertools import takewhile
from typing import Any

from msgspec import DecodeError, Struct

from logmem_projections.errors import ScopeError
from logmem_projections.fold import memories
from logmem_projections.fold.memories import is_alive
from logmem_projections.format.events import Scope
from logmem_projections.format.values import contains
from logmem_projections.query.base import Now, Read
from logmem_projections.rows import keys
from logmem_projections.rows.keys import OFFSET, PAST, TIMED_POSITION
from logmem_projections.rows.types import Item, damaged, raw_unpacker, unpack_item
from logmem_projections.storage.scans import Budget, Transaction, rows_under, streams

_Rows = Iterator[tuple[bytes, bytes]]

# Where, from its end, a key's stream stops and its place in the order begins.
_ORDERED, _TIMED = -OFFSET.size, -TIMED_POSITION.size

_decode_item = raw_unpacker(Item)
_index_for = lru_cache(maxsize=16384)(memories.index_for)


class Filter(Struct, gc=False):
    """`since` is inclusive and `until` exclusive. `before` and `after` go by recall's order."""

    kind: str | None = None
    where: dict[str, Any] | None = None
    since: datetime | None = None
    until: datetime | None = None
    before: Item | None = None
    after: Item | None = None

    def admits(self, item: Item) -> bool:
        return (
            self.kind in (None, item.kind)
            and (self.since is None or item.at >= self.since)
            and (self.until is None or item.at < self.until)
            and (not self.where or contains(item.metadata, self.where))
        )


EVERYTHING = Filter()


class Recent(Read[list[Item]]):
    """In one conversation, in log order. Wider, by each memory's time, then its position."""

    filter: Filter
    limit: int | None
    oldest_first: bool = False

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[Item]:
        scope, wanted, limit = self.scope, self.filter, self.limit
        found: list[Item] = []
        if limit == 0:
            return found
        clustered = scope.conversation is not None
        filtered = wanted.where or (clustered and (wanted.since or wanted.until))
        short = limit is not None and limit < budget.left
        plain = short and wanted is EVERYTHING and not self.oldest_first
        sole = _back_through_sole_stream(txn, scope) if plain else None
        rows, lowest = sole or (_in_order(txn, scope, wanted, self.oldest_first, budget), b"")
        try:
            for key, row in rows:
                if key < lowest:
                    break
                item = _decode_item(row if clustered else txn.get(row, b""))
                if (item.expires is None or item.expires > now()) and (
                    not filtered or wanted.admits(item)
                ):
                    found.append(item)
                    if len(found) == limit:
                        break
                elif sole:
                    budget.spend(1)
        except (DecodeError, UnicodeError):
            raise damaged() from None
        return found


class Count(Read[int]):
    filter: Filter

    def run(self, txn: Transaction, now: Now, budget: Budget) -> int:
        wanted, clustered = self.filter, self.scope.conversation is not None
        rows = _in_order(txn, self.scope, wanted, True, budget)
        moment = now()
        if not (wanted.where or wanted.since or wanted.until or any(due(txn, moment))):
            return sum(1 for _ in rows)
        items = (unpack_item(row if clustered else txn.get(row, b"")) for _, row in rows)
        return sum(is_alive(item, moment) and wanted.admits(item) for item in items)


class Get(Read[Item | None]):
    id: str

    def run(self, txn: Transaction, now: Now, budget: Budget) -> Item | None:
        names = keys.tokens(self.scope)
        prefix = keys.IDS + names.namespace + keys.token(self.id)
        found = None
        for id_key in streams(txn.cursor(), prefix, names.wanted()):
            budget.spend(1)
            if key := txn.get(id_key):
                item = memories.item_at(txn, key)
                if item.expires is None or item.expires > now():
                    if found is not None:
                        raise ScopeError(
                            f"the id {self.id!r} is ambiguous: more than one memory in this scope "
                            "has it; narrow the scope, or pass the Item that recall returned"
                        )
                    found = item
        return found


class GetExact(Read[dict[str, Item | None]]):
    """Those of `ids` that this exact scope has used, each with its memory, or None if gone."""

    ids: list[str]

    def run(self, txn: Transaction, now: Now, budget: Budget) -> dict[str, Item | None]:
        budget.spend(len(self.ids))
        found: dict[str, Item | None] = {}
        for name in self.ids:
            if (key := txn.get(keys.tokens(self.scope).id_key(name))) is not None:
                item = memories.item_at(txn, key) if key else None
                found[name] = item if item and is_alive(item, now()) else None
        return found


def memory_keys(txn: Transaction, scope: Scope, kind: str | None = None) -> Iterator[bytes]:
    """The MEMORIES key of each of a scope's memories, expired or not, in no promised order."""
    column = 1 if scope.conversation is None else 0
    for stream in streams(txn.cursor(), *_index_for(scope, kind)):
        for row in rows_under(txn, stream):
            yield row[column]


def due(txn: Transaction, now: datetime) -> Iterator[bytes]:
    """The keys of the memories and named values that have expired, and are still stored."""
    end = keys.EXPIRING + keys.time_key(now) + PAST
    for key, _ in rows_under(txn, keys.EXPIRING):
        if key > end:
            return
        yield key[len(keys.EXPIRING) + OFFSET.size :]


def _back_through_sole_stream(txn: Transaction, scope: Scope) -> tuple[_Rows, bytes] | None:
    """Rows from the newest back, and the key below which they are another scope's.

    Most scopes have one agent and one kind, and two seeks show that there is nothing to merge.
    """
    prefix, pattern = _index_for(scope, None)
    cursor = txn.cursor()
    if any(pattern) or not cursor.set_range(prefix):
        return None
    stream = cursor.key()[: _ORDERED if scope.conversation else _TIMED]
    placed = cursor.prev() if cursor.set_range(prefix + PAST) else cursor.last()
    if placed and stream.startswith(prefix) and cursor.key().startswith(stream):
        return cursor.iterprev(), stream
    return None


def _in_order(
    txn: Transaction, scope: Scope, wanted: Filter, oldest_first: bool, budget: Budget
) -> _Rows:
    low, high = (b"", PAST) if wanted is EVERYTHING else _bounds(scope, wanted)
    walk = _forwards if oldest_first else _backwards
    walks = []
    prefix, pattern = _index_for(scope, wanted.kind)
    for stream in streams(txn.cursor(), prefix, pattern):
        budget.spend(4)
        walks.append(walk(txn, stream + low, stream + high))
    if len(walks) == 1:
        return budget.limit(walks[0])
    place = _ORDERED if scope.conversation else _TIMED
    return budget.limit(merge(*walks, key=lambda row: row[0][place:], reverse=not oldest_first))


def _bounds(scope: Scope, wanted: Filter) -> tuple[bytes, bytes]:
    """The first key suffix to include, and the first to leave out."""
    lows, highs = [b""], [PAST]
    if scope.conversation is None:
        lows += [keys.time_key(wanted.since)] if wanted.since else []
        highs += [keys.time_key(wanted.until)] if wanted.until else []
    lows += [_place(scope, wanted.after) + b"\x00"] if wanted.after else []
    highs += [_place(scope, wanted.before)] if wanted.before else []
    return max(lows), min(highs)


def _place(scope: Scope, item: Item) -> bytes:
    if scope.conversation is None:
        return TIMED_POSITION.pack(keys.micros(item.at), item.partition, item.offset)
    return OFFSET.pack(item.offset)


def _forwards(txn: Transaction, low: bytes, high: bytes) -> _Rows:
    cursor = txn.cursor()
    # Comparing each row with a 1-tuple compares its key, with no Python call for each.
    return takewhile((high,).__gt__, cursor.iternext() if cursor.set_range(low) else ())


def _backwards(txn: Transaction, low: bytes, high: bytes) -> _Rows:
    cursor = txn.cursor()
    placed = cursor.prev() if cursor.set_range(high) else cursor.last()
    return takewhile((low,).__le__, cursor.iterprev() if placed else ())
