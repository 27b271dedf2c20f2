"""Ranked search for one open store.

A search catches its corpus's index up, gets the vectors if there is meaning to compare, ranks,
and reranks if there is a reranker. All of that shares one deadline.
"""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime, tzinfo
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar
from zoneinfo import ZoneInfo

from msgspec.structs import replace

from logmem.runtime.extras import require
from logmem.runtime.tasks import to_its_end, until_stopped
from logmem.runtime.timing import seconds_until
from logmem.runtime.worker import Worker
from logmem.search import folders, indexes
from logmem.search.embedding import Embedding, Model
from logmem.search.hooks import Hook, HookFailed
from logmem.search.indexes import Cached, IndexCache
from logmem.search.lazy_store import LazyStore
from logmem.search.lru import LruCache
from logmem.search.matrix import Vectors, unit_vectors
from logmem.search.refreshing import ChangedScopes, searched_among
from logmem.search.results import Meaning, best_items, best_memories, candidates_for, reranked
from logmem.search.scheduler import Scheduler
from logmem.search.semantic import Space, Spaces
from logmem.search.vector_rows import live_rows
from logmem.search.vector_store import Stoppable, VectorStore
from logmem_projections.errors import Damaged, InvalidInput, Unavailable
from logmem_projections.fold.projector import Projector
from logmem_projections.format.events import Scope
from logmem_projections.query.search import Search
from logmem_projections.query.store_items import SearchItems
from logmem_projections.rows.keys import micros
from logmem_projections.rows.types import CORE, Entry, Item
from logmem_projections.search import stored
from logmem_projections.search.corpus import Corpus, Memories
from logmem_projections.search.following import Steps
from logmem_projections.search.query import Query, parse, without_terms
from logmem_projections.search.scoring import named_speakers
from logmem_projections.search.store_corpus import StoreItems
from logmem_projections.search.terms import ENGLISH, analyzer_for, checked_languages
from logmem_projections.storage.generation import Generation

_T = TypeVar("_T")
_Rank = Callable[[Cached, Meaning | None], Steps[list[_T]]]

# A query is parsed on the event loop.
_QUERY_CHARACTERS = 10_000
# The share of the timeout that is kept back from the embedder, for ranking what is ready.
_KEPT_FOR_RANKING = 0.2

logger = logging.getLogger("logmem.search")


class SearchOptions(Protocol):
    """What search needs of the arguments of `open`."""

    @property
    def timeout(self) -> float: ...
    @property
    def reranker(self) -> Callable[..., Any] | None: ...
    @property
    def languages(self) -> Sequence[str] | None: ...
    @property
    def search_metadata(self) -> Sequence[str]: ...


class Common:
    """What the searchers of one handle's shards share: the user's models, and room in memory."""

    def __init__(self, embedder: Callable[..., Any] | None, timeout: float) -> None:
        self.reranking = Hook("reranker", timeout)
        self.embedding = embedder and Embedding(embedder, timeout)
        self.recent: LruCache[Cached, Cached] = LruCache(indexes.KEPT_BYTES)

    async def close(self) -> None:
        await self.reranking.close()
        if self.embedding is not None:
            await self.embedding.close()


class Searcher:
    def __init__(
        self,
        core: Projector,
        folder: Path,
        options: SearchOptions,
        now: Callable[[], datetime],
        common: Common,
    ) -> None:
        self._core = core
        self._now = now
        self._timeout = timeout = options.timeout
        given = options.languages
        self._languages = ENGLISH if given is None else checked_languages(given)
        self._metadata = tuple(options.search_metadata or ())
        self._reranker, self._reranking = options.reranker, common.reranking
        self._embedding = common.embedding
        self._recent = common.recent
        self._scheduler = Scheduler(folder / CORE)
        self._purger = Worker("logmem-search-purge")
        self._keywords = LazyStore(folder / folders.KEYWORDS, timeout)
        self._vectors = VectorStore(folder, core, timeout)
        self._stores = [self._keywords, self._vectors]
        self._indexes = IndexCache(self._keywords, core, self._recent)
        self._spaces = Spaces(self._vectors, core, self._scheduler, self._embedding)
        self._changed = ChangedScopes(self._keywords, core)

    async def search(self, search: Search | SearchItems, deadline: float) -> Any:
        if isinstance(search, Search):
            return await self._memories(search, deadline)
        return await self._items(search, deadline)

    async def _memories(self, search: Search, deadline: float) -> list[Item]:
        text, now = (search.query or "").strip()[:_QUERY_CHARACTERS], self._now()
        query = parse(text, analyzer_for(self._languages), now.astimezone(_zone(search.timezone)))
        if search.limit == 0 or (not text and search.vector is None):
            return []
        corpus = Memories(search.scope, self._languages, search.shared, self._metadata)
        asked = search
        if reranker := self._reranker if text else None:
            search = replace(search, limit=candidates_for(search.limit), min_score=None)
        rank = partial(best_memories, self._core, search, query)
        items = await self._repairing(
            partial(self._ranked, corpus, text, query, search.vector, rank, deadline)
        )
        if reranker is None or not items:
            return items
        try:
            scores = await self._reranking.call(reranker, text, list(items), deadline=deadline)
            items = reranked(items, scores)
        except HookFailed as failure:
            logger.warning("%s, so this recall is not reranked", failure)
        least = asked.min_score or 0.0
        return [item for item in items if (item.score or 0.0) >= least][: asked.limit]

    async def _items(self, search: SearchItems, deadline: float) -> list[tuple[Entry, float]]:
        """The best of a LangGraph store's items, with their scores."""
        text = search.query.strip()[:_QUERY_CHARACTERS]
        query = parse(text, analyzer_for(self._languages), self._now())
        texts_at = require("langgraph.store.base", "langgraph").get_text_at_path
        corpus = StoreItems(
            search.scope, self._languages, search.prefix, search.namespace, texts_at
        )
        rank = partial(best_items, self._core, search, query)
        return await self._repairing(
            partial(self._ranked, corpus, text, query, search.vector, rank, deadline)
        )

    async def refresh(self) -> None:
        """Catch up the scopes that have been searched, so that their next search need not."""
        await self._repairing(self._refresh)

    async def embed_ahead(self, keys: list[bytes]) -> None:
        """Store the vectors of the memories at these keys. It raises `HookFailed`."""
        assert self._embedding is not None
        # A memory's passages are the same in any scope.
        corpus, model = Memories(Scope("any"), self._languages), await self._embedding.model()
        await self._repairing(partial(self._spaces.embed_ahead, model, corpus, keys))

    async def searched_among(self, keys: list[bytes]) -> list[bytes]:
        """The keys of those memories that lie in a scope which has been searched."""
        find = partial(searched_among, keys, self._core.source.header.id)
        return await self._repairing(
            partial(self._scheduler.on_thread, partial(self._keywords.read, find))
        )

    async def warm_up(self, scope: Scope) -> None:
        """Load a scope's index and vectors, without recording that it has been searched."""
        assert self._embedding is not None
        cached = self._indexes.of(Memories(scope, self._languages, (), self._metadata))
        steps = self._indexes.catch_up(cached, micros(self._now()), saves=False)
        await self._scheduler.run(cached.lock, steps, None)
        model = await self._embedding.model()
        await self._load(cached, model, model.width, None)
        self._indexes.keep(cached)

    def forget_indexes(self) -> None:
        """Their cursors are of a history that the log has lost."""
        self._indexes.let_go()
        self._indexes = IndexCache(self._keywords, self._core, self._recent)

    def copy_vectors(self, stoppable: Stoppable, into: Generation) -> None:
        self._vectors.read(lambda txn: into.fill(stoppable(live_rows(self._core, txn))))

    async def purge(self) -> None:
        """Rewrite both stores without what the core no longer holds. One process at a time."""

        def rewrite(stoppable: Stoppable) -> None:
            if self._keywords.open_if_present():
                self._keywords.rewrite(lambda txn: stoppable(stored.purged_rows(self._core, txn)))
            if self._vectors.open_if_present():
                self._vectors.rewrite(lambda txn: stoppable(live_rows(self._core, txn)))

        await self._repairing(partial(self._maintain, rewrite))

    async def close(self) -> None:
        await self._scheduler.close()
        await self._spaces.close()
        self._indexes.let_go()
        for store in self._stores:
            await self._purger.run(store.close)
        await self._purger.close()

    async def _ranked(
        self,
        corpus: Corpus,
        text: str,
        query: Query,
        vector: Sequence[float] | None,
        rank: _Rank[_T],
        deadline: float,
    ) -> list[_T]:
        cached = self._indexes.of(corpus)
        await self._catch_up(cached, query.now, deadline)
        if not cached.index.numbers:
            return []
        found = None
        try:
            if vector is not None:
                found = await self._given_vector(cached, vector, deadline)
            elif self._embedding is not None and text:
                found = await self._embedded_query(cached, text, query, deadline)
        except HookFailed as failure:
            self._scheduler.check_open()
            if not text:
                raise Unavailable(f"{failure}; try again, or search with a query") from failure
            logger.warning("%s, so this recall is by keywords alone", failure)

        def steps() -> Steps[list[_T]]:
            meaning = None
            if found is not None:
                space = yield from self._spaces.load(cached, found[0], len(found[1]))
                meaning = Meaning(space.matrix, found[1], by_passage=found[0] is not None)
                self._indexes.keep(cached)
            return (yield from rank(cached, meaning)) if cached.index.numbers else []

        return await self._scheduler.run(cached.lock, steps(), deadline)

    async def _embedded_query(
        self, cached: Cached, text: str, query: Query, deadline: float
    ) -> tuple[Model, Vectors]:
        assert self._embedding is not None
        soon = deadline - _KEPT_FOR_RANKING * self._timeout
        model = await self._embedding.model(soon)
        # A speaker's name opens each of their turns, and would make them all look like the query.
        names = set(named_speakers(cached.index, query))
        text = without_terms(text, names, cached.index.analyzer)
        vector = await self._embedding.query(text, soon)
        await self._embed(cached, model, deadline)
        return model, vector

    async def _given_vector(
        self, cached: Cached, given: Sequence[float], deadline: float
    ) -> tuple[Model | None, Vectors]:
        [vector] = unit_vectors([given], "vector")
        # A store's items may hold the vectors of an earlier model, which are passed over.
        if isinstance(cached.corpus, StoreItems):
            await self._load(cached, None, len(vector), deadline)
            return None, vector
        if not vector.any():
            raise InvalidInput("vector is all zeros, so nothing is near it; pass an embedding")
        space = await self._load(cached, None, len(vector), deadline)
        model, width = None, space.other_width()
        if space.matrix.has_any(space.index):
            if width is not None:
                logger.warning(
                    "this scope has vectors of %d numbers and of %d, and a search compares only "
                    "those of its own length; make them all with one model",
                    *(len(vector), width),
                )
            return None, vector
        if width is None and self._embedding is not None:
            model = await self._embedding.model(deadline)
            width = model.width
        if width not in (None, len(vector)):
            raise InvalidInput(
                f"vector has {len(vector)} numbers, but this scope's vectors have {width}; "
                "make it with the same model"
            )
        if model is not None:
            await self._embed(cached, model, deadline)
        return model, vector

    async def _embed(self, cached: Cached, model: Model, deadline: float) -> None:
        """Wait for the memories that have no vector yet, for as long as the deadline allows."""
        space = await self._load(cached, model, model.width, deadline)
        if (filling := self._spaces.fill(cached, space)) is None:
            return
        left = seconds_until(deadline) - _KEPT_FOR_RANKING * self._timeout
        await asyncio.wait([filling], timeout=max(left, 0))
        self._scheduler.check_open()
        why = "the embedder is still at work"
        if filling.done() and (failure := filling.exception()):
            if not isinstance(failure, HookFailed):
                raise failure
            why = str(failure)
        if lacking := len(space.waiting):
            logger.warning("%s, so this recall finds %d memories by keywords alone", why, lacking)

    async def _refresh(self) -> None:
        cursors, changed = await self._scheduler.run(asyncio.Lock(), self._changed.find(), None)
        for corpus in changed:
            await self._catch_up(self._indexes.of(corpus), self._now(), None)
        try:
            for corpus, visit in changed.items():
                if self._embedding is not None:
                    cached, model = self._indexes.of(corpus), await self._embedding.model()
                    await self._catch_up(cached, self._now(), None)
                    space = await self._load(cached, model, model.width, None)
                    if filling := self._spaces.fill(cached, space):
                        await asyncio.wait([filling])
                        self._scheduler.check_open()
                        filling.result()
                        await self._load(cached, model, model.width, None)
                    self._indexes.keep(cached)
                self._changed.visited(*visit)
        except HookFailed as failure:
            logger.warning("%s, so new memories will be embedded later", failure)
        else:
            self._changed.finish(cursors)

    async def _catch_up(self, cached: Cached, now: datetime, deadline: float | None) -> None:
        steps = self._indexes.catch_up(cached, micros(now))
        await self._scheduler.run(cached.lock, steps, deadline, finish=True)

    async def _load(
        self, cached: Cached, model: Model | None, width: int, deadline: float | None
    ) -> Space:
        steps = self._spaces.load(cached, model, width)
        return await self._scheduler.run(cached.lock, steps, deadline, finish=True)

    async def _maintain(self, job: Callable[[Stoppable], None]) -> None:
        """On a thread of its own, so that searches go on meanwhile."""
        self._scheduler.check_open()
        stop = threading.Event()
        await to_its_end(
            self._purger.run(partial(job, partial(until_stopped, stop=stop))), stop.set
        )

    async def _repairing(self, work: Callable[[], Awaitable[_T]]) -> _T:
        """A damaged store is emptied and made again. It holds nothing that cannot be."""
        repaired = set()
        while True:
            try:
                return await work()
            except Damaged as error:
                damaged = [s for s in self._stores if s.is_open and s.name == error.store]
                if not damaged or error.store in repaired:
                    raise
                logger.warning("%s, and will be rebuilt", error)
                repaired.add(error.store)
                for store in damaged:
                    await self._scheduler.on_thread(store.start_over)


def _zone(name: str) -> tzinfo:
    try:
        return UTC if name == "UTC" else ZoneInfo(name)
    except (KeyError, ValueError, TypeError, OSError):
        raise InvalidInput(
            f'timezone must name an IANA time zone, such as "Europe/Lisbon", not {name!r:.60}'
        ) from None
