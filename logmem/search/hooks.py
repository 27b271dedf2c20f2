"""The user's embedder and reranker, each with a thread of its own and a deadline."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable
from typing import Any

from logmem.runtime.callbacks import call_hook
from logmem.runtime.worker import Worker


class HookFailed(Exception):
    """The function raised, or took too long."""


class HookTimedOut(HookFailed):
    pass


class Hook:
    """A sync function gets one thread of its own, so it need not be safe for several."""

    def __init__(self, role: str, timeout: float) -> None:
        self._role = role
        self._timeout = timeout
        self._worker = Worker(f"logmem-{role}", lasting=True)
        self._busy_since: float | None = None
        self._resting_until = 0.0
        self._resting_because = ""

    @property
    def rest_left(self) -> float:
        return max(self._resting_until - time.monotonic(), 0)

    def rest(self, seconds: float, because: str) -> None:
        self._resting_until, self._resting_because = time.monotonic() + seconds, because

    async def call(
        self,
        function: Callable[..., Any],
        *arguments: object,
        deadline: float | None = None,
        may_be_slow: bool = False,
    ) -> Any:
        """One that hangs is left alone for a while, or every search would wait it out.

        Time spent behind other calls is no sign of that, nor is that of a call that `may_be_slow`.
        """
        if self.rest_left:
            raise HookFailed(self._resting_because)
        began: float | None = time.monotonic()

        def timed(job: Callable[[], Any]) -> Any:
            nonlocal began
            began = self._busy_since = time.monotonic()
            try:
                return job()
            finally:
                self._busy_since = None

        def on_thread(job: Callable[[], Any]) -> Awaitable[Any]:
            nonlocal began
            began = None
            return self._worker.run(lambda: timed(job))

        limit = asyncio.timeout(self._timeout) if deadline is None else asyncio.timeout_at(deadline)
        try:
            async with limit:
                return await call_hook(function, *arguments, on_thread=on_thread)
        except Exception as error:
            if not limit.expired():
                # Only the type: a service's message may quote the text.
                raise HookFailed(f"the {self._role} raised {type(error).__name__}") from error
        late, now = f"the {self._role} did not answer within {self._timeout:g} s", time.monotonic()
        hangs = began is not None and not may_be_slow and now - began > self._timeout / 2
        if hangs or now - (self._busy_since or now) > 2 * self._timeout:
            self.rest(self._timeout, late)
        raise HookTimedOut(late)

    async def close(self, timeout: float = 0) -> None:
        await self._worker.close(timeout)


def is_free(embedder: object) -> bool:
    """Whether it is known to cost nothing and to send text nowhere, as `Local` is."""
    return getattr(embedder, "is_local", False) is True


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
