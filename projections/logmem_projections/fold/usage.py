"""How much each user has stored, kept as rows come and go.

USAGE  namespace user  -> Usage
"""

from contextlib import suppress

from msgspec import DecodeError, Raw, Struct, msgpack

from logmem_projections.format.events import RESERVED, Scope, Source
from logmem_projections.format.results import Result
from logmem_projections.rows import keys
from logmem_projections.rows.types import pack, unpacker
from logmem_projections.storage.scans import Transaction


class Usage(Result, array_like=True):
    """`bytes` covers memories with their vectors and feedback, and named values, as stored."""

    user: str | None
    memories: int
    bytes: int


unpack_usage = unpacker(Usage)


class _NamedOffsets(Struct, array_like=True):
    """The start of a `NamedRow`."""

    key: str
    value: Raw
    version: int
    at: Raw
    expires: Raw
    born: int


class _Returned(Struct):
    memory: Source


class _Receipt(Struct):
    items: list[_Returned]


RECEIPTS = RESERVED + "receipt/"

_unpack_offsets = unpacker(_NamedOffsets)
_decode_receipt = msgpack.Decoder(_Receipt).decode


def width_of(offset: int) -> int:
    """The bytes that it takes in a row, past the first. Counted, they would show the log's size."""
    return (
        0
        if offset < 2**7
        else 1
        if offset < 2**8
        else 2
        if offset < 2**16
        else 4 + 4 * (offset >= 2**32)
    )


def size_of_named(row: bytes | None) -> int:
    if not row:
        return 0
    offsets = _unpack_offsets(row)
    size = len(row) - width_of(offsets.version) - width_of(offsets.born)
    if offsets.key.startswith(RECEIPTS):
        with suppress(DecodeError):  # Another program may have written anything there.
            returned = _decode_receipt(offsets.value).items
            size -= sum(width_of(each.memory.offset) for each in returned)
    return size


def key_for(scope: Scope) -> bytes:
    names = keys.tokens(scope)
    return keys.USAGE + names.namespace + names.user


def add(txn: Transaction, scope: Scope, memories: int, size: int) -> None:
    if row := txn.get(key := key_for(scope)):
        usage = unpack_usage(row)
        memories, size = usage.memories + memories, usage.bytes + size
    if memories or size:
        txn.put(key, pack((scope.user, memories, size)))
    else:
        txn.delete(key)  # It holds the user's name.
