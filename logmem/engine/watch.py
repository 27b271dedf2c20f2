"""Scopes' changes, as streams that can be resumed.

One task decodes each new event once, and puts it in the inboxes of that user's watchers alone. An
inbox is bounded. A watcher that starts in the past, or whose inbox overflowed, reads the log for
itself until it has caught up, and so costs the others nothing.
"""

import asyncio
import contextvars
from collections import deque
from collections.abc import AsyncIterator, Sequence
from functools import partial

from logmem.engine import epochs
from logmem.engine.appender import Appender
from logmem.engine.backend import Position, Watch
from logmem.engine.follower import Follower
from logmem.engine.lifecycle import Lifecycle
from logmem.engine.options import Consistency
from logmem.engine.reader import Reader
from logmem.logs.base import Log, scan
from logmem.runtime.timing import deadline_in
from logmem.runtime.worker import Worker
from logmem_projections.errors import InvalidInput, LogmemError, LogMismatch, Unavailable
from logmem_projections.fold.effects import Change
from logmem_projections.fold.projector import Cursors, events_in, mentioning, reached
from logmem_projections.format.events import Batch, Cleared, Scope, ScopedEvent
from logmem_projections.format.routing import memory_partition, shard_of
from logmem_projections.query.changes import AsChange

_LOG_ID_LENGTH = 8
_DECODE_INLINE_RECORDS = 256
_INBOX_BYTES = 4 * 1024 * 1024

# An event with its size and offset.
_Decoded = list[tuple[ScopedEvent, int, int]]


class _Inbox:
    """Events, each with its partition, and the cursors that hold everything before it."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.events: deque[tuple[ScopedEvent, int, int, int, Cursors]] = deque()
        self.size = 0
        self.is_cut_off = False
        self.error: LogmemError | None = None
        self.ready = asyncio.Event()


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
        # The watchers' inboxes, by the user that they watch. None is for those that watch every
        # user.
        self._inboxes: dict[str | None, set[_Inbox]] = {}
        self._delivered: Cursors = ()
        self._task: asyncio.Task[None] | None = None
        self._losses = 0
        follower.recovery.on_rebuild.append(self._end_all)

    def stream(self, watch: Watch, turn: asyncio.Semaphore | None) -> AsyncIterator[Change]:
        """The start is settled now, so that nothing written before the first step is missed."""
        scope, after, follow = watch.scope, watch.after, watch.follow
        self._lifecycle.check_usable()
        start = self._start(after)
        name, colon, _ = (after or "").partition(":")
        epoch = name.partition("-")[2] if colon else None
        return self._changes(scope, start, epoch, self._losses, follow, turn)

    def known_cursors(self) -> Cursors:
        """Return cursors that every later write lies past, without asking the broker."""
        known = map(max, self._follower.refresh_cursors(), self._appender.acknowledged)
        return self._log.known_ends() or tuple(known)

    async def position(self, read: Position, consistency: Consistency | None) -> str:
        return await self._position(await self._reader.catch_up("fresh"))

    async def _position(self, cursors: Sequence[int]) -> str:
        """A position is the log's id, its epoch, and an offset for each partition."""
        epoch, _ = await epochs.current(self._reader)
        return f"{self._log_id}{'-' * bool(epoch)}{epoch}:{'.'.join(map(str, cursors))}"

    def _start(self, after: object) -> Cursors:
        if after is None:
            return self.known_cursors()
        if after == "start":
            return (0,) * self._partitions
        log_id, _, offsets = after.rpartition(":") if isinstance(after, str) else ("", "", "")
        numbers = offsets.split(".")
        if not log_id or not all(n.isascii() and n.isdigit() and len(n) < 19 for n in numbers):
            raise InvalidInput(f'after must be "start" or a change\'s position, not {after!r:.60}')
        if log_id.partition("-")[0] != self._log_id or len(numbers) != self._partitions:
            raise LogMismatch('that position is in another log; watch from "start", or from now')
        return tuple(map(int, numbers))

    async def _changes(
        self,
        scope: Scope,
        start: Cursors,
        epoch: str | None,
        losses: int,
        follow: bool,
        turn: asyncio.Semaphore | None,
    ) -> AsyncIterator[Change]:
        cursors = list(start)
        # The log is read only as far as it is folded, since the fold knows what each event did.
        ends = await self._reader.catch_up("fresh")
        present, earlier = await epochs.current(self._reader)
        if epoch not in (None, present) and not (
            epoch in earlier and reached(tuple(earlier[epoch]), start)
        ):
            raise _from_lost_history()
        if not reached(ends, start):
            raise LogMismatch('that position is past the end of this log; watch from "start"')
        while True:
            inbox = self._subscribe(scope, ends) if follow else None
            try:
                behind = self._delivered if inbox else ends
                if losses != self._losses:
                    raise _from_lost_history()
                async for batch in scan(self._log, dict(enumerate(cursors)), behind, self._timeout):
                    if losses != self._losses:
                        raise _from_lost_history()
                    for event, _, offset in await self._decoded(_about(scope, batch)):
                        if change := await self._change(
                            scope, event, batch.partition, offset, cursors, turn
                        ):
                            yield change
                    cursors[batch.partition] = batch.end
                if inbox is None:
                    return
                while inbox.events or not inbox.is_cut_off:
                    if not inbox.events:
                        inbox.ready.clear()
                        await inbox.ready.wait()
                        continue
                    event, size, offset, partition, passed = inbox.events.popleft()
                    inbox.size -= size
                    is_new = offset >= cursors[partition]
                    cursors[:] = map(max, cursors, passed)
                    if is_new and (
                        change := await self._change(scope, event, partition, offset, cursors, turn)
                    ):
                        yield change
                if inbox.error is not None:
                    raise type(inbox.error)(*inbox.error.args)
            finally:
                if inbox is not None:
                    self._cut_off(inbox)
            ends = await self._reader.catch_up("local")

    @property
    def _timeout(self) -> float:
        return self._lifecycle.timeout

    async def _change(
        self,
        scope: Scope,
        event: ScopedEvent,
        partition: int,
        offset: int,
        cursors: list[int],
        turn: asyncio.Semaphore | None,
    ) -> Change | None:
        """Turn an event into a change, just before it is delivered.

        The consumer may be slow, and its content may be forgotten meanwhile.
        """
        cursors[partition] = offset + 1
        if not self._is_shown(event, partition, scope):
            return None
        if turn is not None:
            await turn.acquire()
        change = await self._reader.read(AsChange(scope, event, partition, offset), "local")
        if change is not None:
            change.position = await self._position(cursors)
        elif turn is not None:
            turn.release()
        return change

    def _is_shown(self, event: ScopedEvent, partition: int, scope: Scope) -> bool:
        if not isinstance(event, Cleared):
            return scope.covers(event.scope)
        # A clear is logged in every partition, and must be shown only once.
        header = self._log.header
        is_one_of_many = header.shards and scope.user is None
        if is_one_of_many and shard_of(event.scope, header.shards or 1) != header.shard:
            return False
        shown_here = memory_partition(event.scope, self._partitions) == partition
        return shown_here and (scope.covers(event.scope) or event.scope.covers(scope))

    async def _decoded(self, batch: Batch) -> _Decoded:
        decode = partial(_scoped_events, batch, self._partitions)
        quick = len(batch.records) <= _DECODE_INLINE_RECORDS
        return decode() if quick else await self._worker.run(decode)

    def _subscribe(self, scope: Scope, ends: Cursors) -> _Inbox:
        inbox = _Inbox(scope)
        self._inboxes.setdefault(scope.user, set()).add(inbox)
        if self._task is None:
            self._delivered = ends
            # A context of its own, so that it does not inherit this caller's deadline.
            self._task = asyncio.create_task(
                self._deliver(), name="logmem-watch", context=contextvars.Context()
            )
        return inbox

    def _cut_off(self, inbox: _Inbox, error: LogmemError | None = None) -> None:
        if not inbox.is_cut_off:
            inbox.is_cut_off, inbox.error = True, error
            inbox.ready.set()
            self._inboxes[inbox.scope.user].remove(inbox)
            if not self._inboxes[inbox.scope.user]:
                del self._inboxes[inbox.scope.user]
            if not self._inboxes and self._task is not None:
                self._task.cancel()
                self._task = None

    def _end_all(self, _: Cursors) -> None:
        self._losses += 1
        for inbox in self._watching(None):
            inbox.events.clear()
            self._cut_off(inbox, _from_lost_history())

    async def _deliver(self) -> None:
        try:
            while True:
                async for batch in self._batches(self._delivered, await self._next_cursors()):
                    events = await self._decoded(batch)
                    for event, size, offset in events:
                        self._route(event, size, offset, batch.partition)
                    self._delivered = tuple(
                        batch.end if partition == batch.partition else offset
                        for partition, offset in enumerate(self._delivered)
                    )
        except Exception as raised:
            error = raised if isinstance(raised, LogmemError) else LogmemError(repr(raised))
            if self._follower.recovery.loss is not None and isinstance(error, Unavailable):
                error = _from_lost_history()  # Trying again would not help a watcher.
            for inbox in self._watching(None):
                self._cut_off(inbox, error)

    def _route(self, event: ScopedEvent, size: int, offset: int, partition: int) -> None:
        for inbox in self._watching(event.scope.user):
            if self._is_shown(event, partition, inbox.scope):
                if inbox.size > _INBOX_BYTES:
                    self._cut_off(inbox)
                    continue
                inbox.events.append((event, size, offset, partition, self._delivered))
                inbox.size += size
                inbox.ready.set()

    def _watching(self, user: str | None) -> list[_Inbox]:
        """An event with no user may be a clear that covers every user."""
        users = self._inboxes if user is None else (user, None)
        return [inbox for each in users for inbox in self._inboxes.get(each, ())]

    async def _batches(self, starts: Cursors, ends: Cursors) -> AsyncIterator[Batch]:
        rest = dict(enumerate(starts))
        for batch in self._follower.latest:
            if batch.start == rest[batch.partition] and batch.end <= ends[batch.partition]:
                rest[batch.partition] = batch.end
                yield batch
        async for batch in scan(self._log, rest, ends, self._timeout):
            yield batch

    async def _next_cursors(self) -> Cursors:
        """Wait until more is folded than has been delivered.

        An outage only makes the wait longer.
        """
        while reached(self._delivered, cursors := await self._reader.catch_up("local")):
            await self._follower.wait_for_change(deadline_in(1))
            if (error := self._follower.error) and not isinstance(error, Unavailable):
                raise type(error)(*error.args)
        return cursors


def _from_lost_history() -> LogMismatch:
    return LogMismatch(
        "that position is from before the log was restored or lost writes; read the present "
        'state again, and watch from "start" or from now'
    )


def _about(scope: Scope, batch: Batch) -> Batch:
    name = scope.user or scope.conversation or scope.agent
    return batch if name is None else mentioning(batch, name, "cleared")


def _scoped_events(batch: Batch, partitions: int) -> _Decoded:
    return [
        (event, len(record.value), record.offset)
        for record, event in events_in(batch, partitions)
        if isinstance(event, ScopedEvent)
    ]
