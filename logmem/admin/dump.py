"""A scope's live data as events, and such events back into a store."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator
from itertools import islice
from typing import Any

from msgspec.structs import replace

from logmem.admin.job import working
from logmem.api.memory import Memory
from logmem_projections.errors import OutcomeUnknown, ScopeError
from logmem_projections.format import codec
from logmem_projections.format.events import Event, Improved, Set
from logmem_projections.format.routing import owner
from logmem_projections.query import export
from logmem_projections.query.export import Content

_EVENTS_AT_ONCE = 2000
_BYTES_AT_ONCE = 4 * 1024 * 1024


async def dump(memory: Memory) -> AsyncIterator[Content]:
    """As of one moment: memories in log order, each with its feedback, and then named values."""
    engine = memory._engine
    await engine.level(None)
    async with working(engine) as job:
        txn = engine.store.read()
        job.at_end(txn.abort)
        events = export.of_scope(txn, memory._scope, engine.now(), await job.scratch())
        while chunk := await job.run(_some, events):
            for event in chunk:
                yield event


async def load(memory: Memory, events: Iterable[Content]) -> int:
    """Safe to repeat: memories and feedback are known by their ids, and keys are only created."""
    engine = memory._engine
    sent, source = 0, iter(events)
    async with working(engine) as job:
        while chunk := await job.run(_some, source):
            routed: dict[Any, list[Event]] = defaultdict(list)
            for event in chunk:
                if not memory._scope.covers(event.scope):
                    raise ScopeError(f"{event.scope} is outside the scope that is being loaded")
                routed[owner(event, engine.partitions)].append(_restamped(memory, event))
            try:
                await engine.writer.store(routed, None, limit=codec.MAX_RECORD_BYTES)
            except OutcomeUnknown as error:
                raise OutcomeUnknown(
                    f"only part was stored; it is safe to run again ({error})"
                ) from None
            sent += len(chunk)
    return sent


def _some(events: Iterator[Content]) -> list[Content]:
    chunk, room = [], _BYTES_AT_ONCE
    for event in islice(events, _EVENTS_AT_ONCE):
        chunk.append(event)
        if (room := room - len(codec.encode_json(event))) <= 0:
            break
    return chunk


def _restamped(memory: Memory, event: Content) -> Content:
    """`time` is when this log got it, which time travel goes by. `at` keeps the data's own."""
    time, intent = memory._engine.clock.stamp()
    event = replace(event, time=time, at=event.at or event.time)
    if isinstance(event, Set):
        return replace(event, intent=intent, if_version=0)
    return replace(event, target=None) if isinstance(event, Improved) else event
