"""Each conversation's newest memory.

There are two ways to find them. Reading back in time is quick when the newest conversations are
short, and visiting every conversation is quick when there are few. Both run in step, and the first
to finish answers, so the cost is at most twice that of the better one.
"""

from collections.abc import Generator
from operator import attrgetter
from typing import TypeAlias

from logmem_projections.fold.memories import is_alive
from logmem_projections.query.base import Now, Read
from logmem_projections.query.filters import Filter
from logmem_projections.query.recall import in_order
from logmem_projections.rows import keys
from logmem_projections.rows.types import Item, unpack_item
from logmem_projections.storage.scans import Budget, Transaction, rows_before, streams

_Newest: TypeAlias = dict[tuple[str | None, str | None], Item]
_Search: TypeAlias = Generator[None, None, _Newest]

# Only reading back goes strictly by time, so it gets this many steps first.
_HEAD_START = 256


class NewestOfEach(Read[list[Item]]):
    """For each user and conversation, newest first."""

    kinds: tuple[str, ...]
    limit: int | None

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[Item]:
        back, across = self._reading_back(txn, now, budget), self._visiting(txn, now, budget)
        try:
            for _ in range(_HEAD_START):
                next(back)
            while True:
                next(across)
                next(back)
        except StopIteration as finished:
            found: _Newest = finished.value
        return sorted(found.values(), key=attrgetter("at"), reverse=True)[: self.limit]

    def _reading_back(self, txn: Transaction, now: Now, budget: Budget) -> _Search:
        found: _Newest = {}
        for item in in_order(txn, self.scope, Filter(kinds=self.kinds), False, now, budget):
            _note(found, item)
            if self.limit is not None and len(found) >= self.limit:
                break
            yield
        return found

    def _visiting(self, txn: Transaction, now: Now, budget: Budget) -> _Search:
        found: _Newest = {}
        names = keys.tokens(self.scope)
        user, agent, conversation = names.wanted()
        for prefix in streams(txn.cursor(), keys.MEMORIES + names.namespace, (conversation,)):
            for kind in map(keys.token, self.kinds):
                for stream in streams(txn.cursor(), prefix, (user, agent, kind)):
                    for _, row in budget.limit(rows_before(txn, stream, stream + keys.PAST)):
                        if is_alive(item := unpack_item(row), now()):
                            _note(found, item)
                            break
            budget.spend(4)
            yield
        return found


def _note(found: _Newest, item: Item) -> None:
    owner = item.user, item.conversation
    if item.conversation is not None and (owner not in found or item.at > found[owner].at):
        found[owner] = item
