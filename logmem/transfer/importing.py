"""A checked file into a store."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from logmem import Memory
from logmem.admin.dump import load
from logmem.api.scoped import backend_of, scope_of_handle
from logmem.engine.options import Progress
from logmem.runtime.tasks import on_own_thread
from logmem.transfer.reading import CheckedFile, File, Reading, ReadOptions, check_file
from logmem_projections.errors import InvalidInput
from logmem_projections.format.codec import MAX_RECORD_BYTES
from logmem_projections.query.export import Content

_EVENTS_BETWEEN_REPORTS = 1000


async def import_file(
    memory: Memory, file: File, *, progress: Progress | None = None, **options: Any
) -> Reading:
    """Store a file's rows in a scope, or none if any is bad. Safe to run again.

    `options` are the fields of `ReadOptions`.
    """
    if unknown := options.keys() - ReadOptions.__annotations__.keys():
        raise InvalidInput(f"import_file has no option {min(unknown)!r}; check its spelling")
    cancelled = threading.Event()

    def go_on(done: int, total: int) -> None:
        if cancelled.is_set():
            raise InterruptedError

    with ExitStack() as stack:
        checking = check_file(file, scope_of_handle(memory), ReadOptions(**options), go_on)
        checked = await on_own_thread(lambda: stack.enter_context(checking), cancelled.set)
        await write_checked(memory, checked, progress)
        return checked.reading


async def write_checked(memory: Memory, checked: CheckedFile, progress: Progress | None) -> None:
    checked.check_fits(backend_of(memory).event_limit(MAX_RECORD_BYTES))
    loop = asyncio.get_running_loop()

    def events() -> Iterator[Content]:
        for done, event in enumerate(checked):
            if progress and done % _EVENTS_BETWEEN_REPORTS == 0:
                loop.call_soon_threadsafe(progress, done, checked.reading.events)
            yield event

    before = await memory.count()
    await load(memory, events())
    # Other writers move the count too, so it is kept within what the file can account for.
    checked.reading.added = min(max(await memory.count() - before, 0), checked.reading.memories)
