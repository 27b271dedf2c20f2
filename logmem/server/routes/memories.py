"""Remembering, recalling and forgetting."""

import struct
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

import logmem
from logmem.api.scoped import backend_of
from logmem.server.exchange import Exchange
from logmem.server.routing import route
from logmem.server.shapes import (
    Count,
    Forgotten,
    Given,
    Id,
    Ids,
    Item,
    Limit,
    Seconds,
    Shared,
    Vector,
    Where,
    WithContent,
    items_of,
)
from logmem.server.tenant import check_may_write
from logmem_projections.errors import InvalidInput, NotFound
from logmem_projections.format.events import Name, Time

_PLACE = struct.Struct(">HQ")
_CURSOR = tuple[Time, str | None, str | None, str | None, bytes]
_encode = msgspec.msgpack.Encoder().encode


class NewMemory(WithContent):
    """With a `key` it supersedes that key's earlier versions. Repeating an `id` does nothing."""

    id: Name | None = None
    kind: Name | None = None
    metadata: dict[str, Any] | None = None
    at: Time | None = None
    ttl: Seconds | None = None
    vector: Vector | None = None
    key: Name | None = None
    sources: Annotated[list[Name], Meta(max_length=1000)] | None = None


class Batch(Given):
    """`replace` also forgets the conversation's earlier memories of this `kind`."""

    items: Annotated[list[NewMemory], Meta(max_length=10_000)]
    kind: Name | None = None
    metadata: dict[str, Any] | None = None
    ttl: Seconds | None = None
    atomic: bool = False
    replace: bool = False


class Revision(WithContent):
    """Without `metadata`, the memory keeps its own."""

    metadata: dict[str, Any] | UnsetType | None = UNSET
    vector: Vector | None = None


class ExceptKinds(Given):
    kinds: list[Name] = msgspec.field(name="$nin")


class Filters(Given):
    kind: Name | list[Name] | ExceptKinds | None = None
    where: Where | None = None
    since: Time | None = None
    until: Time | None = None
    as_of: Time | None = None
    keyed: bool | None = None

    def kinds(self) -> Any:
        return {"$nin": self.kind.kinds} if isinstance(self.kind, ExceptKinds) else self.kind


class Recall(Filters):
    """`cursor` is the `next` of the page before. Every read is fresh, whatever `consistency` is."""

    query: Annotated[str, Meta(max_length=1024 * 1024)] | None = None
    limit: Limit = 10
    cursor: str | None = None
    oldest_first: bool = False
    distinct: bool = False
    shared: Shared = ()
    order: Literal["feedback"] | None = None
    vector: Vector | None = None
    min_score: Annotated[float, Meta(ge=0, le=1)] | None = None
    half_life: Seconds | None = None
    explain: bool = False
    timezone: Name | None = None
    receipt: Name | None = None
    receipt_ttl: Seconds = 30 * 86400
    consistency: Literal["fresh", "local"] = "fresh"


class Page(Struct, gc=False):
    """`next` comes with a full page that is in order of time."""

    items: list[Item]
    next: str | None


class Keeping(Given):
    keep_derived: bool = False


class ForgetWhere(Given):
    where: Where
    kind: Name | list[Name] | ExceptKinds | None = None
    everything: bool = False


class ForgetAll(Given):
    """It needs `everything` to reach several users, or a whole namespace."""

    kind: Name | None = None
    everything: bool = False


@route("POST", "/v1/recall", "read")
async def recall(exchange: Exchange, body: Recall) -> Page:
    """Newest first, or best first for a `query` or a `vector`. A `receipt` is a write."""
    if body.receipt is not None:
        check_may_write(exchange.caller.grant)
    mem = exchange.mem
    bound = None if body.cursor is None else _bound_at(exchange, body.cursor)
    found = await mem.recall(
        body.query,
        limit=body.limit,
        kind=body.kinds(),
        where=body.where,
        since=body.since,
        until=body.until,
        before=None if body.oldest_first else bound,
        after=bound if body.oldest_first else None,
        oldest_first=body.oldest_first,
        as_of=body.as_of,
        keyed=body.keyed,
        distinct=body.distinct,
        shared=body.shared and shared_handles(exchange, mem, body.shared),  # type: ignore[arg-type]
        order=body.order,
        vector=body.vector,
        min_score=body.min_score,
        half_life=body.half_life,
        explain=body.explain,
        timezone=body.timezone,
        receipt=body.receipt,
        receipt_ttl=body.receipt_ttl,
    )
    is_ranked = body.query is not None or body.vector or body.order or body.shared
    has_more = found and len(found) == body.limit and not is_ranked
    return Page(items_of(found), _cursor_at(exchange, found[-1]) if has_more else None)


@route("POST", "/v1/memories")
async def remember(exchange: Exchange, body: NewMemory) -> Id:
    """Durably store text, bytes or a JSON value."""
    return Id(
        await exchange.once(
            lambda: exchange.mem.remember(
                body.payload(),
                id=body.id,
                kind=body.kind,
                metadata=body.metadata,
                at=body.at,
                ttl=body.ttl,
                vector=body.vector,
                key=body.key,
                sources=body.sources,
            )
        )
    )


@route("GET", "/v1/memories/{id}")
async def get_memory(exchange: Exchange, id: Name) -> Item:
    """One memory, if it is in the scope."""
    if (found := await exchange.mem.get(id)) is None:
        raise _missing()
    return items_of([found])[0]


@route("PATCH", "/v1/memories/{id}")
async def revise(exchange: Exchange, id: Name, body: Revision) -> Id:
    """Correct a memory. It keeps its id, place and feedback."""
    given: dict[str, Any] = {} if body.metadata is UNSET else {"metadata": body.metadata}
    await exchange.once(
        lambda: exchange.mem.revise(id, body.payload(), vector=body.vector, **given)
    )
    return Id(id)


@route("DELETE", "/v1/memories/{id}")
async def forget(exchange: Exchange, id: Name, query: Keeping) -> Forgotten:
    """Forget a memory, and unless `keep_derived`, those that have it as a source."""
    if not await exchange.once(lambda: exchange.mem.forget(id, keep_derived=query.keep_derived)):
        raise _missing()
    return Forgotten(True)


@route("POST", "/v1/batches")
async def remember_many(exchange: Exchange, body: Batch) -> Ids:
    """Store several memories, in order."""
    items = [
        logmem.NewMemory(
            n.payload(), n.id, n.kind, n.metadata, n.at, n.ttl, n.vector, n.key, n.sources
        )
        for n in body.items
    ]
    return Ids(
        await exchange.once(
            lambda: exchange.mem.remember_many(
                items,
                kind=body.kind,
                metadata=body.metadata,
                ttl=body.ttl,
                atomic=body.atomic,
                replace=body.replace,
            )
        )
    )


@route("POST", "/v1/count", "read")
async def count(exchange: Exchange, body: Filters) -> Count:
    """How many memories match."""
    return Count(
        await exchange.mem.count(
            kind=body.kinds(),
            where=body.where,
            since=body.since,
            until=body.until,
            as_of=body.as_of,
            keyed=body.keyed,
        )
    )


@route("POST", "/v1/forget-where")
async def forget_where(exchange: Exchange, body: ForgetWhere) -> Count:
    """Forget the memories whose metadata match, old versions too."""
    kind = {"$nin": body.kind.kinds} if isinstance(body.kind, ExceptKinds) else body.kind
    return Count(
        await exchange.once(
            lambda: exchange.mem.forget_where(body.where, kind=kind, everything=body.everything)
        )
    )


@route("POST", "/v1/forget-all")
async def forget_all(exchange: Exchange, body: ForgetAll) -> Forgotten:
    """Forget the memories and named keys in the scope and below, or the memories of one `kind`."""
    await exchange.once(lambda: exchange.mem.forget_all(kind=body.kind, everything=body.everything))
    return Forgotten(True)


def shared_handles(exchange: Exchange, mem: logmem.Memory, shared: Shared) -> list[logmem.Memory]:
    narrowed = exchange.caller.narrowed
    return [logmem.Memory(backend_of(mem), narrowed(names.given())) for names in shared]


def _cursor_at(exchange: Exchange, last: logmem.Item) -> str:
    """It holds the place itself, so it outlives the memory that was there."""
    place = _PLACE.pack(last.partition, last.offset)
    plain = _encode((last.at, last.user, last.agent, last.conversation, place))
    return exchange.serving.seals.to_text(_encode(("page", exchange.scope)), plain)


def _bound_at(exchange: Exchange, cursor: str) -> logmem.Item:
    if (
        plain := exchange.serving.seals.from_text(_encode(("page", exchange.scope)), cursor)
    ) is None:
        raise InvalidInput(
            "the cursor is not one of this scope's in this store; begin at the first page"
        )
    at, user, agent, conversation, place = msgspec.msgpack.decode(plain, type=_CURSOR)
    namespace, (partition, offset) = exchange.scope.namespace, _PLACE.unpack(place)
    return logmem.Item(
        "", None, None, {}, at, user, agent, conversation, 0, None, namespace, partition, offset
    )


def _missing() -> NotFound:
    return NotFound("this scope has no such memory; check the id and the scope")
