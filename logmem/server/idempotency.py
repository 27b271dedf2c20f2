"""`Idempotency-Key`: a repeat of a request changes nothing, and gets the first answer.

The key is hashed with the scope and the route, so no two tenants share one. The request's write is
logged together with a record of it (see `query/requests.py`), so a server that dies leaves both or
neither. No `forget_all`, revocation or purge removes that record before its day is over.

A repeat that finds the record writes nothing. Two attempts that race may both find none, so a
request's ids are derived from its hash, and the fold applies their events once.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime
from hashlib import sha256
from itertools import count
from typing import TypeVar, cast

import msgspec
from msgspec.structs import replace

from logmem.client.errors import ERRORS, KeyReused, Problem, error_of
from logmem.engine.backend import Backend, Layer, Write
from logmem.runtime.timing import Clock
from logmem_projections.errors import (
    Conflict,
    InvalidInput,
    NotFound,
    OutcomeUnknown,
    ScopeError,
    Unavailable,
)
from logmem_projections.format.edits import MISSING
from logmem_projections.format.events import RESERVED, Created, Scope, ScopedEvent
from logmem_projections.format.routing import partitions_for, reaches_every_shard, shard_of
from logmem_projections.query.changes import Decision
from logmem_projections.query.requests import Records, Repeats, RequestRecord

MAX_KEY_BYTES = 255

_T = TypeVar("_T")
# These depend on what is stored, so a late repeat could succeed where the request had failed.
_RECORDED_ERRORS = (NotFound, Conflict, ScopeError)


def digest(*parts: object) -> str:
    return sha256(msgspec.msgpack.encode(parts)).hexdigest()[:28]


class _IdsInUse(Exception):
    """The fold knows the derived ids. An attempt has just landed, or did so over a day ago."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope


class _DerivedClock(Clock):
    """Gives each attempt at a request the same ids, and a finished request's repeats its time."""

    def __init__(self, clock: Clock, record: RequestRecord, *, is_finished: bool) -> None:
        self.now, self.nonce = clock.now, clock.nonce  # type: ignore[method-assign]
        self._clock = clock
        self._began = record.began
        self._is_finished = is_finished
        self._ids = (digest(record.seed, number) for number in count())
        self._is_first = True

    def stamp(self) -> tuple[datetime, str]:
        is_first, self._is_first = self._is_first, False
        time = self._began if is_first or self._is_finished else self._clock.stamp()[0]
        return time, next(self._ids)


class Attempt(Layer):
    """The store for one attempt at a request. It adds the record to the write that ends it."""

    def __init__(
        self,
        store: Backend,
        header: Created,
        record: RequestRecord,
        found: list[RequestRecord],
        *,
        checks_ids: bool,
    ) -> None:
        self.is_repeat = _is_finished(found)
        super().__init__(store, _DerivedClock(store.clock, record, is_finished=self.is_repeat))
        self.has_written = False
        self._header = header
        self._record = record
        self._places = {(each.shard, each.partition) for each in found}
        self._checks_ids = checks_ids

    async def write(self, write: Write) -> Decision:
        events = cast(list[ScopedEvent], write.events)
        if self.has_written or not (events and write.is_last):
            return await self._inner.write(write)
        own = [event for event in events if event.scope.namespace == RESERVED]
        if 0 < len(own) < len(events):
            # A repeat looks for records only in its scope's shards. So the revocations that come
            # with a clear go first, and have landed by the time that there is a record.
            await self._inner.write(Write(own))
            write = replace(write, events=(events := [e for e in events if e not in own]))
        if self._checks_ids:
            scope = events[0].scope
            alike = [event for event in events if event.scope == scope]
            if any(await self._inner.read(Repeats(scope, alike), "local")):
                raise _IdsInUse(scope)
        self.has_written = True
        record = replace(
            self._record,
            partitions=len(self._places.union(*map(self._places_of, events))),
            result=[] if write.result is MISSING else [write.result],
        )
        return await self._inner.write(replace(write, request=record))

    def _places_of(self, event: ScopedEvent) -> list[tuple[int, int]]:
        """The shards and partitions that the event goes to."""
        count = self._header.shards if event.scope.namespace != RESERVED else None
        shards = range(count or 1)
        if count and not reaches_every_shard(event):
            shards = range(home := shard_of(event.scope, count), home + 1)
        return [(s, p) for s in shards for p in partitions_for(event, self._header.partitions)]


async def once(
    store: Backend,
    header: Created,
    scope: Scope,
    key: str,
    request: str,
    call: Callable[[Attempt], Awaitable[_T]],
) -> _T:
    """Make the call, unless a record shows that it has been made. `scope` is the one it writes."""
    seed, checks_ids = request, True
    while True:
        found = await _records(store, scope, key, request)
        if _is_finished(found) and (found[0].result or found[0].error):
            return cast(_T, _answer_in(found[0]))
        began = found[0].began if _is_finished(found) else store.clock.stamp()[0]
        record = RequestRecord(key, request, found[0].seed if found else seed, began, scope)
        attempt = Attempt(store, header, record, found, checks_ids=checks_ids and not found)
        try:
            result = await call(attempt)
        except _IdsInUse as used:
            # If there is still no record, the key has lapsed, and this is a new request.
            scope, seed, checks_ids = used.scope, digest(request, began.date()), False
            continue
        except _RECORDED_ERRORS as error:
            if attempt.has_written:
                raise
            code = next(code for kind, (code, _) in ERRORS.items() if isinstance(error, kind))
            record.error = code, str(error)
        else:
            if attempt.has_written:
                return result
            record.result = [result]
        return cast(_T, await _record_alone(store, record))


def check_key(key: bytes) -> None:
    if not 0 < len(key) <= MAX_KEY_BYTES:
        raise InvalidInput(f"an Idempotency-Key has 1 to {MAX_KEY_BYTES} bytes; use a UUID")


async def _record_alone(store: Backend, record: RequestRecord) -> object:
    """For a call that wrote nothing, perhaps because an attempt that raced it has done the work."""
    assert record.scope is not None
    if found := await _records(store, record.scope, record.key, record.request):
        return _answer_in(found[0] if found[0].result or found[0].error else record)
    # The answer is true whether or not its record lands.
    with suppress(Unavailable, OutcomeUnknown):
        await store.write(Write([], request=replace(record, partitions=1)))
    return _answer_in(record)


async def _records(store: Backend, scope: Scope, key: str, request: str) -> list[RequestRecord]:
    found = await store.read(Records(scope, key), "fresh")
    if any(record.request != request for record in found):
        raise KeyReused("this Idempotency-Key came with another request; use a new one for each")
    return sorted(found, key=lambda record: record.began)


def _is_finished(found: list[RequestRecord]) -> bool:
    return bool(found) and len(found) >= max(record.partitions for record in found)


def _answer_in(record: RequestRecord) -> object:
    if record.error is not None:
        raise error_of(Problem("", 0, *record.error))
    return record.result[0]
