"""Finding the searched scopes that have changed, to catch them up ahead of a search."""

from functools import partial
from hashlib import blake2b
from itertools import islice

from logmem.search.lazy_store import LazyStore
from logmem_projections.fold import index_feed
from logmem_projections.fold.projector import Cursors, Projector
from logmem_projections.search import stored
from logmem_projections.search.corpus import Memories, scopes_holding
from logmem_projections.search.following import Steps, rows_of
from logmem_projections.storage.scans import Transaction, rows_under

_HEADS_PER_STEP = 256
_SUMMED_ROWS = 256


class ChangedScopes:
    """The core's feed says which changed. After more writes than it records, a checksum does."""

    def __init__(self, store: LazyStore, core: Projector) -> None:
        self._store = store
        self._core = core
        self._cursors: Cursors | None = None
        self._checksums: dict[bytes, bytes] = {}

    def find(self) -> Steps[tuple[Cursors, dict[Memories, tuple[bytes, bytes]]]]:
        """The cursors to pass to `finish`, and each corpus with what to pass to `visited`."""
        with self._core.rows.read() as core:
            cursors = self._core.cursors(core)
        found: dict[Memories, tuple[bytes, bytes]] = {}
        if cursors == self._cursors:
            return cursors, found
        yield
        if not self._store.open_if_present():
            return cursors, found
        with self._core.rows.read() as core:
            changed = self._cursors and index_feed.between(core, self._cursors, cursors, b"")
        prefixes, log_id = [b""], self._core.source.header.id
        if isinstance(changed, set):
            prefixes = [stored.scope_prefix(names, log_id) for names in scopes_holding(changed)]
        for count, prefix in enumerate(prefixes, 1):
            start = stored.HEADS + prefix
            while heads := self._store.read(partial(_heads, stored.HEADS + prefix, start)):
                with self._core.rows.read() as core:
                    for key, row in heads:
                        if corpus := stored.unpack_head(row).memories:
                            checksum = _checksum(core, corpus)
                            if not checksum or checksum != self._checksums.get(key):
                                found[corpus] = key, checksum
                start = heads[-1][0] + b"\x00"
                yield
            if count % _HEADS_PER_STEP == 0:
                yield
        return cursors, found

    def visited(self, key: bytes, checksum: bytes) -> None:
        self._checksums[key] = checksum

    def finish(self, cursors: Cursors) -> None:
        self._cursors = cursors


def searched_among(keys: list[bytes], log_id: str, txn: Transaction) -> list[bytes]:
    """Those of the MEMORIES keys that some searched scope covers. Each such scope has a head."""

    def has_head(names: tuple[bytes, ...]) -> bool:
        return any(rows_under(txn, stored.HEADS + stored.scope_prefix(names, log_id)))

    return [key for key in keys if any(map(has_head, scopes_holding([key])))]


def _heads(prefix: bytes, start: bytes, txn: Transaction) -> list[tuple[bytes, bytes]]:
    return list(islice(rows_under(txn, prefix, start), _HEADS_PER_STEP))


def _checksum(core: Transaction, corpus: Memories) -> bytes:
    """Empty for a large corpus, which is always visited."""
    rows = [row or b"" for _, row in islice(rows_of(core, corpus.streams(core)), _SUMMED_ROWS)]
    return b"" if len(rows) == _SUMMED_ROWS else blake2b(b"".join(rows), digest_size=8).digest()
