"""What may enter the log. A bad event is there for good, so it is refused before appending."""

from math import isfinite
from typing import Any

from logmem_projections.errors import InvalidInput
from logmem_projections.format.conversion import is_model, jsonable

MAX_NAME_BYTES = 1024
MAX_EVENT_BYTES = 8 * 1024 * 1024
MAX_DEPTH = 100
MAX_WEIGHT = 1e6
# Python may be set to parse no integer past 640 digits, and replicas must not disagree.
MAX_INTEGER_BITS = 2048
# A smaller part is walked again when it repeats, so that usual values keep no record.
_LARGE_PART_BYTES = 1024

_ADVICE = {
    "tuple": "use a list",
    "set": "use a list",
    "frozenset": "use a list",
    "bytes": "only a whole value may be bytes, so encode it as text",
    "datetime": "use its isoformat(), or logmem.jsonable(value)",
    "date": "use its isoformat(), or logmem.jsonable(value)",
    "UUID": "use str() of it, or logmem.jsonable(value)",
}


class _Refusal(Exception):
    """Gathers the path to a bad part while the walk unwinds, so good values pay nothing."""

    def __init__(self, problem: str, part: object = None) -> None:
        self.problem = problem
        self.part = part
        self.steps: list[object] = []


class _HoldsModel(InvalidInput):
    """`as_json` can convert what `check_json` refused."""


def check_name(name: object, what: str) -> str:
    """Return `name` as a plain string, if it can be a scope name, key, id or kind."""
    if type(name) is str and name.isascii() and 0 < len(name) <= MAX_NAME_BYTES:
        return name
    if not isinstance(name, str):
        raise InvalidInput(f"{what} must be a non-empty string, not {type(name).__name__}")
    if not name:
        raise InvalidInput(f"{what} is empty; pass a non-empty string")
    if len(name[: MAX_NAME_BYTES + 1].encode(errors="replace")) > MAX_NAME_BYTES:
        raise InvalidInput(f"{what} is longer than {MAX_NAME_BYTES:,} bytes; use a shorter one")
    check_json(name, what)
    return "".join(name)


def check_json(value: object, what: str, levels: int = MAX_DEPTH) -> None:
    """Refuse a value that would not come back equal from JSON, saying where the fault is."""
    try:
        _walk(value, levels, MAX_EVENT_BYTES, {})
    except _Refusal as refusal:
        steps = [
            f"[{step[:40] if isinstance(step, str) else step!r}]"
            for step in reversed(refusal.steps)
        ]
        where = "".join(steps[:8]) + ("..." if len(steps) > 8 else "")
        kind = _HoldsModel if is_model(refusal.part) else InvalidInput
        raise kind(f"{what}{where} {refusal.problem}") from None


def as_json(value: Any, what: str, levels: int = MAX_DEPTH) -> Any:
    """`value`, checked, with its models, dataclasses and NumPy values converted."""
    try:
        check_json(value, what, levels)
    except _HoldsModel:
        value = _converted(value, levels, {})
        check_json(value, what, levels)
    return value


def _converted(value: Any, levels: int, done: dict[int, Any]) -> Any:
    """`done` keeps a part that is repeated a billion times from being walked as often."""
    if levels <= 0 or not isinstance(value, dict | list):
        return jsonable(value) if is_model(value) else value
    if id(value) not in done:
        done[id(value)] = (
            {key: _converted(member, levels - 1, done) for key, member in value.items()}
            if isinstance(value, dict)
            else [_converted(member, levels - 1, done) for member in value]
        )
    return done[id(value)]


def check_metadata(metadata: object, what: str = "metadata") -> None:
    if not isinstance(metadata, dict):
        raise InvalidInput(f"{what} must be a dict, not {type(metadata).__name__}")
    check_json(metadata, what)


def check_path(path: object) -> list[str | int]:
    if not isinstance(path, list | tuple):
        raise InvalidInput(
            f"path must be a list of keys and indexes, such as ['a', 0], not {type(path).__name__}"
        )
    if len(path) > MAX_DEPTH:
        raise InvalidInput(f"path has more than {MAX_DEPTH} steps; flatten the value")
    for step in path:
        if not isinstance(step, str | int) or isinstance(step, bool):
            raise InvalidInput(f"path steps must be strings or integers, not {type(step).__name__}")
    steps = list(path)
    check_json(steps, "path")
    return steps


def json_and_binary(value: Any) -> tuple[Any, bytes | None]:
    """An event carries a value in one of two fields."""
    return (None, value) if isinstance(value, bytes) else (value, None)


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _walk(value: Any, levels: int, room: int, sized: dict[tuple[int, int], tuple[int, Any]]) -> int:
    """Return what is left of `room`, a floor on the encoded size.

    `sized` has the large parts by id and level, so one that repeats a billion times is walked
    once. It holds each part too, so that no other object can take its id.
    """
    if isinstance(value, str):
        room -= len(value) + 2
        if room >= 0 and not value.isascii():
            _check_text(value)
    elif not isinstance(value, (dict, list)):
        _check_scalar(value)
        room -= 1
    elif levels <= 0:
        raise _Refusal(f"is nested more than {MAX_DEPTH} levels deep; flatten it")
    elif len(value) > room:
        room -= len(value)  # Each member takes a byte at least, so none need be walked.
    elif sized and (id(value), levels) in sized:
        room -= sized[id(value), levels][0]
    else:
        before = room
        room -= 2
        if isinstance(value, dict):
            for key, member in value.items():
                if not isinstance(key, str):
                    raise _Refusal(f"has a key of type {type(key).__name__}; JSON keys are strings")
                try:
                    room = _walk(member, levels - 1, _walk(key, levels, room, sized), sized)
                except _Refusal as refusal:
                    refusal.steps.append(key)
                    raise
        else:
            for index, member in enumerate(value):
                try:
                    room = _walk(member, levels - 1, room, sized)
                except _Refusal as refusal:
                    refusal.steps.append(index)
                    raise
        if before - room >= _LARGE_PART_BYTES:
            sized[id(value), levels] = before - room, value
    if room < 0:
        raise _Refusal("takes it past the limit of 8 MiB; split it, or store a reference")
    return room


def _check_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise _Refusal(
            f"has a lone surrogate (half of a character) at index {error.start}; "
            "join streamed chunks before storing them, or store bytes"
        ) from None


def _check_scalar(value: object) -> None:
    if isinstance(value, int):
        if value.bit_length() > MAX_INTEGER_BITS:
            raise _Refusal(f"is an integer of over {MAX_INTEGER_BITS} bits; store it as text")
    elif isinstance(value, float):
        if not isfinite(value):
            raise _Refusal(f"is {value!r}, which JSON cannot hold; use None or a string")
    elif value is not None:
        name = type(value).__name__
        advice = _ADVICE.get(name, "convert it to a dict, list, string, number, boolean or None")
        raise _Refusal(f"is of type {name}, which would not come back equal; {advice}", value)
