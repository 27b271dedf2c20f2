"""The handle that users hold."""

from logmem.api.handle import Handle
from logmem.api.sessions.session import Session, Sessions
from logmem.runtime.timing import one_deadline


class Memory(Handle):
    """A scope of an open store. Get one from `logmem.open`, and narrower ones from `scope`."""

    def session(self, id: str) -> Session:
        """The conversation of that id, which its first message creates."""
        return Sessions(self).session(id)

    @one_deadline
    async def create_session(self, id: str | None = None) -> Session:
        """A new, empty session. If one has this `id` already, it is returned as it is."""
        return await Sessions(self).create(id)

    @one_deadline
    async def get_session(self, id: str) -> Session:
        """As `session`, but raises `NotFound` unless it exists."""
        return await Sessions(self).get(id)

    @one_deadline
    async def list_sessions(self, *, limit: int | None = None) -> list[Session]:
        """The sessions in this scope and below, the most recently written first."""
        return await Sessions(self).find(limit=limit)

    @one_deadline
    async def latest_session(self) -> Session | None:
        return await Sessions(self).latest()
