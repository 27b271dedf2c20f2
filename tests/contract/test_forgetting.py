"""Forgetting never makes anything current, and what it reaches goes for good."""

import io
import shutil
from datetime import UTC, datetime, timedelta

import pytest

import logmem
from logmem import NewMemory, admin
from logmem.agents import PromptContext, Sessions
from logmem.transfer import export_to, import_file
from logmem_projections.fold import clears, sources
from tests.agents.shapes import user
from tests.contract.test_facts import JANUARY, JUNE, MARCH, SEPTEMBER, said, timeline
from tests.support import raw, topics

BERLIN_UNTIL_JUNE = [("Berlin", JANUARY, JUNE)]


@pytest.fixture
def ana(mem):
    return mem.scope(user="ana")


async def move(ana):
    message = await ana.session("c1").add_message("We moved to Lisbon")
    await ana.remember("Berlin", key="home", at=JANUARY)
    how = {"kind": "fact", "metadata": {"new": True}, "sources": [message]}
    return message, await ana.remember("Lisbon", key="home", at=JUNE, **how)


async def exported(mem):
    await export_to(mem, text := io.StringIO())
    return text.getvalue()


async def copied(mem, into):
    return await import_file(into, io.BytesIO((await exported(mem)).encode()))


WAYS = {
    "forget": lambda ana, message, fact: ana.forget(fact),
    "keep_derived": lambda ana, message, fact: ana.forget(fact, keep_derived=True),
    "its source": lambda ana, message, fact: ana.forget(message),
    "its chat": lambda ana, message, fact: ana.session("c1").delete(),
    "its conversation": lambda ana, message, fact: ana.scope(conversation="c1").forget_all(),
    "its kind": lambda ana, message, fact: ana.forget_all(kind="fact"),
    "forget_where": lambda ana, message, fact: ana.forget_where({"new": True}),
    "a revised source": lambda ana, message, fact: ana.revise(message, user("To Porto")),
}


@pytest.mark.parametrize("way", WAYS)
async def test_no_way_of_forgetting_revives_the_version_before(ana, embedded, way):
    await WAYS[way](ana, *await move(ana))
    await copied(ana, embedded)
    for each in (ana, embedded.scope(user="ana")):
        assert await said(each, keyed=True) == await said(each, "Berlin", keyed=True) == []
        assert "Berlin" not in await said(each)
        assert await timeline(each) == BERLIN_UNTIL_JUNE
        assert await said(each, as_of=MARCH) == ["Berlin"]


async def test_a_gap_outlasts_purges_and_holds_nothing_of_its_content(site, tmp_path):
    if site.log:
        await topics.create_eager(site.log, 2, site.shards)
    async with site.open() as mem:
        users = [mem.scope(user=way) for way in WAYS]
        for way, each in zip(WAYS, users, strict=True):
            await WAYS[way](each, *await move(each))
            await each.forget_all(kind="message")
        now = datetime.now(UTC)

        async def all_gone():
            done = await admin.purge(mem)
            return done.removed + done.tombstones == 0

        for _ in range(3):
            await raw.eventually(all_gone)
        assert raw.files_holding("Lisbon", site.path) == []
        assert (await admin.verify(mem)).differences == []
        await admin.replay_until(mem, now, tmp_path / "past", shard=admin.shard_of(users[0]))
    shutil.rmtree(site.path / "projection")
    async with site.open() as mem, logmem.open(tmp_path / "past") as past:
        for each in (*(mem.scope(user=way) for way in WAYS), past.scope(user="forget")):
            assert (await said(each), await timeline(each)) == ([], BERLIN_UNTIL_JUNE)


async def test_a_large_clear_of_one_kind_leaves_its_gaps_at_once(embedded, monkeypatch):
    monkeypatch.setattr(clears, "SLICE_ROWS", 1)
    for kind, content in ((None, "old"), ("fact", "new")):
        await embedded.remember_many(
            [NewMemory(content, key=str(n)) for n in range(300)], kind=kind
        )
    await embedded.forget_all(kind="fact", everything=True)
    assert await embedded.count() == 0
    assert (await admin.verify(embedded)).differences == []


@pytest.mark.parametrize("what", [0, 1], ids=["its source", "the version"])
async def test_an_undo_makes_the_version_before_current(ana, what):
    assert await ana.forget((await move(ana))[what], undo=True)
    assert await timeline(ana) == [("Berlin", JANUARY, None)]


@pytest.mark.parametrize("undo_first", [True, False])
async def test_a_gap_wins_over_an_undo_of_another_remember_of_the_version(mem, ana, undo_first):
    first, _ = await move(ana)
    second = await ana.session("c2").add_message("Lisbon it is")
    await ana.remember("Lisbon", key="home", at=SEPTEMBER, sources=[second])
    await ana.forget(second, undo=undo_first)
    await admin.purge(mem)
    assert await said(ana, keyed=True) == ["Lisbon"]
    await ana.forget(first, undo=not undo_first)
    assert await said(ana, keyed=True) == []


async def test_a_forgotten_repeat_does_not_end_a_version_that_is_then_revised(mem, ana):
    first = await ana.remember("Lisbn", key="home")
    await ana.remember("Lisbn", key="home", sources=[message := await ana.remember("said")])
    await ana.forget(message)
    await admin.purge(mem)
    await ana.revise(first, "Lisbon")
    assert await said(ana) == ["Lisbon"]


async def test_a_forgotten_version_with_a_ttl_gives_way_only_at_its_time(ana, clock):
    await ana.remember("Berlin", key="home")
    await ana.forget(await ana.remember("A hotel", key="home", ttl=100))
    assert await said(ana) == []
    clock.advance(101)
    assert await said(ana) == ["Berlin"]


@pytest.mark.parametrize("kind", ["message", "fact"])
async def test_a_retired_fact_stays_retired(mem, ana, kind):
    await ana.remember("Oslo", key="home", at=JANUARY)
    await ana.remember("Berlin", key="home", at=MARCH, kind="fact")
    await ana.retire("home", sources=[await ana.session("c1").add_message("I have left")])
    await ana.forget_all(kind=kind)
    await admin.purge(mem)
    assert await said(ana, keyed=True) == []


async def test_only_an_undo_cancels_a_retirement(ana):
    await ana.remember("Berlin", key="home")
    await ana.retire("home", id="left", at=datetime.now(UTC) + timedelta(days=1))
    assert not await ana.forget("left")
    assert await ana.forget("left", undo=True)
    assert (await ana.versions("home"))[0].valid_until is None


async def test_forget_fact_takes_every_version_and_its_messages_and_no_other_fact(site):
    async with site.open() as mem:
        ana = mem.scope(user="ana")
        message, lisbon = await move(ana)
        await ana.remember("Has a dog", key="pet", sources=[message])
        await ana.remember("Near the sea", sources=[lisbon])
        await ana.scope(agent="travel").remember("Lisbon", key="home")
        await ana.forget(await ana.remember("Porto", key="home", at=SEPTEMBER))
        await mem.scope(user="bo").remember("Oslo", key="home")
        with pytest.raises(logmem.ScopeError, match="everything=True"):
            await mem.forget_fact("home")
        going = await ana.forget_fact("home", dry_run=True)
        assert len(going) == 5 and message in [item.id for item in going]
        assert await ana.forget_fact("home") == going
        assert await said(mem) == ["Oslo", "Has a dog"]
        prompt = PromptContext(ana, search_memory=True).text("Moved?", session=ana.session("c1"))
        assert "Lisbon" not in await prompt
        await ana.remember("Paris", key="home", at=JANUARY)  # No gap is left to hide it.
        assert await timeline(ana) == [("Paris", JANUARY, None)]
        assert len(await mem.forget_fact("home", everything=True)) == 2
        await admin.purge(mem)
        assert raw.files_holding("Lisbon", site.path) == []


async def test_forget_fact_can_leave_the_messages(ana):
    await move(ana)
    await ana.forget_fact("home", sources=False)
    assert await said(ana) == [user("We moved to Lisbon")]
    assert await ana.forget_fact("home") == []


async def test_forget_where_goes_by_time_and_can_keep_what_was_derived(ana):
    old = await ana.session("c1").add_message("old", at=JANUARY)
    await ana.session("c1").add_message("new", at=JUNE)
    await ana.remember("derived", sources=[old])
    assert await ana.forget_where(kind="message", until=MARCH, keep_derived=True) == 1
    assert await said(ana) == ["derived", user("new")]
    with pytest.raises(logmem.InvalidInput, match="forget_all"):
        await ana.forget_where(kind="message")


async def test_a_revision_withdraws_only_what_came_of_an_older_text(mem, ana):
    message = await ana.remember("Lisbon")
    stale = await ana.get(message)
    await ana.remember("chained", sources=[await ana.remember("first", sources=[message])])
    await ana.revise(message, "Lisbon", metadata={"checked": True})
    await ana.revise(message, "Lisboa", keep_derived=True)
    assert await ana.count() == 3
    await ana.revise(message, "Porto")
    with pytest.raises(logmem.NotFound, match="revised since"):
        await ana.remember("late", sources=[stale])
    await ana.remember("second", sources=[message])
    await admin.purge(mem)
    await admin.replay(mem)
    assert await said(ana) == ["second", "Porto"]
    await ana.revise(message, "Faro")
    assert await said(ana) == ["Faro"]


async def test_replace_leaves_later_messages_exactly_as_they_were(mem, ana, embedded):
    session = ana.session("c1")
    await session.add_messages(["kept", "one", "two"])
    read = await session.messages(limit=2)
    later = await ana.scope(agent="a").session("c1").add_message("later", ttl=1000)
    await ana.remember("a fact", key="k", sources=[later])
    before, cursor = await ana.get(later), (await session.memory.recall(limit=1))[0]
    first, second = await session.replace(["first half", "second half"], read=read)
    assert await ana.get(later) == before
    unread = await session.memory.recall(kind="message", after=cursor, oldest_first=True)
    assert [item.id for item in unread] == [first, second]

    await session.replace(["a", "b", "c"], read=["first half"])
    await ana.revise(second, user("revised"))
    await ana.forget(later)
    assert await said(ana, keyed=True) == []
    await session.add_message("last")
    await admin.purge(mem)
    await admin.replay(mem)
    await copied(ana, embedded)
    expected = [*map(user, ["kept", "a", "b", "c", "revised", "last"])]
    for each in (session, embedded.session("c1")):
        assert await each.messages() == expected
        assert await each.messages(limit=2) == expected[-2:]


async def test_a_message_can_have_a_time_and_a_ttl(ana, clock):
    session = ana.session("c1")
    await session.add_message("a", at=JUNE, ttl=10, id="a")
    await session.add_messages(["b", "c"], at=JUNE, ttl=10)
    await session.add_message("stays")
    assert await ana.count(until=SEPTEMBER) == 3
    clock.advance(11)
    assert await session.messages() == [user("stays")]


@pytest.mark.usefixtures("unswept")
async def test_an_idle_session_has_expired_for_every_read(site, clock):
    async with site.open() as mem:
        ana = mem.scope(user="ana")
        message = await Sessions(ana, idle_ttl=100).session("c1").add_message("zzidle talk")
        await ana.remember("a fact", sources=[message])
        clock.advance(60)
        await ana.scope(agent="a").session("c1").add_message("zzidle too")  # It moves the deadline.
        clock.advance(60)
        await admin.purge(mem)
        assert len(await said(ana, "zzidle", kind="message")) == 2
        clock.advance(50)
        await ana.session("c1").add_message("afresh")
        assert await said(ana) == [user("afresh"), "a fact"]
        assert "zzidle" not in repr(await said(ana, "zzidle"))
        assert (await ana.get(message), await ana.count()) == (None, 2)
        assert await ana.session("c1").messages() == [user("afresh")]
        assert "zzidle" not in await exported(ana)
        await admin.purge(mem)
        assert raw.files_holding("zzidle", site.path) == []
        assert await ana.count() == 2
        assert (await admin.verify(mem)).differences == []


async def test_a_chain_through_ended_links_survives_an_export(embedded, mem):
    ana = embedded.scope(user="ana")
    message = last = await ana.session("c1").add_message("said")
    links = []
    for number in range(3):
        links.append(last := await ana.remember(number, sources=[last]))
    await ana.remember("end", sources=[last])
    for link in links:
        await ana.forget(link, keep_derived=True)
    await mem.scope(user="ana").remember("bystander")
    await copied(embedded, mem)
    await mem.scope(user="ana").forget(message)
    assert await said(mem) == ["bystander"]


async def test_an_import_counts_every_version(embedded, mem):
    await embedded.remember_many([NewMemory(city, key="home") for city in "abc"])
    assert [(await copied(embedded, mem)).added for _ in range(2)] == [3, 0]


@pytest.mark.parametrize("is_forgotten", [True, False])
async def test_purging_a_chain_walks_it_a_few_times(embedded, monkeypatch, is_forgotten):
    ids = [await embedded.remember(0)]
    for number in range(200):
        ids.append(
            await embedded.remember(number, sources=ids[-1:], metadata={"link": number < 199})
        )
    await (
        embedded.forget(ids[0])
        if is_forgotten
        else embedded.forget_where({"link": True}, keep_derived=True)
    )
    steps, real = [], sources.dependents_of
    monkeypatch.setattr(sources, "dependents_of", lambda *a: steps.append(1) or real(*a))
    assert (await admin.purge(embedded)).removed >= 199
    assert 0 < len(steps) < 10 * 200


WAYS_TO_FORGET = {
    "by id": lambda ana: ana.forget("newest"),
    "by its source": lambda ana: ana.forget("said"),
    "by a filter": lambda ana: ana.forget_where({"newest": True}),
    "by kind": lambda ana: ana.forget_all(kind="late"),
    "with its conversation": lambda ana: ana.scope(conversation="c2").forget_all(),
}


@pytest.mark.parametrize("way", WAYS_TO_FORGET)
@pytest.mark.parametrize(("old", "new"), [("c1", "c2"), (None, "c2"), ("c1", None)])
async def test_forgetting_revives_no_version_of_another_conversation(embedded, way, old, new):
    ana = embedded.scope(user="ana")
    first, second = (ana.scope(conversation=name) if name else ana for name in (old, new))
    said = await ana.scope(conversation="c2").remember("We moved", id="said")
    await first.remember("Lisbon", key="home")
    newest = {"id": "newest", "kind": "late", "metadata": {"newest": True}}
    await second.remember("Porto", key="home", sources=[said], **newest)
    await WAYS_TO_FORGET[way](ana)
    assert await ana.recall(keyed=True) == []
    await admin.purge(embedded)
    await admin.replay(embedded)
    assert await ana.recall(keyed=True) == await ana.recall("Lisbon") == []
    assert [item.content for item in await first.versions("home")] == ["Lisbon"]


async def test_across_conversations_an_undo_and_a_repeat_leave_the_fact(mem):
    ana = mem.scope(user="ana")

    async def after_forgetting(text, **how):
        await ana.forget(await ana.scope(conversation="c2").remember(text, key="home"), **how)
        return [item.content for item in await ana.recall(keyed=True)]

    await ana.scope(conversation="c1").remember("Lisbon", key="home")
    assert await after_forgetting("Porto", undo=True) == ["Lisbon"]
    assert await after_forgetting("Lisbon") == ["Lisbon"]
    assert await after_forgetting("Faro") == []
    await ana.forget_fact("home")
    assert sum(each.memories for each in await ana.usage()) == 0
