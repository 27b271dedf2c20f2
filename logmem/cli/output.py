"""All that commands print. Results go to standard output, and remarks to standard error."""

import shutil
import sys
import time
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime

from logmem.transfer.escapes import json_text, visible
from logmem_projections.format.results import json_form

_NARROWEST_LAST_COLUMN = 30
_REDRAW_SECONDS = 0.1
_BAR = 24


def say(text: str) -> None:
    print(visible(text))


def remark(text: str) -> None:
    print(visible(text), file=sys.stderr)


def say_json(value: object) -> None:
    print(json_text(json_form(value)))


def raw(value: object) -> None:
    """Exactly as stored, except to a terminal, which stored text must not drive."""
    if sys.stdout.isatty():
        say(value if isinstance(value, str) else literal(value))
    else:
        text = value if isinstance(value, str | bytes) else json_text(value)
        sys.stdout.buffer.write(text if isinstance(text, bytes) else text.encode())


def result(as_json: bool, fields: Mapping[str, object], text: str) -> None:
    if as_json:
        say_json(fields)
    else:
        say(text)


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def literal(value: object) -> str:
    """A value so that its type shows: "1" is not 1, and null is not nothing."""
    return f"<{counted(len(value), 'byte')}>" if isinstance(value, bytes) else json_text(value)


def cell(value: object) -> str:
    """A value on one line, so that no stored text can pass for another row."""
    if value is None:
        return ""
    if isinstance(value, datetime):
        return f"{value.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z"
    text = value if isinstance(value, str) else literal(value)
    return visible(text).replace("\n", "\\n").replace("\t", "\\t")


def table(rows: Sequence[Mapping[str, object]], if_empty: str) -> None:
    """Leaves out empty columns. On a terminal the last one wraps; nothing is ever cut."""
    if not rows:
        remark(if_empty)
        return
    names = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    grid = [[name.upper() for name in names], *([cell(row[n]) for n in names] for row in rows)]
    widths = [max(_width(line[column]) for line in grid) for column in range(len(names) - 1)]
    indent = sum(widths) + 2 * len(widths)
    room = shutil.get_terminal_size().columns - indent if sys.stdout.isatty() else 0
    for *cells, last in grid:
        padded = "".join(map(_pad, cells, widths))
        parts = _wrap(last, room) if room >= _NARROWEST_LAST_COLUMN else [last]
        print(padded + ("\n" + " " * indent).join(parts) if last else padded.rstrip())


def fields(values: Mapping[str, object]) -> None:
    width = max(map(len, values))
    for name, value in values.items():
        if value is not None:
            print(f"{name:{width}}  {cell(value)}")


def size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:,.{0 if unit == 'bytes' else 1}f} {unit}"


def _pad(text: str, width: int) -> str:
    return text + " " * (width - _width(text) + 2)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(
        0 if unicodedata.combining(letter) else 1 + (unicodedata.east_asian_width(letter) in "WF")
        for letter in text
    )


def _wrap(text: str, room: int) -> list[str]:
    lines, line, used = [], "", 0
    for letter in text:
        if used + _width(letter) > room:
            head, _, tail = line.rpartition(" ")
            lines.append(head or line)
            line = tail if head else ""
            used = _width(line)
        line += letter
        used += _width(letter)
    return [*lines, line]


class ProgressBar:
    """Call it with the amount done and the total. It draws only on a terminal."""

    def __init__(self, label: str, unit: str) -> None:
        self._label = label
        self._unit = unit
        self._shown = sys.stderr.isatty()
        self._first: tuple[float, int] | None = None
        self._drawn = 0.0

    def __call__(self, done: int, total: int | None = None) -> None:
        now = time.monotonic()
        if not self._shown or now - self._drawn < _REDRAW_SECONDS:
            return
        self._drawn = now
        if self._first is None or done < self._first[1]:
            self._first = (now, done)
        rate = (done - self._first[1]) / max(now - self._first[0], _REDRAW_SECONDS)
        line = f"{self._amount(done)}  {self._amount(rate)}/s"
        if total:
            share = min(done / total, 1)
            line = f"[{'#' * round(share * _BAR):{_BAR}}] {share:4.0%}  {line}"
        room = shutil.get_terminal_size().columns - 1
        self._draw(f"{self._label} {line}"[:room])

    def clear(self) -> None:
        if self._drawn:
            self._draw("")
            self._drawn = 0.0

    def _amount(self, amount: float) -> str:
        return size(amount) if self._unit == "bytes" else f"{amount:,.0f} {self._unit}"

    def _draw(self, line: str) -> None:
        print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)


@contextmanager
def progress(label: str, unit: str = "events") -> Iterator[ProgressBar]:
    bar = ProgressBar(label, unit)
    try:
        yield bar
    finally:
        bar.clear()
