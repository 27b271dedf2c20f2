"""Indexes follow the core through forgetting, expiry, purges, damage and other processes."""

import asyncio
import gc
import json
import random
import shutil
import subprocess
import sys
import threading
import zlib
from datetime import UTC, datetime, timedelta
from uuid import UUID

import pytest

import logmem
from logmem import admin
from logmem.integrations.langgraph import LogmemStore
from logmem.search import folders, indexes, scheduler
from logmem_projections.search import following, index, segment, stored
from logmem_projections.search.corpus import Memories
from logmem_projections.storage import registry
from tests.search.support import Synonyms, contents
from tests.support.raw import files_holding, with_time_left
from tests.support.sites import PATIENCE


@pytest.fixture(autouse=True)
def small_indexes_are_stored(monkeypatch):
    monkeypatch.setattr(indexes, "SAVED_DOCUMENTS", 1)


@pytest.fixture
def indexed(monkeypatch):
    """The texts that any index of this process takes in."""
    texts, add = [], index.Index.add

    def watched(self, documents):
        texts.extend(document.text for document in documents)
        add(self, documents)

    monkeypatch.setattr(index.Index, "add", watched)
    return texts


def searcher_of(mem):
    return mem._backend.indexes.searcher


def is_stored(mem, text):
    """Segments are compressed, so a search of the files alone would prove nothing."""
    store = searcher_of(mem)._keywords
    rows = store.read(lambda txn: list(txn.cursor().iternext()))
    segments = [zlib.decompress(row) for key, row in rows if key.startswith(stored.SEGMENTS)]
    return any(text.encode() in row for row in segments) or bool(files_holding(text, store.folder))


def empty(folder):
    """What a replay does to an index."""
    store = registry.attach(folder, durable=False, timeout=5)
    store.start_over(store.live, 5)
    store.remove_leftovers(5)
    registry.detach(store, 5)


async def test_writers_who_never_search_build_no_index(tmp_path):
    model = Synonyms()
    async with logmem.open(tmp_path, embedder=model) as mem:
        await mem.remember("dog")
        await mem.recall()
        await admin.refresh_indexes(mem)
        await admin.purge(mem)
    assert {path.stem for path in (tmp_path / "projection").glob("*/")} == {"core"}
    assert not model.seen


async def test_what_is_forgotten_leaves_results_and_lends_nothing(site):
    async with site.open() as mem, site.elsewhere().open() as other:
        chat, theirs = (each.scope(user="ana", conversation="c") for each in (mem, other))
        secret, _ = await chat.remember_many(["The password is swordfish", "Noted"])
        assert len(await theirs.recall("swordfish")) == 2
        await chat.forget(secret)
        assert await theirs.recall("swordfish") == []
        await mem.scope(user="ana").forget_all()
        assert await theirs.recall("noted") == []
        await chat.remember("Noted again")
        assert await contents(theirs, "noted") == ["Noted again"]


async def test_what_has_expired_leaves_results_and_lends_nothing(embedded):
    chat = embedded.scope(conversation="c")
    await chat.remember("The code is swordfish", ttl=3600)
    await chat.remember("Noted")
    assert len(await chat.recall("swordfish")) == 2
    embedded._backend.indexes.searcher._now = lambda: datetime.now(UTC) + timedelta(hours=2)
    assert await chat.recall("swordfish") == []
    assert await contents(chat, "noted") == ["Noted"]


@pytest.mark.parametrize("seed", range(4))
async def test_an_index_kept_up_bit_by_bit_equals_a_new_one(tmp_path, seed, monkeypatch):
    monkeypatch.setattr(following, "_STEP_ROWS", 3)
    monkeypatch.setattr(indexes, "_LEAST_DEAD", 4)
    rng, words, held = random.Random(seed), ["dog", "car", "tea", "red", "old", "Ana:", "why?"], []
    async with logmem.open(tmp_path) as mem, logmem.open(tmp_path) as other:
        for _ in range(150):
            chat = mem.scope(user=rng.choice("uv"), conversation=rng.choice("abc"))
            roll = rng.random()
            if roll < 0.55 or not held:
                text = " ".join(rng.choices(words, k=rng.randint(1, 5)))
                held.append(await chat.remember(text))
            elif roll < 0.67:
                await mem.forget(held.pop(rng.randrange(len(held))))
            elif roll < 0.75 and (item := await mem.get(rng.choice(held))):
                await mem.improve(item, weight=rng.uniform(-2, 2))
            elif 0.75 <= roll < 0.77:
                await chat.forget_all()
            elif 0.77 <= roll < 0.79:
                await admin.purge(mem)
            else:
                await rng.choice([mem, other]).scope(user="u").recall("dog")
        ana = mem.scope(user="u")
        kept_up = [await ana.recall(word, limit=None) for word in words]
        assert any(kept_up)
    for _ in ("loaded from its store", "built anew"):
        async with logmem.open(tmp_path) as mem:
            assert [await mem.scope(user="u").recall(w, limit=None) for w in words] == kept_up
            await admin.replay(mem)


async def test_a_scope_catches_up_after_more_writes_than_the_core_keeps_track_of(embedded):
    ana = embedded.scope(user="ana", conversation="c")
    gone, rated, _ = await ana.remember_many(["dog one", "dog two", "dog six"])
    await ana.recall("dog")
    await ana.forget(gone)
    await ana.improve(rated)
    await ana.remember("dog ten")
    await embedded.scope(user="bob", conversation="c").remember_many(["dog"] * 9000)
    assert await contents(ana, "dog") == ["dog two", "dog ten", "dog six"]
    assert len(await embedded.recall("dog", limit=None)) == 9003


async def test_a_store_emptied_half_way_through_a_build_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(following, "_STEP_ROWS", 4)
    monkeypatch.setattr(indexes, "_CHECKPOINT_DOCUMENTS", 4)
    async with logmem.open(tmp_path) as mem:
        await mem.remember_many([f"dog {n}" for n in range(10)])
        store, writes = searcher_of(mem)._keywords, []
        write = store.write

        def interrupted(*arguments):
            writes.append(arguments)
            if len(writes) == 2:
                empty(store.folder)
            return write(*arguments)

        monkeypatch.setattr(store, "write", interrupted)
        assert len(await mem.recall("dog", limit=None)) == 10
        assert len(writes) > 2
    async with logmem.open(tmp_path) as mem:
        assert len(await mem.recall("dog", limit=None)) == 10


async def test_searches_go_on_while_another_process_empties_the_indexes(tmp_path):
    program = """if True:
        import sys, time
        from pathlib import Path
        from logmem_projections.storage import registry
        stores = [registry.attach(Path(p), durable=False, timeout=30) for p in sys.argv[1:]]
        for store in stores * 15:
            store.start_over(store.live, 30)
            store.remove_leftovers(30)
            time.sleep(0.01)
    """
    stores = [tmp_path / "projection" / name for name in (folders.KEYWORDS, folders.VECTORS)]
    async with logmem.open(tmp_path, embedder=Synonyms()) as mem:
        with subprocess.Popen([sys.executable, "-c", program, *stores]) as emptier:
            written = 0
            while emptier.poll() is None:
                written += 1
                await mem.remember(f"dog {written}")
                assert len(await mem.recall("dog", limit=None)) == written
        assert emptier.returncode == 0


async def test_concurrent_searches_each_see_their_own_write(tmp_path):
    async with logmem.open(tmp_path) as one, logmem.open(tmp_path) as two:

        async def write_and_find(mem, n):
            await mem.remember(f"token{n}")
            return await contents(mem, f"token{n}")

        found = await asyncio.gather(*(write_and_find((one, two)[n % 2], n) for n in range(60)))
    assert found == [[f"token{n}"] for n in range(60)]


async def test_purge_erases_the_forgotten_and_embeds_nothing_again(tmp_path):
    model = Synonyms()
    vectors = tmp_path / "projection" / folders.VECTORS

    def traces():
        marks = ["swordfish", "mallory"]
        return [is_stored(mem, mark) or bool(files_holding(mark, vectors)) for mark in marks]

    async with logmem.open(tmp_path, embedder=model) as mem:
        ana, mallory = mem.scope(user="ana"), mem.scope(user="mallory")
        secret, _ = await ana.remember_many(["swordfish", "Owns a dog"])
        await mallory.remember("car")
        for scope in (mem, ana, mallory):
            await scope.recall("anything")
        await ana.forget(secret)
        await mallory.forget_all()
        assert traces() == [True, True]
        before = await rows_of_vectors(mem)
        await admin.purge(mem)
        assert traces() == [False, False]
        assert len(before - await rows_of_vectors(mem)) == 2
    async with logmem.open(tmp_path, embedder=model) as mem:
        assert await contents(mem.scope(user="ana"), "puppy") == ["Owns a dog"]
    assert model.seen.count("Owns a dog") == 1


async def rows_of_vectors(mem):
    return searcher_of(mem)._vectors.read(lambda txn: set(txn.cursor().iternext()))


async def test_a_memory_forgotten_while_it_is_embedded_is_not_stored(tmp_path):
    model = Synonyms()

    async def slow(texts):
        if "car" in texts:
            await mem.forget_all(everything=True)
            await admin.purge(mem)
        return model(texts)

    async with logmem.open(tmp_path, embedder=slow) as mem:
        await mem.scope(user="mallory").remember("car")
        assert await mem.recall("vehicle") == []
        assert "car" in model.seen
        assert not files_holding("mallory", tmp_path / "projection" / folders.VECTORS)


async def test_refresh_does_the_next_search_s_work_for_scopes_that_were_searched(tmp_path, indexed):
    model = Synonyms()
    async with logmem.open(tmp_path) as mem, logmem.open(tmp_path, embedder=model) as daemon:
        ana = mem.scope(user="ana")
        await ana.remember("Likes tea")
        await ana.recall("tea")
        for fact, down in [("Owns a dog", False), ("Drives a car", False), ("Reads", True)]:
            await ana.scope(conversation=fact).remember(fact)
            await mem.scope(user="bob").remember("Never searched")
            await daemon.count()
            model.down = down
            await admin.refresh_indexes(daemon)
            assert (fact in model.seen) != down
        model.down = False
        await admin.refresh_indexes(daemon)
        assert "Reads" in model.seen
        assert "Never searched" not in model.seen
    indexed.clear()
    async with logmem.open(tmp_path) as mem:
        assert await contents(mem.scope(user="ana"), "dog") == ["Owns a dog"]
    assert not indexed


async def test_refresh_visits_only_the_scopes_that_changed(tmp_path, monkeypatch):
    visited = []
    async with logmem.open(tmp_path, embedder=Synonyms()) as mem:
        for user in "abc":
            await mem.scope(user=user).remember("dog")
            await mem.scope(user=user).recall("dog")
        await admin.refresh_indexes(mem)
        of = searcher_of(mem)._indexes.of
        monkeypatch.setattr(
            searcher_of(mem)._indexes, "of", lambda c: visited.append(c.scope.user) or of(c)
        )
        # The second is more than the core's feed keeps track of.
        for others in (1, 9000):
            await mem.scope(user="b").remember("car")
            await mem.scope(user="bulk", conversation="c").remember_many(["tea"] * others)
            await admin.refresh_indexes(mem)
            assert set(visited) == {"b"}
            visited.clear()


async def test_a_process_that_still_holds_a_purged_term_never_stores_it(tmp_path):
    async with logmem.open(tmp_path) as mem, logmem.open(tmp_path) as other:
        secret, _ = await mem.remember_many(["swordfish", "dog"])
        # This search has caught up, and is about to store its index, when the purge comes.
        cached = searcher_of(mem)._indexes.of(Memories(mem._scope, ("en",)))
        await mem.count()
        steps = searcher_of(mem)._indexes.catch_up(cached, 0)
        while cached.index.cursors is None:
            next(steps)
        await other.forget(secret)
        await admin.purge(other)
        list(steps)
        assert not is_stored(mem, "swordfish")
        assert await contents(mem, "dog swordfish") == ["dog"]
        assert is_stored(mem, "dog") and not is_stored(mem, "swordfish")


async def test_a_row_that_changes_in_place_loses_its_old_terms_and_vector(tmp_path):
    """A store's item is such a row."""
    async with logmem.open(tmp_path, embedder=Synonyms()) as mem:
        store = LogmemStore(mem)
        for text in ("swordfish dog", "car"):
            await store.aput(("n",), "k", {"text": text})
            await store.aput(("n",), "other", {"text": "tea"})
            [best, _] = await store.asearch(("n",), query="puppy swordfish")
            assert (best.score > 0.5) == (text != "car")
        await store.aput(("n",), "k", {"text": "sedan"})
        await admin.purge(mem)
        assert not is_stored(mem, "swordfish")
        assert len([key for key, _ in await rows_of_vectors(mem) if key.startswith(b"v")]) == 1


async def test_a_small_scope_stores_no_index_and_a_large_text_a_smaller_one(tmp_path, monkeypatch):
    monkeypatch.undo()
    rng = random.Random(0)
    rows = [{"id": str(UUID(int=rng.getrandbits(128))), "n": rng.random()} for _ in range(6000)]
    async with logmem.open(tmp_path) as mem:
        await mem.scope(user="small").remember("swordfish")
        await mem.scope(user="small").recall("swordfish")
        assert not is_stored(mem, "swordfish")
        texts = [json.dumps(rows[start::3]) for start in range(3)]
        await mem.scope(user="large").remember_many(texts)
        assert await contents(mem.scope(user="large"), rows[4]["id"], limit=1) == [texts[1]]
    [data] = (tmp_path / "projection" / folders.KEYWORDS).glob("*/data.mdb")
    assert 50_000 < data.stat().st_size < sum(map(len, texts))


async def test_a_large_build_takes_turns_with_other_scopes_and_outlasts_its_caller(monkeypatch):
    monkeypatch.setattr(following, "_STEP_ROWS", 1)
    turn, add = threading.Semaphore(0), index.Index.add

    def gated(self, documents):
        assert documents[0].text == "tiny" or turn.acquire(timeout=30)
        add(self, documents)

    monkeypatch.setattr(index.Index, "add", gated)
    async with logmem.open(timeout=PATIENCE) as mem:
        large, tiny = mem.scope(user="large"), mem.scope(user="tiny")
        await large.remember_many(["dog"] * 200)
        await tiny.remember("tiny")
        with pytest.raises(logmem.Unavailable, match="try again"), with_time_left(mem, 1):
            await large.recall("dog")
        turn.release(30)
        # Less than the gate waits, so this fails if it is queued behind the whole build.
        with with_time_left(mem, 15):
            assert await contents(tiny, "tiny") == ["tiny"]
        turn.release(170)
        assert len(await large.recall("dog", limit=None)) == 200


async def test_the_cache_of_indexes_keeps_to_its_cap(monkeypatch):
    monkeypatch.setattr(indexes, "KEPT_BYTES", 100_000)
    async with logmem.open(embedder=Synonyms()) as mem:
        scopes = [mem.scope(user=str(n)) for n in range(60)]
        for scope in scopes:
            await scope.remember("dog")
            assert await scope.recall("puppy")
        gc.collect()
        assert 1 < len(searcher_of(mem)._indexes._in_use) < 20
        assert await scopes[0].recall("puppy")


@pytest.mark.parametrize("damage", ["deleted", "truncated", "a bad head", "a bad segment"])
async def test_a_damaged_index_is_rebuilt(tmp_path, damage):
    folder = tmp_path / "projection" / folders.KEYWORDS
    async with logmem.open(tmp_path) as mem:
        await mem.remember("Owns a dog")
        expected = await mem.recall("dog")
    if damage == "deleted":
        shutil.rmtree(folder)
    elif damage == "truncated":
        [data] = folder.glob("*/data.mdb")
        data.write_bytes(data.read_bytes()[:5000])
    else:
        store = registry.attach(folder, durable=False, timeout=5)
        with store.read() as txn:
            [key] = [
                key
                for key, _ in txn.cursor()
                if key.startswith(stored.HEADS if damage == "a bad head" else stored.SEGMENTS)
            ]
        store.write(lambda txn: txn.put(key, b"\xc1"), 5)
        registry.detach(store, 5)
    async with logmem.open(tmp_path) as mem:
        assert await mem.recall("dog") == expected


async def test_closing_during_a_search_gives_a_clear_error():
    started, finish = asyncio.Event(), asyncio.Event()

    async def slow(texts):
        started.set()
        await finish.wait()
        return Synonyms()(texts)

    async with logmem.open(embedder=slow) as mem:
        await mem.remember("dog")
        search = asyncio.create_task(mem.recall("dog"))
        await started.wait()
    finish.set()
    with pytest.raises(logmem.Unavailable, match="closed"):
        await search


async def test_a_revised_memory_loses_its_old_terms_and_vector(site):
    model = Synonyms()
    async with site.open(embedder=model) as mem:
        said = await mem.remember("swordfish dog")
        assert await mem.recall("puppy", min_score=0.3)
        await mem.revise(said, "car")
        await admin.purge(mem)
        assert not is_stored(mem, "swordfish")
        assert not [key for key, _ in await rows_of_vectors(mem) if key.startswith(b"v")]
        assert await mem.recall("puppy swordfish", min_score=0.3) == []
        assert await contents(mem, "vehicle", min_score=0.3) == ["car"]


async def test_a_few_steps_do_not_wait_behind_a_step_of_long_work(tmp_path):
    running, stuck, released = scheduler.Scheduler(tmp_path), threading.Event(), threading.Event()

    def long():
        yield from range(100)
        stuck.set()
        return released.wait(60)

    def short():
        yield from range(3)
        released.set()

    building = asyncio.ensure_future(running.run(asyncio.Lock(), long(), None))
    await asyncio.to_thread(stuck.wait, 60)
    await running.run(asyncio.Lock(), short(), None)
    assert await building
    await running.close()


async def test_building_an_index_leaves_the_collector_no_object_for_each_memory(
    embedded, monkeypatch
):
    await embedded.remember_many(["A window seat"] * 1000, metadata={"row": 1})
    real, tracked = segment.build, []

    def count():
        gc.collect()
        tracked.append(len(gc.get_objects()))

    await embedded.scope(user="nobody").recall("window")
    monkeypatch.setattr(segment, "build", lambda *given: count() or real(*given))
    count()
    assert await embedded.recall("window")
    assert max(tracked[1:]) - tracked[0] < 500
