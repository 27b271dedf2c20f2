"""What a retention policy ends. It is expiry, so the sweeper logs it and nothing is withdrawn.

The walk goes through the tables in the order of their keys, so it can stop and resume at any key.
"""

import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from itertools import groupby, islice
from typing import NamedTuple

from msgspec import MsgspecError, Struct, msgpack

from logmem_projections.fold import activity, memories, sources
from logmem_projections.fold.usage import RECEIPTS
from logmem_projections.format import checkpoints
from logmem_projections.format.checkpoints import CHAT, CHUNKS, ROWS, WRITES, Row, key_for
from logmem_projections.format.events import Scope, Source
from logmem_projections.format.results import Result
from logmem_projections.query.base import Now, Query, Read
from logmem_projections.query.idle import SESSION_KINDS
from logmem_projections.query.store_wide import Retention, limit_for
from logmem_projections.rows import keys
from logmem_projections.rows.keys import ABSENT, PAST
from logmem_projections.rows.types import NamedRow, unpack_item, unpack_named
from logmem_projections.storage.scans import Budget, Transaction, rows_before, rows_under, streams

_FINDS_PER_PAGE = 400


class Overdue(Result):
    """How many memories of each kind, sessions and threads, checkpoints and receipts would end."""

    kinds: dict[str, int]
    idle_sessions: int
    checkpoints: int
    receipts: int

    def __bool__(self) -> bool:
        return any((*self.kinds.values(), self.idle_sessions, self.checkpoints, self.receipts))


class _Find(NamedTuple):
    """One step of the walk. `ends` is empty where it found only data that is young enough."""

    resume: bytes
    rule: tuple[str, ...] = ()
    ends: Sequence[Source | NamedRow] = ()
    number: int = 1


class WouldEnd(Read[Overdue]):
    policy: Retention

    def run(self, txn: Transaction, now: Now, budget: Budget) -> Overdue:
        counts = Counter[tuple[str, ...]]()
        for find in _Walk(txn, self.scope, self.policy, now(), b"", budget).finds():
            counts[find.rule] += find.number
        kinds = {kind: counts["kinds", kind] for kind in self.policy.kinds}
        return Overdue(kinds, *(counts[name,] for name in Overdue.__struct_fields__[1:]))


class ToEnd(Query[tuple[list[Source | NamedRow], bytes | None]]):
    """A page of what the policy ends, and where the next page starts."""

    scope: Scope
    policy: Retention
    after: bytes

    def run(
        self, txn: Transaction, now: Now, budget: Budget
    ) -> tuple[list[Source | NamedRow], bytes | None]:
        walk = _Walk(txn, self.scope, self.policy, now(), self.after, budget)
        page = list(islice(walk.finds(), _FINDS_PER_PAGE))
        resume = page[-1].resume if len(page) == _FINDS_PER_PAGE else None
        return [each for find in page for each in find.ends], resume


class _Walk(Struct):
    txn: Transaction
    scope: Scope
    policy: Retention
    now: datetime
    after: bytes
    budget: Budget

    def finds(self) -> Iterator[_Find]:
        policy = self.policy
        if policy.kinds:
            yield from self._by_kind(keys.BY_AGENT, 2)
        if policy.idle_sessions:
            yield from map(self._session, self._streams(keys.MEMORIES, 2))
        if policy.receipts or policy.checkpoints or policy.idle_sessions:
            for owner in self._streams(keys.NAMED, 3):
                yield from self._receipts(owner) if policy.receipts else ()
                yield from (
                    self._threads(owner) if policy.checkpoints or policy.idle_sessions else ()
                )
                yield _Find(owner + PAST)
        if policy.kinds:
            yield from self._by_kind(keys.BY_AGE, 1)
            yield from self._by_kind(keys.ACTIVITY, 1)

    def _by_kind(self, table: bytes, tokens: int) -> Iterator[_Find]:
        for stream in self._streams(table, tokens):
            for key, row in (self._active if table == keys.ACTIVITY else self._rows)(stream):
                item = memories.item_at(self.txn, row)
                kind = limit_for(self.policy, item.kind)
                if kind is None or not self._is_past(item.at, self.policy.kinds[kind]):
                    break
                # Versions come from their own table, which has the old ones too, and no retirement.
                if memories.is_alive(item, self.now) and bool(item.key) == (table == keys.BY_AGE):
                    yield _Find(key, ("kinds", kind), [sources.reference_to(item)])
            yield _Find(stream + PAST)

    def _session(self, prefix: bytes) -> _Find:
        """`prefix` names a conversation and a user."""
        txn, limit, messages = self.txn, self.policy.idle_sessions, []
        if keys.split_tokens(prefix)[1] != ABSENT:
            for stream in streams(txn.cursor(), prefix, (None, None)):
                for _, row in rows_before(txn, stream, stream + PAST):
                    self.budget.spend(1)
                    kind = (item := unpack_item(row)).kind or ""
                    if kind not in SESSION_KINDS and not kind.startswith("message:"):
                        break
                    if not self._is_past(item.at, limit):
                        return _Find(prefix + PAST)
                    messages.append(sources.reference_to(item))
        return _Find(prefix + PAST, ("idle_sessions",), messages, bool(messages))

    def _receipts(self, owner: bytes) -> Iterator[_Find]:
        for key, packed in self._rows(owner + RECEIPTS.encode()):
            is_past = self._is_past((row := unpack_named(packed)).at, self.policy.receipts)
            yield _Find(key, ("receipts",), [row]) if is_past else _Find(key)

    def _threads(self, owner: bytes) -> Iterator[_Find]:
        rows = (unpack_named(row) for _, row in self._rows(owner + ROWS.encode()))
        for name, of_thread in groupby(rows, lambda row: row.key[len(ROWS) :].partition(".")[0]):
            stored, resume = list(of_thread), f"{ROWS}{name}.".encode()
            try:
                found = self._thread(owner, name, stored)
            except (TypeError, ValueError, KeyError, zlib.error, MsgspecError):
                found = _Find(b"")  # They are someone's own keys, or cannot be read here.
            yield found._replace(resume=owner + resume + PAST)

    def _thread(self, owner: bytes, name: str, stored: list[NamedRow]) -> _Find:
        def under(prefix: str) -> list[NamedRow]:
            rows = rows_under(self.txn, owner + prefix.encode())
            return [unpack_named(row) for _, row in self.budget.limit(rows)]

        if all(self._is_past(row.at, self.policy.idle_sessions) for row in stored):
            checkpoints.unpack_row(stored[0].value)
            rest = [row for root in (CHAT, CHUNKS, WRITES) for row in under(f"{root}{name}.")]
            return _Find(b"", ("idle_sessions",), rest + stored)
        is_old = [self._is_past(row.at, self.policy.checkpoints) for row in stored]
        if len(stored) == 1 or not any(is_old):
            return _Find(b"")
        rows = [checkpoints.unpack_row(row.value) for row in stored]
        young = [row for row, old in zip(rows, is_old, strict=True) if not old]
        if not (doomed := {row.place for row in checkpoints.superseded(rows, young, _deltas_of)}):
            return _Find(b"")
        writes = {r.place: {w.key: w.value for w in under(key_for(WRITES, *r.place))} for r in rows}
        names = (key for some in checkpoints.keys_to_delete(rows, doomed, writes) for key in some)
        held = filter(None, (self.txn.get(keys.named_key(owner, key)) for key in names))
        return _Find(b"", ("checkpoints",), [*map(unpack_named, held)], len(doomed))

    def _streams(self, table: bytes, tokens: int) -> Iterator[bytes]:
        prefix, start = table + keys.token(self.scope.namespace), self.after
        if table == keys.ACTIVITY and start.startswith(prefix):
            # The entries that are left may stand behind the very row that the walk stopped at.
            start = start[: keys.past_tokens(start, len(prefix), tokens)]
        for stream in streams(self.txn.cursor(), prefix, (None,) * tokens, start):
            self.budget.spend(4)
            yield stream

    def _rows(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        for row in rows_under(self.txn, prefix, max(prefix, self.after + b"\x00")):
            self.budget.spend(1)
            yield row

    def _active(self, stream: bytes) -> Iterator[tuple[bytes, bytes]]:
        for row in activity.entries_after(self.txn, stream, self.after):
            self.budget.spend(1)
            yield row

    def _is_past(self, at: datetime, limit: timedelta | None) -> bool:
        return limit is not None and self.now - at >= limit


def _deltas_of(row: Row) -> list[str]:
    """An earlier release did not note them, and LangGraph's usual serializer is MessagePack."""
    if row.deltas is not None:
        return row.deltas
    if {row.shell[0], row.metadata[0]} != {"msgpack"}:
        raise ValueError
    return checkpoints.deltas_in(msgpack.decode(row.shell[1]), msgpack.decode(row.metadata[1]))
