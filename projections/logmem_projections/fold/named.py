"""Folding named keys. Each write is an intent, decided here in log order, so none is lost.

A version is the offset of the change plus one, never a count, so purging leaves it as it was.

    IDLING  time | NAMED key   -> empty: as EXPIRING, for the idle deadlines of sessions
"""

from datetime import datetime
from typing import Any

from logmem_projections.errors import InvalidInput
from logmem_projections.fold import outcomes, unerased, usage
from logmem_projections.fold.memories import cleared_since
from logmem_projections.fold.outcomes import Outcome, Verdict
from logmem_projections.format import edits
from logmem_projections.format.codec import encode_json, in_utc
from logmem_projections.format.edits import MISSING
from logmem_projections.format.events import RESERVED, Edited, Patched, Restated, Scope, Set, Unset
from logmem_projections.format.values import MAX_EVENT_BYTES
from logmem_projections.rows import keys
from logmem_projections.rows.types import NamedRow, pack, unpack_named
from logmem_projections.storage.scans import Transaction

# JSON is never more than six times the size of MessagePack, so smaller rows need no measuring.
SURELY_FITS = MAX_EVENT_BYTES // 6
# In a session's scope, this key expires when the session does: see query/idle.py.
IDLE_KEY = RESERVED + "idle"


def change(
    txn: Transaction,
    event: Set | Patched | Edited,
    partition: int,
    offset: int,
    changed: list[bytes],
) -> tuple[Outcome, Any]:
    key, stored = row_for(txn, event.scope, event.key)
    outcome, row, answer = after_change(event, stored, partition, offset)
    if row is not None:
        packed = pack(row)
        if len(packed) > SURELY_FITS and is_too_large(row):
            return refusal_of_size(event, stored), MISSING
        _replace(txn, key, stored, row, packed)
        changed.append(key)
    # A key's new life leaves the one that expired dead, and a refused value has no life to join.
    if (row is not None and row.born == offset) if stored else row is None:
        unerased.note(txn, partition, offset, event.time)
    return outcome, answer


def unset(txn: Transaction, event: Unset, changed: list[bytes]) -> Outcome:
    key, stored = row_for(txn, event.scope, event.key)
    outcome, row = after_unset(event, stored)
    if stored and row is None:
        drop(txn, key, stored)
        changed.append(key)
    return outcome


def restate(
    txn: Transaction, event: Restated, partition: int, offset: int, changed: list[bytes]
) -> Outcome:
    key, stored = row_for(txn, event.scope, event.key)
    outcome, row = after_restating(txn, event, stored, partition, offset)
    if row is not stored:
        changed.append(key)
        if row:
            _replace(txn, key, stored, row, pack(row))
        elif stored:
            drop(txn, key, stored)
    return outcome


def after_change(
    event: Set | Patched | Edited, stored: NamedRow | None, partition: int, offset: int
) -> tuple[Outcome, NamedRow | None, Any]:
    """The outcome, the new row unless it is refused, and the answer. `stored` is left as it is."""
    at = in_utc((event.at if isinstance(event, Set) else None) or event.time)
    expires = event.expires and in_utc(event.expires)
    old = alive(stored, event.time)
    version = old.version if old else 0
    if event.if_version not in (None, version):
        return Outcome(Verdict.CONFLICT, version), None, MISSING
    try:
        value, answer = _next_value(event, old.value if old else MISSING)
    except InvalidInput as refusal:
        return Outcome(Verdict.REFUSED, version, str(refusal)), None, MISSING
    if old and not isinstance(event, Set):
        expires = expires or old.expires
    born = old.born if old else offset
    row = NamedRow(event.key, value, offset + 1, at, expires, born, partition, event.scope)
    return Outcome(Verdict.APPLIED, row.version, None, expires), row, answer


def is_too_large(row: NamedRow) -> bool:
    return len(encode_json(row.value)) > MAX_EVENT_BYTES


def refusal_of_size(event: Set | Patched | Edited, stored: NamedRow | None) -> Outcome:
    old = alive(stored, event.time)
    reason = "the value would grow past the limit of 8 MiB; split it across keys"
    return Outcome(Verdict.REFUSED, old.version if old else 0, reason)


def after_unset(event: Unset, stored: NamedRow | None) -> tuple[Outcome, NamedRow | None]:
    old = alive(stored, event.time)
    if old and event.if_version not in (None, old.version):
        return Outcome(Verdict.CONFLICT, old.version), stored
    if stored:
        return Outcome(Verdict.APPLIED if old else Verdict.EXPIRED), None
    return Outcome(Verdict.CONFLICT if event.if_version else Verdict.NO_EFFECT), None


def after_restating(
    txn: Transaction, event: Restated, stored: NamedRow | None, partition: int, offset: int
) -> tuple[Outcome, NamedRow | None]:
    """On a whole log the value stays. It corrects a replica that saw part of a purged life."""
    at = in_utc(event.at or event.time)
    expires = event.expires and in_utc(event.expires)
    if (
        not max(event.version, offset - outcomes.WINDOW) <= event.as_of <= offset
        or outcomes.key_named_since(txn, event, partition, event.as_of)
        or cleared_since(txn, event.scope, None, partition, event.as_of)
    ):
        return Outcome(Verdict.NO_EFFECT), stored
    value = event.value if event.binary is None else event.binary
    row = NamedRow(event.key, value, event.version, at, expires, event.born, partition, event.scope)
    return Outcome(Verdict.APPLIED, event.version), row if event.version else None


def row_for(txn: Transaction, scope: Scope, name: str) -> tuple[bytes, NamedRow | None]:
    key = keys.named_key(keys.tokens(scope).named, name)
    row = txn.get(key)
    return key, None if row is None else unpack_named(row)


def alive(row: NamedRow | None, now: datetime) -> NamedRow | None:
    return row if row and (row.expires is None or row.expires > now) else None


def _next_value(event: Set | Patched | Edited, old: Any) -> tuple[Any, Any]:
    """The new value, and the answer that the writer cannot work out for itself."""
    if isinstance(event, Set):
        return event.value if event.binary is None else event.binary, MISSING
    if isinstance(old, bytes):
        raise InvalidInput("the key holds bytes, which cannot be patched; use set_named")
    if isinstance(event, Patched):
        value = edits.merge_patch(old, event.patch)
        return value, value
    value, answer = edits.edit(old, event.op, event.path, event.operand)
    return value, value if event.op == "set" else answer


def _replace(
    txn: Transaction, key: bytes, stored: NamedRow | None, row: NamedRow, packed: bytes
) -> None:
    if stored and stored.expires:
        txn.delete(_expiry_table(stored) + keys.time_key(stored.expires) + key)
    if grown := usage.size_of_named(packed) - usage.size_of_named(txn.replace(key, packed)):
        usage.add(txn, row.scope, 0, grown)
    if row.expires:
        txn.put(_expiry_table(row) + keys.time_key(row.expires) + key, b"")


def drop(txn: Transaction, key: bytes, row: NamedRow) -> None:
    usage.add(txn, row.scope, 0, -usage.size_of_named(txn.pop(key)))
    if row.expires:
        txn.delete(_expiry_table(row) + keys.time_key(row.expires) + key)


def _expiry_table(row: NamedRow) -> bytes:
    return keys.IDLING if row.key == IDLE_KEY else keys.EXPIRING
