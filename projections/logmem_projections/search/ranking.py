"""Choosing the best memories without scoring them all.

The best direct matches are seeds. They and the turns around them are scored in full, and then
read from the core in order until enough have passed the filters. If too few do, there is another
round with more seeds, so a page is full whenever enough memories match.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from datetime import datetime

from msgspec import Struct

from logmem_projections.fold.memories import is_alive
from logmem_projections.format.events import Scope
from logmem_projections.query.recall import Filter
from logmem_projections.rows import keys
from logmem_projections.rows.types import Item, scope_of, unpack_item
from logmem_projections.search import layout, matching
from logmem_projections.search.layout import Snapshot, Table
from logmem_projections.search.query import Query
from logmem_projections.search.scoring import Decay, Meaning, Scorer
from logmem_projections.storage.scans import Budget

_SEEDS = 20
# Every turn has some likeness to lend, so a good result lies further from the best matches.
_SEEDS_WITH_MEANING = 48
_ROWS_PER_SEED = 4
_GROWTH = 8


class Request(Struct, gc=False):
    """`half_life` is in seconds."""

    scope: Scope
    query: Query
    wanted: Filter
    limit: int | None
    now: datetime
    min_score: float = 0.0
    half_life: float | None = None
    context: bool = True
    explain: bool = False


def rank(
    snapshot: Snapshot, request: Request, meaning: Meaning | None, budget: Budget
) -> list[Item]:
    core, txn, index, head, table = snapshot
    half_life = request.half_life
    scorer = Scorer(
        table,
        matching.match(txn, index, head, request.query, budget),
        meaning,
        asks_when=request.query.asks_when,
        context=request.context,
        rated=head.rated > 0,
        decay=Decay(keys.micros(request.now), half_life * 1e6) if half_life else None,
    )
    items: dict[int, Item | None] = {}

    def admitted(slot: int) -> Item | None:
        if slot not in items:
            budget.spend(2)
            row = core.get(layout.memory_key(txn, index, slot))
            item = None if row is None else unpack_item(row)
            items[slot] = item if item and _admits(request, item) else None
        return items[slot]

    limit = head.live if request.limit is None else request.limit
    count = max(_SEEDS if meaning is None else _SEEDS_WITH_MEANING, 2 * limit)
    while True:
        direct = scorer.direct(count)
        seeds = _best(direct, count, table)
        budget.spend(_ROWS_PER_SEED * len(seeds))
        evidence = scorer.evidence(seeds)
        last_round = len(direct) < count or count >= head.live
        # Below this, a memory that is not yet a seed might do better.
        floor = 0.0 if last_round else direct[seeds[-1]]
        page = _page(scorer, evidence, table, admitted, floor, limit, request)
        if last_round or len(page) == limit or scorer.score(4 * floor) < request.min_score:
            return page
        count *= _GROWTH


def _page(
    scorer: Scorer,
    evidence: dict[int, float],
    table: Table,
    admitted: Callable[[int], Item | None],
    floor: float,
    limit: int,
    request: Request,
) -> list[Item]:
    page: list[Item] = []
    for slot in _in_order(evidence, limit, table):
        score = scorer.score(evidence[slot])
        if evidence[slot] < floor or score < request.min_score:
            break
        if item := admitted(slot):
            item.score = score
            if request.explain:
                item.explanation = scorer.explain(slot)
            page.append(item)
            if len(page) == limit:
                break
    return page


def _in_order(values: dict[int, float], expected: int, table: Table) -> Iterator[int]:
    """Sorts the rest only if more than `expected` are taken."""
    yield from _best(values, expected, table)
    yield from _best(values, len(values), table)[expected:]


def _best(values: dict[int, float], count: int, table: Table) -> list[int]:
    """Best first. Equals go newest first, whichever slots this host happened to give them."""
    slots = sorted(values, key=values.__getitem__, reverse=True)
    if len(slots) > count:
        least = values[slots[count - 1]]
        del slots[bisect_right(slots, -least, count, key=lambda slot: -values[slot]) :]
    for column in (table.place, table.time, values):
        slots.sort(key=column.__getitem__, reverse=True)
    return slots[:count]


def _admits(request: Request, item: Item) -> bool:
    return (
        is_alive(item, request.now)
        and request.wanted.admits(item)
        and request.scope.covers(scope_of(item))
    )
