"""A folder of Markdown or text notes, as one memory for each section.

A section's id is a hash of its place and its text. So an import can tell which stored sections the
folder still has, and forget the others.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from msgspec import Struct

from logmem.runtime.extras import require
from logmem.transfer.columns import MARKER
from logmem.transfer.identities import fingerprint
from logmem.transfer.source import Row, encoding_of
from logmem_projections.format.values import MAX_EVENT_BYTES

NOTE_KIND = "note"
MARKDOWN = (".md", ".markdown")

_SUFFIXES = (*MARKDOWN, ".txt", ".text")
# About a thousand tokens, so that several fit in a prompt.
_LONGEST_SECTION = 4000
_MOST_NAMED = 20
_FRONT_MATTER = re.compile(r"---[ \t]*\n.*?\n(?:---|\.\.\.)[ \t]*\n", re.DOTALL)


class Folder(Struct):
    """Which stored notes an import speaks for."""

    path: str
    only: str | None
    unread: set[str]

    def governs(self, path: object) -> bool:
        """The notes of a file that could not be read stay as they are."""
        inside = any(str(path) == each or str(path).startswith(f"{each}/") for each in self.unread)
        return self.only in (None, path) and not inside and "." not in self.unread


class NoteRows:
    typed = True
    description = "Notes"

    def __init__(self, place: Path, encoding: str | None) -> None:
        place = place.resolve(strict=True)
        self._root, only = (place, None) if place.is_dir() else (place.parent, place.name)
        self._asked = encoding
        self.folder = Folder(_printable(str(self._root)), only, set())
        self.encoding = encoding or "utf-8"
        self.notes: set[str] = set()
        self.skipped: Counter[str] = Counter()
        self._files = [place] if only else sorted(self._walk())
        self.bytes_read, self.size = 0, sum(file.lstat().st_size for file in self._files)

    def __iter__(self) -> Iterator[Row]:
        for file in self._files:
            try:
                with file.open("rb") as stream:
                    data, changed = stream.read(MAX_EVENT_BYTES + 1), os.fstat(stream.fileno())
                self.bytes_read += changed.st_size
                if len(data) > MAX_EVENT_BYTES:
                    self._skip(file, "files past 8 MiB")
                    continue
                text = data.decode(encoding_of(data, self._asked))
            except OSError as error:
                self._skip(file, f"files that cannot be read ({error.strerror})")
            except UnicodeError:
                self._skip(file, "files in another encoding, which --encoding can name")
            else:
                yield from self._rows(file, text, datetime.fromtimestamp(changed.st_mtime, UTC))

    def _rows(self, file: Path, text: str, at: datetime) -> Iterator[Row]:
        path, text = self._relative(file), re.sub(r"\r\n?", "\n", text)
        sections = _sections(text) if file.suffix.lower() in MARKDOWN else [([], text)]
        parts = [(headings, part) for headings, body in sections for part in _parts(body)]
        if not parts:
            self.skipped["empty files"] += 1
        for number, (headings, part) in enumerate(parts, 1):
            about = {"folder": self.folder.path, "path": path, "headings": headings}
            name = f"note-{fingerprint(about, part).hex()}"
            row = {"id": name, "kind": NOTE_KIND, "content": part, "metadata": about}
            yield Row(number, {MARKER: "memory", **row, "at": at.isoformat()})

    def _walk(self) -> Iterator[Path]:
        def unreadable(error: OSError) -> None:
            self._skip(Path(error.filename), f"folders that cannot be read ({error.strerror})")

        for parent, folders, names in os.walk(self._root, onerror=unreadable):
            # Such as .git, .obsidian and .trash.
            folders[:] = [name for name in folders if not name.startswith(".")]
            for name in (*folders, *names):
                file = Path(parent, name)
                if file.is_symlink():
                    self._skip(file, "links, which may lead out of the folder")
                elif name.startswith(".") or file.is_dir():
                    continue
                elif file.suffix.lower() in _SUFFIXES and file.is_file():
                    yield file
                else:
                    self.skipped["files that are not Markdown or text"] += 1

    def _skip(self, file: Path, why: str) -> None:
        self.skipped[why] += 1
        self.folder.unread.add(path := self._relative(file))
        if len(self.notes) < _MOST_NAMED:
            self.notes.add(f"{path!r} is left out, among the {why}")

    def _relative(self, file: Path) -> str:
        return _printable(file.relative_to(self._root).as_posix())


def _sections(text: str) -> list[tuple[list[str], str]]:
    """Each with the headings that it lies under. A heading with no text joins the next one."""
    parser = require("markdown_it", "markdown").MarkdownIt().disable("inline")
    lines = text.split("\n")
    # To Markdown, the last line of front matter would be an underlined heading.
    front = matter[0].count("\n") if (matter := _FRONT_MATTER.match(text)) else 0
    tokens = parser.parse("\n".join([""] * front + lines[front:]))
    sections: list[tuple[list[str], str]] = []
    headings: dict[str, str] = {}
    start, body = 0, front
    for index, token in enumerate(tokens):
        if token.type == "heading_open" and token.level == 0 and token.map:
            if any(map(str.strip, lines[body : token.map[0]])):
                sections.append(([*headings.values()], "\n".join(lines[start : token.map[0]])))
                start = token.map[0]
            headings = {tag: title for tag, title in headings.items() if tag < token.tag}
            headings[token.tag], body = tokens[index + 1].content[:200], token.map[1]
    return [*sections, ([*headings.values()], "\n".join(lines[start:]))]


def _parts(text: str) -> Iterator[str]:
    """Cut between paragraphs if that can be done, or else between lines or words."""
    start = 0
    while start < len(text):
        end = start + _LONGEST_SECTION
        if end < len(text):
            cuts = (
                text.rfind(gap, end - _LONGEST_SECTION // 2, end) for gap in ("\n\n", "\n", " ")
            )
            end = next((cut for cut in cuts if cut > 0), end)
        if text[start:end].strip():
            yield text[start:end].lstrip("\n").rstrip()
        start = end


def _printable(name: str) -> str:
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
