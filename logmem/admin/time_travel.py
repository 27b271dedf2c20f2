"""Time travel: a read-only store whose embedded log is this log, cut at a moment."""

import os
from datetime import datetime
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from logmem.admin.rebuild import Replayed
from logmem.admin.staging import staged
from logmem.admin.stores import on_each_store, store_of
from logmem.api import arguments, opening
from logmem.api.memory import Memory
from logmem.engine.folder import checked_path
from logmem.engine.job import Job, perform
from logmem.engine.options import Progress
from logmem.logs.base import new_header
from logmem.logs.embedded import segments
from logmem_projections.errors import InvalidInput
from logmem_projections.fold.projector import Cursors, events_in
from logmem_projections.format import codec
from logmem_projections.format.events import Batch
from logmem_projections.query.time_travel import GapsBefore, StillShown, WithRevisions
from logmem_projections.storage.database import discard, plant
from logmem_projections.storage.generation import DATA_FILE, Generation


async def replay_until(
    mem: Memory,
    until: datetime,
    into: str | os.PathLike[str],
    *,
    shard: int | None = None,
    progress: Progress | None = None,
) -> Replayed:
    """Write to the new folder `into` what the store held at `until` and has not since lost.

    What is now forgotten or expired is left out, and what was revised shows its present text.
    """
    store = store_of(mem, shard)
    if shard is None and store.count:
        raise InvalidInput(
            "a past store is of one shard; name it, as `logmem shard --user NAME` shows it "
            "(admin.shard_of in Python)"
        )
    until = min(arguments.moment(until, "until"), store.control.now())
    work = partial(_replay_until, until, checked_path(into, "into"))
    (done,) = (
        await on_each_store(
            mem, shard, lambda _, e, bar: perform(e, work, bar, exclusive=False), progress
        )
    ).values()
    return done


async def _replay_until(until: datetime, into: Path, job: Job) -> Replayed:
    engine = job.engine
    with staged(into) as stage:
        await engine.catch_up()
        cuts = await _cuts(job, until, engine.follower.refresh_cursors())
        draft = await job.opened(partial(Generation, stage / "draft", durable=False))
        header = replace(new_header(engine.partitions), frozen_at=until)
        await job.run(draft.write, partial(segments.begin, created=header))
        left_out = 0
        async for batch in job.batches((0,) * engine.partitions, cuts):
            shown = await engine.read(StillShown(batch, engine.partitions), "local")
            kept = shown._replace(records=[record for record in shown.records if record.value])
            left_out += len(shown.records) - len(kept.records)
            await job.run(draft.write, partial(segments.extend, batches=[kept]))
            job.events += len(kept.records)
        gaps: dict[int, list[bytes]] = {}
        for partition, gap in await engine.read(GapsBefore(cuts), "local"):
            gaps.setdefault(partition, []).append(codec.encode(gap))
        await job.run(draft.write, partial(segments.append, batches=gaps))
        await job.run(plant, draft.path / DATA_FILE, stage / "log")
        await job.run(discard, draft)
        async with opening.open(stage, timeout=engine.timeout):
            return Replayed(job.events, job.seconds, left_out)


class Cuts:
    """Where each partition has the fewest events on the wrong side of `until`.

    Events carry their writers' times, so one wrong clock must not decide the place.
    """

    def __init__(self, until: datetime, partitions: int) -> None:
        self.offsets = [0] * partitions
        self._until = until
        self._leads, self._best = [0] * partitions, [0] * partitions

    def weigh(self, batch: Batch) -> None:
        """Takes each partition's batches in order."""
        partition, leads, best = batch.partition, self._leads, self._best
        for record, event in events_in(batch, len(leads)):
            leads[partition] += 1 if event.time <= self._until else -1
            if leads[partition] > best[partition]:
                best[partition], self.offsets[partition] = leads[partition], record.offset + 1


async def _cuts(job: Job, until: datetime, ends: Cursors) -> Cursors:
    cuts = Cuts(until, len(ends))
    async for batch in job.batches((0,) * len(ends), ends):
        await job.run(cuts.weigh, await job.engine.read(WithRevisions(batch, len(ends)), "local"))
    return tuple(cuts.offsets)
