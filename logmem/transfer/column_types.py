"""Metadata columns that hold numbers, dates or JSON. In CSV they are text unless told otherwise."""

import re
from collections.abc import Mapping
from typing import Any, Literal, get_args

from logmem.transfer import cells
from logmem.transfer.columns import plain
from logmem.transfer.times import Times
from logmem_projections.errors import InvalidInput

ColumnType = Literal["number", "date", "json"]

_WHOLE = re.compile(r"\s*[+-]?\d{1,30}\s*")
# A leading zero or a plus sign marks a code or a telephone number, which is best kept as text.
_LOOKS_LIKE = {
    "number": re.compile(r"\s*-?(0|[1-9]\d{0,14})([.,]\d+)?\s*"),
    "date": re.compile(r"\s*\d{1,2}([./-])\d{1,2}\1\d{4}( .{4,20})?\s*"),
}
_MOST_WATCHED = 50


class ColumnTypes:
    def __init__(self, types: Mapping[str, ColumnType], times: Times) -> None:
        for column, kind in types.items():
            if kind not in get_args(ColumnType):
                raise InvalidInput(
                    f"the type of {column!r:.40} must be one of {', '.join(get_args(ColumnType))}"
                )
        self._types = {plain(column): kind for column, kind in types.items()}
        self._unseen = {plain(column): column for column in types}
        self._times = times
        self._numbers = cells.Numbers()
        self._looks: dict[str, str | None] = {}

    def see(self, columns: tuple[str, ...]) -> None:
        for column in columns if self._unseen else ():
            self._unseen.pop(plain(column), None)

    def read(self, column: str, cell: Any, *, typed: bool) -> Any:
        kind = self._types.get(plain(column)) if self._types else None
        try:
            if kind == "number":
                is_whole = type(cell) is int or (isinstance(cell, str) and _WHOLE.fullmatch(cell))
                return int(cell) if is_whole else self._numbers.read(cell, 1e308)
            if kind == "date":
                # In UTC and ISO 8601, so that comparing them as text compares the times.
                return self._times.read(cell).isoformat().replace("+00:00", "Z")
            if kind == "json":
                return cells.embedded_json(cell)
        except InvalidInput as error:
            raise type(error)(f"column {column!r}: {error}") from None
        if not typed:
            self._watch(column, cell)
        return cell

    def check_all_seen(self) -> None:
        for column in self._unseen.values():
            raise InvalidInput(f"no row has the metadata column {column!r}; correct --type")

    def suggestions(self) -> set[str]:
        return {
            f"{column!r:.40} is stored as text; if it holds {kind}s, filters need "
            f"--type {column:.40}={kind}"
            for column, kind in self._looks.items()
            if kind
        }

    def _watch(self, column: str, cell: str) -> None:
        if column not in self._looks:
            if len(self._looks) < _MOST_WATCHED:
                kinds = (kind for kind, shape in _LOOKS_LIKE.items() if shape.fullmatch(cell))
                self._looks[column] = next(kinds, None)
        elif (kind := self._looks[column]) and not _LOOKS_LIKE[kind].fullmatch(cell):
            self._looks[column] = None
