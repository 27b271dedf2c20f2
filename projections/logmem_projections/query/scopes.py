"""Who is in here: the names of the users, agents or conversations within a scope.

Keys hold a long name only as its hash, and a short one after its length. So the names of each
length come in order, and a page merges those few runs. Hashed names must all be read to be sorted.
"""

from collections.abc import Iterator
from datetime import datetime
from heapq import merge
from itertools import chain, groupby, islice, starmap
from typing import Literal, TypeAlias

from logmem_projections.fold import memories, named, versions
from logmem_projections.format.events import RESERVED, Scope
from logmem_projections.query.base import Now, Read
from logmem_projections.rows import keys
from logmem_projections.rows.keys import HASHED, INLINE_BYTES, PAST, Pattern
from logmem_projections.rows.types import Item, scope_of, unpack_item, unpack_named
from logmem_projections.storage.scans import Budget, Transaction, rows_matching, rows_under, streams

Field: TypeAlias = Literal["user", "agent", "conversation"]

# The order of the scope's fields in each table's keys. An index has no place for the rest.
_NAMED = (keys.NAMED, ("user", "agent", "conversation"))
_MEMORIES = (keys.MEMORIES, ("conversation", "user", "agent"))
_BY_USER = (keys.BY_USER, ("user", "agent"))
_BY_AGENT = (keys.BY_AGENT, ("agent",))


class ListScopes(Read[list[str]]):
    field: Field
    after: str | None
    limit: int | None

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[str]:
        scope, field = self.scope, self.field
        table: tuple[bytes, tuple[str, ...]] = _BY_AGENT
        if scope.conversation or (field == "conversation" and not scope.user):
            table = _MEMORIES
        elif scope.user or field == "user":
            table = _BY_USER
        runs = self._runs(txn, now, budget, *_NAMED)
        if field in table[1]:
            runs += self._runs(txn, now, budget, *table)
        else:
            runs.append(iter(self._conversations(txn, now, budget)))
        names = (name for name, _ in groupby(merge(*runs)))
        return list(islice(names, self.limit))

    def _runs(
        self, txn: Transaction, now: Now, budget: Budget, table: bytes, order: tuple[str, ...]
    ) -> list[Iterator[str]]:
        names, column = keys.tokens(self.scope), order.index(self.field)
        wanted = dict(zip(("user", "agent", "conversation"), names.wanted(), strict=True))
        pattern = tuple(wanted[each] for each in order)

        def run(prefix: bytes, head: bytes, start: bytes) -> Iterator[str]:
            for stream in streams(txn.cursor(), prefix, (pattern[column],), prefix + head + start):
                if not stream.startswith(prefix + head):
                    return
                found = _first_alive(txn, table, stream, pattern[column + 1 :], now, budget)
                if found and (name := getattr(found, self.field)) > (self.after or ""):
                    yield name

        runs: list[Iterator[str]] = []
        for prefix in streams(txn.cursor(), table + names.namespace, pattern[:column]):
            budget.spend(4)
            after = (self.after or "").encode()
            for length in _lengths(txn, prefix):
                if length == HASHED:
                    runs.append(iter(sorted(run(prefix, bytes([HASHED]), b""))))
                elif length <= INLINE_BYTES:
                    runs.append(run(prefix, bytes([length]), after[:length]))
        return runs

    def _conversations(self, txn: Transaction, now: Now, budget: Budget) -> list[str]:
        """A user's index does not hold conversations, but each entry names its row, which does."""
        found: dict[bytes, str | None] = {}
        head = len(keys.MEMORIES + keys.tokens(self.scope).namespace)
        for _, key in budget.limit(memories.entries_in(txn, self.scope, None)):
            name = key[head : keys.past_tokens(key, head, 1)]
            if name not in found and memories.is_alive(item := memories.item_at(txn, key), now()):
                found[name] = item.conversation
        return sorted(name for name in found.values() if name and name > (self.after or ""))


class Owners(Read[list[str | None]]):
    """The users whose data a clear of this scope and kind would erase, None for data with no user.

    It stops at the second user, since callers ask only whether there are several.
    """

    kind: str | None = None

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[str | None]:
        found: dict[str | None, None] = {}
        for user in self._of_each_stream(txn, now(), budget):
            found[user] = None
            if len(found.keys() - {None}) > 1:
                break
        return [*found]

    def _of_each_stream(
        self, txn: Transaction, now: datetime, budget: Budget
    ) -> Iterator[str | None]:
        scope, names = self.scope, keys.tokens(self.scope)

        def memory(key: bytes, row: bytes) -> Item:
            if key.startswith(keys.VERSIONS):
                return memories.item_at(txn, versions.unpack_assertion(row).memory)
            return unpack_item(row) if scope.conversation else memories.item_at(txn, row)

        # The indexes leave out superseded versions, so the table of versions is read too.
        keyed = streams(txn.cursor(), keys.VERSIONS + names.namespace, names.wanted())
        for stream in chain(memories.streams_in(txn, scope, self.kind), keyed):
            for item in starmap(memory, rows_under(txn, stream)):
                budget.spend(1)
                if memories.is_alive(item, now) and self.kind in (None, item.kind):
                    yield item.user
                    if not stream.startswith(keys.BY_AGENT):
                        break  # Every other stream holds one user's rows.
        if self.kind is None:
            for stream in streams(txn.cursor(), keys.NAMED + names.namespace, names.wanted()):
                for _, row in rows_under(txn, stream):
                    budget.spend(1)
                    if entry := named.alive(unpack_named(row), now):
                        yield entry.scope.user
                        break


def _lengths(txn: Transaction, prefix: bytes) -> Iterator[int]:
    cursor, seek = txn.cursor(), prefix + b"\x01"
    while cursor.set_range(seek) and (key := cursor.key()).startswith(prefix):
        yield key[len(prefix)]
        seek = (
            prefix + bytes([key[len(prefix)] + 1]) if key[len(prefix)] < HASHED else prefix + PAST
        )


def _first_alive(
    txn: Transaction, table: bytes, prefix: bytes, pattern: Pattern, now: Now, budget: Budget
) -> Scope | None:
    rows = rows_matching(txn, prefix, pattern)
    while found := next(rows, None):
        budget.spend(1)
        row = found[1]
        if table == keys.NAMED:
            if (entry := unpack_named(row)).key.startswith(RESERVED):
                past = keys.tokens(entry.scope).named + RESERVED.encode() + PAST
                rows = rows_matching(txn, prefix, pattern, past)
            elif named.alive(entry, now()):
                return entry.scope
        else:
            item = unpack_item(row) if table == keys.MEMORIES else memories.item_at(txn, row)
            if memories.is_alive(item, now()):
                return scope_of(item)
    return None
