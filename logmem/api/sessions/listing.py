"""Finding sessions by their memories."""

from operator import attrgetter

from logmem.api import calls
from logmem.api.handle import Handle
from logmem.api.sessions.messages import MESSAGE_KIND
from logmem_projections.rows.types import Item

PLACEHOLDER_KIND = "session"
KINDS = (MESSAGE_KIND, PLACEHOLDER_KIND)


async def items_of(chat: Handle, limit: int | None) -> list[Item]:
    """A conversation's last messages and placeholders, by time."""
    items = [item for kind in KINDS for item in await chat.recall(kind=kind, limit=limit)]
    return sorted(items, key=attrgetter("at"))


async def newest_of_each(mem: Handle, limit: int | None) -> list[Item]:
    """Each session's newest memory, newest first. This reads back until it has met `limit`."""
    newest: dict[tuple[str | None, str], Item] = {}
    for kind in KINDS:
        met: set[tuple[str | None, str]] = set()
        before, size = None, min(limit or calls.PAGE, calls.PAGE)
        while limit is None or len(met) < limit:
            page = await mem.recall(kind=kind, limit=size, before=before)
            for item in page:
                if item.conversation is not None:
                    met.add(key := (item.user, item.conversation))
                    if key not in newest or item.at > newest[key].at:
                        newest[key] = item
            if len(page) < size:
                break
            before, size = page[-1], 4 * calls.PAGE
    return sorted(newest.values(), key=attrgetter("at"), reverse=True)[:limit]
