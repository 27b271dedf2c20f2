"""Reading a LangGraph store's items, which are named keys.

    langgraph.store.LABEL.LABEL..KEY -> {namespace, key, value, index?, vectors?, ttl?, at?}

Anyone may set a key under that prefix, so a value of another shape is passed over.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypedDict

from msgspec import DecodeError, Raw, defstruct

from logmem_projections.format.events import Scope
from logmem_projections.query.base import Now, Read
from logmem_projections.query.store_filters import compiled
from logmem_projections.rows import keys
from logmem_projections.rows.types import Entry, raw_unpacker, unpack_entry
from logmem_projections.storage.scans import Budget, Transaction, rows_under

# The texts that a path names in a value.
TextsAt = Callable[[Any, str], list[str]]


class SearchItems(Read[list[tuple[Entry, float]]]):
    """A ranked search, which search/ answers. With a `vector`, it goes by the items' own."""

    prefix: str
    namespace: tuple[str, ...]
    filter: dict[str, Any] | None
    limit: int
    query: str
    vector: list[float] | None


def is_item(entry: Entry, namespace: tuple[str, ...] = ()) -> bool:
    """Whether a named value is an item, in `namespace` or below it."""
    item = entry.value
    return (
        isinstance(item, dict)
        and isinstance(item.get("value"), dict)
        and isinstance(item.get("key"), str)
        and _is_names(item.get("namespace"))
        and _is_names(item.get("index", []))
        and tuple(item["namespace"][: len(namespace)]) == namespace
    )


def key_prefix(scope: Scope, prefix: str) -> bytes:
    return keys.tokens(scope).named + prefix.encode()[: keys.KEY_HEAD_BYTES]


class FindItems(Read[list[Entry]]):
    """The first `limit` items of `namespace` that pass the filter, in the order of their keys.

    It decodes only the fields that the filter names. Decoding whole entries takes several times
    as long for each item that fails.
    """

    prefix: str
    namespace: tuple[str, ...]
    filter: dict[str, Any] | None
    limit: int

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[Entry]:
        wanted = self.filter or {}
        test, peek = compiled(wanted), _peeker(tuple(wanted))
        # A row that lacks the bytes of a wanted string need not be decoded at all.
        strings = [each for each in wanted.values() if isinstance(each, str)]
        needle = max(strings, key=len, default="").encode(errors="ignore")
        found: list[Entry] = []
        for _, row in rows_under(txn, key_prefix(self.scope, self.prefix)) if self.limit else ():
            budget.spend(1)
            try:
                if wanted and (needle not in row or not test(peek(row).stored.value)):
                    continue
            except (DecodeError, UnicodeError):
                pass  # It is no item, or it is damaged. Decoding it whole tells which.
            entry = unpack_entry(row)
            if (entry.expires is None or entry.expires > now()) and is_item(entry, self.namespace):
                found.append(entry)
                if len(found) == self.limit:
                    break
        return found


def _is_names(names: object) -> bool:
    return isinstance(names, list) and all(isinstance(name, str) for name in names)


@lru_cache(maxsize=256)
def _peeker(fields: tuple[str, ...]) -> Callable[[bytes], Any]:
    named = TypedDict("named", dict.fromkeys(fields, Any), total=False)  # type: ignore[misc]
    stored = defstruct("Stored", [("value", named)], gc=False)
    row = defstruct("Row", [("key", Raw), ("stored", stored)], array_like=True, gc=False)
    return raw_unpacker(row)
