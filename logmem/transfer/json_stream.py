"""JSON in bounded memory. The standard library decodes each value; this steps between them."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

from logmem.transfer.source import MAX_ROW_CHARACTERS, ROW_TOO_LONG, marks_in
from logmem_projections.errors import InvalidInput
from logmem_projections.format.values import MAX_EVENT_BYTES

COMMENT = ("#", "//", "/*")

_CHUNK = 1 << 16
_SPACE = re.compile(r"[ \t\r\n]*")
# A number or a literal that the end of the buffer cuts short still looks whole, or merely wrong.
_LOOKAHEAD = 16
# Finds where a value ends, without building its objects.
_SKIMMER = json.JSONDecoder(object_pairs_hook=len)


class _Decoder:
    def __init__(self) -> None:
        self.repeated: str | None = None
        self._json = json.JSONDecoder(object_pairs_hook=self._object)

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members = dict(pairs)
        if len(members) < len(pairs):
            self.repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        return members

    def decode(self, text: str, start: int) -> tuple[Any, int]:
        """The value at `start` and where it ends. A repeated key makes the value an error."""
        self.repeated = None
        try:
            value, end = self._json.raw_decode(text, start)
        except json.JSONDecodeError:
            raise
        except RecursionError:
            raise InvalidInput("the JSON is nested too deeply; flatten it") from None
        except ValueError:
            raise InvalidInput("a number has too many digits; write it as text") from None
        if self.repeated is not None:
            value = InvalidInput(f"the key {self.repeated!r:.40} appears twice; remove one")
        return value, end


def parse_json(text: str) -> Any:
    """One whole JSON text."""
    text = text.strip(" \t\r\n\ufeff")
    if text.startswith(COMMENT):
        raise InvalidInput("not JSON, which has no comments; remove the line")
    try:
        value, end = _Decoder().decode(text, 0)
        if end < len(text):
            raise json.JSONDecodeError("More follows the value", text, end)
    except json.JSONDecodeError as error:
        raise InvalidInput(f"not JSON: {_complaint(error)} at character {error.pos + 1}") from None
    if isinstance(value, InvalidInput):
        raise value
    return value


def _complaint(error: json.JSONDecodeError) -> str:
    return error.msg[0].lower() + error.msg[1:].removesuffix(" at")


class JsonStream:
    """Steps through a JSON text, holding one value at a time."""

    def __init__(self, text: TextIO) -> None:
        self.line = 1
        self._text = text
        self._decoder = _Decoder()
        self._buffer = ""
        self._at = 0

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            if space := _SPACE.match(self._buffer, self._at):
                self._advance(space.end())
            if self._at < len(self._buffer) or not self._fill():
                return self._buffer[self._at : self._at + 1]

    def take(self, allowed: str) -> str:
        found = self.peek()
        if not found or found not in allowed:
            wanted = " or ".join(map(repr, allowed))
            met = repr(found) if found else "the end of the file"
            raise InvalidInput(f"line {self.line}: not JSON: expected {wanted}, found {met}")
        self._at += 1
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decoder.decode(self._buffer, self._at)
            except InvalidInput as error:
                raise InvalidInput(f"line {self.line}: {error}") from None
            except json.JSONDecodeError as error:
                if not (self._is_cut_short(error) and self._fill()):
                    line = self.line + self._buffer.count("\n", self._at, error.pos)
                    raise InvalidInput(f"line {line}: not JSON: {_complaint(error)}") from None
                self._fill_to_end_of_value()
            else:
                if not (self._near_end(end) and self._fill()):
                    self._advance(end)
                    return value

    def elements(self) -> Iterator[tuple[int, Any]]:
        for _ in self._parts("[", "]"):
            yield self.line, self.value()

    def members(self) -> Iterator[str]:
        """Yield each key of an object. The caller reads its value."""
        for _ in self._parts("{", "}"):
            if self.peek() != '"':
                self.take('"')
            key = self.value()
            self.take(":")
            yield key

    def _parts(self, opening: str, closing: str) -> Iterator[None]:
        self.take(opening)
        while self.peek() != closing:
            yield
            if self.take("," + closing) == closing:
                return
        self.take(closing)

    def _fill_to_end_of_value(self) -> None:
        """Decoding at each step would build a huge row many times over, only to refuse it."""
        while True:
            try:
                _SKIMMER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                if self._is_cut_short(error) and self._fill():
                    continue
            except (RecursionError, ValueError):
                pass  # Decoding names the fault.
            return

    def _is_cut_short(self, error: json.JSONDecodeError) -> bool:
        return error.msg.startswith("Unterminated") or self._near_end(error.pos)

    def _near_end(self, position: int) -> bool:
        return position + _LOOKAHEAD >= len(self._buffer)

    def _advance(self, end: int) -> None:
        self.line += self._buffer.count("\n", self._at, end)
        self._at = end

    def _fill(self) -> bool:
        held = len(self._buffer) - self._at
        if held > MAX_ROW_CHARACTERS or (
            held > MAX_EVENT_BYTES and marks_in(self._buffer[self._at :]) > MAX_EVENT_BYTES
        ):
            raise InvalidInput(f"line {self.line}: {ROW_TOO_LONG}")
        # Past the size of an event it grows slowly, so that a dense row is caught early.
        if more := self._text.read(min(max(_CHUNK, held), MAX_EVENT_BYTES // 2)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
