"""Calling the user's embedder, and telling which model it is.

A name is no proof of a model: every lambda has the same one, and a service can change behind
its name. So a model is also known by its vector for a fixed text, and rows of two never mix.
"""

import asyncio
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from http import HTTPStatus
from math import inf
from typing import Any

import numpy as np

from logmem.search.hooks import Hook, HookFailed, HookTimedOut, is_async, is_free
from logmem.search.matrix import Vectors, unit_vectors
from logmem.search.vector_rows import MODEL_BYTES, MODELS, VECTORS, name_of
from logmem_projections.errors import InvalidInput
from logmem_projections.rows.types import pack, unpacker
from logmem_projections.search.passages import MAX_CHARACTERS
from logmem_projections.storage.scans import Transaction, rows_under

PROBE = "The quick brown fox asks for a window seat, and drinks 2 cups of tea."
# Hosted models answer a little differently each time.
_SAME_MODEL_DISTANCE = 0.1

_FIRST_BATCH, _LARGEST_BATCH = 8, 32
_SLOW_SHARE = 0.25
_ASYNC_BATCHES = 4
# In seconds. A batch waits out a few short rests, and leaves a longer one to a later search.
_FIRST_BACKOFF, _LONGEST_BACKOFF, _LONGEST_WAIT = 0.25, 30.0, 1.0
_FORGIVEN_AFTER = 5.0
_MOST_WAITS = 3
_STATUS_ATTRIBUTES = ("status_code", "status", "code")
_RATE_LIMIT = re.compile(r"\b429\b|rate.?limit|too.?many.?requests", re.IGNORECASE).search

_unpack_model = unpacker(tuple[str, bytes], "vectors")


class Model:
    """What tells one embedder's vectors from another's."""

    def __init__(self, name: str, probe: Vectors) -> None:
        self.name = name
        self.probe = probe
        self.width = len(probe)

    @classmethod
    def all_in(cls, txn: Transaction) -> Iterator[tuple[bytes, "Model"]]:
        """Each recorded model, with the prefix of its vectors."""
        for key, row in rows_under(txn, MODELS):
            name, probe = _unpack_model(row)
            yield VECTORS + key[len(MODELS) :], cls(name, np.frombuffer(probe, np.float32))

    def find(self, txn: Transaction) -> bytes | None:
        """The prefix of this model's vectors, if it has been recorded."""
        for prefix, other in self.all_in(txn):
            alike = other.name == self.name and other.width == self.width
            if alike and np.linalg.norm(other.probe - self.probe) < _SAME_MODEL_DISTANCE:
                return prefix
        return None

    def record(self, txn: Transaction) -> bytes:
        if prefix := self.find(txn):
            return prefix
        model = os.urandom(MODEL_BYTES)
        txn.put(MODELS + model, pack((self.name, self.probe.tobytes())))
        return VECTORS + model


class Embedding:
    """The one way to the embedder. Batches of memories take turns, and a query passes them."""

    def __init__(self, embedder: Callable[..., Any], timeout: float) -> None:
        self._embedder = embedder
        self._timeout = timeout
        self._hook = Hook("embedder", timeout)
        self._name = name_of(embedder)
        self._model: Model | None = None
        self._backoff, self._limited_at = _FIRST_BACKOFF, -inf
        self.batch_size = _FIRST_BATCH
        self.turns = asyncio.Semaphore(_ASYNC_BATCHES if is_async(embedder) else 1)

    async def model(self, deadline: float | None = None) -> Model:
        if self._model is None:
            self._model = Model(self._name, (await self._embed([PROBE], deadline))[0])
        return self._model

    async def query(self, text: str, deadline: float) -> Vectors:
        function = getattr(self._embedder, "embed_queries", None)
        vector: Vectors = (await self._embed([text], deadline, function))[0]
        return vector

    async def passages(self, texts: Sequence[str]) -> list[Vectors | None]:
        """None for a text that the embedder refuses twice, while it takes others."""
        vectors: list[Vectors | None] = []
        waits = 0
        while batch := texts[len(vectors) : len(vectors) + self.batch_size]:
            try:
                vectors += await self._each(batch)
            except HookTimedOut:
                if len(batch) == 1:
                    raise
                self.batch_size = max(len(batch) // 4, 1)
            except HookFailed:
                waits += 1
                if waits > _MOST_WAITS or not 0 < self._hook.rest_left <= _LONGEST_WAIT:
                    raise
                await asyncio.sleep(self._hook.rest_left + 0.001)
        return vectors

    async def close(self) -> None:
        # ONNX Runtime aborts a process that exits during a call, and its calls are brief.
        await self._hook.close(_LONGEST_WAIT if is_free(self._embedder) else 0)

    async def _each(self, texts: Sequence[str], *, again: bool = True) -> list[Vectors | None]:
        began = time.monotonic()
        try:
            vectors = await self._embed(texts, None)
        except (HookFailed, InvalidInput) as error:
            if isinstance(error, HookFailed) and _is_outage(error.__cause__):
                raise
            await self._embed([PROBE], None)  # Raises if the embedder is of no use for any text.
        else:
            # A query waits for the batch ahead of it, so one must take a small part of the timeout.
            share = (time.monotonic() - began) / self._timeout
            if share > _SLOW_SHARE:
                self.batch_size = max(len(texts) // 2, 1)
            elif share < _SLOW_SHARE / 2 and len(texts) == self.batch_size:
                self.batch_size = min(2 * len(texts), _LARGEST_BATCH)
            return list(vectors)
        if half := len(texts) // 2:
            return await self._each(texts[:half]) + await self._each(texts[half:])
        return await self._each(texts, again=False) if again else [None]

    async def _embed(
        self,
        texts: Sequence[str],
        deadline: float | None,
        function: Callable[..., Any] | None = None,
    ) -> Vectors:
        texts = [text[:MAX_CHARACTERS].encode(errors="replace").decode() for text in texts]
        try:
            answer = await self._hook.call(
                function or self._embedder,
                list(texts),
                deadline=deadline,
                may_be_slow=len(texts) > 1,
            )
        except HookFailed as failure:
            if _is_rate_limit(failure.__cause__):
                self._back_off()
            raise
        if isinstance(answer, list) and not answer:
            raise HookFailed("the embedder returned no vectors")
        vectors = unit_vectors(answer, "what the embedder returned")
        width = vectors.shape[1] if self._model is None else self._model.width
        if vectors.shape != (len(texts), width):
            raise InvalidInput(
                f"the embedder returned {len(vectors)} vectors of {vectors.shape[1]} numbers for "
                f"{len(texts)} texts; it must return one for each text, always of length {width}"
            )
        return vectors

    def _back_off(self) -> None:
        """Twice as long as last time, unless that was a while ago."""
        if not self._hook.rest_left:
            again = time.monotonic() - self._limited_at < self._backoff + _FORGIVEN_AFTER
            self._backoff = min(2 * self._backoff, _LONGEST_BACKOFF) if again else _FIRST_BACKOFF
            self._limited_at = time.monotonic()
            self._hook.rest(self._backoff, "the embedder is at its rate limit")


def _status(error: BaseException | None) -> int | None:
    """An HTTP status, where the common clients keep it."""
    holders = error, getattr(error, "response", None)
    found = [getattr(each, name, None) for each in holders for name in _STATUS_ATTRIBUTES]
    return next((status for status in found if isinstance(status, int)), None)


def _is_rate_limit(error: BaseException | None) -> bool:
    if (status := _status(error)) is not None:
        return status == HTTPStatus.TOO_MANY_REQUESTS
    return bool(_RATE_LIMIT(f"{type(error).__name__} {error}"))


def _is_outage(error: BaseException | None) -> bool:
    """Whether the embedder said that it is busy, or gave no answer, so that it is best left alone.

    One text can cause any other failure: a 500 from the model, a 403 from a firewall, or a dropped
    connection from a worker that crashed. The probe tells those from a service that is down.
    """
    is_busy = _status(error) == HTTPStatus.SERVICE_UNAVAILABLE or _is_rate_limit(error)
    return error is None or is_busy
