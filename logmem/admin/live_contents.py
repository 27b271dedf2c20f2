"""All that is live in a log, as events that hold nothing of that log's own offsets.

So two logs hold the same if they give the same events. A reference keeps only whether its memory
is alive, which `ALIVE` or `ENDED` in place of its offset says.
"""

from collections.abc import AsyncIterator
from typing import Literal, TypeAlias

import msgspec
from msgspec.structs import replace

from logmem.engine.backend import Export
from logmem.engine.engine import Engine
from logmem.logs.base import scan
from logmem.shards.shard_set import ShardSet
from logmem_projections.errors import ScopeError
from logmem_projections.fold.named import IDLE_KEY
from logmem_projections.fold.projector import events_in
from logmem_projections.format.events import (
    RESERVED,
    Cited,
    Forgotten,
    Remembered,
    Retired,
    Scope,
    Scoped,
    Set,
    Source,
)
from logmem_projections.format.routing import tenant_of
from logmem_projections.query import receipts
from logmem_projections.query.copying import Barred, Copied
from logmem_projections.query.expiry import Expired
from logmem_projections.query.export import NamedEvents
from logmem_projections.query.lookups import GetExact
from logmem_projections.query.store_wide import POLICY, TOKENS
from logmem_projections.rows.types import Item, scope_of

ENDED, ALIVE = 0, 1
# What to do with a source of another tenant's, which a sharded log cannot follow.
ForeignSources: TypeAlias = Literal["keep", "drop", "refuse"]

# Of logmem's own keys, the others are about one log's offsets.
_CARRIED_OVER = (TOKENS, POLICY, RESERVED + "secret", IDLE_KEY)


def spelt(scope: Scope) -> str:
    names = msgspec.structs.asdict(scope).items()
    return ", ".join(f"{field} {name!r:.80}" for field, name in names if name is not None)


class LiveContents:
    def __init__(self, shards: ShardSet, foreign_sources: ForeignSources = "keep") -> None:
        self._shards = shards
        self._foreign_sources = foreign_sources

    async def events(self) -> AsyncIterator[Copied]:
        """Each comes after the memories that it refers to."""
        numbers = self._shards.numbers
        namespaces: dict[int, set[str]] = {number: set() for number in numbers}
        for number in numbers:
            async with self._shards.pinned(number) as engine:
                async for event in self._of_one(engine, namespaces[number]):
                    yield event
        # Last, since a receipt may name memories of any shard.
        for number in numbers:
            async with self._shards.pinned(number) as engine:
                for namespace in sorted(namespaces[number]):
                    async for kept in self.own_keys(engine, namespace):
                        yield kept

    async def _of_one(self, engine: Engine, namespaces: set[str]) -> AsyncIterator[Copied]:
        await engine.catch_up()
        time, barred = engine.now(), set[tuple[Scope, str]]()
        ends = await engine.reader.catch_up("local")
        async for batch in scan(
            engine.log, dict.fromkeys(range(len(ends)), 0), ends, engine.timeout
        ):
            scoped = [
                event for _, event in events_in(batch, len(ends)) if isinstance(event, Scoped)
            ]
            namespaces.update(event.scope.namespace for event in scoped)
            tombstones = [event for event in scoped if isinstance(event, Forgotten)]
            barred.update(
                (each.scope, each.id) for each in await engine.read(Barred(tombstones), "local")
            )
        unswept = await engine.read(Expired(time, 2**62), "local")
        barred.update((scope_of(row), row.id) for row in unswept if isinstance(row, Item))
        for scope, name in barred:
            yield Forgotten(2, time, scope, name, intent="copy")
        for namespace in sorted(namespaces - {RESERVED}):
            async for event in engine.stream(Export(Scope(namespace))):
                if isinstance(event, Remembered | Retired | Cited) and event.sources:
                    event.sources = await self._sources(event.scope, event.id, event.sources)
                if not isinstance(event, Cited) or event.sources:
                    yield event

    async def own_keys(self, engine: Engine, namespace: str) -> AsyncIterator[Set]:
        after: bytes | None = b""
        while after is not None:
            events, after = await engine.read(NamedEvents(Scope(namespace), after, True), "local")
            for event in events:
                assert isinstance(event, Set)
                if event.key.startswith(receipts.PREFIX):
                    yield replace(event, value=await self._receipt(event.value))
                elif event.key.startswith(_CARRIED_OVER):
                    yield event

    async def _receipt(self, value: object) -> object:
        """A copy's memories begin again at revision 0, so -1 says that one was revised."""
        recorded, kept = msgspec.convert(value, receipts.Recorded), []
        for each in recorded.items:
            if item := await self._alive(each.memory):
                memory = replace(each.memory, partition=0, offset=ALIVE)
                kept.append(
                    replace(each, memory=memory, revision=-(item.revision != each.revision))
                )
        return msgspec.to_builtins(replace(recorded, items=kept))

    async def _sources(self, scope: Scope, name: str, sources: list[Source]) -> list[Source]:
        keeps = self._foreign_sources == "keep"
        own = [each for each in sources if keeps or tenant_of(each.scope) == tenant_of(scope)]
        if len(own) < len(sources) and self._foreign_sources == "refuse":
            raise ScopeError(
                f"the memory {name!r:.80} of {spelt(scope)} has another tenant's as a source, "
                "which shards cannot follow; forget it, or pass --drop-foreign-sources to keep "
                "it without that source"
            )
        return [
            replace(source, partition=0, offset=ALIVE if await self._alive(source) else ENDED)
            for source in own
        ]

    async def _alive(self, memory: Source) -> Item | None:
        async with self._shards.pinned(self._shards.home_of(memory.scope)) as engine:
            item = (await engine.read(GetExact(memory.scope, [memory.id]), "local")).get(memory.id)
        return item if item and item.offset == memory.offset else None
