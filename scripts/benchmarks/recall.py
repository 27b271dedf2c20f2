"""Ranked recall beside BM25, FTS5 and plain vectors, and without each of its signals in turn.

usage: python -m scripts.benchmarks.recall DATA... [--local] [--cache FILE]

Each DATA is a folder in the form that `logmem eval` reads.
"""

import argparse
import asyncio
import re
import sqlite3
from collections import Counter, defaultdict
from contextlib import ExitStack
from math import log
from pathlib import Path
from statistics import mean
from unittest.mock import patch

import numpy as np

import logmem
from logmem.embedders import Local
from logmem.evaluation import datasets, measuring
from logmem.search import matrix
from logmem_projections.search import latest, links, matching, news, query, ranking, scoring
from logmem_projections.search.terms import ENGLISH, STOP, analyzer_for
from logmem_projections.search.text import text_of

# Long enough for every memory to be embedded before the first answer.
TIMEOUT = 3600
NO_SIGNS = news.Signs((), 0, 0)
# Each signal, and the values that turn it off.
SIGNALS = {
    "the latest word": [(latest, "LIFTED", 0)],
    "framing words": [(query, "FRAMING_WEIGHT", 1)],
    "news": [(news, "OF_A_PERSON", NO_SIGNS), (news, "OF_THE_USER", NO_SIGNS)],
    "names' links": [(links, "NAME", 0)],
    "room on the page": [(ranking, "SAME_CONVERSATION", 1), (ranking, "CROWDED", 2)],
    "neighbours": [(scoring, "NEIGHBOURS", np.array([1.0, 0, 0, 0, 0]))],
    "conversation": [(scoring, "CONVERSATION", 0)],
    "length": [(scoring, "SHORT", 10**9), (scoring, "LONG", 10**9)],
    "named speaker": [(scoring, "NAMED_SPEAKER", 1.0001)],
    "I and you": [(scoring, "OTHER_ROLE", 1)],
    "dates": [(matching, "DATE", 0)],
    "time words": [(scoring, "TELLS_WHEN", 1)],
    "burstiness": [(matching, "BURSTINESS", 0)],
}
WITH_AN_EMBEDDER = {
    "successors": [(latest, "ONE_STATEMENT", 0)],
    "later passages": [(matrix, "LATER_PASSAGES", 0)],
}


class Remembering:
    """An embedder that keeps its answers in SQLite, so that a second run is quick."""

    def __init__(self, path):
        self._local = Local()
        self.model = self._local.model
        self._db = sqlite3.connect(path, check_same_thread=False)
        self._db.execute("create table if not exists v (model, text, v, primary key (model, text))")

    def __call__(self, texts):
        if new := [text for text in set(texts) if self._stored(text) is None]:
            vectors = np.array(self._local(new), np.float32)
            rows = [(self.model, t, v.tobytes()) for t, v in zip(new, vectors, strict=True)]
            with self._db:
                self._db.executemany("insert into v values (?, ?, ?)", rows)
        return np.array([np.frombuffer(self._stored(text)[0], np.float32) for text in texts])

    def _stored(self, text):
        find = "select v from v where model = ? and text = ?"
        return self._db.execute(find, (self.model, text)).fetchone()


def fts5(texts):
    db = sqlite3.connect(":memory:")
    db.execute("create virtual table t using fts5(text, tokenize='porter unicode61')")
    db.executemany("insert into t (rowid, text) values (?, ?)", enumerate(texts))

    def scores(question):
        words = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", question))
        return dict(db.execute("select rowid, -rank from t(?)", (words or '""',)))

    return scores


def bm25(texts, k1=1.2, b=0.75):
    """With logmem's own stems and stop words, so that only the ranking differs."""

    def terms(text):
        return [term for term in analyzer_for(ENGLISH).terms(text) if not term.startswith(STOP)]

    counts, postings = [Counter(terms(text)) for text in texts], defaultdict(dict)
    usual = mean(held.total() for held in counts) or 1
    for number, held in enumerate(counts):
        damping = k1 * (1 - b + b * held.total() / usual)
        for term, count in held.items():
            postings[term][number] = count / (count + damping)

    def scores(question):
        sums = Counter()
        for held in [postings[term] for term in dict.fromkeys(terms(question))]:
            rarity = log(1 + (len(texts) - len(held) + 0.5) / (len(held) + 0.5))
            sums.update({number: rarity * strength for number, strength in held.items()})
        return sums

    return scores


def cosines(embedder):
    def index(texts):
        vectors = embedder(texts)
        return lambda question: dict(enumerate(vectors @ embedder([question])[0]))

    return index


def baseline(make_index, data):
    """An index for each user, so that its term statistics are that user's too."""
    by_user, answers = defaultdict(list), []
    for memory in data.memories:
        by_user[memory.user].append(memory)
    indexes = {u: make_index([text_of(m.content) for m in held]) for u, held in by_user.items()}
    for question in data.questions:
        held, until = by_user[question.user], question.until
        scores = indexes[question.user](question.question) if held else {}
        best = [held[number] for number in sorted(scores, key=scores.get, reverse=True)]
        page = [{each.id} for each in best if until is None or each.at < until]
        answers.append(measuring.Answer(question, page[: max(measuring.DEPTHS)]))
    return answers


def show(name, answers):
    figures = measuring.figures(answers)[measuring.ALL]
    measures = [each for each in ("recall@1", "recall@10", "right_first") if each in figures]
    print(f"{name:<24}", *(f"{each} {figures[each]:.3f}  " for each in measures), flush=True)


async def ablation(data, embedder):
    signals = SIGNALS | (WITH_AN_EMBEDDER if embedder else {})
    async with logmem.open(embedder=embedder, timeout=TIMEOUT) as mem:
        scopes = {m.user: mem.scope(user=m.user) if m.user else mem for m in data.memories}
        for user, scope in scopes.items():
            await measuring.store(scope, [each for each in data.memories if each.user == user])
        for name, changes in ({"logmem": []} | {f"  no {s}": signals[s] for s in signals}).items():
            with ExitStack() as stack:
                for change in changes:
                    stack.enter_context(patch.object(*change))
                asked = [(scopes[each.user], each) for each in data.questions]
                show(name, [await measuring.ask(*each, prompt=False) for each in asked])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, metavar="DATA", nargs="+")
    parser.add_argument("--local", action="store_true", help="search with Local(), too")
    parser.add_argument("--cache", default=":memory:", help="a file that keeps vectors for reruns")
    options = parser.parse_args()
    embedder = Remembering(options.cache) if options.local else None
    baselines = {"Plain vectors": cosines(embedder)} if embedder else {"FTS5": fts5, "BM25": bm25}
    for data in map(datasets.read, options.data):
        print(f"{data.name}: {len(data.memories):,} memories, {len(data.questions):,} questions")
        for name, make_index in baselines.items():
            show(name, baseline(make_index, data))
        asyncio.run(ablation(data, embedder))


if __name__ == "__main__":
    main()
