"""Facts that change: keys, revisions, sources and receipts."""

import asyncio
import shutil
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

import logmem
from logmem import NewMemory, admin
from logmem.admin.dump import dump, load
from tests.admin.test_purge import Copies
from tests.support import raw, topics

JANUARY, MARCH, JUNE, SEPTEMBER = (datetime(2024, month, 1, tzinfo=UTC) for month in (1, 3, 6, 9))


@pytest.fixture(params=[{}, {"conversation": "c0"}], ids=["user", "conversation"])
def owner(request, mem):
    return mem.scope(user="ana", **request.param)


@pytest.fixture
def ana(mem):
    return mem.scope(user="ana")


async def said(scope, *query, **options):
    return [item.content for item in await scope.recall(*query, limit=None, **options)]


async def timeline(scope, key="home"):
    return [(item.content, item.at, item.valid_until) for item in await scope.versions(key)]


async def test_recall_gives_the_version_that_is_or_was_true(owner):
    await owner.remember("Lives in Berlin", key="home", at=JANUARY)
    await owner.remember("Moved to Lisbon", key="home", at=JUNE)
    assert await said(owner, "where does she live?") == ["Moved to Lisbon"]
    assert await said(owner, "where does she live?", as_of=MARCH) == ["Lives in Berlin"]
    await owner.remember("Likes tea", at=MARCH + timedelta(days=1))
    assert sorted(await said(owner)) == ["Likes tea", "Moved to Lisbon"]
    assert await said(owner, as_of=MARCH) == ["Lives in Berlin"]
    assert await said(owner, keyed=True) == ["Moved to Lisbon"]
    assert await said(owner, keyed=False) == ["Likes tea"]
    counts = [await owner.count(as_of=at) for at in (None, JANUARY - timedelta(1), MARCH, JUNE)]
    assert counts == [2, 0, 1, 2]

    assert await owner.retire("home", at=SEPTEMBER)
    assert not await owner.retire("home")
    assert await said(owner) == ["Likes tea"]
    assert "Moved to Lisbon" not in await said(owner, "Lisbon")
    assert await timeline(owner) == [
        ("Lives in Berlin", JANUARY, JUNE),
        ("Moved to Lisbon", JUNE, SEPTEMBER),
    ]


async def test_old_versions_lead_a_search_that_meets_them_for_the_first_time(ana):
    cities = ["Berlin", "Paris", "Oslo", "Lisbon"]
    await ana.remember_many([NewMemory(city, key="home") for city in cities])
    for city in cities:
        assert await said(ana, city) == ["Lisbon"]


async def test_a_late_arrival_takes_its_place_and_repeats_show_as_one(owner):
    first = await owner.remember("Berlin", key="home", at=JANUARY)
    await owner.remember("Berlin", key="home", at=SEPTEMBER)
    assert await timeline(owner) == [("Berlin", JANUARY, None)]
    lisbon = await owner.remember("Lisbon", key="home", at=JUNE)
    assert [each[0] for each in await timeline(owner)] == ["Berlin", "Lisbon", "Berlin"]
    assert await said(owner) == ["Berlin"]
    assert (await owner.get(lisbon)).valid_until == SEPTEMBER

    assert await owner.forget(lisbon, undo=True)
    assert [item.id for item in await owner.recall()] == [first]
    await owner.remember("Oslo", key="home", at=JANUARY - timedelta(days=9))
    assert await owner.forget(first, undo=True)
    assert await said(owner) == ["Oslo"]


async def test_a_key_belongs_to_its_exact_scope(mem, ana):
    await ana.remember("Berlin", key="home")
    await ana.scope(agent="travel").remember("Hotel", key="home")
    await mem.scope(user="bo").remember("Oslo", key="home")
    assert await said(ana) == ["Hotel", "Berlin"]
    assert [item.content for item in await ana.versions("home")] == ["Berlin"]
    assert await mem.versions("home") == []


async def test_a_version_waits_for_its_time_and_gives_way_when_it_expires(ana, clock):
    now = datetime.now(UTC)
    await ana.remember("Berlin", key="home")
    await ana.remember("A hotel", key="home", ttl=100)
    await ana.remember("Lisbon", key="home", at=now + timedelta(seconds=200))
    for expected in ("A hotel", "Berlin", "Lisbon"):
        assert (await said(ana), await ana.count()) == ([expected], 1)
        clock.advance(101)


async def test_racing_writers_give_every_host_the_same_versions(site):
    async with site.open() as one, site.elsewhere().open() as two:
        writes = [(one, two)[n % 2].remember(n % 5, key="k", at=JUNE) for n in range(40)]
        await asyncio.gather(*writes)
        assert await one.versions("k") == await two.versions("k")
        assert await one.recall() == (await two.versions("k"))[-1:]


async def test_distinct_gives_the_newest_of_each_content(ana):
    await ana.remember("Likes jasmine tea")
    newest = (await ana.remember_many(["Likes strong coffee"] * 5))[-1]
    for query in (None, "likes"):
        items = await ana.recall(query, limit=5, distinct=True)
        assert len(items) == 2 and newest in [item.id for item in items]
    (coffee,) = await ana.recall(limit=1, distinct=True)
    assert await said(ana, distinct=True, before=coffee) == ["Likes jasmine tea"]
    assert (await ana.recall(distinct=True, oldest_first=True))[1].id == newest


async def test_a_revision_keeps_the_id_place_and_feedback_through_a_purge(site):
    if site.log:
        await topics.create_eager(site.log, 2, site.shards)
    async with site.open(projections=[Copies]) as mem:
        chat = mem.scope(user="ana", conversation="c1")
        wrong = await chat.remember("zzold text", metadata={"n": 1}, kind="note", vector=[1, 0])
        await chat.remember("later")
        await chat.improve(wrong, 2.0, "useful")
        then = datetime.now(UTC)
        original = (await chat.recall("zzold"))[0]
        await chat.revise(wrong, "zzold again")
        await chat.revise(wrong, "right text")
        before = await chat.recall()
        assert (before[1].id, before[1].offset, before[1].at) == (
            wrong,
            original.offset,
            original.at,
        )
        assert (before[1].content, before[1].metadata, before[1].feedback) == (
            "right text",
            {"n": 1},
            2,
        )
        assert (await said(chat, "zzold"), (await said(chat, "right"))[0]) == ([], "right text")
        assert await mem.projection("copies").get(wrong) == "right text"
        assert "zzold" not in repr([each async for each in chat.watch("start", follow=False)])

        async def purged():
            return (await admin.purge(mem)).removed == 0

        await raw.eventually(purged)
        assert raw.files_holding("zzold", site.path) == []
        await admin.replay_until(mem, then, site.path.with_name("past"), shard=admin.shard_of(chat))
        with pytest.raises(logmem.NotFound):
            await mem.scope(user="bo").revise(wrong, "no")
    shutil.rmtree(site.path / "projection")
    for place in (site.open(projections=[Copies]), logmem.open(site.path.with_name("past"))):
        async with place as mem:
            after = await mem.scope(user="ana", conversation="c1").recall()
            if not site.shows_offsets and mem._backend.frozen_at:
                before = [replace(b, offset=a.offset) for a, b in zip(after, before, strict=True)]
            assert after == before
            assert (await admin.verify(mem)).differences == []


async def test_revising_a_version_revises_its_repeats(ana):
    await ana.remember("Berlni", key="home", at=JANUARY)
    await ana.revise(await ana.remember("Berlni", key="home", at=JUNE), "Berlin", metadata={"a": 1})
    assert await timeline(ana) == [("Berlin", JANUARY, None)]
    assert await ana.count(where={"a": 1}) == 1


async def derive(ana, conversation="c1"):
    chat = ana.scope(conversation=conversation)
    message = await chat.remember("zzsecret message", kind="message")
    fact = await ana.remember("zzsecret fact", key="k", sources=[message])
    await ana.remember("zzsecret summary", sources=[fact])
    return chat, message, fact


ENDINGS = {
    "forget": lambda ana, chat, message: ana.forget(message),
    "forget_all": lambda ana, chat, message: chat.forget_all(),
    "a session's delete": lambda ana, chat, message: ana.session("c1").delete(),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("replaced", [False, True])
async def test_forgetting_a_source_withdraws_what_came_of_it(site, ending, replaced):
    async with site.open() as mem:
        ana = mem.scope(user="ana")
        await ana.remember("earlier", key="k")
        chat, message, fact = await derive(ana)
        assert (await ana.get(fact)).sources == [message]
        if replaced:
            await chat.remember_many([], kind="message", replace=True)
            assert len(await said(ana, "zzsecret")) == 2
        await ENDINGS[ending](ana, chat, message)
        assert (await said(ana), await said(ana, "zzsecret")) == ([], [])
        assert (await ana.count(), await ana.get(fact)) == (0, None)
        assert [item.content for item in await ana.versions("k")] == ["earlier"]
        assert "zzsecret" not in repr([each async for each in ana.watch("start", follow=False)])
        assert "zzsecret" not in repr([event async for event in dump(ana)])
        assert (await admin.verify(mem)).differences == []
        await admin.purge(mem)
        assert raw.files_holding("zzsecret", site.path) == []


async def test_a_chain_holds_through_a_link_that_has_expired_and_been_purged(site, clock):
    async with site.open() as mem:
        ana = mem.scope(user="ana")
        first = await ana.scope(conversation="c1").remember("first", ttl=60)
        link = await ana.remember("link", sources=[first], ttl=60)
        await ana.remember("last", sources=[link])
        clock.advance(61)
        for _ in range(2):
            await admin.purge(mem)
        await admin.replay(mem)
        assert await said(ana) == ["last"]
        assert not await ana.forget(first)
        assert await said(ana) == []


async def test_a_long_chain_is_withdrawn_whole(embedded):
    ana = embedded.scope(user="ana")
    last = first = await ana.remember(0)
    for number in range(1100):
        last = await ana.remember(number, sources=[last])
    await ana.forget(first)
    assert await ana.count() == 0


async def test_a_version_stays_while_one_remember_of_it_stands(mem, ana):
    messages = [await ana.scope(conversation=name).remember("I like tea") for name in "ab"]
    for message in messages:
        await ana.remember("Likes tea", key="drink", sources=[message])
    await admin.purge(mem)
    assert (await ana.versions("drink"))[0].sources == messages
    await ana.forget(messages[0])
    assert [item.sources for item in await ana.versions("drink")] == [messages[1:]]
    await ana.forget(messages[1], keep_derived=True)
    assert await said(ana) == ["Likes tea"]


async def test_a_retirement_goes_with_its_source_only_in_an_undo(ana):
    await ana.remember("Berlin", key="home")
    message = await ana.remember("I have left")
    await ana.retire("home", sources=[message])
    await ana.forget(message, undo=True)
    assert await said(ana) == ["Berlin"]


async def test_a_bad_source_is_named_and_nothing_is_written(mem, ana):
    bo = mem.scope(user="bo")
    others = await bo.get(await bo.remember("private"))
    await ana.remember("b", id="b", sources=[await ana.remember("a", id="a")])
    for error, match, options in [
        (logmem.NotFound, "no memory 'nothing'", {"sources": ["nothing"]}),
        (logmem.NotFound, "no memory", {"sources": [others.id]}),
        (logmem.ScopeError, "outside this scope", {"sources": [others]}),
        (logmem.InvalidInput, "cycle", {"id": "new", "sources": ["new"]}),
        (logmem.InvalidInput, "cycle", {"id": "a", "sources": ["b"]}),
        (logmem.InvalidInput, "list of ids", {"sources": "a"}),
    ]:
        with pytest.raises(error, match=match):
            await ana.remember("x", **options)
    assert await ana.count() == 2


async def test_a_receipt_shows_what_was_returned_and_keeps_no_copy(site, clock):
    async with site.open() as mem:
        ana = mem.scope(user="ana")
        await ana.remember("tea in Berlin", key="home")
        gone, wrong = await ana.remember_many(["zzgone tea", "zzwrong tea"])
        returned = await ana.recall("tea", receipt="request-42", receipt_ttl=60)
        await ana.remember("Lisbon", key="home")
        await ana.forget(gone)
        await ana.revise(wrong, "right")
        receipt = await ana.receipt("request-42")
        assert receipt.query == "tea"
        assert {(i.content, i.revised) for i in receipt.items} == {
            ("tea in Berlin", False),
            ("right", True),
        }
        assert [(i.id, i.score) for i in receipt.items] == [
            (item.id, item.score) for item in returned if item.id != gone
        ]
        assert await mem.receipt("request-42") == receipt
        assert await mem.scope(user="bo").receipt("request-42") is None
        assert (await ana.list_named(), await ana.count()) == ([], 2)
        await admin.purge(mem)
        assert (
            raw.files_holding("zzgone", site.path) == raw.files_holding("zzwrong", site.path) == []
        )
        clock.advance(61)
        assert await ana.receipt("request-42") is None


async def test_facts_and_their_sources_load_into_another_log(embedded, mem):
    ana = embedded.scope(user="ana")
    for conversation in "abcdef":
        await derive(ana, conversation)
        await ana.remember(conversation, key="k")
    await ana.retire("k")
    await ana.remember("vector", vector=[0.5, 0.25])
    events = [event async for event in dump(embedded)]
    copy = mem.scope(user="ana")
    for _ in range(2):
        await load(mem, events)
        assert await timeline(copy, "k") == await timeline(ana, "k")
    for scope in (ana, copy):
        await scope.scope(conversation="d").forget_all()
        assert (await scope.count(), len(await scope.versions("k"))) == (11, 11)
        assert await said(scope, vector=[2, 1]) == ["vector"]


@pytest.mark.parametrize("purged", [False, True])
async def test_a_retry_does_not_bring_back_what_was_cleared_since(mem, ana, purged):
    with raw.doubtful_appends(mem, land=True), pytest.raises(logmem.OutcomeUnknown) as failed:
        await ana.remember("erased")
    await ana.forget_all()
    if purged:
        await admin.purge(mem)
    with pytest.raises(logmem.OutcomeUnknown, match="cleared since"):
        await failed.value.retry()
    assert await ana.count() == 0


async def test_an_item_from_before_a_clear_never_names_a_newer_memory(ana):
    held = await ana.get(await ana.remember("old", id="x"))
    await ana.forget_all()
    await ana.remember("new", id="x")
    assert (await ana.get(held), await ana.forget(held), await said(ana)) == (None, False, ["new"])


async def test_replacing_only_what_was_read_keeps_what_came_meanwhile(ana):
    chat = ana.scope(conversation="c1")
    first = await chat.remember("read", kind="message")
    await ana.remember("derived", sources=[first])
    read = await chat.recall()
    await chat.remember("meanwhile", kind="message")
    await chat.remember_many(["summary"], kind="message", replace=read)
    assert await said(ana) == ["summary", "meanwhile", "derived"]


async def test_time_travel_counts_what_it_left_out(mem, ana, tmp_path):
    gone, _ = await ana.remember_many(["gone", "kept"])
    then = datetime.now(UTC)
    await ana.forget(gone)
    past = await admin.replay_until(mem, then, tmp_path / "past", shard=admin.shard_of(ana))
    assert past.left_out == 1


async def test_receipts_are_listed_by_scope_and_time(mem, clock):
    ana = mem.scope(user="ana")
    await ana.remember("Likes tea")
    await ana.recall("tea", receipt="first", receipt_ttl=100)
    await mem.scope(user="bo").recall("coffee", receipt="his")
    await ana.scope(conversation="c").recall(receipt="second")
    second, first = await ana.list_receipts()
    assert (first.id, first.query, first.count, second.conversation) == ("first", "tea", 1, "c")
    assert await ana.list_receipts(since=second.at) == [second]
    assert await ana.list_receipts(until=second.at) == [first]
    assert [each.id for each in await mem.list_receipts(limit=2)] == ["second", "his"]
    clock.advance(101)
    assert await ana.list_receipts() == [second]
