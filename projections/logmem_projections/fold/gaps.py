"""What a forgotten version leaves behind, so that the one before it does not become current.

    GAPS  as VERSIONS   -> an Assertion with no memory

A gap says that nothing is true of its key from its time. It keeps its assertion's digest, so it
does not end a version of which it was only a repeat. A key's leading gaps hide nothing, and are
dropped. An assertion that is withdrawn reads as a gap until its tombstone makes it one.

The fold makes a gap from the assertion that it drops. So before a purge removes any assertion of a
key, it logs each of that key's gaps as an event. A replica that missed some assertions can only
have fewer gaps than the rest, and those events make up for them. They hold no digest, but name an
earlier assertion that has it, so no hash outlives the content.
"""

from collections.abc import Callable, Iterator
from datetime import datetime
from heapq import merge
from itertools import chain

from logmem_projections.fold import memories, versions
from logmem_projections.fold.versions import GAPPED, RETIRED, Assertion, unpack_assertion
from logmem_projections.format.codec import in_utc
from logmem_projections.format.events import Gap
from logmem_projections.rows import keys
from logmem_projections.rows.types import pack, scope_of
from logmem_projections.storage.scans import Transaction, rows_before, rows_under

Entries = Iterator[tuple[bytes, Assertion]]


def entries(
    txn: Transaction, prefix: bytes, start: bytes, *, backwards: bool = False, outline: bool = False
) -> Entries:
    """A key's assertions and gaps, each with its VERSIONS key, from `start` on or before it."""
    along = rows_before if backwards else rows_under
    if outline:
        kept = along(txn, keys.OUTLINES + prefix[1:], keys.OUTLINES + start[1:])
        places = (keys.VERSIONS + key[1:] for key, _ in kept)
        rows: Iterator[tuple[bytes, bytes]] = ((place, txn.get(place, b"")) for place in places)
    else:
        rows = along(txn, prefix, start)
    gaps = along(txn, _row(prefix), _row(start))
    if first := next(gaps, None):
        placed = ((keys.VERSIONS + key[1:], row) for key, row in chain([first], gaps))
        rows = merge(rows, placed, reverse=backwards)
    for place, row in rows:
        assertion = unpack_assertion(row)
        yield place, _gap_for(assertion) if assertion.expires == GAPPED else assertion


def leave(txn: Transaction, place: bytes) -> None:
    """Call this before the assertion at `place` is dropped."""
    txn.put(_row(place), pack(_gap_for(versions.assertion_at(txn, place))))


def drop_leading(txn: Transaction, prefix: bytes) -> None:
    cursor = txn.cursor()
    while cursor.set_range(_row(prefix)) and (key := cursor.key()).startswith(_row(prefix)):
        if next(rows_before(txn, prefix, keys.VERSIONS + key[1:]), None):
            return
        cursor.delete()


def follow_revision(txn: Transaction, place: bytes, old: bytes) -> None:
    """The forgotten repeats of a revised assertion must not end it, so they take its new digest."""
    new = versions.assertion_at(txn, place).digest
    for later, gap in entries(txn, versions.prefix_of(place), place + b"\x00"):
        if gap.digest != old or txn.get(_row(later)) is None:
            return
        gap.digest = new
        txn.put(_row(later), pack(gap))


def restate(txn: Transaction, event: Gap, partition: int) -> None:
    at, expires = in_utc(event.at), event.expires and in_utc(event.expires)
    if memories.cleared_since(txn, event.scope, None, partition, event.target):
        return
    place, digest = place_of(event), RETIRED
    prefix = versions.prefix_of(place)
    if event.repeats is not None:
        earlier = entries(txn, prefix, place, backwards=True)
        same = (each.digest for at, each in earlier if versions.offset_in(at) == event.repeats)
        digest = next(same, RETIRED)
    txn.put(_row(place), pack(Assertion(b"", digest, at, expires, event.scheduled)))
    drop_leading(txn, prefix)
    memories.relist(versions.neighbours_of(txn, place), txn)


def events_for(
    txn: Transaction, prefix: bytes, time: datetime, *, withdrawn_too: bool = False
) -> Iterator[Gap]:
    """The events that would make one key's gaps again."""
    if (first := next(rows_under(txn, prefix), None)) is None:
        return
    item = memories.item_at(txn, unpack_assertion(first[1]).memory)
    latest: dict[bytes, int] = {}
    for place, each in entries(txn, prefix, prefix):
        if each.memory:
            latest[each.digest] = versions.offset_in(place)
        elif withdrawn_too or txn.get(_row(place)) is not None:
            yield Gap(
                3, time, scope_of(item), str(item.key), versions.offset_in(place), each.at,
                each.expires, each.scheduled, latest.get(each.digest),
            )  # fmt: skip


def place_of(event: Gap) -> bytes:
    prefix = versions.prefix_for(event.scope, event.key)
    return prefix + keys.time_key(in_utc(event.at)) + keys.OFFSET.pack(event.target)


def stands(txn: Transaction, event: Gap) -> bool:
    return txn.get(_row(place_of(event))) is not None


def covering(rows: Iterator[tuple[bytes, bytes]], ends: Callable[[Assertion], bool]) -> Entries:
    """Of the assertions in these VERSIONS rows that `ends` picks, those with an earlier one."""
    has_earlier = b""
    for place, row in rows:
        assertion, prefix = unpack_assertion(row), versions.prefix_of(place)
        if not ends(assertion):
            has_earlier = prefix
        elif has_earlier == prefix:
            yield place, assertion


def _gap_for(assertion: Assertion) -> Assertion:
    is_withdrawn = assertion.expires is not None and assertion.expires <= GAPPED
    expires = assertion.own_expiry if is_withdrawn else assertion.expires
    return Assertion(b"", assertion.digest, assertion.at, expires, assertion.scheduled)


def _row(place: bytes) -> bytes:
    return keys.GAPS + place[1:]
