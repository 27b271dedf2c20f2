"""The one JSON form of what reads return. `to_dict`, the command line, REST and MCP all give it."""

from base64 import b64encode
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict


class Result(Struct):
    def to_dict(self) -> dict[str, Any]:
        """Times become ISO 8601 text. Bytes become base 64, under the field's name + `_base64`."""
        return _plain_fields(asdict(self))

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        """So `dict(result)` works, which is what FastAPI tries."""
        return iter(self.to_dict().items())

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> dict[str, Any]:
        """So it can be a route's declared return type, with no import of Pydantic."""
        dump = {"type": "function-plain", "function": lambda result: dict(result)}
        return {"type": "any", "serialization": dump}


def json_form(value: Any, without: tuple[str, ...] = ()) -> Any:
    """A result or a list of them, as `to_dict` has it but with times left to the JSON encoder.

    It is several times faster, since it does not walk users' values. They are JSON already.
    """
    if type(value) is list:
        return [json_form(member, without) for member in value]
    if not isinstance(value, Result):
        return value
    fields = asdict(value)
    for name in without:
        fields.pop(name, None)
    for name in _MAY_BE_BYTES:
        if type(fields.get(name)) is bytes:
            fields |= _plain_fields({name: fields[name]})
    if "items" in fields:
        fields["items"] = json_form(fields["items"], without)
    if fields.get("data"):
        fields["data"] = _plain_fields(fields["data"])
    return fields


_MAY_BE_BYTES = ("content", "value")


def _plain_fields(fields: dict[str, Any]) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for name, value in fields.items():
        if isinstance(value, bytes):
            plain |= {name: None, f"{name}_base64": b64encode(value).decode()}
        else:
            plain[name] = _plain(value)
    return plain


def _plain(value: Any) -> Any:
    if isinstance(value, Result):
        return value.to_dict()
    if isinstance(value, dict):
        return _plain_fields(value)
    if isinstance(value, list):
        return [_plain(member) for member in value]
    return value.isoformat() if isinstance(value, datetime) else value
