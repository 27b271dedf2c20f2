"""The rows of the keyword store, which spare a new process the building of a large index.

    HEADS      scope corpus              -> Head
    SEGMENTS   scope corpus segment id   -> a segment and its documents' columns, compressed

`scope` and `corpus` are digests. A small corpus has only a head, which says that it has been
searched. Every process follows the core on its own, so these rows may be old, or missing.
"""

import os
import zlib
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from itertools import islice
from typing import Any

import numpy as np
from msgspec import Struct

from logmem_projections.fold.projector import Cursors, Projector
from logmem_projections.rows import keys
from logmem_projections.rows.types import damaged, pack, unpacker
from logmem_projections.search import segment
from logmem_projections.search.corpus import Corpus, Memories, fingerprint
from logmem_projections.search.following import rows_of
from logmem_projections.search.index import FINGERPRINT, STORED_COLUMNS, Index
from logmem_projections.search.segment import COUNT_BITS, MAX_COUNT, Numbers, Segment
from logmem_projections.storage.scans import Transaction, rows_under

NAME = "keywords"
HEADS = b"h"
SEGMENTS = b"s"

_DIGEST_BYTES = 12
_FASTEST = 1


class Head(Struct, array_like=True):
    """The segments hold every change up to `cursors`, if that is set.

    Each is listed with a bit for each of its documents that is alive. `memories` tells the daemon
    what to keep up, and `revision` is new with each write.
    """

    memories: Memories | None
    revision: bytes
    cursors: Cursors | None
    segments: list[tuple[bytes, bytes]]


class _Packed(Struct, array_like=True):
    keys: list[bytes]
    table: bytes
    terms: str
    holders: bytes
    gaps: bytes
    counts: bytes


unpack_head = unpacker(Head, NAME)
_unpack_segment = unpacker(_Packed, NAME)


def scope_prefix(names: Iterable[bytes], log_id: str) -> bytes:
    """`names` are a scope's namespace, user, agent and conversation tokens."""
    return _digest(keys.token(log_id) + b"".join(names))


def name_of(corpus: Corpus, log_id: str) -> bytes:
    return scope_prefix(keys.tokens(corpus.scope)[:4], log_id) + _digest(corpus.identity())


def head_at(txn: Transaction, name: bytes) -> Head | None:
    row = txn.get(HEADS + name)
    return None if row is None else unpack_head(row)


def head_for(
    corpus: Corpus, index: Index, segments: list[Segment], cursors: Cursors | None
) -> Head:
    listed = [(s.id, np.packbits(index.live[s.first :][: s.size]).tobytes()) for s in segments]
    return Head(corpus if isinstance(corpus, Memories) else None, os.urandom(8), cursors, listed)


def put_head(txn: Transaction, name: bytes, head: Head) -> None:
    """The segments that it does not list are deleted."""
    listed = {SEGMENTS + name + segment_id for segment_id, _ in head.segments}
    for key in segment_keys(txn, name) - listed:
        txn.delete(key)
    txn.put(HEADS + name, pack(head))


def segment_keys(txn: Transaction, name: bytes) -> set[bytes]:
    cursor, found = txn.cursor(), set[bytes]()
    for key in cursor.iternext(values=False) if cursor.set_range(SEGMENTS + name) else ():
        if not key.startswith(SEGMENTS + name):
            break
        found.add(key)
    return found


def encoded(index: Index, held: Segment) -> bytes:
    """Nothing of a dead document is written, since a purge may already have erased it."""
    first, end = held.first, held.first + held.size
    live = index.live[first:end]
    if not live.all():
        held = segment.merge([held], index.live)
    numbers = (held.postings >> COUNT_BITS) - np.uint32(first)
    # From one term to the next the gap is negative. It wraps round here, and back when summed.
    gaps = np.diff(numbers.astype(np.uint16), prepend=np.uint16(0))
    packed = _Packed(
        index.keys[first:end],
        _planes(index.table[:STORED_COLUMNS, first:end] * live),
        "\n".join(held.terms),
        _planes(held.holders.astype(np.uint16)),
        _planes(gaps),
        (held.postings & MAX_COUNT).astype(np.uint8).tobytes(),
    )
    return zlib.compress(pack(packed), _FASTEST)


def append_to(index: Index, segment_id: bytes, alive: bytes, row: bytes) -> None:
    packed, first = _decoded(row), index.size
    numbers = _from_planes(packed.gaps, np.uint16).cumsum(dtype=np.uint16).astype(np.uint32)
    postings = (numbers + np.uint32(first)) << COUNT_BITS | np.frombuffer(packed.counts, np.uint8)
    holders = _from_planes(packed.holders, np.uint16).astype(np.int64)
    loaded = Segment(first, len(packed.keys), packed.terms.split(), holders, postings)
    loaded.id = segment_id
    bits = np.unpackbits(np.frombuffer(alive, np.uint8)).tolist()
    live_keys = [key if bit else b"" for key, bit in zip(packed.keys, bits, strict=False)]
    index.append(loaded, live_keys, _table(packed))


def purged_rows(core: Projector, txn: Transaction) -> Iterator[tuple[bytes, bytes]]:
    """The segments whose every document is still in the core as it was, and their heads.

    The next search indexes again what the other segments held.
    """
    for head_key, head_row in rows_under(txn, HEADS):
        head, name, kept = unpack_head(head_row), head_key[len(HEADS) :], []
        if head.memories is not None and _names_an_empty_scope(core, head.memories):
            continue
        for segment_id, alive in head.segments:
            key = SEGMENTS + name + segment_id
            if (row := txn.get(key)) and _is_current(core, _decoded(row)):
                kept.append((segment_id, alive))
                yield key, row
        if kept or head.memories is not None:
            yield head_key, pack(Head(head.memories, head.revision, None, kept))


def _names_an_empty_scope(core: Projector, corpus: Memories) -> bool:
    with core.rows.read() as txn:
        parts = [Memories(scope, ()).streams(txn) for scope in (corpus.scope, *corpus.shared)]
        return not all(list(islice(rows_of(txn, streams), 1)) for streams in parts)


def _is_current(core: Projector, packed: _Packed) -> bool:
    fingerprints = _table(packed)[FINGERPRINT].tolist()
    with core.rows.read() as txn:
        held = zip(packed.keys, fingerprints, strict=True)
        return all(fingerprint(txn.get(key, b"")) == known for key, known in held if key)


def _decoded(row: bytes) -> _Packed:
    try:
        return _unpack_segment(zlib.decompress(row))
    except zlib.error:
        raise damaged(NAME) from None


def _table(packed: _Packed) -> Numbers:
    return _from_planes(packed.table, np.int64).reshape(STORED_COLUMNS, -1)


def _planes(numbers: "np.ndarray[Any, Any]") -> bytes:
    """Every first byte, then every second, and so on. High bytes then lie in long equal runs."""
    return np.ascontiguousarray(numbers).view(np.uint8).reshape(-1, numbers.itemsize).T.tobytes()


def _from_planes(planes: bytes, kind: type) -> "np.ndarray[Any, Any]":
    size = np.dtype(kind).itemsize
    columns = np.frombuffer(planes, np.uint8).reshape(size, len(planes) // size).T
    return np.ascontiguousarray(columns).view(kind).ravel()


def _digest(identity: bytes) -> bytes:
    return blake2b(identity, digest_size=_DIGEST_BYTES).digest()
