"""Reading a partition again, for a key's history or an outcome that is no longer on record."""

from functools import partial
from pathlib import Path

from logmem.engine.lifecycle import Lifecycle
from logmem.engine.options import Consistency
from logmem.engine.reader import Reader
from logmem.logs.base import Log, scan
from logmem.runtime.worker import Worker
from logmem_projections.errors import Unavailable
from logmem_projections.fold.effects import Change
from logmem_projections.fold.outcomes import Verdict
from logmem_projections.format.events import Event, Intent, Scope
from logmem_projections.format.routing import key_partition
from logmem_projections.format.subjects import subject_of
from logmem_projections.query.changes import BornAt, Decision
from logmem_projections.query.history import Decisions, KeyHistory, Refold
from logmem_projections.storage.generation import Generation


class History:
    def __init__(
        self, lifecycle: Lifecycle, log: Log, reader: Reader, worker: Worker, folder: Path
    ) -> None:
        self._lifecycle = lifecycle
        self._log = log
        self._partitions = log.header.partitions
        self._reader = reader
        self._worker = worker
        self._folder = folder

    async def of_key(
        self, scope: Scope, key: str, limit: int | None, consistency: Consistency | None
    ) -> list[Change]:
        partition = key_partition(scope, key, self._partitions)
        end = (await self._reader.catch_up(consistency))[partition]
        history = KeyHistory(scope, key, self._partitions, limit)
        await self._refold(history, partition, end)
        # Asked last, so that a key forgotten during the scan is not shown either.
        born = await self._reader.read(BornAt(scope, key), "local")
        for change in history.changes:
            if change.version is not None and (born is None or change.offset < born):
                change.data, change.value, change.redacted = {}, None, True
        return list(history.changes)

    async def decide_again(self, event: Event, partition: int, offset: int) -> Decision:
        """For an intent that stands at or before `offset`."""
        assert isinstance(event, Intent)
        decisions = Decisions(event, subject_of(event), self._partitions)
        await self._refold(decisions, partition, offset + 1)
        if not decisions.found:
            raise Unavailable("it has been forgotten and purged since, so its outcome is lost")
        return min(decisions.found, key=lambda decision: decision[0].verdict == Verdict.TOO_LATE)

    async def _refold(self, refold: Refold, partition: int, end: int) -> None:
        scratch = await self._worker.run(partial(Generation.scratch, self._folder))
        try:
            ends = (end,) * self._partitions
            async for batch in scan(self._log, {partition: 0}, ends, self._lifecycle.timeout):
                await self._worker.run(partial(refold.add, scratch, batch))
                self._lifecycle.check_open()
        finally:
            self._worker.run(scratch.close)
