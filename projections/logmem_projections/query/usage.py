"""How much users have stored."""

from heapq import nlargest
from operator import attrgetter

from logmem_projections.fold import usage
from logmem_projections.fold.usage import Usage
from logmem_projections.query.base import Now, Read
from logmem_projections.rows import keys
from logmem_projections.storage.scans import Budget, Transaction, rows_under


class UsageOf(Read[Usage]):
    """The scope's user's, less the named values at `replaced` keys."""

    replaced: tuple[bytes, ...] = ()

    def run(self, txn: Transaction, now: Now, budget: Budget) -> Usage:
        row = txn.get(usage.key_for(self.scope))
        found = usage.unpack_usage(row) if row else Usage(self.scope.user, 0, 0)
        found.bytes -= sum(usage.size_of_named(txn.get(key)) for key in self.replaced)
        return found


class LargestUsers(Read[list[Usage]]):
    limit: int | None

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[Usage]:
        whole = keys.USAGE + keys.tokens(self.scope).namespace
        rows = budget.limit(
            rows_under(txn, usage.key_for(self.scope) if self.scope.user else whole)
        )
        everyone = (usage.unpack_usage(row) for _, row in rows)
        return nlargest(2**62 if self.limit is None else self.limit, everyone, attrgetter("bytes"))
