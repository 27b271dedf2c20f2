"""Kafka's wire protocol: connections, requests and record batches.

This is the only file that uses aiokafka's private modules, and tests/logs/test_wire.py names any
that have moved. Its public producer cannot be stopped while a broker is down and cannot say whether
a write was sent. Its consumer hides where a batch ends and knows no leader epochs. The versions
used here need Kafka 2.4 or later.
"""

import asyncio
import inspect
import logging
import socket
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from aiokafka import errors
from aiokafka.abc import AbstractTokenProvider
from aiokafka.conn import AIOKafkaConnection
from aiokafka.protocol.admin import DescribeConfigsRequest, SaslAuthenticateRequest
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
_TOPIC_RESOURCE = 2
_GROUP_COORDINATOR = 0
_NO_LIMIT = 2**31 - 1
_BATCH_HEAD = struct.Struct(">8xiib")
_CHUNK_BYTES = 64 * 1024
_SLOWEST_UPLOAD = 256 * 1024
_SESSION_SHARE = 0.8
# Seconds of silence before the first probe, between probes, and how many may go unanswered.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


class BrokerTooOld(Exception):
    """It knows no version of a request that logmem needs."""


def _without_payloads(record: logging.LogRecord) -> bool:
    """At DEBUG, aiokafka logs whole requests and responses: passwords and memories included."""
    if str(record.msg).startswith(("Request to", "Response from")) and record.args:
        *rest, message = record.args
        record.args = (*rest, type(message).__name__)
    return True


logging.getLogger("aiokafka.conn").addFilter(_without_payloads)


class Connection(AIOKafkaConnection):  # type: ignore[misc]
    """Gives up on a broker that falls silent, however long an answer that keeps coming takes."""

    def __init__(self, server: Server, patience: float, settings: dict[str, Any]) -> None:
        settings = {"client_id": "logmem", **settings}
        if provider := settings.get("sasl_oauth_token_provider"):
            settings["sasl_oauth_token_provider"] = _Tokens(provider)
        super().__init__(*server, request_timeout_ms=patience * 1000, **settings)
        # On the event loop's clock. A broker that throttles reads no request until `muted_until`.
        self.muted_until = 0.0
        self.expires_at = float("inf")
        self.is_receiving = False
        self._patience = self._silence = patience
        self._due = 0.0
        self._watchdog: asyncio.TimerHandle | None = None

    async def open(self) -> None:
        try:
            _, writer = await self.connect()
        except (errors.KafkaError, OSError, EOFError):
            raise
        except Exception as error:  # SCRAM and GSSAPI raise what they please.
            raise errors.SaslAuthenticationFailed(type(error).__name__) from error
        self._request_timeout = None
        link = writer.get_extra_info("socket")
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    async def ask(self, request: Any, *, held: float = 0, size: int = 0) -> Any:
        """The broker may keep the request for `held` seconds, and has `size` bytes to take in."""
        allowance = held + size / _SLOWEST_UPLOAD
        if not self._requests:
            self._silence, self._due = self._patience, self._loop.time() + self._patience
        self._silence = max(self._silence, self._patience + allowance)
        self._due += allowance
        answer = self.send(request)
        if self._watchdog is None:
            self._watchdog = self._loop.call_at(self._due, self._watch)
        response = await answer
        if throttle := getattr(response, "throttle_time_ms", 0):
            self.muted_until = self._loop.time() + throttle / 1000
            self._due += throttle / 1000
        return response

    def send(self, request: Any, expect_response: bool = True) -> Any:
        answer = super().send(request, expect_response)
        return self._signed_in(answer) if isinstance(request, SaslAuthenticateRequest) else answer

    def retire(self) -> None:
        """Close once the requests under way are answered."""
        self.expires_at = -1
        if not self._requests:
            self.close()

    def close(self, reason: Any = None, exc: Any = None) -> Any:
        self.is_receiving = False
        if self._watchdog is not None:
            self._watchdog.cancel()
        return super().close(reason, exc)

    async def _signed_in(self, answer: Any) -> Any:
        """A broker ends a connection that outlasts its session (KIP-368)."""
        response = await answer
        if self._sasl_mechanism == "OAUTHBEARER" and response.sasl_auth_bytes:
            raise errors.SaslAuthenticationFailed("the broker refused the token")
        if lifetime := getattr(response, "session_lifetime_ms", 0):
            self.expires_at = self._loop.time() + lifetime / 1000 * _SESSION_SHARE
        return response

    def _watch(self) -> None:
        self._watchdog = None
        if self._requests and self._loop.time() < self._due:
            self._watchdog = self._loop.call_at(self._due, self._watch)
        elif self._requests:
            self.close(exc=TimeoutError())

    @staticmethod
    async def _read(known: "weakref.ref[Connection]") -> None:
        """Holds the connection weakly while it waits, so that a leaked one can be collected."""
        reader = getattr(known(), "_reader", None)
        while reader is not None:
            left, chunks = int.from_bytes(await reader.readexactly(4)), []
            while left:
                chunks.append(await reader.readexactly(min(left, _CHUNK_BYTES)))
                left -= len(chunks[-1])
                if (connection := known()) is None:
                    return
                connection.hear(None if left else b"".join(chunks))
                del connection

    def hear(self, frame: bytes | None) -> None:
        self._due = self._loop.time() + self._silence
        self.is_receiving = frame is None
        if frame is not None:
            self._handle_frame(frame)
            if self.expires_at < 0:
                self.retire()


class _Tokens(AbstractTokenProvider):  # type: ignore[misc]
    """aiokafka takes only its own subclass. This takes any `token()`, or a function."""

    def __init__(self, provider: Any) -> None:
        self._token = getattr(provider, "token", provider)
        self._extensions: Callable[[], Any] = getattr(provider, "extensions", dict)

    async def token(self) -> Any:
        try:
            if inspect.iscoroutinefunction(self._token):
                return await self._token()
            token = await asyncio.to_thread(self._token)
            return await token if inspect.isawaitable(token) else token
        except Exception as error:
            cause = f"sasl_oauth_token_provider raised {type(error).__name__}"
            raise errors.SaslAuthenticationFailed(cause) from error

    def extensions(self) -> Any:
        return self._extensions()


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


def find_coordinator(group: str) -> Any:
    return FindCoordinatorRequest(group, _GROUP_COORDINATOR)


def join_group(
    group: str, session_ms: int, member: str, protocol: str, topics: Sequence[str], note: bytes
) -> _Request:
    protocols = [(protocol, ProtocolMetadata(0, topics, note).encode())]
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
