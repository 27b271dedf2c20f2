"""Waiting for new records: one long poll to each broker, however many topics are followed.

A poll cannot be changed once it is sent. So the next one includes every tail that has room, from
where that tail's records end, even one that is busy folding. A tail that the open poll does not
cover fetches for itself until one does. A partition that fails rests for a moment, and holds up no
other.
"""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Hashable, Iterable
from functools import partial
from math import inf
from typing import TypeVar

from logmem.logs.kafka import codes
from logmem.logs.kafka.cluster import Cluster
from logmem.logs.kafka.codes import BrokerError
from logmem.logs.kafka.fetcher import FETCH_BYTES, Fetched, fetch
from logmem.logs.kafka.topic import TROUBLE, Topic, is_permanent
from logmem.logs.kafka.wire import Server
from logmem.runtime.tasks import keep
from logmem.runtime.timing import Pause, deadline_in, seconds_until
from logmem_projections.fold.projector import Cursors
from logmem_projections.format.events import Batch

_T = TypeVar("_T")

# How long a tail waits before it returns empty. Many tails wait longer, to idle as cheaply as few.
_IDLE_SECONDS = 0.5
_TAILS_PER_WAIT = 4
_LONGEST_POLL = 5.0
_REST_SECONDS = 0.2
TRUST_SECONDS = 3.0

_Asked = dict["KafkaTail", dict[int, int]]


class Poller:
    """A fetch names a partition once, so this takes one tail of each topic."""

    def __init__(self, cluster: Cluster) -> None:
        self.tails: dict[Topic, KafkaTail] = {}
        self._cluster = cluster
        self._polls: dict[tuple[Hashable, Server], tuple[asyncio.Task[None], _Asked]] = {}
        self._turn = 0

    @property
    def idle_seconds(self) -> float:
        return _IDLE_SECONDS * max(len(self.tails) / _TAILS_PER_WAIT, 1)

    def cover(self, tail: "KafkaTail") -> bool:
        """Ask for what follows the tail's offsets. False if a long poll does not do all of that."""
        groups = tail.wanted()
        covered = sum(map(len, groups.values())) == len(tail.offsets)
        for server, offsets in groups.items():
            if (self, server) not in self._polls:
                self._poll(server)
            asked = self._polls[self, server][1].get(tail, {})
            if rest := {p: at for p, at in offsets.items() if asked.get(p, inf) > at}:
                covered = False
                if (tail, server) not in self._polls:
                    self._start(tail, server, {tail: rest})
        return covered

    def remove(self, tail: "KafkaTail") -> None:
        self.tails.pop(tail.topic, None)
        for key in [key for key in self._polls if key[0] is tail or not self.tails]:
            self._polls.pop(key)[0].cancel()
        if not self.tails:
            self._cluster.close_lane(self)

    def _poll(self, server: Server) -> None:
        # A broker fills its answer in the order asked, so each partition takes a turn at the front.
        self._turn += 1
        asked = {}
        for tail in _rotated(list(self.tails.values()), self._turn):
            if tail.has_room() and (offsets := tail.wanted().get(server)):
                asked[tail] = {p: offsets[p] for p in _rotated(list(offsets), self._turn)}
        if asked:
            self._start(self, server, asked)

    def _start(self, owner: Hashable, server: Server, asked: _Asked) -> None:
        task = asyncio.create_task(self._fetch(owner, server, asked), context=contextvars.Context())
        self._polls[owner, server] = keep(task), asked

    async def _fetch(self, owner: Hashable, server: Server, asked: _Asked) -> None:
        lane, wait = (self, min(self.idle_seconds, _LONGEST_POLL)) if owner is self else ("read", 0)
        wanted = {tail.topic: offsets for tail, offsets in asked.items()}
        fetched: Fetched
        try:
            fetched = await fetch(lane, server, wanted, wait)
        except Exception as error:
            fetched = {(topic, p): error for topic, offsets in wanted.items() for p in offsets}
        del self._polls[owner, server]
        for tail, offsets in asked.items():
            if fetched or tail.troubles:
                tail.receive({p: fetched.get((tail.topic, p)) for p in offsets})
        if owner is self and any(tail.is_waiting for tail in self.tails.values()):
            self._poll(server)


class KafkaTail:
    def __init__(
        self, topic: Topic, poller: Poller, ready: Callable[[float], Awaitable[None]]
    ) -> None:
        self.topic = topic
        self.offsets: list[int] = []
        self.is_waiting = False
        # For each partition that is failing: since when, when to try it again, and why.
        self.troubles: dict[int, tuple[float, float, Exception]] = {}
        self._poller = poller
        self._ready = ready
        self._received: list[tuple[Batch, int]] = []
        self._pause = Pause()
        self._is_covered = False
        self._began = 0.0
        poller.tails[topic] = self

    async def next(self, cursors: Cursors) -> list[Batch]:
        if not (batches := self._take(cursors)):
            # Checking early, while idle, keeps the check out of the way of a lone log's callers.
            await self._check(TRUST_SECONDS / 2 if len(self._poller.tails) == 1 else inf)
            if not (batches := self._take(cursors)):
                await self._wait()
                batches = self._take(cursors)
        if batches:
            await self._check(TRUST_SECONDS)
        else:
            self._raise_trouble()
        return batches

    def hurry(self) -> None:
        # The broker answers a long poll as soon as it has records. But the cursors may have moved.
        if not self._is_covered or seconds_until(self._began + _IDLE_SECONDS) < 0:
            self._wake()

    def close(self) -> None:
        self._poller.remove(self)

    def has_room(self) -> bool:
        return sum(len(r.value) for batch, _ in self._received for r in batch.records) < FETCH_BYTES

    def wanted(self) -> dict[Server, dict[int, int]]:
        groups: dict[Server, dict[int, int]] = {}
        for partition, offset in enumerate(self.offsets):
            if partition not in self.troubles or seconds_until(self.troubles[partition][1]) <= 0:
                try:
                    groups.setdefault(self.topic.leader_of(partition), {})[partition] = offset
                except BrokerError as error:
                    self._note(partition, error)
        return groups

    def receive(self, answers: dict[int, Batch | Exception | None]) -> None:
        for partition, found in answers.items():
            if isinstance(found, Exception):
                self._note(partition, found)
            else:
                self.troubles.pop(partition, None)
            if isinstance(found, Batch):
                self._received.append((found, self.topic.terms[partition]))
                if found.start <= self.offsets[partition] < found.end:
                    self.offsets[partition] = found.end
            if found is not None:
                self._wake()

    def _take(self, cursors: Cursors) -> list[Batch]:
        received, self._received, self.offsets = self._received, [], list(cursors)
        batches = []
        for batch, term in received:
            partition = batch.partition
            if term == self.topic.terms[partition] and batch.start <= self.offsets[partition]:
                batches.append(batch)
                self.offsets[partition] = max(self.offsets[partition], batch.end)
        return batches

    async def _check(self, trust: float) -> None:
        deadline = deadline_in(self.topic.cluster.timeout)
        await self.topic.persist(partial(self._ready, trust), deadline)

    async def _wait(self) -> None:
        self._is_covered, self._began = self._poller.cover(self), deadline_in(0)
        self.is_waiting = True
        try:
            await self._pause.wait(self._poller.idle_seconds if self._is_covered else _REST_SECONDS)
        finally:
            self.is_waiting = False

    def _wake(self) -> None:
        self.is_waiting = False
        self._pause.cut_short()

    def _note(self, partition: int, error: Exception) -> None:
        since = self.troubles[partition][0] if partition in self.troubles else deadline_in(0)
        is_throttled = isinstance(error, BrokerError) and error.code == codes.THROTTLED
        # The connection itself waits out a throttle.
        self.troubles[partition] = since, deadline_in(0 if is_throttled else _REST_SECONDS), error
        self.topic.failures += not is_throttled

    def _raise_trouble(self) -> None:
        for since, _, error in self.troubles.values():
            if not isinstance(error, TROUBLE):
                raise error.with_traceback(None)
            if is_permanent(error) or seconds_until(since + self.topic.cluster.timeout) < 0:
                raise self.topic.explained(error)


def _rotated(things: list[_T], turn: int) -> Iterable[_T]:
    first = turn % max(len(things), 1)
    return things[first:] + things[:first]
