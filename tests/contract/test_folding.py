import asyncio
import shutil
import stat
import subprocess
import sys

import pytest

import logmem
from logmem import admin
from logmem.logs.embedded.log import EmbeddedLog
from logmem_projections.format.routing import memory_partition
from logmem_projections.rows import keys
from tests.support import raw
from tests.support.samples import answers, fill


async def test_a_deleted_projection_is_rebuilt_with_the_same_answers(site):
    async with site.open() as mem:
        await fill(mem)
        before = await answers(mem)
    shutil.rmtree(site.path / "projection")
    progress = []
    async with site.open(progress=lambda *step: progress.append(step)) as mem:
        assert await answers(mem) == before
    assert progress[-1][0] == progress[-1][1] > 0


@pytest.mark.local
async def test_a_reopened_folder_folds_only_what_is_new(site):
    async with site.open() as mem:
        await mem.remember_many(range(500))
        await mem.count()
    async with site.open() as mem:
        await mem.remember("new")
        assert await mem.count() == 501
        assert mem.stats().folded == 1


@pytest.mark.parametrize("size", [10, 100_000])
async def test_own_writes_fold_in_order_among_anothers_however_many_are_kept(site, size):
    async with site.open() as mem, site.elsewhere().open() as other:
        written = []
        for number in range(40):
            writer = other if number % 13 == 12 else mem
            written += await writer.scope(conversation="c").remember_many(["x" * size] * 2)
        items = await mem.scope(conversation="c").recall(limit=None, oldest_first=True)
        assert [item.id for item in items] == written
        assert (await admin.verify(mem)).differing == 0


async def test_a_fresh_read_sees_anyones_acknowledged_write(site):
    async with site.open() as writer, site.elsewhere().open() as reader:
        for number in range(100):
            await writer.set_named("k", number)
            assert await reader.fetch_named("k") == number


async def test_a_local_read_sees_its_own_writes_and_comes_to_see_others(site):
    async with site.open(consistency="local") as mem, site.elsewhere().open() as other:
        for number in range(100):
            await other.set_named("k", "theirs")
            await mem.set_named("k", number)
            assert await mem.fetch_named("k") == number
        await other.set_named("late", True)
        await raw.eventually(lambda: mem.fetch_named("late"))


async def test_a_loop_that_polls_lets_the_writer_run(mem):
    writer = asyncio.create_task(mem.set_named("flag", True))
    while not await mem.fetch_named("flag", consistency="local"):
        pass
    assert (await writer).value


@pytest.mark.local
async def test_concurrent_writes_share_commits_and_keep_their_order(mem):
    chat = mem.scope(conversation="c")
    await asyncio.gather(*(chat.remember(number) for number in range(300)))
    assert (mem.stats().appended, mem.stats().commits) == (300, 1)
    assert [i.content for i in await chat.recall(limit=None, oldest_first=True)] == [*range(300)]


async def test_close_finishes_the_calls_under_way_and_refuses_more(site):
    mem = await site.open()
    calls = [asyncio.create_task(mem.increment("n")) for _ in range(20)]
    await asyncio.sleep(0)
    await mem.close()
    await mem.close()
    assert sorted(await asyncio.gather(*calls)) == list(range(1, 21))
    for call in (mem.remember("x"), mem.recall(), mem.fetch_named("n", consistency="local")):
        with pytest.raises(logmem.Unavailable, match="closed"):
            await call
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_a_cancelled_call_disturbs_no_other(mem):
    calls = [asyncio.create_task(mem.increment("n")) for _ in range(40)]
    for call in calls[::2]:
        await asyncio.sleep(0)
        call.cancel()
    numbers = await asyncio.gather(*calls[1::2])
    assert len(set(numbers)) == 20
    assert max(numbers) <= await mem.fetch_named("n") <= 40


@pytest.mark.local
async def test_workers_can_leave_folding_to_another(site):
    async with site.open() as daemon, site.open(fold=False) as worker:
        assert [await worker.increment("n") for _ in range(3)] == [1, 2, 3]
        assert worker.stats().folded == 0 < daemon.stats().folded
    async with site.open(fold=False) as worker:
        assert await worker.count(consistency="local") == 0
        await worker.remember("x")
        with raw.with_time_left(worker, 0.5), pytest.raises(logmem.Unavailable, match="daemon"):
            await worker.count()


async def test_a_throwaway_keeps_nothing(site):
    async with logmem.open(log=site.log) as mem:
        await mem.remember("x")
        folder = mem._backend.folder.path
    assert not folder.exists()
    async with logmem.open(log=site.log) as mem:
        assert await mem.count() == (1 if site.log else 0)


async def test_create_false_creates_nothing(site):
    for _ in range(2):
        with pytest.raises(logmem.NotFound):
            await site.open(create=False)
    assert not site.path.exists()


async def test_files_are_for_their_owner_alone(site):
    async with site.open() as mem:
        await mem.remember("x")
        await admin.replay(mem)
    paths = [site.path, *site.path.rglob("*")]
    assert [p for p in paths if p.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)] == []


async def test_a_handle_refuses_another_event_loop(embedded):
    with pytest.raises(logmem.InvalidInput, match=r"logmem\.sync"):
        await asyncio.to_thread(asyncio.run, embedded.remember("x"))


@pytest.mark.unsharded
async def test_a_bad_record_is_set_aside_and_stops_nothing(mem):
    home = memory_partition(mem._scope, 8)
    head = b'{"type":"remembered","v":1,"time":"2024-01-01T00:00:00Z","id":"x",'
    head += b'"scope":{"namespace":"default"},'
    garbage = [
        *(b"", b"\xff\xfe", b"[]", b'{"type":"SECRET","v":1}'),
        head + b'"SECRET":1}',
        head + b'"content":' + b"[" * 101 + b"]" * 101 + b"}",
        head + b'"content":' + b"[" * 99999 + b"]" * 99999 + b"}",
        head + b'"content":"\\ud83d"}',
        head + b'"at":"0001-01-01T00:00:00+14:00"}',
    ]
    await raw.append(mem, home, *garbage)
    await raw.append(mem, (home + 1) % 8, head + b'"content":"in the wrong partition"}')
    await mem.remember("after")
    assert [item.content for item in await mem.recall()] == ["after"]
    core = (await admin.status(mem)).projections[0]
    assert core.set_aside == len(core.set_aside_records) == len(garbage) + 1
    assert "SECRET" not in repr(core)
    await admin.purge(mem)
    assert (await admin.verify(mem)).differing == 0


@pytest.mark.local
async def test_a_record_of_a_newer_format_asks_for_an_upgrade(site):
    async with site.open() as mem, site.open() as other:
        await mem.set_named("k", 1)
        await mem.fetch_named("k")
        await raw.append(other, 0, b'{"type":"dreamt","v":4}')
        with pytest.raises(logmem.LogMismatch, match="upgrade"):
            await mem.fetch_named("k")
        assert await mem.fetch_named("k", consistency="local") == 1
    with pytest.raises(logmem.LogMismatch, match="upgrade"):
        await site.open()


def test_importing_logmem_loads_no_kafka_client_numpy_or_cli_library():
    code = "import logmem, sys; print({'aiokafka', 'numpy', 'click'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.local
async def test_more_calls_can_wait_than_there_are_reader_slots(mem):
    ids = await mem.remember_many(range(5000))
    assert all(await asyncio.gather(*map(mem.forget, ids)))


async def test_an_awaited_handle_closes_at_the_end_of_async_with(site):
    async with await site.open() as mem:
        await mem.remember("kept")
    with pytest.raises(logmem.Unavailable, match="closed"):
        await mem.count()
    async with site.open() as mem:
        assert await mem.count() == 1


async def test_damage_met_while_learning_an_outcome_leaves_the_write_in_doubt(tmp_path):
    async with logmem.open(tmp_path, partitions=1) as mem:
        entry = await mem.set_named("n", 0)
        await mem.count()
        reach = mem._backend.follower.reach

        async def reach_then_damage(target, deadline):
            await reach(target, deadline)
            key = keys.OUTCOMES + keys.POSITION.pack(0, entry.version)
            mem._backend.follower.database.write(lambda txn: txn.put(key, b"\xc1"), 1)

        mem._backend.follower.reach = reach_then_damage
        with pytest.raises(logmem.OutcomeUnknown, match="damaged") as doubt:
            await mem.increment("n")
        del mem._backend.follower.reach
        await admin.replay(mem)
        assert await doubt.value.retry() == await mem.fetch_named("n") == 1


async def test_a_write_is_refused_once_a_shutdown_has_cancelled_every_task(tmp_path):
    others = asyncio.all_tasks()
    async with logmem.open(tmp_path) as mem:
        for task in asyncio.all_tasks() - others:
            task.cancel()
        with pytest.raises(logmem.Unavailable, match="closed"):
            await asyncio.wait_for(mem.remember("late"), 10)


async def test_a_cancelled_open_leaves_the_log_closed(tmp_path, monkeypatch):
    loop, open_log, opened = asyncio.get_running_loop(), EmbeddedLog.open, []

    def open_then_cancel(*arguments, **options):
        opened.append(open_log(*arguments, **options))
        loop.call_soon_threadsafe(opening.cancel)
        return opened[0]

    monkeypatch.setattr(EmbeddedLog, "open", open_then_cancel)
    opening = loop.create_task(logmem.open(tmp_path).__aenter__())
    with pytest.raises(asyncio.CancelledError):
        await opening
    with pytest.raises(logmem.Unavailable, match="closed"):
        opened[0].database.check_in_place()
