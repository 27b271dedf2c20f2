"""What a copy of a log needs beyond an export: barred ids, and what is still to send."""

from logmem_projections.fold import feedback, horizon, memories, named, sources
from logmem_projections.format.events import (
    Cited,
    Forgotten,
    Improved,
    Remembered,
    Retired,
    Set,
)
from logmem_projections.query.base import Now, Query
from logmem_projections.rows import keys
from logmem_projections.storage.scans import Budget, Transaction

Copied = Remembered | Retired | Improved | Set | Forgotten | Cited


class Barred(Query[list[Forgotten]]):
    """Those of these tombstones whose ids are barred now. A row holds a long id only as a hash."""

    tombstones: list[Forgotten]

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[Forgotten]:
        return [each for each in self.tombstones if _is_barred(txn, each)]


class Lacking(Query[list[bool]]):
    """For each event, whether what it would write is still absent."""

    events: list[Copied]

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[bool]:
        return [_is_lacking(txn, event) for event in self.events]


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
    key = memories.key_by_id(txn, keys.tokens(event.scope).id_key(event.id))
    if isinstance(event, Improved):
        return not key or feedback.find(txn, key, event.feedback_id) is None
    return key is None
