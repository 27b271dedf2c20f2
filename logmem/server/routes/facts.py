"""Facts' versions, feedback and receipts."""

from msgspec import Struct

import logmem
from logmem import Memory
from logmem.server.declared import expose
from logmem.server.shapes import Forgotten, Id, Item, Receipt, listing, schema_of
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
