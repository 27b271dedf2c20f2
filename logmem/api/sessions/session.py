"""Conversations.

A session is its messages: memories of kind "message" in a conversation's scope. While it has none,
one memory of kind "session" stands in for them. There is no index to fall out of step, so an
imported transcript is a session, and `forget_all` on any scope leaves nothing behind.
"""

from __future__ import annotations

from copy import copy
from datetime import datetime
from functools import partial
from typing import Any

from logmem.api import arguments, calls
from logmem.api.arguments import Duration, Limit, Messages, Name
from logmem.api.forgetting import forget_kinds
from logmem.api.handle import Handle
from logmem.api.memory_writes import NewMemory
from logmem.api.sessions import message_ids, replacing, threads, windows
from logmem.api.sessions.clipping import clipped
from logmem.api.sessions.limits import Limits
from logmem.api.sessions.listing import KINDS, PLACEHOLDER_KIND, newest_of_each
from logmem.api.sessions.messages import (
    MESSAGE_KIND,
    Message,
    checked_message,
    is_from_user,
    message_of,
)
from logmem.api.sessions.tokens import counting_with, tokens_in
from logmem.runtime.timing import one_deadline
from logmem_projections.errors import (
    NotFound,
    ScopeError,
)
from logmem_projections.fold.named import IDLE_KEY
from logmem_projections.rows.types import Item

# How many messages back a window looks for the question.
_LONGEST_TURN = 4096


class Sessions:
    """A scope's sessions. With no options, this is what `Memory`'s own session calls use.

    A session ends `idle_ttl` after its last write. `max_sessions` is for each user.
    """

    def __init__(
        self, mem: Handle, *, idle_ttl: Duration | None = None, max_sessions: int | None = None
    ) -> None:
        self._mem = calls.checked_memory(mem)
        self.limits = Limits(mem, idle_ttl, max_sessions)

    def session(self, id: Name) -> Session:
        """The session of that id, which its first message creates."""
        return Session(self._mem.scope(conversation=id), self)

    @one_deadline
    async def create(self, id: Name | None = None) -> Session:
        """A new, empty session. If one has this `id` already, it is returned as it is."""
        if id is None:
            id = self._mem.conversation or calls.new_id(self._mem)
        session = self.session(id)
        await self.limits.before_write(session.memory)
        if await session.exists():
            return session

        async def created(_: str) -> Session:
            await self.limits.after_start(session.memory)
            return session

        return await calls.then(session.memory.remember({}, kind=PLACEHOLDER_KIND), created)

    @one_deadline
    async def get(self, id: Name) -> Session:
        session = self.session(id)
        if not await session.exists():
            raise NotFound(
                f"this scope has no session {id!r:.80}; check the id and the scope, "
                "or start it with session(id)"
            )
        owners = [] if session.user else await newest_of_each(session.memory, 2)
        return self._session_of(owners[0]) if len(owners) == 1 else session

    @one_deadline
    async def find(self, *, limit: Limit | None = None) -> list[Session]:
        """The sessions in this scope and below, the most recently written first."""
        arguments.check_count(limit, "limit")
        newest = await newest_of_each(self._mem, limit)
        return [self._session_of(item) for item in newest if not await self._has_ended(item)]

    async def latest(self) -> Session | None:
        return next(iter(await self.find(limit=1)), None)

    async def sweep(self) -> int:
        """Forget the messages of idle sessions in this scope and below. Returns how many ended."""
        limits, newest = self.limits, await newest_of_each(self._mem, None)
        ended = [await limits.end(item) for item in newest if await limits.is_idle(item)]
        return sum(ended) + await limits.end_those_past_their_deadline(self._mem)

    async def _has_ended(self, newest: Item) -> bool:
        limits = self.limits
        return await limits.is_idle(newest) and await limits.has_expired(limits.chat_of(newest))

    def _session_of(self, item: Item) -> Session:
        return Session(self.limits.chat_of(item), self)


class Session:
    """One conversation's messages. `memory` is its scope, for whatever else belongs to it."""

    def __init__(self, mem: Handle, sessions: Sessions | None = None) -> None:
        self.memory = calls.checked_memory(mem)
        if mem.conversation is None:
            raise ScopeError("a session needs a conversation; get one from session(id)")
        self.id = mem.conversation
        self.user = mem.user
        self.agent = mem.agent
        self._limits = (sessions or Sessions(mem)).limits

    def __repr__(self) -> str:
        return f"<logmem.Session id={self.id!r} user={self.user!r} agent={self.agent!r}>"

    @one_deadline
    async def add_message(
        self,
        message: Any,
        *,
        role: str = "user",
        id: Name | None = None,
        at: datetime | None = None,
        ttl: Duration | None = None,
    ) -> str:
        """Store a message, or a text said by `role`, and return its id.

        Repeating an `id` does nothing, so a retry never duplicates.
        """
        message = checked_message(message, role)
        if id is None:
            new = NewMemory(
                message_ids.as_stored(self.memory, message), message_ids.own_id(message)
            )
            return await calls.then(self._add([new], at, ttl), _only)
        starts = await self._limits.before_write(self.memory)

        async def added(message_id: str) -> str:
            await self._after_write(self.memory, starts)
            return message_id

        return await calls.then(
            self.memory.remember(message, id=id, kind=MESSAGE_KIND, at=at, ttl=ttl), added
        )

    @one_deadline
    async def add_messages(
        self, messages: Messages, *, at: datetime | None = None, ttl: Duration | None = None
    ) -> list[str]:
        """Store all of them or none, with no other writer's in between. Returns their ids.

        Args:
            at: When they were said, if not now.
        """
        batch = message_ids.batch_of(self.memory, messages)
        return await self._add(batch, at, ttl) if batch else []

    @one_deadline
    async def replace(self, messages: Messages, *, read: Messages | None = None) -> list[str]:
        """Swap the whole history for these in one step, and return their ids.

        Args:
            read: Swap only this run of messages, and keep the others.
        """
        batch = message_ids.batch_of(self.memory, messages)
        if read is not None:
            return await self._replace_run(
                [new.content for new in message_ids.batch_of(self.memory, read)], batch
            )
        if not batch:
            await self.clear()
            return []
        own = await self._of_one_user()
        starts = await self._limits.before_write(own)
        await message_ids.yield_before_replacing(own, batch)
        return await self._write(own, batch, starts, replace=True)

    @one_deadline
    async def clear(self) -> None:
        """Forget the messages, and keep the session."""
        own = await self._of_one_user()
        await self._limits.before_write(own)
        if await own.recall(kind=MESSAGE_KIND, limit=1, consistency="fresh"):
            placeholder = NewMemory({}, kind=PLACEHOLDER_KIND)
            await own.remember_many([placeholder], kind=MESSAGE_KIND, replace=True)

    @one_deadline
    async def delete(self) -> bool:
        """Forget the session, with any LangGraph thread. Returns whether it was there."""
        own = await self._of_one_user()
        await threads.delete_threads_of(own, self._limits.of_user(own.user))
        return await forget_kinds(own, KINDS, await self._limits.exists(own), IDLE_KEY)

    @one_deadline
    async def exists(self) -> bool:
        return await self._limits.exists(self.memory)

    @one_deadline
    async def count(self) -> int:
        if await self._limits.has_expired(self.memory):
            return 0
        return await self.memory.count(kind=MESSAGE_KIND)

    @one_deadline
    async def messages(self, limit: Limit | None = None) -> list[Message]:
        """All of them or the last `limit`, oldest first and exactly as given."""
        arguments.check_count(limit, "limit")
        if await self._limits.has_expired(self.memory):
            return []
        items = await replacing.last_items(self.memory, limit)
        return [message_of(item) for item in reversed(items)]

    @one_deadline
    async def window(
        self, max_tokens: int = 2048, *, counter: Any = None, clip: bool = False
    ) -> list[Message]:
        """The newest messages that fit, oldest first. A tool call and its results go together.

        Unless the budget is 0, the newest stays even if it is too large, with the question that it
        works on. `clip` cuts their longest texts to fit.
        """
        size = partial(tokens_in, count=counting_with(counter))
        if arguments.checked_size(max_tokens, "max_tokens") == 0:
            return []
        for limit in windows.growing_reads():
            recent = await self.messages(limit)
            blocks = windows.blocks_of(recent)
            fitting = windows.newest_within(blocks, max_tokens, size) or blocks[-1:]
            has_question = limit >= _LONGEST_TURN or any(map(is_from_user, recent))
            # The oldest block read may lack its beginning, so it must not be one of those kept.
            if (len(fitting) < len(blocks) and has_question) or len(recent) < limit:
                break
        kept = windows.joined(windows.window_of(blocks, max_tokens, size))
        return clipped(kept, lambda cut: sum(map(size, cut)) <= max_tokens) if clip else kept

    async def _replace_run(self, read: list[Message], batch: list[NewMemory]) -> list[str]:
        own = await self._of_one_user()
        await self._limits.before_write(own)
        history = (await replacing.last_items(own, None, "fresh"))[::-1]
        start = replacing.place_of(read, history)
        run, later = history[start : start + len(read)], history[start + len(read) :]
        if not (batch or start or later):
            await own.remember({}, kind=PLACEHOLDER_KIND)

        async def written(ids: list[str]) -> list[str]:
            return ids[: len(batch)]

        messages = [new.content for new in batch]
        return await calls.then(
            replacing.replace_run(own, MESSAGE_KIND, run, later, messages), written
        )

    async def _add(
        self, batch: list[NewMemory], at: datetime | None, ttl: Duration | None
    ) -> list[str]:
        for new in batch:
            new.at = None if at is None else arguments.moment(at, "at")
            new.ttl = None if ttl is None else arguments.duration(ttl, "ttl")
        starts = await self._limits.before_write(self.memory)
        # Limits end a session by forgetting, which must not bar the next one's ids.
        await message_ids.yield_before_adding(self.memory, batch, to_gone=self._limits.are_set)
        spares = {new.id: calls.new_id(self.memory) for new in batch if new.id}
        mend = partial(message_ids.add_displaced, self.memory, batch, spares)
        write = self._write(self.memory, batch, starts, replace=False)
        return await calls.then(write, lambda ids: calls.finishing(partial(mend, ids)))

    async def _write(
        self, chat: Handle, batch: list[NewMemory], starts: bool, *, replace: bool
    ) -> list[str]:
        async def written(ids: list[str]) -> list[str]:
            await self._after_write(chat, starts)
            return ids

        write = chat.remember_many(batch, kind=MESSAGE_KIND, atomic=True, replace=replace)
        return await calls.then(write, written)

    async def _after_write(self, chat: Handle, starts: bool) -> None:
        with calls.tidying("remove an empty session's placeholder"):
            recall = partial(chat.recall, consistency="local")
            for item in await recall(kind=PLACEHOLDER_KIND):
                own = (item.user, item.agent) == (chat.user, chat.agent)
                # One with no message after it is from a later `clear`, and must stay.
                if own and await recall(kind=MESSAGE_KIND, after=item, limit=1):
                    await chat.forget(item)
        if starts:
            await self._limits.after_start(chat)

    async def _of_one_user(self) -> Handle:
        """The session in the scope of its only user, for a call that erases messages.

        Whatever takes the place of those messages then belongs to that user too.
        """
        owners = [] if self.user else await newest_of_each(self.memory, 2, consistency="fresh")
        if len(owners) > 1:
            raise ScopeError(
                f"more than one user has a session {self.id!r:.80}, and that would erase them "
                "all; use mem.scope(user=...).session(id)"
            )
        return self._limits.chat_of(owners[0]) if owners else self.memory


def part_of(session: Session, user: str) -> Session:
    """One user's messages in a wider session, under the same limits."""
    part = copy(session)
    part.memory, part.user = session.memory.scope(user=user), user
    return part


async def _only(ids: list[str]) -> str:
    return ids[0]
