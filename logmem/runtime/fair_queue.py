"""A thread that tenants take turns on, so that one's backlog does not hold up another's job."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

from logmem.runtime.worker import Worker, settle
from logmem_projections.errors import Unavailable, closed

_T = TypeVar("_T")
# It is given a test of whether its caller has stopped waiting.
_Job = Callable[[Callable[[], bool]], _T]

_MOST_FOR_A_TENANT = 1024
_MOST_TENANTS = 4096


class FairQueue:
    def __init__(self, name: str) -> None:
        self.waiting: OrderedDict[Hashable, deque[tuple[_Job[Any], asyncio.Future[Any]]]]
        self.waiting = OrderedDict()
        self._worker = Worker(name)
        self._running: asyncio.Future[Any] | None = None

    async def run(self, tenant: Hashable, job: _Job[_T], deadline: float) -> _T:
        queued = len(self.waiting.get(tenant, ()))
        if queued >= _MOST_FOR_A_TENANT or (not queued and len(self.waiting) >= _MOST_TENANTS):
            raise Unavailable(
                f"too many long reads are waiting: the limit is {_MOST_FOR_A_TENANT:,} for each "
                f"of {_MOST_TENANTS:,} users; make fewer at once, or narrow them"
            )
        loop = asyncio.get_running_loop()
        result: asyncio.Future[_T] = loop.create_future()
        self.waiting.setdefault(tenant, deque()).append((job, result))
        late = Unavailable(
            "the read did not finish in time; narrow it, page it with limit=, or raise timeout="
        )
        timer = loop.call_at(deadline, settle, result, None, late)
        self._start_next()
        try:
            return await result
        finally:
            timer.cancel()

    async def close(self) -> None:
        """Returns once the thread has stopped."""
        for result in [each for queue in self.waiting.values() for _, each in queue]:
            settle(result, None, closed())
        if self._running is not None:
            settle(self._running, None, closed())
        await self._worker.close()

    def _start_next(self) -> None:
        while self._running is None and self.waiting:
            tenant, queue = next(iter(self.waiting.items()))
            job, result = queue.popleft()
            self.waiting.move_to_end(tenant)
            if not queue:
                del self.waiting[tenant]
            if not result.done():
                self._running = result
                work = self._worker.run(partial(job, result.done))
                work.add_done_callback(partial(self._finished, tenant, result))

    def _finished(
        self, tenant: Hashable, result: "asyncio.Future[Any]", work: "asyncio.Future[Any]"
    ) -> None:
        error = closed() if work.cancelled() else work.exception()
        settle(result, None if error else work.result(), error)
        # Behind those who arrived while it ran.
        if tenant in self.waiting:
            self.waiting.move_to_end(tenant)
        self._running = None
        self._start_next()
