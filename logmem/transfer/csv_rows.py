"""Rows of a table, as spreadsheets save them: any separator, and perhaps a title on top."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from logmem.transfer.columns import MARKER, Columns, plain
from logmem.transfer.escapes import unguard_cell
from logmem.transfer.json_stream import COMMENT
from logmem.transfer.source import (
    MAX_ROW_CHARACTERS,
    MOST_BLANK_LINES,
    ROW_TOO_LONG,
    Row,
    Source,
    lines_of,
    too_many_blanks,
)
from logmem_projections.errors import InvalidInput
from logmem_projections.format.values import MAX_EVENT_BYTES

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 30
_LONGEST_NAME = 200
_LONGEST_HEADER = 1 << 20
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_RULE = re.compile(r"\s*(:?-{3,}:?)?\s*")


class _Header(NamedTuple):
    line: int
    last_line: int
    separator: str
    cells: list[str]
    known: int  # how many of its cells name a field
    under: int | None  # the line of a row as full as this one, in the same table

    @property
    def width(self) -> int:
        return _width(self.cells)

    @property
    def may_be_data(self) -> bool:
        """A `type` column holds words such as "text" and "message"."""
        return self.under is not None and self.known < self.width


class CsvRows:
    typed = False

    def __init__(self, source: Source, columns: Columns, separator: str | None) -> None:
        if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
            raise InvalidInput("the separator must be one character, other than a quote")
        # The limit is the whole process's, and by default refuses a cell of 128 KiB.
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
        self._source = source
        with source.text() as text:
            top = [
                line[:_LONGEST_HEADER]
                for line in islice(lines_of(text, _SEPARATORS), _HEADER_WITHIN)
            ]
        if separator is None and top and (hint := _EXCEL_HINT.fullmatch(top[0])):
            separator = hint[1] if hint[1] not in '"\r\n' else None
        header = self._header = _find_header(top, separator or _SEPARATORS, columns)
        self._names = _column_names(header)
        self._first_cells = {*map(_bare, header.cells)}
        self._padded = f"{header.separator} " in top[header.line - 1]
        self.description = f"CSV separated by {header.separator!r}, header on line {header.line}"
        self.notes: set[str] = set()
        self.skipped: Counter[str] = Counter()
        self._row_began = 0
        if any(line.strip(_SEPARATORS + ' "\r\n') for line in top[: header.line - 1]):
            self.notes.add(f"the text above the header on line {header.line} is left out")

    def __iter__(self) -> Iterator[Row]:
        above = filled = self._header.last_line
        exported = MARKER in self._names
        with self._source.text() as text:
            reader = csv.reader(
                self._bounded(islice(lines_of(text, self._header.separator), above, None)),
                delimiter=self._header.separator,
                skipinitialspace=self._padded,
                strict=True,
            )
            while True:
                line = self._row_began = above + reader.line_num + 1
                try:
                    cells = next(reader)
                except StopIteration:
                    return
                except csv.Error as error:
                    advice = "put the cell in quotes, and double each quote inside it"
                    yield Row(line, InvalidInput(f"bad quoting ({error}); {advice}"))
                    continue
                if not any(map(str.strip, cells)):
                    if line - filled > MOST_BLANK_LINES:
                        raise too_many_blanks(line)
                    continue
                filled = above + reader.line_num
                try:
                    if not self._repeats_header(cells):
                        yield Row(line, self._by_name(cells, exported))
                except InvalidInput as error:
                    yield Row(line, error)

    def _bounded(self, lines: Iterator[str]) -> Iterator[str]:
        """Quotes let a row run over any number of lines, all of which the reader would hold."""
        began = count = size = cells = 0
        for line in lines:
            if began != self._row_began:
                began, count, size, cells = self._row_began, 0, 0, 0
            count, size = count + 1, size + len(line)
            cells += line.count(self._header.separator)
            if size >= MAX_ROW_CHARACTERS or count + cells > MAX_EVENT_BYTES:
                raise InvalidInput(f"line {began}: {ROW_TOO_LONG}, or close its quote")
            yield line

    def _repeats_header(self, cells: list[str]) -> bool:
        """Files that were joined with `cat` keep their headers."""
        if len(cells[0]) > _LONGEST_NAME or _bare(cells[0]) not in self._first_cells:
            return False
        header, row = (
            [_bare(c) for c in each if c.strip()] for each in (self._header.cells, cells)
        )
        # In a table of one column, only a byte-order mark tells a header from a memory.
        if sorted(row) != sorted(header) or (len(row) == 1 and cells[0][:1] != "\ufeff"):
            return False
        if row != header:
            raise InvalidInput(
                "this is a second header, with its columns in another order; "
                "import each table by itself"
            )
        self.notes.add("rows that repeat the header are left out")
        return True

    def _by_name(self, cells: list[str], exported: bool) -> dict[str, str]:
        width = len(self._names)
        if (
            cells[0].lstrip().startswith(COMMENT)
            and _width(cells) == 1 < width
            and len(cells) < width
        ):
            raise InvalidInput("the line looks like a comment, which CSV does not have; remove it")
        if len(cells) < width:
            raise InvalidInput(
                f"the row has {len(cells)} of the header's {width} cells; add the missing ones"
            )
        if any(map(str.strip, cells[width:])):
            raise InvalidInput(
                f"the row has {len(cells)} cells and the header {width}; "
                f"put quotes around each cell that holds {self._header.separator!r}"
            )
        if width > 1 and all(map(_RULE.fullmatch, cells)) and _width(cells) > 1:
            raise InvalidInput("the row is only a rule of dashes; remove it")
        named = zip(self._names, cells, strict=False)
        if exported:
            return {name: unguard_cell(cell) for name, cell in named if cell}
        return dict(named)


def _find_header(top: list[str], separators: str, columns: Columns) -> _Header:
    """The first row that names a content column, unless a later one is plainly the real one."""
    found = []
    for separator in separators:
        reader = csv.reader(top, delimiter=separator, skipinitialspace=separator != " ")
        line = 1
        table: dict[int, list[str]] = {}  # the rows since the last blank one
        with suppress(csv.Error):
            for cells in reader:
                if columns.has_content(cells):
                    known = len(columns.fields_in(cells))
                    under = None if columns.content_is_named else _first_as_full(table, cells)
                    found.append(_Header(line, reader.line_num, separator, cells, known, under))
                table = {**table, line: cells} if _width(cells) else {}
                line = reader.line_num + 1
    if not found:
        first = next((line.strip() for line in top if line.strip()), "")
        raise InvalidInput(
            f"no header names a content column (the file begins {first[:80]!r}); "
            "call that column 'content', or name it with --map content=COLUMN"
        )
    best, *later = sorted(found, key=lambda header: (header.line, -header.width))
    for header in later:
        if header.known > best.known and header.width > best.width and not header.may_be_data:
            best = header
    if best.may_be_data:
        raise InvalidInput(
            f"the header may be line {best.under}, which names no content column, or line "
            f"{best.line}; name the column with --map content=COLUMN, or remove the lines "
            "above the header"
        )
    return best


def _first_as_full(above: dict[int, list[str]], cells: list[str]) -> int | None:
    """pandas leaves the first cell of a header empty, so that one counts as filled."""
    for line, row in above.items():
        if len(row) == len(cells) and _width(row[1:]) >= max(_width(cells[1:]), 1):
            return line
    return None


def _width(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _bare(cell: str) -> str:
    """A byte-order mark in mid-file leaves the quotes after it in the cell."""
    return plain(cell).strip('"')


def _column_names(header: _Header) -> list[str]:
    cells = [cell.strip() for cell in header.cells]
    while not cells[-1]:
        cells.pop()
    names = [cell or f"column {number}" for number, cell in enumerate(cells, 1)]
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise InvalidInput(f"line {header.line}: two columns are called {name!r}; rename one")
        seen.add(name)
    return names
