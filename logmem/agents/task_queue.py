"""The order in which one scope's tasks are claimed.

The queue is only a view, kept in this process: it reads the tasks once, and from then on only those
that have changed. A claim is still a compare-and-set on the task itself, so a stale view can cost
a try but never a wrong claim.
"""

import asyncio
from bisect import bisect_left, insort
from datetime import datetime
from heapq import merge
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from logmem.agents.task_records import TASK_PREFIX, task_of
from logmem.api import calls
from logmem.api.memory import Memory
from logmem.api.scoped import backend_of, scope_of_handle
from logmem.runtime.timing import call_begun_at
from logmem_projections.fold.projector import Cursors
from logmem_projections.format.events import Scope
from logmem_projections.query.entry_changes import EntriesSince, row_of
from logmem_projections.rows.types import Entry

_QUEUES_KEPT = 256


class _Slot(NamedTuple):
    """`ready` is when a lease or a delay ends."""

    key: str
    version: int
    rank: int
    since: datetime
    ready: datetime | None
    was_put_back: bool


class TaskQueue:
    def __init__(self) -> None:
        self._bookmark: Cursors | None = None
        self._refreshing = asyncio.Lock()
        self._places: dict[bytes, tuple[list[Any], Any]] = {}
        # Sorted lists of (order, slot): by id, by when they were put back, and by `ready`.
        self._new: list[Any] = []
        self._put_back: list[Any] = []
        self._held: list[Any] = []

    async def refresh(self, mem: Memory) -> None:
        async with self._refreshing:
            read = EntriesSince(scope_of_handle(mem), TASK_PREFIX, self._bookmark)
            changes = await backend_of(mem).read(read, "fresh")
            self._bookmark = None  # Whatever stops this part-way has the next call start over.
            if changes.entries is None:
                with call_begun_at(None):  # Or a very long queue could never be read.
                    await self._read_all(mem)
            for row, entry in (changes.entries or {}).items():
                self._update(row, entry, calls.now(mem))
            self._bookmark = changes.bookmark

    def first(self, count: int, now: datetime) -> list[tuple[str, int]]:
        """The keys and versions of the next open tasks."""
        while self._held and self._held[0][0] <= now:
            self._file(self._held[0][1], now)
        lines = ((slot for _, slot in line) for line in (self._new, self._put_back))
        in_turn = merge(*lines, key=lambda slot: (slot.rank, slot.since))
        return [(slot.key, slot.version) for slot in islice(in_turn, count)]

    def next_opening(self) -> datetime | None:
        return self._held[0][0] if self._held else None

    def drop(self, key: str, version: int) -> None:
        """Pass over this version of a task from now on."""
        if (place := self._places.get(row := row_of(key))) and place[1][1].version == version:
            self._remove(row)

    async def _read_all(self, mem: Memory) -> None:
        for kept in (self._places, self._new, self._put_back, self._held):
            kept.clear()
        how: dict[str, Any] = {"prefix": TASK_PREFIX, "limit": calls.PAGE, "consistency": "local"}
        after = None
        while page := await mem.find_named({"finished": False}, after=after, **how):
            for entry in page:
                self._update(row_of(entry.key), entry, calls.now(mem))
            after = page[-1].key

    def _update(self, row: bytes, entry: Entry | None, now: datetime) -> None:
        self._remove(row)
        if entry and isinstance(entry.value, dict) and entry.value.get("finished") is False:
            task = task_of(entry, now)
            ready = task.lease_ends if task.status == "claimed" else task.not_before
            since, put_back = task.not_before or task.created_at, task.not_before is not None
            self._file(_Slot(entry.key, entry.version, -task.priority, since, ready, put_back), now)

    def _file(self, slot: _Slot, now: datetime) -> None:
        self._remove(row := row_of(slot.key))
        order: Any
        if slot.ready is not None and slot.ready > now:
            line, order = self._held, slot.ready
        elif slot.was_put_back:
            line, order = self._put_back, (slot.rank, slot.since)
        else:
            line, order = self._new, slot.rank
        insort(line, (order, slot))
        self._places[row] = line, (order, slot)

    def _remove(self, row: bytes) -> None:
        if place := self._places.pop(row, None):
            line, filed = place
            del line[bisect_left(line, filed)]


_queues: WeakKeyDictionary[Any, dict[Scope, TaskQueue]] = WeakKeyDictionary()


def queue_of(mem: Memory) -> TaskQueue:
    """Shared, so that making a `Tasks` for each call does not read every task again."""
    # The clock is the open engine's own, so a store that is reopened after a fork starts afresh.
    queues, scope = _queues.setdefault(backend_of(mem).clock, {}), scope_of_handle(mem)
    queue = queues[scope] = queues.pop(scope) if scope in queues else TaskQueue()
    if len(queues) > _QUEUES_KEPT:
        del queues[next(iter(queues))]
    return queue
