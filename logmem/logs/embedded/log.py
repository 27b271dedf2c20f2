"""The embedded log: partitions and offsets as in Kafka, in files that are synced at each commit."""

import asyncio
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from logmem.logs.base import Appended, Leaderless, new_header
from logmem.logs.embedded import segments
from logmem.logs.embedded.files import READ_BYTES, LogFiles
from logmem.runtime.tasks import on_own_thread, until_stopped
from logmem.runtime.timing import Pause, seconds_until
from logmem.runtime.worker import Worker, settle
from logmem_projections.errors import (
    Corrupt,
    InvalidInput,
    LogmemError,
    OutcomeUnknown,
)
from logmem_projections.fold.projector import Cursors
from logmem_projections.format.codec import MAX_RECORD_BYTES
from logmem_projections.format.events import Batch, Created, Record
from logmem_projections.storage import registry
from logmem_projections.storage.database import Database, discard
from logmem_projections.storage.files import STORAGE_ERRORS, DiskFault, explained
from logmem_projections.storage.generation import Generation

EMBEDDED = "embedded"

_Records = Iterator[tuple[int, Record]]
_Stoppable = Callable[[Iterable[Any]], Iterator[Any]]
_NONE: _Records = iter(())

_BUSY_POLL = 0.04
_IDLE_POLL = 0.2


class EmbeddedLog(Leaderless):
    batch_limit = MAX_RECORD_BYTES + 1024
    removes_at_once = True

    def __init__(self, files: LogFiles, timeout: float) -> None:
        self.database = files.database
        self.header = files.header
        self.location = EMBEDDED
        self._files = files
        self._timeout = timeout
        self._worker = Worker("logmem-append")

    @classmethod
    def open(cls, folder: Path, *, partitions: int | None, timeout: float) -> "EmbeddedLog":
        """Blocks."""
        store = registry.attach(folder, durable=True, timeout=timeout)
        try:
            created = new_header(partitions)
            header = _header_of(store) or store.write(lambda t: segments.begin(t, created), timeout)
            return cls(LogFiles(folder, store, header, timeout), timeout)
        except BaseException as error:
            registry.detach(store, timeout, intact=False)
            if isinstance(error, STORAGE_ERRORS):
                raise explained(error, folder) from None
            raise

    async def append(self, batches: Mapping[int, list[bytes]], deadline: float) -> Appended:
        # Giving up on the lock just before the deadline lets us say that nothing was written.
        lock_timeout = seconds_until(deadline) * 0.9
        commit = self._worker.run(partial(self._files.append, batches, lock_timeout))
        timer = commit.get_loop().call_at(deadline, _give_up, commit)
        try:
            return dict(await commit)
        except DiskFault as error:
            return dict.fromkeys(batches, OutcomeUnknown(str(error)))
        except LogmemError as error:
            return dict.fromkeys(batches, error)
        finally:
            timer.cancel()

    def known_ends(self) -> Cursors:
        try:
            return self._files.ends()
        except STORAGE_ERRORS as error:
            raise self._explained(error) from None

    async def ends(self, deadline: float) -> Cursors:
        return self.known_ends()

    async def read(self, offsets: Mapping[int, int], deadline: float) -> list[Batch]:
        await asyncio.sleep(0)  # A long scan must let other tasks run.
        return self.read_now(offsets)

    def read_now(self, offsets: Mapping[int, int]) -> list[Batch]:
        try:
            return self._files.read(offsets)
        except STORAGE_ERRORS as error:
            raise self._explained(error) from None

    def tail(self) -> "_Tail":
        return _Tail(self)

    async def check_removable(self, deadline: float) -> None:
        if self.header.frozen_at:
            raise InvalidInput("a past store is read-only; delete it and replay it again instead")

    async def remove(self, records: Iterable[tuple[int, Record]], timeout: float) -> None:
        stop = threading.Event()
        stoppable = partial(until_stopped, stop=stop)
        await on_own_thread(partial(self._rewrite, iter(records), stoppable, timeout), stop.set)

    async def upgrade(self, marks: Mapping[int, list[bytes]], timeout: float) -> None:
        await on_own_thread(partial(self._files.upgrade, marks, timeout))
        self.header = self._files.header

    def copy_into(self, draft: Generation, stoppable: _Stoppable = iter) -> None:
        """Fill `draft` with a log that is whole without a journal. Blocks."""
        self._files.empty_journal(self._timeout)
        self._copy_segments(draft, stoppable)

    def _copy_segments(
        self, draft: Generation, stoppable: _Stoppable = iter, without: _Records = _NONE
    ) -> None:
        """Add to `draft` those that it lacks."""
        header = self._files.header
        done = draft.write(lambda txn: (segments.begin(txn, header), segments.ends(txn))[1])
        unwanted = _Unwanted(without)
        try:
            for partition, end in enumerate(self._read_ends()):
                offset = done[partition]
                while offset < end:
                    # A transaction for each chunk, so that no old pages are pinned for long.
                    with self.database.read() as txn:
                        chunk = _take(stoppable(segments.each(txn, partition, offset, end)), end)
                    offset = chunk[-1].end
                    kept = [unwanted.without(segment) for segment in chunk]
                    kept = [each for each in kept if each.records or each.end == end]
                    draft.write(partial(segments.extend, batches=kept))
        except STORAGE_ERRORS as error:
            raise self._explained(error) from None

    async def close(self, timeout: float) -> None:
        self._worker.run(partial(self._files.close, timeout))
        await self._worker.close(timeout)

    def _read_ends(self) -> Cursors:
        with self.database.read() as txn:
            return segments.ends(txn)

    def _rewrite(self, without: _Records, stoppable: _Stoppable, timeout: float) -> None:
        """LMDB leaves deleted bytes in its file, so the rest is copied to a new one."""
        self._files.empty_journal(timeout)
        self.database.remove_leftovers(timeout)
        draft = self.database.draft("purge")
        try:
            self._copy_segments(draft, stoppable, without)
            self._copy_segments(draft, stoppable)
            self.database.switch(draft, partial(self._finish, draft), timeout)
        except BaseException:
            if not draft.is_closed:
                discard(draft)
            raise

    def _finish(self, draft: Generation) -> None:
        """The journal goes on from the same offsets, so it only has to be named."""
        self._copy_segments(draft)
        with self.database.read() as txn:
            lap, header = segments.lap(txn), segments.header(txn) or self.header
        draft.write(partial(segments.set_lap, packed=lap))
        draft.write(partial(segments.set_header, created=header))

    def _explained(self, error: Exception) -> LogmemError:
        reason = explained(error, self.database.folder)
        if isinstance(reason, Corrupt):
            return Corrupt(f"{reason}; {segments.REMEDY}")
        return reason


def _give_up(commit: "asyncio.Future[dict[int, int]]") -> None:
    settle(commit, None, OutcomeUnknown("the disk did not finish the commit in time"))


class _Unwanted:
    """Records to leave out, given in the order in which the log is copied."""

    def __init__(self, records: _Records) -> None:
        self._positions = ((partition, record.offset) for partition, record in records)
        self._next = next(self._positions, None)

    def without(self, segment: Batch) -> Batch:
        kept = []
        for record in segment.records:
            while self._next is not None and self._next < (segment.partition, record.offset):
                self._next = next(self._positions, None)
            if self._next != (segment.partition, record.offset):
                kept.append(record)
        return segment._replace(records=kept)


def _take(sized: Iterator[tuple[Batch, int]], end: int) -> list[Batch]:
    chunk, room = [], READ_BYTES
    for segment, size in sized:
        chunk.append(segment)
        room -= size
        if room <= 0 or segment.end >= end:
            break
    return chunk


class _Tail:
    """Polls, since other processes append too. Anyone who is waiting cuts the pause short."""

    def __init__(self, log: EmbeddedLog) -> None:
        self._log = log
        self._pause = Pause()
        self._seconds = _BUSY_POLL
        self._backlog = True

    async def next(self, cursors: Cursors) -> list[Batch]:
        if not self._backlog:
            # Pausing even when records are there lets a writer that never reads fold in bulk.
            await self._pause.wait(self._seconds)
        else:
            await asyncio.sleep(0)
        self._backlog = False
        ends = self._log.known_ends()
        if ends == cursors:
            self._seconds = min(self._seconds * 1.5, _IDLE_POLL)
            return []
        batches = self._log.read_now(dict(enumerate(cursors)))
        self._seconds = _BUSY_POLL
        self._backlog = any(batch.end < ends[batch.partition] for batch in batches)
        return batches

    def hurry(self) -> None:
        self._backlog = True
        self._pause.cut_short()

    def close(self) -> None:
        pass


def _header_of(store: Database) -> Created | None:
    """A transaction keeps its reader's slot for as long as a variable holds it.

    Opening goes on to wait for the gate, whose holder may be waiting for that slot to be freed.
    """
    with store.read() as txn:
        return segments.header(txn)
