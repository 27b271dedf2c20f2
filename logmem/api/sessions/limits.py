"""Ending sessions that have been idle too long, or are too many. A `chat` is a session's scope.

Each write first logs the session's idle deadline, which every read then respects. A session with no
such deadline, as on a log of format 2, is judged here by the times of its messages.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from logmem.api import arguments, calls, forgetting
from logmem.api.arguments import Duration
from logmem.api.handle import Handle
from logmem.api.scoped import backend_of, scope_of_handle
from logmem.api.sessions.listing import items_of, newest_of_each
from logmem.engine.backend import Write
from logmem_projections.errors import NeedsUpgrade, OutcomeUnknown, Unavailable
from logmem_projections.fold.named import IDLE_KEY
from logmem_projections.format.events import Set
from logmem_projections.query.entries import FetchEntry
from logmem_projections.query.idle import IdleMessages
from logmem_projections.rows.types import Item, scope_of


class Limits:
    def __init__(self, mem: Handle, idle_ttl: Duration | None, max_sessions: int | None) -> None:
        self._mem = mem
        self._idle_ttl = None if idle_ttl is None else arguments.duration(idle_ttl, "idle_ttl")
        self._max_sessions = calls.checked_cap(max_sessions, "max_sessions")
        self.are_set = idle_ttl is not None or max_sessions is not None

    def chat_of(self, item: Item) -> Handle:
        return self.of_user(item.user).scope(conversation=str(item.conversation))

    async def is_idle(self, newest: Item) -> bool:
        """A message can be dated in the past, so the time of the last write counts too."""
        if self._idle_ttl is None or calls.now(self._mem) - newest.at < self._idle_ttl:
            return False
        deadline = await backend_of(self._mem).read(FetchEntry(scope_of(newest), IDLE_KEY), None)
        return deadline is None or calls.now(self._mem) - deadline.at >= self._idle_ttl

    async def has_expired(self, chat: Handle) -> bool:
        if self._idle_ttl is None:
            return False
        # Times can be out of order, so only the whole session proves it idle.
        for limit in (1, None):
            items = await items_of(chat, limit)
            if not items or not await self.is_idle(items[-1]):
                return False
        return True

    async def exists(self, chat: Handle) -> bool:
        return bool(await items_of(chat, 1)) and not await self.has_expired(chat)

    async def before_write(self, chat: Handle) -> bool:
        """Keep a write from reviving an idle session. True if it starts one under limits."""
        if not self.are_set:
            return False
        if await self.has_expired(chat):
            for item in await newest_of_each(chat, None):
                if item.user == chat.user and await self.is_idle(item):
                    await self.end(item)
        await self.end_those_past_their_deadline(chat)
        starts = not await self.exists(chat)
        await self._move_deadline(chat)
        return starts

    async def end_those_past_their_deadline(self, mem: Handle) -> int:
        sessions = await backend_of(mem).read(IdleMessages(scope_of_handle(mem)), "fresh")
        if sessions:
            with _before_the_write("remove an idle session"):
                await forgetting.expire(mem, [each for messages in sessions for each in messages])
        return len(sessions)

    async def after_start(self, chat: Handle) -> None:
        if not self.are_set:
            return
        with calls.tidying("remove old sessions"):
            await self.end_those_past_their_deadline(self.of_user(chat.user))
            newest = await newest_of_each(self.of_user(chat.user), None)
            for rank, item in enumerate(item for item in newest if item.user == chat.user):
                surplus = self._max_sessions is not None and rank >= self._max_sessions
                if item.conversation != chat.conversation and (surplus or await self.is_idle(item)):
                    await self.end(item)

    async def end(self, newest: Item) -> bool:
        """Forget a session, unless it has been written to since `newest`.

        One memory at a time, because a clear could take a message that arrives meanwhile.
        """
        chat = self.chat_of(newest)
        items = [item for item in await items_of(chat, None) if item.user == newest.user]
        if not items or items[-1].at > newest.at:
            return False
        with _before_the_write(f"finish removing the old session {newest.conversation!r:.80}"):
            await calls.for_each(partial(chat.forget, keep_derived=True), items)
        return True

    async def _move_deadline(self, chat: Handle) -> None:
        if self._idle_ttl is None:
            return
        time, intent = backend_of(chat).clock.stamp()
        event = Set(
            3, time, scope_of_handle(chat), IDLE_KEY, self._idle_ttl.total_seconds(),
            intent=intent, expires=arguments.expiry(time, self._idle_ttl),
        )  # fmt: skip
        with suppress(NeedsUpgrade), _before_the_write("move the session's idle deadline"):
            await backend_of(chat).write(Write([event], is_last=False))

    def of_user(self, user: str | None) -> Handle:
        return self._mem if user is None else self._mem.scope(user=user)


@contextmanager
def _before_the_write(what: str) -> Iterator[None]:
    try:
        yield
    except OutcomeUnknown as unknown:
        # Its retry would not finish the caller's own write, which has not begun.
        raise Unavailable(f"could not {what}; repeat the call") from unknown
