"""Where partitions begin and end, and where an earlier leader's records stop."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import Any

from logmem.logs.kafka import codes, wire
from logmem.logs.kafka.cluster import all_of
from logmem.logs.kafka.codes import BrokerError
from logmem.logs.kafka.topic import Topic
from logmem.logs.kafka.wire import Server
from logmem.runtime.worker import settle
from logmem_projections.errors import closed

LATEST = -1
EARLIEST = -2

# For each partition, an error code and an offset.
_Answers = dict[int, tuple[int, int]]


async def list_offsets(topic: Topic, partitions: Sequence[int], which: int) -> list[int]:
    asked = [_ask(topic, server, led, which) for server, led in topic.by_leader(partitions).items()]
    return _offsets_in(await all_of(list(asked)), partitions)


async def epoch_end(topic: Topic, partition: int, epoch: int) -> int | None:
    """The offset after the leader's last record of `epoch` or before. None if it cannot say."""
    if epoch > topic.epoch_of(partition):
        await topic.refresh({partition: epoch})
    if not 0 <= epoch <= topic.epoch_of(partition):
        return None
    request = wire.epoch_end(topic.name, partition, topic.epoch_of(partition), epoch)
    response = await topic.cluster.send("offsets", topic.leader_of(partition), request)
    ((code, _, _, end),) = response.topics[0][1]
    codes.check(code)
    return None if end < 0 else int(end)


class Ends:
    """Concurrent callers share one request to each leader, sent after each of them began."""

    def __init__(self, topic: Topic) -> None:
        self._topic = topic
        self._waiting: dict[Server, list[asyncio.Future[_Answers]]] = {}
        self._askers: dict[Server, asyncio.Task[None]] = {}

    async def of(self, partitions: Sequence[int]) -> list[int]:
        asked = [self._from(server) for server in self._topic.by_leader(partitions)]
        return _offsets_in(await all_of(list(asked)), partitions)

    def close(self) -> list["asyncio.Task[None]"]:
        for asker in self._askers.values():
            asker.cancel()
        for waiting in self._waiting.values():
            _tell(waiting, None, closed())
        return list(self._askers.values())

    def _from(self, server: Server) -> "asyncio.Future[_Answers]":
        answer: asyncio.Future[_Answers] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(server, []).append(answer)
        if server not in self._askers:
            self._askers[server] = asyncio.create_task(self._keep_asking(server))
        return answer

    async def _keep_asking(self, server: Server) -> None:
        topic = self._topic
        try:
            while waiting := self._waiting.pop(server, None):
                led = [p for p, each in topic.partitions.items() if each.leader == server]
                try:
                    _tell(waiting, await _ask(topic, server, led, LATEST))
                except asyncio.CancelledError:
                    _tell(waiting, None, closed())
                    raise
                except Exception as error:
                    _tell(waiting, None, error)
        finally:
            del self._askers[server]


async def _ask(topic: Topic, server: Server, partitions: list[int], which: int) -> _Answers:
    request = wire.list_offsets(topic.name, [(p, topic.epoch_of(p), which) for p in partitions])
    response = await topic.cluster.send("offsets", server, request)
    return {p: (code, offset) for _, found in response.topics for p, code, _, offset, _ in found}


def _offsets_in(answers: list[_Answers], partitions: Iterable[int]) -> list[int]:
    merged = answers[0] if len(answers) == 1 else {p: a[p] for a in answers for p in a}
    offsets = []
    for partition in partitions:
        code, offset = merged.get(partition, (codes.NO_LEADER, 0))
        if code:
            raise BrokerError(code)
        offsets.append(offset)
    return offsets


def _tell(waiting: list["asyncio.Future[Any]"], found: Any, error: Exception | None = None) -> None:
    for answer in waiting:
        settle(answer, found, error)
