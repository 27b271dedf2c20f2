"""What a query finds by keywords alone."""

from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from logmem_projections.search.dates import Period, periods_in
from logmem_projections.search.query import parse
from logmem_projections.search.terms import ENGLISH, analyzer_for
from tests.search.support import contents

MARCH = datetime(2024, 3, 5, 12, tzinfo=UTC)


async def test_the_best_match_comes_first_and_the_newest_write_is_seen(mem):
    ana = mem.scope(user="ana")
    assert await ana.recall("seat") == []
    await ana.remember_many(["Likes green tea", "A seat is broken", "Has two cats"])
    assert await contents(ana, "window seat") == ["A seat is broken"]
    await ana.remember("Prefers window seats")
    assert await contents(ana, "window seat") == ["Prefers window seats", "A seat is broken"]


@pytest.mark.parametrize(
    ("content", "query"),
    [
        ("She was running late", "runs"),
        ("Bought a bicycle", "buy"),
        ("Le CAFÉ de Zoé", "cafe"),
        ("cafe\u0301 au lait", "café"),
        ("Goethestraße 4", "GOETHESTRASSE"),
        ("ＦＵＬＬ width", "full"),
        ("明天的会议改到下午", "会议"),
        ("我有一只猫", "猫"),
        ("我用Python写代码", "python"),
        ("来週東京へ出張します", "東京"),
        ("회의는 금요일입니다", "회의"),
        ("ฉันแพ้กุ้งและปู", "กุ้ง"),
        ("Живёт с двумя кошками", "кошка"),
        ("उसे केले पसंद हैं", "केले"),
        ("parseConfigFile throws", "config"),
        ("see src/net/backoff.py", "backoff"),
        ("Loves 🍕", "🍕"),
        ("To be or not to be", "to be"),
        ("x" * 5000, "x" * 5000),
        ({"trip": {"stops": ["Porto", {"city": "Braga"}]}}, "braga"),
        ({"role": "user", "content": [{"type": "text", "text": "metric units"}]}, "units"),
        ({"role": "admin", "name": "Ana", "id": "E-1234"}, "E-1234"),
        ({"role": "admin", "name": "Ana"}, "admin"),
        (["room", 4711], "4711"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_text_is_found_however_it_is_written(embedded, content, query):
    await embedded.remember_many([content, "Something else entirely", "今天天气很好"])
    assert await contents(embedded, query) == [content]


@pytest.mark.parametrize("marks", ["\u0301", "\u0301" * 60, "\u0344" * 48, "\u064e" * 60])
async def test_a_run_of_bare_accents_does_not_stop_a_scope_from_being_searched(embedded, marks):
    await embedded.remember_many(["Likes tea", f"odd {marks}"])
    assert await contents(embedded, "tea") == ["Likes tea"]


async def test_keys_and_bytes_are_not_text(embedded):
    await embedded.remember_many([{"colour": "red"}, b"colour", None, ""])
    assert await embedded.recall("colour") == []


@pytest.mark.parametrize("query", ["", "  ", "?", '"', "zebra", "zebra AND (", "\ud83d", "\x00*"])
async def test_a_query_that_matches_nothing_returns_nothing(embedded, query):
    await embedded.scope(conversation="c").remember_many(["Likes tea", "Has cats"])
    assert await embedded.recall(query) == []


@pytest.mark.parametrize("query", ['"tea', "tea?", "-tea", "NOT tea*", "a:(tea", "tea\udc00"])
async def test_a_query_is_only_text(embedded, query):
    await embedded.remember_many(["Likes tea", "Has cats"])
    assert await contents(embedded, query) == ["Likes tea"]


@given(
    st.text(st.characters()) | st.text("0123456789-年月日 ,may_aB.\\u"),
    st.sampled_from([ENGLISH, ("de", "en", "tr"), ("ru",)]),
)
def test_a_text_has_every_term_that_it_asks_for_as_a_query(text, languages):
    analyzer = analyzer_for(languages)
    terms = analyzer.terms(text)
    assert all([term] == term.split() for term in terms)
    asked = {term for clause in parse(text, analyzer, MARCH).clauses for term in clause.terms}
    assert asked <= set(terms)


async def test_another_tenant_neither_shows_nor_changes_a_score(embedded):
    ana, other = embedded.scope(user="john_doe"), embedded.scope(user="john-doe")
    await ana.remember_many(["Likes green tea", "Likes cats", "Green car"])
    before = await ana.recall("green tea")
    await other.remember_many([f"tea number {n}" for n in range(50)])
    assert len(await other.recall("green tea", limit=None)) == 50
    assert await ana.recall("green tea") == before
    assert len(await embedded.recall("green tea", limit=None)) == 52


async def test_each_scope_finds_what_it_covers(embedded):
    for user, agent, chat in ["ua1", "ub2", "va1"]:
        scope = embedded.scope(user=user, agent=agent, conversation=chat)
        await scope.remember(f"note {user}{agent}{chat}")

    async def found(**names):
        return {text[5:] for text in await contents(embedded.scope(**names), "note")}

    assert await found(user="u") == {"ua1", "ub2"}
    assert await found(agent="a") == await found(conversation="1") == {"ua1", "va1"}
    assert await found(user="v", conversation="1") == {"va1"}
    assert await found(user="v", agent="b") == set()


async def test_an_answer_is_found_by_the_question_before_it(embedded):
    chat = embedded.scope(user="ana", conversation="c1")
    await chat.remember_many(["Which airline do you prefer?", "KLM, always"])
    await embedded.scope(user="ana", conversation="c2").remember("Hello again")
    await embedded.scope(user="bob", conversation="c1").remember("Not her turn")
    assert await contents(embedded, "airline") == ["Which airline do you prefer?", "KLM, always"]


async def test_memories_outside_a_conversation_lend_nothing(embedded):
    await embedded.remember_many(["Which airline do you prefer?", "KLM, always"])
    assert await contents(embedded, "airline") == ["Which airline do you prefer?"]


async def test_an_identifier_beats_a_conversation_full_of_the_other_words(embedded):
    chat = embedded.scope(conversation="c1")
    await chat.remember_many(["What is the delivery status of my order?"] * 5)
    await embedded.remember_many(["ORD-48231 was lost", "ORD-48213 arrived"])
    assert (await contents(embedded, "delivery status of order ORD-48213"))[0].endswith("arrived")


async def test_a_speaker_that_the_query_names_is_preferred(embedded):
    await embedded.remember_many(["Ana: I play chess with Bob", "Bob: I play chess with Ana"])
    assert (await contents(embedded, "What does Ana play?"))[0].startswith("Ana:")
    assert (await contents(embedded, "What does Bob play?"))[0].startswith("Bob:")


async def test_a_date_in_the_query_picks_among_equal_matches(embedded):
    for months, dish in enumerate(["soup", "pasta", "curry"]):
        await embedded.remember(f"Cooked {dish}", at=MARCH + timedelta(days=31 * months))
    assert (await contents(embedded, "what was cooked in April 2024?"))[0] == "Cooked pasta"
    assert await contents(embedded, "2024-03-05") == ["Cooked soup"]


@pytest.mark.parametrize(
    ("text", "periods"),
    [
        ("on 5th of March, 2024", [Period(2024, 3, 5)]),
        ("March 5", [Period(0, 3, 5)]),
        ("2024年3月", [Period(2024, 3, 0)]),
        ("in 2023", [Period(2023, 0, 0)]),
        ("you may march", []),
        ("invoice 2024-0117", []),
    ],
)
def test_dates_are_read_from_a_query(text, periods):
    assert periods_in(text)[0] == periods
