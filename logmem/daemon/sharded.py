"""The daemon's jobs on a sharded log, for all the shards or for those that its group gives it."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from logmem import Memory, admin
from logmem.admin import inspection, snapshots
from logmem.admin.erasure import age_of
from logmem.agents.consolidation.consolidator import Consolidator, ShardConsolidator
from logmem.agents.consolidation.conversation import Consolidated
from logmem.engine.engine import Engine
from logmem.shards import control
from logmem.shards.control import CONTROL
from logmem.shards.group import Group, Joining
from logmem.shards.keeper import Keeper
from logmem.shards.router import Router
from logmem_projections.fold.projector import Cursors
from logmem_projections.format.events import Scope

# So an idle daemon costs the same however many shards it has.
_OBSERVED_AT_ONCE = 4


class Sharded:
    def __init__(self, router: Router, joining: Joining | None, snapshot: Path | None) -> None:
        self.router = router
        holdings = self._holdings = router.holdings
        if snapshot is not None:
            holdings.seed = partial(snapshots.seed, snapshot, router.control.log.header.id)
        self.keeper = Keeper(holdings)
        self.group = None if joining is None else Group(holdings, self.keeper, joining)
        # Under a budget, a daemon opens shards as a worker does: when they are asked for.
        if joining is None and router.options.disk_budget is None:
            self.keeper.keep(range(holdings.count))
        self._has_caught_up = False
        self._statuses: dict[int, admin.Status] = {}
        self._turns = deque(range(holdings.count))
        self._indexed: dict[Engine, Cursors] = {}
        self._consolidators: dict[Engine, Consolidator] = {}

    def jobs(self) -> list[Awaitable[object]]:
        return [self.keeper.run(), *([self.group.run()] if self.group else [])]

    @property
    def hindrance(self) -> str | None:
        """Only until it first has all its shards. Later ones are others' until they catch up."""
        if self.group is not None and self.group.placement is None:
            return "joining the group"
        self._has_caught_up |= not self.keeper.cold
        return None if self._has_caught_up else "catching up with its shards"

    async def statuses(self) -> list[admin.Status]:
        """Of the open shards. New ones are looked at now, and the others in turn."""
        engines = self._holdings.engines()
        due = [number for number in engines if number not in self._statuses]
        for _ in self._turns.copy():
            if len(due) < min(_OBSERVED_AT_ONCE, len(engines)):
                self._turns.rotate(-1)
                due += [self._turns[-1]] * (self._turns[-1] in engines.keys() - due)
        found = await asyncio.gather(*(self._on(number, inspection.status_of) for number in due))
        known = self._statuses | dict(zip(due, found, strict=True))
        self._statuses = {n: status for n in engines if (status := known.get(n))}
        return [*self._statuses.values()]

    async def refresh_indexes(self) -> None:
        engines = self._holdings.engines()
        self._indexed = {e: self._indexed.get(e, ()) for e in engines.values()}
        for number, engine in engines.items():
            if self._indexed[engine] != (cursors := engine.follower.cursors):
                await self._on(number, lambda engine: engine.indexes.refresh())
                self._indexed[engine] = cursors

    async def purge(self, every: float, trim_history: float | None) -> list[admin.Purged]:
        """Each shard whose last purge, on any host, is that long ago."""
        router, done = self.router, []
        numbers = self._duties()
        for number in [CONTROL] * (0 in numbers) + [*numbers]:
            last = (await control.purges(router.control, "fresh")).get(number)
            is_due = last is None or router.now() - last.at >= timedelta(seconds=every)
            if is_due and max(number, 0) in self._duties():
                async with self._holdings.borrowed(number) as engine:
                    done.append(
                        await router.purging.purge(number, engine, age_of(trim_history), None)
                    )
        return done

    async def consolidate(self, namespace: str, model: Callable[..., Any]) -> Consolidated:
        async def run(engine: Engine) -> Consolidated:
            if engine not in self._consolidators:
                mem = Memory(engine, Scope(namespace))
                self._consolidators[engine] = ShardConsolidator(mem, model)
            return await self._consolidators[engine].run()

        total = Consolidated()
        for number in self._duties():
            async with self._holdings.borrowed(number) as engine:
                done = await run(engine)
            for name in ("messages", "added", "superseded", "retired", "waiting"):
                setattr(total, name, getattr(total, name) + getattr(done, name))
            total.error = total.error or done.error
        open_ones = self._holdings.engines().values()
        self._consolidators = {e: c for e, c in self._consolidators.items() if e in open_ones}
        return total

    def _duties(self) -> Sequence[int]:
        if self.group is None:
            return range(self._holdings.count)
        return [number for number in self.group.first_for if self._holdings.is_warm(number)]

    async def _on(self, number: int, work: Callable[[Engine], Awaitable[Any]]) -> Any:
        """Nothing, if the shard has gone. It does not count as a use."""
        if not self._holdings.is_warm(number):
            return None
        with self._holdings.visited(number) as engine:
            return await work(engine)
