"""The shards that this handle has open. Each is opened on first use, and folds its own topic."""

import asyncio
import contextvars
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar
from weakref import WeakSet

from logmem.engine import opening
from logmem.engine.backend import Stats
from logmem.engine.engine import Engine
from logmem.engine.erasure import Purged
from logmem.engine.options import Options, Progress
from logmem.runtime.tasks import keep, on_own_thread
from logmem.runtime.timing import deadline_in, seconds_until
from logmem.shards import losses, starting, topics
from logmem.shards.control import CONTROL
from logmem.shards.folders import Folders
from logmem.shards.purging import Purging
from logmem.shards.shard_set import ShardSet
from logmem_projections.errors import LogMismatch, Unavailable, closed
from logmem_projections.fold.marks import Mark
from logmem_projections.fold.projector import Cursors

_T = TypeVar("_T")

# Under a disk budget only so many shards open at once, so that a read of every shard never has
# them all on the disk together.
_OPENED_AT_ONCE = 2
_IDLE_CHECK_SECONDS = 0.01

logger = logging.getLogger("logmem.shards")


class CachedShard:
    """A shard that is open or opening. `engine` is set once the shard has caught up."""

    opening: "asyncio.Task[None]"

    def __init__(self) -> None:
        self.engine: Engine | None = None
        self.calls = 0
        self.borrowers = 0
        # One object for each stream, job or unfinished write that needs it to stay.
        self.pins: WeakSet[Pin] = WeakSet()
        self.last_use = 0
        self.folded: tuple[int, int] | None = None
        self.closing = AsyncExitStack()

    @property
    def is_idle(self) -> bool:
        return not self.calls and not self.pins and self.opening.done()


class Pin:
    def __init__(self, held: CachedShard) -> None:
        held.pins.add(self)


class ShardCache(ShardSet):
    def __init__(self, control: Engine) -> None:
        super().__init__(control)
        self.folders = Folders(control.folder.projection)
        self.purging = Purging(self, self.folders)
        # The shards that a daemon or a group keeps open, which no disk budget drops.
        self.kept: set[int] = set()
        # A blocking function that may fill a shard's new folder from a snapshot.
        self.seed: Callable[[int, Path], None] | None = None
        self._held: dict[int, CachedShard] = {}
        self._leaving: dict[int, asyncio.Task[bool]] = {}
        # How far this handle had read or written each shard that it has closed.
        self._seen: dict[int, Cursors] = {}
        # Shards whose topic has lost records. This folder may hold the only copy, so it stays.
        self.last_copies: set[int] = set()
        self._budgeting = asyncio.Lock()
        self._uses = count(1)
        self._budget = control.options.disk_budget
        self._turns = nullcontext() if self._budget is None else asyncio.Semaphore(_OPENED_AT_ONCE)
        self._earlier = Stats(0, 0, 0, 0, 0, None)

    def engines(self) -> dict[int, Engine]:
        """The engines of the shards that are open and have caught up."""
        return {n: held.engine for n, held in sorted(self._held.items()) if held.engine}

    def with_users_data(self) -> dict[int, Engine]:
        return self.engines()

    async def purge(
        self, number: int, engine: Engine, age: timedelta | None, progress: Progress | None
    ) -> Purged:
        return await self.purging.purge(number, engine, age, progress)

    def is_warm(self, number: int) -> bool:
        return number in self._held and self._held[number].engine is not None

    def is_borrowed(self, number: int) -> bool:
        return number in self._held and self._held[number].borrowers > 0

    async def stored(self) -> list[int]:
        return await self.control.worker.run(self.folders.stored)

    def use(self, number: int) -> CachedShard:
        """Mark the shard as just used, and begin to open it if it is not open."""
        held = self._hold(number)
        held.last_use = next(self._uses)
        return held

    async def engine_of(self, number: int, held: CachedShard, deadline: float | None) -> Engine:
        """Wait for the shard to open.

        With no deadline, wait for as long as its fold makes progress.
        """
        if held.engine is None:
            timeout = None if deadline is None else seconds_until(deadline)
            await asyncio.wait([held.opening], timeout=timeout)
        if held.engine is not None:
            return held.engine
        if not held.opening.done():
            raise _not_open_yet(number, held.folded)
        raise closed() if held.opening.cancelled() else held.opening.exception() or closed()

    @contextmanager
    def visited(self, number: int) -> Iterator[Engine]:
        held = self._held[number]
        assert held.engine is not None
        held.calls += 1
        try:
            yield held.engine
        finally:
            held.calls -= 1

    @asynccontextmanager
    async def pinned(self, number: int) -> AsyncIterator[Engine]:
        """A group still drops a pinned shard that it places elsewhere: a stream may never end."""
        if number == CONTROL:
            yield self.control
            return
        pin = Pin(held := self.use(number))
        try:
            yield await self.engine_of(number, held, None)
        finally:
            held.pins.discard(pin)

    @asynccontextmanager
    async def borrowed(self, number: int) -> AsyncIterator[Engine]:
        """Neither a disk budget nor a group drops a borrowed shard."""
        if number == CONTROL:
            yield self.control
            return
        was_stored = number in await self.stored()
        was_open = number in self._held
        pin = Pin(held := self._hold(number))
        held.borrowers += 1
        try:
            yield await self.engine_of(number, held, None)
        finally:
            held.pins.discard(pin)
            held.borrowers -= 1
            is_wanted = was_open or held.last_use or held.pins or number in self.kept
            if not is_wanted and not self.control.lifecycle.is_closed:
                await self._let_go(number, None if was_stored else [])

    @asynccontextmanager
    async def glanced_at(self, number: int) -> AsyncIterator[Engine]:
        if number == CONTROL or self.is_warm(number):
            async with self.borrowed(number) as engine:
                yield engine
        else:
            async with self._unfolded(number) as engine:
                yield engine

    @asynccontextmanager
    async def _unfolded(self, number: int) -> AsyncIterator[Engine]:
        async with AsyncExitStack() as stack:
            stack.callback(
                (await self.control.worker.run(partial(self.folders.claim, number))).close
            )
            options = replace(
                self._options(number), fold=False, consistency="local", on_divergence="salvage"
            )
            if number not in await self.stored():
                options = replace(options, path=Path(stack.enter_context(TemporaryDirectory())))
            connect = partial(topics.connect, self.control, number)
            engine = await opening.start(options, self.control.clock, connect)
            stack.push_async_callback(engine.close)
            yield engine

    async def drop(self, number: int, *, leaves_marks: bool) -> bool:
        """Close a shard and delete its folder, unless it may be a last copy. True if it went."""
        before = self._use_of(number)
        try:
            if number in self.last_copies:
                return False
            if self.is_warm(number):
                with self.visited(number) as engine:
                    marks = await losses.confirmed_marks(engine)
            else:
                async with self._unfolded(number) as engine:
                    marks = await losses.confirmed_marks(engine)
        except LogMismatch as error:
            logger.warning("shard %d is not dropped: %s", number, error)
            self.last_copies.add(number)
            return False
        except Unavailable as error:
            logger.debug("shard %d is not dropped yet: %s", number, error)
            return False
        if self._use_of(number) != before or number in self.kept or self.is_borrowed(number):
            return False
        return await self._let_go(number, marks if leaves_marks else [])

    async def keep_to_budget(self) -> None:
        """Drop idle shards, those used longest ago first. The one used last always stays."""
        if self._budget is None:
            return
        async with self._budgeting:
            sizes = await self.control.worker.run(self.folders.sizes)
            excess = sum(sizes.values()) - self._budget
            for number in sorted(sizes, key=self._use_of)[:-1]:
                is_idle = number not in self._held or self._held[number].is_idle
                if excess > 0 and is_idle and number not in self.kept:
                    excess -= sizes[number] * await self.drop(number, leaves_marks=True)

    def stats(self) -> Stats:
        total = self._earlier
        for engine in (self.control, *self.engines().values()):
            total = _added(total, engine.stats())
        return total

    async def close(self) -> None:
        """Calls that wait for a shard to open are under way too, so they get their time."""
        if awaited := [h.opening for h in self._held.values() if h.calls and h.engine is None]:
            await asyncio.wait(awaited, timeout=self.control.timeout / 2)
            await asyncio.sleep(_IDLE_CHECK_SECONDS)
        releases = [self._let_go(number, None) for number in self._held]
        await asyncio.gather(*releases, *self._leaving.values(), return_exceptions=True)

    def _use_of(self, number: int) -> int:
        return self._held[number].last_use if number in self._held else 0

    def _hold(self, number: int) -> CachedShard:
        if (held := self._held.get(number)) is None:
            self.control.lifecycle.check_usable()
            held = self._held[number] = CachedShard()
            held.opening = _in_background(self._open(number, held, self._leaving.get(number)))
        return held

    def _options(self, number: int) -> Options:
        options = self.control.options
        assert options.address is not None
        path, address = self.folders.path_of(number), options.address.of_shard(number)
        return replace(
            options, path=path, address=address, is_shard=True, shards=None, progress=None
        )

    async def _open(
        self, number: int, held: CachedShard, leaving: "asyncio.Task[bool] | None"
    ) -> None:
        try:
            if leaving is not None:
                await asyncio.wait([leaving])
            async with self._turns:
                engine = await self._caught_up(number, held)
                if engine.follower.folded:
                    await self.keep_to_budget()
            held.engine = engine
            self.last_copies.discard(number)
        except BaseException:
            if self._held.get(number) is held:
                del self._held[number]  # The next call tries again.
            await held.closing.aclose()
            raise

    async def _caught_up(self, number: int, held: CachedShard) -> Engine:
        control, path = self.control, self.folders.path_of(number)
        claim = await control.worker.run(partial(self.folders.claim, number))
        held.closing.callback(claim.close)
        if self.seed is not None and not (path / "projection").exists():
            await on_own_thread(partial(self.seed, number, path))

        def progress(done: int, total: int) -> None:
            held.folded = done, total

        options, seen = replace(self._options(number), progress=progress), self._seen.get(number)
        return await starting.started(control, self.folders, number, options, seen, held.closing)

    async def _let_go(self, number: int, marks: list[Mark] | None) -> bool:
        """Close a shard. Unless `marks` is None, also delete its folder, and say if that went."""
        earlier, held = self._leaving.get(number), self._held.pop(number, None)
        task = self._leaving[number] = _in_background(self._release(number, held, earlier, marks))
        return await asyncio.shield(task)

    async def _release(
        self,
        number: int,
        held: CachedShard | None,
        earlier: "asyncio.Task[bool] | None",
        marks: list[Mark] | None,
    ) -> bool:
        if earlier is not None:
            await asyncio.wait([earlier])
        if held is not None:
            held.opening.cancel()
            await asyncio.wait([held.opening])
            deadline = deadline_in(0 if self.control.lifecycle.is_closed else self.control.timeout)
            while held.calls and seconds_until(deadline) > 0:
                await asyncio.sleep(_IDLE_CHECK_SECONDS)
            await held.closing.aclose()
            if engine := held.engine:
                reached = map(max, engine.follower.cursors, engine.appender.acknowledged)
                self._seen[number], last = tuple(reached), engine.stats()
                last.queued_bytes, last.following_error = 0, None
                self._earlier = _added(self._earlier, last)
        drop = partial(self.folders.drop, number, marks or [])
        return marks is not None and await self.control.worker.run(drop)


def _in_background(work: Coroutine[Any, Any, _T]) -> "asyncio.Task[_T]":
    """Start a task in a context of its own, so that it inherits no caller's deadline."""
    return keep(asyncio.create_task(work, name="logmem-shard", context=contextvars.Context()))


def _added(one: Stats, other: Stats) -> Stats:
    return Stats(
        one.appended + other.appended,
        one.commits + other.commits,
        one.folded + other.folded,
        one.reads + other.reads,
        one.queued_bytes + other.queued_bytes,
        one.following_error or other.following_error,
    )


def _not_open_yet(number: int, folded: tuple[int, int] | None) -> Unavailable:
    if folded is None:
        return Unavailable(
            f"shard {number} did not open in time; check that the brokers are up, or raise timeout="
        )
    return Unavailable(
        f"shard {number} is still being folded ({folded[0]:,} of {folded[1]:,} offsets), and that "
        "goes on; try again, or raise timeout="
    )
