"""Erasure on every host. A purge is announced in the control log, and each copy then follows it.

A folder notes the last purge that each projection has followed. So a host that was away sees
what it missed, and so does a projection that was folded from the dead records since.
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
from logmem.shards.folders import Folders, erased_as, erased_in, note_erased
from logmem.shards.shard_set import ShardSet, for_each


class Purging:
    def __init__(self, shards: ShardSet, folders: Folders) -> None:
        self._shards = shards
        self._folders = folders
        self._control = shards.control
        self._one_at_a_time = asyncio.Lock()

    async def purge(
        self, number: int, engine: Engine, age: timedelta | None, progress: Progress | None
    ) -> Purged:
        async with self._one_at_a_time:
            result, lasts = await perform(engine, partial(erasure.purge, age), progress)
            name = await control_log.announce_purge(self._control, number, lasts)
            erased = erased_as(name, engine.followers)
            await engine.worker.run(partial(note_erased, engine.folder.path, erased))
        return result

    async def follow_others(self, consistency: Consistency) -> None:
        """Erase from each stored shard what has been purged since it last did."""

        async def follow(number: int) -> None:
            async with self._shards.borrowed(number) as engine:
                await _follow(engine, purges[number])

        async with self._one_at_a_time:
            purges = await control_log.purges(self._control, consistency)
            await for_each(await self._control.worker.run(partial(self._behind, purges)), follow)

    def _behind(self, purges: dict[int, Purge]) -> list[int]:
        folders, control = self._folders, self._control
        folders.remove_leftovers()
        paths = {number: folders.path_of(number) for number in folders.stored()}
        paths[CONTROL] = control.folder.path
        return [
            number
            for number, path in paths.items()
            if number in purges
            and not erased_as(purges[number].name, control.followers) <= erased_in(path)
        ]


async def _follow(engine: Engine, purge: Purge) -> None:
    """Checks again first: the shard may have been folded anew, or erased by another process."""
    path, wanted = engine.folder.path, erased_as(purge.name, engine.followers)
    noted = await engine.worker.run(partial(erased_in, path))
    if not wanted <= noted:
        # Only the first handle to follow a purge empties the whole folder. Otherwise handles with
        # different projections would empty each other's for ever.
        is_first = wanted.isdisjoint(noted)
        await perform(engine, partial(erasure.erase_folder, whole=is_first))
        await engine.worker.run(partial(note_erased, path, wanted if is_first else wanted | noted))
