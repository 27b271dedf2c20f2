"""Reading memories in order. Filters apply before the limit, and expiry is judged as of `now`."""

from collections.abc import Callable, Iterator
from datetime import datetime
from functools import lru_cache, partial
from heapq import merge, nlargest
from itertools import chain, islice
from operator import attrgetter

from msgspec import DecodeError
from msgspec.structs import replace

from logmem_projections.fold import activity, memories, versions
from logmem_projections.format.events import Scope
from logmem_projections.query.base import Now, Read
from logmem_projections.query.facts import Current
from logmem_projections.query.filters import EVERYTHING, Filter
from logmem_projections.rows import keys
from logmem_projections.rows.keys import OFFSET, PAST, TIMED_POSITION
from logmem_projections.rows.types import Item, damaged, raw_unpacker, scope_of, unpack_item
from logmem_projections.storage.scans import (
    Budget,
    Masked,
    Transaction,
    rows_between,
    rows_under,
    streams,
)

# Which table a walk is in, and the last key that it read there.
Resume = tuple[int, bytes]
_Rows = Iterator[tuple[bytes, bytes]]

# Where, from its end, a key's stream stops and its place in the order begins.
_ORDERED, _TIMED = -OFFSET.size, -TIMED_POSITION.size

_decode_item = raw_unpacker(Item)
_index_for = lru_cache(maxsize=16384)(memories.index_for)


class Recent(Read[list[Item]]):
    """In one conversation, in log order. Wider, by each memory's time, then its position."""

    filter: Filter
    limit: int | None
    oldest_first: bool = False

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[Item]:
        scope, limit = self.scope, self.limit
        if self.filter is EVERYTHING and limit and limit < budget.left and not self.oldest_first:
            found = _newest_if_plain(txn, scope, limit, now)
            if found is not None:
                return found
        return list(
            islice(in_order(txn, scope, self.filter, self.oldest_first, now, budget), limit)
        )


class Selection(Recent):
    """As `Recent`, over `shared` scopes' own memories too, one for each content, or by feedback."""

    shared: tuple[Scope, ...] = ()
    distinct: bool = False
    by_feedback: bool = False

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[Item]:
        # Which memory of a content is the newest cannot be told from within a page.
        wanted = replace(self.filter, before=None, after=None) if self.distinct else self.filter
        forwards = self.oldest_first and not self.distinct
        walks = []
        for scope in (self.scope, *{each for each in self.shared if not self.scope.covers(each)}):
            is_own = scope is self.scope
            walk = in_order(txn, scope, wanted, forwards, now, budget, across=is_own)
            walk = walk if is_own else _exactly_in(scope, walk)
            best_few = self.limit if self.by_feedback and not self.distinct else None
            if best_few and wanted.keyed and _is_indexed(txn, scope, wanted):
                # Only the rated facts, and the first few of the others, can be among the best.
                rated = _rated(txn, scope, wanted, now(), budget, across=is_own)
                unrated = (item for item in walk if not item.feedback)
                few = [
                    *(rated if is_own else _exactly_in(scope, rated)),
                    *islice(unrated, best_few),
                ]
                walk = iter(sorted(few, key=partial(_place, scope), reverse=not forwards))
            walks.append(walk)
        items: Iterator[Item] = merge(*walks, key=attrgetter("at"), reverse=not forwards)
        if self.distinct:
            low, high = _bounds(self.scope, self.filter)
            items = (i for i in first_of_each(items) if low <= _place(self.scope, i) < high)
            items = reversed(list(items)) if self.oldest_first else items
        if self.by_feedback:
            return nlargest(self.limit or 2**62, items, key=attrgetter("feedback"))[: self.limit]
        return list(islice(items, self.limit))


class Count(Read[int]):
    """With `every_version`, each `remember` of a key counts, whatever the filter says."""

    filter: Filter
    every_version: bool = False

    def run(self, txn: Transaction, now: Now, budget: Budget) -> int:
        wanted, scope = self.filter, self.scope
        if self.every_version and any(memories.assertions_in(txn, scope)):
            rows = budget.limit(memories.assertions_in(txn, scope))
            said = (versions.assertion_at(txn, place) for place, _ in rows)
            keyed = sum(
                a.digest != versions.RETIRED and not (a.expires and a.expires <= now())
                for a in said
            )
            return keyed + Count(scope, replace(wanted, keyed=False)).run(txn, now, budget)
        only_kinds = replace(wanted, kinds=None, except_kinds=()) == EVERYTHING
        if only_kinds and not any(due(txn, now())) and not any(memories.assertions_in(txn, scope)):
            listed = _of_wanted_kinds(partial(memories.streams_in, txn, scope), wanted, budget)
            walks = (rows_between(txn, stream, stream + PAST) for stream in listed)
            return sum(1 for _ in budget.limit(chain.from_iterable(walks)))
        return sum(1 for _ in in_order(txn, scope, wanted, True, now, budget))


def in_order(
    txn: Transaction,
    scope: Scope,
    wanted: Filter,
    oldest_first: bool,
    now: Now,
    budget: Budget,
    *,
    across: bool = True,
) -> Iterator[Item]:
    """The wanted memories: those with no key, and each key's valid version. See `Current`."""
    across &= scope.conversation is None
    current = Current(txn, moment := now(), budget, wanted.as_of, across=across)
    if _is_indexed(txn, scope, wanted):
        return _listed(txn, scope, wanted, oldest_first, moment, budget, current)
    # The indexes list only what may be current once every clear is swept. So go key by key.
    (low, high), place = _bounds(scope, wanted), partial(_place, scope)
    valid = () if wanted.keyed is False else current.throughout(scope)
    facts = [item for item in valid if wanted.admits(item) and low <= place(item) < high]
    facts.sort(key=place, reverse=not oldest_first)
    if wanted.keyed:
        return iter(facts)
    others = _listed(
        txn, scope, replace(wanted, keyed=False), oldest_first, moment, budget, current
    )
    return merge(facts, others, key=place, reverse=not oldest_first)


def first_of_each(items: Iterator[Item]) -> Iterator[Item]:
    """Of each content."""
    seen: set[bytes] = set()
    for item in items:
        if (digest := versions.digest_of(item.content)) not in seen:
            seen.add(digest)
            yield item


def walk(
    txn: Transaction, scope: Scope, after: Resume, most: int
) -> tuple[list[Item], Resume | None]:
    """A page of a scope's stored memories, dead and superseded too, and where the next starts."""
    table, last = after
    if table == 0:
        page = list(islice(memories.entries_in(txn, scope, None, last), most))
        items = (unpack_item(row if scope.conversation else txn.get(row, b"")) for _, row in page)
        # Keyed ones come from their own table, since the indexes may change between pages.
        return [item for item in items if not item.key], (0, page[-1][0]) if page else (1, b"")
    page = list(islice(memories.assertions_in(txn, scope, last), most))
    return [memories.item_at(txn, key) for _, key in page], (1, page[-1][0]) if page else None


def due(txn: Transaction, now: datetime) -> Iterator[bytes]:
    """The keys of the memories and named values that have expired, and are still stored."""
    end = keys.EXPIRING + keys.time_key(now) + PAST
    for key, _ in rows_under(txn, keys.EXPIRING):
        if key > end:
            return
        yield key[len(keys.EXPIRING) + OFFSET.size :]


def _is_indexed(txn: Transaction, scope: Scope, wanted: Filter) -> bool:
    """Whether an index lists what is wanted in order. One conversation's facts have no index."""
    of_one_conversation = wanted.keyed and scope.conversation is not None
    return wanted.as_of is None and not of_one_conversation and not isinstance(txn, Masked)


def _rated(
    txn: Transaction, scope: Scope, wanted: Filter, now: datetime, budget: Budget, *, across: bool
) -> Iterator[Item]:
    """The wanted facts that have feedback. It may have been given to any of their repeats."""
    current, (low, high) = Current(txn, now, budget, across=across), _bounds(scope, wanted)
    rows = _rows_in_order(txn, scope, EVERYTHING, True, budget, keys.RATED)
    valid = filter(None, (current.of(memories.item_at(txn, key)) for _, key in rows))
    for place, item in {_place(scope, item): item for item in valid}.items():
        if item.feedback and wanted.admits(item) and low <= place < high:
            yield item


def _exactly_in(scope: Scope, items: Iterator[Item]) -> Iterator[Item]:
    return (item for item in items if scope_of(item) == scope)


def _listed(
    txn: Transaction,
    scope: Scope,
    wanted: Filter,
    oldest_first: bool,
    now: datetime,
    budget: Budget,
    current: Current,
) -> Iterator[Item]:
    clustered = scope.conversation is not None
    timed = clustered and (wanted.since or wanted.until)
    filtered = timed or wanted.where or wanted.as_of or wanted.keyed is False
    table = keys.KEYED if wanted.keyed else b""
    for _, row in _rows_in_order(txn, scope, wanted, oldest_first, budget, table):
        item = unpack_item(row if clustered else txn.get(row, b""))
        if (item.expires is None or item.expires > now) and (not filtered or wanted.admits(item)):
            if item.key is None:
                yield item
            elif (version := current.of(item)) and _place(scope, version) == _place(scope, item):
                yield version


def _newest_if_plain(txn: Transaction, scope: Scope, limit: int, now: Now) -> list[Item] | None:
    """The most common read, with no Python call for each row. None where it would be wrong.

    Most scopes have one agent and one kind, and two seeks show that there is nothing to merge.
    """
    prefix, pattern = _index_for(scope, None)
    cursor, clustered = txn.cursor(), scope.conversation is not None
    if any(pattern) or isinstance(txn, Masked) or not cursor.set_range(prefix):
        return None
    if scope.user is None and scope.is_whole_namespace():
        active = keys.ACTIVITY + keys.tokens(scope).namespace
        if any(rows_between(txn, active, active + PAST)):
            return None
    stream = cursor.key()[: _ORDERED if clustered else _TIMED]
    placed = cursor.prev() if cursor.set_range(prefix + PAST) else cursor.last()
    if not (placed and stream.startswith(prefix) and cursor.key().startswith(stream)):
        return None
    found: list[Item] = []
    try:
        for key, row in islice(cursor.iterprev(), limit):
            if key < stream:
                break
            item = _decode_item(row if clustered else txn.get(row, b""))
            if item.key is not None or (item.expires is not None and item.expires <= now()):
                return None
            found.append(item)
    except (DecodeError, UnicodeError):
        raise damaged() from None
    return found


def _rows_in_order(
    txn: Transaction,
    scope: Scope,
    wanted: Filter,
    oldest_first: bool,
    budget: Budget,
    table: bytes = b"",
) -> _Rows:
    """`table` is KEYED or RATED, to walk only those of the scope's memories."""
    low, high = (b"", PAST) if wanted is EVERYTHING else _bounds(scope, wanted)

    def streams_of(kind: str | None) -> Iterator[bytes]:
        prefix, pattern = _index_for(scope, kind)
        yield from streams(txn.cursor(), table + prefix, pattern)
        if scope.is_whole_namespace() and not table:
            active = keys.ACTIVITY + keys.tokens(scope).namespace
            yield from streams(txn.cursor(), active, (None if kind is None else keys.token(kind),))

    walks = [
        activity.entries(txn, stream, low, high, oldest_first, budget)
        if stream.startswith(keys.ACTIVITY)
        else rows_between(txn, stream + low, stream + high, oldest_first)
        for stream in _of_wanted_kinds(streams_of, wanted, budget, table)
    ]
    if len(walks) == 1:
        return budget.limit(walks[0])
    place = _ORDERED if scope.conversation else _TIMED
    return budget.limit(merge(*walks, key=lambda row: row[0][place:], reverse=not oldest_first))


def _of_wanted_kinds(
    streams_of: Callable[[str | None], Iterator[bytes]],
    wanted: Filter,
    budget: Budget,
    table: bytes = b"",
) -> Iterator[bytes]:
    unwanted = {keys.token(kind) for kind in wanted.except_kinds}
    for kind in (None,) if wanted.kinds is None else wanted.kinds:
        for stream in streams_of(kind):
            budget.spend(4)
            if not unwanted or keys.split_tokens(stream[len(table) :])[-1] not in unwanted:
                yield stream


def _bounds(scope: Scope, wanted: Filter) -> tuple[bytes, bytes]:
    """The first key suffix to include, and the first to leave out."""
    lows, highs = [b""], [PAST]
    if scope.conversation is None:
        lows += [keys.time_key(wanted.since)] if wanted.since else []
        highs += [keys.time_key(wanted.until)] if wanted.until else []
        highs += [keys.time_key(wanted.as_of) + PAST] if wanted.as_of else []
    lows += [_place(scope, wanted.after) + b"\x00"] if wanted.after else []
    highs += [_place(scope, wanted.before)] if wanted.before else []
    return max(lows), min(highs)


def _place(scope: Scope, item: Item) -> bytes:
    if scope.conversation is None:
        return TIMED_POSITION.pack(keys.micros(item.at), item.partition, item.offset)
    return OFFSET.pack(item.offset)
