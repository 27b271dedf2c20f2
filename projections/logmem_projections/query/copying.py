"""What a copy of a log needs beyond an export: barred ids, and sources that have ended."""

from itertools import islice

from logmem_projections.fold import feedback, horizon, memories, named, sources
from logmem_projections.format.events import (
    Cited,
    Forgotten,
    Improved,
    Remembered,
    Retired,
    Set,
    Source,
)
from logmem_projections.query.base import Now, Query, Read
from logmem_projections.rows import keys
from logmem_projections.rows.types import Item
from logmem_projections.storage.scans import Budget, Transaction, rows_under

Copied = Remembered | Retired | Improved | Set | Forgotten | Cited

_PAGE_ROWS = 200


class Barred(Query[list[Forgotten]]):
    """Those of these tombstones whose ids are barred now. A row holds a long id only as a hash."""

    tombstones: list[Forgotten]

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[Forgotten]:
        return [each for each in self.tombstones if _is_barred(txn, each)]


class EndedLinks(Query[tuple[list[tuple[Source, Source]], bytes | None]]):
    """A page of the ended memories that a chain of sources runs through, each with a source."""

    after: bytes

    def run(
        self, txn: Transaction, now: Now, budget: Budget
    ) -> tuple[list[tuple[Source, Source]], bytes | None]:
        page = list(islice(rows_under(txn, keys.CITED_IDS, self.after or None), _PAGE_ROWS))
        links = [
            (ended, source)
            for source in (sources.unpack_source(row) for _, row in page)
            for ended in budget.limit(sources.dependents_of(txn, source))
            if _alive(txn, ended, now) is None
            and not sources.is_forgotten(txn, ended)
            and any(_alive(txn, each, now) for each in sources.descendants_of(txn, ended))
        ]
        return links, page[-1][0] + b"\x00" if page else None


class PlaceForEnded(Read[int]):
    """An offset in `partition` that holds no memory, and that no clear of the scope has passed.

    A copy clears only users and namespaces, and logs a spare record after each such clear.
    """

    partition: int

    def run(self, txn: Transaction, now: Now, budget: Budget) -> int:
        names, here = keys.tokens(self.scope), keys.PARTITION.pack(self.partition)
        heads = (keys.FORGET_ALLS + names.namespace + user for user in (names.user, keys.ABSENT))
        marks = filter(None, (txn.get(head + keys.ABSENT * 3 + here) for head in heads))
        return max((keys.OFFSET.unpack(mark)[0] + 1 for mark in marks), default=0)


class Lacking(Query[list[bool]]):
    """For each event, whether what it would write is still absent."""

    events: list[Copied]

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[bool]:
        return [_is_lacking(txn, event) for event in self.events]


def _alive(txn: Transaction, reference: Source, now: Now) -> Item | None:
    item = memories.by_exact_id(txn, reference.scope, reference.id)[1]
    is_it = item and item.offset == reference.offset and memories.is_alive(item, now())
    return item if is_it else None


def _is_barred(txn: Transaction, tombstone: Forgotten) -> bool:
    id_key = keys.tokens(tombstone.scope).id_key(tombstone.id)
    return txn.get(id_key) == memories.BARRED and not horizon.has_lapsed(txn, id_key)


def _is_lacking(txn: Transaction, event: Copied) -> bool:
    if isinstance(event, Set):
        return named.row_for(txn, event.scope, event.key)[1] is None
    if isinstance(event, Cited):
        linked = sources.dependents_of(txn, event.sources[0])
        ended = event.scope, event.id, event.target
        return ended not in ((each.scope, each.id, each.offset) for each in linked)
    key = txn.get(keys.tokens(event.scope).id_key(event.id))
    if isinstance(event, Improved):
        return not key or feedback.find(txn, key, event.feedback_id) is None
    return key is None
