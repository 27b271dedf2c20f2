import asyncio

import pytest

import logmem


async def so_far(scope, after="start"):
    return [change async for change in scope.watch(after, follow=False)]


async def test_history_lists_each_change_with_the_value_after_it(mem):
    ana = mem.scope(user="ana")
    entries = [await ana.set_named("k", {"a": 1}), await ana.update_named("k", {"b": [2]})]
    with pytest.raises(logmem.Conflict):
        await ana.set_named("k", "lost", if_version=0)
    await mem.scope(user="bo").set_named("k", "theirs")
    entries.append(await ana.set_at("k", ["b", 0], 3))
    history = await ana.history("k")
    assert [change.type for change in history] == ["set", "patched", "edited"]
    assert [(c.version, c.value, c.time) for c in history] == [
        (entry.version, entry.value, entry.at) for entry in entries
    ]
    assert await ana.history("k", limit=1) == history[-1:]
    assert await ana.history("k", limit=0) == []
    assert await ana.history("absent") == []


@pytest.mark.usefixtures("unswept")
async def test_neither_history_nor_watch_shows_what_is_forgotten(mem, clock):
    ana = mem.scope(user="ana", agent="a")
    await ana.set_named("k", "SECRET")
    await mem.scope(user="ana").forget_all()
    await ana.set_named("k", "SECRET")
    await ana.forget_named("k")
    await ana.update_named("k", {"SECRET": 1}, ttl=60)
    memory = await ana.remember("SECRET", metadata={"a": "SECRET"})
    await ana.improve(memory, note="SECRET")
    await ana.forget(memory)
    await ana.remember("SECRET", ttl=60)
    clock.advance(61)
    assert "SECRET" not in repr([await ana.history("k"), await so_far(ana)])
    await ana.set_named("k", "shown")
    history = [(change.type, change.redacted, change.value) for change in await ana.history("k")]
    assert history == [
        *[("set", True, None), ("cleared", False, None), ("set", True, None)],
        *[("unset", False, None), ("patched", True, None), ("set", False, "shown")],
    ]
    assert [change.data for change in await so_far(ana) if change.data] == [{"value": "shown"}]


async def test_watch_streams_a_scopes_changes_from_another_host(site):
    async with site.open() as mem, site.elsewhere().open() as other:
        await mem.scope(user="ana").remember("before")
        stream = mem.scope(user="ana").watch()
        await other.scope(user="bo").remember("not hers")
        await other.scope(user="ana").remember("first", id="1")
        assert (await anext(stream)).data["content"] == "first"
        waiting = asyncio.ensure_future(anext(stream))
        await other.scope(user="ana").remember("a repeat", id="1")
        await other.scope(user="ana").forget("1")
        assert ((await waiting).type, waiting.result().id) == ("forgotten", "1")
        waiting = asyncio.ensure_future(anext(stream))
    with pytest.raises(logmem.Unavailable, match="closed"):
        await waiting


async def test_watch_resumes_after_any_position(site, mem, embedded):
    for number in range(12):
        await mem.scope(conversation=f"c{number % 4}").remember(number)
    changes = await so_far(mem)
    assert sorted(change.data["content"] for change in changes) == list(range(12))
    for index, change in enumerate(changes):
        assert await so_far(mem, change.position) == changes[index + 1 :]
    with pytest.raises(logmem.LogMismatch if site.shows_offsets else logmem.InvalidInput):
        embedded.watch(changes[0].position)
    for position in ("", "beginning", "a:b", 5):
        with pytest.raises(logmem.InvalidInput):
            mem.watch(position)
