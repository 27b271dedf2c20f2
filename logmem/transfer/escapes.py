"""Keeps stored text from acting as a command to a terminal or a formula in a spreadsheet."""

import json
import re
from contextlib import suppress

from logmem_projections.format.codec import encode_json

# What JSON leaves bare: delete, C1 controls, line separators and changes of text direction.
_BEYOND_JSON = "\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069"
_UNESCAPED = re.compile(f"[{_BEYOND_JSON}]")
_CONTROL = re.compile(f"[\x00-\x08\x0b-\x1f{_BEYOND_JSON}\ud800-\udfff]")
_FORMULA_START = re.compile(r"[\s=+\-@'＝＋－＠]")


def json_text(value: object) -> str:
    """One line of JSON without a control character."""
    return _UNESCAPED.sub(lambda found: f"\\u{ord(found[0]):04x}", encode_json(value).decode())


def visible(text: str) -> str:
    """Spell out each control character, except for tab and line feed."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def guard_cell(text: str) -> str:
    """A leading apostrophe makes a spreadsheet take the cell as text.

    Text that a cell cannot hold follows the apostrophe as a JSON string.
    """
    if not text or _CONTROL.search(text):
        return "'" + json_text(text)
    return "'" + text if _FORMULA_START.match(text) else text


def unguard_cell(cell: str) -> str:
    if cell.startswith("'\""):
        with suppress(ValueError):
            return str(json.loads(cell[1:]))
    return cell[1:] if cell.startswith("'") and _FORMULA_START.match(cell, 1) else cell
