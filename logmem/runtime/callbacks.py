"""Calling a user's function without holding up the event loop."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import Any


async def call_hook(
    function: Callable[..., Any],
    *arguments: object,
    on_thread: Callable[[Callable[[], Any]], Awaitable[Any]] = asyncio.to_thread,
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
