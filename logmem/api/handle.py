"""Every call of a `Memory` but those for sessions, which are built on this."""

from collections.abc import AsyncIterator
from typing import Self

from logmem.api.memory_writes import MemoryWrites
from logmem.api.paths import Paths
from logmem.api.projected import Projected
from logmem.engine.engine import Stats
from logmem_projections.errors import ScopeError
from logmem_projections.fold.effects import Change


class Handle(MemoryWrites, Paths):
    def watch(self, after: str | None = None, *, follow: bool = True) -> AsyncIterator[Change]:
        """This scope's changes: from now, from "start", or after a change's `position`.

        Each conversation's, and each key's, come in order. Without `follow` it stops at the end.
        """
        return self._backend.watch(self._scope, after, follow)

    def projection(self, name: str) -> Projected:
        """The rows of one of the `projections=` that the store was opened with."""
        if not self._scope.is_whole_namespace():
            raise ScopeError("a projection holds every scope's rows; read it from the open handle")
        self._backend.check_projection(name)
        return Projected(self, name)

    def stats(self) -> Stats:
        return self._backend.stats()

    async def close(self) -> None:
        """Finish the writes under way, and close the store for this handle and all its scopes."""
        await self._backend.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()
