"""The store as one token may use it: within its scope and rights, and with no offset in the clear.

It is a `Backend`, so a handle on it serves `/mcp` and the routes, and `connect`'s calls pass
through it too. Every read is fresh, since a client's last call may have gone to another host.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from logmem.client.errors import Forbidden, TooLateToRetry
from logmem.engine.backend import Backend, Export, History, Layer, Stream, Watch, Write
from logmem.runtime.timing import one_deadline
from logmem.server.offset_mask import OffsetMask
from logmem.server.tokens import Grant
from logmem_projections.errors import InvalidInput, ScopeError
from logmem_projections.fold.named import IDLE_KEY
from logmem_projections.format.events import (
    RESERVED,
    Event,
    Keyed,
    Revised,
    Scope,
    ScopedEvent,
    Set,
    Unset,
)
from logmem_projections.query import receipts, store_wide
from logmem_projections.query.base import Read
from logmem_projections.query.changes import Decision
from logmem_projections.query.entries import FetchEntry
from logmem_projections.query.lookups import GetExact, Relinked
from logmem_projections.query.views import ViewRead

_T = TypeVar("_T")


class Tenant(Layer):
    def __init__(self, store: Backend, mask: OffsetMask, grant: Grant) -> None:
        super().__init__(store)
        self._mask = mask
        self._grant = grant

    async def read(self, query: Read[_T], consistency: object = None) -> _T:
        check_read(self._grant, query)
        if isinstance(query, FetchEntry | History):
            _check_key(query.key)
        found = await self._inner.read(self._mask.real_read(query), "fresh")
        return cast(_T, self._mask.answer(query, found))

    @one_deadline
    async def write(self, write: Write) -> Decision:
        events = cast(list[ScopedEvent], write.events)
        if own := [event for event in events if event.scope.namespace == RESERVED]:
            await self._check_may_administer(own)
        check_write(self._grant, replace(write, events=[e for e in events if e not in own]))
        events = [real for sent in write.events if (real := await self._real(sent))]
        since = write.since and self._mask.real_bookmark(write.since)
        if write.since is not None and not since:
            raise TooLateToRetry(
                "the retry was not applied: the store has been restored since; "
                "read the state, and write again if need be"
            )
        opened = replace(write, events=events, since=since if events else None)
        outcome, answer = await self._inner.write(opened)
        return self._mask.outcome(write.events, outcome), answer

    def stream(
        self, stream: Stream[_T], turn: asyncio.Semaphore | None = None
    ) -> AsyncGenerator[Any, None]:
        check_scopes(self._grant, stream.scope)
        if not isinstance(stream, Watch):
            return _mapped(self._mask.exported, self._inner.stream(Export(stream.scope)))
        after = stream.after
        if after is not None and after != "start":
            after = self._mask.real_position(after)
        changes = self._inner.stream(Watch(stream.scope, after, stream.follow))
        return _mapped(self._mask.change, changes)

    async def _check_may_administer(self, events: list[ScopedEvent]) -> None:
        """Of logmem's own keys, an admin may unset its scope's tokens and set its policy."""
        scope = self._grant.scope
        grants = await self._inner.read(store_wide.Tokens(scope), "fresh")
        tokens = {store_wide.TOKENS + grant.id for grant in grants}
        for event in events:
            if isinstance(event, Set) and event.key == store_wide.POLICY:
                is_own = scope.is_whole_namespace() and event.scope == store_wide.home_of_policy(
                    scope
                )
            else:
                is_own = (
                    isinstance(event, Unset)
                    and event.scope == store_wide.OWN
                    and event.key in tokens
                )
            if not is_own:
                raise outside_scope()
        if self._grant.rights != "admin":
            raise Forbidden("revoking tokens and setting retention need a token made with --admin")

    async def _real(self, sent: Event) -> ScopedEvent | None:
        """The event with the log's own offsets, or None for a revision of a memory that is gone."""
        assert isinstance(sent, ScopedEvent)
        is_receipt = isinstance(sent, Set) and sent.key.startswith(receipts.PREFIX)
        is_allowed = sent.scope.namespace == RESERVED or (
            is_receipt and getattr(sent, "binary", 0) is None
        )
        if isinstance(sent, Keyed) and not is_allowed:
            _check_key(sent.key)
        event = self._mask.real_event(sent)
        if not isinstance(event, Revised):
            return event
        # Revisions are filed by offset alone, so one must never name another memory's.
        item = (await self._inner.read(GetExact(event.scope, [event.id]), "fresh")).get(event.id)
        is_its_own = (
            item is not None
            and (item.offset, item.kind, item.key) == (event.target, event.kind, event.key)
            and event.revision <= item.revision + 1
        )
        return event if is_its_own else None


def check_read(grant: Grant, read: Read[Any]) -> None:
    check_scopes(grant, read.scope, *getattr(read, "shared", ()))
    if isinstance(read, ViewRead):  # A projection's rows are every scope's.
        check_scopes(grant, Scope(read.scope.namespace))
    elif isinstance(read, Relinked):
        check_scopes(grant, *(source.scope for source in read.foreign))


def check_write(grant: Grant, write: Write) -> None:
    check_may_write(grant)
    check_scopes(grant, *{cast(ScopedEvent, event).scope for event in write.events})


def check_scopes(grant: Grant, *scopes: Scope) -> None:
    if not all(map(grant.scope.covers, scopes)):
        raise outside_scope()


def outside_scope() -> ScopeError:
    return ScopeError("that is outside this token's scope, which a request can only narrow")


def check_may_write(grant: Grant) -> None:
    if grant.rights == "read":
        raise Forbidden("this token is read-only; create one without --read-only")


def _check_key(key: str) -> None:
    if key.startswith(RESERVED) and key != IDLE_KEY:
        raise InvalidInput("that key is logmem's own; choose another")


async def _mapped(seal: Callable[[_T], _T], source: AsyncIterator[_T]) -> AsyncGenerator[_T, None]:
    async with aclosing(cast(AsyncGenerator[_T, None], source)) as values:
        async for value in values:
            yield seal(value)
