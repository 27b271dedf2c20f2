"""Keyword search in one tenant's scope, beside SQLite FTS5, before and after other tenants grow.

    python -m scripts.benchmarks.search --memories 1000000
    python -m scripts.benchmarks.search --graph 120000

Words follow Zipf's law, as in prose. A query is three words of one memory, any of which may
match. Both engines return the ten best with their text. FTS5 runs in two layouts: one table for
everyone with the tenant as an indexed column, and its best case, a table of this tenant alone.
"""

import argparse
import asyncio
import random
import sqlite3
import tempfile
import time
from contextlib import closing
from itertools import accumulate, product
from pathlib import Path
from statistics import median, quantiles

import logmem

SCOPE = 10_000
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


async def _add_tenant(mem, fts5: Fts5, number: int, size: int) -> list[str]:
    rng, tenant = random.Random(number), f"t{number}"
    texts = [
        " ".join(rng.choices(_WORDS, cum_weights=_ODDS, k=rng.randint(6, 24))) for _ in range(size)
    ]
    chats = {
        start: mem.scope(user=tenant, conversation=f"{tenant}-{start}")
        for start in range(0, size, TURNS)
    }
    await asyncio.gather(*(chat.remember_many(texts[n : n + TURNS]) for n, chat in chats.items()))
    fts5.add(tenant, texts)
    return texts


async def _compare(scope, fts5: Fts5, queries: list[str], stored: int) -> None:
    fts5.optimise()
    engines = {
        "logmem": lambda query: scope.recall(query, limit=10),
        "FTS5, one table": fts5.shared,
        "FTS5, tenant's own table": fts5.alone,
    }
    print(f"\nIn a store of {stored:,}{'median':>{22 - len(f'{stored:,}')}}{'p99':>11}")
    ours = None
    for name, search in engines.items():
        times = []
        for query in queries:
            start = time.perf_counter()
            found = await search(query)
            times.append((time.perf_counter() - start) * 1000)
            assert found, f"{name} found nothing for {query!r}"
        ours = ours or median(times)
        slowest = quantiles(times, n=100)[-1]
        print(f"  {name:<25}{median(times):6.2f} ms{slowest:8.2f} ms{median(times) / ours:7.1f}x")


async def _keywords(memories: int, folder: Path) -> None:
    size = min(SCOPE, memories)
    fts5 = Fts5(folder / "fts5.db")
    with closing(fts5.db):
        async with logmem.open(folder / "store") as mem:
            texts, rng = await _add_tenant(mem, fts5, 0, size), random.Random(0)
            queries = [" ".join(rng.sample(rng.choice(texts).split(), 3)) for _ in range(QUERIES)]
            scope = mem.scope(user="t0")
            await scope.count()  # So that folding is not timed as indexing.
            start = time.perf_counter()
            await scope.recall(queries[0])
            print(f"Keyword search in a scope of {size:,} memories")
            print(f"The first search builds its index: {time.perf_counter() - start:.2f} s")
            await _compare(scope, fts5, queries, size)
            for number, stored in enumerate(range(size, memories, SCOPE), 1):
                await _add_tenant(mem, fts5, number, min(SCOPE, memories - stored))
            if memories > size:
                await scope.count()
                await _compare(scope, fts5, queries, memories)


def main(memories: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(_keywords(memories, Path(folder)))


def graph(size: int, width: int = 384) -> None:
    """How many of the ten nearest the graph finds, on vectors that cluster as topics do."""
    import numpy as np

    from logmem.search.matrix import Matrix, unit_vectors

    rng = np.random.default_rng(0)
    topics, basis = rng.normal(size=(1000, 64)), rng.normal(size=(64, width))
    points = topics[rng.integers(len(topics), size=size + QUERIES)]
    vectors = unit_vectors((points + rng.normal(size=points.shape)) @ basis, "vectors")
    matrix = Matrix(width)
    matrix.make_room(size)
    for slot in range(size):
        matrix.put(slot, slot + 1, vectors[slot])
    start = time.perf_counter()
    while matrix.wants_graph():
        matrix.grow_graph()
    built = time.perf_counter() - start
    recalls, exact_times, graph_times = [], [], []
    for query in vectors[size:]:
        start = time.perf_counter()
        nearest = np.argpartition(vectors[:size] @ query, -10)[-10:]
        middle = time.perf_counter()
        if (candidates := matrix.candidates(query, 10)) is None:
            raise SystemExit(f"a scope of {size:,} is searched exactly; ask for a larger one")
        graph_times.append((time.perf_counter() - middle) * 1000)
        exact_times.append((middle - start) * 1000)
        recalls.append(np.isin(nearest, candidates).mean())
    print(f"{size:,} vectors of {width}: the graph took {built:.0f} s to build")
    print(f"exact {median(exact_times):.1f} ms, graph {median(graph_times):.1f} ms")
    print(f"recall@10 of the graph {np.mean(recalls):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--memories", type=int, default=1_000_000, help="the store's size")
    parser.add_argument("--graph", type=int, metavar="VECTORS", help="measure vector search")
    options = parser.parse_args()
    if options.graph:
        graph(options.graph)
    else:
        main(options.memories)
