"""No tenant holds up another, and what a store keeps and costs follows its live data."""

import asyncio
import shutil
import threading
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

import logmem
from logmem import NewMemory, Quota, admin
from logmem.engine import history, watch
from logmem.engine.follower import Follower
from logmem.logs.base import scan
from logmem_projections.fold import clears, gaps, outcomes
from logmem_projections.query import comparison, filters, recall
from logmem_projections.query.entries import ListEntries
from logmem_projections.query.scopes import ListScopes
from logmem_projections.storage import integrity
from logmem_projections.storage.scans import Budget
from tests.support import raw, topics


def pending(mem):
    with mem._backend.follower.database.read() as txn:
        return clears.pending_in(txn)


def rows_in(mem):
    with mem._backend.follower.database.read() as txn:
        return sum(1 for _ in comparison.data_rows(txn))


@pytest.mark.unsharded
async def test_a_large_forget_shows_at_once_and_its_sweep_survives_a_stop(site, monkeypatch):
    async def never(follower):
        pass

    with monkeypatch.context() as stopped:
        stopped.setattr(Follower, "sweep_clears", never)
        stopped.setattr(clears, "SLICE_ROWS", 3)
        async with site.open() as mem:
            ana, bo = mem.scope(user="ana"), mem.scope(user="bo")
            await bo.remember("pear")
            await ana.remember_many([NewMemory("pear", f"id{n}") for n in range(3000)])
            await ana.remember_many([NewMemory(f"city {n}", key="home") for n in range(9)])
            await ana.scope(conversation="c").set_named("k", {"old": 1})
            await ana.forget("id7")
            assert len(await mem.recall("pear")) == 10
            await ana.forget_all()
            assert (await ana.count(), await ana.recall(), await ana.get("id2999")) == (0, [], None)
            assert (await ana.recall("pear"), await ana.versions("home")) == ([], [])
            assert (await mem.count(), await mem.list_scopes("user")) == (1, ["bo"])
            assert [item.user for item in await mem.recall("pear")] == ["bo"]

            await ana.remember_many([NewMemory("new", "id2999"), NewMemory("new", "id7")])
            await ana.remember("early", key="home", at=datetime(2000, 1, 1, tzinfo=UTC))
            entry = await ana.scope(conversation="c").update_named("k", {"new": 1})
            before = await ana.recall()
            assert ([i.content for i in before], entry.value) == (
                ["new", "new", "early"],
                {"new": 1},
            )
            assert pending(mem)
    async with site.open() as mem:

        async def swept():
            return not pending(mem)

        await raw.eventually(swept)
        assert await mem.scope(user="ana").recall() == before
        assert rows_in(mem) < 60
        assert (await admin.verify(mem)).differences == []


async def test_a_backlog_of_long_reads_lets_another_tenant_go_first(mem, monkeypatch):
    big, small = mem.scope(user="big"), mem.scope(user="small")
    for scope in (big, small):
        await scope.remember_many([NewMemory("x", metadata={"n": 1})] * 2500)
    await mem.count()
    finished = []

    async def count(scope):
        await scope.count(where={"n": 1}, consistency="local")
        finished.append(scope.user)

    await asyncio.gather(*map(count, [big] * 20 + [small]))
    assert finished.index("small") <= 3


@pytest.mark.local
async def test_a_long_read_ends_at_its_timeout_and_gives_up_its_thread(site, monkeypatch):
    async with site.open() as mem:
        await mem.remember_many([NewMemory("x", metadata={"n": 1})] * 5000)
        assert await mem.count() == 5000
        go_on, seen = threading.Event(), []

        def stalling(value, where):
            if threading.current_thread() is not threading.main_thread():
                seen.append(go_on.wait(60))
            return False

        monkeypatch.setattr(filters, "matches", stalling)
        with (
            raw.with_time_left(mem, 1),
            pytest.raises(logmem.Unavailable, match="did not finish in time"),
        ):
            await mem.count(where={"n": 1}, consistency="local")
        go_on.set()
    assert 0 < len(seen) < 100


async def test_a_burst_of_patches_to_a_large_value_needs_no_second_fold(mem, monkeypatch):
    monkeypatch.setattr(outcomes, "ANSWER_BYTES", 50_000)
    monkeypatch.setattr(history.KeyHistories, "decide_again", None)
    await mem.set_named("k", {"large": "x" * 20_000})
    entries = await asyncio.gather(*(mem.update_named("k", {str(n): n}) for n in range(64)))
    assert [len(entry.value) for entry in entries] == list(range(2, 66))


@pytest.mark.local
async def test_a_history_shares_what_each_change_left_alone(mem):
    for number in range(3):
        await mem.append_at("k", ["list"], {"n": number})
    first, _, last = await mem.history("k")
    assert (len(first.value["list"]), len(last.value["list"])) == (1, 3)
    assert first.value["list"][0] is last.value["list"][0]


async def test_watchers_share_one_decoding_and_a_slow_one_misses_nothing(mem, monkeypatch):
    monkeypatch.setattr(watch, "_INBOX_BYTES", 1000)
    decoded, decode = [], watch._scoped_events
    monkeypatch.setattr(watch, "_scoped_events", lambda *a: decoded.extend(d := decode(*a)) or d)
    users = [mem.scope(user=f"u{n}") for n in range(30)]
    streams = [user.watch() for user in users]
    for turn in range(3):
        heard = [asyncio.ensure_future(anext(stream)) for stream in streams]
        await mem.count()
        decoded.clear()
        await asyncio.gather(*(user.remember(turn) for user in users))
        assert [change.user for change in await asyncio.gather(*heard)] == [u.user for u in users]
    assert len(decoded) == 30

    await users[0].remember_many(range(100))
    await users[1].remember("not held up")
    assert (await anext(streams[1])).data["content"] == "not held up"
    assert [(await anext(streams[0])).data["content"] for _ in range(100)] == list(range(100))
    await mem.forget_all(everything=True)
    assert {(await anext(stream)).type for stream in streams} == {"cleared"}


async def records_in(mem):
    ends, log = await raw.ends(mem), mem._backend.log
    batches = scan(log, dict.fromkeys(range(len(ends)), 0), ends, 10)
    return sum([len(batch.records) async for batch in batches])


async def purge_fully(mem):
    async def nothing_left():
        purged = await admin.purge(mem)
        return purged.removed + purged.tombstones == 0

    await raw.eventually(nothing_left, 120)


@pytest.mark.unsharded
async def test_steady_data_keeps_a_steady_store_and_a_sleeping_host_rebuilds(site, clock, caplog):
    if site.log:
        await topics.create(site.log, topics.EAGER_CLEANING, partitions=1)
    async with site.open(partitions=1) as mem:
        ana = mem.scope(user="ana")
        slept_through = await ana.remember("forgotten while a host slept")
        await ana.set_named("k", "forgotten too")
        await ana.forget(await ana.remember("chosen", id="mine"))
        await mem.count()
    shutil.copytree(site.path / "projection", site.path.with_name("asleep"))
    async with site.open() as mem:
        ana = mem.scope(user="ana")
        await ana.forget(slept_through)
        await ana.forget_named("k")
        for turn in range(2):
            await ana.remember_many(range(300), ttl=5)
            await asyncio.gather(*(ana.set_named(f"{turn}-{n}", n, ttl=5) for n in range(100)))
            clock.advance(6)
            await purge_fully(mem)
        await purge_fully(mem)
        assert rows_in(mem) < 10
        assert await records_in(mem) < 100
        await ana.remember("still barred", id="mine")
        assert (await ana.count(), (await admin.verify(mem)).differences) == (0, [])
    shutil.rmtree(site.path / "projection")
    shutil.copytree(site.path.with_name("asleep"), site.path / "projection")
    for state in (site.path / "projection").glob("*/state"):
        state.write_text(integrity.open_state())
    async with site.open() as mem:
        assert (await mem.count(), await mem.scope(user="ana").list_named()) == (0, [])
    assert "older than tombstones" in caplog.text


@pytest.mark.unsharded
async def test_a_replay_interrupted_before_a_horizon_starts_again(site):
    if site.log:
        await topics.create(site.log, topics.EAGER_CLEANING, partitions=1)
    projection, aside = site.path / "projection/core.4", site.path.with_name("aside")
    async with site.open(partitions=1) as mem:
        slept_through = await mem.remember("forgotten while the replay waited")
        await mem.count()
        replaying = asyncio.create_task(admin.replay(mem, progress=lambda *_: replaying.cancel()))
        with pytest.raises(asyncio.CancelledError):
            await replaying
        # A purge on another host would leave the draft where it is.
        [draft] = projection.glob("replay-*")
        draft.rename(aside)
        await mem.forget(slept_through)
        for _ in range(3):
            await purge_fully(mem)
        aside.rename(draft)
        live = mem._backend.follower.database.live.path.name
        (draft / "state").write_text(f"{integrity.open_state()} {live}")
        await admin.replay(mem)
        assert not draft.exists()
        assert (await mem.count(), (await admin.verify(mem)).differences) == (0, [])


async def test_an_operator_can_trim_the_history_of_keys(site, clock):
    if site.log:
        await topics.create_eager(site.log, 2, site.shards)
    async with site.open() as mem:
        await mem.set_named("old", {"card": "zzcard", "name": "Ana"})
        old = await mem.update_named("old", {"card": None})
        clock.advance(100)
        for value in (1, 2):
            await mem.set_named("young", value)
        await admin.purge(mem, trim_history=50)
        await purge_fully(mem)
        assert raw.files_holding("zzcard", site.path) == []
        assert await mem.fetch_entry("old") == old
        await mem.update_named("old", {"tier": 1}, if_version=old.version)
        assert [(c.type, len(c.value)) for c in await mem.history("old")] == [
            ("set", 1),
            ("patched", 2),
        ]
        assert [change.value for change in await mem.history("young")] == [1, 2]
        assert (await admin.verify(mem)).differences == []
        await admin.replay_until(
            mem, mem._backend.now(), site.path.with_name("past"), shard=admin.shard_of(mem)
        )
    async with logmem.open(site.path.with_name("past")) as past:
        assert await past.fetch_named("old") == {"name": "Ana", "tier": 1}


async def test_quotas_refuse_what_does_not_fit_and_usage_says_why(site):
    quotas = {"few": Quota(memories=5), "small": Quota(bytes=2000)}
    async with site.open(quota=quotas.get) as mem:
        few, small, free = (mem.scope(user=name) for name in ("few", "small", "free"))
        chats = [few.scope(conversation=str(n)) for n in range(9)]
        tries = await asyncio.gather(
            *(chat.remember("x") for chat in chats), return_exceptions=True
        )
        assert Counter(map(type, tries)) == {str: 5, logmem.QuotaExceeded: 4}
        with pytest.raises(logmem.QuotaExceeded, match=r"has 5 memories.*quota of 5"):
            await few.remember_many(["x"])
        await few.set_named("state", "is no memory")
        await few.forget(next(each for each in tries if isinstance(each, str)))
        await few.remember("fits again")

        for _ in range(2):
            await small.set_named("k", "x" * 1500)
        with pytest.raises(logmem.QuotaExceeded, match="bytes"):
            await small.remember("x" * 600)
        await free.remember_many(["x" * 1000] * 9)
        report = await mem.usage()
        assert [(u.user, u.memories) for u in report] == [("free", 9), ("small", 0), ("few", 5)]
        assert 1500 < report[1].bytes < 1600 and await small.usage() == [report[1]]
        await free.forget_all()
        assert await free.usage() == []


@pytest.mark.local
async def test_a_write_under_way_counts_once_against_a_quota(site, monkeypatch):
    async with site.open(quota=Quota(memories=2)) as mem:
        ana, writer, landed = mem.scope(user="ana"), mem._backend.writer, asyncio.Event()

        async def lingering(*arguments, append=writer._append, **options):
            result = await append(*arguments, **options)
            landed.set()
            await asyncio.sleep(0.05)
            return result

        monkeypatch.setattr(writer, "_append", lingering)
        first = asyncio.create_task(ana.remember("first"))
        await landed.wait()
        await asyncio.gather(first, ana.remember("second"))
        assert await ana.count() == 2


@pytest.mark.local
async def test_a_repeat_needs_no_room_in_a_quota(site):
    async with site.open(quota=Quota(memories=1)) as mem:
        ana, bo = mem.scope(user="ana"), mem.scope(user="bo")
        assert [await ana.remember("tea", id="tea") for _ in range(2)] == ["tea", "tea"]
        with raw.doubtful_appends(mem, land=True), pytest.raises(logmem.OutcomeUnknown) as unknown:
            await bo.remember("coffee")
        await unknown.value.retry()
        assert (await ana.count(), await bo.count()) == (1, 1)
        with pytest.raises(logmem.QuotaExceeded):
            await ana.remember("more")


@pytest.mark.parametrize("ttl", [None, 1000], ids=["repeats", "versions with a ttl"])
async def test_recalling_a_key_costs_the_same_however_often_it_was_said(embedded, monkeypatch, ttl):
    ana, rows, costs = embedded.scope(user="ana"), [], []
    for module, name in ((gaps, "unpack_assertion"), (recall, "unpack_item")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda row, real=real: rows.append(1) or real(row))
    for count in (10, 1000):
        said = [NewMemory(ttl and f"{count} {n}", key="k") for n in range(count)]
        ids = await ana.remember_many(said, ttl=ttl)
        await ana.count()
        rows.clear()
        [item] = await ana.recall()
        assert (await ana.get(ids[-1])).id == ids[-1]
        assert ttl or await ana.versions("k") == [item]
        costs.append(len(rows))
    assert 0 < costs[0] == costs[1]
    await ana.improve(ids[-1], 2.0)
    assert [(each.id, each.feedback) for each in await ana.recall()] == [(item.id, 2.0)]


async def test_listings_pass_a_scopes_receipts_in_one_step(embedded):
    ana = embedded.scope(user="ana")
    for number in range(60):
        for scope in (ana, embedded.scope(user="bo")):
            await scope.recall(receipt=f"r{number}")
    for key in ("\x00a", "z"):
        await ana.set_named(key, 1)
    await embedded.count()
    with embedded._backend.follower.database.read() as txn:

        def run(read):
            return read.run(txn, embedded._backend.now, Budget(40))

        for reverse in (False, True):
            listed = run(ListEntries(ana._scope, reverse=reverse))
            assert [entry.key for entry in listed] == sorted(["\x00a", "z"], reverse=reverse)
        assert run(ListScopes(embedded._scope, "user", None, None)) == ["ana"]


@pytest.mark.unsharded
async def test_a_message_takes_three_rows_and_a_namespaces_page_visits_few_users(mem):
    def minute(number):
        return datetime(2024, 1, 1, tzinfo=UTC) + timedelta(minutes=number)

    await mem.count()
    before = rows_in(mem)  # A server's store holds its token.
    sessions = [mem.scope(user=f"u{n}").session("chat") for n in range(100)]
    await asyncio.gather(
        *(s.add_messages(["hi"] * 10, at=minute(n)) for n, s in enumerate(sessions))
    )
    assert await mem.count() == 1000
    # Each user also has a row for her usage, and one for the second in which she wrote.
    assert rows_in(mem) - before == 3 * 1000 + 2 * 100
    with mem._backend.follower.database.read() as txn:
        newest = recall.Recent(mem._scope, filters.EVERYTHING, 15)
        page = newest.run(txn, lambda: minute(100), Budget(30))
    assert [item.user for item in page] == ["u99"] * 10 + ["u98"] * 5
