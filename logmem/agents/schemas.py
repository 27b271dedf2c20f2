"""A document class's instances to JSON objects and back. Whatever is stored comes back equal."""

import dataclasses
import json
from typing import Any, Generic, TypeVar, get_type_hints

import msgspec

from logmem_projections.errors import InvalidInput
from logmem_projections.format.edits import MISSING

_Document = TypeVar("_Document")
_MISFITS = (msgspec.MsgspecError, TypeError, ValueError, OverflowError, RecursionError)


def schema_of(schema: type[_Document]) -> "Schema[_Document]":
    if isinstance(schema, type) and hasattr(schema, "model_validate_json"):
        return _PydanticSchema(schema, dict.fromkeys(getattr(schema, "model_fields", ())))
    return Schema(schema, _field_types(schema))


class Schema(Generic[_Document]):
    """Of a dataclass or a msgspec struct."""

    def __init__(self, schema: type[_Document], types: dict[str, Any]) -> None:
        self._schema: Any = schema
        self._types = types

    def stored(self, document: Any, id: str) -> dict[str, Any]:
        if isinstance(document, dict):
            document = self.document(self._encoded(document), id)
        self._check_class(document)
        fields = {field: getattr(document, field) for field in self._types}
        stored = self._encoded({f: v for f, v in fields.items() if v is not msgspec.UNSET})
        self.document(stored, id)
        return stored

    def changed(self, stored: Any, fields: dict[str, Any], id: str) -> Any:
        merged = stored | self._encoded(fields) if isinstance(stored, dict) else stored
        self.document(merged, id)
        return merged

    def check(self, fields: dict[str, Any]) -> None:
        self._encoded(fields)

    def type_of(self, field: str) -> Any:
        if not isinstance(field, str) or field not in self._types:
            raise InvalidInput(
                f"{self._schema.__name__} has no field {field!r:.60}; "
                f"its fields are {', '.join(self._types)}"
            )
        return self._types[field]

    def _encoded(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Constructors check no types, so each value must prove that it comes back equal."""
        encoded = {}
        for field, value in fields.items():
            declared = self.type_of(field)
            try:
                encoded[field] = msgspec.json.decode(msgspec.json.encode(value))
                if _decoded(encoded[field], declared) != value:
                    raise ValueError(f"this {type(value).__name__} would not come back equal")
            except _MISFITS as error:
                raise InvalidInput(
                    f"{self._schema.__name__}.{field} cannot take that value: {error}; "
                    "pass the declared type"
                ) from None
        return encoded

    def document(self, stored: Any, id: str) -> _Document:
        fields, place = {}, ""
        try:
            if not isinstance(stored, dict):
                raise TypeError("it is not an object")
            for field, declared in self._types.items():
                place = f" at {field}"
                if (value := stored.get(field, MISSING)) is not MISSING:
                    fields[field] = _decoded(value, declared)
            place = ""
            return self._schema(**fields)  # type: ignore[no-any-return]
        except _MISFITS as error:
            raise self._misfit(id, place, error) from None

    def _misfit(self, id: str, place: str, why: object) -> InvalidInput:
        return InvalidInput(
            f"the document {id!r:.80} does not fit {self._schema.__name__}{place}: {why}; "
            "correct it, or give new fields a default"
        )

    def _check_class(self, document: object) -> None:
        if not isinstance(document, self._schema):
            raise InvalidInput(
                f"the document must be a {self._schema.__name__} or a dict of its fields, "
                f"not {type(document).__name__}"
            )


class _PydanticSchema(Schema[_Document]):
    """The model's own validators and coercions apply. Fields go by their names, not aliases."""

    def stored(self, document: Any, id: str) -> dict[str, Any]:
        if isinstance(document, dict):
            self.check(document)
            document = self._validated(self._schema.model_validate, document, id)
        self._check_class(document)
        try:
            text = document.model_dump_json(by_alias=False, round_trip=True, warnings="error")
        except _MISFITS:
            raise self._misfit(id, "", "a field does not hold its declared type") from None
        stored: dict[str, Any] = json.loads(text)
        again = self.document(stored, id)
        for field in self._types:
            if getattr(again, field) != getattr(document, field):
                raise self._misfit(id, f" at {field}", "it would not come back equal")
        return stored

    def changed(self, stored: Any, fields: dict[str, Any], id: str) -> Any:
        before = self.document(stored, id)
        whole = self.stored({f: getattr(before, f) for f in self._types} | fields, id)
        return stored | whole

    def check(self, fields: dict[str, Any]) -> None:
        for field in fields:
            self.type_of(field)

    def document(self, stored: Any, id: str) -> _Document:
        text = "null" if isinstance(stored, bytes) else json.dumps(stored)
        return self._validated(self._schema.model_validate_json, text, id)

    def _validated(self, validate: Any, given: object, id: str) -> _Document:
        try:
            return validate(given, by_alias=False, by_name=True)  # type: ignore[no-any-return]
        except ValueError as error:
            first = error.errors()[0]  # type: ignore[attr-defined]
            place = "".join(f" at {step}" for step in first["loc"][:1])
            raise self._misfit(id, place, first["msg"]) from None


def _decoded(value: Any, declared: Any) -> Any:
    return msgspec.convert(value, declared, str_keys=True)


def _field_types(schema: Any) -> dict[str, Any]:
    try:
        if isinstance(schema, type) and issubclass(schema, msgspec.Struct):
            return {field.name: field.type for field in msgspec.structs.fields(schema)}
        if isinstance(schema, type) and dataclasses.is_dataclass(schema):
            hints = get_type_hints(schema, include_extras=True)
            return {each.name: hints[each.name] for each in dataclasses.fields(schema) if each.init}
    except NameError as error:
        raise InvalidInput(
            f"cannot read the field types of {schema.__name__}: {error}; "
            "define those types at the top of their module"
        ) from None
    raise InvalidInput(
        f"the schema must be a dataclass, a msgspec.Struct or a Pydantic model, not {schema!r:.60}"
    )
