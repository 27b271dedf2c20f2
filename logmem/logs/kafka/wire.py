"""Kafka's wire protocol: requests and record batches.

Only this file and connection.py use aiokafka's private modules, and tests/logs/test_wire.py names
any that have moved. Its public producer cannot be stopped while a broker is down and cannot say
whether a write was sent. Its consumer hides where a batch ends and knows no leader epochs. The
versions used here need Kafka 2.4 or later.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from aiokafka.protocol.admin import DescribeConfigsRequest
from aiokafka.protocol.api import RequestStruct, Response
from aiokafka.protocol.coordination import FindCoordinatorRequest
from aiokafka.protocol.fetch import FetchRequest_v11
from aiokafka.protocol.group import (
    HeartbeatRequest_v1,
    JoinGroupRequest_v5,
    LeaveGroupRequest_v1,
    MemberAssignment,
    ProtocolMetadata,
    SyncGroupRequest_v3,
)
from aiokafka.protocol.offset import OffsetResponse_v4
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.protocol.transaction import InitProducerIdRequest
from aiokafka.protocol.types import (
    Array,
    Boolean,
    CompactArray,
    CompactString,
    Int8,
    Int16,
    Int32,
    Int64,
    Schema,
    String,
)
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.memory_records import MemoryRecords

Server = tuple[str, int]
Message = tuple[bytes, bytes | None]

_CONSUMER = -1
_ALL_REPLICAS = -1
_READ_UNCOMMITTED, _READ_COMMITTED = 0, 1
_TOPIC_RESOURCE, _BROKER_RESOURCE = 2, 4
_GROUP_COORDINATOR = 0
_NO_LIMIT = 2**31 - 1
_BATCH_HEAD = struct.Struct(">8xiib")


class BrokerTooOld(Exception):
    """It knows no version of a request that logmem needs."""


class _Request:
    """One request in each version that logmem knows, the newest first."""

    def __init__(self, *versions: Any) -> None:
        self._versions = versions

    def prepare(self, supported: dict[int, tuple[int, int]]) -> Any:
        for request in self._versions:
            lowest, highest = supported.get(request.API_KEY, (0, -1))
            if lowest <= request.API_VERSION <= highest:
                return request
        raise BrokerTooOld(type(request).__name__)


_TEXT, _COMPACT_TEXT = String("utf-8"), CompactString("utf-8")


def _fields(*types: Any, flexible: bool = False, **named: Any) -> Any:
    pairs = [*((f"field_{n}", each) for n, each in enumerate(types)), *named.items()]
    return Schema(*pairs, tagged_fields=() if flexible else None)


def _rows(*types: Any) -> Any:
    return Array(_fields(*types))


def _compact_rows(*types: Any) -> Any:
    return CompactArray(_fields(*types, flexible=True))


def _api(name: str, key: int, version: int, request: Any, response: Any) -> Any:
    """A version that aiokafka lacks, with its fields in the order of Kafka's protocol guide."""
    common = {"API_KEY": key, "API_VERSION": version}
    answer = type(f"{name}Response_v{version}", (Response,), common | {"SCHEMA": response})
    asking = common | {"SCHEMA": request, "RESPONSE_TYPE": answer}
    return type(f"{name}Request_v{version}", (RequestStruct,), asking)


_METADATA_7 = _api(
    "Metadata", 3, 7,
    _fields(Array(_TEXT), Boolean),
    _fields(
        throttle_time_ms=Int32,
        brokers=_rows(Int32, _TEXT, Int32, _TEXT),
        cluster_id=_TEXT,
        controller=Int32,
        topics=_rows(Int16, _TEXT, Boolean, _rows(Int16, Int32, Int32, Int32, *[Array(Int32)] * 3)),
    ),
)  # fmt: skip
_METADATA_10 = _api(
    "Metadata", 3, 10,
    _fields(_compact_rows(Int64, Int64, _COMPACT_TEXT), Boolean, Boolean, Boolean, flexible=True),
    _fields(
        throttle_time_ms=Int32,
        brokers=_compact_rows(Int32, _COMPACT_TEXT, Int32, _COMPACT_TEXT),
        cluster_id=_COMPACT_TEXT,
        controller=Int32,
        topics=_compact_rows(
            Int16, _COMPACT_TEXT, Int64, Int64, Boolean,
            _compact_rows(Int16, Int32, Int32, Int32, *[CompactArray(Int32)] * 3),
            Int32,
        ),
        operations=Int32,
        flexible=True,
    ),
)  # fmt: skip
_LIST_OFFSETS = _api(
    "ListOffsets", 2, 4,
    _fields(Int32, Int8, _rows(_TEXT, _rows(Int32, Int32, Int64))),
    OffsetResponse_v4.SCHEMA,
)  # fmt: skip
_EPOCH_END = _api(
    "OffsetForLeaderEpoch", 23, 3,
    _fields(Int32, _rows(_TEXT, _rows(Int32, Int32, Int32))),
    _fields(throttle_time_ms=Int32, topics=_rows(_TEXT, _rows(Int16, Int32, Int32, Int64))),
)  # fmt: skip
_CREATE_TOPICS = _api(
    "CreateTopics", 19, 5,
    _fields(
        _compact_rows(
            _COMPACT_TEXT, Int32, Int16,
            _compact_rows(Int32, CompactArray(Int32)),
            _compact_rows(_COMPACT_TEXT, _COMPACT_TEXT),
        ),
        Int32, Boolean, flexible=True,
    ),
    _fields(
        throttle_time_ms=Int32,
        topics=_compact_rows(
            _COMPACT_TEXT, Int16, _COMPACT_TEXT, Int32, Int16,
            _compact_rows(_COMPACT_TEXT, _COMPACT_TEXT, Boolean, Int8, Boolean),
        ),
        flexible=True,
    ),
)  # fmt: skip


class PartitionInfo(NamedTuple):
    leader: Server | None
    epoch: int
    replicas: int
    in_sync: int


class Metadata(NamedTuple):
    """`topic_id` is None where the broker gives none."""

    brokers: list[Server]
    controller: Server | None
    code: int
    topic_id: tuple[int, int] | None
    partitions: dict[int, PartitionInfo]


def metadata(topic: str) -> _Request:
    """Never creates the topic."""
    return _Request(_METADATA_10([(0, 0, topic)], False, False, False), _METADATA_7([topic], False))


def metadata_in(response: Any) -> Metadata:
    servers = {node: (host, port) for node, host, port, _ in response.brokers}
    (found,) = response.topics
    has_id = response.API_VERSION >= 10
    code, topic_id = found[0], found[2:4] if has_id else (0, 0)
    return Metadata(
        list(servers.values()),
        servers.get(response.controller),
        code,
        topic_id if any(topic_id) else None,
        {
            number: PartitionInfo(servers.get(leader), epoch, len(replicas), len(in_sync))
            for _, number, leader, epoch, replicas, in_sync, _ in found[5 if has_id else 3]
        },
    )


def list_offsets(topic: str, partitions: list[tuple[int, int, int]]) -> _Request:
    """Each is a partition, its leader's epoch, and which offset. Open transactions count too."""
    return _Request(_LIST_OFFSETS(_CONSUMER, _READ_UNCOMMITTED, [(topic, partitions)]))


def epoch_end(topic: str, partition: int, leader_epoch: int, epoch: int) -> _Request:
    return _Request(_EPOCH_END(_CONSUMER, [(topic, [(partition, leader_epoch, epoch)])]))


def fetch(wanted: dict[str, list[tuple[int, int, int]]], wait_ms: int, max_bytes: int) -> _Request:
    """For each topic: partitions, their leaders' epochs, and offsets. It opens no fetch session."""
    topics = [(name, [(*each, -1, max_bytes) for each in asked]) for name, asked in wanted.items()]
    return _Request(
        FetchRequest_v11(_CONSUMER, wait_ms, 1, max_bytes, _READ_COMMITTED, 0, -1, topics, [], "")
    )


def produce(topic: str, batches: list[tuple[int, bytes]], wait_ms: int) -> Any:
    return ProduceRequest(None, _ALL_REPLICAS, wait_ms, [(topic, batches)])


def new_producer() -> Any:
    return InitProducerIdRequest(None, _NO_LIMIT)


def create_topic(
    topic: str, partitions: int, replicas: int, settings: dict[str, str], wait_ms: int, dry: bool
) -> _Request:
    wanted: Any = (topic, partitions, replicas, [], list(settings.items()))
    return _Request(_CREATE_TOPICS([wanted], wait_ms, dry))


def describe_settings(topic: str) -> Any:
    return DescribeConfigsRequest([(_TOPIC_RESOURCE, topic, None)])


def describe_broker(node: int, names: list[str]) -> Any:
    """Only that broker can answer it."""
    return DescribeConfigsRequest([(_BROKER_RESOURCE, str(node), names)])


def find_coordinator(group: str) -> Any:
    return FindCoordinatorRequest(group, _GROUP_COORDINATOR)


def join_group(group: str, session_ms: int, member: str, protocol: str, note: bytes) -> _Request:
    protocols = [(protocol, ProtocolMetadata(0, [], note).encode())]
    return _Request(
        JoinGroupRequest_v5(group, session_ms, session_ms, member, None, "consumer", protocols)
    )


def note_of_member(subscription: bytes) -> bytes:
    return bytes(ProtocolMetadata.decode(subscription).user_data)


def assignment(topics: Sequence[str], partitions: int, note: bytes) -> bytes:
    return bytes(MemberAssignment(0, [(t, [*range(partitions)]) for t in topics], note).encode())


def note_of_assigner(assignment: bytes) -> bytes:
    return bytes(MemberAssignment.decode(assignment).user_data)


def sync_group(
    group: str, generation: int, member: str, assignments: list[tuple[str, bytes]]
) -> _Request:
    return _Request(SyncGroupRequest_v3(group, generation, member, None, assignments))


def heartbeat(group: str, generation: int, member: str) -> _Request:
    return _Request(HeartbeatRequest_v1(group, generation, member))


def leave_group(group: str, member: str) -> _Request:
    return _Request(LeaveGroupRequest_v1(group, member))


def encoded(messages: Sequence[Message], sequence: tuple[int, int, int], now_ms: int) -> bytes:
    """One plain batch, under a producer's id, epoch and sequence number."""
    builder = DefaultRecordBatchBuilder(2, 0, 0, *sequence, _NO_LIMIT)
    for number, (key, value) in enumerate(messages):
        builder.append(number, now_ms, key, value, [])
    return bytes(builder.build())


def batches_in(raw: bytes) -> Iterator[tuple[Any, int]]:
    """The whole batches, each with the leader epoch that it was appended in, or -1."""
    stored, at = MemoryRecords(raw), 0
    while stored.has_next():
        length, epoch, magic = _BATCH_HEAD.unpack_from(raw, at)
        at += 12 + length
        yield stored.next_batch(), epoch if magic >= 2 else -1
