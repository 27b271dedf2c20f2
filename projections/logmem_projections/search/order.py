"""Picking the best of some documents by their values, alike in every process."""

import numpy as np

from logmem_projections.search.index import GROUP, PLACE, TIME, Index
from logmem_projections.search.segment import Floats, Numbers


def best_versions(index: Index, hits: Numbers, estimates: Floats) -> tuple[Numbers, Floats]:
    """Of each fact, only the version that matches best, since all lead to one result."""
    groups = index.table[GROUP].take(hits)
    most, winners = np.zeros(index.size), np.zeros(index.size, np.int64)
    np.maximum.at(most, groups, estimates)
    best = estimates == most.take(groups)
    winners[groups[best]] = hits[best]
    return winners[won := winners > 0], most[won]


def best_few(index: Index, hits: Numbers, values: Floats, count: int) -> tuple[Numbers, Floats]:
    """The `count` with the highest values, in no order."""
    if len(hits) <= count:
        return hits, values
    ordered = values.copy()
    ordered.partition(-count)
    best = (values >= ordered[-count]).nonzero()[0]
    if len(best) > count:
        best = best[best_first(index, hits[best], values[best])[:count]]
    return hits[best], values[best]


def best_first(index: Index, numbers: Numbers, values: Floats) -> Numbers:
    """Equals go newest first, whichever numbers this process happened to give them."""
    table = index.table
    return np.lexsort((table[PLACE].take(numbers), table[TIME].take(numbers), values))[::-1]
