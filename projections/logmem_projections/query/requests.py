"""The records of idempotent requests, and telling a repeated event from a new one.

A record is a reserved named value that expires. It is logged in the same batch as its request's
events, once in each partition that they go to, so a partition has both or neither. It lies in
logmem's own namespace, where no `forget_all` reaches it, and it holds no content.
"""

from datetime import datetime, timedelta
from itertools import count
from typing import Any

import msgspec
from msgspec import Struct

from logmem_projections.fold import assertions, feedback, horizon, memories, outcomes, projector
from logmem_projections.format.events import (
    RESERVED,
    Event,
    Improved,
    Intent,
    Remembered,
    Retired,
    Revised,
    Scope,
    ScopedEvent,
    Set,
)
from logmem_projections.format.routing import key_partition, partitions_for
from logmem_projections.query.base import Now, Read
from logmem_projections.query.entries import ListReserved
from logmem_projections.rows import keys
from logmem_projections.storage.scans import Budget, Transaction

KEPT_FOR = timedelta(hours=24)

_SCOPE = Scope(RESERVED)
_PREFIX = RESERVED + "request/"


class RequestRecord(Struct, omit_defaults=True):
    """`key` is a hash of the `Idempotency-Key`, and `request` of all that came with it."""

    key: str
    request: str
    # What the request's ids were derived from, and when it began.
    seed: str
    began: datetime
    # The scope of the request, which chooses the shard of a record that comes with no events.
    scope: Scope | None = None
    # How many partitions the whole write goes to. The request is done once that many have a record.
    partitions: int = 0
    # The call's result, in a list of one. It is empty where the log's outcome decides the result.
    result: list[Any] = []
    # The code and the message of the error that the call ended in, if it wrote nothing.
    error: tuple[str, str] | None = None
    # Where this copy of the record stands. Only a read fills these in.
    shard: int = 0
    partition: int = 0
    offset: int = 0


class Records(Read[list[RequestRecord]]):
    """A request's records, in the shards that hold the scope."""

    key: str

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[RequestRecord]:
        source, found = projector.source_of(txn), []
        for entry in ListReserved(_SCOPE, f"{_PREFIX}{self.key}/").run(txn, now, budget):
            assert source is not None
            record = msgspec.convert(entry.value, RequestRecord)
            record.shard, record.offset = source.header.shard or 0, entry.version - 1
            record.partition = key_partition(_SCOPE, entry.key, source.header.partitions)
            found.append(record)
        return found


def event_for(
    record: RequestRecord, partition: int, partitions: int, time: datetime, intent: str
) -> Set:
    """A named key's partition comes from its name, so a number is added that leads there."""
    names = (f"{_PREFIX}{record.key}/{number}" for number in count())
    name = next(each for each in names if key_partition(_SCOPE, each, partitions) == partition)
    value = msgspec.to_builtins(msgspec.structs.replace(record, scope=None))
    return Set(1, time, _SCOPE, name, value, intent=intent, if_version=0, expires=time + KEPT_FOR)


class Repeats(Read[list[bool]]):
    """For each event, whether the fold has seen it already, so that it would change nothing."""

    events: list[ScopedEvent]

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[bool]:
        budget.spend(len(self.events))
        partitions = len(projector.stored_cursors(txn) or (0,))
        return [_is_repeat(txn, event, partitions) for event in self.events]


def _is_repeat(txn: Transaction, event: Event, partitions: int) -> bool:
    if isinstance(event, Intent):
        partition = partitions_for(event, partitions)[0]
        return outcomes.first_offset(txn, partition, event.intent) is not None
    if isinstance(event, Remembered | Retired):
        id_key = keys.tokens(event.scope).id_key(event.id)
        return txn.get(id_key) is not None and not horizon.has_lapsed(txn, id_key)
    if not isinstance(event, Improved | Revised):
        return False
    key, item = memories.by_exact_id(txn, event.scope, event.id)
    if isinstance(event, Improved):
        return item is not None and feedback.find(txn, key, event.feedback_id) is not None
    revision = item and assertions.revision_of(txn, item)
    return revision is not None and revision.id == event.revision_id
