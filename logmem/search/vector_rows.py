"""The rows of the vector store. Scopes share them, so a memory is embedded once for each model.

    MODELS   model              -> its name, and its vector for a fixed text
    VECTORS  model a row's key  -> a digest of that row's content, then a vector for each passage
    PROGRESS                    -> how far through the log the background embedding has come

A vector is a unit vector of 32-bit floats. The key is one of MEMORIES or NAMED. A row can change
in place, so vectors count only while the digest matches.
"""

from collections.abc import Iterator
from hashlib import blake2b
from itertools import islice

from msgspec import Struct

from logmem_projections.fold.projector import Projector
from logmem_projections.rows import keys
from logmem_projections.rows.types import pack, unpack_entry, unpack_item, unpacker
from logmem_projections.storage.scans import Transaction, rows_under

MODELS = b"m"
VECTORS = b"v"
PROGRESS = b"p"
MODEL_BYTES = 8
DIGEST_BYTES = 12

_CHECKED_AT_ONCE = 1024


class Progress(Struct):
    """It holds only for the same log and the same embedder's name."""

    log_id: str
    embedder: str
    cursors: tuple[int, ...]


_unpack_progress = unpacker(Progress, "vectors")


def progress_in(txn: Transaction) -> Progress | None:
    return _unpack_progress(row) if (row := txn.get(PROGRESS)) else None


def name_of(embedder: object) -> str:
    model = getattr(getattr(embedder, "__self__", embedder), "model", None)
    if isinstance(model, str):
        return model
    return str(getattr(embedder, "__qualname__", type(embedder).__qualname__))


def content_digest(key: bytes, row: bytes) -> bytes:
    """Feedback, and a store item's new ttl, change a row but not this."""
    if key.startswith(keys.MEMORIES):
        content = unpack_item(row).content
    elif isinstance(content := unpack_entry(row).value, dict):
        content = [content.get("value"), content.get("index")]
    return blake2b(pack(content), digest_size=DIGEST_BYTES).digest()


def live_rows(core: Projector, txn: Transaction) -> Iterator[tuple[bytes, bytes]]:
    """All but the vectors whose content the core no longer has."""
    yield from rows_under(txn, MODELS)
    yield from rows_under(txn, PROGRESS)
    rows = rows_under(txn, VECTORS)
    while batch := list(islice(rows, _CHECKED_AT_ONCE)):
        core_keys = [key[len(VECTORS) + MODEL_BYTES :] for key, _ in batch]
        with core.rows.read() as memories:
            core_rows = list(map(memories.get, core_keys))
        for (key, row), core_key, core_row in zip(batch, core_keys, core_rows, strict=True):
            if core_row is not None and row.startswith(content_digest(core_key, core_row)):
                yield key, row
