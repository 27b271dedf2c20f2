"""Reading memories."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from operator import attrgetter
from typing import Any, Literal, TypeVar

from msgspec.structs import replace

from logmem.api import arguments
from logmem.api.arguments import Duration, Kinds, Limit, MemoryId, Name, Score, Vector, Where, Zone
from logmem.api.scoped import ScopedHandle, Shared, backend_of, scope_of_handle
from logmem.engine.options import Consistency
from logmem.runtime.timing import call_began, call_begun_at
from logmem_projections.errors import InvalidInput, NotFound, ScopeError
from logmem_projections.format.events import Scope, Set
from logmem_projections.format.values import check_name
from logmem_projections.query import receipts
from logmem_projections.query.facts import Versions
from logmem_projections.query.filters import EVERYTHING, Filter
from logmem_projections.query.lookups import Feedback, Get, ListFeedback
from logmem_projections.query.recall import Count, Recent, Selection
from logmem_projections.query.receipts import GetReceipt, ListReceipts, Receipt, ReceiptSummary
from logmem_projections.query.scopes import Field, ListScopes
from logmem_projections.query.search import Search
from logmem_projections.rows.types import Item, scope_of

_T = TypeVar("_T")
_NO_FILTERS = (None,) * 8
_RECEIPT_TTL = timedelta(days=30)


class MemoryReads(ScopedHandle):
    async def recall(
        self,
        query: str | None = None,
        *,
        limit: Limit | None = 10,
        kind: Kinds | None = None,
        where: Where | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        before: Item | None = None,
        after: Item | None = None,
        oldest_first: bool = False,
        as_of: datetime | None = None,
        keyed: bool | None = None,
        distinct: bool = False,
        shared: Shared = (),
        order: Literal["feedback"] | None = None,
        vector: Vector = None,
        min_score: Score | None = None,
        half_life: Duration | None = None,
        explain: bool = False,
        timezone: Zone | None = None,
        receipt: Name | None = None,
        receipt_ttl: Duration = _RECEIPT_TTL,
        consistency: Consistency | None = None,
    ) -> list[Item]:
        """Newest first, or best first for a `query` or a `vector`. Filters precede the limit.

        Of a key's versions it sees the current one, or the one that was valid at `as_of`.

        Args:
            query: Plain words or a question.
            oldest_first: Reverse the order, without a query.
            distinct: One result for each content, the newest.
            order: The best rated first.
            min_score: Leave out matches that score less, from 0 to 1.
            half_life: Favour the recent: a memory of this age keeps three quarters of its evidence.
            explain: Give the parts of each score.
            timezone: The user's, such as Europe/Lisbon, for dates and "yesterday". Else UTC.
            receipt: Record what is returned, under this id.
            receipt_ttl: How long to keep that receipt.
        """
        began = None if receipt is None else call_began()
        if type(limit) is not int or limit < 0:
            arguments.check_count(limit, "limit")
        wanted = self._filter(kind, where, since, until, before, after, as_of, keyed)
        if order not in (None, "feedback"):
            raise InvalidInput(f'order must be "feedback" or None, not {order!r:.60}')
        scopes = self._shared(shared) if shared else ()
        if (scopes or order) and (before or after):
            raise InvalidInput("before and after page one scope by time; raise limit instead")
        if query is None and vector is None:
            if min_score is not None or half_life is not None or explain:
                raise InvalidInput("min_score, half_life and explain need a query or a vector")
            read = Recent(self._scope, wanted, limit, oldest_first)
            if distinct or scopes or order:
                by_feedback = order is not None
                read = Selection(
                    self._scope, wanted, limit, oldest_first, scopes, distinct, by_feedback
                )
            items = await self._backend.read(read, consistency)
        else:
            if not isinstance(query, str | None):
                raise InvalidInput(
                    f"the query must be a string, not {type(query).__name__}; "
                    "for a count, use limit="
                )
            if before is not None or after is not None or oldest_first:
                raise InvalidInput("results of a query come best first; to get more, raise limit")
            if min_score is not None:
                arguments.check_score(min_score, "min_score")
            search = Search(
                self._scope,
                query,
                wanted,
                None if order else limit,
                arguments.vector_of(vector),
                min_score,
                None if half_life is None else arguments.duration(half_life, "half_life"),
                explain or receipt is not None,
                arguments.time_zone(timezone),
                distinct,
                scopes,
            )
            items = await self._backend.read(search, consistency)
            if order:
                items = sorted(items, key=attrgetter("feedback"), reverse=True)[:limit]
        if receipt is None:
            return items
        with call_begun_at(began):
            shown = items if explain else [replace(item, explanation=None) for item in items]
            return await record_receipt(self, receipt, query, items, shown, receipt_ttl)

    async def get(self, id: MemoryId, *, consistency: Consistency | None = None) -> Item | None:
        """One memory, unless it is absent, expired or outside this scope."""
        return await self._backend.read(Get(self._scope, arguments.target(id)), consistency)

    async def count(
        self,
        *,
        kind: Kinds | None = None,
        where: Where | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        as_of: datetime | None = None,
        keyed: bool | None = None,
        consistency: Consistency | None = None,
    ) -> int:
        """How many memories match."""
        wanted = self._filter(kind, where, since, until, None, None, as_of, keyed)
        return await self._backend.read(Count(self._scope, wanted), consistency)

    async def versions(self, key: Name, *, consistency: Consistency | None = None) -> list[Item]:
        """What has been true of this exact scope's `key`, oldest first."""
        return await self._backend.read(Versions(self._scope, check_name(key, "key")), consistency)

    async def receipt(
        self,
        id: Name,
        *,
        shared: Shared = (),
        consistency: Consistency | None = None,
    ) -> Receipt | None:
        """What a recall with this `receipt` returned, less what is now forgotten."""
        read = GetReceipt(self._scope, check_name(id, "the receipt's id"), self._shared(shared))
        return await self._backend.read(read, consistency)

    async def list_receipts(
        self,
        *,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: Limit | None = 100,
        consistency: Consistency | None = None,
    ) -> list[ReceiptSummary]:
        """The receipts of this scope and below, newest first.

        Args:
            since: Only those from this time on.
            until: Only those from before this time.
        """
        arguments.check_count(limit, "limit")
        wanted = self._filter(None, None, since, until)
        read = ListReceipts(self._scope, wanted.since, wanted.until, limit)
        return await self._backend.read(read, consistency)

    async def list_feedback(
        self, id: MemoryId, *, consistency: Consistency | None = None
    ) -> list[Feedback]:
        """The feedback that a memory has, oldest first, with who gave it."""
        read = ListFeedback(self._scope, arguments.target(id))
        if (found := await self._backend.read(read, consistency)) is None:
            raise no_such_memory(id)
        return [feedback for _, feedback in found]

    async def list_scopes(
        self,
        field: Field,
        *,
        limit: Limit | None = 100,
        after: Name | None = None,
        consistency: Consistency | None = None,
    ) -> list[str]:
        """The users, agents or conversations that have data in this scope, in order of name."""
        if field not in ("user", "agent", "conversation"):
            raise InvalidInput(f'list "user", "agent" or "conversation", not {field!r:.60}')
        arguments.check_count(limit, "limit")
        after = None if after is None else check_name(after, "after")
        return await self._backend.read(ListScopes(self._scope, field, after, limit), consistency)

    def _shared(self, handles: Sequence[ScopedHandle]) -> tuple[Scope, ...]:
        listed = isinstance(handles, list | tuple)
        if not listed or not all(isinstance(each, ScopedHandle) for each in handles):
            raise InvalidInput("shared must be a list of handles, such as [mem.scope(user='team')]")
        if any(backend_of(each).clock is not self._backend.clock for each in handles):
            raise ScopeError("a shared handle is of another open store; make both from one")
        return tuple(map(scope_of_handle, handles))

    def _filter(
        self,
        kind: Kinds | None,
        where: dict[str, Any] | None,
        since: datetime | None,
        until: datetime | None,
        before: Item | None = None,
        after: Item | None = None,
        as_of: datetime | None = None,
        keyed: bool | None = None,
    ) -> Filter:
        if (kind, where, since, until, before, after, as_of, keyed) == _NO_FILTERS:
            return EVERYTHING
        for what, item in (("before", before), ("after", after)) if before or after else ():
            if not isinstance(item, Item | None):
                raise InvalidInput(
                    f"{what} must be an Item that recall returned, not {type(item).__name__}; "
                    "for times, use since= and until="
                )
            if item is not None and not self._scope.covers(scope_of(item)):
                raise ScopeError(f"{what} is an Item from another scope; page with this one's own")
        kinds, except_kinds = arguments.kinds_of(kind)
        return Filter(
            kinds=kinds,
            except_kinds=except_kinds,
            where=None if where is None else arguments.where_of(where),
            since=None if since is None else arguments.moment(since, "since"),
            until=None if until is None else arguments.moment(until, "until"),
            before=before,
            after=after,
            as_of=None if as_of is None else arguments.moment(as_of, "as_of"),
            keyed=None if keyed is None else bool(keyed),
        )


async def record_receipt(
    handle: ScopedHandle,
    name: str,
    query: str | None,
    items: list[Item],
    result: _T,
    ttl: Duration = _RECEIPT_TTL,
) -> _T:
    """Store that `items` were given for `query`. Returns `result`, what the caller was given."""
    backend = backend_of(handle)
    key = check_name(receipts.PREFIX + check_name(name, "receipt"), "receipt")
    time, intent = backend.clock.stamp()
    text = query and backend.redact(query.encode(errors="replace").decode())
    value, expires = receipts.value_for(text, items), arguments.expiry(time, ttl)
    event = Set(2, time, scope_of_handle(handle), key, value, intent=intent, expires=expires)
    return await handle._apply([event], result)  # noqa: SLF001


def no_such_memory(id: str | Item) -> NotFound:
    name = id.id if isinstance(id, Item) else id
    return NotFound(f"this scope has no memory {name!r}; check the id and the scope")
