"""Finding sessions by their memories."""

from operator import attrgetter

from logmem.api.handle import Handle
from logmem.api.scoped import backend_of, scope_of_handle
from logmem.api.sessions.messages import MESSAGE_KIND
from logmem.engine.options import Consistency
from logmem_projections.query.conversations import NewestOfEach
from logmem_projections.rows.types import Item

PLACEHOLDER_KIND = "session"
KINDS = (MESSAGE_KIND, PLACEHOLDER_KIND)


async def items_of(chat: Handle, limit: int | None) -> list[Item]:
    """A conversation's last messages and placeholders, by time."""
    items = [item for kind in KINDS for item in await chat.recall(kind=kind, limit=limit)]
    return sorted(items, key=attrgetter("at"))


async def newest_of_each(
    mem: Handle,
    limit: int | None,
    kinds: tuple[str, ...] = KINDS,
    consistency: Consistency | None = None,
) -> list[Item]:
    """The newest memory of each user in each session, newest first."""
    return await backend_of(mem).read(NewestOfEach(scope_of_handle(mem), kinds, limit), consistency)
