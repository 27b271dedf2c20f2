"""The assertions of each keyed memory in order, and which of them recall has to look at.

    VERSIONS    namespace user agent conversation key | time offset   -> Assertion
    BOUNDARIES  namespace user agent conversation key                 -> a VERSIONS key
    OUTLINES    as VERSIONS                                           -> empty

Every assertion is stored, and reads derive the versions. A *lasting* assertion has begun and will
not expire, so nothing before the newest lasting change of content can be current again unless an
event comes. That change is the key's boundary. Only the assertions after it are listed in the
indexes that recall walks, so old versions cost a recall nothing. Nor is an assertion listed that
its neighbour outlives, if it repeats the one before or is superseded by the next. A rated one stays
listed, since a profile finds feedback through those indexes. The outline has every assertion but
the repeats that add nothing to their version, so reading a version passes over those.
"""

from collections.abc import Iterator
from datetime import UTC, datetime
from hashlib import blake2b
from itertools import islice
from typing import Any

import msgspec
from msgspec import Struct

from logmem_projections.format.events import Scope
from logmem_projections.rows import keys
from logmem_projections.rows.types import Item, pack, scope_of, unpacker
from logmem_projections.storage.scans import Transaction, rows_before, rows_under

RETIRED = b""
# A withdrawn memory has one of these as its expiry. The second says that it leaves a gap.
WITHDRAWN = datetime.min.replace(tzinfo=UTC)
GAPPED = WITHDRAWN.replace(microsecond=1)
# The VERSIONS keys whose `standing` may have changed.
Listing = list[bytes]

_PLACE_BYTES = 2 * keys.OFFSET.size
_canonical = msgspec.json.Encoder(order="sorted").encode


class Assertion(Struct, array_like=True, gc=False):
    """`scheduled` means that its time was still to come when it was written.

    A gap has the same form, and no `memory`.
    """

    memory: bytes
    digest: bytes
    at: datetime
    expires: datetime | None
    scheduled: bool
    # Withdrawal overwrites `expires`. This keeps what the writer had asked for, for the gap.
    own_expiry: datetime | None = None

    @property
    def lasting(self) -> bool:
        return self.expires is None and not self.scheduled


unpack_assertion = unpacker(Assertion)


def digest_of(content: Any) -> bytes:
    raw = b"\xff" + content if isinstance(content, bytes) else _canonical(content)
    return blake2b(raw, digest_size=keys.DIGEST_BYTES).digest()


def prefix_for(scope: Scope, key: str) -> bytes:
    names = keys.tokens(scope)
    return keys.VERSIONS + names.namespace + names.owner + keys.token(key)


def place_of(item: Item) -> bytes:
    prefix = prefix_for(scope_of(item), str(item.key))
    return prefix + keys.time_key(item.at) + keys.OFFSET.pack(item.offset)


def prefix_of(place: bytes) -> bytes:
    return place[:-_PLACE_BYTES]


def offset_in(place: bytes) -> int:
    return int.from_bytes(place[-keys.OFFSET.size :])


def assertion_at(txn: Transaction, place: bytes) -> Assertion:
    return unpack_assertion(txn.get(place, b""))


def standing(
    txn: Transaction, place: bytes, own: Assertion, *, is_rated: bool
) -> tuple[bool, bool]:
    """Whether the indexes list the assertion, and whether it and the one that it repeats last."""
    prefix, is_outlived, is_echo = prefix_of(place), False, False
    if before := next(rows_before(txn, prefix, place), None):
        earlier = unpack_assertion(before[1])
        if earlier.digest == own.digest and _outlives(earlier, own):
            gap = next(
                rows_under(txn, keys.GAPS + prefix[1:], keys.GAPS + before[0][1:] + b"\x00"), None
            )
            is_outlived = gap is None or gap[0][1:] >= place[1:]
            is_echo = is_outlived and earlier.lasting and own.lasting
    if own.expires and (after := next(rows_under(txn, prefix, place + b"\x00"), None)):
        later = unpack_assertion(after[1])
        is_outlived |= later.digest != own.digest and not later.scheduled and _outlives(later, own)
    return (is_rated or not is_outlived) and place > txn.get(_boundary_key(place), b""), is_echo


def neighbours_of(txn: Transaction, place: bytes) -> Listing:
    """Those whose standing depends on what is at `place`."""
    prefix = prefix_of(place)
    before = (
        at
        for at, row in islice(rows_before(txn, prefix, place), 1)
        if unpack_assertion(row).expires
    )
    return [*before, *(at for at, _ in islice(rows_under(txn, prefix, place + b"\x00"), 1))]


def add(txn: Transaction, place: bytes, assertion: Assertion) -> Listing:
    settled = not _could_move_boundary(txn, place, assertion)
    txn.put(place, pack(assertion))
    moved = [] if settled else _move_boundary(txn, place)
    return [*moved, *neighbours_of(txn, place), place]


def remove(txn: Transaction, place: bytes) -> Listing:
    assertion = assertion_at(txn, place)
    txn.delete(place)
    txn.delete(keys.OUTLINES + place[1:])
    moved = _move_boundary(txn, place) if _could_move_boundary(txn, place, assertion) else []
    return [*moved, *neighbours_of(txn, place)]


def _outlives(one: Assertion, other: Assertion) -> bool:
    return one.expires is None or (other.expires is not None and one.expires >= other.expires)


def _could_move_boundary(txn: Transaction, place: bytes, assertion: Assertion) -> bool:
    """Judged on the other assertions. It spares a much repeated fact a walk for each repeat."""
    boundary = txn.get(_boundary_key(place), b"")
    if not assertion.lasting or place <= boundary:
        return place == boundary
    newest = next(_lasting_backwards(txn, place), None)
    return newest is None or newest[0] <= boundary or newest[1].digest != assertion.digest


def _move_boundary(txn: Transaction, place: bytes) -> Listing:
    row_key, lasting = _boundary_key(place), _lasting_backwards(txn, place)
    old, newest = txn.get(row_key, b""), next(lasting, None)
    new = next((at for at, each in lasting if newest and each.digest != newest[1].digest), b"")
    if new:
        txn.put(row_key, new)
    else:
        txn.delete(row_key)
    prefix, moved = place[:-_PLACE_BYTES], []
    for at, _ in rows_under(txn, prefix, max(min(old, new) + b"\x00", prefix)):
        if at > max(old, new):
            break
        moved.append(at)
    return moved


def _lasting_backwards(txn: Transaction, place: bytes) -> Iterator[tuple[bytes, Assertion]]:
    prefix = place[:-_PLACE_BYTES]
    for at, row in rows_before(txn, prefix, prefix + keys.PAST):
        if (assertion := unpack_assertion(row)).lasting:
            yield at, assertion


def _boundary_key(place: bytes) -> bytes:
    return keys.BOUNDARIES + place[len(keys.VERSIONS) : -_PLACE_BYTES]
