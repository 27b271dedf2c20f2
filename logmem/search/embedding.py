"""Calling the user's embedder, and keeping what it made.

    MODELS   model                -> its name, and its vector for PROBE
    VECTORS  model MEMORIES key   -> a unit vector, as 32-bit floats

A name is no proof of a model: every lambda has the same one, and a service can change behind
its name. So a model is also known by its vector for a fixed text, and rows of two never mix.
"""

import asyncio
import inspect
import os
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import numpy as np

from logmem.search.matrix import Vectors, unit_vectors
from logmem.worker import Worker
from logmem_projections.errors import InvalidInput
from logmem_projections.rows import pack, unpacker
from logmem_projections.scans import Transaction, rows_under

MODELS = b"m"
VECTORS = b"v"
MODEL_BYTES = 8

PROBE = "The quick brown fox asks for a window seat, and drinks 2 cups of tea."
# Hosted models answer a little differently each time.
_SAME_MODEL_DISTANCE = 0.1
# Few models read further, and hosted ones refuse a text that is too long.
_MAX_CHARACTERS = 4000

_unpack_model = unpacker(tuple[str, bytes])


class EmbedderDown(Exception):
    """The embedder raised, or took too long."""


class Embedding:
    def __init__(self, embedder: Callable[[list[str]], Any], timeout: float) -> None:
        self._embedder = embedder
        self._timeout = timeout
        self._worker = Worker("logmem-embedder")
        self._probe: Vectors | None = None
        self.name = _name_of(embedder)

    async def probe(self) -> Vectors:
        if self._probe is None:
            self._probe = (await self.embed([PROBE]))[0]
        return self._probe

    async def embed(self, texts: Sequence[str]) -> Vectors:
        texts = [text[:_MAX_CHARACTERS].encode(errors="replace").decode() for text in texts]
        try:
            async with asyncio.timeout(self._timeout):
                answer = await self._call(texts)
        except Exception as error:
            # Only the type: a service's message may quote the text.
            raise EmbedderDown(type(error).__name__) from error
        vectors = unit_vectors(answer, "what the embedder returned")
        width = vectors.shape[1] if self._probe is None else len(self._probe)
        if vectors.shape != (len(texts), width):
            raise InvalidInput(
                f"the embedder returned {len(vectors)} vectors of {vectors.shape[1]} numbers for "
                f"{len(texts)} texts; it must return one for each text, always of length {width}"
            )
        return vectors

    async def close(self) -> None:
        await self._worker.close(0)

    async def _call(self, texts: list[str]) -> Any:
        if inspect.iscoroutinefunction(self._embedder):
            return await self._embedder(texts)
        answer = await self._worker.run(lambda: self._embedder(texts))
        return await answer if isinstance(answer, Awaitable) else answer


def find_model(txn: Transaction, name: str, probe: Vectors) -> bytes | None:
    """The prefix of this model's vectors, if it has been recorded."""
    for key, row in rows_under(txn, MODELS):
        known_name, raw = _unpack_model(row)
        known = np.frombuffer(raw, np.float32)
        alike = known.shape == probe.shape and np.linalg.norm(known - probe) < _SAME_MODEL_DISTANCE
        if alike and known_name == name:
            return VECTORS + key[len(MODELS) :]
    return None


def record_model(txn: Transaction, name: str, probe: Vectors) -> bytes:
    if prefix := find_model(txn, name, probe):
        return prefix
    model = os.urandom(MODEL_BYTES)
    txn.put(MODELS + model, pack((name, probe.tobytes())))
    return VECTORS + model


def _name_of(embedder: object) -> str:
    model = getattr(getattr(embedder, "__self__", embedder), "model", None)
    if isinstance(model, str):
        return model
    return str(getattr(embedder, "__qualname__", type(embedder).__qualname__))
