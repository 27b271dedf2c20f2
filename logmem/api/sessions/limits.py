"""Ending sessions that have been idle too long, or are too many. A `chat` is a session's scope."""

from __future__ import annotations

from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING

from logmem.api import arguments, calls
from logmem.api.arguments import Duration
from logmem.api.sessions.listing import items_of, newest_of_each
from logmem_projections.errors import OutcomeUnknown, Unavailable
from logmem_projections.rows.types import Item

if TYPE_CHECKING:
    from logmem.api.memory import Memory


class Limits:
    def __init__(self, mem: Memory, idle_ttl: Duration | None, max_sessions: int | None) -> None:
        self._mem = mem
        self._idle_ttl = None if idle_ttl is None else arguments.duration(idle_ttl, "idle_ttl")
        self._max_sessions = calls.checked_cap(max_sessions, "max_sessions")
        self.are_set = idle_ttl is not None or max_sessions is not None

    def chat_of(self, item: Item) -> Memory:
        return self._of_user(item.user).scope(conversation=str(item.conversation))

    def is_idle(self, last_write: datetime) -> bool:
        return self._idle_ttl is not None and calls.now(self._mem) - last_write >= self._idle_ttl

    async def has_expired(self, chat: Memory) -> bool:
        if self._idle_ttl is None:
            return False
        # Times can be out of order, so only the whole session proves it idle.
        for limit in (1, None):
            items = await items_of(chat, limit)
            if not items or not self.is_idle(items[-1].at):
                return False
        return True

    async def exists(self, chat: Memory) -> bool:
        return bool(await items_of(chat, 1)) and not await self.has_expired(chat)

    async def before_write(self, chat: Memory) -> bool:
        """Keep a write from reviving an idle session. True if it starts one under limits."""
        if not self.are_set:
            return False
        if await self.has_expired(chat):
            for item in await newest_of_each(chat, None):
                if item.user == chat.user and self.is_idle(item.at):
                    await self.end(item)
        return not await self.exists(chat)

    async def after_start(self, chat: Memory) -> None:
        if not self.are_set:
            return
        with calls.tidying("remove old sessions"):
            newest = await newest_of_each(self._of_user(chat.user), None)
            for rank, item in enumerate(item for item in newest if item.user == chat.user):
                surplus = self._max_sessions is not None and rank >= self._max_sessions
                if item.conversation != chat.conversation and (surplus or self.is_idle(item.at)):
                    await self.end(item)

    async def end(self, newest: Item) -> bool:
        """Forget a session, unless it has been written to since `newest`.

        One memory at a time, because a clear could take a message that arrives meanwhile.
        """
        chat = self.chat_of(newest)
        items = [item for item in await items_of(chat, None) if item.user == newest.user]
        if not items or items[-1].at > newest.at:
            return False
        try:
            await calls.for_each(partial(chat.forget, keep_derived=True), items)
        except OutcomeUnknown as unknown:
            # Its retry would not finish the caller's own write, which has not begun.
            raise Unavailable(
                f"could not finish removing the old session {newest.conversation!r:.80}; "
                "repeat the call"
            ) from unknown
        return True

    def _of_user(self, user: str | None) -> Memory:
        return self._mem if user is None else self._mem.scope(user=user)
