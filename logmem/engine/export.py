"""A scope's live data as events: memories with their feedback, ended links, then named values."""

from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

from logmem.engine.reader import Reader
from logmem.runtime.worker import Worker
from logmem_projections.format.events import Scope
from logmem_projections.query import export
from logmem_projections.query.export import Content
from logmem_projections.query.recall import Resume
from logmem_projections.storage.generation import Generation


async def contents(
    reader: Reader, worker: Worker, folder: Path, scope: Scope
) -> AsyncIterator[Content]:
    """Memories are sorted by log position in scratch rows, so the heap does not grow with them."""
    reached = dict.fromkeys(range(len(await reader.catch_up(None))), 0)
    scratch = await worker.run(partial(Generation.scratch, folder))
    try:
        resume: Resume | None = (0, b"")
        while resume is not None:
            positions, resume = await reader.read(export.MemoryPositions(scope, resume), "local")
            await worker.run(partial(scratch.fill, positions))
        partition, stalled = 0, 0
        while reached:
            partition = partition if partition in reached else min(reached)
            next_page = partial(export.sorted_page, scratch, partition, reached[partition])
            if not (positions := await worker.run(next_page)):
                del reached[partition]
                continue
            # Only a faulty writer can make memories cite each other. Those are exported in log
            # order.
            order = reached if stalled <= 2 * len(reached) else {}
            page = await reader.read(export.MemoryEvents(positions, order), "local")
            stalled = stalled + 1 if page.reached == reached[partition] else 0
            reached[partition] = page.reached
            partition = partition if page.waits_for is None else page.waits_for
            for event in page.events:
                yield event
    finally:
        worker.run(scratch.close)
    for page_after in (partial(export.EndedLinks, scope), partial(export.NamedEvents, scope)):
        after: bytes | None = b""
        while after is not None:
            events, after = await reader.read(page_after(after), "local")
            for event in events:
                yield event
