"""A file's bytes as text that can be read more than once, whatever its compression or encoding."""

import codecs
import gzip
import io
import os
import re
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

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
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
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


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
        self.encoding = _encoding_of(head, encoding)

    @property
    def suffix(self) -> str:
        return PurePath(self.name.lower().removesuffix(".gz")).suffix

    @property
    def bytes_read(self) -> int:
        return self._raw.tell() - self._start

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        """Read from the start. Bytes that do not decode are kept for `check_decoded` to find."""
        with self._bytes() as stream:
            text = io.TextIOWrapper(stream, self.encoding, errors="surrogateescape", newline="")
            try:
                yield text
            except UnicodeError:
                raise InvalidInput(f"{self.name} {self._wrong_encoding()}") from None
            finally:
                if not stream.closed:
                    text.detach()

    def lines(self, text: TextIO) -> Iterator[str]:
        for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS), ""), 1):
            if len(line) == MAX_ROW_CHARACTERS:
                raise InvalidInput(f"line {number}: {ROW_TOO_LONG}")
            self.check_decoded(line, number)
            yield line

    def check_decoded(self, text: str, first_line: int) -> None:
        if not text.isascii() and (found := _UNDECODED_BYTE.search(text)):
            line = first_line + text.count("\n", 0, found.start())
            raise InvalidInput(f"line {line} of {self.name} {self._wrong_encoding()}")

    def _wrong_encoding(self) -> str:
        return (
            f"is not valid {self.encoding.removesuffix('-sig').upper()}; name its encoding with "
            "--encoding (Excel on Western Windows saves cp1252), or save it as UTF-8"
        )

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


def _encoding_of(head: bytes, asked: str | None) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if asked is not None:
        try:
            "".encode(asked)
        except LookupError:
            raise InvalidInput(f"{asked!r} is no text encoding; try utf-8 or cp1252") from None
        return asked
    # Without a mark, UTF-16 shows in the zero that accompanies each Latin letter of the header.
    if head[1:8:2] == b"\0\0\0\0":
        return "utf-16-le"
    if head[0:8:2] == b"\0\0\0\0":
        return "utf-16-be"
    return "utf-8"
