"""What became of the named keys under a prefix, for a caller that keeps its own view of them."""

from msgspec import Struct

from logmem_projections.fold import index_feed, projector
from logmem_projections.fold.projector import Cursors
from logmem_projections.query.base import Now, Read
from logmem_projections.query.entries import FetchEntry
from logmem_projections.rows import keys
from logmem_projections.rows.types import Entry, unpack_entry
from logmem_projections.storage.scans import Budget, Transaction


class EntryChanges(Struct):
    """`entries` go by `row_of`, with None for one that is gone. Without a record it is None."""

    bookmark: Cursors
    entries: dict[bytes, Entry | None] | None


class EntriesSince(Read[EntryChanges]):
    prefix: str
    bookmark: Cursors | None

    def run(self, txn: Transaction, now: Now, budget: Budget) -> EntryChanges:
        cursors = projector.stored_cursors(txn) or ()
        if self.bookmark is None or len(self.bookmark) != len(cursors):
            return EntryChanges(cursors, None)
        head = keys.tokens(self.scope).named + self.prefix.encode()
        budget.spend(max(sum(cursors) - sum(self.bookmark), 0) // 8)
        changed = index_feed.between(txn, self.bookmark, cursors, head, keys.NAMED)
        if changed is None:
            return EntryChanges(cursors, None)
        budget.spend(len(changed))
        found: dict[bytes, Entry | None] = {}
        for key in changed:
            if key.startswith(head):
                row = txn.get(key)
                fetch = row and FetchEntry(self.scope, unpack_entry(row).key)
                found[key.removeprefix(keys.tokens(self.scope).named)] = (
                    fetch.run(txn, now, budget) if fetch else None
                )
        return EntryChanges(cursors, found)


def row_of(key: str) -> bytes:
    """A removed row no longer says which key it was, since a long key is partly hashed."""
    return keys.named_key(b"", key)
