"""Keeping scopes' keyword indexes level with the core, and reading them."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable
from datetime import datetime
from functools import partial
from itertools import product
from typing import Any, NamedTuple, TypeAlias, TypeVar

from msgspec import Struct

from logmem.search.lazy_store import LazyStore
from logmem_projections import changes, keys
from logmem_projections.events import Scope
from logmem_projections.projection import Cursors, Projection
from logmem_projections.scans import Budget, OverBudget, Transaction, rows_under
from logmem_projections.search import following, indexing, layout
from logmem_projections.search.layout import Head, Table

_T = TypeVar("_T")
OffLoop: TypeAlias = Callable[[Callable[[], Any]], Awaitable[Any]]

_ROWS_ON_THE_LOOP = 3000
_ANY_NUMBER = 2**62
_SLOTS_PER_ROW = 32
_KEPT_SCOPES = 4096
_KEPT_SLOTS = 2_000_000


class Snapshot(NamedTuple):
    """One scope's index at one moment, and the core at that moment or later."""

    core: Transaction
    txn: Transaction
    index: bytes
    head: Head
    table: Table


class _Known(Struct):
    """What this handle remembers of an index.

    Nothing in the scope changed between the cursors `stored` and `checked`. Knowing that spares a
    search both a commit and a second look at other scopes' writes.
    """

    index: bytes
    stored: Cursors | None = None
    checked: Cursors | None = None
    revision: bytes | None = None
    table: Table | None = None
    slots: int = 0


class Keywords:
    def __init__(self, store: LazyStore, core: Projection, off_loop: OffLoop) -> None:
        self.store = store
        self._core = core
        self._off_loop = off_loop
        self._known: OrderedDict[Scope, _Known] = OrderedDict()
        self._swept: Cursors | None = None

    async def catch_up(self, scope: Scope, now: datetime) -> None:
        """Has no deadline of its own: each step is short, commits, and is never done again."""
        known, moment = self._remembered(scope), keys.micros(now)
        stale, cursors = await self._soon(partial(self._stale, scope, known, moment))
        done = 0
        while done < len(stale):
            step = partial(self._step, known.index, scope, stale, done, cursors, moment)
            done = await self._off_loop(partial(self.store.write, step))

    async def read(
        self, scope: Scope, work: Callable[[Snapshot, Budget], _T], *, brief: bool = True
    ) -> _T | None:
        """None if the scope is empty. Work that is not `brief` goes straight to the thread.

        Raises `Rebuilding` if a replay or purge has dropped the index.
        """
        known = self._remembered(scope)

        def in_snapshot(budget: Budget, txn: Transaction) -> _T | None:
            head = layout.head_of(txn, known.index)
            with self._core.rows.read() as core:
                if head is None or head.cursors is None:
                    if following.has_memories(core, scope):
                        raise Rebuilding
                    return None
                if not head.live:
                    return None
                table = self._table(txn, known, head, budget)
                return work(Snapshot(core, txn, known.index, head, table), budget)

        return await self._soon(partial(self._within, in_snapshot), brief=brief)

    async def changed_scopes(self) -> list[Scope]:
        """The indexed scopes that may have changed since the last call."""
        if not self.store.folder.exists():
            return []
        scopes: list[Scope] = await self._off_loop(partial(self.store.read, self._changed_scopes))
        return scopes

    async def _soon(self, work: Callable[[Budget], _T], *, brief: bool = True) -> _T:
        if brief and self.store.is_open:
            try:
                return work(Budget(_ROWS_ON_THE_LOOP))
            except OverBudget:
                pass
        result: _T = await self._off_loop(lambda: work(Budget(_ANY_NUMBER)))
        return result

    def _within(self, work: Callable[[Budget, Transaction], _T], budget: Budget) -> _T:
        return self.store.read(partial(work, budget))

    def _stale(
        self, scope: Scope, known: _Known, now: int, budget: Budget
    ) -> tuple[list[bytes], Cursors]:
        def compare(txn: Transaction) -> tuple[list[bytes], Cursors]:
            head = layout.head_of(txn, known.index) or Head(scope)
            stored = head.cursors
            if stored is not None and stored == known.stored:
                head.cursors = known.checked
            with self._core.rows.read() as core:
                cursors = self._core.cursors(core)
                stale = following.stale_keys(core, txn, known.index, head, cursors, now, budget)
            return stale, cursors, stored

        stale, cursors, stored = self.store.read(compare)
        if not stale:
            known.stored, known.checked = stored, cursors
        return stale, cursors
