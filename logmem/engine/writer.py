"""One call's events: routing and appending them, learning their outcome, and retrying.

An error promises that nothing was written, unless it is `OutcomeUnknown`. That carries a retry,
which sends the same events again. Their ids make the fold apply them once.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, TypeVar

from logmem.engine.appender import QUEUE_BYTES, Appender, size_of
from logmem.engine.follower import Follower
from logmem.engine.history import History
from logmem.engine.lifecycle import Lifecycle
from logmem.engine.reader import Reader
from logmem.logs.base import RECORD_OVERHEAD, Log
from logmem.runtime.timing import one_deadline
from logmem_projections.errors import InvalidInput, LogmemError, LogMismatch, OutcomeUnknown
from logmem_projections.fold.horizon import is_generated
from logmem_projections.fold.outcomes import Outcome, Verdict
from logmem_projections.fold.projector import Cursors
from logmem_projections.format import codec
from logmem_projections.format.edits import MISSING
from logmem_projections.format.events import (
    Cleared,
    Event,
    Format,
    Intent,
    Remembered,
    Retired,
    Revised,
)
from logmem_projections.format.routing import owner, partitions_for
from logmem_projections.format.values import MAX_EVENT_BYTES
from logmem_projections.query.changes import DecidedAt, Decision, decision_of
from logmem_projections.query.progress import ClearedAfter, LogFormat
from logmem_projections.storage.files import STORAGE_ERRORS, explained

_T = TypeVar("_T")
_Encoded = dict[int, list[bytes]]
# The cursors and the acknowledged offsets before a first attempt, which lands past both.
_Before = tuple[Cursors, Cursors]
# Turns an outcome and its answer (a patched value, a new number) into the call's result.
Interpret = Callable[[Outcome, Any], _T]

# What `retry_since` adds to an event.
_RETRY_BYTES = 40
_HOW_TO_RETRY = "`await error.retry()` finishes the call, and applies it at most once"


class NeedsUpgrade(LogMismatch, InvalidInput):
    """Both a call that cannot be made and a log that is too old, so either `except` catches it."""


def needs_upgrade(feature: str) -> NeedsUpgrade:
    return NeedsUpgrade(
        f"{feature} needs format 2, and this log is of format 1; replace every host that "
        "runs an older logmem, then run `logmem upgrade` (admin.upgrade in Python)"
    )


class _TooLate(Exception):
    """A retry cannot be applied safely, now or later."""


class Writer:
    def __init__(
        self,
        lifecycle: Lifecycle,
        log: Log,
        appender: Appender,
        follower: Follower,
        reader: Reader,
        history: History,
    ) -> None:
        self._lifecycle = lifecycle
        self._log = log
        self._partitions = log.header.partitions
        self._appender = appender
        self._follower = follower
        self._reader = reader
        self._history = history
        self._format = log.header.v
        self._deciding = 0
        self._quiet = asyncio.Event()

    async def append(
        self,
        events: Sequence[Event],
        result: _T,
        *,
        atomic: bool = False,
        limit: int = MAX_EVENT_BYTES,
    ) -> _T:
        """For events that are safe to repeat as they are, and have no outcome to learn."""
        deadline = self._deadline()
        if self._appender.queued_bytes >= QUEUE_BYTES:
            await self._appender.wait_for_room(deadline)
        encoded = self._encode(events, atomic, limit)
        before = self._follower.cursors, self._appender.acknowledged
        try:
            await self._append(encoded, deadline)
        except OutcomeUnknown as unknown:
            raise _resumable(
                unknown, partial(self._append_again, encoded, before, result)
            ) from None
        return result

    async def append_one(self, event: Event, result: _T) -> _T:
        """As `append`, without its loops and second coroutine: a quarter less time on the loop."""
        deadline, appender = self._deadline(), self._appender
        if appender.queued_bytes >= QUEUE_BYTES:
            await appender.wait_for_room(deadline)
        partition = owner(event, self._partitions) or 0
        values = [codec.encode(event, self.event_limit(MAX_EVENT_BYTES))]
        before = self._follower.cursors, appender.acknowledged
        try:
            await appender.submit(partition, values, deadline)
        except OutcomeUnknown as unknown:
            again = partial(self._append_again, {partition: values}, before, result)
            raise _resumable(unknown, again) from None
        return result

    async def decide(
        self, events: Sequence[Event], interpret: Interpret[_T], *, certain: bool = False
    ) -> _T:
        """For an intent, which comes first, and the events that must land with it.

        A `certain` one cannot be refused, so the call need not wait for the fold.
        """
        deadline = self._deadline()
        if self._appender.queued_bytes >= QUEUE_BYTES:
            await self._appender.wait_for_room(deadline)
        encoded = self._encode(events, atomic=True, limit=MAX_EVENT_BYTES)
        before = self._follower.cursors, self._appender.acknowledged
        offsets = None
        try:
            offsets = await self._append(encoded, deadline)
            if certain:
                return interpret(Outcome(Verdict.APPLIED, max(offsets.values()) + 1), MISSING)
            decision = await self._learn(events[0], offsets, deadline)
        except OutcomeUnknown as unknown:
            again = partial(self._decide_again, events, encoded, before, offsets)
            raise _resumable(unknown, again, lambda decided: _told(interpret, *decided)) from None
        return _told(interpret, *decision)

    async def repeat(
        self, events: Sequence[Event], since: Cursors, *, atomic: bool, decides: bool
    ) -> Decision | None:
        """Retry a write whose first attempt, perhaps on another host, began at `since`."""
        if self._appender.queued_bytes >= QUEUE_BYTES:
            await self._appender.wait_for_room(self._deadline())
        encoded, before = self._encode(events, atomic, codec.MAX_RECORD_BYTES), (since, since)
        cause = OutcomeUnknown("its answer was lost")
        if decides:
            again = partial(self._decide_again, events, encoded, before, None)
            unknown = _resumable(cause, again, lambda decided: _told(lambda *_: decided, *decided))
        else:
            unknown = _resumable(cause, partial(self._append_again, encoded, before, None))
        decision: Decision | None = await unknown.retry()
        return decision

    async def log_format(self) -> Format:
        if self._format == 1:
            self._format = await self._reader.read(LogFormat(self._partitions), "fresh")
        return self._format

    async def require_format_2(self, feature: str) -> None:
        if await self.log_format() == 1:
            raise needs_upgrade(feature)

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
    async def _append_again(self, encoded: _Encoded, before: _Before, result: _T) -> _T:
        await self._append(await self._as_retry(encoded, before), self._deadline())
        return result

    @one_deadline
    async def _decide_again(
        self,
        events: Sequence[Event],
        encoded: _Encoded,
        before: _Before,
        offsets: dict[int, int] | None,
    ) -> Decision:
        landed = offsets or await self._landed_with_memories(events)
        if not landed:
            landed = await self._append(await self._as_retry(encoded, before), self._deadline())
        return await self._learn(events[0], landed, self._deadline())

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
        # The batch's own clear must not void the memories that follow it.
        guards = bool(memories) and await self.log_format() == 2
        for partition, group in events.items():
            for event in group:
                if isinstance(event, Intent):
                    event.retry_since = since[partition]
                    guards &= not isinstance(event, Cleared)
                elif guards and isinstance(event, Remembered | Retired):
                    event.v, event.retry_since = 2, checked[partition]
        return {p: [*map(codec.encode_json, group)] for p, group in events.items()}

    async def _landed_with_memories(self, events: Sequence[Event]) -> dict[int, int]:
        """Where a clear and the memories that replace it landed, which they do together."""
        intent, last = events[0], events[-1]
        if not isinstance(intent, Intent) or not isinstance(last, Remembered):
            return {}
        partition = owner(last, self._partitions) or 0
        offset = await self._reader.read(DecidedAt(partition, intent.intent), "fresh")
        return {} if offset is None else {partition: offset}

    def _deadline(self) -> float:
        deadline = self._lifecycle.deadline()
        if frozen_at := self._log.header.frozen_at:
            raise InvalidInput(
                f"this store is read-only: it shows the log as of {frozen_at.isoformat()}; "
                "write to the live store"
            )
        return deadline

    def _encode(self, events: Sequence[Event], atomic: bool, limit: int) -> _Encoded:
        room = self._log.batch_limit - _RETRY_BYTES
        limit = self.event_limit(limit)
        encoded: _Encoded = {}
        for event in events:
            raw = codec.encode(event, limit)
            for partition in partitions_for(event, self._partitions):
                encoded.setdefault(partition, []).append(raw)
        for values in encoded.values() if atomic and len(events) > 1 else ():
            if size_of(values) > room:
                raise InvalidInput(
                    f"these events are {size_of(values):,} bytes together, and one atomic write "
                    f"holds at most {room:,}; write them in smaller groups"
                )
        return encoded

    async def _append(self, encoded: _Encoded, deadline: float) -> dict[int, int]:
        """Returns each partition's first offset."""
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

    async def _learn(self, intent: Event, offsets: dict[int, int], deadline: float) -> Decision:
        """The outcome of an intent that has landed. Of several partitions', the worst."""
        target = [0] * self._partitions
        for partition, offset in offsets.items():
            target[partition] = offset + 1
        self._deciding += 1
        try:
            await self._follower.reach(tuple(target), deadline)
            homes = partitions_for(intent, self._partitions)
            decisions = [await self._look_up(intent, p, offsets[p], deadline) for p in homes]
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
        # The records are bounded, and others may have pushed ours out. The log still has it.
        return recorded or await self._history.decide_again(intent, partition, offset, deadline)


def _told(interpret: Interpret[_T], outcome: Outcome, answer: Any) -> _T:
    if outcome.verdict == Verdict.TOO_LATE:
        raise OutcomeUnknown(
            "the retry was not applied: a purge or too many writes have passed to tell whether "
            "the first attempt landed; read the state, and write again if need be"
        )
    return interpret(outcome, answer)


def _resumable(
    cause: LogmemError,
    again: Callable[[], Awaitable[Any]],
    finish: Callable[[Any], Any] = lambda result: result,
) -> OutcomeUnknown:
    async def resume() -> Any:
        try:
            result = await again()
        except _TooLate:
            raise OutcomeUnknown(
                "the retry was not applied: the scope has been cleared since, or purged twice, and "
                "the first attempt may have landed before that; write again if it is still wanted"
            ) from None
        except LogmemError as error:
            # Whatever became of the retry, the first attempt's outcome is still unknown.
            raise _resumable(error, again, finish) from None
        return finish(result)

    return OutcomeUnknown(f"the write may or may not have landed: {cause}. {_HOW_TO_RETRY}", resume)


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
