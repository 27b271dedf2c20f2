"""What the searchers of one handle's shards share: the user's models, and room in memory."""

from collections.abc import Callable
from typing import Any

from logmem.search import indexes
from logmem.search.embedding import Embedding
from logmem.search.hooks import Hook
from logmem.search.lru import LruCache


class Common:
    def __init__(self, embedder: Callable[..., Any] | None, timeout: float) -> None:
        self.reranking = Hook("reranker", timeout)
        self.embedding = embedder and Embedding(embedder, timeout)
        self.recent: LruCache[indexes.Cached, indexes.Cached] = LruCache(indexes.KEPT_BYTES)

    async def close(self) -> None:
        await self.reranking.close()
        if self.embedding is not None:
            await self.embedding.close()
