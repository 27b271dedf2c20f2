"""One call's events: checking them against the log, appending them, and learning their outcome.

An error promises that nothing was written, unless it is `OutcomeUnknown`. That carries a retry,
which sends the same events again. Their ids make the fold apply them once.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from itertools import zip_longest

from msgspec.structs import replace

from logmem.engine.appender import QUEUE_BYTES, Appender, size_of
from logmem.engine.backend import LANDED, Write
from logmem.engine.follower import Follower
from logmem.engine.formats import FormatGate
from logmem.engine.history import KeyHistories, OutcomeLost
from logmem.engine.lifecycle import Lifecycle
from logmem.engine.quotas import Quotas
from logmem.engine.reader import Reader
from logmem.logs.base import RECORD_OVERHEAD, Log
from logmem.runtime.timing import Clock, call_began, one_deadline
from logmem_projections.errors import InvalidInput, LogmemError, OutcomeUnknown
from logmem_projections.fold.horizon import is_generated
from logmem_projections.fold.outcomes import Outcome, Verdict
from logmem_projections.fold.projector import Cursors
from logmem_projections.format import codec
from logmem_projections.format.edits import MISSING
from logmem_projections.format.events import (
    Cleared,
    Event,
    Intent,
    NamedEvent,
    Remembered,
    Retired,
    Revised,
)
from logmem_projections.format.routing import owner, partitions_for
from logmem_projections.query import requests
from logmem_projections.query.changes import BornAt, DecidedAt, Decision, decision_of
from logmem_projections.query.progress import ClearedAfter
from logmem_projections.query.uncovering import Covers, may_uncover
from logmem_projections.storage.files import STORAGE_ERRORS, explained

# Each partition's events, in order.
_Encoded = dict[int, list[bytes]]
# The cursors and the acknowledged offsets before a first attempt, which lands past both.
_Before = tuple[Cursors, Cursors]

# The most bytes that `retry_since` adds to an event.
_RETRY_BYTES = 40
_HOW_TO_RETRY = "`await error.retry()` finishes the call, and applies it at most once"


class _TooLate(Exception):
    """A retry cannot be applied safely, now or later."""


class Writer:
    def __init__(
        self,
        lifecycle: Lifecycle,
        clock: Clock,
        log: Log,
        appender: Appender,
        follower: Follower,
        reader: Reader,
        histories: KeyHistories,
        quotas: Quotas | None,
    ) -> None:
        self._lifecycle = lifecycle
        self._clock = clock
        self._log = log
        self._partitions = log.header.partitions
        self._appender = appender
        self._follower = follower
        self._reader = reader
        self._histories = histories
        self._quotas = quotas
        self.formats = FormatGate(log, reader, clock, lifecycle.timeout)
        self._deciding = 0
        self._quiet = asyncio.Event()

    async def write(self, write: Write) -> Decision:
        deadline, appender = self._deadline(), self._appender
        if appender.queued_bytes >= QUEUE_BYTES:
            await appender.wait_for_room(deadline)
        events = write.events
        is_plain = not (write.decides or write.since or write.request or self._quotas)
        if not (is_plain and len(events) == 1 and events[0].v <= self.formats.passes):
            return await self._check_and_send(write)
        # Most writes are one memory, and this short way takes a quarter less time on the loop.
        partition = owner(events[0], self._partitions)
        if partition is None or may_uncover(events[0]):
            return await self._check_and_send(write)
        values = [codec.encode(events[0], self.event_limit(write.limit))]
        before = self._follower.cursors, appender.acknowledged
        try:
            await appender.submit(partition, values, deadline)
        except OutcomeUnknown as unknown:
            again = partial(self._send_again, write, {partition: values}, before, None)
            raise _resumable(unknown, again) from None
        return LANDED

    async def wait_for_calls(self, timeout: float) -> None:
        """Let calls whose intents have landed learn their outcomes."""
        await asyncio.sleep(0)
        if self._deciding:
            self._quiet.clear()
            waiting = asyncio.ensure_future(self._quiet.wait())
            await asyncio.wait([waiting], timeout=timeout)
            waiting.cancel()

    def event_limit(self, limit: int) -> int:
        """`limit`, or less where the log has no room for that and a retry."""
        room = self._log.batch_limit - _RETRY_BYTES - RECORD_OVERHEAD
        return limit if limit < room else room

    @one_deadline
    async def _check_and_send(self, write: Write) -> Decision:
        if ending := [*filter(may_uncover, write.events)]:
            covers = await self._reader.read(Covers(ending), "local")
            write = replace(write, events=[*write.events, *covers])
        write = await self.formats.fitted(write)
        if write.request is not None:
            return await self._send_request(write, write.request)
        async with self._room_for(write.events):
            return await self._send(write, self._encode(write))

    async def _send(self, write: Write, encoded: _Encoded) -> Decision:
        if write.since is not None:
            again = partial(self._send_again, write, encoded, (write.since, write.since), None)
            return await _resumed(again)
        before = self._follower.cursors, self._appender.acknowledged
        offsets = None
        try:
            offsets = await self._append(encoded)
            if not write.decides:
                return LANDED
            if write.certain:
                return Outcome(Verdict.APPLIED, max(offsets.values()) + 1), MISSING
            decision = await self._learn(write.events[0], offsets)
        except OutcomeUnknown as unknown:
            again = partial(self._send_again, write, encoded, before, offsets)
            raise _resumable(unknown, again) from None
        return _unless_too_late(decision)

    async def _send_request(self, write: Write, request: requests.RequestRecord) -> Decision:
        """Send the events, with the request's record, to each partition that lacks that record.

        Two attempts at one request may both find no record. They have the same ids, so the fold
        applies their events once. A clear frees ids, so memories also say since when they stand.
        """
        assert request.scope is not None
        cursors = await self._reader.catch_up("fresh")
        records = await self._reader.read(requests.Records(request.scope, request.key), "local")
        events = await self._guarded(write.events, cursors)
        encoded = self._encode(replace(write, events=events)) or {0: []}
        # A record follows its partition's events, so the first of them stands that much earlier.
        offsets = {
            each.partition: each.offset - len(encoded.pop(each.partition))
            for each in records
            if each.partition in encoded
        }
        if encoded:
            for partition, values in encoded.items():
                stamp = self._clock.stamp()
                record = requests.event_for(request, partition, self._partitions, *stamp)
                values.append(codec.encode(record, self.event_limit(write.limit)))
            self._check_atomic(write, encoded)
            async with self._room_for(events):
                try:
                    offsets |= await self._append(encoded)
                except OutcomeUnknown as unknown:
                    again = partial(self._send_request, write, request)
                    raise _resumable(unknown, again) from None
        if not write.decides:
            return LANDED
        if records and isinstance(intent := events[0], NamedEvent):
            return await self._recall_outcome(intent, offsets)
        return await self._learn(events[0], offsets)

    async def _recall_outcome(self, intent: NamedEvent, offsets: dict[int, int]) -> Decision:
        """Return the outcome of a repeated request's intent.

        The answer is None if the key has been forgotten since.
        """
        (offset,) = offsets.values()
        try:
            outcome, answer = await self._learn(intent, offsets)
        except OutcomeLost:
            if getattr(intent, "if_version", None) is not None:
                raise
            outcome, answer = Outcome(Verdict.APPLIED, offset + 1), None
        born = await self._reader.read(BornAt(intent.scope, intent.key), "local")
        return outcome, None if born is None or offset < born else answer

    @one_deadline
    async def _send_again(
        self, write: Write, encoded: _Encoded, before: _Before, offsets: dict[int, int] | None
    ) -> Decision:
        landed = offsets or await self._landed_with_memories(write)
        if not landed:
            landed = await self._append(await self._as_retry(encoded, before))
        return await self._learn(write.events[0], landed) if write.decides else LANDED

    async def _as_retry(self, encoded: _Encoded, before: _Before) -> _Encoded:
        """Each event with the offset from which its first attempt could have landed.

        A memory is known by its id, but a clear frees ids. So no memory is sent again past a clear.
        """
        since = checked = tuple(map(max, *before))
        events = {p: [*map(codec.decode, values)] for p, values in encoded.items()}
        memories = {
            (event.scope, event.kind, partition, is_generated(event.id) or bool(event.sources))
            for partition, group in events.items()
            for event in group
            if isinstance(event, Remembered | Retired | Revised)
        }
        if memories:
            cleared, checked = await self._reader.read(ClearedAfter([*memories], since), "fresh")
            if cleared:
                raise _TooLate
        for partition, group in events.items():
            for event in group:
                if isinstance(event, Intent):
                    event.retry_since = since[partition]
        return {
            partition: [*map(codec.encode_json, await self._guarded(group, checked))]
            for partition, group in events.items()
        }

    async def _guarded(self, events: Sequence[Event], cursors: Cursors) -> list[Event]:
        """The events, with each memory marked to do nothing if a clear lands after `cursors`."""
        guarded: list[Event] = []
        v = 2 if self.formats.passes > 1 else await self.formats.current()
        for index, event in enumerate(events):
            if isinstance(event, Cleared):  # The batch's own clear must not void what follows it.
                return [*guarded, *events[index:]]
            if isinstance(event, Remembered | Retired):
                since = cursors[owner(event, self._partitions) or 0]
                marked = replace(event, v=max(event.v, 2), retry_since=since)
                event = marked if v > 1 else event
            guarded.append(event)
        return guarded

    async def _landed_with_memories(self, write: Write) -> dict[int, int]:
        """Return where a clear landed, if it did. The memories that replace it landed with it."""
        intent, last = write.events[0], write.events[-1]
        if not (write.decides and isinstance(intent, Intent) and isinstance(last, Remembered)):
            return {}
        partition = owner(last, self._partitions) or 0
        offset = await self._reader.read(DecidedAt(partition, intent.intent), "fresh")
        return {} if offset is None else {partition: offset}

    def _room_for(self, events: Sequence[Event]) -> AbstractAsyncContextManager[None]:
        return nullcontext() if self._quotas is None else self._quotas.room_for(events)

    def _deadline(self) -> float:
        deadline = self._lifecycle.deadline()
        if frozen_at := self._log.header.frozen_at:
            raise InvalidInput(
                f"this store is read-only: it shows the log as of {frozen_at.isoformat()}; "
                "write to the live store"
            )
        return deadline

    def _encode(self, write: Write) -> _Encoded:
        limit = self.event_limit(write.limit)
        encoded: _Encoded = {}
        for event in write.events:
            raw = codec.encode(event, limit)
            for partition in partitions_for(event, self._partitions):
                encoded.setdefault(partition, []).append(raw)
        self._check_atomic(write, encoded)
        return encoded

    def _check_atomic(self, write: Write, encoded: _Encoded) -> None:
        room = self._log.batch_limit - _RETRY_BYTES
        for values in encoded.values() if write.atomic or write.decides else ():
            if len(values) > 1 and size_of(values) > room:
                raise InvalidInput(
                    f"these events are {size_of(values):,} bytes together, and one atomic write "
                    f"holds at most {room:,}; write them in smaller groups"
                )

    async def _append(self, encoded: _Encoded) -> dict[int, int]:
        """Returns each partition's first offset."""
        deadline = self._deadline()
        appender, limit = self._appender, self._log.batch_limit
        if len(encoded) == 1:
            ((partition, values),) = encoded.items()
            if len(values) == 1:
                return {partition: await appender.submit(partition, values, deadline)}
        offsets: dict[int, int] = {}
        # A partition's next chunk waits for the last, so that a failure leaves no hole.
        for chunks in zip_longest(*[_chunks(values, limit) for values in encoded.values()]):
            sent = {p: chunk for p, chunk in zip(encoded, chunks, strict=True) if chunk}
            failure: BaseException | None = None
            try:
                futures = [appender.submit(p, chunk, deadline) for p, chunk in sent.items()]
                results = await asyncio.gather(*futures, return_exceptions=True)
            except LogmemError as error:
                results = [error] * len(sent)
            for partition, result in zip(sent, results, strict=True):
                if isinstance(result, int):
                    offsets.setdefault(partition, result)
                elif not isinstance(failure, OutcomeUnknown):
                    failure = result
            if failure is not None:
                raise OutcomeUnknown(f"only part has landed: {failure}") if offsets else failure
        return offsets

    async def _learn(self, intent: Event, offsets: dict[int, int]) -> Decision:
        """Return the outcome of an intent that has landed. If it has several, return the worst."""
        deadline, target = call_began() + self._lifecycle.timeout, [0] * self._partitions
        for partition, offset in offsets.items():
            target[partition] = offset + 1
        self._deciding += 1
        try:
            await self._follower.reach(tuple(target), deadline)
            homes = partitions_for(intent, self._partitions)
            decisions = [await self._look_up(intent, p, offsets[p], deadline) for p in homes]
        except OutcomeLost:
            raise
        except LogmemError as error:
            raise OutcomeUnknown(f"the write is in the log, but {error}") from None
        except STORAGE_ERRORS as error:
            reason = explained(error, self._follower.database.folder)
            raise OutcomeUnknown(f"the write is in the log, but {reason}") from None
        finally:
            self._deciding -= 1
            if not self._deciding:
                self._quiet.set()
        return decisions[0] if len(decisions) == 1 else max(decisions, key=lambda d: d[0].verdict)

    async def _look_up(
        self, intent: Event, partition: int, offset: int, deadline: float
    ) -> Decision:
        assert isinstance(intent, Intent)
        recorded = decision_of(self._follower.database, intent, partition, offset)
        # The table of outcomes is bounded, and may have dropped this one. The log still has it.
        return recorded or await self._histories.decide_again(intent, partition, offset, deadline)


def _unless_too_late(decision: Decision) -> Decision:
    if decision[0].verdict == Verdict.TOO_LATE:
        raise OutcomeUnknown(
            "the retry was not applied: a purge or too many writes have passed to tell whether "
            "the first attempt landed; read the state, and write again if need be"
        )
    return decision


def _resumable(cause: LogmemError, again: Callable[[], Awaitable[Decision]]) -> OutcomeUnknown:
    message = f"the write may or may not have landed: {cause}. {_HOW_TO_RETRY}"
    return OutcomeUnknown(message, partial(_resumed, again))


async def _resumed(again: Callable[[], Awaitable[Decision]]) -> Decision:
    try:
        decision = await again()
    except _TooLate:
        raise OutcomeUnknown(
            "the retry was not applied: the scope has been cleared since, or purged twice, and "
            "the first attempt may have landed before that; write again if it is still wanted"
        ) from None
    except LogmemError as error:
        # Whatever became of the retry, the first attempt's outcome is still unknown.
        raise _resumable(error, again) from None
    return _unless_too_late(decision)


def _chunks(values: list[bytes], limit: int) -> list[list[bytes]]:
    chunks: list[list[bytes]] = []
    room = 0
    for value in values:
        room -= len(value) + RECORD_OVERHEAD
        if room < 0:
            chunks.append([])
            room = limit - len(value) - RECORD_OVERHEAD
        chunks[-1].append(value)
    return chunks
