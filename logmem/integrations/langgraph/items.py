"""A store's items as named keys. One item is one key, so a put is one event.

    langgraph.store.LABEL.LABEL..KEY -> {namespace, key, value, index?, vectors?, ttl?, at?}

A label is never empty and has no dot, so a prefix matches whole labels only.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, TypedDict

from langgraph.store.base import ListNamespacesOp, MatchCondition
from msgspec import Raw, defstruct

from logmem import Conflict, Entry, InvalidInput, Memory
from logmem.integrations.langgraph.filters import compiled
from logmem.integrations.names import fitted, head
from logmem_projections.format.values import check_json
from logmem_projections.rows.keys import KEY_HEAD_BYTES
from logmem_projections.rows.types import unpack_entry, unpacker
from logmem_projections.storage.scans import Budget, Transaction, rows_under

Namespace = tuple[str, ...]

_ROOT = "langgraph.store."


def address(namespace: Namespace, key: str) -> str:
    return fitted(f"{_prefix(namespace)}.{key}")


def written_at(entry: Entry) -> datetime:
    at = entry.value.get("at")
    return entry.at if at is None else datetime.fromisoformat(at)


async def find(
    mem: Memory, namespace: Namespace, wanted: Mapping[str, Any] | None, most: int | None
) -> list[Entry]:
    """The first `most` items that pass the filter, in the order of their stored keys.

    This reads rows itself, to decode only the fields that the filter names. Going through
    `list_named` takes several times as long for each item that fails.
    """
    engine, whole = mem._engine, _prefix(namespace)
    test = compiled(wanted) if wanted else None
    peek = _peeker(tuple(wanted or ()))
    # A row that lacks the bytes of a wanted string need not be decoded at all.
    strings = [each for each in (wanted or {}).values() if isinstance(each, str)]
    needle = max(strings, key=len, default="").encode(errors="ignore")
    check_json(list(namespace), "namespace")
    start = mem._key_prefix + whole.encode()[:KEY_HEAD_BYTES]
    is_exact = len(whole.encode()) <= KEY_HEAD_BYTES

    def scan(txn: Transaction, budget: Budget) -> list[Entry]:
        found: list[Entry] = []
        for _, row in rows_under(txn, start):
            budget.spend(1)
            if (needle and row.find(needle) < 0) or (test and not test(peek(row).stored.value)):
                continue
            entry = unpack_entry(row)
            if (entry.expires is None or entry.expires > engine.now()) and (
                is_exact or _namespace(entry)[: len(namespace)] == namespace
            ):
                found.append(entry)
                if len(found) == most:
                    break
        return found

    return [] if most == 0 else await engine.read(scan, None)


async def namespaces(mem: Memory, op: ListNamespacesOp) -> list[Namespace]:
    """Reads one item of each namespace, however many it has."""
    conditions = op.match_conditions or ()
    prefix = head(_prefix(max(map(_fixed_start, conditions), key=len, default=())))
    found = set()
    page = await mem.list_named(prefix, limit=1)
    while page:
        namespace, after = _namespace(page[0]), page[0].key
        # "/" follows "." in key order, so each of these lies just past a run of keys.
        past = _prefix(namespace) + "/"
        if all(_matches(condition, namespace) for condition in conditions):
            found.add(shown := namespace[: op.max_depth])
            if len(shown) == op.max_depth:
                past = _prefix(shown)[:-1] + "/"
        if head(past) == past:
            after = max(after, past)
        # The first read brought the projection level, so the others need not ask the log.
        page = await mem.list_named(prefix, limit=1, after=after, consistency="local")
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


@lru_cache(maxsize=256)
def _peeker(fields: tuple[str, ...]) -> Callable[[bytes], Any]:
    named = TypedDict("named", dict.fromkeys(fields, Any), total=False)  # type: ignore[misc]
    stored = defstruct("Stored", [("value", named)], gc=False)
    return unpacker(defstruct("Row", [("key", Raw), ("stored", stored)], array_like=True, gc=False))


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
