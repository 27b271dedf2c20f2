import asyncio
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta

import pytest

import logmem
from logmem import admin
from logmem_projections.fold import memories
from logmem_projections.rows import keys
from tests.support import raw
from tests.support.processes import begin, result_of, started
from tests.support.samples import answers, fill


def generations(site):
    return [path for path in (site.path / "projection/core.4").iterdir() if path.is_dir()]


async def test_a_replay_gives_the_same_answers_in_a_new_generation(site):
    async with site.open() as mem, site.open() as other:
        await fill(mem)
        before, (old,) = await answers(other), generations(site)
        assert (await admin.replay(mem)).events > 100
        assert await answers(other) == before
        assert len(generations(site)) == 1
        assert not old.exists()


@pytest.mark.parametrize("operation", [admin.replay, admin.purge])
async def test_four_live_workers_see_no_failure_and_lose_no_write(site, operation):
    async with site.open() as mem, AsyncExitStack() as stack:
        workers = [
            await stack.enter_async_context(started(site, "work_until_told", n)) for n in range(4)
        ]
        await begin(*workers)
        runs = 0
        while runs < 4 or await mem.fetch_named("total", 0) < 100:
            await operation(mem)
            runs += 1
        for worker in workers:
            worker.stdin.write(b"stop\n")
        done = await asyncio.gather(*map(result_of, workers))
        assert await mem.fetch_named("total") == await mem.count() == sum(done)
        assert (await admin.verify(mem)).differing == 0


async def test_an_interrupted_replay_resumes(mem):
    for number in range(8):
        await mem.scope(conversation=str(number)).remember_many(range(500))
    await mem.count()

    def interrupt(done, total):
        if done > total / 2:
            replaying.cancel()

    replaying = asyncio.create_task(admin.replay(mem, progress=interrupt))
    with pytest.raises(asyncio.CancelledError):
        await replaying
    assert 0 < (await admin.replay(mem)).events <= 2000
    assert (await mem.count(), (await admin.verify(mem)).differing) == (4000, 0)


async def test_a_replay_that_fails_leaves_the_old_generation(site):
    def fail(done, total):
        raise OSError(28, "No space left on device")

    async with site.open() as mem:
        await fill(mem)
        before = await answers(mem), generations(site)
        with pytest.raises(logmem.Unavailable, match="disk is full"):
            await admin.replay(mem, progress=fail)
        assert (await answers(mem), generations(site)) == before


async def test_verify_names_the_rows_that_differ_and_replay_mends_them(mem):
    ana = mem.scope(user="ana")
    item = await ana.get(await ana.remember("x", id="lost"))
    await ana.set_named("changed", "secret")
    await ana.count()

    def tamper(txn):
        txn.delete(memories.key_of(item))
        key = keys.named_key(keys.tokens(ana._scope).named, "changed")
        txn.put(key, txn.get(key).replace(b"secret", b"SECRET"))
        txn.put(b"nextra", b"?")

    mem._backend.follower.database.write(tamper, 5)
    missing, changed, extra = (await admin.verify(mem)).differences
    assert missing == "memory 'lost' in Scope(namespace='default', user='ana') is missing"
    assert changed.startswith("named key 'changed'")
    assert extra.endswith("is not in the log")
    await admin.replay(mem)
    assert (await admin.verify(mem)).differing == 0


async def test_a_scope_cannot_operate_the_store(embedded):
    for operation in (admin.replay, admin.verify, admin.purge, admin.status):
        with pytest.raises(logmem.ScopeError):
            await operation(embedded.scope(user="ana"))


async def test_time_travel_shows_what_was_known_but_not_what_is_forgotten(mem, clock, tmp_path):
    ana = mem.scope(user="ana")
    kept, forgotten = await ana.remember_many(["kept", "MARKER"])
    await ana.remember("still alive", ttl=7200)
    await ana.set_named("profile", {"seat": "window"})
    await ana.set_named("dropped", "MARKER")
    then = datetime.now(UTC) + timedelta(seconds=30)
    clock.advance(60)
    await ana.remember("later", at=then - timedelta(days=1))
    await ana.improve(kept)
    await ana.update_named("profile", {"seat": "aisle"})
    await ana.forget(forgotten)
    await ana.forget_named("dropped")

    await admin.replay_until(mem, then, tmp_path / "past")
    assert raw.files_holding("MARKER", tmp_path / "past") == []
    clock.advance(86400)
    async with logmem.open(tmp_path / "past") as past:
        items = await past.recall()
        assert [(item.content, item.feedback) for item in items] == [
            ("still alive", 0),
            ("kept", 0),
        ]
        entries = await past.scope(user="ana").list_named()
        assert [entry.value for entry in entries] == [{"seat": "window"}]
        for write in (past.remember("x"), past.forget(kept), admin.purge(past)):
            with pytest.raises(logmem.InvalidInput, match="read-only"):
                await write
    with pytest.raises(logmem.InvalidInput, match="already holds"):
        await admin.replay_until(mem, then, tmp_path / "past")


async def test_one_wrong_clock_does_not_move_the_cut(mem, clock, tmp_path):
    chat = mem.scope(conversation="c")
    year = 365 * 86400
    for step, contents in [(year, ["fast"]), (-year, "abc"), (60, "xyz"), (-year, ["slow"])]:
        clock.advance(step)
        await chat.remember_many(list(contents))
    clock.advance(year)
    await admin.replay_until(mem, datetime.now(UTC) + timedelta(seconds=30), tmp_path / "past")
    async with logmem.open(tmp_path / "past") as past:
        items = await past.scope(conversation="c").recall(oldest_first=True)
    assert [item.content for item in items] == ["fast", "a", "b", "c"]
