"""Recall across shards. Memories go by time, then by shard, then as their own shard has them.

A conversation that lies in one shard keeps the order of its log. One that several share has no
such order, so it is read whole and goes by time too.
"""

from collections.abc import Iterable, Sequence
from datetime import datetime
from heapq import merge
from itertools import chain, islice
from operator import attrgetter
from typing import TypeVar

from msgspec.structs import replace

from logmem.engine.options import Consistency
from logmem.shards.parts import Parts
from logmem_projections.errors import LogMismatch
from logmem_projections.format.routing import memory_partition
from logmem_projections.query.base import Read
from logmem_projections.query.filters import Filter
from logmem_projections.query.lookups import GetExact
from logmem_projections.query.recall import Recent, Selection, first_of_each
from logmem_projections.query.search import Search
from logmem_projections.rows.types import Item, scope_of

_T = TypeVar("_T")

_LAST_PARTITION, _LAST_OFFSET = 1023, 2**63 - 1


async def recent(
    parts: Parts, numbers: Sequence[int], read: Recent, consistency: Consistency | None
) -> list[Item]:
    async def ask(read: Recent, numbers: Sequence[int]) -> list[list[Item]]:
        return await parts.on_each(
            numbers,
            lambda number, part: part.read(
                replace(read, filter=_seen_from(parts, number, read.filter)), consistency
            ),
        )

    def place(item: Item) -> tuple[datetime, int, int, int]:
        return item.at, parts.home_of(scope_of(item)), item.partition, item.offset

    wanted = read.filter
    bounds = [bound for bound in (wanted.before, wanted.after) if bound]
    unbounded = replace(read, filter=replace(wanted, before=None, after=None))
    distinct = isinstance(read, Selection) and read.distinct
    by_feedback = isinstance(read, Selection) and read.by_feedback
    # Which memory of a content is the newest cannot be told from within a page.
    needs_all = distinct and bool(bounds or read.oldest_first or by_feedback)

    is_shared = read.scope.conversation is not None and read.scope.user is None
    if is_shared:
        pages = await ask(replace(unbounded, limit=1) if bounds else read, numbers)
        holders = {number for number, page in zip(numbers, pages, strict=True) if page}
        numbers = sorted(holders | {place(bound)[1] for bound in bounds})
        if len(numbers) <= 1:
            return [*chain.from_iterable(await ask(read, numbers) if bounds else pages)]

    items: Iterable[Item]
    if is_shared or needs_all:
        whole = replace(unbounded, limit=None, oldest_first=False)
        if isinstance(whole, Selection):
            whole = replace(whole, distinct=False, by_feedback=False)
        items = sorted(chain.from_iterable(await ask(whole, numbers)), key=place, reverse=True)
        items = [
            item
            for item in (first_of_each(iter(items)) if distinct else items)
            if (wanted.before is None or place(item) < place(wanted.before))
            and (wanted.after is None or place(item) > place(wanted.after))
        ]
        items = reversed(items) if read.oldest_first else items
    elif by_feedback:
        found = chain.from_iterable(await ask(read, numbers))
        items = sorted(found, key=place, reverse=not read.oldest_first)
    else:
        items = merge(*await ask(read, numbers), key=place, reverse=not read.oldest_first)
        items = first_of_each(items) if distinct else items
    if by_feedback:
        items = sorted(items, key=attrgetter("feedback"), reverse=True)
    return list(islice(items, read.limit))


async def ranked(
    parts: Parts, numbers: Sequence[int], search: Search, consistency: Consistency | None
) -> list[Item]:
    """Each shard scores its own memories, by how rare the words are among those."""
    pages = await parts.on_each(numbers, lambda _, part: part.read(search, consistency))
    items = merge(*pages, key=lambda item: (item.score or 0.0, item.at), reverse=True)
    return list(islice(first_of_each(items) if search.distinct else items, search.limit))


async def with_own_bounds(parts: Parts, read: Recent, consistency: Consistency | None) -> Recent:
    """A reshard moves every memory, so a page's bounds are looked up again by their ids."""

    async def own(bound: Item | None) -> Item | None:
        if bound is None or not bound.id:  # A server's cursor has no id, and names its own log.
            return bound
        scope = scope_of(bound)

        async def ask(query: Read[_T]) -> _T:
            return await parts.on(parts.home_of(scope), lambda s: s.read(query, consistency))

        stored = (await ask(GetExact(scope, [bound.id]))).get(bound.id)
        if stored is not None and stored.at == bound.at:
            return replace(bound, partition=stored.partition, offset=stored.offset)
        # It has been forgotten since. Its place stands if the memories beside it agree on its time.
        earlier = await ask(Recent(scope, Filter(before=bound), 1))
        later = await ask(Recent(scope, Filter(after=bound), 1, oldest_first=True))
        is_in_order = all(i.at <= bound.at for i in earlier) and all(
            i.at >= bound.at for i in later
        )
        if is_in_order and bound.partition == memory_partition(
            scope, parts.cache.control.partitions
        ):
            return bound
        raise LogMismatch(
            f"the memory {bound.id!r:.80} is gone, and its place is not one in this log, as after "
            "a reshard; page from one that recall returns now"
        )

    wanted = read.filter
    bounds = {"before": await own(wanted.before), "after": await own(wanted.after)}
    return replace(read, filter=replace(wanted, **bounds))


def _seen_from(parts: Parts, number: int, wanted: Filter) -> Filter:
    """A bound from another shard falls before or after all of this one's that have its time."""

    def moved(bound: Item | None) -> Item | None:
        if bound is None or (home := parts.home_of(scope_of(bound))) == number:
            return bound
        # Offset 0 of partition 0 holds the log's header, so it comes before every memory.
        if home < number:
            return replace(bound, partition=0, offset=0)
        return replace(bound, partition=_LAST_PARTITION, offset=_LAST_OFFSET)

    if wanted.before is None and wanted.after is None:
        return wanted
    return replace(wanted, before=moved(wanted.before), after=moved(wanted.after))
