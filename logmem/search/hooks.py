"""The user's embedder and reranker, each with a thread of its own and a deadline."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from logmem.runtime.callbacks import call_hook
from logmem.runtime.worker import Worker


class HookFailed(Exception):
    """The function raised, or took too long."""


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
                return await call_hook(self._function, *arguments, on_thread=self._worker.run)
        except Exception as error:
            if deadline.expired():
                # Otherwise every search would wait out a service that hangs.
                self._resting_until = time.monotonic() + self._timeout
                raise late from None
            # Only the type: a service's message may quote the text.
            raise HookFailed(f"the {self._role} raised {type(error).__name__}") from error

    async def close(self) -> None:
        await self._worker.close(0)
