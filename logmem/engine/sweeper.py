"""Logs a tombstone for what has expired or was withdrawn. Reads never depend on it."""

import asyncio
import logging
import random
from datetime import datetime

from logmem.engine.backend import Write
from logmem.engine.reader import Reader
from logmem.engine.writer import Writer
from logmem.runtime.timing import Clock, Pause
from logmem_projections.errors import LogmemError
from logmem_projections.fold.sources import WITHDRAWN, reference_to
from logmem_projections.format.events import Cause, Event, Forgotten, Source, Unset
from logmem_projections.query.expiry import Expired
from logmem_projections.rows.types import Item, NamedRow

_SECONDS_BETWEEN = (2.0, 6.0)
_PER_ROUND = 400

logger = logging.getLogger("logmem.sweeper")


class Sweeper:
    def __init__(self, reader: Reader, writer: Writer, clock: Clock, *, runs: bool) -> None:
        self._reader = reader
        self._writer = writer
        self._clock = clock
        self._pause = Pause()
        self._task = asyncio.create_task(self._run(), name="logmem-sweep") if runs else None

    def hurry(self) -> None:
        self._pause.cut_short()

    async def sweep(self) -> None:
        """End everything that had expired when this call began."""
        expired = Expired(self._clock.now(), _PER_ROUND)
        while rows := await self._reader.read(expired, "fresh"):
            await self._writer.write(Write([*map(self._tombstone, rows)]))

    async def close(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task], timeout=1)

    async def _run(self) -> None:
        while True:
            # The pause is random, so that the workers of one log seldom sweep the same rows.
            await self._pause.wait(random.uniform(*_SECONDS_BETWEEN))
            try:
                if await self._reader.read(Expired(self._clock.now(), 1), "local"):
                    await self.sweep()
            except LogmemError as error:
                logger.debug("cannot remove what has expired: %s", error)

    def _tombstone(self, row: Item | NamedRow) -> Event:
        time, intent = self._clock.stamp()
        if isinstance(row, NamedRow):
            return Unset(2, time, row.scope, row.key, row.version, intent=intent)
        cause: Cause = "withdrawn" if row.expires == WITHDRAWN else "expired"
        return tombstone_for(reference_to(row), cause, time, intent)


def tombstone_for(ended: Source, cause: Cause, time: datetime, intent: str) -> Forgotten:
    return Forgotten(2, time, ended.scope, ended.id, ended.kind, ended.offset, cause, intent=intent)
