"""Finding the users who have new messages, and working through them.

The log says who they are. The place in it is saved only when nothing is left, so a worker that
starts from there misses nothing, and each user's own progress skips what is done.
"""

import asyncio
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from hashlib import sha256
from typing import Any
from zoneinfo import ZoneInfo

from logmem.agents.consolidation.asking import Asker, ModelFailed
from logmem.agents.consolidation.batches import Batches, Consolidated, Run
from logmem.agents.consolidation.plans import PLAN_KIND
from logmem.agents.consolidation.protocol import instructions_with
from logmem.agents.consolidation.timeline import Backlog, Origin
from logmem.api import arguments, calls
from logmem.api.arguments import Duration, Name, Zone
from logmem.api.memory import Memory
from logmem.api.scoped import backend_of
from logmem.api.sessions.listing import PLACEHOLDER_KIND
from logmem.api.sessions.messages import MESSAGE_KIND, Message
from logmem.api.sessions.tokens import count_tokens
from logmem.engine.backend import Write
from logmem.engine.options import Progress
from logmem_projections.errors import (
    Corrupt,
    InvalidInput,
    LogmemError,
    LogMismatch,
    OutcomeUnknown,
    Unavailable,
)
from logmem_projections.fold.effects import Change
from logmem_projections.format.events import RESERVED, Scope
from logmem_projections.format.messages import is_chat
from logmem_projections.format.values import check_name

_POSITION_KEY = "consolidation/position"
# The least room for messages that a prompt must have beside its instructions.
_FEWEST_TOKENS = 150
# Any other error of the store is one user's alone.
_STORE_FAILURES = (Corrupt, LogMismatch, OutcomeUnknown, Unavailable)


class Consolidator:
    """Draws keyed facts from the messages of the users in a scope.

    `model` takes a list of chat messages and returns the text of its reply.
    """

    def __init__(
        self,
        mem: Memory,
        model: Callable[[list[Message]], Any],
        *,
        instructions: str | None = None,
        language: Name | None = None,
        timezone: Zone | None = None,
        kinds: Sequence[str | None] = (MESSAGE_KIND,),
        max_tokens: int = 8000,
        batch: int | None = None,
        timeout: Duration = 120,
        concurrency: int = 4,
        since: datetime | None = None,
    ) -> None:
        """Nothing is read until `run`.

        Args:
            instructions: What matters to your product, in a sentence or two.
            language: The language to write facts in, by its code or its name.
            timezone: The users' zone, such as Europe/Lisbon, for dates in messages. Else UTC.
            max_tokens: The most tokens in one call's prompt.
            batch: The most messages in one call.
            since: Pass over earlier messages, for good.
        """
        self._mem = calls.checked_memory(mem)
        if mem.conversation is not None:
            raise InvalidInput("facts belong to a user; pass a scope that has no conversation")
        if not isinstance(instructions, str | None):
            raise InvalidInput(f"instructions must be a text, not {type(instructions).__name__}")
        language = None if language is None else check_name(language, "language")
        self._instructions = instructions_with(instructions, language)
        self._zone = ZoneInfo(arguments.time_zone(timezone))
        self._kinds = _checked_kinds(kinds)
        fewest = count_tokens(self._instructions) + _FEWEST_TOKENS
        if arguments.checked_size(max_tokens, "max_tokens") < fewest:
            raise InvalidInput(
                f"max_tokens leaves no room for messages beside the instructions; "
                f"make it {fewest:,} or more"
            )
        seconds = arguments.duration(timeout, "timeout").total_seconds()
        self._asker = Asker(calls.checked_function(model, "model"), seconds, max_tokens, fewest)
        self._batch = calls.checked_cap(batch, "batch")
        self._concurrency = calls.checked_cap(concurrency, "concurrency") or 1
        self._since = None if since is None else arguments.moment(since, "since")
        # Other kinds have a place of their own, so that adding a kind reads what is stored of it.
        others = sha256(repr(sorted(map(str, self._kinds))).encode()).hexdigest()[:12]
        self._position_key = _POSITION_KEY + ("" if self._kinds == {MESSAGE_KIND} else f"/{others}")
        self._position: str | None = None
        self._keeps_position = self._mem
        self._backlogs: defaultdict[str, Backlog] = defaultdict(dict)
        # For each user, the runs that have ended with some of their messages left.
        self._runs: Counter[str] = Counter()
        self._new = 0
        self._running = asyncio.Lock()

    async def run(
        self,
        *,
        dry_run: bool = False,
        max_calls: int | None = None,
        progress: Progress | None = None,
    ) -> Consolidated:
        """Work through all that is logged so far. What the model fails on waits for a later run.

        Args:
            dry_run: Ask the model and give its decisions, but write nothing.
            max_calls: Stop after so many calls of the model.
        """
        arguments.check_count(max_calls, "max_calls")
        async with self._running:
            if not dry_run:  # A log that cannot hold facts says so before any model is paid for.
                await backend_of(self._mem).write(Write([], format=2))
            done, asker = Consolidated(), self._asker
            await self._find_new_messages(done)
            backlogs = {u: dict(b) if dry_run else b for u, b in self._backlogs.items()}

            def report() -> None:
                if progress is not None:
                    progress(min(done.messages, self._new), self._new)

            asker.begin_run(max_calls)
            log = str(self._position).rpartition(":")[0]
            run = Run(
                asker, self._instructions, self._zone, self._batch, self._since, log, bool(dry_run),
                done, report,
            )  # fmt: skip
            # In a random order, or all workers would ask the model about the same user.
            queue = iter(random.sample([*backlogs.items()], len(backlogs)))
            workers = (self._work(queue, run) for _ in range(self._concurrency))
            for error in filter(None, await asyncio.gather(*workers, return_exceptions=True)):
                raise error
            done.calls, done.tokens = asker.calls, asker.tokens
            done.waiting = sum(len({*map(_conversation_of, each)}) for each in backlogs.values())
            if not dry_run:
                self._new = max(self._new - done.messages, 0) if done.waiting else 0
                if (backlogs or done.passed_over) and not done.waiting:
                    position = calls.verbatim(self._position)
                    await self._keeps_position.set_named(self._position_key, position)
            return done

    async def _find_new_messages(self, done: Consolidated) -> None:
        if self._position is None:
            self._position = await self._keeps_position.fetch_named(
                self._position_key, "start", consistency="fresh"
            )
        try:
            async for change in self._mem.watch(self._position, follow=False):
                if change.type in ("remembered", "revised") and change.key is None:
                    self._take_note(change, done)
                self._position = change.position
        except (InvalidInput, LogMismatch):
            if self._position == "start":
                raise
            self._position = "start"  # The store was restored, or imported into another log.
            await self._find_new_messages(done)

    def _take_note(self, change: Change, done: Consolidated) -> None:
        is_unlabelled_chat = change.kind is None and is_chat(change.data.get("content"))
        kind = MESSAGE_KIND if is_unlabelled_chat else change.kind
        if change.user is None or kind not in self._kinds:
            done.passed_over += not change.redacted and kind not in (PLAN_KIND, PLACEHOLDER_KIND)
            return
        origin: Origin | None = change.conversation
        if origin is None or change.kind != MESSAGE_KIND or change.type == "revised":
            if change.redacted:
                return
            scope = Scope(change.namespace, change.user, change.agent, change.conversation)
            origin = scope, str(change.id)
        given = change.data.get("at") or change.time
        at = datetime.fromisoformat(given) if isinstance(given, str) else given
        backlog = self._backlogs[change.user]
        backlog[origin] = min(at, backlog.get(origin, at))
        self._new += 1

    async def _work(self, backlogs: Iterator[tuple[str, Backlog]], run: Run) -> None:
        for user, backlog in backlogs:
            if run.asker.is_spent:
                return
            # Deferred messages cost a call each, so they wait ever more runs.
            retries = self._runs[user].bit_count() <= 1
            try:
                await Batches(self._mem.scope(user=user), backlog, run, retries=retries).catch_up()
            except _STORE_FAILURES:
                raise
            except (ModelFailed, LogmemError) as error:
                run.done.error = str(error)
                calls.logger.warning("a user's messages wait for a later run: %s", error)
                continue
            if not (run.is_dry or (backlog and run.asker.is_spent)):
                self._runs[user] += 1
                if not backlog:
                    del self._backlogs[user], self._runs[user]


class ShardConsolidator(Consolidator):
    """For a handle on one shard's engine. The namespace's own keys lie in another shard."""

    def __init__(self, mem: Memory, model: Callable[[list[Message]], Any], **options: Any) -> None:
        super().__init__(mem, model, **options)
        self._keeps_position = Memory(backend_of(mem), Scope(RESERVED, mem.namespace))


def _checked_kinds(kinds: object) -> set[str | None]:
    if not isinstance(kinds, list | tuple | set | frozenset) or not kinds:
        raise InvalidInput(f'kinds must be a list such as ["message", "note"], not {kinds!r:.60}')
    return {None if kind is None else check_name(kind, "kind") for kind in kinds}


def _conversation_of(origin: Origin) -> str | None:
    return origin if isinstance(origin, str) else origin[0].conversation
