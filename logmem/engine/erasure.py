"""Erasure. The core's fold/erasure.py says which records may go, and why the rest fold the same.

Each step is safe beside writers, and safe to kill: the next purge starts again from the top.
"""

import asyncio
from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import partial

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from logmem.engine.appender import size_of
from logmem.engine.backend import Write
from logmem.engine.engine import Engine
from logmem.engine.job import Job
from logmem.engine.search import INDEXES
from logmem.runtime.timing import deadline_in
from logmem_projections.fold import unerased
from logmem_projections.fold.erasure import Plan
from logmem_projections.fold.outcomes import Verdict
from logmem_projections.fold.projector import Cursors
from logmem_projections.format import codec
from logmem_projections.format.events import Format, Purging, Record, Set
from logmem_projections.query import last_purge
from logmem_projections.query.last_purge import LastPurge, unerased_in
from logmem_projections.query.store_wide import OWN
from logmem_projections.storage.database import discard

_RESTATING_ROUNDS = 3


class Purged(Struct):
    """`removed` and `deferred` count records with content. A later purge takes the deferred."""

    removed: int
    deferred: int
    seconds: float
    # The tombstones that were old enough to be removed too.
    tombstones: int = 0
    # How many of those removed can still be read from the broker, until its cleaner has run.
    on_broker: int = 0


async def purge(age: timedelta | None, job: Job) -> tuple[Purged, dict[int, int]]:
    """Purge one log. Returns the counts, and the last offset removed from each partition."""
    engine, log = job.engine, job.engine.log
    await log.check_removable(deadline_in(engine.timeout))
    await engine.catch_up()
    await engine.sweeper.sweep()
    cutoff = None if age is None else engine.clock.now() - age
    plan = Plan(await job.scratch(), log.header, log.location, cutoff)
    # History is trimmed before `Purging` is logged, since only earlier records may be removed.
    for _ in range(0 if age is None else _RESTATING_ROUNDS):
        await _restate(job, plan, trimming=True)
    await engine.write(Write([Purging(1, engine.clock.now())]))
    ends = await job.ends()

    await job.fold(plan.projector, ends)
    marks, oldest = await job.run(plan.standing)
    async for batch in job.batches((0,) * engine.partitions, ends):
        if links := await job.run(plan.mark_dead, batch):
            await engine.write(Write([replace(link, time=engine.clock.now()) for link in links]))
    for partition, event in await job.run(plan.horizons, engine.clock.now()):
        await engine.appender.submit(partition, [codec.encode(event)], deadline_in(engine.timeout))
    for _ in range(_RESTATING_ROUNDS):
        await _restate(job, plan, trimming=False)

    await _rewrite_projections(job, plan, ends)
    result, lasts = Purged(0, 0, 0), dict[int, int]()
    await log.remove(_removable(plan, log.removes_at_once, result, lasts), engine.timeout)
    await _rewrite_the_rest(job)
    if not log.removes_at_once:
        result.on_broker = result.removed
    waiting = [*lasts.items()] if result.on_broker else []
    # Other hosts learn from this what is left to them. An embedded log has none.
    if waiting or result.deferred or unerased_in(engine.follower.database).version:
        last = LastPurge(None, engine.clock.now(), marks, oldest, waiting, result.deferred)
        await note_purge(engine, last, None)
    await _drop_notes(job, marks)
    result.seconds = job.seconds
    return result, lasts


async def erase_folder(job: Job, *, whole: bool) -> None:
    """Erase dead data from this folder, and leave the log alone.

    Unless `whole`, only this handle's projections are rewritten.
    """
    engine, log = job.engine, job.engine.log
    await engine.catch_up()
    marks = unerased_in(engine.follower.database).last.marks
    plan, ends = Plan(await job.scratch(), log.header, log.location), await job.ends()
    await job.fold(plan.projector, ends)
    async for batch in job.batches((0,) * engine.partitions, ends):
        await job.run(plan.mark_dead, batch)
    await _rewrite_projections(job, plan, ends)
    if whole:
        await _rewrite_the_rest(job)
        await _drop_notes(job, marks or (0,) * engine.partitions)


async def note_purge(engine: Engine, last: LastPurge, if_version: int | None) -> bool:
    """Returns whether it took effect."""
    time, intent = engine.clock.stamp()
    value = msgspec.json.decode(msgspec.json.encode(last))
    event = Set(1, time, OWN, last_purge.KEY, value, intent=intent, if_version=if_version)
    outcome, _ = await engine.write(Write([event], decides=True))
    return outcome.verdict == Verdict.APPLIED


async def _drop_notes(job: Job, marks: Cursors) -> None:
    """This comes last, so that a purge that is killed is still due."""
    database = job.engine.follower.database
    await job.run(database.write, partial(unerased.drop_before, marks), job.engine.timeout)


async def _rewrite_projections(job: Job, plan: Plan, ends: Cursors) -> None:
    """LMDB keeps deleted bytes in its file, so each projection moves to a new one."""
    engine = job.engine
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


async def _rewrite_the_rest(job: Job) -> None:
    await job.empty_other_databases(keep=INDEXES)
    await job.engine.indexes.purge()


def _removable(
    plan: Plan, at_once: bool, tally: Purged, lasts: dict[int, int]
) -> Iterator[tuple[int, Record]]:
    for partition, record, safe, is_tombstone in plan.dead_records(at_once):
        if safe and (at_once or record.key is not None):
            tally.removed += not is_tombstone
            tally.tombstones += is_tombstone
            if not is_tombstone:
                lasts[partition] = record.offset
            yield partition, record
        else:
            tally.deferred += not is_tombstone


async def _restate(job: Job, plan: Plan, *, trimming: bool) -> None:
    """Log the present value of each key whose earlier records are to go.

    A key that is written to meanwhile is left for the next round, or the next purge.
    """
    engine, last, v = job.engine, None, min(await job.engine.writer.formats.current(), 2)

    def stamp() -> tuple[Format, datetime, str]:
        return v, engine.clock.now(), engine.clock.nonce()

    while True:
        await job.fold(plan.projector, await job.ends())
        chunk = await job.run(plan.restatements, last, stamp, trimming)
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
