"""A scope's changes, as a stream that can be resumed."""

from collections.abc import AsyncIterator
from functools import partial

from logmem.engine.engine import Engine
from logmem.logs.base import scan
from logmem.runtime.timing import deadline_in
from logmem_projections.errors import InvalidInput, LogMismatch, Unavailable
from logmem_projections.fold import effects
from logmem_projections.fold.effects import Change
from logmem_projections.fold.projector import Cursors, events_in, reached
from logmem_projections.format.events import Batch, Cleared, Scope, Scoped
from logmem_projections.format.routing import memory_partition
from logmem_projections.storage.scans import Budget, Transaction

_LOG_ID_LENGTH = 8
_DECODE_INLINE_RECORDS = 256


def starting_point(engine: Engine, after: object) -> Cursors:
    """Settled when `watch` is called, so that nothing written before the first step is missed."""
    engine.check_usable()
    if after is None:
        known = map(max, engine.follower.look(), engine.appender.acknowledged)
        return engine.log.known_ends() or tuple(known)
    if after == "start":
        return (0,) * engine.partitions
    log_id, _, offsets = after.rpartition(":") if isinstance(after, str) else ("", "", "")
    numbers = offsets.split(".")
    if not log_id or not all(n.isascii() and n.isdigit() and len(n) < 19 for n in numbers):
        raise InvalidInput(f'after must be "start" or a change\'s position, not {after!r:.60}')
    if log_id != engine.log.header.id[:_LOG_ID_LENGTH] or len(numbers) != engine.partitions:
        raise LogMismatch('that position is in another log; watch from "start", or from now')
    return tuple(map(int, numbers))


async def changes(
    engine: Engine, scope: Scope, start: Cursors, follow: bool
) -> AsyncIterator[Change]:
    cursors = list(start)
    log_id = engine.log.header.id[:_LOG_ID_LENGTH]
    ends = await engine.read(lambda txn, _: engine.core.cursors(txn), "fresh")
    if not reached(ends, start):
        raise LogMismatch('that position is past the end of this log; watch from "start"')
    while True:
        # Only as far as the core has got, since that is what knows each event's fate.
        async for batch in _batches(engine, tuple(cursors), ends):
            decode = partial(_in_scope, batch, scope, engine.partitions)
            quick = len(batch.records) <= _DECODE_INLINE_RECORDS
            for offset, event in decode() if quick else await engine.worker.run(decode):
                # Judged one at a time: the consumer may dawdle, and something be forgotten.
                judge = partial(_judged, engine, scope, event, batch.partition, offset)
                if change := await engine.read(judge, "local"):
                    cursors[batch.partition] = offset + 1
                    change.position = f"{log_id}:{'.'.join(map(str, cursors))}"
                    yield change
            cursors[batch.partition] = batch.end
        if not follow:
            return
        ends = await _news(engine, tuple(cursors))


async def _batches(engine: Engine, starts: Cursors, ends: Cursors) -> AsyncIterator[Batch]:
    rest = dict(enumerate(starts))
    for batch in engine.follower.latest:
        if batch.start == rest[batch.partition] and batch.end <= ends[batch.partition]:
            rest[batch.partition] = batch.end
            yield batch
    async for batch in scan(engine.log, rest, ends, engine.timeout):
        yield batch


async def _news(engine: Engine, seen: Cursors) -> Cursors:
    """Wait for the core to pass `seen`. An outage is only a longer wait."""
    while True:
        cursors = await engine.read(lambda txn, _: engine.core.cursors(txn), "local")
        if not reached(seen, cursors):
            return cursors
        await engine.follower.wait_for_change(deadline_in(1))
        if (error := engine.follower.error) and not isinstance(error, Unavailable):
            raise type(error)(*error.args)


def _in_scope(batch: Batch, scope: Scope, partitions: int) -> list[tuple[int, Scoped]]:
    found: list[tuple[int, Scoped]] = []
    for record, event in events_in(batch, partitions):
        if isinstance(event, Cleared):
            # It stands in every partition, and is shown from one.
            shown_here = memory_partition(event.scope, partitions) == batch.partition
            if shown_here and (scope.covers(event.scope) or event.scope.covers(scope)):
                found.append((record.offset, event))
        elif isinstance(event, Scoped) and scope.covers(event.scope):
            found.append((record.offset, event))
    return found


def _judged(
    engine: Engine,
    scope: Scope,
    event: Scoped,
    partition: int,
    offset: int,
    txn: Transaction,
    budget: Budget,
) -> Change | None:
    if effects.had_no_effect(txn, event, partition, offset, engine.core.cursors(txn)[partition]):
        return None
    redacted = effects.is_forgotten(txn, event, offset, engine.now())
    change = effects.describe(event, partition, offset, redacted=redacted)
    if not scope.covers(event.scope):
        change.user, change.agent, change.conversation = scope.user, scope.agent, scope.conversation
    return change
