"""From a shard's folder, which may be new, stale or dropped, to an engine that is fit to answer."""

import asyncio
from contextlib import AsyncExitStack, suppress
from functools import partial

from logmem.engine import epochs, opening
from logmem.engine.engine import Engine
from logmem.engine.options import Options
from logmem.logs.base import Log, is_cleaned
from logmem.shards import control as control_log
from logmem.shards import losses, topics
from logmem.shards.folders import Folders, erased_as, note_erased
from logmem_projections.errors import LogmemError
from logmem_projections.fold.projector import Cursors, Source, reached

# How long a local handle lets a stored shard catch up, before it answers from what is there.
_GRACE_SECONDS = 0.5


async def started(
    control: Engine,
    folders: Folders,
    number: int,
    options: Options,
    seen: Cursors | None,
    closing: AsyncExitStack,
) -> Engine:
    """Open a shard. `seen` is how far this handle had read or written it, if it was open before."""
    marks = await control.worker.run(partial(folders.marks_left, number))
    followed: control_log.Purge | None = None
    has_lost = False

    async def connect(options: Options, known: Source | None) -> Log:
        nonlocal followed, has_lost
        log = await topics.connect(control, number, options, known)
        closing.push_async_callback(log.close, 0)
        has_lost = await losses.accepts_a_loss(log, marks, options)
        if known is None and not control.lifecycle.is_closed:
            purge = (await control_log.purges(control, "local")).get(number)
            if purge and await is_cleaned(log, purge.lasts, control.timeout):
                followed = purge
        return log

    engine = await opening.start(options, control.clock, connect)
    closing.push_async_callback(engine.close)
    engine.indexes.lender, engine.sweeper.policies = control.indexes, control.reader
    if followed is not None:
        erased = erased_as(followed.name, engine.followers)
        await control.worker.run(partial(note_erased, engine.folder.path, erased))
    if has_lost:
        await epochs.begin(engine.writer, control.clock, [])
    if marks or (seen and not reached(engine.follower.refresh_cursors(), seen)):
        await engine.catch_up(options.progress)
    elif options.consistency == "local":
        # The shard was not folded while it was closed, so it gets a moment to catch up.
        with suppress(LogmemError, TimeoutError):
            async with asyncio.timeout(min(_GRACE_SECONDS, control.timeout / 4)):
                await engine.catch_up()
    if marks and options.fold:
        await control.worker.run(partial(folders.forget_marks, number))
    return engine
