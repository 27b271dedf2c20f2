"""The one copier, which gives a new log all that is live in another: for a reshard or a restore.

Only what the new log lacks is sent, so a run that was killed goes on where it stopped. Both logs
are then read again and compared, tenant by tenant. A tenant that differs, because the old log was
written to meanwhile, is cleared in the new one and copied again. Nobody can open the new log until
the two agree.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace as with_options
from datetime import UTC, datetime
from hashlib import blake2b
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from logmem.admin.live_contents import ALIVE, LiveContents, spelt
from logmem.api import opening
from logmem.engine import opening as engines
from logmem.engine.backend import Write
from logmem.engine.options import Options, Progress
from logmem.runtime.timing import Clock
from logmem.shards import control
from logmem.shards.shard_set import ShardSet, shards_of
from logmem_projections.errors import LogMismatch, OutcomeUnknown, Unavailable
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
from logmem_projections.query.base import Read
from logmem_projections.query.copying import Copied, Lacking
from logmem_projections.query.lookups import GetExact, Relinked

_T = TypeVar("_T")

_EVENTS_AT_ONCE = 2000
_BYTES_AT_ONCE = 4 * 1024 * 1024
# A tenant that is copied again may change a receipt of another's, which takes a third.
_ROUNDS = 3
_NO_TIME = datetime.min.replace(tzinfo=UTC)


def still_clock() -> Clock:
    """It stands still, so that nothing expires between the reading of one log and of the other."""
    moment = round(opening.new_clock().now().timestamp() * 1e6) * 1000
    return Clock(lambda: moment)


@asynccontextmanager
async def opened_as_copy(options: Options, clock: Clock, copy_of: str) -> AsyncIterator[ShardSet]:
    """Open a log that is new, or an earlier copy of the same thing."""
    engine = await engines.start(with_options(options, sweeps=False), clock)
    location, header = engine.log.location, engine.header
    try:
        if header.shards != options.shards:
            raise LogMismatch(
                f"{location} holds a log with {header.shards or 'no'} shards already; "
                "copy into a new name"
            )
        if header.shards:
            from logmem.shards.router import Router  # It imports the Kafka client.

            shards = shards_of(await Router.over(engine, copy_of))
            shards.is_patient = True
        else:
            shards = ShardSet(engine)
            # A new topic has one record, its header.
            if options.address is None or sum(await engine.reader.catch_up("fresh")) <= 1:
                await control.set_layout(engine, control.Layout(copy_of, False), if_absent=True)
            layout = await control.layout_of(engine, "fresh")
            if layout is None or layout.copy_of != copy_of:
                raise LogMismatch(f"{location} holds another log already; copy into a new name")
        yield shards
    finally:
        await engine.close()


class Copy:
    def __init__(self, source: LiveContents, target: ShardSet) -> None:
        self.sent = 0
        self._source = source
        self._copied = LiveContents(target)
        self._target = target
        self._stamp = target.control.clock.stamp
        self._waiting: list[Copied] = []
        self._unsent: set[tuple[Scope, str]] = set()

    async def run(self, progress: Progress | None) -> Counter[type]:
        """Returns how many events of each type the new log's contents come to."""
        try:
            return await self._until_equal(progress)
        except OutcomeUnknown as error:
            raise Unavailable(f"the copy is unfinished; run it again ({error})") from None

    async def _until_equal(self, progress: Progress | None) -> Counter[type]:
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
                    "this copy was finished, and one of the logs has been written to since; "
                    "go on with the new log, or copy into a new name"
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
        now, intent = self._stamp()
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
            found = await self._read(GetExact(memory.scope, [memory.id]))
            if item := found.get(memory.id):
                return reference_to(item)
        return await self._place_for_ended(memory)

    async def _place_for_ended(self, ended: Source) -> Source:
        # No memory has an empty id, so this is the place that every ended one gets.
        read = Relinked(ended.scope, [replace(ended, id="")])
        (place,) = await self._read(read)
        assert place is not None
        return replace(place, id=ended.id)

    async def _read(self, read: Read[_T]) -> _T:
        async with self._target.pinned(self._target.home_of(read.scope)) as engine:
            return await engine.read(read, "local")

    async def _flush(self) -> None:
        by_shard: defaultdict[int, list[Copied]] = defaultdict(list)
        for event in self._waiting:
            by_shard[self._target.home_of(event.scope)].append(event)
        self._waiting, self._unsent = [], set()

        async def send(number: int, events: list[Copied]) -> None:
            async with self._target.pinned(number) as engine:
                lacking = await engine.read(Lacking(events), "local")
                wanted: list[Event] = [
                    e for e, is_new in zip(events, lacking, strict=True) if is_new
                ]
                self.sent += len(wanted)
                await engine.write(Write(wanted, limit=codec.MAX_RECORD_BYTES))

        sending = (send(number, events) for number, events in by_shard.items())
        for error in filter(None, await asyncio.gather(*sending, return_exceptions=True)):
            raise error

    async def _clear(self, tenant: Scope) -> None:
        async with self._target.pinned(self._target.home_of(tenant)) as engine:
            if tenant.namespace == RESERVED:
                async for key in self._copied.own_keys(engine, RESERVED):
                    now, intent = self._stamp()
                    await engine.write(Write([Unset(2, now, key.scope, key.key, intent=intent)]))
                return
            # With no user, a clear would reach only a part of others' data. So it takes the shard.
            now, intent = self._stamp()
            scope = tenant if tenant.user else Scope(tenant.namespace)
            await engine.write(Write([Cleared(2, now, scope, cause="forgotten", intent=intent)]))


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
