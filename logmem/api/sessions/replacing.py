"""Replacing only the messages that a caller has read."""

from __future__ import annotations

from typing import TYPE_CHECKING

from logmem.api.memory_writes import NewMemory
from logmem.api.sessions.messages import Message, message_of
from logmem_projections.errors import Conflict
from logmem_projections.rows.types import Item

if TYPE_CHECKING:
    from logmem.api.memory import Memory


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


async def replace_run(
    chat: Memory, kind: str, run: list[Item], later: list[Item], messages: list[Message]
) -> list[str]:
    """In one step. A log only grows, so the `later` ones are written again, behind `messages`.

    One that arrives during this very write is not named in it, and so it stays.
    """
    later = later if messages else []
    moved = [NewMemory(each.content, metadata=each.metadata, at=each.at) for each in later]
    batch = [*map(NewMemory, messages), *moved]
    return await chat.remember_many(batch, kind=kind, replace=[*run, *later])
