"""Answers queries from one projection, once it is as new as the caller asked.

A fresh read must see every write that was acknowledged before it began, so its target is the log's
end offsets. A local read needs only this handle's own writes. Either waits for the follower to
reach that target, and then runs in one transaction, on the event loop unless it proves long.
Long reads go to one thread and the longest to another, and on each the users take turns.

A key or a conversation lies in one partition, so a fresh read of it goes ahead while another
partition has no leader. While a full disk stops the fold, a local read answers from what is folded.

Most reads find nothing new. The reader remembers the very objects (the log's ends, the handle's
acknowledged offsets and the generation) with which it last caught up. The log and the appender
make a new object whenever they move, so three identity tests prove that a read may go ahead.
"""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from logmem.engine.appender import Appender
from logmem.engine.follower import Follower
from logmem.engine.lifecycle import Lifecycle
from logmem.engine.options import Consistency, check_consistency
from logmem.logs.base import Log
from logmem.runtime.fair_queue import FairQueue
from logmem_projections.errors import Damaged
from logmem_projections.fold.projector import Cursors, reached
from logmem_projections.format.events import Scope
from logmem_projections.query import idle
from logmem_projections.query.base import Now, Query
from logmem_projections.query.partitions import only_partition
from logmem_projections.query.progress import FoldedUpTo
from logmem_projections.storage.files import STORAGE_ERRORS, DiskFull, explained
from logmem_projections.storage.generation import Generation
from logmem_projections.storage.scans import (
    Budget,
    Interruptible,
    OverBudget,
    Transaction,
    charged_to,
)

_T = TypeVar("_T")

_ROWS_ON_THE_LOOP = 2000
# A tenant with long reads in the queue is probably making another, so it gets less of the loop.
_ROWS_ON_THE_LOOP_IF_BUSY = 200
# The most rows that a read may touch on each thread, before it starts again on the next one.
LANE_ROWS = (20_000, 2**62)
# Most reads never suspend, so without a yield a polling loop would starve the writer's task.
_READS_BETWEEN_YIELDS = 256
_READ_LOCALLY = 'Until then, consistency="local" reads what is folded'


class Reader:
    def __init__(
        self,
        lifecycle: Lifecycle,
        log: Log,
        appender: Appender,
        follower: Follower,
        lanes: Sequence[FairQueue],
        now: Now,
        default: Consistency,
    ) -> None:
        self.reads = 0
        self.on_long_read: Callable[[], None] = lambda: None
        self._lifecycle = lifecycle
        self._log = log
        self._appender = appender
        self._follower = follower
        self._database = follower.database
        self._lanes = lanes
        self._busy = lanes[0].waiting
        self._now = now
        self._default = default
        # The newest cursors that a read has seen. No later one sees less, even during a rebuild.
        self._seen: Cursors = appender.acknowledged
        self._caught_up_in: Generation | None = None
        self._caught_up_ends: Cursors = ()
        self._caught_up_own: Cursors = ()
        # The earliest idle deadline, and the commit and the generation in which it was read.
        self._deadline: tuple[bytes | None, int, Generation | None] = None, -1, None
        lifecycle.on_end.append(self._forget_caught_up)
        follower.recovery.on_loss = self._forget_caught_up
        follower.recovery.on_rebuild.append(self._forget_seen)

    async def read(self, query: Query[_T], consistency: Consistency | None) -> _T:
        self.reads += 1
        deadline = None
        try:
            txn = self._begin_if_caught_up(self._default if consistency is None else consistency)
            if txn is None:
                deadline = self._lifecycle.deadline()
                txn = await self._begin(query, consistency, deadline)
            try:
                busy = self._busy and _tenant_of(query) in self._busy
                budget = Budget(_ROWS_ON_THE_LOOP_IF_BUSY if busy else _ROWS_ON_THE_LOOP)
                if query.hides_idle:
                    txn = idle.masked(txn, self._next_deadline(txn), self._now)
                return query.run(txn, self._now, charged_to(budget, txn))
            finally:
                txn.abort()
                del txn  # A transaction keeps its reader slot for as long as anything refers to it.
        except OverBudget:
            self.on_long_read()
        except (Damaged, *STORAGE_ERRORS):
            pass
        return await self._read_on_thread(
            query, consistency, deadline or self._lifecycle.deadline()
        )

    async def catch_up(self, consistency: Consistency | None) -> Cursors:
        """Wait until the projection is as new as `consistency` asks, and return its cursors."""
        return await self.read(FoldedUpTo(), consistency) or (0,) * len(self._seen)

    async def _target(self, query: Query[_T], consistency: Consistency, deadline: float) -> Cursors:
        """The offsets that a fresh read must reach.

        A partition has -1 if it has no leader and the query does not need it.
        """
        follower, log = self._follower, self._log
        if consistency == "local":
            if follower.recovery.loss is None:
                return tuple(map(max, self._seen, self._appender.acknowledged))
            if follower.recovery.salvages:
                return (-1,) * len(self._seen)
            raise follower.recovery.refusal()
        needed = only_partition(query, len(self._seen))
        ends = await (log.ends(deadline) if needed is None else log.ends_with(needed, deadline))
        led = [p for p, end in enumerate(ends) if end >= 0] if -1 in ends else None
        await follower.confirm(deadline, led)
        target = tuple(map(max, self._seen, self._appender.acknowledged, ends))
        return tuple([at if p in led else -1 for p, at in enumerate(target)]) if led else target

    def _next_deadline(self, txn: Transaction) -> bytes | None:
        deadline, commit, generation = self._deadline
        if commit != txn.id() or generation is not self._caught_up_in or generation is None:
            deadline = idle.next_deadline(txn)
            self._deadline = deadline, txn.id(), self._caught_up_in
        return deadline

    def _forget_caught_up(self) -> None:
        self._caught_up_in = None

    def _forget_seen(self, standing: Cursors) -> None:
        self._seen = self._appender.acknowledged = standing

    def _begin_if_caught_up(self, consistency: Consistency) -> Transaction | None:
        if self._caught_up_in is None or not self.reads % _READS_BETWEEN_YIELDS:
            return None
        if consistency == "fresh":
            if self._log.known_ends() is not self._caught_up_ends:
                return None
        elif consistency != "local" or self._appender.acknowledged is not self._caught_up_own:
            return None
        txn = self._database.read()
        if self._database.live is self._caught_up_in:
            return txn
        txn.abort()
        return None

    async def _begin(
        self, query: Query[_T], consistency: Consistency | None, deadline: float
    ) -> Transaction:
        check_consistency(consistency := self._default if consistency is None else consistency)
        if not self.reads % _READS_BETWEEN_YIELDS:
            await asyncio.sleep(0)
        follower, own, ends = self._follower, self._appender.acknowledged, self._log.known_ends()
        generation, target = None, own
        while True:
            # A projection that was rebuilt after a loss has other offsets to reach.
            if generation is not follower.generation:
                generation = follower.generation
                target = await self._target(query, consistency, deadline)
            self._lifecycle.check_open()
            live, txn = self._database.live, self._database.read()
            cursors = follower.projector.cursors(txn)
            if reached(cursors, target) and self._database.live is generation:
                if -1 in target:
                    self._seen = tuple(map(max, self._seen, cursors))
                elif follower.recovery.loss is None:
                    self._seen, self._caught_up_in, self._caught_up_own = cursors, live, own
                    self._caught_up_ends = ends if ends and reached(cursors, ends) else ()
                return txn
            txn.abort()
            del txn
            follower.refresh_cursors()
            if generation is follower.generation:
                try:
                    await follower.reach(target, deadline)
                except DiskFull as error:
                    if consistency == "fresh":
                        raise DiskFull(f"{error}. {_READ_LOCALLY}") from None
                    if not reached(follower.cursors, self._seen):
                        raise  # The projection is being rebuilt, and would go back in time.
                    target = (-1,) * len(target)

    async def _read_on_thread(
        self, query: Query[_T], consistency: Consistency | None, deadline: float
    ) -> _T:
        """Run a long read on a thread. If it meets damage, the projection is rebuilt, once."""
        rebuilt, lane = False, 0
        while True:
            try:
                with await self._begin(query, consistency, deadline) as txn:
                    seen = self._follower.projector.cursors(txn)
                del txn
                job = partial(self._read_past, seen, query, LANE_ROWS[lane])
                for result in await self._lanes[lane].run(_tenant_of(query), job, deadline):
                    return result
            except OverBudget:
                lane, consistency = lane + 1, "local"
            except (Damaged, *STORAGE_ERRORS) as raised:
                folder = self._database.folder
                error = raised if isinstance(raised, Damaged) else explained(raised, folder)
                if rebuilt or not isinstance(error, Damaged):
                    raise error from None
                await self._follower.start_over()
                rebuilt = True

    def _read_past(
        self, seen: Cursors, query: Query[_T], rows: int, is_unwanted: Callable[[], bool]
    ) -> list[_T]:
        """Run the read, unless the database has been emptied since it caught up."""
        with self._database.read() as txn:
            caught_up = reached(self._follower.projector.cursors(txn), seen)
            shown = (
                idle.masked(txn, idle.next_deadline(txn), self._now) if query.hides_idle else txn
            )
            budget = charged_to(Interruptible(rows, is_unwanted), shown)
            return [query.run(shown, self._now, budget)] if caught_up else []


def _tenant_of(query: Query[_T]) -> tuple[str, str | None] | None:
    scope: Scope | None = getattr(query, "scope", None)
    return None if scope is None else (scope.namespace, scope.user)
