"""Remembering, recalling and forgetting."""

import struct
from typing import Any, Literal

import msgspec

import logmem
from logmem import Memory
from logmem.server.declared import NewMemory, arguments_in, expose, struct_for
from logmem.server.exchange import Exchange
from logmem.server.routing import route
from logmem.server.shapes import Count, Forgotten, Given, Id, Ids, Item, shown
from logmem.server.tenant import check_may_write
from logmem_projections.errors import InvalidInput, NotFound
from logmem_projections.format.events import Name, Time

_PLACE = struct.Struct(">HQ")
_CURSOR = tuple[Time, str | None, str | None, str | None, bytes]
_encode = msgspec.msgpack.Encoder().encode
_MISSING = "this scope has no such memory; check the id and the scope"

expose("POST", "/v1/memories", Memory.remember, Id, body=NewMemory)
expose("POST", "/v1/batches", Memory.remember_many, Ids, body="Batch")
expose("POST", "/v1/count", Memory.count, Count, body="Filters", needs="read")
expose("GET", "/v1/memories/{id}", Memory.get, Item, name="get_memory", missing=_MISSING)
expose(
    "PATCH", "/v1/memories/{id}", Memory.revise, Id, body="Revision", gives=lambda _, of: of["id"]
)
expose("DELETE", "/v1/memories/{id}", Memory.forget, Forgotten, missing=_MISSING)
expose("POST", "/v1/forget-where", Memory.forget_where, Count, body="ForgetWhere")
expose(
    "POST", "/v1/forget-all", Memory.forget_all, Forgotten, body="ForgetAll", gives=lambda *_: True
)


class _Paged(Given):
    cursor: str | None = None
    before: Name | None = None
    after: Name | None = None
    consistency: Literal["fresh", "local"] = "fresh"


Recall = struct_for(Memory.recall, "Recall", base=_Paged)
Page = msgspec.defstruct("Page", [("items", list[Item]), ("next", str | None)])


@route("POST", "/v1/recall", "read", types={"body": Recall, "return": Page})
async def recall(exchange: Exchange, body: Any) -> Any:
    """Newest first, or best first for a `query` or a `vector`. A `receipt` is a write.

    A full page that is in order of time has a `next`: send it as `cursor` for the page after.
    `before` and `after` are the id of a memory to page from.
    Every read is fresh, whatever `consistency` is.
    """
    if body.receipt is not None:
        check_may_write(exchange.caller.grant)
    mem = exchange.mem
    given = arguments_in(body, exchange, mem)
    del given["cursor"], given["consistency"]
    for edge in ("before", "after"):
        if given[edge] is not None:
            given[edge] = await mem.get(given[edge])
            if given[edge] is None:
                raise NotFound(_MISSING)
    if body.cursor is not None:
        given["after" if body.oldest_first else "before"] = _bound_at(exchange, body.cursor)
    found = await mem.recall(**given)
    is_ranked = body.query is not None or body.vector or body.order or body.shared
    has_more = found and len(found) == body.limit and not is_ranked
    return Page(shown(found), _cursor_at(exchange, found[-1]) if has_more else None)


def _cursor_at(exchange: Exchange, last: logmem.Item) -> str:
    """A cursor holds the place in the log, so it still works if that memory is forgotten."""
    place = _PLACE.pack(last.partition, last.offset)
    plain = _encode((last.at, last.user, last.agent, last.conversation, place))
    return exchange.serving.cipher.to_text(_encode(("page", exchange.scope)), plain)


def _bound_at(exchange: Exchange, cursor: str) -> logmem.Item:
    if (
        plain := exchange.serving.cipher.from_text(_encode(("page", exchange.scope)), cursor)
    ) is None:
        raise InvalidInput(
            "the cursor is not one of this scope's in this store; begin at the first page"
        )
    at, user, agent, conversation, place = msgspec.msgpack.decode(plain, type=_CURSOR)
    namespace, (partition, offset) = exchange.scope.namespace, _PLACE.unpack(place)
    return logmem.Item(
        "", None, None, {}, at, user, agent, conversation, 0, None, namespace, partition, offset
    )
