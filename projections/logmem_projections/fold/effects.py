"""Events as users see them: only those that took effect, and no content that is now forgotten."""

from datetime import datetime
from typing import Any

from msgspec import Struct

from logmem_projections.fold import memories, named, outcomes
from logmem_projections.fold.outcomes import Verdict
from logmem_projections.format.events import (
    Cleared,
    Edited,
    Envelope,
    Forgotten,
    Improved,
    Intent,
    Keyed,
    KeyWrite,
    Patched,
    Remembered,
    Restated,
    Scoped,
    Set,
)
from logmem_projections.query.recall import is_alive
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


def describe(event: Scoped, partition: int, offset: int, *, redacted: bool = False) -> Change:
    scope = event.scope
    return Change(
        type=str(event.__struct_config__.tag),
        time=event.time,
        namespace=scope.namespace,
        user=scope.user,
        agent=scope.agent,
        conversation=scope.conversation,
        partition=partition,
        offset=offset,
        id=event.id if isinstance(event, Remembered | Improved | Forgotten) else None,
        key=event.key if isinstance(event, Keyed) else None,
        kind=event.kind if isinstance(event, Remembered | Forgotten | Cleared) else None,
        data={} if redacted else _carried(event),
        redacted=redacted,
        version=offset + 1 if isinstance(event, KeyWrite) else None,
    )


def had_no_effect(
    txn: Transaction, event: Envelope, partition: int, offset: int, cursor: int
) -> bool:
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


def is_forgotten(txn: Transaction, event: Envelope, offset: int, now: datetime | None) -> bool:
    """Whether what the event carried belongs to nothing that lives. With `now`, or has expired."""
    if isinstance(event, Remembered | Improved):
        item = memories.by_exact_id(txn, event.scope, event.id)[1]
        if item is None or (now is not None and not is_alive(item, now)):
            return True
        return _held_at(txn, event) != offset
    if isinstance(event, KeyWrite) or (isinstance(event, Restated) and event.version):
        row = named.row_for(txn, event.scope, event.key)[1]
        if now is not None:
            row = named.alive(row, now)
        return row is None or offset < row.born
    return False


def _held_at(txn: Transaction, event: Remembered | Improved) -> int | None:
    """The offset of the stored memory or feedback that has this event's id."""
    key, item = memories.by_exact_id(txn, event.scope, event.id)
    if item is None or isinstance(event, Remembered):
        return None if item is None else item.offset
    row = txn.get(memories.feedback_key(key, event.feedback_id))
    return None if row is None else unpack_feedback(row).offset


def _carried(event: Scoped) -> dict[str, Any]:
    data: dict[str, Any] = {}
    if isinstance(event, Remembered):
        content = event.content if event.binary is None else event.binary
        data = {"content": content, "metadata": event.metadata or {}, "at": event.at or event.time}
    elif isinstance(event, Improved):
        data = {"feedback_id": event.feedback_id, "weight": event.weight, "note": event.note}
    elif isinstance(event, Set):
        data = {"value": event.value if event.binary is None else event.binary}
    elif isinstance(event, Patched):
        data = {"patch": event.patch}
    elif isinstance(event, Edited):
        data = {"op": event.op, "path": event.path, "operand": event.operand}
    if isinstance(event, Remembered | KeyWrite) and event.expires:
        data["expires"] = event.expires
    return data
