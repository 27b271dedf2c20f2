"""A store's items as named keys. One item is one key, so a put is one event.

The core's query/store_items.py gives their shape. A label is never empty and has no dot, so a
prefix matches whole labels only.
"""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from langgraph.store.base import ListNamespacesOp, MatchCondition

from logmem import Conflict, Entry, InvalidInput, Memory
from logmem.api.scoped import backend_of, scope_of_handle
from logmem.integrations.names import fitted, head
from logmem_projections.format.values import check_json
from logmem_projections.query.store_items import FindItems, SearchItems, is_item

Namespace = tuple[str, ...]

_ROOT = "langgraph.store."


def address(namespace: Namespace, key: str) -> str:
    return fitted(f"{_prefix(namespace)}.{key}")


def written_at(entry: Entry) -> datetime:
    at = entry.value.get("at")
    return entry.at if at is None else datetime.fromisoformat(at)


async def fetch(mem: Memory, namespace: Namespace, key: str) -> Entry | None:
    entry = await mem.fetch_entry(address(namespace, key))
    return entry if entry and is_item(entry) else None


async def find(
    mem: Memory, namespace: Namespace, wanted: dict[str, Any] | None, most: int
) -> list[Entry]:
    """The first `most` items that pass the filter, in the order of their stored keys."""
    check_json(list(namespace), "namespace")
    read = FindItems(scope_of_handle(mem), _prefix(namespace), namespace, wanted, most)
    return await backend_of(mem).read(read, None)


async def search(
    mem: Memory,
    namespace: Namespace,
    wanted: dict[str, Any] | None,
    most: int,
    query: str,
    vector: Sequence[float] | None,
) -> list[tuple[Entry, float | None]]:
    """The best `most` items. Those that do not match follow with no score, as LangGraph's do."""
    check_json(list(namespace), "namespace")
    scope, prefix = scope_of_handle(mem), _prefix(namespace)
    numbers = None if vector is None else [*map(float, vector)]
    asked = SearchItems(scope, prefix, namespace, wanted, most, query, numbers)
    found: list[tuple[Entry, float | None]] = []
    found += await backend_of(mem).read(asked, None) if most else []
    if len(found) < most:
        ranked = {entry.key for entry, _ in found}
        others = await find(mem, namespace, wanted, most)
        found += [(entry, None) for entry in others if entry.key not in ranked]
    return found[:most]


async def namespaces(mem: Memory, op: ListNamespacesOp) -> list[Namespace]:
    """Reads one item of each namespace, however many it has."""
    conditions = op.match_conditions or ()
    prefix = head(_prefix(max(map(_fixed_start, conditions), key=len, default=())))
    found = set()
    page = await mem.list_named(prefix, limit=1)
    while page:
        after = page[0].key
        if is_item(page[0]):
            namespace = tuple(page[0].value["namespace"])
            # "/" follows "." in key order, so each of these lies just past a run of keys.
            past = _prefix(namespace) + "/"
            if all(_matches(condition, namespace) for condition in conditions):
                found.add(shown := namespace[: op.max_depth])
                if len(shown) == op.max_depth:
                    past = _prefix(shown)[:-1] + "/"
            if head(past) == past:
                after = max(after, past)
        # The first read had the projection catch up, so the others need not ask the log.
        page = await mem.list_named(prefix, limit=1, after=after, consistency="local")
    return sorted(found)[op.offset : op.offset + op.limit]


async def refresh(mem: Memory, entry: Entry) -> None:
    """Restart an item's ttl, unless someone has written or deleted it since it was read."""
    if backend_of(mem).frozen_at:
        return  # In a past store, time stands still.
    patch = {"at": written_at(entry).isoformat()}
    with suppress(Conflict):
        await mem.update_named(
            entry.key, patch, if_version=entry.version, ttl=60 * entry.value["ttl"]
        )


async def write(mem: Memory, name: str, row: dict[str, Any] | None) -> None:
    if row is None:
        await mem.forget_named(name)
    else:
        await mem.set_named(name, row, ttl=60 * row["ttl"] if "ttl" in row else None)


def _prefix(namespace: Sequence[str]) -> str:
    return f"{_ROOT}{'.'.join(namespace)}." if namespace else _ROOT


def _fixed_start(condition: MatchCondition) -> Namespace:
    if condition.match_type not in ("prefix", "suffix"):
        raise InvalidInput(f'match_type must be "prefix" or "suffix", not {condition.match_type!r}')
    path = (*condition.path, "*")
    return path[: path.index("*")] if condition.match_type == "prefix" else ()


def _matches(condition: MatchCondition, namespace: Namespace) -> bool:
    path, step = condition.path, 1 if condition.match_type == "prefix" else -1
    pairs = zip(path[::step], namespace[::step], strict=False)
    return len(namespace) >= len(path) and all(wanted in ("*", label) for wanted, label in pairs)
