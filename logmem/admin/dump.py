"""A scope's live data as events, and such events back into a store."""

from collections.abc import AsyncIterator, Iterable, Iterator
from functools import partial
from itertools import islice

from msgspec.structs import replace

from logmem.api.memory import Memory
from logmem.api.scoped import backend_of, scope_of_handle
from logmem.runtime.tasks import on_own_thread
from logmem.runtime.timing import Clock
from logmem_projections.errors import OutcomeUnknown, ScopeError
from logmem_projections.format import codec
from logmem_projections.format.events import Improved, Set
from logmem_projections.query.export import Content

_EVENTS_AT_ONCE = 2000
_BYTES_AT_ONCE = 4 * 1024 * 1024


def dump(memory: Memory) -> AsyncIterator[Content]:
    """Memories in log order, each with its feedback, and then named values."""
    return backend_of(memory).export(scope_of_handle(memory))


async def load(memory: Memory, events: Iterable[Content]) -> int:
    """Safe to repeat: memories and feedback are known by their ids, and keys are only created."""
    backend, scope = backend_of(memory), scope_of_handle(memory)
    sent, source = 0, iter(events)
    while chunk := await on_own_thread(partial(_some, source)):
        for event in chunk:
            if not scope.covers(event.scope):
                raise ScopeError(f"{event.scope} is outside the scope that is being loaded")
        stamped = [_restamped(backend.clock, event) for event in chunk]
        try:
            await backend.append(stamped, None, limit=codec.MAX_RECORD_BYTES)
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


def _restamped(clock: Clock, event: Content) -> Content:
    """`time` is when this log got it, which time travel goes by. `at` keeps the data's own."""
    time, intent = clock.stamp()
    event = replace(event, time=time, at=event.at or event.time)
    if isinstance(event, Set):
        return replace(event, intent=intent, if_version=0)
    return replace(event, target=None) if isinstance(event, Improved) else event
