"""Making a call on a shard, whether this process holds it or another server does."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from logmem.engine.backend import Store
from logmem.runtime.timing import call_began, call_begun_at, restart_call
from logmem.shards.control import CONTROL
from logmem.shards.shard_cache import Pin, ShardCache
from logmem_projections.errors import OutcomeUnknown
from logmem_projections.format.events import RESERVED, Scope

_T = TypeVar("_T")


class Parts:
    def __init__(self, cache: ShardCache) -> None:
        self.cache = cache
        self.count, self.home_of = cache.count, cache.home_of
        # In a group, this returns a client for a shard that other servers answer for, or else None.
        self.elsewhere: Callable[[int], Store | None] = lambda _: None
        self._control = cache.control

    def covered_by(self, scope: Scope) -> Sequence[int]:
        """Return the shards that hold a scope's data. A scope with no user covers every shard."""
        is_narrow = scope.user is not None or scope.namespace == RESERVED
        return (self.home_of(scope),) if is_narrow else self.cache.shown

    async def on(self, number: int, call: Callable[[Store], Awaitable[_T]]) -> _T:
        if other := self._control if number == CONTROL else self.elsewhere(number):
            return await call(other)
        return await self.here(number, call)

    async def here(self, number: int, call: Callable[[Store], Awaitable[_T]]) -> _T:
        deadline = self._control.lifecycle.deadline()
        held = self.cache.use(number)
        held.calls += 1
        try:
            if held.engine is not None:
                return await call(held.engine)
            if self.cache.is_patient:
                engine = await self.cache.engine_of(number, held, None)
                restart_call()
                return await call(engine)
            with call_begun_at(call_began()):
                return await call(await self.cache.engine_of(number, held, deadline))
        except OutcomeUnknown as unknown:
            raise _pinning(unknown, Pin(held)) from None
        finally:
            held.calls -= 1

    async def on_each(
        self, numbers: Sequence[int], call: Callable[[int, Store], Awaitable[_T]]
    ) -> list[_T]:
        """Make the call on all these shards at once. A failure is raised when all have ended."""
        results = await self.outcomes_on_each(numbers, call)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results  # type: ignore[return-value]

    async def outcomes_on_each(
        self, numbers: Sequence[int], call: Callable[[int, Store], Awaitable[_T]]
    ) -> list[_T | BaseException]:
        calls = (self.on(number, partial(call, number)) for number in numbers)
        results = await asyncio.gather(*calls, return_exceptions=True)
        if self.cache.is_patient:
            restart_call()
        return results

    @asynccontextmanager
    async def streaming(self, number: int) -> AsyncIterator[Store]:
        if number != CONTROL and (other := self.elsewhere(number)):
            yield other
        else:
            async with self.cache.pinned(number) as engine:
                yield engine


def _pinning(unknown: OutcomeUnknown, pin: Pin) -> OutcomeUnknown:
    """Keep the shard open while the error exists, since its retry needs the same engine."""
    if (resume := unknown.resume) is not None:

        async def resumed() -> Any:
            try:
                return await resume()
            except OutcomeUnknown as again:
                raise _pinning(again, pin) from None

        unknown.resume = resumed
    return unknown
