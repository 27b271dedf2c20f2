"""Time travel: a read-only store whose embedded log is this log, cut at a moment."""

import os
from datetime import datetime
from functools import partial

from msgspec.structs import replace

import logmem
from logmem.admin.job import Job, engine_of, working
from logmem.admin.rebuild import Replayed
from logmem.admin.staging import staged
from logmem.api import arguments
from logmem.api.memory import Memory
from logmem.engine.folder import checked_path
from logmem.engine.options import Progress
from logmem.logs.base import new_header
from logmem.logs.embedded import segments
from logmem_projections.fold import effects
from logmem_projections.fold.projector import Cursors, events_in
from logmem_projections.format.events import Batch, Event, Purging
from logmem_projections.storage.database import discard, plant
from logmem_projections.storage.generation import DATA_FILE, Generation
from logmem_projections.storage.scans import Transaction


async def replay_until(
    mem: Memory,
    until: datetime,
    into: str | os.PathLike[str],
    *,
    progress: Progress | None = None,
) -> Replayed:
    """Write to the new folder `into` the store as it stood at `until`.

    What has been forgotten, or has expired, since then is left out.
    """
    engine = engine_of(mem)
    until = min(arguments.moment(until, "until"), engine.now())
    with staged(checked_path(into, "into")) as stage:
        async with working(engine, progress) as job:
            await engine.catch_up(None)
            cuts = await _cuts(job, until, engine.follower.look())
            rows = await job.run(partial(Generation, stage / "draft", durable=False))
            job.at_end(partial(discard, rows))
            header = replace(new_header(engine.partitions), frozen_at=until)
            await job.run(rows.write, partial(segments.begin, created=header))
            async for batch in job.batches((0,) * engine.partitions, cuts):
                kept = await job.run(_still_shown, job, batch)
                await job.run(rows.write, partial(segments.extend, batches=[kept]))
                job.events += len(kept.records)
            await job.run(plant, rows.path / DATA_FILE, stage / "log")
        async with logmem.open(stage, timeout=engine.timeout):
            return Replayed(job.events, job.seconds)


async def _cuts(job: Job, until: datetime, ends: Cursors) -> Cursors:
    """Cut each partition where the fewest events fall on the wrong side.

    Events carry their writers' times, so one wrong clock must not decide the place.
    """
    cuts, leads, best = [0] * len(ends), [0] * len(ends), [0] * len(ends)

    def weigh(batch: Batch) -> None:
        partition = batch.partition
        for record, event in events_in(batch, len(ends)):
            leads[partition] += 1 if event.time <= until else -1
            if leads[partition] > best[partition]:
                best[partition], cuts[partition] = leads[partition], record.offset + 1

    async for batch in job.batches((0,) * len(ends), ends):
        await job.run(weigh, batch)
    return tuple(cuts)


def _still_shown(job: Job, batch: Batch) -> Batch:
    engine, partition = job.engine, batch.partition

    def shown(txn: Transaction, event: Event, offset: int) -> bool:
        return isinstance(event, Purging) or not (
            effects.had_no_effect(txn, event, partition, offset, cursor)
            or effects.is_forgotten(txn, event, offset, now)
        )

    with engine.store.read() as txn:
        cursor, now = engine.core.cursors(txn)[partition], engine.now()
        events = events_in(batch, engine.partitions)
        return batch._replace(records=[r for r, event in events if shown(txn, event, r.offset)])
