"""Idempotent appends with `acks=all`, which know whether a failed batch could have landed."""

import time
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from logmem.logs.base import Appended
from logmem.logs.kafka import codes, wire
from logmem.logs.kafka.cluster import all_of
from logmem.logs.kafka.codes import BrokerError
from logmem.logs.kafka.topic import Topic
from logmem.logs.kafka.wire import Message, Server
from logmem_projections.errors import InvalidInput, LogmemError, OutcomeUnknown


class _Sequence(NamedTuple):
    """A broker appends a batch once, however often it is sent under one of these."""

    producer: int
    epoch: int
    number: int


class Producer:
    """Takes one `send` at a time."""

    def __init__(self, topic: Topic, lane: Hashable, ready: Callable[[], Awaitable[None]]) -> None:
        self._topic = topic
        self._lane = lane
        self._ready = ready
        self._sequences: dict[int, _Sequence] = {}
        self._unsent: dict[int, Sequence[Message]] = {}
        self._in_doubt: set[int] = set()
        self._results: Appended = {}
        self._landed_in: dict[int, tuple[int, ...]] = {}

    async def send(self, batches: Mapping[int, Sequence[Message]], deadline: float) -> Appended:
        self._unsent, self._in_doubt, self._results, self._landed_in = dict(batches), set(), {}, {}
        try:
            await self._topic.persist(self._attempt, deadline)
        except LogmemError as error:
            for partition in self._unsent:
                doubt = partition in self._in_doubt
                self._results[partition] = OutcomeUnknown(str(error)) if doubt else error
        finally:
            # A batch that may yet land keeps its number, so the next needs a new producer id.
            for partition in self._unsent:
                self._sequences.pop(partition, None)
            self._unsent = {}
        # What landed in an earlier term must not pass for part of one that is already checked.
        now = self._topic.terms
        self._topic.begin_terms(
            p for p, then in self._landed_in.items() if then is not now and then[p] != now[p]
        )
        return self._results

    async def _attempt(self) -> None:
        topic = self._topic
        await self._ready()
        if not self._unsent.keys() <= self._sequences.keys():
            response = await topic.cluster.ask_any(wire.new_producer())
            codes.check(response.error_code)
            fresh = _Sequence(response.producer_id, response.producer_epoch, 0)
            self._sequences = dict.fromkeys(topic.partitions, fresh) | self._sequences
        # A partition with no leader holds up no other.
        led = [p for p in self._unsent if p in topic.partitions and topic.partitions[p].leader]
        await all_of([self._send_to(*group) for group in topic.by_leader(led).items()])
        if self._unsent:
            raise BrokerError(codes.NO_LEADER)

    async def _send_to(self, server: Server, partitions: list[int]) -> None:
        topic, now = self._topic, time.time_ns() // 1_000_000
        connection = await topic.cluster.connection(self._lane, server)
        batches = [(p, wire.encoded(self._unsent[p], self._sequences[p], now)) for p in partitions]
        request = wire.produce(topic.name, batches, int(topic.cluster.request_timeout * 900))
        doubted_before = self._in_doubt.copy()
        self._in_doubt.update(partitions)
        size = sum([len(batch) for _, batch in batches])
        ((_, answers),) = (await connection.ask(request, size=size)).topics
        failure = 0
        for partition, code, offset, *_ in answers:
            if code == 0:
                producer, epoch, number = self._sequences[partition]
                number = (number + len(self._unsent.pop(partition))) % 2**31
                self._sequences[partition] = _Sequence(producer, epoch, number)
                self._results[partition], self._landed_in[partition] = offset, topic.terms
            elif not self._gives_up(partition, code, partition in doubted_before):
                failure = code
        codes.check(failure)

    def _gives_up(self, partition: int, code: int, doubted_before: bool) -> bool:
        if code in codes.NOT_APPENDED and not doubted_before:
            self._in_doubt.discard(partition)
        if code not in (*codes.TOO_LARGE, *codes.SEQUENCE_LOST, *codes.PERMANENT):
            return False
        del self._sequences[partition]
        refusal = BrokerError(code)
        if doubted_before:
            self._results[partition] = OutcomeUnknown(f"Kafka refused a resent batch ({refusal})")
        elif code in codes.TOO_LARGE:
            self._topic.failures += 1  # The limit has changed since we read it.
            self._results[partition] = InvalidInput(
                f"the write is too large for topic {self._topic.name}; "
                "split it, or raise the topic's max.message.bytes"
            )
        elif code in codes.PERMANENT:
            self._results[partition] = self._topic.explained(refusal)
        else:
            return False
        del self._unsent[partition]
        return True
