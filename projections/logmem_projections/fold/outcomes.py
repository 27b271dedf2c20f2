"""What became of each intent, so that its writer learns it whichever process did the folding.

These records are bounded. Each partition keeps the outcomes of its last WINDOW offsets, and the
newest answers (a patched value, a new number) that fit in ANSWER_BYTES. An answer whose writer is
probably still waiting stays past that, up to a far larger cap, so that a burst loses none.

    OUTCOMES      partition offset    -> Outcome
    INTENTS       partition intent    -> offset
    RESULTS       partition offset    -> the event's time, and the answer
    RESULT_BYTES  partition           -> the size of that partition's RESULTS
    PURGES        partition           -> offsets of the last two `purging` events
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime
from enum import IntEnum
from typing import Any
from zlib import crc32

from msgspec import Struct

from logmem_projections.format.edits import MISSING
from logmem_projections.format.events import Intent, Keyed
from logmem_projections.rows import keys
from logmem_projections.rows.keys import OFFSET, PARTITION, POSITION
from logmem_projections.rows.types import pack, unpack_any, unpacker
from logmem_projections.storage.scans import Transaction, rows_under

# Part of the format: it decides which retries apply.
WINDOW = 65536
ANSWER_BYTES = 4 * 1024 * 1024
WAITING_SECONDS = 5
_BURST = 64


class Verdict(IntEnum):
    APPLIED = 0
    NO_EFFECT = 1
    # It removed something that had already expired.
    EXPIRED = 2
    CONFLICT = 3
    REFUSED = 4
    TOO_LATE = 5


class Outcome(Struct, array_like=True):
    """`version` and `expires` are the key's right after the intent. Version 0 means absent."""

    verdict: Verdict
    version: int = 0
    reason: str | None = None
    expires: datetime | None = None
    intent: str = ""
    key_hash: int | None = None


_unpack = unpacker(Outcome)


def first_offset(txn: Transaction, partition: int, intent: str) -> int | None:
    """Where the intent was decided, if that is still on record."""
    row = txn.get(_intent_key(partition, intent))
    return None if row is None else OFFSET.unpack(row)[0]


def outcome_at(txn: Transaction, partition: int, offset: int) -> Outcome | None:
    row = txn.get(keys.OUTCOMES + POSITION.pack(partition, offset))
    return None if row is None else _unpack(row)


def answer_at(txn: Transaction, partition: int, offset: int) -> Any:
    row = txn.get(keys.RESULTS + POSITION.pack(partition, offset))
    return MISSING if row is None else unpack_any(row[OFFSET.size :])


def is_repeat(txn: Transaction, event: Intent, partition: int, offset: int) -> bool:
    first = first_offset(txn, partition, event.intent)
    return first is not None and offset - first <= WINDOW


def is_too_late(txn: Transaction, event: Intent, partition: int, offset: int) -> bool:
    """Whether a retry's first attempt could have left the records, or the log, unnoticed."""
    if event.retry_since is None:
        return False
    return offset - event.retry_since > WINDOW or purged_since(txn, partition, event.retry_since)


def key_named_since(txn: Transaction, event: Keyed, partition: int, start: int) -> bool:
    """A hash collision can only say yes wrongly, which makes purge ask again."""
    wanted = _key_hash(event)
    prefix = keys.OUTCOMES + PARTITION.pack(partition)
    rows = rows_under(txn, prefix, prefix + OFFSET.pack(start))
    return any(_unpack(row).key_hash == wanted for _, row in rows)


def note_purge(txn: Transaction, partition: int, offset: int) -> None:
    key = keys.PURGES + PARTITION.pack(partition)
    txn.put(key, OFFSET.pack(offset) + txn.get(key, b"")[: OFFSET.size])


def last_purge(txn: Transaction, partition: int) -> int:
    """The offset of the partition's last `purging` event, or -1."""
    last = txn.get(keys.PURGES + PARTITION.pack(partition))
    return -1 if last is None else OFFSET.unpack_from(last)[0]


def purged_since(txn: Transaction, partition: int, offset: int) -> bool:
    return last_purge(txn, partition) >= offset


def purged_twice_since(txn: Transaction, partition: int, offset: int) -> bool:
    before_last = txn.get(keys.PURGES + PARTITION.pack(partition), b"")[OFFSET.size :]
    return bool(before_last) and OFFSET.unpack(before_last)[0] >= offset


def record(
    txn: Transaction, event: Intent, partition: int, offset: int, outcome: Outcome, answer: Any
) -> None:
    # A retry that came too late must leave no more trace than a repeat does: it is one or the
    # other according to whether a purge has removed its first attempt yet.
    if outcome.verdict != Verdict.TOO_LATE:
        outcome.intent = event.intent
        if isinstance(event, Keyed):
            outcome.key_hash = _key_hash(event)
        txn.put(_intent_key(partition, event.intent), OFFSET.pack(offset))
    position = POSITION.pack(partition, offset)
    txn.put(keys.OUTCOMES + position, pack(outcome))
    if answer is not MISSING:
        _keep_answer(txn, partition, position, keys.time_key(event.time) + pack(answer))


def record_no_effect(txn: Transaction, partition: int, offset: int) -> None:
    """For a memory or feedback that was a repeat. Those that apply, nearly all, cost no row."""
    txn.put(keys.OUTCOMES + POSITION.pack(partition, offset), pack(Outcome(Verdict.NO_EFFECT)))


def trim(txn: Transaction, partition: int, cursor: int) -> None:
    if cursor <= WINDOW:
        return
    first = keys.OUTCOMES + PARTITION.pack(partition)
    oldest_kept = first + OFFSET.pack(cursor - WINDOW)
    rows = txn.cursor()
    while rows.set_range(first) and (key := rows.key()) < oldest_kept:
        intent_key = _intent_key(partition, _unpack(rows.value()).intent)
        rows.delete()
        if txn.get(intent_key) == key[-OFFSET.size :]:
            txn.delete(intent_key)


def without_old_answers(
    rows: Iterable[tuple[bytes, bytes]], ends: tuple[int, ...]
) -> Iterator[tuple[bytes, bytes]]:
    """All rows but the answers from before `ends`, which may hold a forgotten key's values."""
    dropped: Counter[bytes] = Counter()
    totals = []
    for key, row in rows:
        if key.startswith(keys.RESULT_BYTES):
            totals.append((key, OFFSET.unpack(row)[0]))
            continue
        if key.startswith(keys.RESULTS):
            partition, offset = POSITION.unpack(key[len(keys.RESULTS) :])
            if offset < ends[partition]:
                dropped[keys.RESULT_BYTES + PARTITION.pack(partition)] += _cost(row)
                continue
        yield key, row
    for key, total in totals:
        yield key, OFFSET.pack(total - dropped[key])


def _keep_answer(txn: Transaction, partition: int, position: bytes, answer: bytes) -> None:
    here = PARTITION.pack(partition)
    stored = txn.get(keys.RESULT_BYTES + here)
    total = (OFFSET.unpack(stored)[0] if stored else 0) + _cost(answer)
    if total > ANSWER_BYTES:
        rows = txn.cursor()
        oldest = keys.RESULTS + here
        waiting = OFFSET.pack(max(OFFSET.unpack_from(answer)[0] - WAITING_SECONDS * 10**6, 0))
        while total > ANSWER_BYTES and rows.set_range(oldest) and rows.key().startswith(oldest):
            if (held := rows.value())[: OFFSET.size] > waiting and total <= _BURST * ANSWER_BYTES:
                break
            total -= _cost(held)
            rows.delete()
    txn.put(keys.RESULTS + position, answer)
    txn.put(keys.RESULT_BYTES + here, OFFSET.pack(total))


def _cost(answer: bytes) -> int:
    return len(answer) + 64  # The row's key and header count too.


def _intent_key(partition: int, intent: str) -> bytes:
    return keys.INTENTS + PARTITION.pack(partition) + intent.encode()


def _key_hash(event: Keyed) -> int:
    return crc32(event.key.encode(), crc32(keys.tokens(event.scope).named))
