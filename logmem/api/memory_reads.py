"""Reading memories."""

from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from logmem.api import arguments
from logmem.api.arguments import Duration
from logmem.api.scoped import ScopedHandle
from logmem.engine.options import Consistency
from logmem_projections.errors import InvalidInput, ScopeError
from logmem_projections.format.values import check_metadata, check_name
from logmem_projections.query.recall import EVERYTHING, Count, Filter, Get, GetExact, Recent
from logmem_projections.query.search import Search
from logmem_projections.rows.types import Item, scope_of

_NO_FILTERS = (None,) * 6


class MemoryReads(ScopedHandle):
    async def recall(
        self,
        query: str | None = None,
        *,
        limit: int | None = 10,
        kind: str | None = None,
        where: dict[str, Any] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        before: Item | None = None,
        after: Item | None = None,
        oldest_first: bool = False,
        vector: Any = None,
        min_score: float | None = None,
        half_life: Duration | None = None,
        explain: bool = False,
        timezone: str | ZoneInfo | None = None,
        consistency: Consistency | None = None,
    ) -> list[Item]:
        """Newest first, or best first for a `query` or a `vector`. Filters precede the limit."""
        if type(limit) is not int or limit < 0:
            arguments.check_count(limit, "limit")
        wanted = self._filter(kind, where, since, until, before, after)
        if query is None and vector is None:
            if min_score is not None or half_life is not None or explain:
                raise InvalidInput("min_score, half_life and explain need a query or a vector")
            return await self._backend.read(
                Recent(self._scope, wanted, limit, oldest_first), consistency
            )
        if not isinstance(query, str | None):
            raise InvalidInput(
                f"the query must be a string, not {type(query).__name__}; for a count, use limit="
            )
        if before is not None or after is not None or oldest_first:
            raise InvalidInput("results of a query come best first; to get more, raise limit")
        if min_score is not None:
            arguments.check_score(min_score, "min_score")
        vector = arguments.vector_of(vector)
        decay = None if half_life is None else arguments.duration(half_life, "half_life")
        zone = arguments.time_zone(timezone)
        search = Search(self._scope, query, wanted, limit, vector, min_score, decay, explain, zone)
        return await self._backend.search(search, consistency)

    async def get(self, id: str | Item, *, consistency: Consistency | None = None) -> Item | None:
        """None if it is absent, expired or outside this scope."""
        if not isinstance(id, Item):
            return await self._backend.read(Get(self._scope, check_name(id, "id")), consistency)
        exact = scope_of(id)
        read = GetExact(exact, [id.id]) if self._scope.covers(exact) else GetExact(self._scope, [])
        return (await self._backend.read(read, consistency)).get(id.id)

    async def count(
        self,
        *,
        kind: str | None = None,
        where: dict[str, Any] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        consistency: Consistency | None = None,
    ) -> int:
        wanted = self._filter(kind, where, since, until, None, None)
        return await self._backend.read(Count(self._scope, wanted), consistency)

    def _filter(
        self,
        kind: str | None,
        where: dict[str, Any] | None,
        since: datetime | None,
        until: datetime | None,
        before: Item | None,
        after: Item | None,
    ) -> Filter:
        if (kind, where, since, until, before, after) == _NO_FILTERS:
            return EVERYTHING
        if where is not None:
            check_metadata(where, "where")
        for what, item in (("before", before), ("after", after)):
            if not isinstance(item, Item | None):
                raise InvalidInput(
                    f"{what} must be an Item that recall returned, not {type(item).__name__}; "
                    "for times, use since= and until="
                )
            if item is not None and not self._scope.covers(scope_of(item)):
                raise ScopeError(f"{what} is an Item from another scope; page with this one's own")
        return Filter(
            None if kind is None else check_name(kind, "kind"),
            where,
            None if since is None else arguments.moment(since, "since"),
            None if until is None else arguments.moment(until, "until"),
            before,
            after,
        )
