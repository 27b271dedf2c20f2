"""The engine's way to the search indexes, which are opened only when first used."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from logmem.engine.folder import Folder
from logmem.engine.follower import Follower
from logmem.engine.options import Consistency, Options
from logmem.engine.reader import Reader
from logmem.runtime.timing import call_began, one_deadline
from logmem.search.folders import KEYWORDS, VECTORS
from logmem_projections.errors import Damaged
from logmem_projections.query.base import Now
from logmem_projections.query.search import Search
from logmem_projections.query.store_items import SearchItems
from logmem_projections.rows.types import CORE
from logmem_projections.storage.generation import Generation

if TYPE_CHECKING:
    from logmem.search.searcher import Common, Searcher

_T = TypeVar("_T")

# The folders under projection/ that the searcher purges itself. A purge empties all others.
INDEXES = (KEYWORDS, VECTORS)


class Indexes:
    def __init__(
        self, options: Options, folder: Folder, follower: Follower, reader: Reader, now: Now
    ) -> None:
        self._options = options
        self._folder = folder
        self._follower = follower
        self._reader = reader
        self._now = now
        self._searcher: Searcher | None = None
        self._common: Common | None = None
        # The indexes whose models and memory budget these use. A shard uses the control log's.
        self.lender = self
        follower.recovery.on_rebuild.append(self._forget)

    @property
    def searcher(self) -> "Searcher":
        if self._searcher is None:
            from logmem.search.searcher import Searcher

            core, folder = self._follower.projector, self._folder.projection
            self._searcher = Searcher(core, folder, self._options, self._now, self.lender.common)
        return self._searcher

    @property
    def common(self) -> "Common":
        if self._common is None:
            from logmem.search.searcher import Common

            self._common = Common(self._options.embedder, self._options.timeout)
        return self._common

    async def search(self, search: Search | SearchItems, consistency: Consistency | None) -> Any:
        consistency = consistency if isinstance(search, Search) else None
        return await self._caught_up(lambda end: self.searcher.search(search, end), consistency)

    async def refresh(self) -> None:
        if self._has(KEYWORDS):
            await self._caught_up(lambda _: self.searcher.refresh(), "local")

    def vector_copier(self, stoppable: Any) -> Callable[[Generation], None] | None:
        """A job that copies the embedder's vectors, if there are any."""
        return partial(self.searcher.copy_vectors, stoppable) if self._has(VECTORS) else None

    async def purge(self) -> None:
        if any(map(self._has, INDEXES)):
            await self.searcher.purge()

    async def close(self) -> None:
        if self._searcher is not None:
            await self._searcher.close()
        if self._common is not None:
            await self._common.close()

    def _forget(self, _: object) -> None:
        if self._searcher is not None:
            self._searcher.forget_indexes()

    def _has(self, name: str) -> bool:
        return (self._folder.projection / name).exists()

    @one_deadline
    async def _caught_up(
        self, work: Callable[[float], Awaitable[_T]], consistency: Consistency | None
    ) -> _T:
        """Run `work` with its deadline. If it meets damage in the core, that is rebuilt first."""
        deadline = call_began() + self._options.timeout
        try:
            await self._reader.catch_up(consistency)
            return await work(deadline)
        except Damaged as error:
            if error.store != CORE:
                raise
        await self._follower.start_over()
        await self._reader.catch_up(consistency)
        return await work(deadline)
