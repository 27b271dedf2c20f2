"""Scores, filters, feedback and the reranker."""

import asyncio
import random
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

import logmem
from logmem_projections.query.recall import Filter
from logmem_projections.query.search import Search
from logmem_projections.search.selection import MemorySelection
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
        *("speaker", "time", "feedback", "recency", "news"),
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

    async with logmem.open(reranker=hang, timeout=4) as mem:
        await mem.remember("dog")
        assert await contents(mem, "dog") == await contents(mem, "dogs") == ["dog"]
    assert calls == ["dog"]
    assert "not reranked" in caplog.text


async def test_a_rare_filter_reads_few_rows(embedded, monkeypatch):
    await embedded.remember_many([logmem.NewMemory("dog", metadata={"a": {"n": 1}})] * 3000)
    later = NOW + timedelta(1)
    await embedded.remember("a dog, once", kind="fact", metadata={"a": {"n": 2.0}}, at=later)
    reads, result = [], MemorySelection.result
    monkeypatch.setattr(MemorySelection, "result", lambda *a: reads.append(a) or result(*a))
    for wanted in ({"kind": "fact"}, {"since": later}, {"where": {"a": {"n": 2}}}):
        assert await contents(embedded, "dog", **wanted) == ["a dog, once"]
    assert len(reads) == 3


async def test_a_rare_filter_that_has_no_terms_is_worked_out_once(embedded, monkeypatch):
    await embedded.remember("a dog, once", metadata={"tags": ["rare"]})
    await embedded.remember_many([logmem.NewMemory("dog", metadata={"tags": ["usual"]})] * 3000)
    assert await contents(embedded, "dog", where={"tags": ["rare"]}) == ["a dog, once"]
    await embedded.remember("a dog, twice over", metadata={"tags": ["rare"]})
    reads, admits = [], Filter.admits
    monkeypatch.setattr(Filter, "admits", lambda *a: reads.append(a) or admits(*a))
    assert len(await embedded.recall("dog", where={"tags": ["rare"]})) == 2
    assert len(reads) == 3


@pytest.mark.parametrize("seed", range(3))
async def test_a_filter_changes_no_score(either, seed):
    rng, words = random.Random(seed), ["dog", "car", "tea", "red", "old", "why?"]
    for _ in range(12):
        texts = [" ".join(rng.choices(words, k=3)) for _ in range(50)]
        kind = rng.choice(["a", "a", "b"])
        await either.scope(conversation=rng.choice("xyz")).remember_many(texts, kind=kind)
    everything = await either.recall("red dog", limit=None)
    for kind in "ab":
        expected = [item for item in everything if item.kind == kind]
        assert await either.recall("red dog", kind=kind, limit=None) == expected


async def test_one_ranking_covers_a_scope_and_exactly_the_shared_ones(either):
    repo = either.scope(user="repo")
    first, second = repo.scope(agent="w1"), repo.scope(agent="w2")
    search = Search(first._scope, "deploy friday", Filter(), 10, shared=(repo._scope,))
    await first.remember("deploy script")
    assert len(await either._backend.read(search, None)) == 1
    await repo.remember("never deploy on friday")
    for private in (second, repo.scope(conversation="c"), either.scope(user="other")):
        await private.remember("deploy friday")
    for _ in ("followed", "built anew"):
        found = await either._backend.read(search, None)
        assert [item.content for item in found] == ["never deploy on friday", "deploy script"]
        search = replace(search, shared=search.shared * 2)


async def test_a_distinct_search_gives_the_newest_of_each_content(either):
    await either.remember("likes jasmine tea")
    ids = await either.remember_many(["likes coffee"] * 300)
    search = Search(either._scope, "likes", Filter(), 5, distinct=True)
    coffee, tea = await either._backend.read(search, None)
    assert (coffee.id, tea.content) == (ids[-1], "likes jasmine tea")


async def test_a_facts_old_versions_are_not_read_one_by_one(embedded, monkeypatch):
    for version in range(50):
        facts = [logmem.NewMemory(f"setting {key} is {version}", key=key) for key in "abc"]
        await embedded.remember_many(facts)
    reads, result = [], MemorySelection.result
    monkeypatch.setattr(MemorySelection, "result", lambda *a: reads.append(a) or result(*a))
    assert sorted(await contents(embedded, "setting")) == [fact.content for fact in facts]
    assert len(reads) == 3


async def test_a_withdrawn_version_does_not_hide_the_one_that_stands(embedded):
    said = await embedded.scope(conversation="c").remember("hello")
    await embedded.remember("Lives in the old town of Berlin", key="home")
    await embedded.remember("Lives", key="home", sources=[said])
    await embedded.forget(said, undo=True)
    assert await contents(embedded, "lives") == ["Lives in the old town of Berlin"]


async def test_a_filter_of_a_number_against_text_warns_in_a_search_too(embedded):
    await embedded.remember("dog", metadata={"priority": "2"})
    with pytest.warns(UserWarning, match="number with a text"):
        assert await embedded.recall("dog", where={"priority": 2}) == []


async def test_a_rare_range_finds_its_few(embedded):
    await embedded.remember("a dog, once", metadata={"n": 9, "tags": ["x"]})
    await embedded.remember_many([logmem.NewMemory("dog", metadata={"n": 1})] * 1000)
    for where in ({"n": {"$gte": 5}}, {"tags": {"$contains": "x"}}, {"$not": {"n": 1}}):
        assert await contents(embedded, "dog", where=where) == ["a dog, once"]
