"""LangGraph's long-term store. An `index`'s embedder runs here, and the rest on the handle."""

from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, date, datetime, time
from typing import Any
from uuid import UUID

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
    get_text_at_path,
    validate_op_namespace,
)

from logmem import Entry, InvalidInput, Memory
from logmem.api.arguments import checked_size, expiry
from logmem.api.calls import for_each
from logmem.integrations.bridge import Bridge, Handle
from logmem.integrations.langgraph import items
from logmem.integrations.langgraph.store_users import Users
from logmem.search.matrix import unit_vectors
from logmem_projections.format.values import MAX_DEPTH, check_json, is_number
from logmem_projections.query.store_filters import compiled
from logmem_projections.search.store_corpus import FLOAT

_Vector = Sequence[float]


class LogmemStore(BaseStore):
    """`index` and `ttl` are as for LangGraph's own stores.

    Without an `embed` in `index`, a query is ranked as `recall` ranks: by keywords, and by the
    handle's embedder if it has one. One store can serve all users, each in their own scope:
    `user_key` names the user's entry in the run's config, or `user_label` says which label of a
    namespace is the user.
    """

    supports_ttl = True

    def __init__(
        self,
        memory: Handle,
        *,
        index: IndexConfig | None = None,
        ttl: TTLConfig | None = None,
        user_key: str | None = None,
        user_label: int | None = None,
    ) -> None:
        self._bridge = Bridge(memory)
        self._users = Users(user_key, user_label)
        self.ttl_config = ttl
        self.index_config = index
        embed = (index or {}).get("embed")
        self.embeddings: Embeddings | None = ensure_embeddings(embed) if embed else None
        self._fields = (index or {}).get("fields") or ["$"]

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        batch = _Batch(ops, self._fields, self._users, embeds=self.embeddings is not None)
        if (model := self.embeddings) is not None:
            if hasattr(model, "afunc"):  # It has no blocking form.
                self._bridge.block(lambda _: batch.embed(model))
            else:
                texts = batch.texts()
                batch.attach(model.embed_documents(texts) if texts else [])
                batch.queries = {query: model.embed_query(query) for query in batch.queries}
        return self._bridge.block(batch.run)

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        batch = _Batch(ops, self._fields, self._users, embeds=self.embeddings is not None)
        if self.embeddings is not None:
            await batch.embed(self.embeddings)
        return await self._bridge.run(batch.run)


class _Batch:
    """Checked before anything is written. Reads see the store as it was, and the last put wins."""

    def __init__(self, ops: Iterable[Op], fields: list[str], users: Users, *, embeds: bool) -> None:
        self._ops = list(ops)
        self._users: list[str | None] = []
        self._rows: dict[tuple[str | None, str], dict[str, Any] | None] = {}
        self._embedded: list[tuple[dict[str, Any], str]] = []
        self.queries: dict[str, _Vector] = {}
        for op in self._ops:
            validate_op_namespace(op)
            if not isinstance(op, GetOp | PutOp | SearchOp | ListNamespacesOp):
                raise InvalidInput(f"a batch holds store operations, not {type(op).__name__}")
            self._users.append(user := users.of(op))
            if isinstance(op, PutOp):
                self._rows[user, items.address(op.namespace, op.key)] = _row(op, fields)
            elif isinstance(op, SearchOp | ListNamespacesOp):
                checked_size(op.limit, "limit")
                checked_size(op.offset, "offset")
                if embeds and isinstance(op, SearchOp) and op.query:
                    self.queries[op.query] = ()
        for row in filter(None, self._rows.values()) if embeds else ():
            for path in row.get("index", ["$"]):
                self._embedded += [(row, text) for text in get_text_at_path(row["value"], path)]

    def texts(self) -> list[str]:
        return [text for _, text in self._embedded]

    def attach(self, vectors: Sequence[_Vector]) -> None:
        if len(vectors) != len(self._embedded):
            raise InvalidInput(
                f"the embedder gave {len(vectors)} vectors for {len(self._embedded)} texts; "
                "it must return one for each"
            )
        for (row, _), vector in zip(self._embedded, vectors, strict=True):
            row.setdefault("vectors", []).append(_packed(vector))

    async def embed(self, model: Embeddings) -> None:
        if self._embedded:
            self.attach(await model.aembed_documents(self.texts()))
        for query in self.queries:
            self.queries[query] = await model.aembed_query(query)

    async def run(self, whole: Memory) -> list[Result]:
        scopes = {u: whole if u is None else whole.scope(user=u) for u in set(self._users)}
        results: list[Result] = []
        expiring: dict[tuple[Memory, str], Entry] = {}
        for op, mem in zip(self._ops, map(scopes.__getitem__, self._users), strict=True):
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
                    expiring[mem, entry.key] = entry
        if expiring:
            await for_each(lambda at: items.refresh(at[0], expiring[at]), list(expiring))
        puts = [(scopes[user], name, row) for (user, name), row in self._rows.items()]
        if len(puts) == 1:
            await items.write(*puts[0])
        elif puts:
            await for_each(lambda put: items.write(*put), puts)
        return results

    async def _search(self, mem: Memory, op: SearchOp) -> list[tuple[Entry, float | None]]:
        namespace, end = tuple(op.namespace_prefix), op.offset + op.limit
        wanted = _plain(op.filter or None)
        compiled(wanted or {})  # A bad filter is refused even where there is nothing to test.
        if op.query:
            vector = self.queries.get(op.query)
            return (await items.search(mem, namespace, wanted, end, op.query, vector))[op.offset :]
        return [(e, None) for e in (await items.find(mem, namespace, wanted, end))[op.offset :]]


def _plain(value: Any, outer: tuple[int, ...] = ()) -> Any:
    """With times and UUIDs as text, which is how LangGraph's SQLite store keeps them."""
    if isinstance(value, date | time):
        return value.isoformat()
    if id(value) in outer or len(outer) > MAX_DEPTH:
        return value  # It will be refused as nested too deeply.
    if isinstance(value, Mapping):
        return {name: _plain(member, (*outer, id(value))) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(member, (*outer, id(value))) for member in value]
    return str(value) if isinstance(value, UUID) else value


def _packed(vector: _Vector) -> str:
    [unit] = unit_vectors([vector], "what the embedder returned")
    return b64encode(unit.astype(FLOAT).tobytes()).decode()


def _row(op: PutOp, fields: list[str]) -> dict[str, Any] | None:
    place = {"namespace": list(op.namespace), "key": op.key}
    check_json(place, "item")
    if op.value is None:
        return None
    if not isinstance(op.value, Mapping):
        raise InvalidInput(f"value must be a dict, not {type(op.value).__name__}")
    row: dict[str, Any] = {**place, "value": dict(op.value)}
    try:
        check_json(row["value"], "value", MAX_DEPTH - 1)
    except InvalidInput:
        row["value"] = _plain(row["value"])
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
