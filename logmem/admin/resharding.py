"""Copying what is live in a log to a new, sharded one."""

import os
import time
from contextlib import AsyncExitStack
from dataclasses import replace as with_options
from typing import Unpack

from msgspec import Struct

from logmem.admin.copying import Copy, opened_as_copy, still_clock
from logmem.admin.live_contents import LiveContents
from logmem.api import opening
from logmem.api.arguments import NOT_GIVEN
from logmem.engine.options import Progress
from logmem.logs.address import KafkaSecurity
from logmem.shards.shard_set import shards_of
from logmem_projections.errors import InvalidInput
from logmem_projections.format.events import (
    Forgotten,
    Remembered,
    Set,
)


class Resharded(Struct):
    """What the new log holds, as verified. `sent` counts the events that this run wrote."""

    memories: int
    keys: int
    barred_ids: int
    sent: int
    seconds: float


async def reshard(
    path: str | os.PathLike[str],
    *,
    to_log: str,
    shards: int,
    log: str | None = None,
    to_path: str | os.PathLike[str] | None = None,
    drop_foreign_sources: bool = False,
    disk_budget: int | None = None,
    timeout: float = 10.0,
    progress: Progress | None = None,
    **security: Unpack[KafkaSecurity],
) -> Resharded:
    """Copy the store at `path` and `log` to the new log `to_log`, and verify the copy.

    It writes nothing to the old log. Run it again to resume. `to_path` keeps the new log's folder.
    """
    if to_log is None or shards is None:
        raise InvalidInput("a reshard needs to_log=kafka://... and a number of shards")
    began = time.monotonic()
    old = opening.open(path, log=log, timeout=timeout, create=False, **(security if log else {}))
    new = opening.open(
        NOT_GIVEN if to_path is None else to_path, log=to_log, timeout=timeout, shards=shards,
        disk_budget=disk_budget, **security,
    )  # fmt: skip
    clock = still_clock()
    async with AsyncExitStack() as stack:
        options = with_options(old.options, sweeps=False, disk_budget=disk_budget)
        source = shards_of(await opening.start(options, clock))
        stack.push_async_callback(source.control.close)
        name = source.control.header.id
        target = await stack.enter_async_context(opened_as_copy(new.options, clock, name))
        copy = Copy(LiveContents(source, "drop" if drop_foreign_sources else "refuse"), target)
        counts = await copy.run(progress)
    seconds = time.monotonic() - began
    return Resharded(counts[Remembered], counts[Set], counts[Forgotten], copy.sent, seconds)
