"""Reaching past the API, as another program or a failing disk would."""

import asyncio
import os
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from logmem.runtime.timing import call_begun_at, deadline_in
from logmem_projections.errors import OutcomeUnknown


async def append(mem, partition, *values):
    """Append records as they are, through the handle's own log."""
    return await mem._backend.appender.submit(partition, list(values), deadline_in(10))


async def ends(mem):
    store = mem._backend.local
    if not hasattr(store, "cache"):
        return await store.log.ends(deadline_in(10))
    found = ()
    for number in range(store.parts.count):
        store.cache.use(number)
        async with store.cache.borrowed(number) as engine:
            found += await engine.log.ends(deadline_in(10))
    return found


def with_time_left(mem, seconds):
    """Hurries the calls that should time out. A short `timeout=` would hurry the set-up too."""
    return call_begun_at(deadline_in(seconds - mem._backend.timeout))


def files_holding(marker, folder):
    """What vanishes meanwhile counts too: it is being rewritten, so is not known to be clean."""
    assert len(marker) >= 5, "random bytes would spell so short a marker"
    found = []

    def unread(error):
        if Path(error.filename) != folder:
            found.append(Path(error.filename))

    for parent, _, names in os.walk(folder, onerror=unread):
        for path in (Path(parent, name) for name in names):
            try:
                if marker.encode() in path.read_bytes():
                    found.append(path)
            except FileNotFoundError as error:
                unread(error)
    return found


@contextmanager
def doubtful_appends(mem, *, land):
    """Each append reports `OutcomeUnknown`, after landing or not."""
    store = mem._backend.local
    own = getattr(store, "control", store).log
    real = type(own).append

    async def append(log, batches, deadline):
        if log is not own and not log.header.id.startswith(f"{own.header.id}-"):  # Its shards'.
            return await real(log, batches, deadline)
        if land:
            await real(log, batches, deadline)
        return dict.fromkeys(batches, OutcomeUnknown("the acknowledgement was lost"))

    with patch.object(type(own), "append", append):
        yield


async def eventually(check, seconds=60):
    """For what another process does in its own time."""
    async with asyncio.timeout(seconds):
        while not (result := await check()):
            await asyncio.sleep(0.05)
    return result


async def create_in_format(version, site):
    """Make the site's log, with the header that a release of that format gave it."""
    with patch("logmem.logs.base.FORMAT", version):
        await (await site.open()).close()
