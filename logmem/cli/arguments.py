"""Words on the command line to checked values, before any store is opened or created."""

import re
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from functools import wraps
from typing import Any, TypeVar

import click

from logmem.transfer import cells
from logmem.transfer.json_stream import parse_json
from logmem.transfer.times import seconds_in, time_meant
from logmem_projections.errors import InvalidInput
from logmem_projections.format.values import MAX_EVENT_BYTES, check_json, check_name

T = TypeVar("T")


class Setting(click.Option):
    """An option that a LOGMEM_ variable of the same name can supply."""

    def __init__(self, flags: Sequence[str], **attributes: Any) -> None:
        variable = "LOGMEM_" + flags[0].removeprefix("--").replace("-", "_").upper()
        super().__init__(flags, envvar=variable, show_envvar=True, **attributes)


def parameter_type(convert: Callable[[str], T]) -> Callable[[str], T]:
    """A type for click, which help calls by the function's name. A bad value is wrong usage."""

    @wraps(convert)
    def converted(text: str) -> T:
        try:
            return convert(text)
        except InvalidInput as error:
            raise click.BadParameter(str(error)) from None

    return converted


@parameter_type
def text(word: str) -> str:
    return _decoded(word)


@parameter_type
def name(word: str) -> str:
    return check_name(_decoded(word), "the name")


@parameter_type
def duration(word: str) -> float:
    return seconds_in(word)


@parameter_type
def duration_or_never(word: str) -> float:
    return 0 if word in ("never", "off", "none") else seconds_in(word)


@parameter_type
def age(word: str) -> float:
    return 0 if re.fullmatch("0[smhdw]?", word) else seconds_in(word)


@parameter_type
def size(word: str) -> int:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmgt]?)(i?)b?", word.strip().lower(), re.ASCII)
    if found is None:
        raise InvalidInput(f"{word!r:.60} is no size; write it like 500MB or 20GiB")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))


@parameter_type
def time(word: str) -> datetime:
    return time_meant(word)


@parameter_type
def weight(word: str) -> float:
    return cells.weight(word)


@parameter_type
def pair(word: str) -> tuple[str, str]:
    left, equals, right = _decoded(word).partition("=")
    if not (left and equals):
        raise InvalidInput(f"{word!r:.40} is not of the form NAME=VALUE")
    return left, right


@parameter_type
def fields(word: str) -> dict[str, Any]:
    if word.lstrip().startswith("{"):
        return cells.metadata(_decoded(word))
    field, value = pair(word)
    return cells.metadata({field: _json_or_text(value)})


def merged(_: object, __: object, parts: Iterable[dict[str, Any]]) -> dict[str, Any] | None:
    """The callback of a repeated option of type `fields`."""
    whole: dict[str, Any] = {}
    for part in parts:
        for field in part.keys() & whole.keys():
            raise click.BadParameter(f"{field!r:.40} is given twice")
        whole |= part
    return whole or None


def payload(word: str, form: str | None) -> Any:
    """Content or a value, as text, json or bytes. Without a form, JSON if it is JSON."""
    if word != "-":
        raw = word.encode(errors="surrogateescape")
    elif len(raw := sys.stdin.buffer.read(MAX_EVENT_BYTES + 1)) > MAX_EVENT_BYTES:
        raise InvalidInput("the input is past the limit of 8 MiB; split it, or store a reference")
    if form == "bytes":
        return raw
    try:
        text = raw.decode("utf-8-sig" if word == "-" else "utf-8")
    except UnicodeError:
        raise InvalidInput("the input is not UTF-8; convert it, or use --as bytes") from None
    if word == "-":
        text = re.sub(r"\r?\n\Z", "", text)
    value = text if form == "text" else parse_json(text) if form else _json_or_text(text)
    check_json(value, "the value")
    return value


def _json_or_text(text: str) -> Any:
    try:
        return parse_json(text)
    except InvalidInput as error:
        # Broken JSON must not be stored as a string that looks right when it is printed.
        if text.lstrip().startswith(("{", "[", '"')):
            raise InvalidInput(f"{error}; correct it, or put text in double quotes") from None
        return text


def _decoded(word: str) -> str:
    """Under an ASCII locale, as in cron, Python leaves the bytes of other letters undecoded."""
    try:
        return word.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise InvalidInput("it is not UTF-8; check the terminal's encoding") from None
