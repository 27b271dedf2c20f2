"""What the engine needs from a log. A deadline is a time on the event loop's clock."""

import os
from collections.abc import AsyncIterator, Iterable, Mapping
from datetime import UTC, datetime
from functools import cached_property
from typing import Protocol

from logmem.runtime.timing import deadline_in
from logmem_projections.errors import LogmemError, LogMismatch
from logmem_projections.fold.projector import Cursors
from logmem_projections.format.events import FORMAT, Batch, Created, Record
from logmem_projections.format.routing import DEFAULT_PARTITIONS

# What a record takes in a Kafka batch besides its value. Both logs count it, to share limits.
RECORD_OVERHEAD = 64

Appended = dict[int, int | LogmemError]


class OffsetDeleted(LogMismatch):
    """The partition now begins after the offset that was asked for."""


class Tail(Protocol):
    """One reader's wait for new records."""

    async def next(self, cursors: Cursors) -> list[Batch]:
        """Return new records as soon as there are any, or nothing after a moment."""

    def hurry(self) -> None:
        """Someone is waiting for records that are known to be there."""

    def close(self) -> None: ...


class Log(Protocol):
    header: Created
    location: str
    # The most that one append may give one partition, counting RECORD_OVERHEAD.
    batch_limit: int
    # Whether `remove` takes effect all at once. If not, a reader may meet any part of it.
    removes_at_once: bool

    @property
    def terms(self) -> tuple[int, ...]:
        """A number for each partition, which changes whenever it may have lost records."""

    def epoch_of(self, partition: int) -> int:
        """Its leader's epoch as last heard, or -1."""

    async def epoch_end(self, partition: int, epoch: int, deadline: float) -> int | None:
        """Where the records of `epoch` and those before it now stop, if the log can say."""

    def is_receiving(self) -> bool:
        """Whether a large read is under way and making progress."""

    async def append(self, batches: Mapping[int, list[bytes]], deadline: float) -> Appended:
        """Durably add each partition's values, all or none, at consecutive offsets.

        Returns each partition's first offset, or its error. Any error but `OutcomeUnknown`
        promises that nothing was written there.
        """

    def known_ends(self) -> Cursors | None:
        """The end offsets if they cost no round trip: the same object until the log changes."""

    async def ends(self, deadline: float) -> Cursors:
        """End offsets that cover every append acknowledged to anyone before this call."""

    async def ends_with(self, partition: int, deadline: float) -> Cursors:
        """As `ends`, but with -1 for any other partition that has no leader."""

    async def read(self, offsets: Mapping[int, int], deadline: float) -> list[Batch]:
        """A bounded amount from each partition's offset on. An append is never split."""

    def tail(self) -> Tail: ...

    async def check_removable(self, deadline: float) -> None:
        """Raise unless `remove` would really erase."""

    async def remove(self, records: Iterable[tuple[int, Record]], timeout: float) -> None:
        """Erase records, given in order of partition and offset. Others keep their offsets."""

    async def close(self, timeout: float) -> None: ...


class Leaderless:
    """The part of `Log` that is about leaders, for a log that cannot change under its readers."""

    header: Created

    @cached_property
    def terms(self) -> tuple[int, ...]:
        return (0,) * self.header.partitions

    def epoch_of(self, partition: int) -> int:
        return -1

    async def epoch_end(self, partition: int, epoch: int, deadline: float) -> int | None:
        return None

    def is_receiving(self) -> bool:
        return False

    async def ends(self, deadline: float) -> Cursors:
        raise NotImplementedError

    async def ends_with(self, partition: int, deadline: float) -> Cursors:
        return await self.ends(deadline)


def new_header(partitions: int | None, shards: int | None = None) -> Created:
    name = os.urandom(16).hex()
    return Created(FORMAT, datetime.now(UTC), name, partitions or DEFAULT_PARTITIONS, shards=shards)


async def scan(
    log: Log, starts: Mapping[int, int], ends: Cursors, timeout: float
) -> AsyncIterator[Batch]:
    """Each given partition in turn, from its start up to exactly its end."""
    for partition, offset in starts.items():
        end = ends[partition]
        while offset < end:
            for batch in await log.read({partition: offset}, deadline_in(timeout)):
                offset = batch.end
                if batch.end > end:
                    records = [record for record in batch.records if record.offset < end]
                    batch = Batch(partition, batch.start, end, records)
                yield batch


async def is_cleaned(log: Log, lasts: Mapping[int, int], timeout: float) -> bool:
    """Whether the broker's cleaner has taken what a purge removed. It goes in order of offset."""
    for partition, offset in lasts.items():
        for batch in await log.read({partition: offset}, deadline_in(timeout)):
            if batch.records and batch.records[0].offset == offset:
                return False
    return True
