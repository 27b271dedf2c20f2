"""Backing up each of a store's logs, while workers run.

A run adds the new records to the copy. If a record has become dead since the last run, or a purge
has passed, that log is copied afresh without its dead records, and the old copy is then deleted.
"""

import os
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from zlib import crc32

from msgspec import Struct

from logmem.admin import backup_files
from logmem.admin.backup_files import LogCopy, Manifest, Piece, RecordsFile
from logmem.admin.stores import on_each_store, store_of
from logmem.api.memory import Memory
from logmem.engine import epochs
from logmem.engine.divergence import described, loss_of
from logmem.engine.engine import Engine
from logmem.engine.folder import checked_path
from logmem.engine.job import Job, perform
from logmem.engine.options import Progress
from logmem.runtime.tasks import on_own_thread
from logmem_projections.errors import LogMismatch, OutcomeUnknown, Unavailable
from logmem_projections.fold.copies import erased_in
from logmem_projections.fold.erasure import Plan
from logmem_projections.fold.horizon import Outlived
from logmem_projections.fold.marks import Mark
from logmem_projections.fold.projector import Cursors, reached
from logmem_projections.format import codec
from logmem_projections.format.events import Batch
from logmem_projections.query.last_purge import DiedSince, PurgedSince
from logmem_projections.storage.files import STORAGE_ERRORS, explained, make_folder
from logmem_projections.storage.locks import FileLock


class BackedUp(Struct):
    """`records` counts those that this run copied. `afresh` says that it copied a whole log."""

    records: int = 0
    afresh: bool = False
    seconds: float = 0


async def backup(
    mem: Memory, into: str | os.PathLike[str], *, progress: Progress | None = None
) -> BackedUp:
    """Back the whole store up to the folder `into`.

    Run it again, and it copies what is new, and erases what has been forgotten.
    """
    store, folder, began = store_of(mem), checked_path(into, "into"), time.monotonic()
    result, control = BackedUp(), store.control
    try:
        with ExitStack() as stack:
            last = await on_own_thread(partial(_begin, folder, stack))
            if last is not None and last.logs[0].header.id != control.header.id:
                raise LogMismatch(
                    f"{folder} is the backup of another log ({last.location}), and was left as it "
                    "is; back this one up to a new folder"
                )
            earlier = dict(zip(store.numbers, last.logs, strict=True)) if last else {}

            async def copy(number: int, engine: Engine, bar: Progress | None) -> LogCopy:
                work = partial(_copy, folder, earlier.get(number), result)
                return await perform(engine, work, bar, exclusive=False)

            now = control.clock.now()
            try:
                logs = await on_each_store(mem, None, copy, progress)
                manifest = Manifest(now, control.log.location, [*logs.values()])
                await on_own_thread(partial(backup_files.commit, folder, manifest))
                await on_own_thread(control.folder.last_backup.touch)
            finally:
                await on_own_thread(partial(backup_files.remove_leftovers, folder))
    except OutcomeUnknown as error:
        raise Unavailable(f"the backup is as it was; run it again ({error})") from None
    except STORAGE_ERRORS as error:
        raise explained(error, folder) from None
    result.seconds = time.monotonic() - began
    return result


def _begin(folder: Path, stack: ExitStack) -> Manifest | None:
    backup_files.check_is_for_backups(folder)
    make_folder(folder)
    if not stack.enter_context(closing(FileLock(folder / backup_files.LOCK))).try_exclusive():
        raise Unavailable(f"another backup to {folder} is running; try again when it has finished")
    return backup_files.checked(folder) if (folder / backup_files.MANIFEST).exists() else None


async def _copy(folder: Path, last: LogCopy | None, result: BackedUp, job: Job) -> LogCopy:
    engine = job.engine
    await engine.catch_up()
    epoch = await _checked_epoch(engine, folder, last)
    if not engine.frozen_at:
        await engine.sweeper.sweep()
    blank = LogCopy(engine.header, epoch, [Mark(0)] * engine.partitions, {})
    copy = LogCopy(engine.header, epoch, [*last.marks], {**last.files}) if last else blank
    has_died, ends = await engine.read(DiedSince(_ends_of(copy)), "fresh")
    plan = None
    if last is None or has_died:
        await job.lock_folder()
        copy, ends, result.afresh = blank, await job.ends(), True
        plan = Plan(await job.scratch(), engine.header, engine.log.location)
        await job.fold(plan.projector, ends)
    if ends != _ends_of(copy):
        file = await job.run(RecordsFile, folder)
        job.at_end(file.close)
        seen: set[bytes] = set()
        async for batch in job.batches(_ends_of(copy), ends):
            await job.run(file.add, piece := await job.run(_piece_of, batch, plan, seen))
            copy.marks[batch.partition] = _mark_after(batch, copy.marks[batch.partition])
            result.records += len(piece.records)
        copy.files[file.name] = await job.run(file.finish)
    if await engine.read(PurgedSince(ends), "fresh"):
        raise Outlived("a purge may have removed records while they were being copied")
    return copy


async def _checked_epoch(engine: Engine, folder: Path, last: LogCopy | None) -> str:
    """Refuse a log that has lost some of what was copied. The backup may be the only copy."""
    epoch, earlier = await epochs.current(engine.reader)
    if last is None:
        return epoch
    losses = [
        loss
        for partition, mark in enumerate(last.marks)
        if mark.end and (loss := await loss_of(engine.log, partition, mark, engine.timeout))
    ]
    stands = last.epoch == epoch or (
        last.epoch in earlier and reached(tuple(earlier[last.epoch]), _ends_of(last))
    )
    if losses or not stands:
        cause = described(engine.log, losses) if losses else "the log was restored, or lost writes"
        raise LogMismatch(
            f"{cause}. {folder} may hold the only copy of them, and was left as it is; restore "
            "it, or back up to a new folder"
        )
    return epoch


def _piece_of(batch: Batch, plan: Plan | None, seen: set[bytes]) -> Piece:
    piece, kept = Piece(batch.partition, batch.end, []), batch
    if plan is not None:
        piece.links = [*map(codec.encode_json, plan.mark_dead(batch))]
        kept = plan.without_content(batch)
        piece.erased = erased_in(plan, batch, kept, seen)
    piece.records = kept.records
    return piece


def _mark_after(batch: Batch, before: Mark) -> Mark:
    if not batch.records:
        return before._replace(end=batch.end, epoch=batch.epoch)
    return Mark(batch.end, batch.epoch, batch.records[-1].offset, crc32(batch.records[-1].value))


def _ends_of(copy: LogCopy) -> Cursors:
    return tuple(mark.end for mark in copy.marks)
