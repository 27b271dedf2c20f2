"""Scores, filters, feedback and the reranker."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

import logmem
from tests.search.support import Synonyms, contents

NOW = datetime.now(UTC)


@pytest.fixture(params=["keywords", "hybrid"])
async def either(request):
    async with logmem.open(embedder=Synonyms() if request.param == "hybrid" else None) as mem:
        yield mem


@pytest.mark.parametrize(
    "wanted", [{"kind": "fact"}, {"where": {"a": {"b": 1}}}, {"until": NOW - timedelta(1)}]
)
async def test_filters_apply_before_the_limit(either, wanted):
    for n in range(3):
        text = f"a long note {n} that mentions a dog among other things"
        await either.remember(text, kind="fact", metadata={"a": {"b": 1}}, at=NOW - timedelta(2))
    await either.remember_many(["dog dog"] * 400)
    found = await either.recall("dog", limit=3, **wanted)
    assert [item.kind for item in found] == ["fact"] * 3


async def test_limits(either):
    await either.remember_many([f"dog {n}" for n in range(300)])
    for limit, count in [(0, 0), (1, 1), (100, 100), (10**30, 300), (None, 300)]:
        scores = [item.score for item in await either.recall("dog", limit=limit)]
        assert len(scores) == count
        assert scores == sorted(scores, reverse=True)


async def test_equal_matches_come_newest_first(either):
    ids = await either.remember_many(["dog"] * 100)
    assert [item.id for item in await either.recall("dog")] == ids[:-11:-1]


async def test_a_score_is_not_relative_to_the_best_result(either):
    await either.remember_many(["Prefers window seats", "Owns a dog", "Plays chess", "Reads"])
    whole = (await either.recall("window seats"))[0].score
    part = (await either.recall("window cleaner invoice overdue"))[0].score
    assert 0 < part < 0.5 < whole <= 1
    assert await contents(either, "window seats", min_score=0.5) == ["Prefers window seats"]
    assert await either.recall("window cleaner invoice overdue", min_score=0.5) == []


async def test_the_parts_of_a_score_add_up_to_it(either):
    chat = either.scope(conversation="c")
    at = datetime(2024, 3, 5, tzinfo=UTC)
    for turn in ["Bob: Did you get a dog ?", "Ana: Yes, yesterday", "Bob: Chip AB-1234 then"]:
        last = await chat.remember(turn, at=at)
    await chat.improve(last)
    query = "When in March 2024 did Ana get dog AB-1234?"
    found = await chat.recall(query, explain=True, half_life=timedelta(days=36500))
    for item in found:
        assert sum(item.explanation.values()) == pytest.approx(item.score)
    assert {name for item in found for name in item.explanation} - {"meaning"} == {
        *("keywords", "neighbours", "conversation", "date", "exact"),
        *("speaker", "time", "feedback", "recency"),
    }
    assert (await chat.recall(query))[0].explanation is None


async def test_feedback_moves_a_memory_up_and_down(either):
    first, *_, last = await either.remember_many(["dog"] * 100)
    assert (await either.recall("dog"))[0].id == last
    await either.improve(first)
    await either.improve(last, weight=-1)
    ids = [item.id for item in await either.recall("dog", limit=None)]
    assert (ids[0], ids[-1]) == (first, last)
    assert (await either.recall("dog", limit=1))[0].id == first


async def test_feedback_is_bounded(embedded):
    good, weak, unrelated = await embedded.remember_many(["red wool winter coat", "red", "hat"])
    await embedded.improve(weak, weight=1e6)
    await embedded.improve(unrelated, weight=1e6)
    await embedded.improve(good, weight=-1e6)
    assert [item.id for item in await embedded.recall("red wool winter coat")] == [good, weak]


async def test_half_life_prefers_the_recent(embedded):
    await embedded.remember("Lives in Leith", at=NOW - timedelta(days=400))
    await embedded.remember("Lives near the harbour in Porto these days", at=NOW)
    assert (await contents(embedded, "lives"))[0] == "Lives in Leith"
    assert "Porto" in (await contents(embedded, "lives", half_life=timedelta(days=30)))[0]


def by_length(query, items):
    return [len(item.content) / 100 for item in items]


async def by_length_later(query, items):
    return by_length(query, items)


@pytest.mark.parametrize("reranker", [by_length, by_length_later])
async def test_a_reranker_scores_more_candidates_than_the_limit(reranker):
    async with logmem.open(reranker=reranker) as mem:
        longest = "a dog in the longest text of all"
        await mem.remember_many([longest, *["dog"] * 20])
        [best] = await mem.recall("dog", limit=1, explain=True)
        assert (best.content, best.score) == (longest, 0.32)
        assert sum(best.explanation.values()) == pytest.approx(0.32)
        assert await contents(mem, "dog", min_score=0.3) == [longest]
        assert await mem.recall("zebra") == []


@pytest.mark.parametrize("answer", [None, [], ["high"], [7.5], [float("nan")]])
async def test_a_reranker_with_unusable_scores_is_an_error(answer):
    async with logmem.open(reranker=lambda query, items: answer) as mem:
        await mem.remember("dog")
        with pytest.raises(logmem.InvalidInput, match="reranker"):
            await mem.recall("dog")


async def test_a_reranker_that_hangs_is_passed_over_for_a_while(caplog):
    calls = []

    async def hang(query, items):
        calls.append(query)
        await asyncio.Event().wait()

    async with logmem.open(reranker=hang, timeout=1) as mem:
        await mem.remember("dog")
        assert await contents(mem, "dog") == await contents(mem, "dogs") == ["dog"]
    assert calls == ["dog"]
    assert "not reranked" in caplog.text
