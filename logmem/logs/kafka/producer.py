"""Idempotent appends with `acks=all`, which know whether a failed batch could have landed."""

import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple

from aiokafka import errors
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.protocol.transaction import InitProducerIdRequest
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from logmem.logs.base import Appended
from logmem.logs.kafka.cluster import Cluster, Server, all_of, check
from logmem_projections.errors import InvalidInput, LogmemError, OutcomeUnknown

Message = tuple[bytes, bytes | None]

_ALL_REPLICAS = -1
_TOO_LARGE = (errors.MessageSizeTooLargeError.errno, errors.RecordListTooLargeError.errno)
# The broker gives these before it appends. Others, even "not the leader", can come after.
_NOT_APPENDED = (errors.NotEnoughReplicasError.errno, errors.TopicAuthorizationFailedError.errno)
_SEQUENCE_LOST = (
    errors.OutOfOrderSequenceNumber.errno,
    errors.DuplicateSequenceNumber.errno,
    errors.InvalidProducerEpoch.errno,
    errors.UnknownProducerId.errno,
)


class _Sequence(NamedTuple):
    """A broker appends a batch once, however often it is sent under one of these."""

    producer: int
    epoch: int
    number: int


class Producer:
    """Takes one `send` at a time."""

    def __init__(self, cluster: Cluster, ready: Callable[[], Awaitable[None]]) -> None:
        self._cluster = cluster
        self._ready = ready
        self._sequences: dict[int, _Sequence] = {}
        self._unsent: dict[int, Sequence[Message]] = {}
        self._in_doubt: set[int] = set()
        self._results: Appended = {}

    async def send(self, batches: Mapping[int, Sequence[Message]], deadline: float) -> Appended:
        self._unsent, self._in_doubt, self._results = dict(batches), set(), {}
        try:
            await self._cluster.persist(self._attempt, deadline)
        except LogmemError as error:
            for partition in self._unsent:
                doubt = partition in self._in_doubt
                self._results[partition] = OutcomeUnknown(str(error)) if doubt else error
        finally:
            # A batch that may yet land keeps its number, so the next needs a new producer id.
            for partition in self._unsent:
                self._sequences.pop(partition, None)
            self._unsent = {}
        return self._results

    async def _attempt(self) -> None:
        await self._ready()
        if not self._unsent.keys() <= self._sequences.keys():
            response = await self._cluster.ask_any(InitProducerIdRequest(None, 2**31 - 1))
            check(response.error_code)
            fresh = _Sequence(response.producer_id, response.producer_epoch, 0)
            self._sequences = dict.fromkeys(self._cluster.leaders, fresh) | self._sequences
        groups = self._cluster.by_leader(self._unsent)
        await all_of([self._send_to(server, partitions) for server, partitions in groups.items()])

    async def _send_to(self, server: Server, partitions: list[int]) -> None:
        cluster = self._cluster
        connection = await cluster.connection(self, server)
        batches = [(partition, self._encoded(partition)) for partition in partitions]
        patience = int(cluster.request_timeout * 900)
        request = ProduceRequest(None, _ALL_REPLICAS, patience, [(cluster.topic, batches)])
        doubted_before = self._in_doubt.copy()
        self._in_doubt.update(partitions)
        ((_, answers),) = (await cluster.send_on(connection, request)).topics
        failure = 0
        for partition, code, offset, *_ in answers:
            if code == 0:
                producer, epoch, number = self._sequences[partition]
                number = (number + len(self._unsent.pop(partition))) % 2**31
                self._sequences[partition] = _Sequence(producer, epoch, number)
                self._results[partition] = offset
            elif not self._gives_up(partition, code, partition in doubted_before):
                failure = code
        check(failure)

    def _gives_up(self, partition: int, code: int, doubted_before: bool) -> bool:
        if code in _NOT_APPENDED + _TOO_LARGE + _SEQUENCE_LOST and not doubted_before:
            self._in_doubt.discard(partition)
        if code not in _TOO_LARGE + _SEQUENCE_LOST:
            return False
        del self._sequences[partition]
        if doubted_before:
            name = errors.for_code(code).__name__
            self._results[partition] = OutcomeUnknown(f"Kafka refused a resent batch ({name})")
        elif code in _TOO_LARGE:
            self._cluster.upsets += 1  # The limit has changed since we read it.
            self._results[partition] = InvalidInput(
                f"the write is too large for topic {self._cluster.topic}; "
                "split it, or raise the topic's max.message.bytes"
            )
        else:
            return False
        del self._unsent[partition]
        return True

    def _encoded(self, partition: int) -> bytes:
        builder = DefaultRecordBatchBuilder(2, 0, 0, *self._sequences[partition], 2**31 - 1)
        now = time.time_ns() // 1_000_000
        for number, (key, value) in enumerate(self._unsent[partition]):
            builder.append(number, now, key, value, [])
        return bytes(builder.build())
