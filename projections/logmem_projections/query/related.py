"""What a memory was drawn from, and what was drawn from it."""

from itertools import islice

from logmem_projections.fold import sources
from logmem_projections.format.events import Source
from logmem_projections.format.results import Result
from logmem_projections.query.base import Now, Read
from logmem_projections.query.lookups import Assertions, find
from logmem_projections.rows.types import Item
from logmem_projections.storage.scans import Budget, Transaction

_MOST_LISTED = 1000


class Relatives(Result):
    """`derived` follows chains, so it is what forgetting the memory would withdraw.

    Each list has at most 1,000 memories, and `is_cut` says whether there are more.
    """

    sources: list[Item]
    derived: list[Item]
    is_cut: bool


class Related(Read[Relatives]):
    """Only the memories that are alive and in the scope are listed."""

    target: Source

    def run(self, txn: Transaction, now: Now, budget: Budget) -> Relatives:
        stored = Assertions(self.scope, self.target).run(txn, now, budget)
        cited = (source for _, its_sources, _ in stored for source in its_sources)
        drawn = (
            each
            for item, _, _ in stored
            for each in islice(sources.descendants_of(txn, sources.reference_to(item)), 1, None)
        )
        lists = []
        for references in (cited, drawn):
            found = (find(txn, self.scope, each, now, budget) for each in references)
            by_place = {
                (i.partition, i.offset): i for i in islice(filter(None, found), _MOST_LISTED + 1)
            }
            lists.append([*by_place.values()])
        is_cut = any(len(each) > _MOST_LISTED for each in lists)
        return Relatives(lists[0][:_MOST_LISTED], lists[1][:_MOST_LISTED], is_cut)
