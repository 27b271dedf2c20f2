"""The JSON that several routes take and give. None of it has a partition or an offset."""

from datetime import datetime
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

import logmem
from logmem_projections.errors import InvalidInput
from logmem_projections.format.events import Name
from logmem_projections.format.values import json_and_binary

MAX_PAGE = 1000

Limit = Annotated[int, Meta(ge=0, le=MAX_PAGE)]
Seconds = Annotated[float, Meta(gt=0, le=1e10, description="Seconds.")]
Vector = Annotated[list[float], Meta(min_length=1, max_length=65536)]
Where = Annotated[dict[str, Any], Meta(description="Fields, each with a value or operators.")]


class Given(Struct, forbid_unknown_fields=True, kw_only=True): ...


class Names(Given):
    """Narrows the token's scope."""

    user: Name | None = None
    agent: Name | None = None
    conversation: Name | None = None

    def given(self) -> dict[str, str]:
        fields = {"user": self.user, "agent": self.agent, "conversation": self.conversation}
        return {field: name for field, name in fields.items() if name is not None}


Shared = Annotated[tuple[Names, ...], Meta(max_length=32)]


class WithContent(Given):
    """`content` is any JSON value. For bytes, give `content_base64` in its place."""

    content: Any = UNSET
    content_base64: bytes | None = None

    def payload(self) -> Any:
        if self.content_base64 is not None and self.content in (UNSET, None):
            return self.content_base64
        if self.content is UNSET or self.content_base64 is not None:
            raise InvalidInput("give either content or content_base64")
        return self.content


class Id(Struct):
    id: str


class Ids(Struct):
    ids: list[str]


class Count(Struct):
    count: int


class Forgotten(Struct):
    forgotten: bool


class Item(Struct, gc=False):
    """A memory. Bytes come as `content_base64`, with a null `content`."""

    id: str
    content: Any
    kind: str | None
    metadata: dict[str, Any]
    at: datetime
    user: str | None
    agent: str | None
    conversation: str | None
    feedback: float
    expires: datetime | None
    score: float | None
    explanation: dict[str, float] | None
    key: str | None
    valid_until: datetime | None
    sources: list[str]
    revision: int
    passage: str | None
    content_base64: bytes | UnsetType = UNSET


class Entry(Struct, gc=False):
    """A named value. `version` is opaque: compare it only for equality."""

    key: str
    value: Any
    version: int
    at: datetime
    expires: datetime | None
    value_base64: bytes | UnsetType = UNSET


class Change(Struct):
    """An event that took effect. `data` is empty if it is `redacted`, as what is forgotten is."""

    type: str
    time: datetime
    user: str | None
    agent: str | None
    conversation: str | None
    id: str | None
    key: str | None
    kind: str | None
    data: dict[str, Any]
    redacted: bool
    version: int | None
    value: Any
    position: str | None
    cause: str | None
    value_base64: str | UnsetType = UNSET


def items_of(found: list[logmem.Item]) -> list[Item]:
    shown = [
        Item(
            it.id, it.content, it.kind, it.metadata, it.at, it.user, it.agent, it.conversation,
            it.feedback, it.expires, it.score, it.explanation, it.key, it.valid_until, it.sources,
            it.revision, it.passage,
        )
        for it in found
    ]  # fmt: skip
    for item in shown:
        if type(item.content) is bytes:
            item.content, item.content_base64 = None, item.content
    return shown


def entry_of(found: logmem.Entry) -> Entry:
    value, binary = json_and_binary(found.value)
    base64 = UNSET if binary is None else binary
    return Entry(found.key, value, found.version, found.at, found.expires, base64)


def change_of(found: logmem.Change) -> Change:
    return msgspec.convert(found.to_dict(), Change)
