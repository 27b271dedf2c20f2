"""Checks a whole file, and spools its events, before any of them is written."""

import os
import sqlite3
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import IO, Literal, NamedTuple, TypeAlias, cast, get_args

from msgspec.structs import replace

from logmem.engine.options import Progress
from logmem.transfer.columns import Columns
from logmem.transfer.csv_rows import CsvRows
from logmem.transfer.interpreter import Interpreter
from logmem.transfer.json_rows import JsonRows
from logmem.transfer.source import Source, open_source
from logmem.transfer.times import AmbiguousDate, Dates, Times
from logmem_projections.errors import InvalidInput, Unavailable
from logmem_projections.format import codec
from logmem_projections.format.events import Improved, Remembered, Scope
from logmem_projections.format.values import MAX_EVENT_BYTES
from logmem_projections.query.export import Content

File: TypeAlias = str | os.PathLike[str] | IO[bytes]
Format = Literal["json", "jsonl", "csv"]

MOST_PROBLEMS_LISTED = 20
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


@dataclass
class Reading:
    """How a file was read, and what it holds. `added` is how many memories the scope gained."""

    format: str
    encoding: str
    columns: dict[str, str] = field(default_factory=dict)
    memories: int = 0
    feedback: int = 0
    keys: int = 0
    added: int = 0
    notes: list[str] = field(default_factory=list)

    @property
    def events(self) -> int:
        return self.memories + self.feedback + self.keys


class _Largest(NamedTuple):
    size: int = 0
    line: int = 0


def _size_as_written(event: Content) -> int:
    """Writing gives an event a new time, and an `at` if it has none."""
    time = event.time.replace(microsecond=1)
    return len(codec.encode_json(replace(event, time=time, at=event.at or event.time)))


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

    def __init__(self, reading: Reading, spool: IO[bytes], largest: _Largest) -> None:
        self.reading = reading
        self._spool = spool
        self._largest = largest

    def check_fits(self, limit: int) -> None:
        """A topic's own limit is known only once the store is open."""
        size, line = self._largest
        if size > limit:
            raise InvalidInput(
                f"nothing was imported: line {line} takes {size:,} bytes, and this log's limit is "
                f"about {limit:,}; split the row, or raise the topic's max.message.bytes"
            )

    def __iter__(self) -> Iterator[Content]:
        self._spool.seek(0)
        return (cast(Content, codec.decode(line[:-1])) for line in self._spool)


class _Problems:
    def __init__(self) -> None:
        self.listed: list[str] = []
        self.count = 0
        self.has_ambiguous_date = False

    def add(self, line: int, error: InvalidInput) -> None:
        self.count += 1
        self.has_ambiguous_date |= isinstance(error, AmbiguousDate)
        if self.count <= MOST_PROBLEMS_LISTED:
            self.listed.append(f"line {line}: {error}")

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
            with open_source(file, options.encoding) as source:
                checker = _Checker(source, scope, options, spool, progress)
                reading = checker.check(options.dates)
        except (OSError, sqlite3.Error) as error:
            raise Unavailable(
                f"nothing was imported: {error}; check the file, and that TMPDIR has room for it"
            ) from None
        yield CheckedFile(reading, spool, checker.largest)


@dataclass
class _Checker:
    source: Source
    scope: Scope
    options: ReadOptions
    spool: IO[bytes]
    progress: Progress | None
    largest: _Largest = field(default_factory=_Largest)

    def check(self, dates: Dates | None) -> Reading:
        times, problems = Times(dates, self.options.timezone), _Problems()
        columns = Columns(self.options.columns)
        try:
            reading = self._spool_rows(columns, times, problems)
            if reading.events and not problems.count:
                columns.check_all_seen()
        except InvalidInput as error:
            raise problems.refusal(self.source.name, str(error)) from None
        if problems.has_ambiguous_date and len(times.orders_seen) == 1:
            (order,) = times.orders_seen
            reading = self.check(order)
            reading.notes.append(f"dates are read {order}, as those past the 12th show")
        elif problems.count:
            raise problems.refusal(self.source.name)
        if times.assumed_utc and not problems.count:
            reading.notes.append("times without a zone are read as UTC; --timezone names another")
        return reading

    def _spool_rows(self, columns: Columns, times: Times, problems: _Problems) -> Reading:
        self.spool.seek(0)
        self.spool.truncate()
        rows = self._rows(columns)
        reading = Reading(rows.description, self.source.encoding.removesuffix("-sig"))
        with closing(Interpreter(self.scope, columns, times, typed=rows.typed)) as interpreter:
            for count, (line, cells) in enumerate(rows):
                if self.progress and count % 1000 == 0:
                    self.progress(self.source.bytes_read, self.source.size)
                try:
                    if isinstance(cells, InvalidInput):
                        raise cells
                    self._spool_events(line, interpreter.events(line, cells), reading)
                except InvalidInput as error:
                    problems.add(line, error)
        self.spool.flush()
        reading.columns = interpreter.columns_read
        reading.notes = sorted(rows.notes | interpreter.notes)
        if not reading.events:
            reading.notes.append("the file has no rows")
        return reading

    def _spool_events(self, line: int, events: list[Content], reading: Reading) -> None:
        for event in events:
            raw = codec.encode_json(event)
            if len(raw) > MAX_EVENT_BYTES:
                _check_size(event)
            self.spool.write(raw + b"\n")
            if len(raw) + _MOST_ADDED > self.largest.size:
                self.largest = max(self.largest, _Largest(_size_as_written(event), line))
            if isinstance(event, Remembered):
                reading.memories += 1
            elif isinstance(event, Improved):
                reading.feedback += 1
            else:
                reading.keys += 1

    def _rows(self, columns: Columns) -> JsonRows | CsvRows:
        chosen = self.options.format
        if chosen not in (None, *get_args(Format)):
            raise InvalidInput("the format must be json, jsonl or csv")
        with self.source.text() as text:
            start = text.read(4096).lstrip(" \t\r\n\ufeff")[:2]
        if chosen is None:
            # A table's title may open with a bracket, but hardly with a brace and a quote.
            bracketed = start[:1] in ("{", "[") and self.source.suffix not in (".csv", ".tsv")
            is_json = bracketed or start in ("", '{"') or self.source.suffix in _JSON_SUFFIXES
            chosen = "json" if is_json else "csv"
        if chosen == "csv" and start:
            return CsvRows(self.source, columns, self.options.separator)
        return JsonRows(self.source, columns)
