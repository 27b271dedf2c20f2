"""A Kafka topic as a log. Its identity is the first `created` event in partition 0."""

import asyncio
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import count, islice
from typing import Any

from logmem.logs.address import Address
from logmem.logs.base import Appended, new_header
from logmem.logs.kafka import topic
from logmem.logs.kafka.cluster import Cluster, Server, TopicAbsent, all_of
from logmem.logs.kafka.fetcher import EARLIEST, LATEST, fetch, list_offsets
from logmem.logs.kafka.producer import Message, Producer
from logmem.runtime.timing import deadline_in, seconds_until
from logmem.runtime.worker import settle
from logmem_projections.errors import LogmemError, LogMismatch, NotFound, Unavailable
from logmem_projections.fold.projector import Cursors
from logmem_projections.format import codec
from logmem_projections.format.events import Batch, Created, Record
from logmem_projections.format.routing import DEFAULT_PARTITIONS

_BATCH_FRAMING = 128
_POLL_MS = 500
# A re-created topic upsets the long poll. This covers a process that slept through that.
_TRUST_SECONDS = 3.0
_REMOVALS_PER_BATCH = 1000
_WORTH_WAITING_SECONDS = 10


class KafkaLog:
    header: Created
    removes_at_once = False

    def __init__(self, address: Address, security: dict[str, Any], timeout: float) -> None:
        self.location = address.url
        self.batch_limit = codec.MAX_RECORD_BYTES + 1024
        self.cluster = Cluster(address, security, timeout)
        self.timeout = timeout
        self._producer = Producer(self.cluster, self.ready)
        self._key_prefix = os.urandom(12).hex().encode()
        self._key_numbers = count()
        self._checked_at = -_TRUST_SECONDS
        self._upsets_seen = -1
        self._checking = asyncio.Lock()
        self._wanting_ends: list[tuple[asyncio.Future[Cursors], float]] = []
        self._asker: asyncio.Task[None] | None = None

    async def connect(self, *, create: bool, partitions: int | None, deadline: float) -> None:
        self.header = await self.cluster.persist(
            lambda: self._find_or_begin(create, partitions, deadline), deadline
        )
        await self.cluster.persist(self.ready, deadline)

    async def ready(self, trust: float = _TRUST_SECONDS) -> None:
        """After any trouble, and every few seconds, see that this is still the same log."""
        if not self._trusted(trust):
            async with self._checking:
                if not self._trusted(trust):
                    await self._check()

    async def append(self, batches: Mapping[int, list[bytes]], deadline: float) -> Appended:
        keyed = {partition: self._keyed(values) for partition, values in batches.items()}
        return await self._producer.send(keyed, deadline)

    def known_ends(self) -> None:
        return None

    async def ends(self, deadline: float) -> Cursors:
        """Concurrent callers share one request, sent after each of them began."""
        answer: asyncio.Future[Cursors] = asyncio.get_running_loop().create_future()
        self._wanting_ends.append((answer, deadline))
        if self._asker is None:
            self._asker = asyncio.create_task(self._ask_for_ends())
        return await answer

    async def read(self, offsets: Mapping[int, int], deadline: float) -> list[Batch]:
        async def attempt() -> list[Batch]:
            await self.ready()
            fetches = [
                fetch(self.cluster, "read", server, {p: offsets[p] for p in led})
                for server, led in self.cluster.by_leader(offsets).items()
            ]
            return [batch for batches in await all_of(list(fetches)) for batch in batches]

        return await self.cluster.persist(attempt, deadline)

    def tail(self) -> "_Tail":
        return _Tail(self)

    async def check_removable(self, deadline: float) -> None:
        topic.check_compacts(self.cluster.topic, await self._settings(deadline))

    async def remove(self, records: Iterable[tuple[int, Record]], timeout: float) -> None:
        """A null value under a record's key has the broker's cleaner drop that record."""
        producer = Producer(self.cluster, self.ready)
        records = iter(records)
        touched: set[int] = set()
        try:
            while chunk := list(islice(records, _REMOVALS_PER_BATCH)):
                nulls: dict[int, list[Message]] = {}
                for partition, record in chunk:
                    if record.key is not None:
                        nulls.setdefault(partition, []).append((record.key, None))
                _raise_any(await producer.send(nulls, deadline_in(timeout)))
                touched |= nulls.keys()
            # The cleaner sees only closed segments, and only a later write closes one.
            roll = topic.seconds_to_roll(await self._settings(deadline_in(timeout)))
            if touched and roll <= _WORTH_WAITING_SECONDS:
                await asyncio.sleep(roll + 0.01)
                nudges = {partition: [(self._new_key(), None)] for partition in touched}
                _raise_any(await producer.send(nudges, deadline_in(timeout)))
        finally:
            self.cluster.close_lane(producer)

    async def close(self, timeout: float) -> None:
        if self._asker is not None:
            self._asker.cancel()
            await asyncio.wait([self._asker], timeout=timeout)
        self.cluster.close()

    async def _settings(self, deadline: float) -> dict[str, str]:
        return await self.cluster.persist(lambda: topic.settings_of(self.cluster), deadline)

    def _new_key(self) -> bytes:
        return b"%b-%x" % (self._key_prefix, next(self._key_numbers))

    def _keyed(self, values: list[bytes]) -> list[Message]:
        return [(self._new_key(), value) for value in values]

    def _trusted(self, seconds: float) -> bool:
        return self._upsets_seen == self.cluster.upsets and (
            seconds_until(self._checked_at + seconds) > 0
        )

    async def _check(self) -> None:
        began, upsets = deadline_in(0), self.cluster.upsets
        await self.cluster.refresh()
        found = await self._first_header()
        if found is None or found.id != self.header.id:
            raise LogMismatch(
                f"{self.location} is not the log that this folder follows ({self.header.id}): it "
                "is another topic, or was re-created; use a new folder, or delete projection/"
            )
        if upsets != self._upsets_seen:
            settings = await topic.settings_of(self.cluster)
            topic.check_keeps_events(self.cluster.topic, settings)
            allowed = int(settings["max.message.bytes"]) - _BATCH_FRAMING
            self.batch_limit = min(allowed, codec.MAX_RECORD_BYTES + 1024)
        self._checked_at, self._upsets_seen = began, upsets

    async def _first_header(self) -> Created | None:
        """Only records that lost the race to be first, or garbage, can come before it."""
        (server,) = self.cluster.by_leader([0])
        offset = 0
        for _ in range(16):
            try:
                batches = await fetch(self.cluster, "control", server, {0: offset}, max_bytes=1024)
            except LogMismatch:
                # Its head was deleted. A projection past that point can still go on.
                starts = await list_offsets(self.cluster, [0], EARLIEST)
                if starts[0] and hasattr(self, "header"):
                    return self.header
                raise
            if not batches:
                break
            for record in batches[0].records:
                with suppress(codec.Undecodable):
                    if isinstance(event := codec.decode(record.value), Created):
                        return event
            offset = batches[0].end
        return None

    async def _find_or_begin(
        self, create: bool, partitions: int | None, deadline: float
    ) -> Created:
        cluster = self.cluster
        absent = NotFound(
            f"there is no log at {self.location}; check the name, or write to it first"
        )
        try:
            await cluster.refresh()
        except TopicAbsent:
            if not create:
                raise absent from None
            await topic.create(cluster, partitions or DEFAULT_PARTITIONS)
            await cluster.refresh()
        # Ends first: if they show records, the header of a rival creator is there already.
        ends = await list_offsets(cluster, cluster.leaders, LATEST)
        if found := await self._first_header():
            return found
        topic.check_keeps_events(cluster.topic, await topic.settings_of(cluster))
        if any(ends.values()):
            raise LogMismatch(
                f"{self.location} holds records but is not a logmem log; use a new topic"
            )
        if not create:
            raise absent
        first = self._keyed([codec.encode(new_header(min(len(cluster.leaders), 1024)))])
        producer = Producer(cluster, cluster.refresh)
        try:
            await producer.send({0: first}, deadline)
        finally:
            cluster.close_lane(producer)
        if found := await self._first_header():
            return found
        raise Unavailable(f"cannot write to {self.location}; check the topic's ACLs and replicas")

    async def _ask_for_ends(self) -> None:
        waiting: list[tuple[asyncio.Future[Cursors], float]] = []
        try:
            while self._wanting_ends:
                waiting, self._wanting_ends = self._wanting_ends, []
                deadline = min(deadline for _, deadline in waiting)
                try:
                    ends = await self.cluster.persist(self._list_ends, deadline)
                except LogmemError as error:
                    timed_out = seconds_until(deadline) <= 0.001
                    for answer, own in waiting:
                        if timed_out and own > deadline and not answer.done():
                            self._wanting_ends.append((answer, own))
                        else:
                            settle(answer, None, type(error)(*error.args))
                else:
                    for answer, _ in waiting:
                        settle(answer, ends)
        finally:
            self._asker = None
            for answer, _ in waiting + self._wanting_ends:
                if not answer.done():
                    answer.set_exception(Unavailable("this handle was closed; open it again"))

    async def _list_ends(self) -> Cursors:
        await self.ready()
        partitions = range(self.header.partitions)
        ends = await list_offsets(self.cluster, partitions, LATEST)
        return tuple([ends[partition] for partition in partitions])


def _raise_any(results: Appended) -> None:
    for result in results.values():
        if isinstance(result, LogmemError):
            raise Unavailable(f"the purge is unfinished: {result}; run it again")


class _Tail:
    """One long poll for each broker. The others stay open when one of them answers."""

    def __init__(self, log: KafkaLog) -> None:
        self._log = log
        self._polls: dict[Server, asyncio.Task[list[Batch]]] = {}
        self._turn = 0

    async def next(self, cursors: Cursors) -> list[Batch]:
        log = self._log
        return await log.cluster.persist(lambda: self._poll(cursors), deadline_in(log.timeout + 1))

    def hurry(self) -> None:
        pass  # The broker answers a long poll as soon as it has records.

    def close(self) -> None:
        for poll in self._polls.values():
            if not poll.cancel() and not poll.cancelled():
                poll.exception()  # Seen, so that asyncio does not log it.
        self._polls.clear()
        self._log.cluster.close_lane(self)

    async def _poll(self, cursors: Cursors) -> list[Batch]:
        log = self._log
        await log.ready()
        # A broker fills its answer in the order asked, so each partition takes a turn at the front.
        self._turn += 1
        order = [(self._turn + step) % len(cursors) for step in range(len(cursors))]
        fetches = {
            server: fetch(log.cluster, self, server, {p: cursors[p] for p in led}, wait_ms=_POLL_MS)
            for server, led in log.cluster.by_leader(order).items()
            if server not in self._polls
        }
        if len(fetches) == 1 and not self._polls:
            batches = await fetches.popitem()[1]
        else:
            self._polls |= {server: asyncio.create_task(poll) for server, poll in fetches.items()}
            await asyncio.wait(self._polls.values(), return_when=asyncio.FIRST_COMPLETED)
            server = next(server for server, poll in self._polls.items() if poll.done())
            batches = self._polls.pop(server).result()
        # Checking early, while idle, keeps the check out of the way of callers.
        await log.ready(_TRUST_SECONDS if batches else _TRUST_SECONDS / 2)
        return batches
