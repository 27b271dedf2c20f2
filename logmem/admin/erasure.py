"""Erasure. The core's fold/erasure.py says which records may go, and why the rest fold the same.

Each step is safe beside writers, and safe to kill: the next purge starts again from the top.
"""

import asyncio
from collections.abc import Iterator
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from logmem.admin.job import Job, perform
from logmem.api.memory import Memory
from logmem.engine.appender import size_of
from logmem.engine.options import Progress
from logmem.engine.search import INDEXES
from logmem.runtime.timing import deadline_in
from logmem_projections.errors import OutcomeUnknown, Unavailable
from logmem_projections.fold.erasure import Plan
from logmem_projections.format.events import Purging, Record
from logmem_projections.storage.database import discard

_RESTATING_ROUNDS = 3


class Purged(Struct):
    """`deferred` records could not go safely yet. A later purge takes them."""

    removed: int
    deferred: int
    seconds: float


async def purge(mem: Memory, *, progress: Progress | None = None) -> Purged:
    """Remove what is forgotten or expired from the log, and from every file in this folder."""
    try:
        return await perform(mem, _purge, progress)
    except OutcomeUnknown as error:
        raise Unavailable(f"the purge is unfinished; run it again ({error})") from None


async def _purge(job: Job) -> Purged:
    engine, log = job.engine, job.engine.log
    await log.check_removable(deadline_in(engine.timeout))
    await engine.catch_up()
    await engine.sweeper.sweep()
    await engine.append([Purging(1, engine.clock.now())], None)
    ends = await job.ends()

    plan = Plan(await job.scratch(), log.header, log.location)
    await job.fold(plan.projector, ends)
    async for batch in job.batches((0,) * engine.partitions, ends):
        if links := await job.run(plan.mark_dead, batch):
            await engine.append([replace(link, time=engine.clock.now()) for link in links], None)
    for _ in range(_RESTATING_ROUNDS):
        await _anchor_keys(job, plan)

    # LMDB keeps deleted bytes in its file, so each projection moves to a new one.
    for follower in engine.followers.values():
        await job.run(follower.database.remove_leftovers, engine.timeout)
        draft = await job.opened(partial(follower.database.draft, "purge"))
        if follower is engine.follower:
            try:
                await job.run(draft.fill, job.stoppable(plan.live_rows(ends)))
            except BaseException:
                await job.run(discard, draft)
                raise
        await job.rebuild(follower, draft, plan.without_dead)
    result = Purged(0, 0, 0)
    await log.remove(_removable(plan, log.removes_at_once, result), engine.timeout)
    await engine.indexes.before_emptying()
    await job.empty_other_databases(keep=INDEXES)
    await engine.indexes.purge()
    result.seconds = job.seconds
    return result


def _removable(plan: Plan, at_once: bool, tally: Purged) -> Iterator[tuple[int, Record]]:
    for partition, record, safe in plan.dead_records(at_once):
        if safe and (at_once or record.key is not None):
            tally.removed += 1
            yield partition, record
        else:
            tally.deferred += 1


async def _anchor_keys(job: Job, plan: Plan) -> None:
    """Restate each key that has no anchor. One that is written to meanwhile stays without."""
    engine, last = job.engine, None
    while True:
        await job.fold(plan.projector, await job.ends())
        chunk = await job.run(plan.restatements, last, engine.clock.now(), engine.clock.nonce)
        if not chunk:
            return
        last = chunk[-1]
        deadline = deadline_in(engine.timeout)
        await asyncio.gather(
            *[
                engine.appender.submit(each.partition, [each.raw], deadline)
                for each in chunk
                if size_of([each.raw]) <= engine.log.batch_limit
            ]
        )
        await job.fold(plan.projector, await job.ends())
        await job.run(plan.note_anchors, chunk)
