from unittest.mock import AsyncMock

import pytest

import logmem
from logmem import admin
from logmem_projections.rows.keys import tokens
from tests.support import raw, topics
from tests.support.samples import answers, fill


class Copies:
    name, version = "copies", 1

    def fold(self, view, change):
        if change.type == "remembered":
            view.put(change.id, change.data["content"])


async def write_and_forget_markers(mem, clock):
    """In each place where content can be. Lower case, so that an index's terms match too."""
    ana, bo = mem.scope(user="ana"), mem.scope(user="gone")
    memory = await ana.remember("a zzmark text", metadata={"zzmark": "zzmark"})
    await ana.improve(memory, note="zzmark")
    await ana.remember("zzmark", ttl=60)
    await ana.remember("alive", id="twice")
    await ana.remember("zzmark", id="twice")
    await bo.remember("zzmark")
    await bo.scope(agent="zzmark", conversation="zzmark").remember("a", id="zzmark", kind="zzmark")
    await bo.scope(conversation="zzmark").set_named("zzmark", 1)
    await bo.scope(conversation="zzmark").recall("a")
    await bo.set_named("k", "zzmark")
    for key, ttl in (("forgotten", None), ("expired", 60), ("reborn", None), ("renewed", 60)):
        await ana.set_named(key, {"a": "zzmark"}, ttl=ttl)
        await ana.update_named(key, {"b": "zzmark"})
        await ana.append_at(key, ["zzmark"], "zzmark")
    with pytest.raises(logmem.Conflict):
        await ana.set_named("forgotten", "zzmark", if_version=0)
    assert len(await ana.recall("zzmark")) >= 2
    await ana.forget(memory)
    await bo.forget_all()
    await ana.forget_named("forgotten")
    await ana.forget_named("reborn")
    clock.advance(61)
    for key in ("reborn", "renewed"):
        await ana.update_named(key, {"second": "life"})


async def test_an_index_that_is_behind_a_purge_misses_nothing(tmp_path, monkeypatch):
    async with logmem.open(tmp_path) as mem:
        gone = await mem.remember("old pear")
        assert len(await mem.recall("pear")) == 1
        await mem.remember("new pear")
        await mem.forget(gone)
        # As if it were killed before it came to the indexes.
        monkeypatch.setattr(mem._backend.indexes.searcher, "purge", AsyncMock())
        await admin.purge(mem)
        assert [item.content for item in await mem.recall("pear")] == ["new pear"]


async def test_no_file_holds_what_was_forgotten_and_the_rest_is_whole(site, clock):
    async with site.open(projections=[Copies]) as mem, site.open() as bystander:
        await fill(mem)
        await write_and_forget_markers(mem, clock)
        await mem.projection("copies").get("twice")
        before = await answers(bystander)
        assert raw.files_holding("zzmark", site.path)
        purged = await admin.purge(mem)
        assert (purged.removed > 15, purged.deferred) == (True, 0)
        assert raw.files_holding("zzmark", site.path) == []
        assert await answers(bystander) == before
        assert await mem.projection("copies").get("twice") == "alive"
        assert (await mem.scope(user="ana").recall("alive"))[0].content == "alive"
        assert (await admin.verify(mem)).differing == 0
        await admin.replay(mem)
        assert await answers(bystander) == before


async def test_kafkas_cleaner_removes_those_records_and_no_others(
    broker, kafka_url, tmp_path, clock
):
    if broker.data_dir is None:
        pytest.skip("the broker's files are out of reach; set LOGMEM_TEST_KAFKA_DATA")
    await topics.create(kafka_url, topics.EAGER_CLEANING, partitions=2)

    def on_broker(marker):
        folders = topics.partition_folders(broker, kafka_url)
        return [path for folder in folders for path in raw.files_holding(marker, folder)]

    async def cleaned():
        return not on_broker("zzmark")

    async with logmem.open(tmp_path / "lagging", log=kafka_url) as lagging:
        await lagging.scope(user="ana").set_named("renewed", {"seen": "only this"})
        await lagging.count()
    async with logmem.open(tmp_path / "store", log=kafka_url) as mem:
        await fill(mem)
        await write_and_forget_markers(mem, clock)
        before = await answers(mem)
        assert on_broker("zzmark")
        await admin.purge(mem)
        await raw.eventually(cleaned, 120)
        assert on_broker("a clean start")
        assert (await admin.purge(mem)).removed == 0
    for folder in ("store", "new", "lagging"):
        async with logmem.open(tmp_path / folder, log=kafka_url) as mem:
            assert await answers(mem) == before
            assert (await admin.verify(mem)).differing == 0


async def test_a_topic_that_would_never_erase_is_refused(kafka_url):
    await topics.create(kafka_url, {"retention.ms": "-1"})
    async with logmem.open(log=kafka_url) as mem:
        with pytest.raises(logmem.InvalidInput, match=r"cleanup\.policy=compact"):
            await admin.purge(mem)


async def test_a_purged_id_stays_barred(mem):
    await mem.forget(await mem.remember("x", id="mine"))
    await admin.purge(mem)
    await admin.replay(mem)
    await mem.remember("x", id="mine")
    assert await mem.count() == 0


async def test_a_damaged_projection_costs_no_live_record(site):
    async with site.open() as mem:
        await mem.remember("precious")
        (item,) = await mem.recall()
        mem._backend.follower.database.write(
            lambda txn: txn.delete(tokens(mem._scope).id_key(item.id)), 5
        )
        assert (await admin.purge(mem)).removed == 0
