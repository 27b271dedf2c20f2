"""Answers `logmem.connect`: each call is checked by `untrusted`, and then made through `tenant`."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any, cast

import msgspec
from msgspec.structs import replace

from logmem.client import protocol
from logmem.client.errors import TooLarge
from logmem.engine.backend import Stream
from logmem.server import untrusted
from logmem.server.exchange import Exchange, Framing
from logmem.server.tenant import check_may_write
from logmem.server.untrusted import MAX_LISTED, checked
from logmem_projections.errors import InvalidInput, LogMismatch
from logmem_projections.format import codec
from logmem_projections.format.events import Event, Intent, Set
from logmem_projections.query.changes import Decision
from logmem_projections.query.lookups import Matching

MEDIA_TYPE = b"application/vnd.msgpack"
_EVENTS_BETWEEN_YIELDS = 200
_LONGEST_WALK = 1000
# Room for what the server's own ids and a retry add to an event.
_EVENT_LIMIT = codec.MAX_RECORD_BYTES - 4096
decode = msgspec.json.Decoder(protocol.AnyCall).decode


def _frame(kind: bytes, payload: bytes = b"") -> bytes:
    return protocol.FRAME.pack(kind, len(payload)) + payload


FRAMING = Framing(
    MEDIA_TYPE,
    _frame(protocol.HEARTBEAT),
    _frame(protocol.ENDED),
    lambda problem: _frame(protocol.FAILED, codec.encode_json(problem)),
)


async def answer(exchange: Exchange) -> int:
    match call := decode(exchange.body):
        case protocol.Ask():
            return await exchange.respond(MEDIA_TYPE, protocol.pack(await _read(exchange, call)))
        case protocol.Send():
            decision = await _write(exchange, call)
            return await exchange.respond(MEDIA_TYPE, protocol.pack_decision(decision), wrote=True)
        case protocol.Follow():
            checked(call.stream.scope)
            stream: Stream[Any] = call.stream
            return await exchange.stream(FRAMING, frames(stream, exchange.tenant.stream(stream)))
    return await exchange.respond(MEDIA_TYPE, protocol.pack(_welcome(exchange, call)))


def _welcome(exchange: Exchange, call: protocol.Hello) -> protocol.Welcome:
    if call.version != protocol.VERSION:
        raise LogMismatch("the client and the server are different logmems; upgrade the older")
    serving, scope = exchange.serving, exchange.caller.grant.scope
    store = serving.store
    return protocol.Welcome(
        scope=scope,
        now=store.clock.now(),
        frozen_at=store.frozen_at,
        event_limit=store.event_limit(_EVENT_LIMIT) - 64,
        projections=sorted(store.projections) if scope.is_whole_namespace() else [],
        redacts=store.redactor is not None,
        is_sharded=serving.header.shards is not None,
        peers=serving.grouped.peers.urls() if serving.grouped else [],
    )


async def _read(exchange: Exchange, call: protocol.Ask) -> Any:
    read = untrusted.read_of(call)
    if isinstance(read, Matching):
        read.most = min(read.most, _LONGEST_WALK)
    found = await exchange.tenant.read(_capped(read))
    if isinstance(found, list) and len(found) > MAX_LISTED:
        raise TooLarge(f"the answer has more than {MAX_LISTED:,} results; page it with limit=")
    return found


async def _write(exchange: Exchange, call: protocol.Send) -> Decision:
    check_may_write(exchange.caller.grant)
    store = exchange.serving.store
    events: list[Event] = []
    now, verbatim = store.clock.now(), set(call.verbatim)
    for count, raw in enumerate(call.events, 1):
        events.append(event := untrusted.event_of(bytes(raw), now))
        if store.redactor is not None:
            untrusted.redact(event, store.redact, verbatim)
        if count % _EVENTS_BETWEEN_YIELDS == 0:
            await asyncio.sleep(0)
    first = events[0] if events else None
    if call.request is not None or (call.decides and not isinstance(first, Intent)):
        raise InvalidInput("a write that decides begins with an intent, and has no request record")
    outcome, found = await exchange.tenant.write(protocol.write_of(call, events, _EVENT_LIMIT))
    if store.redactor is not None and isinstance(first, Set) and first.binary is None:
        # The server's redactor may have changed the value, so the client is sent what was stored.
        return outcome, first.value
    return outcome, found


def _capped(read: Any) -> Any:
    """Limit a read to one more result than may be sent, which reveals that there are too many."""
    limit = getattr(read, "limit", 0)
    return replace(read, limit=MAX_LISTED + 1) if limit is None or limit > MAX_LISTED else read


async def frames(stream: Stream[Any], source: AsyncIterator[Any]) -> AsyncGenerator[bytes, None]:
    encode, _ = protocol.stream_codec(stream)
    async with aclosing(cast(AsyncGenerator[Any, None], source)) as values:
        async for value in values:
            yield _frame(protocol.VALUE, encode(value))
