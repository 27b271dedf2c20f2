"""What `connect` and the server say to each other. It is private, and has a version of its own.

A call is JSON, so that the server decodes an event exactly as the fold will. An answer is
MessagePack, which keeps bytes and times apart from text. A stream is a run of frames.
"""

import struct
from collections.abc import Callable
from datetime import datetime
from functools import cache
from hashlib import blake2b
from typing import Any, Final, TypeAlias, get_args

import msgspec
from msgspec import Raw, Struct
from msgspec.msgpack import Ext

from logmem_projections.fold.projector import Cursors
from logmem_projections.format.events import Format, Scope
from logmem_projections.format.values import MAX_EVENT_BYTES
from logmem_projections.query import (
    conversations,
    entries,
    entry_changes,
    facts,
    key_count,
    lookups,
    progress,
    recall,
    receipts,
    scopes,
    store_items,
    usage,
    views,
)
from logmem_projections.query.base import Read
from logmem_projections.query.search import Search

VERSION: Final = 1
PATH = "/v1/connect"
# The largest atomic write, with room for what surrounds its events.
MAX_CALL_BYTES = MAX_EVENT_BYTES + 1024 * 1024
HEARTBEAT_SECONDS = 15

# A frame is its kind and its length, and then that many bytes.
FRAME = struct.Struct(">cI")
VALUE, HEARTBEAT, FAILED, ENDED = b"v", b"h", b"f", b"e"

_READS: tuple[type[Read[Any]], ...] = (
    *(recall.Recent, recall.Selection, recall.Count, facts.Versions, facts.VersionAt),
    *(lookups.Get, lookups.GetExact, lookups.Assertions, lookups.ToForget, lookups.Matching),
    *(lookups.Relinked, lookups.ResolveSources, lookups.ListFeedback, receipts.GetReceipt),
    *(entries.FetchEntry, entries.ListEntries, entry_changes.EntriesSince, key_count.KeyCount),
    *(conversations.NewestOfEach, scopes.ListScopes, store_items.FindItems, usage.LargestUsers),
    *(progress.Bookmark, progress.ClearedSince, views.ViewValue, views.ViewItems),
    scopes.Owners,
)
# All that a client may ask.
READS = {read.__name__: read for read in _READS}


class Call(Struct, tag_field="call", tag=str.lower, forbid_unknown_fields=True): ...


class Hello(Call):
    version: int


class Ask(Call):
    read: str
    fields: Raw
    projection: str | None = None


class Rank(Call):
    search: Search


class RankItems(Call):
    """`SearchItems`, less its function."""

    scope: Scope
    prefix: str
    namespace: tuple[str, ...]
    filter: dict[str, Any] | None
    limit: int
    query: str
    vector: list[float] | None


class History(Call):
    scope: Scope
    key: str
    limit: int | None


class Position(Call):
    scope: Scope


class Watch(Call):
    scope: Scope
    after: str
    follow: bool


class Export(Call):
    scope: Scope


class Write(Call):
    """With `since` it is a retry. `verbatim` has digests of the texts not to redact."""

    events: list[Raw]
    atomic: bool = False
    decides: bool = False
    certain: bool = False
    verbatim: list[str] = []
    since: Cursors | None = None


AnyCall: TypeAlias = Hello | Ask | Rank | RankItems | History | Position | Watch | Export | Write


class Welcome(Struct):
    """The answer to `Hello`. `peers` are the servers of the same group."""

    scope: Scope
    now: datetime
    frozen_at: datetime | None
    format: Format
    event_limit: int
    projections: list[str]
    redacts: bool
    is_sharded: bool
    peers: list[str]


def digest_of(text: str) -> str:
    return blake2b(text.encode(), digest_size=8).hexdigest()


_pack = msgspec.msgpack.Encoder().encode


def pack(answer: object) -> bytes:
    try:
        return _pack(answer)
    except OverflowError:  # MessagePack stops at 64 bits, and JSON does not.
        return _pack(_boxed(msgspec.to_builtins(answer, builtin_types=(bytes, datetime))))


def _boxed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _boxed(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_boxed(member) for member in value]
    is_big = isinstance(value, int) and not -(2**63) <= value < 2**64
    return Ext(1, b"%x" % value) if is_big else value


@cache
def unpacker(answer: Any) -> Callable[[bytes], Any]:
    return msgspec.msgpack.Decoder(answer, ext_hook=lambda _, data: int(bytes(data), 16)).decode


def answer_type(read: type[Read[Any]]) -> Any:
    return get_args(read.__orig_bases__[0])[0]  # type: ignore[attr-defined]
