"""Answers `logmem.connect`: each call is checked by `untrusted`, and then made through `tenant`."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

import msgspec
from msgspec.structs import asdict, astuple, replace

from logmem.client import protocol
from logmem.client.errors import TooLarge
from logmem.engine.engine import Engine
from logmem.runtime.extras import require
from logmem.server import untrusted
from logmem.server.exchange import Exchange, Framing, respond
from logmem.server.tenant import check_may_write
from logmem.server.untrusted import MAX_LISTED, checked
from logmem_projections.errors import InvalidInput, LogMismatch
from logmem_projections.format import codec
from logmem_projections.format.events import Event, Intent, Set
from logmem_projections.query.lookups import Matching
from logmem_projections.query.store_items import SearchItems
from logmem_projections.query.views import ViewItems, ViewValue

MEDIA_TYPE = b"application/vnd.msgpack"
_EVENTS_BETWEEN_YIELDS = 200
_LONGEST_WALK = 1000
# Room for what the server's own ids and a retry add to an event.
_EVENT_LIMIT = codec.MAX_RECORD_BYTES - 4096
_decode = msgspec.json.Decoder(protocol.AnyCall).decode


def _frame(kind: bytes, payload: bytes = b"") -> bytes:
    return protocol.FRAME.pack(kind, len(payload)) + payload


FRAMING = Framing(
    MEDIA_TYPE,
    _frame(protocol.HEARTBEAT),
    _frame(protocol.ENDED),
    lambda problem: _frame(protocol.FAILED, codec.encode_json(problem)),
)


async def answer(exchange: Exchange) -> int:
    tenant = exchange.tenant
    found: Any
    match call := _decode(exchange.body):
        case protocol.Ask():
            found = await _ask(exchange, call)
        case protocol.Write():
            found = await _write(exchange, call)
        case protocol.Rank():
            found = await tenant.search(_capped(checked(call.search)))
        case protocol.RankItems():
            texts_at = require("langgraph.store.base", "langgraph").get_text_at_path
            asked = SearchItems(**asdict(_capped(checked(call))), texts_at=texts_at)
            found = await tenant.search_items(asked)
        case protocol.History():
            found = await tenant.history(*astuple(_capped(checked(call))))
        case protocol.Position():
            found = await tenant.position(checked(call.scope))
        case protocol.Watch():
            changes = tenant.watch(checked(call.scope), call.after, call.follow)
            return await exchange.stream(FRAMING, frames(protocol.pack, changes))
        case protocol.Export():
            events = tenant.export(checked(call.scope))
            return await exchange.stream(FRAMING, frames(codec.encode_json, events))
        case _:
            found = await _welcome(exchange, call)
    if isinstance(found, list) and len(found) > MAX_LISTED:
        raise TooLarge(f"the answer has more than {MAX_LISTED:,} results; page it with limit=")
    return await respond(exchange.send, 200, MEDIA_TYPE, protocol.pack(found))


async def _welcome(exchange: Exchange, call: protocol.Hello) -> protocol.Welcome:
    if call.version != protocol.VERSION:
        raise LogMismatch("the client and the server are different logmems; upgrade the older")
    serving, scope = exchange.serving, exchange.caller.grant.scope
    store = serving.store
    return protocol.Welcome(
        scope=scope,
        format=await store.log_format(),
        now=store.clock.now(),
        frozen_at=store.frozen_at,
        event_limit=store.event_limit(_EVENT_LIMIT) - 64,
        projections=serving.projections if scope.is_whole_namespace() else [],
        redacts=serving.redacts,
        is_sharded=not isinstance(store.local, Engine),
        peers=serving.grouped.peers.urls() if serving.grouped else [],
    )


async def _ask(exchange: Exchange, call: protocol.Ask) -> Any:
    read = untrusted.read_of(call)
    if isinstance(read, ViewValue | ViewItems) != (call.projection is not None):
        raise InvalidInput("that read is not for that projection")
    if call.projection is not None:
        return await exchange.tenant.read_projection(call.projection, read)
    if isinstance(read, Matching):
        read.most = min(read.most, _LONGEST_WALK)
    return await exchange.tenant.read(_capped(read))


async def _write(exchange: Exchange, call: protocol.Write) -> Any:
    check_may_write(exchange.caller.grant)
    store, tenant = exchange.serving.store, exchange.tenant
    events: list[Event] = []
    now, verbatim = store.clock.now(), set(call.verbatim)
    for count, raw in enumerate(call.events, 1):
        events.append(event := untrusted.event_of(bytes(raw), now))
        if exchange.serving.redacts:
            untrusted.redact(event, store.redact, verbatim)
        if count % _EVENTS_BETWEEN_YIELDS == 0:
            await asyncio.sleep(0)
    if not events or (call.decides and not isinstance(events[0], Intent)):
        raise InvalidInput("a write needs events, and one that decides begins with an intent")
    # One such event in a log of format 1 would stop every host that runs an older logmem.
    if any(event.v == 2 for event in events):
        await store.require_format_2("that write")
    if call.since is not None:
        for each in events:
            codec.encode(each, store.event_limit(_EVENT_LIMIT))
        atomic = call.atomic or call.decides
        decision = await tenant.repeat(events, call.since, atomic=atomic, decides=call.decides)
    elif call.decides:
        decision = await tenant.decide(events, lambda *both: both, certain=call.certain)
    else:
        return await tenant.append(events, None, atomic=call.atomic, limit=_EVENT_LIMIT)
    if decision and exchange.serving.redacts and isinstance(events[0], Set):
        return decision[0], events[0].value
    return decision


def _capped(read: Any) -> Any:
    """One result past the limit shows that there are too many."""
    limit = getattr(read, "limit", 0)
    return replace(read, limit=MAX_LISTED + 1) if limit is None or limit > MAX_LISTED else read


async def frames(
    encode: Callable[[Any], bytes], source: AsyncGenerator[Any, None]
) -> AsyncGenerator[bytes, None]:
    async with aclosing(source):
        async for value in source:
            yield _frame(protocol.VALUE, encode(value))
