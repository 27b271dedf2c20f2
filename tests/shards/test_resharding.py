import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import logmem
from logmem import admin
from logmem.admin import copying
from logmem.server import tokens
from tests.support import raw
from tests.support.sites import Site

THEN = datetime(2024, 3, 1, tzinfo=UTC)
LONG_ID = "a chosen id that is too long to be kept in a row's key"


async def fill(mem):
    for user in ("ana", "bo", "cy", "di"):
        scope = mem.scope(user=user)
        chat = scope.scope(conversation="c")
        for number in range(5):
            await chat.remember(f"said {number}", id=f"m{number}", at=THEN - timedelta(number))
        await scope.remember("Berlin", key="home", at=THEN, sources=["m0"], vector=[0.5, 0.1])
        await scope.remember("Lisbon", key="home", id="now", metadata={"n": 2**70}, ttl=9999)
        await scope.remember("Oslo", key="home", at=datetime.now(UTC) + timedelta(365))
        await scope.retire("job")
        await scope.improve("now", 2, "right", by="judge")
        await scope.recall("said", receipt="r")
        await chat.revise("m1", "corrected")
        await scope.forget(await scope.remember(b"\xff", id=LONG_ID))
        await scope.remember("summary", id="link", sources=["m2"])
        await scope.remember("of the summary", id="end", sources=["link"])
        await scope.forget("link", keep_derived=True)
        await scope.set_named("k", {"user": user}, ttl=9999)
    await mem.scope(agent="x").set_named("bytes", b"\x00")
    await mem.remember("of nobody")


def plain(item):
    return item.to_dict() | dict.fromkeys(("partition", "offset", "revision", "score"))


async def all_of(mem):
    found = []
    for user in await mem.list_scopes("user"):
        scope = mem.scope(user=user)
        items = await scope.scope(conversation="c").recall() + await scope.versions("home")
        entries = [(e.key, e.value, e.at, e.expires) for e in await scope.list_named()]
        receipt = await scope.receipt("r")
        found += [[*map(plain, items)], entries, receipt and [*map(plain, receipt.items)]]
    return [*found, sorted(map(repr, map(plain, await mem.recall(limit=None))))]


async def test_a_copy_keeps_what_is_live_and_all_that_hangs_on_it(tmp_path, kafka_url):
    async with logmem.open(tmp_path / "0") as mem:
        await fill(mem)
        token, _ = await tokens.create(mem.scope(user="ana"))
        expected, ends = await all_of(mem), await raw.ends(mem)
    async with logmem.open(tmp_path / "0", namespace="other") as mem:
        await mem.remember("elsewhere")
        ends = await raw.ends(mem)
    three, two = f"{kafka_url}-3", f"{kafka_url}-2"
    done = await admin.reshard(tmp_path / "0", to_log=three, shards=3, to_path=tmp_path / "3")
    assert (done.memories, done.keys, done.barred_ids) == (38, 5, 8)
    again = await admin.reshard(tmp_path / "3", log=three, to_log=two, shards=2, disk_budget=0)
    assert (again.memories, again.keys, again.barred_ids) == (38, 5, 8)
    async with logmem.open(tmp_path / "0") as mem:
        assert await raw.ends(mem) == ends
    async with logmem.open(log=two, namespace="other") as mem:
        assert await mem.count() == 1
    async with logmem.open(log=two) as mem:
        assert await all_of(mem) == expected
        assert (await tokens.grant_of(mem._backend, token)).scope.user == "ana"
        ana = mem.scope(user="ana")
        await ana.remember("back again", id=LONG_ID)
        assert await ana.get(LONG_ID) is None
        await admin.purge(mem)
        await ana.forget("m0")
        await ana.forget("m2")
        assert [item.content for item in await ana.versions("home")] == ["Lisbon", "Oslo"]
        assert await ana.get("end") is None and await mem.scope(user="bo").get("end")
        await mem.scope(user="bo").forget("link")
        assert await mem.scope(user="bo").get("end") is None
        assert (await admin.verify(mem)).differences == []
    with pytest.raises(logmem.LogMismatch, match="was finished"):
        await admin.reshard(tmp_path / "3", log=three, to_log=two, shards=2)


async def test_an_item_read_before_a_reshard_gives_the_right_page(tmp_path, kafka_url):
    async with logmem.open(tmp_path / "old") as mem:
        ana = mem.scope(user="ana")
        await ana.remember_many(["padding"] * 9, kind="padding")
        await ana.remember_many([logmem.NewMemory(n, at=THEN) for n in range(6)])
        await ana.forget_all(kind="padding")
        third = (await ana.recall(limit=3))[-1]
    await admin.reshard(tmp_path / "old", to_log=kafka_url, shards=2)
    async with logmem.open(log=kafka_url) as mem:
        for handle in (mem, mem.scope(user="ana")):
            assert [item.content for item in await handle.recall(before=third)] == [2, 1, 0]


async def test_the_first_releases_store_is_copied_and_left_of_format_1(tmp_path, kafka_url):
    shutil.copytree(Path(__file__).parents[1] / "format-1/store", tmp_path / "old")
    assert (await admin.reshard(tmp_path / "old", to_log=kafka_url, shards=2)).memories
    async with logmem.open(tmp_path / "old") as old, logmem.open(log=kafka_url) as new:
        found = [sorted(map(repr, map(plain, await m.recall(limit=None)))) for m in (old, new)]
        assert found[0] == found[1] != []
        assert (await admin.status(old)).format == 1


async def test_a_topic_of_format_1_is_copied_and_left_as_it_was(tmp_path, kafka_url, monkeypatch):
    site, to_log = Site(tmp_path / "old", kafka_url), f"{kafka_url}-new"
    await raw.create_in_format(1, site)
    # The handle stands in for a host of the last release, which could write to such a topic.
    monkeypatch.setattr("logmem.engine.formats.FORMAT", 2)
    async with site.open() as old:
        ana = old.scope(user="ana")
        await ana.remember("kept", id="a")
        await old.scope(user="bo").remember("also kept", id="b")
        assert await ana.increment("n") == 1
        assert await ana.forget(await ana.remember("forgotten"))
        monkeypatch.undo()
        ends = await raw.ends(old)
        await admin.reshard(tmp_path / "copier", log=kafka_url, to_log=to_log, shards=2)
        async with logmem.open(tmp_path / "new", log=to_log) as new:
            found = [{item.id: plain(item) for item in await m.recall()} for m in (old, new)]
            assert found[0] == found[1] and set(found[1]) == {"a", "b"}
            assert await new.scope(user="ana").increment("n") == 2
        assert await raw.ends(old) == ends
        assert (await admin.status(old)).format == 1


async def test_a_run_that_stopped_resumes_and_takes_in_later_writes(
    tmp_path, kafka_url, monkeypatch
):
    monkeypatch.setattr(copying, "_EVENTS_AT_ONCE", 10)
    old, new = {"path": tmp_path / "old", "log": kafka_url}, f"{kafka_url}-new"
    async with logmem.open(**old) as mem:
        await fill(mem)
        token, _ = await tokens.create(mem)

    def stop(done, total):
        if done >= 55:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        await admin.reshard(**old, to_log=new, shards=3, progress=stop)
    for fold in (True, False):
        with pytest.raises(logmem.LogMismatch, match="unfinished"):
            await logmem.open(tmp_path / f"early-{fold}", log=new, fold=fold)
    with pytest.raises(logmem.LogMismatch, match="with 3 shards already"):
        await admin.reshard(**old, to_log=new, shards=4)
    async with logmem.open(**old) as mem:
        await mem.scope(user="ana").forget("m0")
        await mem.scope(user="ana").set_named("k", "changed")
        await mem.forget_where({"n": 2**70}, everything=True)
        await mem.forget((await mem.recall("nobody"))[0])
        await tokens.revoke(mem, token)
        expected = await all_of(mem)
    await admin.reshard(**old, to_log=new, shards=3)
    async with logmem.open(log=new) as mem:
        assert await all_of(mem) == expected
        assert await tokens.grant_of(mem._backend, token) is None
        assert (await admin.reshard(**old, to_log=new, shards=3)).sent == 0
        await mem.scope(user="ana").forget("m2")
        assert await mem.scope(user="ana").get("end") is None


async def test_a_copy_that_differs_is_never_called_whole(tmp_path, kafka_url, monkeypatch):
    async with logmem.open(tmp_path / "old") as mem:
        await mem.scope(user="ana").remember("right")

    async def garbled(copy, event, real=copying.Copy._for_the_new_log):
        (event := await real(copy, event)).content = "wrong"
        return event

    monkeypatch.setattr(copying.Copy, "_for_the_new_log", garbled)
    with pytest.raises(logmem.LogMismatch, match=r"differs for 1 of the tenants, .* user 'ana'"):
        await admin.reshard(tmp_path / "old", to_log=kafka_url, shards=1)
    with pytest.raises(logmem.LogMismatch, match="unfinished"):
        await logmem.open(log=kafka_url)


async def test_what_cannot_be_copied_is_named(tmp_path, kafka_url):
    async with logmem.open(tmp_path / "old") as mem:
        await mem.scope(user="ana").remember("hers", id="m")
        await mem.remember("about everyone", id="wide", sources=["m"])
    await (await logmem.open(log=f"{kafka_url}-used", shards=2)).close()
    with pytest.raises(logmem.LogMismatch, match="another log already"):
        await admin.reshard(tmp_path / "old", to_log=f"{kafka_url}-used", shards=2)
    with pytest.raises(logmem.ScopeError, match=r"'wide'.*--drop-foreign-sources"):
        await admin.reshard(tmp_path / "old", to_log=kafka_url, shards=2)
    await admin.reshard(tmp_path / "old", to_log=kafka_url, shards=2, drop_foreign_sources=True)
    async with logmem.open(log=kafka_url) as mem:
        assert (await mem.get("wide")).sources == []
