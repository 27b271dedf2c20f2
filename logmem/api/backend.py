"""What a handle needs from a store, wherever that store is.

A handle checks its arguments, and turns each call into events to write or a named read. Both are
plain structs that carry their scope, and neither knows a partition. So the local `Engine` runs
them, a client can send them to a server, and a router can pass them to the shard of their scope.
`Memory` and everything built on it are written once, against this.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from logmem.engine.engine import Engine, Stats
from logmem.engine.options import Consistency
from logmem.runtime.timing import Clock
from logmem_projections.fold.effects import Change
from logmem_projections.fold.outcomes import Outcome
from logmem_projections.fold.projector import Cursors
from logmem_projections.format.events import Event, Format, Scope
from logmem_projections.query.base import Read
from logmem_projections.query.changes import Decision
from logmem_projections.query.export import Content
from logmem_projections.query.search import Search
from logmem_projections.query.store_items import SearchItems
from logmem_projections.rows.types import Entry, Item

if TYPE_CHECKING:
    from logmem.shards.router import Router

_T = TypeVar("_T")


class Backend(Protocol):
    clock: Clock
    loop: asyncio.AbstractEventLoop
    timeout: float
    # The time that expiry is judged by, which stands still in a past store.
    now: Callable[[], datetime]
    # The moment that a past store shows, or None for a live one.
    frozen_at: datetime | None
    # Passes a JSON value's texts through the user's redactor, if there is one.
    redact: Callable[[Any], Any]

    @property
    def local(self) -> "Engine | Router":
        """The store in this process, for what needs its files. Raises if there is none."""

    async def read(self, query: Read[_T], consistency: Consistency | None) -> _T: ...

    async def search(self, search: Search, consistency: Consistency | None) -> list[Item]: ...

    async def search_items(self, search: SearchItems) -> list[tuple[Entry, float]]: ...

    async def history(
        self, scope: Scope, key: str, limit: int | None, consistency: Consistency | None
    ) -> list[Change]: ...

    def watch(self, scope: Scope, after: str | None, follow: bool) -> AsyncIterator[Change]: ...

    def export(self, scope: Scope) -> AsyncIterator[Content]: ...

    def check_projection(self, name: str) -> None: ...

    async def read_projection(
        self, name: str, read: Read[_T], consistency: Consistency | None
    ) -> _T: ...

    async def append(
        self, events: Sequence[Event], result: _T, *, atomic: bool = False, limit: int = ...
    ) -> _T:
        """Log events that are safe to repeat and have no outcome to learn. Returns `result`."""

    async def append_one(self, event: Event, result: _T) -> _T: ...

    async def decide(
        self,
        events: Sequence[Event],
        interpret: Callable[[Outcome, Any], _T],
        *,
        certain: bool = False,
    ) -> _T:
        """Log an intent, and what must land with it. Returns what `interpret` makes of it."""

    async def log_format(self) -> Format: ...

    async def require_format_2(self, feature: str) -> None: ...

    def event_limit(self, limit: int) -> int:
        """`limit`, or the smaller number of bytes that this log allows an event."""

    def check_open(self) -> None: ...

    def stats(self) -> Stats: ...

    async def close(self) -> None: ...


class Served(Backend, Protocol):
    """What a server needs besides, since its clients outlive it and may go to another host."""

    # Of the log, or of each of its shards.
    partitions: int

    async def position(self, scope: Scope) -> str:
        """Where a watch of `scope` that began now would start."""

    async def repeat(
        self, events: Sequence[Event], since: Cursors, *, atomic: bool, decides: bool
    ) -> Decision | None:
        """Retry an `append` or a `decide` that began after a `Bookmark` read gave `since`."""
