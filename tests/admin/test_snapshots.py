import msgspec
import pytest

import logmem
from logmem import admin
from logmem.admin.dump import dump, load
from tests.support.samples import answers, fill


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-100] ^= 1
    file.write_bytes(content)


async def test_a_damaged_projection_in_a_snapshot_is_found_and_rebuilt(site, tmp_path, caplog):
    snapshot = tmp_path / "snapshot"
    async with site.open() as mem:
        await fill(mem)
        await admin.snapshot(mem, snapshot)
        expected = await answers(mem)
    assert (await admin.verify_snapshot(snapshot)).damaged == []
    flip_a_bit(snapshot / "core.4.mdb")
    found = await admin.verify_snapshot(snapshot)
    assert (found.damaged, found.restorable) == (["core.4.mdb"], True)
    await admin.restore(snapshot, tmp_path / "new", log=site.log)
    assert "core.4.mdb" in caplog.text
    async with logmem.open(tmp_path / "new", log=site.log) as restored:
        assert await answers(restored) == expected


async def test_a_snapshot_whose_log_is_damaged_is_refused(embedded, tmp_path):
    await admin.snapshot(embedded, tmp_path / "snapshot")
    flip_a_bit(tmp_path / "snapshot" / "log.mdb")
    assert not (await admin.verify_snapshot(tmp_path / "snapshot")).restorable
    with pytest.raises(logmem.Corrupt, match=r"log\.mdb"):
        await admin.restore(tmp_path / "snapshot", tmp_path / "new")
    assert not (tmp_path / "new").exists()


async def test_versions_and_positions_from_after_a_snapshot_are_refused(embedded, tmp_path):
    async def changes(mem, after):
        return [change async for change in mem.watch(after, follow=False)]

    await embedded.set_named("k", "saved")
    (saved,) = await changes(embedded, "start")
    await admin.snapshot(embedded, tmp_path / "snapshot")
    stale = await embedded.set_named("k", "lost")
    (lost,) = await changes(embedded, saved.position)
    for name in ("restored", "restored again"):
        await admin.restore(tmp_path / "snapshot", tmp_path / name)
        async with logmem.open(tmp_path / name) as mem:
            entry = await mem.set_named("k", name)
            with pytest.raises(logmem.Conflict):
                await mem.set_named("k", "overwritten", if_version=stale.version)
            with pytest.raises(logmem.LogMismatch, match="restored"):
                await changes(mem, lost.position)
            (lost,), stale = await changes(mem, saved.position), entry
            assert (lost.data["value"], await changes(mem, lost.position)) == (name, [])
            assert [each.key for each in await mem.list_named()] == ["k"]


async def test_a_restored_store_folds_only_the_rest(site, tmp_path):
    async with site.open() as mem:
        await fill(mem)
        await admin.snapshot(mem, tmp_path / "snapshot")
        expected = await answers(mem)
        await mem.remember("later")
        if site.log:
            expected = await answers(mem)
    await admin.restore(tmp_path / "snapshot", tmp_path / "new", log=site.log)
    async with logmem.open(tmp_path / "new", log=site.log) as restored:
        assert await answers(restored) == expected
        assert restored.stats().folded == 0
        await restored.remember("and it takes writes")
        assert (await admin.verify(restored)).differing == 0


async def test_a_wrong_snapshot_is_refused_and_nothing_changes(site, tmp_path, kafka_url):
    snapshot, new, other_log = tmp_path / "snapshot", tmp_path / "new", f"{kafka_url}-other"
    await (await logmem.open(log=other_log)).close()
    async with site.open() as mem:
        await mem.remember("x")
        await admin.snapshot(mem, snapshot)
        with pytest.raises(logmem.InvalidInput, match="already holds"):
            await admin.restore(snapshot, site.path, log=site.log)
        with pytest.raises(logmem.InvalidInput, match="already holds"):
            await admin.snapshot(mem, snapshot)
        with pytest.raises(logmem.InvalidInput, match="not a logmem folder"):
            await logmem.open(snapshot)
        with pytest.raises(logmem.NotFound, match="not a snapshot"):
            await admin.restore(site.path, new, log=site.log)
        with pytest.raises(logmem.LogMismatch, match="another log"):
            await admin.restore(snapshot, new, log=other_log)
        flip_a_bit(snapshot / "core.4.mdb")
        with pytest.raises(logmem.LogMismatch, match="another log"):
            await admin.restore(snapshot, new, log=other_log)
        (snapshot / "snapshot.json").write_text("{")
        with pytest.raises(logmem.Corrupt, match=r"snapshot\.json"):
            await admin.restore(snapshot, new, log=site.log)
        assert (new.exists(), await mem.count()) == (False, 1)


async def test_a_dump_loads_into_another_log_once(embedded, mem):
    async def unplaced(store):
        return [
            (
                [msgspec.structs.replace(item, offset=0) for item in items],
                [msgspec.structs.replace(entry, version=0) for entry in entries],
            )
            for items, _, entries in await answers(store)
        ]

    await fill(embedded)
    events = [event async for event in dump(embedded)]
    for _ in range(2):
        assert await load(mem, events) == len(events)
        assert await unplaced(mem) == await unplaced(embedded)
    with pytest.raises(logmem.ScopeError):
        await load(mem.scope(user="ana"), events)
