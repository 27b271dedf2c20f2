"""Events to rows that `import` reads back without loss."""

import csv
import io
from base64 import b64encode
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from typing import Any, Literal, TextIO, cast

from logmem import Memory
from logmem.admin.dump import dump
from logmem.api.scoped import backend_of, scope_of_handle
from logmem.transfer.columns import COLUMNS_OF, HISTORY, MARKER, RECEIPT, SCOPE_FIELDS, TOKEN
from logmem.transfer.escapes import guard_cell, json_text
from logmem.transfer.readable import readable_cell
from logmem_projections.errors import InvalidInput
from logmem_projections.format.events import Cited, Improved, Remembered, Retired, Set, Source
from logmem_projections.query.export import Content
from logmem_projections.query.store_wide import Tokens

ExportFormat = Literal["jsonl", "csv"]

_CSV_COLUMNS = [
    *(MARKER, "id", *SCOPE_FIELDS, "at", "kind", "content", "content_json", "content_base64"),
    *("metadata", "expires", "vector", "feedback_id", "weight", "note"),
    *("key", "value", "value_json", "value_base64", "sources", "giver"),
]


async def export_to(
    memory: Memory,
    out: TextIO,
    format: ExportFormat = "jsonl",
    *,
    history: bool = False,
    progress: Callable[[int], None] | None = None,
) -> int:
    """Write all that is held in a scope, and return the number of rows.

    `history` adds each change that the log still has to the named keys that are alive.
    """
    is_binary = isinstance(out, io.RawIOBase | io.BufferedIOBase)
    if is_binary or not hasattr(out, "write") or getattr(out, "closed", False):
        raise InvalidInput('out must be an open text file, such as open(path, "w", newline="")')
    write, rows = _row_writer(out, format), 0
    async with aclosing(exported_rows(memory, typed=format == "jsonl", history=history)) as found:
        async for row in found:
            write(row)
            rows += 1
            if progress:
                progress(rows)
    return rows


async def exported_rows(
    memory: Memory, *, typed: bool, history: bool
) -> AsyncGenerator[dict[str, Any], None]:
    # Closed here and now, since it holds files that must not outlive the store.
    async with aclosing(cast(AsyncGenerator[Content, None], dump(memory))) as events:
        async for event in events:
            readable = (
                await readable_cell(memory, event) if typed and isinstance(event, Set) else {}
            )
            yield row_of(event, typed=typed) | readable
    async for row in _receipts_and_tokens(memory):
        value = payload_cell("value", row.pop("value"), typed=typed)
        yield {name: cell for name, cell in row.items() if cell is not None} | value
    if history:
        async for change in memory.watch("start", follow=False):
            if change.key is not None and change.data:
                cells = {name: getattr(change, name) for name in (*SCOPE_FIELDS, "key")}
                cells |= {"at": change.time.isoformat(), "kind": change.type}
                cells |= payload_cell("value", change.to_dict()["data"], typed=typed)
                yield {MARKER: HISTORY} | {n: cell for n, cell in cells.items() if cell is not None}


async def _receipts_and_tokens(memory: Memory) -> AsyncIterator[dict[str, Any]]:
    for each in reversed(await memory.list_receipts(limit=None)):
        owner = {name: getattr(each, name) for name in SCOPE_FIELDS}
        names = {name: value for name, value in owner.items() if value is not None}
        if receipt := await memory.scope(**names).receipt(each.id, consistency="local"):
            value = {"query": each.query, "items": [item.id for item in receipt.items]}
            yield {
                MARKER: RECEIPT,
                "id": each.id,
                **owner,
                "at": each.at.isoformat(),
                "value": value,
            }
    for grant in await backend_of(memory).read(Tokens(scope_of_handle(memory)), None):
        owner = {name: getattr(grant.scope, name) for name in SCOPE_FIELDS}
        times = {
            "at": grant.created.isoformat(),
            "expires": grant.expires and grant.expires.isoformat(),
        }
        allows = {"rights": grant.rights, "name": grant.name}
        yield {MARKER: TOKEN, "id": grant.id, **owner, **times, "value": allows}


def _row_writer(out: TextIO, format: ExportFormat) -> Callable[[dict[str, Any]], object]:
    if format == "jsonl":
        return lambda row: out.write(json_text(row) + "\n")
    if format != "csv":
        raise InvalidInput("the format must be jsonl or csv")
    # Quoting every cell keeps it whole where a spreadsheet splits at semicolons as well.
    table = csv.DictWriter(out, _CSV_COLUMNS, restval=None, quoting=csv.QUOTE_ALL)
    out.write("\ufeff")  # Without the mark, Excel does not take the file as UTF-8.
    table.writeheader()
    return lambda row: table.writerow(
        {
            name: guard_cell(cell if isinstance(cell, str) else json_text(cell))
            for name, cell in row.items()
        }
    )


def payload_cell(field: str, value: Any, *, typed: bool = True) -> dict[str, Any]:
    """Bytes, and values that a cell would not give back as they are, get a column of their own."""
    if isinstance(value, bytes):
        return {f"{field}_base64": b64encode(value).decode()}
    if isinstance(value, str) or (typed and value is not None):
        return {field: value}
    return {f"{field}_json": json_text(value)}


def row_of(event: Content, *, typed: bool = True) -> dict[str, Any]:
    cells: dict[str, Any]
    match event:
        case Remembered():
            content = event.content if event.binary is None else event.binary
            what, cells = "memory", payload_cell("content", content, typed=typed)
        case Retired():
            what, cells = "retirement", {}
        case Cited():
            what, cells = "link", {}
        case Improved():
            what, cells = "feedback", {}
        case Set():
            value = event.value if event.binary is None else event.binary
            what, cells = "state", payload_cell("value", value, typed=typed)
    cells |= {name: getattr(event.scope, name) for name in SCOPE_FIELDS}
    cells["at"] = (getattr(event, "at", None) or event.time).isoformat()
    if expires := getattr(event, "expires", None):
        cells["expires"] = expires.isoformat()
    for name in (
        "id",
        "kind",
        "metadata",
        "vector",
        "feedback_id",
        "weight",
        "note",
        "key",
        "giver",
    ):
        cells[name] = getattr(event, name, None)
    if isinstance(event, Remembered | Retired | Cited) and event.sources:
        cells["sources"] = [*map(_source_cell, event.sources)]
    filled = {name: cells[name] for name in COLUMNS_OF[what] if cells.get(name) is not None}
    return {MARKER: what, **filled}


def _source_cell(source: Source) -> dict[str, str]:
    """Without its offset, which means nothing in another log."""
    cell = {"id": source.id, "kind": source.kind}
    cell |= {name: getattr(source.scope, name) for name in SCOPE_FIELDS}
    return {name: value for name, value in cell.items() if value is not None}
