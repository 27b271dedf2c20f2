"""Embedders and callers' own vectors."""

import asyncio
from datetime import UTC, datetime

import numpy as np
import pytest

import logmem
from logmem.search import matrix
from tests.search.support import Synonyms, cancelled, contents, exhausted

FACTS = ["Owns a dog", "Drives a car", "Likes tea"]


@pytest.mark.parametrize("form", ["sync", "async", "returns a coroutine", "numpy", "generator"])
async def test_any_function_can_embed(form):
    model = Synonyms()

    async def later(texts):
        return model(texts)

    embedder = {
        "sync": model,
        "async": later,
        "returns a coroutine": lambda texts: later(texts),
        "numpy": lambda texts: np.array(model(texts), np.float16),
        "generator": lambda texts: (np.array(vector) for vector in model(texts)),
    }[form]
    async with logmem.open(embedder=embedder) as mem:
        await mem.remember_many([*FACTS, b"bytes", ""])
        assert await contents(mem, "puppy", limit=1) == ["Owns a dog"]
        assert await contents(mem, "vehicle", min_score=0.3) == ["Drives a car"]


async def test_a_memory_is_embedded_once_and_only_when_its_scope_is_searched(site):
    model = Synonyms()
    for _ in range(2):
        async with site.open(embedder=model) as mem:
            ana = mem.scope(user="ana", conversation="c")
            await ana.remember("Owns a dog", id="dog")
            await mem.scope(user="bob").remember("Never searched")
            scopes = [ana, ana, mem.scope(user="ana")]
            assert await contents(ana, "puppy") == ["Owns a dog"]
            assert all(await asyncio.gather(*(scope.recall("puppy") for scope in scopes)))
    assert model.seen.count("Owns a dog") == 1
    assert "Never searched" not in model.seen


async def test_another_model_of_the_same_name_and_width_is_never_mixed_in(tmp_path):
    for shift in (0, 1):
        model = Synonyms(shift)
        async with logmem.open(tmp_path, embedder=model) as mem:
            for fact in FACTS:
                await mem.remember(fact, id=fact)
            assert await contents(mem, "puppy", limit=1) == ["Owns a dog"]
        assert set(FACTS) <= set(model.seen)


async def test_an_embedder_that_is_down_fails_nothing_and_loses_nothing(caplog):
    model = Synonyms()
    async with logmem.open(embedder=model) as mem:
        await mem.remember("Drives a car")
        await mem.recall("car")
        model.down = True
        await mem.remember("Owns a dog")
        assert await contents(mem, "dog") == ["Owns a dog"]
        assert await mem.recall("puppy") == []
        assert "keywords alone" in caplog.text
        model.down = False
        assert await contents(mem, "puppy", limit=1) == ["Owns a dog"]


async def test_a_text_that_the_embedder_refuses_does_not_hold_up_the_rest():
    model, refusals = Synonyms(), []

    def picky(texts):
        if "forbidden words" in texts:
            refusals.append(texts)
            raise ValueError
        return model(texts)

    async with logmem.open(embedder=picky) as mem:
        await mem.remember_many(["forbidden words", *FACTS])
        assert await contents(mem, "puppy", limit=1) == ["Owns a dog"]
        refusals.clear()
        assert await contents(mem, "forbidden", limit=1) == ["forbidden words"]
        assert not refusals


@pytest.mark.parametrize("answer", [None, [[1.0], [2.0]], [["a"]], [[float("nan")]], [1.0]])
async def test_an_embedder_with_unusable_vectors_is_an_error(answer):
    async with logmem.open(embedder=lambda texts: answer) as mem:
        await mem.remember("dog")
        with pytest.raises(logmem.InvalidInput, match="embedder"):
            await mem.recall("dog")


async def test_an_identifier_comes_before_what_is_near_in_meaning():
    async with logmem.open(embedder=Synonyms()) as mem:
        await mem.remember_many(["puppy", "a hound", "Chip AB-1234"])
        assert await contents(mem, "dog AB-1234", limit=1) == ["Chip AB-1234"]


async def test_a_new_memory_does_not_inherit_a_forgotten_one_s_vector():
    async with logmem.open(embedder=Synonyms()) as mem:
        dog, *_ = await mem.remember_many(FACTS)
        assert await mem.recall("puppy", min_score=0.3)
        await mem.forget(dog)
        assert "Owns a dog" not in await contents(mem, "puppy")
        await mem.remember("Plays chess")
        assert await mem.recall("puppy", min_score=0.3) == []


async def test_callers_vectors_are_searched_exactly(mem):
    rng = np.random.default_rng(0)
    vectors, query = rng.normal(size=(200, 8)), rng.normal(size=8)
    chat = mem.scope(user="ana", conversation="c")
    await chat.remember_many([logmem.NewMemory(n, vector=v) for n, v in enumerate(vectors)])
    await chat.remember("has no vector")
    await mem.scope(user="bob").remember("not hers", vector=query)
    order = np.argsort(-(vectors @ query) / np.linalg.norm(vectors, axis=1)).tolist()
    assert await contents(chat, vector=query) == order[:10]
    assert await contents(chat, vector=query * 1e30, limit=None) == order


async def test_a_query_and_a_vector_are_fused(embedded):
    await embedded.remember("red coat", vector=[1, 0])
    await embedded.remember("red hat", vector=[0, 1])
    await embedded.remember("blue coat", vector=[1, 0])
    assert await contents(embedded, "red", vector=[1, 0], limit=1) == ["red coat"]


async def test_a_vector_that_cannot_be_compared_is_an_error(embedded):
    await embedded.remember("no vector")
    assert await embedded.recall(vector=[1, 0, 0]) == []
    await embedded.remember("flat", vector=[1, 0])
    with pytest.raises(logmem.InvalidInput, match=r"3 numbers.*have 2"):
        await embedded.recall(vector=[1, 0, 0])
    with pytest.raises(logmem.InvalidInput, match="zeros"):
        await embedded.recall(vector=[0, 0])


async def test_a_vector_meets_the_embedder_s_only_where_no_memory_has_its_own():
    model = Synonyms()
    async with logmem.open(embedder=model) as mem:
        await mem.remember_many(FACTS)
        assert await contents(mem, vector=model.vector("puppy"), limit=1) == ["Owns a dog"]
        await mem.remember("own", vector=model.vector("sedan"))
        assert await contents(mem, vector=model.vector("puppy")) == ["own"]
        assert await contents(mem, "sedan", min_score=0.3) == ["Drives a car"]


async def test_a_large_scope_gives_the_same_results_from_rounded_vectors(embedded, monkeypatch):
    vectors = np.random.default_rng(0).normal(size=(1500, 16))
    ids = await embedded.remember_many(
        [
            logmem.NewMemory(n, vector=vector, kind="rare" if n % 300 == 0 else None)
            for n, vector in enumerate(vectors)
        ]
    )
    exact = await embedded.recall(vector=vectors[7])
    compared, dot = [], matrix._dot
    monkeypatch.setattr(matrix, "EXACT_UP_TO", 1000)
    monkeypatch.setattr(matrix, "_dot", lambda *pair: compared.append(len(pair[0])) or dot(*pair))
    rounded = await embedded.recall(vector=vectors[7])
    assert [item.id for item in rounded] == [item.id for item in exact]
    assert [i.score for i in rounded] == pytest.approx([i.score for i in exact], abs=1e-3)
    assert 0 < max(compared) < 700
    assert len(await embedded.recall(vector=vectors[7], kind="rare")) == 5
    await embedded.forget(ids[7])
    await embedded.remember("newest", vector=-vectors[7])
    assert await contents(embedded, vector=vectors[7], limit=9) == [i.content for i in exact[1:]]
    assert await contents(embedded, vector=-vectors[7], limit=1) == ["newest"]


async def test_vectors_of_two_lengths_in_one_scope_draw_a_warning(embedded, caplog):
    await embedded.remember("three", vector=[1, 0, 0])
    five = await embedded.remember("five", vector=[1, 0, 0, 0, 0])
    assert await contents(embedded, vector=[1, 0, 0]) == ["three"]
    assert "vectors of 3 numbers and of 5" in caplog.text
    caplog.clear()
    await embedded.forget(five)
    assert await contents(embedded, vector=[1, 0, 0]) == ["three"]
    assert not caplog.records


async def test_feedback_and_recency_lift_a_memory_that_is_not_among_the_nearest(embedded):
    old = datetime(2020, 1, 1, tzinfo=UTC)
    near = [logmem.NewMemory(n, vector=[1, n / 1000], at=old) for n in range(200)]
    far = [logmem.NewMemory("far", vector=[0, 1], at=old)] * 200
    ids = await embedded.remember_many(near + far)
    await embedded.remember("recent", vector=[1, 0.5])
    assert await contents(embedded, vector=[1, 0], limit=1, half_life=86400 * 30) == ["recent"]
    await embedded.improve(ids[199])
    assert await contents(embedded, vector=[1, 0], limit=1) == [199]


async def test_one_unusable_vector_does_not_stop_a_scope_from_being_searched():
    model = Synonyms()

    def normalising(texts):
        return [[float("nan")] * 256 if text == "?!" else model.vector(text) for text in texts]

    async with logmem.open(embedder=normalising) as mem:
        await mem.remember_many(["?!", *FACTS])
        assert await contents(mem, "puppy", limit=1) == ["Owns a dog"]


@pytest.mark.parametrize("role", ["embedder", "reranker"])
@pytest.mark.parametrize("hook", [exhausted, cancelled])
async def test_a_hook_that_fails_in_an_odd_way_is_passed_over_at_once(role, hook):
    async with logmem.open(**{role: hook}, timeout=600) as mem, asyncio.timeout(20):
        await mem.remember("dog")
        assert await contents(mem, "dog") == ["dog"]
