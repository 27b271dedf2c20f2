"""`logmem.open`."""

import os
from collections.abc import Callable, Generator, Sequence
from datetime import timedelta
from typing import Any, Unpack

from logmem.api.arguments import NOT_GIVEN, Duration, duration
from logmem.api.memory import Memory
from logmem.engine.backend import Backend
from logmem.engine.folder import checked_path
from logmem.engine.options import Consistency, OnDivergence, Options, Progress, Quota
from logmem.logs import address
from logmem.logs.address import KafkaSecurity
from logmem.runtime.timing import Clock
from logmem_projections.errors import InvalidInput
from logmem_projections.fold.custom import Projection
from logmem_projections.format.events import Scope
from logmem_projections.format.values import check_name

PURGE_AFTER = timedelta(days=1)


class Awaited:
    """Await it for a handle to close yourself, or use it in `async with`."""

    def __init__(self) -> None:
        self._entered: list[Memory] = []

    def __await__(self) -> Generator[Any, None, Memory]:
        return self._open().__await__()

    async def __aenter__(self) -> Memory:
        self._entered.append(await self._open())
        return self._entered[-1]

    async def __aexit__(self, *error: object) -> None:
        await self._entered.pop().close()

    async def _open(self) -> Memory:
        raise NotImplementedError


class Opening(Awaited):
    def __init__(self, options: Options, scope: Scope) -> None:
        super().__init__()
        self.options = options
        self.scope = scope

    async def _open(self) -> Memory:
        return Memory(await start(self.options, new_clock()), self.scope)


async def start(options: Options, clock: Clock) -> Backend:
    # A client of a server never needs the engine, so `import logmem` leaves it out.
    from logmem.engine import opening
    from logmem.shards import control
    from logmem.shards.auto_purge import AutoPurge, starts_purges
    from logmem.shards.shard_set import shards_of

    engine = await opening.start(options, clock)
    store: Backend = engine
    if engine.log.header.shards is not None:
        from logmem.shards.router import Router  # It imports the Kafka client.

        store = await Router.over(engine)
    elif options.address is not None and (layout := control.stored_layout(engine)):
        if not layout.is_whole:
            await engine.close()
        layout.check_is_whole(engine.log.location)
    if options.purge_after is not None and starts_purges(engine):
        AutoPurge(shards_of(store), options.purge_after)
    return store


def new_clock() -> Clock:
    return Clock()


def open(
    path: str | os.PathLike[str] = NOT_GIVEN,
    *,
    log: str | None = None,
    namespace: str = "default",
    timeout: float = 10.0,
    consistency: Consistency = "fresh",
    embedder: Callable[[list[str]], Any] | None = None,
    reranker: Callable[..., Any] | None = None,
    languages: Sequence[str] | None = None,
    search_metadata: Sequence[str] = (),
    projections: Sequence[Projection | type[Projection]] = (),
    redactor: Callable[[str], str] | None = None,
    quota: Quota | Callable[[str], Quota | None] | None = None,
    create: bool = True,
    fold: bool = True,
    partitions: int | None = None,
    shards: int | None = None,
    disk_budget: int | None = None,
    purge_after: Duration | None = PURGE_AFTER,
    progress: Progress | None = None,
    on_divergence: OnDivergence = "refuse",
    **security: Unpack[KafkaSecurity],
) -> Opening:
    """Open the store in the folder `path`, or a throwaway one if no path is passed.

    `log` is `kafka://HOST:PORT[,...]/TOPIC`; without it the log is embedded in the folder.
    docs/api.md describes each option.
    """
    if unknown := security.keys() - KafkaSecurity.__annotations__.keys():
        raise InvalidInput(f"open has no option {min(unknown)!r}; check its spelling")
    if log is None and any(value is not None for value in security.values()):
        raise InvalidInput("TLS and SASL settings need log=kafka://...; is a variable unset?")
    if isinstance(projections, list | tuple):
        projections = [each() if isinstance(each, type) else each for each in projections]
    options = Options(
        path=None if path is NOT_GIVEN else checked_path(path),
        address=None if log is None else address.parse(log),
        security={} if log is None else address.checked_security(security),
        timeout=timeout,
        consistency=consistency,
        embedder=embedder,
        reranker=reranker,
        languages=languages,
        search_metadata=search_metadata,
        projections=projections,  # type: ignore[arg-type]
        redactor=redactor,
        quota=quota,
        create=create,
        fold=fold,
        partitions=partitions,
        shards=shards,
        disk_budget=disk_budget,
        purge_after=None if purge_after is None else duration(purge_after, "purge_after"),
        progress=progress,
        on_divergence=on_divergence,
    )
    return Opening(options, Scope(check_name(namespace, "namespace")))
