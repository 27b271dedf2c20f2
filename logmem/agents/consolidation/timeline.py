"""One user's unread messages, in order of time across their conversations.

Progress goes by log position, so a history that is imported late is still read. Each conversation
has a cursor after its last message that was read. That cannot track a *single*: a memory of
another kind, one with no conversation, or a message that was revised. So one named key of the
user's notes which revision of each single has been read.
"""

import heapq
from collections import deque
from collections.abc import AsyncGenerator
from datetime import datetime
from hashlib import blake2b
from itertools import takewhile
from typing import NamedTuple, TypeAlias

from msgspec.structs import replace

from logmem.agents.consolidation.plans import CURSOR_KEY, SINGLES_KEY, Cursor, Move, cursor_in
from logmem.api.memory import Memory
from logmem.api.scoped import backend_of
from logmem.api.sessions.messages import MESSAGE_KIND
from logmem_projections.errors import ScopeError
from logmem_projections.format.events import Scope
from logmem_projections.query.lookups import GetExact
from logmem_projections.rows.types import Item

# A conversation by its name, or a single by its exact scope and its id.
Origin: TypeAlias = str | tuple[Scope, str]
# Where a user may have unread messages, each with a time that none of them is earlier than.
Backlog: TypeAlias = dict[Origin, datetime]

_PAGE = 200
# A model that has failed on this many is not asked about later ones until it does better.
_MOST_DEFERRED = 200
# Noted for a single in place of its revision, when the model has failed on it.
_DEFERRED = -1


class Unread(NamedTuple):
    item: Item
    origin: Origin
    # The model has failed on it before, so it is asked about this message alone.
    is_deferred: bool = False


class Timeline:
    """It holds the progress that it has loaded, so each turn needs a new one.

    It removes from `backlog` whatever turns out to have nothing left. Deferred messages are passed
    over if they are in `not_again`, or if that is None.
    """

    def __init__(
        self, user: Memory, backlog: Backlog, log: str, not_again: set[str] | None
    ) -> None:
        self.moves: dict[str, Move] = {}
        self.singles: dict[str, int] = {}
        self._user = user
        self._backlog = backlog
        self._log = log
        self._not_again = not_again
        self._loaded: dict[str, Move] = {}
        self._noted: dict[str, int] | None = None

    async def unread(self) -> AsyncGenerator[Unread, None]:
        """A conversation is opened only when the timeline reaches it, and keeps its log order."""
        heap = [(at, n, origin) for n, (origin, at) in enumerate(self._backlog.items())]
        heapq.heapify(heap)
        queues: dict[Origin, deque[Unread]] = {}
        while heap:
            _, number, origin = heapq.heappop(heap)
            if (queue := queues.get(origin)) is None:
                queue = queues[origin] = deque(await self._open(origin))
            else:
                yield (last := queue.popleft())
                if not queue and isinstance(origin, str) and not last.is_deferred:
                    queue += await self._page(origin, last.item)
            if queue:
                heapq.heappush(heap, (queue[0].item.at, number, origin))

    async def before(self, item: Item, limit: int) -> list[Item]:
        if item.conversation is None:
            return []
        chat = self._user.scope(conversation=item.conversation)
        return (await chat.recall(kind=MESSAGE_KIND, before=item, limit=limit))[::-1]

    async def is_read_already(self, each: Unread) -> bool:
        """A message that was revised before its first reading is also a single."""
        return not each.is_deferred and await self._noted_for(each.item) == each.item.revision

    def note(self, each: Unread, *, is_deferred: bool) -> None:
        """Move the progress past a message. The plan that holds these moves makes them last."""
        item = each.item
        if is_deferred and self._not_again is not None:
            self._not_again.add(_mark_of(item))
        if item.revision or not isinstance(each.origin, str):
            waits = is_deferred and not isinstance(each.origin, str)
            self.singles[_mark_of(item)] = _DEFERRED if waits else item.revision
        if isinstance(each.origin, str):
            move = self.moves[each.origin] = self._loaded[each.origin]
            deferred = [id for id in move.cursor.deferred if id != item.id] + [
                item.id
            ] * is_deferred
            passed = Cursor(self._log, item.offset, item.id, deferred, item.at)
            move.cursor = replace(move.cursor, deferred=deferred) if each.is_deferred else passed

    async def _open(self, origin: Origin) -> list[Unread]:
        if isinstance(origin, str):
            cursor = (await self._move_for(origin)).cursor
            failed = [item for id in cursor.deferred if (item := await self._message(origin, id))]
            cursor.deferred = [item.id for item in failed]
            new = await self._page(origin, await self._last_read(origin, cursor))
            due = new if len(failed) < _MOST_DEFERRED else []
        else:
            scope, id = origin
            item = (await backend_of(self._user).read(GetExact(scope, [id]), "fresh")).get(id)
            state = item and await self._noted_for(item)
            failed = [item] if item and state == _DEFERRED else []
            is_new = item is not None and state not in (_DEFERRED, item.revision)
            new = due = [Unread(item, origin)] if item and is_new else []
        if times := [item.at for item in failed] + [each.item.at for each in new[:1]]:
            self._backlog[origin] = min(times)
        else:
            del self._backlog[origin]
        skipped = self._not_again
        again = [] if skipped is None else [i for i in failed if _mark_of(i) not in skipped]
        return [*(Unread(item, origin, True) for item in again), *due]

    async def _move_for(self, name: str) -> Move:
        if name not in self._loaded:
            chat = self._user.scope(conversation=name)
            entry = await chat.fetch_entry(CURSOR_KEY, consistency="fresh")
            self._loaded[name] = Move(name, cursor_in(entry), entry.version if entry else 0)
        return self._loaded[name]

    async def _noted_for(self, item: Item) -> int | None:
        if self._noted is None:
            value = await self._user.fetch_named(SINGLES_KEY, consistency="fresh")
            self._noted = value if isinstance(value, dict) else {}
        return self.singles.get(mark := _mark_of(item), self._noted.get(mark))

    async def _page(self, name: str, after: Item | None) -> list[Unread]:
        chat = self._user.scope(conversation=name)
        items = await chat.recall(kind=MESSAGE_KIND, after=after, oldest_first=True, limit=_PAGE)
        return [Unread(item, name) for item in items]

    async def _last_read(self, name: str, cursor: Cursor) -> Item | None:
        chat = self._user.scope(conversation=name)
        if cursor.log == self._log:
            newest = await chat.recall(kind=MESSAGE_KIND, limit=1, consistency="fresh")
            return replace(newest[0], id="", offset=cursor.offset) if newest else None
        # The cursor is new, or came here with an export or a reshard, so its offset means nothing.
        last, at = await self._message(name, cursor.id) if cursor.id else None, cursor.at
        if last is None and at is not None:
            # That message has gone. To begin again would bring back forgotten facts.
            items = await chat.recall(kind=MESSAGE_KIND, limit=None, oldest_first=True)
            return [None, *takewhile(lambda item: item.at <= at, items)][-1]
        return last

    async def _message(self, name: str, id: str) -> Item | None:
        chat = self._user.scope(conversation=name)
        try:
            return await chat.get(id)
        except ScopeError:  # Several agents have used the id.
            items = await chat.recall(kind=MESSAGE_KIND, limit=None, oldest_first=True)
            return next((item for item in items if item.id == id), None)


def _mark_of(item: Item) -> str:
    """A name for the memory that holds nothing of it, and that an export and import keep."""
    names = item.agent, item.conversation, item.id, item.at.timestamp()
    return blake2b(repr(names).encode(), digest_size=8).hexdigest()
