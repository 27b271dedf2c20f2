"""LangGraph's long-term store. Embedding is done by the caller, and the rest by the handle."""

import asyncio
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any

from langgraph.store.base import (
    BaseStore,
    Embeddings,
    GetOp,
    IndexConfig,
    Item,
    ListNamespacesOp,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    TTLConfig,
    ensure_embeddings,
    validate_op_namespace,
)

from logmem import Entry, InvalidInput, Memory
from logmem.api.arguments import checked_size, expiry
from logmem.api.calls import for_each
from logmem.integrations.bridge import Bridge, Handle
from logmem.integrations.langgraph import items, ranking
from logmem_projections.format.values import MAX_DEPTH, check_json, is_number

_Vector = Sequence[float]


class LogmemStore(BaseStore):
    """`index` and `ttl` are as for LangGraph's own stores.

    Without `index`, a query goes by the handle's embedder, or by keywords if it has none.
    """

    supports_ttl = True

    def __init__(
        self, memory: Handle, *, index: IndexConfig | None = None, ttl: TTLConfig | None = None
    ) -> None:
        self._bridge = Bridge(memory)
        self.ttl_config = ttl
        self.index_config = index
        embed = (index or {}).get("embed") or self._bridge.embedder
        self.embeddings: Embeddings | None = ensure_embeddings(embed) if embed else None
        self._fields = (index or {}).get("fields") or ["$"]

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        batch = _Batch(ops, self._fields, embeds=self.embeddings is not None)
        if (model := self.embeddings) is not None:
            if hasattr(model, "afunc"):  # It has no blocking form.
                self._bridge.block(lambda _: batch.embed(model))
            else:
                texts = batch.texts()
                batch.attach(model.embed_documents(texts) if texts else [])
                batch.queries = {query: model.embed_query(query) for query in batch.queries}
        return self._bridge.block(batch.run)

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        batch = _Batch(ops, self._fields, embeds=self.embeddings is not None)
        if self.embeddings is not None:
            await batch.embed(self.embeddings)
        return await self._bridge.run(batch.run)


class _Batch:
    """Checked before anything is written. Reads see the store as it was, and the last put wins."""

    def __init__(self, ops: Iterable[Op], fields: list[str], *, embeds: bool) -> None:
        self._ops = list(ops)
        self._rows: dict[str, dict[str, Any] | None] = {}
        self._embedded: list[tuple[dict[str, Any], str]] = []
        self.queries: dict[str, _Vector] = {}
        for op in self._ops:
            validate_op_namespace(op)
            if isinstance(op, PutOp):
                self._rows[items.address(op.namespace, op.key)] = _row(op, fields)
            elif isinstance(op, SearchOp | ListNamespacesOp):
                checked_size(op.limit, "limit")
                checked_size(op.offset, "offset")
                if embeds and isinstance(op, SearchOp) and op.query:
                    self.queries[op.query] = ()
            elif not isinstance(op, GetOp):
                raise InvalidInput(f"a batch holds store operations, not {type(op).__name__}")
        for row in filter(None, self._rows.values()) if embeds else ():
            found = ranking.texts_at(row["value"], row.get("index", ["$"]))
            self._embedded += [(row, text) for text in found]

    def texts(self) -> list[str]:
        return [text for _, text in self._embedded]

    def attach(self, vectors: Sequence[_Vector]) -> None:
        if len(vectors) != len(self._embedded):
            raise InvalidInput(
                f"the embedder gave {len(vectors)} vectors for {len(self._embedded)} texts; "
                "it must return one for each"
            )
        for (row, _), vector in zip(self._embedded, vectors, strict=True):
            row.setdefault("vectors", []).append(ranking.packed(vector))

    async def embed(self, model: Embeddings) -> None:
        if self._embedded:
            self.attach(await model.aembed_documents(self.texts()))
        for query in self.queries:
            self.queries[query] = await model.aembed_query(query)

    async def run(self, mem: Memory) -> list[Result]:
        results: list[Result] = []
        expiring: dict[str, Entry] = {}
        for op in self._ops:
            if isinstance(op, PutOp):
                results.append(None)
                continue
            if isinstance(op, ListNamespacesOp):
                results.append(await items.namespaces(mem, op))
                continue
            if isinstance(op, GetOp):
                entry = await items.fetch(mem, op.namespace, op.key)
                results.append(None if entry is None else _item(entry))
                read = [entry] if entry else []
            else:
                scored = await self._search(mem, op)
                results.append([_search_item(entry, score) for entry, score in scored])
                read = [entry for entry, _ in scored]
            for entry in read if op.refresh_ttl else ():
                if "ttl" in entry.value:
                    expiring[entry.key] = entry
        if expiring:
            await for_each(partial(items.refresh, mem), list(expiring.values()))
        if len(self._rows) == 1:
            await items.write(mem, *self._rows.popitem())
        elif self._rows:
            await for_each(lambda put: items.write(mem, *put), list(self._rows.items()))
        return results

    async def _search(self, mem: Memory, op: SearchOp) -> list[tuple[Entry, float | None]]:
        namespace, end = tuple(op.namespace_prefix), op.offset + op.limit
        found = await items.find(mem, namespace, op.filter, sys.maxsize if op.query else end)
        if not op.query:
            return [(entry, None) for entry in found[op.offset :]]
        rows = [entry.value for entry in found]
        if op.query in self.queries:
            scores = await asyncio.to_thread(ranking.by_meaning, self.queries[op.query], rows)
        else:
            scores = await asyncio.to_thread(ranking.by_keywords, op.query, rows)
        scored = zip(found, scores, strict=True)
        return sorted(scored, key=lambda pair: (pair[1] is None, -(pair[1] or 0)))[op.offset : end]


def _row(op: PutOp, fields: list[str]) -> dict[str, Any] | None:
    place = {"namespace": list(op.namespace), "key": op.key}
    check_json(place, "item")
    if op.value is None:
        return None
    if not isinstance(op.value, Mapping):
        raise InvalidInput(f"value must be a dict, not {type(op.value).__name__}")
    row: dict[str, Any] = {**place, "value": dict(op.value)}
    check_json(row["value"], "value", MAX_DEPTH - 1)
    if (paths := fields if op.index is None else list(op.index or ())) != ["$"]:
        row["index"] = paths
    if op.ttl is not None:
        try:
            expiry(datetime.now(UTC), 60 * op.ttl if is_number(op.ttl) else 0)
        except InvalidInput:
            raise InvalidInput(
                f"ttl must be a positive number of minutes that ends by the year 9999, "
                f"not {op.ttl!r:.60}"
            ) from None
        row["ttl"] = op.ttl
    return row


def _item(entry: Entry) -> Item:
    row, at = entry.value, items.written_at(entry)
    return Item(
        value=row["value"], key=row["key"], namespace=row["namespace"], created_at=at, updated_at=at
    )


def _search_item(entry: Entry, score: float | None) -> SearchItem:
    row, at = entry.value, items.written_at(entry)
    return SearchItem(row["namespace"], row["key"], row["value"], at, at, score)
