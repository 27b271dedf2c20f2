"""Forgetting memories: one, a whole fact, those that match, a whole scope's, or the old ones.

Unless a caller asks to undo, each tombstone leaves gaps, so no earlier version becomes current.
"""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from logmem.api import arguments
from logmem.api.arguments import Kinds, MemoryId, Name, Where
from logmem.api.memory_reads import MemoryReads
from logmem.api.scoped import backend_of, scope_of_handle
from logmem.engine.backend import Write, result_of
from logmem.runtime.timing import call_began, one_deadline, seconds_until
from logmem_projections.errors import InvalidInput, OutcomeUnknown, ScopeError, Unavailable
from logmem_projections.fold.outcomes import Verdict
from logmem_projections.fold.sources import tombstone_for
from logmem_projections.format.events import Cause, Cleared, Event, Forgotten, Set, Source, Unset
from logmem_projections.format.values import check_name
from logmem_projections.query import store_wide
from logmem_projections.query.lookups import Matching, Target, ToForget, WholeFact
from logmem_projections.query.retention import Overdue, WouldEnd
from logmem_projections.query.scopes import Owners
from logmem_projections.query.store_wide import PolicyOf, Retention, Tokens
from logmem_projections.rows.types import Item

_T = TypeVar("_T")

# The field of a message's metadata that names the LangGraph thread which holds its text too.
THREAD_FIELD = "langgraph_thread"
_PER_WRITE = 500
_START = (0, b"")

logger = logging.getLogger("logmem.forgetting")


class Forgetting(MemoryReads):
    @one_deadline
    async def forget(self, id: MemoryId, *, keep_derived: bool = False, undo: bool = False) -> bool:
        """Forget a memory, and return whether it was there. Of callers that race, one gets True.

        Args:
            undo: It was a mistake, so the version before it is current again. This also takes a
                retirement's id.
        """
        read = ToForget(self._scope, [arguments.target(id)], bool(undo))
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
        events = self._tombstones(ended, _cause(keep_derived), gap=not undo)
        if not alive:
            return await self._append(events, False)
        writing = self._backend.write(Write(events, True, decides=True))
        return await result_of(writing, lambda outcome, _: outcome.verdict == Verdict.APPLIED)

    @one_deadline
    async def forget_fact(
        self, key: Name, *, sources: bool = True, dry_run: bool = False, everything: bool = False
    ) -> list[Item]:
        """Forget every version of a key in this scope and below, and return the items that go.

        Args:
            sources: Also forget the messages that the versions cite. Other facts from them stay.
        """
        read = WholeFact(self._scope, check_name(key, "key"), bool(sources))
        assertions, cited, items = await self._backend.read(read, "fresh")
        if everything is not True:
            _check_one_user(each.scope.user for each in (*assertions, *cited))
        if dry_run or not assertions:
            return items
        events = self._tombstones(assertions, "forgotten") + self._tombstones(cited, "replaced")
        if threads := threads_holding(items):
            logger.warning("%s", advice_about(threads))
        # A request's record must hold no content, so it gets the number of the items.
        return await result_of(self._backend.write(Write(events, len(items))), lambda *_: items)

    async def forget_where(
        self,
        where: Where | None = None,
        *,
        kind: Kinds | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        keep_derived: bool = False,
        everything: bool = False,
    ) -> int:
        """Forget the memories that match, old versions too, and return how many."""
        if not (where is not None and arguments.where_of(where)) and since is until is None:
            raise InvalidInput("an empty filter would match every memory; use forget_all for that")
        read = Matching(self._scope, self._filter(kind, where, since, until), _START, _PER_WRITE)
        any_user = everything is True or self.user is not None
        return await self._forget_from(read, [], 0, any_user, _cause(keep_derived))

    @one_deadline
    async def forget_all(
        self, *, kind: Name | None = None, everything: bool = False, revoke: bool = False
    ) -> None:
        """Forget the memories and named keys in this scope and below, or memories of one `kind`.

        Args:
            revoke: End the scope's tokens too, as when a user is erased.
        """
        backend, event = self._backend, self._cleared(kind, "forgotten")
        if revoke and kind is not None:
            raise InvalidInput("revoke erases a whole scope; leave out either it or kind")
        grants = await backend.read(Tokens(self._scope), "fresh") if revoke else []
        if self.user is None and everything is not True:
            if self._scope.is_whole_namespace():
                raise _spans_users("this handle has no scope")
            owners = await backend.read(Owners(self._scope, event.kind), "fresh")
            _check_one_user([*owners, *(grant.scope.user for grant in grants)])
            if len(owners) == 1:
                # Naming the one owner spares another user who writes just before the clear lands.
                event.scope = replace(self._scope, user=owners[0])
        revocations = [
            Unset(
                2,
                event.time,
                store_wide.OWN,
                store_wide.TOKENS + grant.id,
                intent=backend.clock.nonce(),
            )
            for grant in grants
        ]
        await self._apply([event, *revocations], None)
        if grants:
            await asyncio.sleep(store_wide.LEASE_SECONDS)

    async def retention(self) -> Retention:
        """The namespace's retention policy. With none set, it is one that ends nothing."""
        return await self._backend.read(PolicyOf(self._scope), None)

    @one_deadline
    async def set_retention(self, policy: Retention, *, dry_run: bool = False) -> Overdue:
        """Replace the namespace's retention policy, and return how much it ends now."""
        if not self._scope.is_whole_namespace():
            raise ScopeError(
                "a policy covers a whole namespace; set it on the handle that open gave"
            )
        value = store_wide.in_seconds(store_wide.checked_policy(policy))
        overdue = await self._backend.read(WouldEnd(self._scope, policy), "fresh")
        if dry_run:
            return overdue
        time, intent = self._backend.clock.stamp()
        event = Set(
            3, time, store_wide.home_of_policy(self._scope), store_wide.POLICY, value, intent=intent
        )
        return await self._apply([event], overdue)

    @one_deadline
    async def _forget_from(
        self, read: Matching, found: list[Source], count: int, any_user: bool, cause: Cause
    ) -> int:
        """Walk the scope from `read.after`. `found` are matches that are not yet forgotten.

        Unless `any_user` may be reached, nothing is written until the whole walk has shown that
        the matches are one user's.
        """
        try:
            while True:
                page, resume = await self._backend.read(read, "fresh")
                if any_user and found and page:
                    await self._backend.write(Write(self._tombstones(found, cause), is_last=False))
                    found, count = [], count + len(found)
                if resume is None:
                    break
                found, read = found + page, replace(read, after=resume)
                if seconds_until(call_began() + self._backend.timeout) <= 0:
                    raise Unavailable("the scope is too large to go through within the timeout")
            last = found + page
            if not any_user:
                _check_one_user([each.scope.user for each in last])
            return await self._append(self._tombstones(last, cause), count + len(last))
        except (OutcomeUnknown, Unavailable) as error:
            if read.after == _START and isinstance(error, Unavailable):
                raise
            raise OutcomeUnknown(
                f"{count:,} were forgotten so far, and `await error.retry()` goes on: {error}",
                partial(self._forget_from, read, found, count, any_user, cause),
            ) from None

    def _cleared(self, kind: str | None, cause: Cause) -> Cleared:
        kind = None if kind is None else check_name(kind, "kind")
        time, intent = self._backend.clock.stamp()
        return Cleared(3, time, self._scope, kind, cause, True, intent=intent)

    def _tombstones(
        self, ended: Sequence[Source], cause: Cause, *, gap: bool = True
    ) -> list[Forgotten]:
        return [tombstone_for(each, cause, *self._backend.clock.stamp(), gap=gap) for each in ended]

    async def _replaced(self, items: Sequence[Target]) -> list[Forgotten]:
        alive, _ = await self._backend.read(ToForget(self._scope, list(items)), "fresh")
        return self._tombstones(alive, "replaced")


async def forget_kinds(handle: Forgetting, kinds: Sequence[str], result: _T, key: str) -> _T:
    """Forget one user's memories of several kinds and a named key, in one write."""
    events: list[Event] = [handle._cleared(kind, "forgotten") for kind in kinds]  # noqa: SLF001
    time, intent = backend_of(handle).clock.stamp()
    events.append(Unset(2, time, scope_of_handle(handle), key, intent=intent))
    return await handle._apply(events, result)  # noqa: SLF001


async def expire(handle: Forgetting, ended: Sequence[Source]) -> None:
    await handle._append(handle._tombstones(ended, "expired"), None)  # noqa: SLF001


def threads_holding(items: Iterable[Item]) -> list[str]:
    """A checkpoint cannot be edited, so a thread keeps the text of a message that is forgotten."""
    names = ((item.metadata or {}).get(THREAD_FIELD) for item in items)
    return sorted({name for name in names if isinstance(name, str)})


def advice_about(threads: list[str]) -> str:
    return f"The text is also in these LangGraph threads, until their sessions end: {threads!r}."


def _cause(keep_derived: bool) -> Cause:
    return "replaced" if keep_derived else "forgotten"


def _check_one_user(owners: Iterable[str | None]) -> None:
    if len({*owners} - {None}) > 1:
        raise _spans_users("this scope spans users")


def _spans_users(cause: str) -> ScopeError:
    return ScopeError(
        f"{cause}, so that would forget more than one user's data; narrow it with "
        "scope(user=...), or pass everything=True (--user or --everything on the command line)"
    )
