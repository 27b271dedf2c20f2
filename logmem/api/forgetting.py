"""Forgetting memories: one, those that match, or a whole scope's."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from logmem.api import arguments
from logmem.api.arguments import Kinds, MemoryId, Name, Where
from logmem.api.memory_reads import MemoryReads
from logmem.engine.backend import Write, result_of
from logmem.engine.sweeper import tombstone_for
from logmem.runtime.timing import call_began, one_deadline, seconds_until
from logmem_projections.errors import InvalidInput, OutcomeUnknown, ScopeError, Unavailable
from logmem_projections.fold.outcomes import Verdict
from logmem_projections.format.events import Cause, Cleared, Forgotten, Source
from logmem_projections.format.values import check_name
from logmem_projections.query.lookups import Matching, Target, ToForget
from logmem_projections.query.scopes import Owners

_T = TypeVar("_T")

_PER_WRITE = 500
_START = (0, b"")


class Forgetting(MemoryReads):
    @one_deadline
    async def forget(self, id: MemoryId, *, keep_derived: bool = False) -> bool:
        """Forget a memory, and return whether it was there. Of callers that race, one gets True.

        Args:
            keep_derived: Keep the memories that have it as a source.
        """
        read = ToForget(self._scope, [arguments.target(id)])
        alive, cited = await self._backend.read(read, "fresh")
        ended = alive if keep_derived else alive + cited
        if not ended:
            return False
        if len({each.scope.user for each in ended}) > 1:
            # A memory that has gone can still be cited, and another user may have used its id.
            raise ScopeError(
                f"more than one user has had a memory with the id {ended[0].id!r:.80}; narrow the "
                "scope with user=, or pass the Item that recall returned"
            )
        events = self._tombstones(ended, "replaced" if keep_derived else "forgotten")
        if not alive:
            return await self._append(events, False)
        writing = self._backend.write(Write(events, True, decides=True))
        return await result_of(writing, lambda outcome, _: outcome.verdict == Verdict.APPLIED)

    async def forget_where(
        self, where: Where, *, kind: Kinds | None = None, everything: bool = False
    ) -> int:
        """Forget the memories whose metadata match, old versions too, and return how many."""
        if not arguments.where_of(where):
            raise InvalidInput("an empty filter would match every memory; use forget_all for that")
        read = Matching(self._scope, self._filter(kind, where, None, None), _START, _PER_WRITE)
        return await self._forget_from(read, [], 0, everything is True or self.user is not None)

    @one_deadline
    async def forget_all(self, *, kind: Name | None = None, everything: bool = False) -> None:
        """Forget the memories and named keys in this scope and below, or memories of one `kind`."""
        event = self._cleared(kind, "forgotten")
        if self.user is None and everything is not True:
            if self._scope.is_whole_namespace():
                raise _spans_users("this handle has no scope")
            owners = await self._backend.read(Owners(self._scope, event.kind), "fresh")
            _check_one_user(owners)
            if len(owners) == 1:
                # Naming the one owner spares another user who writes just before the clear lands.
                event.scope = replace(self._scope, user=owners[0])
        await self._apply([event], None)

    @one_deadline
    async def _forget_from(
        self, read: Matching, found: list[Source], count: int, any_user: bool
    ) -> int:
        """Walk the scope from `read.after`. `found` are matches that are not yet forgotten.

        Unless `any_user` may be reached, nothing is written until the whole walk has shown that
        the matches are one user's.
        """
        try:
            while True:
                page, resume = await self._backend.read(read, "fresh")
                if any_user and found and page:
                    await self._backend.write(
                        Write(self._tombstones(found, "forgotten"), is_last=False)
                    )
                    found, count = [], count + len(found)
                if resume is None:
                    break
                found, read = found + page, replace(read, after=resume)
                if seconds_until(call_began() + self._backend.timeout) <= 0:
                    raise Unavailable("the scope is too large to go through within the timeout")
            last = found + page
            if not any_user:
                _check_one_user([each.scope.user for each in last])
            return await self._append(self._tombstones(last, "forgotten"), count + len(last))
        except (OutcomeUnknown, Unavailable) as error:
            if read.after == _START and isinstance(error, Unavailable):
                raise
            raise OutcomeUnknown(
                f"{count:,} were forgotten so far, and `await error.retry()` goes on: {error}",
                partial(self._forget_from, read, found, count, any_user),
            ) from None

    def _cleared(self, kind: str | None, cause: Cause) -> Cleared:
        kind = None if kind is None else check_name(kind, "kind")
        time, intent = self._backend.clock.stamp()
        return Cleared(2, time, self._scope, kind, cause, intent=intent)

    def _tombstones(self, ended: Sequence[Source], cause: Cause) -> list[Forgotten]:
        return [tombstone_for(each, cause, *self._backend.clock.stamp()) for each in ended]

    async def _replaced(self, items: Sequence[Target]) -> list[Forgotten]:
        alive, _ = await self._backend.read(ToForget(self._scope, list(items)), "fresh")
        return self._tombstones(alive, "replaced")


async def forget_kinds(handle: Forgetting, kinds: Sequence[str], result: _T) -> _T:
    """Forget one user's memories of several kinds, in one write. Returns `result`."""
    events = [handle._cleared(kind, "forgotten") for kind in kinds]  # noqa: SLF001
    return await handle._apply(events, result)  # noqa: SLF001


def _check_one_user(owners: Iterable[str | None]) -> None:
    if len({*owners} - {None}) > 1:
        raise _spans_users("this scope spans users")


def _spans_users(cause: str) -> ScopeError:
    return ScopeError(
        f"{cause}, so that would forget more than one user's data; narrow it with "
        "scope(user=...), or pass everything=True (--user or --everything on the command line)"
    )
