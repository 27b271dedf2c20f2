"""A LangGraph store's items under one namespace, as a corpus."""

from base64 import b64decode
from collections.abc import Hashable
from contextlib import suppress
from datetime import datetime
from typing import Any, ClassVar

import numpy as np

from logmem_projections.fold import index_feed
from logmem_projections.fold.projector import Cursors
from logmem_projections.query.store_filters import compiled
from logmem_projections.query.store_items import SearchItems, TextsAt, is_item, key_prefix
from logmem_projections.rows import keys
from logmem_projections.rows.types import Entry, pack, unpack_entry
from logmem_projections.search import fields
from logmem_projections.search.corpus import Corpus, Stream, expiry, fingerprint
from logmem_projections.search.index import Document
from logmem_projections.search.passages import passages_of
from logmem_projections.search.selection import Selection
from logmem_projections.search.text import searched_text
from logmem_projections.storage.scans import Transaction

# How an item's own vectors are kept, in base 64.
FLOAT = "<f4"


class StoreItems(Corpus, frozen=True):
    """The items that one search can return, so no other namespace changes its scores."""

    prefix: str
    namespace: tuple[str, ...]
    texts_at: TextsAt
    written_by_the_embedder: ClassVar[bool] = True

    def identity(self) -> bytes:
        return pack((self.scope, self.languages, self.prefix, None, None))

    def streams(self, core: Transaction) -> list[Stream]:
        return [Stream(key_prefix(self.scope, self.prefix))]

    def changed(self, core: Transaction, seen: Cursors, cursors: Cursors) -> set[bytes] | None:
        prefix = key_prefix(self.scope, self.prefix)
        touched = index_feed.between(core, seen, cursors, prefix, keys.NAMED)
        return touched and {key for key in touched if key.startswith(prefix)}

    def document(self, key: bytes, row: bytes) -> Document | None:
        entry = unpack_entry(row)
        if not is_item(entry, self.namespace):
            return None
        # Equal matches come in the order of their keys' digests, which no process sees otherwise.
        columns = (fingerprint(row), 0, expiry(entry.expires), fingerprint(key), 0, 0, 0)
        terms = tuple(fields.held_terms(entry.value["value"]))
        return Document(key, self._text(entry.value), terms, columns)

    def passages(self, row: bytes) -> list[str]:
        entry = unpack_entry(row)
        return passages_of(self._text(entry.value)) if is_item(entry) else []

    def own_vectors(self, core: Transaction, key: bytes) -> list[Any]:
        if (row := core.get(key)) and is_item(entry := unpack_entry(row)):
            with suppress(ValueError, TypeError):  # Someone else wrote that field.
                packed = entry.value.get("vectors", ())
                vectors = np.array([np.frombuffer(b64decode(each), FLOAT) for each in packed])
                return list(vectors) if np.isfinite(vectors).all() else []
        return []

    def _text(self, item: dict[str, Any]) -> str:
        value, paths = item["value"], item.get("index", ["$"])
        return searched_text([value if p == "$" else self.texts_at(value, p) for p in paths])


class StoreSelection(Selection[Entry]):
    def __init__(self, search: SearchItems, now: datetime) -> None:
        self._namespace, self._now = search.namespace, now
        self._test = compiled(search.filter or {})
        self.where = search.filter

    def result(self, core: Transaction, key: bytes) -> Entry | None:
        if (row := core.get(key)) is None:
            return None
        entry = unpack_entry(row)
        return (
            entry if (not entry.expires or entry.expires > self._now) and self._has(entry) else None
        )

    def identity(self, result: Entry) -> Hashable:
        return result.key

    def passes(self, row: bytes) -> bool:
        return self._has(unpack_entry(row))

    def _has(self, entry: Entry) -> bool:
        return is_item(entry, self._namespace) and bool(self._test(entry.value["value"]))
