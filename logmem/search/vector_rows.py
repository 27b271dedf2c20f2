"""The rows of the vector store. Scopes share them, so a memory is embedded once for each model.

    MODELS   model                -> its name, and its vector for a fixed text
    VECTORS  model MEMORIES key   -> a unit vector, as 32-bit floats

This needs no numpy, so an install without it can still purge.
"""

from collections.abc import Iterator

from logmem_projections.fold.projector import Projector
from logmem_projections.storage.scans import Transaction, rows_under

MODELS = b"m"
VECTORS = b"v"
MODEL_BYTES = 8


def live_rows(core: Projector, txn: Transaction) -> Iterator[tuple[bytes, bytes]]:
    yield from rows_under(txn, MODELS)
    with core.rows.read() as memories:
        for key, row in rows_under(txn, VECTORS):
            if memories.get(key[len(VECTORS) + MODEL_BYTES :]) is not None:
                yield key, row
