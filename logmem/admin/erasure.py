"""Erasure. The core's erasure.py says which records may go, and why the rest fold the same.

Each step is safe beside writers, and safe to kill: the next purge starts again from the top.
"""

import asyncio
from collections.abc import Iterator
from functools import partial
from itertools import islice

from msgspec import Struct

from logmem.admin.job import Job, maintaining
from logmem.api.memory import Memory
from logmem.engine.appender import size_of
from logmem.engine.options import Progress
from logmem.runtime.timing import deadline_in
from logmem_projections.errors import OutcomeUnknown, Unavailable
from logmem_projections.fold import erasure, index_feed, outcomes
from logmem_projections.fold.erasure import Adrift
from logmem_projections.fold.projector import Cursors, Projector
from logmem_projections.format import codec
from logmem_projections.format.events import Batch, Purging, Record, Restated
from logmem_projections.storage.database import discard
from logmem_projections.storage.generation import Generation
from logmem_projections.storage.scans import Transaction

_RESTATED_AT_ONCE = 200
_RESTATED_BYTES = 8 * 1024 * 1024
_RESTATING_ROUNDS = 3
_INDEXES = ("keywords", "vectors")


class Purged(Struct):
    """`deferred` records could not go safely yet. A later purge takes them."""

    removed: int
    deferred: int
    seconds: float


async def purge(mem: Memory, *, progress: Progress | None = None) -> Purged:
    """Remove what is forgotten or expired from the log, and from every file in this folder."""
    try:
        async with maintaining(mem, progress) as job:
            return await _purge(job)
    except OutcomeUnknown as error:
        raise Unavailable(f"the purge is unfinished; run it again ({error})") from None


async def _purge(job: Job) -> Purged:
    engine, log = job.engine, job.engine.log
    await log.check_removable(deadline_in(engine.timeout))
    await engine.catch_up(None)
    await engine.sweeper.sweep()
    marker = Purging(1, engine.clock.now())
    await engine.writer.store({p: [marker] for p in range(engine.partitions)}, None)
    ends = await job.ends()

    rows = await job.scratch()
    fresh = Projector(rows, erasure.NotingFold(), log.header, log.location)
    await job.fold(fresh, ends)
    async for batch in job.batches((0,) * engine.partitions, ends):
        await job.run(rows.write, partial(erasure.mark_dead, batch=batch, partitions=len(ends)))
    if not log.removes_at_once:
        for _ in range(_RESTATING_ROUNDS):
            await _anchor_keys(job, fresh)

    # The copy is taken past the tombstones, so no dead row is in it. And where removal is at
    # once there are no anchors, so no projection may be left in the middle of a dead life.
    await engine.follower.reach(ends, deadline_in(engine.timeout))
    await job.rebuild(engine.follower, await job.run(_copy_core, job, ends))
    result = Purged(0, 0, 0)
    judged = rows.read()
    job.at_end(judged.abort)
    for follower in engine.followers.values():
        if follower is not engine.follower:
            draft = await job.run(follower.store.draft, "purge")
            await job.rebuild(follower, draft, partial(_sifted, rows))
    await log.remove(_removable(judged, log.removes_at_once, result), engine.timeout)
    await job.run(job.empty_other_stores, _INDEXES)
    if any((engine.folder.projection / name).exists() for name in _INDEXES):
        await engine.searcher.purge()
    result.seconds = job.seconds
    return result


def _sifted(rows: Generation, batch: Batch) -> Batch:
    with rows.read() as txn:
        return erasure.without_dead(txn, batch)


def _removable(txn: Transaction, at_once: bool, tally: Purged) -> Iterator[tuple[int, Record]]:
    for partition, record, safe in erasure.dead_records(txn):
        if at_once or (safe and record.key is not None):
            tally.removed += 1
            yield partition, record
        else:
            tally.deferred += 1


async def _anchor_keys(job: Job, fresh: Projector) -> None:
    """Restate each key that has no anchor. One that is written to meanwhile stays adrift."""
    engine = job.engine
    last: Adrift | None = None
    while True:
        await job.fold(fresh, await job.ends())
        if not (chunk := await job.run(_restatements, job, fresh, last)):
            return
        last = chunk[-1][0]
        deadline = deadline_in(engine.timeout)
        await asyncio.gather(
            *[
                engine.appender.submit(key.partition, [raw], deadline)
                for key, _, raw in chunk
                if size_of([raw]) <= engine.log.batch_limit
            ]
        )
        await job.fold(fresh, await job.ends())
        await job.run(fresh.rows.write, partial(_note_anchors, chunk), 0)


def _restatements(
    job: Job, fresh: Projector, after: Adrift | None
) -> list[tuple[Adrift, Restated, bytes]]:
    chunk, room = [], _RESTATED_BYTES
    time = job.engine.clock.now()
    with fresh.rows.read() as txn:
        cursors = fresh.cursors(txn)
        for key in islice(erasure.adrift(txn, after), _RESTATED_AT_ONCE):
            intent = job.engine.clock.nonce()
            event = erasure.restatement(txn, key, cursors[key.partition], time, intent)
            chunk.append((key, event, codec.encode_json(event)))
            if (room := room - len(chunk[-1][2])) <= 0:
                break
    return chunk


def _note_anchors(chunk: list[tuple[Adrift, Restated, bytes]], txn: Transaction) -> None:
    for key, event, _ in chunk:
        erasure.note_if_anchored(txn, event, key.partition)


def _copy_core(job: Job, ends: Cursors) -> Generation:
    """LMDB keeps deleted bytes in its file, so the live rows move to a new one."""
    store = job.engine.store
    store.remove_leftovers(job.engine.timeout)
    draft = store.draft("purge")
    try:
        with store.read() as txn:
            rows = index_feed.blanked(txn.cursor().iternext())
            draft.fill(outcomes.without_old_answers(rows, ends))
    except BaseException:
        discard(draft)
        raise
    return draft
