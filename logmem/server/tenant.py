"""The store as one token may use it: within its scope and rights, and with no offset in the clear.

It is a `Backend`, so a handle on it serves `/mcp` and the routes, and `connect`'s calls pass
through it too. Every read is fresh, since a client's last call may have gone to another host.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from logmem.api.backend import Served
from logmem.client.errors import Forbidden, TooLateToRetry
from logmem.runtime.timing import Clock, one_deadline
from logmem.server.opaque import Opaque
from logmem.server.seals import Seals
from logmem.server.tokens import Grant
from logmem_projections.errors import InvalidInput, ScopeError
from logmem_projections.fold.effects import Change
from logmem_projections.fold.outcomes import Outcome
from logmem_projections.fold.projector import Cursors
from logmem_projections.format.edits import MISSING
from logmem_projections.format.events import (
    RESERVED,
    Event,
    Intent,
    Keyed,
    Revised,
    Scope,
    ScopedEvent,
    Set,
)
from logmem_projections.format.subjects import subject_of
from logmem_projections.format.values import MAX_EVENT_BYTES
from logmem_projections.query import receipts
from logmem_projections.query.base import Read
from logmem_projections.query.changes import Decision
from logmem_projections.query.entries import FetchEntry
from logmem_projections.query.export import Content
from logmem_projections.query.lookups import GetExact, LastRevision, Relinked
from logmem_projections.query.search import Search
from logmem_projections.query.store_items import SearchItems
from logmem_projections.rows.types import Entry, Item

_T = TypeVar("_T")

# What a handle needs of a back end that shows and changes nothing.
_PASSED_ON = frozenset(
    (
        *("loop", "timeout", "now", "frozen_at", "redact", "log_format", "require_format_2"),
        *("event_limit", "check_open", "check_projection"),
    )
)


class Tenant:
    def __init__(
        self, store: Served, seals: Seals, grant: Grant, clock: Clock | None = None
    ) -> None:
        """With a `clock` of its own, a write may be a repeat, so no outcome is certain."""
        self.clock = clock or store.clock
        self._may_repeat = clock is not None
        self._store = store
        self._seals = seals
        self._opaque = Opaque(seals, store.partitions)
        self._grant = grant

    def __getattr__(self, name: str) -> Any:
        if name not in _PASSED_ON:
            raise AttributeError(name)
        return getattr(self._store, name)

    async def read(self, query: Read[_T], consistency: object = None) -> _T:
        self._check_scopes(query.scope, *getattr(query, "shared", ()))
        if isinstance(query, FetchEntry):
            _check_key(query.key)
        elif isinstance(query, Relinked):
            self._check_scopes(*(source.scope for source in query.foreign))
        found = await self._store.read(self._opaque.real_read(query), "fresh")
        return cast(_T, self._opaque.answer(query, found))

    async def search(self, search: Search, consistency: object = None) -> list[Item]:
        self._check_scopes(search.scope, *search.shared)
        found = await self._store.search(self._opaque.real_read(search), "fresh")
        return cast(list[Item], self._opaque.value(search.scope, found))

    async def search_items(self, search: SearchItems) -> list[tuple[Entry, float]]:
        self._check_scopes(search.scope)
        found = await self._store.search_items(search)
        return cast(list[tuple[Entry, float]], self._opaque.value(search.scope, found))

    async def history(
        self, scope: Scope, key: str, limit: int | None, consistency: object = None
    ) -> list[Change]:
        self._check_scopes(scope)
        _check_key(key)
        return [*map(self._opaque.change, await self._store.history(scope, key, limit, "fresh"))]

    async def position(self, scope: Scope) -> str:
        self._check_scopes(scope)
        return self._opaque.position(await self._store.position(scope))

    def watch(self, scope: Scope, after: str | None, follow: bool) -> AsyncGenerator[Change, None]:
        self._check_scopes(scope)
        real = after if after in (None, "start") else self._opaque.real_position(str(after))
        return _mapped(self._opaque.change, self._store.watch(scope, real, follow))

    def export(self, scope: Scope) -> AsyncGenerator[Content, None]:
        self._check_scopes(scope)
        return _mapped(self._opaque.exported, self._store.export(scope))

    async def read_projection(self, name: str, read: Read[_T], consistency: object = None) -> _T:
        self._check_scopes(Scope(read.scope.namespace))  # Its rows are every scope's.
        self._store.check_projection(name)
        return await self._store.read_projection(name, read, "fresh")

    @one_deadline
    async def append(
        self,
        events: Sequence[Event],
        result: _T,
        *,
        atomic: bool = False,
        limit: int = MAX_EVENT_BYTES,
    ) -> _T:
        real = await self._real(events)
        return (
            await self._store.append(real, result, atomic=atomic, limit=limit) if real else result
        )

    async def append_one(self, event: Event, result: _T) -> _T:
        return await self.append([event], result)

    @one_deadline
    async def decide(
        self,
        events: Sequence[Event],
        interpret: Callable[[Outcome, Any], _T],
        *,
        certain: bool = False,
    ) -> _T:
        return await self._store.decide(
            await self._real(events),
            lambda *decision: interpret(*self._decision(events[0], *decision)),
            certain=certain and not self._may_repeat,
        )

    @one_deadline
    async def repeat(
        self, events: Sequence[Event], since: Cursors, *, atomic: bool, decides: bool
    ) -> Decision | None:
        real, began = await self._real(events), self._opaque.real_bookmark(since)
        if began is None:
            raise TooLateToRetry(
                "the retry was not applied: the store has been restored since; "
                "read the state, and write again if need be"
            )
        if not real:
            return None
        decision = await self._store.repeat(real, began, atomic=atomic, decides=decides)
        return decision and self._decision(events[0], *decision)

    def _decision(self, intent: Event, outcome: Outcome, answer: Any) -> Decision:
        version = 0
        if isinstance(intent, Keyed):
            version = self._seals.version(intent.scope, intent.key, outcome.version)
        sealed = Outcome(outcome.verdict, version, outcome.reason, outcome.expires)
        return sealed, None if answer is MISSING else answer

    async def _real(self, events: Sequence[Event]) -> list[Event]:
        check_may_write(self._grant)
        real: list[Event] = []
        for sent in events:
            assert isinstance(sent, ScopedEvent)
            self._check_scopes(sent.scope)
            is_receipt = isinstance(sent, Set) and sent.key.startswith(receipts.PREFIX)
            if isinstance(sent, Keyed) and not (is_receipt and getattr(sent, "binary", 0) is None):
                _check_key(sent.key)
            event = self._opaque.real_event(sent)
            if isinstance(event, Intent):
                # The fold knows an intent by its id alone, and would give one tenant's answer to
                # another that used the same.
                about = event.scope, subject_of(event), type(event).__name__
                event = replace(event, intent=self._seals.digest(*about, event.intent))
            if not isinstance(event, Revised) or await self._is_due(event):
                real.append(event)
        return real

    async def _is_due(self, event: Revised) -> bool:
        """A repeated request would be numbered after its own first attempt."""
        last = LastRevision(event.scope, event.id)
        is_repeat = self._may_repeat and await self._store.read(last, "fresh") == event.revision_id
        return not is_repeat and await self._still_has(event)

    async def _still_has(self, event: Revised) -> bool:
        """Revisions are filed by offset alone, so one must never name another memory's."""
        found = await self._store.read(GetExact(event.scope, [event.id]), "fresh")
        item = found.get(event.id)
        return (
            item is not None
            and (item.offset, item.kind, item.key) == (event.target, event.kind, event.key)
            and event.revision <= item.revision + 1
        )

    def _check_scopes(self, *scopes: Scope) -> None:
        if not all(map(self._grant.scope.covers, scopes)):
            raise outside_scope()


def outside_scope() -> ScopeError:
    return ScopeError("that is outside this token's scope, which a request can only narrow")


def check_may_write(grant: Grant) -> None:
    if grant.rights == "read":
        raise Forbidden("this token is read-only; create one without --read-only")


def _check_key(key: str) -> None:
    if key.startswith(RESERVED):
        raise InvalidInput("that key is logmem's own; choose another")


async def _mapped(seal: Callable[[_T], _T], source: AsyncIterator[_T]) -> AsyncGenerator[_T, None]:
    async with aclosing(cast(AsyncGenerator[_T, None], source)) as values:
        async for value in values:
            yield seal(value)
