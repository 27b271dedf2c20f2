"""One cell to one checked value. CSV has only text, so each accepts its value spelled as text."""

import binascii
import re
from base64 import b64decode
from typing import Any

from logmem.transfer.json_stream import parse_json
from logmem_projections.errors import InvalidInput
from logmem_projections.format.values import (
    MAX_WEIGHT,
    check_json,
    check_metadata,
    check_name,
    is_number,
)

_DECIMAL = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_LARGEST_FLOAT32 = 3.4e38
# How a spreadsheet saves a number of twelve digits or more.
ROUNDED = re.compile(r"\d([.,]\d{1,6})?E\+[1-9]\d")


def name(value: object, what: str) -> str:
    """Numbers are common as ids, and pandas writes 7 as 7.0 in a column that has gaps."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    return check_name(str(value) if type(value) is int else value, what)


def number(value: Any, limit: float) -> float:
    if isinstance(value, str):
        value = value.strip().replace("\N{MINUS SIGN}", "-")
        if _THOUSANDS.fullmatch(value):
            raise InvalidInput(f"the comma in {value} may mark decimals or thousands; remove it")
        if _DECIMAL.fullmatch(value):
            value = float(value.replace(",", "."))
    if not is_number(value) or not abs(value) <= limit:
        raise InvalidInput(f"{value!r:.40} is not a number within ±{limit:g}")
    return float(value)


def weight(value: object) -> float:
    return number(value, MAX_WEIGHT)


class Numbers:
    """Reads the numbers of one file. Beside 1,5 the point in 1.200 may mark thousands."""

    def __init__(self) -> None:
        self._with_comma: str | None = None
        self._with_point: str | None = None

    def read(self, value: object, limit: float) -> float:
        found = number(value, limit)
        if isinstance(value, str):
            text = value.strip()
            if "," in text:
                self._with_comma = text
            elif _THOUSANDS.fullmatch(text.replace(".", ",").lstrip("\N{MINUS SIGN}")):
                self._with_point = text
            if (
                self._with_comma
                and self._with_point
                and text in (self._with_comma, self._with_point)
            ):
                raise InvalidInput(
                    f"beside {self._with_comma}, the point in {self._with_point} may mark "
                    "thousands; write the numbers of a file in one way"
                )
        return found


def embedded_json(value: object) -> Any:
    return parse_json(value) if isinstance(value, str) else value


def json_value(value: object, what: str) -> Any:
    check_json(value, what)
    return value


def metadata(value: object) -> dict[str, Any]:
    parsed: dict[str, Any] = embedded_json(value)
    check_metadata(parsed)
    return parsed


def vector(value: object) -> list[float]:
    parsed = embedded_json(value)
    if not isinstance(parsed, list) or not parsed:
        raise InvalidInput("a vector must be a list of numbers")
    return [number(each, _LARGEST_FLOAT32) for each in parsed]


def objects(value: object) -> list[dict[str, Any]]:
    parsed = embedded_json(value)
    if not isinstance(parsed, list) or not all(isinstance(each, dict) for each in parsed):
        raise InvalidInput("it must be a list of objects")
    return parsed


def binary(value: object) -> bytes:
    try:
        if isinstance(value, str):
            return b64decode(value, validate=True)
    except (binascii.Error, ValueError):
        pass
    raise InvalidInput("it is not base64 text")
