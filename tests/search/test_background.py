"""Embedding ahead of searches."""

import asyncio

import pytest

import logmem
from logmem import admin
from logmem.search.embedding import PROBE
from tests.support.raw import eventually


class Noting:
    model = "noting"

    def __init__(self, is_local):
        self.is_local, self.texts, self.is_down = is_local, [], False

    def __call__(self, texts):
        if self.is_down:
            raise ConnectionError
        self.texts += [text for text in texts if text != PROBE]
        return self.embed_queries(texts)

    def embed_queries(self, texts):
        return [[float("dog" in text or "puppy" in text), 0.1] for text in texts]


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr("logmem.engine.embedding.PAUSE_SECONDS", 0.02)
    monkeypatch.setattr("logmem.engine.embedding._PAUSE_AFTER_FAILURE", 0.02)


async def caught_up(mem):
    async def is_done():
        await mem.count()
        return (await admin.status(mem)).unembedded == 0

    await eventually(is_done)


@pytest.mark.local
async def test_a_local_embedder_embeds_every_write_once_whoever_has_the_folder_open(site):
    async with site.open() as mem:
        await mem.scope(user="ana").remember("Owns a dog")
        assert (await admin.status(mem)).unembedded is None
    one, other = Noting(True), Noting(True)
    async with site.open(embedder=one) as mem, site.open(embedder=other) as peer:
        ana, notes = mem.scope(user="ana"), [f"note {number}" for number in range(300)]
        [first, *_] = await ana.scope(conversation="c").remember_many(notes)
        await caught_up(mem)
        await ana.revise(first, "revised")
        await caught_up(mem)
        expected = sorted(["Owns a dog", "revised", *notes])
        assert sorted(one.texts + other.texts) == expected
        assert (await peer.scope(user="ana").recall("puppy"))[0].content == "Owns a dog"
        assert sorted(one.texts + other.texts) == expected


async def test_any_other_embedder_is_given_only_scopes_that_were_searched(tmp_path):
    async with logmem.open(tmp_path, embedder=Noting(True)) as mem:
        await mem.scope(user="bo").remember_many(range(300))
        await caught_up(mem)
        await asyncio.sleep(0.2)  # Bo's index is loaded now, which must not count as a search.
    hosted = Noting(False)
    hosted.model = "hosted"
    async with logmem.open(tmp_path, embedder=hosted) as mem:
        ana = mem.scope(user="ana")
        await ana.remember("before")
        await ana.recall("anything")
        await mem.scope(user="bo").remember("private")
        await ana.scope(conversation="c").remember("after")
        await caught_up(mem)
    assert hosted.texts == ["before", "after"]


async def test_the_backlog_outlasts_a_failing_embedder_a_restart_and_a_purge(tmp_path):
    embedder = Noting(True)
    async with logmem.open(tmp_path, embedder=embedder) as mem:
        await mem.remember("first")
        await caught_up(mem)
        embedder.is_down = True
        secret, _ = await mem.remember_many(["secret", "second"])
        await mem.forget(secret)
        await admin.purge(mem)
        assert (await admin.status(mem)).unembedded >= 3
    embedder.is_down = False
    async with logmem.open(tmp_path, embedder=embedder) as mem:
        await caught_up(mem)
    assert embedder.texts == ["first", "second"]
