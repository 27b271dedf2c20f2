"""Filling a page of results without scoring or reading every match.

The best few matches are scored, and read from the core in order until enough have passed. If too
few do, there is another round with more, so a page is full whenever enough memories match.
"""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from logmem_projections.fold.projector import Projector
from logmem_projections.search.following import Steps
from logmem_projections.search.index import FACT, Index
from logmem_projections.search.scoring import Scored, best_first
from logmem_projections.search.segment import Mask, Numbers
from logmem_projections.search.selection import Selection

_T = TypeVar("_T")
# Given how many matches to begin from, which documents are allowed, and whether one version of a
# fact may stand for all.
Ranker = Callable[[int, Mask | None, bool], Scored]

_SEEDS = 20
_GROWTH = 8
_BRIEF_READS = 128
_STEP_READS = 1024
_KEPT_VERDICTS = 16


class Hit(Struct, Generic[_T]):
    """`number` is the document that matched."""

    number: int
    score: float
    result: _T


def rank(
    index: Index, core: Projector, best: Ranker, selection: Selection[_T], limit: int | None
) -> Steps[list[Hit[_T]]]:
    limit = len(index.numbers) if limit is None else min(limit, len(index.numbers))
    count, rejected = max(_SEEDS, 2 * limit), 0
    results: dict[int, _T | None] = {}
    one_per_fact = index.redirects
    while True:
        if count > _BRIEF_READS:
            yield
        verdicts = None
        if selection.where and (rejected > _BRIEF_READS or repr(selection.where) in index.verdicts):
            verdicts = yield from _verdicts(index, core, selection)
        scored = best(count, selection.allowed(index, verdicts), one_per_fact)
        page: dict[Hashable, Hit[_T]] = {}
        for start in range(0, len(scored.numbers), _BRIEF_READS):
            if start:
                yield
            with core.rows.read() as txn:
                for place in range(start, min(start + _BRIEF_READS, len(scored.numbers))):
                    if (number := scored.numbers[place]) not in results:
                        results[number] = selection.result(txn, index.keys[number])
                        rejected += results[number] is None
                    if (result := results[number]) is not None:
                        hit = Hit(number, scored.scores[place], result)
                        first = page.setdefault(selection.identity(result), hit)
                        if first is not hit and selection.prefers(result, first.result):
                            first.result = result
                        if len(page) == limit:
                            break
            if len(page) == limit:
                break
        if one_per_fact and any(index.table[FACT, n] for n, r in results.items() if r is None):
            one_per_fact = False  # That version may be withdrawn, while another still leads on.
        elif scored.complete or len(page) == limit:
            return list(page.values())
        else:
            count *= _GROWTH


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
