"""Checks a whole file, and spools its events, before any of them is written."""

import os
import sqlite3
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from itertools import dropwhile
from pathlib import Path
from typing import IO, Literal, NamedTuple, TypeAlias, cast

from msgspec.structs import replace

from logmem.engine.options import Progress
from logmem.transfer.column_types import ColumnType, ColumnTypes
from logmem.transfer.columns import Columns
from logmem.transfer.csv_rows import CsvRows
from logmem.transfer.interpreter import Interpreter
from logmem.transfer.json_rows import JsonRows
from logmem.transfer.json_stream import COMMENT
from logmem.transfer.notes import MARKDOWN, Folder, NoteRows
from logmem.transfer.source import Source, conversations_at, open_sources
from logmem.transfer.times import AmbiguousDate, Dates, Times
from logmem_projections.errors import InvalidInput, Unavailable
from logmem_projections.format import codec, events
from logmem_projections.format.events import Improved, Remembered, Retired, Scope
from logmem_projections.format.values import MAX_EVENT_BYTES
from logmem_projections.pacing import give_way
from logmem_projections.query.export import Content

File: TypeAlias = str | os.PathLike[str] | IO[bytes]
Format = Literal["json", "jsonl", "csv", "notes"]

MOST_PROBLEMS_LISTED = 20
_MOST_PROBLEMS_COUNTED = 10_000
# Others' reads wait for a batch to be folded, and the event loop for it to be encoded.
_BYTES_IN_A_BATCH = 64 * 1024
# The most that `_size_as_written` can add.
_MOST_ADDED = 64
_DATA_FIELDS = ("content", "value", "binary", "metadata", "vector", "note")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read a file. What is left out is worked out from the file."""

    format: Format | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    encoding: str | None = None
    separator: str | None = None
    dates: Dates | None = None
    timezone: str | None = None
    types: Mapping[str, ColumnType] = field(default_factory=dict)


@dataclass
class Reading:
    """How a file was read, and what it holds.

    The scope gained `added` memories, and lost `removed` notes that their folder no longer has.
    `skipped` counts what was left out, by the reason. The namespace's retention policy will end
    `overdue` of the memories.
    """

    format: str
    encoding: str
    columns: dict[str, str] = field(default_factory=dict)
    memories: int = 0
    feedback: int = 0
    keys: int = 0
    added: int = 0
    notes: list[str] = field(default_factory=list)
    removed: int = 0
    retirements: int = 0
    skipped: dict[str, int] = field(default_factory=dict)
    overdue: int = 0

    @property
    def events(self) -> int:
        return self.memories + self.feedback + self.keys + self.retirements


def all_skipped(reading: Reading) -> str:
    counts = ", ".join(f"{why} ({count:,})" for why, count in reading.skipped.items())
    return f"it holds only what is skipped: {counts}; check that it is the right file or folder"


class _Largest(NamedTuple):
    size: int = 0
    line: int = 0


def _size_as_written(event: Content) -> int:
    """Writing gives an event a new time, and an `at` if it has none."""
    time = event.time.replace(microsecond=1)
    at = {} if isinstance(event, events.Cited) else {"at": event.at or event.time}
    return len(codec.encode_json(replace(event, time=time, **at)))


def _check_size(event: Content) -> None:
    """Names and times do not count, so that whatever a store could hold fits in another."""
    parts = [getattr(event, name, None) for name in _DATA_FIELDS]
    size = sum(len(codec.encode_json(part)) for part in parts if part is not None)
    if size > MAX_EVENT_BYTES:
        raise InvalidInput(
            f"the row's data is {size:,} bytes encoded, over the limit of {MAX_EVENT_BYTES:,}; "
            "split the value, or store a reference to it"
        )


class CheckedFile:
    """A file that has no bad row. Its events are spooled, so later edits to it change nothing."""

    def __init__(self, spool: IO[bytes]) -> None:
        self.reading = Reading("", "")
        self.folder: Folder | None = None
        self.is_chat_export = False
        self.log_format: events.Format = 1
        self._spool = spool
        self._largest = _Largest()
        spool.seek(0)
        spool.truncate()

    def add(self, line: int, event: Content) -> None:
        raw = codec.encode_json(event)
        if len(raw) > MAX_EVENT_BYTES:
            _check_size(event)
        self._spool.write(raw + b"\n")
        if len(raw) + _MOST_ADDED > self._largest.size:
            self._largest = max(self._largest, _Largest(_size_as_written(event), line))
        if isinstance(event, Remembered):
            self.reading.memories += 1
        elif isinstance(event, Improved):
            self.reading.feedback += 1
        elif isinstance(event, Retired):
            self.reading.retirements += 1
        elif isinstance(event, events.Set):
            self.reading.keys += 1
        self.log_format = max(self.log_format, event.v)

    def check_fits(self, limit: int) -> None:
        """A topic's own limit is known only once the store is open."""
        size, line = self._largest
        if size > limit:
            raise InvalidInput(
                f"nothing was imported: line {line} takes {size:,} bytes, and this log's limit is "
                f"about {limit:,}; split the row, or raise the topic's max.message.bytes"
            )

    def batches(self) -> Iterator[list[Content]]:
        self._spool.seek(0)
        while lines := self._spool.readlines(_BYTES_IN_A_BATCH):
            yield [*map(_decoded, lines)]

    def __iter__(self) -> Iterator[Content]:
        self._spool.seek(0)
        return map(_decoded, self._spool)


def _decoded(line: bytes) -> Content:
    return cast(Content, codec.decode(line[:-1]))


class _Problems:
    def __init__(self) -> None:
        self.listed: list[str] = []
        self.count = 0
        self.ambiguous_dates = 0

    def add(self, place: str, error: InvalidInput) -> None:
        self.count += 1
        self.ambiguous_dates += isinstance(error, AmbiguousDate)
        if self.count <= MOST_PROBLEMS_LISTED:
            self.listed.append(f"{place}: {error}")
        # A later row may yet settle every ambiguous date.
        if self.count - self.ambiguous_dates >= _MOST_PROBLEMS_COUNTED:
            raise InvalidInput(f"the rows after {place} were not checked")

    def refusal(self, name: str, *last: str) -> InvalidInput:
        unlisted = self.count - len(self.listed)
        lines = [*self.listed, *[f"and {unlisted:,} more"] * bool(unlisted), *last]
        return InvalidInput("\n  ".join([f"nothing was imported from {name}:", *lines]))


@contextmanager
def check_file(
    file: File, scope: Scope, options: ReadOptions, progress: Progress | None = None
) -> Iterator[CheckedFile]:
    """Raise `InvalidInput`, listing bad rows by line, unless every row is good."""
    with tempfile.TemporaryFile() as spool:
        try:
            with ExitStack() as stack:
                sources: Sequence[Source | Path]
                if notes := _notes_at(file, options.format):
                    sources = [notes]
                else:
                    sources = stack.enter_context(open_sources(file, options.encoding))
                checked = _Checker(sources, scope, options, spool, progress).check(options.dates)
                spool.flush()
        except (OSError, sqlite3.Error) as error:
            raise Unavailable(
                f"nothing was imported: {error}; check the file, and that TMPDIR has room for it"
            ) from None
        yield checked


def _notes_at(file: File, format: Format | None) -> Path | None:
    if not isinstance(file, str | os.PathLike) or not os.path.exists(file):
        return None
    path = Path(file)
    holds_notes = not conversations_at(path) if path.is_dir() else path.suffix.lower() in MARKDOWN
    by_itself = format is None and holds_notes
    return path if by_itself or format == "notes" else None


@dataclass
class _Checker:
    sources: Sequence[Source | Path]
    scope: Scope
    options: ReadOptions
    spool: IO[bytes]
    progress: Progress | None

    def check(self, dates: Dates | None) -> CheckedFile:
        times, problems = Times(dates, self.options.timezone), _Problems()
        columns, types = Columns(self.options.columns), ColumnTypes(self.options.types, times)
        checked, name = CheckedFile(self.spool), self.sources[0].name
        try:
            self._spool_rows(checked, columns, types, times, problems)
            if checked.reading.events and not problems.count:
                columns.check_all_seen()
                types.check_all_seen()
        except InvalidInput as error:
            raise problems.refusal(name, str(error)) from None
        if problems.ambiguous_dates and len(times.orders_seen) == 1:
            (order,) = times.orders_seen
            checked = self.check(order)
            checked.reading.notes.append(f"dates are read {order}, as those past the 12th show")
        elif problems.count:
            raise problems.refusal(name)
        if times.assumed_utc and not problems.count:
            note = "times without a zone are read as UTC; --timezone names another"
            checked.reading.notes.append(note)
        return checked

    def _spool_rows(
        self,
        checked: CheckedFile,
        columns: Columns,
        types: ColumnTypes,
        times: Times,
        problems: _Problems,
    ) -> None:
        reading, notes, skipped = checked.reading, set[str](), Counter[str]()
        for source in self.sources:
            rows = self._rows(source, columns)
            read = source if isinstance(source, Source) else cast(NoteRows, rows)
            within = f"{source.name}, " * (len(self.sources) > 1)
            interpreter = Interpreter(self.scope, columns, types, times, typed=rows.typed)
            with closing(interpreter):
                for count, (line, cells) in enumerate(rows):
                    give_way()
                    if self.progress and count % 1000 == 0:
                        self.progress(read.bytes_read, read.size)
                    try:
                        if isinstance(cells, InvalidInput):
                            raise cells
                        for event in interpreter.events(line, cells):
                            checked.add(line, event)
                    except InvalidInput as error:
                        problems.add(f"{within}line {line}", error)
            reading.format, reading.encoding = rows.description, read.encoding.removesuffix("-sig")
            reading.columns |= interpreter.columns_read
            notes |= rows.notes | interpreter.notes
            skipped += rows.skipped
            checked.folder = rows.folder if isinstance(rows, NoteRows) else None
            checked.is_chat_export |= isinstance(rows, JsonRows) and rows.is_chat_export
        reading.notes, reading.skipped = sorted(notes | types.suggestions()), dict(skipped)
        if not reading.events and skipped and checked.folder is None:
            raise InvalidInput(all_skipped(reading))
        if not reading.events:
            reading.notes.append("the file has no rows")

    def _rows(self, source: Source | Path, columns: Columns) -> JsonRows | CsvRows | NoteRows:
        if isinstance(source, Path):
            return NoteRows(source, self.options.encoding)
        chosen = self.options.format
        if chosen not in (None, "json", "jsonl", "csv"):
            raise InvalidInput("the format must be json, jsonl or csv, or notes for a path")
        with source.text() as text:
            head = text.read(4096).lstrip(" \t\r\n\ufeff")
        # JSON under a comment is still JSON, whose reader then names the comment as the fault.
        lines = dropwhile(lambda line: line.startswith(COMMENT) or not line, head.splitlines())
        start = '{"' if next(lines, "").startswith('{"') else head[:2]
        if chosen is None:
            # A table's title may open with a bracket, but hardly with a brace and a quote.
            bracketed = start[:1] in ("{", "[") and source.suffix not in (".csv", ".tsv")
            is_json = bracketed or start in ("", '{"') or source.suffix in _JSON_SUFFIXES
            chosen = "json" if is_json else "csv"
        if chosen == "csv" and start:
            return CsvRows(source, columns, self.options.separator)
        return JsonRows(source, columns)
