"""Keeping a chosen set of shards open and caught up, as a daemon or a server does."""

import asyncio
import logging
from collections.abc import Iterable

from logmem.runtime.timing import Pause, deadline_in, seconds_until
from logmem.shards.shard_cache import ShardCache
from logmem_projections.errors import Corrupt, LogmemError, LogMismatch

_WARMED_AT_ONCE = 4
_RETRY_SECONDS = 1.0
_MENDED_SECONDS = 10.0

logger = logging.getLogger("logmem.shards")


class ShardWarmer:
    def __init__(self, cache: ShardCache) -> None:
        self._cache = cache
        self._pause = Pause()
        self._failing: set[int] = set()
        # The shards that need an operator, and when each is next tried in case it has been mended.
        self._broken: dict[int, float] = {}
        self._warming: dict[int, asyncio.Task[None]] = {}

    def keep(self, numbers: Iterable[int]) -> None:
        self._cache.kept = set(numbers)
        self._pause.cut_short()

    @property
    def cold(self) -> set[int]:
        return self._cache.kept - self._cache.engines().keys()

    @property
    def broken(self) -> set[int]:
        return self.cold & self._broken.keys()

    async def run(self) -> None:
        """Open the wanted shards until cancelled.

        A broken shard must not end this server, or it would end the next server that is given it
        too.
        """
        warming = self._warming
        try:
            while True:
                for number in [n for n, task in warming.items() if task.done()]:
                    warming.pop(number).result()
                for number in warming.keys() - self._cache.kept:
                    warming.pop(number).cancel()
                resting = {n for n, until in self._broken.items() if seconds_until(until) > 0}
                if waiting := self.cold - warming.keys() - resting:
                    stored = set(await self._cache.stored())
                    # Shards with a folder go first, since they are nearly caught up and can serve
                    # soonest.
                    by_cost = sorted(waiting, key=lambda n: (n in self._failing, n not in stored))
                    for number in by_cost[: _WARMED_AT_ONCE - len(warming)]:
                        warming[number] = asyncio.create_task(self._warm(number))
                        warming[number].add_done_callback(lambda _: self._pause.cut_short())
                await self._pause.wait(_RETRY_SECONDS)
        finally:
            for task in warming.values():
                task.cancel()

    async def _warm(self, number: int) -> None:
        try:
            async with self._cache.pinned(number):
                self._failing.discard(number)
                self._broken.pop(number, None)
        except (Corrupt, LogMismatch) as error:
            if number not in self._broken:
                logger.error("cannot open shard %d: %s", number, error)
            self._broken[number] = deadline_in(_MENDED_SECONDS)
        except LogmemError as error:
            if number not in self._failing:
                logger.warning("cannot open shard %d yet: %s", number, error)
            self._failing.add(number)
            await asyncio.sleep(_RETRY_SECONDS)
