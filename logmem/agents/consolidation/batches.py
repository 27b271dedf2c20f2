"""One user's backlog to facts, a batch at a time: fill a prompt, ask, and log the plan."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from datetime import datetime
from functools import partial
from zoneinfo import ZoneInfo

from msgspec import Struct, field
from msgspec.structs import replace

from logmem.agents.consolidation import protocol
from logmem.agents.consolidation.asking import Asker
from logmem.agents.consolidation.decisions import Fact, Planner, fact_of, same_key
from logmem.agents.consolidation.plans import Plan, Step, Turn
from logmem.agents.consolidation.protocol import Prompt, is_users, size_of, words_of
from logmem.agents.consolidation.replies import BadReply, TooLong, decisions_in
from logmem.agents.consolidation.timeline import Backlog, Timeline, Unread
from logmem.agents.profile import current_facts
from logmem.api import calls
from logmem.api.memory import Memory
from logmem.api.scoped import scope_of_handle
from logmem.api.sessions.tokens import count_tokens
from logmem_projections.format.results import Result
from logmem_projections.rows.types import Item, scope_of

# The messages of its conversation that come with a message whose batch cuts that conversation.
_CONTEXT = 6
# A batch that gets a bad reply is halved, down to so many of the user's messages.
_DEFERRED_TOGETHER = 4
_MOST_BAD_REPLIES = 8
_MOST_MESSAGES = 2000
_LONGEST_QUERY = 20_000
# What the prompt's own brackets and field names take.
_FRAME_TOKENS = 40


class Decided(Result):
    """One write that a dry run would have made. `sources` are the ids of its messages."""

    user: str | None
    action: str
    key: str
    text: str | None
    at: datetime
    sources: list[str]


class Consolidated(Result):
    """What one run did. `waiting` counts the conversations that a later run must come back to."""

    messages: int = 0
    added: int = 0
    superseded: int = 0
    retired: int = 0
    waiting: int = 0
    error: str | None = None
    repeated: int = 0
    passed_over: int = 0
    calls: int = 0
    tokens: int = 0
    decisions: list[Decided] = field(default_factory=list)


class Run(Struct):
    """What all the users of one run share."""

    asker: Asker
    instructions: str
    zone: ZoneInfo
    batch: int | None
    since: datetime | None
    log: str
    is_dry: bool
    done: Consolidated
    report: Callable[[], object]


class Batches:
    def __init__(self, user: Memory, backlog: Backlog, run: Run, *, retries: bool) -> None:
        self._user = user
        self._run = run
        self._new_timeline = partial(Timeline, user, backlog, run.log, set() if retries else None)
        # The most messages of the user's in a batch, while bad replies are being narrowed down.
        self._cap: int | None = None
        self._bad_replies = 0

    async def catch_up(self) -> None:
        """A dry run writes no progress and no facts, so it keeps both in memory."""
        run, timeline = self._run, self._new_timeline()
        facts: dict[str, Fact] | None = None
        while self._bad_replies < _MOST_BAD_REPLIES:
            turn = None if run.is_dry else await Turn.begin(self._user)
            if turn is not None:
                timeline, facts = self._new_timeline(), None
            async with aclosing(timeline.unread()) as unread:
                if (first := await anext(unread, None)) is None or run.asker.is_spent:
                    return
                facts = await self._facts_at(first.item.at) if facts is None else facts
                fact_room, room = self._rooms(facts)
                prompt = Prompt(run.instructions, run.zone, room)
                batch = await self._fill(prompt, timeline, first, unread)
            try:
                if (steps := await self._ask(prompt, facts, fact_room)) is None:
                    return
            except TooLong:
                continue
            except BadReply as error:
                self._bad_replies += 1
                if (own := sum(map(is_users, prompt.shown))) > _DEFERRED_TOGETHER:
                    self._cap = own // 2
                    continue
                calls.logger.warning("some messages are deferred: %s", error)
                run.done.error, steps = str(error), None
            await self._finish(turn, timeline, batch, prompt, steps)

    async def _facts_at(self, moment: datetime) -> dict[str, Fact]:
        """Those that are current, and for old messages also those that have ended since."""
        own, then = (
            scope_of_handle(self._user),
            self._user.recall(keyed=True, as_of=moment, limit=None),
        )
        items = [item for item in await then if scope_of(item) == own]
        items += await current_facts(self._user)
        return {same_key(str(item.key)): fact_of(item) for item in items}

    def _rooms(self, facts: dict[str, Fact]) -> tuple[int, int]:
        """The tokens for facts and messages. Facts get a fifth, and more if their keys need it."""
        run = self._run
        room = run.asker.max_tokens - count_tokens(run.instructions) - _FRAME_TOKENS
        keys = sum(size_of(fact.key) for fact in facts.values())
        whole = keys + sum(size_of({"key": "", "text": fact.text}) for fact in facts.values())
        taken = min(
            whole, max(room // 5, keys + room // 10), max(room // 2, min(keys, room * 3 // 4))
        )
        return taken, room - taken

    async def _fill(
        self,
        prompt: Prompt,
        timeline: Timeline,
        first: Unread,
        rest: AsyncGenerator[Unread, None],
    ) -> list[Unread]:
        """The next messages, as many as fit. Those that are not worth showing take no room."""
        batch: list[Unread] = []
        each: Unread | None = first
        since, own = self._run.since, 0
        while each is not None and not (each.is_deferred and batch):
            item = each.item
            is_wanted = (since is None or item.at >= since) and bool(words_of(item))
            is_twice = item.revision and item in prompt.shown
            if is_wanted and not is_twice and not await timeline.is_read_already(each):
                has_context = each.is_deferred or prompt.has_chat_of(item)
                before = [] if has_context else await timeline.before(item, _CONTEXT)
                if not prompt.add(item, [i for i in before if since is None or i.at >= since]):
                    break
                own += is_users(item)
            batch.append(each)
            if (
                each.is_deferred
                or own == self._cap
                or len(batch) == (self._run.batch or _MOST_MESSAGES)
            ):
                break
            each = await anext(rest, None)
        return batch

    async def _ask(self, prompt: Prompt, facts: dict[str, Fact], room: int) -> list[Step] | None:
        """The steps for a prompt's messages, or None if the run may make no more calls."""
        if not any(map(is_users, prompt.shown)):
            return []
        by_age = sorted(facts.values(), key=lambda fact: (fact.at, fact.key))
        newest = by_age[::-1]
        texts, keys = protocol.fact_rows(((fact.key, fact.text) for fact in newest), room)
        if len(texts) < len(facts):
            query = " ".join(words_of(item) for item in prompt.shown if is_users(item))
            found = await self._user.recall(query[:_LONGEST_QUERY], keyed=True, limit=100)
            rank = {item.key: place for place, item in enumerate(found)}
            best = sorted(newest, key=lambda fact: rank.get(fact.key, len(rank)))
            texts, keys = protocol.fact_rows(((fact.key, fact.text) for fact in best), room)
        if self._run.asker.is_spent:  # Another user's call may have been the last.
            return None
        texts = {fact.key: texts[fact.key] for fact in by_age if fact.key in texts}
        reply = await self._run.asker.ask(prompt.messages(texts, keys))
        decisions = decisions_in(reply, len(prompt.shown))
        self._cap, self._bad_replies = self._cap and 2 * self._cap, 0
        planner = Planner(facts, prompt, self._run.zone, partial(calls.new_id, self._user))
        return planner.steps_for(decisions)

    async def _finish(
        self,
        turn: Turn | None,
        timeline: Timeline,
        batch: list[Unread],
        prompt: Prompt,
        steps: list[Step] | None,
    ) -> None:
        """Log the plan and apply it. With no `steps` the user's messages are deferred."""
        done, failed = self._run.done, [] if steps is not None else prompt.shown
        for each in batch:
            timeline.note(each, is_deferred=each.item in failed and is_users(each.item))
        if turn is not None:
            # The plan is withdrawn with any message that the model saw, since it may quote it.
            seen: list[Item] = [*prompt.shown, *prompt.context] if steps else []
            bare = [replace(item, content=None, metadata={}) for item in seen]
            plan = Plan(bare, steps or [], [*timeline.moves.values()], timeline.singles)
            if not await turn.take(plan, seen):
                return
        done.messages += 0 if steps is None else len(batch)
        for step in steps or ():
            done.added += step.action == "add"
            done.superseded += step.action == "supersede"
            done.retired += step.action == "retire"
            done.repeated += step.action == "repeat"
            if turn is None:
                ids = [prompt.shown[place].id for place in step.sources]
                action = "retire" if step.text is None else step.action
                done.decisions.append(
                    Decided(self._user.user, action, step.key, step.text, step.at, ids)
                )
        self._run.report()
