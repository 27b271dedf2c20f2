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


_WHEN = "A date such as 2026-03-01 or 2026, a time with its zone, or an age such as 2h or 7d."
_DEFAULT_PAGE = 100

Text = Annotated[str, _checked(_said)]
# It goes after any bounds, which would otherwise be missing from the schema.
NOT_BOOL = _checked(lambda value: value)
Seconds = Annotated[float, _checked(_duration)]
Object = Annotated[dict[str, Any], _checked(lambda v: parse_json(v) if isinstance(v, str) else v)]
Ids = Annotated[list[str], _checked(_listed)]
Kinds = Annotated[str | list[str], WithJsonSchema({"type": "string"})]
Time = Annotated[AwareDatetime, _checked(_time), WithJsonSchema({"type": "string"})]
_ANY_TYPE = ["string", "number", "boolean", "object", "array", "null"]
Value = Annotated[Any, WithJsonSchema({"type": _ANY_TYPE, "description": "Any JSON value."})]


# How a tool spells each type of argument that a call declares. `about` is added to its help.
_DECLARED: dict[Any, tuple[Any, dict[str, Any]]] = {
    bool: (bool, {}),
    str: (str, {}),
    datetime: (Time, {"about": _WHEN}),
    types.Name: (str, {}),
    types.Zone: (str, {}),
    types.Kinds: (Kinds, {}),
    types.Sources: (Ids, {"about": "Give their ids."}),
    types.Metadata: (Object, {}),
    types.Where: (Object, {"about": 'Such as {"topic": "food"} or {"priority": {"$gte": 2}}.'}),
    types.Duration: (Seconds, {"about": "In seconds."}),
    int: (int, {"ge": 0}),
    types.Limit: (int, {"ge": 1, "le": 1000}),
    types.Version: (int, {"ge": 0}),
    types.Score: (float, {"ge": 0, "le": 1}),
    types.Weight: (float, {}),
}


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
    plain, notes = _DECLARED[argument.type]
    bounds = {name: bound for name, bound in notes.items() if name != "about"}
    default = argument.default or (
        _DEFAULT_PAGE if argument.type == types.Limit else argument.default
    )
    described = about(f"{argument.help} {notes.get('about', '')}".strip(), **bounds)
    checks = (described, NOT_BOOL) if plain in (int, float) else (described,)
    annotation = Annotated[(plain | None if default is None else plain, *checks)]  # type: ignore[valid-type]
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(argument.name, keyword, default=default, annotation=annotation)


def about(text: str, **bounds: Any) -> Any:
    return Field(description=text, **bounds)


def without_blanks(tool: Callable[..., Any], given: dict[str, Any]) -> dict[str, Any]:
    """Models fill optional arguments with null or "" instead of leaving them out."""
    parameters = inspect.signature(tool).parameters.values()
    optional = {each.name for each in parameters if each.default is not each.empty}
    return {n: value for n, value in given.items() if n not in optional or value not in (None, "")}


class PlainSchemas(GenerateJsonSchema):
    """Some clients skip a tool unless each of its properties has a `type`."""

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        made = super().default_schema(schema)
        return {name: value for name, value in made.items() if value is not None}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
