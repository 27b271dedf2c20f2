"""What the projection stores, and what reads return. Rows decode straight into these types."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.msgpack import Ext

from logmem_projections.errors import Damaged
from logmem_projections.format.events import Scope
from logmem_projections.format.results import Result

_Row = TypeVar("_Row")
_BIG_INTEGER = 1

CORE = "core"


class Item(Result, array_like=True):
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
    key: str | None = None
    valid_until: datetime | None = None
    sources: list[str] = msgspec.field(default_factory=list)
    revision: int = 0
    passage: str | None = None


_FEEDBACK, _PLAIN_FIELDS = map(Item.__struct_fields__.index, ("feedback", "score"))


def scope_of(item: Item) -> Scope:
    return Scope(item.namespace, item.user, item.agent, item.conversation)


class Entry(Result, array_like=True):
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


class StoredFeedback(Struct, array_like=True):
    id: str
    weight: float
    note: str | None
    at: datetime
    offset: int
    giver: str | None = None
    retracted: bool = False


_pack = msgspec.msgpack.Encoder().encode


def pack(row: object) -> bytes:
    try:
        return _pack(row)
    except OverflowError:
        # MessagePack stops at 64 bits, but a value that the log took must never fail here.
        return _pack(_boxed(row))


def pack_item(item: Item) -> bytes:
    """A memory's row. It decodes as the whole item, but leaves out what most memories lack."""
    fields = list(msgspec.structs.astuple(item))
    # A float always takes nine bytes, and the integer zero takes one.
    fields[_FEEDBACK] = item.feedback or 0
    is_plain = not (item.key or item.sources or item.revision)
    return pack(fields[:_PLAIN_FIELDS] if is_plain else fields)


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


def raw_unpacker(row_type: type[_Row]) -> Callable[[bytes], _Row]:
    """For a hot loop, which turns `msgspec.DecodeError` into `damaged()` itself."""
    return msgspec.msgpack.Decoder(row_type, ext_hook=_unboxed).decode


def damaged(store: str = CORE) -> Damaged:
    return Damaged(f"a row of the {store} projection is damaged", store)


def unpacker(row_type: type[_Row], store: str = CORE) -> Callable[[bytes], _Row]:
    """Only for rows that logmem wrote as this type, since any other shape counts as damage."""
    decode = raw_unpacker(row_type)

    def unpack(row: bytes) -> _Row:
        try:
            return decode(row)
        except (msgspec.DecodeError, UnicodeError):
            raise damaged(store) from None

    return unpack


unpack_item = unpacker(Item)
unpack_feedback = unpacker(StoredFeedback)
unpack_entry = unpacker(Entry)
unpack_named = unpacker(NamedRow)
unpack_any: Callable[[bytes], Any] = unpacker(Any)
