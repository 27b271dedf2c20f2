"""What a prompt does with its budget, and with statements that a later one has replaced."""

import pytest

import logmem
from logmem import admin
from logmem.agents import PromptContext, count_tokens
from logmem_projections.query.facts import Current
from tests.agents.test_context import retrieved, snippets_in
from tests.search.support import Synonyms, contents, on, say


@pytest.fixture
def ana(embedded):
    return embedded.scope(user="ana")


def searching(scope, **options):
    return PromptContext(scope, search_memory=True, **options)


async def test_a_change_in_other_words_follows_the_old_statement_with_its_date(mem):
    ana = mem.scope(user="ana")
    await say(ana, "I live in Berlin", "Nice weather", "We finally moved to Lisbon")
    found = snippets_in(await searching(ana).text("Where do I live?"))
    assert [(each.get("date"), each.text) for each in found] == [
        ("2025-01-01", "user: I live in Berlin"),
        ("2025-01-03", "user: We finally moved to Lisbon"),
    ]


@pytest.mark.parametrize("embedder", [None, Synonyms()])
@pytest.mark.parametrize("question", ["Which car do I own?", "Which car did I own at first?"])
async def test_no_budget_shows_a_statement_without_the_later_ones(embedder, question):
    lines = ["I own a car", "I sold the car to a neighbour", "I own a red car again, and like it"]
    async with logmem.open(embedder=embedder) as mem:
        await say(mem, *lines)
        seen = set()
        for budget in range(20, 220, 4):
            shown = await retrieved(searching(mem, max_tokens=budget), question)
            assert shown == [f"user: {line}" for line in lines[len(lines) - len(shown) :]]
            seen.add(len(shown))
        assert seen == {0, 1, 2, 3}


async def test_statements_on_one_subject_stand_together(ana):
    await say(ana, "I love jazz", "I hate opera", "I went off jazz", "I adore opera now")
    shown = "".join(await retrieved(searching(ana), "Jazz or opera for me?"))
    assert "love jazzuser: I went off jazz" in shown and "hate operauser: I adore opera" in shown


@pytest.mark.parametrize("form", ["text", "messages"])
async def test_the_budget_is_used(ana, form):
    await ana.remember_many([f"Trip number {n} went by train" for n in range(400)])
    prompt = await getattr(searching(ana, max_tokens=100_000), form)("Which trip?")
    assert str(prompt).count("<snippet") == 400
    assert 3900 < count_tokens(await getattr(searching(ana), form)("Which trip?")) <= 4096


@pytest.mark.parametrize("top", [None, 5, 1])
async def test_old_facts_do_not_hide_a_later_word(ana, top):
    for n in range(5):
        await ana.remember(f"Likes coffee of sort {n}", key=f"coffee-{n}", at=on(n))
    await say(ana, "I gave up coffee", day=9)
    context = searching(ana, top=top)
    assert (await retrieved(context, "Which coffee should I order?"))[
        -1
    ] == "user: I gave up coffee"
    assert (await context.text("Which coffee should I order?")).count("Likes") == (top or 6) - 1


async def test_room_that_is_left_goes_to_the_users_facts(embedded, ana):
    await ana.remember("Loves Nordic fjords", key="places")
    for n in range(45):
        await ana.remember(f"Owns thing {n}", key=f"thing-{n}")
    await embedded.scope(user="bo").remember("Loves deserts", key="places")
    question = "I'm planning a trip. Any destination suggestions?"
    text = await searching(ana).text(question)
    assert "fjords" in text and "deserts" not in text
    await ana.session("old").add_messages(
        [f"planning a trip to destination {n}" for n in range(400)]
    )
    text = await searching(ana).text(question)
    assert "fjords" in text and text.count("<snippet") > 40 and count_tokens(text) <= 4096
    assert "fjords" not in await PromptContext(ana).text(question)


@pytest.mark.parametrize(("newer", "says"), [(40, ">{} more"), (400, ">At least ")])
async def test_a_profile_counts_feedback_and_says_what_did_not_fit(ana, newer, says):
    await ana.improve(await ana.remember("Is allergic to nuts", key="allergy"), 10)
    await ana.remember_many([logmem.NewMemory(f"Fact {n}", key=f"k{n}") for n in range(newer)])
    text = await PromptContext(ana).profile(max_tokens=200)
    assert "allergic" in text and f"Fact {newer - 1}<" in text and count_tokens(text) <= 200
    assert says.format(newer + 1 - text.count("<fact ")) in text


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "content": "I like tea"},
        {"role": "user", "parts": [{"text": "I like tea"}]},
        {"type": "human", "content": "I like tea"},
        {"role": "user", "content": "I like tea![](data:image/png;base64," + "iVBORw0K" * 99 + ")"},
    ],
)
async def test_a_message_with_no_kind_is_a_line_of_chat(ana, message):
    await ana.remember(message)
    [line] = await retrieved(searching(ana), "tea")
    assert line.removesuffix("![]()") == "user: I like tea"


async def test_of_one_key_in_several_conversations_the_newest_is_the_users(mem):
    ana = mem.scope(user="ana")
    first, second = ana.scope(conversation="a"), ana.scope(conversation="b")
    await second.remember("Lives in Lisbon", key="home", at=on(2))
    await first.remember("Lives in Berlin", key="home", at=on(1))
    await mem.scope(user="bo", conversation="a").remember("Lives in Oslo", key="home", at=on(3))

    async def check(*current, **when):
        for options in ({}, {"keyed": True}, {"query": "lives"}, {"order": "feedback"}):
            assert await contents(ana, **options, **when) == [*current]
        assert await ana.count(**when) == len(current)

    await check("Lives in Lisbon")
    await check("Lives in Berlin", as_of=on(1))
    assert await contents(first) == await contents(first, "lives") == ["Lives in Berlin"]
    profile = await PromptContext(ana).profile()
    assert "Lisbon" in profile and "Berlin" not in profile and "Oslo" not in profile
    await ana.remember("Lives in Porto", key="home", at=on(4))
    await check("Lives in Porto")
    moved = await first.remember("Lives in Faro", key="home", at=on(5))
    await check("Lives in Faro")
    await second.retire("home")
    await check()
    assert (await first.get(moved)).valid_until is None
    assert not (await admin.verify(mem)).differing


async def test_a_few_facts_cost_the_same_among_many(ana, monkeypatch):
    reads, under = [], Current.under
    monkeypatch.setattr(Current, "under", lambda *a: reads.append(a) or under(*a))
    rated = await ana.remember("Is allergic to nuts", key="allergy")
    await ana.improve(await ana.remember("Is allergic to nuts", key="allergy"), 3)
    costs = []
    for start, end in ((0, 200), (200, 2000)):
        await ana.remember_many([logmem.NewMemory(n, key=f"k{n}") for n in range(start, end)])
        await ana.remember_many(["no key"] * 50)
        reads.clear()
        assert await contents(ana, keyed=True) == [*range(end - 1, end - 11, -1)]
        best = await ana.recall(keyed=True, order="feedback", limit=2)
        assert (best[0].id, best[1].content) == (rated, end - 1)
        assert "allergic" in await PromptContext(ana).profile(max_tokens=200)
        costs.append(len(reads))
    assert costs[0] == costs[1]
