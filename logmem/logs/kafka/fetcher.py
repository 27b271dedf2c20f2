"""Reading committed records. Partitions are named by hand: no group, no commit, no reset."""

import asyncio
from collections.abc import Hashable, Mapping
from typing import Any

from aiokafka import errors

from logmem.logs.base import OffsetDeleted
from logmem.logs.kafka import codes, wire
from logmem.logs.kafka.codes import BrokerError
from logmem.logs.kafka.offsets import EARLIEST, list_offsets
from logmem.logs.kafka.topic import TROUBLE, Topic
from logmem.logs.kafka.wire import Server
from logmem.runtime.extras import MissingExtra
from logmem_projections.errors import Corrupt, LogmemError
from logmem_projections.format.events import Batch, Record

FETCH_BYTES = 1024 * 1024
_PARSE_INLINE_BYTES = 128 * 1024

Wanted = Mapping[Topic, Mapping[int, int]]
# A partition with nothing new has no entry.
Fetched = dict[tuple[Topic, int], Batch | Exception]


async def fetch(
    lane: Hashable, server: Server, wanted: Wanted, wait: float = 0, max_bytes: int = FETCH_BYTES
) -> Fetched:
    """A broker returns whole batches, and the first one whatever its size."""
    topics = {topic.name: topic for topic in wanted}
    connection = await next(iter(wanted)).cluster.connection(lane, server)
    terms = {topic: topic.terms for topic in wanted}
    asked = {
        topic.name: [(p, topic.epoch_of(p), offset) for p, offset in offsets.items()]
        for topic, offsets in wanted.items()
    }
    response = await connection.ask(wire.fetch(asked, int(wait * 1000), max_bytes), held=wait)
    codes.check(response.error_code)
    if response.throttle_time_ms and not response.topics:
        raise BrokerError(codes.THROTTLED)
    fetched: Fetched = {}
    for name, partitions in response.topics:
        topic = topics[name]
        for partition, code, end, stable, _, aborted, _, raw in partitions:
            offset = wanted[topic][partition]
            try:
                if code:
                    await _raise_for(topic, partition, offset, code)
                elif raw and len(raw) > _PARSE_INLINE_BYTES:
                    batch = await asyncio.to_thread(_parsed, partition, offset, raw, aborted)
                elif raw:
                    batch = _parsed(partition, offset, raw, aborted)
                elif 0 <= stable <= offset < end:
                    raise BrokerError(codes.UNSTABLE)
                else:
                    continue
                if terms[topic][partition:][:1] != topic.terms[partition:][:1]:
                    raise BrokerError(codes.STALE_METADATA)
                if batch.end > batch.start:
                    fetched[topic, partition] = batch
            except (LogmemError, *TROUBLE) as error:
                fetched[topic, partition] = error
    return fetched


async def read(
    topic: Topic, lane: Hashable, server: Server, offsets: Mapping[int, int], max_bytes: int
) -> list[Batch]:
    batches = []
    for found in (await fetch(lane, server, {topic: offsets}, 0, max_bytes)).values():
        if isinstance(found, Exception):
            raise found
        batches.append(found)
    return batches


async def _raise_for(topic: Topic, partition: int, offset: int, code: int) -> None:
    """An offset past the end is only tried again: a former leader that lags says that too."""
    if code == codes.OFFSET_OUT_OF_RANGE:
        if offset < (await list_offsets(topic, [partition], EARLIEST))[0]:
            raise OffsetDeleted(
                f"{topic.url} has no offset {offset} in partition {partition}: records were "
                "deleted before they were folded; restore a snapshot that is past the gap, or "
                "start a new log"
            )
        topic.begin_terms([partition])
    raise BrokerError(code)


def _parsed(partition: int, start: int, raw: bytes, aborted: list[Any] | None) -> Batch:
    records: list[Record] = []
    end, last_epoch = start, -1
    # Each aborted transaction is its producer and first offset, and lasts until its marker.
    coming = sorted(aborted or (), key=lambda transaction: -transaction[1])
    aborting: set[int] = set()
    for batch, epoch in wire.batches_in(raw):
        if not batch.validate_crc():
            raise Corrupt(
                f"Kafka's batch at offset {end} of partition {partition} fails its checksum; "
                "check that broker's disk, and let another replica lead"
            )
        while coming and coming[-1][1] < batch.next_offset:
            aborting.add(coming.pop()[0])
        if batch.is_control_batch:
            aborting.discard(batch.producer_id)
        elif not (aborting and batch.is_transactional and batch.producer_id in aborting):
            records += _records_in(batch, start)
        end, last_epoch = max(end, batch.next_offset), epoch
    return Batch(partition, start, end, records, last_epoch)


def _records_in(batch: Any, start: int) -> list[Record]:
    try:
        return [
            Record(record.offset, record.value, record.key)
            for record in batch
            # A null value is purge's request to the cleaner, not an event.
            if record.value is not None and record.offset >= start
        ]
    except errors.UnsupportedCodecError as error:
        raise MissingExtra(
            f"the topic holds compressed records ({error}); to read them: pip install cramjam"
        ) from None
