"""The handle that users hold. Its calls for memories and named state have files of their own."""

from collections.abc import AsyncIterator
from typing import Any, Self

from logmem.api import arguments
from logmem.api.arguments import Limit, Name
from logmem.api.handle import Handle
from logmem.api.sessions.session import Session, Sessions
from logmem.engine.backend import Backend, Stats, Watch, no_such_projection
from logmem.engine.options import Consistency
from logmem.runtime.timing import one_deadline
from logmem_projections.errors import ScopeError
from logmem_projections.fold.effects import Change
from logmem_projections.fold.usage import Usage
from logmem_projections.format.events import Scope
from logmem_projections.query.usage import LargestUsers
from logmem_projections.query.views import ViewItems, ViewValue


class Projected:
    """What one of your own projections has stored for a namespace."""

    def __init__(self, backend: Backend, scope: Scope, name: str) -> None:
        self._backend = backend
        self._scope = scope
        self._name = name

    async def get(
        self, key: Name, default: Any = None, *, consistency: Consistency | None = None
    ) -> Any:
        found = await self._backend.read(ViewValue(self._scope, self._name, key), consistency)
        return dict(found).get(key, default)

    async def items(
        self, prefix: str = "", *, consistency: Consistency | None = None
    ) -> list[tuple[str, Any]]:
        return await self._backend.read(ViewItems(self._scope, self._name, prefix), consistency)


class Memory(Handle):
    """A scope of an open store. Get one from `logmem.open`, and narrower ones from `scope`."""

    def session(self, id: Name) -> Session:
        """The conversation of that id, which its first message creates."""
        return Sessions(self).session(id)

    @one_deadline
    async def create_session(self, id: Name | None = None) -> Session:
        """A new, empty session. If one has this `id` already, it is returned as it is."""
        return await Sessions(self).create(id)

    @one_deadline
    async def get_session(self, id: Name) -> Session:
        """As `session`, but raises `NotFound` unless it exists."""
        return await Sessions(self).get(id)

    @one_deadline
    async def list_sessions(self, *, limit: Limit | None = None) -> list[Session]:
        """The sessions in this scope and below, the most recently written first."""
        return await Sessions(self).find(limit=limit)

    @one_deadline
    async def latest_session(self) -> Session | None:
        return await Sessions(self).latest()

    def watch(self, after: Name | None = None, *, follow: bool = True) -> AsyncIterator[Change]:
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
        return Projected(self._backend, self._scope, name)

    async def usage(
        self, *, limit: Limit | None = 100, consistency: Consistency | None = None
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
