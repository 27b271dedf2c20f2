"""Tools' arguments as models really send them. The schemas still ask for the plain form."""

import inspect
import re
from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any, TypeVar

from pydantic import AwareDatetime, BeforeValidator, Field, WithJsonSchema
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from logmem.api import arguments as types
from logmem.api.declarations import REQUIRED, Argument, arguments_of
from logmem.transfer.json_stream import parse_json
from logmem.transfer.times import seconds_in, time_meant
from logmem_projections.errors import InvalidInput

_Tool = TypeVar("_Tool", bound=Callable[..., Any])


def _checked(convert: Callable[[Any], Any]) -> BeforeValidator:
    def converted(value: Any) -> Any:
        try:
            if isinstance(value, bool):  # Pydantic would take true as 1.
                raise InvalidInput("it cannot be true or false")
            return convert(value)
        except InvalidInput as error:
            raise ValueError(str(error)) from None

    return BeforeValidator(converted)


def _said(value: Any) -> Any:
    if isinstance(value, str) and not value.strip():
        raise InvalidInput("it is blank")
    return value


def _time(value: Any) -> Any:
    """A time of day with no zone is left for Pydantic to refuse, since the user's is unknown."""
    text = str(value).strip()
    return value if re.search(r"\d:\d\d", text) else time_meant(text)


def _listed(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return parse_json(value) if value.lstrip().startswith("[") else [value]


def _duration(value: Any) -> Any:
    return seconds_in(value.strip()) if isinstance(value, str) else value


_DEFAULT_PAGE = 100

Text = Annotated[str, _checked(_said)]
# It goes after any bounds, which would otherwise be missing from the schema.
NOT_BOOL = _checked(lambda value: value)
Seconds = Annotated[float, _checked(_duration)]
_AS_TEXT = WithJsonSchema({"type": "string"})
# Gemini refuses an object whose fields are not listed, so the schemas ask for one as JSON text.
Object = Annotated[
    dict[str, Any], _checked(lambda v: parse_json(v) if isinstance(v, str) else v), _AS_TEXT
]
Ids = Annotated[list[str], _checked(_listed)]
Kinds = Annotated[str | list[str], _AS_TEXT]
Time = Annotated[AwareDatetime, _checked(_time), _AS_TEXT]
Value = Annotated[Any, WithJsonSchema({"type": "string", "description": "Text or JSON."})]
_PATCH = "A JSON object. A null removes its field."
Patch = Annotated[Object, WithJsonSchema({"type": "string", "description": _PATCH})]

# How a tool spells each type of argument that a call declares, and the bounds that it has.
_DECLARED: dict[Any, tuple[Any, dict[str, Any]]] = {
    bool: (bool, {}),
    str: (str, {}),
    datetime: (Time, {}),
    types.Name: (str, {}),
    types.Zone: (str, {}),
    types.Kinds: (Kinds, {}),
    types.Sources: (Ids, {}),
    types.Metadata: (Object, {}),
    types.Where: (Object, {}),
    types.Duration: (Seconds, {}),
    int: (int, {"ge": 0}),
    types.Limit: (int, {"ge": 1, "le": 1000}),
    types.Version: (int, {"ge": 0}),
    types.Score: (float, {"ge": 0, "le": 1}),
    types.Weight: (float, {}),
}
# A model reads every definition on every turn, so these replace the declared help where they fit.
_BRIEFLY = {
    "id": "Rarely needed.",
    "key": "The subject of a fact that can change, such as 'home'.",
    "kind": "A label.",
    "metadata": "A JSON object.",
    "where": 'A JSON filter on metadata, such as {"n":{"$gte":2}}.',
    "since": "A date, a time with its zone, or an age such as 7d.",
    "until": "Like since.",
    "timezone": "The user's, such as Europe/Lisbon.",
    "min_score": "From 0 to 1.",
    "ttl": "Seconds to keep it.",
    "sources": "Ids that it is drawn from.",
    "weight": "1 if it helped, -1 if not.",
    "if_version": "Only at this version; 0 if absent.",
    "after": "The last key seen.",
}
# n8n adds these to every call of a tool.
_ADDED_BY_CLIENTS = ("sessionId", "action", "chatInput", "toolCallId")
# All that OpenAI, Anthropic and Gemini each take in a tool's schema.
_KEYWORDS = ("type", "description", "properties", "required", "items", "enum")


def takes_those_of(call: Callable[..., Any], *, without: str = "") -> Callable[[_Tool], _Tool]:
    """Give a tool's `**options` the call's optional arguments, but for those named in `without`.

    Every argument costs a model tokens and attention, so a tool leaves out those for programs.
    """

    def decorated(tool: _Tool) -> _Tool:
        signature = inspect.signature(tool)
        parameters = [*signature.parameters.values()][:-1]
        left_out = {*without.split(), *signature.parameters}
        for each in arguments_of(call):
            if (
                each.type in _DECLARED
                and each.default is not REQUIRED
                and each.name not in left_out
            ):
                parameters.append(_parameter(each))
        tool.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        tool.__annotations__ = {each.name: each.annotation for each in parameters[1:]}
        return tool

    return decorated


def _parameter(argument: Argument) -> inspect.Parameter:
    plain, bounds = _DECLARED[argument.type]
    default = argument.default or (
        _DEFAULT_PAGE if argument.type == types.Limit else argument.default
    )
    described = about(_BRIEFLY.get(argument.name, argument.help), **bounds)
    checks = (described, NOT_BOOL) if plain in (int, float) else (described,)
    annotation = Annotated[(plain | None if default is None else plain, *checks)]  # type: ignore[valid-type]
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(argument.name, keyword, default=default, annotation=annotation)


def about(text: str, **bounds: Any) -> Any:
    return Field(description=text, **bounds)


def without_blanks(tool: Callable[..., Any], given: dict[str, Any]) -> dict[str, Any]:
    """Models fill optional arguments with null or "" instead of leaving them out."""
    given = {name: value for name, value in given.items() if name not in _ADDED_BY_CLIENTS}
    parameters = inspect.signature(tool).parameters.values()
    optional = {each.name for each in parameters if each.default is not each.empty}
    return {n: value for n, value in given.items() if n not in optional or value not in (None, "")}


class PlainSchemas(GenerateJsonSchema):
    """Each property has one `type`. Bounds and defaults are left out, and checked on each call."""

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def generate(self, *arguments: Any, **options: Any) -> JsonSchemaValue:
        made = _plain(super().generate(*arguments, **options))
        return made | {"properties": {n: _plain(each) for n, each in made["properties"].items()}}


def _plain(schema: JsonSchemaValue) -> JsonSchemaValue:
    return {name: value for name, value in schema.items() if name in _KEYWORDS}
