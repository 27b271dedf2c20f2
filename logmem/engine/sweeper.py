"""Logs a tombstone for what has expired. Reads never depend on it, but the fold has no clock."""

import asyncio
import logging
import random
from collections import defaultdict
from itertools import islice
from typing import TYPE_CHECKING

from logmem.runtime.timing import Pause
from logmem_projections.errors import LogmemError
from logmem_projections.fold import memories
from logmem_projections.format.events import Event, Forgotten, Unset
from logmem_projections.query import recall
from logmem_projections.rows import keys
from logmem_projections.rows.types import scope_of, unpack_named
from logmem_projections.storage.scans import Budget, Transaction

if TYPE_CHECKING:
    from logmem.engine.engine import Engine

_SECONDS_BETWEEN = (2.0, 6.0)
_PER_ROUND = 400

logger = logging.getLogger("logmem.sweeper")


class Sweeper:
    def __init__(self, engine: "Engine", *, runs: bool) -> None:
        self._engine = engine
        self._pause = Pause()
        self._task = asyncio.create_task(self._run(), name="logmem-sweep") if runs else None

    def hurry(self) -> None:
        self._pause.cut_short()

    async def sweep(self) -> None:
        """End everything that had expired when this call began."""
        engine = self._engine
        now = engine.now()

        def tombstones(txn: Transaction, budget: Budget) -> dict[int, list[Event]]:
            events = defaultdict(list)
            for key in islice(recall.due(txn, now), _PER_ROUND):
                partition, event = self._tombstone(txn, key)
                events[partition].append(event)
            return events

        while events := await engine.read(tombstones, "fresh"):
            await engine.writer.store(events, None)

    async def close(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task], timeout=1)

    async def _run(self) -> None:
        engine = self._engine
        while True:
            # At random, so that the workers of one log seldom sweep the same rows.
            await self._pause.wait(random.uniform(*_SECONDS_BETWEEN))
            try:
                if await engine.read(lambda txn, _: any(recall.due(txn, engine.now())), "local"):
                    await self.sweep()
            except LogmemError as error:
                logger.debug("cannot remove what has expired: %s", error)

    def _tombstone(self, txn: Transaction, key: bytes) -> tuple[int, Event]:
        time, intent = self._engine.clock.stamp()
        if key.startswith(keys.NAMED):
            row = unpack_named(txn.get(key, b""))
            return row.partition, Unset(1, time, row.scope, row.key, row.version, intent=intent)
        item = memories.item_at(txn, key)
        return item.partition, Forgotten(
            1, time, scope_of(item), item.id, item.kind, item.offset, intent=intent
        )
