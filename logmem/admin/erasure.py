"""Purging a store, or each of its shards."""

from collections.abc import Awaitable
from datetime import timedelta

from logmem.admin.stores import on_each_store, store_of
from logmem.api.arguments import Duration, duration
from logmem.api.memory import Memory
from logmem.engine.engine import Engine
from logmem.engine.erasure import Purged
from logmem.engine.options import Progress
from logmem_projections.errors import OutcomeUnknown, Unavailable


async def purge(
    mem: Memory,
    *,
    trim_history: Duration | None = None,
    shard: int | None = None,
    progress: Progress | None = None,
) -> Purged:
    """Remove what is forgotten or expired from the log, and from every file in this folder.

    A named key whose history is older than `trim_history` keeps only its present value. Other
    hosts of a sharded log then erase their copies unasked.
    """
    age = age_of(trim_history)
    store = store_of(mem, shard)

    def purge_one(number: int, engine: Engine, bar: Progress | None) -> Awaitable[Purged]:
        return store.purge(number, engine, age, bar)

    try:
        done = (await on_each_store(mem, shard, purge_one, progress)).values()
    except OutcomeUnknown as error:
        raise Unavailable(f"the purge is unfinished; run it again ({error})") from None
    return Purged(*(sum(getattr(each, name) for each in done) for name in Purged.__struct_fields__))


def age_of(trim_history: Duration | None) -> timedelta | None:
    if trim_history in (0, timedelta(0)):
        return timedelta(0)
    return None if trim_history is None else duration(trim_history, "trim_history")
