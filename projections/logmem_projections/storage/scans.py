"""Cursor walks that the folds and queries share."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import lmdb
from msgspec import Struct

from logmem_projections.rows.keys import DIGEST_BYTES, HASHED, PAST, Pattern

# Rows are always copied out as bytes, never lent as buffers. Only lmdb's stubs are generic.
if TYPE_CHECKING:
    Transaction: TypeAlias = lmdb.Transaction[bytes]
    Cursor: TypeAlias = lmdb.Cursor[bytes]
else:
    Transaction, Cursor = lmdb.Transaction, lmdb.Cursor

_T = TypeVar("_T")


class OverBudget(Exception):
    """A read is too long for where it runs."""


class Budget(Struct, gc=False):
    """How many rows a read may still touch. A short one keeps long scans off the event loop."""

    left: int

    def spend(self, rows: int) -> None:
        self.left -= rows
        if self.left < 0:
            raise OverBudget

    def limit(self, rows: Iterator[_T]) -> Iterator[_T]:
        """`rows`, raising `OverBudget` when they outrun what is left. It costs nothing per row."""
        return chain(islice(rows, self.left), map(_overrun, rows))


def _overrun(row: _T) -> _T:
    raise OverBudget


def rows_under(
    txn: Transaction, prefix: bytes, start: bytes | None = None
) -> Iterator[tuple[bytes, bytes]]:
    """The rows whose keys begin with `prefix`, from the key `start` on."""
    cursor = txn.cursor()
    if cursor.set_range(start or prefix):
        for row in cursor.iternext():
            if not row[0].startswith(prefix):
                return
            yield row


def rows_before(txn: Transaction, prefix: bytes, end: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The rows whose keys begin with `prefix`, backwards from just before the key `end`."""
    cursor = txn.cursor()
    if cursor.prev() if cursor.set_range(end) else cursor.last():
        for row in cursor.iterprev():
            if not row[0].startswith(prefix):
                return
            yield row


def drop_under(txn: Transaction, prefix: bytes) -> None:
    cursor = txn.cursor()
    while cursor.set_range(prefix) and cursor.key().startswith(prefix):
        cursor.delete()


def settled(prefix: bytes, pattern: Pattern) -> tuple[bytes, Pattern]:
    """The same search, with the tokens before the first wildcard moved into the prefix."""
    while pattern and pattern[0] is not None:
        prefix, pattern = prefix + pattern[0], pattern[1:]
    return prefix, pattern


def rows_matching(
    txn: Transaction, prefix: bytes, pattern: Pattern, after: bytes = b""
) -> Iterator[tuple[bytes, bytes]]:
    """The rows of every matching stream, in key order, from just past the key `after`."""
    for stream in streams(txn.cursor(), prefix, pattern, after):
        yield from rows_under(txn, stream, max(stream, after + b"\x00"))


def streams(cursor: Cursor, prefix: bytes, pattern: Pattern, start: bytes = b"") -> Iterator[bytes]:
    """Yield each prefix that continues `prefix` with tokens matching `pattern`, None for any.

    A wildcard costs one seek for each distinct token, however many rows lie under it. So one
    index serves every combination of scope fields and kind. A prefix may have no rows.
    """
    prefix, pattern = settled(prefix, pattern)
    if not pattern:
        yield prefix
        return
    seek = max(prefix, start)
    while cursor.set_range(seek) and (key := cursor.key()).startswith(prefix):
        end = len(prefix)
        for wanted in pattern:
            first, length = end, key[end]
            end += 1 + (DIGEST_BYTES if length == HASHED else length)
            if wanted is not None and wanted != key[first:end]:
                seek = key[:first] + (wanted if key[first:end] < wanted else PAST)
                break
        else:
            yield key[:end]
            seek = key[:end] + PAST
