"""The indexes that this process holds in memory: loading them, catching them up, storing them.

A purge must leave no forgotten term on disk, though a process may still hold it in memory. So an
index is written only to the generation of the store that was live before it last caught up. A
purge ends by switching generation, and drops whatever was written to the old one meanwhile.
"""

import asyncio
import logging
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from logmem.search.lazy_store import LazyStore
from logmem.search.lru import LruCache
from logmem_projections.errors import Unavailable
from logmem_projections.fold.projector import Cursors, Projector
from logmem_projections.search import following, stored
from logmem_projections.search.corpus import Corpus
from logmem_projections.search.following import Steps
from logmem_projections.search.index import Index
from logmem_projections.search.terms import analyzer_for
from logmem_projections.storage.scans import Transaction

KEPT_BYTES = 2**30
# So a process that has no vectors keeps half as much.
_INDEX_WEIGHT = 2
# Less than this is indexed again in a few milliseconds, so it is not worth storing.
SAVED_DOCUMENTS, _SAVED_POSTINGS = 512, 30_000
# A long build is stored as it goes, so that a process that ends early leaves its work behind.
_CHECKPOINT_DOCUMENTS, _CHECKPOINT_POSTINGS = 65_536, 2_000_000
# Storing an index can wait for another day, and a search should not wait for it.
_LOCK_SECONDS = 0.1
_LEAST_DEAD = 256
_BRIEF_DOCUMENTS = 2000

logger = logging.getLogger("logmem.search")


class Cached:
    """A corpus's index, and the vectors that go with its numbers. `lock` guards both."""

    def __init__(self, corpus: Corpus, name: bytes) -> None:
        self.corpus = corpus
        self.name = name
        self.lock = asyncio.Lock()
        self.index = Index(analyzer_for(corpus.languages))
        self.spaces: dict[Any, Any] = {}
        # None until the index is loaded. The revision is that of the stored head, when last seen.
        self.generation: Path | None = None
        self.revision: bytes | None = None

    def replace(self, index: Index) -> None:
        self.index, self.spaces = index, {}


class IndexCache:
    def __init__(self, store: LazyStore, core: Projector, recent: LruCache[Cached, Cached]) -> None:
        self._store = store
        self._core = core
        self._recent = recent
        # One that is in use is found here even once it is evicted, so none is ever built twice.
        self._in_use: WeakValueDictionary[Corpus, Cached] = WeakValueDictionary()

    def of(self, corpus: Corpus) -> Cached:
        if (cached := self._in_use.get(corpus)) is None:
            name = stored.name_of(corpus, self._core.source.header.id)
            cached = self._in_use[corpus] = Cached(corpus, name)
        return cached

    def keep(self, cached: Cached) -> None:
        """Note that it was used, and what it weighs now."""
        vectors = sum([space.matrix.nbytes for space in list(cached.spaces.values())])
        self._recent.put(cached, cached, _INDEX_WEIGHT * cached.index.nbytes + vectors)

    def let_go(self) -> None:
        for cached in list(self._in_use.values()):
            self._recent.discard(cached)

    def catch_up(self, cached: Cached, now: int, *, saves: bool = True) -> Steps[None]:
        if cached.generation is None:
            yield
            yield from self._load(cached)
        if wasteful := cached.index.dead > max(len(cached.index.numbers), _LEAST_DEAD):
            cached.replace(Index(cached.index.analyzer))
        index, generation = cached.index, self._store.generation()
        is_new, size = index.cursors is None and not index.numbers, index.size
        for _ in following.catch_up(index, cached.corpus, self._core):
            yield
            if saves and is_new and _is_unsaved(index, _CHECKPOINT_DOCUMENTS, _CHECKPOINT_POSTINGS):
                yield from self._save(cached, generation, None)
        if index.next_expiry <= now and index.size > _BRIEF_DOCUMENTS:
            yield
        index.expire(now)
        unknown = generation != cached.generation or cached.revision is None
        cached.generation = generation
        if index.size != size or self._recent.get(cached) is None:
            self.keep(cached)
        if saves and (wasteful or (unknown and index.numbers) or _is_unsaved(index)):
            yield
            yield from self._save(cached, generation, index.cursors)

    def _load(self, cached: Cached) -> Steps[None]:
        generation, index = self._store.generation(), Index(cached.index.analyzer)
        head = self._store.read(partial(stored.head_at, name=cached.name))
        for segment_id, alive in head.segments if head else ():
            key = stored.SEGMENTS + cached.name + segment_id
            if row := self._store.read(partial(_row_at, key)):
                stored.append_to(index, segment_id, alive, row)
                yield
        if head is not None:
            cached.revision = head.revision
            index.cursors = head.cursors if len(index.segments) == len(head.segments) else None
        cached.replace(index)
        cached.generation = generation

    def _save(self, cached: Cached, generation: Path, cursors: Cursors | None) -> Steps[None]:
        index, name = cached.index, cached.name
        postings = sum([len(segment.postings) for segment in index.segments])
        is_large = len(index.numbers) >= SAVED_DOCUMENTS or postings >= _SAVED_POSTINGS
        segments = index.segments if is_large and index.numbers else []
        head = stored.head_for(cached.corpus, index, segments, cursors if segments else None)
        wanted = {stored.SEGMENTS + name + segment.id: segment for segment in segments}
        index.unsaved_documents = index.unsaved_postings = 0

        theirs = self._store.read(partial(stored.head_at, name=name))
        seen, cached.revision = cached.revision, theirs.revision if theirs else None
        if theirs is None and not index.numbers:
            return  # A head would name a scope that may have been erased.
        if theirs is not None:
            # If another process is keeping the index stored, two would only undo each other.
            kept_by_another = theirs.cursors is not None and theirs.revision != seen
            if kept_by_another or not (segments or theirs.segments):
                return

        def put_segment(key: bytes, row: bytes, txn: Transaction) -> None:
            if self._store.generation() == generation:
                txn.put(key, row)

        def put_head(txn: Transaction) -> None:
            is_whole = wanted.keys() <= stored.segment_keys(txn, name)
            if is_whole and self._store.generation() == generation:
                stored.put_head(txn, name, head)
                cached.revision = head.revision

        try:
            for key in wanted.keys() - self._store.read(partial(stored.segment_keys, name=name)):
                row = stored.encoded(index, wanted[key])
                self._store.write(partial(put_segment, key, row), _LOCK_SECONDS)
                yield
            self._store.write(put_head, _LOCK_SECONDS)
        except Unavailable as error:
            logger.info("an index was not stored, so another process may build it again: %s", error)


def _is_unsaved(
    index: Index, documents: int | None = None, postings: int = _SAVED_POSTINGS
) -> bool:
    documents = documents or SAVED_DOCUMENTS
    return index.unsaved_documents >= documents or index.unsaved_postings >= postings


def _row_at(key: bytes, txn: Transaction) -> bytes | None:
    return txn.get(key)
