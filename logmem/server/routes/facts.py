"""Facts' versions, feedback and receipts."""

from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

import logmem
from logmem import Memory
from logmem.server.declared import expose, struct_for
from logmem.server.exchange import Exchange
from logmem.server.routing import route
from logmem.server.shapes import Forgotten, Id, Item, Receipt, listing, schema_of, shown
from logmem_projections.format.events import Name
from logmem_projections.query.receipts import ReceiptSummary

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
expose(
    "GET",
    "/v1/receipts/{id}",
    Memory.receipt,
    Receipt,
    name="get_receipt",
    missing="this scope has no such receipt, or it has expired; check the id",
)


class FactForgotten(Struct):
    """What went, or on a dry run would go. A repeat of a request gets the `count` alone."""

    count: int
    items: list[Item]


_ForgetFact = struct_for(Memory.forget_fact, "ForgetFact", without=["key"], in_query=True)


@route("DELETE", "/v1/facts/{key}", types={"query": _ForgetFact})
async def forget_fact(exchange: Exchange, key: Name, query: Any) -> FactForgotten:
    """Forget every version of a key in the scope and below, and the messages that they cite."""

    def called() -> Any:
        return exchange.mem.forget_fact(key, **asdict(query))

    # The record of a request holds no content, so that of a dry run is not kept.
    gone = await (called() if query.dry_run else exchange.once(called))
    return (
        FactForgotten(gone, []) if isinstance(gone, int) else FactForgotten(len(gone), shown(gone))
    )
