"""Keeping the embedder's vectors, so that no text is paid for twice. Everything here blocks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from logmem.search import folders
from logmem.search.embedding import Model
from logmem.search.lazy_store import LazyStore
from logmem.search.matrix import Vectors
from logmem.search.vector_rows import DIGEST_BYTES, content_digest
from logmem_projections.fold.projector import Projector
from logmem_projections.rows.types import damaged
from logmem_projections.storage.scans import Transaction

# Passes rows on, until the job that reads them is cancelled.
Stoppable = Callable[[Iterable[Any]], Iterator[Any]]


class Embedded(NamedTuple):
    """The vectors of the content that has `digest`, in the core's row at `key`."""

    key: bytes
    digest: bytes
    vectors: Vectors


class VectorStore(LazyStore):
    def __init__(self, folder: Path, core: Projector, timeout: float) -> None:
        super().__init__(folder / folders.VECTORS, timeout, durable=True)
        self._core = core

    def find(self, model: Model, rows: dict[bytes, bytes]) -> dict[bytes, Vectors]:
        """The stored vectors of those of the core's `rows` that have any."""
        held = self.read(partial(_rows_of, model, rows))
        return {
            key: _vectors(row[DIGEST_BYTES:], model)
            for key, row in held.items()
            if row.startswith(content_digest(key, rows[key]))
        }

    def keep(self, model: Model, made: Sequence[Embedded]) -> None:
        def write(txn: Transaction) -> None:
            prefix = model.record(txn)
            # Read under the write lock, so that nothing forgotten is written after a purge.
            with self._core.rows.read() as core:
                for key, digest, vectors in made:
                    if (row := core.get(key)) and content_digest(key, row) == digest:
                        txn.put(prefix + key, digest + vectors.tobytes())

        self.write(write)


def _rows_of(model: Model, keys: Iterable[bytes], txn: Transaction) -> dict[bytes, bytes]:
    prefix = model.find(txn)
    return {key: row for key in keys if (row := txn.get(prefix + key))} if prefix else {}


def _vectors(raw: bytes, model: Model) -> Vectors:
    if len(raw) % (4 * model.width):
        raise damaged("vectors")
    return np.frombuffer(raw, np.float32).reshape(-1, model.width)
