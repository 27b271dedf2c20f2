"""Search beside tantivy and SQLite FTS5, and against itself as filters narrow and scopes grow.

With `--data`, the first part uses that folder's memories and questions, in the form that
`logmem eval` reads, all in one scope. Otherwise its long messages are made up, as the other
parts' short ones are: their words follow Zipf's law, as in prose.

logmem returns whole memories, each with its matching passage. tantivy stores no text and no
positions, and returns only addresses, which is its best case.
"""

import asyncio
import json
import random
import re
import sqlite3
from contextlib import AsyncExitStack, closing
from datetime import UTC, datetime, timedelta
from itertools import accumulate, pairwise, product
from pathlib import Path
from time import perf_counter
from zlib import crc32

import numpy as np
import tantivy

import logmem
from logmem import admin
from logmem.search import folders
from logmem_projections.search.terms import analyzer_for
from logmem_projections.search.text import text_of
from scripts.benchmarks.measuring import Report, Result, latencies

SCOPE = 10_000
SIZES = (1_000, 10_000, 100_000)
WIDTH = 384
BUILDS = 3
QUERIES = 200
TURNS = 50
# The commonest words of prose are stop words, which neither engine is asked for.
STOP_WORDS = 50
VOCABULARY = 30_000

_SYLLABLES = ["".join(pair) for pair in product("bdfgkmnprtvz", "aiou")]
_WORDS = random.Random(0).sample(["".join(w) for w in product(_SYLLABLES, repeat=3)], VOCABULARY)
_ODDS = list(accumulate(1 / (STOP_WORDS + rank) for rank in range(VOCABULARY)))


class Fts5:
    def __init__(self, path: Path) -> None:
        self.db = sqlite3.connect(path)
        self.db.execute("pragma mmap_size = 2147418112")
        self.db.execute("create virtual table everyone using fts5(tenant, text, tokenize='porter')")
        self.db.execute("create virtual table alone using fts5(text, tokenize='porter')")

    def add(self, tenant: str, texts: list[str]) -> None:
        self.db.executemany("insert into everyone values (?, ?)", [(tenant, t) for t in texts])
        if tenant == "t0":
            self.db.executemany("insert into alone values (?)", [(text,) for text in texts])

    def optimise(self) -> None:
        for table in ("everyone", "alone"):
            self.db.execute(f"insert into {table}({table}) values ('optimize')")
        self.db.commit()

    async def shared(self, query: str) -> list:
        match = f"tenant:t0 AND text:({query.replace(' ', ' OR ')})"
        return self._best("everyone", match)

    async def alone(self, query: str) -> list:
        return self._best("alone", query.replace(" ", " OR "))

    def _best(self, table: str, match: str) -> list:
        search = f"select text from {table}(?) order by rank limit 10"
        return self.db.execute(search, (match,)).fetchall()


async def _add_tenant(mem, number: int, size: int) -> list[str]:
    rng, tenant = random.Random(number), f"t{number}"
    texts = [_text(rng) for _ in range(size)]
    chats = {
        start: mem.scope(user=tenant, conversation=f"{tenant}-{start}")
        for start in range(0, size, TURNS)
    }
    await asyncio.gather(*(chat.remember_many(texts[n : n + TURNS]) for n, chat in chats.items()))
    return texts


def _text(rng: random.Random, least: int = 6, most: int = 24) -> str:
    return " ".join(rng.choices(_WORDS, cum_weights=_ODDS, k=rng.randint(least, most)))


def _queries(texts: list[str], words: int = 3) -> list[str]:
    rng = random.Random(0)
    return [" ".join(rng.sample(rng.choice(texts).split(), words)) for _ in range(QUERIES)]


def _asking(search, queries: list[str], **options):
    return lambda turn: search(queries[turn % len(queries)], **options)


def _long_messages(data: Path | None) -> tuple[list[dict], list[str]]:
    if data is not None:
        memories, questions = (
            [json.loads(line) for line in (data / name).read_bytes().splitlines() if line]
            for name in ("memories.jsonl", "questions.jsonl")
        )
        return memories, [question["question"] for question in questions]
    rng = random.Random(0)
    texts = [_text(rng, 12, 600) for _ in range(3000)]
    rows = [{"content": text, "conversation": str(n // TURNS)} for n, text in enumerate(texts)]
    return rows, _queries(texts, 12)


def _tantivy_index(folder: Path, texts: list[str]) -> tantivy.Index:
    schema = tantivy.SchemaBuilder()
    schema.add_text_field("text", tokenizer_name="en_stem", index_option="freq")
    folder.mkdir()
    index = tantivy.Index(schema.build(), path=str(folder))
    writer = index.writer(num_threads=1)
    for text in texts:
        writer.add_document(tantivy.Document(text=text))
    writer.commit()
    writer.wait_merging_threads()
    index.reload()
    return index


def _kilobytes(folder: Path) -> Result:
    return Result("kB", [sum(p.stat().st_size for p in folder.rglob("*") if p.is_file()) / 1000])


async def _beside_tantivy(report: Report, folder: Path, data: Path | None) -> None:
    memories, queries = _long_messages(data)
    texts = [text_of(memory["content"]) for memory in memories]
    what = f"{len(texts):,} messages, {sum(map(len, texts)) / 1e6:.1f} MB"
    builds = {"logmem": Result("ms"), "tantivy": Result("ms")}
    async with AsyncExitStack() as stack:
        for attempt in range(BUILDS):
            ours, theirs = folder / f"logmem-{attempt}", folder / f"tantivy-{attempt}"
            mem = await stack.enter_async_context(logmem.open(ours, timeout=600))
            await mem.recall("nothing yet")  # So that imports are not timed.
            for memory in memories:
                chat = (
                    mem.scope(conversation=memory["conversation"])
                    if "conversation" in memory
                    else mem
                )
                await chat.remember(memory["content"])
            await mem.count()  # So that folding is not timed.
            analyzer_for.cache_clear()  # So that no stem is known from the last attempt.
            fresh = await stack.enter_async_context(logmem.open(ours, timeout=600))
            began = perf_counter()
            await fresh.recall(queries[0])
            built = perf_counter()
            index = _tantivy_index(theirs, texts)
            builds["logmem"].runs.append((built - began) * 1000)
            builds["tantivy"].runs.append((perf_counter() - built) * 1000)
        report.table(f"Building the index of {what}", builds)
        report.within("building the index, against tantivy", _ratio(*builds.values()), 3)
        sizes = {"logmem": _kilobytes(ours / "projection" / folders.KEYWORDS)}
        sizes["tantivy"] = _kilobytes(theirs)
        report.table("That index on disk", sizes)
        report.within("the index on disk, against tantivy", _ratio(*sizes.values()), 4)
        searcher = index.searcher()

        async def by_tantivy(query: str) -> list:
            words = " ".join(re.findall(r"\w+", query.lower()))
            return searcher.search(index.parse_query(words, ["text"]), 10, count=False).hits

        engines = {"logmem": fresh.recall, "tantivy": by_tantivy}
        times = await latencies({name: _asking(f, queries) for name, f in engines.items()})
        report.table("A whole question as the query", times)
        report.within("a query, against tantivy", _ratio(*times.values()), 4)


async def _filtered(report: Report, scope, queries: list[str]) -> None:
    """Each of the few memories that pass is far from the best match of any query."""
    rng, soon = random.Random(1), datetime.now(UTC) + timedelta(days=1)
    for n in range(20):
        text = f"{_text(rng)} {queries[n].split()[0]}"
        await scope.remember(text, kind="fact", metadata={"tag": "rare"}, at=soon)
    filters = {
        "no filter": {},
        "kind": {"kind": "fact"},
        "since": {"since": soon},
        "where": {"where": {"tag": "rare"}},
    }
    for options in filters.values():
        assert await scope.recall(queries[0], **options)
    times = await latencies(
        {n: _asking(scope.recall, queries[:20], **f) for n, f in filters.items()}
    )
    report.table(f"A filter that 20 of {SIZES[-1]:,} memories pass", times)
    for name in list(filters)[1:]:
        report.within(
            f"a search by {name}, against none", _ratio(times[name], times["no filter"]), 2
        )


class _Embedder:
    """Costs next to nothing, so that logmem's own work is what is timed."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self._words = np.random.default_rng(0).normal(size=(4096, WIDTH)).astype(np.float32)

    def __call__(self, texts: list[str]) -> list:
        self.texts += texts
        return [self._words[[crc32(w.encode()) % 4096 for w in t.split()]].sum(0) for t in texts]


async def _after_each_write(report: Report, folder: Path, embedder: _Embedder | None) -> None:
    how, rng = "with vectors" if embedder else "by keywords", random.Random(2)
    times = {size: Result("µs") for size in SIZES}
    async with logmem.open(folder, embedder=embedder, timeout=600) as mem:
        queries = {size: _queries(await _add_tenant(mem, size, size)) for size in SIZES}
        scopes = {size: mem.scope(user=f"t{size}") for size in SIZES}
        for size, scope in scopes.items():
            await scope.recall(queries[size][0])
        for start, size in product(range(0, QUERIES, QUERIES // 5), SIZES):
            calls = []
            for query in queries[size][start : start + QUERIES // 5]:
                await scopes[size].scope(conversation="new").remember(_text(rng))
                await mem.get("nothing")  # So that folding is not timed.
                began = perf_counter()
                assert await scopes[size].recall(query)
                calls.append((perf_counter() - began) * 1e6)
            times[size].runs.append(float(np.median(calls)))
            times[size].calls += calls
        report.table(f"A search after each write, {how}", {f"{s:,}": t for s, t in times.items()})
        for small, large in pairwise(SIZES):
            what = f"a search after a write, {how}, {large:,} against {small:,}"
            report.within(what, _ratio(times[large], times[small]), 3)
        if embedder is None:
            await _filtered(report, scopes[SIZES[-1]], queries[SIZES[-1]])


async def _embedded_again(report: Report, folder: Path) -> None:
    embedder = _Embedder()
    async with logmem.open(folder / "first", embedder=embedder) as mem:
        texts = await _add_tenant(mem, 0, SIZES[0])
        await mem.recall("anything")
        await admin.snapshot(mem, folder / "snapshot")
        await admin.replay(mem)
    await admin.restore(folder / "snapshot", folder / "restored")
    for name, path in (("a replay", "first"), ("a restore", "restored"), ("a reboot", "first")):
        if name == "a reboot":
            for state in (folder / path / "projection").glob("*/state"):
                state.write_text("open during-another-boot")
        embedder.texts.clear()
        async with logmem.open(folder / path, embedder=embedder) as mem:
            assert await mem.recall("anything")
        report.within(f"texts embedded again after {name}", len({*embedder.texts} & {*texts}), 0)


async def _among_tenants(report: Report, folder: Path, memories: int) -> None:
    """FTS5 has one table for everyone, or at its best a table of this tenant alone."""
    fts5 = Fts5(folder / "fts5.db")
    with closing(fts5.db):
        async with logmem.open(folder / "tenants") as mem:
            for number in range(memories // SCOPE):
                fts5.add(f"t{number}", texts := await _add_tenant(mem, number, SCOPE))
                if number == 0:
                    queries = _queries(texts)
                if number in (0, memories // SCOPE - 1):
                    fts5.optimise()
                    engines = {
                        "logmem": mem.scope(user="t0").recall,
                        "FTS5, one table": fts5.shared,
                        "FTS5, the tenant's own table": fts5.alone,
                    }
                    times = await latencies(
                        {n: _asking(f, queries) for n, f in engines.items()}, 0.1
                    )
                    stored = (number + 1) * SCOPE
                    report.table(f"Three words, in a scope of {SCOPE:,} among {stored:,}", times)


def _ratio(ours: Result, theirs: Result) -> float:
    return ours.figure / theirs.figure


async def run(report: Report, folder: Path, memories: int, data: Path | None = None) -> None:
    await _beside_tantivy(report, folder, data)
    await _after_each_write(report, folder / "keywords", None)
    await _after_each_write(report, folder / "vectors", _Embedder())
    await _embedded_again(report, folder)
    await _among_tenants(report, folder, memories)
