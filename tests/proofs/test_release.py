"""This version beside the real first release, on one folder and one log."""

import shutil
from contextlib import AsyncExitStack

import pytest

import logmem
from logmem import admin
from logmem_projections.fold.dispatch import CoreFold
from logmem_projections.fold.projector import Projector
from tests.admin.test_purge import Copies
from tests.support import raw
from tests.support.sites import Site

CONTENTS = "[item.content for item in await ana.recall({})]"


async def contents(scope, *query):
    return [item.content for item in await scope.recall(*query)]


async def test_both_releases_work_on_one_folder_and_one_log(site, release):
    async with release(site) as old:
        await old("await ana.remember('old pear', id='old')")
        async with site.open(projections=[Copies]) as mem:
            ana = mem.scope(user="ana")
            await ana.remember("new pear", id="new")
            for turn in range(1, 20, 2):
                assert await ana.increment("n") == turn
                assert await old("await ana.increment('n')") == turn + 1

            purges = [lambda: admin.purge(mem), lambda: old("await admin.purge(mem)")]
            replays = [lambda: admin.replay(mem), lambda: old("await admin.replay(mem)")]
            for maintain in purges + replays:
                secret = await ana.remember("zzsecret pear")
                assert len(await ana.recall("pear")) == 3
                assert len(await old(CONTENTS.format("'pear'"))) == 3
                assert await old(f"await ana.forget({secret!r})")
                await maintain()
                if maintain in purges and not site.log:
                    assert raw.files_holding("zzsecret", site.path) == []
                both = ["new pear", "old pear"]
                assert await contents(ana) == await old(CONTENTS.format("")) == both
                assert sorted(await contents(ana, "pear")) == both
                assert sorted(await old(CONTENTS.format("'pear'"))) == both
                assert await mem.projection("copies").get("old") == "old pear"
                assert await old("await mem.projection('copies').get('new')") == "new pear"
            assert (await admin.verify(mem)).differences == []
            assert await old("(await admin.verify(mem)).differences") == []


async def test_the_release_opens_a_folder_that_this_version_made_on_its_log(site, release):
    async with release(site.elsewhere()) as old:
        await old("await ana.remember('first')")
    shutil.rmtree(site.path / "projection", ignore_errors=True)
    async with site.open() as mem:
        await mem.scope(user="ana").remember("second")
    async with release(site) as old:
        assert await old(CONTENTS.format("")) == ["second", "first"]


async def test_a_released_folder_is_copied_and_not_folded_again(site, release, monkeypatch):
    async with release(site) as old:
        await old("await ana.remember('first', id='a')")
        assert await old("await mem.projection('copies').get('a')") == "first"
        assert await old("await ana.count()") == 1
    with monkeypatch.context() as patch:
        patch.setattr(Projector, "_fold_batch", lambda *_: pytest.fail("it folded the log"))
        async with site.open(projections=[Copies]) as mem:
            assert await contents(mem) == ["first"]
            assert await mem.projection("copies").get("a") == "first"
    async with site.open() as mem:
        assert (await admin.verify(mem)).differences == []


async def test_each_version_of_the_rows_has_its_own(site, monkeypatch):
    async with site.open(projections=[Copies]) as older:
        await older.remember("one", id="1")
        monkeypatch.setattr(CoreFold, "version", 99)
        async with site.open(projections=[Copies]) as newer:
            await older.remember("two", id="2")
            for mem in (older, newer):
                assert await contents(mem) == ["two", "one"]
                assert len(await mem.projection("copies").items()) == 2
            # Each folded every event itself, into rows that the other never touched.
            assert min(older.stats().folded, newer.stats().folded) >= 2
    folders = {path.name for path in (site.path / "projection").iterdir()}
    assert {"core.2", "core.99", "copies-v1.2", "copies-v1.99"} <= folders


async def test_a_record_that_is_no_event_is_set_aside_whatever_its_v(site):
    async with site.open() as mem:
        await raw.append(mem, 0, b'{"v": 220, "sensor": "mains"}')
    async with site.open() as mem:
        assert (await admin.status(mem)).projections[0].set_aside == 1


async def test_an_operator_sets_aside_a_record_that_only_looks_newer(site):
    async with site.open() as stuck, site.open(fold=False) as operator:
        await stuck.remember("before")
        offset = await raw.append(operator, 3, b'{"v": 220, "type": "voltage"}')
        with pytest.raises(logmem.LogMismatch, match=f"logmem set-aside 3 {offset}"):
            await stuck.count()
        with pytest.raises(logmem.InvalidInput, match="no record of a newer format"):
            await admin.set_aside(operator, 2, offset)
        await admin.set_aside(operator, 3, offset)
        await stuck.remember("after")
        assert await stuck.count() == 2
        for operation in (admin.replay, admin.purge):
            await operation(stuck)
        assert (await admin.verify(stuck)).differences == []
    shutil.rmtree(site.path / "projection")
    async with site.open() as newcomer:
        assert [c.type async for c in newcomer.watch("start", follow=False)] == ["remembered"] * 2
        (record,) = (await admin.status(newcomer)).projections[0].set_aside_records
        assert (record.partition, record.offset) == (3, offset)


async def test_a_log_stays_format_1_until_it_is_upgraded(site, release):
    stack = AsyncExitStack()
    old = await stack.enter_async_context(release(site))
    async with stack, site.open() as mem:
        ana = mem.scope(user="ana", agent="a")
        kept = await ana.remember("kept", vector=[0.5])
        await ana.improve(kept)
        await ana.forget(await ana.remember("gone"))
        await mem.scope(user="bo").forget_all()
        for call in (
            ana.remember("x", key="k"),
            ana.remember("x", sources=[kept]),
            ana.revise(kept, "x"),
            ana.retire("k"),
            ana.recall(receipt="r"),
            ana.improve(kept, by="me"),
        ):
            with pytest.raises(logmem.LogMismatch, match="logmem upgrade"):
                await call
        plan = await admin.upgrade(mem, dry_run=True)
        assert (plan.applied, "Replace every host" in plan.changes[0]) == (False, True)
        assert await old(CONTENTS.format("")) == ["kept"]
        assert await old("(await admin.status(mem)).projections[0].set_aside") == 0

        if site.log is None:
            with pytest.raises(logmem.Unavailable, match="stop its workers"):
                await admin.upgrade(mem)
            await old("await ana.remember('from a host that was left behind')")
            await stack.aclose()
        assert (await admin.upgrade(mem)).applied and not (await admin.upgrade(mem)).applied
        assert (await admin.status(mem)).format == 2
        if site.log:
            assert "upgrade logmem" in await old(CONTENTS.format(""))
            await old("await ana.remember('from a host that was left behind')")
        await ana.remember("a fact", key="k", sources=[kept])
        assert await mem.count() == 3
        await ana.forget(kept)
        assert await contents(mem) == ["from a host that was left behind"]
        assert (await admin.verify(mem)).differences == []


async def test_the_release_cannot_append_past_a_journal(tmp_path, release):
    site = Site(tmp_path, None)
    async with release(site) as old:
        await old("await ana.remember('old')")
    async with site.open() as mem, site.open() as other:
        await mem.remember_many(["one"]), await mem.remember_many(["two"])
        assert not (tmp_path / "log/journal").exists()
        await admin.upgrade(mem)
        await other.remember("three", key="k"), await other.remember("four")
        assert (tmp_path / "log/journal").exists()
        async with release(site, opens=False) as old:
            assert "upgrade logmem" in await old("None")
        await admin.purge(mem)
        assert await mem.count() == 5
    async with release(site, opens=False) as old:
        assert "upgrade logmem" in await old("None")
