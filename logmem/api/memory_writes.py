"""Writing memories and facts, correcting them, and giving feedback."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from logmem.api import arguments
from logmem.api.arguments import (
    NOT_GIVEN,
    Content,
    Contents,
    Duration,
    MemoryId,
    Metadata,
    Name,
    Replace,
    Sources,
    Vector,
    Weight,
)
from logmem.api.forgetting import Forgetting
from logmem.api.memory_reads import no_such_memory
from logmem.api.scoped import ScopedHandle, Shared
from logmem.runtime.timing import call_began, call_begun_at, one_deadline
from logmem_projections.errors import InvalidInput, NeedsUpgrade
from logmem_projections.fold.versions import digest_of
from logmem_projections.format.codec import pack_vector
from logmem_projections.format.events import Event, Improved, Remembered, Retired, Retracted, Source
from logmem_projections.format.subjects import format_needed
from logmem_projections.format.values import MAX_WEIGHT, check_json, check_name, is_number
from logmem_projections.query.facts import VersionAt
from logmem_projections.query.lookups import (
    Assertions,
    Get,
    GetExact,
    ListFeedback,
    ResolveSources,
    citation_of,
)
from logmem_projections.query.time_travel import revised_from
from logmem_projections.rows.types import Item, scope_of

_ITEMS_BETWEEN_YIELDS = 500
_NOT_A_LIST = (str, bytes, bytearray, memoryview, Mapping)


class NewMemory(Struct):
    """One of the memories given to `remember_many`, with the options of `remember`."""

    content: Any
    id: str | None = None
    kind: str | None = None
    metadata: dict[str, Any] | None = None
    at: datetime | None = None
    ttl: Duration | None = None
    vector: Any = None
    key: str | None = None
    sources: Sequence[str | Item] | None = None


class MemoryWrites(Forgetting):
    async def remember(
        self,
        content: Content,
        *,
        id: Name | None = None,
        kind: Name | None = None,
        metadata: Metadata | None = None,
        at: datetime | None = None,
        ttl: Duration | None = None,
        vector: Vector = None,
        key: Name | None = None,
        sources: Sources | None = None,
    ) -> str:
        """Durably store text, bytes or a JSON value, and return its id.

        Args:
            id: Your own id. Repeating it in this exact scope does nothing.
            kind: A label to recall by, such as 'fact'.
            at: When it happened, if not now.
            key: For a fact that can change, its subject, such as 'home'. It supersedes the fact
                that had this key.
        """
        event = self._remembered(content, id, kind, metadata, at, ttl, vector)
        if key is not None or sources is not None or vector is not None:
            with call_begun_at(call_began()):
                await self._add_links(event, key, sources)
                return await self._append([event], event.id)
        return await self._append([event], event.id)

    async def remember_many(
        self,
        items: Contents,
        *,
        kind: Name | None = None,
        metadata: Metadata | None = None,
        ttl: Duration | None = None,
        atomic: bool = False,
        replace: Replace = False,
    ) -> list[str]:
        """Store contents or `NewMemory` objects in order, and return their ids.

        Up to 8 MiB land together or not at all.

        Args:
            kind: The label of each item that has none of its own.
            atomic: Refuse more than 8 MiB, which would be split.
            replace: In the same step, forget this conversation's earlier memories of this `kind`,
                or just those given.
        """
        if isinstance(items, _NOT_A_LIST) or not isinstance(items, Iterable):
            raise InvalidInput(
                f"remember_many takes a list, not {type(items).__name__}; use remember for one"
            )
        # The time that a lazy sequence takes is its own, and not the store's.
        return await self._remember_many(list(items), kind, metadata, ttl, atomic, replace)

    @one_deadline
    async def _remember_many(
        self,
        items: list[Any],
        kind: str | None,
        metadata: dict[str, Any] | None,
        ttl: Duration | None,
        atomic: bool,
        replace: bool | Sequence[Item],
        before: list[Source] | None = None,
    ) -> list[str]:
        listed = isinstance(replace, list | tuple)
        if (replace or listed) and (kind is None or self._scope.conversation is None):
            raise InvalidInput("replace=True needs kind=, and a scope with a conversation")
        ends: list[Event] = []
        if isinstance(replace, list | tuple):
            ends += await self._replaced([arguments.target(item) for item in replace])
        elif replace:
            ends.append(self._cleared(kind, "replaced"))
        events = []
        for index, item in enumerate(items):
            if index % _ITEMS_BETWEEN_YIELDS == _ITEMS_BETWEEN_YIELDS - 1:
                await asyncio.sleep(0)
            new = item if isinstance(item, NewMemory) else NewMemory(item)
            try:
                event = self._remembered(
                    new.content,
                    new.id,
                    kind if new.kind is None else new.kind,
                    metadata if new.metadata is None else new.metadata,
                    new.at,
                    ttl if new.ttl is None else new.ttl,
                    new.vector,
                )
                if new.key is not None or new.sources is not None or new.vector is not None:
                    await self._add_links(event, new.key, new.sources)
            except InvalidInput as error:
                raise InvalidInput(f"item {index}: {error}") from None
            if before:
                event.v, event.before = 3, before
            events.append(event)
        ids = [event.id for event in events]
        if ends and not listed:
            return await self._apply([*ends, *events], ids)
        return await self._append([*ends, *events], ids, atomic=atomic or listed)

    @one_deadline
    async def retire(
        self,
        key: Name,
        *,
        at: datetime | None = None,
        id: Name | None = None,
        sources: Sources | None = None,
    ) -> bool:
        """Say that `key` is no longer true. Its versions stay. Returns whether one was valid.

        Args:
            at: When it stopped being true, if not now.
            id: Your own id for the retirement. Repeating it does nothing.
        """
        key = check_name(key, "key")
        at = None if at is None else arguments.moment(at, "at")
        ended = await self._backend.read(VersionAt(self._scope, key, at), "fresh")
        time, generated = self._backend.clock.stamp()
        name = generated if id is None else check_name(id, "id")
        cited = await self._sources(sources, name)
        event = Retired(2, time, self._scope, name, key, ended.kind if ended else None, at, cited)
        event.v = format_needed(event)
        return await self._append([event], ended is not None)

    @one_deadline
    async def revise(
        self,
        id: MemoryId,
        content: Content,
        *,
        metadata: Metadata | None = NOT_GIVEN,
        vector: Vector = None,
        keep_derived: bool = False,
    ) -> None:
        """Correct a memory. It keeps its id, place and feedback, and purge erases the old text.

        What was derived from the old text is withdrawn.

        Args:
            metadata: New fields. Without this, the memory keeps its own.
        """
        backend = self._backend
        json, binary = arguments.payload(content, "content", backend.redact)
        if metadata is not NOT_GIVEN and metadata is not None:
            metadata = arguments.metadata_of(metadata, backend.redact)
        numbers = arguments.vector_of(vector)
        events = []
        for item, cited, before in await backend.read(
            Assertions(self._scope, arguments.target(id)), "fresh"
        ):
            item.revision += 1
            event = revised_from(item, cited, before, *backend.clock.stamp())
            is_new_text = digest_of(item.content) != digest_of(json if binary is None else binary)
            if is_new_text and not keep_derived:
                event.v, event.withdraws = 3, True
            event.content, event.binary, event.vector = json, binary, numbers
            if metadata is not NOT_GIVEN:
                event.metadata = metadata or None
            events.append(pack_vector(event))
        if not events:
            raise no_such_memory(id)
        await self._append(events, None, atomic=True)

    @one_deadline
    async def improve(
        self,
        id: MemoryId,
        weight: Weight = 1.0,
        note: str | None = None,
        *,
        by: Name | None = None,
        shared: Shared = (),
    ) -> str:
        """Add feedback, which moves the memory up or down in ranked recall. Returns its id.

        Args:
            weight: Above zero lifts the memory, and below zero sinks it.
            note: Why.
            by: Who gives it, if not the scope's agent.
        """
        backend, weight = self._backend, arguments.plain_number(weight)
        if not is_number(weight) or not abs(weight) <= MAX_WEIGHT:
            raise InvalidInput(
                f"weight must be a number within {MAX_WEIGHT:,.0f} of zero, not {weight!r:.60}"
            )
        if not isinstance(note, str | None):
            raise InvalidInput(f"note must be a string, not {type(note).__name__}")
        check_json(note, "note")
        giver = self.agent if by is None else check_name(by, "by")
        item = await self._own_or_shared(id, shared)
        if item is None:
            raise no_such_memory(id)
        time, name = backend.clock.stamp()
        event = Improved(
            2 if giver else 1, time, scope_of(item), item.id, name, float(weight),
            backend.redact(note), None, item.offset, giver,
        )  # fmt: skip
        try:
            return await self._append([event], name)
        except NeedsUpgrade:
            if by is not None:
                raise
        # The caller named no giver, so a log that has no place for one still takes the feedback.
        return await self._append([replace(event, v=1, giver=None)], name)

    @one_deadline
    async def withdraw_feedback(
        self, id: MemoryId, feedback_id: Name, *, shared: Shared = ()
    ) -> bool:
        """Take back feedback that `improve` gave. Returns whether the memory had it."""
        backend, name = self._backend, check_name(feedback_id, "feedback_id")
        if (item := await self._own_or_shared(id, shared)) is None:
            return False
        given = await backend.read(ListFeedback(scope_of(item), arguments.target(item)), "local")
        for memory, feedback in given or ():
            if feedback.id == name:
                time = backend.clock.stamp()[0]
                event = Retracted(2, time, memory.scope, memory.id, name, memory.offset)
                return await self._append([event], True)
        return False

    async def _own_or_shared(self, id: str | Item, shared: Sequence[ScopedHandle]) -> Item | None:
        target, scopes = arguments.target(id), self._shared(shared)
        found = await self._backend.read(Get(self._scope, target), "fresh")
        for scope in () if found else scopes:
            name = target if isinstance(target, str) else target.id
            item = (await self._backend.read(GetExact(scope, [name]), "local")).get(name)
            if item and target in (name, arguments.target(item)):
                return item
        return found

    async def _add_links(
        self, event: Remembered, key: str | None, sources: Sequence[str | Item] | None
    ) -> None:
        if key is not None:
            event.v, event.key = 2, check_name(key, "key")
        if sources is not None and (cited := await self._sources(sources, event.id)):
            event.sources = cited
            event.v = format_needed(event)
        pack_vector(event)

    async def _sources(self, sources: Sequence[str | Item] | None, own_id: str) -> list[Source]:
        if not isinstance(sources, list | tuple | None):
            raise InvalidInput(f"sources must be a list of ids, not {type(sources).__name__}")
        if not sources:
            return []
        targets = [citation_of(s) if isinstance(s, Item) else arguments.target(s) for s in sources]
        return await self._backend.read(ResolveSources(self._scope, targets, own_id), "fresh")

    def _remembered(
        self,
        content: Any,
        id: str | None,
        kind: str | None,
        metadata: dict[str, Any] | None,
        at: datetime | None,
        ttl: Duration | None,
        vector: Any,
    ) -> Remembered:
        backend = self._backend
        time, generated = backend.clock.stamp()
        content, binary = arguments.payload(content, "content", backend.redact)
        return Remembered(
            1,
            time,
            self._scope,
            generated if id is None else check_name(id, "id"),
            content,
            binary,
            None if kind is None else check_name(kind, "kind"),
            None if metadata is None else arguments.metadata_of(metadata, backend.redact) or None,
            None if at is None else arguments.moment(at, "at"),
            None if ttl is None else arguments.expiry(time, ttl),
            None if vector is None else arguments.vector_of(vector),
        )
