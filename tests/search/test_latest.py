"""The latest word, the second hop, and a page that leaves room."""

import random

import pytest

import logmem
from logmem_projections.fold import gaps
from logmem_projections.search.index import NEW_WORDS, Document, Index
from logmem_projections.search.terms import ENGLISH, analyzer_for
from tests.search.support import Synonyms, contents, on, said, say

CHANGES = [
    ("I love jazz", "To be honest I have gone off jazz after that concert", "Do I like jazz?"),
    ("My budget is 200", "My budget went up to 350 after the bonus", "What is my budget?"),
    ("I drink three coffees a day", "I gave up coffee", "How much coffee do I drink?"),
    ("I ski", "I had to quit skiing for good", "Hello there. Winter was long. Should I ski?"),
    ("I need to call the bank", "I have called the bank about the loan", "Did I call the bank?"),
    ("我很喜欢爵士乐", "说实话，我已经不听爵士乐了，太吵", "我现在还喜欢爵士乐吗？"),
    ("我住在北京", "我上个月搬到上海住了", "我住在哪里？"),
    ("Mein Budget ist 200", "Das Budget liegt nach dem Bonus bei 350", "Budget"),
]


async def first(scope, query, **options):
    return said((await scope.recall(query, **options))[0])


@pytest.mark.parametrize(("old", "new", "question"), CHANGES)
async def test_the_latest_statement_on_a_subject_comes_first(embedded, old, new, question):
    await say(embedded, old, new, "I have started swimming now", "我最近开始游泳了", question)
    await say(embedded, f"You said: {old}", day=9, role="assistant")
    found = [
        item for item in await embedded.recall(question, explain=True) if said(item) != question
    ]
    assert said(found[0]) == new and old in map(said, found)
    assert found[0].explanation["latest"] > 0
    assert sum(found[0].explanation.values()) == pytest.approx(found[0].score)
    assert await first(embedded, question, as_of=on(0)) == old


@pytest.mark.parametrize(
    "question",
    [
        "What did I think of jazz at first?",
        "What was my original view of jazz?",
        "Did I use to like jazz?",
        "Before I changed my mind, did I enjoy jazz?",
        "我一开始觉得爵士乐怎么样？",
    ],
)
async def test_a_question_about_the_beginning_gets_the_earliest(embedded, question):
    old = "After that wonderful concert by the river I adore jazz 爵士乐"
    await say(embedded, old, "I hate jazz 爵士乐")
    assert await first(embedded, question) == old


async def test_as_of_and_until_give_the_latest_word_of_that_time(embedded):
    words = ["I like jazz", *[f"I heard {'more ' * 2}jazz at club {n} in town" for n in range(8)]]
    await say(embedded, *words)
    for day in range(9):
        assert await first(embedded, "jazz", as_of=on(day)) == words[day]
        assert await first(embedded, "jazz", until=on(day + 1)) == words[day]


async def test_the_latest_word_is_found_behind_many_better_matches(embedded):
    await say(embedded, *[f"I love jazz {word}" for word in map(str, range(60))])
    await say(embedded, latest := "After all those long evenings I cannot stand jazz", day=99)
    assert await first(embedded, "Do I like jazz?", limit=1) == latest


async def test_recency_decides_nothing_between_subjects_speakers_or_past_events(embedded):
    await say(embedded, "My garage door code is 7391", "I painted the kitchen door")
    assert "7391" in await first(embedded, "What is my garage door code?")
    await say(embedded, "I saw Rome", "I read a long book on the history of Rome", day=2)
    assert await first(embedded, "When was I in Rome?") == "I saw Rome"
    lines = ["Ana: I like tea", "Ana: I stopped drinking any tea", "Bo: I switched to tea now"]
    for day, line in enumerate(lines):
        await embedded.remember(line, at=on(day))
    assert await first(embedded, "Does Ana like tea?") == lines[1]


async def test_a_message_does_not_pass_a_fact_that_is_newer(embedded):
    await embedded.remember("Drinks coffee", key="drink", at=on(0))
    await say(embedded, "I drink a lot more strong coffee at work now", day=1)
    assert "work" in await first(embedded, "Do I drink coffee?")
    await embedded.remember("Avoids caffeine", key="drink", at=on(2))
    assert await first(embedded, "Do I drink coffee?") == "Avoids caffeine"


async def test_meaning_leads_to_a_change_that_shares_no_word():
    async with logmem.open(embedder=Synonyms()) as mem:
        await say(
            mem, "I sold my old vehicle", "I own a car", "I switched to a sedan", "I quit tea"
        )
        new, old, *_ = await mem.recall("Which car do I own?", explain=True)
        assert (said(new), said(old)) == ("I switched to a sedan", "I own a car")
        assert new.explanation["successor"] > 0
        assert await first(mem, "Which car do I own?", as_of=on(1)) == "I own a car"


@pytest.mark.parametrize(
    ("bridge", "answer", "question"),
    [
        ("My sister is called Ingrid", "Ingrid teaches the cello", "What does my sister do?"),
        ("我妹妹叫小雨", "小雨在教大提琴", "我妹妹做什么工作？"),
    ],
)
async def test_a_name_in_the_first_result_leads_to_a_second(embedded, bridge, answer, question):
    await say(embedded, bridge, answer, "Oskar repairs bicycles")
    found = await embedded.recall(question, explain=True)
    assert [*map(said, found)] == [bridge, answer] and found[1].explanation["linked"] > 0
    assert len(await embedded.recall(question, as_of=on(0))) == 1


async def test_a_fact_leads_to_its_source_and_back(mem):
    ana = mem.scope(user="ana")
    before = await ana.scope(conversation="a").remember("Chicken every day", kind="message")
    await ana.remember("Diet: omnivore", key="diet", sources=[before])
    message = await ana.scope(conversation="b").remember("No more meat", kind="message")
    await ana.remember("Diet: vegetarian", key="diet", sources=[message])
    assert await contents(ana, "diet") == ["Diet: vegetarian", "No more meat"]
    assert await contents(ana, "diet", kind="message") == ["No more meat"]
    assert await contents(ana, "meat") == ["No more meat", "Diet: vegetarian"]


@pytest.mark.parametrize("distinct", [False, True])
@pytest.mark.parametrize("copies", [30, 600])
@pytest.mark.parametrize("ending", ["at 02:{n:02}", "on host {name}"])
async def test_near_duplicates_leave_room(embedded, distinct, copies, ending):
    note = "The backup goes to the second disk in the cellar, whose key hangs by the door"
    await embedded.remember(note)
    names = [a + b + c for a in "bcdfghjkl" for b in "mnpqrtvwx" for c in "bcdfghjkl"]
    lines = [ending.format(n=n, name=names[n]) for n in range(copies)]
    await embedded.remember_many([f"Nightly backup finished {line}" for line in lines])
    found = await contents(embedded, "backup", distinct=distinct)
    assert note in found and len(found) == 10


async def test_a_denial_is_no_duplicate(embedded):
    await embedded.remember(denial := "Patient is not allergic to common tree nuts, says lab 1")
    await embedded.remember_many(
        [f"Patient is allergic to common tree nuts, says lab {n}" for n in range(50)]
    )
    assert denial in await contents(embedded, "allergic", limit=3)


@pytest.mark.parametrize("query", ["garden", "Hello there! I am back. Shall we plan the garden?"])
async def test_a_page_is_not_spent_on_one_conversation(embedded, query):
    rng = random.Random(0)
    turns = [
        "garden "
        + " ".join(rng.sample(["".join(rng.sample("bcdfghjklm", 6)) for _ in range(9)], 3))
        for _ in range(200)
    ]
    await embedded.scope(conversation="long").remember_many(turns)
    note = "The soil of the garden is heavy clay, and drains badly after rain"
    await embedded.scope(conversation="short").remember(note)
    found = await contents(embedded, query)
    assert note in found and len(found) == 10


async def test_a_long_turn_of_chat_scores_its_subject_well(embedded):
    await say(embedded, "I booked the ryokan in Kyoto with a private onsen", "I like dogs")
    turn = (
        "Good morning! Sorry for vanishing yesterday, work swallowed everything and the printer "
        "broke twice. Anyway, tea helps. Could we return to the Kyoto ryokan and its onsen?"
    )
    assert "ryokan" in await first(embedded, turn, min_score=0.25)


@pytest.mark.parametrize("count", [6, 300])
async def test_a_scopes_main_subject_can_be_found(embedded, count):
    await embedded.remember_many([f"Takes coffee number {n}" for n in range(count)])
    assert (await embedded.recall("Which coffee should I order?"))[0].score > 0.4
    await embedded.remember("Will order a chair")
    found = await contents(embedded, "Which coffee should I order?", min_score=0.25)
    assert any("coffee" in text for text in found)


async def test_age_leaves_a_score_half_of_itself(embedded):
    await embedded.remember("The garage door code is 7391", at=on(-400))
    await embedded.remember("Painted the kitchen door")
    [plain, _] = await embedded.recall("garage door code")
    [aged, _] = await embedded.recall("garage door code", half_life=30 * 86_400)
    assert aged.id == plain.id and plain.score / 2 <= aged.score < plain.score


async def test_a_line_that_first_tells_of_a_thing_passes_small_talk_about_it(embedded):
    news = "Ana: We took the dog hiking at Yosemite"
    await embedded.remember(news, at=on(0))
    await embedded.remember("Ana: Dog hiking is nice", at=on(2))
    await embedded.remember("Bo: Hiking is nice", at=on(1))
    best = (await embedded.recall("Where did Ana go with the dog?", explain=True))[0]
    assert best.content == news and best.explanation["news"] > 0


async def test_a_much_repeated_fact_is_worked_out_once(embedded, monkeypatch):
    await embedded.remember_many([logmem.NewMemory("Likes tea", key="a")] * 200)
    await embedded.remember("Likes tea a lot", key="b")
    await embedded.retire("b")
    reads, unpack = [], gaps.unpack_assertion
    monkeypatch.setattr(gaps, "unpack_assertion", lambda row: reads.append(row) or unpack(row))
    assert await contents(embedded, "tea") == ["Likes tea"]
    assert len(reads) < 3 * 200


@pytest.mark.parametrize("seed", range(5))
def test_new_words_depend_only_on_the_live_documents(seed):
    rng, index, live = random.Random(seed), Index(analyzer_for(ENGLISH)), {}
    for _ in range(40):
        added = {}
        for place in rng.sample(range(30), rng.randint(1, 4)):
            text = " ".join(f"w{rng.randrange(40)}" for _ in range(4))
            columns = (0, rng.randrange(5), 2**62, place, 0, 0, 0)
            added[b"%d" % place] = Document(b"%d" % place, text, (), columns)
        index.add([*added.values()])
        live |= added
        index.remove([live.pop(rng.choice([*live])).key])
        seen = set()
        for each in sorted(live.values(), key=lambda each: each.columns):
            words = set(each.text.split())
            assert index.table[NEW_WORDS, index.numbers[each.key]] == len(words - seen)
            seen |= words
