"""Cancelling, closing and forking are safe at any moment."""

import asyncio
import io
import os
import random
import threading
from contextlib import suppress

import anyio
import pytest

import logmem
import logmem.sync
from logmem import admin
from logmem.transfer import export_to
from tests.proofs.test_limits import on_linux
from tests.support import raw, topics
from tests.support.processes import race
from tests.support.sites import Site


async def with_much_forgotten(mem):
    await mem.scope(user="gone").remember_many(["x" * 500] * 1500)
    await mem.scope(user="kept").remember_many(["y" * 500] * 500)
    await mem.scope(user="gone").forget_all()


async def cancel_purges(mem, _, rounds):
    log = mem._backend.folder.log
    for turn in range(rounds):
        if turn and turn % 5 == 0:
            # A cancelled purge removes nothing, so each would have more to read than the last.
            await admin.purge(mem)
        await with_much_forgotten(mem)
        await mem.scope(user="kept").forget_all()
        before = set(log.glob("purge-*"))
        purging = asyncio.create_task(admin.purge(mem))
        while not purging.done() and set(log.glob("purge-*")) <= before:
            await asyncio.sleep(0)
        purging.cancel()
        await asyncio.wait([purging])
    await admin.purge(mem)
    return (await admin.verify(mem)).differing, len(list(log.glob("*/data.mdb")))


async def test_a_purge_can_be_cancelled_while_it_rewrites_the_log(tmp_path, sized):
    job = "tests.proofs.test_endings:cancel_purges"
    assert await race(Site(tmp_path, None), job, 1, sized(5, 100)) == [[0, 1]]


@pytest.mark.parametrize("name", ["purge", "replay", "snapshot", "verify", "export"])
async def test_closing_ends_a_job_under_way_and_the_folder_opens_again(site, name, sized):
    async with site.open() as mem:
        await with_much_forgotten(mem)
    chance, interrupted = random.Random(0), 0
    for turn in range(sized(4, 40)):
        mem = await site.open()
        jobs = {
            "snapshot": lambda mem, turn=turn: admin.snapshot(mem, site.path.with_name(f"s{turn}")),
            "export": lambda mem: export_to(mem, io.StringIO()),
        }
        job = asyncio.create_task((jobs.get(name) or getattr(admin, name))(mem))
        await asyncio.sleep(turn and chance.expovariate(50))
        assert await mem.close() is None
        try:
            await job
        except logmem.Unavailable as error:
            assert "closed; open it again" in str(error) or "handle is closed" in str(error)
            interrupted += 1
    assert interrupted
    async with site.open() as mem:
        assert (await mem.count(), (await admin.verify(mem)).differing) == (500, 0)


async def cancel_opens(mem, _, rounds):
    def descriptors():
        return len(os.listdir("/proc/self/fd"))

    options = mem._backend.options
    log, before = options.address and options.address.url, descriptors()
    for number in range(rounds):
        with anyio.move_on_after(0.001 * (number % 25)):
            await (await logmem.open(options.path.with_name(f"new-{number}"), log=log)).close()

    async def none_leaked():
        return descriptors() <= before + 2  # The open handle's own connections come and go.

    return await raw.eventually(none_leaked, 30)


@on_linux
async def test_an_open_that_is_cancelled_again_and_again_leaks_nothing(site, sized):
    assert await race(site, "tests.proofs.test_endings:cancel_opens", 1, sized(50, 500)) == [True]


async def fork_while_reading(mem, _, children):
    blocking = logmem.sync.open(mem._backend.folder.path, timeout=10)
    blocking.set_named("k", 1)
    database, stop = mem._backend.follower.database, threading.Event()

    def read():
        while not stop.is_set():
            list(database.rows())

    reader = threading.Thread(target=read)
    reader.start()
    codes = []
    for _ in range(children):
        if (child := os.fork()) == 0:
            try:
                os._exit(blocking.increment("forks") == 0)
            finally:
                os._exit(2)
        codes.append(os.waitpid(child, 0)[1])
    stop.set()
    reader.join()
    return codes, blocking.fetch_named("forks")


async def test_a_child_forked_in_the_middle_of_a_read_opens_the_store_again(tmp_path):
    job = "tests.proofs.test_endings:fork_while_reading"
    assert await race(Site(tmp_path, None), job, 1, 4) == [[[0] * 4, 4]]


class Values:
    name, version = "values", 1

    def fold(self, view, change):
        if change.type == "unset":
            view.delete(change.key)
        elif change.key:
            view.put(change.key, change.value)


async def test_a_lagging_projection_loses_a_forgotten_value_wherever_a_purge_stops(
    site, monkeypatch
):
    if site.log:
        await topics.create(site.log, topics.EAGER_CLEANING, partitions=1)
    async with site.open(projections=[Values]) as mem:
        for key in ("forgotten", "reborn"):
            await mem.set_named(key, {"secret": 1})
        assert len(await mem.projection("values").items()) == 2
    async with site.open() as mem:
        for key in ("forgotten", "reborn"):
            entry = await mem.update_named(key, {"more": 1})
            await mem.forget_named(key, if_version=entry.version)
        await mem.update_named("reborn", {"second": "life"})

        def killed(kept):
            raise logmem.Unavailable("killed")

        monkeypatch.setattr(mem._backend.folder, "empty_all_but", killed)
        with suppress(logmem.Unavailable):
            await admin.purge(mem)

        async def cleaned():
            return [change.type for change in await mem.history("forgotten")] == []

        await raw.eventually(cleaned, 120)
    async with site.open(projections=[Values]) as mem:
        assert await mem.projection("values").items() == [("reborn", {"second": "life"})]
