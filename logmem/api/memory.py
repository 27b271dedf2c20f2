"""The handle that users hold."""

from collections.abc import AsyncIterator
from typing import Self

from msgspec import Struct

from logmem.api.memory_writes import Remembering
from logmem.api.paths import Paths
from logmem.api.projected import Projected
from logmem.api.sessions.session import Session, Sessions
from logmem.engine import watch
from logmem.engine.folder import CORE
from logmem_projections.errors import NotFound, ScopeError
from logmem_projections.fold.effects import Change


class Stats(Struct):
    """Counts since this handle was opened, and why it cannot follow the log, if it cannot."""

    appended: int
    commits: int
    folded: int
    reads: int
    queued_bytes: int
    following_error: str | None


class Memory(Remembering, Paths):
    """A scope of an open store. Get one from `logmem.open`, and narrower ones from `scope`."""

    def session(self, id: str) -> Session:
        """The conversation of that id, which its first message creates."""
        return Sessions(self).session(id)

    async def create_session(self, id: str | None = None) -> Session:
        """A new, empty session. If one has this `id` already, it is returned as it is."""
        return await Sessions(self).create(id)

    async def get_session(self, id: str) -> Session:
        """As `session`, but raises `NotFound` unless it exists."""
        return await Sessions(self).get(id)

    async def list_sessions(self, *, limit: int | None = None) -> list[Session]:
        """The sessions in this scope and below, the most recently written first."""
        return await Sessions(self).find(limit=limit)

    async def latest_session(self) -> Session | None:
        return await Sessions(self).latest()

    def watch(self, after: str | None = None, *, follow: bool = True) -> AsyncIterator[Change]:
        """This scope's changes: from now, from "start", or after a change's `position`.

        Each conversation's, and each key's, come in order. Without `follow` it stops at the end.
        """
        start = watch.starting_point(self._engine, after)
        return watch.changes(self._engine, self._scope, start, follow)

    def projection(self, name: str) -> Projected:
        """The rows of one of the `projections=` that the store was opened with."""
        if not self._is_whole_namespace():
            raise ScopeError("a projection holds every scope's rows; read it from the open handle")
        if not isinstance(name, str) or name == CORE or name not in self._engine.followers:
            raise NotFound(f"there is no projection {name!r}; pass it to open as projections=")
        return Projected(self._engine, self._engine.followers[name], self.namespace)

    def stats(self) -> Stats:
        engine = self._engine
        appender, error = engine.appender, engine.follower.error
        return Stats(
            appended=appender.appended,
            commits=appender.commits,
            folded=engine.follower.folded,
            reads=engine.reads,
            queued_bytes=appender.queued_bytes,
            following_error=None if error is None else str(error),
        )

    async def close(self) -> None:
        """Finish the writes under way, and close the store for this handle and all its scopes."""
        await self._engine.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()
