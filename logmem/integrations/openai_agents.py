"""A session for the OpenAI Agents SDK. Its items are a conversation's messages."""

import json
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from logmem import InvalidInput, Item, Memory, OutcomeUnknown
from logmem.agents import one_user
from logmem.api.sessions.messages import MESSAGE_KIND, is_from_user, said_in
from logmem.api.sessions.replacing import last_items, replace_run
from logmem.engine.options import Consistency
from logmem.integrations import injecting
from logmem.integrations.bridge import Bridge, Handle
from logmem.integrations.names import fitted
from logmem.runtime.extras import require
from logmem.runtime.timing import one_deadline

require("agents.memory", "openai-agents")

from agents import TResponseInputItem  # noqa: E402
from agents.memory import (  # noqa: E402
    SessionABC,
    SessionSettings,
    await_session_mutation,
    coerce_session_settings,
    resolve_session_limit,
)
from agents.run_config import ModelInputData  # noqa: E402

__all__ = ["LogmemSession"]

# An item, and the call that forgets it.
_Claim = tuple[Item, Callable[[], Awaitable[bool]]]


class LogmemSession(SessionABC):
    """The conversation `session_id` of a handle's scope.

    In a scope that has another conversation already, the items get the kind `message:ID`.
    If several users have that conversation, the handle must name one of them.
    """

    def __init__(
        self,
        session_id: str,
        memory: Handle,
        *,
        session_settings: SessionSettings | dict[str, Any] | None = None,
    ) -> None:
        self._bridge = Bridge(memory)
        if not isinstance(session_id, str) or not session_id:
            raise InvalidInput(f"session_id must be a non-empty string, not {session_id!r:.60}")
        self.session_id = session_id
        self.session_settings = coerce_session_settings(session_settings or {})
        self._conversation = memory.conversation or fitted(session_id)
        is_own = self._conversation in (session_id, fitted(session_id))
        self._kind = MESSAGE_KIND if is_own else fitted(f"{MESSAGE_KIND}:{session_id}")

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        window = self._take_history_window()
        limit = resolve_session_limit(limit, self.session_settings)
        if window is not None:
            window.limit = limit
        # As in SQLite, a negative limit is no limit.
        most = None if limit is None or limit < 0 else limit
        found = await self._bridge.run(self._newest, most)
        return [item.content for item in reversed(found)]

    # The runner drops a tool result whose call was cut off, if it knows that there was a cut.
    _windowed_get_items = get_items

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        # The runner may save its input as `with_memory` left it.
        if plain := [item for item in _plain(items) if not injecting.is_block(item)]:
            await self._change(
                lambda mem: self._in(mem).remember_many(plain, kind=self._kind, atomic=True)
            )

    async def pop_item(self) -> TResponseInputItem | None:
        popped: TResponseInputItem | None = await self._change(self._pop)
        return popped

    async def clear_session(self) -> None:
        async def clear(mem: Memory) -> None:
            await self._check_one_user(mem, "fresh")
            await self._in(mem).forget_all(kind=self._kind)

        await self._change(clear)

    def with_memory(self, **options: Any) -> Callable[[Any], Awaitable[ModelInputData]]:
        """A `call_model_input_filter` that puts the user's memory before their last message.

        `options` are those of `PromptContext`.
        """

        async def filtered(call: Any) -> ModelInputData:
            items, instructions = [*call.model_data.input], call.model_data.instructions
            if asked := [place for place, item in enumerate(items) if is_from_user(item)]:
                question, chat = said_in(items[asked[-1]]), self._conversation
                if block := await self._bridge.run(injecting.block_for, question, chat, options):
                    items.insert(asked[-1], {"role": "user", "content": block})
            return ModelInputData(items, instructions)

        return filtered

    def close(self) -> None:
        """Does nothing, since the handle is its owner's to close. `SQLiteSession` has one."""

    async def _get_compaction_snapshot(self, limit: int, **_: object) -> Any:
        """The SDK's hook, without which it compacts by clearing the session and adding to it."""
        from agents.memory.session import _CompactionSnapshot

        def newest(mem: Memory) -> Awaitable[list[Item]]:
            return self._newest(mem, limit + 1, "fresh")

        found = await self._bridge.run(newest)
        items = found[:limit][::-1]

        async def replace(mem: Memory, start: int, output: list[Any]) -> bool:
            run = items[start:]
            # As in SQLite, the compaction is skipped if another worker has written since.
            if not run or (await newest(mem))[: len(run)] != run[::-1]:
                return False
            await replace_run(self._in(mem), self._kind, run, [], _plain(output))
            return True

        async def replace_suffix(start: int, output: list[Any]) -> bool:
            return bool(await self._change(lambda mem: replace(mem, start, output)))

        return _CompactionSnapshot([i.content for i in items], len(found) <= limit, replace_suffix)

    async def _atomic_replace_items(self, items: list[TResponseInputItem]) -> bool:
        """For a compaction that is asked for by hand. A clear would withdraw derived facts."""
        plain = _plain(items)

        async def replace(mem: Memory) -> None:
            await self._check_one_user(mem, "fresh")
            await self._in(mem).remember_many(plain, kind=self._kind, replace=True)

        await self._change(replace)
        return True

    async def _newest(
        self, mem: Memory, limit: int | None, consistency: Consistency | None = None
    ) -> list[Item]:
        found = await last_items(self._in(mem), limit, consistency, self._kind)
        # This check follows the read, so it also sees a user who has only just written.
        await self._check_one_user(mem, consistency)
        return found

    async def _check_one_user(self, mem: Memory, consistency: Consistency | None) -> None:
        chat = self._in(mem)
        if len(await one_user.users_of_session(chat, (self._kind,), consistency)) > 1:
            raise one_user.shared_session_error(chat, "use LogmemSession(id, mem.scope(user=...))")

    def _in(self, mem: Memory) -> Memory:
        return mem.scope(conversation=self._conversation)

    async def _change(self, work: Callable[[Memory], Awaitable[Any]]) -> Any:
        # The runner counts on a cancelled call having ended, one way or the other.
        return await await_session_mutation(self._bridge.run(work))

    @one_deadline
    async def _pop(self, mem: Memory, claim: _Claim | None = None) -> Any:
        """Of the workers that forget one item at once, only one is told that it was there."""
        chat = self._in(mem)
        while True:
            if claim is None:
                newest = await self._newest(mem, 1, "fresh")
                if not newest:
                    return None
                claim = newest[0], partial(chat.forget, newest[0])
            item, forget = claim
            try:
                if await forget():
                    return item.content
            except OutcomeUnknown as unknown:
                unknown.resume = unknown.resume and partial(self._pop, mem, (item, unknown.resume))
                raise
            claim = None


def _plain(items: list[Any]) -> list[Any]:
    try:
        return list(json.loads(json.dumps(list(items))))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"items must be JSON, and these are not: {error}") from None
