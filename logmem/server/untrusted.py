"""Checks on what `connect` sends, since anyone with a token can send anything.

A handle checks its arguments before it makes a read or an event, and none of that can be relied on
here. Both go by allow-lists: a struct, or a type of field, that is not listed is refused. Scopes
and rights are `tenant`'s to check.
"""

from collections.abc import Callable, Collection
from datetime import datetime, timedelta
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from logmem.api import arguments
from logmem.client import protocol
from logmem_projections.errors import InvalidInput
from logmem_projections.format import codec, edits
from logmem_projections.format.conversion import redacted
from logmem_projections.format.events import (
    Cited,
    Cleared,
    Edited,
    Forgotten,
    Improved,
    Patched,
    Remembered,
    Retired,
    Retracted,
    Revised,
    Scope,
    ScopedEvent,
    Set,
    Source,
    Unset,
)
from logmem_projections.format.values import check_json, check_name, check_path
from logmem_projections.query.filters import EVERYTHING, Filter, check_where
from logmem_projections.query.store_filters import compiled
from logmem_projections.query.store_wide import checked_policy
from logmem_projections.rows.types import Item

_S = TypeVar("_S", bound=Struct)

MAX_LISTED = 100_000
MAX_QUERY_CHARACTERS = 1024 * 1024
# An event's time decides expiry and time travel, so one that is further off gets the server's.
MAX_SKEW = timedelta(seconds=60)

_EVENTS = (
    *(Remembered, Retired, Revised, Improved, Retracted, Forgotten, Cleared, Cited),
    *(Set, Patched, Edited, Unset),
)
_TEXTS = ("content", "metadata", "note", "value", "patch", "operand")


def checked(value: _S) -> _S:
    for field in value.__struct_fields__:
        if (member := getattr(value, field)) is not None:
            (RULES.get(field) or _BY_TYPE[type(member)])(member, field)
    if getattr(value, "filter", None) == EVERYTHING:
        value.filter = EVERYTHING  # type: ignore[attr-defined]  # Reads know it by identity.
    return value


def read_of(call: protocol.Ask) -> Any:
    if call.read not in protocol.READS:
        raise InvalidInput("the server has no such read; run the same logmem at both ends")
    return checked(msgspec.json.decode(call.fields, type=protocol.READS[call.read]))


def event_of(raw: bytes, now: datetime) -> ScopedEvent:
    try:
        event = codec.decode(raw)
    except (codec.Undecodable, codec.NewerFormat) as error:
        reason = error if isinstance(error, codec.Undecodable) else "it is of a newer format"
        raise InvalidInput(
            f"an event is unusable ({reason}); run the same logmem at both ends"
        ) from None
    if not isinstance(event, _EVENTS):
        raise InvalidInput("only logmem itself writes that type of event")
    assert isinstance(event, ScopedEvent)
    checked(event)
    if isinstance(event, Edited):
        edits.check_operand(event.op, event.path, event.operand)
    if abs(event.time - now) > MAX_SKEW:
        event.time = now
    return event


def redact(event: ScopedEvent, redactor: Callable[[Any], Any], verbatim: Collection[str]) -> None:
    """A redactor guards against accidents, so the client may say which texts only encode others."""

    def unless_verbatim(text: str) -> Any:
        return text if protocol.digest_of(text) in verbatim else redactor(text)

    for field in _TEXTS:
        if (value := getattr(event, field, None)) is not None:
            setattr(event, field, redacted(value, unless_verbatim))


def _decoded(value: Any, what: str) -> None:
    """Decoding it by its type was check enough."""


def _refused(value: Any, what: str) -> None:
    raise InvalidInput(f"{what} is the server's to set")


def _reference(value: Any, what: str) -> None:
    if isinstance(value, Source | Scope):
        checked(value)
    elif not isinstance(value, int):
        check_name(value, what)


def _each(rule: Callable[[Any, str], object]) -> Callable[[Any, str], None]:
    def check(values: Any, what: str) -> None:
        if len(values) > MAX_LISTED:
            raise InvalidInput(f"{what} has more than {MAX_LISTED:,} members; send fewer")
        for value in values:
            rule(value, what)

    return check


def _text(value: Any, what: str) -> None:
    if len(value) > MAX_QUERY_CHARACTERS:
        raise InvalidInput(f"{what} is past {MAX_QUERY_CHARACTERS:,} characters; shorten it")


def _namespace(value: Any, what: str) -> None:
    """Check a scope's namespace.

    That of a LangGraph store is a list of labels, and needs no check.
    """
    if isinstance(value, str):
        check_name(value, what)


def _where(value: Any, what: str) -> None:
    check_json(value, what)
    check_where(value)


def _filter(value: Any, what: str) -> None:
    if isinstance(value, Filter):
        checked(value)
    else:
        check_json(value, what)
        compiled(value)


def _bound(value: Any, what: str) -> None:
    """Where a page begins: a memory, a name or a sealed place. Or a message's `before`."""
    if isinstance(value, Item):
        arguments.moment(value.at, what)
        if not 0 <= value.partition < 1024:
            raise InvalidInput(f"{what} must be an Item that recall returned")
    elif isinstance(value, str):
        check_name(value, what)
    elif isinstance(value, list):
        _each(_reference)(value, what)


def _vector32(value: bytes, what: str) -> None:
    arguments.vector_of(memoryview(value).cast("f").tolist())


_GROUPS: dict[Callable[[Any, str], object], str] = {
    _decoded: "binary weight bookmark note content metadata value patch operand",
    _refused: "retry_since",
    check_name: "user agent conversation id own_id key kind feedback_id revision_id giver "
    "projection",
    _namespace: "namespace",
    _reference: "scope target",
    _each(_reference): "targets sources foreign shared ids kinds except_kinds",
    arguments.check_score: "min_score",
    lambda value, _: arguments.time_zone(value): "timezone",
    lambda value, _: arguments.vector_of(value): "vector",
    lambda value, _: check_path(value): "path",
    lambda value, _: checked_policy(value): "policy",
    _vector32: "vector32",
    _where: "where",
    _filter: "filter",
    _bound: "before after",
}
# The check for a field that has no rule of its own. A test sees to it that every field has one.
_BY_TYPE: dict[type, Callable[[Any, str], object]] = {
    bool: _decoded,
    int: arguments.check_count,
    str: _text,
    datetime: arguments.moment,
    timedelta: arguments.duration,
}
RULES = {field: rule for rule, fields in _GROUPS.items() for field in fields.split()}
