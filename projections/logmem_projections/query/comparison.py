"""Where a projection differs from a fresh fold. Rows are named, and their content is not shown."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, takewhile

from logmem_projections.errors import Damaged
from logmem_projections.fold import clears, horizon
from logmem_projections.fold.projector import Projector
from logmem_projections.rows import keys
from logmem_projections.rows.types import scope_of, unpack_item, unpack_named
from logmem_projections.storage.generation import Generation
from logmem_projections.storage.scans import Transaction, rows_under

_SLICE_ROWS = 4000
_TABLES = {
    keys.MEMORIES: "memory",
    keys.BY_USER: "entry of the index by user",
    keys.BY_AGENT: "entry of the index by agent",
    keys.ACTIVITY: "entry of the index by time",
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
    keys.GAPS: "gap",
    keys.OUTLINES: "outline of a key's versions",
    keys.PLACES: "place in a session",
    keys.BY_AGE: "entry of the index by age",
    keys.FACTS: "entry of an index of facts",
    keys.IDLING: "idle deadline",
    keys.USAGE: "usage",
}


def data_rows(txn: Transaction, start: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
    """Those of the tables with small letters, from the key `start` on."""
    rows = rows_under(txn, b"", max(start, b"a"))
    return (row for row in rows if not horizon.is_lapsed_row(txn, *row))


def differences(
    live: Transaction, fresh: Transaction, start: bytes = b"", end: bytes = keys.PAST
) -> Iterator[str]:
    """Looks rows up as reads do, so a damaged tree shows even if its leaves are right."""

    def rows_of(txn: Transaction) -> Iterator[tuple[bytes, bytes]]:
        return takewhile((end,).__gt__, data_rows(txn, start))

    expected = 0
    for key, row in rows_of(fresh):
        found = live.get(key)
        expected += found is not None
        if found != row:
            yield f"{_named(key, row)} {'is missing' if found is None else 'differs from the log'}"
    if sum(1 for _ in rows_of(live)) != expected:
        for key, row in rows_of(live):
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


class Moment:
    """A projection as it stands now, held only while a fresh fold gets as far."""

    def __init__(self, live: Projector) -> None:
        self._txn = live.rows.read()
        self.cursors = live.cursors(self._txn)
        self.is_swept = not clears.pending_in(self._txn)
        self.close = self._txn.abort

    def compare(self, fresh: Generation, start: bytes) -> tuple[list[str], bytes | None]:
        """One slice of rows from the key `start` on, and where the next begins."""
        with fresh.read() as txn:
            lasts = (islice(data_rows(each, start), _SLICE_ROWS, None) for each in (txn, self._txn))
            end = min(next(rows, (keys.PAST,))[0] for rows in lasts)
            return list(differences(self._txn, txn, start, end)), None if end == keys.PAST else end
