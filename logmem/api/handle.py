"""Every call of a `Memory` but those for sessions, which are built on this."""

from collections.abc import AsyncIterator
from typing import Self

from logmem.api import arguments
from logmem.api.memory_writes import MemoryWrites
from logmem.api.paths import Paths
from logmem.api.projected import Projected
from logmem.engine.backend import Stats, Watch, no_such_projection
from logmem.engine.options import Consistency
from logmem_projections.errors import ScopeError
from logmem_projections.fold.effects import Change
from logmem_projections.fold.usage import Usage
from logmem_projections.query.usage import LargestUsers


class Handle(MemoryWrites, Paths):
    def watch(self, after: str | None = None, *, follow: bool = True) -> AsyncIterator[Change]:
        """This scope's changes: from now, from "start", or after a change's `position`.

        Each conversation's, and each key's, come in order. Without `follow` it stops at the end.
        """
        return self._backend.stream(Watch(self._scope, after, follow))

    def projection(self, name: str) -> Projected:
        """The rows of one of the `projections=` that the store was opened with."""
        if not self._scope.is_whole_namespace():
            raise ScopeError("a projection holds every scope's rows; read it from the open handle")
        if not isinstance(name, str) or name not in self._backend.projections:
            raise no_such_projection(name)
        return Projected(self, name)

    async def usage(
        self, *, limit: int | None = 100, consistency: Consistency | None = None
    ) -> list[Usage]:
        """What each user in this scope has stored, the largest first. Quotas go by this."""
        if self.agent or self.conversation:
            raise ScopeError("usage is counted for whole users; ask a user's or the open handle")
        arguments.check_count(limit, "limit")
        return await self._backend.read(LargestUsers(self._scope, limit), consistency)

    def stats(self) -> Stats:
        return self._backend.stats()

    async def close(self) -> None:
        """Finish the writes under way, and close the store for this handle and all its scopes."""
        await self._backend.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()
