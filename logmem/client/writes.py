"""Sending a call's events, so that no retry applies them twice.

A retry must tell the server from where in the log the first attempt could have landed. So each
write begins with a recent bookmark. An older one would only make more retries refuse.
"""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from logmem.client import protocol
from logmem.client.errors import TooLateToRetry
from logmem.client.transport import Transport
from logmem.engine.backend import Write
from logmem.engine.lifecycle import Lifecycle
from logmem.runtime.tasks import keep
from logmem.runtime.timing import one_deadline, seconds_until
from logmem_projections.errors import LogmemError, OutcomeUnknown, Unavailable
from logmem_projections.fold.projector import Cursors
from logmem_projections.format import codec
from logmem_projections.format.conversion import Verbatim
from logmem_projections.format.events import RESERVED, Cleared, Scope, Scoped
from logmem_projections.format.subjects import json_values_of
from logmem_projections.format.values import MAX_EVENT_BYTES
from logmem_projections.query.changes import Decision
from logmem_projections.query.progress import Bookmark

_BOOKMARK_SECONDS = 5
_BOOKMARKS_KEPT = 4096
_HOW_TO_RETRY = "`await error.retry()` finishes the call, and applies it at most once"


class Writes:
    def __init__(
        self,
        lifecycle: Lifecycle,
        transport: Transport,
        welcome: protocol.Welcome,
        bookmark: Callable[[Bookmark], Awaitable[Cursors]],
    ) -> None:
        self.sent = 0
        self.events = 0
        self._lifecycle = lifecycle
        self._transport = transport
        self._welcome = welcome
        self._bookmark = bookmark
        self._bookmarks: dict[tuple[Scope, bool], tuple[float, asyncio.Future[Cursors]]] = {}
        self._under_way: set[asyncio.Future[None]] = set()

    @one_deadline
    async def write(self, write: Write) -> Decision:
        deadline, events = self._lifecycle.deadline(), write.events
        whole = protocol.sending(write, min(write.limit, self._welcome.event_limit))
        if self._welcome.redacts:
            values = [value for event in events for value in json_values_of(event)]
            whole.verbatim = [*{protocol.digest_of(text) for text in _verbatim_in(values)}]
        groups = [whole.events] if whole.atomic else _groups(whole.events)
        calls = [replace(whole, events=group) for group in groups]
        scopes = {
            e.scope for e in events if isinstance(e, Scoped) and e.scope.namespace != RESERVED
        }
        scope = _covering(scopes or {self._welcome.scope})
        clears = any(isinstance(event, Cleared) for event in events)
        self._under_way.add(done := self._lifecycle.loop.create_future())
        try:
            since = await self._recent_bookmark(scope, clears or len(scopes) > 1, deadline)
            return await self._send(calls, scope, since, deadline, is_retry=False)
        finally:
            self._under_way.remove(done)
            done.set_result(None)
            if clears:  # No memory is retried past a clear, and this one is known to be earlier.
                self._bookmarks.clear()

    async def finish(self, timeout: float) -> None:
        if self._under_way:
            await asyncio.wait([*self._under_way], timeout=timeout)

    async def _send(
        self,
        calls: list[protocol.Send],
        scope: Scope,
        since: Cursors,
        deadline: float,
        *,
        is_retry: bool,
    ) -> Decision:
        answer = b""
        for index, call in enumerate(calls):
            as_retry = partial(codec.encode_json, replace(call, since=since))
            body = as_retry() if is_retry else codec.encode_json(call)
            try:
                answer = await self._transport.call(body, scope, deadline, as_retry)
            except TooLateToRetry:
                raise
            except LogmemError as error:
                if not (index or is_retry or isinstance(error, OutcomeUnknown)):
                    raise
                again = partial(self._resume, calls[index:], scope, since)
                raise OutcomeUnknown(f"{error}. {_HOW_TO_RETRY}", again) from None
            self.sent += 1
            self.events += len(call.events)
        return protocol.unpack_decision(answer)

    async def _resume(
        self,
        calls: list[protocol.Send],
        scope: Scope,
        since: Cursors,
    ) -> Decision:
        deadline = self._lifecycle.loop.time() + self._lifecycle.timeout
        return await self._send(calls, scope, since, deadline, is_retry=True)

    async def _recent_bookmark(self, scope: Scope, wide: bool, deadline: float) -> Cursors:
        """Calls share one, or on a sharded log one for each tenant, and one for all shards."""
        own = self._welcome.scope
        wide = wide and self._welcome.is_sharded and scope.user is None
        if wide or not self._welcome.is_sharded:
            scope = own
        elif scope.user is not None:
            scope = replace(own, user=scope.user)
        loop = self._lifecycle.loop
        taken, bookmark = self._bookmarks.get((scope, wide), (0.0, None))
        is_usable = bookmark is not None and not (bookmark.done() and bookmark.exception())
        if bookmark is None or not is_usable or loop.time() - taken > _BOOKMARK_SECONDS:
            if len(self._bookmarks) >= _BOOKMARKS_KEPT:
                self._bookmarks.clear()

            async def read() -> Cursors:
                return await self._bookmark(Bookmark(scope, wide))

            # A context of its own, so that it does not inherit this caller's deadline.
            bookmark = keep(loop.create_task(read(), context=contextvars.Context()))
            self._bookmarks[scope, wide] = loop.time(), bookmark
        if not bookmark.done():
            await asyncio.wait([bookmark], timeout=seconds_until(deadline))
        if not bookmark.done():
            raise Unavailable("the server did not answer in time; check it, or raise timeout=")
        return bookmark.result()


def _groups(encoded: list[Raw]) -> Iterator[list[Raw]]:
    group: list[Raw] = []
    size = 0
    for event in encoded:
        if group and size + len(event) > MAX_EVENT_BYTES:
            yield group
            group, size = [], 0
        group.append(event)
        size += len(event) + 1
    yield group


def _covering(scopes: set[Scope]) -> Scope:
    """The narrowest scope that holds them all."""
    first, *others = scopes
    differing = {
        field: None
        for field in ("user", "agent", "conversation")
        if any(getattr(other, field) != getattr(first, field) for other in others)
    }
    return replace(first, **differing)


def _verbatim_in(value: Any) -> Iterator[str]:
    if isinstance(value, Verbatim):
        yield value
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _verbatim_in(member)
