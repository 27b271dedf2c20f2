"""Forgetting memories: one, those that match, or a whole scope's."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from logmem.api import arguments
from logmem.api.arguments import Kinds
from logmem.api.memory_reads import MemoryReads
from logmem.engine.sweeper import tombstone_for
from logmem.runtime.timing import call_began, one_deadline, seconds_until
from logmem_projections.errors import InvalidInput, OutcomeUnknown, ScopeError, Unavailable
from logmem_projections.fold.outcomes import Verdict
from logmem_projections.format.events import Cause, Cleared, Forgotten, Source
from logmem_projections.format.values import check_name
from logmem_projections.query.lookups import Matching, Target, ToForget
from logmem_projections.rows.types import Item

_PER_WRITE = 500
_START = (0, b"")


class NeedsEverything(ScopeError, InvalidInput):
    """Both a missing argument and too wide a scope, so either `except` catches it."""


class Forgetting(MemoryReads):
    @one_deadline
    async def forget(self, id: str | Item, *, keep_derived: bool = False) -> bool:
        """Return whether it was there. Of callers that race, exactly one gets True.

        What has it as a source is withdrawn too, unless `keep_derived`.
        """
        read = ToForget(self._scope, [arguments.target(id)])
        alive, cited = await self._backend.read(read, "fresh")
        ended = alive if keep_derived else alive + cited
        if not ended:
            return False
        events = await self._tombstones(ended, "replaced" if keep_derived else "forgotten")
        if not alive:
            return await self._backend.append(events, False)
        return await self._backend.decide(
            events, lambda outcome, _: outcome.verdict == Verdict.APPLIED
        )

    async def forget_where(self, where: dict[str, Any], *, kind: Kinds | None = None) -> int:
        """Forget the memories whose metadata match, old versions too, and return how many."""
        if not arguments.where_of(where, strict=True):
            raise InvalidInput("an empty filter would match every memory; use forget_all for that")
        read = Matching(self._scope, self._filter(kind, where, None, None), _START, _PER_WRITE)
        return await self._forget_from(read, 0)

    @one_deadline
    async def forget_all(self, *, kind: str | None = None, everything: bool = False) -> None:
        """Forget the memories and named keys in this scope and below, or memories of one `kind`."""
        if self._scope.is_whole_namespace() and everything is not True:
            raise NeedsEverything(
                "this handle has no scope, so that would forget every user's data; "
                "narrow it with scope(), or pass everything=True"
            )
        event = await self._cleared(kind, "forgotten")
        await self._backend.decide([event], lambda *_: None, certain=True)

    @one_deadline
    async def _forget_from(self, read: Matching, count: int) -> int:
        try:
            while True:
                found, resume = await self._backend.read(read, "fresh")
                if found:
                    await self._backend.append(await self._tombstones(found, "forgotten"), None)
                count += len(found)
                if resume is None:
                    return count
                read = replace(read, after=resume)
                if seconds_until(call_began() + self._backend.timeout) <= 0:
                    raise Unavailable("the scope is too large to go through within the timeout")
        except (OutcomeUnknown, Unavailable) as error:
            if read.after == _START and isinstance(error, Unavailable):
                raise
            raise OutcomeUnknown(
                f"{count:,} were forgotten so far, and `await error.retry()` goes on: {error}",
                partial(self._forget_from, read, count),
            ) from None

    async def _cleared(self, kind: str | None, cause: Cause) -> Cleared:
        kind = None if kind is None else check_name(kind, "kind")
        v = await self._backend.log_format()
        time, intent = self._backend.clock.stamp()
        return Cleared(v, time, self._scope, kind, cause if v == 2 else None, intent=intent)

    async def _tombstones(self, ended: Sequence[Source], cause: Cause) -> list[Forgotten]:
        v, clock = await self._backend.log_format(), self._backend.clock
        return [tombstone_for(each, cause, v, *clock.stamp()) for each in ended]

    async def _replaced(self, items: Sequence[Target]) -> list[Forgotten]:
        alive, _ = await self._backend.read(ToForget(self._scope, list(items)), "fresh")
        return await self._tombstones(alive, "replaced")
