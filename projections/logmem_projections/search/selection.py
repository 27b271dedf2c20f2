"""Which matches a search may return, and what it returns for them."""

from collections.abc import Hashable
from datetime import datetime
from typing import Any, Generic, TypeVar

import numpy as np

from logmem_projections.fold.memories import is_alive
from logmem_projections.fold.versions import digest_of
from logmem_projections.query.facts import Current
from logmem_projections.query.filters import Filter
from logmem_projections.query.idle import has_idled
from logmem_projections.query.search import Search
from logmem_projections.rows.keys import micros
from logmem_projections.rows.types import Item, scope_of, unpack_item
from logmem_projections.search import fields
from logmem_projections.search.index import KIND, REDIRECTS, TIME, TRAITS, Index, name_code
from logmem_projections.search.segment import COUNT_BITS, Mask
from logmem_projections.storage.scans import Budget, Transaction

_T = TypeVar("_T")


class Selection(Generic[_T]):
    """`result` decides. The rest only spares it from reading rows that cannot pass."""

    # A condition on fields, of which `passes` is the test.
    where: dict[str, Any] | None = None
    # Whether a page should leave room for other conversations and for texts that differ.
    varied = False
    # Whether the query has many subjects, so that the page should reach many conversations.
    broad = False

    def result(self, core: Transaction, key: bytes) -> _T | None:
        raise NotImplementedError

    def identity(self, result: _T) -> Hashable:
        """Results with one identity count as one."""
        raise NotImplementedError

    def prefers(self, result: _T, other: _T) -> bool:
        """Whether `result` should stand for both, though `other` matched better."""
        return False

    def passes(self, row: bytes) -> bool:
        raise NotImplementedError

    def masks(self, index: Index) -> list[Mask]:
        masks = []
        for term in fields.needed_terms(self.where or {}):
            masks.append(np.zeros(index.size, np.bool_))
            masks[-1][np.frombuffer(index.postings_of(term), np.uint32) >> COUNT_BITS] = True
        return masks

    def allowed(self, index: Index, verdicts: Mask | None) -> Mask | None:
        """None if every document is."""
        masks = self.masks(index) + ([] if verdicts is None else [verdicts])
        if not masks:
            return None
        allowed: Mask = np.logical_and.reduce(masks)
        if index.traits & REDIRECTS:
            allowed |= index.column(TRAITS) & REDIRECTS > 0
        return allowed & index.live[: index.size]


class MemorySelection(Selection[Item]):
    varied = True

    def __init__(self, search: Search, now: datetime, *, broad: bool = False) -> None:
        self._search, self._now, self.broad = search, now, broad
        self.where = search.filter.where
        # Each key's valid version. A much repeated fact is dear to work out, so that is done once.
        self._versions: dict[bytes, Item | None] = {}

    def valid(self, core: Transaction, item: Item) -> Item | None:
        """What stands for a match. A superseded version's words lead to the valid one."""
        if not is_alive(item, self._now) or has_idled(core, item, self._now):
            return None
        if item.key is None:
            return item
        as_of, scope = self._search.filter.as_of, self._search.scope
        across = scope.conversation is None and scope.covers(scope_of(item))
        return Current(core, self._now, Budget(2**62), as_of, self._versions, across=across).of(
            item
        )

    def result(self, core: Transaction, key: bytes) -> Item | None:
        """Every match of a memory passes through here, and nowhere else."""
        search, row = self._search, core.get(key)
        item = None if row is None else self.valid(core, unpack_item(row))
        if item is None or not search.filter.admits(item):
            return None
        scope = scope_of(item)
        return item if search.scope.covers(scope) or scope in search.shared else None

    def identity(self, result: Item) -> Hashable:
        return (
            digest_of(result.content)
            if self._search.distinct
            else (result.partition, result.offset)
        )

    def prefers(self, result: Item, other: Item) -> bool:
        return (result.at, result.offset) > (other.at, other.offset)

    def passes(self, row: bytes) -> bool:
        return Filter(where=self.where).admits(unpack_item(row))

    def masks(self, index: Index) -> list[Mask]:
        wanted, masks = self._search.filter, super().masks(index)
        if wanted.kinds is not None:
            masks.append(_has_kind(index, wanted.kinds))
        if wanted.except_kinds:
            masks.append(~_has_kind(index, wanted.except_kinds))
        if wanted.keyed:
            masks.append(index.column(TRAITS) & REDIRECTS > 0)
        if wanted.as_of is not None:
            masks.append(index.column(TIME) <= micros(wanted.as_of))
        if wanted.since is not None:
            masks.append(index.column(TIME) >= micros(wanted.since))
        if wanted.until is not None:
            masks.append(index.column(TIME) < micros(wanted.until))
        return masks


def _has_kind(index: Index, kinds: tuple[str, ...]) -> Mask:
    codes = np.array([name_code(kind) for kind in kinds], np.int64)
    found: Mask = (index.column(KIND) == codes[:, None]).any(axis=0)
    return found
