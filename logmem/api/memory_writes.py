"""Writing memories, giving feedback and forgetting."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from msgspec import Struct

from logmem.api import arguments
from logmem.api.arguments import Duration
from logmem.api.memory_reads import MemoryReads
from logmem_projections.errors import InvalidInput, NotFound, ScopeError
from logmem_projections.fold.outcomes import Verdict
from logmem_projections.format.events import Cleared, Forgotten, Improved, Remembered
from logmem_projections.format.values import (
    MAX_WEIGHT,
    check_json,
    check_metadata,
    check_name,
    is_number,
)
from logmem_projections.rows.types import Item, scope_of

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


class NeedsEverything(ScopeError, InvalidInput):
    """Both a missing argument and too wide a scope, so either `except` catches it."""


class MemoryWrites(MemoryReads):
    async def remember(
        self,
        content: Any,
        *,
        id: str | None = None,
        kind: str | None = None,
        metadata: dict[str, Any] | None = None,
        at: datetime | None = None,
        ttl: Duration | None = None,
        vector: Any = None,
    ) -> str:
        """Durably store text, bytes or a JSON value, and return its id.

        Repeating an `id` in this exact scope does nothing, even after `forget`.
        """
        event = self._remembered(content, id, kind, metadata, at, ttl, vector)
        return await self._backend.append_one(event, event.id)

    async def remember_many(
        self,
        items: Iterable[Any],
        *,
        kind: str | None = None,
        metadata: dict[str, Any] | None = None,
        ttl: Duration | None = None,
        atomic: bool = False,
        replace: bool = False,
    ) -> list[str]:
        """Store contents or `NewMemory` objects in order, and return their ids.

        Up to 8 MiB land together or not at all; `atomic` refuses more. `replace` also forgets, in
        the same step, this conversation's earlier memories of this `kind`.
        """
        if isinstance(items, _NOT_A_LIST) or not isinstance(items, Iterable):
            raise InvalidInput(
                f"remember_many takes a list, not {type(items).__name__}; use remember for one"
            )
        if replace and (kind is None or self._scope.conversation is None):
            raise InvalidInput("replace=True needs kind=, and a scope with a conversation")
        clear = [self._cleared(kind)] if replace else []
        events = []
        for index, item in enumerate(items):
            new = item if isinstance(item, NewMemory) else NewMemory(item)
            try:
                events.append(
                    self._remembered(
                        new.content,
                        new.id,
                        kind if new.kind is None else new.kind,
                        metadata if new.metadata is None else new.metadata,
                        new.at,
                        ttl if new.ttl is None else new.ttl,
                        new.vector,
                    )
                )
            except InvalidInput as error:
                raise InvalidInput(f"item {index}: {error}") from None
        ids = [event.id for event in events]
        if replace:
            return await self._backend.decide([*clear, *events], lambda *_: ids, certain=True)
        return await self._backend.append(events, ids, atomic=atomic)

    async def improve(self, id: str | Item, weight: float = 1.0, note: str | None = None) -> str:
        """Add feedback, which moves the memory up or down in ranked recall. Returns its id."""
        if not is_number(weight) or not abs(weight) <= MAX_WEIGHT:
            raise InvalidInput(
                f"weight must be a number within {MAX_WEIGHT:,.0f} of zero, not {weight!r:.60}"
            )
        if not isinstance(note, str | None):
            raise InvalidInput(f"note must be a string, not {type(note).__name__}")
        check_json(note, "note")
        item = await self.get(id, consistency="fresh")
        if item is None:
            shown = id.id if isinstance(id, Item) else id
            raise NotFound(f"this scope has no memory {shown!r}; check the id and the scope")
        time, feedback_id = self._backend.clock.stamp()
        event = Improved(
            1, time, scope_of(item), item.id, feedback_id, float(weight), note, None, item.offset
        )
        return await self._backend.append_one(event, feedback_id)

    async def forget(self, id: str | Item) -> bool:
        """Return whether it was there. Of callers that race, exactly one gets True."""
        item = await self.get(id, consistency="fresh")
        if item is None:
            return False
        time, intent = self._backend.clock.stamp()
        event = Forgotten(1, time, scope_of(item), item.id, item.kind, item.offset, intent=intent)
        return await self._backend.decide(
            [event], lambda outcome, _: outcome.verdict == Verdict.APPLIED
        )

    async def forget_all(self, *, kind: str | None = None, everything: bool = False) -> None:
        """Forget the memories and named keys in this scope and below, or memories of one `kind`."""
        if self._scope.is_whole_namespace() and everything is not True:
            raise NeedsEverything(
                "this handle has no scope, so that would forget every user's data; "
                "narrow it with scope(), or pass everything=True"
            )
        await self._backend.decide([self._cleared(kind)], lambda *_: None, certain=True)

    def _cleared(self, kind: str | None) -> Cleared:
        time, intent = self._backend.clock.stamp()
        kind = None if kind is None else check_name(kind, "kind")
        return Cleared(1, time, self._scope, kind, intent=intent)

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
        time, generated = self._backend.clock.stamp()
        content, binary = arguments.payload(content, "content")
        if metadata is not None:
            check_metadata(metadata)
        return Remembered(
            1,
            time,
            self._scope,
            generated if id is None else check_name(id, "id"),
            content,
            binary,
            None if kind is None else check_name(kind, "kind"),
            metadata or None,
            None if at is None else arguments.moment(at, "at"),
            None if ttl is None else arguments.expiry(time, ttl),
            None if vector is None else arguments.vector_of(vector),
        )
