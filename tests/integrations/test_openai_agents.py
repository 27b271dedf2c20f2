import asyncio
import random
from types import SimpleNamespace

import pytest
from agents import Agent, OpenAIResponsesCompactionSession, Runner, SQLiteSession, function_tool
from agents.testing import ScriptedModel, assistant_message, function_call

import logmem
from logmem.integrations.openai_agents import LogmemSession
from tests.support.processes import race
from tests.support.raw import doubtful_appends


def said(text):
    return {"role": "user", "content": text}


@function_tool
def fare(city: str) -> str:
    return f"{city}: 90 euros"


@pytest.mark.parametrize("limit", [None, 2, 3])
async def test_a_runner_gives_the_model_what_it_would_with_sqlite(either, limit):
    async def story(session):
        lookup = function_call("fare", {"city": "Lisbon"}, call_id="call-1")
        replies = [[assistant_message(text, item_id=text)] for text in ("90", "Booked", "Bye")]
        model = ScriptedModel([[lookup], *replies])
        agent = Agent("desk", model=model, tools=[fare])
        for text in ("How much?", "Book it", "Thanks"):
            await Runner.run(agent, text, session=session)
        return [call.input for call in model.calls], await session.get_items(100)

    settings = {"limit": limit}
    ours = await story(LogmemSession("s", either, session_settings=settings))
    assert ours == await story(SQLiteSession("s", session_settings=settings))
    assert len(ours[1]) == 8


def test_run_sync_shares_its_history_with_logmems_own_sessions(blocking):
    ana = blocking.scope(user="ana")
    ana.session("s").add_message("Earlier")
    model = ScriptedModel([[assistant_message("Hello")]])
    Runner.run_sync(Agent("desk", model=model), "Hi", session=LogmemSession("s", ana))
    assert model.calls[0].input == [said("Earlier"), said("Hi")]
    assert [message["role"] for message in ana.session("s").messages()] == [
        *("user", "user", "assistant")
    ]


@pytest.mark.parametrize("scope", [{}, {"user": "ana", "conversation": "foo"}])
async def test_random_calls_match_sqlite(mem, scope):
    dice, names = random.Random(0), ["foo", "foobar", "é" * 999, "é" * 999 + "2"]
    pairs = [(LogmemSession(name, mem.scope(**scope)), SQLiteSession(name)) for name in names]
    for step in range(150):
        items = [{**said("same"), "parts": (step % 2,)}] * dice.randrange(4)
        calls = [("add_items", items), ("get_items", dice.choice([None, -1, 0, 1, 3]))] * 4
        name, *arguments = dice.choice([*calls, ("pop_item",), ("pop_item",), ("clear_session",)])
        ours, theirs = [await getattr(each, name)(*arguments) for each in dice.choice(pairs)]
        assert ours == theirs


async def pop_all(mem, number):
    async def pop():
        session, popped = LogmemSession("s", mem), []
        while item := await session.pop_item():
            popped.append(item["content"])
        return popped

    return [each for popped in await asyncio.gather(pop(), pop()) for each in popped]


async def test_workers_that_pop_at_once_never_get_the_same_item(site, mem):
    await LogmemSession("s", mem).add_items([*map(said, range(60))])
    popped = await race(site, "tests.integrations.test_openai_agents:pop_all", 2)
    assert sorted(popped[0] + popped[1]) == [*range(60)]


async def test_it_stays_in_its_scope_and_goes_with_it(mem):
    ana, bob = (mem.scope(user=user, conversation="c") for user in ("ana", "bob"))
    await ana.remember("a fact", kind="fact")
    for scope in (ana, bob):
        for name in ("c", "other"):
            await LogmemSession(name, scope).add_items([said(scope.user)])
    await LogmemSession("c", ana).clear_session()
    assert [item.content for item in await ana.recall()] == [said("ana"), "a fact"]
    await ana.forget_all()
    assert await LogmemSession("other", ana).get_items() == []
    assert await LogmemSession("other", bob).get_items() == [said("bob")]


@pytest.mark.parametrize("bad", [object(), float("nan"), "\ud800"], ids=["object", "nan", "half"])
async def test_a_turn_with_a_bad_item_stores_none(embedded, bad):
    session = LogmemSession("s", embedded)
    with pytest.raises(logmem.InvalidInput):
        await session.add_items([said("good"), said(bad)])
    assert await session.get_items() == []


@pytest.mark.parametrize("land", [True, False])
async def test_retrying_a_pop_of_unknown_outcome_returns_its_item(blocking, land):
    session = LogmemSession("s", blocking)
    await session.add_items([said("first"), said("last")])
    with (
        doubtful_appends(blocking, land=land),
        pytest.raises(logmem.OutcomeUnknown) as raised,
    ):
        await session.pop_item()
    assert await raised.value.retry() == said("last")
    assert await session.get_items() == [said("first")]


def compacting(session, during=None, **options):
    """Its client is a stand-in that summarises, while another worker may write."""

    async def compact(**request):
        if during:
            await session.add_items([said(during)])
        return SimpleNamespace(output=[said("Summary")], usage=None)

    client = SimpleNamespace(responses=SimpleNamespace(compact=compact))
    return OpenAIResponsesCompactionSession(
        "s", session, client=client, compaction_mode="input", **options
    )


async def test_a_limit_leaves_no_orphaned_result_inside_a_compaction_session(embedded):
    async def second_prompt(session):
        lookup = function_call("fare", {"city": "Lisbon"}, call_id="call-1")
        model = ScriptedModel(
            [[lookup], [assistant_message("90", item_id="a")], [assistant_message("Bye")]]
        )
        for text in ("How much?", "Thanks"):
            await Runner.run(
                Agent("desk", model=model, tools=[fare]), text, session=compacting(session)
            )
        return model.calls[-1].input

    ours = await second_prompt(LogmemSession("s", embedded, session_settings={"limit": 2}))
    assert ours == await second_prompt(SQLiteSession("s", session_settings={"limit": 2}))
    assert "function_call_output" not in str(ours)


@pytest.mark.parametrize("during", [None, "Another worker's"])
async def test_compaction_keeps_a_message_that_arrives_meanwhile(mem, during):
    async def story(session):
        model = ScriptedModel([[assistant_message("Hello", item_id="a")]])
        wrapped = compacting(session, during, should_trigger_compaction=lambda context: True)
        await Runner.run(Agent("desk", model=model), "Hi", session=wrapped)
        return await session.get_items()

    ours = await story(LogmemSession("s", mem))
    assert ours == await story(SQLiteSession("s")) and ours[-1] == said(during or "Summary")


async def test_compacting_by_hand_keeps_the_facts_drawn_from_the_messages(embedded):
    session = LogmemSession("s", embedded)
    await session.add_items([said("I live in Porto")])
    await embedded.remember("Lives in Porto", key="home", sources=await embedded.recall())
    await compacting(session).run_compaction({"force": True})
    assert await session.get_items() == [said("Summary")] and await embedded.versions("home")
