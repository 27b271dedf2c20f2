"""Replacing only the messages that a caller has read."""

from logmem.api.handle import Handle
from logmem.api.memory_writes import NewMemory
from logmem.api.scoped import backend_of, scope_of_handle
from logmem.api.sessions.messages import MESSAGE_KIND, Message, message_of
from logmem.engine.options import Consistency
from logmem_projections.errors import Conflict, NeedsUpgrade
from logmem_projections.fold.sources import reference_to
from logmem_projections.query.filters import Filter
from logmem_projections.query.lookups import Assertions
from logmem_projections.query.transcripts import Transcript
from logmem_projections.rows.types import Item


def place_of(read: list[Message], history: list[Item]) -> int:
    """Where that run of messages begins."""
    stored = [*map(message_of, history)]
    for start in range(len(stored) - len(read) + 1):
        if all(stored[start + step] == message for step, message in enumerate(read)):
            return start
    raise Conflict(
        "the session no longer has the messages that were read, so nothing was replaced; "
        "read it again"
    )


async def last_items(
    chat: Handle,
    limit: int | None,
    consistency: Consistency | None = None,
    kind: str = MESSAGE_KIND,
) -> list[Item]:
    """A session's last messages as it shows them, the last first."""
    read = Transcript(scope_of_handle(chat), Filter(kinds=(kind,)), limit)
    return await backend_of(chat).read(read, consistency)


async def replace_run(
    chat: Handle, kind: str, run: list[Item], later: list[Item], messages: list[Message]
) -> list[str]:
    """Put `messages` ahead of the `later` ones, and forget the `run`, in one step.

    One that arrives during this very write is not named in it, and so it stays.
    """
    batch = [*map(NewMemory, messages)]
    if not (batch and later):
        return await chat.remember_many(batch, kind=kind, replace=run)
    following = reference_to(later[0])
    found = await backend_of(chat).read(Assertions(scope_of_handle(chat), following), "local")
    before = [*(found[0][2] if found else ()), following]
    try:
        return await chat._remember_many(batch, kind, None, None, True, run, before)  # noqa: SLF001
    except NeedsUpgrade:
        # Format 2 knows only the order of the log, so the later messages are written again.
        batch += [NewMemory(each.content, metadata=each.metadata, at=each.at) for each in later]
        return await chat.remember_many(batch, kind=kind, replace=[*run, *later])
