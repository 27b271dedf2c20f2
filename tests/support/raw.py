"""Reaching past the API, as another program or a failing disk would."""

import asyncio
from contextlib import contextmanager

from logmem.runtime.timing import deadline_in
from logmem_projections.errors import OutcomeUnknown


async def append(mem, partition, *values):
    """Append records as they are, through the handle's own log."""
    return await mem._backend.appender.submit(partition, list(values), deadline_in(10))


async def ends(mem):
    return await mem._backend.log.ends(deadline_in(10))


def files_holding(marker, folder):
    found = []
    for path in folder.rglob("*"):
        try:
            if path.is_file() and marker.encode() in path.read_bytes():
                found.append(path)
        except FileNotFoundError:
            found.append(path)  # Being rewritten, so not yet known to be clean.
    return found


@contextmanager
def doubtful_appends(mem, *, land):
    """Each append reports `OutcomeUnknown`, after landing or not."""
    log = mem._backend.log
    real = log.append

    async def append(batches, deadline):
        if land:
            await real(batches, deadline)
        return dict.fromkeys(batches, OutcomeUnknown("the acknowledgement was lost"))

    log.append = append
    try:
        yield
    finally:
        del log.append


async def eventually(check, seconds=60):
    """For what another process does in its own time."""
    async with asyncio.timeout(seconds):
        while not (result := await check()):
            await asyncio.sleep(0.05)
    return result
