"""A store's items as named keys. One item is one key, so a put is one event.

    langgraph.store.LABEL.LABEL..KEY -> {namespace, key, value, index?, vectors?, ttl?, at?}

A label is never empty and has no dot, so a prefix matches whole labels only.
"""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from langgraph.store.base import ListNamespacesOp, MatchCondition

from logmem import Conflict, Entry, InvalidInput, Memory
from logmem.integrations.langgraph.filters import Test
from logmem.integrations.names import fitted, head

Namespace = tuple[str, ...]

_ROOT = "langgraph.store."
_LARGEST_PAGE = 1000


def address(namespace: Namespace, key: str) -> str:
    return fitted(f"{_prefix(namespace)}.{key}")


def written_at(entry: Entry) -> datetime:
    at = entry.value.get("at")
    return entry.at if at is None else datetime.fromisoformat(at)


async def find(
    mem: Memory, namespace: Namespace, test: Test | None, most: int | None
) -> list[Entry]:
    """The first `most` items that pass, in key order, reading little more than that takes."""
    whole = _prefix(namespace)
    prefix = head(whole)
    found: list[Entry] = []
    size = _LARGEST_PAGE if most is None else most if test is None else 4 * most
    after = None
    while most is None or len(found) < most:
        size = min(size, _LARGEST_PAGE)
        page = await _page(mem, prefix, after, size)
        passed = page if test is None else [e for e in page if test(e.value["value"])]
        if prefix != whole:
            passed = [e for e in passed if _namespace(e)[: len(namespace)] == namespace]
        found += passed
        if len(page) < size:
            break
        after, size = page[-1].key, 3 * size
    return found[:most]


async def namespaces(mem: Memory, op: ListNamespacesOp) -> list[Namespace]:
    """Reads one item of each namespace, however many it has."""
    conditions = op.match_conditions or ()
    prefix = head(_prefix(max(map(_fixed_start, conditions), key=len, default=())))
    found = set()
    after = None
    while page := await _page(mem, prefix, after, 1):
        namespace, after = _namespace(page[0]), page[0].key
        # "/" follows "." in key order, so each of these lies just past a run of keys.
        past = _prefix(namespace) + "/"
        if all(_matches(condition, namespace) for condition in conditions):
            found.add(shown := namespace[: op.max_depth])
            if len(shown) == op.max_depth:
                past = _prefix(shown)[:-1] + "/"
        if head(past) == past:
            after = max(after, past)
    return sorted(found)[op.offset : op.offset + op.limit]


async def refresh(mem: Memory, entry: Entry) -> None:
    """Restart an item's ttl, unless someone has written or deleted it since it was read."""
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


async def _page(mem: Memory, prefix: str, after: str | None, size: int) -> list[Entry]:
    # The first page has brought the projection level, so the others need not ask the log.
    return await mem.list_named(
        prefix, limit=size, after=after, consistency=None if after is None else "local"
    )


def _prefix(namespace: Sequence[str]) -> str:
    return f"{_ROOT}{'.'.join(namespace)}." if namespace else _ROOT


def _namespace(entry: Entry) -> Namespace:
    return tuple(entry.value["namespace"])


def _fixed_start(condition: MatchCondition) -> Namespace:
    if condition.match_type not in ("prefix", "suffix"):
        raise InvalidInput(f'match_type must be "prefix" or "suffix", not {condition.match_type!r}')
    path = (*condition.path, "*")
    return path[: path.index("*")] if condition.match_type == "prefix" else ()


def _matches(condition: MatchCondition, namespace: Namespace) -> bool:
    path, step = condition.path, 1 if condition.match_type == "prefix" else -1
    pairs = zip(path[::step], namespace[::step], strict=False)
    return len(namespace) >= len(path) and all(wanted in ("*", label) for wanted, label in pairs)
