"""Folders and logs that an earlier version wrote, and records that a later one may have."""

import shutil

import pytest

import logmem
from logmem import admin
from logmem_projections.fold.dispatch import CoreFold
from logmem_projections.fold.projector import Projector
from logmem_projections.storage import integrity
from logmem_projections.storage.locks import FileLock
from tests.admin.test_purge import Copies
from tests.support import raw
from tests.support.processes import ROOT


async def contents(scope):
    return [item.content for item in await scope.recall()]


@pytest.mark.parametrize("version", [1, 2])
async def test_older_rows_are_copied_and_not_folded_again(tmp_path, monkeypatch, version):
    shutil.copytree(ROOT / f"tests/format-{version}/store", tmp_path / "store")
    # Git keeps no file's time, so the projections would look changed from outside.
    for state in tmp_path.glob("store/projection/*/state"):
        state.write_text(integrity.open_state())
    folded, fold = [], Projector._fold_batch

    def noting(self, txn, batch, *others):
        folded.append(batch.start)
        return fold(self, txn, batch, *others)

    with monkeypatch.context() as patch:
        patch.setattr(Projector, "_fold_batch", noting)
        mem = await logmem.open(tmp_path / "store")
    async with mem:
        assert 0 not in folded and await mem.count()
        assert (await admin.verify(mem)).differences == []


async def test_a_folder_whose_older_rows_an_older_release_has_open_is_refused(site, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(CoreFold, "version", 2)
        await (await site.open()).close()
    await (await site.open()).close()
    older = FileLock(site.path / "projection/core.2/users.lock")
    older.share()
    with pytest.raises(logmem.Unavailable, match=r"older release.*stop its workers"):
        await site.open()
    older.close()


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
    assert {"core.3", "core.99", "copies-v1.3", "copies-v1.99"} <= folders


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


async def test_a_log_stays_format_1_until_it_is_upgraded(site):
    await raw.create_in_format(1, site)
    async with site.open() as mem:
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
        assert (await admin.status(mem)).format == 1
        await ana.remember("written before the upgrade")

        if site.log is None:
            assert b"written before the upgrade" in (site.path / "log/journal").read_bytes()
            other_process = FileLock(site.path / "log/users.lock")
            other_process.share()
            with pytest.raises(logmem.Unavailable, match="stop its workers"):
                await admin.upgrade(mem)
            other_process.close()
        assert (await admin.upgrade(mem)).applied and not (await admin.upgrade(mem)).applied
        assert (await admin.status(mem)).format == 2
        await ana.remember("a fact", key="k", sources=[kept])
        assert await mem.count() == 3
        await ana.forget(kept)
        assert await contents(mem) == ["written before the upgrade"]
        assert (await admin.verify(mem)).differences == []
