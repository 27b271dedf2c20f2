"""Limits on what each user stores, checked before a write is sent."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

from logmem.engine.options import Quota
from logmem.engine.reader import Reader
from logmem.engine.writer import Interpret, Writer
from logmem.runtime.timing import one_deadline, seconds_until
from logmem_projections.errors import InvalidInput, QuotaExceeded
from logmem_projections.fold.projector import Cursors
from logmem_projections.fold.usage import Usage
from logmem_projections.format import codec
from logmem_projections.format.events import (
    Cleared,
    Event,
    Forgotten,
    Improved,
    KeyWrite,
    Remembered,
    Revised,
    Scope,
    Set,
)
from logmem_projections.format.values import MAX_EVENT_BYTES
from logmem_projections.query.changes import Decision
from logmem_projections.query.usage import UsageOf
from logmem_projections.rows import keys

_T = TypeVar("_T")

_RECHECK_SECONDS = 0.005


class Quotas:
    def __init__(
        self,
        quota: Quota | Callable[[str], Quota | None],
        reader: Reader,
        deadline: Callable[[], float],
    ) -> None:
        self._quota_for = quota if callable(quota) else lambda user: quota
        self._reader = reader
        self._deadline = deadline
        # What this handle's writes under way will add, which the projection does not show yet.
        self._memories: Counter[Scope] = Counter()
        self._bytes: Counter[Scope] = Counter()

    @asynccontextmanager
    async def room_for(self, events: Sequence[Event]) -> AsyncIterator[None]:
        memories, size = Counter[Scope](), Counter[Scope]()
        replaced: list[bytes] = []
        for event in events:
            if isinstance(event, Remembered | Revised | Improved | KeyWrite) and event.scope.user:
                user = Scope(event.scope.namespace, event.scope.user)
                memories[user] += isinstance(event, Remembered)
                size[user] += len(codec.encode_json(event))
                if isinstance(event, Set) and len(events) == 1:
                    replaced.append(keys.named_key(keys.tokens(event.scope).named, event.key))
        # A write that also forgets is how a full user makes room, so it may overdraw.
        frees = any(isinstance(event, Cleared | Forgotten) for event in events)

        async def refusal() -> QuotaExceeded | None:
            """Raises if the write cannot fit. Returns one that other writes' claims may lift."""
            crowded = None
            claims = [(u, (memories[u] and self._memories[u], self._bytes[u])) for u in size]
            for user, claimed in claims:
                quota = self._quota_for(str(user.user))
                if not isinstance(quota, Quota | None):
                    raise InvalidInput("the quota function must return a Quota, or None for none")
                if quota is not None:
                    used = await self._reader.read(UsageOf(user, tuple(replaced)), "local")
                    if alone := _excess(quota, used, (memories[user], size[user]), frees):
                        raise alone
                    crowded = crowded or _excess(quota, used, claimed, frees)
            return crowded

        # Another's claim may fail, or be folded meanwhile and count twice. So wait and look again.
        while True:
            self._memories += memories
            self._bytes += size
            try:
                if (crowded := await refusal()) is None:
                    yield
                    return
            finally:
                self._memories -= memories
                self._bytes -= size
            if seconds_until(self._deadline()) <= _RECHECK_SECONDS:
                raise crowded
            await asyncio.sleep(_RECHECK_SECONDS)


class Limited:
    """The writer's calls, each made only if its users have room."""

    def __init__(self, writer: Writer, quotas: Quotas) -> None:
        self._writer = writer
        self._room_for = quotas.room_for

    @one_deadline
    async def append(
        self,
        events: Sequence[Event],
        result: _T,
        *,
        atomic: bool = False,
        limit: int = MAX_EVENT_BYTES,
    ) -> _T:
        async with self._room_for(events):
            return await self._writer.append(events, result, atomic=atomic, limit=limit)

    async def append_one(self, event: Event, result: _T) -> _T:
        return await self.append([event], result)

    @one_deadline
    async def decide(
        self, events: Sequence[Event], interpret: Interpret[_T], *, certain: bool = False
    ) -> _T:
        async with self._room_for(events):
            return await self._writer.decide(events, interpret, certain=certain)

    @one_deadline
    async def repeat(
        self, events: Sequence[Event], since: Cursors, *, atomic: bool, decides: bool
    ) -> Decision | None:
        async with self._room_for(events):
            return await self._writer.repeat(events, since, atomic=atomic, decides=decides)


def _excess(
    quota: Quota, usage: Usage, wanted: tuple[int, int], frees: bool
) -> QuotaExceeded | None:
    for unit, limit, used, more in (
        ("memories", quota.memories, usage.memories, wanted[0]),
        ("bytes", quota.bytes, usage.bytes, wanted[1]),
    ):
        # Only by one quota, since what it forgets may be nothing at all.
        if more and limit is not None and max(used - limit * frees, 0) + more > limit:
            return QuotaExceeded(
                f"this user has {used:,} {unit}, and {more:,} more would pass the quota of "
                f"{limit:,}; forget something, or raise quota="
            )
    return None
