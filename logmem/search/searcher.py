"""Ranked recall for one open store: keywords, then meaning and a reranker where there are any."""

import logging
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from logmem.runtime.extras import require
from logmem.runtime.worker import Worker
from logmem.search import reranking, vector_rows
from logmem.search.hooks import Hook, HookFailed
from logmem.search.keywords import Keywords
from logmem.search.lazy_store import LazyStore
from logmem_projections.errors import Corrupt, Unavailable
from logmem_projections.fold.projector import Cursors, Projector
from logmem_projections.format.events import Scope
from logmem_projections.query.recall import Filter
from logmem_projections.rows.types import Item
from logmem_projections.search.query import parse
from logmem_projections.search.ranking import Request, rank

if TYPE_CHECKING:
    from logmem.search.semantic import SemanticSearch

_T = TypeVar("_T")

# A query is parsed on the event loop.
_QUERY_CHARACTERS = 10_000

logger = logging.getLogger("logmem.search")


class Searcher:
    def __init__(
        self,
        core: Projector,
        folder: Path,
        *,
        timeout: float,
        now: Callable[[], datetime],
        embedder: Callable[..., Any] | None,
        reranker: Callable[..., Any] | None,
    ) -> None:
        self._core = core
        self._timeout = timeout
        self._now = now
        self._embedder = embedder
        self._reranker = None if reranker is None else Hook(reranker, "reranker", timeout)
        self._worker = Worker("logmem-search")
        self._purger = Worker("logmem-search-purge")
        self._keyword_store = LazyStore(folder / "keywords", timeout)
        self._vector_store = LazyStore(folder / "vectors", timeout)
        self._keywords = Keywords(self._keyword_store, core, self._off_loop)
        self._loaded_semantic: SemanticSearch | None = None
        self._refreshed: Cursors | None = None
        self._closed = False

    async def recall(
        self,
        scope: Scope,
        query: str | None,
        wanted: Filter,
        limit: int | None,
        *,
        vector: list[float] | None,
        min_score: float | None,
        half_life: timedelta | None,
        explain: bool,
    ) -> list[Item]:
        text, least = (query or "").strip()[:_QUERY_CHARACTERS], min_score or 0.0
        if limit == 0 or (not text and vector is None):
            return []
        seconds = None if half_life is None else half_life.total_seconds()
        request = Request(
            scope, parse(text), wanted, limit, self._now(), least, seconds, bool(text), explain
        )
        if self._reranker is None or not text:
            return await self._mending(partial(self._ranked, request, text, vector))
        request = replace(request, limit=reranking.candidates_for(limit), min_score=0.0)
        items = await self._mending(partial(self._ranked, request, text, vector))
        try:
            items = items and await reranking.rerank(self._reranker, text, items)
        except HookFailed as failure:
            logger.warning("%s, so this recall is not reranked", failure)
        return [item for item in items if (item.score or 0.0) >= least][:limit]

    async def refresh(self) -> None:
        """Bring the scopes that have been searched level, so that their next search need not."""
        await self._mending(self._refresh)

    async def purge(self) -> None:
        """Rewrite both stores without what the core no longer holds. One process at a time."""
        await self._mending(self._purge)

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._loaded_semantic is not None:
            await self._loaded_semantic.close()
        if self._reranker is not None:
            await self._reranker.close()
        await self._purger.close(self._timeout)
        closed = self._worker.run(self._close_stores)
        await self._worker.close(self._timeout)
        if closed.done():
            closed.result()

    async def _ranked(self, request: Request, text: str, vector: list[float] | None) -> list[Item]:
        try:
            if vector is not None:
                return await self._semantic().by_vector(request, vector)
            if self._embedder is not None:
                return await self._semantic().by_text(request, text)
        except HookFailed as failure:
            if not text:
                raise Unavailable(f"{failure}; try again, or search with a query") from failure
            logger.warning("%s, so this recall is by keywords alone", failure)
        found = await self._keywords.read(
            request.scope,
            request.now,
            lambda snapshot, budget: rank(snapshot, request, None, budget),
        )
        return found or []

    async def _refresh(self) -> None:
        cursors = self._keywords.cursors()
        if cursors == self._refreshed:
            return
        scopes = await self._keywords.indexed_scopes(self._refreshed)
        for scope in scopes:
            await self._keywords.catch_up(scope, self._now())
        try:
            for scope in scopes if self._embedder is not None else ():
                await self._semantic().catch_up(scope, self._now())
        except HookFailed as failure:
            logger.warning("%s, so new memories will be embedded later", failure)
        else:
            self._refreshed = cursors

    async def _purge(self) -> None:
        scopes = await self._keywords.indexed_scopes()
        for scope in scopes:
            await self._keywords.catch_up(scope, self._now(), thorough=True)
        await self._rewrite(self._keyword_store, partial(self._keywords.live_rows, scopes))
        await self._rewrite(self._vector_store, partial(vector_rows.live_rows, self._core))

    async def _rewrite(self, store: LazyStore, kept: Callable[..., Any]) -> None:
        """On a thread of its own, so that searches go on meanwhile."""
        if await self._off_loop(store.open_if_present):
            self._check_open()
            await self._purger.run(partial(store.rewrite, kept))

    async def _mending(self, work: Callable[[], Awaitable[_T]]) -> _T:
        """A damaged index is emptied and made again. It holds nothing that the core does not."""
        stores = [self._keyword_store, self._vector_store]
        while True:
            try:
                return await work()
            except Corrupt as error:
                damaged = next((store for store in stores if store.is_named_in(error)), None)
                if damaged is None:
                    raise
                logger.warning("%s, and will be rebuilt", error)
                stores.remove(damaged)
                await self._off_loop(damaged.start_over)

    def _semantic(self) -> "SemanticSearch":
        if self._loaded_semantic is None:
            require("numpy", "vectors")
            from logmem.search.semantic import SemanticSearch

            self._loaded_semantic = SemanticSearch(
                self._vector_store,
                self._core,
                self._keywords,
                self._off_loop,
                self._embedder,
                self._timeout,
            )
        return self._loaded_semantic

    def _off_loop(self, job: Callable[[], _T]) -> Awaitable[_T]:
        self._check_open()
        return self._worker.run(job)

    def _check_open(self) -> None:
        if self._closed:
            raise Unavailable("the store was closed during this call; open it again")

    def _close_stores(self) -> None:
        self._keyword_store.close()
        self._vector_store.close()
