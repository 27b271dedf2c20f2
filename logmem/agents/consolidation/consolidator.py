"""Finding the conversations that have new messages, and working through them.

The log says which they are. The place in it is saved only when none of them is left, so a worker
that starts from there misses nothing, and each conversation's own cursor skips what is done.
"""

import asyncio
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any

from msgspec import Struct

from logmem.agents.consolidation.conversation import Consolidated, Conversation, Reading
from logmem.agents.consolidation.protocol import BadReply
from logmem.api import arguments, calls
from logmem.api.arguments import Duration
from logmem.api.memory import Memory
from logmem.api.scoped import backend_of
from logmem.api.sessions.messages import MESSAGE_KIND, Message
from logmem.engine.backend import Write
from logmem.runtime.callbacks import call_hook
from logmem_projections.errors import (
    Corrupt,
    InvalidInput,
    LogmemError,
    LogMismatch,
    OutcomeUnknown,
    Unavailable,
)
from logmem_projections.format.events import RESERVED, Scope

_POSITION_KEY = "consolidation/position"
# So many failures in a row mean that the model is down, and the run ends.
_MOST_FAILURES = 3
# Any other error of the store is one user's alone.
_STORE_FAILURES = (Corrupt, LogMismatch, OutcomeUnknown, Unavailable)


class _ModelFailed(Exception):
    """It says nothing that could quote a message."""


class _Pending(Struct):
    began: datetime
    failures: int = 0
    runs: int = 0


class Consolidator:
    """Draws keyed facts from the messages of the users in a scope.

    `model` takes a list of chat messages and returns the text of its reply.
    """

    def __init__(
        self,
        mem: Memory,
        model: Callable[[list[Message]], Any],
        *,
        batch: int = 20,
        timeout: Duration = 120,
        concurrency: int = 4,
        since: datetime | None = None,
    ) -> None:
        self._mem = calls.checked_memory(mem)
        if mem.conversation is not None:
            raise InvalidInput("facts belong to a user; pass a scope that has no conversation")
        self._model = calls.checked_function(model, "model")
        self._batch = calls.checked_cap(arguments.checked_size(batch, "batch"), "batch") or 1
        self._concurrency = calls.checked_cap(concurrency, "concurrency") or 1
        self._timeout = arguments.duration(timeout, "timeout").total_seconds()
        self._since = None if since is None else arguments.moment(since, "since")
        self._position: str | None = None
        self._keeps_position = self._mem
        self._pending: defaultdict[str, dict[str, _Pending]] = defaultdict(dict)
        self._failures = 0
        self._running = asyncio.Lock()

    async def run(self) -> Consolidated:
        """Work through all that is logged so far. What the model fails on waits for later."""
        async with self._running:
            # A log that cannot hold facts says so before any model is paid for.
            await backend_of(self._mem).write(Write([], format=2))
            await self._find_new_messages()
            done, users, self._failures = Consolidated(), [*self._pending], 0
            log = str(self._position).rpartition(":")[0]
            reading = Reading(self._ask, self._batch, self._since, log, done)
            random.shuffle(users)  # Or all workers would ask the model about the same user.
            queue = iter(users)
            workers = (self._work(queue, reading) for _ in range(self._concurrency))
            for error in filter(None, await asyncio.gather(*workers, return_exceptions=True)):
                raise error
            done.waiting = sum(map(len, self._pending.values()))
            if users and not done.waiting:
                await self._keeps_position.set_named(_POSITION_KEY, calls.verbatim(self._position))
            return done

    async def _find_new_messages(self) -> None:
        if self._position is None:
            self._position = await self._keeps_position.fetch_named(
                _POSITION_KEY, "start", consistency="fresh"
            )
        try:
            async for change in self._mem.watch(self._position, follow=False):
                is_message = change.kind == MESSAGE_KIND and change.type == "remembered"
                if is_message and change.user and change.conversation:
                    at = change.data.get("at") or change.time
                    began = datetime.fromisoformat(at) if isinstance(at, str) else at
                    self._pending[change.user].setdefault(change.conversation, _Pending(began))
                self._position = change.position
        except (InvalidInput, LogMismatch):
            if self._position == "start":
                raise
            self._position = "start"  # The store was restored, or imported into another log.
            await self._find_new_messages()

    async def _work(self, users: Iterator[str], reading: Reading) -> None:
        for user in users:
            pending = self._pending[user]
            # In the order of time, so that a fact is there before the message that retires it.
            for name in sorted(
                pending, key=lambda name: (pending[name].failures, pending[name].began)
            ):
                if self._failures >= _MOST_FAILURES:
                    return
                conversation = Conversation(self._mem.scope(user=user), name, reading)
                try:
                    # Deferred messages cost a call each, so they wait ever more runs.
                    if await conversation.catch_up(retry=pending[name].runs.bit_count() <= 1):
                        del pending[name]
                    else:
                        pending[name].runs += 1
                except _STORE_FAILURES:
                    raise
                except (_ModelFailed, LogmemError) as error:
                    reading.done.error = str(error)
                    calls.logger.warning("a conversation waits for a later run: %s", error)
                    pending[name].failures += 1
                    break  # Or one user's bad luck could end the run for all.
            if not pending:
                del self._pending[user]

    async def _ask(self, prompt: list[Message]) -> object:
        try:
            async with asyncio.timeout(self._timeout):
                reply = await call_hook(self._model, prompt)
        except BadReply:
            raise
        except Exception as error:
            self._failures += 1
            calls.logger.debug("why the model failed", exc_info=True)
            cause = str(error) if isinstance(error, LogmemError) else type(error).__name__
            raise _ModelFailed(f"the model failed: {cause}") from None
        self._failures = 0
        return reply


class ShardConsolidator(Consolidator):
    """For a handle on one shard's engine. The namespace's own keys lie in another shard."""

    def __init__(self, mem: Memory, model: Callable[[list[Message]], Any]) -> None:
        super().__init__(mem, model)
        self._keeps_position = Memory(backend_of(mem), Scope(RESERVED, mem.namespace))
