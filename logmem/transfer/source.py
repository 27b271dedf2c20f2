"""A file's bytes as text that can be read more than once, whatever its compression or encoding."""

import codecs
import gzip
import io
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import PurePath
from typing import IO, Any, NamedTuple, TextIO

from logmem_projections.errors import InvalidInput
from logmem_projections.format.values import MAX_EVENT_BYTES

# Escapes and indentation make a row longer than the event it becomes.
MAX_ROW_CHARACTERS = 8 * MAX_EVENT_BYTES
ROW_TOO_LONG = "the row is far past the limit of 8 MiB; split it"

_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    b"PAR1": "Parquet; convert it to JSON Lines or CSV",
    b"SQLite format": "a SQLite database; export its table as JSON Lines or CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; pipe it through `zstd -dc`",
    b"\xfd7zXZ": "compressed with xz; pipe it through `xz -dc`",
    b"BZh91AY": "compressed with bzip2; pipe it through `bzip2 -dc`",
    b"```": "wrapped in a Markdown fence; remove the lines of backticks",
}
_CHUNK = 1 << 16


class Row(NamedTuple):
    """One record of a file: its cells by column name, or what is wrong with it."""

    line: int
    cells: dict[str, Any] | InvalidInput


class Source:
    def __init__(self, raw: IO[bytes], name: str, encoding: str | None) -> None:
        self.name = name
        self._raw = raw
        self._start = raw.tell()
        self.size = raw.seek(0, os.SEEK_END) - self._start
        raw.seek(self._start)
        self.compressed = raw.read(2) == b"\x1f\x8b"
        with self._bytes() as stream:
            head = stream.read(256)
        for magic, what in _NOT_TEXT.items():
            if head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(magic):
                raise InvalidInput(f"{name} is {what}")
        self.encoding: str = json.detect_encoding(head)
        # These three come from a byte-order mark, which says more than an option does.
        if encoding is not None and self.encoding not in ("utf-8-sig", "utf-16", "utf-32"):
            self.encoding = encoding

    @property
    def suffix(self) -> str:
        return PurePath(self.name.lower().removesuffix(".gz")).suffix

    @property
    def bytes_read(self) -> int:
        return self._raw.tell() - self._start

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        """Read from the start."""
        with self._bytes() as stream:
            try:
                text = io.TextIOWrapper(stream, self.encoding, newline="")
            except LookupError:
                raise InvalidInput(
                    f"{self.encoding!r} is no text encoding; try utf-8 or cp1252"
                ) from None
            try:
                yield text
            except UnicodeDecodeError as error:
                encoding = self.encoding.removesuffix("-sig").upper()
                line = self._line_before(stream, len(error.object) - error.start)
                raise InvalidInput(
                    f"line {line} of {self.name} is not valid {encoding}; name its "
                    "encoding with --encoding (Excel on Western Windows saves cp1252), "
                    "or save it as UTF-8"
                ) from None
            finally:
                if not stream.closed:
                    text.detach()

    def _line_before(self, stream: IO[bytes], back: int) -> int:
        end = stream.tell() - back - (0 if self.compressed else self._start)
        with self._bytes() as again:
            parts = (again.read(min(_CHUNK, end - at)) for at in range(0, end, _CHUNK))
            return 1 + sum(part.count(b"\n") for part in parts)

    @contextmanager
    def _bytes(self) -> Iterator[Any]:
        self._raw.seek(self._start)
        try:
            yield gzip.GzipFile(fileobj=self._raw, mode="rb") if self.compressed else self._raw
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InvalidInput(f"{self.name} is damaged gzip ({error}); copy it again") from None


@contextmanager
def open_source(file: str | os.PathLike[str] | IO[bytes], encoding: str | None) -> Iterator[Source]:
    with ExitStack() as stack:
        if isinstance(file, str | os.PathLike):
            name = os.fspath(file)
            try:
                raw: IO[bytes] = stack.enter_context(open(file, "rb"))
            except OSError as error:
                raise InvalidInput(f"cannot read {name}: {error.strerror}") from None
            except ValueError as error:
                raise InvalidInput(f"cannot read {name!r}: {error}") from None
        elif not hasattr(file, "read") or getattr(file, "closed", False):
            raise InvalidInput("the file must be a path, or a binary file that is open")
        elif isinstance(file, io.TextIOBase):
            raise InvalidInput("the file is open as text; open it with mode 'rb', or pass its path")
        else:
            raw, name = file, "the input"
        if not (isinstance(raw, io.IOBase) and raw.seekable()):
            spool = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(raw, spool)
            spool.seek(0)
            raw = spool
        yield Source(raw, name, encoding)


def lines_of(text: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS), ""), 1):
        if len(line) == MAX_ROW_CHARACTERS:
            raise InvalidInput(f"line {number}: {ROW_TOO_LONG}")
        yield line
