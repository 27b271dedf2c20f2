"""Conversations.

A session is its messages: memories of kind "message" in a conversation's scope. While it has none,
one memory of kind "session" stands in for them. There is no index to fall out of step, so an
imported transcript is a session, and `forget_all` on any scope leaves nothing behind.
"""

from collections.abc import Iterable
from datetime import datetime
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from logmem.api import arguments, calls
from logmem.api.arguments import Duration
from logmem.api.memory_writes import NewMemory
from logmem.api.sessions import message_ids, windows
from logmem.api.sessions.messages import MESSAGE_KIND, Message, checked_message
from logmem.api.sessions.tokens import counting_with, tokens_in
from logmem_projections.errors import (
    NotFound,
    OutcomeUnknown,
    ScopeError,
    Unavailable,
)
from logmem_projections.rows.types import Item
from logmem_projections.search.text import text_of
from logmem.api.handle import Handle

PLACEHOLDER_KIND = "session"

_KINDS = (MESSAGE_KIND, PLACEHOLDER_KIND)


class Sessions:
    """A scope's sessions. With no options, this is what `Memory`'s own session calls use.

    A session ends `idle_ttl` after its last write. `max_sessions` is for each user.
    """

    def __init__(
        self, mem: Handle, *, idle_ttl: Duration | None = None, max_sessions: int | None = None
    ) -> None:
        self._mem = calls.checked_memory(mem)
        self._idle_ttl = None if idle_ttl is None else arguments.duration(idle_ttl, "idle_ttl")
        self._max_sessions = calls.checked_cap(max_sessions, "max_sessions")
        self._limited = idle_ttl is not None or max_sessions is not None

    def session(self, id: str) -> "Session":
        """The session of that id, which its first message creates."""
        return Session(self._mem.scope(conversation=id), self)

    async def create(self, id: str | None = None) -> "Session":
        """A new, empty session. If one has this `id` already, it is returned as it is."""
        if id is None:
            id = self._mem.conversation or calls.new_id(self._mem)
        session = self.session(id)
        await self._before_write(session)
        if await session.exists():
            return session

        async def created(_: str) -> Session:
            await self._after_start(session)
            return session

        return await calls.then(session.memory.remember({}, kind=PLACEHOLDER_KIND), created)

    async def get(self, id: str) -> "Session":
        session = self.session(id)
        if not await session.exists():
            raise NotFound(
                f"this scope has no session {id!r:.80}; check the id and the scope, "
                "or start it with session(id)"
            )
        owners = [] if session.user else await _newest_of_each(session.memory, 2)
        return self._session_of(owners[0]) if len(owners) == 1 else session

    async def find(self, *, limit: int | None = None) -> list["Session"]:
        """The sessions in this scope and below, the most recently written first."""
        arguments.check_count(limit, "limit")
        newest = await _newest_of_each(self._mem, limit)
        return [self._session_of(item) for item in newest if not self._is_idle(item.at)]

    async def latest(self) -> "Session | None":
        return next(iter(await self.find(limit=1)), None)

    async def sweep(self) -> int:
        """Forget the messages of idle sessions in this scope and below. Returns how many ended."""
        newest = await _newest_of_each(self._mem, None)
        return sum([await self._end(item) for item in newest if self._is_idle(item.at)])

    def _session_of(self, item: Item) -> "Session":
        owner = self._mem if item.user is None else self._mem.scope(user=item.user)
        return Session(owner.scope(conversation=str(item.conversation)), self)

    def _is_idle(self, last_write: datetime) -> bool:
        return self._idle_ttl is not None and calls.now(self._mem) - last_write >= self._idle_ttl

    async def _has_expired(self, session: "Session") -> bool:
        if self._idle_ttl is None:
            return False
        # Times can be out of order, so only the whole session proves it idle.
        for limit in (1, None):
            items = await items_of(session.memory, limit)
            if not items or not self._is_idle(items[-1].at):
                return False
        return True

    async def _before_write(self, session: "Session") -> bool:
        """Keep a write from reviving an idle session. True if it starts one under limits."""
        if not self._limited:
            return False
        if await self._has_expired(session):
            for item in await _newest_of_each(session.memory, None):
                if item.user == session.user and self._is_idle(item.at):
                    await self._end(item)
        return not await session.exists()

    async def _after_start(self, session: "Session") -> None:
        if not self._limited:
            return
        with calls.tidying("remove old sessions"):
            owner = self._mem if session.user is None else self._mem.scope(user=session.user)
            own = [item for item in await _newest_of_each(owner, None) if item.user == session.user]
            for rank, item in enumerate(own):
                surplus = self._max_sessions is not None and rank >= self._max_sessions
                if item.conversation != session.id and (surplus or self._is_idle(item.at)):
                    await self._end(item)

    async def _end(self, newest: Item) -> bool:
        """Forget a session, unless it has been written to since `newest`.

        One memory at a time, because a clear could take a message that arrives meanwhile.
        """
        chat = self._session_of(newest).memory
        items = [item for item in await items_of(chat, None) if item.user == newest.user]
        if not items or items[-1].at > newest.at:
            return False
        try:
            await calls.for_each(chat.forget, items)
        except OutcomeUnknown as unknown:
            # Its retry would not finish the caller's own write, which has not begun.
            raise Unavailable(
                f"could not finish removing the old session {newest.conversation!r:.80}; "
                "repeat the call"
            ) from unknown
        return True


class Session:
    """One conversation's messages. `memory` is its scope, for whatever else belongs to it."""

    def __init__(self, mem: Handle, sessions: Sessions | None = None) -> None:
        self.memory = calls.checked_memory(mem)
        if mem.conversation is None:
            raise ScopeError("a session needs a conversation; get one from session(id)")
        self.id = mem.conversation
        self.user = mem.user
        self.agent = mem.agent
        self._sessions = sessions or Sessions(mem)

    def __repr__(self) -> str:
        return f"<logmem.Session id={self.id!r} user={self.user!r} agent={self.agent!r}>"

    async def add_message(
        self, message: Message | str, *, role: str = "user", id: str | None = None
    ) -> str:
        """Store a message, or a text said by `role`, and return its id.

        Repeating an `id` does nothing, so a retry never duplicates.
        """
        message = checked_message(message, role)
        if id is None:
            new = NewMemory(message, message_ids.own_id(message))
            return await calls.then(self._add([new]), _only)
        starts = await self._sessions._before_write(self)

        async def added(message_id: str) -> str:
            await self._after_write(starts)
            return message_id

        return await calls.then(self.memory.remember(message, id=id, kind=MESSAGE_KIND), added)

    async def add_messages(self, messages: Iterable[Message | str]) -> list[str]:
        """Store all of them or none, with no other writer's in between. Returns their ids."""
        batch = message_ids.batch_of(messages)
        return await self._add(batch) if batch else []

    async def replace(self, messages: Iterable[Message | str]) -> list[str]:
        """Swap the whole history for these in one step. Returns their ids."""
        batch = message_ids.batch_of(messages)
        if not batch:
            await self.clear()
            return []
        own = await self._of_one_user()
        starts = await self._sessions._before_write(own)
        await message_ids.yield_before_replacing(own.memory, batch)
        return await own._write(batch, starts, replace=True)

    async def clear(self) -> None:
        """Forget the messages, and keep the session."""
        own = await self._of_one_user()
        await self._sessions._before_write(own)
        if await own.memory.recall(kind=MESSAGE_KIND, limit=1, consistency="fresh"):
            placeholder = NewMemory({}, kind=PLACEHOLDER_KIND)
            await own.memory.remember_many([placeholder], kind=MESSAGE_KIND, replace=True)

    async def delete(self) -> bool:
        """Forget the session and its messages. Returns whether it was there."""
        own = await self._of_one_user()
        existed = await own.exists()

        async def deleted(_: int) -> bool:
            return existed

        forgetting = calls.for_each(lambda kind: own.memory.forget_all(kind=kind), _KINDS)
        return await calls.then(forgetting, deleted)

    async def exists(self) -> bool:
        return bool(await items_of(self.memory, 1)) and not await self._sessions._has_expired(self)

    async def count(self) -> int:
        if await self._sessions._has_expired(self):
            return 0
        return await self.memory.count(kind=MESSAGE_KIND)

    async def messages(self, limit: int | None = None) -> list[Message]:
        """All of them or the last `limit`, oldest first and exactly as given."""
        arguments.check_count(limit, "limit")
        if await self._sessions._has_expired(self):
            return []
        items = await self.memory.recall(kind=MESSAGE_KIND, limit=limit)
        return [_message_of(item) for item in reversed(items)]

    async def window(self, max_tokens: int = 2048, *, counter: Any = None) -> list[Message]:
        """The newest messages that fit, oldest first. A tool call and its results go together.

        Unless the budget is 0, the newest stays even if it is too large.
        """
        count = counting_with(counter)
        if arguments.checked_size(max_tokens, "max_tokens") == 0:
            return []
        for limit in windows.growing_reads():
            recent = await self.messages(limit)
            blocks = windows.blocks_of(recent)
            kept = windows.newest_within(blocks, max_tokens, lambda each: tokens_in(each, count))
            kept = kept or blocks[-1:]
            # The oldest block read may lack its beginning, so it must not be one of those kept.
            if len(kept) < len(blocks) or len(recent) < limit:
                break
        return windows.joined(kept)

    async def _add(self, batch: list[NewMemory]) -> list[str]:
        starts = await self._sessions._before_write(self)
        # Limits end a session by forgetting, which must not bar the next one's ids.
        await message_ids.yield_before_adding(self.memory, batch, to_gone=self._sessions._limited)
        spares = {new.id: calls.new_id(self.memory) for new in batch if new.id}
        mend = partial(message_ids.add_displaced, self.memory, batch, spares)
        write = self._write(batch, starts, replace=False)
        return await calls.then(write, lambda ids: calls.finishing(partial(mend, ids)))

    async def _write(self, batch: list[NewMemory], starts: bool, *, replace: bool) -> list[str]:
        async def written(ids: list[str]) -> list[str]:
            await self._after_write(starts)
            return ids

        write = self.memory.remember_many(batch, kind=MESSAGE_KIND, atomic=True, replace=replace)
        return await calls.then(write, written)

    async def _after_write(self, starts: bool) -> None:
        with calls.tidying("remove an empty session's placeholder"):
            recall = partial(self.memory.recall, consistency="local")
            for item in await recall(kind=PLACEHOLDER_KIND):
                own = (item.user, item.agent) == (self.user, self.agent)
                # One with no message after it is from a later `clear`, and must stay.
                if own and await recall(kind=MESSAGE_KIND, after=item, limit=1):
                    await self.memory.forget(item)
        if starts:
            await self._sessions._after_start(self)

    async def _of_one_user(self) -> "Session":
        """In its user's scope, so that what takes the messages' place is still that user's."""
        owners = [] if self.user else await _newest_of_each(self.memory, 2)
        if len(owners) > 1:
            raise ScopeError(
                f"more than one user has a session {self.id!r:.80}, and that would erase them "
                "all; narrow the scope with user="
            )
        return self._sessions._session_of(owners[0]) if owners else self


async def _only(ids: list[str]) -> str:
    return ids[0]


def _message_of(item: Item) -> Message:
    """`remember` and `import` can give the kind to what is not a dict."""
    content = item.content
    return content if isinstance(content, dict) else {"role": "user", "content": text_of(content)}


async def items_of(chat: Handle, limit: int | None) -> list[Item]:
    """A conversation's last messages and placeholders, by time."""
    items = [item for kind in _KINDS for item in await chat.recall(kind=kind, limit=limit)]
    return sorted(items, key=attrgetter("at"))


async def _newest_of_each(mem: Handle, limit: int | None) -> list[Item]:
    """Each session's newest memory, newest first. This reads back until it has met `limit`."""
    newest: dict[tuple[str | None, str], Item] = {}
    for kind in _KINDS:
        met: set[tuple[str | None, str]] = set()
        before, size = None, min(limit or calls.PAGE, calls.PAGE)
        while limit is None or len(met) < limit:
            page = await mem.recall(kind=kind, limit=size, before=before)
            for item in page:
                if item.conversation is not None:
                    met.add(key := (item.user, item.conversation))
                    if key not in newest or item.at > newest[key].at:
                        newest[key] = item
            if len(page) < size:
                break
            before, size = page[-1], 4 * calls.PAGE
    return sorted(newest.values(), key=attrgetter("at"), reverse=True)[:limit]
