"""Which of a store's logs an operation covers, and running it on each of them."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from logmem.api.memory import Memory
from logmem.api.scoped import backend_of, scope_of_handle
from logmem.engine.engine import Engine
from logmem.engine.options import Progress
from logmem.shards.control import CONTROL
from logmem.shards.shard_set import ShardSet, shards_of
from logmem_projections.errors import InvalidInput, ScopeError, Unavailable
from logmem_projections.fold.custom import Halted
from logmem_projections.format import routing

_T = TypeVar("_T")


class BadShard(InvalidInput):
    """The log has no such shard."""


def shard_of(mem: Memory) -> int | None:
    """The shard that holds the data of the handle's exact scope. None on a log with no shards."""
    count = _shards(mem).count
    return routing.shard_of(scope_of_handle(mem), count) if count else None


def store_of(mem: Memory, shard: int | None = None) -> ShardSet:
    store = _shards(mem)
    if not scope_of_handle(mem).is_whole_namespace():
        raise ScopeError("this covers the whole store; pass the handle that logmem.open gave")
    store.control.lifecycle.check_usable()
    check_shard(store, shard)
    return store


def check_shard(store: ShardSet, shard: object) -> None:
    if shard is None:
        return
    if not store.count:
        raise BadShard(f"{store.control.log.location} has no shards; leave the shard out")
    if type(shard) is not int or not 0 <= shard < store.count:
        raise BadShard(
            f"shard must be a whole number from 0 to {store.count - 1}, not {shard!r:.60}"
        )


def show_only(mem: Memory, shard: int | None) -> None:
    """From now on, the handle's reads across users ask that shard alone."""
    check_shard(store := _shards(mem), shard)
    if shard is not None:
        store.shown = (shard,)


def engine_of(mem: Memory) -> Engine:
    """The engine of the store's first log, which is the control log if it has shards."""
    return store_of(mem).control


async def on_each_store(
    mem: Memory,
    shard: int | None,
    work: Callable[[int, Engine, Progress | None], Awaitable[_T]],
    progress: Progress | None = None,
) -> dict[int, _T]:
    """One at a time. A shard that the folder lacks is folded for this, and dropped again."""
    store = store_of(mem, shard)
    if shard is not None:
        store.use(shard)
    results, earlier, latest = {}, 0, 0

    def running_on(done: int, total: int) -> None:
        nonlocal latest
        latest = total
        if progress is not None:
            progress(earlier + done, earlier + total)

    for number in store.numbers if shard is None else (shard,):
        async with store.borrowed(number) as engine:
            results[number] = await work(number, engine, running_on)
        earlier, latest = earlier + latest, 0
    return results


async def catch_up(mem: Memory, shard: int | None) -> None:
    """Catch up each projection that can, of one shard, or with None of the store's first log."""
    async with store_of(mem, shard).pinned(CONTROL if shard is None else shard) as engine:
        for reader in engine.readers.values():
            with suppress(Halted, Unavailable):
                await reader.catch_up("fresh")


def named(number: int, text: str) -> str:
    return text if number == CONTROL else f"shard {number}: {text}"


def _shards(mem: Memory) -> ShardSet:
    if not isinstance(mem, Memory):
        raise InvalidInput(f"pass the handle that logmem.open gave, not {type(mem).__name__}")
    return shards_of(backend_of(mem))
