"""The one rule by which Python values become JSON."""

import dataclasses
from collections.abc import Callable
from typing import Any

import msgspec

from logmem_projections.errors import InvalidInput
from logmem_projections.format.results import Result


class Verbatim(str):
    """Text that encodes something else, which a redactor would only break."""


def jsonable(value: Any) -> Any:
    """`value` as plain JSON. Times, UUIDs and decimals become text, and tuples and sets lists."""
    if isinstance(value, Result):
        return value.to_dict()
    try:
        return _with_lists(msgspec.to_builtins(value, enc_hook=_dumped, str_keys=True))
    except (TypeError, ValueError, RecursionError) as error:
        reason = error if isinstance(error, TypeError) else type(error).__name__
        raise InvalidInput(f"the value has no JSON form ({reason}); convert it first") from None


def redacted(value: Any, redactor: Callable[[str], str]) -> Any:
    """`value` with each of its texts, but not its field names, passed through `redactor`."""
    if isinstance(value, dict):
        return {key: redacted(member, redactor) for key, member in value.items()}
    if isinstance(value, list):
        return [redacted(member, redactor) for member in value]
    if not isinstance(value, str) or isinstance(value, Verbatim):
        return value
    if not isinstance(text := redactor(value), str):
        raise InvalidInput(f"the redactor must return a string, not {type(text).__name__}")
    return text


def is_model(value: object) -> bool:
    return not isinstance(value, type) and (
        isinstance(value, msgspec.Struct)
        or dataclasses.is_dataclass(value)
        or hasattr(value, "model_dump")
        or type(value).__module__ == "numpy"
    )


def _dumped(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if type(value).__module__ == "numpy":
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def _with_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_lists(member) for key, member in value.items()}
    return [*map(_with_lists, value)] if isinstance(value, list | tuple) else value
