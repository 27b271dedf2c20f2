"""Where a projection differs from a fresh fold. Rows are named, and their content is not shown."""

from collections.abc import Iterator
from contextlib import suppress

from logmem_projections.errors import Damaged
from logmem_projections.fold.projector import Projector
from logmem_projections.rows import keys
from logmem_projections.rows.types import scope_of, unpack_item, unpack_named
from logmem_projections.storage.generation import Generation
from logmem_projections.storage.scans import Transaction

_TABLES = {
    keys.MEMORIES: "memory",
    keys.BY_USER: "entry of the index by user",
    keys.BY_AGENT: "entry of the index by agent",
    keys.IDS: "id",
    keys.TOMBSTONES: "tombstone",
    keys.FEEDBACK: "feedback",
    keys.VECTORS: "vector",
    keys.NAMED: "named key",
    keys.EXPIRING: "expiry",
    keys.CLEARS: "clear",
    keys.VERSIONS: "assertion",
    keys.BOUNDARIES: "boundary of a key's versions",
    keys.SOURCES: "list of sources",
    keys.FORGET_ALLS: "clear",
    keys.REVISIONS: "revision",
}


def data_rows(txn: Transaction) -> Iterator[tuple[bytes, bytes]]:
    return (row for row in txn.cursor().iternext() if row[0][:1].islower())


def differences(live: Transaction, fresh: Transaction) -> Iterator[str]:
    """Looks rows up as reads do, so a damaged tree shows even if its leaves are right."""
    expected = 0
    for key, row in data_rows(fresh):
        found = live.get(key)
        expected += found is not None
        if found != row:
            yield f"{_named(key, row)} {'is missing' if found is None else 'differs from the log'}"
    if sum(1 for _ in data_rows(live)) != expected:
        for key, row in data_rows(live):
            if fresh.get(key) is None:
                yield f"{_named(key, row)} is not in the log"


def _named(key: bytes, row: bytes) -> str:
    table = _TABLES.get(key[:1], "row")
    with suppress(Damaged):
        if key.startswith(keys.MEMORIES):
            item = unpack_item(row)
            return f"{table} {item.id!r} in {scope_of(item)}"
        if key.startswith(keys.NAMED):
            named = unpack_named(row)
            return f"{table} {named.key!r} in {named.scope}"
    return f"{table} {key!r}"


class Snapshot:
    """A projection as it stands now, held while a fresh fold gets as far."""

    def __init__(self, live: Projector) -> None:
        self._txn = live.rows.read()
        self.cursors = live.cursors(self._txn)
        self.close = self._txn.abort

    def differences(self, fresh: Generation) -> Iterator[str]:
        with fresh.read() as txn:
            yield from differences(self._txn, txn)
