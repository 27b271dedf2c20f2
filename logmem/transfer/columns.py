"""Which column supplies which field."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from logmem_projections.errors import InvalidInput

# Marks the rows that `export` writes, and says what each is. They are read exactly.
MARKER = "logmem_row"
# Such a row is an earlier change to a named key. It is for people, and is never imported.
HISTORY = "history"
# These tell a user what is held about them, and are never imported either.
RECEIPT, TOKEN = "receipt", "token"
SCOPE_FIELDS = ("user", "agent", "conversation")
COLUMNS_OF = {
    "memory": (
        *("id", *SCOPE_FIELDS, "at", "kind", "content", "content_json", "content_base64"),
        *("metadata", "expires", "vector", "key", "sources"),
    ),
    "retirement": ("id", *SCOPE_FIELDS, "at", "kind", "key", "sources", "expires"),
    "link": ("id", *SCOPE_FIELDS, "kind", "sources"),
    "feedback": ("id", *SCOPE_FIELDS, "at", "feedback_id", "weight", "note", "giver"),
    "state": (*SCOPE_FIELDS, "at", "key", "value", "value_json", "value_base64", "expires"),
}

# A column under the field's own name wins over the other spellings.
SPELLINGS = {
    "content": ("memory", "text", "message"),
    "id": (),
    "kind": (),
    "metadata": (),
    "at": ("created_at", "created", "timestamp", "datetime", "date", "time"),
    "expires": ("expires_at", "expiration_date"),
    "ttl": (),
    "user": ("user_id",),
    "agent": ("agent_id",),
    "conversation": ("conversation_id", "run_id", "session_id", "thread_id"),
    "feedback": (),
    "vector": (),
    "role": (),
    "content_json": (),
    "content_base64": (),
    "key": (),
}
# A column called "key" is usually a ticket's or a row's, and must not hide other rows.
_ONLY_IF_MAPPED = ("key",)
CONTENT_FIELDS = ("content", "content_json", "content_base64")


@lru_cache(maxsize=4096)
def plain(column: str) -> str:
    """`User ID`, `userId` and `user_id` are one name."""
    return re.sub(r"[\s_\-\ufeff]", "", unicodedata.normalize("NFKC", column)).casefold()


_FIELD_OF = {
    plain(name): field
    for field, more in SPELLINGS.items()
    for name in (field, *more)
    if field not in _ONLY_IF_MAPPED
}


class Layout(NamedTuple):
    fields: dict[str, str]  # field -> column
    others: tuple[str, ...]  # columns that become metadata


class Columns:
    """`mapping` names a field's column. An empty name says that no column supplies the field."""

    def __init__(self, mapping: Mapping[str, str]) -> None:
        for field in mapping:
            if field not in SPELLINGS:
                raise InvalidInput(
                    f"there is no field {field!r}; map one of {', '.join(SPELLINGS)}"
                )
        claimed = [plain(column) for column in mapping.values() if column]
        for column in mapping.values():
            if claimed.count(plain(column)) > 1:
                raise InvalidInput(f"the column {column!r} is mapped to two fields; choose one")
        self._mapping = dict(mapping)
        self._field_of = {name: field for name, field in _FIELD_OF.items() if field not in mapping}
        self._field_of |= {plain(column): field for field, column in mapping.items() if column}
        self.content_is_named = any(map(mapping.get, CONTENT_FIELDS))
        self._unseen = {field for field, column in mapping.items() if column}
        self.layout = lru_cache(maxsize=1024)(self._layout)
        self._rivals = lru_cache(maxsize=1024)(self._rivals_among)

    def field_of(self, column: str) -> str | None:
        return self._field_of.get(plain(column))

    def without_empty_rivals(self, row: dict[str, Any], *, typed: bool) -> dict[str, Any]:
        """An empty `user` must not hide the `user_id` beside it, and so widen the row's scope."""
        for rivals in self._rivals(tuple(row)):
            filled = [n for n in rivals if (row[n] is not None if typed else row[n].strip())]
            kept = filled or rivals[:1]
            row = {name: cell for name, cell in row.items() if name in kept or name not in rivals}
        return row

    def fields_in(self, columns: Iterable[str]) -> set[str]:
        return {self._field_of[name] for name in map(plain, columns) if name in self._field_of}

    def has_content(self, columns: Iterable[str]) -> bool:
        return not self.fields_in(columns).isdisjoint(CONTENT_FIELDS)

    def check_all_seen(self) -> None:
        """A misspelt `user` column must not put every memory in the wrong scope."""
        for field in sorted(self._unseen):
            raise InvalidInput(
                f"no row has the column {self._mapping[field]!r}; correct --map {field}=COLUMN"
            )

    def _claims(self, columns: tuple[str, ...]) -> dict[str, list[str]]:
        claims: dict[str, list[str]] = {}
        for column in columns:
            if field := self.field_of(column):
                claims.setdefault(field, []).append(column)
        return claims

    def _rivals_among(self, columns: tuple[str, ...]) -> list[list[str]]:
        """Not those for content or a time: `text` and `message`, or `date` and `time`, differ."""
        claims = self._claims(columns)
        return [claims[field] for field in SCOPE_FIELDS if len(claims.get(field, ())) > 1]

    def _layout(self, columns: tuple[str, ...]) -> Layout:
        claims = self._claims(columns)
        fields = {field: self._choose(field, rivals) for field, rivals in claims.items()}
        self._unseen -= fields.keys()
        taken = set(fields.values())
        return Layout(fields, tuple(column for column in columns if column not in taken))

    def _choose(self, field: str, rivals: list[str]) -> str:
        wanted = self._mapping.get(field, field)
        best = [name for name in rivals if name == wanted] or (
            [name for name in rivals if plain(name) == plain(wanted)] or rivals
        )
        if len(best) > 1:
            raise InvalidInput(
                f"columns {' and '.join(map(repr, best))} could each be the field {field!r}; "
                f"choose one with --map {field}=COLUMN"
            )
        return best[0]
