"""The tools. Each public method is one, and its docstring is what the model reads."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Annotated, Any

from logmem import Conflict, InvalidInput, Item, Memory, NotFound
from logmem.agents import PromptContext, one_user
from logmem.api import calls
from logmem.api.forgetting import threads_holding
from logmem.api.scoped import ScopedHandle, backend_of, scope_of_handle
from logmem.integrations.mcp import keys, results
from logmem.integrations.mcp.arguments import (
    NOT_BOOL,
    Patch,
    Text,
    Time,
    Value,
    about,
    takes_those_of,
)
from logmem.integrations.mcp.results import Reply
from logmem.runtime.timing import one_deadline
from logmem.transfer.json_stream import parse_json
from logmem.transfer.times import in_their_zone
from logmem_projections.format.edits import merge_patch
from logmem_projections.query.lookups import GetExact

READS = {"recall", "get", "versions", "fetch_named", "list_named"}
ADDS = {"remember", "improve"}

_BUDGET = 4000
_LATELY = timedelta(days=30)
# With `Local()`, nonsense scores up to about 0.25.
_NEAR_ENOUGH = 0.27

_Id = Annotated[str, about("From recall.")]
_Content = Annotated[Text, about("One self-contained statement.")]
_FactKey = Annotated[str, about("As recall shows it.")]
_Key = Annotated[str, about("Its name.")]
_Budget = Annotated[int, about("The size of the result.", ge=200, le=10**7), NOT_BOOL]
_Start = Annotated[int, about("A result's next_start.", ge=0), NOT_BOOL]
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

    @takes_those_of(Memory.remember)
    @one_deadline
    async def remember(self, *, content: _Content, **options: Any) -> Reply:
        """Use to keep what will matter later. With a key, it replaces that fact."""
        if options.get("sources"):
            await self._check_one_user()
        near: list[str] = []
        if options.get("key") is not None:
            options["key"], near = await keys.resolved(self._mem, options["key"])
        name = await self._mem.remember(content, **options)
        if options.get("id") is not None:
            await self._check_stored(name, content)
        hint = "if one of these keys has the same subject, retire it, and use it from now on"
        return {"id": name} | ({"similar_keys": near, "hint": hint} if near else {})

    @takes_those_of(
        Memory.recall, without="oldest_first distinct half_life explain receipt receipt_ttl"
    )
    async def recall(self, *, max_tokens: _Budget = _BUDGET, **options: Any) -> Reply:
        """Use before you answer from what the user told you earlier. With no query it lists the
        newest, and with keyed every fact and its key."""
        options["keyed"] = options.get("keyed") or None
        query, min_score = options.pop("query", None), options.pop("min_score", None)
        if query and re.search(r"\w|[^\x00-\x7f\s]", query):
            options |= {"query": query.strip(), "min_score": min_score, "explain": True}
        await self._check_one_user()
        found = await self._mem.recall(shared=self._shared, **in_their_zone(options))
        if any(item.user for item in found):  # A second user may have written meanwhile.
            await self._check_one_user()
        wanted = [item for item in found if min_score is not None or not _is_only_nearest(item)]
        return results.memories(wanted, max_tokens)

    @one_deadline
    async def get(self, *, id: _Id, start: _Start = 0, max_tokens: _Budget = _BUDGET) -> Reply:
        """Use to read a memory that recall truncated."""
        return results.memory(await self._item(id), max_tokens, start=start)

    async def correct(self, *, id: _Id, content: _Content) -> Reply:
        """Use when a memory was always wrong. If it has changed, remember with its key."""
        await self._check_one_user()
        await self._mem.revise(id, content)
        return {"id": id, "corrected": True}

    @one_deadline
    async def retire(self, *, key: _FactKey) -> Reply:
        """Use when a fact is no longer true, and nothing replaces it."""
        return {"retired": await self._mem.retire(await keys.existing(self._mem, key))}

    @one_deadline
    async def versions(
        self,
        *,
        key: Annotated[str | None, about("As recall shows it.")] = None,
        since: Annotated[Time | None, about("Such as 7d.")] = None,
        max_tokens: _Budget = _BUDGET,
    ) -> Reply:
        """Use to see how a fact has changed, or with no key what has changed lately."""
        if key is None:
            found = await keys.changes_since(self._mem, since or calls.now(self._mem) - _LATELY)
        else:
            found = (await self._mem.versions((await keys.resolved(self._mem, key))[0]))[::-1]
            found = [item for item in found if since is None or keys.changed_at(item) >= since]
        return results.memories(found, max_tokens)

    @takes_those_of(Memory.improve, without="by")
    async def improve(self, *, id: _Id, **options: Any) -> Reply:
        """Use to move a memory up or down in later searches."""
        await self._check_one_user()
        return {"feedback_id": await self._mem.improve(id, shared=self._shared, **options)}

    async def forget(self, *, id: _Id) -> Reply:
        """Use to erase one memory for good, with what was drawn from it."""
        await self._check_one_user()
        return {"forgotten": await self._mem.forget(id)}

    @one_deadline
    async def forget_fact(self, *, key: _FactKey) -> Reply:
        """Use when asked to forget a fact. Erases its versions and the messages that said it."""
        await self._check_one_user()
        key = (await keys.resolved(self._mem, key))[0]
        if not (gone := await self._mem.forget_fact(key, everything=self._all_users)):
            raise NotFound(f"no fact has the key {key!r:.80}; recall shows the keys")
        threads = threads_holding(gone)
        return {"forgotten": len(gone), **({"still_in_threads": threads} if threads else {})}

    async def fetch_named(
        self, *, key: _Key, start: _Start = 0, max_tokens: _Budget = _BUDGET
    ) -> Reply:
        """Use to read working state by its key."""
        if (entry := await self._mem.fetch_entry(key)) is None:
            return {"key": key, "found": False}
        return results.entry(entry, max_tokens, start) | {"found": True}

    @takes_those_of(Memory.list_named, without="reverse")
    async def list_named(self, *, max_tokens: _Budget = _BUDGET, **options: Any) -> Reply:
        """Use to list working state."""
        found = await self._mem.list_named(**options)
        return results.entries(found, max_tokens)

    @takes_those_of(Memory.set_named)
    async def set_named(self, *, key: _Key, value: Value, **options: Any) -> Reply:
        """Use to store working state, such as a plan. recall does not search it."""
        entry = await self._mem.set_named(key, value, **options)
        return results.entry(entry, _BUDGET)

    @takes_those_of(Memory.update_named, without="ttl")
    async def update_named(
        self,
        *,
        key: _Key,
        patch: Patch,
        **options: Any,
    ) -> Reply:
        """Use to change some fields of working state."""
        held, version = await self._mem.fetch_entry(key), options.get("if_version")
        if held is not None and version in (None, held.version) and isinstance(held.value, str):
            # A merge patch would replace the text whole, and models send objects as text.
            merged = merge_patch(_object_in(held.value), patch)
            entry = await self._mem.set_at(key, (), merged, if_version=held.version)
        else:
            entry = await self._mem.update_named(key, patch, **options)
        return results.entry(entry, _BUDGET)

    @takes_those_of(Memory.forget_named)
    async def forget_named(self, *, key: _Key, **options: Any) -> Reply:
        """Use to remove working state."""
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


async def profile_for(tools: Tools) -> str:
    """It is no method, since each of those is a tool."""
    return await PromptContext(tools._mem, shared=tools._shared).profile(_BUDGET)  # noqa: SLF001


def _object_in(text: str) -> dict[str, Any]:
    with suppress(InvalidInput):
        if isinstance(value := parse_json(text), dict):
            return value
    raise InvalidInput("that key holds text, which a patch would discard; use set_named instead")


def _is_only_nearest(item: Item) -> bool:
    """With an embedder, even nonsense has nearest memories."""
    parts = item.explanation or {}
    by_meaning_alone = parts.get("meaning") and not (parts.get("keywords") or parts.get("date"))
    return bool(by_meaning_alone) and (item.score or 0) < _NEAR_ENOUGH
