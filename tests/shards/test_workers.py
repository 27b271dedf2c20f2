"""Library handles on a sharded log."""

import asyncio
import hashlib
import threading
from datetime import UTC, datetime
from time import time_ns
from types import SimpleNamespace

import pytest

import logmem
from logmem import admin
from logmem.logs.kafka import producer
from logmem.runtime import worker
from logmem.shards import housekeeping, starting
from logmem_projections.format import codec
from logmem_projections.format.events import Remembered, Scope
from logmem_projections.format.routing import shard_of
from tests.support import raw, topics
from tests.support.shards import stored, users_by_shard

USERS = users_by_shard(4)


def test_routing_is_as_the_format_says():
    def by_hand(*names):
        framed = b"".join(b"%d:%b" % (len(name.encode()), name.encode()) for name in names)
        return int.from_bytes(hashlib.sha256(framed).digest()[:4]) % 251

    assert shard_of(Scope("n", "zoë", "a", "c"), 251) == by_hand("n", "zoë", "", "")
    assert shard_of(Scope("n", None, "a", "c"), 251) == by_hand("n", "", "a", "")
    assert shard_of(Scope("n", None, None, "c"), 251) == by_hand("n", "", "", "c")
    assert shard_of(Scope("n"), 251) == by_hand("n", "", "", "")


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"shards": 0}, "from 1 to 256"),
        ({"shards": 257}, "from 1 to 256"),
        ({"shards": True}, "from 1 to 256"),
        ({"shards": 2, "log": None}, "need log=kafka"),
        ({"shards": 2, "log": f"kafka://127.0.0.1/{'t' * 245}"}, "1 to 249"),
        ({"disk_budget": "1GB"}, "number of bytes"),
    ],
)
def test_options_that_cannot_work_are_refused(options, remedy):
    with pytest.raises(logmem.InvalidInput, match=remedy):
        logmem.open(**{"log": "kafka://127.0.0.1/topic"} | options)


async def test_a_worker_folds_only_the_shards_that_it_touches(host, tmp_path):
    async with host("a") as mem:
        for user in USERS:
            await mem.scope(user=user, agent="x", conversation="c").remember(f"zz{user}")
            await mem.scope(user=user).set_named("k", user)
    async with host("b", shards=9) as mem:  # Only the log's creator chooses.
        assert stored(tmp_path / "b") == []
        one = mem.scope(user=USERS[2])
        assert (await one.count(), await one.fetch_named("k")) == (1, USERS[2])
        assert [item.content for item in await one.recall(f"zz{USERS[2]}")] == [f"zz{USERS[2]}"]
        assert stored(tmp_path / "b") == [admin.shard_of(one)] == [2]
        assert raw.files_holding(USERS[1], tmp_path / "b") == []
        assert await mem.count() == 4
        assert stored(tmp_path / "b") == [0, 1, 2, 3]


async def test_creators_that_race_make_one_log(host):
    handles = await asyncio.gather(*(host(name) for name in "abc"))
    try:
        assert sorted([await mem.scope(user="ana").increment("n") for mem in handles]) == [1, 2, 3]
    finally:
        for mem in handles:
            await mem.close()


async def test_a_lost_shard_is_not_made_again_and_none_opens_alone(host, kafka_url):
    await (await host("a")).close()
    with pytest.raises(logmem.LogMismatch, match=f"open {kafka_url}, which"):
        await logmem.open(log=f"{kafka_url}-shard-0")
    await topics.delete(f"{kafka_url}-shard-1")
    async with host("b") as mem:
        with pytest.raises(logmem.LogMismatch, match="should hold shard 1"):
            await mem.scope(user=USERS[1]).remember("lost")
        await mem.scope(user=USERS[0]).remember("the others go on")


async def test_an_event_in_the_wrong_shard_is_set_aside(host):
    async with host("a") as mem, mem._backend.cache.pinned(0) as engine:
        stray = Remembered(1, datetime.now(UTC), Scope("default", USERS[1]), "id", "stray")
        await raw.append(logmem.Memory(engine, Scope("default")), 0, codec.encode(stray))
        assert await mem.recall() == []
        (record,) = (await admin.status(mem, shard=0)).projections[0].set_aside_records
        assert record.reason == "written to the wrong shard"


async def test_idle_shards_are_dropped_to_keep_to_the_budget(host, tmp_path, monkeypatch):
    monkeypatch.setattr(housekeeping, "TICK_SECONDS", 0.02)

    async def holds(*numbers):
        async def only_these():
            return stored(tmp_path / "b") == sorted(numbers)

        await raw.eventually(only_these)

    async with host("a") as mem:
        for user in USERS:
            await mem.scope(user=user).remember_many(["x" * 1000] * 1000)
        assert await mem.count() == 4000  # A shard has its size only once it is folded.
        size = max([(await admin.status(mem, shard=n)).size_bytes for n in range(4)])
    async with host("b", disk_budget=int(size * 2.5), consistency="local") as mem:
        scopes = [mem.scope(user=user) for user in USERS]
        changes = scopes[0].watch()
        await scopes[0].remember("watched")
        assert (await anext(changes)).data["content"] == "watched"
        await scopes[1].remember("own")
        assert [await scope.count() for scope in scopes[2:]] == [1000, 1000]
        await holds(0, 3)  # A watch is a use.
        await changes.aclose()
        assert await scopes[1].count() == 1001
        await holds(1, 3)
        assert await mem.count() == 4002


async def test_a_shard_stays_for_a_retry_and_for_another_handle(host, tmp_path):
    async with host("a", disk_budget=0) as mem, host("a") as other:
        await other.scope(user=USERS[3]).remember("in use")
        await mem.scope(user=USERS[0]).count()
        with raw.doubtful_appends(mem, land=True), pytest.raises(logmem.OutcomeUnknown) as doubt:
            await mem.scope(user=USERS[0]).increment("n")
        for user in USERS[1:3]:
            await mem.scope(user=user).count()
        assert stored(tmp_path / "a") == [0, 2, 3]
        assert await doubt.value.retry() == 1
        assert await other.scope(user=USERS[3]).count() == 1


async def test_a_call_ends_in_time_while_its_shard_is_folded(host):
    async with host("a") as mem:
        await mem.scope(user="ana").remember_many(range(30_000))
    async with host("b") as mem:
        mem._backend.lifecycle.timeout = 0.05
        with pytest.raises(logmem.Unavailable, match=r"shard \d .*raise timeout="):
            await mem.scope(user="ana").count()
        mem._backend.lifecycle.timeout = 60
        assert await mem.scope(user="ana").count() == 30_000


@pytest.mark.parametrize("land", [True, False])
async def test_a_clear_of_every_shard_is_finished_by_its_retry(host, land):
    async with host("a") as mem:
        for user in USERS:
            await mem.scope(user=user, agent="x").remember("goes")
            await mem.scope(user=user).remember("stays")
        with raw.doubtful_appends(mem, land=land), pytest.raises(logmem.OutcomeUnknown) as doubt:
            await mem.scope(agent="x").forget_all(everything=True)
        await doubt.value.retry()
        assert [item.content for item in await mem.recall()] == ["stays"] * 4


async def test_a_source_of_another_tenant_is_refused_whatever_its_shard(kafka_url):
    async with logmem.open(log=kafka_url, shards=1) as mem:
        await mem.scope(user="ana", agent="x").remember("hers", id="m")
        await mem.scope(agent="x", conversation="c").remember("its", id="own")
        for source in ("m", await mem.get("m")):
            with pytest.raises(logmem.ScopeError, match="same user"):
                await mem.scope(agent="x").remember("derived", sources=[source])
        await mem.scope(agent="x").remember("derived", sources=["own"])
        await mem.forget("own")
        assert [item.content for item in await mem.recall()] == ["hers"]


async def test_a_watch_misses_nothing_and_resumes_in_every_shard(host):
    async with host("a") as mem, host("b") as other:
        await other.scope(user=USERS[0]).remember("before")
        await asyncio.sleep(0.002)
        changes = mem.watch()  # No shard is open here yet.
        for turn in range(3):
            for user in USERS:
                await other.scope(user=user).remember(turn)
        seen = [await anext(changes) for _ in range(5)]
        await changes.aclose()
        seen += [change async for change in other.watch(seen[-1].position, follow=False)]
        for user in USERS:
            assert [c.data["content"] for c in seen if c.user == user] == [0, 1, 2]
        assert len(seen) == 12

        await other.forget_all(everything=True)
        for scope in (mem, mem.scope(user=USERS[1])):
            (cleared,) = [change async for change in scope.watch(seen[-1].position, follow=False)]
            assert cleared.type == "cleared"
        with pytest.raises(logmem.LogMismatch, match="another user's shard"):
            mem.watch(cleared.position)
        with pytest.raises(logmem.LogMismatch, match="another log"):
            mem.watch("0123abcd:4.5")


async def test_a_watch_from_now_sees_a_writer_whose_clock_is_behind(host, monkeypatch):
    async with host("a") as mem, host("b") as other:
        before = asyncio.all_tasks()
        changes = mem.scope(user=USERS[0]).watch()
        await asyncio.wait(asyncio.all_tasks() - before)
        monkeypatch.setattr(producer, "time", SimpleNamespace(time_ns=lambda: time_ns() - 10**11))
        await other.scope(user=USERS[0]).remember("behind")
        await other.scope(user=USERS[0]).count()
        monkeypatch.undo()
        await other.scope(user=USERS[0]).remember("on time")
        assert (await anext(changes)).data["content"] == "behind"


async def test_a_local_handle_catches_a_stored_shard_up_before_its_first_read(host, monkeypatch):
    monkeypatch.setattr(starting, "_GRACE_SECONDS", 60)
    async with host("a") as mem:
        await mem.scope(user=USERS[0]).remember("old", id="m")
        assert await mem.count() == 1
    async with host("a", consistency="local") as mem, host("b") as other:
        await other.forget("m")
        assert await mem.scope(user=USERS[0]).count() == 0


async def test_a_watcher_who_dawdles_is_shown_nothing_forgotten(host):
    async with host("a") as mem:
        for user in USERS:
            await mem.scope(user=user).remember("secret")
        changes = mem.watch("start")
        await anext(changes)
        await asyncio.sleep(0.1)
        await mem.forget_all(everything=True)
        assert "secret" not in repr([await anext(changes) for _ in range(4)])


class Counts:
    name, version = "counts", 1

    def fold(self, view, change):
        for key in ("all", f"of/{change.user}"):
            view.put(key, view.get(key, 0) + 1)


class Sums(Counts):
    def merge(self, key, values):
        return sum(values)


async def test_a_projections_rows_are_merged_as_it_says(host):
    async with host("a", projections=[Counts]) as mem:
        for user in USERS:
            await mem.scope(user=user).remember("x")
        counts = mem.projection("counts")
        assert await counts.items("of/") == sorted((f"of/{user}", 1) for user in USERS)
        assert await counts.get("absent", ...) is ...
        with pytest.raises(logmem.InvalidInput, match=r"merge\(key, values\)"):
            await counts.get("all")
    async with host("a", projections=[Sums]) as mem:
        assert await mem.projection("counts").get("all") == 4


async def test_shards_share_one_embedder_thread_and_keep_no_others(host, monkeypatch):
    monkeypatch.setattr(worker, "IDLE_SECONDS", 0.05)
    callers, before = set(), set(threading.enumerate())

    def embed(texts):
        callers.add(threading.current_thread())
        return [[1.0, len(text)] for text in texts]

    async with host("a", embedder=embed) as mem:
        for user in USERS:
            await mem.scope(user=user).remember("dog")
        assert len(await mem.recall("puppy")) == 4

        async def one_is_left():
            return {
                t for t in threading.enumerate() if t.name.startswith("logmem")
            } - before == callers

        await raw.eventually(one_is_left)
        assert len(callers) == 1 and await mem.count() == 4
