"""A scope's live data as events: memories in log order with their feedback, then named values."""

from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

from logmem.engine.reader import Reader
from logmem.runtime.worker import Worker
from logmem_projections.format.events import Scope
from logmem_projections.query import export
from logmem_projections.query.export import Content
from logmem_projections.storage.generation import Generation


async def contents(
    reader: Reader, worker: Worker, folder: Path, scope: Scope
) -> AsyncIterator[Content]:
    """Memories are sorted by log position in scratch rows, so the heap does not grow with them."""
    await reader.catch_up(None)
    scratch = await worker.run(partial(Generation.scratch, folder))
    try:
        after: bytes | None = b""
        while after is not None:
            positions, after = await reader.read(export.MemoryPositions(scope, after), "local")
            await worker.run(partial(scratch.fill, positions))
        last = b""
        while page := await worker.run(partial(export.sorted_page, scratch, last)):
            events, done = await reader.read(export.MemoryEvents([key for _, key in page]), "local")
            last = page[done - 1][0]
            for event in events:
                yield event
    finally:
        worker.run(scratch.close)
    after = b""
    while after is not None:
        events, after = await reader.read(export.NamedEvents(scope, after), "local")
        for event in events:
            yield event
