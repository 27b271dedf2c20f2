"""Erasure on every host. A purge is announced in the control log, and each copy then follows it.

A folder notes the last purge that it has followed. So one that was away sees what it missed.
"""

import asyncio
from datetime import timedelta
from functools import partial

from logmem.engine import erasure
from logmem.engine.engine import Engine
from logmem.engine.erasure import Purged
from logmem.engine.job import perform
from logmem.engine.options import Consistency, Progress
from logmem.shards import control as control_log
from logmem.shards.control import CONTROL, Purge
from logmem.shards.folders import erased_for, note_erased
from logmem.shards.holdings import Holdings


class Purging:
    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings
        self._control = holdings.control
        self._one_at_a_time = asyncio.Lock()

    async def purge(
        self, number: int, engine: Engine, age: timedelta | None, progress: Progress | None
    ) -> Purged:
        async with self._one_at_a_time:
            result, lasts = await perform(engine, partial(erasure.purge, age), progress)
            version = await control_log.announce_purge(self._control, number, lasts)
            await engine.worker.run(partial(note_erased, engine.folder.path, version))
        return result

    async def follow_others(self, consistency: Consistency) -> None:
        """Erase from each stored shard what has been purged since it last did."""
        async with self._one_at_a_time:
            purges = await control_log.purges(self._control, consistency)
            for number in await self._control.worker.run(partial(self._behind, purges)):
                async with self._holdings.borrowed(number) as engine:
                    # It may have been dropped or opened anew, or another process may have done it.
                    if number in await engine.worker.run(partial(self._behind, purges)):
                        await perform(engine, erasure.erase_folder)
                        version = purges[number].version
                        await engine.worker.run(partial(note_erased, engine.folder.path, version))

    def _behind(self, purges: dict[int, Purge]) -> list[int]:
        folders = self._holdings.folders
        folders.remove_leftovers()
        paths = {number: folders.path_of(number) for number in folders.stored()}
        paths[CONTROL] = self._control.folder.path
        return [
            n for n, path in paths.items() if n in purges and erased_for(path) < purges[n].version
        ]
