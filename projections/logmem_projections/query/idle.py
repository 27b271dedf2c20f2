"""Sessions that are past their idle deadline, and that the sweeper has not yet ended.

The deadline is a reserved key in the session's scope, which expires when the session does. Its
value is the idle time in seconds. A message from a writer that knows no deadline moves it too, by
coming before it. Until the sweeper logs their tombstones, reads see the messages through a mask.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import islice, takewhile
from operator import attrgetter
from typing import cast

from msgspec import Struct
from msgspec.structs import replace

from logmem_projections.fold import clears, named, sources
from logmem_projections.format.events import Scope, Source
from logmem_projections.query.base import Now, Query, Read
from logmem_projections.rows import keys
from logmem_projections.rows.types import Item, NamedRow, scope_of, unpack_item, unpack_named
from logmem_projections.storage.scans import (
    Budget,
    Masked,
    Transaction,
    rows_before,
    rows_under,
    streams,
)

SESSION_KINDS = ("message", "session")
_EVERY_OFFSET = 2**63


class Idle(Struct):
    """A deadline that has passed. It ends `messages`, unless later ones have `moved` it."""

    key: NamedRow
    messages: list[Source]
    moved: datetime | None


class Deadlines(Query[list[Idle]]):
    hides_idle = False
    by: datetime
    limit: int

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[Idle]:
        return [_idle(txn, row, self.by, budget) for row in islice(_due(txn, self.by), self.limit)]


class IdleMessages(Read[list[list[Source]]]):
    """Those of each such session in the scope."""

    hides_idle = False

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[list[Source]]:
        due = (row for row in budget.limit(_due(txn, now())) if self.scope.covers(row.scope))
        return [ended for row in due if (ended := _idle(txn, row, now(), budget).messages)]


def next_deadline(txn: Transaction) -> bytes | None:
    """As a time key."""
    cursor = txn.cursor()
    is_there = cursor.set_range(keys.IDLING) and cursor.key().startswith(keys.IDLING)
    return cursor.key()[1 : 1 + keys.OFFSET.size] if is_there else None


def masked(txn: Transaction, deadline: bytes | None, now: Now) -> Transaction:
    """The rows as reads must see them, given the `next_deadline`."""
    if deadline is None or deadline > keys.time_key(now()):
        return txn
    return cast(Transaction, Masked(txn, _Mask(txn, now()).row))


def has_idled(txn: Transaction, item: Item, now: datetime) -> bool:
    return item.offset < _ended_below(txn, scope_of(item), item.kind, now)


class _Mask(clears.Stale):
    def __init__(self, txn: Transaction, now: datetime) -> None:
        super().__init__(txn, [])
        self._now = now

    def _cutoff(self, scope: Scope, kind: str | None, partition: int) -> int:
        return _ended_below(self._txn, scope, kind, self._now)


def _ended_below(txn: Transaction, scope: Scope, kind: str | None, now: datetime) -> int:
    if scope.conversation is None or kind not in SESSION_KINDS:
        return 0
    # A session with no agent holds the messages of all of its user's agents.
    rows = (
        named.row_for(txn, each, named.IDLE_KEY)[1] for each in {scope, replace(scope, agent=None)}
    )
    return max((_standing(txn, row, now)[0] for row in rows if row), default=0)


def _standing(txn: Transaction, row: NamedRow, now: datetime) -> tuple[int, datetime | None]:
    """The offset below which the session's messages have ended, or else its present deadline."""
    if (deadline := row.expires) is None or deadline > now:
        return 0, deadline
    span, later = _span(row), list[Item]()
    for stream in _streams(txn, row.scope):
        later += takewhile(lambda item: item.at > row.at, _newest_first(txn, stream))
    for item in sorted(later, key=attrgetter("offset")):
        if item.at >= deadline:
            return item.offset, None
        deadline = max(deadline, item.at + span)
    return (_EVERY_OFFSET, None) if deadline <= now else (0, deadline)


def _span(row: NamedRow) -> timedelta:
    """Any client can have written the value, and a century keeps every sum within range."""
    is_usable = type(row.value) in (int, float) and 0 < row.value < 3e9
    return timedelta(seconds=row.value if is_usable else 0)


def _idle(txn: Transaction, row: NamedRow, now: datetime, budget: Budget) -> Idle:
    cutoff, moved = _standing(txn, row, now)
    items = (i for each in _streams(txn, row.scope) if cutoff for i in _newest_first(txn, each))
    ended = [sources.reference_to(item) for item in budget.limit(items) if item.offset < cutoff]
    return Idle(row, ended, moved)


def _due(txn: Transaction, now: datetime) -> Iterator[NamedRow]:
    end = keys.IDLING + keys.time_key(now) + keys.PAST
    for key, _ in takewhile((end,).__gt__, rows_under(txn, keys.IDLING)):
        if row := txn.get(key[1 + keys.OFFSET.size :]):
            yield unpack_named(row)


def _streams(txn: Transaction, scope: Scope) -> Iterator[bytes]:
    names = keys.tokens(scope)
    prefix = keys.MEMORIES + names.namespace + names.conversation + names.user
    for kind in SESSION_KINDS if scope.conversation else ():
        yield from streams(txn.cursor(), prefix, (names.wanted()[1], keys.token(kind)))


def _newest_first(txn: Transaction, stream: bytes) -> Iterator[Item]:
    return (unpack_item(row) for _, row in rows_before(txn, stream, stream + keys.PAST))
