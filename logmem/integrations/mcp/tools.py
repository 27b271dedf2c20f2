"""The tools. Each public method is one, and its docstring is what the model reads."""

import re
from collections.abc import Sequence
from typing import Annotated, Any

from logmem import Conflict, Item, Memory, NotFound
from logmem.agents import one_user
from logmem.api.scoped import ScopedHandle, backend_of, scope_of_handle
from logmem.integrations.mcp import results
from logmem.integrations.mcp.arguments import (
    NOT_BOOL,
    Object,
    Text,
    Value,
    about,
    takes_those_of,
)
from logmem.integrations.mcp.results import Reply
from logmem.runtime.timing import one_deadline
from logmem_projections.query.lookups import GetExact

READS = {"recall", "get", "versions", "fetch_named", "list_named"}
ADDS = {"remember", "improve"}

_BUDGET = 4000
# With `Local()`, nonsense scores up to about 0.25.
_NEAR_ENOUGH = 0.27

_Id = Annotated[str, about("An id that remember or recall returned.")]
_Content = Annotated[Text, about("One statement that makes sense by itself.")]
_FactKey = Annotated[str, about("The key of a fact, as recall shows it.")]
_Key = Annotated[str, about("Its name, such as 'plan'.")]
_Budget = Annotated[int, about("About the most tokens to return.", ge=200, le=10**7), NOT_BOOL]
_Start = Annotated[int, about("The next_start of a result that was truncated.", ge=0), NOT_BOOL]
_NAME_A_USER = (
    "whoever set up this server must name one with --user (over HTTP, ?user=), or for an "
    "operator's tools pass --all-users (?all_users=true)"
)


class Tools:
    def __init__(
        self, mem: Memory, shared: Sequence[ScopedHandle], *, all_users: bool = False
    ) -> None:
        self._mem = mem
        self._shared = shared
        self._all_users = one_user.checked_flag(all_users)

    @takes_those_of(Memory.remember, without="at")
    @one_deadline
    async def remember(self, *, content: _Content, **options: Any) -> Reply:
        """Use when you learn something that will matter in later conversations. Returns its id."""
        if options.get("sources"):
            await self._check_one_user()
        name = await self._mem.remember(content, **options)
        if options.get("id") is not None:
            await self._check_stored(name, content)
        return {"id": name}

    @takes_those_of(
        Memory.recall, without="oldest_first keyed distinct half_life explain receipt receipt_ttl"
    )
    async def recall(self, *, max_tokens: _Budget = _BUDGET, **options: Any) -> Reply:
        """Use before you answer from what the user may have told you earlier. Gives the best
        memories for a query, or the newest without one. Of a long memory it gives the passage that
        matches, and get reads the rest."""
        query, min_score = options.pop("query", None), options.pop("min_score", None)
        if query and re.search(r"\w|[^\x00-\x7f\s]", query):
            options |= {"query": query.strip(), "min_score": min_score, "explain": True}
        await self._check_one_user()
        found = await self._mem.recall(shared=self._shared, **options)
        if any(item.user for item in found):  # A second user may have written meanwhile.
            await self._check_one_user()
        wanted = [item for item in found if min_score is not None or not _is_only_nearest(item)]
        return results.memories(wanted, max_tokens)

    @one_deadline
    async def get(self, *, id: _Id, start: _Start = 0, max_tokens: _Budget = _BUDGET) -> Reply:
        """Use to read all of a memory that recall truncated."""
        return results.memory(await self._item(id), max_tokens, start=start)

    async def correct(self, *, id: _Id, content: _Content) -> Reply:
        """Use when a memory was wrong from the start. Its text is replaced for good. If it was true
        and has changed, call remember with its key instead."""
        await self._check_one_user()
        await self._mem.revise(id, content)
        return {"id": id, "corrected": True}

    @one_deadline
    async def retire(self, *, key: _FactKey) -> Reply:
        """Use when a fact with a key is no longer true, and nothing takes its place."""
        if not await self._mem.versions(key):
            raise NotFound(f"no fact of yours has the key {key!r:.80}; recall shows the keys")
        return {"retired": await self._mem.retire(key)}

    async def versions(self, *, key: _FactKey, max_tokens: _Budget = _BUDGET) -> Reply:
        """Use to see how a fact has changed. The newest comes first."""
        return results.memories((await self._mem.versions(key))[::-1], max_tokens)

    @takes_those_of(Memory.improve, without="by")
    async def improve(self, *, id: _Id, **options: Any) -> Reply:
        """Use to move a memory up or down in later searches: 1 if it helped, -1 if not. For one
        that is wrong or out of date, use correct or retire instead."""
        await self._check_one_user()
        return {"feedback_id": await self._mem.improve(id, shared=self._shared, **options)}

    async def forget(self, *, id: _Id) -> Reply:
        """Use when the user asks you to forget something. It cannot be undone, and takes the facts
        that were drawn from that memory too. Says whether it was there."""
        await self._check_one_user()
        return {"forgotten": await self._mem.forget(id)}

    async def fetch_named(
        self, *, key: _Key, start: _Start = 0, max_tokens: _Budget = _BUDGET
    ) -> Reply:
        """Use to read the working state that set_named stored under a key."""
        if (entry := await self._mem.fetch_entry(key)) is None:
            return {"key": key, "found": False}
        return results.entry(entry, max_tokens, start) | {"found": True}

    @takes_those_of(Memory.list_named, without="reverse")
    async def list_named(self, *, max_tokens: _Budget = _BUDGET, **options: Any) -> Reply:
        """Use to see which keys of working state there are, with their values, in key order."""
        found = await self._mem.list_named(**options)
        return results.entries(found, max_tokens)

    @takes_those_of(Memory.set_named)
    async def set_named(self, *, key: _Key, value: Value, **options: Any) -> Reply:
        """Use for working state that you will read back by its key, such as a plan. It takes the
        place of what was there, and recall does not search it."""
        entry = await self._mem.set_named(key, value, **options)
        return results.entry(entry, _BUDGET)

    @takes_those_of(Memory.update_named, without="ttl")
    async def update_named(
        self,
        *,
        key: _Key,
        patch: Annotated[Object, about("The fields to set. A null removes its field.")],
        **options: Any,
    ) -> Reply:
        """Use to change some fields of the object under a key, and keep the others."""
        entry = await self._mem.update_named(key, patch, **options)
        return results.entry(entry, _BUDGET)

    @takes_those_of(Memory.forget_named)
    async def forget_named(self, *, key: _Key, **options: Any) -> Reply:
        """Use to remove a key of working state. Says whether it was there."""
        return {"forgotten": await self._mem.forget_named(key, **options)}

    async def _check_one_user(self) -> None:
        """For the tools that reach below the scope. Keys and named state are the scope's own."""
        if not self._all_users:
            await one_user.check_one_user(self._mem, _NAME_A_USER)

    async def _item(self, id: str) -> Item:
        await self._check_one_user()
        item = await self._mem.get(id)
        for scope in map(scope_of_handle, self._shared):
            item = item or (await backend_of(self._mem).read(GetExact(scope, [id]), None)).get(id)
        if item is None:
            raise NotFound(f"there is no memory {id!r:.80}; recall gives the ids")
        return item

    async def _check_stored(self, id: str, content: str) -> None:
        """A used id stores nothing, which a model must not take for success."""
        backend = backend_of(self._mem)
        held = (await backend.read(GetExact(scope_of_handle(self._mem), [id]), "fresh")).get(id)
        if held is None:
            raise Conflict(
                f"nothing was stored: the id {id!r:.80} is that of a memory that is gone; "
                "call remember again without an id"
            )
        if held.content != backend.redact(content):
            raise Conflict(
                f"nothing was stored: another memory has the id {id!r:.80}; use correct to change "
                "that one, or call remember again without an id"
            )


def _is_only_nearest(item: Item) -> bool:
    """With an embedder, even nonsense has nearest memories."""
    parts = item.explanation or {}
    by_meaning_alone = parts.get("meaning") and not (parts.get("keywords") or parts.get("date"))
    return bool(by_meaning_alone) and (item.score or 0) < _NEAR_ENOUGH
