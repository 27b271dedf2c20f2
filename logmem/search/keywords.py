"""Keeping scopes' keyword indexes level with the core, and reading them.

Any process may extend, rewrite or empty the store at any moment. So a read checks, in its own
snapshot, that the index is level, and a write checks that the index is the one it planned for.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import TypeVar

from logmem.search.lazy_store import LazyStore, OffLoop
from logmem.search.lru import LruCache
from logmem_projections.fold import index_feed
from logmem_projections.fold.projector import Cursors, Projector, reached
from logmem_projections.format.events import Scope
from logmem_projections.rows import keys
from logmem_projections.search import following, indexing, layout
from logmem_projections.search.following import Plan
from logmem_projections.search.layout import Head, Snapshot, Table
from logmem_projections.storage.scans import Budget, OverBudget, Transaction, rows_under

_T = TypeVar("_T")

_ROWS_ON_THE_LOOP = 2000
_ANY_NUMBER = 2**62
_SLOTS_PER_ROW = 64
_KEPT_SCOPES = 16_384
_KEPT_TABLE_BYTES = 128 * 2**20


class _Behind(Exception):
    """The index lacks something that the read must see."""


class _Known:
    """What this handle remembers of an index.

    `level` says that the index at some revision was seen to be good up to some cursors. That
    spares a search both a commit and a second look at other scopes' writes.
    """

    def __init__(self, scope: Scope, log_id: str) -> None:
        self.scope = scope
        self.index = layout.index_of(keys.tokens(scope)[:4], log_id)
        self.catching_up = asyncio.Lock()
        self.level: tuple[bytes, Cursors] | None = None

    def head(self, txn: Transaction) -> Head:
        head, level = layout.head_of(txn, self.index, self.scope), self.level
        if level is not None and level[0] == head.revision:
            head.cursors = level[1]
        return head


class Keywords:
    def __init__(self, store: LazyStore, core: Projector, off_loop: OffLoop) -> None:
        self._store = store
        self._core = core
        self._off_loop = off_loop
        self._log_id = core.source.header.id
        self._known: LruCache[Scope, _Known] = LruCache(_KEPT_SCOPES)
        self._tables: LruCache[bytes, tuple[bytes, Table]] = LruCache(_KEPT_TABLE_BYTES)

    def cursors(self) -> Cursors:
        with self._core.rows.read() as core:
            return self._core.cursors(core)

    async def read(
        self,
        scope: Scope,
        now: datetime,
        work: Callable[[Snapshot, Budget], _T],
        *,
        brief: bool = True,
    ) -> _T | None:
        """Run `work` on an index that has all that the core has now. None if the scope is empty.

        Work that is not `brief` goes straight to the search thread.
        """
        known, moment, target = self._remembered(scope), keys.micros(now), self.cursors()
        while True:
            with suppress(_Behind):
                return await self._soon(partial(self._read, known, target, moment, work), brief)
            # A core that is being rebuilt may have gone back.
            target = tuple(map(min, target, await self.catch_up(scope, now)))

    async def catch_up(self, scope: Scope, now: datetime, *, thorough: bool = False) -> Cursors:
        """Has no deadline of its own: each step is short, commits, and is never done again.

        A `thorough` one compares every memory, and does not trust the core's record of changes.
        """
        known, moment = self._remembered(scope), keys.micros(now)
        async with known.catching_up:
            while True:
                with suppress(indexing.Overtaken):
                    plan = await self._soon(partial(self._plan, known, moment, thorough), True)
                    while plan.done < len(plan.stale):
                        step = partial(self._step, known.index, plan, moment)
                        plan = await self._off_loop(partial(self._store.write, step))
                    known.level = plan.revision, plan.cursors
                    return plan.cursors

    async def indexed_scopes(self, changed_since: Cursors | None = None) -> list[Scope]:
        """May list scopes that have not changed, but never leaves out one that has."""
        scopes = partial(self._indexed_scopes, changed_since)
        return await self._off_loop(
            lambda: self._store.read(scopes) if self._store.open_if_present() else []
        )

    def live_rows(self, scopes: list[Scope], txn: Transaction) -> Iterable[tuple[bytes, bytes]]:
        """The rows of these scopes' indexes. An empty one goes, since its head names its scope."""
        indexes = [_Known(scope, self._log_id) for scope in scopes]
        kept = {known.index for known in indexes if known.head(txn).live}
        return (row for row in txn.cursor().iternext() if layout.index_in(row[0]) in kept)

    def _remembered(self, scope: Scope) -> _Known:
        return self._known.get(scope) or self._known.put(scope, _Known(scope, self._log_id), 1)

    async def _soon(self, work: Callable[[Budget, Transaction], _T], brief: bool) -> _T:
        if brief and self._store.is_open:
            with suppress(OverBudget):
                return self._store.read(partial(work, Budget(_ROWS_ON_THE_LOOP)))
        return await self._off_loop(partial(self._store.read, partial(work, Budget(_ANY_NUMBER))))

    def _read(
        self,
        known: _Known,
        target: Cursors,
        now: int,
        work: Callable[[Snapshot, Budget], _T],
        budget: Budget,
        txn: Transaction,
    ) -> _T | None:
        head = known.head(txn)
        if head.cursors is None or not reached(head.cursors, target):
            raise _Behind
        if head.next_expiry is not None and head.next_expiry <= now:
            raise _Behind
        if not head.live:
            return None
        copy = self._tables.get(known.index)
        if copy is None or copy[0] != head.revision:
            budget.spend(head.slots // _SLOTS_PER_ROW)
            table = Table(txn, known.index)
            copy = self._tables.put(known.index, (head.revision, table), table.size)
        with self._core.rows.read() as core:
            return work(Snapshot(core, txn, known.index, head, copy[1]), budget)

    def _plan(
        self, known: _Known, now: int, thorough: bool, budget: Budget, txn: Transaction
    ) -> Plan:
        head = known.head(txn)
        if thorough:
            head.cursors = None
        with self._core.rows.read() as core:
            cursors = self._core.cursors(core)
            stale = following.stale_keys(core, txn, known.index, head, cursors, now, budget)
        return Plan(known.scope, head.revision, cursors, stale)

    def _step(self, index: bytes, plan: Plan, now: int, txn: Transaction) -> Plan:
        with self._core.rows.read() as core:
            return indexing.update(txn, core, index, plan, now)

    def _indexed_scopes(self, since: Cursors | None, txn: Transaction) -> list[Scope]:
        with self._core.rows.read() as core:
            changed = since and index_feed.between(core, since, self._core.cursors(core), b"")
        if isinstance(changed, set):
            indexes = [layout.index_of(n, self._log_id) for n in following.scopes_holding(changed)]
            heads = [txn.get(layout.HEADS + index) for index in indexes]
        else:
            heads = [row for _, row in rows_under(txn, layout.HEADS)]
        return [layout.unpack_head(row).scope for row in heads if row]
