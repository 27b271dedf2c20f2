"""A file's bytes as text that can be read more than once, whatever its compression."""

import codecs
import gzip
import io
import json
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple, TextIO

from logmem_projections.errors import InvalidInput
from logmem_projections.format.values import MAX_EVENT_BYTES

# Escapes and indentation make a row longer than the event it becomes.
MAX_ROW_CHARACTERS = 8 * MAX_EVENT_BYTES
ROW_TOO_LONG = "the row is far past the limit of 8 MiB; split it"
# A spreadsheet can save all of its 1,048,576 rows, with nothing in them.
MOST_BLANK_LINES = 1_100_000

_ZIP = b"PK\x03\x04"
# A long history comes as conversations-000.json and so on.
_CONVERSATIONS = re.compile(r"([^/]+/)?conversations(-\d+)?\.json")
# Claude Code names a transcript by its session.
_TRANSCRIPT = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\.jsonl")
# An export from OpenAI's privacy portal holds the ordinary export, and large zips of files.
_INNER_ZIP = re.compile(r"(.*/)?[^/]*conversations[^/]*\.zip", re.IGNORECASE)
# A zip hardly shrinks when it is zipped again, so one that grows this much on unpacking is none.
_MOST_GROWTH = 100
_NOT_TEXT = {
    _ZIP: (
        "an Excel workbook, or a zip archive that is damaged or has no conversations.json; "
        "unpack it, or save the sheet as CSV"
    ),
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
    def __init__(
        self, raw: IO[bytes], name: str, encoding: str | None, member: str | None = None
    ) -> None:
        self.name = name if member is None else f"{member} in {name}"
        self._member = member
        self._raw = raw
        self._start = raw.tell()
        self.size = raw.seek(0, os.SEEK_END) - self._start
        raw.seek(self._start)
        self.compressed = member is not None or raw.read(2) == b"\x1f\x8b"
        with self._bytes() as stream:
            head = stream.read(256)
        for magic, what in _NOT_TEXT.items():
            if head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(magic):
                raise InvalidInput(f"{name} is {what}")
        self.encoding = encoding_of(head, encoding)

    @property
    def suffix(self) -> str:
        return PurePath((self._member or self.name).lower().removesuffix(".gz")).suffix

    @property
    def bytes_read(self) -> int:
        return self._raw.tell() - self._start

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        """Read from the start."""
        with self._bytes() as stream:
            text = io.TextIOWrapper(stream, self.encoding, newline="")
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
            if self._member is not None:
                with zipfile.ZipFile(self._raw) as archive, _opened(archive, self._member) as file:
                    yield file
            else:
                yield gzip.GzipFile(fileobj=self._raw, mode="rb") if self.compressed else self._raw
        except (gzip.BadGzipFile, zipfile.BadZipFile, EOFError, zlib.error) as error:
            packing = "zip" if self._member else "gzip"
            raise InvalidInput(
                f"{self.name} is damaged {packing} ({error}); copy it again"
            ) from None


@contextmanager
def open_sources(
    file: str | os.PathLike[str] | IO[bytes], encoding: str | None
) -> Iterator[list[Source]]:
    """The file itself, or the conversations in it if it is a chat export's zip or folder."""
    with ExitStack() as stack:
        if isinstance(file, str | os.PathLike) and (parts := conversations_at(file)):
            yield [each for p in parts for each in stack.enter_context(open_sources(p, encoding))]
            return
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
        start, sources = raw.tell(), []
        for label, archive in [(name, raw), *_inner_zips(raw, name, stack)]:
            first = start if archive is raw else 0
            archive.seek(first)
            for member in _members_of(archive, _CONVERSATIONS):
                archive.seek(first)
                sources.append(Source(archive, label, encoding, member))
        if not sources:
            raw.seek(start)
        yield sources or [Source(raw, name, encoding)]


def encoding_of(head: bytes, asked: str | None) -> str:
    marked = json.detect_encoding(head)
    # These three come from a byte-order mark, which says more than an option does.
    if asked is None or marked in ("utf-8-sig", "utf-16", "utf-32"):
        return marked
    try:
        "".encode(asked)
    except LookupError:
        raise InvalidInput(f"{asked!r} is no text encoding; try utf-8 or cp1252") from None
    return asked


def marks_in(text: str, marks: str = ",:[{") -> int:
    """Each takes a byte of the event or more, and each may cost a parser a hundred."""
    return sum(map(text.count, marks))


def lines_of(text: TextIO, marks: str = ",:[{") -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS), ""), 1):
        if len(line) > MAX_EVENT_BYTES and (
            len(line) == MAX_ROW_CHARACTERS or marks_in(line, marks) > MAX_EVENT_BYTES
        ):
            raise InvalidInput(f"line {number}: {ROW_TOO_LONG}")
        yield line


def too_many_blanks(line: int) -> InvalidInput:
    return InvalidInput(f"line {line}: over {MOST_BLANK_LINES:,} blank lines in a row; remove them")


def conversations_at(folder: str | os.PathLike[str]) -> list[Path]:
    """The files of a chat export in a folder: unpacked, still zipped, or Claude Code's own."""
    if not os.path.isdir(folder):
        return []
    top = sorted(Path(folder).iterdir())
    if unpacked := [file for file in top if _CONVERSATIONS.fullmatch(file.name)]:
        return unpacked
    if any(file.suffix.lower() == ".md" for file in top):
        return []  # It is a folder of notes, whatever else lies in it.
    files = [*top, *sorted(Path(folder).glob("*/*"))]
    return [file for file in files if _TRANSCRIPT.fullmatch(file.name) or _is_export(file)]


def _is_export(file: Path) -> bool:
    if file.suffix.lower() != ".zip" or not file.is_file():
        return bool(_CONVERSATIONS.fullmatch(file.name))
    with file.open("rb") as raw:
        return bool(_members_of(raw, _CONVERSATIONS) or _members_of(raw, _INNER_ZIP))


def _members_of(raw: IO[bytes], wanted: re.Pattern[str]) -> list[str]:
    start = raw.tell()
    try:
        if raw.read(len(_ZIP)) != _ZIP:
            return []
        with zipfile.ZipFile(raw) as archive:
            return sorted(filter(wanted.fullmatch, archive.namelist()))
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return []
    finally:
        raw.seek(start)


def _inner_zips(raw: IO[bytes], name: str, stack: ExitStack) -> list[tuple[str, IO[bytes]]]:
    """Each is copied out, since a zip is read from its end."""
    found: list[tuple[str, IO[bytes]]] = []
    for member in _members_of(raw, _INNER_ZIP):
        spool = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        try:
            with zipfile.ZipFile(raw) as archive, _opened(archive, member) as inner:
                about = archive.getinfo(member)
                if about.file_size > _MOST_GROWTH * about.compress_size + _CHUNK:
                    raise zipfile.BadZipFile(f"{member} is no zip")
                shutil.copyfileobj(inner, spool)
        except (zipfile.BadZipFile, EOFError, zlib.error) as error:
            raise InvalidInput(f"{name} is damaged zip ({error}); copy it again") from None
        found.append((f"{member} in {name}", spool))
    return found


def _opened(archive: zipfile.ZipFile, member: str) -> IO[bytes]:
    try:
        return archive.open(member)
    except RuntimeError as error:  # It is encrypted, or packed in a way that Python lacks.
        raise InvalidInput(f"cannot unpack {member} ({error}); unpack it yourself") from None
