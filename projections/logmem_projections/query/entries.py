"""Reading the named keys of one exact scope."""

from collections.abc import Iterator
from itertools import groupby, islice
from operator import attrgetter
from typing import Any

from logmem_projections.format.events import RESERVED, Scope
from logmem_projections.query.base import Now, Read
from logmem_projections.query.filters import matches
from logmem_projections.rows import keys
from logmem_projections.rows.types import Entry, unpack_entry
from logmem_projections.storage.generation import Transactional
from logmem_projections.storage.scans import Budget, Transaction, rows_before, rows_under

_Row = tuple[bytes, bytes]


class FetchEntry(Read[Entry | None]):
    hides_idle = False
    key: str

    def run(self, txn: Transaction, now: Now, budget: Budget) -> Entry | None:
        row = txn.get(keys.named_key(keys.tokens(self.scope).named, self.key))
        if row is None:
            return None
        entry = unpack_entry(row)
        return entry if entry.expires is None or entry.expires > now() else None


class ListEntries(Read[list[Entry]]):
    """`after` is the last key of the previous page, in whichever direction is asked for."""

    prefix: str = ""
    after: str | None = None
    where: dict[str, Any] | None = None
    limit: int | None = None
    reverse: bool = False

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[Entry]:
        prefix, after, where, reverse = self.prefix, self.after, self.where, self.reverse
        wanted = (
            entry
            for entry in _candidates(txn, self.scope, prefix, after, reverse, budget)
            if entry.key.startswith(prefix)
            and not entry.key.startswith(RESERVED)
            and (after is None or (entry.key < after if reverse else entry.key > after))
            and (entry.expires is None or entry.expires > now())
            and (where is None or matches(entry.value, where))
        )
        return list(islice(wanted, self.limit))


class ListReserved(Read[list[Entry]]):
    """logmem's own keys, which `ListEntries` hides."""

    prefix: str

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[Entry]:
        found = _candidates(txn, self.scope, self.prefix, None, False, budget)
        return [entry for entry in found if entry.expires is None or entry.expires > now()]


def _candidates(
    txn: Transaction, scope: Scope, prefix: str, after: str | None, reverse: bool, budget: Budget
) -> Iterator[Entry]:
    base = keys.tokens(scope).named
    head = base + prefix.encode()[: keys.KEY_HEAD_BYTES]
    resume = None if after is None else base + after.encode()[: keys.KEY_HEAD_BYTES]
    if reverse:
        rows = rows_before(txn, head, min(resume or keys.PAST, head + keys.PAST) + keys.PAST)
    else:
        rows = rows_under(txn, head, max(resume or head, head))
    if not prefix.startswith(RESERVED):
        # A scope may have very many receipts, so one seek passes all of logmem's own keys.
        own = base + RESERVED.encode()
        rest = rows_before(txn, head, own) if reverse else rows_under(txn, head, own + keys.PAST)
        rows = _jumping(rows, own, rest)
    # Long keys that share their head are stored in the order of their hashes.
    for _, run in groupby(rows, lambda row: row[0][: len(base) + keys.KEY_HEAD_BYTES]):
        same_head = []
        for _, row in run:
            budget.spend(1)
            same_head.append(unpack_entry(row))
        yield from sorted(same_head, key=attrgetter("key"), reverse=reverse)


def _jumping(rows: Iterator[_Row], at: bytes, to: Iterator[_Row]) -> Iterator[_Row]:
    for row in rows:
        if row[0].startswith(at):
            yield from to
            return
        yield row


def stored_value(rows: Transactional, scope: Scope, key: str) -> Any:
    """A key's value in the rows as they stand, for a caller that must not wait for the log."""
    with rows.read() as txn:
        row = txn.get(keys.named_key(keys.tokens(scope).named, key))
        return None if row is None else unpack_entry(row).value
