"""Rows of JSON Lines, of a JSON array, and of an object that wraps one, in bounded memory."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

from logmem.transfer import chat_exports, tool_files
from logmem.transfer.columns import MARKER, SCOPE_FIELDS, Columns, plain
from logmem.transfer.json_stream import JsonStream, parse_json
from logmem.transfer.source import MOST_BLANK_LINES, Row, Source, lines_of, too_many_blanks
from logmem_projections.errors import InvalidInput

# mem0 wraps its rows in "results", and chat APIs in "messages".
_WRAPPERS = ("results", "memories", "messages", "items", "data")
# These describe a page of results, and not its rows.
_PAGING = ("count", "next", "previous")
# mem0's open-source `get_all` gives this many unless it is asked for more, and does not say so.
_MEM0_PAGE = 20
_MANIFEST = (
    "this is the manifest of Claude's export, and holds no conversation; download the zips that it "
    "links to, and import them or their folder"
)
# A list with this many things that can be no rows is not read to its end twice.
_MOST_NON_ROWS = 10_000


class JsonRows:
    typed = True

    def __init__(self, source: Source, columns: Columns) -> None:
        self._source = source
        self._columns = columns
        self._wrapper: str | None = None
        self._shared: dict[str, Any] = {}
        self._unnamed_transcripts = 0
        self._pages: list[dict[str, Any]] = []
        self.notes: set[str] = set()
        self.skipped: Counter[str] = Counter()
        self.is_chat_export = False
        self._by_line = self._survey()
        self.description = "JSON Lines" if self._by_line else "JSON"
        if self._wrapper:
            self.description += f", rows under {self._wrapper!r}"

    def __iter__(self) -> Iterator[Row]:
        count = from_mem0 = 0
        for row in self._rows():
            count, from_mem0 = (
                count + 1,
                from_mem0 + (isinstance(row.cells, dict) and "memory" in row.cells),
            )
            yield row
        self._note_missing_pages(count, from_mem0)

    def _note_missing_pages(self, count: int, from_mem0: int) -> None:
        """A file may hold the pages of several listings. Each page gives its listing's total."""
        totals = [page for page in self._pages if type(page.get("count")) is int]
        firsts = [page["count"] for page in totals if not page.get("previous")]
        expected = max([sum(firsts), *(page["count"] for page in totals)])
        if expected > count or (not totals and self._pages and self._pages[-1].get("next")):
            share = f"{count:,} of {expected:,} rows" if totals else "one page of its rows"
            self.notes.add(f"the file has only {share}; fetch the other pages, and import them too")
        elif from_mem0 == _MEM0_PAGE and not totals:
            self.notes.add(
                f"mem0's get_all gives one page of {_MEM0_PAGE} by default, so there may be more; "
                "pass it a larger top_k"
            )

    def _rows(self) -> Iterator[Row]:
        tool = None
        with self._source.text() as text:
            for line, value in self._lines(text) if self._by_line else self._values(text):
                product = chat_exports.product_of(value)
                tool = tool or tool_files.tool_of(value)
                if tool and isinstance(value, dict):
                    self.description, self.is_chat_export = tool, True
                    rows = tool_files.rows_of(tool, value, self.skipped)
                    yield from (Row(line, row) for row in rows)
                elif isinstance(value, dict) and isinstance(value.get("data_files"), list):
                    yield Row(line, InvalidInput(_MANIFEST))
                elif product and MARKER not in value and not self._columns.has_content(value):
                    self.description, self.is_chat_export = f"An export from {product}", True
                    yield from (Row(line, row) for row in chat_exports.rows_of(value, self.skipped))
                elif isinstance(value, dict) and (wrapper := self._wrapper_of(value)):
                    shared = self._over(self._shared, self._shared_cells(value, wrapper))
                    self._count_transcript(value[wrapper], shared)
                    yield from (self._row(line, element, shared) for element in value[wrapper])
                elif isinstance(value, list) and all(isinstance(each, dict) for each in value):
                    self._count_transcript(value, self._shared)
                    yield from (self._row(line, element, self._shared) for element in value)
                else:
                    yield self._row(line, value, self._shared)

    def _row(self, line: int, value: Any, shared: dict[str, Any]) -> Row:
        if isinstance(value, str):
            value = {"content": value}
        if isinstance(value, dict):
            return Row(line, self._over(shared, value) if shared else value)
        if isinstance(value, InvalidInput):
            return Row(line, value)
        return Row(line, InvalidInput('a row must be an object, such as {"content": "..."}'))

    def _over(self, shared: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
        """A row's own value for a field wins, under whatever name. A null is no value."""
        field_of = self._columns.field_of
        filled = {field_of(name) or name: name for name, cell in own.items() if cell is not None}
        kept = {n: cell for n, cell in shared.items() if (field_of(n) or n) not in filled}
        taken = {field_of(name) or name for name in kept}
        row = kept | {n: cell for n, cell in own.items() if (field_of(n) or n) not in taken}
        if "name" in kept and "role" in filled:  # It would pass for the speaker's.
            row["transcript_name"] = row.pop("name")
        outer, inner = shared.get("metadata"), own.get("metadata")
        if isinstance(outer, dict) and isinstance(inner, dict):
            row["metadata"] = outer | inner
        return row

    def _count_transcript(self, rows: list[Any], shared: dict[str, Any]) -> None:
        first = rows[0] if rows and isinstance(rows[0], dict) else {}
        fields = self._columns.fields_in([*first, *shared])
        self._unnamed_transcripts += "role" in fields and "conversation" not in fields
        if self._unnamed_transcripts > 1:
            self.notes.add("transcripts that have no id are not kept apart from each other")

    def _survey(self) -> bool:
        """Whether to read line by line, which can go on after a bad row. Finds the wrapper."""
        with self._source.text() as text:
            stream = JsonStream(text)
            if stream.peek() != "{":
                return stream.peek() != "["
            first_line = stream.line
            members: dict[str, Any] = {}
            key_line = 0
            try:
                for key in stream.members():
                    key_line = key_line or stream.line
                    if key in members:
                        return key_line == first_line
                    if plain(key) in _WRAPPERS and stream.peek() == "[":
                        members[key], non_rows = [], 0
                        for _, element in stream.elements():
                            members[key] = members[key] or [element]
                            non_rows += not (element and isinstance(element, dict | str | list))
                            if non_rows > _MOST_NON_ROWS:
                                return key_line == first_line == stream.line
                    else:
                        members[key] = stream.value()
            except InvalidInput:
                return key_line in (0, first_line) and not self._wrapper_of(members)
            one_line = stream.line == first_line
            if stream.peek():
                return one_line
            if not (wrapper := self._wrapper_of(members)):
                self._check_is_one_row(members)
                return one_line
            self._wrapper, self._shared = wrapper, self._shared_cells(members, wrapper)
            return False

    def _check_is_one_row(self, members: dict[str, Any]) -> None:
        """A file that is one object may be a whole table, which must not become one memory."""
        has_content = self._columns.has_content
        if MARKER in members or not has_content(members) or tool_files.tool_of(members):
            return
        otherwise = "If it is one memory, put it between [ and ]"
        for key in _lists_in(members):
            if any(isinstance(first, dict) and has_content(first) for first in members[key]):
                raise InvalidInput(
                    f"the file may be one memory, or the rows under {key!r}. For those rows, name "
                    f"their column with --map content=COLUMN, or keep only that list. {otherwise}"
                )
        heights = {*map(_height, members.values())}
        if len(members) > 1 and len(heights) == 1 and heights != {0}:
            raise InvalidInput(
                "the file looks like a table stored by column; write an object for each row, as "
                f'pandas does with orient="records". {otherwise}'
            )

    def _wrapper_of(self, members: dict[str, Any]) -> str | None:
        lists = _lists_in(members)
        if len(lists) != 1 or MARKER in members or self._columns.has_content(members):
            return None
        return lists[0]

    def _shared_cells(self, members: dict[str, Any], wrapper: str) -> dict[str, Any]:
        """What stands beside the rows, such as a transcript's user, holds for each of them."""
        shared = {}
        paging = {key: members[key] for key in _PAGING if key in members and wrapper != "messages"}
        self._pages += [paging] * bool(paging)
        for key, value in members.items():
            field = self._columns.field_of(key)
            is_id = plain(key) == "id" and field in (None, "id")
            if value is None or key == wrapper or key in paging:
                continue
            if is_id and plain(wrapper) == "messages":
                filled = [name for name in members if members[name] is not None]
                named = "conversation" in self._columns.fields_in(filled)
                shared["transcript_id" if named else "conversation"] = value
            elif not is_id and (
                field in (*SCOPE_FIELDS, "metadata")
                or key == "metadata"
                or not isinstance(value, list | dict)
            ):
                shared[key] = value
            elif value and len(self.notes) < 10:
                self.notes.add(f"{key!r:.40}, beside the rows, is left out")
        return shared

    def _lines(self, text: TextIO) -> Iterator[tuple[int, Any]]:
        filled = 0
        for number, line in enumerate(lines_of(text), 1):
            if number - filled > MOST_BLANK_LINES:
                raise too_many_blanks(number)
            if not line.isspace():
                filled = number
                try:
                    yield number, parse_json(line)
                except InvalidInput as error:
                    yield number, error

    def _values(self, text: TextIO) -> Iterator[tuple[int, Any]]:
        stream = JsonStream(text)
        if self._wrapper:
            for key in stream.members():
                if key == self._wrapper:
                    yield from stream.elements()
                    return
                stream.value()
        while opening := stream.peek():
            yield from stream.elements() if opening == "[" else [(stream.line, stream.value())]


def _lists_in(members: dict[str, Any]) -> list[str]:
    return [k for k, value in members.items() if isinstance(value, list) and plain(k) in _WRAPPERS]


def _height(value: object) -> int:
    """How many rows a value would hold as a column: a list, or an object keyed by row number."""
    if isinstance(value, dict):
        return len(value) if all(key.isdecimal() for key in value) else 0
    return len(value) if isinstance(value, list) and len(value) > 1 else 0
