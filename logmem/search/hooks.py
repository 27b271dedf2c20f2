"""Calling the user's own functions: sync or async, off the event loop, and with a deadline."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable
from typing import Any

from logmem.worker import Worker


class HookFailed(Exception):
    """The function raised, or took too long."""


async def outcome_of(
    function: Callable[..., Any],
    arguments: tuple[object, ...],
    on_thread: Callable[[Callable[[], Any]], Awaitable[Any]],
) -> Any:
    """Call a sync or async function. However it fails, that is an ordinary exception here."""

    def call() -> Any:
        try:
            return function(*arguments)
        except (StopIteration, asyncio.CancelledError) as error:
            # No future can carry these, so the caller would wait for good.
            raise RuntimeError(f"the function raised {type(error).__name__}") from error

    try:
        answer = call() if inspect.iscoroutinefunction(function) else await on_thread(call)
        return await answer if inspect.isawaitable(answer) else answer
    except asyncio.CancelledError as error:
        task = asyncio.current_task()
        if task is None or task.cancelling():
            raise
        raise RuntimeError("something that the function waited for was cancelled") from error


class Hook:
    """A sync function gets one thread of its own, so it need not be safe for several."""

    def __init__(self, function: Callable[..., Any], role: str, timeout: float) -> None:
        self._function = function
        self._role = role
        self._timeout = timeout
        self._worker = Worker(f"logmem-{role}")
        self._resting_until = 0.0

    async def __call__(self, *arguments: object) -> Any:
        late = HookFailed(f"the {self._role} took more than {self._timeout:g} s")
        if time.monotonic() < self._resting_until:
            raise late
        try:
            async with asyncio.timeout(self._timeout) as deadline:
                return await outcome_of(self._function, arguments, self._worker.run)
        except Exception as error:
            if deadline.expired():
                # Otherwise every search would wait out a service that hangs.
                self._resting_until = time.monotonic() + self._timeout
                raise late from None
            # Only the type: a service's message may quote the text.
            raise HookFailed(f"the {self._role} raised {type(error).__name__}") from error

    async def close(self) -> None:
        await self._worker.close(0)
