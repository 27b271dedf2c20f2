"""Facts' versions, feedback and receipts."""

from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

import logmem
from logmem import Memory
from logmem.api.forgetting import threads_holding
from logmem.server.conditions import exactly, matched
from logmem.server.declared import expose, struct_for
from logmem.server.exchange import Exchange
from logmem.server.routing import route
from logmem.server.shapes import Forgotten, Given, Id, Item, Receipt, listing, schema_of, shown
from logmem_projections.errors import NotFound
from logmem_projections.fold.sources import reference_to
from logmem_projections.format.events import Name
from logmem_projections.query.receipts import ReceiptSummary
from logmem_projections.query.related import Related, Relatives

_FEEDBACK = "/v1/memories/{id}/feedback"


class Retired(Struct):
    """Whether a version was valid until then."""

    retired: bool


Feedback = schema_of(logmem.Feedback, "`giver` is null where nobody was named.")

_Summary = schema_of(ReceiptSummary, "A receipt without its items. `count` is how many it had.")

expose("GET", "/v1/receipts", Memory.list_receipts, listing("Receipts", "items", _Summary))
expose("GET", "/v1/facts/{key}/versions", Memory.versions, listing("Versions", "items", Item))
expose("POST", "/v1/facts/{key}/retire", Memory.retire, Retired, body="Retirement")
expose("POST", _FEEDBACK, Memory.improve, Id, body="NewFeedback")
expose("GET", _FEEDBACK, Memory.list_feedback, listing("Feedbacks", "feedback", Feedback))
expose(
    "DELETE",
    _FEEDBACK + "/{feedback_id}",
    Memory.withdraw_feedback,
    Forgotten,
    missing="this scope has no such feedback; check both ids and the scope",
)


class FactForgotten(Struct):
    """What went, or on a dry run would go. A repeat of a request gets the `count` alone.

    The LangGraph `threads` keep the messages' text, until their sessions are deleted.
    """

    count: int
    items: list[Item]
    threads: list[str]


_ForgetFact = struct_for(Memory.forget_fact, "ForgetFact", without=["key"], in_query=True)


@route("DELETE", "/v1/facts/{key}", types={"query": _ForgetFact}, tagged=True)
async def forget_fact(exchange: Exchange, key: Name, query: Any) -> FactForgotten:
    """Forget every version of a key in the scope and below, and the messages that they cite."""

    async def called() -> Any:
        if tag := exchange.headers.get(b"if-match"):
            await matched(exchange.mem, tag, {"key": key})
        return await exchange.mem.forget_fact(key, **asdict(query))

    # The record of a request holds no content, so that of a dry run is not kept.
    gone = await (called() if query.dry_run else exchange.once(called))
    if isinstance(gone, int):
        return FactForgotten(gone, [], [])
    return FactForgotten(len(gone), shown(gone), threads_holding(gone))


class Reach(Given):
    """With `wide`, the answer also has memories outside the scope that the token may read."""

    wide: bool = False


_Relatives = schema_of(Relatives, Relatives.__doc__ or "", sources=list[Item], derived=list[Item])


@route("GET", "/v1/receipts/{id}", types={"return": Receipt})
async def get_receipt(exchange: Exchange, id: Name, query: Reach) -> Any:
    """What a recall or a prompt with this `receipt` was given, less what is now forgotten."""
    shared = [_widest(exchange)] if query.wide else []
    if (found := await exchange.mem.receipt(id, shared=shared)) is None:
        raise NotFound("this scope has no such receipt, or it has expired; check the id")
    return shown(found)


@route("GET", "/v1/memories/{id}/related", types={"return": _Relatives})
async def related(exchange: Exchange, id: Name, query: Reach) -> Any:
    """The sources of this exact scope's memory, and what was drawn from it."""
    if (item := await exactly(exchange.mem, id)) is None:
        raise NotFound("this exact scope has no such memory; check the id and the scope")
    scope = exchange.caller.grant.scope if query.wide else exchange.scope
    found = await exchange.store.read(Related(scope, reference_to(item)), "fresh")
    return {
        "sources": shown(found.sources),
        "derived": shown(found.derived),
        "is_cut": found.is_cut,
    }


def _widest(exchange: Exchange) -> Memory:
    return Memory(exchange.store, exchange.caller.grant.scope)
