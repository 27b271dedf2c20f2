"""Which rows the latest batches touched, so that an index can follow without a scan.

    CHANGES   partition cursor   -> the MEMORIES and NAMED keys that that batch touched

That is one row for each batch, whatever its size, so writers pay next to nothing. The rows are
bookkeeping: they depend on how events were batched, and only the last WINDOW offsets are kept.
"""

from collections.abc import Iterable, Iterator

from logmem_projections.format.events import Scope
from logmem_projections.rows.keys import (
    ABSENT,
    CHANGES,
    MEMORIES,
    OFFSET,
    PARTITION,
    POSITION,
    token,
)
from logmem_projections.rows.types import pack, unpacker
from logmem_projections.storage.scans import Transaction, rows_under

WINDOW = 4096
_BLANK = b""
_WHOLE_SCOPE = b"*\xff*"

_unpack_keys = unpacker(list[bytes])


def whole_scope(scope: Scope) -> bytes:
    """An entry for a clear that is too large to list."""
    return _WHOLE_SCOPE + token(scope.user)


def record(txn: Transaction, partition: int, cursor: int, changed: list[bytes]) -> None:
    txn.put(CHANGES + POSITION.pack(partition, cursor), pack(changed))
    here = CHANGES + PARTITION.pack(partition)
    rows = txn.cursor()
    rows.set_range(here)
    # Trimming in bulk spares most commits a second dirty page.
    if OFFSET.unpack_from(rows.key(), len(here))[0] < cursor - 2 * WINDOW:
        while rows.key() <= here + OFFSET.pack(cursor - WINDOW):
            rows.delete()


def blanked(rows: Iterable[tuple[bytes, bytes]]) -> Iterator[tuple[bytes, bytes]]:
    """A projection's rows, with these emptied: they hold the names of forgotten scopes."""
    return ((key, _BLANK if key.startswith(CHANGES) else row) for key, row in rows)


def between(
    txn: Transaction,
    seen: tuple[int, ...],
    cursors: tuple[int, ...],
    holding: bytes,
    table: bytes = MEMORIES,
    user: str | None = None,
) -> set[bytes] | None:
    """`table`'s keys touched after `seen` that contain `holding`. None if not on record.

    `holding` is a prefix of those keys, or a token in them. With a token, name the `user` if any.
    """
    changed: set[bytes] = set()
    for partition, (start, end) in enumerate(zip(seen, cursors, strict=True)):
        if not 0 <= end - start <= WINDOW:
            return None
        if end > start:
            here = CHANGES + PARTITION.pack(partition)
            for _, row in rows_under(txn, here, here + OFFSET.pack(start + 1)):
                if row == _BLANK or (_WHOLE_SCOPE in row and _may_be_cleared(row, holding, user)):
                    return None
                if holding in row:
                    changed.update(
                        [key for key in _unpack_keys(row) if holding in key and key[:1] == table]
                    )
    return changed


def _may_be_cleared(row: bytes, holding: bytes, user: str | None) -> bool:
    users = [key[len(_WHOLE_SCOPE) :] for key in _unpack_keys(row) if key.startswith(_WHOLE_SCOPE)]
    if holding[:1].islower():
        return any(each == ABSENT or each in holding for each in users)
    return any(user is None or each in (ABSENT, token(user)) for each in users)
