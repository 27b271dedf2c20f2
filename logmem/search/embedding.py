"""Calling the user's embedder, and telling which model it is.

A name is no proof of a model: every lambda has the same one, and a service can change behind
its name. So a model is also known by its vector for a fixed text, and rows of two never mix.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from logmem.search.hooks import Hook, HookFailed
from logmem.search.matrix import Vectors, unit_vectors
from logmem.search.vector_rows import MODEL_BYTES, MODELS, VECTORS
from logmem_projections.errors import InvalidInput
from logmem_projections.rows.types import pack, unpacker
from logmem_projections.storage.scans import Transaction, rows_under

PROBE = "The quick brown fox asks for a window seat, and drinks 2 cups of tea."
# Hosted models answer a little differently each time.
_SAME_MODEL_DISTANCE = 0.1
# Few models read further, and hosted ones refuse a text that is too long.
_MAX_CHARACTERS = 4000

_unpack_model = unpacker(tuple[str, bytes], "vectors")


class Model:
    """What tells one embedder's vectors from another's."""

    def __init__(self, name: str, probe: Vectors) -> None:
        self._name = name
        self._probe = probe
        self.width = len(probe)

    def find(self, txn: Transaction) -> bytes | None:
        """The prefix of this model's vectors, if it has been recorded."""
        for key, row in rows_under(txn, MODELS):
            name, raw = _unpack_model(row)
            probe = np.frombuffer(raw, np.float32)
            alike = name == self._name and len(probe) == self.width
            if alike and np.linalg.norm(probe - self._probe) < _SAME_MODEL_DISTANCE:
                return VECTORS + key[len(MODELS) :]
        return None

    def record(self, txn: Transaction) -> bytes:
        if prefix := self.find(txn):
            return prefix
        model = os.urandom(MODEL_BYTES)
        txn.put(MODELS + model, pack((self._name, self._probe.tobytes())))
        return VECTORS + model


class Embedding:
    def __init__(self, embedder: Callable[..., Any], timeout: float) -> None:
        self._hook = Hook(embedder, "embedder", timeout)
        self._name = _name_of(embedder)
        self._model: Model | None = None

    async def model(self) -> Model:
        if self._model is None:
            self._model = Model(self._name, (await self.embed([PROBE]))[0])
        return self._model

    async def embed(self, texts: Sequence[str]) -> Vectors:
        texts = [text[:_MAX_CHARACTERS].encode(errors="replace").decode() for text in texts]
        vectors = unit_vectors(await self._hook(list(texts)), "what the embedder returned")
        width = vectors.shape[1] if self._model is None else self._model.width
        if vectors.shape != (len(texts), width):
            raise InvalidInput(
                f"the embedder returned {len(vectors)} vectors of {vectors.shape[1]} numbers for "
                f"{len(texts)} texts; it must return one for each text, always of length {width}"
            )
        return vectors

    async def embed_each(self, texts: Sequence[str], *, again: bool = True) -> list[Vectors | None]:
        """None for a text that the embedder refuses twice, while it takes others."""
        try:
            return list(await self.embed(texts))
        except (HookFailed, InvalidInput):
            await self.embed([PROBE])  # Raises if the embedder is down, or of no use for any text.
        if half := len(texts) // 2:
            return await self.embed_each(texts[:half]) + await self.embed_each(texts[half:])
        return await self.embed_each(texts, again=False) if again else [None]

    async def close(self) -> None:
        await self._hook.close()


def _name_of(embedder: object) -> str:
    model = getattr(getattr(embedder, "__self__", embedder), "model", None)
    if isinstance(model, str):
        return model
    return str(getattr(embedder, "__qualname__", type(embedder).__qualname__))
