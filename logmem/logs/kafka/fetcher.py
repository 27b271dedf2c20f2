"""Reading records and offsets. Partitions are named by hand: no group, no commit, no reset."""

import asyncio
from collections.abc import Hashable, Iterable, Mapping

from aiokafka import errors
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.offset import OffsetRequest
from aiokafka.record.memory_records import MemoryRecords

from logmem.logs.kafka.cluster import Cluster, Server, all_of, check
from logmem.runtime.extras import MissingExtra
from logmem_projections.errors import Corrupt, LogMismatch
from logmem_projections.format.events import Batch, Record

LATEST = -1
EARLIEST = -2

_CONSUMER = -1
_READ_UNCOMMITTED = 0
_FETCH_BYTES = 1024 * 1024
_PARSE_INLINE_BYTES = 128 * 1024


async def list_offsets(cluster: Cluster, partitions: Iterable[int], which: int) -> dict[int, int]:
    requests = [
        cluster.send(
            "offsets",
            server,
            OffsetRequest(
                _CONSUMER, _READ_UNCOMMITTED, [(cluster.topic, [(p, which) for p in led])]
            ),
        )
        for server, led in cluster.by_leader(partitions).items()
    ]
    offsets = {}
    for response in await all_of(list(requests)):
        for partition, code, _, offset in response.topics[0][1]:
            check(code)
            offsets[partition] = offset
    return offsets


async def fetch(
    cluster: Cluster,
    lane: Hashable,
    server: Server,
    offsets: Mapping[int, int],
    *,
    wait_ms: int = 0,
    max_bytes: int = _FETCH_BYTES,
) -> list[Batch]:
    """A broker returns whole batches, and the first one whatever its size."""
    wanted = [(partition, offset, max_bytes) for partition, offset in offsets.items()]
    request = FetchRequest(wait_ms, 1, max_bytes, _READ_UNCOMMITTED, [(cluster.topic, wanted)])
    response = await cluster.send(lane, server, request)
    check(response.error_code)
    batches = []
    for _, partitions in response.topics:
        for partition, code, *_, raw in partitions:
            offset = offsets[partition]
            if code == errors.OffsetOutOfRangeError.errno:
                raise LogMismatch(
                    f"{cluster.address.url} has no offset {offset} in partition {partition}: "
                    "records were deleted before they were folded, or the topic was re-created; "
                    "restore a snapshot that is past the gap, or start a new log"
                )
            check(code)
            if raw and len(raw) > _PARSE_INLINE_BYTES:
                batches.append(await asyncio.to_thread(_parsed, partition, offset, raw))
            elif raw:
                batches.append(_parsed(partition, offset, raw))
    return [batch for batch in batches if batch.end > batch.start]


def _parsed(partition: int, start: int, raw: bytes) -> Batch:
    records: list[Record] = []
    end = start
    stored = MemoryRecords(raw)
    while stored.has_next():
        batch = stored.next_batch()
        if not batch.validate_crc():
            raise Corrupt(
                f"Kafka's batch at offset {end} of partition {partition} fails its checksum; "
                "check that broker's disk, and let another replica lead"
            )
        try:
            records += [
                Record(record.offset, record.value, record.key)
                for record in (() if batch.is_control_batch else batch)
                # A null value is purge's request to the cleaner, not an event.
                if record.value is not None and record.offset >= start
            ]
        except errors.UnsupportedCodecError as error:
            raise MissingExtra(
                f"the topic holds compressed records ({error}); to read them: pip install cramjam"
            ) from None
        end = max(end, batch.next_offset)
    return Batch(partition, start, end, records)
