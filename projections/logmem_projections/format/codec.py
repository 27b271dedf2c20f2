"""Events to JSON and back. Decoding gives the same verdict on every replica."""

import re
from array import array
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec

from logmem_projections.errors import InvalidInput, LogMismatch
from logmem_projections.format.events import (
    FORMAT,
    Cited,
    Event,
    Remembered,
    Retired,
    Revised,
)
from logmem_projections.format.subjects import format_needed, json_values_of
from logmem_projections.format.values import MAX_DEPTH, MAX_EVENT_BYTES, check_json

# Room above the limit for what a retry, a purge or an import adds to an event just under it.
MAX_RECORD_BYTES = MAX_EVENT_BYTES + 64 * 1024

# Any integer too large for some replica's Python has at least this many digits.
_LONG_NUMBER = re.compile(rb"\d{600}")
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*+"', re.DOTALL)
_NONE_OF_FOUR = (None,) * 4
_BRACKET = re.compile(rb"[\[\]{}]")


_WithVector = TypeVar("_WithVector", Remembered, Revised)


class Undecodable(Exception):
    """A record is not an event. The message holds none of the record's content."""


class NewerFormat(LogMismatch):
    """A record looks like an event of a later format, which only a later logmem can fold."""


class _Versioned(msgspec.Struct):
    """What the events of every format have."""

    v: int
    type: str


def _as_builtin(value: object) -> object:
    """Subclasses such as numpy.float64 pass validation, since they come back equal."""
    if isinstance(value, str):
        return "".join(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value)
    raise NotImplementedError


encode_json = msgspec.json.Encoder(enc_hook=_as_builtin).encode
_decode = msgspec.json.Decoder(Event).decode
_decode_version = msgspec.json.Decoder(_Versioned).decode


def encode(event: Event, limit: int = MAX_EVENT_BYTES) -> bytes:
    raw = encode_json(event)
    if len(raw) > limit:
        raise InvalidInput(
            f"the event is {len(raw):,} bytes encoded, over the limit of {limit:,}; "
            "split the value, or store a reference to it"
        )
    return raw


def decode(raw: bytes) -> Event:
    """Raise `Undecodable` for a bad record, and `NewerFormat` for one of a newer format."""
    try:
        event: Event = _decode(raw)
    except RecursionError:
        if _depth(raw) <= MAX_DEPTH + 1:
            raise  # The caller's stack is at fault, not the record.
        raise Undecodable("nested too deeply") from None
    except (msgspec.MsgspecError, UnicodeError) as error:
        if version := looks_newer(raw):
            raise NewerFormat(
                f"the log holds an event of format {version}, and this logmem reads format "
                f"{FORMAT}; upgrade logmem to go on"
            ) from None
        raise Undecodable(_without_content(error)) from None
    if (
        type(event) is Remembered
        and type(event.content) is str
        and (event.metadata, event.key, event.vector32, event.retry_since) == _NONE_OF_FOUR
        and not (event.sources or event.before)
        and len(raw) <= MAX_RECORD_BYTES
    ):
        return event  # Plain text, as most records are, has nothing more to check.
    if event.v < FORMAT and (needed := format_needed(event)) > event.v:
        # The release of that format knows no such type or field, and sets it aside too.
        raise Undecodable(f"it needs format {needed}, and says format {event.v}")
    if event.v > 1:
        _check_links(event)
    # A record this short cannot break a limit on size or depth.
    if len(raw) > 2 * MAX_DEPTH:
        _check_limits(event, raw)
    return event


def schema() -> dict[str, Any]:
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"logmem event, format {FORMAT}",
        **msgspec.json.schema(Event),
    }


def pack_vector(event: _WithVector) -> _WithVector:
    """Put a vector of 32-bit floats in format 2's form, which is a quarter of the size."""
    if event.vector and (packed := array("f", event.vector)).tolist() == event.vector:
        event.v, event.vector, event.vector32 = max(event.v, 2), None, packed.tobytes()
    return event


def in_utc(moment: datetime) -> datetime:
    """Folds call this before they write, so that a time out of range sets the record aside."""
    try:
        return moment if moment.tzinfo is UTC else moment.astimezone(UTC)
    except OverflowError:
        raise Undecodable("a time is out of range in UTC") from None


def _check_links(event: Event) -> None:
    if isinstance(event, Remembered | Revised) and len(event.vector32 or b"") % 4:
        raise Undecodable("vector32 is not a whole number of 32-bit floats")
    if isinstance(event, Remembered | Retired | Revised | Cited) and not all(
        event.scope.covers(source.scope)
        for source in (*event.sources, *(getattr(event, "before", None) or ()))
    ):
        raise Undecodable("a source is outside the event's scope")


def _check_limits(event: Event, raw: bytes) -> None:
    if len(raw) > MAX_RECORD_BYTES:
        raise Undecodable("larger than 8 MiB")
    values = json_values_of(event)
    # Searching the bytes clears most records far faster than walking their values would.
    if values and (raw.count(b"{") + raw.count(b"[") > MAX_DEPTH or _LONG_NUMBER.search(raw)):
        try:
            for value in values:
                check_json(value, "value")
        except InvalidInput:
            raise Undecodable("a value is past the limit on depth or integer size") from None


def _depth(raw: bytes) -> int:
    deepest = depth = 0
    for bracket in _BRACKET.finditer(_STRING.sub(b"", raw)):
        depth += 1 if bracket[0] in b"[{" else -1
        deepest = max(deepest, depth)
    return deepest


def looks_newer(raw: bytes) -> int | None:
    """The format that a record claims, if it is shaped like an event and that is a later one."""
    try:
        version = _decode_version(raw).v
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        return None
    return version if version > FORMAT else None


def _without_content(error: Exception) -> str:
    if isinstance(error, msgspec.ValidationError):
        return re.sub(r"(value|unknown field) .*?( - at `[^`]*`)?$", r"\1\2", str(error))[:200]
    return "not JSON in UTF-8"
