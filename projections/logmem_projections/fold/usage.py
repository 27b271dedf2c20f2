"""How much each user has stored, kept as rows come and go.

USAGE  namespace user  -> Usage
"""

from logmem_projections.format.events import Scope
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
