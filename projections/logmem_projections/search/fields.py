"""Terms for the fields of a memory's metadata, so that a filter need not read every match.

They only narrow: whatever passes a filter has all of its terms, and the filter itself decides.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from zlib import crc32

from logmem_projections.search.terms import FIELD

# A field must be present to pass one of these.
_NEED_THE_FIELD = frozenset({"$gt", "$gte", "$lt", "$lte", "$contains"})
_is_number = re.compile(r"-?[0-9]{1,15}(?:\.[0-9]{1,15})?").fullmatch


def held_terms(fields: Mapping[str, Any], parent: str = "") -> Iterator[str]:
    for name, value in fields.items():
        path = parent + name
        yield _term(path, "")
        if isinstance(value, dict):
            yield from held_terms(value, path + ".")
        elif isinstance(value, str | int | float):
            yield _value_term(path, value)


def needed_terms(wanted: Mapping[str, Any], parent: str = "") -> Iterator[str]:
    for name, value in wanted.items():
        path = parent + name
        # An operator, or a path that may lead into a list.
        if name.startswith("$") or any(map(str.isdigit, name.split("."))):
            if name in _NEED_THE_FIELD and parent:
                yield _term(parent[:-1], "")
        elif isinstance(value, dict):
            yield from needed_terms(value, path + ".")
        elif isinstance(value, str | int | float):
            yield _value_term(path, value)


def _value_term(path: str, value: str | float) -> str:
    # A number kept as text must reach the filter, which warns of that.
    if isinstance(value, str) and _is_number(value):
        value = float(value)
    # Numbers that are equal have one hash, in every process.
    return _term(path, f"={value}" if isinstance(value, str) else f"#{hash(value)}")


def _term(path: str, value: str) -> str:
    return f"{FIELD}{crc32((path + value).encode(errors='replace')):x}"
