"""Limits on what each user stores, checked before a write is sent."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import TypeAlias

from logmem.engine.options import Quota
from logmem.engine.reader import Reader
from logmem.runtime.timing import seconds_until
from logmem_projections.errors import InvalidInput, QuotaExceeded
from logmem_projections.fold.usage import Usage
from logmem_projections.format import codec
from logmem_projections.format.events import (
    Cleared,
    Edited,
    Event,
    Forgotten,
    Improved,
    Patched,
    Remembered,
    Revised,
    Scope,
    Set,
)
from logmem_projections.query.requests import Repeats
from logmem_projections.query.usage import UsageOf
from logmem_projections.rows import keys

_RECHECK_SECONDS = 0.005


_Adding: TypeAlias = Remembered | Revised | Improved | Set | Patched | Edited


class _Claim:
    """What one write adds for each user."""

    def __init__(self, events: list[_Adding]) -> None:
        self.memories, self.bytes = Counter[Scope](), Counter[Scope]()
        for event in events:
            user = Scope(event.scope.namespace, event.scope.user)
            self.memories[user] += isinstance(event, Remembered)
            self.bytes[user] += len(codec.encode_json(event))
        # The row of the named value that this write replaces, whose bytes are then free.
        self.replaced: tuple[bytes, ...] = ()
        if len(events) == 1 and isinstance(only := events[0], Set):
            self.replaced = (keys.named_key(keys.tokens(only.scope).named, only.key),)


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
        """Hold room for a write while it is sent, or raise `QuotaExceeded`."""
        # A write that also forgets is how a full user makes room, so it may overdraw.
        frees = any(isinstance(event, Cleared | Forgotten) for event in events)
        adding = [e for e in events if isinstance(e, _Adding) and e.scope.user is not None]
        while True:
            claim = _Claim(adding)
            self._memories += claim.memories
            self._bytes += claim.bytes
            try:
                refusal, is_final = await self._refusal(claim, frees)
                if refusal is None:
                    yield
                    return
            finally:
                self._memories -= claim.memories
                self._bytes -= claim.bytes
            # A repeat stores nothing, so it needs no room. Few writes get as far as this read.
            new = adding if frees else await self._without_repeats(adding)
            if len(new) < len(adding):
                adding = new
            elif is_final or seconds_until(self._deadline()) <= _RECHECK_SECONDS:
                raise refusal
            else:
                # Another write's claim may fail, or be folded meanwhile and so count twice.
                await asyncio.sleep(_RECHECK_SECONDS)

    async def _refusal(self, claim: _Claim, frees: bool) -> tuple[QuotaExceeded | None, bool]:
        """Why the write does not fit, and whether that is so even without other writes' claims."""
        crowded = None
        claimed = {
            u: (claim.memories[u] and self._memories[u], self._bytes[u]) for u in claim.bytes
        }
        for user, with_others in claimed.items():
            quota = self._quota_for(str(user.user))
            if not isinstance(quota, Quota | None):
                raise InvalidInput("the quota function must return a Quota, or None for none")
            if quota is not None:
                used = await self._reader.read(UsageOf(user, claim.replaced), "local")
                if alone := _excess(quota, used, (claim.memories[user], claim.bytes[user]), frees):
                    return alone, True
                crowded = crowded or _excess(quota, used, with_others, frees)
        return crowded, False

    async def _without_repeats(self, events: list[_Adding]) -> list[_Adding]:
        repeats = await self._reader.read(Repeats(events[0].scope, [*events]), "fresh")
        new: dict[object, _Adding] = {}
        for index, (event, is_repeat) in enumerate(zip(events, repeats, strict=True)):
            if not is_repeat:  # One batch may also hold an id twice, and the first of them counts.
                new.setdefault(
                    (event.scope, event.id) if type(event) is Remembered else index, event
                )
        return [*new.values()]


def _excess(
    quota: Quota, usage: Usage, wanted: tuple[int, int], frees: bool
) -> QuotaExceeded | None:
    for unit, limit, used, more in (
        ("memories", quota.memories, usage.memories, wanted[0]),
        ("bytes", quota.bytes, usage.bytes, wanted[1]),
    ):
        # A write that frees room may overdraw by one quota at most, since it may free nothing.
        if more and limit is not None and max(used - limit * frees, 0) + more > limit:
            return QuotaExceeded(
                f"this user has {used:,} {unit}, and {more:,} more would pass the quota of "
                f"{limit:,}; forget something, or raise quota="
            )
    return None
