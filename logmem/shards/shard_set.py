"""The logs of a store, as an operation on its files sees them.

Every store has a first log, numbered `CONTROL`. A sharded store keeps only its own records there,
and has `count` more logs for users' data. A store with no shards keeps everything in the first. So
an operation that goes through `numbers` is written once for both.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, cast

from logmem.engine.backend import Backend
from logmem.engine.engine import Engine
from logmem.engine.options import Progress
from logmem.shards.control import CONTROL
from logmem_projections.errors import LogmemError
from logmem_projections.format.events import RESERVED, Scope
from logmem_projections.format.routing import shard_of

if TYPE_CHECKING:
    from logmem.engine.erasure import Purged


class ShardSet:
    """The one log of a store with no shards. `ShardCache` adds the logs of a sharded store."""

    def __init__(self, control: Engine) -> None:
        self.control = control
        self.count = control.header.shards or 0
        self.numbers = (CONTROL, *range(self.count))
        # The shards that a read across users asks.
        self.shown: Sequence[int] = range(self.count)
        # Whether a call waits for a shard's first fold as `open` would, and not for its timeout.
        self.is_patient = False

    def home_of(self, scope: Scope) -> int:
        is_in_first = not self.count or scope.namespace == RESERVED
        return CONTROL if is_in_first else shard_of(scope, self.count)

    def with_users_data(self) -> dict[int, Engine]:
        """The engines that hold users' data, and that are open and have caught up."""
        return {CONTROL: self.control}

    async def stored(self) -> list[int]:
        """The shards that this folder holds, apart from the first log."""
        return []

    def use(self, number: int) -> object:
        """Keep the shard open after a job has borrowed it."""
        return None

    @contextmanager
    def visited(self, number: int) -> Iterator[Engine]:
        """An open shard, for short work that must not make it look recently used."""
        yield self.control

    @asynccontextmanager
    async def pinned(self, number: int) -> AsyncIterator[Engine]:
        """For long work. It waits for the shard to catch up, and no budget drops it meanwhile."""
        yield self.control

    def borrowed(self, number: int) -> AbstractAsyncContextManager[Engine]:
        """For a job that ends. Afterwards the handle and the folder hold what they held before."""
        return self.pinned(number)

    def glanced_at(self, number: int) -> AbstractAsyncContextManager[Engine]:
        """The shard as it stands. This folds nothing, and a stored shard needs no broker."""
        return self.pinned(number)

    async def purge(
        self, number: int, engine: Engine, age: timedelta | None, progress: Progress | None
    ) -> "Purged":
        # Most processes never purge, so they need not import it.
        from logmem.engine import erasure
        from logmem.engine.job import perform

        return (await perform(engine, partial(erasure.purge, age), progress))[0]


def shards_of(backend: Backend) -> ShardSet:
    local = backend.local
    return cast(ShardSet, getattr(local, "cache", None) or ShardSet(local))


async def for_each(numbers: Iterable[int], work: Callable[[int], Awaitable[None]]) -> None:
    """Do the work on one shard after another. A failure is raised after all have had their turn."""
    failures = []
    for number in numbers:
        try:
            await work(number)
        except LogmemError as error:
            failures.append(error)
    if failures:
        raise failures[0]
