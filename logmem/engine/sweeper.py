"""Logs a tombstone for what has expired or was withdrawn, and for what a retention policy ends.

Reads wait for it only in the case of a policy.
"""

import asyncio
import logging
import random
from datetime import datetime, timedelta

from logmem.engine.backend import Write
from logmem.engine.reader import Reader
from logmem.engine.writer import Writer
from logmem.runtime.timing import Clock, Pause
from logmem_projections.errors import LogmemError
from logmem_projections.fold.sources import reference_to, tombstone_for
from logmem_projections.fold.versions import GAPPED, WITHDRAWN
from logmem_projections.format.checkpoints import ROWS
from logmem_projections.format.events import Cause, Event, Scope, Set, Source, Unset
from logmem_projections.query.expiry import Expired
from logmem_projections.query.idle import Deadlines, Idle
from logmem_projections.query.retention import ToEnd
from logmem_projections.query.store_wide import Policies, PolicyOf, Retention
from logmem_projections.rows.types import Item, NamedRow

_SECONDS_BETWEEN = (2.0, 6.0)
_PER_ROUND = 400
_BETWEEN_POLICIES = timedelta(seconds=30)

logger = logging.getLogger("logmem.sweeper")


class Sweeper:
    def __init__(self, reader: Reader, writer: Writer, clock: Clock, *, runs: bool) -> None:
        self._reader = reader
        self._writer = writer
        self._clock = clock
        # Reads the store's first log, which holds the policies. A shard is given the control log's.
        self.policies = reader
        self._applied: tuple[dict[str, Retention], datetime] = {}, clock.now()
        self._pause = Pause()
        self._task = asyncio.create_task(self._run(), name="logmem-sweep") if runs else None

    def hurry(self) -> None:
        self._pause.cut_short()

    async def sweep(self) -> None:
        """End everything that had expired, or was past its retention, when this call began."""
        await self._apply_policies()
        await self._end_expired()

    async def _end_expired(self) -> None:
        expired = Expired(self._clock.now(), _PER_ROUND)
        while rows := await self._reader.read(expired, "fresh"):
            await self._writer.write(Write([*map(self._tombstone, rows)]))
        while sessions := await self._reader.read(Deadlines(expired.by, _PER_ROUND), "fresh"):
            # The messages go first, since without its deadline a session would be shown again.
            if ended := [each for idle in sessions for each in idle.messages]:
                await self._writer.write(Write([*map(self._expiry, ended)]))
            await self._writer.write(Write([*map(self._new_deadline, sessions)]))

    async def close(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task], timeout=1)

    async def _run(self) -> None:
        while True:
            # The pause is random, so that the workers of one log seldom sweep the same rows.
            await self._pause.wait(random.uniform(*_SECONDS_BETWEEN))
            try:
                expired = await self._reader.read(Expired(self._clock.now(), 1), "local")
                idle = await self._reader.read(Deadlines(self._clock.now(), 1), "local")
                if expired or idle:
                    await self._end_expired()
                applied, at = self._applied
                is_due = applied and abs(self._clock.now() - at) >= _BETWEEN_POLICIES
                if is_due or await self.policies.read(Policies(), "local") != applied:
                    await self._apply_policies()
            except LogmemError as error:
                logger.debug("cannot remove what has expired: %s", error)

    async def _apply_policies(self) -> None:
        policies = await self.policies.read(Policies(), "fresh")
        for scope, policy in ((Scope(name), policy) for name, policy in policies.items()):
            after: bytes | None = b""
            while after is not None:
                ended, after = await self._reader.read(ToEnd(scope, policy, after), "fresh")
                # An operator who takes a policy back stops it at the next page.
                if ended and await self.policies.read(PolicyOf(scope), "fresh") != policy:
                    break
                # A checkpoint's row goes last, since it is what leads to the rest of it.
                for last in (False, True):
                    if some := [each for each in ended if _is_checkpoint(each) == last]:
                        await self._writer.write(Write([*map(self._expiry, some)]))
        self._applied = policies, self._clock.now()

    def _tombstone(self, row: Item | NamedRow) -> Event:
        time, intent = self._clock.stamp()
        if isinstance(row, NamedRow):
            return Unset(2, time, row.scope, row.key, row.version, intent=intent)
        cause: Cause = "withdrawn" if row.expires in (WITHDRAWN, GAPPED) else "expired"
        return tombstone_for(reference_to(row), cause, time, intent, gap=row.expires == GAPPED)

    def _expiry(self, ended: Source | NamedRow) -> Event:
        if isinstance(ended, NamedRow):
            return self._tombstone(ended)
        return tombstone_for(ended, "expired", *self._clock.stamp(), gap=True)

    def _new_deadline(self, idle: Idle) -> Event:
        if idle.moved is None:
            return self._tombstone(idle.key)
        (time, intent), key = self._clock.stamp(), idle.key
        # Version 0 is that of a key which has expired, so a writer's newer deadline stands.
        return Set(
            3, time, key.scope, key.key, key.value, intent=intent, if_version=0, expires=idle.moved
        )


def _is_checkpoint(ended: Source | NamedRow) -> bool:
    return isinstance(ended, NamedRow) and ended.key.startswith(ROWS)
