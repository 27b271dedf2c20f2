"""A log that loses its newest records, and grows past them again."""

import asyncio
import shutil
import struct

import pytest

import logmem
from logmem import admin
from logmem.admin.dump import dump
from tests.support import raw, topics
from tests.support.sites import Site


async def keys_of(mem, **how):
    return [entry.key for entry in await mem.list_named(**how)]


async def first_history(mem):
    await mem.set_named("kept", 1)
    for key in ("lost 1", "lost 2"):
        await mem.set_named(key, 1)
    await mem.remember("a lost walrus")
    assert await mem.recall("walrus")
    return [change async for change in mem.watch("start", follow=False)][-1].position


async def second_history(site):
    async with site.elsewhere().open() as other:
        await other.remember("a later heron")
        await other.forget_named("kept")
        for key in ("later 1", "later 2"):
            await other.set_named(key, 1)


async def sees_only_the_second(mem, position):
    assert await keys_of(mem) == ["later 1", "later 2"]
    assert (await mem.recall("walrus"), len(await mem.recall("heron"))) == ([], 1)
    assert await mem.increment("n") == 1
    with pytest.raises(logmem.LogMismatch, match="position"):
        await anext(mem.watch(position))
    assert (await admin.verify(mem)).differing == 0


async def refuses_then_salvages_then_rebuilds(site, position, lost):
    for consistency in ("fresh", "local"):
        with pytest.raises(logmem.LogMismatch, match=lost):
            async with site.open(consistency=consistency) as mem:
                await keys_of(mem)
    async with site.open(consistency="local", on_divergence="salvage") as mem:
        assert len([event async for event in dump(mem)]) == 4
        with pytest.raises(logmem.LogMismatch, match=lost):
            await keys_of(mem, consistency="fresh")
        risks = [each.check for each in await admin.doctor(mem) if each.severity == "risk"]
        assert "divergence" in risks
    async with site.open(on_divergence="rebuild") as mem:
        await sees_only_the_second(mem, position)
    async with site.open() as mem:
        assert await keys_of(mem) == ["later 1", "later 2", "n"]


def cut_to_two_records(cluster):
    (segment,) = cluster.data_dir.glob("*/memory-0/*.log")
    content, at = segment.read_bytes(), 0
    for _ in range(2):
        at += 12 + struct.unpack_from(">i", content, at + 8)[0]
    segment.write_bytes(content[:at])


async def test_an_older_copy_of_an_embedded_log_that_has_grown_is_noticed(tmp_path):
    site, older = Site(tmp_path / "store", None), Site(tmp_path / "older", None)
    await (await site.open(partitions=1)).close()
    shutil.copytree(site.path, older.path)
    async with site.open() as mem:
        position = await first_history(mem)
    await second_history(older)
    shutil.rmtree(site.path / "log")
    shutil.copytree(older.path / "log", site.path / "log")
    await refuses_then_salvages_then_rebuilds(site, position, "offsets 3 to 3, and perhaps earlier")


async def test_a_topic_restored_from_a_backup_is_noticed(kafka_url, tmp_path):
    site = Site(tmp_path / "store", kafka_url)
    async with site.open(partitions=1) as mem:
        position = await first_history(mem)
    await topics.put_back_with_two_records(kafka_url)
    await second_history(site)
    await refuses_then_salvages_then_rebuilds(site, position, "to 4, and perhaps earlier")


async def test_a_handles_own_writes_are_marked_with_the_leaders_epoch(kafka_url, tmp_path):
    async with Site(tmp_path, kafka_url).open(partitions=1) as mem:
        follower = mem._backend.follower
        await mem.count()
        follower.offer(0, follower.cursors[0], [b"a record"])
        (batch,) = follower._own_appends.take(follower.cursors)
        assert (batch.end - batch.start, batch.epoch) == (1, 0)


@pytest.mark.timeout(600)
async def test_a_broker_that_lost_its_newest_records_is_noticed(own_cluster, tmp_path, caplog):
    with own_cluster() as cluster:
        site = Site(tmp_path / "closed", f"kafka://{cluster.servers}/memory")
        async with (
            site.open(partitions=1) as writer,
            site.elsewhere("refusing").open() as refusing,
            site.elsewhere("rebuilding").open(on_divergence="rebuild") as rebuilding,
            site.elsewhere("rebuilding").open(on_divergence="rebuild") as sharing,
        ):
            position = await first_history(writer)
            await writer.close()
            for mem in (refusing, rebuilding, sharing):
                assert await mem.recall("walrus")
            await asyncio.to_thread(cluster.restart, 1)
            assert await refusing.count() == 1  # A restart that loses nothing is no divergence.

            watching = asyncio.ensure_future(anext(rebuilding.watch()))
            await asyncio.to_thread(cluster.kill, 1)
            cut_to_two_records(cluster)
            await asyncio.to_thread(cluster.start)
            await (await logmem.open(log=site.log, timeout=60)).close()
            await second_history(site)

            lost = "offsets 2 to 4 of partition 0"
            for consistency in ("fresh", "local"):
                with pytest.raises(logmem.LogMismatch, match=lost):
                    await refusing.count(consistency=consistency)
            with pytest.raises(logmem.LogMismatch):
                await watching
            assert await keys_of(sharing) == ["later 1", "later 2"]
            assert await sharing.recall("walrus") == []
            await sees_only_the_second(rebuilding, position)
            assert lost in caplog.text
            await rebuilding.forget_named("n")

            # An operator's rebuild, from another handle, ends the refusal.
            await (await site.elsewhere("refusing").open(on_divergence="rebuild")).close()
            assert await raw.eventually(lambda: keys_of(refusing)) == ["later 1", "later 2"]
        await refuses_then_salvages_then_rebuilds(site, position, lost)
