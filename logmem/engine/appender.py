"""Group commit: writes that arrive during one append share the next, and a lone one never waits.

One task takes the queue a round at a time, so a partition's writes land in the order in which they
were submitted. A write's future gives its offset once the log holds it durably. It fails with
`OutcomeUnknown` if it may have landed, and with any other error only if it cannot have.
"""

import asyncio
from collections.abc import Callable

from msgspec import Struct

from logmem.logs.base import RECORD_OVERHEAD, Appended, Log
from logmem.runtime.timing import seconds_until
from logmem.runtime.worker import settle
from logmem_projections.errors import LogmemError, OutcomeUnknown, Unavailable, closed
from logmem_projections.fold.projector import Cursors

QUEUE_BYTES = 32 * 1024 * 1024
_ROUND_BYTES = 16 * 1024 * 1024


class _Write(Struct, eq=False, gc=False):
    partition: int
    values: list[bytes]
    size: int
    deadline: float
    done: "asyncio.Future[int]"


def size_of(values: list[bytes]) -> int:
    return sum(map(len, values)) + RECORD_OVERHEAD * len(values)


class Appender:
    def __init__(
        self, log: Log, timeout: float, landed: Callable[[int, int, list[bytes]], None]
    ) -> None:
        # For each partition, the offset after this handle's last acknowledged write.
        self.acknowledged: Cursors = (0,) * log.header.partitions
        self.queued_bytes = self.appended = self.commits = 0
        self._log = log
        self._landed = landed
        # A write with less time than this would risk the outcome of all that share its commit.
        self._too_late = timeout / 20
        self._loop = asyncio.get_running_loop()
        self._queue: list[_Write] = []
        self._sending: list[_Write] = []
        self._round_deadline = 0.0
        self._trouble = "the log is taking writes more slowly than they arrive"
        self._wake = self._loop.create_future()
        self._room = asyncio.Event()
        self._closing = False
        self._task = self._loop.create_task(self._run(), name="logmem-append")
        self._task.add_done_callback(self._stopped)

    async def wait_for_room(self, deadline: float) -> None:
        try:
            async with asyncio.timeout_at(deadline):
                while self.queued_bytes >= QUEUE_BYTES:
                    self._room.clear()
                    await self._room.wait()
        except TimeoutError:
            raise self._not_sent() from None

    def submit(self, partition: int, values: list[bytes], deadline: float) -> "asyncio.Future[int]":
        """Append `values` together. The future gives the offset of the first."""
        if self._closing:
            raise closed()
        size = len(values[0]) + RECORD_OVERHEAD if len(values) == 1 else size_of(values)
        write = _Write(partition, values, size, deadline, asyncio.Future(loop=self._loop))
        self._queue.append(write)
        self.queued_bytes += size
        if deadline < self._round_deadline:
            self._loop.call_at(deadline, self._expire, write)
        if not self._wake.done():
            self._wake.set_result(None)
        return write.done

    async def close(self, timeout: float) -> None:
        """Commit the writes that were already submitted, and take no more."""
        self._closing = True
        settle(self._wake, None)
        if (await asyncio.wait([self._task], timeout=timeout))[1]:
            self._task.cancel()
            await asyncio.wait([self._task], timeout=1)

    async def _run(self) -> None:
        while self._queue or not self._closing:
            if not self._queue:
                self._wake = self._loop.create_future()
                await self._wake
            if batches := self._take():
                self._report(batches, await self._append(batches))
            self._room.set()

    def _stopped(self, task: "asyncio.Task[None]") -> None:
        """Clean up after the commit task.

        This is a callback, because a task that is cancelled before it starts runs no `finally`.
        """
        self._closing = True
        for write in self._sending:
            settle(write.done, None, OutcomeUnknown("the handle closed during the write"))
        for write in self._queue:
            settle(write.done, None, Unavailable("the handle closed before the write was sent"))

    def _take(self) -> dict[int, list[bytes]]:
        """Take the writes for one commit. Those that do not fit keep their place in the queue."""
        batches: dict[int, list[bytes]] = {}
        sizes: dict[int, int] = {}
        queue, self._queue = self._queue, []
        limit, total = self._log.batch_limit, 0
        cutoff = self._loop.time() + self._too_late
        for write in queue:
            partition = write.partition
            if write.done.done() or write.deadline < cutoff:
                self.queued_bytes -= write.size
                settle(write.done, None, self._not_sent())
                continue
            size = sizes[partition] = sizes.get(partition, 0) + write.size
            if total > _ROUND_BYTES or (size > limit and partition in batches):
                self._queue.append(write)
            else:
                total += write.size
                self._sending.append(write)
                batches.setdefault(partition, []).extend(write.values)
        return batches

    async def _append(self, batches: dict[int, list[bytes]]) -> Appended:
        self._round_deadline = min([write.deadline for write in self._sending])
        try:
            return await self._log.append(batches, self._round_deadline)
        except Exception as error:
            return dict.fromkeys(batches, OutcomeUnknown(f"the append failed with {error!r}"))

    def _report(self, batches: dict[int, list[bytes]], results: Appended) -> None:
        self.commits += 1
        acknowledged = list(self.acknowledged)
        for partition, result in results.items():
            if isinstance(result, LogmemError):
                self._trouble = str(result)
                continue
            values = batches[partition]
            acknowledged[partition] = max(acknowledged[partition], result + len(values))
            self.appended += len(values)
            self._landed(partition, result, values)
        self.acknowledged = tuple(acknowledged)
        sent, self._sending = self._sending, []
        again = []
        for write in sent:
            result = results[write.partition]
            if isinstance(result, int):
                results[write.partition] = result + len(write.values)
                if not write.done.done():
                    write.done.set_result(result)
            elif self._deserves_another_round(write, result):
                again.append(write)
                continue
            else:
                settle(write.done, None, type(result)(*result.args))
            self.queued_bytes -= write.size
        self._queue[:0] = again
        self._round_deadline = 0.0

    def _deserves_another_round(self, write: _Write, error: LogmemError) -> bool:
        """Whether a write failed only because another write in its commit ran out of time."""
        return (
            isinstance(error, Unavailable)
            and seconds_until(self._round_deadline) < 3 * self._too_late
            and seconds_until(write.deadline) > 3 * self._too_late
        )

    def _expire(self, write: _Write) -> None:
        if write not in self._sending:
            settle(write.done, None, self._not_sent())

    def _not_sent(self) -> Unavailable:
        return Unavailable(
            f"the write could not be sent in time, so nothing was written: {self._trouble}; "
            "try again, or raise timeout="
        )
