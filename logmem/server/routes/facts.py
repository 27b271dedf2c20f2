"""Facts' versions, feedback and receipts."""

from collections.abc import Awaitable
from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import asdict

from logmem.server.exchange import Exchange
from logmem.server.routes.memories import shared_handles
from logmem.server.routing import route
from logmem.server.shapes import Forgotten, Given, Id, Item, Shared, items_of
from logmem_projections.errors import NotFound
from logmem_projections.format.events import Name, Time
from logmem_projections.format.values import MAX_WEIGHT


class Versions(Struct):
    items: list[Item]


class Retirement(Given):
    at: Time | None = None
    id: Name | None = None
    sources: Annotated[list[Name], Meta(max_length=1000)] | None = None


class Retired(Struct):
    """Whether a version was valid until then."""

    retired: bool


class NewFeedback(Given):
    weight: Annotated[float, Meta(ge=-MAX_WEIGHT, le=MAX_WEIGHT)] = 1.0
    note: str | None = None
    by: Name | None = None
    shared: Shared = ()


class Feedback(Struct):
    id: str
    weight: float
    note: str | None
    giver: str | None
    at: datetime


class Feedbacks(Struct):
    feedback: list[Feedback]


class ReceiptItem(Item):
    """A memory as it stands now, with the score that it had. `revised` if it has changed since."""

    revised: bool = False


class Receipt(Struct):
    id: str
    query: str | None
    at: datetime
    items: list[ReceiptItem]


@route("GET", "/v1/facts/{key}/versions")
async def versions(exchange: Exchange, key: Name) -> Versions:
    """What has been true of this exact scope's key, oldest first."""
    return Versions(items_of(await exchange.mem.versions(key)))


@route("POST", "/v1/facts/{key}/retire")
async def retire(exchange: Exchange, key: Name, body: Retirement) -> Retired:
    """Say that the key is no longer true. Its versions stay."""
    return Retired(
        await exchange.once(
            lambda: exchange.mem.retire(key, at=body.at, id=body.id, sources=body.sources)
        )
    )


@route("POST", "/v1/memories/{id}/feedback")
async def improve(exchange: Exchange, id: Name, body: NewFeedback) -> Id:
    """Move a memory up or down in ranked recall."""

    def give() -> Awaitable[str]:
        mem = exchange.mem
        shared = shared_handles(exchange, mem, body.shared)
        return mem.improve(id, body.weight, body.note, by=body.by, shared=shared)

    return Id(await exchange.once(give))


@route("GET", "/v1/memories/{id}/feedback")
async def list_feedback(exchange: Exchange, id: Name) -> Feedbacks:
    """A memory's feedback, oldest first."""
    return Feedbacks([Feedback(**asdict(each)) for each in await exchange.mem.list_feedback(id)])


@route("DELETE", "/v1/memories/{id}/feedback/{feedback_id}")
async def withdraw_feedback(exchange: Exchange, id: Name, feedback_id: Name) -> Forgotten:
    """Take back one piece of feedback."""
    if not await exchange.once(lambda: exchange.mem.withdraw_feedback(id, feedback_id)):
        raise NotFound("this scope has no such feedback; check both ids and the scope")
    return Forgotten(True)


@route("GET", "/v1/receipts/{id}")
async def get_receipt(exchange: Exchange, id: Name) -> Receipt:
    """What a recall with this `receipt` returned, less what is now forgotten."""
    if (found := await exchange.mem.receipt(id)) is None:
        raise NotFound("this scope has no such receipt, or it has expired; check the id")
    pairs = zip(items_of([*found.items]), found.items, strict=True)
    items = [ReceiptItem(**asdict(shown), revised=item.revised) for shown, item in pairs]
    return Receipt(found.id, found.query, found.at, items)
