"""What `connect` and the server say to each other. It is private, and has a version of its own.

A call is JSON, so that the server decodes an event exactly as the fold will. An answer is
MessagePack, which keeps bytes and times apart from text. A stream is a run of frames.
"""

import struct
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cache
from hashlib import blake2b
from typing import Any, Final, TypeAlias, get_args

import msgspec
from msgspec import Raw, Struct
from msgspec.msgpack import Ext
from msgspec.structs import replace

from logmem.engine.backend import Export, History, Position, Stream, Watch, Write
from logmem_projections.fold.effects import Change
from logmem_projections.fold.outcomes import Outcome
from logmem_projections.fold.projector import Cursors
from logmem_projections.format import codec
from logmem_projections.format.edits import MISSING
from logmem_projections.format.events import Event, Format, Scope
from logmem_projections.format.values import MAX_EVENT_BYTES, check_json
from logmem_projections.query import (
    conversations,
    entries,
    entry_changes,
    facts,
    idle,
    key_count,
    lookups,
    progress,
    recall,
    receipts,
    related,
    retention,
    scopes,
    store_items,
    store_wide,
    transcripts,
    usage,
    views,
)
from logmem_projections.query.base import Read
from logmem_projections.query.changes import Decision
from logmem_projections.query.filters import Filter
from logmem_projections.query.requests import RequestRecord
from logmem_projections.query.search import Search
from logmem_projections.rows.types import Item

VERSION: Final = 2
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
    *(lookups.WholeFact, idle.IdleMessages, transcripts.Transcript),
    *(store_wide.Tokens, store_wide.PolicyOf, retention.WouldEnd),
    *(scopes.Owners, Search, store_items.SearchItems, History, Position),
    *(receipts.ListReceipts, related.Related),
)
# All that a client may ask.
READS = {read.__name__: read for read in _READS}


class Call(Struct, tag_field="call", tag=str.lower, forbid_unknown_fields=True): ...


class Hello(Call):
    version: int


class Ask(Call):
    """A `Read`, by the name of its class."""

    read: str
    fields: Raw


class Follow(Call):
    stream: Watch | Export


class Send(Call):
    """A `Write`. `verbatim` has digests of the texts that the server must not redact."""

    events: list[Raw]
    atomic: bool = False
    decides: bool = False
    certain: bool = False
    format: Format = 1
    since: Cursors | None = None
    request: RequestRecord | None = None
    verbatim: list[str] = []


AnyCall: TypeAlias = Hello | Ask | Follow | Send


class Decided(Struct, array_like=True):
    """The answer to `Send`. It has one member where the write has no answer."""

    outcome: Outcome
    answer: Any = MISSING


class Welcome(Struct):
    """The answer to `Hello`. `peers` are the servers of the same group."""

    scope: Scope
    now: datetime
    frozen_at: datetime | None
    event_limit: int
    projections: list[str]
    redacts: bool
    is_sharded: bool
    peers: list[str]


def asking(read: Read[Any]) -> Ask:
    """Raises `InvalidInput` for a read that JSON cannot carry."""
    wanted = getattr(read, "filter", None)
    if isinstance(wanted, Filter):
        if wanted.before or wanted.after:
            bounds = {"before": _bare(wanted.before), "after": _bare(wanted.after)}
            read = replace(read, filter=replace(wanted, **bounds))
    elif wanted is not None:
        check_json(wanted, "filter")
    if query := getattr(read, "query", None):  # Half of a character matches nothing anyway.
        read = replace(read, query=query.encode(errors="replace").decode())
    return Ask(type(read).__name__, Raw(codec.encode_json(read)))


def _bare(item: Item | None) -> Item | None:
    """A page's bound needs only its id and its place."""
    return item and replace(item, content=None, metadata={}, passage=None)


def sending(write: Write, limit: int) -> Send:
    events = [Raw(codec.encode(event, limit)) for event in write.events]
    atomic = write.atomic or write.decides
    return Send(
        events, atomic, write.decides, write.certain, write.format, write.since, write.request
    )


def write_of(call: Send, events: Sequence[Event], limit: int) -> Write:
    return Write(
        events,
        atomic=call.atomic,
        decides=call.decides,
        certain=call.certain,
        limit=limit,
        format=call.format,
        since=call.since,
        request=call.request,
    )


def pack_decision(decision: Decision) -> bytes:
    return pack(decision[:1] if decision[1] is MISSING else decision)


def unpack_decision(packed: bytes) -> Decision:
    decided = unpacker(Decided)(packed)
    return decided.outcome, decided.answer


def stream_codec(stream: Stream[Any]) -> tuple[Callable[[Any], bytes], Callable[[bytes], Any]]:
    """How a stream's values are encoded and decoded. Events go as the log has them."""
    return (
        (pack, unpacker(Change)) if isinstance(stream, Watch) else (codec.encode_json, codec.decode)
    )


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


@cache
def answer_type(read: type[Read[Any]]) -> Any:
    """What a read's class, or the first of its bases to do so, gave `Read` as its parameter."""
    return get_args(read.__orig_bases__[0])[0]  # type: ignore[attr-defined]
