"""A sharded log of which one topic loses records."""

import pytest

import logmem
from logmem import admin
from tests.support import raw, topics
from tests.support.shards import stored, users_by_shard

USERS = users_by_shard(4)


async def count_to_three(scope):
    assert [await scope.increment("n") for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("is_open", [True, False])
@pytest.mark.parametrize("mishap", [topics.put_back_with_two_records, topics.delete])
async def test_a_budget_never_drops_the_last_copy(host, kafka_url, tmp_path, mishap, is_open):
    await (await host("a")).close()  # Creating its topics may take longer than the timeout below.
    async with host("a", disk_budget=0, timeout=3) as mem:
        await count_to_three(mem.scope(user=USERS[0]))
        if is_open:
            await mishap(f"{kafka_url}-shard-0")
            await mem.scope(user=USERS[1]).count()
    if not is_open:
        await mishap(f"{kafka_url}-shard-0")
    async with host("a", disk_budget=0, timeout=3) as mem:
        for user in USERS[1:]:
            await mem.scope(user=user).count()
        assert stored(tmp_path / "a") == [0, 3]
        with pytest.raises(logmem.LogMismatch):
            await mem.scope(user=USERS[0]).fetch_named("n")
    async with host("a", consistency="local", on_divergence="salvage") as mem:
        assert await mem.scope(user=USERS[0]).fetch_named("n") == 3


async def test_a_loss_from_a_dropped_shard_is_noticed(host, kafka_url, tmp_path):
    async with host("a", disk_budget=0) as mem:
        ana = mem.scope(user=USERS[0])
        await count_to_three(ana)
        position = (await anext(ana.watch("start", follow=False))).position
        await mem.scope(user=USERS[1]).count()
        assert stored(tmp_path / "a") == [1]
        await topics.put_back_with_two_records(f"{kafka_url}-shard-0")
        with pytest.raises(logmem.LogMismatch, match="offsets 2 to 3"):
            await ana.increment("n")
    async with host("a", on_divergence="rebuild") as mem:
        assert await mem.scope(user=USERS[0]).fetch_named("n") == 1
        with pytest.raises(logmem.LogMismatch, match="position"):
            await anext(mem.scope(user=USERS[0]).watch(position))
    async with host("a") as mem:
        assert await mem.scope(user=USERS[0]).increment("n") == 2


async def test_a_loss_in_one_shard_keeps_no_other_from_erasing(host, kafka_url, tmp_path):
    async with host("away") as mem:
        await count_to_three(mem.scope(user=USERS[0]))
        await mem.scope(user=USERS[2]).remember("zzsecret", id="m")
        assert await mem.count() == 1
    await topics.put_back_with_two_records(f"{kafka_url}-shard-0")
    async with host("purger") as mem:
        await mem.forget("m")
        await admin.purge(mem)
    async with host("away"):
        assert raw.files_holding("zzsecret", tmp_path / "away") == []


async def test_purges_are_followed_after_the_control_log_lost_some(host, kafka_url, tmp_path):
    async with host("away") as mem:
        for _ in range(2):
            await admin.purge(mem, shard=0)
        await mem.scope(user=USERS[0]).remember("zzsecret", id="m")
        assert await mem.count() == 1
    await topics.put_back_with_two_records(kafka_url)
    async with host("purger") as mem:
        await mem.forget("m")
        await admin.purge(mem, shard=0)
    async with host("away", on_divergence="rebuild"):
        assert raw.files_holding("zzsecret", tmp_path / "away") == []
