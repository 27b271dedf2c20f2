"""Documents whose fields have declared types. Each is one named key, holding an object."""

import dataclasses
from typing import Any, Generic, TypeVar, get_type_hints

import msgspec

from logmem.agents.key_prefix import KeyPrefix
from logmem.api import arguments
from logmem.api.arguments import Duration
from logmem.api.handle import Handle
from logmem_projections.errors import InvalidInput, NotFound
from logmem_projections.format.edits import MISSING
from logmem_projections.rows.types import Entry

_Document = TypeVar("_Document")
_MISFITS = (msgspec.MsgspecError, TypeError, ValueError, OverflowError, RecursionError)


class DocumentStore(Generic[_Document]):
    """`schema` is a dataclass, a msgspec struct or a Pydantic model. `name` is by default its own."""

    def __init__(self, mem: Handle, schema: type[_Document], name: str | None = None) -> None:
        self._schema = schema
        self._types = _field_types(schema)
        self._is_pydantic = _is_pydantic(schema)
        self._keys = KeyPrefix(mem, "doc/").within(
            schema.__name__ if name is None else name, "name"
        )
        self._mem = mem

    async def put(
        self, id: str, document: _Document | dict[str, Any], *, ttl: Duration | None = None
    ) -> Entry:
        """Create or replace it, from an instance or a dict of its fields."""
        if isinstance(document, dict):
            document = self._document(self._encoded(document), id)
        if not isinstance(document, self._schema):
            raise InvalidInput(
                f"the document must be a {self._schema.__name__} or a dict of its fields, "
                f"not {type(document).__name__}"
            )
        fields = {field: getattr(document, field) for field in self._types}
        stored = self._encoded(
            {f: value for f, value in fields.items() if value is not msgspec.UNSET}
        )
        self._document(stored, id)
        return await self._mem.set_named(self._keys.key(id, "id"), stored, ttl=ttl)

    async def get(self, id: str) -> _Document | None:
        entry = await self._mem.fetch_entry(self._keys.key(id, "id"))
        return None if entry is None else self._document(entry.value, id)

    async def get_field(self, id: str, field: str) -> Any:
        return (await self.get_fields(id, field))[field]

    async def get_fields(self, id: str, *fields: str) -> dict[str, Any]:
        for field in fields:
            self._type_of(field)
        document = await self.get(id)
        if document is None:
            raise self._not_found(id)
        return {field: getattr(document, field) for field in fields}

    async def put_field(self, id: str, field: str, value: Any) -> None:
        self._type_of(field)
        await self.put_fields(id, **{field: value})

    async def put_fields(self, id: str, /, **fields: Any) -> None:
        """Replace these fields together, and keep what anyone else writes to the others."""
        changes = self._encoded(fields)

        def changed(stored: Any) -> Any:
            if stored is None:
                raise self._not_found(id)
            merged = stored | changes if isinstance(stored, dict) else stored
            self._document(merged, id)
            return merged

        # Not a merge patch, which would drop a None, blend two dicts, and create half a document.
        await self._mem.update_at(self._keys.key(id, "id"), [], changed)

    async def find(
        self, where: dict[str, Any] | None = None, *, limit: int | None = None
    ) -> dict[str, _Document]:
        """The documents whose fields equal those in `where`, by id and in the ids' order."""
        arguments.check_count(limit, "limit")
        if not isinstance(where, dict | None):
            raise InvalidInput(f"where must be a dict of fields, not {type(where).__name__}")
        wanted = where or {}
        self._encoded(wanted)
        found: dict[str, _Document] = {}
        async for page in self._keys.pages():
            for entry in page:
                if len(found) == limit:
                    return found
                # Compared once decoded, so that a field newer than the document has its default.
                document = self._document(entry.value, id := self._keys.name_of(entry))
                if all(getattr(document, field) == value for field, value in wanted.items()):
                    found[id] = document
        return found

    async def delete(self, id: str) -> bool:
        return await self._mem.forget_named(self._keys.key(id, "id"))

    async def count(self) -> int:
        return len(await self._keys.names())

    async def clear(self) -> int:
        """Returns how many went."""
        return await self._keys.clear()

    def _type_of(self, field: str) -> Any:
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
            declared = self._type_of(field)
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

    def _document(self, stored: Any, id: str) -> _Document:
        fields, place = {}, ""
        try:
            if not isinstance(stored, dict):
                raise TypeError("it is not an object")
            for field, declared in self._types.items():
                place = f" at {field}"
                if (value := stored.get(field, MISSING)) is not MISSING:
                    fields[field] = _decoded(value, declared)
            place = ""
            return self._schema(**fields)
        except _MISFITS as error:
            raise InvalidInput(
                f"the document {id!r:.80} does not fit {self._schema.__name__}{place}: {error}; "
                "correct it, or give new fields a default"
            ) from None

    def _not_found(self, id: str) -> NotFound:
        return NotFound(f"this store has no document {id!r:.80}; create it with put")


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
    raise InvalidInput(f"the schema must be a dataclass, a msgspec.Struct or a Pydantic model, not {schema!r:.60}")
