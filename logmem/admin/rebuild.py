"""Rebuilding the projection from the log, and checking it against the log."""

from contextlib import closing
from functools import partial

from msgspec import Struct

from logmem.admin.stores import named, on_each_store
from logmem.api.memory import Memory
from logmem.engine.job import Job, perform
from logmem.engine.options import Progress
from logmem.search.folders import VECTORS
from logmem_projections.fold.dispatch import CoreFold
from logmem_projections.fold.projector import Projector
from logmem_projections.query import comparison

_DIFFERENCES_NAMED = 100


class Replayed(Struct):
    """`left_out` counts the events that a past store lacks because they are now forgotten."""

    events: int
    seconds: float
    left_out: int = 0


class Verified(Struct):
    """`differences` names the first hundred of the rows that are `differing`."""

    events: int
    differing: int
    differences: list[str]


async def replay(
    mem: Memory, *, shard: int | None = None, progress: Progress | None = None
) -> Replayed:
    """Fold the whole log beside the live projection, and switch to the result.

    Workers carry on meanwhile. A replay that was killed resumes where it stopped.
    """
    done = await on_each_store(mem, shard, lambda _, e, bar: perform(e, _replay, bar), progress)
    return Replayed(sum(r.events for r in done.values()), sum(r.seconds for r in done.values()))


async def verify(
    mem: Memory, *, shard: int | None = None, progress: Progress | None = None
) -> Verified:
    """Compare the core projection, row by row, with a fresh fold of the log."""
    done = await on_each_store(mem, shard, lambda _, e, bar: perform(e, _verify, bar), progress)
    differences = [named(number, row) for number, v in done.items() for row in v.differences]
    return Verified(
        sum(each.events for each in done.values()),
        sum(each.differing for each in done.values()),
        differences[:_DIFFERENCES_NAMED],
    )


async def _replay(job: Job) -> Replayed:
    for follower in job.engine.followers.values():
        draft = await job.opened(partial(follower.database.draft, "replay", resume=True))
        await job.rebuild(follower, draft)
    await job.empty_other_databases(keep=(VECTORS,))
    return Replayed(job.events, job.seconds)


async def _verify(job: Job) -> Verified:
    """A slice at a time, since one long read would make the file grow with every write."""
    await job.engine.catch_up()
    follower, log, rows = job.engine.follower, job.engine.log, await job.scratch()
    fresh = Projector(rows, CoreFold(), log.header, log.location)
    await job.fold(fresh, follower.refresh_cursors())
    result = Verified(0, 0, [])
    start: bytes | None = b""
    while start is not None:
        await job.fold(fresh, follower.refresh_cursors())
        with closing(comparison.Moment(follower.projector)) as live:
            if live.is_swept:
                await job.fold(fresh, live.cursors)
                if await job.run(fresh.read_cursors) == live.cursors:
                    found, start = await job.run(live.compare, rows, start)
                    result.differing += len(found)
                    result.differences += found[: _DIFFERENCES_NAMED - len(result.differences)]
                    continue
        # A large clear is being swept, or the projection is being rebuilt.
        await follower.sweep_clears()
        await job.engine.catch_up()
    result.events = job.events
    return result
