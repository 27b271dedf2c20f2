"""Restoring a backup: its logs are folded in a scratch folder, and the copier does the rest.

A backup holds no dead record, so leaving out the writes after a time can revive nothing.
"""

import os
import secrets
import shutil
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace as with_options
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Unpack

from msgspec import Struct
from msgspec.structs import replace

from logmem.admin import backup_files, snapshots
from logmem.admin.backup_files import LogCopy, Manifest
from logmem.admin.copying import Copy, opened_as_copy, still_clock
from logmem.admin.live_contents import LiveContents
from logmem.admin.staging import staged
from logmem.admin.time_travel import Cuts
from logmem.api import arguments, opening
from logmem.engine import opening as engines
from logmem.engine.engine import Engine
from logmem.engine.folder import checked_path
from logmem.engine.options import Options, Progress
from logmem.logs.address import KafkaSecurity
from logmem.logs.embedded import segments
from logmem.runtime.tasks import on_own_thread
from logmem.runtime.timing import Clock
from logmem.shards import control
from logmem.shards.shard_set import ShardSet
from logmem_projections.errors import InvalidInput
from logmem_projections.fold.projector import events_in
from logmem_projections.format import codec
from logmem_projections.format.events import (
    FORMAT,
    Batch,
    Cited,
    Cleared,
    Event,
    Forgotten,
    Gap,
    LogEvent,
    Record,
    Remembered,
    Restated,
    Retracted,
    Revised,
    Set,
)
from logmem_projections.storage.database import discard, plant
from logmem_projections.storage.files import STORAGE_ERRORS, explained
from logmem_projections.storage.generation import DATA_FILE, Generation

# A topic cannot leap ahead as an embedded log does. It skips offsets one by one, up to this many.
_MOST_SKIPPED = 10_000


class Restored(Struct):
    """What the new store holds, as verified against the backup that was made at `time`.

    `left_out` counts the memories, named keys and tokens that it lacks because they were erased.
    """

    time: datetime
    memories: int
    keys: int
    left_out: int
    seconds: float


async def restore(
    snapshot: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    log: str | None = None,
    until: datetime | None = None,
    timeout: float = 10.0,
    progress: Progress | None = None,
    **security: Unpack[KafkaSecurity],
) -> Restored | None:
    """Make a store in the new folder `path` from a backup, or from a snapshot.

    A backup goes to the new topic `log`, or else to an embedded log, without the writes after
    `until`. A snapshot needs the log that it was taken from, and gives None.
    """
    source, began = checked_path(snapshot, "the backup or snapshot"), time.monotonic()
    until = None if until is None else arguments.moment(until, "until")
    try:
        is_backup = backup_files.is_backup(source)
        manifest = await on_own_thread(partial(backup_files.checked, source)) if is_backup else None
    except STORAGE_ERRORS as error:
        raise explained(error, source) from None
    if manifest is None:
        if until is not None:
            raise InvalidInput(f"{source} is no backup, and until needs one; see `logmem backup`")
        await snapshots.restore(source, path, log=log, timeout=timeout, **security)
        return None
    header, clock = manifest.logs[0].header, still_clock()
    with staged(checked_path(path)) as stage:
        layout = {"shards": header.shards, "partitions": header.partitions} if log else {}
        options = opening.open(stage, log=log, timeout=timeout, **security).options
        if log is None:
            await (await engines.start(with_options(options, sweeps=False), clock)).close()
            await on_own_thread(partial(snapshots.skip_offsets, stage / "log"))
        name = f"{header.id} at {manifest.time.isoformat()} until {until}"
        async with opened_as_copy(with_options(options, **layout), clock, name) as target:  # type: ignore[arg-type]
            if log is not None:
                await _skip_offsets(target, manifest)
            async with _unpacked(source, manifest, until, stage / ".backup", clock, timeout) as old:
                counts = await Copy(LiveContents(old), target).run(progress)
    seconds = time.monotonic() - began
    return Restored(manifest.time, counts[Remembered], counts[Set], old.left_out, seconds)


class _Unpacked(ShardSet):
    def __init__(self, logs: list[Engine], left_out: int) -> None:
        super().__init__(logs[0])
        self.left_out = left_out
        self._engines = dict(zip(self.numbers, logs, strict=True))

    @asynccontextmanager
    async def pinned(self, number: int) -> AsyncIterator[Engine]:
        yield self._engines[number]


@asynccontextmanager
async def _unpacked(
    source: Path,
    manifest: Manifest,
    until: datetime | None,
    into: Path,
    clock: Clock,
    timeout: float,
) -> AsyncIterator[_Unpacked]:
    async with AsyncExitStack() as stack:
        stack.callback(shutil.rmtree, into, ignore_errors=True)
        logs, left_out = [], 0
        for number, copy in enumerate(manifest.logs):
            folder = into / str(number)
            left_out += await on_own_thread(
                partial(_unpack, source, copy, until, folder, clock.now())
            )
            logs.append(await engines.start(Options(folder, timeout=timeout, is_shard=True), clock))
            stack.push_async_callback(logs[-1].close)
        yield _Unpacked(logs, left_out)


def _unpack(source: Path, copy: LogCopy, until: datetime | None, into: Path, now: datetime) -> int:
    """Write one log as a read-only store's. Returns how many of its items were erased."""
    cut = _Cut(source, copy, until)
    draft, links, left_out = Generation(into / "draft", durable=False), dict[int, list[bytes]](), 0
    try:
        draft.write(partial(segments.begin, created=replace(copy.header, v=FORMAT, frozen_at=now)))
        for piece in backup_files.pieces_in(source, copy):
            partition = piece.partition
            kept = cut.applied_to(Batch(partition, 0, piece.end, piece.records))
            draft.write(partial(segments.extend, batches=[kept]))
            for link in piece.links:
                if cut.outlasts(codec.decode(link), partition):
                    links.setdefault(partition, []).append(link)
            left_out += sum(cut.is_before(partition, *each) for each in piece.erased)
        draft.write(partial(segments.append, batches=links))
        plant(draft.path / DATA_FILE, into / "log")
    finally:
        discard(draft)
    return left_out


class _Cut:
    """Leaves out the writes after `until`, and keeps all that forgets or corrects."""

    def __init__(self, source: Path, copy: LogCopy, until: datetime | None) -> None:
        self._until = until
        self._cuts = [mark.end for mark in copy.marks]
        # Each partition's first record past its cut. What lay in between is dead, or was revised.
        self._next = [*self._cuts]
        if until is not None:
            cuts = Cuts(until, len(copy.marks))
            for piece in backup_files.pieces_in(source, copy):
                cuts.weigh(Batch(piece.partition, 0, piece.end, piece.records))
            self._cuts = cuts.offsets
            for piece in backup_files.pieces_in(source, copy):
                later = (r.offset for r in piece.records if r.offset >= self._cuts[piece.partition])
                self._next[piece.partition] = min(self._next[piece.partition], next(later, 2**63))

    def applied_to(self, batch: Batch) -> Batch:
        cut = self._cuts[batch.partition]
        later = batch._replace(records=[each for each in batch.records if each.offset >= cut])
        kept = [each for each in batch.records if each.offset < cut]
        kept += (
            r for r, e in events_in(later, len(self._cuts)) if self.outlasts(e, batch.partition)
        )
        return batch._replace(records=kept)

    def outlasts(self, event: Event, partition: int) -> bool:
        if isinstance(event, Revised | Gap):
            return self.is_before(partition, event.target, event.at)
        if isinstance(event, Restated):
            return 0 < event.version <= self._cuts[partition]
        return isinstance(event, Forgotten | Cleared | Retracted | Cited | LogEvent)

    def is_before(self, partition: int, offset: int, time: datetime | None) -> bool:
        """Whether a memory whose own record is gone was written by `until`."""
        if offset < self._cuts[partition]:
            return True
        is_early = time is None or self._until is None or time <= self._until
        return offset < self._next[partition] and is_early


async def _skip_offsets(target: ShardSet, manifest: Manifest) -> None:
    """Versions are offsets, so the old log's must not come round again in the new one."""
    if (layout := await control.layout_of(target.control, "fresh")) is None or layout.is_whole:
        return
    for number, copy in zip(target.numbers, manifest.logs, strict=True):
        async with target.borrowed(number) as engine:
            counts = [
                min(2 * m.end, _MOST_SKIPPED) + 100 + secrets.randbelow(100) for m in copy.marks
            ]
            nulls = (
                (partition, Record(0, b"", secrets.token_bytes(16)))
                for partition, count in enumerate(counts[: engine.partitions])
                for _ in range(count)
            )
            await engine.log.remove(nulls, engine.timeout)
