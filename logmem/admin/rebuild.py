"""Rebuilding the projection from the log, and checking it against the log."""

from functools import partial

from msgspec import Struct

from logmem.admin.job import maintaining
from logmem.api.memory import Memory
from logmem.engine.options import Progress
from logmem_projections.query import comparison

_DIFFERENCES_NAMED = 100


class Replayed(Struct):
    events: int
    seconds: float


class Verified(Struct):
    """`differences` names the first hundred of the rows that are `differing`."""

    events: int
    differing: int
    differences: list[str]


async def replay(mem: Memory, *, progress: Progress | None = None) -> Replayed:
    """Fold the whole log beside the live projection, and switch to the result.

    Workers carry on meanwhile. A replay that was killed resumes where it stopped.
    """
    async with maintaining(mem, progress) as job:
        for follower in job.engine.followers.values():
            draft = await job.run(partial(follower.store.draft, "replay", resume=True))
            await job.rebuild(follower, draft)
        await job.run(job.empty_other_stores)
        return Replayed(job.events, job.seconds)


async def verify(mem: Memory, *, progress: Progress | None = None) -> Verified:
    """Compare the core projection, row by row, with a fresh fold of the log."""
    async with maintaining(mem, progress) as job:
        engine = job.engine
        await engine.catch_up(None)
        rows = await job.scratch()
        live = engine.store.read()
        job.at_end(live.abort)
        await job.fold(engine.core.beside(rows), engine.core.cursors(live))

        def compare() -> Verified:
            result = Verified(job.events, 0, [])
            with rows.read() as fresh:
                for difference in comparison.differences(live, fresh):
                    result.differing += 1
                    if result.differing <= _DIFFERENCES_NAMED:
                        result.differences.append(difference)
            return result

        return await job.run(compare)
