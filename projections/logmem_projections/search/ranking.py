"""Filling a page of results without scoring or reading every match.

The best few matches are scored, and read from the core in order until enough have passed. If too
few do, there is another round with more, so a page is full whenever enough memories match.

A page is not spent on one conversation or on near-duplicates: each further result of the same sort
needs a higher score to win a place. That decides only which results are on the page. Their scores
stay as they are, so a page with room for every match has them all.
"""

from collections.abc import Callable, Hashable, Iterator
from heapq import heappop, heappush
from itertools import islice
from math import log1p
from typing import Any, Generic, TypeVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from logmem_projections.fold.projector import Projector
from logmem_projections.search.following import Steps
from logmem_projections.search.index import FACT, LENGTH, REDIRECTS, SKETCH, THREAD, Index
from logmem_projections.search.order import best_first
from logmem_projections.search.scoring import Scored
from logmem_projections.search.segment import Mask, Numbers
from logmem_projections.search.selection import Selection

_T = TypeVar("_T")
# Given how many matches to begin from, which documents are allowed, and whether one version of a
# fact may stand for all.
Ranker = Callable[[int, Mask | None, bool], Scored]

SEEDS = 20
BROAD_SEEDS = 5
_GROWTH = 8
_BRIEF_READS = 128
_STEP_READS = 1024
_KEPT_VERDICTS = 16

# What is left of a result's claim to a place, for each result on the page that is of its
# conversation or is nearly its text. A claim never falls below a share of itself.
SAME_CONVERSATION, LEAST_FOR_CONVERSATION = 0.6, 0.25
# For a question, one conversation may have this share of the page before that begins.
FREE_SHARE = 0.8
NEAR_DUPLICATE, _LEAST_FOR_DUPLICATE = 0.6, 0.1
# Near-duplicates differ in at most one word for each two that they have, and in at most this many.
_MOST_DIFFERENCES = 12
# They have nearly the same scores, so only the latest few results are compared.
_COMPARED = 12
# When this share of a page is of one sort, there is another round without that sort.
CROWDED = 0.9
_CROWDS = 3


class Hit(Struct, Generic[_T]):
    """`number` is the document that matched."""

    number: int
    score: float
    result: _T


class _Page(Generic[_T]):
    """The hits so far, and how many there are of each conversation and of each sort of text."""

    def __init__(self, index: Index, selection: Selection[_T], limit: int) -> None:
        self._index, self._selection, self._limit = index, selection, limit
        # A question's answer lies in the turns around a match. A chatty turn has many subjects.
        self._free = 1 if selection.broad else max(FREE_SHARE * limit, 1)
        self.hits: dict[Hashable, Hit[_T]] = {}
        self._threads: dict[int, int] = {}
        self._sketches: dict[int, int] = {}
        self._leeway: dict[int, int] = {}

    def places(self, scored: Scored) -> Iterator[tuple[int, float]]:
        """The documents and their scores, in the order of their claims as the page fills."""
        numbers, scores, _ = scored
        if not self._selection.varied or len(numbers) <= self._limit:
            yield from zip(numbers, scores, strict=True)
            return
        item, hits, free = self._index.table.item, self.hits, self._free
        threads, sketches = self._threads, self._sketches
        # Scores crowd together near 1, so claims are weighed by the evidence behind them.
        waiting = [(log1p(1e-15 - score), place) for place, score in enumerate(scores)]
        while waiting:
            last_claim, place = heappop(waiting)
            number, share = numbers[place], 1.0
            thread, sketch = item(THREAD, number), item(SKETCH, number)
            if sketch not in sketches:
                sketch = self._sort_of(sketch, item(LENGTH, number))
            if (together := threads.get(thread, 0)) >= free:
                share = max(SAME_CONVERSATION ** (together - free + 1), LEAST_FOR_CONVERSATION)
            if alike := sketches.get(sketch, 0):
                share *= max(NEAR_DUPLICATE**alike, _LEAST_FOR_DUPLICATE)
            if share < 1 and (claim := share * log1p(1e-15 - scores[place])) > last_claim:
                heappush(waiting, (claim, place))
                continue
            taken = len(hits)
            yield number, scores[place]
            if len(hits) > taken:
                threads[thread], sketches[sketch] = together + 1, alike + 1

    def add(self, hit: Hit[_T]) -> None:
        first = self.hits.setdefault(self._selection.identity(hit.result), hit)
        if first is not hit and self._selection.prefers(hit.result, first.result):
            first.result = hit.result

    def crowd(self) -> Mask | None:
        """The documents of the sort that has taken most of the page, if one has."""
        most = max(CROWDED * self._limit, 2)
        many = min(most, max(self._limit // _CROWDS, 3))
        for sketch, count in self._sketches.items():
            if count >= many:
                bits = np.unpackbits((self._index.column(SKETCH) ^ sketch).view(np.uint8))
                alike: Mask = bits.reshape(-1, 64).sum(axis=1) <= self._leeway[sketch]
                return alike
        for thread, count in self._threads.items():
            if count >= most:
                together: Mask = self._index.column(THREAD) == thread
                return together
        return None

    def _sort_of(self, sketch: int, length: int) -> int:
        """The sketch of the result on the page that this one nearly repeats, or else itself."""
        leeway = min(length // 2, _MOST_DIFFERENCES)
        for other in [*self._sketches][-_COMPARED:]:
            if (sketch ^ other).bit_count() <= leeway:
                return other
        self._leeway[sketch] = leeway
        return sketch


def rank(
    index: Index, core: Projector, best: Ranker, selection: Selection[_T], limit: int | None
) -> Steps[list[Hit[_T]]]:
    limit = len(index.numbers) if limit is None else min(limit, len(index.numbers))
    count, rejected = max(SEEDS, (BROAD_SEEDS if selection.broad else 2) * limit), 0
    results: dict[int, _T | None] = {}
    one_per_fact = bool(index.traits & REDIRECTS)
    crowds: list[Mask] = []
    while True:
        if count > _BRIEF_READS:
            yield
        if not crowds:
            verdicts, where = None, selection.where
            if where and (rejected > _BRIEF_READS or repr(where) in index.verdicts):
                verdicts = yield from _verdicts(index, core, selection)
            allowed = selection.allowed(index, verdicts)
            scored = best(count, allowed, one_per_fact)
        page = _Page(index, selection, limit)
        places, read = page.places(scored), _BRIEF_READS
        while read == _BRIEF_READS and len(page.hits) < limit:
            with core.rows.read() as txn:
                read = 0
                for number, score in islice(places, _BRIEF_READS):
                    if len(page.hits) == limit:
                        break
                    if number not in results:
                        results[number] = selection.result(txn, index.keys[number])
                        rejected += results[number] is None
                    if (result := results[number]) is not None:
                        page.add(Hit(number, score, result))
                    read += 1
            if read == _BRIEF_READS:
                yield
        if one_per_fact and any(index.table[FACT, n] for n, r in results.items() if r is None):
            one_per_fact = False  # That version may be withdrawn, while another still leads on.
            crowds = []
        elif not (scored.complete or len(page.hits) == limit):
            count, crowds = count * _GROWTH, []
        elif scored.complete or len(crowds) == _CROWDS or (crowd := page.crowd()) is None:
            return list(page.hits.values())
        else:
            crowds.append(crowd)
            rest = index.live[: index.size] if allowed is None else allowed
            rest = rest & ~np.logical_or.reduce(crowds)
            more = best(count, rest, one_per_fact) if rest.any() else Scored([], [], True)
            known = dict(zip(scored.numbers, scored.scores, strict=True))
            if known.keys() >= set(more.numbers):
                return list(page.hits.values())
            known = known | dict(zip(more.numbers, more.scores, strict=True))
            numbers = sorted(known, key=known.__getitem__, reverse=True)
            scored = Scored(numbers, [known[number] for number in numbers], more.complete)


def highest(
    index: Index, numbers: Numbers, values: NDArray[Any], count: int, allowed: Mask | None, _: bool
) -> Scored:
    """A `Ranker` for documents that have their scores already."""
    if allowed is not None:
        numbers, values = numbers[allowed[numbers]], values[allowed[numbers]]
    if not (complete := len(numbers) <= count):
        best = values >= np.partition(values, -count)[-count]
        numbers, values = numbers[best], values[best]
    order = best_first(index, numbers, values)
    return Scored(numbers[order].tolist(), values[order].tolist(), complete)


def _verdicts(index: Index, core: Projector, selection: Selection[Any]) -> Steps[Mask]:
    """Which documents pass a condition that few do. Each is read once, since none changes."""
    name = repr(selection.where)
    verdicts = index.verdicts.pop(name, np.zeros(1, np.bool_))
    while len(verdicts) < index.size:
        keys = index.keys[len(verdicts) : len(verdicts) + _STEP_READS]
        if len(keys) > _BRIEF_READS:
            yield
        with core.rows.read() as txn:
            rows = [txn.get(key) if key else None for key in keys]
        # A row is also missing while the core is rebuilt, so that is no verdict against it.
        verdicts = np.append(verdicts, [row is None or selection.passes(row) for row in rows])
    index.verdicts[name] = verdicts
    if len(index.verdicts) > _KEPT_VERDICTS:
        del index.verdicts[next(iter(index.verdicts))]
    return verdicts
