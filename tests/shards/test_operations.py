"""Operating a sharded log, one shard at a time or all."""

import json
import shutil

import pytest

import logmem
from logmem import admin
from logmem.shards import housekeeping
from logmem_projections.rows import keys
from tests.support import raw, topics
from tests.support.shards import stored, users_by_shard

USERS = users_by_shard(4)


async def fill(mem):
    for user in USERS:
        await mem.scope(user=user).remember_many([f"zz{user}", "stays"])
        await mem.scope(user=user).recall("stays")


async def forget_some(mem):
    for user in USERS:
        await mem.forget((await mem.scope(user=user).recall())[1])


async def test_each_operation_covers_one_shard_or_all(host, tmp_path):
    async with host("a") as mem:
        await fill(mem)
        with mem._backend.cache.visited(2) as engine:
            engine.follower.database.write(lambda txn: txn.put(keys.NAMED + b"x", b"y"), 10)
        assert (await admin.verify(mem, shard=1)).differing == 0
        assert [row[:9] for row in (await admin.verify(mem)).differences] == ["shard 2: "]
        assert (await admin.replay(mem, shard=2)).events == 3
        assert (await admin.verify(mem)).differing == 0
        for wrong in (4, -1, "1"):
            with pytest.raises(logmem.InvalidInput, match="from 0 to 3"):
                await admin.replay(mem, shard=wrong)
        with pytest.raises(logmem.InvalidInput, match="one shard"):
            await admin.replay_until(mem, mem._backend.now(), tmp_path / "past")
    async with host("b") as mem:
        await mem.scope(user=USERS[1]).count()
        assert (await admin.verify(mem)).events > 12 and (await admin.replay(mem)).events > 12
        findings = [(f.check, f.severity, f.message) for f in await admin.doctor(mem)]
        assert ("records", "ok", "4 shards passed") in findings
        assert ("lag", "ok", "shard 1 passed") in findings
        assert any(f[:2] == ("replication", "risk") and f[2][:8] == "shard 3:" for f in findings)
        status = await admin.status(mem)
        assert (status.shards, [each.shard for each in status.held]) == (4, [1])
        assert stored(tmp_path / "b") == [1]


async def test_a_log_with_no_shards_refuses_a_shard(embedded):
    assert admin.shard_of(embedded) is None
    with pytest.raises(logmem.InvalidInput, match="has no shards"):
        await admin.purge(embedded, shard=0)


async def test_every_host_erases_after_a_purge_even_one_that_was_away(host, tmp_path, monkeypatch):
    monkeypatch.setattr(housekeeping, "TICK_SECONDS", 0.02)

    def is_clean(name):
        async def check():
            return raw.files_holding("zzuser", tmp_path / name) == []

        return raw.eventually(check)

    async with host("away") as mem:
        await fill(mem)
    async with host("present") as present, host("purger") as mem:
        assert await present.count() == 8
        await admin.snapshot(present, tmp_path / "snapshot")
        await forget_some(mem)
        assert (await admin.purge(mem, shard=0)).removed == 1
        assert (await admin.purge(mem)).removed == 4  # The cleaner has not yet taken the first.
        await is_clean("present")
        assert await present.count() == 4
    assert raw.files_holding("zzuser", tmp_path / "away")
    async with host("away"):
        assert raw.files_holding("zzuser", tmp_path / "away") == []
        assert stored(tmp_path / "away") == [0, 1, 2, 3]
    async with host("new") as mem:  # It folds the dead records, which the broker still has.
        assert await mem.count() == 4
        await is_clean("new")
    await admin.restore(
        tmp_path / "snapshot", tmp_path / "restored", log=mem._backend.options.address.url
    )
    assert raw.files_holding("zzuser", tmp_path / "restored") == []


class Texts:
    name, version = "texts", 1

    def fold(self, view, change):
        view.put(change.id, change.data["content"] if change.type == "remembered" else None)


async def test_a_projection_that_another_handle_emptied_is_erased_too(host, tmp_path):
    async with host("a", projections=[Texts]) as mem:
        await mem.scope(user=USERS[0]).remember("zzsecret", id="m")
        await mem.scope(user=USERS[0]).remember_many(["x" * 500] * 3000)
        assert await mem.projection("texts").get("m") == "zzsecret"
    async with host("purger") as mem:
        await mem.scope(user=USERS[0]).forget("m")
        await admin.purge(mem, shard=0)
    async with host("a"):
        pass
    async with host("a", projections=[Texts]) as mem:
        assert len([value for _, value in await mem.projection("texts").items() if value]) == 3000
    assert raw.files_holding("zzsecret", tmp_path / "a") == []


async def test_a_new_folder_need_not_erase_what_the_broker_has_cleaned(host, kafka_url, tmp_path):
    await topics.create_eager(kafka_url, 1, 4)
    async with host("a") as mem:
        await fill(mem)
        await forget_some(mem)
        await admin.purge(mem, shard=0)

        async def is_noted_at_once():
            shutil.rmtree(tmp_path / "b", ignore_errors=True)
            async with host("b") as new:
                await new.scope(user=USERS[0]).count()
            return (tmp_path / "b/projection/shards/0/projection/erased").exists()

        await raw.eventually(is_noted_at_once)
        assert raw.files_holding("zzuser", tmp_path / "b") == []


async def test_a_snapshot_restores_its_shards_and_says_what_is_damaged(host, kafka_url, tmp_path):
    async with host("a") as mem:
        await fill(mem)
        await admin.snapshot(mem, tmp_path / "all")
        await admin.snapshot(mem, tmp_path / "one", shard=2)
        await mem.scope(user=USERS[2]).remember("later")
    assert (await admin.verify_snapshot(tmp_path / "all")).damaged == []
    shutil.rmtree(tmp_path / "all/shards/1")
    (tmp_path / "all/shards/3/core.4.mdb").write_bytes(b"")
    damaged = (await admin.verify_snapshot(tmp_path / "all")).damaged
    assert damaged == ["shards/1/snapshot.json", "shards/3/core.4.mdb"]
    for name, held in (("all", [0, 1, 2, 3]), ("one", [2])):
        await admin.restore(tmp_path / name, tmp_path / f"from-{name}", log=kafka_url)
        assert stored(tmp_path / f"from-{name}") == held
        async with host(f"from-{name}", consistency="local") as mem:
            assert await mem.count() == 9
    assert json.loads((tmp_path / "one/snapshot.json").read_text())["shards"] == [2]
