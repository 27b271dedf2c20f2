"""A log with every fault that Kafka may have, and the whole truth about what was written to it."""

import asyncio
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from logmem.logs.base import Leaderless
from logmem.runtime.timing import deadline_in, seconds_until
from logmem_projections.errors import OutcomeUnknown, Unavailable
from logmem_projections.format import codec
from logmem_projections.format.events import (
    Batch,
    Cleared,
    Created,
    Forgotten,
    Gap,
    Purging,
    Record,
    Scope,
)
from tests.simulation.machine import process
from tests.support.model import Model, withdrawn

EPOCH = datetime(2030, 1, 1, tzinfo=UTC)
# A request in doubt lands before this many later appends, or never.
LATEST_ARRIVAL = 4


def is_forgetting(event):
    return isinstance(event, Forgotten | Cleared | Gap)


class Partition:
    def __init__(self):
        self.appends = []
        self.end = 0
        self.model = Model()
        # The model after each append, which are the only states that a reader may see.
        self.states = [(0, self.model.frozen())]
        self.delayed = []
        # Below this offset a replica may meet part of a purged life, so its state is unspecified.
        self.murky_until = 0


class Topic:
    def __init__(self, random, partitions, removes_at_once):
        self.random = random
        self.header = Created(random.choice([1, 2, 3, 3, 3, 3]), EPOCH, "simulated", partitions)
        self.removes_at_once = removes_at_once
        self.partitions = [Partition() for _ in range(partitions)]
        self.faulty = True
        self.faults = Counter()
        self.events = []
        self.doomed = []
        # The times of each call that asked for an undo, and the events that revived a version.
        self.undos = []
        self.revivals = []
        self.changed = asyncio.Event()

    def ends(self):
        return tuple(partition.end for partition in self.partitions)

    def withdrawn(self, ends):
        return withdrawn([partition.model for partition in self.partitions], ends)

    def current(self, end, number):
        """The content of each key that has a current version, once one partition reaches `end`."""
        ends = [end if each == number else at for each, at in enumerate(self.ends())]
        gone, found = self.withdrawn(ends), {}
        for p, partition in enumerate(self.partitions):
            here = {offset: gap for (q, offset), gap in gone.items() if q == p}
            by_offset = {m.offset: (name[0], m) for name, m in partition.model.memories.items()}
            for _, content, offset, _ in partition.model.recall(Scope("default"), self.now(), here):
                scope, memory = by_offset[offset]
                found[scope, memory.key] = content if memory.key else None
        return found

    def now(self):
        return EPOCH + timedelta(seconds=deadline_in(0))

    def _check_nothing_revived(self, event, before, after):
        """Only an undo, a ttl or an older format may make an earlier version current."""
        is_excused = getattr(event, "cause", None) == "expired"
        is_undone = getattr(event, "cause", None) == "withdrawn" and not event.gap
        revived = [key for key, content in after.items() if key[1] and before.get(key) != content]
        if revived and self.header.v == 3 and not (is_excused or is_undone):
            self.revivals.append((event, revived))

    def chance(self, fault, odds):
        happens = self.faulty and self.random.random() < odds
        self.faults[fault] += happens
        return happens

    def land(self, number, values):
        partition = self.partitions[number]
        decoded = [codec.decode(value) for value in values]
        self.release_delayed(number, all_of_them=any(isinstance(e, Purging) for e in decoded))
        start = partition.end + self.chance("offset gaps", 0.1) * self.random.randint(1, 3)
        records = [Record(start + n, value, b"key") for n, value in enumerate(values)]
        for record, event in zip(records, decoded, strict=True):
            before = self.current(record.offset, number) if is_forgetting(event) else None
            partition.model.apply(event, record.offset)
            if before is not None:
                self._check_nothing_revived(event, before, self.current(record.offset + 1, number))
            self.events.append((number, record.offset, event))
        partition.end = start + len(values)
        partition.appends.append((partition.end, records))
        partition.states.append((partition.end, partition.model.frozen()))
        self.changed.set()
        self.changed = asyncio.Event()
        return start

    def release_delayed(self, number, *, all_of_them):
        partition = self.partitions[number]
        while partition.delayed and (
            all_of_them or partition.delayed[0][0] <= len(partition.appends)
        ):
            self.land(number, partition.delayed.pop(0)[1])

    def compact(self, share=1.0):
        """The cleaner takes any of the doomed records, in any order."""
        self.random.shuffle(self.doomed)
        for _ in range(round(len(self.doomed) * share)):
            number, offset, marked_at = self.doomed.pop()
            partition = self.partitions[number]
            partition.murky_until = max(partition.murky_until, marked_at)
            for _, records in partition.appends:
                records[:] = [record for record in records if record.offset != offset]
            self.faults["records compacted"] += 1

    def batches(self, offsets):
        found = []
        for number, offset in offsets.items():
            later = [append for append in self.partitions[number].appends if append[0] > offset]
            if later := later[: self.random.choice([1, 3, 1000])]:
                records = [r for _, some in later for r in some if r.offset >= offset]
                found.append(Batch(number, offset, later[-1][0], records))
        return found


class Link(Leaderless):
    """One handle's connection to the topic, which the engine takes as its log."""

    location = "kafka://simulated/topic"
    batch_limit = 2000

    def __init__(self, topic, host):
        self.topic = topic
        self.host = host
        self.header = topic.header
        self.removes_at_once = topic.removes_at_once

    async def append(self, batches, deadline):
        topic, results = self.topic, {}
        try:
            await self._travel(deadline)
        except Unavailable as error:
            return dict.fromkeys(batches, error)
        for number, values in batches.items():
            partition = topic.partitions[number]
            results[number] = OutcomeUnknown("no answer")
            if topic.chance("refused appends", 0.03):
                results[number] = Unavailable("not enough replicas")
            elif topic.chance("delayed appends", 0.04):
                due = len(partition.appends) + topic.random.randint(1, LATEST_ARRIVAL)
                partition.delayed.append((due, values))
            elif not topic.chance("lost requests", 0.03):
                offset = topic.land(number, values)
                if topic.chance("duplicates", 0.04):
                    topic.land(number, values)
                if not topic.chance("lost acknowledgements", 0.07):
                    results[number] = offset
        try:
            await self._travel(deadline)
        except Unavailable:
            return dict.fromkeys(batches, OutcomeUnknown("no answer"))
        return results

    def known_ends(self):
        return None

    async def ends(self, deadline):
        await self._travel(deadline)
        ends = self.topic.ends()
        await self._travel(deadline)
        return ends

    async def read(self, offsets, deadline):
        await self._travel(deadline)
        return self.topic.batches(offsets)

    def tail(self):
        return _Tail(self)

    async def check_removable(self, deadline):
        await self._travel(deadline)

    async def remove(self, records, timeout):
        topic = self.topic
        for number, record in records:
            topic.doomed.append((number, record.offset, topic.partitions[number].end))
            if not self.removes_at_once:
                await asyncio.sleep(0.001)  # A crash may leave only some of them marked.
        if self.removes_at_once:
            topic.compact()

    async def close(self, timeout):
        pass

    async def _travel(self, deadline):
        topic = self.topic
        delay = topic.random.expovariate(300) + topic.chance("long delays", 0.01) * 0.4
        delay += max(seconds_until(self.host.cut_off_until), 0)
        left = seconds_until(deadline)
        await asyncio.sleep(min(delay, left))
        if process.get().dead:
            raise asyncio.CancelledError
        if delay > left:
            raise Unavailable("the broker did not answer")


class _Tail:
    def __init__(self, link):
        self._link = link

    async def next(self, cursors):
        topic = self._link.topic
        if cursors == topic.ends():
            with suppress(TimeoutError):
                async with asyncio.timeout(0.5):
                    await topic.changed.wait()
        return await self._link.read(dict(enumerate(cursors)), deadline_in(1))

    def hurry(self):
        pass

    def close(self):
        pass
