"""Cursor walks that the folds and queries share."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, takewhile
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import lmdb
from msgspec import Struct

from logmem_projections.pacing import give_way
from logmem_projections.rows.keys import DIGEST_BYTES, HASHED, PAST, Pattern

# Rows are always copied out as bytes, never lent as buffers. Only lmdb's stubs are generic.
if TYPE_CHECKING:
    Transaction: TypeAlias = lmdb.Transaction[bytes]
    Cursor: TypeAlias = lmdb.Cursor[bytes]
else:
    Transaction, Cursor = lmdb.Transaction, lmdb.Cursor

_T = TypeVar("_T")
_Rows: TypeAlias = Iterator[tuple[bytes, bytes]]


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


class Interruptible(Budget, gc=False):
    """For a read on a thread, which ends soon after its caller has stopped waiting."""

    is_unwanted: Callable[[], bool]

    def spend(self, rows: int) -> None:
        if self.is_unwanted():
            raise OverBudget
        super().spend(rows)

    def limit(self, rows: Iterator[_T]) -> Iterator[_T]:
        while chunk := list(islice(rows, 64)):
            self.spend(len(chunk))
            give_way()
            yield from chunk


class Masked:
    """A read transaction in which `get` and the scans here pass over the rows that it `hides`."""

    def __init__(self, txn: Transaction, hides: Callable[[bytes, bytes], bool]) -> None:
        self.cursor, self.abort, self.id, self.stat = txn.cursor, txn.abort, txn.id, txn.stat
        self.budget = Budget(2**62)
        self._get, self._hides = txn.get, hides
        # Scans consult only the outermost mask, so this one takes in any mask under it.
        if (inner := getattr(txn, "_hides", None)) is not None:
            self._hides = lambda key, row: inner(key, row) or hides(key, row)

    def get(self, key: bytes, default: bytes | None = None) -> bytes | None:
        row = self._get(key)
        return default if row is None or self._hides(key, row) else row

    def shows(self, row: tuple[bytes, bytes]) -> bool:
        if hidden := self._hides(*row):
            self.budget.spend(1)
        return not hidden

    def __enter__(self) -> "Masked":
        return self

    def __exit__(self, *error: object) -> None:
        self.abort()


def visible(txn: object, rows: _Rows) -> _Rows:
    return filter(txn.shows, rows) if type(txn) is Masked else rows


def charged_to(budget: Budget, txn: object) -> Budget:
    """Hidden rows cost as much to pass over as any other."""
    if type(txn) is Masked:
        txn.budget = budget
    return budget


def rows_under(txn: Transaction, prefix: bytes, start: bytes | None = None) -> _Rows:
    """The rows whose keys begin with `prefix`, from the key `start` on."""
    cursor = txn.cursor()
    return visible(
        txn, _while_under(prefix, cursor.iternext() if cursor.set_range(start or prefix) else ())
    )


def rows_before(txn: Transaction, prefix: bytes, end: bytes) -> _Rows:
    """The rows whose keys begin with `prefix`, backwards from just before the key `end`."""
    cursor = txn.cursor()
    placed = cursor.prev() if cursor.set_range(end) else cursor.last()
    return visible(txn, _while_under(prefix, cursor.iterprev() if placed else ()))


def rows_between(txn: Transaction, low: bytes, high: bytes, forwards: bool = True) -> _Rows:
    """The rows whose keys are at least `low` and less than `high`, in either direction."""
    cursor = txn.cursor()
    # Comparing each row with a 1-tuple compares its key, with no Python call for each.
    if forwards:
        rows = takewhile((high,).__gt__, cursor.iternext() if cursor.set_range(low) else ())
    else:
        placed = cursor.prev() if cursor.set_range(high) else cursor.last()
        rows = takewhile((low,).__le__, cursor.iterprev() if placed else ())
    return visible(txn, rows)


def _while_under(prefix: bytes, rows: Iterable[tuple[bytes, bytes]]) -> _Rows:
    for row in rows:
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
