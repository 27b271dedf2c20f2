"""Applying a model's decisions exactly once, with any number of workers and crashes.

A model may answer differently each time, so its decisions are first logged as a plan, and only then
applied. A user's plans take turns, numbered by the version of one named key:

1. A worker reads the turn, then the facts and the messages, and asks the model.
2. It remembers its plan under the turn's id. An id is used once, so the first plan wins.
3. Whoever finds a plan applies it. Its writes have ids of their own, so a repeat adds nothing.
4. It moves the conversations' cursors and the turn on, by compare-and-set, and forgets the plan.

A plan is a memory with its messages as sources, so it is withdrawn and purged with them.
"""

from contextlib import suppress
from datetime import datetime

from msgspec import MsgspecError, Struct, convert, json, to_builtins

from logmem.api import calls
from logmem.api.calls import verbatim
from logmem.api.memory import Memory
from logmem.api.scoped import backend_of, scope_of_handle
from logmem_projections.errors import Conflict, NotFound
from logmem_projections.format.events import Time
from logmem_projections.query.lookups import GetExact
from logmem_projections.rows.types import Entry, Item

FACT_KIND = "fact"
PLAN_KIND = "consolidation"
CURSOR_KEY = "consolidation/cursor"
SINGLES_KEY = "consolidation/read"
_TURN_KEY = "consolidation/turn"


class Cursor(Struct):
    """The last message that was read, and those to ask about again. Offsets are `log`'s own."""

    log: str = ""
    offset: int = -1
    id: str = ""
    deferred: list[str] = []
    at: Time | None = None


class Move(Struct):
    """A conversation's new cursor, and the version of the one that it replaces."""

    conversation: str
    cursor: Cursor
    cursor_version: int


class Step(Struct):
    """With no `text` it retires the key. `sources` are places in the plan's `messages`."""

    id: str
    key: str
    text: str | None
    at: datetime
    sources: list[int]
    action: str = ""
    # The id of a retirement that was dated in the future, and that no longer applies.
    cancels: str | None = None


class Plan(Struct):
    messages: list[Item]
    steps: list[Step]
    moves: list[Move] = []
    singles: dict[str, int] = {}


class Turn:
    def __init__(self, user: Memory, version: int) -> None:
        self._user = user
        self._version = version
        self._id = f"consolidation-{version}"

    @classmethod
    async def begin(cls, user: Memory) -> "Turn":
        """The next free turn, once whatever an earlier worker left has been finished."""
        while True:
            entry = await user.fetch_entry(_TURN_KEY, consistency="fresh")
            turn = cls(user, entry.version if entry else 0)
            if entry is not None and isinstance(entry.value, str):
                await _forget_own(user, entry.value)
            if not await turn._finish():
                return turn

    async def take(self, plan: Plan, sources: list[Item]) -> bool:
        """Whether this plan was the one to be applied."""
        # As bytes, which no search or prompt reads.
        packed = json.encode(plan)
        try:
            await self._user.remember(packed, id=self._id, kind=PLAN_KIND, sources=sources)
        except NotFound:  # A message was forgotten while the model was reading it.
            return False
        return await self._finish() == packed

    async def _finish(self) -> bytes | bool:
        """The plan that held this turn, True if that is gone, or False if the turn is free."""
        held = await _own(self._user, self._id)
        if not held:
            return False
        item = held[self._id]
        if plan := _plan_in(item):
            await self._apply(plan)
        with suppress(Conflict):
            await self._user.set_named(_TURN_KEY, verbatim(self._id), if_version=self._version)
        await _forget_own(self._user, self._id)
        return item.content if item and plan else True

    async def _apply(self, plan: Plan) -> None:
        for step in plan.steps:
            sources = [plan.messages[place] for place in step.sources]
            if step.cancels is not None:
                await self._user.forget(step.cancels, undo=True)
            with suppress(NotFound):
                if step.text is None:
                    await self._user.retire(step.key, id=step.id, at=step.at, sources=sources)
                else:
                    await self._user.remember(
                        step.text,
                        id=step.id,
                        key=step.key,
                        kind=FACT_KIND,
                        at=step.at,
                        sources=sources,
                    )
        if plan.singles:
            await self._user.update_named(SINGLES_KEY, verbatim(plan.singles))
        await calls.for_each(self._move, plan.moves)

    async def _move(self, move: Move) -> None:
        chat, cursor = self._user.scope(conversation=move.conversation), to_builtins(move.cursor)
        with suppress(Conflict):
            await chat.set_named(CURSOR_KEY, verbatim(cursor), if_version=move.cursor_version)


def cursor_in(entry: Entry | None) -> Cursor:
    """A user's tools can write under any key or id, so neither this nor a plan is trusted."""
    with suppress(MsgspecError):
        return convert(entry and entry.value, Cursor)
    return Cursor()


def _plan_in(item: Item | None) -> Plan | None:
    if item and item.kind == PLAN_KIND and isinstance(item.content, bytes):
        with suppress(MsgspecError):
            plan = json.decode(item.content, type=Plan)
            # A plan that was stored with one conversation has that move's fields as its own.
            if not (plan.moves or plan.singles):
                plan.moves = [json.decode(item.content, type=Move)]
            return plan
    return None


async def _own(user: Memory, id: str) -> dict[str, Item | None]:
    return await backend_of(user).read(GetExact(scope_of_handle(user), [id]), "fresh")


async def _forget_own(user: Memory, id: str) -> None:
    if (item := (await _own(user, id)).get(id)) and _plan_in(item):
        await user.forget(item)
