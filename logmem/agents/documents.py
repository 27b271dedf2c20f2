"""Documents whose fields have declared types. Each is one named key, holding an object."""

from typing import Any, Generic, TypeVar

from logmem.agents.key_prefix import KeyPrefix
from logmem.agents.schemas import schema_of
from logmem.api import arguments
from logmem.api.arguments import Duration
from logmem.api.memory import Memory
from logmem_projections.errors import InvalidInput, NotFound
from logmem_projections.format.conversion import jsonable
from logmem_projections.query.filters import matches
from logmem_projections.rows.types import Entry

_Document = TypeVar("_Document")


class DocumentStore(Generic[_Document]):
    """`schema` is a dataclass, a msgspec struct or a Pydantic model, and the default `name`."""

    def __init__(self, mem: Memory, schema: type[_Document], name: str | None = None) -> None:
        self._schema = schema_of(schema)
        self._keys = KeyPrefix(mem, "doc/").within(
            schema.__name__ if name is None else name, "name"
        )
        self._mem = mem

    async def put(
        self, id: str, document: _Document | dict[str, Any], *, ttl: Duration | None = None
    ) -> Entry:
        """Create or replace it, from an instance or a dict of its fields."""
        stored = self._schema.stored(document, id)
        return await self._mem.set_named(self._keys.key(id, "id"), stored, ttl=ttl)

    async def get(self, id: str) -> _Document | None:
        entry = await self._mem.fetch_entry(self._keys.key(id, "id"))
        return None if entry is None else self._schema.document(entry.value, id)

    async def get_field(self, id: str, field: str) -> Any:
        return (await self.get_fields(id, field))[field]

    async def get_fields(self, id: str, *fields: str) -> dict[str, Any]:
        for field in fields:
            self._schema.type_of(field)
        document = await self.get(id)
        if document is None:
            raise self._not_found(id)
        return {field: getattr(document, field) for field in fields}

    async def put_field(self, id: str, field: str, value: Any) -> None:
        self._schema.type_of(field)
        await self.put_fields(id, **{field: value})

    async def put_fields(self, id: str, /, **fields: Any) -> None:
        """Replace these fields together, and keep what anyone else writes to the others."""
        self._schema.check(fields)

        def changed(stored: Any) -> Any:
            if stored is None:
                raise self._not_found(id)
            return self._schema.changed(stored, fields, id)

        # Not a merge patch, which would drop a None, blend two dicts, and create half a document.
        await self._mem.update_at(self._keys.key(id, "id"), [], changed)

    async def find(
        self, where: dict[str, Any] | None = None, *, limit: int | None = None
    ) -> dict[str, _Document]:
        """The documents that match `where`, by id and in the ids' order."""
        arguments.check_count(limit, "limit")
        if not isinstance(where, dict | None):
            raise InvalidInput(f"where must be a dict of fields, not {type(where).__name__}")
        equal = {f: value for f, value in (where or {}).items() if not _is_filter(f, value)}
        self._schema.check(equal)
        rest = {f: value for f, value in (where or {}).items() if f not in equal}
        self._check_fields(rest := arguments.where_of(jsonable(rest)))
        found: dict[str, _Document] = {}
        async for page in self._keys.pages():
            for entry in page:
                if len(found) == limit:
                    return found
                # Compared once decoded, so that a field newer than the document has its default.
                document = self._schema.document(entry.value, id := self._keys.name_of(entry))
                if all(getattr(document, field) == value for field, value in equal.items()) and (
                    not rest or matches(self._schema.stored(document, id), rest)
                ):
                    found[id] = document
        return found

    async def delete(self, id: str) -> bool:
        return await self._mem.forget_named(self._keys.key(id, "id"))

    async def count(self) -> int:
        return len(await self._keys.names())

    async def clear(self) -> int:
        """Returns how many went."""
        return await self._keys.clear()

    def _check_fields(self, where: dict[str, Any]) -> None:
        for name, wanted in where.items():
            if name not in ("$and", "$or", "$not"):
                self._schema.type_of(name.partition(".")[0])
            for clause in wanted if name in ("$and", "$or") else [wanted] * (name == "$not"):
                self._check_fields(clause)

    def _not_found(self, id: str) -> NotFound:
        return NotFound(f"this store has no document {id!r:.80}; create it with put")


def _is_filter(field: object, wanted: object) -> bool:
    """Anything else is compared as the field's own type."""
    has_operator = isinstance(wanted, dict) and any(str(name)[:1] == "$" for name in wanted)
    return has_operator or str(field)[:1] == "$" or "." in str(field)
