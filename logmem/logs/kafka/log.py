"""A Kafka topic as a log. Its identity is the first `created` event in partition 0."""

import asyncio
import contextvars
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import count, islice
from typing import Any

from logmem.logs.address import Address
from logmem.logs.base import Appended, OffsetDeleted
from logmem.logs.kafka import creation, fetcher, offsets
from logmem.logs.kafka.cluster import Cluster, all_of
from logmem.logs.kafka.producer import Producer
from logmem.logs.kafka.settings import Settings
from logmem.logs.kafka.tail import TRUST_SECONDS, KafkaTail, Poller
from logmem.logs.kafka.topic import Topic, TopicAbsent
from logmem.logs.kafka.wire import Message
from logmem.runtime.tasks import keep
from logmem.runtime.timing import deadline_in, seconds_until
from logmem_projections.errors import LogmemError, LogMismatch, NotFound, Unavailable, closed
from logmem_projections.fold.projector import Cursors
from logmem_projections.format import codec
from logmem_projections.format.events import Batch, Created, Record
from logmem_projections.format.routing import DEFAULT_PARTITIONS

_BATCH_FRAMING = 128
_REMOVALS_PER_BATCH = 1000
_WORTH_WAITING_SECONDS = 10
# A broker takes one connection's appends in turn, so the logs of one client spread over a few.
_PRODUCE_LANES = 4

logger = logging.getLogger("logmem.kafka")


class Client:
    """What several logs can share: connections, and long polls."""

    def __init__(self, address: Address, security: dict[str, Any], timeout: float) -> None:
        self.cluster = Cluster(address.servers, security, timeout)
        self.lanes = (("produce", number % _PRODUCE_LANES) for number in count())
        self._pollers: list[Poller] = []

    def poller_for(self, topic: Topic) -> Poller:
        if all(topic in poller.tails for poller in self._pollers):
            self._pollers.append(Poller(self.cluster))
        return next(poller for poller in self._pollers if topic not in poller.tails)


class KafkaLog:
    header: Created
    removes_at_once = False

    def __init__(self, client: Client, address: Address, *, owns_client: bool) -> None:
        self.location = address.url
        self.batch_limit = codec.MAX_RECORD_BYTES + 1024
        self.topic = topic = Topic(client.cluster, address)
        self.client = client
        self._owns_client = owns_client
        self._producer = Producer(topic, next(client.lanes), self.ready)
        self._ends = offsets.Ends(topic)
        self._key_prefix = os.urandom(12).hex().encode()
        self._key_numbers = count()
        self._checked_at = -TRUST_SECONDS
        self._checked_id: tuple[int, int] | None = None
        self._failures_seen = -1
        self._checking: asyncio.Task[None] | None = None
        self._is_closed = False

        self.epoch_of = topic.epoch_of
        self.is_receiving = client.cluster.is_receiving

    @property
    def terms(self) -> tuple[int, ...]:
        return self.topic.terms

    def expect(self, header: Created) -> None:
        """Take this for the log's header. It is checked when a broker first answers."""
        self.header = header
        self.topic.terms = (0,) * header.partitions

    async def connect(
        self, new: Callable[[int], Created] | None, partitions: int | None, deadline: float
    ) -> None:
        """With `new`, which makes a header for so many partitions, begin a log if there is none."""
        find = partial(self._find_or_begin, new, partitions, deadline)
        self.expect(await self.topic.persist(find, deadline))
        self._checked_id = self.topic.id
        await self.topic.persist(self.ready, deadline)

    async def ready(self, trust: float = TRUST_SECONDS) -> None:
        """After any trouble, and every few seconds, see that this is still the same log."""
        # A check that is already under way may have begun before the trouble.
        for _ in range(1 if self._checking is None or self._checking.done() else 2):
            if self._is_closed:
                raise closed()
            is_recent = seconds_until(self._checked_at + trust) > 0
            if is_recent and self._failures_seen == self.topic.failures:
                return
            if self._checking is None or self._checking.done():
                check = asyncio.create_task(self._check(), context=contextvars.Context())
                self._checking = keep(check)
            await asyncio.wait([check := self._checking])
            if check.cancelled():
                raise closed()
            check.result()

    async def append(self, batches: Mapping[int, list[bytes]], deadline: float) -> Appended:
        keyed = {partition: self._keyed(values) for partition, values in batches.items()}
        return await self._producer.send(keyed, deadline)

    def known_ends(self) -> None:
        return None

    async def ends(self, deadline: float) -> Cursors:
        return await self.topic.persist(self._list_ends, deadline)

    async def ends_with(self, partition: int, deadline: float) -> Cursors:
        return await self.topic.persist(partial(self._list_ends, partition), deadline)

    async def offsets_since(self, moment: datetime, deadline: float) -> list[int]:
        """In each partition, the first record that was sent at `moment` or later, or -1."""
        every, millis = range(self.header.partitions), int(moment.timestamp() * 1000)

        async def attempt() -> list[int]:
            await self.ready()
            return await offsets.list_offsets(self.topic, every, millis)

        return await self.topic.persist(attempt, deadline)

    async def epoch_end(self, partition: int, epoch: int, deadline: float) -> int | None:
        async def attempt() -> int | None:
            await self.ready()
            return await offsets.epoch_end(self.topic, partition, epoch)

        return await self.topic.persist(attempt, deadline)

    async def read(self, offsets: Mapping[int, int], deadline: float) -> list[Batch]:
        async def attempt() -> list[Batch]:
            await self.ready()
            read = partial(fetcher.read, self.topic, "read", max_bytes=fetcher.FETCH_BYTES)
            fetches = [
                read(server, {p: offsets[p] for p in led})
                for server, led in self.topic.by_leader(offsets).items()
            ]
            return [batch for batches in await all_of(list(fetches)) for batch in batches]

        return await self.topic.persist(attempt, deadline)

    def tail(self) -> KafkaTail:
        return KafkaTail(self.topic, self.client.poller_for(self.topic), self.ready)

    async def settings(self, deadline: float) -> Settings:
        async def attempt() -> Settings:
            await self.topic.refresh()
            return await Settings.of(self.topic)

        return await self.topic.persist(attempt, deadline)

    async def check_removable(self, deadline: float) -> None:
        (await self.settings(deadline)).check_erases()

    async def remove(self, records: Iterable[tuple[int, Record]], timeout: float) -> None:
        """A null value under a record's key has the broker's cleaner drop that record."""
        producer = Producer(self.topic, lane := object(), self.ready)
        records = iter(records)
        touched: set[int] = set()
        most = max(min(_REMOVALS_PER_BATCH, self.batch_limit // 64), 1)
        try:
            while chunk := list(islice(records, most)):
                nulls: dict[int, list[Message]] = {}
                for partition, record in chunk:
                    if record.key is not None:
                        nulls.setdefault(partition, []).append((record.key, None))
                _raise_any(await producer.send(nulls, deadline_in(timeout)))
                touched |= nulls.keys()
            # The cleaner sees only closed segments, and only a later write closes one.
            roll = (await self.settings(deadline_in(timeout))).seconds_to_roll
            if touched and roll <= _WORTH_WAITING_SECONDS:
                await asyncio.sleep(roll + 0.01)
                nudges = {partition: [(self._new_key(), None)] for partition in touched}
                _raise_any(await producer.send(nudges, deadline_in(timeout)))
        finally:
            self.topic.cluster.close_lane(lane)

    async def close(self, timeout: float) -> None:
        self._is_closed = True
        tasks = self._ends.close()
        if self._checking is not None and self._checking.cancel():
            tasks.append(self._checking)
        self.topic.close()
        if self._owns_client:
            self.topic.cluster.close()
        if tasks:
            await asyncio.wait(tasks, timeout=timeout)

    def _new_key(self) -> bytes:
        return b"%b-%x" % (self._key_prefix, next(self._key_numbers))

    def _keyed(self, values: list[bytes]) -> list[Message]:
        return [(self._new_key(), value) for value in values]

    async def _list_ends(self, needed: int | None = None) -> Cursors:
        await self.ready()
        every, known = range(self.header.partitions), self.topic.partitions
        asked = [p for p in every if needed in (None, p) or p not in known or known[p].leader]
        ends = await self._ends.of(asked)
        if len(asked) < len(every):
            found = dict(zip(asked, ends, strict=True))
            ends = [found.get(partition, -1) for partition in every]
        return tuple(ends)

    async def _check(self) -> None:
        topic = self.topic
        began, failures = deadline_in(0), topic.failures
        await topic.refresh()
        if topic.id is None or topic.id != self._checked_id:
            seen, found = topic.id, await self._first_header()
            if found is None or found.id != self.header.id:
                raise LogMismatch(
                    f"{self.location} is not the log that this folder follows ({self.header.id}): "
                    "it is another topic, or was re-created; use a new folder, or delete "
                    "projection/"
                )
            self._checked_id = seen
        if failures != self._failures_seen:
            settings = await Settings.of(topic)
            settings.check_keeps_events()
            allowed = settings.message_bytes - _BATCH_FRAMING
            self.batch_limit = min(allowed, codec.MAX_RECORD_BYTES + 1024)
            # A lone broker can do no better, which `doctor` says.
            is_first = self._failures_seen < 0 and self.header.shard is None
            if is_first and len(topic.cluster.brokers) > 1 and (weak := settings.weakness()):
                logger.warning("%s, so one broker's loss may lose writes; %s", *weak)
        self._checked_at, self._failures_seen = began, failures

    async def _first_header(self) -> Created | None:
        """Only records that lost the race to be first, or garbage, can come before it."""
        topic, offset = self.topic, 0
        for _ in range(16):
            try:
                batches = await fetcher.read(topic, "read", topic.leader_of(0), {0: offset}, 1024)
            except OffsetDeleted:
                if hasattr(self, "header"):
                    return self.header  # A projection past that point can still go on.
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
        self, new: Callable[[int], Created] | None, partitions: int | None, deadline: float
    ) -> Created:
        topic = self.topic
        absent = NotFound(
            f"there is no log at {self.location}; check the name, or write to it first"
        )
        try:
            await topic.refresh()
        except TopicAbsent:
            if new is None:
                raise absent from None
            await creation.create(topic, partitions or DEFAULT_PARTITIONS)
            await topic.refresh()
        if found := await self._first_header():
            return found
        # Ends first: if they show records, the header of a rival creator is there already.
        ends = await offsets.list_offsets(topic, list(topic.partitions), offsets.LATEST)
        if found := await self._first_header():
            return found
        (await Settings.of(topic)).check_keeps_events()
        if any(ends):
            raise LogMismatch(
                f"{self.location} holds records but is not a logmem log; use a new topic"
            )
        if new is None:
            raise absent
        first = self._keyed([codec.encode(new(min(len(topic.partitions), 1024)))])
        producer = Producer(topic, next(self.client.lanes), topic.refresh)
        outcome = (await producer.send({0: first}, deadline))[0]
        if found := await self._first_header():
            return found
        raise Unavailable(f"cannot begin the log at {self.location}: {outcome}")


def _raise_any(results: Appended) -> None:
    for result in results.values():
        if isinstance(result, LogmemError):
            raise Unavailable(f"the purge is unfinished: {result}; run it again")
