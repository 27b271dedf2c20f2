import asyncio
import os
import random
import resource
import signal
import sys
import tempfile
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import pytest

import logmem
from logmem import admin
from tests.support.processes import begin, race, result_of, started
from tests.support.sites import Site

NOBODY = 65534


@asynccontextmanager
async def daemon(site):
    log = ["--log", site.log] if site.log else []
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "logmem", "daemon", "--path", site.path, *log),
        *("--listen", "127.0.0.1:0", "--purge-every", "1"),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        await process.stderr.readline()
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


async def one_round(site, number, chance):
    """Two writers and one other process, each killed at its own moment. Returns what was acked."""
    other = ["daemon", "replay", "purge"][number % 3]
    async with AsyncExitStack() as stack:
        writers = {
            name: await stack.enter_async_context(started(site, "write_until_killed", name))
            for name in (f"{number}a", f"{number}b")
        }
        third = await stack.enter_async_context(
            daemon(site) if other == "daemon" else started(site, "maintain_until_killed", other)
        )
        await begin(*writers.values(), *([] if other == "daemon" else [third]))
        for victim in chance.sample([*writers.values(), third], 3):
            await asyncio.sleep(chance.uniform(0, 0.25))
            assert victim.returncode is None, "it failed by itself"
            victim.kill()
        return {
            name: Counter(line.split()[0] for line in (await writer.stdout.read()).splitlines())
            for name, writer in writers.items()
        }


@pytest.mark.timeout(1800)
async def test_sigkill_at_random_moments_loses_nothing(site, sized):
    chance, acknowledged = random.Random(1), {}
    rounds = sized(3, 100)
    for number in range(rounds):
        acknowledged |= await one_round(site, number, chance)
        async with site.open() as mem:
            assert (await admin.verify(mem)).differences == []
            for name, acks in acknowledged.items():
                chat = mem.scope(user="ana", conversation=name)
                ids = {item.id for item in await chat.recall(limit=None)}
                assert ids >= {str(n) for n in range(acks[b"remembered"])}
                assert not ids & {f"secret-{n}" for n in range(acks[b"forgot"])}
                assert await chat.fetch_named("count", 0) - acks[b"counted"] in (0, 1)
    writes = sum(acks.total() for acks in acknowledged.values())
    print(f"\n{rounds} rounds, {3 * rounds} kills, {writes} acknowledged writes, none lost")
    assert writes


async def stop_holding_the_lock(mem, which):
    engine = mem._backend
    (engine.log.database if which == "log" else engine.follower.database).write_lock.acquire(10)
    print("holding", flush=True)
    os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.parametrize("which", ["log", "projection"])
async def test_a_process_stopped_with_the_write_lock_makes_others_time_out(tmp_path, which):
    site = Site(tmp_path, None)
    job = "tests.proofs.test_crashes:stop_holding_the_lock"
    async with site.open(timeout=5) as mem, started(site, job, which) as stopped:
        await mem.increment("n")
        await begin(stopped)
        assert await stopped.stdout.readline() == b"holding\n"
        with pytest.raises(logmem.LogmemError, match="stopped or stuck") as raised:
            await mem.increment("n")
        stopped.kill()
        await stopped.wait()
        if which == "log":
            assert issubclass(raised.type, logmem.Unavailable)
            assert await mem.increment("n") == 2
        else:
            assert await raised.value.retry() == 2


@pytest.mark.timeout(900)
async def test_many_processes_share_one_folder(tmp_path, sized):
    site, processes = Site(tmp_path, None), sized(24, 200)
    numbers = await race(site, "count_up", processes, "increment", 5)
    assert sorted(n for some in numbers for n in some) == list(range(1, 5 * processes + 1))


async def fill_the_disk(mem, _):
    """A limit on file size gives the same failed writes as a full disk, and needs no mount."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    mem = await logmem.open(mem._backend.folder.path, timeout=5)
    await mem.remember_many(["x" * 10_000] * 100)
    await mem.count()
    _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, most))
    snapshot = mem._backend.folder.path.with_name("snapshot")
    for operation in (admin.replay(mem), admin.purge(mem), admin.snapshot(mem, snapshot)):
        with pytest.raises(logmem.Unavailable, match="full"):
            await operation
    with pytest.raises((logmem.Unavailable, logmem.OutcomeUnknown), match="full"):
        await mem.remember("x" * 1_000_000)
    assert (await mem.count(), snapshot.exists()) == (100, False)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
    await mem.remember("room again")
    await mem.close()


async def test_a_full_disk_is_named_and_leaves_the_store_usable(tmp_path):
    site = Site(tmp_path / "store", None)
    await race(site, "tests.proofs.test_crashes:fill_the_disk", 1)
    async with site.open() as mem:
        assert (await mem.count(), (await admin.verify(mem)).differing) == (101, 0)


async def open_without_permission(_, folder):
    if os.getuid() == 0:
        os.setuid(NOBODY)
    for path in (folder, f"{folder}/../new"):
        with pytest.raises(logmem.Unavailable, match="permissions"):
            await logmem.open(path)


async def test_a_read_only_folder_is_named(tmp_path):
    with tempfile.TemporaryDirectory() as parent:
        folder = Path(parent, "store")
        await (await logmem.open(folder)).close()
        for path in [*Path(parent).rglob("*"), Path(parent)]:
            path.chmod(0o555)
        job = "tests.proofs.test_crashes:open_without_permission"
        async with started(Site(tmp_path, None), job, str(folder)) as process:
            await begin(process)
            await result_of(process)
