"""What the engine needs from a log. A deadline is a time on the event loop's clock."""

import os
from collections.abc import AsyncIterator, Iterable, Mapping
from datetime import UTC, datetime
from typing import Protocol

from logmem.runtime.timing import deadline_in
from logmem_projections.errors import LogmemError
from logmem_projections.fold.projector import Cursors
from logmem_projections.format.events import FORMAT, Batch, Created, Record
from logmem_projections.format.routing import DEFAULT_PARTITIONS

# What a record takes in a Kafka batch besides its value. Both logs count it, to share limits.
RECORD_OVERHEAD = 64

Appended = dict[int, int | LogmemError]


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

    async def append(self, batches: Mapping[int, list[bytes]], deadline: float) -> Appended:
        """Durably add each partition's values, all or none, at consecutive offsets.

        Returns each partition's first offset, or its error. Any error but `OutcomeUnknown`
        promises that nothing was written there.
        """

    def known_ends(self) -> Cursors | None:
        """The end offsets if they cost no round trip: the same object until the log changes."""

    async def ends(self, deadline: float) -> Cursors:
        """End offsets that cover every append acknowledged to anyone before this call."""

    async def read(self, offsets: Mapping[int, int], deadline: float) -> list[Batch]:
        """A bounded amount from each partition's offset on. An append is never split."""

    def tail(self) -> Tail: ...

    async def check_removable(self, deadline: float) -> None:
        """Raise unless `remove` would really erase."""

    async def remove(self, records: Iterable[tuple[int, Record]], timeout: float) -> None:
        """Erase records, given in order of partition and offset. Others keep their offsets."""

    async def close(self, timeout: float) -> None: ...


def new_header(partitions: int | None) -> Created:
    return Created(
        FORMAT, datetime.now(UTC), os.urandom(16).hex(), partitions or DEFAULT_PARTITIONS
    )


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
