"""Events as users see them: only those that took effect, and no content that is now forgotten."""

from datetime import datetime
from typing import Any, assert_never

from msgspec import field

from logmem_projections.fold import assertions, feedback, gaps, memories, named, outcomes, sources
from logmem_projections.fold.outcomes import Verdict
from logmem_projections.format.events import (
    RESERVED,
    Cited,
    Cleared,
    Created,
    Edited,
    Event,
    Forgotten,
    Gap,
    Horizon,
    Improved,
    Intent,
    KeyWrite,
    LogEvent,
    NamedEvent,
    Patched,
    Purging,
    Remembered,
    Restated,
    Retired,
    Retracted,
    Revised,
    Scope,
    ScopedEvent,
    Set,
    Skipped,
    Source,
    Unset,
    Upgraded,
)
from logmem_projections.format.results import Result
from logmem_projections.format.subjects import subject_of
from logmem_projections.storage.scans import Transaction

_Stored = Remembered | Retired | Revised | Improved | Retracted


class Change(Result, kw_only=True):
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
    data: dict[str, Any] = field(default_factory=dict)
    redacted: bool = False
    version: int | None = None
    value: Any = None
    position: str | None = None
    cause: str | None = None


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
        cause=getattr(event, "cause", None),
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
    if not is_for_users(event):
        return True
    recorded = outcomes.outcome_at(txn, partition, offset)
    # Feedback that a revision adopted later is on record as having met no memory.
    held = _held_at(txn, event) if isinstance(event, _Stored) else None
    if recorded and held != offset:
        # A tombstone for something that had expired changes no read, but it does end a life.
        return recorded.verdict not in (Verdict.APPLIED, Verdict.EXPIRED)
    if cursor - offset <= outcomes.WINDOW:
        return isinstance(event, Intent) and not recorded
    return held is not None and held < offset


def is_for_users(event: Event) -> bool:
    """Whether watchers and users' projections hear of it."""
    if isinstance(event, NamedEvent) and event.key.startswith(RESERVED):
        return False
    return not isinstance(event, LogEvent | Restated | Cited | Gap)


def is_forgotten(
    txn: Transaction,
    event: Event,
    partition: int,
    offset: int,
    now: datetime | None,
    in_use: dict[Source, bool] | None = None,
) -> bool:
    """Whether what the event carried belongs to nothing that lives. With `now`, or has expired."""
    match event:
        case Remembered() | Retired() | Revised() | Improved() | Retracted():
            item = memories.by_exact_id(txn, event.scope, event.id)[1]
            if item is None or (now is not None and not memories.is_alive(item, now)):
                return True
            return _held_at(txn, event) != offset
        case Cited():
            ended = Source(event.scope, event.id, partition, event.target, event.kind)
            return not sources.is_in_use(txn, ended, {} if in_use is None else in_use)
        case Gap():
            return not gaps.stands(txn, event)
        case Restated(version=0):
            return False
        case Set() | Patched() | Edited() | Restated():
            row = named.row_for(txn, event.scope, event.key)[1]
            if now is not None:
                row = named.alive(row, now)
            return row is None or offset < row.born
        case Forgotten() | Unset() | Cleared():
            return False
        case Created() | Purging() | Horizon() | Upgraded() | Skipped():
            return False
        case _:
            assert_never(event)


def _held_at(txn: Transaction, event: _Stored) -> int | None:
    """The offset of the record that gave this event's memory, or feedback, its present content."""
    key, item = memories.by_exact_id(txn, event.scope, event.id)
    if item is None:
        return None
    if isinstance(event, Improved | Retracted):
        given = feedback.find(txn, key, event.feedback_id)
        return None if given is None else given.offset
    return assertions.written_at(txn, item)


def _carried(event: ScopedEvent) -> dict[str, Any]:
    data: dict[str, Any]
    match event:
        case Remembered() | Revised():
            content = event.content if event.binary is None else event.binary
            at = event.at or event.time
            data = {"content": content, "metadata": event.metadata or {}, "at": at}
            data |= _assertion(event)
        case Retired():
            return {"at": event.at or event.time} | _assertion(event)
        case Retracted():
            return {"feedback_id": event.feedback_id}
        case Improved():
            data = {"feedback_id": event.feedback_id, "weight": event.weight, "note": event.note}
            return data | {"giver": event.giver} if event.giver else data
        case Set() | Restated():
            data = {"value": event.value if event.binary is None else event.binary}
        case Patched():
            data = {"patch": event.patch}
        case Edited():
            data = {"op": event.op, "path": event.path, "operand": event.operand}
        case Forgotten() | Cleared() | Unset() | Cited() | Gap():
            return {}
        case _:
            assert_never(event)
    return data | {"expires": event.expires} if event.expires else data


def _assertion(event: Remembered | Revised | Retired) -> dict[str, Any]:
    data = {"key": event.key, "sources": [source.id for source in event.sources]}
    return {name: value for name, value in data.items() if value}
