"""A scope's live data as events, and such events back into a store."""

from collections.abc import AsyncIterator, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import assert_never

from msgspec.structs import replace

from logmem.api.memory import Memory
from logmem.api.scoped import backend_of, scope_of_handle
from logmem.engine.backend import Backend, Export, Write
from logmem.runtime.tasks import on_own_thread
from logmem_projections.errors import OutcomeUnknown, ScopeError
from logmem_projections.format import codec
from logmem_projections.format.events import (
    Cited,
    Improved,
    Remembered,
    Retired,
    Scope,
    Set,
    Source,
)
from logmem_projections.format.subjects import format_needed
from logmem_projections.query.export import Content
from logmem_projections.query.lookups import Relinked

_EVENTS_AT_ONCE = 2000
_BYTES_AT_ONCE = 4 * 1024 * 1024


def dump(memory: Memory) -> AsyncIterator[Content]:
    """Memories in log order, each with its feedback, and then named values."""
    return backend_of(memory).stream(Export(scope_of_handle(memory)))


async def load(memory: Memory, events: Iterable[Content]) -> int:
    """Safe to repeat: memories and feedback are known by their ids, and keys are only created.

    A source is known by its scope and id, and must come before what was derived from it.
    """
    backend, scope = backend_of(memory), scope_of_handle(memory)
    sent, source = 0, iter(events)
    while chunk := await on_own_thread(partial(_some, source)):
        for event in chunk:
            if not scope.covers(event.scope):
                raise ScopeError(f"{event.scope} is outside the scope that is being loaded")
        try:
            await _store(backend, chunk)
        except OutcomeUnknown as error:
            raise OutcomeUnknown(
                f"only part was stored; it is safe to run again ({error})"
            ) from None
        sent += len(chunk)
    return sent


async def _store(backend: Backend, chunk: list[Content]) -> None:
    waiting: list[Content] = []
    unsent: set[tuple[Scope, str]] = set()
    for event in (_restamped(backend, event) for event in chunk):
        if isinstance(event, Remembered | Retired | Cited):
            if any((source.scope, source.id) in unsent for source in event.sources):
                await backend.write(Write(waiting, limit=codec.MAX_RECORD_BYTES))
                waiting, unsent = [], set()
            if event.sources:
                own = [Source(event.scope, event.id, 0, 0, event.kind)] * isinstance(event, Cited)
                found = await backend.read(Relinked(event.scope, event.sources + own), "fresh")
                if None in found:
                    continue
                event.sources = [source for source in found if source]
                if isinstance(event, Cited):
                    event.target = event.sources.pop().offset
                event.v = format_needed(event)
            unsent.add((event.scope, event.id))
        waiting.append(codec.pack_vector(event) if isinstance(event, Remembered) else event)
    await backend.write(Write(waiting, limit=codec.MAX_RECORD_BYTES))


def _some(events: Iterator[Content]) -> list[Content]:
    chunk, room = [], _BYTES_AT_ONCE
    for event in islice(events, _EVENTS_AT_ONCE):
        chunk.append(event)
        if (room := room - len(codec.encode_json(event))) <= 0:
            break
    return chunk


def _restamped(backend: Backend, event: Content) -> Content:
    """`time` is when this log got it, which time travel goes by. `at` keeps the data's own."""
    time, intent = backend.clock.stamp()
    if isinstance(event, Cited):
        return replace(event, time=time)
    event = replace(event, v=format_needed(event), time=time, at=event.at or event.time)
    redact = backend.redact
    match event:
        case Remembered():
            event.content, event.metadata = redact(event.content), redact(event.metadata)
        case Improved():
            event.note, event.target = redact(event.note), None
        case Set():
            event.intent, event.if_version = intent, 0
            # LangGraph's pending writes are base 64, which a redactor would only break.
            if not event.key.startswith("langgraph.writes."):
                event.value = redact(event.value)
        case Retired():
            pass
        case _:
            assert_never(event)
    return event
