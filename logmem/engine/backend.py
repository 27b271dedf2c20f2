"""What a handle needs from a store, wherever that store is: it reads, writes and streams.

A handle checks its arguments, and turns each call into a `Read`, a `Write` or a `Stream`. These are
plain structs that carry their scope and know no partition. So an `Engine` can run them, a client
can send them to a server, and a router can pass them to the shard of their scope. `Memory` and
everything built on it are written once, against `Backend`.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from datetime import datetime
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from msgspec import Struct

from logmem.engine.lifecycle import Lifecycle
from logmem.engine.options import Consistency
from logmem.runtime.timing import Clock
from logmem_projections.errors import NotFound, OutcomeUnknown
from logmem_projections.fold.effects import Change
from logmem_projections.fold.outcomes import Outcome, Verdict
from logmem_projections.fold.projector import Cursors
from logmem_projections.format.conversion import redacted
from logmem_projections.format.edits import MISSING
from logmem_projections.format.events import Event, Format, Scope
from logmem_projections.format.values import MAX_EVENT_BYTES
from logmem_projections.query.base import Read
from logmem_projections.query.changes import Decision
from logmem_projections.query.export import Content
from logmem_projections.query.requests import RequestRecord

_T = TypeVar("_T")

# What a write that has no outcome to learn returns.
LANDED: Decision = Outcome(Verdict.APPLIED), MISSING


class Write(Struct, gc=False):
    """The events of one call. Unless it `decides`, they are safe to send again as they are."""

    events: Sequence[Event]
    # What the call returns once this has landed, where that does not depend on the outcome.
    result: Any = MISSING
    # Each partition's events must land together, so too many are refused and not split.
    atomic: bool = False
    # The first event is an intent, and the write returns its outcome. It is atomic too.
    decides: bool = False
    # That intent cannot be refused, so a first attempt need not wait for the fold.
    certain: bool = False
    # False for a step that its call will follow with another write.
    is_last: bool = True
    # The most bytes that one event may have.
    limit: int = MAX_EVENT_BYTES
    # A call of several writes sends this first, with no events, so that it never stops half way.
    format: Format = 1
    # Makes this a retry of a write that began after a `Bookmark` read gave these cursors.
    since: Cursors | None = None
    # The record of an idempotent request, which is logged together with the events.
    request: RequestRecord | None = None


class History(Read[list[Change]]):
    """A named key's changes, oldest first. The log answers it, and not the projection."""

    key: str
    limit: int | None


class Position(Read[str]):
    """Where a watch of the scope that began now would start."""


class Stream(Struct, Generic[_T], tag=True):
    scope: Scope


class Watch(Stream[Change]):
    """The scope's changes: from now, from "start", or after a change's position."""

    after: str | None
    follow: bool


class Export(Stream[Content]):
    """The scope's live data, as events."""


class Store(Protocol):
    """The three verbs. One shard has them, as does the whole store."""

    def read(self, query: Read[_T], consistency: Consistency | None) -> Awaitable[_T]: ...

    def write(self, write: Write) -> Awaitable[Decision]:
        """Any error but `OutcomeUnknown` promises that nothing was written."""

    def stream(
        self, stream: Stream[_T], turn: asyncio.Semaphore | None = None
    ) -> AsyncIterator[_T]:
        """Where watches are merged, each change takes a `turn`, so none is read before its time."""


class Stats(Struct):
    """Counts since this handle was opened, and why it cannot follow the log, if it cannot."""

    appended: int
    commits: int
    folded: int
    reads: int
    queued_bytes: int
    following_error: str | None


class Backend(Store):
    """An open store: the three verbs, and what a handle must know to make its events."""

    def __init__(
        self,
        lifecycle: Lifecycle,
        clock: Clock,
        redactor: Callable[[str], str] | None,
        frozen_at: datetime | None,
        projections: Collection[str],
    ) -> None:
        self.lifecycle, self.timeout = lifecycle, lifecycle.timeout
        self.clock = clock
        self.redactor = redactor
        # Passes each text of a JSON value through the redactor.
        self.redact: Callable[[Any], Any] = (
            partial(redacted, redactor=redactor) if redactor else _same
        )
        # The moment that a past store shows, or None for a live one.
        self.frozen_at = frozen_at
        # The time that expiry is judged by, which stands still in a past store.
        self.now: Callable[[], datetime] = (lambda: frozen_at) if frozen_at else clock.now
        # The names of the user's own projections.
        self.projections = projections

    @property
    def local(self) -> Any:
        """The store in this process, for the operations that need its files."""
        return self

    def event_limit(self, limit: int) -> int:
        """`limit`, or the smaller number of bytes that this log allows an event."""
        raise NotImplementedError

    def stats(self) -> Stats:
        raise NotImplementedError

    async def close(self) -> None:
        raise NotImplementedError


class Layer(Backend):
    """A back end on top of another. It passes on whatever a subclass leaves alone."""

    def __init__(self, inner: Backend, clock: Clock | None = None) -> None:
        super().__init__(
            inner.lifecycle,
            clock or inner.clock,
            inner.redactor,
            inner.frozen_at,
            inner.projections,
        )
        self._inner = inner

    def read(self, query: Read[_T], consistency: Consistency | None) -> Awaitable[_T]:
        return self._inner.read(query, consistency)

    def write(self, write: Write) -> Awaitable[Decision]:
        return self._inner.write(write)

    def stream(
        self, stream: Stream[_T], turn: asyncio.Semaphore | None = None
    ) -> AsyncIterator[_T]:
        return self._inner.stream(stream, turn)

    def event_limit(self, limit: int) -> int:
        return self._inner.event_limit(limit)

    def stats(self) -> Stats:
        return self._inner.stats()

    async def close(self) -> None:
        await self._inner.close()


async def result_of(writing: Awaitable[Decision], interpret: Callable[[Outcome, Any], _T]) -> _T:
    """What `interpret` makes of a write's outcome. A retry of the write returns the same."""
    try:
        decision = await writing
    except OutcomeUnknown as unknown:
        raise interpreting(unknown, interpret) from None
    return interpret(*decision)


def interpreting(unknown: OutcomeUnknown, interpret: Callable[[Outcome, Any], Any]) -> Exception:
    """Make `unknown.retry()` return the call's result, and not the write's outcome."""
    if (resume := unknown.resume) is not None:
        unknown.resume = lambda: result_of(resume(), interpret)
    return unknown


def no_such_projection(name: object) -> NotFound:
    return NotFound(
        f"there is no projection {name!r:.80}; pass it to open as projections=, or to serve as "
        "--projection"
    )


def _same(value: Any) -> Any:
    return value
