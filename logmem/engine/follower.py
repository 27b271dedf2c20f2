"""Keeps one projection caught up with the log, and wakes whoever waits for it to get somewhere.

Its task reads batches from the log's tail and folds them: small ones on the event loop, and the
rest on its thread. A caller who waits for this handle's own writes folds them at once, from the
appender's copy. Any process on the folder may fold the same batches, and the projector applies
only what is past its cursors, so each event takes effect exactly once. A follower that finds
others folding backs off. One that meets damage empties the projection and folds the log again.
One whose log has lost what it folded hands over to recovery.py.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from logmem.engine.append_cache import AppendCache
from logmem.engine.divergence import Divergence
from logmem.engine.options import OnDivergence, Progress
from logmem.engine.recovery import Recovery
from logmem.engine.skips import Skips
from logmem.logs.base import Log, Tail
from logmem.runtime.tasks import keep
from logmem.runtime.timing import Pause, deadline_in, seconds_until
from logmem.runtime.worker import Worker, settle
from logmem_projections.errors import Damaged, LogmemError, Unavailable, closed
from logmem_projections.fold import clears
from logmem_projections.fold.horizon import Outlived
from logmem_projections.fold.projector import Cursors, Projector, reached
from logmem_projections.format.events import Batch
from logmem_projections.storage.database import Database
from logmem_projections.storage.files import STORAGE_ERRORS, DiskFull, explained
from logmem_projections.storage.generation import Generation
from logmem_projections.storage.locks import Busy
from logmem_projections.storage.scans import Masked

# Batches up to this size are folded on the event loop, since a hop to a thread costs more.
_INLINE_RECORDS = 512
_INLINE_BYTES = 256 * 1024
# A handle that is writing, with nobody waiting, lets events gather: a large fold costs less each.
_GATHER_SECONDS = 0.05
_SLOW_SECONDS = 0.01
# Whoever holds the lock is probably folding the same records, so look again soon.
_LOCK_TIMEOUT = 0.02
_LONGEST_BACKOFF = 0.2
_RETRY_SECONDS = 0.5

logger = logging.getLogger("logmem.follower")


class Follower:
    """Keeps one projection up with the log.

    With `folds` off, it only watches the cursors that another process moves.
    """

    def __init__(
        self,
        projector: Projector,
        database: Database,
        log: Log,
        *,
        folds: bool,
        timeout: float,
        on_divergence: OnDivergence,
    ) -> None:
        self.projector = projector
        self.database = database
        self.cursors: Cursors = (0,) * log.header.partitions
        self.folded = 0
        # The batches that were read last. Watches take them from here, and need not read them
        # again.
        self.latest: list[Batch] = []
        self.error: LogmemError | None = None
        self.skips = Skips(log, timeout)
        self.generation = database.live
        self.divergence = Divergence(log, projector, self._checked)
        self._worker = Worker("logmem-fold")
        self.recovery = Recovery(database, self._worker, timeout, on_divergence, folds)
        self._partitions = range(log.header.partitions)
        self._log = log
        self._folds = folds
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._waiters: dict[asyncio.Future[None], Cursors] = {}
        self._slow = self._writing = self._unswept = False
        self._watchers = 0
        self._backoff = 0.0
        self._own_appends = AppendCache()
        self._changed = asyncio.Event()
        self._pause = Pause()
        self._tail: Tail = log.tail() if folds else _IdleTail()
        self._began_in: Generation | None = None
        self._sweeping: asyncio.Task[None] | None = None
        self._task = self._loop.create_task(self._run(), name="logmem-follow")

    def refresh_cursors(self) -> Cursors:
        """Read the cursors, which any process may have moved."""
        try:
            with self.database.read() as txn:
                cursors, self._unswept = self.projector.cursors(txn), isinstance(txn, Masked)
        except STORAGE_ERRORS as error:
            raise explained(error, self.database.folder) from None
        if self.generation is not self.database.live:
            self._switched()
        self._moved(cursors)
        return cursors

    async def confirm(self, deadline: float, partitions: Sequence[int] | None = None) -> None:
        """Return once the log is known to hold all that was folded, of these partitions or all."""
        while self.recovery.loss is not None or not self.divergence.is_checked(partitions):
            if self._task.done():
                raise closed()
            self.refresh_cursors()
            wanted = self._partitions if partitions is None or self.recovery.loss else partitions
            await self.divergence.wait(wanted, deadline)
            if self.recovery.loss is not None and self.divergence.is_checked():
                if not self.recovery.rebuilds or seconds_until(deadline) <= 0:
                    raise self.recovery.refusal()
                await asyncio.sleep(_LOCK_TIMEOUT)

    async def reach(self, target: Cursors, deadline: float) -> None:
        if self._task.done():
            raise closed()
        if self.recovery.loss is not None or self.divergence.written_unchecked:
            await self.confirm(
                deadline, [p for p in self.divergence.written_unchecked if target[p]]
            )
        if not reached(self.cursors, target) and (own := self._own_appends.take(self.cursors)):
            self._fold_if_quick(own)
        if reached(self.cursors, target):
            return
        waiter = self._loop.create_future()
        self._waiters[waiter] = target
        self._tail.hurry()
        self._pause.cut_short()
        timer = self._loop.call_at(deadline, self._give_up, waiter)
        try:
            await waiter
        finally:
            timer.cancel()
            del self._waiters[waiter]

    async def catch_up(self, progress: Progress | None) -> None:
        """Reach the log's end, however long that takes, for as long as the cursors keep moving."""
        ends = await self._log.ends(deadline_in(self._timeout))
        while True:
            try:
                await self.confirm(deadline_in(self._timeout))
                break
            except Unavailable:
                if not self._log.is_receiving():
                    raise
        begun = self.refresh_cursors()
        if not self._folds:
            return
        total = sum(ends) - sum(map(min, begun, ends))
        cursors, moved_at = begun, deadline_in(0)
        while not reached(cursors, ends):
            try:
                await self.reach(ends, deadline_in(min(self._timeout, 0.2)))
            except DiskFull:
                raise
            except Unavailable:
                if self._log.is_receiving() and self.error is None:
                    moved_at = deadline_in(0)
                folding = self.database.write_lock.in_process.locked() and self.error is None
                idle = self.cursors == cursors and not folding
                if self._task.done() or (idle and seconds_until(moved_at + self._timeout) <= 0):
                    raise
            if self.cursors != cursors:
                cursors, moved_at = self.cursors, deadline_in(0)
            if progress is not None:
                progress(total - sum(ends) + sum(map(min, cursors, ends)), total)

    async def sweep_clears(self) -> None:
        """Drop the rows of large clears. Between slices, other folds get the lock and the CPU."""
        sweep = partial(self.database.write, partial(clears.sweep, most=clears.SLICE_ROWS), 0)
        while True:
            began = self._loop.time()
            try:
                if not await self._worker.run(sweep):
                    return
                await asyncio.sleep(self._loop.time() - began)
            except Busy:
                await asyncio.sleep(_LOCK_TIMEOUT)

    async def wait_for_change(self, deadline: float) -> None:
        self._watchers += 1
        self._pause.cut_short()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    self._changed.clear()
                    await self._changed.wait()
        finally:
            self._watchers -= 1

    def offer(self, partition: int, start: int, values: list[bytes]) -> None:
        """Accept a batch that this handle has just appended, so that it need not be read back."""
        self._writing = True
        if self._watchers:
            self._tail.hurry()
        if self.divergence.note_write(partition, start, values) and self._folds:
            self._own_appends.add(partition, start, values, self._log.epoch_of(partition))

    async def _fold(self, batches: Sequence[Batch]) -> None:
        try:
            if not self._fold_if_quick(batches):
                apply = partial(self._worker.run, partial(self._apply, batches, _LOCK_TIMEOUT))
                self._moved(await self.skips.obeyed(self.projector, apply))
        except Damaged as error:
            await self.start_over(str(error) if isinstance(error, Outlived) else "it is damaged")
            raise Unavailable(f"{self.database.folder} is being rebuilt") from None

    def _fold_if_quick(self, batches: Sequence[Batch]) -> bool:
        """Fold on the event loop, if that is short and the lock is free."""
        if self._slow or not _is_small(batches):
            return False
        try:
            self._moved(self._apply(batches, 0))
        except LogmemError:
            return False  # The fold's thread will meet this error too, and handles it.
        return True

    async def start_over(self, why: str = "it is damaged") -> None:
        damaged = self.database.live
        logger.warning("%s will be rebuilt from the log: %s", self.database.folder, why)
        await self._worker.run(lambda: self.database.start_over(damaged, self._timeout))
        self.refresh_cursors()

    async def close(self) -> None:
        tasks = [task for task in (self._task, self._sweeping) if task is not None]
        for task in tasks:
            task.cancel()
        await asyncio.wait([*tasks, *self.divergence.cancel()])
        self._tail.close()
        self._changed.set()
        self._fail_waiters(closed())
        if self.recovery.loss is not None and self.generation is self.database.live:
            # If the loss cannot be stored, the next opening finds it again.
            with suppress(LogmemError, *STORAGE_ERRORS):
                await self.recovery.store_loss()
        await self._worker.close()

    async def _run(self) -> None:
        while True:
            try:
                await self._step()
                self.error = None
            except Busy as error:
                self.error = error
                self._back_off()
            except Exception as raised:
                self._failed(raised)
                await self._pause.wait(_RETRY_SECONDS)

    async def _step(self) -> None:
        if self._writing and not self._waiters and not self._watchers:
            self._writing = False
            await self._pause.wait(_GATHER_SECONDS)
            if own := self._own_appends.take(self.cursors):
                await self._fold(own)
        elif self._backoff and not self._watchers and (self.error or not self._waiters):
            await self._pause.wait(self._backoff)
        try:
            cursors = self.refresh_cursors()
        except Damaged:
            await self.start_over()
            return
        if not self.divergence.is_checked():
            self.divergence.begin(self._partitions)
        if self.recovery.is_due:
            await self._recover()
            return
        if self._folds and not any(cursors) and self._began_in is not self.database.live:
            live, ends = self.database.live, await self._log.ends(deadline_in(self._timeout))
            await self._worker.run(partial(self.projector.note_beginning, ends, self._timeout))
            self._began_in = live
        if self._folds and self._unswept and (self._sweeping is None or self._sweeping.done()):
            self._sweeping = keep(self._loop.create_task(self.sweep_clears(), name="logmem-clear"))
        if not all(waiter.done() for waiter in self._waiters):
            self._tail.hurry()
        terms, batches = self._log.terms, await self._tail.next(cursors)
        is_checked = terms == self._log.terms == self.divergence.checked
        if batches and (self.recovery.loss or not is_checked):
            batches = await self._checked_of(batches, terms)
        self.latest = batches if self._watchers else []
        if batches and not self._has_news(batches):
            self._back_off()
        elif batches:
            await self._fold(batches)

    async def _checked_of(self, batches: list[Batch], terms: tuple[int, ...]) -> list[Batch]:
        """Keep the batches of partitions that have been checked. The rest are read again later."""
        with suppress(Unavailable):
            touched = {batch.partition for batch in batches}
            await self.divergence.wait(touched, deadline_in(_GATHER_SECONDS))
        now, checked = self._log.terms, self.divergence.checked
        passed = {p for p in self._partitions if terms[p] == now[p] == checked[p]}
        return [] if self.recovery.loss else [each for each in batches if each.partition in passed]

    def _checked(self) -> None:
        if self.divergence.losses:
            self.recovery.loss = self.divergence.describe()
            self.recovery.on_loss()
            self._tail.hurry()
        elif self.divergence.is_checked():
            self.recovery.loss = None
        self._pause.cut_short()

    async def _recover(self) -> None:
        live = self.database.live
        if self.recovery.loss is not None:
            await self.divergence.wait(self._partitions, deadline_in(self._timeout))
        if await self.recovery.carry_out(live):
            self.refresh_cursors()

    def _switched(self) -> None:
        self.generation = self.database.live
        if self.recovery.is_ended_by(self.generation):
            self._own_appends, self.latest = AppendCache(), []
            self._fail_waiters(Unavailable("the log has lost writes; try again"))
            self.recovery.end(self.divergence.start_again())

    def _back_off(self) -> None:
        """Wait while another process folds.

        If many processes kept trying, none would make progress.
        """
        self._backoff = min(self._backoff * 2 + 0.001, _LONGEST_BACKOFF)

    def _has_news(self, batches: Sequence[Batch]) -> bool:
        cursors = self.refresh_cursors()
        return any(batch.start <= cursors[batch.partition] < batch.end for batch in batches)

    def _apply(self, batches: Sequence[Batch], lock_timeout: float) -> Cursors:
        began = self._loop.time()
        cursors = self.projector.apply(batches, lock_timeout)
        # A small batch can be slow too, if it patches a huge value. Only timing reveals that.
        self._slow = self._loop.time() - began > _SLOW_SECONDS
        self._backoff = 0.0
        self.folded += sum([len(batch.records) for batch in batches])
        return cursors

    def _moved(self, cursors: Cursors) -> None:
        if cursors != self.cursors:
            self.cursors = cursors
            self._changed.set()
            for waiter, target in self._waiters.items():
                if reached(cursors, target):
                    settle(waiter, None)

    def _failed(self, raised: Exception) -> None:
        error = raised if isinstance(raised, LogmemError) else LogmemError(repr(raised))
        if str(error) != str(self.error):
            name = self.database.folder.name
            logger.warning("cannot fold into %s: %s", name, error, exc_info=error is not raised)
        self.error = error
        # Waiting cures neither a fault nor a full disk. The next waiter prompts another attempt.
        if isinstance(error, DiskFull) or not isinstance(error, Unavailable):
            with suppress(LogmemError):
                self.refresh_cursors()  # Waiters whose target lies before the fault can go on.
            self._fail_waiters(error)

    def _fail_waiters(self, error: LogmemError) -> None:
        for waiter in self._waiters:
            settle(waiter, None, type(error)(*error.args))

    def _give_up(self, waiter: "asyncio.Future[None]") -> None:
        if not self._folds:
            cause = (
                "fold=False leaves folding to the daemon; check that one of this version runs here"
            )
            if self._log.header.shard is not None:
                cause += ", with no --disk-budget or --group"
        else:
            cause = str(self.error or "it is still folding; try again, or raise timeout=")
        settle(waiter, None, Unavailable(f"the projection did not catch up in time: {cause}"))


def _is_small(batches: Sequence[Batch]) -> bool:
    if sum([len(batch.records) for batch in batches]) > _INLINE_RECORDS:
        return False
    values = [record.value for batch in batches for record in batch.records]
    # One `cleared` event drops a whole slice of rows.
    return sum(map(len, values)) <= _INLINE_BYTES and b'"cleared"' not in b"".join(values)


class _IdleTail:
    """A tail that reads nothing, and returns sooner while someone is waiting."""

    def __init__(self) -> None:
        self._pause = Pause()
        self._hurried = False

    async def next(self, cursors: Cursors) -> list[Batch]:
        hurried, self._hurried = self._hurried, False
        await (asyncio.sleep(0.001) if hurried else self._pause.wait(_RETRY_SECONDS))
        return []

    def hurry(self) -> None:
        self._hurried = True
        self._pause.cut_short()

    def close(self) -> None:
        pass
