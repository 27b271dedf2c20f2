"""What a handle on a sharded log does unasked: it follows purges, and keeps to its disk budget."""

import asyncio
import contextvars
import logging

from logmem.engine.options import Consistency
from logmem.shards.shard_cache import ShardCache
from logmem_projections.errors import LogmemError

TICK_SECONDS = 2.0

logger = logging.getLogger("logmem.shards")


class Housekeeping:
    def __init__(self, cache: ShardCache) -> None:
        self._cache = cache
        self._followed: object = None
        self._failure: str | None = None
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Follow the purges that this host missed before its handle is given out, and go on."""
        options = self._cache.control.options
        if options.fold:
            if options.consistency == "fresh":
                await self._round("fresh")
            self._task = asyncio.create_task(
                self._run(), name="logmem-housekeeping", context=contextvars.Context()
            )

    async def close(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _run(self) -> None:
        while True:
            await self._round("local")
            await asyncio.sleep(TICK_SECONDS)

    async def _round(self, consistency: Consistency) -> None:
        cache = self._cache
        standing = cache.control.follower.cursors, cache.engines()
        try:
            await cache.keep_to_budget()
        except LogmemError as error:
            self._failed(error)
        try:
            if standing != self._followed:
                await cache.purging.follow_others(consistency)
                self._followed, self._failure = standing, None
        except LogmemError as error:
            self._failed(error)

    def _failed(self, error: LogmemError) -> None:
        if str(error) != self._failure and not self._cache.control.lifecycle.is_closed:
            logger.warning("cannot yet follow a purge or drop a shard: %s", error)
        self._failure = str(error)
