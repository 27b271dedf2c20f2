"""Ranking a corpus that has caught up, and making its hits into what the caller gets."""

from functools import partial
from typing import NamedTuple

from logmem.search.indexes import Cached
from logmem.search.matrix import Matrix, Vectors
from logmem_projections.fold.projector import Projector
from logmem_projections.query.search import Search
from logmem_projections.query.store_items import SearchItems
from logmem_projections.rows.types import Entry, Item
from logmem_projections.search.following import Steps
from logmem_projections.search.highlighting import best_passage
from logmem_projections.search.index import Index
from logmem_projections.search.passages import WHOLE_CHARACTERS, passages_of
from logmem_projections.search.query import Query
from logmem_projections.search.ranking import Ranker, highest, rank
from logmem_projections.search.scoring import Scorer
from logmem_projections.search.selection import MemorySelection
from logmem_projections.search.store_corpus import StoreSelection
from logmem_projections.search.text import searched_text

# Up to this many documents times words, ranking takes a few milliseconds at most.
_BRIEF_CELLS = 400_000
_BRIEF_CHARACTERS = 200_000


class Meaning(NamedTuple):
    """`by_passage` says that the matrix has a row for each of a text's passages."""

    matrix: Matrix
    query: Vectors
    by_passage: bool


def best_memories(
    core: Projector, search: Search, query: Query, cached: Cached, meaning: Meaning | None
) -> Steps[list[Item]]:
    index = cached.index
    half_life = None if search.half_life is None else search.half_life.total_seconds()
    scorer = yield from _scorer(index, query, meaning, half_life, search.min_score or 0.0)
    selection = MemorySelection(search, query.now)
    hits = yield from rank(index, core, scorer.best, selection, search.limit)
    hits.sort(key=lambda hit: -hit.score)
    long_ones, room = [], _BRIEF_CHARACTERS
    for count, hit in enumerate(hits, 1):
        hit.result.score = hit.score
        if search.explain:
            hit.result.explanation = scorer.explain(hit.number)
            if count % 16 == 0:
                yield
        if len(text := searched_text(hit.result.content)) > WHOLE_CHARACTERS:
            long_ones.append((hit, text))
    matched = scorer.matched_rows([hit.number for hit, _ in long_ones]) if long_ones else []
    for (hit, text), rows in zip(long_ones, matched, strict=True):
        if (room := room - len(text)) < 0:
            room = _BRIEF_CHARACTERS
            yield
        if meaning and meaning.by_passage and scorer.leans_on_meaning(hit.number):
            place = meaning.matrix.nearest_passage(hit.number, meaning.query) or 0
            # A fact's successor is returned for an older text, and may have fewer passages.
            hit.result.passage = next(iter(passages_of(text)[place:]), None)
        else:
            hit.result.passage = best_passage(text, scorer.matches, rows, index.analyzer)
    return [hit.result for hit in hits]


def best_items(
    core: Projector, search: SearchItems, query: Query, cached: Cached, meaning: Meaning | None
) -> Steps[list[tuple[Entry, float]]]:
    index = cached.index
    best: Ranker
    if meaning is not None and search.vector is not None:
        # A store with an index of its own promises plain cosines, as LangGraph's stores give.
        numbers, _, cosines = meaning.matrix.cosines(index, meaning.query)
        best = partial(highest, index, numbers, cosines)
    else:
        best = (yield from _scorer(index, query, meaning, None, 0.0)).best
    hits = yield from rank(index, core, best, StoreSelection(search, query.now), search.limit)
    return [(hit.result, hit.score) for hit in hits]


def _scorer(
    index: Index, query: Query, meaning: Meaning | None, half_life: float | None, min_score: float
) -> Steps[Scorer]:
    if index.size * len(query.clauses) > _BRIEF_CELLS:
        yield
    likeness = None if meaning is None else meaning.matrix.likeness(index, meaning.query)
    return Scorer(index, query, likeness, half_life, min_score)
