"""LMDB's sharp edges, none of which may reach a user."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import logmem
from logmem_projections.storage import generation
from logmem_projections.storage.locks import FileLock
from tests.support.processes import begin, race, started
from tests.support.sites import Site


async def test_one_folder_opens_many_times_in_a_process_by_any_name(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "real")
    paths = [tmp_path / "real", tmp_path / "link", f"{tmp_path}/real/../real/"] * 3
    handles = await asyncio.gather(*map(logmem.open, paths))
    for number, mem in enumerate(handles, 1):
        assert await mem.increment("n") == number
        await mem.close()


async def test_a_folder_that_an_older_release_has_open_is_refused(tmp_path):
    async with logmem.open(tmp_path) as mem:
        await mem.remember("kept")
    older = FileLock(tmp_path / "log/users.lock")
    older.share()
    with pytest.raises(logmem.Unavailable, match=r"older release.*stop its workers"):
        await logmem.open(tmp_path)
    older.close()
    async with logmem.open(tmp_path) as mem:
        assert await mem.count() == 1


def test_a_new_file_may_take_the_inode_of_one_that_another_thread_is_closing(tmp_path):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: generation.Generation.scratch(tmp_path).close(), range(2000)))
    assert list(tmp_path.iterdir()) == []


async def write_much(mem, _):
    await mem.remember_many(["x" * 1_000_000] * 12)
    return await mem.count()


async def test_the_map_grows_here_and_follows_growth_elsewhere(tmp_path, monkeypatch):
    monkeypatch.setattr(generation, "_RESERVE", 2**20)
    site = Site(tmp_path, None)
    async with site.open() as mem:
        assert await write_much(mem, 0) == 12
        for _ in range(3):
            await race(site, "tests.projections.test_storage:write_much", 1)
        assert await mem.count() == 48
        assert await write_much(mem, 0) == 60


async def hold_readers(mem):
    held = [mem._backend.follower.database.read() for _ in range(300)]
    print(len(held), flush=True)
    await asyncio.Event().wait()


async def test_reader_slots_are_many_and_a_killed_processs_are_cleared(tmp_path):
    site = Site(tmp_path, None)
    async with site.open() as mem:
        async with started(site, "tests.projections.test_storage:hold_readers") as holder:
            await begin(holder)
            assert await holder.stdout.readline() == b"300\n"
            assert str(holder.pid) in mem._backend.follower.database.live.env.readers().split()
        for _ in range(300):
            await mem.increment("n")
        assert str(holder.pid) not in mem._backend.follower.database.live.env.readers().split()
