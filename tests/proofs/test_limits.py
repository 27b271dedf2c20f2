import asyncio
import gc
import os
import random
import resource
import statistics
import threading
from pathlib import Path

import pytest

import logmem
from logmem.engine import sweeper
from logmem.engine.appender import QUEUE_BYTES
from logmem_projections.fold import index_feed, outcomes
from tests.contract.test_bad_input import BAD_VALUES, MIB
from tests.support import raw
from tests.support.processes import race
from tests.support.sites import Site

on_linux = pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="it reads /proc")


def kilobytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def cap_memory(more):
    """The heap may grow by only this much. Mapped files do not count."""
    resource.setrlimit(resource.RLIMIT_DATA, (kilobytes("VmData") * 1024 + more,) * 2)


async def refuse_under_a_cap(mem, _):
    huge = "x" * 200 * MIB
    values = [value for value, _ in BAD_VALUES] + [huge, huge.encode(), {huge: 1}, [huge] * 1000]
    await mem.increment("threads started")
    cap_memory(100 * MIB)
    for value in values:
        with pytest.raises(logmem.InvalidInput):
            await mem.remember(value)
    for call in (mem.set_named(huge, 1), mem.remember("x", id=huge), mem.set_at("k", [huge], 1)):
        with pytest.raises(logmem.InvalidInput):
            await call
    with pytest.raises(logmem.InvalidInput):
        mem.scope(user=huge)


@on_linux
async def test_every_limit_refuses_under_a_memory_cap(tmp_path):
    await race(Site(tmp_path, None), "tests.proofs.test_limits:refuse_under_a_cap", 1)


async def test_writers_faster_than_the_log_wait_and_then_are_refused(site):
    async with site.open(timeout=10) as mem:
        log = mem._backend.log

        async def stalling(batches, deadline):
            await asyncio.sleep(deadline - asyncio.get_running_loop().time())
            return dict.fromkeys(batches, logmem.Unavailable("the log is stalled"))

        appender, queued = mem._backend.appender, []
        submit = appender.submit

        def measured(*write):
            done = submit(*write)
            queued.append(mem.stats().queued_bytes)
            return done

        log.append, appender.submit = stalling, measured
        payload = "x" * MIB
        with raw.with_time_left(mem, 2):
            errors = await asyncio.gather(
                *(mem.remember(payload) for _ in range(500)), return_exceptions=True
            )
        assert QUEUE_BYTES <= max(queued) <= QUEUE_BYTES + 2 * MIB
        assert {type(error) for error in errors} == {logmem.Unavailable}
        del log.append
        await mem.remember("room again")
        assert (await mem.count(), mem.stats().queued_bytes) == (1, 0)


async def soak(mem, _, seconds, *, events=1, ttl=2):
    """A steady mix of everything, on data that does not grow. Returns forty measurements.

    It lasts at least `seconds` and `events`, so that a slow machine too fills the bounded tables.
    """
    loop, chance = asyncio.get_running_loop(), random.Random(0)
    start = loop.time()

    def progress():
        return min((loop.time() - start) / seconds, mem.stats().appended / events)

    async def agent(number):
        while progress() < 1:
            user = mem.scope(user=f"u{number}")
            chat = user.scope(conversation=f"c{number}-{chance.randrange(5)}")
            memory = await chat.remember(f"note {chance.random()}", ttl=ttl)
            await user.update_named("state", {str(chance.randrange(20)): memory})
            await user.increment("turns")
            await chat.recall(chance.choice([None] * 9 + ["note"]))
            if chance.random() < 0.02:
                await user.forget_all()

    def rows():
        with mem._backend.follower.database.read() as txn:
            return txn.stat()["entries"]

    agents = asyncio.gather(*map(agent, range(16)))
    samples = []
    for number in range(40):
        while progress() < (number + 1) / 40 and not agents.done():
            await asyncio.sleep(0.05)
        if number % 10 == 0:
            options = mem._backend.options
            await (
                await logmem.open(options.path, log=options.address and options.address.url)
            ).close()
        gc.collect()
        samples.append(
            {
                "heap, kB": kilobytes("RssAnon"),
                "open files": len(os.listdir("/proc/self/fd")),
                "threads": threading.active_count(),
                "tasks": len(asyncio.all_tasks()),
                "rows of every table": rows(),
            }
        )
    await agents
    return samples, mem.stats().appended


async def soak_with_small_records(mem, number, seconds):
    """So that even a short run fills the bounded tables, and must then keep them level."""
    outcomes.WINDOW, outcomes.ANSWER_BYTES = 256, 32 * 1024
    index_feed.WINDOW = 64
    # What is kept for a time varies with the machine's speed, so it must be little beside the rest.
    outcomes.WAITING_SECONDS, sweeper._SECONDS_BETWEEN = 1, (0.05, 0.15)
    return await soak(mem, number, seconds, events=16_000, ttl=0.1)


@on_linux
@pytest.mark.timeout(900)
async def test_a_soak_shows_flat_memory_files_and_bookkeeping(site, sized):
    job = sized("soak_with_small_records", "soak")
    ((samples, events),) = await race(site, f"tests.proofs.test_limits:{job}", 1, sized(12, 600))
    print(f"\n{events} events")
    for name in samples[0]:
        third, last = (statistics.median(s[name] for s in samples[n : n + 10]) for n in (20, 30))
        print(f"{name}: {third} in the third quarter, {last} in the last")
        assert last <= third * sized(1.3, 1.1) + 2
