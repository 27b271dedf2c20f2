import msgspec
import pytest

import logmem
from logmem import admin
from logmem.admin.dump import dump, load
from tests.support.samples import answers, fill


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
        with (snapshot / "core.2.mdb").open("r+b") as file:
            file.truncate(8192)
        with pytest.raises(logmem.Corrupt, match=r"core\.2\.mdb"):
            await admin.restore(snapshot, new, log=site.log)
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
