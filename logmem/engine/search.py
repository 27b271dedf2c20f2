"""The engine's way to the search indexes, which are opened only when first used."""

from typing import TYPE_CHECKING

from logmem.engine.folder import Folder
from logmem.engine.follower import Follower
from logmem.engine.options import Consistency, Options
from logmem.engine.reader import Reader
from logmem_projections.errors import Damaged
from logmem_projections.query.base import Now
from logmem_projections.query.search import Search
from logmem_projections.rows.types import CORE, Item

if TYPE_CHECKING:
    from logmem.search.searcher import Searcher

# The folders under projection/ that the searcher purges itself. A purge empties all others.
INDEXES = ("keywords", "vectors")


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

    @property
    def searcher(self) -> "Searcher":
        if self._searcher is None:
            from logmem.search.searcher import Searcher

            self._searcher = Searcher(
                self._follower.projector,
                self._folder.projection,
                timeout=self._options.timeout,
                now=self._now,
                embedder=self._options.embedder,
                reranker=self._options.reranker,
            )
        return self._searcher

    async def search(self, search: Search, consistency: Consistency | None) -> list[Item]:
        try:
            return await self._search(search, consistency)
        except Damaged as error:
            if error.store != CORE:
                raise
        await self._follower.start_over()
        return await self._search(search, consistency)

    async def refresh(self) -> None:
        await self._reader.catch_up("local")
        await self.searcher.refresh()

    async def purge(self) -> None:
        if any((self._folder.projection / name).exists() for name in INDEXES):
            await self.searcher.purge()

    async def close(self) -> None:
        if self._searcher is not None:
            await self._searcher.close()

    async def _search(self, search: Search, consistency: Consistency | None) -> list[Item]:
        await self._reader.catch_up(consistency)
        return await self.searcher.recall(
            search.scope,
            search.query,
            search.filter,
            search.limit,
            vector=search.vector,
            min_score=search.min_score,
            half_life=search.half_life,
            explain=search.explain,
        )
