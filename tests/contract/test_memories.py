from datetime import UTC, datetime, timedelta, timezone

import pytest

import logmem
from logmem import NewMemory

T0 = datetime(2024, 5, 1, tzinfo=UTC)
CONTENTS = [
    *(
        "text",
        "",
        "nul\x00 and 会议 🙂",
        b"",
        b"\x00\xff",
        None,
        True,
        0,
        -1.5,
        1.0,
        2**64,
        -(2**200),
    ),
    *([], {}, {"a": [1, None, {"b": 10**30}]}, "AP8=", 1e308),
]


def contents(items):
    return [item.content for item in items]


async def test_content_comes_back_as_the_same_type_and_value(mem):
    chat = mem.scope(conversation="c")
    await chat.remember_many(CONTENTS)
    assert repr(contents(await chat.recall(limit=None, oldest_first=True))) == repr(CONTENTS)


async def test_an_item_has_all_that_was_given(mem):
    chat = mem.scope(user="ana", agent="support", conversation="c1")
    at = datetime(2020, 1, 2, 3, 4, 5, 6, tzinfo=timezone(timedelta(hours=2)))
    item = await mem.get(await chat.remember("hi", kind="fact", metadata={"a": [1]}, at=at))
    assert (item.content, item.kind, item.metadata) == ("hi", "fact", {"a": [1]})
    assert (item.user, item.agent, item.conversation) == ("ana", "support", "c1")
    assert (item.at, item.at.tzinfo, item.feedback, item.score) == (at, UTC, 0, None)


async def test_generated_ids_are_time_ordered(mem):
    ids = [await mem.remember(n) for n in range(5)] + await mem.remember_many(range(200))
    assert ids == sorted(set(ids))


async def test_a_conversation_is_in_log_order_and_wider_recall_by_time(mem):
    ana = mem.scope(user="ana")
    one, two = ana.scope(conversation="1"), ana.scope(conversation="2")
    await one.remember("a", at=T0 + timedelta(3), kind="x")
    await two.remember("b", at=T0 + timedelta(2))
    await one.scope(agent="bot").remember("c", at=T0 + timedelta(1))
    await one.remember("d", at=T0, kind="y")
    assert contents(await one.recall()) == ["d", "c", "a"]
    assert contents(await ana.recall()) == ["a", "b", "c", "d"]
    assert contents(await mem.recall(oldest_first=True)) == ["d", "c", "b", "a"]


@pytest.mark.parametrize("names", [{}, {"user": "ana"}, {"agent": "bot"}, {"conversation": "c"}])
async def test_filters_come_before_the_limit_and_pages_join_up(mem, names):
    chat = mem.scope(user="ana", agent="bot", conversation="c")
    await chat.remember_many(
        NewMemory(
            n,
            kind="rare" if n % 10 == 0 else None,
            metadata={"deep": {"odd": n % 2 == 1}, "n": n},
            at=T0 + timedelta(hours=n // 2),
        )
        for n in range(60)
    )
    scope = mem.scope(**names)
    assert contents(await scope.recall(kind="rare", limit=3)) == [50, 40, 30]
    assert contents(await scope.recall(where={"deep": {"odd": True}}, limit=3)) == [59, 57, 55]
    assert await scope.recall(where={"n": True}) == []
    window = {"since": T0 + timedelta(hours=1), "until": T0 + timedelta(hours=3)}
    assert contents(await scope.recall(**window)) == [5, 4, 3, 2]
    assert await scope.count(**window) == 4
    assert (await scope.count(), await scope.count(kind="rare")) == (60, 6)
    seen = await scope.recall(limit=7)
    while page := await scope.recall(limit=7, before=seen[-1]):
        seen += page
    assert contents(seen) == list(reversed(range(60)))
    assert contents(await scope.recall(after=seen[3], oldest_first=True)) == [57, 58, 59]
    assert await scope.recall(limit=0) == []


async def test_a_long_read_gives_the_same_answer_off_the_loop(mem):
    await mem.remember_many(NewMemory(n, metadata={"n": n}) for n in range(5000))
    assert await mem.count() == 5000
    assert contents(await mem.recall(where={"n": 0})) == [0]


async def test_a_callers_id_never_duplicates_or_resurrects(mem):
    ana = mem.scope(user="ana")
    assert await ana.remember("first", id="mine") == "mine"
    await ana.remember("second", id="mine")
    assert contents(await ana.recall()) == ["first"]
    assert await ana.forget("mine") is True
    assert await ana.forget("mine") is False
    await ana.remember("third", id="mine")
    assert await ana.count() == 0
    await ana.forget_all()
    await ana.remember("fourth", id="mine")
    assert contents(await ana.recall()) == ["fourth"]


async def test_an_id_held_twice_is_ambiguous_in_the_wider_scope(mem):
    for user in ("ana", "bo"):
        await mem.scope(user=user).remember(user, id="same")
    for call in (mem.get, mem.improve, mem.forget):
        with pytest.raises(logmem.ScopeError, match="ambiguous"):
            await call("same")
    newest, _ = await mem.recall()
    assert await mem.forget(newest)
    assert (await mem.get("same")).content == "ana"


async def test_feedback_adds_up(mem):
    ana = mem.scope(user="ana")
    memory = await ana.scope(conversation="c").remember("x")
    assert await ana.improve(memory) != await ana.improve(memory, weight=-2.5, note="old")
    assert (await ana.get(memory)).feedback == -1.5
    with pytest.raises(logmem.NotFound):
        await mem.scope(user="bo").improve(memory)


async def test_what_has_expired_is_gone_from_every_read(mem, clock):
    short = await mem.remember("short", ttl=60)
    await mem.remember("long", ttl=timedelta(days=1), at=T0)
    assert await mem.count() == 2
    clock.advance(61)
    assert (contents(await mem.recall()), await mem.count()) == (["long"], 1)
    assert (await mem.get(short), await mem.forget(short)) == (None, False)


async def test_forget_all_takes_its_scope_and_below_and_nothing_else(mem):
    scopes = [
        mem.scope(user=user, **below)
        for user in ("foo", "foobar")
        for below in [{}, {"agent": "a"}, *({"conversation": f"c{n}"} for n in range(12))]
    ]
    for scope in scopes:
        await scope.remember("x")
        await scope.set_named("k", 1)
    await mem.scope(user="foo").forget_all()
    assert await mem.scope(user="foo").count() == 0
    assert await mem.count() == 14
    assert [await scope.fetch_named("k") for scope in scopes] == [None] * 14 + [1] * 14


async def test_forget_all_needs_everything_on_the_unscoped_handle(site):
    async with site.open() as mem, site.open(namespace="other") as other:
        await mem.remember("x")
        await other.remember("y")
        with pytest.raises(logmem.ScopeError, match="everything=True"):
            await mem.forget_all()
        await mem.forget_all(everything=True)
        assert (await mem.count(), contents(await other.recall())) == (0, ["y"])


async def test_one_kind_can_be_cleared_or_replaced(mem):
    chat = mem.scope(conversation="c")
    await chat.remember_many([NewMemory("old", id="1"), "older"], kind="message")
    await chat.remember("fact", kind="fact")
    await chat.set_named("k", 1)
    await chat.remember_many([NewMemory("new", id="1")], kind="message", replace=True)
    assert contents(await chat.recall()) == ["new", "fact"]
    await chat.forget_all(kind="message")
    assert (contents(await chat.recall()), await chat.fetch_named("k")) == (["fact"], 1)


async def test_many_large_memories_keep_their_order_unless_atomic_refuses_them(mem):
    large = [str(n) * 3_000_000 for n in range(5)]
    with pytest.raises(logmem.InvalidInput, match="smaller groups"):
        await mem.remember_many(large, atomic=True)
    assert await mem.count() == 0
    await mem.remember_many(large)
    assert contents(await mem.recall(oldest_first=True)) == large
