"""One simulated run: hosts that call, maintain, crash and come back, and the final reckoning."""

import asyncio
import itertools
import random
import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import logmem
from logmem import admin
from logmem.engine import opening
from logmem.engine.options import Options
from logmem.logs import address
from logmem.runtime.timing import Clock, deadline_in
from logmem_projections.fold import clears, outcomes
from logmem_projections.format import codec
from logmem_projections.format.events import (
    Cited,
    Gap,
    KeyWrite,
    Remembered,
    Restated,
    Revised,
    Scope,
    Scoped,
)
from logmem_projections.query import comparison
from tests.simulation import machine
from tests.simulation.client import KEYS, SCOPES, Client, require, stamps
from tests.simulation.topic import EPOCH, Link, Topic

CALLS = 180
TIMEOUT = 1.0
IN_MEMORY = "/dev/shm" if Path("/dev/shm").is_dir() else None


@dataclass
class Life:
    """One process, from its start to its crash."""

    random: random.Random
    dead: bool = False
    tasks: list = field(default_factory=list)


@dataclass
class Host:
    folder: Path
    skew: float
    cut_off_until: float = 0.0
    life: Life | None = None
    clients: list = field(default_factory=list)


class SkewedClock(Clock):
    """Never gives two events the same time, so that a time names the call that made it."""

    def __init__(self, world, host):
        start = int((EPOCH.timestamp() + host.skew) * 1e9)
        super().__init__(lambda: start + int(deadline_in(0) * 1e9), world.random.randbytes)
        self._taken = world.times_taken

    def stamp(self):
        while (stamp := super().stamp())[0] in self._taken:
            pass
        self._taken.add(stamp[0])
        if (stamped := stamps.get()) is not None:
            stamped.append(stamp[0])
        return stamp


class World:
    def __init__(self, seed, folder):
        self.random = random.Random(seed)
        self.folder = folder
        self.counts = Counter()
        self.numbers = itertools.count()
        self.times_taken = set()
        self.never_written = set()
        self.calls_left = CALLS
        self.failures = []
        # One seed in five has the embedded log's manner: one host, and removal at once.
        embedded = self.random.random() < 0.2
        self.topic = Topic(self.random, self.random.randint(1, 3), embedded)
        hosts = 1 if embedded else self.random.randint(2, 3)
        self.hosts = [Host(folder / str(n), self.random.uniform(-0.5, 0.5)) for n in range(hosts)]

    def token(self):
        return f"<{next(self.numbers)}>"

    def landings(self, stamp):
        """For each partition, where the stamped event first landed."""
        found = {}
        for number, offset, event in self.topic.events:
            if (
                event.time == stamp
                and isinstance(event, Scoped)
                and not isinstance(event, Restated | Cited | Gap)
            ):
                found.setdefault(number, (offset, event))
        return found

    async def run(self):
        loop = asyncio.get_running_loop()
        loop.set_task_factory(self._new_task)
        loop.set_exception_handler(lambda _, context: self.failures.append(context))
        for host in self.hosts:
            self._boot(host)
        while self.calls_left > 0 and not self.failures:
            await asyncio.sleep(self.random.expovariate(12))
            self._disturb(self.random.choice(self.hosts))
            require(deadline_in(0) < 600, "the calls did not finish")
        for host in self.hosts:
            self._crash(host)
        await asyncio.sleep(0.1)
        for failure in self.failures:
            raise failure.get("exception") or AssertionError(failure)
        machine.process.set(Life(self.random))
        await self._reckon()

    def _new_task(self, loop, coroutine, **options):
        task = asyncio.Task(coroutine, loop=loop, **options)
        if life := machine.process.get(None):
            life.tasks.append(task)
        return task

    def _spawn(self, life, coroutine):
        async def reporting():
            try:
                await coroutine
            except Exception as error:
                if not life.dead:
                    self.failures.append({"exception": error})

        context = copy_context()
        context.run(machine.process.set, life)
        task = context.run(asyncio.create_task, reporting())
        task.add_done_callback(lambda _: coroutine.close())
        return task

    async def _open(self, host):
        async def connect(options, source):
            return Link(self.topic, host)

        options = Options(host.folder, address.parse(Link.location), timeout=TIMEOUT)
        engine = await opening.start(options, SkewedClock(self, host), connect)
        return logmem.Memory(engine, Scope("default"))

    def _boot(self, host):
        host.life, host.clients = Life(self.random), []
        for _ in range(self.random.randint(1, 2)):
            self._spawn(host.life, self._serve(host))

    async def _serve(self, host):
        while True:
            with suppress(logmem.Unavailable):
                client = Client(self, await self._open(host))
                break
            await asyncio.sleep(0.1)
        host.clients.append(client)
        await asyncio.gather(*(self._keep_calling(host.life, client) for _ in range(2)))

    async def _keep_calling(self, life, client):
        while self.calls_left > 0:
            await asyncio.sleep(self.random.expovariate(30))
            self.calls_left -= 1
            call = self._spawn(life, client.call())
            if self.topic.chance("cancelled calls", 0.04):
                await asyncio.sleep(self.random.expovariate(200))
                call.cancel()
            await asyncio.wait([call])

    def _disturb(self, host):
        chance = self.topic.chance
        if chance("crashes", 0.1):
            self._crash(host)
            if chance("projections deleted", 0.25):
                shutil.rmtree(host.folder / "projection", ignore_errors=True)
            self._boot(host)
        elif chance("outages", 0.08):
            host.cut_off_until = deadline_in(self.random.expovariate(1.2))
        elif host.clients and chance("replays", 0.1):
            self._spawn(host.life, self._maintain(admin.replay, host))
        elif host.clients and chance("purges", 0.3):
            self._spawn(
                host.life,
                self._maintain(admin.purge, host, trim_history=self.random.choice([None, 0])),
            )
        self.topic.compact(self.random.choice([0, 0, 0.5]))

    async def _maintain(self, operation, host, **options):
        with suppress(logmem.Unavailable):
            await operation(host.clients[0].mem, **options)
            self.counts[f"{operation.__name__}s finished"] += 1

    def _crash(self, host):
        host.life.dead = True
        machine.pull_the_plug(host.folder)
        for task in host.life.tasks:
            task.cancel()

    async def _reckon(self):
        topic = self.topic
        topic.faulty = False
        for number in range(len(topic.partitions)):
            topic.release_delayed(number, all_of_them=True)
        undos = set(itertools.chain.from_iterable(topic.undos))
        revivals = [each for each in topic.revivals if each[0].time not in undos]
        require(not revivals, f"forgetting made a version current: {revivals[:1]}")
        for stamp in self.never_written:
            require(not self.landings(stamp), "a write that was refused is in the log")
        await asyncio.sleep(10)  # Past every ttl, outage and skew.
        for host in self.hosts:
            host.cut_off_until = 0
        # Each replica comes back at a different stage of the cleaner's work.
        replicas = [await self._open(self.hosts[0])]
        await admin.purge(replicas[0])
        newcomers = [Host(self.folder / name, 0) for name in ("early", "late")]
        for host in [newcomers[0], *self.hosts[1:]]:
            topic.compact(0.5)
            replicas.append(await self._open(host))
        for _ in range(3):
            topic.compact()
            purged = await admin.purge(replicas[0])
            if not purged.removed + purged.tombstones:
                break
        topic.compact()
        replicas.append(await self._open(newcomers[1]))
        rows = [await self._rows_checked(mem) for mem in replicas]
        require(all(each == rows[0] for each in rows), "the replicas differ")
        self._check_erased()
        self._check_withdrawals()
        for mem in replicas:
            await mem.close()

    async def _rows_checked(self, mem):
        client = Client(self, mem)
        await client.recall(mem, "fresh")
        for names, key in itertools.product(SCOPES, KEYS):
            await client.fetch(mem.scope(**names), "fresh", key)
        await mem._backend.follower.sweep_clears()
        with mem._backend.follower.database.read() as txn:
            return list(comparison.data_rows(txn))

    def _check_withdrawals(self):
        for number, offset, event in self.topic.events:
            if getattr(event, "cause", None) == "withdrawn":
                ends = list(self.topic.ends())
                ends[number] = offset
                gone = self.topic.withdrawn(ends)
                stands_in = event.intent.startswith("withdrawn-")  # For a revision, in format 2.
                require(
                    stands_in or (number, event.target) in gone, f"{event} has no forgotten source"
                )

    def _check_erased(self):
        for partition in self.topic.partitions:
            model = partition.model
            contents = [memory.content for memory in model.memories.values()]
            for event in (codec.decode(r.value) for _, some in partition.appends for r in some):
                if isinstance(event, Remembered | Revised):
                    require(event.content in contents, f"{event} outlived its purge")
                elif isinstance(event, KeyWrite):
                    require((event.scope, event.key) in model.values, f"{event} outlived its purge")


def simulate(seed):
    """Raises `Violation` if a promise was broken. Returns the world, with its counts."""
    random.seed(seed)
    with (
        tempfile.TemporaryDirectory(dir=IN_MEMORY) as folder,
        machine.simulated_threads(),
        # Small enough that runs this short reach the ends of the bounded records.
        patch.object(outcomes, "WINDOW", 48),
        patch.object(outcomes, "ANSWER_BYTES", 400),
        patch.object(outcomes, "WAITING_SECONDS", 0),
        patch.object(clears, "SLICE_ROWS", 1 + seed % 4),
        asyncio.Runner(loop_factory=machine.VirtualLoop) as runner,
    ):
        world = World(seed, Path(folder))
        try:
            runner.run(world.run())
        finally:
            machine.pull_the_plug(Path(folder))
    world.counts += world.topic.faults
    return world
