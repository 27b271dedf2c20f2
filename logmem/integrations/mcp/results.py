"""What tools return, kept within a budget so that no result floods a model's context."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, TypeAlias

from logmem import Entry, Item
from logmem.api.sessions.tokens import estimate
from logmem.transfer.escapes import json_text
from logmem.transfer.exporting import payload_cell

Reply: TypeAlias = dict[str, Any]

# The fields of an item that a model has use for. It is sent only those that are not empty.
_SHOWN = (
    *("id", "at", "key", "kind", "metadata", "user", "agent", "conversation"),
    *("feedback", "score", "valid_until"),
)
# Less than this says too little to be worth returning.
_SMALLEST_SHARE = 150
_MOST_CHARACTERS_IN_A_TOKEN = 16


def memories(items: Sequence[Item], budget: int) -> Reply:
    """In order. A long one gives its matching passage, so that it cannot crowd out the rest."""
    rows: list[Reply] = []
    for index, item in enumerate(items):
        row = memory(item, max(budget // (len(items) - index), _SMALLEST_SHARE), item.passage)
        if (budget := budget - _size(row)) < 0 and rows:
            return {"memories": rows, "left_out": len(items) - index}
        rows.append(row)
    return {"memories": rows}


def memory(item: Item, budget: int, passage: str | None = None, start: int = 0) -> Reply:
    whole = item.to_dict()
    row = {name: whole[name] for name in _SHOWN if whole[name]}
    if _size(row, budget) > budget // 2:
        row.pop("metadata", None)
    return _with(row, "content", item.content, budget, passage, start)


def entries(found: Sequence[Entry], budget: int) -> Reply:
    rows: list[Reply] = []
    for index, each in enumerate(found):
        row = entry(each, max(budget // (len(found) - index), _SMALLEST_SHARE))
        if (budget := budget - _size(row)) < 0 and rows:
            return {"entries": rows, "next_after": found[index - 1].key}
        rows.append(row)
    return {"entries": rows}


def entry(found: Entry, budget: int, start: int = 0) -> Reply:
    row = {"key": found.key, "version": found.version, "at": found.at.isoformat()}
    if found.value is None:
        return row | {"value": None}
    return _with(row, "value", found.value, budget, None, start)


def _with(
    row: Reply, field: str, value: Any, budget: int, passage: str | None, start: int
) -> Reply:
    """A part of a JSON value is not one, so it goes as text under another name."""
    [(name, cell)] = payload_cell(field, value).items()
    if not start and _size(row | {name: cell}, budget) <= budget:
        return row | {name: cell}
    whole = cell if isinstance(cell, str) else json_text(cell)
    row = row | {"truncated": True, "length": len(whole)}
    text = (passage or whole)[start : start + budget * _MOST_CHARACTERS_IN_A_TOKEN]
    room = max(budget - _size(row) - 16, _SMALLEST_SHARE // 3)
    part = text[: bisect_right(range(1, len(text) + 1), room, key=lambda n: _size(text[:n]))]
    if not passage and start + len(part) < len(whole):
        row["next_start"] = start + len(part)
    return row | {name if isinstance(cell, str) else f"{field}_text": part}


def _size(value: object, enough: int | None = None) -> int:
    """Counting stops once it is surely past `enough`."""
    text = json_text(value)
    return estimate(text if enough is None else text[: (enough + 1) * _MOST_CHARACTERS_IN_A_TOKEN])
