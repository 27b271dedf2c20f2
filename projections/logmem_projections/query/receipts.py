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
from logmem_projections.query.lookups import find
from logmem_projections.rows import keys
from logmem_projections.rows.types import Entry, Item, unpack_entry
from logmem_projections.storage.scans import Budget, Transaction, streams

PREFIX = usage.RECEIPTS


class ReceiptItem(Item):
    """A memory as it stands now, with the score that it had. `revised` if it has changed since."""

    revised: bool = False


class Receipt(Result):
    id: str
    query: str | None
    at: datetime
    items: list[ReceiptItem]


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
        entry = self._entry(txn, now(), budget)
        if entry is None:
            return None
        recorded = msgspec.convert(entry.value, Recorded)
        receipt = Receipt(self.id, recorded.query, entry.at, [])
        for each in recorded.items:
            scope = each.memory.scope if each.memory.scope in self.shared else self.scope
            if item := find(txn, scope, each.memory, now, budget):
                item.score = each.score
                revised = item.revision != each.revision
                receipt.items.append(ReceiptItem(**msgspec.structs.asdict(item), revised=revised))
        return receipt

    def _entry(self, txn: Transaction, now: datetime, budget: Budget) -> Entry | None:
        """This exact scope's, or else the one that a narrower scope recorded."""

        def under(prefix: bytes) -> list[Entry]:
            budget.spend(1)
            row = txn.get(keys.named_key(prefix, PREFIX + self.id))
            entry = row and unpack_entry(row)
            return [entry] if entry and (entry.expires is None or entry.expires > now) else []

        names = keys.tokens(self.scope)
        below = streams(txn.cursor(), keys.NAMED + names.namespace, names.wanted())
        found = under(names.named) or [entry for prefix in below for entry in under(prefix)]
        if len(found) > 1:
            raise ScopeError(f"more than one scope here has a receipt {self.id!r:.80}; narrow it")
        return found[0] if found else None
