"""Purging with no schedule: a handle that stays open erases dead data once it is old enough.

Of the hosts that find a purge due, the one that wins a compare-and-set runs it. The others then
erase only their own folders. A claim lapses, so a host that dies holds up nobody for long.
A broker cleans only the segments that a later write has closed, so a quiet topic is given one.
"""

import asyncio
import contextvars
import logging
import os
import shutil
from datetime import datetime, timedelta
from functools import partial

from msgspec.structs import replace

from logmem.engine.engine import Engine
from logmem.logs.base import is_cleaned
from logmem.shards.control import CONTROL
from logmem.shards.folders import SHARDS
from logmem.shards.shard_set import ShardSet
from logmem_projections.errors import LogmemError
from logmem_projections.fold import custom
from logmem_projections.format.events import Record
from logmem_projections.query.last_purge import unerased_in
from logmem_projections.query.progress import summary
from logmem_projections.storage.files import STORAGE_ERRORS, size_of

TICK_SECONDS = 2.0
# A purge holds a scratch fold and the next generation beside the live one.
ROOM_TO_PURGE = 2
# A program that ends sooner than this would only begin a purge, and then abandon it.
_STAYS_OPEN = timedelta(minutes=1)
_SHORTEST_CLAIM, _LONGEST_CLAIM = timedelta(seconds=10), timedelta(hours=1)

logger = logging.getLogger("logmem.purge")


class AutoPurge:
    def __init__(self, shards: ShardSet, after: timedelta) -> None:
        self._shards = shards
        self._after = after
        self._now = shards.control.clock.now
        self._pause = min(after, _STAYS_OPEN)
        self._not_before = dict.fromkeys(shards.numbers, self._now() + self._pause)
        # For each log, the version of its last purge's note, and when to look at the broker again.
        self._cleaning: dict[int, tuple[int, datetime | None]] = {}
        self._failure: str | None = None
        self._task = asyncio.create_task(
            self._run(), name="logmem-purge", context=contextvars.Context()
        )
        shards.control.lifecycle.closes_first.insert(0, self.close)

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _run(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for number, engine in (
                {CONTROL: self._shards.control} | self._shards.with_users_data()
            ).items():
                try:
                    if self._now() >= self._not_before[number] and self._is_due(engine):
                        await self._erase(number)
                    await self._help_the_cleaner(number, engine)
                except (LogmemError, *STORAGE_ERRORS) as error:
                    self._not_before[number] = self._now() + self._pause
                    if str(error) != self._failure and not engine.lifecycle.is_closed:
                        logger.warning("cannot yet erase what was forgotten: %s", error)
                    self._failure = str(error)

    async def _help_the_cleaner(self, number: int, engine: Engine) -> None:
        found, later = (
            unerased_in(engine.follower.database),
            self._now() + min(self._after, _LONGEST_CLAIM),
        )
        version, due = self._cleaning.get(number, (0, None))
        if found.last.lasts and version != found.version:
            self._cleaning[number] = found.version, later
        elif due is not None and due <= self._now():
            self._cleaning[number], lasts = (version, later), dict(found.last.lasts)
            if await is_cleaned(engine.log, lasts, engine.timeout):
                self._cleaning[number] = version, None
            else:
                nulls = [(partition, Record(0, b"", os.urandom(16))) for partition in lasts]
                await engine.log.remove(nulls, engine.timeout)

    def _is_due(self, engine: Engine, *, in_the_log: bool = False) -> bool:
        found, cutoff = unerased_in(engine.follower.database), self._now() - self._after
        last = found.last
        return bool(last.deferred and last.finished and last.finished <= cutoff) or any(
            time <= cutoff and not (in_the_log and found.is_purged(partition, offset))
            for partition, offset, time in found.notes
        )

    async def _erase(self, number: int) -> None:
        # Most processes end before a purge is due, so they need not import it.
        from logmem.engine import erasure
        from logmem.engine.job import perform

        async with self._shards.borrowed(number) as engine:
            if reason := await engine.worker.run(partial(hindrance, engine)):
                raise LogmemError(reason)
            await engine.reader.catch_up("fresh")
            found = unerased_in(engine.follower.database)
            if self._is_due(engine, in_the_log=True):
                await engine.log.check_removable(engine.lifecycle.deadline())
                claimed, lasts = (
                    found.last.claimed,
                    min(max(self._after, _SHORTEST_CLAIM), _LONGEST_CLAIM),
                )
                is_free = claimed is None or abs(self._now() - claimed) >= lasts
                claim = replace(found.last, claimed=self._now())
                if is_free and await erasure.note_purge(engine, claim, found.version):
                    done = await self._shards.purge(number, engine, None, None)
                    logger.info("purged %d events in %.3f s", done.removed, done.seconds)
            elif self._is_due(engine):
                await perform(engine, partial(erasure.erase_folder, whole=True))
            self._failure = None


def starts_purges(engine: Engine) -> bool:
    options = engine.options
    is_whole = options.fold and options.sweeps and options.on_divergence != "salvage"
    return is_whole and options.purge_after is not None and not engine.frozen_at


def hindrance(engine: Engine) -> str | None:
    """What in its folder keeps this engine from starting a purge. It blocks."""
    folder, own = engine.folder, {each.name: each.version for each in engine.options.projections}
    lacking = set()
    for found in filter(None, map(custom.FOLDER_NAME.fullmatch, folder.derived_names())):
        # Nobody will read the rows of a version that this handle's own has replaced.
        state = summary(folder.derived(found[0]))
        if state is not None and state.source.version > own.get(found[1], -1):
            lacking.add(found[1])
    if names := ", ".join(sorted(lacking)):
        return (
            f"a purge would empty the projections that this handle lacks ({names}); "
            "keep a process open that has them all, or run `logmem purge` to accept that"
        )
    size = size_of(folder.path, but=folder.projection / SHARDS)
    if (free := shutil.disk_usage(folder.path).free) < ROOM_TO_PURGE * size:
        needed = (ROOM_TO_PURGE * size - free) / 2**20
        return f"the disk has too little room for a purge; free {needed:,.1f} MiB more"
    return None
