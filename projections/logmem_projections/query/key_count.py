"""How many named keys a scope and those below it hold."""

from logmem_projections.fold import named
from logmem_projections.format.events import RESERVED
from logmem_projections.query.base import Now, Read
from logmem_projections.rows import keys
from logmem_projections.rows.types import unpack_named
from logmem_projections.storage.scans import Budget, Transaction, rows_matching


class KeyCount(Read[int]):
    def run(self, txn: Transaction, now: Now, budget: Budget) -> int:
        names = keys.tokens(self.scope)
        rows = budget.limit(rows_matching(txn, keys.NAMED + names.namespace, names.wanted()))
        alive = (named.alive(unpack_named(row), now()) for _, row in rows)
        return sum(1 for row in alive if row and not row.key.startswith(RESERVED))
