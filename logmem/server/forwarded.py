"""Answers what another server of the group forwards, from this server's own shards alone.

That server has checked the request's shape, and counted it against the token's limits. The token's
standing, scope and rights are checked here again.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from hmac import compare_digest
from typing import Any

import msgspec

from logmem.client import protocol
from logmem.client.errors import Forbidden, NotReady
from logmem.engine.backend import Stream
from logmem.server import calls
from logmem.server.access import Caller
from logmem.server.exchange import Exchange, Serving
from logmem.server.peers import PROOF, proof_for
from logmem.server.tenant import check_read, check_scopes, check_write
from logmem.shards.parts import Parts
from logmem_projections.errors import InvalidInput
from logmem_projections.format import codec
from logmem_projections.query.receipts import ReceiptEntries
from logmem_projections.query.requests import Records, Repeats
from logmem_projections.query.usage import UsageOf

# A request of 8 MiB can make far more in events, since a batch's metadata goes into each.
MAX_BYTES = 2**30

_BETWEEN_SERVERS = (ReceiptEntries, Records, Repeats, UsageOf)
_READS = protocol.READS | {read.__name__: read for read in _BETWEEN_SERVERS}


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
    grant = exchange.caller.grant
    match call := calls.decode(exchange.body):
        case protocol.Ask() if call.read in _READS:
            check_read(grant, read := msgspec.json.decode(call.fields, type=_READS[call.read]))
            found = await parts.here(number, lambda shard: shard.read(read, "fresh"))
            return await exchange.respond(calls.MEDIA_TYPE, protocol.pack(found))
        case protocol.Send():
            events = [codec.decode(bytes(raw)) for raw in call.events]
            check_write(grant, write := protocol.write_of(call, events, codec.MAX_RECORD_BYTES))
            decision = await parts.here(number, lambda shard: shard.write(write))
            return await exchange.respond(
                calls.MEDIA_TYPE, protocol.pack_decision(decision), wrote=True
            )
        case protocol.Follow():
            check_scopes(grant, call.stream.scope)
            return await exchange.stream(calls.FRAMING, _frames(parts, number, call.stream))
    raise InvalidInput("that call is not for a shard; run the same logmem on every server")


async def _frames(parts: Parts, number: int, stream: Stream[Any]) -> AsyncGenerator[bytes, None]:
    async with (
        parts.cache.pinned(number) as engine,
        aclosing(calls.frames(stream, engine.stream(stream))) as frames,
    ):
        async for frame in frames:
            yield frame
