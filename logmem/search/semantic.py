"""Ranking with vectors: loading a scope's, embedding what lacks one, and comparing.

The embedder's vectors and callers' own are never compared with each other's, since nothing says
that one model made both. Matrices are touched only on the search thread.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from datetime import datetime
from functools import partial
from math import inf
from typing import Any, NamedTuple

import numpy as np

from logmem.search.embedding import Embedding, Model
from logmem.search.keywords import Keywords
from logmem.search.lazy_store import LazyStore, OffLoop
from logmem.search.lru import LruCache
from logmem.search.matrix import Likeness, Matrix, Vectors, unit_vectors
from logmem_projections.errors import InvalidInput, LogmemError
from logmem_projections.fold.memories import vector_at
from logmem_projections.fold.projector import Projector
from logmem_projections.format.events import Scope
from logmem_projections.rows.types import Item, unpack_item
from logmem_projections.search import layout, matching
from logmem_projections.search.layout import Snapshot
from logmem_projections.search.query import without_terms
from logmem_projections.search.ranking import Request, rank
from logmem_projections.search.text import text_of
from logmem_projections.storage.scans import Budget, Transaction

_KEPT_BYTES = 1024 * 2**20
_LEAST_BYTES = 64 * 2**10
_LOADED_PER_STEP = 4096
_TEXTS_PER_CALL = 32
_ATTEMPTS = 2
_RETRY_REFUSED_AFTER = 60.0

logger = logging.getLogger("logmem.search")


class _Wanting(NamedTuple):
    """A memory that has no vector yet."""

    slot: int
    place: int
    key: bytes


class _Ranked(NamedTuple):
    items: list[Item]
    complete: bool
    wants_graph: bool


class _Space:
    """A scope's vectors from one source: an embedder's `model`, or with None the callers."""

    def __init__(self, model: Model | None, width: int) -> None:
        self.model = model
        self.matrix = Matrix(width)
        self.filling = asyncio.Lock()
        # When to try again, by place, for texts that the embedder refused.
        self.refused: dict[int, float] = {}


class SemanticSearch:
    def __init__(
        self,
        store: LazyStore,
        core: Projector,
        keywords: Keywords,
        off_loop: OffLoop,
        embedder: Callable[..., Any] | None,
        timeout: float,
    ) -> None:
        self._store = store
        self._core = core
        self._keywords = keywords
        self._off_loop = off_loop
        self._embedding = None if embedder is None else Embedding(embedder, timeout)
        self._spaces: LruCache[tuple[Scope, bool, int], _Space] = LruCache(_KEPT_BYTES)
        self._growing: asyncio.Task[None] | None = None

    async def by_text(self, request: Request, text: str) -> list[Item]:
        """Raises `HookFailed` if the embedder is down."""
        assert self._embedding is not None

        def common_terms(snapshot: Snapshot, budget: Budget) -> set[str]:
            return matching.common_terms(snapshot, request.query, budget)

        common = await self._keywords.read(request.scope, request.now, common_terms)
        if common is None:
            return []
        model = await self._embedding.model()
        # A name that is in most memories would make them all look alike to the query.
        [query] = await self._embedding.embed([without_terms(text, common)])
        return await self._ranked(request, model, query)

    async def by_vector(self, request: Request, vector: list[float]) -> list[Item]:
        [query] = unit_vectors([vector], "vector")
        if not query.any():
            raise InvalidInput("vector is all zeros, so nothing is near it; pass an embedding")
        space = await self._filled(request.scope, request.now, None, len(query))
        model, widths = None, await self._off_loop(space.matrix.widths)
        if not widths and self._embedding is not None:
            model = await self._embedding.model()
            widths = {model.width}
        if widths and len(query) not in widths:
            raise InvalidInput(
                f"vector has {len(query)} numbers, but this scope's vectors have {min(widths)}; "
                "make it with the same model"
            )
        return await self._ranked(request, model, query)

    async def catch_up(self, scope: Scope, now: datetime) -> None:
        assert self._embedding is not None
        model = await self._embedding.model()
        await self._filled(scope, now, model, model.width)

    async def close(self) -> None:
        if self._growing is not None:
            self._growing.cancel()
            await asyncio.wait([self._growing])
        if self._embedding is not None:
            await self._embedding.close()

    async def _ranked(self, request: Request, model: Model | None, query: Vectors) -> list[Item]:
        def ranked(space: _Space, snapshot: Snapshot, budget: Budget) -> _Ranked:
            wanting, _ = self._load(space, None, snapshot, budget)
            items = rank(snapshot, request, Likeness(space.matrix, snapshot.table, query), budget)
            return _Ranked(items, not wanting, space.matrix.wants_graph())

        # A replay between filling and ranking takes vectors away, and gives out the slots anew.
        for _ in range(_ATTEMPTS):
            space = await self._filled(request.scope, request.now, model, len(query))
            work = partial(ranked, space)
            found = await self._keywords.read(request.scope, request.now, work, brief=False)
            if found is None:
                return []
            if found.complete:
                break
        assert found is not None
        if found.wants_graph and (self._growing is None or self._growing.done()):
            self._growing = asyncio.create_task(self._grow(space.matrix))
        return found.items

    async def _grow(self, matrix: Matrix) -> None:
        """In short steps between searches, which stay exact until the graph is ready."""
        try:
            while await self._off_loop(matrix.wants_graph):
                await self._off_loop(matrix.grow_graph)
        except LogmemError as error:
            logger.warning("large scopes are searched exactly, which is slower: %s", error)

    async def _filled(self, scope: Scope, now: datetime, model: Model | None, width: int) -> _Space:
        name = scope, model is None, width
        space = self._spaces.get(name) or self._spaces.put(name, _Space(model, width), _LEAST_BYTES)
        async with space.filling:
            load = partial(self._load, space, _LOADED_PER_STEP)
            left = inf
            while left > 0:
                loaded = await self._keywords.read(scope, now, load, brief=False)
                wanting, outdated = loaded or ([], 0)
                # Always falls, so that writers who outrun the embedder cannot hold a search here.
                left = min(left, outdated) - _LOADED_PER_STEP
                for start in range(0, len(wanting), _TEXTS_PER_CALL):
                    await self._embed(space, wanting[start : start + _TEXTS_PER_CALL])
        return self._spaces.put(name, space, space.matrix.vectors.nbytes + _LEAST_BYTES)

    def _load(
        self, space: _Space, most: int | None, snapshot: Snapshot, _: Budget
    ) -> tuple[list[_Wanting], int]:
        """Fill outdated slots from disk. Returns those to embed, and how many were outdated."""
        core, txn, index, _head, table = snapshot
        matrix, model, now = space.matrix, space.model, time.monotonic()
        space.refused = {place: retry for place, retry in space.refused.items() if retry > now}
        outdated = [s for s in matrix.outdated(table) if table.place[s] not in space.refused]
        held = []
        for slot in outdated[:most]:
            if place := table.place[slot]:
                held.append(_Wanting(slot, place, layout.memory_key(txn, index, slot)))
            else:
                matrix.put(slot, place, None)
        if model is None:
            for slot, place, key in held:
                own = vector_at(core, key)
                matrix.put(slot, place, unit_vectors([own], "vector")[0] if own else None)
            held = []
        elif held:
            held = self._store.read(partial(_take_stored, model, matrix, held))
        return held, len(outdated)

    async def _embed(self, space: _Space, batch: list[_Wanting]) -> None:
        assert self._embedding is not None
        texts = await self._off_loop(partial(self._texts, space, batch))
        if not texts:
            return
        vectors = await self._embedding.embed_each(list(texts.values()))
        made = dict(zip(texts, vectors, strict=True))
        await self._off_loop(partial(self._store.write, partial(self._keep, space, made)))

    def _texts(self, space: _Space, batch: list[_Wanting]) -> dict[_Wanting, str]:
        assert space.model is not None
        texts = {}
        # Another scope or process may have embedded some while earlier batches ran.
        batch = self._store.read(partial(_take_stored, space.model, space.matrix, batch))
        with self._core.rows.read() as core:
            for wanting in batch:
                row = core.get(wanting.key)
                if text := row and text_of(unpack_item(row).content).strip():
                    texts[wanting] = text
                else:
                    space.matrix.put(wanting.slot, wanting.place, None)
        return texts

    def _keep(self, space: _Space, made: dict[_Wanting, Vectors | None], txn: Transaction) -> None:
        assert space.model is not None
        prefix = space.model.record(txn)
        # Read under the write lock, so that nothing forgotten is written after a purge.
        with self._core.rows.read() as core:
            for (slot, place, key), vector in made.items():
                if vector is None:
                    logger.warning("the embedder refused a memory; keywords still find it")
                    space.refused[place] = time.monotonic() + _RETRY_REFUSED_AFTER
                    continue
                space.matrix.put(slot, place, vector)
                if core.get(key) is not None:
                    txn.put(prefix + key, vector.tobytes())


def _take_stored(
    model: Model, matrix: Matrix, wanting: list[_Wanting], txn: Transaction
) -> list[_Wanting]:
    """Returns those that the store lacks."""
    prefix = model.find(txn)
    lacking = []
    for memory in wanting:
        if row := prefix and txn.get(prefix + memory.key):
            matrix.put(memory.slot, memory.place, np.frombuffer(row, np.float32))
        else:
            lacking.append(memory)
    return lacking
