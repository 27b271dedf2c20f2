"""What has expired and is still stored, for the sweeper to log tombstones for."""

from datetime import datetime
from itertools import islice

from logmem_projections.fold import memories
from logmem_projections.query.base import Now, Query
from logmem_projections.query.recall import due
from logmem_projections.rows import keys
from logmem_projections.rows.types import Item, NamedRow, unpack_named
from logmem_projections.storage.scans import Budget, Transaction


class Expired(Query[list[Item | NamedRow]]):
    hides_idle = False
    by: datetime
    limit: int

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[Item | NamedRow]:
        return [
            unpack_named(txn.get(key, b""))
            if key.startswith(keys.NAMED)
            else memories.item_at(txn, key)
            for key in islice(due(txn, self.by), self.limit)
        ]
