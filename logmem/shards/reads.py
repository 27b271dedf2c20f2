"""Which shards each read asks, and how their answers become one."""

from collections.abc import Iterable, Sequence
from heapq import merge, nlargest
from itertools import chain, groupby, islice
from operator import attrgetter
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from logmem.engine.backend import History
from logmem.engine.options import Consistency
from logmem.logs.kafka.cluster import all_of
from logmem.shards import recalling, views
from logmem.shards.parts import Parts
from logmem_projections.errors import InvalidInput, NotFound, ScopeError
from logmem_projections.fold.usage import Usage
from logmem_projections.format.events import Scope, Source
from logmem_projections.format.routing import tenant_of
from logmem_projections.query.base import Read
from logmem_projections.query.conversations import NewestOfEach
from logmem_projections.query.entries import FetchEntry, ListEntries, ListReserved
from logmem_projections.query.entry_changes import EntriesSince
from logmem_projections.query.facts import VersionAt, Versions
from logmem_projections.query.idle import IdleMessages
from logmem_projections.query.key_count import KeyCount
from logmem_projections.query.lookups import (
    Assertions,
    Get,
    GetExact,
    ListFeedback,
    Matching,
    Relinked,
    ResolveSources,
    Target,
    ToForget,
    WholeFact,
    ambiguous,
)
from logmem_projections.query.progress import Bookmark, ClearedSince
from logmem_projections.query.recall import Count, Recent, Resume
from logmem_projections.query.receipts import GetReceipt, ListReceipts, Receipt, ReceiptEntries
from logmem_projections.query.related import Related
from logmem_projections.query.requests import Records, Repeats
from logmem_projections.query.retention import Overdue, WouldEnd
from logmem_projections.query.scopes import ListScopes, Owners
from logmem_projections.query.search import Search
from logmem_projections.query.store_items import FindItems, SearchItems
from logmem_projections.query.usage import LargestUsers, UsageOf
from logmem_projections.query.views import ViewRead
from logmem_projections.rows.types import Item

_T = TypeVar("_T")

# These show one exact scope, and nothing of those below it.
EXACT = frozenset(
    (
        *(FetchEntry, ListEntries, ListReserved, EntriesSince, FindItems),
        *(Versions, VersionAt, GetExact, ClearedSince, History, SearchItems, Repeats),
    )
)
# `Matching` walks two tables in each shard.
_TABLES = 2
_OWN_SOURCES = (
    "on a sharded log a source must be of the same user, or with no user, of the same agent or "
    "else conversation"
)


def check_sources(scope: Scope, sources: Iterable[Source]) -> None:
    """No fold sees two shards, so none could withdraw a memory whose source lay in another."""
    for source in sources:
        if tenant_of(source.scope) != tenant_of(scope):
            raise ScopeError(
                f"the source {source.id!r:.80} is another tenant's: {_OWN_SOURCES}; "
                "write from the source's own scope, or leave that source out"
            )


def shards_for(parts: Parts, scope: Scope, shared: Sequence[Scope]) -> Sequence[int]:
    covered = parts.covered_by(scope)
    return sorted({*covered, *map(parts.home_of, shared)}) if shared else covered


class Reads:
    """Answers one read by asking each shard that it covers, and merging their answers."""

    def __init__(self, parts: Parts, consistency: Consistency | None) -> None:
        self._parts = parts
        self._consistency = consistency

    async def answer(self, read: Read[Any]) -> Any:
        parts = self._parts
        numbers = shards_for(parts, read.scope, getattr(read, "shared", ()))
        if isinstance(read, Recent) and (read.filter.before or read.filter.after):
            read = await recalling.with_own_bounds(parts, read, self._consistency)
        match read:
            case ViewRead():
                return await views.read(parts, read, self._consistency)
            case Bookmark(wide=True):
                return tuple(chain.from_iterable(await self._each(range(parts.count), read)))
            case Bookmark():
                return await self._at_home(read)
            case Relinked():
                check_sources(read.scope, read.foreign)
                return await self._at_home(read)
            case Related():  # A memory's sources and dependents lie in its own shard.
                return await self._one(parts.home_of(read.target.scope), read)
            case ResolveSources():
                return await self._sources(read)
            case _ if len(numbers) == 1:
                return await self._one(numbers[0], read)
            case Recent():
                return await recalling.recent(parts, numbers, read, self._consistency)
            case Search():
                return await recalling.ranked(parts, numbers, read, self._consistency)
            case Records() | IdleMessages():
                lists: list[Any] = await self._each(numbers, cast(Read[Any], read))
                return [*chain.from_iterable(lists)]
            case WholeFact():
                answers = zip(*await self._each(numbers, read), strict=True)
                return tuple([*chain.from_iterable(lists)] for lists in answers)
            case WouldEnd():
                return _added_up(await self._each(numbers, read))
            case Count() | KeyCount():
                return sum(await self._each(numbers, read))
            case Get() | Assertions() | ListFeedback():
                return await self._the_one(read)
            case ToForget():
                return await self._to_forget(read)
            case Matching():
                return await self._walked(numbers, read)
            case GetReceipt():
                return await self._receipt(read)
            case ListReceipts():
                return read.newest_of([*chain.from_iterable(await self._each(numbers, read))])
            case ListScopes():
                names = (name for name, _ in groupby(merge(*await self._each(numbers, read))))
                return list(islice(names, read.limit))
            case Owners():
                return [*dict.fromkeys(chain.from_iterable(await self._each(numbers, read)))]
            case NewestOfEach():
                return _newest_of_each(await self._each(numbers, read))[: read.limit]
            case LargestUsers():
                return await self._largest(numbers, read)
        raise InvalidInput(f"{type(read).__name__} is no read of several shards")

    async def _one(self, number: int, read: Read[_T]) -> _T:
        return await self._parts.on(number, lambda part: part.read(read, self._consistency))

    async def _at_home(self, read: Read[_T]) -> _T:
        return await self._one(self._parts.home_of(read.scope), read)

    async def _each(self, numbers: Sequence[int], read: Read[_T]) -> list[_T]:
        return await self._parts.on_each(numbers, lambda _, p: p.read(read, self._consistency))

    def _holding(self, scope: Scope, targets: Sequence[Target]) -> Sequence[int]:
        """Return the shards that may hold a memory.

        A bare id may be in any shard that the scope covers, but a reference names its own scope.
        """
        exact = [target for target in targets if not isinstance(target, str)]
        if len(exact) < len(targets) or not all(scope.covers(each.scope) for each in exact):
            return self._parts.covered_by(scope)
        return sorted({self._parts.home_of(each.scope) for each in exact})

    async def _the_one(self, read: Get | Assertions | ListFeedback) -> Any:
        answers: list[Any] = await self._each(self._holding(read.scope, [read.target]), read)
        absent: Any = [] if isinstance(read, Assertions) else None
        found = [answer for answer in answers if answer != absent]
        if len(found) > 1:
            raise ambiguous(str(read.target))
        return found[0] if found else absent

    async def _to_forget(self, read: ToForget) -> tuple[list[Source], list[Source]]:
        answers = await self._each(self._holding(read.scope, read.targets), read)
        for name in (target for target in read.targets if isinstance(target, str)):
            if sum(any(each.id == name for each in alive) for alive, _ in answers) > 1:
                raise ambiguous(name)
        return [s for alive, _ in answers for s in alive], [s for _, old in answers for s in old]

    async def _walked(
        self, numbers: Sequence[int], read: Matching
    ) -> tuple[list[Source], Resume | None]:
        """Walk the shards one after another.

        The table number in the cursor also says which shard.
        """
        passed, table = divmod(read.after[0], _TABLES)
        if not 0 <= passed < len(numbers):
            raise InvalidInput("that is no place in this walk; make the call again")
        here = replace(read, after=(table, read.after[1]))
        found, resume = await self._one(numbers[passed], here)
        table, last = resume or (_TABLES, b"")
        is_over = resume is None and passed + 1 == len(numbers)
        return found, None if is_over else (passed * _TABLES + table, last)

    async def _sources(self, read: ResolveSources) -> list[Source]:
        exact = [each for each in read.targets if not isinstance(each, str)]
        check_sources(read.scope, (each for each in exact if read.scope.covers(each.scope)))
        try:
            found = await self._at_home(read)
        except NotFound as error:
            if read.scope.user is not None:
                raise
            raise NotFound(f"{error}; {_OWN_SOURCES}") from None
        check_sources(read.scope, found)
        return found

    async def _receipt(self, read: GetReceipt) -> Receipt | None:
        entry = read.only_one(await self._at_home(ReceiptEntries(read.scope, read.id, exact=True)))
        if entry is None:
            asked = ReceiptEntries(read.scope, read.id)
            below = await self._each(self._parts.covered_by(read.scope), asked)
            entry = read.only_one([*chain.from_iterable(below)])
        if entry is None:
            return None
        return read.shown(entry, await all_of([*map(self._the_one, read.lookups(entry))]))

    async def _largest(self, numbers: Sequence[int], read: LargestUsers) -> list[Usage]:
        """Merge the shards' usage.

        Data with no user lies in several shards, and is shown as one row.
        """
        one_more = replace(read, limit=None if read.limit is None else read.limit + 1)
        found = [u for page in await self._each(numbers, one_more) for u in page if u.user]
        rest = await self._each(numbers, UsageOf(read.scope))
        if size := sum(each.bytes for each in rest):
            found.append(Usage(None, sum(each.memories for each in rest), size))
        return nlargest(
            len(found) if read.limit is None else read.limit, found, attrgetter("bytes")
        )


def _newest_of_each(pages: list[list[Item]]) -> list[Item]:
    """With no user, a conversation's agents may lie in several shards."""
    newest: dict[tuple[str | None, str | None], Item] = {}
    for item in merge(*pages, key=attrgetter("at"), reverse=True):
        newest.setdefault((item.user, item.conversation), item)
    return [*newest.values()]


def _added_up(parts: list[Overdue]) -> Overdue:
    kinds = {kind: sum(part.kinds[kind] for part in parts) for kind in parts[0].kinds}
    others = Overdue.__struct_fields__[1:]
    return Overdue(kinds, *(sum(getattr(part, name) for part in parts) for name in others))
