"""Events as users see them: only those that took effect, and no content that is now forgotten."""

from datetime import datetime
from typing import Any, assert_never

from msgspec import Struct

from logmem_projections.fold import memories, named, outcomes
from logmem_projections.fold.outcomes import Verdict
from logmem_projections.format.events import (
    Cleared,
    Created,
    Edited,
    Event,
    Forgotten,
    Improved,
    Intent,
    KeyWrite,
    Patched,
    Purging,
    Remembered,
    Restated,
    Scope,
    Scoped,
    ScopedEvent,
    Set,
    Skipped,
    Unset,
)
from logmem_projections.format.subjects import subject_of
from logmem_projections.rows.types import unpack_feedback
from logmem_projections.storage.scans import Transaction


class Change(Struct, kw_only=True):
    """An event that took effect. `data` holds what it carried, and is empty if `redacted`.

    `value` is a key's whole value after the change, where `history` or a projection gives it.
    `position` is where `watch` resumes from.
    """

    type: str
    time: datetime
    namespace: str
    user: str | None
    agent: str | None
    conversation: str | None
    partition: int
    offset: int
    id: str | None = None
    key: str | None = None
    kind: str | None = None
    data: dict[str, Any] = {}
    redacted: bool = False
    version: int | None = None
    value: Any = None
    position: str | None = None


def describe(event: ScopedEvent, partition: int, offset: int, *, redacted: bool = False) -> Change:
    scope, subject = event.scope, subject_of(event)
    return Change(
        type=str(event.__struct_config__.tag),
        time=event.time,
        namespace=scope.namespace,
        user=scope.user,
        agent=scope.agent,
        conversation=scope.conversation,
        partition=partition,
        offset=offset,
        id=subject.name if subject and subject.type == "memory" else None,
        key=subject.name if subject and subject.type == "key" else None,
        kind=getattr(event, "kind", None),
        data={} if redacted else _carried(event),
        redacted=redacted,
        version=offset + 1 if isinstance(event, KeyWrite) else None,
    )


def narrowed(change: Change, scope: Scope) -> Change:
    """A wider scope's clear, as one of the scopes within it sees it."""
    change.user, change.agent, change.conversation = scope.user, scope.agent, scope.conversation
    return change


def had_no_effect(txn: Transaction, event: Event, partition: int, offset: int, cursor: int) -> bool:
    """Whether rows that have reached `cursor` show that it was a repeat, or was refused.

    Exact while its outcome is on record. After that, some such events pass as having applied.
    """
    if not isinstance(event, Scoped) or isinstance(event, Restated):
        return True
    if outcome := outcomes.outcome_at(txn, partition, offset):
        # A tombstone for something that had expired changes no read, but it does end a life.
        return outcome.verdict not in (Verdict.APPLIED, Verdict.EXPIRED)
    if cursor - offset <= outcomes.WINDOW:
        return isinstance(event, Intent)
    held = _held_at(txn, event) if isinstance(event, Remembered | Improved) else None
    return held is not None and held < offset


def is_forgotten(txn: Transaction, event: Event, offset: int, now: datetime | None) -> bool:
    """Whether what the event carried belongs to nothing that lives. With `now`, or has expired."""
    match event:
        case Remembered() | Improved():
            item = memories.by_exact_id(txn, event.scope, event.id)[1]
            if item is None or (now is not None and not memories.is_alive(item, now)):
                return True
            return _held_at(txn, event) != offset
        case Restated(version=0):
            return False
        case Set() | Patched() | Edited() | Restated():
            row = named.row_for(txn, event.scope, event.key)[1]
            if now is not None:
                row = named.alive(row, now)
            return row is None or offset < row.born
        case Forgotten() | Unset() | Cleared() | Created() | Purging() | Skipped():
            return False
        case _:
            assert_never(event)


def _held_at(txn: Transaction, event: Remembered | Improved) -> int | None:
    """The offset of the stored memory or feedback that has this event's id."""
    key, item = memories.by_exact_id(txn, event.scope, event.id)
    if item is None or isinstance(event, Remembered):
        return None if item is None else item.offset
    row = txn.get(memories.feedback_key(key, event.feedback_id))
    return None if row is None else unpack_feedback(row).offset


def _carried(event: ScopedEvent) -> dict[str, Any]:
    data: dict[str, Any]
    match event:
        case Remembered():
            content = event.content if event.binary is None else event.binary
            at = event.at or event.time
            data = {"content": content, "metadata": event.metadata or {}, "at": at}
        case Improved():
            return {"feedback_id": event.feedback_id, "weight": event.weight, "note": event.note}
        case Set() | Restated():
            data = {"value": event.value if event.binary is None else event.binary}
        case Patched():
            data = {"patch": event.patch}
        case Edited():
            data = {"op": event.op, "path": event.path, "operand": event.operand}
        case Forgotten() | Unset() | Cleared():
            return {}
        case _:
            assert_never(event)
    return data | {"expires": event.expires} if event.expires else data
