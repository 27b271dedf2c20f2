"""The daemon's jobs on a sharded log, for all the shards or for those that its group gives it."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from logmem import Memory, admin
from logmem.admin import inspection, snapshots
from logmem.admin.erasure import age_of
from logmem.agents.consolidation.batches import Consolidated
from logmem.agents.consolidation.consolidator import Consolidator, ShardConsolidator
from logmem.engine.engine import Engine
from logmem.shards import control
from logmem.shards.control import CONTROL
from logmem.shards.group import Group, Joining
from logmem.shards.router import Router
from logmem.shards.shard_set import for_each
from logmem.shards.warmer import ShardWarmer
from logmem_projections.errors import Corrupt, LogMismatch
from logmem_projections.fold.projector import Cursors
from logmem_projections.format.events import Scope

# So an idle daemon costs the same however many shards it has.
_OBSERVED_AT_ONCE = 4


class Sharded:
    def __init__(self, router: Router, joining: Joining | None, snapshot: Path | None) -> None:
        self.router = router
        cache = self._cache = router.cache
        if snapshot is not None:
            cache.seed = partial(snapshots.seed, snapshot, router.control.log.header.id)
        self.warmer = ShardWarmer(cache)
        self.group = None if joining is None else Group(cache, self.warmer, joining)
        # Under a budget, a daemon opens shards as a worker does: when they are asked for.
        if joining is None and router.options.disk_budget is None:
            self.warmer.keep(range(cache.count))
        self._has_caught_up = False
        self._statuses: dict[int, admin.Status] = {}
        self._turns = deque(range(cache.count))
        self._indexed: dict[Engine, Cursors] = {}
        self._consolidators: dict[Engine, Consolidator] = {}

    def jobs(self) -> list[Awaitable[object]]:
        return [self.warmer.run(), *([self.group.run()] if self.group else [])]

    @property
    def hindrance(self) -> str | None:
        """Only until it first has all its shards. Later ones are others' until they catch up."""
        if self.group is not None and self.group.placement is None:
            return "joining the group"
        self._has_caught_up |= self.warmer.cold <= self.warmer.broken
        return None if self._has_caught_up else "catching up with its shards"

    @property
    def broken(self) -> set[int]:
        """The shards here that need an operator."""
        errors = {n: engine.follower.error for n, engine in self._cache.engines().items()}
        stuck = {n for n, error in errors.items() if isinstance(error, Corrupt | LogMismatch)}
        return stuck | self.warmer.broken | self._cache.last_copies

    async def statuses(self) -> list[admin.Status]:
        """Of the open shards. New ones are looked at now, and the others in turn."""
        engines = self._cache.engines()
        due = [number for number in engines if number not in self._statuses]
        for _ in self._turns.copy():
            if len(due) < min(_OBSERVED_AT_ONCE, len(engines)):
                self._turns.rotate(-1)
                due += [self._turns[-1]] * (self._turns[-1] in engines.keys() - due)
        status_of = partial(inspection.status_of, is_routine=True)
        found = await asyncio.gather(*(self._on(number, status_of) for number in due))
        known = self._statuses | dict(zip(due, found, strict=True))
        self._statuses = {n: status for n in engines if (status := known.get(n))}
        return [*self._statuses.values()]

    async def refresh_indexes(self) -> None:
        engines = self._cache.engines()
        self._indexed = {e: self._indexed.get(e, ()) for e in engines.values()}

        async def refresh(number: int) -> None:
            if self._indexed[engines[number]] != (cursors := engines[number].follower.cursors):
                await self._on(number, lambda engine: engine.indexes.refresh())
                self._indexed[engines[number]] = cursors

        await for_each(engines, refresh)

    async def purge(
        self, every: float, trim_history: float | None, report: Callable[[admin.Purged], None]
    ) -> None:
        """Each shard whose last purge, on any host, is that long ago."""
        router, numbers = self.router, self._duties()

        async def purge_if_due(number: int) -> None:
            last = (await control.purges(router.control, "fresh")).get(number)
            is_due = last is None or router.now() - last.at >= timedelta(seconds=every)
            if is_due and max(number, 0) in self._duties():
                async with self._cache.borrowed(number) as engine:
                    report(await router.cache.purge(number, engine, age_of(trim_history), None))

        await for_each([CONTROL] * (0 in numbers) + [*numbers], purge_if_due)

    async def consolidate(
        self, namespace: str, model: Callable[..., Any], steering: Mapping[str, Any]
    ) -> Consolidated:
        total, open_ones = Consolidated(), self._cache.engines().values()
        self._consolidators = {e: c for e, c in self._consolidators.items() if e in open_ones}

        async def run(number: int) -> None:
            async with self._cache.borrowed(number) as engine:
                if engine not in self._consolidators:
                    mem = Memory(engine, Scope(namespace))
                    self._consolidators[engine] = ShardConsolidator(mem, model, **steering)
                done = await self._consolidators[engine].run()
            for name in Consolidated.__struct_fields__:
                if isinstance(count := getattr(done, name), int):
                    setattr(total, name, getattr(total, name) + count)
            total.error = total.error or done.error

        await for_each(self._duties(), run)
        return total

    def _duties(self) -> Sequence[int]:
        if self.group is None:
            return range(self._cache.count)
        return [number for number in self.group.first_for if self._cache.is_warm(number)]

    async def _on(self, number: int, work: Callable[[Engine], Awaitable[Any]]) -> Any:
        """Nothing, if the shard has gone. It does not count as a use."""
        if not self._cache.is_warm(number):
            return None
        with self._cache.visited(number) as engine:
            return await work(engine)
