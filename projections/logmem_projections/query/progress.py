"""How far a projection has got, and what it could not fold."""

from itertools import islice

from msgspec import Struct

from logmem_projections.fold import custom, memories, outcomes, projector
from logmem_projections.fold.projector import Cursors
from logmem_projections.format.events import Format, Scope
from logmem_projections.query.base import Now, Query, Read
from logmem_projections.rows import keys
from logmem_projections.storage.generation import Transactional
from logmem_projections.storage.scans import Budget, Transaction, rows_under

_SET_ASIDE_SHOWN = 20


class SetAside(Struct):
    partition: int
    offset: int
    reason: str


class Summary(Struct):
    source: projector.Source
    cursors: Cursors
    set_aside: int
    set_aside_records: list[SetAside]
    halted: str | None


class FoldedUpTo(Query[Cursors]):
    hides_idle = False

    def run(self, txn: Transaction, now: Now, budget: Budget) -> Cursors:
        return projector.stored_cursors(txn) or ()


class Bookmark(Read[Cursors]):
    """The present place in the log, for a later `ClearedSince` or a retry.

    On a sharded log it is that of the scope's own shard, unless it is `wide`.
    """

    wide: bool = False

    def run(self, txn: Transaction, now: Now, budget: Budget) -> Cursors:
        return projector.stored_cursors(txn) or ()


class ClearedSince(Read[bool]):
    """Whether a `forget_all` has reached this exact scope since a bookmark, in any partition."""

    bookmark: Cursors

    def run(self, txn: Transaction, now: Now, budget: Budget) -> bool:
        places = enumerate(self.bookmark)
        return any(memories.cleared_since(txn, self.scope, None, *place) for place in places)


def summary(rows: Transactional) -> Summary | None:
    """None for a projection that is empty."""
    with rows.read() as txn:
        source = projector.source_of(txn)
        if source is None:
            return None
        records = islice(projector.set_aside_records(txn), _SET_ASIDE_SHOWN)
        return Summary(
            source,
            projector.stored_cursors(txn) or (),
            projector.set_aside_count(txn),
            [SetAside(*position, reason) for position, reason in records],
            custom.halt_of(txn),
        )


class LogFormat(Query[Format]):
    """The newest format with which an upgrade has marked every partition."""

    partitions: int

    def run(self, txn: Transaction, now: Now, budget: Budget) -> Format:
        return _format_in(txn, self.partitions)


class ClearedAfter(Query[tuple[bool, Cursors]]):
    """Whether any of these memories could have come and gone unnoticed since `cursors`.

    Each is its scope, kind and partition, and whether its tombstone can lapse. The answer comes
    with the present cursors.
    """

    memories: list[tuple[Scope, str | None, int, bool]]
    cursors: Cursors

    def run(self, txn: Transaction, now: Now, budget: Budget) -> tuple[bool, Cursors]:
        cleared = any(
            memories.cleared_since(txn, scope, kind, partition, self.cursors[partition])
            or (lapses and outcomes.purged_twice_since(txn, partition, self.cursors[partition]))
            for scope, kind, partition, lapses in self.memories
        )
        return cleared, projector.stored_cursors(txn) or self.cursors


def format_of(rows: Transactional, partitions: int) -> Format:
    with rows.read() as txn:
        return _format_in(txn, partitions)


def _format_in(txn: Transaction, partitions: int) -> Format:
    marks = [mark for _, mark in rows_under(txn, keys.UPGRADES)]
    return 1 if len(marks) < partitions else 3 if all(marks) else 2
