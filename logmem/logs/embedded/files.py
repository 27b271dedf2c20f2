"""The embedded log on disk: segments in LMDB, and after them the journal. All of it blocks.

An LMDB commit syncs twice, so a busy log commits to its journal, which syncs once. When that is
full, a *checkpoint* moves its records into segments and begins a new lap, in one LMDB commit. The
last handle to close does the same and removes the journal, so a closed log is LMDB alone.

Writers hold the database's write lock. Readers take no lock that another process can hold: they
read the journal up to its tail, keep those records in memory, and begin again if the lap changes.
"""

import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from logmem.logs.embedded import journal, segments
from logmem.logs.embedded.journal import Journal, Lap, Values
from logmem.logs.embedded.length import Length
from logmem_projections.errors import LogmemError, LogMismatch, closed
from logmem_projections.fold.projector import Cursors
from logmem_projections.format.events import FORMAT, Batch, Created, Record
from logmem_projections.rows.types import pack, unpacker
from logmem_projections.storage import registry
from logmem_projections.storage.database import Database
from logmem_projections.storage.files import STORAGE_ERRORS, explained
from logmem_projections.storage.generation import Generation
from logmem_projections.storage.locks import Busy
from logmem_projections.storage.scans import Transaction

READ_BYTES = 1024 * 1024
_NO_TAIL = (0,)

_unpack_lap = unpacker(Lap)


class LogFiles:
    def __init__(self, folder: Path, database: Database, header: Created, timeout: float) -> None:
        self.database = database
        self.header = header
        # A descriptor, so that it stays with its files if the folder is moved.
        self._folder = os.open(folder, os.O_RDONLY)
        self._close_folder = weakref.finalize(self, os.close, self._folder)
        self._close_folder.atexit = False
        self._has_written = False
        # Guards what follows, and is never held across a write to disk.
        self._lock = threading.Lock()
        self._journal: Journal | None = None
        self._tail: Sequence[int] = _NO_TAIL
        self._mark = -1
        self._read_in: tuple[Generation, int] | None = None
        self._lap: Lap | None = None
        self._position = 0
        # Where the segments end, the journal's records for each partition, and where those end.
        self._stored: Cursors = ()
        self._recent: list[list[bytes]] = []
        self._ends: Cursors = ()
        # The last to close may be removing the journal, and holds the gate for that.
        with database.gate(timeout):
            self._length = Length(self._folder)
            self._catch_up()
            if self._journal is not None:
                # After a power cut the tail may be behind. A writer has already seen to that.
                with suppress(Busy), database.write_lock.held(0):
                    self._recover()
            self._length.check(self._ends)

    def ends(self) -> Cursors:
        """The same object until the log changes."""
        if self._tail[0] == self._mark:
            return self._ends
        if self._journal is None:
            live, txn = self.database.live, self.database.read()
            unchanged = (live, txn.id()) == self._read_in and live is self.database.live
            txn.abort()
            if unchanged and self._journal is None:
                return self._ends
        return self._catch_up()

    def append(self, batches: Values, timeout: float) -> dict[int, int]:
        body = pack(batches)
        self.database.write_lock.acquire(timeout)
        try:
            ends, file, lap = self._settled_ends(), self._journal, self._lap
            if file is None or lap is None or not journal.has_room(self._position, body):
                self._checkpoint(batches, begins_journal=self._has_written)
            else:
                # This looks at a lock file, since a stat of the journal slows its next sync.
                self.database.check_not_deleted()
                file.begin()
                position = file.write(lap, self._position, body)
                with self._lock:
                    self._add(batches, position)
                    self._mark = file.publish(lap, position)
            self._length.note(sum(ends) + sum(map(len, batches.values())))
            return {partition: ends[partition] for partition in batches}
        except STORAGE_ERRORS as error:
            raise explained(error, self.database.folder) from None
        finally:
            # One write alone, as from the command line, is not worth making a journal for.
            self._has_written = True
            self.database.write_lock.release()

    def read(self, offsets: Mapping[int, int]) -> list[Batch]:
        if _is_past(offsets, self.ends()) and _is_past(offsets, self._catch_up()):
            raise LogMismatch(
                f"{self.database.folder} ends before a position already read from it, so it is "
                "damaged or an older copy; restore the newest copy, or delete projection/ to "
                "accept the loss"
            )
        with self._lock:
            stored, recent, ends = self._stored, self._recent, self._ends
        behind = {partition: at for partition, at in offsets.items() if at != ends[partition]}
        batches = []
        for partition, at in behind.items():
            first, end = stored[partition], ends[partition]
            batch = Batch(partition, at, at, [])
            if at < first:
                with self.database.read() as txn:
                    last = segments.ends(txn)[partition]
                    batch = segments.read(txn, partition, at, last, READ_BYTES // len(behind))
            if first <= batch.end < end:
                values = recent[partition][batch.end - first : end - first]
                batch.records.extend(map(Record, count(batch.end), values))
                batch = batch._replace(end=end)
            batches.append(batch)
        return batches

    def empty_journal(self, timeout: float) -> None:
        """Leave every record in the segments, and no byte of one in the journal."""
        with self.database.write_lock.held(timeout):
            self._settled_ends()
            if self._journal is None:
                journal.remove(self._folder)  # A kill may have left one that is not in use.
            else:
                self._checkpoint({})
                self._journal.wipe()

    def upgrade(self, marks: Values, timeout: float) -> None:
        """In one commit, add `marks` and give the log a header of the present format."""
        try:
            with self.database.write_lock.held(timeout):
                self._settled_ends()
                if self.header.v < FORMAT:
                    self._checkpoint(marks, header=replace(self.header, v=FORMAT))
                    self._length.note(sum(self._catch_up()))
        except STORAGE_ERRORS as error:
            raise explained(error, self.database.folder) from None

    def close(self, timeout: float) -> None:
        # A journal that cannot be put away now is still valid, for the next opener.
        with suppress(LogmemError, *STORAGE_ERRORS):
            self.ends()
            if self._journal is not None:
                self._put_journal_away(timeout)
        with self._lock:
            self._journal, self._tail, self._mark, self._read_in = None, _NO_TAIL, -1, None
            self._close_folder()
            self._length.close()
        registry.detach(self.database, timeout)

    def _put_journal_away(self, timeout: float) -> None:
        with self.database.gate(timeout) as alone:
            if alone and registry.has_one_user(self.database):
                with self.database.write_lock.held(timeout):
                    self._settled_ends()
                    self.database.write_locked(lambda txn: self._store(txn, {}, None))
                    journal.remove(self._folder)

    def _settled_ends(self) -> Cursors:
        """For the holder of the write lock: with what a dead writer left half done."""
        ends = self.ends()
        if self._journal is None or not self._journal.is_unfinished:
            return ends
        self._recover()
        return self._ends

    def _recover(self) -> None:
        self._catch_up()
        if self._journal is not None and self._lap is not None:
            self._journal.publish(self._lap, self._journal.recover(self._lap, self._position))
            self._catch_up()

    def _checkpoint(
        self, batches: Values, *, begins_journal: bool = False, header: Created | None = None
    ) -> None:
        """Commit the journal's records, and then `batches`, to the segments."""
        if self._journal is not None:
            self._journal.begin()
        lap = journal.lap_after(self._lap)
        journalled = self._journal is not None or (begins_journal and self._made_journal())

        def commit(txn: Transaction) -> None:
            self._store(txn, batches, lap if journalled else None)
            if header is not None:
                segments.set_header(txn, header)

        self.database.write_locked(commit)
        if self._journal is not None:
            self._journal.publish(lap, 0)

    def _made_journal(self) -> bool:
        try:
            journal.create(self._folder)
        except OSError:  # A nearly full disk may still have room for the records themselves.
            journal.remove(self._folder)
            return False
        return True

    def _store(self, txn: Transaction, batches: Values, lap: Lap | None) -> None:
        if recent := {partition: each for partition, each in enumerate(self._recent) if each}:
            segments.append(txn, recent)
        segments.set_lap(txn, None if lap is None else pack(lap))
        segments.append(txn, batches)

    def _catch_up(self) -> Cursors:
        with self._lock:
            while True:
                # The tail first: the segments are then of its lap or of a later one.
                tail, mark = self._tail, self._tail[0]
                self._read_segments()
                if self._journal is None or self._lap is None:
                    return self._ends
                number, position = journal.place_of(mark)
                if number > self._lap.number:
                    raise segments.damaged("its journal is newer than the rest of it")
                if number == self._lap.number and position > self._position:
                    for values, end in self._journal.frames(self._lap, self._position, position):
                        self._add(values, end)
                    if self._position < position:
                        if journal.place_of(tail[0])[0] != number:
                            continue
                        raise segments.damaged(f"its journal breaks off at byte {self._position}")
                if tail is self._tail:
                    self._mark = mark
                    return self._ends

    def _read_segments(self) -> None:
        if not self._close_folder.alive:
            raise closed()
        live = self.database.live
        with self.database.read() as txn:
            # Reading may follow a purge to a new generation, whose transactions count afresh.
            state = (live, txn.id()) if live is self.database.live else None
            if state is not None and state == self._read_in:
                return
            stored, row = segments.ends(txn), segments.lap(txn)
            if self.header.v < FORMAT:
                self.header = segments.header(txn) or self.header
        lap = None if row is None else _unpack_lap(row)
        if lap is not None and self._journal is None:
            self._journal = Journal(self._folder)
            self._tail = self._journal.tail
        if (lap, stored) != (self._lap, self._stored):
            self._lap, self._position, self._recent = lap, 0, [[] for _ in stored]
            self._stored = self._ends = stored
        self._read_in = state

    def _add(self, batches: Values, position: int) -> None:
        ends = list(self._ends)
        for partition, values in batches.items():
            self._recent[partition] += values
            ends[partition] += len(values)
        self._ends, self._position = tuple(ends), position


def _is_past(offsets: Mapping[int, int], ends: Cursors) -> bool:
    return any(offset > ends[partition] for partition, offset in offsets.items())
