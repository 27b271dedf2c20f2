"""Ranking a corpus that has caught up, and making its hits into what the caller gets.

`best_memories` shows the whole ranking in order: score the matches, follow their links, lift the
latest word, and fill the page.
"""

from functools import partial
from typing import Any, NamedTuple

from logmem.search.indexes import Cached
from logmem.search.matrix import Matrix, Vectors
from logmem_projections.errors import InvalidInput
from logmem_projections.fold.projector import Projector
from logmem_projections.query.search import Search
from logmem_projections.query.store_items import SearchItems
from logmem_projections.rows.keys import micros
from logmem_projections.rows.types import Entry, Item, unpack_item
from logmem_projections.search.following import Steps
from logmem_projections.search.highlighting import best_passage
from logmem_projections.search.index import CITES, NEVER, STATES, Index
from logmem_projections.search.latest import Nearness, lift_latest
from logmem_projections.search.links import follow_links
from logmem_projections.search.passages import WHOLE_CHARACTERS, passages_of
from logmem_projections.search.query import Query
from logmem_projections.search.ranking import Ranker, highest, rank
from logmem_projections.search.scoring import Scorer
from logmem_projections.search.segment import Floats
from logmem_projections.search.selection import MemorySelection
from logmem_projections.search.store_corpus import StoreSelection
from logmem_projections.search.text import searched_text

# Up to this many documents times words, ranking takes a few milliseconds at most.
_BRIEF_CELLS = 400_000
_BRIEF_CHARACTERS = 200_000
_BRIEF_EXPLANATIONS = 256
_FROM_ITS_TEXT = ("keywords", "meaning", "exact")
# How many results the user's reranker is given.
_LEAST_CANDIDATES = 50
_CANDIDATES_PER_RESULT = 2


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
    likeness, nearness = yield from _by_meaning(index, query, meaning)
    scorer = Scorer(index, query, likeness, half_life, search.min_score or 0.0, _end(search))
    selection = MemorySelection(search, query.now, broad=query.is_chatty)
    if query.is_sentence or index.traits & CITES:
        with core.rows.read() as txn:
            follow_links(scorer, txn, partial(selection.valid, txn))
    if index.traits & STATES:
        lift_latest(scorer, selection.allowed(index, None), nearness)
    hits = yield from rank(index, core, scorer.best, selection, search.limit)
    hits.sort(key=lambda hit: -hit.score)
    for start in range(0, len(hits) if search.explain else 0, _BRIEF_EXPLANATIONS):
        if start:
            yield
        some = hits[start : start + _BRIEF_EXPLANATIONS]
        with core.rows.read() as txn:
            for hit, parts in zip(some, scorer.explain([hit.number for hit in some]), strict=True):
                matched_row = txn.get(index.keys[hit.number]) if hit.result.key else None
                if matched_row and unpack_item(matched_row).content != hit.result.content:
                    # The result does not hold these words: another version of its fact does.
                    parts["other_version"] = sum(parts.pop(name, 0.0) for name in _FROM_ITS_TEXT)
                hit.result.explanation = parts
    long_ones, room = [], _BRIEF_CHARACTERS
    for hit in hits:
        hit.result.score = hit.score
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
        likeness, _ = yield from _by_meaning(index, query, meaning)
        best = Scorer(index, query, likeness, None, 0.0).best
    hits = yield from rank(index, core, best, StoreSelection(search, query.now), search.limit)
    return [(hit.result, hit.score) for hit in hits]


def _by_meaning(
    index: Index, query: Query, meaning: Meaning | None
) -> Steps[tuple[Floats | None, Nearness | None]]:
    """Each document's likeness to the query, and a way to compare documents with each other."""
    if index.size * len(query.clauses) > _BRIEF_CELLS:
        yield
    if meaning is None:
        return None, None
    likeness, mean = meaning.matrix.likeness(index, meaning.query)
    return likeness, partial(meaning.matrix.nearness, mean) if query.clauses else None


def _end(search: Search) -> int:
    """The first moment that the search does not see, in microseconds."""
    as_of, until = search.filter.as_of, search.filter.until
    return min(micros(as_of) + 1 if as_of else NEVER, micros(until) if until else NEVER)


def candidates_for(limit: int | None) -> int | None:
    return limit and max(_LEAST_CANDIDATES, _CANDIDATES_PER_RESULT * limit)


def reranked(items: list[Item], answer: Any) -> list[Item]:
    """Best first by the reranker's scores. Equals keep their order."""
    scores = _checked(answer, len(items))
    for item, score in zip(items, scores, strict=True):
        if item.explanation is not None:
            item.explanation["reranker"] = score - (item.score or 0.0)
        item.score = score
    return sorted(items, key=lambda item: -(item.score or 0.0))


def _checked(answer: Any, count: int) -> list[float]:
    try:
        scores = [float(score) for score in answer]
    except (TypeError, ValueError, OverflowError):
        scores = []
    if len(scores) != count:
        raise InvalidInput(f"the reranker must return one number for each of the {count} items")
    if not all(0 <= score <= 1 for score in scores):
        raise InvalidInput(
            "the reranker returned a score outside 0 to 1; pass a model's logits through a sigmoid"
        )
    return scores
