"""Indexes follow the core through forgetting, expiry, purges, damage and other processes."""

import asyncio
import random
import shutil
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

import logmem
from logmem import admin
from logmem.search.keywords import Keywords
from logmem_projections.search import indexing, layout
from logmem_projections.storage import registry
from tests.search.support import Synonyms, contents, files_holding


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
    monkeypatch.setattr(indexing, "_STEP_MEMORIES", 3)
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
        await admin.replay(mem)
        assert [await ana.recall(word, limit=None) for word in words] == kept_up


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


async def test_an_index_emptied_half_way_through_its_build_misses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(indexing, "_STEP_MEMORIES", 4)
    async with logmem.open(tmp_path) as mem:
        await mem.remember_many([f"dog {n}" for n in range(10)])
        store, writes = mem._backend.indexes.searcher._keyword_store, []
        write = store.write

        def interrupted(work):
            writes.append(work)
            if len(writes) == 2:
                empty(store.folder)
            return write(work)

        monkeypatch.setattr(store, "write", interrupted)
        assert len(await mem.recall("dog", limit=None)) == 10
        assert len(writes) == 5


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
    folders = [tmp_path / "projection" / name for name in ("keywords", "vectors")]
    async with logmem.open(tmp_path, embedder=Synonyms()) as mem:
        with subprocess.Popen([sys.executable, "-c", program, *folders]) as emptier:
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
    indexes = [tmp_path / "projection" / name for name in ("keywords", "vectors")]

    def traces():
        marks = ["swordfish", "mallory"]
        return [any(files_holding(folder, mark) for folder in indexes) for mark in marks]

    async with logmem.open(tmp_path, embedder=model) as mem:
        ana, mallory = mem.scope(user="ana"), mem.scope(user="mallory")
        secret, _ = await ana.remember_many(["swordfish", "Owns a dog"])
        await mallory.remember("car")
        for scope in (mem, ana, mallory):
            await scope.recall("anything")
        await ana.forget(secret)
        await mallory.forget_all()
        assert traces() == [True, True]
        stored = await rows_of_vectors(mem)
        await admin.purge(mem)
        assert traces() == [False, False]
        assert len(stored - await rows_of_vectors(mem)) == 2
    async with logmem.open(tmp_path, embedder=model) as mem:
        assert await contents(mem.scope(user="ana"), "puppy") == ["Owns a dog"]
    assert model.seen.count("Owns a dog") == 1


async def rows_of_vectors(mem):
    return mem._backend.indexes.searcher._vector_store.read(
        lambda txn: set(txn.cursor().iternext())
    )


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
        assert not files_holding(tmp_path / "projection" / "vectors", "mallory")


async def test_refresh_does_the_next_search_s_work_for_scopes_that_were_searched(
    tmp_path, monkeypatch
):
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
        monkeypatch.delattr(Keywords, "_step")
        assert await contents(ana, "dog") == ["Owns a dog"]


@pytest.mark.parametrize("damage", ["deleted", "truncated", "a bad row"])
async def test_a_damaged_index_is_rebuilt(tmp_path, damage):
    folder = tmp_path / "projection" / "keywords"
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
            [key] = [key for key, _ in txn.cursor() if key.startswith(layout.HEADS)]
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
