"""A session's messages in the order in which they are shown.

That is the order of the log, but for a message that has a `before`, such as a summary. It stands
just ahead of the message that was named last there, even once that one has gone. The names before
the last are that message's own `before`, so a message can go ahead of another summary too.
"""

from logmem_projections.fold import memories
from logmem_projections.format.events import Source
from logmem_projections.query.base import Now
from logmem_projections.query.recall import Recent
from logmem_projections.rows import keys
from logmem_projections.rows.types import Item
from logmem_projections.storage.scans import Budget, Transaction, rows_under


class Transcript(Recent):
    """The last `limit` of a conversation, the last first."""

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[Item]:
        names, limit = keys.tokens(self.scope), self.limit
        prefix = keys.PLACES + keys.MEMORIES + names.namespace + names.conversation
        rows = budget.limit(rows_under(txn, prefix + (names.wanted()[0] or b"")))
        placed = {
            int.from_bytes(k[-keys.OFFSET.size :]): memories.unpack_sources(v) for k, v in rows
        }
        # Each of those may be among the newest in the log, and not among the last that are shown.
        read = Recent(self.scope, self.filter, limit and limit + len(placed))
        items = read.run(txn, now, budget)
        if placed:
            items.sort(key=lambda i: order_of(placed.get(i.offset, []), i.offset), reverse=True)
        return items[:limit]


def order_of(before: list[Source], offset: int) -> bytes:
    """These sort as the messages are shown. An ordinary message's begins with its own offset."""
    path = [*(each.offset for each in before), offset]
    return b"".join(map(keys.OFFSET.pack, path)) + keys.PAST
