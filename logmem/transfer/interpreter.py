"""Rows to events. A row either becomes exactly what it says, or is refused."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, TypeVar
from uuid import uuid4

from logmem.api.sessions.messages import MESSAGE_KIND
from logmem.transfer import cells
from logmem.transfer.column_types import ColumnTypes
from logmem.transfer.columns import (
    COLUMNS_OF,
    CONTENT_FIELDS,
    HISTORY,
    MARKER,
    RECEIPT,
    SCOPE_FIELDS,
    TOKEN,
    Columns,
    plain,
)
from logmem.transfer.identities import Identities, fingerprint
from logmem.transfer.times import Times
from logmem_projections.errors import InvalidInput
from logmem_projections.format.events import (
    Cited,
    Improved,
    Remembered,
    Retired,
    Scope,
    Set,
    Source,
)
from logmem_projections.format.values import MAX_WEIGHT, check_json, check_metadata
from logmem_projections.query.export import Content

T = TypeVar("T")

_ROLES = {"system", "developer", "user", "assistant", "tool", "function", "human", "ai", "model"}
_CALLS = ("tool_calls", "function_call")
_MESSAGE_PARTS = ("name", *_CALLS, "tool_call_id", "refusal")
# A row with all of these is an `Item` as JSON. Some of them describe the read, and not the memory.
_ITEM_FIELDS = {"id", "content", "feedback", "valid_until", "revision", "passage"}
_OF_ONE_READ = {"namespace", "partition", "offset", "explanation", "revision", "passage"}
_LONGEST_TTL = 1e11
_MOST_REPORTED = 50
_MOST_NAMES_COMPARED = 10_000
_MOST_NOTES = 12


class _Fields:
    """A row's cells by field. An error names the column and the way around it."""

    def __init__(self, row: dict[str, Any], columns: dict[str, str], exported: bool) -> None:
        self._columns = columns
        self._exported = exported
        self.values = {
            field: value
            for field, column in columns.items()
            if (value := row.get(column)) is not None
        }

    def get(self, field: str, convert: Callable[[Any], T]) -> T | None:
        if field not in self.values:
            return None
        try:
            return convert(self.values[field])
        except InvalidInput as error:
            optional = not self._exported and field not in CONTENT_FIELDS
            hint = f" (--map {field}= keeps the column as metadata)" if optional else ""
            raise type(error)(f"column {self._columns[field]!r}: {error}{hint}") from None

    def name(self, field: str) -> str | None:
        return self.get(field, lambda value: cells.name(value, field))

    def required_name(self, field: str) -> str:
        if (name := self.name(field)) is None:
            raise InvalidInput(f"the row has no {field}; add one")
        return name

    def payload(self, field: str) -> tuple[Any, bytes | None]:
        """A JSON value or bytes, from whichever of the field's three spellings is there."""
        as_json, as_bytes = f"{field}_json", f"{field}_base64"
        given = self.values.keys() & {field, as_json, as_bytes}
        if len(given) > 1:
            raise InvalidInput(f"the row has both {' and '.join(sorted(given))}; keep one")
        if not given:
            raise InvalidInput(
                f"the row has no {field}; fill it in, remove the row, "
                "or name the column with --map content=COLUMN"
            )
        value = (
            self.get(as_json, cells.embedded_json) if as_json in given else self.values.get(field)
        )
        return cells.json_value(value, field), self.get(as_bytes, cells.binary)


def _not_rounded(name: str) -> None:
    """Rounding gives different users one name."""
    if cells.ROUNDED.fullmatch(name):
        raise InvalidInput(
            f"{name} is a number that a spreadsheet has rounded; "
            "format the column as text, and save it again from the original"
        )


class Interpreter:
    """Reads the rows of one file, in order. `typed` is false where every cell is text."""

    def __init__(
        self, scope: Scope, columns: Columns, types: ColumnTypes, times: Times, *, typed: bool
    ) -> None:
        self._scope = scope
        self._columns = columns
        self._types = types
        self._times = times
        self._now = datetime.now(UTC)
        self._typed = typed
        self._identities = Identities()
        self._numbers = cells.Numbers()
        self._spellings: dict[tuple[str, str], str] = {}
        self.columns_read: dict[str, str] = {}
        self.notes: set[str] = set()

    def close(self) -> None:
        self._identities.close()

    def events(self, line: int, row: dict[str, Any]) -> list[Content]:
        """Empty for a row that repeats an earlier one, id and all."""
        # Each row is later than the last, so rows without a time are recalled in the file's order.
        self._now = max(datetime.now(UTC), self._now + timedelta(microseconds=1))
        return self._exported(line, row) if MARKER in row else self._foreign(line, row)

    def _foreign(self, line: int, row: dict[str, Any]) -> list[Content]:
        row = self._columns.without_empty_rivals(row, typed=self._typed)
        layout = self._columns.layout(tuple(row))
        if not self._typed:
            row = {column: cell for column, cell in row.items() if cell.strip()}
        if len(self.columns_read) < _MOST_REPORTED:
            self.columns_read |= {column: field for field, column in layout.fields.items()}
            self.columns_read |= dict.fromkeys(layout.others[:_MOST_REPORTED], "metadata")
        fields = _Fields(row, layout.fields, exported=False)
        if not self._typed:
            self._trim_names(fields.values)
            for field in (*SCOPE_FIELDS, "id"):
                fields.get(field, _not_rounded)
        others = {name: row[name] for name in layout.others if row.get(name) is not None}
        for name in others:
            if (rival := self._columns.field_of(name)) in SCOPE_FIELDS:
                self._note(
                    f"the {rival} is taken from {layout.fields[rival]!r:.40}, and {name!r:.40} "
                    f"is metadata; --map {rival}=COLUMN chooses"
                )
        if "feedback" in layout.fields and "id" in layout.fields:
            others.pop("score", None)  # An Item's score belongs to the query that found it.
        if self._typed and row.keys() >= _ITEM_FIELDS:
            others = {n: cell for n, cell in others.items() if n not in _OF_ONE_READ and cell != []}
            if fields.values.keys().isdisjoint(CONTENT_FIELDS):
                fields.values["content"] = None
        is_message = self._gather_message(fields.values, others, layout.fields)
        self._types.see(layout.others)
        others = {n: self._types.read(n, cell, typed=self._typed) for n, cell in others.items()}
        return self._memory(line, fields, others, in_turn=is_message)

    def _trim_names(self, values: dict[str, Any]) -> None:
        for field in (*SCOPE_FIELDS, "id", "kind", "role"):
            if field in values and values[field] != values[field].strip():
                values[field] = values[field].strip()
                self.notes.add(f"spaces around {field} names are removed")

    def _gather_message(
        self, values: dict[str, Any], others: dict[str, Any], columns: dict[str, str]
    ) -> bool:
        """Keep a chat turn whole, as a model's API takes it. Any other role is only metadata."""
        role = values.pop("role", None)
        if role is None:
            return False
        is_turn = isinstance(role, str) and role.lower() in _ROLES
        is_fact = columns.get("content", "").lower() == "memory"  # as mem0's are
        if not is_turn or is_fact:
            if not is_fact:
                self._note(f"the role {role!r:.40} is no chat role, so its rows are not messages")
            others[columns["role"]] = role
            return False
        parts = {part: others.pop(part) for part in _MESSAGE_PARTS if part in others}
        for part in () if self._typed else parts.keys() & _CALLS:
            try:
                parts[part] = cells.embedded_json(parts[part])
            except InvalidInput as error:
                raise InvalidInput(f"column {part!r}: {error}") from None
        if parts or "content" in values:
            values["content"] = {"role": role.lower(), "content": values.get("content"), **parts}
        else:
            others[columns["role"]] = role
        values.setdefault("kind", MESSAGE_KIND)
        self.notes.add(f"rows with a chat role are stored whole, with the kind {MESSAGE_KIND!r}")
        return True

    def _exported(self, line: int, row: dict[str, Any]) -> list[Content]:
        what = row.pop(MARKER)
        if what == HISTORY:
            self.notes.add("the rows of named keys' history are left out")
            return []
        if what in (RECEIPT, TOKEN):
            self.notes.add(f"the rows of {what}s are left out")
            return []
        if not isinstance(what, str) or what not in COLUMNS_OF:
            raise InvalidInput(f"{MARKER} must be one of {', '.join(COLUMNS_OF)}")
        others = {name: cell for name, cell in row.items() if name not in COLUMNS_OF[what]}
        fields = _Fields(row, {name: name for name in COLUMNS_OF[what]}, exported=True)
        if what == "memory":
            return self._memory(line, fields, others, in_turn=False)
        others.pop("readable", None)  # It is for people, and repeats the value.
        if others:
            raise InvalidInput(f"a {what} row has no column {next(iter(others))!r:.40}; remove it")
        if what == "link":
            scope, name = self._scope_of(fields), fields.required_name("id")
            if not (cited := self._sources(fields, scope)):
                raise InvalidInput("the link has no sources; add them, or remove the row")
            return [Cited(2, self._now, scope, name, 0, cited, fields.name("kind"))]
        if what == "retirement":
            return self._retirement(line, fields)
        return self._feedback(line, fields) if what == "feedback" else self._state(line, fields)

    def _memory(
        self, line: int, fields: _Fields, others: dict[str, Any], *, in_turn: bool
    ) -> list[Content]:
        scope = self._scope_of(fields)
        content, binary = fields.payload("content")
        metadata = fields.get("metadata", cells.metadata) or {}
        for name, value in others.items():
            if metadata.setdefault(name, value) is not value and metadata[name] != value:
                raise InvalidInput(f"{name!r:.40} is a column and a metadata key; rename one")
        check_metadata(metadata)
        kind, at = fields.name("kind"), fields.get("at", self._times.read)
        expires, vector = self._expiry(fields), fields.get("vector", cells.vector)
        weight = fields.get("feedback", lambda value: self._numbers.read(value, MAX_WEIGHT))

        key, sources = fields.name("key"), self._sources(fields, scope)

        row = fingerprint(content, binary, kind, metadata, at, *[key] if key else [])
        if (memory_id := fields.name("id")) is None:
            derive = self._identities.derive_in_turn if in_turn else self._identities.derive
            memory_id = derive(scope, row)
        else:
            whole = fingerprint(row, weight, vector, *map(fields.values.get, ("expires", "ttl")))
            if not self._identities.claim("id", scope, memory_id, whole, line):
                return []
        events: list[Content] = [
            Remembered(
                2 if key or sources else 1, self._now, scope, memory_id, content, binary, kind,
                metadata or None, at=at, expires=expires, vector=vector, key=key, sources=sources,
            )
        ]  # fmt: skip
        if weight:
            events.append(Improved(1, self._now, scope, memory_id, "imported", weight))
        return events

    def _feedback(self, line: int, fields: _Fields) -> list[Content]:
        scope, memory_id = self._scope_of(fields), fields.required_name("id")
        feedback_id = fields.required_name("feedback_id")
        weight, note = fields.get("weight", cells.weight), fields.values.get("note")
        if weight is None or not isinstance(note, str | None):
            raise InvalidInput("feedback needs a weight, and its note must be text")
        check_json(note, "note")
        at = fields.get("at", self._times.read)
        row, name = fingerprint(weight, note, at), f"{feedback_id} on {memory_id}"
        if not self._identities.claim("feedback", scope, name, row, line):
            return []
        giver = fields.name("giver")
        v: Literal[1, 2] = 2 if giver else 1
        return [
            Improved(v, self._now, scope, memory_id, feedback_id, weight, note, at, giver=giver)
        ]

    def _retirement(self, line: int, fields: _Fields) -> list[Content]:
        scope, name = self._scope_of(fields), fields.required_name("id")
        key, at = fields.required_name("key"), fields.get("at", self._times.read)
        kind, sources = fields.name("kind"), self._sources(fields, scope)
        if not self._identities.claim("id", scope, name, fingerprint(key, at), line):
            return []
        expires = self._expiry(fields)
        return [
            Retired(
                3 if expires else 2, self._now, scope, name, key, kind, at, sources, None, expires
            )
        ]

    def _sources(self, fields: _Fields, scope: Scope) -> list[Source]:
        """Their places in the log are filled in when they are written."""
        sources = []
        for cell in fields.get("sources", cells.objects) or ():
            named = _Fields(cell, {name: name for name in cell}, exported=True)
            source = Source(
                self._scope_of(named), named.required_name("id"), 0, 0, named.name("kind")
            )
            if not scope.covers(source.scope):
                raise InvalidInput(
                    f"the source {source.id!r:.60} is outside the row's scope; remove it"
                )
            sources.append(source)
        return sources

    def _state(self, line: int, fields: _Fields) -> list[Content]:
        scope, key = self._scope_of(fields), fields.required_name("key")
        value, binary = fields.payload("value")
        at, expires = fields.get("at", self._times.read), self._expiry(fields)
        if not self._identities.claim("key", scope, key, fingerprint(value, binary), line):
            return []
        # Only if absent, so that a second run undoes no change made since the first.
        return [
            Set(
                v=1, time=self._now, scope=scope, intent=uuid4().hex, key=key, if_version=0,
                value=value, binary=binary, at=at, expires=expires,
            )
        ]  # fmt: skip

    def _scope_of(self, fields: _Fields) -> Scope:
        names = {}
        for field in SCOPE_FIELDS:
            given, fixed = fields.name(field), getattr(self._scope, field)
            if fixed is not None and given not in (None, fixed):
                raise InvalidInput(
                    f"the row's {field} {given!r:.60} is outside the import's, {fixed!r:.60}; "
                    f"remove the row, or import without --{field}"
                )
            if given is not None:
                self._note_lookalike(field, given)
            names[field] = given or fixed
        return Scope(self._scope.namespace, **names)

    def _note_lookalike(self, field: str, name: str) -> None:
        """Merging two names could merge two tenants, so a likely slip is only pointed out."""
        key = field, plain(name).rstrip(".")
        if len(self._spellings) < _MOST_NAMES_COMPARED:
            self._spellings.setdefault(key, name)
        if (first := self._spellings.get(key, name)) != name:
            self._note(f"{first!a:.40} and {name!a:.40} look alike, but are different {field}s")

    def _note(self, note: str) -> None:
        if len(self.notes) < _MOST_NOTES:
            self.notes.add(note)

    def _expiry(self, fields: _Fields) -> datetime | None:
        expires = fields.get("expires", self._times.read)
        ttl = fields.get("ttl", lambda value: self._numbers.read(value, _LONGEST_TTL))
        if ttl is not None:
            if expires is not None or ttl <= 0:
                raise InvalidInput("ttl must be above 0 seconds, in a row that has no expires")
            return self._now + timedelta(seconds=ttl)
        if expires is not None and expires <= self._now:
            self.notes.add("some rows have expired already, and will never be read")
        return expires
