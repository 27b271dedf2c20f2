"""Noticing that the log no longer holds what a projection folded, or what a writer was promised.

A broker that crashes can lose its newest records, and an embedded log can be replaced by an older
copy. Either may then grow past the old cursors. So whenever a partition begins a new term, which
it also does on opening, it is compared with the projection's mark and with this handle's last
acknowledged write. Until it passes, nothing is folded from it and no fresh read trusts it.

The end offset and the leader's epochs (KIP-320) say where a loss began. The marked record has the
last word if it is still there, since a cluster that is restored from a backup uses epochs again.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple
from zlib import crc32

from logmem.logs.base import Log, OffsetDeleted
from logmem.runtime.tasks import keep
from logmem.runtime.timing import deadline_in, seconds_until
from logmem_projections.errors import Corrupt, LogMismatch, Unavailable
from logmem_projections.fold import marks
from logmem_projections.fold.marks import Mark
from logmem_projections.fold.projector import Cursors, Projector
from logmem_projections.format.events import Batch

_UNCHECKED = -1
# Several callers wait for one check, so the check has a timeout of its own.
_CHECK_SECONDS = 60


class Diverged(LogMismatch):
    """The log has lost records that this folder folded, or that this handle wrote."""


class Loss(NamedTuple):
    """Offsets from `first` up to `end` are gone. If not `is_exact`, earlier ones may be too."""

    partition: int
    first: int
    end: int
    is_exact: bool

    def __str__(self) -> str:
        earlier = "" if self.is_exact else ", and perhaps earlier ones,"
        return f"offsets {self.first} to {self.end - 1}{earlier} of partition {self.partition}"


class Divergence:
    def __init__(self, log: Log, projector: Projector, on_result: Callable[[], None]) -> None:
        self.checked: tuple[int, ...] = (_UNCHECKED,) * log.header.partitions
        self.losses: dict[int, Loss] = {}
        # Partitions that took a write of this handle's in a term that is still to be checked.
        self.written_unchecked: set[int] = set()
        self._log = log
        self._projector = projector
        self._on_result = on_result
        # For each partition and term, this handle's last acknowledged write.
        self._written: list[dict[int, Mark]] = [{} for _ in self.checked]
        self._checks: dict[int, asyncio.Task[None]] = {}

    def is_checked(self, partitions: Iterable[int] | None = None) -> bool:
        """Whether the present terms have been checked, whatever was found."""
        checked, terms = self.checked, self._log.terms
        if checked == terms or partitions is None:
            return checked == terms
        return all(checked[partition] == terms[partition] for partition in partitions)

    def note_write(self, partition: int, start: int, values: list[bytes]) -> bool:
        """Returns whether the write is known to follow what has been folded."""
        end, term = start + len(values), self._log.terms[partition]
        epoch = self._log.epoch_of(partition)
        self._written[partition][term] = Mark(end, epoch, end - 1, crc32(values[-1]))
        if term != self.checked[partition]:
            self.written_unchecked.add(partition)
            return False
        return not self.losses

    def begin(self, partitions: Iterable[int]) -> list["asyncio.Task[None]"]:
        """Start a check for each of these partitions that needs one. Returns those that run."""
        running = []
        for partition in partitions:
            if not self.is_checked([partition]):
                if (check := self._checks.get(partition)) is None or check.done():
                    check = asyncio.create_task(self._check(partition), name="logmem-check")
                    self._checks[partition] = keep(check)
                running.append(check)
        return running

    async def wait(self, partitions: Iterable[int], deadline: float) -> None:
        if running := self.begin(partitions):
            done, pending = await asyncio.wait(running, timeout=max(seconds_until(deadline), 0))
            for check in done:
                if not check.cancelled() and (error := check.exception()):
                    raise error
            if pending:
                raise Unavailable(
                    f"{self._log.location} did not confirm in time that it still holds what was "
                    "folded; check that the brokers are up, or raise timeout="
                )

    def describe(self) -> str:
        return described(self._log, [self.losses[partition] for partition in sorted(self.losses)])

    def start_again(self) -> Cursors:
        """Forget all checks, because the projection was emptied.

        Returns the offsets after this handle's own writes in the present terms.
        """
        self.losses, self.checked = {}, (_UNCHECKED,) * len(self.checked)
        self.cancel()
        ends = []
        for written, term in zip(self._written, self._log.terms, strict=True):
            kept = written.get(term)
            written.clear()
            written.update({term: kept} if kept else {})
            ends.append(kept.end if kept else 0)
        return tuple(ends)

    def cancel(self) -> list["asyncio.Task[None]"]:
        running, self._checks = list(self._checks.values()), {}
        return [check for check in running if check.cancel()]

    async def _check(self, partition: int) -> None:
        while not self.is_checked([partition]):
            term, written = self._log.terms[partition], self._written[partition]
            with self._projector.rows.read() as txn:
                cursor, mark = (
                    self._projector.cursors(txn)[partition],
                    marks.mark_of(txn, partition),
                )
            # An older logmem may have moved the cursor, and left no mark.
            known = {mark, *written.values(), *([Mark(cursor)] if cursor > mark.end else [])}
            found = [await loss_of(self._log, partition, each) for each in known if each.end]
            if term != self._log.terms[partition]:
                continue
            self.losses.pop(partition, None)
            if losses := [loss for loss in found if loss]:
                first = min(losses, key=lambda loss: loss.first)
                self.losses[partition] = first._replace(end=max(loss.end for loss in losses))
            else:
                for earlier in sorted(written)[:-1]:
                    del written[earlier]
            self.checked = (*self.checked[:partition], term, *self.checked[partition + 1 :])
            self.written_unchecked.discard(partition)
            self._on_result()


def described(log: Log, losses: list[Loss]) -> str:
    return (
        f"the log ({log.location}) has lost acknowledged writes, as after a broker's "
        f"crash or a restore from an older copy: {'; '.join(map(str, losses))}"
    )


async def loss_of(
    log: Log, partition: int, mark: Mark, timeout: float = _CHECK_SECONDS
) -> Loss | None:
    deadline = deadline_in(timeout)
    epoch_end = await log.epoch_end(partition, mark.epoch, deadline)
    end = (await log.ends_with(partition, deadline))[partition]
    kept = end if epoch_end is None else min(epoch_end, end)
    is_same = None
    if 0 <= mark.offset < end:
        # Damage to a record that is already folded is for `doctor` to report.
        with suppress(OffsetDeleted, Corrupt):
            is_same = _holds(await log.read({partition: mark.offset}, deadline), mark)
    if is_same is False and kept > mark.offset:
        return Loss(partition, mark.offset, mark.end, False)
    # A write's epoch is only the last that its writer had heard of, so it may be too low.
    if kept >= mark.end or (is_same and mark.offset + 1 == mark.end):
        return None
    return Loss(partition, kept, mark.end, epoch_end is not None)


def _holds(batches: list[Batch], mark: Mark) -> bool | None:
    """Whether the marked record is unchanged, or None if a purge has removed it."""
    for batch in batches:
        for record in batch.records[:1]:
            if record.offset == mark.offset:
                return crc32(record.value) == mark.checksum
    return None
