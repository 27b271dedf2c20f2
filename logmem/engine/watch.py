"""A scope's changes, as a stream that can be resumed."""

from collections.abc import AsyncIterator
from functools import partial

from logmem.engine.appender import Appender
from logmem.engine.follower import Follower
from logmem.engine.lifecycle import Lifecycle
from logmem.engine.reader import Reader
from logmem.logs.base import Log, scan
from logmem.runtime.timing import deadline_in
from logmem.runtime.worker import Worker
from logmem_projections.errors import InvalidInput, LogMismatch, Unavailable
from logmem_projections.fold.effects import Change
from logmem_projections.fold.projector import Cursors, events_in, reached
from logmem_projections.format.events import Batch, Cleared, Scope, ScopedEvent
from logmem_projections.format.routing import memory_partition
from logmem_projections.query.changes import AsChange

_LOG_ID_LENGTH = 8
_DECODE_INLINE_RECORDS = 256


class Watches:
    def __init__(
        self,
        lifecycle: Lifecycle,
        log: Log,
        appender: Appender,
        follower: Follower,
        reader: Reader,
        worker: Worker,
    ) -> None:
        self._lifecycle = lifecycle
        self._log = log
        self._log_id = log.header.id[:_LOG_ID_LENGTH]
        self._partitions = log.header.partitions
        self._appender = appender
        self._follower = follower
        self._reader = reader
        self._worker = worker

    def stream(self, scope: Scope, after: str | None, follow: bool) -> AsyncIterator[Change]:
        """The start is settled now, so that nothing written before the first step is missed."""
        self._lifecycle.check_usable()
        return self._changes(scope, self._start(after), follow)

    def _start(self, after: object) -> Cursors:
        if after is None:
            known = map(max, self._follower.refresh_cursors(), self._appender.acknowledged)
            return self._log.known_ends() or tuple(known)
        if after == "start":
            return (0,) * self._partitions
        log_id, _, offsets = after.rpartition(":") if isinstance(after, str) else ("", "", "")
        numbers = offsets.split(".")
        if not log_id or not all(n.isascii() and n.isdigit() and len(n) < 19 for n in numbers):
            raise InvalidInput(f'after must be "start" or a change\'s position, not {after!r:.60}')
        if log_id != self._log_id or len(numbers) != self._partitions:
            raise LogMismatch('that position is in another log; watch from "start", or from now')
        return tuple(map(int, numbers))

    async def _changes(self, scope: Scope, start: Cursors, follow: bool) -> AsyncIterator[Change]:
        cursors = list(start)
        ends = await self._reader.catch_up("fresh")
        if not reached(ends, start):
            raise LogMismatch('that position is past the end of this log; watch from "start"')
        while True:
            # Only as far as the core has got, since that is what knows each event's fate.
            async for batch in self._batches(tuple(cursors), ends):
                decode = partial(_in_scope, batch, scope, self._partitions)
                quick = len(batch.records) <= _DECODE_INLINE_RECORDS
                for offset, event in decode() if quick else await self._worker.run(decode):
                    # Judged one at a time: the consumer may dawdle, and something be forgotten.
                    judged = AsChange(scope, event, batch.partition, offset)
                    if change := await self._reader.read(judged, "local"):
                        cursors[batch.partition] = offset + 1
                        change.position = f"{self._log_id}:{'.'.join(map(str, cursors))}"
                        yield change
                cursors[batch.partition] = batch.end
            if not follow:
                return
            ends = await self._next_cursors(tuple(cursors))

    async def _batches(self, starts: Cursors, ends: Cursors) -> AsyncIterator[Batch]:
        rest = dict(enumerate(starts))
        for batch in self._follower.latest:
            if batch.start == rest[batch.partition] and batch.end <= ends[batch.partition]:
                rest[batch.partition] = batch.end
                yield batch
        async for batch in scan(self._log, rest, ends, self._lifecycle.timeout):
            yield batch

    async def _next_cursors(self, seen: Cursors) -> Cursors:
        """Wait for the core to pass `seen`. An outage is only a longer wait."""
        while reached(seen, cursors := await self._reader.catch_up("local")):
            await self._follower.wait_for_change(deadline_in(1))
            if (error := self._follower.error) and not isinstance(error, Unavailable):
                raise type(error)(*error.args)
        return cursors


def _in_scope(batch: Batch, scope: Scope, partitions: int) -> list[tuple[int, ScopedEvent]]:
    found: list[tuple[int, ScopedEvent]] = []
    for record, event in events_in(batch, partitions):
        if isinstance(event, Cleared):
            # It stands in every partition, and is shown from one.
            shown_here = memory_partition(event.scope, partitions) == batch.partition
            if shown_here and (scope.covers(event.scope) or event.scope.covers(scope)):
                found.append((record.offset, event))
        elif isinstance(event, ScopedEvent) and scope.covers(event.scope):
            found.append((record.offset, event))
    return found
