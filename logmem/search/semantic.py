"""Getting a corpus's vectors into memory: loading those that exist, and embedding the rest.

The embedder's vectors and callers' own are never compared with each other's, since nothing says
that one model made both. Embedding goes on in a task of its own, whether or not a search waits.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import islice

import numpy as np

from logmem.runtime.worker import Worker
from logmem.search.embedding import Embedding, Model
from logmem.search.indexes import Cached
from logmem.search.matrix import Matrix, Vectors, unit_vectors
from logmem.search.scheduler import Scheduler
from logmem.search.vector_rows import content_digest
from logmem.search.vector_store import Embedded, VectorStore
from logmem_projections.fold.projector import Projector
from logmem_projections.search.corpus import Corpus
from logmem_projections.search.following import Steps
from logmem_projections.search.index import LENGTH, Index

_BRIEF_DOCUMENTS = 16
_STEP_DOCUMENTS = 512
_BRIEF_NUMBERS = 1_000_000
_RETRY_REFUSED_AFTER = 60.0

logger = logging.getLogger("logmem.search")


class Space:
    """An index's vectors from one source: an embedder's `model`, or with None their writers."""

    def __init__(self, index: Index, model: Model | None, width: int) -> None:
        self.index = index
        self.model = model
        self.matrix = Matrix(width)
        # The documents before this number have been looked at.
        self.seen = 1
        # The length of each vector that was left out because it does not fit.
        self.misfits: dict[int, int] = {}
        # Documents to embed, those that were refused and when to try again, and those now done.
        self.waiting: deque[int] = deque()
        self.refused: deque[tuple[float, int]] = deque()
        self.embedded: deque[tuple[int, Vectors]] = deque()
        self.filling: asyncio.Task[None] | None = None

    def other_width(self) -> int | None:
        # The search thread may be adding to both, so they are read in this order.
        misfits, live = list(self.misfits.items()), self.index.live
        return next((width for number, width in misfits if live[number]), None)


class Spaces:
    def __init__(
        self,
        store: VectorStore,
        core: Projector,
        scheduler: Scheduler,
        embedding: Embedding | None,
    ) -> None:
        self._store = store
        self._core = core
        self._scheduler = scheduler
        self._embedding = embedding
        # Its commits wait for the disk, which searches should not.
        self._writer = Worker("logmem-vectors")
        self._filling: set[asyncio.Task[None]] = set()
        self._ahead = asyncio.Lock()

    def load(self, cached: Cached, model: Model | None, width: int) -> Steps[Space]:
        """Take in every vector that is to be had without the embedder."""
        index, name = cached.index, (model is None, width)
        space: Space = cached.spaces.get(name) or Space(index, model, width)
        cached.spaces[name] = space
        unopened = model is not None and not self._store.is_open
        pending = index.size - space.seen + len(space.embedded)
        if unopened or pending > _BRIEF_DOCUMENTS or space.matrix.rows * width > _BRIEF_NUMBERS:
            yield
        if unopened:
            self._store.generation()  # Opens the store, which blocks.
        lacking: list[int] = []
        try:
            while space.seen < index.size:
                end = min(space.seen + _STEP_DOCUMENTS, index.size)
                lacking += self._take(space, cached.corpus, range(space.seen, end))
                space.seen = end
                if end < index.size:
                    yield
        finally:
            # The shortest go first, so that a search that cannot wait has as many as possible.
            space.waiting.extend(sorted(lacking, key=index.table[LENGTH].__getitem__))
        while space.refused and space.refused[0][0] <= time.monotonic():
            space.waiting.append(space.refused.popleft()[1])
        space.matrix.add([space.embedded.popleft() for _ in range(len(space.embedded))])
        while space.matrix.round_more():
            yield
        return space

    def fill(self, cached: Cached, space: Space) -> "asyncio.Task[None] | None":
        """The task that is embedding what `space` lacks, if it lacks anything."""
        if space.filling is not None and space.filling.done():
            space.filling = None
        if space.filling is None and space.waiting:
            self._scheduler.check_open()
            space.filling = self._scheduler.start(self._fill(cached, space))
            self._filling.add(space.filling)
            space.filling.add_done_callback(self._filling.discard)
        return space.filling

    async def embed_ahead(self, model: Model, corpus: Corpus, keys: Sequence[bytes]) -> None:
        """For memories that no search waits for. So it lets those that one does go first."""
        while keys:
            while self._filling:
                await asyncio.wait(self._filling)
            async with self._ahead:
                keys = keys[(await self._embed_some(model, corpus, keys))[0] :]

    async def close(self) -> None:
        for task in self._filling:
            task.cancel()
        if self._filling:
            await asyncio.wait(self._filling)
        await self._writer.close()

    def _take(self, space: Space, corpus: Corpus, numbers: range) -> list[int]:
        """Returns the documents that only the embedder can give a vector."""
        keys = {key: number for number in numbers if (key := space.index.keys[number])}
        found, rows = [], {}
        with self._core.rows.read() as core:
            for key, number in keys.items():
                usable = space.model is None or corpus.written_by_the_embedder
                own = corpus.own_vectors(core, key) if usable else []
                if own and len(own[0]) == space.matrix.width:
                    found.append((number, unit_vectors(own, "vector")))
                elif space.model is not None and (row := core.get(key)):
                    rows[key] = row
                elif own:
                    space.misfits[number] = len(own[0])
        held = self._store.find(space.model, rows) if space.model and rows else {}
        space.matrix.add(found + [(keys[key], vectors) for key, vectors in held.items()])
        return [keys[key] for key in rows if key not in held]

    async def _fill(self, cached: Cached, space: Space) -> None:
        assert self._embedding is not None
        assert space.model is not None
        while space.waiting and cached.index is space.index:
            async with self._ahead:  # That batch may be of the same memories.
                numbers = [*islice(space.waiting, self._embedding.batch_size)]
            keys = [space.index.keys[number] for number in numbers]
            taken, made = await self._embed_some(space.model, cached.corpus, keys)
            for number, key in zip(numbers[:taken], keys, strict=False):
                if (vectors := made.get(key)) is not None:
                    space.embedded.append((number, vectors))
                elif key in made:
                    space.refused.append((time.monotonic() + _RETRY_REFUSED_AFTER, number))
                space.waiting.popleft()

    async def _embed_some(
        self, model: Model, corpus: Corpus, keys: Sequence[bytes]
    ) -> tuple[int, dict[bytes, Vectors | None]]:
        """How many of `keys` made one batch, and their vectors. None means that it was refused."""
        embedding = self._embedding
        assert embedding is not None
        async with embedding.turns:
            prepare = partial(self._prepare, model, corpus, keys, embedding.batch_size)
            taken, held, batch = await self._writer.run(prepare)
            texts = [text for _, passages in batch.values() for text in passages]
            vectors, made = iter(await embedding.passages(texts)), []
            for key, (digest, passages) in batch.items():
                rows = list(islice(vectors, len(passages)))
                if all(row is None for row in rows):
                    logger.warning("the embedder refused a memory; keywords still find it")
                else:
                    blank = np.zeros(model.width, np.float32)
                    rows = [blank if row is None else row for row in rows]
                    made.append(Embedded(key, digest, np.array(rows)))
            if made:
                await self._writer.run(partial(self._store.keep, model, made))
        return taken, {**dict.fromkeys(batch), **held, **{each.key: each.vectors for each in made}}

    def _prepare(
        self, model: Model, corpus: Corpus, keys: Sequence[bytes], room: int
    ) -> tuple[int, dict[bytes, Vectors], dict[bytes, tuple[bytes, list[str]]]]:
        """How many of `keys` fill a batch, the stored vectors, and the rest's digests and texts."""
        with self._core.rows.read() as core:
            rows = {key: row for key in keys if key and (row := core.get(key))}
        # Another scope or process may have embedded some while they waited.
        held = self._store.find(model, rows)
        batch: dict[bytes, tuple[bytes, list[str]]] = {}
        for taken, key in enumerate(keys):
            if room <= 0:
                return taken, held, batch
            if key in rows and key not in held and (passages := corpus.passages(rows[key])):
                batch[key] = content_digest(key, rows[key]), passages
                room -= len(passages)
        return len(keys), held, batch
