"""Making a call on a shard, whether this process holds it or another server does."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Protocol, TypeVar

from logmem.engine.options import Consistency
from logmem.runtime.timing import call_began, call_begun_at, restart_call
from logmem.shards.control import CONTROL
from logmem.shards.holdings import Holdings, Pin
from logmem_projections.errors import OutcomeUnknown
from logmem_projections.fold.effects import Change
from logmem_projections.fold.outcomes import Outcome
from logmem_projections.fold.projector import Cursors
from logmem_projections.format.events import RESERVED, Event, Scope
from logmem_projections.format.routing import shard_of
from logmem_projections.query.base import Read
from logmem_projections.query.changes import Decision
from logmem_projections.query.export import Content
from logmem_projections.query.search import Search
from logmem_projections.query.store_items import SearchItems
from logmem_projections.rows.types import Entry, Item

_T = TypeVar("_T")


class Part(Protocol):
    """One shard: its `Engine`, or a stand-in for the servers that have it open."""

    async def read(self, query: Read[_T], consistency: Consistency | None) -> _T: ...
    async def search(self, search: Search, consistency: Consistency | None) -> list[Item]: ...
    async def search_items(self, search: SearchItems) -> list[tuple[Entry, float]]: ...
    async def history(
        self, scope: Scope, key: str, limit: int | None, consistency: Consistency | None
    ) -> list[Change]: ...
    async def position(self, scope: Scope) -> str: ...
    def watch(
        self, scope: Scope, after: str | None, follow: bool, turn: asyncio.Semaphore | None = None
    ) -> AsyncIterator[Change]: ...
    def export(self, scope: Scope) -> AsyncIterator[Content]: ...
    async def read_projection(
        self, name: str, read: Read[_T], consistency: Consistency | None
    ) -> _T: ...
    async def append(
        self, events: Sequence[Event], result: _T, *, atomic: bool = False, limit: int = ...
    ) -> _T: ...
    async def append_one(self, event: Event, result: _T) -> _T: ...
    async def decide(
        self,
        events: Sequence[Event],
        interpret: Callable[[Outcome, Any], _T],
        *,
        certain: bool = False,
    ) -> _T: ...
    async def repeat(
        self, events: Sequence[Event], since: Cursors, *, atomic: bool, decides: bool
    ) -> Decision | None: ...


class Parts:
    def __init__(self, holdings: Holdings) -> None:
        self.holdings = holdings
        self.count = holdings.count
        # The shards that a read across users asks.
        self.shown: Sequence[int] = range(holdings.count)
        # In a group, gives the stand-in for a shard that is others' to answer.
        self.elsewhere: Callable[[int], Part | None] = lambda _: None
        # Whether a call waits for a shard's first fold as `open` would, and not for its timeout.
        self.is_patient = False
        self._control = holdings.control

    def home_of(self, scope: Scope) -> int:
        return CONTROL if scope.namespace == RESERVED else shard_of(scope, self.count)

    def covered_by(self, scope: Scope) -> Sequence[int]:
        """With no user, a scope takes in every user's data."""
        is_narrow = scope.user is not None or scope.namespace == RESERVED
        return (self.home_of(scope),) if is_narrow else self.shown

    async def on(self, number: int, call: Callable[[Part], Awaitable[_T]]) -> _T:
        if other := self._control if number == CONTROL else self.elsewhere(number):
            return await call(other)
        return await self.here(number, call)

    async def here(self, number: int, call: Callable[[Part], Awaitable[_T]]) -> _T:
        deadline = self._control.lifecycle.deadline()
        held = self.holdings.use(number)
        held.calls += 1
        try:
            if held.engine is not None:
                return await call(held.engine)
            if self.is_patient:
                engine = await self.holdings.engine_of(number, held, None)
                restart_call()
                return await call(engine)
            with call_begun_at(call_began()):
                return await call(await self.holdings.engine_of(number, held, deadline))
        except OutcomeUnknown as unknown:
            raise _pinning(unknown, Pin(held)) from None
        finally:
            held.calls -= 1

    async def on_each(
        self, numbers: Sequence[int], call: Callable[[int, Part], Awaitable[_T]]
    ) -> list[_T]:
        """All at once. No call outlives a failure."""
        results = await self.outcomes_on_each(numbers, call)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results  # type: ignore[return-value]

    async def outcomes_on_each(
        self, numbers: Sequence[int], call: Callable[[int, Part], Awaitable[_T]]
    ) -> list[_T | BaseException]:
        calls = (self.on(number, partial(call, number)) for number in numbers)
        results = await asyncio.gather(*calls, return_exceptions=True)
        if self.is_patient:
            restart_call()
        return results

    @asynccontextmanager
    async def streaming(self, number: int) -> AsyncIterator[Part]:
        if number != CONTROL and (other := self.elsewhere(number)):
            yield other
        else:
            async with self.holdings.pinned(number) as engine:
                yield engine


def _pinning(unknown: OutcomeUnknown, pin: Pin) -> OutcomeUnknown:
    """A retry needs the engine that made the first attempt, so that stays while the error does."""
    if (resume := unknown.resume) is not None:

        async def resumed() -> Any:
            try:
                return await resume()
            except OutcomeUnknown as again:
                raise _pinning(again, pin) from None

        unknown.resume = resumed
    return unknown
