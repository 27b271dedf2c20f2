"""Reading a partition again, for a key's history or an outcome that is no longer on record."""

import asyncio
from functools import partial
from pathlib import Path

from logmem.engine.backend import History
from logmem.engine.lifecycle import Lifecycle
from logmem.engine.options import Consistency
from logmem.engine.reader import Reader
from logmem.logs.base import Log, scan
from logmem.runtime.timing import one_deadline
from logmem.runtime.worker import Worker
from logmem_projections.errors import OutcomeUnknown, Unavailable
from logmem_projections.fold.effects import Change
from logmem_projections.fold.outcomes import Verdict
from logmem_projections.format.events import Event, Intent
from logmem_projections.format.routing import key_partition
from logmem_projections.format.subjects import Subject, subject_of
from logmem_projections.query.changes import BornAt, Decision
from logmem_projections.query.history import KeyHistory, Refold
from logmem_projections.storage.generation import Generation


class OutcomeLost(OutcomeUnknown):
    """An intent has landed, but it has been forgotten and purged, and its outcome with it."""


class KeyHistories:
    def __init__(
        self, lifecycle: Lifecycle, log: Log, reader: Reader, worker: Worker, folder: Path
    ) -> None:
        self._lifecycle = lifecycle
        self._log = log
        self._partitions = log.header.partitions
        self._reader = reader
        self._worker = worker
        self._folder = folder

    @one_deadline
    async def of_key(self, read: History, consistency: Consistency | None) -> list[Change]:
        scope, key = read.scope, read.key
        partition = key_partition(scope, key, self._partitions)
        end = (await self._reader.catch_up(consistency))[partition]
        history = KeyHistory(scope, key, self._partitions, read.limit)
        await self._refold(history, partition, end, self._lifecycle.deadline())
        # This is read last, so that a key which is forgotten during the scan is not shown either.
        born = await self._reader.read(BornAt(scope, key), "local")
        for change in history.changes:
            if change.version is not None and (born is None or change.offset < born):
                change.data, change.value, change.redacted = {}, None, True
        return list(history.changes)

    async def decide_again(
        self, event: Event, partition: int, offset: int, deadline: float
    ) -> Decision:
        """Find an intent's outcome by folding its key again.

        The intent is at or before `offset`.
        """
        assert isinstance(event, Intent)
        subject = subject_of(event) or Subject(event.scope, "memory", "")
        refold = Refold(subject, self._partitions, event.intent)
        if subject.type == "key":
            refold = KeyHistory(subject.scope, subject.name, self._partitions, 0, event.intent)
        await self._refold(refold, partition, offset + 1, deadline)
        if not refold.decisions:
            raise OutcomeLost(
                "the write landed, and has been forgotten and purged since, so its outcome is lost"
            )
        return min(refold.decisions, key=lambda decision: decision[0].verdict == Verdict.TOO_LATE)

    async def _refold(self, refold: Refold, partition: int, end: int, deadline: float) -> None:
        scratch = await self._worker.run(partial(Generation.scratch, self._folder))
        try:
            ends = (end,) * self._partitions
            async with asyncio.timeout_at(deadline):
                async for batch in scan(self._log, {partition: 0}, ends, self._lifecycle.timeout):
                    await self._worker.run(partial(refold.add, scratch, batch))
                    self._lifecycle.check_open()
        except TimeoutError:
            raise Unavailable(
                "the key's partition could not be read again in time; raise timeout=, or purge"
            ) from None
        finally:
            self._worker.run(scratch.close)
