"""One conversation's new messages to facts, a batch at a time."""

from collections.abc import Awaitable, Callable
from datetime import datetime
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import replace

from logmem.agents.consolidation import protocol
from logmem.agents.consolidation.plans import CURSOR_KEY, Cursor, Plan, Step, Turn, cursor_in
from logmem.agents.consolidation.protocol import BadReply, Decision, same_key, text_of_message
from logmem.agents.profile import current_facts
from logmem.api import calls
from logmem.api.memory import Memory
from logmem.api.sessions.messages import MESSAGE_KIND, Message, is_from_user, message_of, role_of
from logmem_projections.errors import ScopeError
from logmem_projections.format.results import Result
from logmem_projections.rows.types import Item

_CHARACTERS_IN_A_BATCH = 12_000
_FACTS_SHOWN = 50
# A model that has failed on this many is not asked about later ones until it does better.
_MOST_DEFERRED = 200


class Consolidated(Result):
    """What one run did. `waiting` counts the conversations that a later run must come back to."""

    messages: int = 0
    added: int = 0
    superseded: int = 0
    retired: int = 0
    waiting: int = 0
    error: str | None = None


class Reading(Struct):
    """What all the conversations of one run share."""

    ask: Callable[[list[Message]], Awaitable[object]]
    batch: int
    since: datetime | None
    log: str
    done: Consolidated


class Conversation:
    def __init__(self, user: Memory, name: str, reading: Reading) -> None:
        self._user = user
        self._chat = user.scope(conversation=name)
        self._name = name
        self._reading = reading

    async def catch_up(self, *, retry: bool) -> bool:
        """Whether nothing is left. Messages that got a bad reply are tried alone, with `retry`."""
        due: set[str] | None = None
        while True:
            turn = await Turn.begin(self._user)
            entry = await self._chat.fetch_entry(CURSOR_KEY, consistency="fresh")
            cursor = cursor_in(entry)
            due = {*cursor.deferred} if due is None and retry else due or set()
            if again := next((name for name in cursor.deferred if name in due), None):
                due.remove(again)
                cursor.deferred.remove(again)
                batch = [item] if (item := await self._message(again)) else []
            elif len(cursor.deferred) < _MOST_DEFERRED and (batch := await self._after(cursor)):
                last = batch[-1]
                cursor = Cursor(self._reading.log, last.offset, last.id, cursor.deferred, last.at)
            else:
                return not cursor.deferred
            plan = Plan(self._name, cursor, entry.version if entry else 0, [], [])
            await self._consolidate(batch, turn, plan)

    async def _consolidate(self, batch: list[Item], turn: Turn, plan: Plan) -> None:
        shown, done = [*filter(self._is_worth_showing, batch)], self._reading.done
        facts: dict[str, Item] = {}
        read = len(batch)
        if any(is_from_user(message_of(item)) for item in shown):
            shown = [*await self._question_before(batch[0]), *shown]
            facts = {same_key(str(fact.key)): fact for fact in await current_facts(self._user)}
            try:
                related = await self._related([*facts.values()], shown)
                reply = await self._reading.ask(protocol.prompt_for(related, shown))
                decisions = protocol.decisions_in(reply, len(shown))
                plan.steps = [*filter(None, (self._step(d, facts, shown) for d in decisions))]
            except BadReply as error:
                calls.logger.warning("some messages are deferred: %s", error)
                plan.cursor.deferred += [item.id for item in shown if item in batch]
                done.error, read = str(error), 0
        sources = shown if plan.steps else []
        plan.messages = [replace(item, content=None, metadata={}) for item in sources]
        if await turn.take(plan, sources):
            done.messages += read
            for step in plan.steps:
                if step.text is None:
                    done.retired += 1
                elif (old := facts.get(same_key(step.key))) is None:
                    done.added += 1
                elif old.content != step.text:
                    done.superseded += 1

    def _step(self, decision: Decision, facts: dict[str, Item], shown: list[Item]) -> Step | None:
        old, retires = facts.get(same_key(decision.key)), decision.action == "retire"
        if retires and old is None:
            return None
        # A fact that cites nothing rests on them all, so that forgetting any one withdraws it.
        places = sorted({number - 1 for number in decision.sources}) or [*range(len(shown))]
        return Step(
            calls.new_id(self._user),
            str(old.key) if old else same_key(decision.key),
            None if retires else str(decision.text).strip(),
            max(shown[place].at for place in places),
            places,
        )

    async def _after(self, cursor: Cursor) -> list[Item]:
        newest = await self._chat.recall(kind=MESSAGE_KIND, limit=1, consistency="fresh")
        if not newest:
            return []
        if cursor.log == self._reading.log:
            last: Item | None = replace(newest[0], offset=cursor.offset)
        else:  # The cursor is new, or came here with an export or a reshard.
            last = await self._last_read(cursor) if cursor.id else None
        batch: list[Item] = []
        room = _CHARACTERS_IN_A_BATCH
        for item in await self._chat.recall(
            kind=MESSAGE_KIND, after=last, oldest_first=True, limit=self._reading.batch
        ):
            room -= len(text_of_message(item))
            if batch and room < 0:
                break
            batch.append(item)
        return batch

    async def _last_read(self, cursor: Cursor) -> Item | None:
        """By time, if that message has gone. To begin again would bring back forgotten facts."""
        last, at = await self._message(cursor.id), cursor.at
        if last is None and at is not None:
            items = await self._chat.recall(kind=MESSAGE_KIND, limit=None, oldest_first=True)
            return [None, *takewhile(lambda item: item.at <= at, items)][-1]
        return last

    async def _message(self, id: str) -> Item | None:
        try:
            return await self._chat.get(id)
        except ScopeError:  # Several agents have used the id.
            items = await self._chat.recall(kind=MESSAGE_KIND, limit=None, oldest_first=True)
            return next((item for item in items if item.id == id), None)

    async def _question_before(self, first: Item) -> list[Item]:
        """A short answer means nothing without what was asked."""
        before = await self._chat.recall(kind=MESSAGE_KIND, before=first, limit=1)
        return [i for i in before if self._is_worth_showing(i) and not is_from_user(message_of(i))]

    async def _related(self, facts: list[Item], shown: list[Item]) -> list[Item]:
        """Those that share words with the messages, and then the newest."""
        if len(facts) <= _FACTS_SHOWN:
            return facts
        query = " ".join(map(text_of_message, shown))
        found = await self._user.recall(query, keyed=True, limit=_FACTS_SHOWN)
        best = {item.id for item in found}
        return sorted(facts, key=lambda fact: fact.id not in best)[:_FACTS_SHOWN]

    def _is_worth_showing(self, item: Item) -> bool:
        """Tools bring in strangers' text, and system messages are not the user's."""
        message, since = message_of(item), self._reading.since
        speaks = is_from_user(message) or role_of(message) in ("assistant", "ai", "model")
        return speaks and (since is None or item.at >= since) and bool(text_of_message(item))
