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
from logmem_projections.rows.types import Entry, Item, unpack_named
from logmem_projections.storage.scans import Budget, Transaction, rows_under, streams

PREFIX = usage.RECEIPTS


class ReceiptItem(Item):
    """A memory as it stands now, with the score that it had. `revised` if it has changed since."""

    revised: bool = False


class Receipt(Result):
    """`gone` counts the items that have been forgotten or have expired since.

    `outside` counts those of scopes that this read was not given. `replaced` says that an earlier
    receipt had the same id, and is lost.
    """

    id: str
    query: str | None
    at: datetime
    items: list[ReceiptItem]
    gone: int = 0
    outside: int = 0
    replaced: bool = False


class ReceiptSummary(Result):
    """A receipt without its items. `count` is how many were returned."""

    id: str
    query: str | None
    at: datetime
    user: str | None
    agent: str | None
    conversation: str | None
    count: int


class _Returned(Struct, omit_defaults=True):
    memory: Source
    revision: int
    score: float | None
    explanation: dict[str, float] | None = None


class Recorded(Struct, omit_defaults=True):
    query: str | None
    items: list[_Returned]
    # It is never stored: `ReceiptEntries` adds it, from the key's history.
    replaced: bool = False


def value_for(query: str | None, items: list[Item]) -> Any:
    returned = [
        _Returned(sources.reference_to(item), item.revision, item.score, item.explanation)
        for item in items
    ]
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
        return [Get(self._scope_for(each) or self.scope, each) for each in memories]

    def _scope_for(self, memory: Source) -> Scope | None:
        return next(
            (each for each in (self.scope, *self.shared) if each.covers(memory.scope)), None
        )

    def shown(self, entry: Entry, found: list[Item | None]) -> Receipt:
        """`found` has the answer to each of the `lookups`."""
        recorded = msgspec.convert(entry.value, Recorded)
        receipt = Receipt(self.id, recorded.query, entry.at, [], replaced=recorded.replaced)
        for each, item in zip(recorded.items, found, strict=True):
            if self._scope_for(each.memory) is None:
                receipt.outside += 1
            elif item is None:
                receipt.gone += 1
            else:
                item.score, item.explanation = each.score, each.explanation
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
    """This exact scope's, or else, unless `exact`, those that narrower scopes recorded."""

    id: str
    exact: bool = False

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[Entry]:
        def under(prefix: bytes) -> list[Entry]:
            budget.spend(1)
            packed = txn.get(keys.named_key(prefix, PREFIX + self.id))
            if not packed or ((row := unpack_named(packed)).expires and row.expires <= now()):
                return []
            value = row.value | {"replaced": row.version > row.born + 1}
            return [Entry(row.key, value, row.version, row.at, row.expires)]

        names = keys.tokens(self.scope)
        below = streams(txn.cursor(), keys.NAMED + names.namespace, names.wanted())
        own = under(names.named)
        return own if own or self.exact else [entry for prefix in below for entry in under(prefix)]
