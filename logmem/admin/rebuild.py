"""Rebuilding the projection from the log, and checking it against the log."""

from functools import partial
from itertools import islice

from msgspec import Struct

from logmem.admin.job import Job, perform
from logmem.api.memory import Memory
from logmem.engine.options import Progress
from logmem.search.folders import VECTORS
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


async def replay(mem: Memory, *, progress: Progress | None = None) -> Replayed:
    """Fold the whole log beside the live projection, and switch to the result.

    Workers carry on meanwhile. A replay that was killed resumes where it stopped.
    """
    return await perform(mem, _replay, progress)


async def verify(mem: Memory, *, progress: Progress | None = None) -> Verified:
    """Compare the core projection, row by row, with a fresh fold of the log."""
    return await perform(mem, _verify, progress)


async def _replay(job: Job) -> Replayed:
    for follower in job.engine.followers.values():
        draft = await job.opened(partial(follower.database.draft, "replay", resume=True))
        await job.rebuild(follower, draft)
    await job.engine.indexes.before_emptying()
    await job.empty_other_databases(keep=(VECTORS,))
    return Replayed(job.events, job.seconds)


async def _verify(job: Job) -> Verified:
    await job.engine.catch_up()
    projector, fresh = job.engine.follower.projector, await job.scratch()
    live = comparison.Snapshot(projector)
    job.at_end(live.close)
    await job.fold(projector.beside(fresh), live.cursors)
    found = job.stoppable(live.differences(fresh))
    named = await job.run(lambda: list(islice(found, _DIFFERENCES_NAMED)))
    return Verified(job.events, len(named) + await job.run(lambda: sum(1 for _ in found)), named)
