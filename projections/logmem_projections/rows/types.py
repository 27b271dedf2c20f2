"""What the projection stores, and what reads return. Rows decode straight into these types."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.msgpack import Ext

from logmem_projections.format.events import Scope

_Row = TypeVar("_Row")
_BIG_INTEGER = 1


class Item(Struct, array_like=True):
    """A memory. `partition` and `offset` say where the log holds it."""

    id: str
    content: Any
    kind: str | None
    metadata: dict[str, Any]
    at: datetime
    user: str | None
    agent: str | None
    conversation: str | None
    feedback: float
    expires: datetime | None
    namespace: str
    partition: int
    offset: int
    score: float | None = None
    explanation: dict[str, float] | None = None


def scope_of(item: Item) -> Scope:
    return Scope(item.namespace, item.user, item.agent, item.conversation)


class Entry(Struct, array_like=True):
    """A named value. `version` grows with each change, and `at` is when it last changed."""

    key: str
    value: Any
    version: int
    at: datetime
    expires: datetime | None = None


class NamedRow(Struct, array_like=True):
    """An `Entry`, and what the fold needs too. `born` is the offset that began the key's life."""

    key: str
    value: Any
    version: int
    at: datetime
    expires: datetime | None
    born: int
    partition: int
    scope: Scope


class Feedback(Struct, array_like=True):
    id: str
    weight: float
    note: str | None
    at: datetime
    offset: int


_pack = msgspec.msgpack.Encoder().encode


def pack(row: object) -> bytes:
    try:
        return _pack(row)
    except OverflowError:
        # MessagePack stops at 64 bits, but a value that the log took must never fail here.
        return _pack(_boxed(row))


def _boxed(value: Any) -> Any:
    if isinstance(value, Item | NamedRow):
        return [_boxed(field) for field in msgspec.structs.astuple(value)]
    if isinstance(value, dict):
        return {key: _boxed(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_boxed(member) for member in value]
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return Ext(_BIG_INTEGER, b"%x" % value)
    return value


def _unboxed(code: int, data: memoryview) -> int:
    return int(bytes(data), 16)


def unpacker(row_type: type[_Row]) -> Callable[[bytes], _Row]:
    return msgspec.msgpack.Decoder(row_type, ext_hook=_unboxed).decode


unpack_item = unpacker(Item)
unpack_entry = unpacker(Entry)
unpack_named = unpacker(NamedRow)
unpack_feedback = unpacker(Feedback)
unpack_any: Callable[[bytes], Any] = msgspec.msgpack.Decoder(ext_hook=_unboxed).decode
