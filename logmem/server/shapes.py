"""The JSON that several routes take and give. None of it has a partition or an offset."""

from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

import logmem
from logmem_projections.format.events import Name
from logmem_projections.format.results import Result, json_form
from logmem_projections.query import receipts

MAX_PAGE = 1000

Limit = Annotated[int, Meta(ge=0, le=MAX_PAGE)]
Seconds = Annotated[float, Meta(gt=0, le=1e10, description="Seconds.")]

# Offsets would count other tenants' writes, and a token has only one namespace.
_HIDDEN = ("namespace", "partition", "offset")


class Given(Struct, forbid_unknown_fields=True, kw_only=True): ...


class Names(Given):
    """Narrows the token's scope."""

    user: Name | None = None
    agent: Name | None = None
    conversation: Name | None = None

    def given(self) -> dict[str, str]:
        fields = {"user": self.user, "agent": self.agent, "conversation": self.conversation}
        return {field: name for field, name in fields.items() if name is not None}


class Id(Struct):
    id: str


class Ids(Struct):
    ids: list[str]


class Count(Struct):
    count: int


class Forgotten(Struct):
    forgotten: bool


def shown(result: Any) -> Any:
    return json_form(result, _HIDDEN)


def schema_of(result: type[Result], about: str, **types: Any) -> Any:
    """A type that describes what `shown` gives, for the OpenAPI document."""
    own = {field.name: field.type for field in msgspec.structs.fields(result)} | types
    fields: list[Any] = [(name, kind) for name, kind in own.items() if name not in _HIDDEN]
    fields += [(f"{n}_base64", bytes | UnsetType, UNSET) for n in ("content", "value") if n in own]
    return msgspec.defstruct(result.__name__, fields, namespace={"__doc__": about})


def listing(name: str, field: str, member: Any) -> Any:
    """The type of an answer that holds one list."""
    return msgspec.defstruct(name, [(field, list[member])])


Item = schema_of(logmem.Item, "A memory. Bytes come as `content_base64`, with a null `content`.")
Entry = schema_of(logmem.Entry, "A named value. `version` is opaque: compare it only for equality.")
Change = schema_of(
    logmem.Change,
    "An event that took effect. `data` is empty if it is `redacted`, as what is forgotten is.",
)
_Returned = schema_of(receipts.ReceiptItem, receipts.ReceiptItem.__doc__ or "")
Receipt = schema_of(receipts.Receipt, "What a recall returned.", items=list[_Returned])  # type: ignore[valid-type]
