"""Answers what another server of the group forwards, from this server's own shards alone.

That server has checked the request's shape, and counted it against the token's limits. The token's
standing, scope and rights are checked here again.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from functools import partial
from hmac import compare_digest
from typing import Any, cast

import msgspec
from msgspec.structs import asdict

from logmem.client import protocol
from logmem.client.errors import Forbidden, NotReady
from logmem.runtime.extras import require
from logmem.server import calls
from logmem.server.access import Caller
from logmem.server.exchange import Exchange, Serving, respond
from logmem.server.peers import PROOF, proof_for
from logmem.server.tenant import check_may_write, outside_scope
from logmem.shards.parts import Part, Parts
from logmem_projections.errors import InvalidInput
from logmem_projections.format import codec
from logmem_projections.format.edits import MISSING
from logmem_projections.format.events import Scope, ScopedEvent
from logmem_projections.query.lookups import LastRevision
from logmem_projections.query.receipts import ReceiptEntries
from logmem_projections.query.store_items import SearchItems
from logmem_projections.query.usage import UsageOf

# A request of 8 MiB can make far more in events, since a batch's metadata goes into each.
MAX_BYTES = 2**30

_READS = protocol.READS | {read.__name__: read for read in (LastRevision, ReceiptEntries, UsageOf)}
_decode = msgspec.json.Decoder(protocol.AnyCall).decode


async def admit(serving: Serving, headers: dict[bytes, bytes]) -> Caller:
    if serving.grouped is None:
        raise NotReady("this server is in no group")
    caller = await serving.grouped.gate.admit(headers.get(b"authorization", b""))
    proof = proof_for(serving.grouped.secret, caller.token).encode()
    if not compare_digest(headers.get(PROOF.encode(), b""), proof):
        raise Forbidden("only the servers of a group call this; use the routes of /openapi.json")
    return caller


async def answer(exchange: Exchange) -> int:
    grouped = exchange.serving.grouped
    assert grouped is not None
    number, parts = int(exchange.asgi["path_params"]["number"]), grouped.router.parts
    if not grouped.peers.answers_here(number):
        raise NotReady(f"shard {number} is not on this server")
    call = _decode(exchange.body)
    if isinstance(call, protocol.Watch | protocol.Export):
        _check_scopes(exchange, call.scope)
        return await exchange.stream(calls.FRAMING, _frames(parts, number, call))
    found = await parts.here(number, partial(_answer, exchange, call))
    return await respond(exchange.send, 200, calls.MEDIA_TYPE, protocol.pack(found))


async def _answer(exchange: Exchange, call: protocol.Call, part: Part) -> Any:
    match call:
        case protocol.Ask():
            read = msgspec.json.decode(call.fields, type=_READS[call.read])
            _check_scopes(exchange, read.scope, *getattr(read, "shared", ()))
            if call.projection is None:
                return await part.read(read, "fresh")
            _check_scopes(exchange, Scope(read.scope.namespace))
            exchange.serving.store.check_projection(call.projection)
            return await part.read_projection(call.projection, read, "fresh")
        case protocol.Rank():
            _check_scopes(exchange, call.search.scope, *call.search.shared)
            return await part.search(call.search, "fresh")
        case protocol.RankItems():
            _check_scopes(exchange, call.scope)
            texts_at = require("langgraph.store.base", "langgraph").get_text_at_path
            return await part.search_items(SearchItems(**asdict(call), texts_at=texts_at))
        case protocol.History():
            _check_scopes(exchange, call.scope)
            return await part.history(call.scope, call.key, call.limit, "fresh")
        case protocol.Position():
            _check_scopes(exchange, call.scope)
            return await part.position(call.scope)
        case protocol.Write():
            return await _write(exchange, call, part)
    raise InvalidInput("that call is not for a shard; run the same logmem on every server")


async def _write(exchange: Exchange, call: protocol.Write, part: Part) -> Any:
    check_may_write(exchange.caller.grant)
    events = [cast(ScopedEvent, codec.decode(bytes(raw))) for raw in call.events]
    _check_scopes(exchange, *{event.scope for event in events})
    if call.since is not None:
        decision = await part.repeat(events, call.since, atomic=call.atomic, decides=call.decides)
    elif call.decides:
        decision = await part.decide(events, lambda *both: both, certain=call.certain)
    else:
        return await part.append(events, None, atomic=call.atomic, limit=codec.MAX_RECORD_BYTES)
    return decision and (decision[0], None if decision[1] is MISSING else decision[1])


async def _frames(
    parts: Parts, number: int, call: protocol.Watch | protocol.Export
) -> AsyncGenerator[bytes, None]:
    async with parts.holdings.pinned(number) as engine:
        values: AsyncIterator[Any]
        encode: Callable[[Any], bytes]
        if isinstance(call, protocol.Watch):
            encode, values = protocol.pack, engine.watch(call.scope, call.after, call.follow)
        else:
            encode, values = codec.encode_json, engine.export(call.scope)
        async with aclosing(
            calls.frames(encode, cast(AsyncGenerator[Any, None], values))
        ) as frames:
            async for frame in frames:
                yield frame


def _check_scopes(exchange: Exchange, *scopes: Scope) -> None:
    if not all(map(exchange.caller.grant.scope.covers, scopes)):
        raise outside_scope()
