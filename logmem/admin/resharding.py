"""Copying what is live in a log to a new, sharded one.

Only what the new log lacks is sent, so a run that was killed goes on where it stopped. Both logs
are then read again and compared, tenant by tenant. A tenant that differs, because the old log was
written to meanwhile, is cleared in the new one and copied again.
"""

import os
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import replace as with_options
from datetime import UTC, datetime
from hashlib import blake2b
from typing import TYPE_CHECKING, Unpack

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from logmem.admin.live_contents import ALIVE, LiveContents, spelt
from logmem.api import opening
from logmem.api.arguments import NOT_GIVEN
from logmem.engine import opening as engines
from logmem.engine.backend import Write
from logmem.engine.engine import Engine
from logmem.engine.options import Options, Progress
from logmem.logs.address import KafkaSecurity
from logmem.runtime.timing import Clock
from logmem.shards import control
from logmem_projections.errors import InvalidInput, LogMismatch, OutcomeUnknown, Unavailable
from logmem_projections.fold.sources import reference_to
from logmem_projections.format import codec
from logmem_projections.format.events import (
    RESERVED,
    Cited,
    Cleared,
    Event,
    Forgotten,
    Intent,
    Remembered,
    Retired,
    Scope,
    Set,
    Source,
    Unset,
)
from logmem_projections.format.routing import tenant_of
from logmem_projections.format.subjects import format_needed
from logmem_projections.query import receipts
from logmem_projections.query.copying import Copied, Lacking
from logmem_projections.query.lookups import GetExact, Relinked

if TYPE_CHECKING:
    from logmem.shards.router import Router

_EVENTS_AT_ONCE = 2000
_BYTES_AT_ONCE = 4 * 1024 * 1024
# A tenant that is copied again may change a receipt of another's, which takes a third.
_ROUNDS = 3
_NO_TIME = datetime.min.replace(tzinfo=UTC)


class Resharded(Struct):
    """What the new log holds, as verified. `sent` counts the events that this run wrote."""

    memories: int
    keys: int
    barred_ids: int
    sent: int
    seconds: float


async def reshard(
    path: str | os.PathLike[str],
    *,
    to_log: str,
    shards: int,
    log: str | None = None,
    to_path: str | os.PathLike[str] | None = None,
    drop_foreign_sources: bool = False,
    disk_budget: int | None = None,
    timeout: float = 10.0,
    progress: Progress | None = None,
    **security: Unpack[KafkaSecurity],
) -> Resharded:
    """Copy the store at `path` and `log` to the new log `to_log`, and verify the copy.

    It writes nothing to the old log. Run it again to resume. `to_path` keeps the new log's folder.
    """
    if to_log is None or shards is None:
        raise InvalidInput("a reshard needs to_log=kafka://... and a number of shards")
    began = time.monotonic()
    old = opening.open(path, log=log, timeout=timeout, create=False, **(security if log else {}))
    new = opening.open(
        NOT_GIVEN if to_path is None else to_path, log=to_log, timeout=timeout, shards=shards,
        disk_budget=disk_budget, **security,
    )  # fmt: skip
    # It stands still, so that nothing expires between the reading of one log and of the other.
    moment = time.time_ns()
    clock = Clock(lambda: moment)
    async with AsyncExitStack() as stack:
        options = with_options(old.options, sweeps=False, disk_budget=disk_budget)
        source = await opening.start(options, clock)
        stack.push_async_callback(source.close)
        name = source.header.id
        target = await _opened_as_copy(with_options(new.options, sweeps=False), clock, name)
        stack.push_async_callback(target.close)
        copy = _Copy(LiveContents(source, drops_foreign_sources=drop_foreign_sources), target)
        try:
            counts = await copy.run(progress)
        except OutcomeUnknown as error:
            raise Unavailable(f"the reshard is unfinished; run it again ({error})") from None
    seconds = time.monotonic() - began
    return Resharded(counts[Remembered], counts[Set], counts[Forgotten], copy.sent, seconds)


async def _opened_as_copy(options: Options, clock: Clock, copy_of: str) -> "Router":
    from logmem.shards.router import Router

    engine = await engines.start(options, clock)
    if (found := engine.log.header.shards) != options.shards:
        await engine.close()
        raise LogMismatch(
            f"{engine.log.location} holds a log with {found or 'no'} shards already; "
            "reshard into a new name"
        )
    router = await Router.over(engine, copy_of)
    router.cache.is_patient = True
    return router


class _Copy:
    def __init__(self, source: LiveContents, target: "Router") -> None:
        self.sent = 0
        self._source = source
        self._copied = LiveContents(target, drops_foreign_sources=False)
        self._target = target
        self._waiting: list[Copied] = []
        self._unsent: set[tuple[Scope, str]] = set()

    async def run(self, progress: Progress | None) -> Counter[type]:
        layout = await control.layout_of(self._target.control, "fresh")
        assert layout is not None
        for _ in range(_ROUNDS):
            if not layout.is_whole:
                await self._send_what_is_lacking(progress)
            theirs, _ = await _digests(self._source.events())
            ours, counts = await _digests(self._copied.events())
            differing = {t for t in theirs.keys() | ours.keys() if theirs.get(t) != ours.get(t)}
            if not differing:
                if not layout.is_whole:
                    await control.set_layout(self._target.control, replace(layout, is_whole=True))
                return counts
            if layout.is_whole:
                raise LogMismatch(
                    "this reshard was finished, and one of the logs has been written to since; "
                    "go on with the new log, or reshard into a new name"
                )
            for tenant in differing:
                await self._clear(tenant)
        raise LogMismatch(
            f"the copy still differs for {len(differing):,} of the tenants, such as "
            f"{spelt(differing.pop())}; "
            "stop whatever writes to the old log, and run this again"
        )

    async def _send_what_is_lacking(self, progress: Progress | None) -> None:
        seen, room = 0, _BYTES_AT_ONCE
        async for event in self._source.events():
            ready = await self._for_the_new_log(event)  # It may flush.
            self._waiting.append(ready)
            if isinstance(event, Remembered | Retired):
                self._unsent.add((event.scope, event.id))
            seen, room = seen + 1, room - len(codec.encode_json(event))
            if room <= 0 or len(self._waiting) >= _EVENTS_AT_ONCE:
                await self._flush()
                room = _BYTES_AT_ONCE
                if progress is not None:
                    progress(seen, 0)
        await self._flush()

    async def _for_the_new_log(self, event: Copied) -> Copied:
        now, intent = self._target.clock.stamp()
        event = replace(event, time=now)
        if isinstance(event, Intent):
            event.intent = intent
        if isinstance(event, Remembered | Retired | Cited):
            event.sources = [await self._relinked(source) for source in event.sources]
        if isinstance(event, Cited):
            ended = Source(event.scope, event.id, 0, 0, event.kind)
            event.target = (await self._place_for_ended(ended)).offset
        if isinstance(event, Set) and event.key.startswith(receipts.PREFIX):
            recorded = msgspec.convert(event.value, receipts.Recorded)
            for each in recorded.items:
                each.memory = await self._relinked(each.memory)
            event.value = msgspec.to_builtins(recorded)
        if not isinstance(event, Forgotten):  # Only one of format 2 can lapse.
            event.v = format_needed(event)
        return codec.pack_vector(event) if isinstance(event, Remembered) else event

    async def _relinked(self, memory: Source) -> Source:
        if memory.offset == ALIVE:
            if (memory.scope, memory.id) in self._unsent:
                await self._flush()
            found = await self._target.read(GetExact(memory.scope, [memory.id]), "local")
            if item := found.get(memory.id):
                return reference_to(item)
        return await self._place_for_ended(memory)

    async def _place_for_ended(self, ended: Source) -> Source:
        # No memory has an empty id, so this is the place that every ended one gets.
        read = Relinked(ended.scope, [replace(ended, id="")])
        (place,) = await self._target.read(read, "local")
        assert place is not None
        return replace(place, id=ended.id)

    async def _flush(self) -> None:
        by_shard: defaultdict[int, list[Copied]] = defaultdict(list)
        for event in self._waiting:
            by_shard[self._target.parts.home_of(event.scope)].append(event)
        self._waiting, self._unsent = [], set()

        async def send(number: int, engine: Engine) -> None:
            events = by_shard[number]
            lacking = await engine.read(Lacking(events), "local")
            wanted: list[Event] = [e for e, is_new in zip(events, lacking, strict=True) if is_new]
            self.sent += len(wanted)
            await engine.write(Write(wanted, limit=codec.MAX_RECORD_BYTES))

        await self._target.parts.on_each([*by_shard], send)  # type: ignore[arg-type]

    async def _clear(self, tenant: Scope) -> None:
        target = self._target
        if tenant.namespace == RESERVED:
            async for key in self._copied.own_keys(target.control, RESERVED):
                now, intent = target.clock.stamp()
                await target.write(Write([Unset(2, now, tenant, key.key, intent=intent)]))
            return
        # With no user, a clear would reach only a part of others' data. So it takes all the shard.
        now, intent = target.clock.stamp()
        scope = tenant if tenant.user else Scope(tenant.namespace)
        cleared = Cleared(2, now, scope, cause="forgotten", intent=intent)
        async with target.cache.pinned(target.parts.home_of(tenant)) as engine:
            await engine.write(Write([cleared]))


async def _digests(events: AsyncIterator[Copied]) -> tuple[dict[Scope, int], Counter[type]]:
    """For each tenant, a sum that the order of each exact scope's memories changes too."""
    sums: defaultdict[Scope, int] = defaultdict(int)
    latest: dict[Scope, str] = {}
    counts = Counter[type]()
    async for event in events:
        follows = None
        if isinstance(event, Remembered | Retired):
            follows, latest[event.scope] = latest.get(event.scope), event.id
        text = codec.encode_json((follows, replace(event, v=2, time=_NO_TIME)))
        sums[tenant_of(event.scope)] += int.from_bytes(blake2b(text, digest_size=16).digest())
        counts[type(event)] += not (isinstance(event, Set) and event.key.startswith(RESERVED))
    return sums, counts
