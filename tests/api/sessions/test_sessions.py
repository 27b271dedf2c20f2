import asyncio
import json
import subprocess
import sys
from datetime import UTC, datetime

import pytest

import logmem
from logmem.agents import Sessions, StateStore, Tasks
from logmem_projections.query import conversations, recall
from tests.agents.shapes import SHAPES, assistant, user
from tests.support.processes import race
from tests.support.raw import doubtful_appends


def ids(sessions):
    return [session.id for session in sessions]


async def test_messages_come_back_exactly_as_given(site):
    given = [
        user("window seats 🙂"),
        {"role": "user", "content": [{"type": "text", "text": ""}], "turn_id": 1},
    ]
    given += [message for shape in SHAPES for half in shape(["a"]) for message in half]
    before = json.dumps(given)
    async with site.open() as mem:
        session = await mem.scope(user="ana").create_session()
        made = [await session.add_message(message) for message in given]
    async with site.elsewhere().open() as mem:
        ana = mem.scope(user="ana")
        again = await ana.get_session(session.id)
        assert isinstance(again, logmem.Session)
        assert json.dumps(await again.messages()) == json.dumps(given) == before
        assert await again.messages(limit=2) == given[-2:]
        assert await again.count() == await ana.count() == len(given)
        assert (await ana.recall("seat"))[0].id == made[0]


async def test_a_session_needs_no_creating_but_a_lookup_needs_a_session(embedded):
    ana = embedded.scope(user="ana")
    session = ana.session("c1")
    assert await session.messages() == await session.window() == []
    await session.clear()
    assert await ana.latest_session() is None
    with pytest.raises(logmem.NotFound, match="no session 'c1'"):
        await ana.get_session("c1")
    assert await ana.count() == 0
    await session.add_message("hello", role="assistant")
    assert await (await ana.create_session("c1")).messages() == [assistant("hello")]
    with pytest.raises(logmem.NotFound):
        await embedded.scope(user="bo").get_session("c1")


async def test_an_id_repeats_safely_and_never_costs_a_different_message(mem):
    session = mem.session("c1")
    first, second = user("one") | {"id": "same"}, user("two") | {"id": "same"}
    assert await session.add_message(first) == await session.add_message(first) == "same"
    assert await session.add_message(second) != "same"
    assert await session.add_message("three", id="m3") == await session.add_message(
        "three", id="m3"
    )
    assert await session.messages() == [first, second, user("three")]
    made = await session.replace([first, second, user("x") | {"id": 7}])
    assert made[0] == "same" and len(set(made)) == await session.count() == 3


async def test_replace_clear_and_delete_touch_only_the_messages(mem):
    ana, bo = mem.scope(user="ana"), mem.scope(user="bo")
    session = ana.session("c1")
    await bo.session("c1").add_message("mine")
    await session.add_messages(["one", "two"])
    await session.memory.remember("Likes tea", kind="fact")
    await session.replace([assistant("summary")])
    assert await session.messages() == [assistant("summary")]
    await session.replace([])
    assert await session.messages() == [] and ids(await ana.list_sessions()) == ["c1"]
    assert await session.delete() and not await session.delete()
    assert await ana.list_sessions() == []
    assert [item.content for item in await ana.recall()] == ["Likes tea"]
    assert await bo.session("c1").messages() == [user("mine")]


@pytest.mark.parametrize(
    "bad", [None, b"x", {"content": "x"}, {"role": ""}, user(float("nan")), user("\ud83d")]
)
async def test_one_bad_message_stops_the_whole_write(embedded, bad):
    session = embedded.session("c1")
    await session.add_message("kept")
    for write in (session.add_messages, session.replace):
        with pytest.raises(logmem.InvalidInput, match="item 1"):
            await write(["fine", bad])
        with pytest.raises(logmem.InvalidInput, match="must be a list"):
            await write(user("one"))
    with pytest.raises(logmem.InvalidInput):
        await session.add_message(bad)
    assert await session.messages() == [user("kept")]


async def test_a_batch_too_large_to_be_atomic_is_refused(embedded):
    session = embedded.session("c1")
    with pytest.raises(logmem.InvalidInput, match="atomic"):
        await session.add_messages(["x" * 5_000_000] * 3)
    assert await session.count() == 0


async def test_batches_from_several_processes_never_interleave(site):
    await race(site, "tests.agents.jobs:add_pairs", 3, 20)
    async with site.open() as mem:
        said = [
            each["content"] for each in await mem.scope(user="ana").session("shared").messages()
        ]
    assert len(set(said)) == 120
    assert [ask.replace("ask", "answer") for ask in said[::2]] == said[1::2]


async def test_sessions_are_listed_by_user_or_by_agent_newest_first(mem):
    ana, lead = mem.scope(user="ana"), mem.scope(agent="lead")
    await ana.scope(agent="lead").create_session("a1")
    await lead.scope(user="bo").session("b1").add_messages(["hi"] * 300)
    await ana.session("a2").add_message("hi")
    await lead.scope(user="ana").create_session("empty")
    await ana.remember("in no conversation", kind="message")
    await ana.scope(agent="helper").session("a1").add_message("hi")
    assert ids(await ana.list_sessions()) == ["a1", "empty", "a2"]
    assert ids(await mem.list_sessions(limit=4)) == ["a1", "empty", "a2", "b1"]
    assert ids(await mem.list_sessions(limit=2)) == ["a1", "empty"]
    assert await mem.list_sessions(limit=0) == []
    found = [(each.user, each.id) for each in await lead.list_sessions()]
    assert found == [("ana", "empty"), ("bo", "b1"), ("ana", "a1")]
    assert (await lead.latest_session()).id == "empty"
    assert (await ana.latest_session()).id == "a1"


async def test_a_wide_handle_will_not_erase_two_users_sessions_of_one_id(embedded):
    for name in ("ana", "bo"):
        await embedded.scope(user=name).session("main").add_message("hi")
    wide = embedded.session("main")
    for erase in (wide.clear, wide.delete, lambda: wide.replace(["x"])):
        with pytest.raises(logmem.ScopeError, match="more than one user"):
            await erase()
    assert await embedded.count() == 2


async def test_an_imported_transcript_is_a_session(tmp_path):
    messages = [user("Hello"), assistant("Hi")]
    command = [
        sys.executable,
        "-m",
        "logmem",
        "import",
        "-",
        "--user",
        "ana",
        "--path",
        tmp_path / "s",
    ]
    subprocess.run(
        command, input=json.dumps({"id": "c1", "messages": messages}), text=True, check=True
    )
    async with logmem.open(tmp_path / "s") as mem:
        [session] = await mem.scope(user="ana").list_sessions()
        await session.memory.remember("plain", kind="message")
        assert await session.window() == [*messages, user("plain")]


async def test_forgetting_a_user_leaves_nothing_of_any_layer(mem):
    for name in ("ana", "bo"):
        owner = mem.scope(user=name, agent="lead")
        await owner.create_session()
        await owner.session("c1").add_message("hi")
        tasks = Tasks(owner)
        await tasks.distil(await tasks.complete(await tasks.create("job"), "done"))
        await StateStore(owner).save("lead", "c1", {"step": 1})
    await mem.scope(user="ana").forget_all()
    kept = [change async for change in mem.watch("start", follow=False) if change.data]
    assert {change.user for change in kept} == {"bo"}
    assert [each.user for each in await mem.scope(agent="lead").list_sessions()] == ["bo", "bo"]


async def test_a_session_ends_when_idle_and_a_write_puts_that_off(mem, clock):
    ana = mem.scope(user="ana")
    sessions = Sessions(ana, idle_ttl=100)
    busy, idle, empty = sessions.session("busy"), sessions.session("idle"), await sessions.create()
    await busy.add_message("first")
    await idle.add_message("old")
    clock.advance(60)
    await busy.add_message("second")
    clock.advance(60)
    assert await busy.messages() == [user("first"), user("second")]
    assert await idle.window() == [] and await idle.count() == 0
    assert ids(await sessions.find()) == ["busy"]
    with pytest.raises(logmem.NotFound):
        await sessions.get(empty.id)
    await idle.add_message("new")
    assert await idle.messages() == [user("new")]
    assert await ana.count() == 3
    clock.advance(50)
    assert await Sessions(mem, idle_ttl=100).sweep() == 1
    assert [item.content for item in await ana.recall()] == [user("new")]


async def test_writers_that_race_into_an_idle_session_lose_nothing(mem, clock):
    sessions = Sessions(mem.scope(user="ana"), idle_ttl=100)
    await sessions.session("c1").add_messages(["old"] * 5)
    clock.advance(200)

    async def add(number):
        for _ in range(number * 3):
            await mem.increment("delay")
        await sessions.session("c1").add_message(str(number))

    await asyncio.gather(*map(add, range(6)))
    assert sorted(each["content"] for each in await sessions.session("c1").messages()) == list(
        "012345"
    )


async def test_a_message_with_an_old_time_does_not_make_a_session_idle(embedded):
    session = Sessions(embedded, idle_ttl=100).session("c1")
    await session.add_message("now")
    await session.memory.remember(user("then"), kind="message", at=datetime(2020, 1, 1, tzinfo=UTC))
    assert await session.count() == 2


async def test_the_cap_ends_the_least_recent_of_that_user_alone(mem):
    ana, bo = mem.scope(user="ana"), mem.scope(user="bo")
    await bo.session("one").add_message("bo's")
    sessions = Sessions(ana, max_sessions=2)
    await sessions.session("one").add_message("hi")
    await sessions.create("two")
    await sessions.session("one").add_message("again")
    await sessions.session("three").add_messages(["hi"])
    assert ids(await ana.list_sessions()) == ["three", "one"]
    anonymous = Sessions(mem, max_sessions=1)
    await mem.session("one").add_message("nobody's")
    await anonymous.create("four")
    found = {(each.user, each.id) for each in await mem.list_sessions()}
    assert found == {(None, "four"), ("ana", "three"), ("ana", "one"), ("bo", "one")}


async def test_sessions_made_at_once_leave_the_cap_full(embedded):
    sessions = Sessions(embedded.scope(user="ana"), max_sessions=3)
    await asyncio.gather(*(sessions.create(str(number)) for number in range(8)))
    assert ids(await sessions.find()) == ["7", "6", "5"]


@pytest.mark.parametrize("land", [True, False], ids=["landed", "lost"])
async def test_a_retry_finishes_the_whole_call(mem, land):
    async def retried(call):
        with doubtful_appends(mem, land=land), pytest.raises(logmem.OutcomeUnknown) as doubt:
            await call
        return await doubt.value.retry()

    ana = mem.scope(user="ana")
    session = await retried(ana.create_session())
    made = await retried(session.add_message("hi"))
    assert [item.id for item in await ana.recall()] == [made]
    assert await retried(session.delete()) is True
    assert await ana.count() == 0


async def test_an_unknown_outcome_of_ending_a_session_is_not_the_messages(embedded, clock):
    session = Sessions(embedded, idle_ttl=10).session("c1")
    await session.add_message("old")
    clock.advance(20)
    with doubtful_appends(embedded, land=False), pytest.raises(logmem.Unavailable):
        await session.add_message("new")
    await session.add_message("new")
    assert await session.messages() == [user("new")]


@pytest.mark.parametrize(
    "options", [{"idle_ttl": -1}, {"idle_ttl": "1h"}, {"max_sessions": 0}, {"max_sessions": True}]
)
async def test_bad_options_are_refused(embedded, options):
    with pytest.raises(logmem.InvalidInput, match=next(iter(options))):
        Sessions(embedded, **options)


async def test_an_unset_id_or_an_unopened_store_is_refused(embedded):
    for unset in (None, ""):
        with pytest.raises(logmem.InvalidInput):
            embedded.session(unset)
    with pytest.raises(logmem.InvalidInput, match="open Memory"):
        Sessions(logmem.open())


async def test_workers_that_race_for_an_id_lose_no_message(site):
    said = [user(str(number)) | {"id": "same"} for number in range(4)]
    async with site.open() as one, site.open() as other:
        sessions = [mem.scope(user="ana").session("c1") for mem in (one, other)]
        made = await asyncio.gather(
            *(sessions[number % 2].add_message(each) for number, each in enumerate(said))
        )
        assert [(await one.get(id)).content for id in made] == said
        assert made.count("same") == 1
        await asyncio.gather(*(each.add_message(user("once") | {"id": "m"}) for each in sessions))
        assert await sessions[0].count() == 5


async def test_batches_that_race_for_their_ids_each_stay_in_order(mem):
    session = mem.session("c1")
    batches = [[user(name + n) | {"id": n} for n in "12"] for name in "ab"]
    made = await asyncio.gather(*map(session.add_messages, batches))
    assert await session.messages() == batches[0] + batches[1]
    assert [(await mem.get(id)).content for id in made[1]] == batches[1]


async def test_a_session_that_starts_afresh_can_use_its_ids_again(embedded, clock):
    session = Sessions(embedded, idle_ttl=100).session("c1")
    await session.add_messages([user("old") | {"id": n} for n in "12"])
    clock.advance(200)
    new = [user("new") | {"id": n} for n in "12"]
    for message in new:
        await session.add_message(message)
    assert await session.messages() == new


async def test_replace_stores_every_message_whatever_became_of_its_id(mem):
    session = mem.session("c1")
    given = [user(id) | {"id": id} for id in ("forgotten", "fact", "kept")]
    await session.memory.remember("Likes tea", id="fact", kind="fact")
    await session.add_messages([given[0], given[2]])
    await mem.forget("forgotten")
    await session.add_message(given[0])
    assert await session.messages() == [given[2]]
    assert (await session.replace(given))[2] == "kept"
    assert await session.messages() == given


async def test_a_session_reached_from_a_wide_handle_stays_its_users(embedded):
    ana = embedded.scope(user="ana")
    await ana.session("c1").add_message("hi")
    await embedded.session("c1").clear()
    await (await embedded.get_session("c1")).add_message("again")
    assert await ana.session("c1").messages() == [user("again")]
    await embedded.session("c1").replace(["summary"])
    assert await ana.session("c1").messages() == [user("summary")]
    await ana.forget_all()
    assert await embedded.count() == 0


async def test_replacing_what_was_read_keeps_what_came_since(mem):
    session = mem.scope(user="ana").session("c")
    await session.add_messages(["kept", "one", "two"])
    read = await session.messages(limit=2)
    await mem.scope(user="ana").session("c").add_message("meanwhile")
    [summary] = await session.replace(["summary"], read=read)
    assert await session.messages() == [*map(user, ["kept", "summary", "meanwhile"])]
    assert (await mem.get(summary)).content == user("summary")
    with pytest.raises(logmem.Conflict, match="read it again"):
        await session.replace(["a second summary"], read=read)
    await session.replace([], read=await session.messages())
    assert (await session.exists(), await session.count()) == (True, 0)


async def test_a_message_that_lands_inside_a_replacement_is_kept(embedded, monkeypatch):
    session, real = embedded.session("c"), logmem.Memory.remember_many
    await session.add_message("old")

    async def overtaken(self, *arguments, **options):
        await self.remember(user("raced"), kind="message")
        return await real(self, *arguments, **options)

    monkeypatch.setattr(logmem.Memory, "remember_many", overtaken)
    await session.replace(["summary"], read=["old"])
    assert await session.messages() == [user("raced"), user("summary")]


@pytest.mark.parametrize("how", ["replace", "replace read", "clear", "idle", "cap"])
async def test_only_deleting_a_session_withdraws_its_facts(embedded, clock, how):
    ana = embedded.scope(user="ana")
    sessions = Sessions(ana, idle_ttl=60, max_sessions=1)
    session = sessions.session("c")
    await ana.remember("Lives in Porto", key="home", sources=[await session.add_message("Porto")])
    clock.advance(61 * (how == "idle"))
    await {
        "replace": lambda: session.replace(["summary"]),
        "replace read": lambda: session.replace(["summary"], read=["Porto"]),
        "clear": session.clear,
        "idle": sessions.sweep,
        "cap": lambda: sessions.create("next"),
    }[how]()
    assert user("Porto") not in await ana.session("c").messages()
    assert await ana.versions("home")
    await session.delete()
    assert await ana.versions("home") == []


async def test_listing_reads_about_one_row_for_each_session(embedded, monkeypatch):
    for name, size in (("ana", 3), ("bo", 3000), ("cy", 3000)):
        await embedded.scope(user=name).session("c").add_messages(["hi"] * size)
    decoded = []
    for module in (conversations, recall):
        real = module.unpack_item
        monkeypatch.setattr(
            module, "unpack_item", lambda row, real=real: decoded.append(1) or real(row)
        )
    assert [each.user for each in await embedded.list_sessions()] == ["cy", "bo", "ana"]
    assert [each.user for each in await embedded.list_sessions(limit=2)] == ["cy", "bo"]
    assert ids(await embedded.scope(user="bo").list_sessions()) == ["c"]
    assert 0 < len(decoded) < 2000
