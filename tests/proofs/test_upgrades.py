"""Folders and logs that an earlier version wrote, and records that a later one may have."""

import asyncio
import os
import shutil

import pytest

import logmem
from logmem import admin
from logmem.agents import Sessions
from logmem.logs.embedded import segments
from logmem.logs.embedded.journal import Journal
from logmem.logs.embedded.length import Length
from logmem.server import tokens
from logmem_projections.fold.dispatch import CoreFold
from logmem_projections.fold.projector import Projector
from logmem_projections.storage import integrity
from logmem_projections.storage.locks import FileLock
from tests.admin.test_purge import Copies
from tests.contract.test_facts import JANUARY, JUNE, timeline
from tests.contract.test_forgetting import WAYS, move
from tests.support import raw
from tests.support.processes import ROOT, begin, started
from tests.support.sites import ShardedSite, Site


async def contents(scope):
    return [item.content for item in await scope.recall()]


@pytest.mark.parametrize("version", [1, 2, 3])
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
    assert {"core.4", "core.99", "copies-v1.4", "copies-v1.99"} <= folders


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


async def test_an_embedded_log_is_migrated_by_the_first_write_that_needs_it(tmp_path):
    site = Site(tmp_path / "store", None)
    await raw.create_in_format(1, site)
    async with site.open() as mem, site.open() as other:
        await mem.remember("plain", vector=[0.5], ttl=0.001)
        await mem.set_named("k", 1)
        await admin.purge(mem)
        await admin.snapshot(mem, tmp_path / "snapshot")
        await admin.backup(mem, tmp_path / "backup")
        assert (await admin.status(mem)).format == 1
        await asyncio.gather(*(each.remember("Berlin", key="home") for each in (mem, other)))
        await other.forget(await other.remember("Lisbon", key="home"))
        assert (await contents(mem), (await admin.status(mem)).format) == ([], 3)
        assert not (await admin.upgrade(mem)).applied


async def migrate_and_die(mem, step):
    """Die at the given call, of those by which a commit reaches the disk."""
    left = [step]

    def dying(real):
        def call(*arguments, **options):
            left[0] -= 1
            return real(*arguments, **options) if left[0] else os._exit(9)

        return call

    for _ in range(2):
        await mem.remember("in the journal")
    for owner, name in (
        (Journal, "begin"),
        (Journal, "publish"),
        (segments, "set_header"),
        (Length, "note"),
    ):
        setattr(owner, name, dying(getattr(owner, name)))
    await mem.remember("x", key="k")
    os._exit(0)


@pytest.mark.parametrize("step", range(1, 6))
async def test_a_migration_survives_a_kill_at_any_step(tmp_path, step):
    site = Site(tmp_path / "store", None)
    await raw.create_in_format(1, site)
    async with started(site, f"{__name__}:migrate_and_die", step) as process:
        await begin(process)
        assert await process.wait() == 9
    async with site.open() as mem:
        assert await mem.count(keyed=False) == 2
        await mem.remember("y", key="k")
        assert ((await admin.status(mem)).format, (await admin.verify(mem)).differences) == (3, [])


async def test_a_topic_two_formats_behind_only_forgets(tmp_path, kafka_url):
    site = Site(tmp_path / "store", kafka_url)
    await raw.create_in_format(1, site)
    async with site.open() as old:
        old._backend.writer.formats.passes = 1  # It stands in for a host of the first release.
        await old.scope(user="ana").remember("gone", id="a")
        await old.set_named("k", 1)
    async with site.open() as mem:
        for call in (mem.remember("x"), mem.set_named("k", 2), mem.remember("x", key="k")):
            with pytest.raises(logmem.LogMismatch, match="logmem upgrade"):
                await call
        await tokens.create(ana := mem.scope(user="ana"))
        assert await ana.forget("a") and await mem.forget_named("k")
        await ana.forget_all(revoke=True)
        assert (await admin.purge(mem)).removed == 3
        plan = await admin.upgrade(mem, dry_run=True)
        assert (plan.applied, "Replace every host" in plan.changes[0]) == (False, True)
        assert (await admin.status(mem)).format == 1
        assert (await admin.upgrade(mem)).applied and not (await admin.upgrade(mem)).applied
        await ana.remember("a fact", key="k")
        assert ((await admin.status(mem)).format, (await admin.verify(mem)).differences) == (3, [])


@pytest.mark.parametrize("kind", [Site, ShardedSite])
async def test_a_topic_one_format_behind_takes_what_it_can_express(tmp_path, kafka_url, kind):
    site = kind(tmp_path / "store", kafka_url)
    await raw.create_in_format(2, site)
    async with site.open() as mem:
        for way in WAYS:
            await WAYS[way](ana := mem.scope(user=way), *await move(ana))
            is_a_cascade = way in ("its source", "its chat", "its conversation")
            assert await timeline(ana) == [("Berlin", JANUARY, None if is_a_cascade else JUNE)], way
        session = Sessions(ana, idle_ttl=100).session("c2")
        await session.add_messages(["one", "two"])
        await session.replace(["summary"], read=["one"])
        assert [each["content"] for each in await session.messages()] == ["summary", "two"]
        with pytest.raises(logmem.LogMismatch, match="logmem upgrade"):
            await mem.set_retention(logmem.Retention())
        await admin.purge(mem)
        assert "source makes the version before" in (await admin.status(mem)).upgrade_needed
        assert "format" in [
            each.check for each in await admin.doctor(mem) if each.severity == "warning"
        ]
        await admin.upgrade(mem)
        after = mem.scope(user="after")
        await after.forget((await move(after))[0])
        assert await timeline(after) == [("Berlin", JANUARY, JUNE)]
        assert await timeline(mem.scope(user="its source")) == [("Berlin", JANUARY, None)]
        assert (await admin.status(mem)).upgrade_needed is None
