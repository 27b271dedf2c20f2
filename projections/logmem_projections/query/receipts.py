"""What a recall returned. It is kept as a reserved named key, with references and no copies."""

from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct

from logmem_projections.errors import ScopeError
from logmem_projections.fold import sources, usage
from logmem_projections.format.events import Scope, Source
from logmem_projections.format.results import Result
from logmem_projections.query.base import Now, Read
from logmem_projections.query.lookups import Get
from logmem_projections.rows import keys
from logmem_projections.rows.types import Entry, Item, unpack_entry, unpack_named
from logmem_projections.storage.scans import Budget, Transaction, rows_under, streams

PREFIX = usage.RECEIPTS


class ReceiptItem(Item):
    """A memory as it stands now, with the score that it had. `revised` if it has changed since."""

    revised: bool = False


class Receipt(Result):
    id: str
    query: str | None
    at: datetime
    items: list[ReceiptItem]


class ReceiptSummary(Result):
    """A receipt without its items. `count` is how many were returned."""

    id: str
    query: str | None
    at: datetime
    user: str | None
    agent: str | None
    conversation: str | None
    count: int


class _Returned(Struct):
    memory: Source
    revision: int
    score: float | None


class Recorded(Struct):
    query: str | None
    items: list[_Returned]


def value_for(query: str | None, items: list[Item]) -> Any:
    returned = [_Returned(sources.reference_to(item), item.revision, item.score) for item in items]
    return msgspec.to_builtins(Recorded(query, returned))


class GetReceipt(Read[Receipt | None]):
    id: str
    shared: tuple[Scope, ...] = ()

    def run(self, txn: Transaction, now: Now, budget: Budget) -> Receipt | None:
        entry = self.only_one(ReceiptEntries(self.scope, self.id).run(txn, now, budget))
        if entry is None:
            return None
        return self.shown(entry, [get.run(txn, now, budget) for get in self.lookups(entry)])

    def only_one(self, found: list[Entry]) -> Entry | None:
        if len(found) > 1:
            raise ScopeError(f"more than one scope here has a receipt {self.id!r:.80}; narrow it")
        return found[0] if found else None

    def lookups(self, entry: Entry) -> list[Get]:
        memories = (each.memory for each in msgspec.convert(entry.value, Recorded).items)
        return [Get(m.scope if m.scope in self.shared else self.scope, m) for m in memories]

    def shown(self, entry: Entry, found: list[Item | None]) -> Receipt:
        """`found` has the answer to each of the `lookups`."""
        recorded = msgspec.convert(entry.value, Recorded)
        receipt = Receipt(self.id, recorded.query, entry.at, [])
        for each, item in zip(recorded.items, found, strict=True):
            if item is not None:
                item.score = each.score
                revised = item.revision != each.revision
                receipt.items.append(ReceiptItem(**msgspec.structs.asdict(item), revised=revised))
        return receipt


class ListReceipts(Read[list[ReceiptSummary]]):
    """Those of the scope and below, newest first. They are stored by id, so this reads them all."""

    since: datetime | None
    until: datetime | None
    limit: int | None

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[ReceiptSummary]:
        names, moment, found = keys.tokens(self.scope), now(), []
        for prefix in streams(txn.cursor(), keys.NAMED + names.namespace, names.wanted()):
            budget.spend(1)
            for _, packed in budget.limit(rows_under(txn, prefix + PREFIX.encode())):
                row = unpack_named(packed)
                is_within = (self.since or row.at) <= row.at and not (
                    self.until and row.at >= self.until
                )
                if is_within and (row.expires is None or row.expires > moment):
                    owner = row.scope.user, row.scope.agent, row.scope.conversation
                    id, query, count = (
                        row.key[len(PREFIX) :],
                        row.value["query"],
                        len(row.value["items"]),
                    )
                    found.append(ReceiptSummary(id, query, row.at, *owner, count))
        return self.newest_of(found)

    def newest_of(self, found: list[ReceiptSummary]) -> list[ReceiptSummary]:
        return sorted(found, key=lambda each: (each.at, each.id), reverse=True)[: self.limit]


class ReceiptEntries(Read[list[Entry]]):
    """This exact scope's, or else those that narrower scopes recorded."""

    id: str

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[Entry]:
        def under(prefix: bytes) -> list[Entry]:
            budget.spend(1)
            row = txn.get(keys.named_key(prefix, PREFIX + self.id))
            entry = row and unpack_entry(row)
            return [entry] if entry and (entry.expires is None or entry.expires > now()) else []

        names = keys.tokens(self.scope)
        below = streams(txn.cursor(), keys.NAMED + names.namespace, names.wanted())
        return under(names.named) or [entry for prefix in below for entry in under(prefix)]
