"""A slow, busy or failing embedder, and what is never embedded twice."""

import asyncio
import time

import pytest

import logmem
from logmem import admin
from logmem.search import folders
from tests.search.support import Synonyms, contents
from tests.support.raw import files_holding

TEXTS = [f"dog {n}" for n in range(64)]


class Refused(Exception):
    def __init__(self, status_code):
        self.status_code = status_code


async def test_a_search_answers_in_time_with_what_is_embedded_so_far(caplog):
    model, go_on = Synonyms(), asyncio.Event()

    async def stalls(texts):
        if "a car among many more words" in texts:
            await go_on.wait()
        return model(texts)

    async with logmem.open(embedder=stalls, timeout=4) as mem:
        await mem.remember_many(["a car among many more words", *TEXTS])
        assert (await contents(mem, "puppy"))[0] in TEXTS
        assert "still at work" in caplog.text
        go_on.set()
        assert await contents(mem, "vehicle", limit=1) == ["a car among many more words"]


@pytest.mark.parametrize(
    "error", [Refused(429), RuntimeError("429 Too Many Requests"), Refused(503)]
)
async def test_a_busy_service_is_not_hammered_and_no_text_is_blamed(error, caplog):
    model, batches = Synonyms(), []

    def busy(texts):
        if model.down and texts[0] in TEXTS:
            batches.append(texts)
            raise error
        return [model.vector(text) for text in texts]

    async with logmem.open(embedder=busy) as mem:
        await mem.remember_many(TEXTS)
        model.down = True
        assert await contents(mem, "7", limit=1) == ["dog 7"]
        assert 1 <= len(batches) <= 4 and "refused" not in caplog.text
        model.down = False
        mem._backend.indexes.searcher._embedding._hook.rest(0, "")
        assert len(await mem.recall("puppy", limit=None)) == len(TEXTS)


@pytest.mark.parametrize("error", [Refused(500), Refused(401), ConnectionRefusedError()])
async def test_a_service_that_fails_for_every_text_has_no_text_blamed(error, caplog):
    model, failed = Synonyms(), []

    def failing(texts):
        if failed or texts[0] in TEXTS:
            failed.append(texts)
            raise error
        return model(texts)

    async with logmem.open(embedder=failing) as mem:
        await mem.remember_many(TEXTS)
        assert await contents(mem, "7", limit=1) == ["dog 7"]
    assert 1 <= len(failed) <= 4 and "refused a memory" not in caplog.text


@pytest.mark.parametrize(
    "error", [*map(Refused, (400, 403, 500, 502, 504)), ConnectionResetError(), TimeoutError()]
)
async def test_a_text_that_the_embedder_fails_on_holds_up_no_other(error):
    model = Synonyms()

    def picky(texts):
        if "dog 7" in texts:
            raise error
        return model(texts)

    async with logmem.open(embedder=picky) as mem:
        await mem.remember_many(TEXTS)
        assert set(await contents(mem, "puppy", limit=None)) == set(TEXTS) - {"dog 7"}


async def test_batches_shrink_until_a_slow_embedder_finishes_them():
    model = Synonyms()

    async def slow(texts):
        await asyncio.sleep(60 if len(texts) > 2 else 0)
        return model(texts)

    async with logmem.open(embedder=slow, timeout=0.3) as mem, asyncio.timeout(60):
        await mem.remember_many(TEXTS[:12])
        while len(await mem.recall("puppy", limit=None)) < 12:
            pass
    assert [model.seen.count(text) for text in TEXTS[:12]] == [1] * 12


async def test_a_queue_of_searches_is_not_taken_for_a_failing_embedder():
    model = Synonyms()

    def steady(texts):
        time.sleep(0.12)
        return model(texts)

    async with logmem.open(embedder=steady, timeout=3) as mem:
        await mem.remember("dog")
        await mem.recall("dog")
        assert all(await asyncio.gather(*(mem.recall("dog") for _ in range(40))))
        assert await contents(mem, "puppy") == ["dog"]


async def test_an_embedder_that_returns_nothing_leaves_keywords(caplog):
    async with logmem.open(embedder=lambda texts: []) as mem:
        await mem.remember("dog")
        assert await contents(mem, "dog") == ["dog"]
    assert "returned no vectors" in caplog.text


async def test_an_embedder_can_tell_queries_from_memories():
    model = Synonyms()
    model.embed_queries = lambda texts: [model.vector("car") for _ in texts]
    async with logmem.open(embedder=model) as mem:
        await mem.remember_many(["hound", "sedan"])
        assert await contents(mem, "puppy", limit=1) == ["sedan"]
    assert "puppy" not in model.seen


async def test_a_long_text_is_embedded_in_passages():
    model, text = Synonyms(), "Costs are split by team. " * 400 + "\n\nThen a hound hound came."
    async with logmem.open(embedder=model) as mem:
        await mem.remember_many([text, "Likes tea", "Drives a car"])
        best = (await mem.recall("puppy"))[0]
    assert best.content == text and best.passage.endswith("hound came.")
    assert max(map(len, model.seen)) <= 1000


@pytest.mark.parametrize("event", ["reboot", "replay", "restore", "purge"])
async def test_nothing_is_embedded_again(site, tmp_path, event):
    model, path = Synonyms(), site.path
    async with site.open(embedder=model) as mem:
        await mem.remember_many(TEXTS)
        gone = await mem.scope(user="mallory").remember("car")
        expected = await contents(mem, "puppy")
        await mem.forget(gone)
        if event == "restore":
            await admin.snapshot(mem, tmp_path / "snapshot")
            await admin.restore(tmp_path / "snapshot", path := tmp_path / "new", log=site.log)
        elif event != "reboot":
            await getattr(admin, event)(mem)
    for state in (path / "projection").glob("*/state") if event == "reboot" else ():
        state.write_text("open during-another-boot")
    model.seen.clear()
    async with logmem.open(path, log=site.log, embedder=model) as mem:
        assert await contents(mem, "puppy") == expected
        assert not set(model.seen) & set(TEXTS)
        await admin.purge(mem)
    assert not files_holding("mallory", path / "projection" / folders.VECTORS)


async def test_damaged_vectors_are_made_again(tmp_path):
    for _ in range(2):
        async with logmem.open(tmp_path, embedder=Synonyms()) as mem:
            await mem.remember("dog", id="dog")
            assert await contents(mem, "puppy") == ["dog"]
        [data] = (tmp_path / "projection" / folders.VECTORS).glob("*/data.mdb")
        data.write_bytes(data.read_bytes()[:5000])
