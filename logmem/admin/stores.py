"""Which stores an operation covers: the handle's own, or those of a sharded log."""

from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, TypeVar

from logmem.api.memory import Memory
from logmem.api.scoped import backend_of, scope_of_handle
from logmem.engine.engine import Engine
from logmem.engine.options import Progress
from logmem.shards.control import CONTROL
from logmem_projections.errors import InvalidInput, ScopeError, Unavailable
from logmem_projections.fold.custom import Halted
from logmem_projections.format import routing

if TYPE_CHECKING:
    from logmem.shards.router import Router

_T = TypeVar("_T")


class BadShard(InvalidInput):
    """The log has no such shard."""


def shard_of(mem: Memory) -> int | None:
    """The shard that holds the data of the handle's exact scope. None on a log with no shards."""
    store = _local(mem)
    return (
        None
        if isinstance(store, Engine)
        else routing.shard_of(scope_of_handle(mem), store.parts.count)
    )


def store_of(mem: Memory, shard: int | None = None) -> "Engine | Router":
    store = _local(mem)
    if not scope_of_handle(mem).is_whole_namespace():
        raise ScopeError("this covers the whole store; pass the handle that logmem.open gave")
    store.lifecycle.check_usable()
    check_shard(store, shard)
    return store


def check_shard(store: "Engine | Router", shard: object) -> None:
    if shard is None:
        return
    if isinstance(store, Engine):
        raise BadShard(f"{store.log.location} has no shards; leave the shard out")
    if type(shard) is not int or not 0 <= shard < store.parts.count:
        raise BadShard(
            f"shard must be a whole number from 0 to {store.parts.count - 1}, not {shard!r:.60}"
        )


def show_only(mem: Memory, shard: int | None) -> None:
    """From now on, the handle's reads across users ask that shard alone."""
    check_shard(store := _local(mem), shard)
    if shard is not None and not isinstance(store, Engine):
        store.parts.shown = (shard,)


def engine_of(mem: Memory) -> Engine:
    """That of a sharded log is its control log's."""
    store = store_of(mem)
    return store if isinstance(store, Engine) else store.control


async def on_each_store(
    mem: Memory,
    shard: int | None,
    work: Callable[[int, Engine, Progress | None], Awaitable[_T]],
    progress: Progress | None = None,
) -> dict[int, _T]:
    """One at a time. A shard that the folder lacks is folded for this, and dropped again."""
    store = store_of(mem, shard)
    if isinstance(store, Engine):
        return {CONTROL: await work(CONTROL, store, progress)}
    if shard is not None:
        store.holdings.use(shard)  # So that it stays afterwards.
        async with store.holdings.borrowed(shard) as engine:
            return {shard: await work(shard, engine, progress)}
    results, earlier, latest = {}, 0, 0

    def running_on(done: int, total: int) -> None:
        nonlocal latest
        latest = total
        if progress is not None:
            progress(earlier + done, earlier + total)

    for number in (CONTROL, *range(store.parts.count)):
        async with store.holdings.borrowed(number) as engine:
            results[number] = await work(number, engine, running_on)
        earlier, latest = earlier + latest, 0
    return results


async def catch_up(mem: Memory, shard: int | None) -> None:
    """Every projection of one shard, or with None of the store or its control log, that can."""
    store, number = store_of(mem, shard), CONTROL if shard is None else shard
    async with (
        nullcontext(store) if isinstance(store, Engine) else store.holdings.pinned(number) as engine
    ):
        for reader in engine.readers.values():
            with suppress(Halted, Unavailable):
                await reader.catch_up("fresh")


def named(number: int, text: str) -> str:
    return text if number == CONTROL else f"shard {number}: {text}"


def _local(mem: Memory) -> "Engine | Router":
    if not isinstance(mem, Memory):
        raise InvalidInput(f"pass the handle that logmem.open gave, not {type(mem).__name__}")
    store: Engine | Router = backend_of(mem).local
    return store
